//! Opens what the user names on the command line: numbers, grids, files and pipes, or some of their columns.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use crate::array::Array;
use crate::failure::{Failure, Result};
use crate::read::frame::Frame;
use crate::read::labels::Labels;
use crate::read::stored::Stored;
use crate::read::{Content, grid, inline, table, unreadable};
use crate::{overwrite, ranks, trace};

/// What `--header` says.
pub static HAS_HEADER: OnceLock<bool> = OnceLock::new();

thread_local! {
    /// A pipe can be read only once, and several options may take columns of it.
    static OPENED: RefCell<HashMap<PathBuf, Stored>> = RefCell::default();
}

/// Reads `source`: numbers such as `1,2,3`, a grid, `-` for standard input, or a file of any format.
pub fn array(source: &Path) -> Result<Array> {
    if let Some(numbers) = source.to_str().and_then(inline::parse) {
        return Ok(numbers);
    } else if let Some(axes) = source.to_str().and_then(|text| text.strip_prefix(grid::PREFIX)) {
        return grid::parse(axes);
    }
    let _span = tracing::trace_span!(target: trace::TIMELINE, "read", file = %source.display()).entered();
    let array = content(source, true).and_then(|content| content.into_array(&source.display()));
    array.map_err(|failure| failure.within(source.display()))
}

/// Reads the class labels of this many points, from any source of an array or from a list of names.
pub fn labels(source: &Path, points: usize) -> Result<Labels> {
    let labels = match source.to_str().and_then(inline::parse) {
        Some(numbers) => Labels::of_numbers(&numbers, points),
        None => content(source, true).and_then(|content| content.into_labels(points, &source.display())),
    };
    labels.map_err(|failure| failure.within(source.display()))
}

/// A table with named columns, and those of them that `source` chooses.
pub fn frame(source: &Path) -> Result<(Box<dyn Frame>, Vec<usize>)> {
    content(source, false).and_then(Content::into_frame)
}

/// The name of the one column of labels, if it has one.
pub fn label_name(source: &Path) -> Vec<String> {
    let names = content(source, true).and_then(Content::into_frame).map(|(frame, columns)| {
        columns.last().map(|&column| frame.names()[column].clone()).filter(|name| !name.is_empty())
    });
    names.ok().flatten().into_iter().collect()
}

/// Whether `source` has labels for this many points, none of them a number.
pub fn has_text_labels(source: &Path, points: usize) -> bool {
    labels(source, points).is_ok_and(|labels| !labels.classes.iter().any(|class| table::is_number(class)))
}

/// Reads a text file in any of the encodings that editors write.
pub fn text_file(path: &Path) -> Result<String> {
    let content = open(path, false).and_then(|stored| Content::new(stored, None, None));
    content.and_then(Content::into_text).map_err(|failure| failure.within(path.display()))
}

/// The file and the columns of `FILE:COLUMNS`. A file's own name may have colons.
fn split(source: &Path) -> (&Path, Option<&str>) {
    let text = source.to_str().filter(|_| !source.exists()).unwrap_or_default();
    let parts = text.rmatch_indices(':').map(|(at, _)| (Path::new(&text[..at]), Some(&text[at + 1..])));
    parts
        .into_iter()
        .find(|(file, _)| *file == Path::new("-") || file.exists() && !file.is_dir())
        .unwrap_or((source, None))
}

fn content(source: &Path, is_array: bool) -> Result<Content<'_>> {
    let (path, selection) = split(source);
    let stored = open(path, is_array && selection.is_none()).map_err(|failure| match path.to_str() {
        Some(text) if inline::resembles(text) && !path.exists() => {
            failure.fix("if these are numbers, write them as 0.5, 1,2,3 or, for several rows, '1,2;3,4'")
        }
        _ => failure,
    })?;
    Content::new(stored, selection, HAS_HEADER.get().copied())
}

/// Opens a file, a pipe, or `-`.
fn open(path: &Path, is_array: bool) -> Result<Stored> {
    overwrite::check_input(path, is_array)?;
    let is_stdin = path == Path::new("-") || path == Path::new("/dev/stdin");
    if ranks::rank().is_some()
        && (is_stdin || path.metadata().is_ok_and(|file| !file.is_file() && !file.is_dir()))
    {
        return Err(
            Failure::input("MPI ranks cannot share a pipe").fix("give a file that every rank can read")
        );
    }
    if let Some(stored) = OPENED.with_borrow(|opened| opened.get(path).cloned()) {
        return Ok(stored);
    }
    let file = if is_stdin { keopsc_runtime::files::stdin() } else { File::open(path) };
    let stored = Stored::of_file(file.map_err(unreadable)?)?;
    OPENED.with_borrow_mut(|opened| opened.insert(path.to_owned(), stored.clone()));
    Ok(stored)
}
