//! The model file. `docs/model-file.md` describes its format.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::Path;

use ndarray::Array2;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::expansion::{Basis, Expansion};
use super::header::{self, count, invalid};
use super::{Model, Terms};
use crate::api::Float;
use crate::base::{Error, ErrorKind, Result, bad_input};
use crate::linalg::dense::is_finite;

use crate::solve::points::Points;

const MAGIC: &[u8; 8] = b"KEOPSCMD";
const VERSION: u32 = 2;
const PREFIX: usize = 16;
/// The arrays start at a multiple of this.
const ALIGNMENT: usize = 64;
/// The values that are read or written at a time.
const PIECE: usize = 1 << 11;

const _: () = assert!(cfg!(target_endian = "little"), "the arrays are written as they lie in memory");

/// A model from a file, in the precision that it was fitted in.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum AnyModel {
    /// Single precision.
    F32(Model<'static, f32>),
    /// Double precision.
    F64(Model<'static, f64>),
}

/// Hashes what passes through it.
struct Hashed<S> {
    stream: S,
    hash: Sha256,
}

impl<W: Write> Hashed<W> {
    fn put(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.hash.update(bytes);
        self.stream.write_all(bytes)
    }

    fn put_array<T: Float>(&mut self, array: &Points<'_, T>) -> io::Result<()> {
        let mut piece = [T::default(); PIECE];
        for (row, start) in
            (0..array.len()).flat_map(|row| (0..array.dim()).step_by(PIECE).map(move |start| (row, start)))
        {
            let piece = &mut piece[..PIECE.min(array.dim() - start)];
            array.read(row, start, piece);
            self.put(bytemuck::cast_slice(piece))?;
        }
        Ok(())
    }
}

impl<R: Read> Hashed<R> {
    /// Memory grows as the values arrive, so a damaged length cannot ask for more than the file holds.
    fn take<E: bytemuck::Pod>(&mut self, len: usize) -> Result<Vec<E>> {
        let mut values = Vec::new();
        while values.len() < len {
            let (start, count) = (values.len(), PIECE.min(len - values.len()));
            if values.capacity() < start + count {
                let more = start.max(count).min(len - start);
                let no_room = |_| Error::new(ErrorKind::Failed, "there is not enough memory for the model");
                values.try_reserve_exact(more).map_err(no_room)?;
            }
            values.resize(start + count, E::zeroed());
            let bytes = bytemuck::cast_slice_mut(&mut values[start..]);
            self.stream.read_exact(bytes).map_err(unreadable)?;
            self.hash.update(bytes);
        }
        Ok(values)
    }

    fn check_sum(mut self) -> Result<()> {
        let mut rest = Vec::new();
        let expected = self.hash.finalize();
        self.stream.by_ref().take(expected.len() as u64 + 1).read_to_end(&mut rest).map_err(unreadable)?;
        match rest.len().cmp(&expected.len()) {
            std::cmp::Ordering::Less => Err(unreadable(io::ErrorKind::UnexpectedEof.into())),
            _ if rest[..expected.len()] != expected[..] => Err(damaged("its checksum is wrong")),
            std::cmp::Ordering::Greater => Err(damaged("other bytes follow its checksum")),
            std::cmp::Ordering::Equal => Ok(()),
        }
    }
}

pub fn damaged(how: &str) -> Error {
    bad_input!("the model file is damaged: {how}").advise("copy it again, or fit it again")
}

fn unreadable(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => damaged("it is cut short"),
        _ => bad_input!("cannot read the model: {error}"),
    }
}

impl<T: Float> Model<'_, T> {
    /// Writes the model to a file. A file that is there is replaced all at once, or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let save = |path: &Path| {
            let (path, old) =
                (fs::canonicalize(path).or_else(|_| std::path::absolute(path))?, fs::metadata(path).ok());
            if old.as_ref().is_some_and(|old| !old.is_file()) {
                return self.write_to(BufWriter::new(File::create(path)?));
            }
            let mut builder = keopsc_runtime::files::with_mode(0o666);
            builder.prefix(".keopsc-");
            let temporary =
                builder.tempfile_in(path.parent().unwrap_or(&path)).map_err(|error| error.kind())?;
            old.into_iter().try_for_each(|old| temporary.as_file().set_permissions(old.permissions()))?;
            self.write_to(BufWriter::new(temporary.as_file()))?;
            temporary.as_file().sync_all()?;
            temporary.persist(path).map(drop).map_err(|failure| failure.error)
        };
        let path = path.as_ref();
        save(path).map_err(|error| {
            Error::new(ErrorKind::Failed, format!("cannot write {}: {error}", path.display()))
        })
    }

    /// Writes what [`Self::save`] does to a stream.
    pub fn write_to(&self, stream: impl Write) -> io::Result<()> {
        match &self.terms {
            Terms::Own(expansion) => self.write_with(expansion, stream),
            Terms::Double(expansion, _) => self.write_with(expansion, stream),
        }
    }

    fn write_with<U: Float>(&self, expansion: &Expansion<'_, U>, stream: impl Write) -> io::Result<()> {
        let mut header = header::write(self, expansion.is_linear()).to_string().into_bytes();
        header.resize((PREFIX + header.len()).next_multiple_of(ALIGNMENT) - PREFIX, b' ');
        let header_len =
            u32::try_from(header.len()).map_err(|_| io::Error::other("the names are too long"))?;

        let mut out = Hashed { stream, hash: Sha256::new() };
        [MAGIC, &VERSION.to_le_bytes()[..], &header_len.to_le_bytes(), &header]
            .iter()
            .try_for_each(|part| out.put(part))?;
        expansion.arrays(self.dim()).iter().try_for_each(|array| out.put_array(array))?;
        self.process().iter().try_for_each(|process| out.put(bytemuck::cast_slice(&process.ratios)))?;
        out.stream.write_all(&out.hash.finalize())?;
        out.stream.flush()
    }
}

