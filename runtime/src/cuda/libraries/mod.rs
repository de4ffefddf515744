//! cuBLAS and cuSOLVER, which are loaded where they are found.

mod cublas;
mod cusolver;

use std::ffi::c_int;
use std::path::PathBuf;

use libloading::Library;

pub use cublas::Cublas;
pub use cusolver::Cusolver;

use super::driver_version;
use crate::{Error, environment, library};

/// A matrix of `f32` or `f64` in a GPU's memory, by rows or by columns.
///
/// As for a launch, the caller must have sized its buffer: nothing here can check that.
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    pub address: u64,
    pub shape: [usize; 2],
    /// In elements.
    pub strides: [isize; 2],
    pub is_single: bool,
}

impl Matrix {
    /// The leading dimension of the column-major matrix in its memory, and whether that is its transpose.
    fn column_major(self) -> Result<(c_int, bool), Error> {
        let [rows, columns] = self.shape.map(|len| len.max(1) as isize);
        let (leading, is_transposed) = match self.strides {
            [1, _] if columns == 1 => (rows, false),
            [1, leading] if leading >= rows => (leading, false),
            [leading, 1] if leading >= columns => (leading, true),
            _ => return Err(Error::InvalidArgument(format!("{self:?} lies neither by rows nor by columns"))),
        };
        Ok((int(leading as usize)?, is_transposed))
    }
}

fn int(len: usize) -> Result<c_int, Error> {
    c_int::try_from(len).map_err(|_| Error::InvalidArgument(format!("{len} is too large a side for cuBLAS")))
}

fn check(call: &'static str, status: u32) -> Result<(), Error> {
    if status == 0 {
        Ok(())
    } else {
        Err(Error::Library { name: call, reason: format!("it gave status {status}") })
    }
}

/// Opens `lib{name}.so` for good, or gives `None` if there is none. `majors` are its versions in CUDA 13 and 12.
///
/// The `variable` names the file, or is 0 for none.
fn open(name: &'static str, variable: &str, majors: [u32; 2]) -> Result<Option<&'static Library>, Error> {
    // SAFETY: the library is one that the user installed or named as NVIDIA's.
    let open = |path: PathBuf| unsafe { library::open(&path) }.map(|library| &*Box::leak(Box::new(library)));
    match environment::setting(variable) {
        Some(value) if value == "0" => return Ok(None),
        Some(path) => return open(path.into()).map(Some).map_err(|reason| Error::Library { name, reason }),
        None => {}
    }
    let files: Vec<_> = majors[usize::from(driver_version()? < 13_000)..]
        .iter()
        .map(|major| format!("lib{name}.so.{major}"))
        .collect();
    // A toolkit and the wheels for CUDA 13 keep it beside NVRTC. Those for CUDA 12 give it a folder of its own.
    let folders =
        crate::nvrtc::folders().flat_map(|folder| [folder.join(format!("../../{name}/lib")), folder]);
    let installed = folders.flat_map(|folder| files.iter().map(move |file| folder.join(file)));
    // The bare name comes first, since it finds the copy that the process has already.
    Ok(files
        .iter()
        .map(PathBuf::from)
        .chain(installed.filter(|path| path.is_file()))
        .find_map(|path| open(path).ok()))
}
