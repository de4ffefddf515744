//! Reads what the user names on the command line: numbers, `.npy` files, text tables and formula files.

mod inline;
mod npy;
mod table;
mod text;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::array::Array;
use crate::failure::{Failure, Result};

/// Reads `source`: numbers such as `1,2,3`, `-` for standard input, or a file of either format.
pub fn array(source: &Path) -> Result<Array> {
    if let Some(numbers) = source.to_str().and_then(inline::parse) {
        return Ok(numbers);
    }
    array_file(source).map_err(|failure| failure.within(source.display()))
}

/// Reads a text file in any of the encodings that editors write.
pub fn text_file(path: &Path) -> Result<String> {
    open(path).and_then(|(file, _)| text::read(file)).map_err(|failure| failure.within(path.display()))
}

fn array_file(path: &Path) -> Result<Array> {
    let (mut file, size) = open(path).map_err(|failure| match path.to_str() {
        Some(text) if inline::resembles(text) && !path.exists() => {
            failure.fix("if these are numbers, write them as 0.5, 1,2,3 or, for several rows, '1,2;3,4'")
        }
        _ => failure,
    })?;
    let mut start = Vec::new();
    file.by_ref().take(npy::MAGIC.len() as u64).read_to_end(&mut start).map_err(unreadable)?;
    let whole = start.as_slice().chain(file);
    if start == npy::MAGIC {
        return npy::read(whole, size);
    }
    if !start.is_empty() && npy::MAGIC.starts_with(&start) {
        return Err(npy::cut_in_header());
    }
    table::parse(&text::read(whole)?, &path.display())
}

/// Opens a file or a pipe, and gives its size if it has one.
fn open(path: &Path) -> Result<(Box<dyn Read>, Option<u64>)> {
    if path == Path::new("-") {
        return Ok((Box::new(io::stdin()), None));
    }
    let file = File::open(path).map_err(unreadable)?;
    let size = file.metadata().ok().filter(|metadata| metadata.is_file()).map(|metadata| metadata.len());
    Ok((Box::new(file), size))
}

fn unreadable(error: io::Error) -> Failure {
    Failure::input(format!("cannot read the file: {error}"))
}
