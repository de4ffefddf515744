//! Unpacks gzip, and one member of a zip archive such as `.npz`.

use std::cell::Cell;
use std::io::{self, Read};

use flate2::read::MultiGzDecoder;
use zip::ZipArchive;

use super::frame::listed;
use super::stored::{Stored, check_expansion};
use crate::failure::{Failure, Result, bad_input};

/// Zip archives that are something else: a member's name, theirs, and the way out.
const OTHERS: [(&str, &str, &str); 3] = [
    ("[Content_Types].xml", "an Excel workbook", "save the sheet as CSV"),
    ("META-INF/manifest.xml", "an OpenDocument spreadsheet", "save the sheet as CSV"),
    ("data.pkl", "a PyTorch file", "save one array with numpy.save"),
];

struct Counting<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Counting<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&count| self.1.set(self.1.get() + count as u64))
    }
}

pub fn gunzip(stored: &Stored) -> Result<Stored> {
    let taken = Cell::new(0);
    Stored::unpacked(MultiGzDecoder::new(Counting(stored.reader()?, &taken)), || taken.get())
        .map_err(|failure| failure.within("gzip"))
}

/// The member that `selection` starts with, or the only one. The rest of the selection is left.
pub fn member(stored: &Stored, selection: &mut Option<&str>) -> Result<Stored> {
    let damaged = |error| bad_input!("the zip archive (.npz, .zip) cannot be read: {error}");
    let mut reader = stored.reader()?;
    let len = reader.seek(io::SeekFrom::End(0)).map_err(super::unreadable)?;
    let mut archive = ZipArchive::new(reader).map_err(damaged)?;
    let mut members = Vec::new();
    for number in 0..archive.len() {
        let member = archive.by_index_raw(number).map_err(damaged)?;
        let name = String::from_utf8_lossy(member.name_raw());
        if let Some((_, format, fix)) = OTHERS.iter().find(|other| name.ends_with(other.0)) {
            return Err(bad_input!("the file is {format}").fix(fix));
        } else if !name.ends_with('/') && !name.starts_with("__MACOSX") {
            members.push((name.strip_suffix(".npy").unwrap_or(&name).to_owned(), number));
        }
    }
    let (name, rest) = selection
        .map(|all| all.split_once(':').map_or((all, None), |(name, rest)| (name, Some(rest))))
        .unzip();
    let number = match (members.iter().find(|member| Some(&*member.0) == name), &members[..]) {
        (Some(member), _) => {
            *selection = rest.flatten();
            member.1
        }
        (None, [only]) => only.1,
        _ => {
            let fault = name.map_or("the archive has several members".into(), |name| {
                format!("the archive has no `{name}`")
            });
            let names: Vec<String> = members.into_iter().map(|member| member.0).collect();
            return Err(Failure::input(fault).fix(format!("write FILE:NAME, with one of {}", listed(&names))));
        }
    };
    let member = archive.by_index(number).map_err(damaged)?;
    let packed = member.compressed_size().min(len);
    check_expansion(packed, member.size())?;
    Stored::unpacked(member, || packed)
}
