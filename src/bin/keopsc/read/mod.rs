//! Turns bytes into arrays, labels and data frames.

mod archive;
mod formats;
pub mod frame;
pub mod grid;
pub mod inline;
pub mod labels;
mod npy;
pub mod stored;
pub mod table;
pub mod text;

use std::fmt::Display;
use std::io::{self, ErrorKind};

use self::formats::Format;
use self::frame::{Frame, Names, counted, delimited, parquet, ply};
use self::labels::Labels;
use self::stored::Stored;
use crate::array::{Array, shape_text};
use crate::failure::{Failure, Result, bad_input};

/// What a source holds. Its first bytes tell, and not its name.
pub struct Content<'a> {
    stored: Stored,
    format: Format,
    /// Its columns, as in `lon,lat`.
    selection: Option<&'a str>,
    /// Whether a text table has a header, if the user has said.
    header: Option<bool>,
}

impl<'a> Content<'a> {
    pub fn new(mut stored: Stored, mut selection: Option<&'a str>, header: Option<bool>) -> Result<Self> {
        // An archive may hold itself.
        for _ in 0..3 {
            stored = match formats::of(&stored.start()?)? {
                Format::Gzip => archive::gunzip(&stored)?,
                Format::Zip => archive::member(&stored, &mut selection)?,
                format => return Ok(Self { stored, format, selection, header }),
            };
        }
        Err(Failure::input("the file is compressed more than twice").fix("unpack it"))
    }

    pub fn into_text(self) -> Result<String> {
        match self.format {
            Format::Text | Format::Counted(_) => text::read(&self.stored),
            _ => Err(Failure::input("the file is not text")),
        }
    }

    /// With the columns that were chosen, or that its format has for points.
    pub fn into_frame(self) -> Result<(Box<dyn Frame>, Vec<usize>)> {
        let frame: Box<dyn Frame> = match self.format {
            Format::Parquet => Box::new(parquet::Parquet::open(&self.stored)?),
            Format::Ply => Box::new(ply::Ply::open(self.stored)?),
            Format::Counted(kind) => Box::new(counted::Counted::new(self.stored, kind)),
            Format::Text => Box::new(delimited::Delimited::open(self.stored, self.header)?),
            _ => return Err(Failure::input("a .npy array has no named columns").fix("give it by --x")),
        };
        let columns = match self.selection {
            Some(selection) => frame::select(frame.names(), selection)?,
            None => frame.usual_columns(),
        };
        Ok((frame, columns))
    }

    /// `name` is for the log.
    pub fn into_array(self, name: &dyn Display) -> Result<Array> {
        let is_chosen = self.selection.is_some();
        let array = match (&self.format, self.selection) {
            (Format::Npy, None) => npy::read(&self.stored)?.into_array()?,
            (Format::Npy, Some(selection)) => {
                let array = npy::read(&self.stored)?.into_array()?;
                let [_, width] = array.shape[..] else {
                    return Err(bad_input!(
                        "an array of shape {} has no columns to choose",
                        shape_text(&array.shape)
                    ));
                };
                array.with_columns(&frame::select(&Names::from_iter(vec![String::new(); width]), selection)?)
            }
            (Format::Text, None) => table::read(text::reader(&self.stored)?, self.header, name)?,
            _ => self.into_frame().and_then(|(frame, columns)| frame::array(&*frame, &columns))?,
        };
        Ok(Array { is_chosen, ..array })
    }

    pub fn into_labels(self, points: usize, name: &dyn Display) -> Result<Labels> {
        match (&self.format, self.selection) {
            (Format::Npy, None) => npy::read(&self.stored)?.into_labels(points),
            (Format::Npy, _) => Labels::of_numbers(&self.into_array(name)?, points),
            (Format::Text, None) => Labels::of_text(&text::read(&self.stored)?, points, name),
            _ => {
                let (frame, columns) = self.into_frame()?;
                let labels = frame::labels(&*frame, columns[0], |_| true)?;
                labels::check_shape(&[labels.of_rows.len(), columns.len()], points).map(|()| labels)
            }
        }
    }
}

pub fn unreadable(error: io::Error) -> Failure {
    match error.kind() {
        ErrorKind::OutOfMemory => too_large(),
        _ => bad_input!("cannot read the file: {error}"),
    }
}

pub fn too_large() -> Failure {
    Failure::job("there is not enough memory to read the file")
        .fix("save it as .npy, which is mapped and not read in")
}