impl AnyModel {
    /// Reads a file that [`Model::save`] wrote. One that is damaged, or from a later format, is refused.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        File::open(path).map_err(unreadable).and_then(|file| Self::read_from(BufReader::new(file))).map_err(
            |error| {
                let help = miette::Diagnostic::help(&error).map(|help| help.to_string());
                Error::new(error.kind(), format!("{}: {error}", path.display())).with_help(help)
            },
        )
    }

    /// Reads a model from a stream, to its end.
    pub fn read_from(mut stream: impl Read) -> Result<Self> {
        let mut magic = Vec::new();
        stream.by_ref().take(MAGIC.len() as u64).read_to_end(&mut magic).map_err(unreadable)?;
        if !MAGIC.starts_with(&magic) {
            return Err(Error::input("it is not a keopsc model file, or its start is damaged"));
        }
        let mut input = Hashed { stream, hash: Sha256::new_with_prefix(MAGIC) };
        let [version, header_len] = input.take::<u32>(2)?[..] else { unreachable!("two were read") };
        if version > VERSION {
            let message = format!(
                "the model file has format version {version}, which is newer than this keopsc's {VERSION}"
            );
            return Err(
                Error::input(message).advise("upgrade keopsc; if it is up to date, the file is damaged")
            );
        }
        let header = input.take::<u8>(header_len as usize)?;
        let header: Value =
            serde_json::from_slice(&header).map_err(|_| damaged("its header cannot be read"))?;
        let arithmetic = if version == 1 { &header["dtype"] } else { &header["arithmetic"] };
        match (version, header["dtype"].as_str(), arithmetic.as_str()) {
            (1.., Some("f32"), Some("f32")) => read(input, &header, Terms::Own).map(Self::F32),
            (1.., Some("f32"), Some("f64")) => read(input, &header, Terms::double).map(Self::F32),
            (1.., Some("f64"), Some("f64")) => read(input, &header, Terms::Own).map(Self::F64),
            _ => Err(damaged("its version or its type is unknown")),
        }
    }
}

impl Model<'static, f32> {
    /// Reads a model file of single precision.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        match AnyModel::load(&path)? {
            AnyModel::F32(model) => Ok(model),
            AnyModel::F64(_) => {
                Err(Error::input(format!("{}: the model is in f64", path.as_ref().display()))
                    .advise("use `Model::<f64>::load`, or fit it in f32"))
            }
        }
    }
}

impl Model<'static, f64> {
    /// Reads a model file of either precision.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        match AnyModel::load(path)? {
            AnyModel::F32(model) => model.to_f64(),
            AnyModel::F64(model) => Ok(model),
        }
    }
}

fn read<T: Float, U: Float>(
    mut input: Hashed<impl Read>,
    header: &Value,
    terms: fn(Expansion<'static, U>) -> Terms<'static, T>,
) -> Result<Model<'static, T>> {
    let (dim, centers, outputs) =
        (count(header, "dim")?, count(header, "centers")?, count(header, "outputs")?);
    let is_process = !header["process"].is_null();
    let basis = match header["basis"].as_str() {
        Some("centers") => Basis::Owned(input.take(centers.saturating_mul(dim))?),
        Some("slopes") if !is_process => Basis::Slopes(input.take(dim.saturating_mul(outputs))?),
        _ => return Err(invalid("basis")),
    };
    let coefficients = input.take::<U>(centers.saturating_mul(outputs))?;
    let ratios = input.take::<f64>(if is_process { centers } else { 0 })?;
    input.check_sum()?;

    if !(is_finite(&coefficients) && is_finite(&ratios))
        || matches!(&basis, Basis::Owned(values) | Basis::Slopes(values) if !is_finite(values))
    {
        return Err(damaged("it holds values that are not finite"));
    }
    let coefficients = Array2::from_shape_vec((centers, outputs), coefficients).expect("all were read");
    Ok(Model { header: header::read(header, ratios)?, terms: terms(Expansion { basis, coefficients }) })
}
