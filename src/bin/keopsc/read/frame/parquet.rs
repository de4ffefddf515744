//! A Parquet file as a frame. Only the chosen columns are decoded.

use std::fmt::Write;
use std::io;
use std::panic::{self, AssertUnwindSafe};

use chrono::DateTime;
use csv::StringRecord;
use parquet::basic::{LogicalType, TimeUnit};
use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::schema::types::{Type, TypePtr};

use super::{Frame, Names, Place, Row, Visit};
use crate::failure::{Failure, Result, bad_input};
use crate::read::stored::{Stored, check_expansion};
use crate::read::unreadable;

pub struct Parquet {
    reader: SerializedFileReader<std::fs::File>,
    bytes: u64,
    fields: Vec<TypePtr>,
    names: Names,
}

/// The crate panics on some damage, and on types that it lacks.
fn guarded<T>(work: impl FnOnce() -> std::result::Result<T, ParquetError>) -> Result<T> {
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    panic::set_hook(hook);
    let reason = |panic: Box<dyn std::any::Any + Send>| {
        panic.downcast::<String>().map_or("it is damaged".into(), |text| *text)
    };
    let outcome = outcome.map_err(reason).and_then(|own| own.map_err(|error| error.to_string()));
    outcome.map_err(|reason| bad_input!("the Parquet file cannot be read: {reason}"))
}

impl Parquet {
    pub fn open(stored: &Stored) -> Result<Self> {
        let mut reader = stored.reader()?;
        let copy =
            || tempfile::tempfile().and_then(|mut copy| io::copy(&mut reader, &mut copy).map(|_| copy));
        let file = stored.file().map_or_else(copy, |file| file.try_clone()).map_err(unreadable)?;
        let bytes = file.metadata().map_err(unreadable)?.len();
        let reader = guarded(|| SerializedFileReader::new(file))?;
        let fields = guarded(|| Ok(reader.metadata().file_metadata().schema().get_fields().to_vec()))?;
        if fields.is_empty() {
            return Err(Failure::input("the Parquet file has no columns"));
        }
        // pandas saves its row numbers under such a name.
        let name = |field: &TypePtr| {
            if field.name().starts_with("__index_level_") { "" } else { field.name() }.to_owned()
        };
        Ok(Self { reader, bytes, names: fields.iter().map(name).collect(), fields })
    }

    fn check_size(&self, columns: &[usize]) -> Result<()> {
        let size = |group: &parquet::file::metadata::RowGroupMetaData| {
            let is_chosen = |name: &String| columns.iter().any(|&column| self.fields[column].name() == name);
            let chosen =
                group.columns().iter().filter(|own| own.column_path().parts().first().is_some_and(is_chosen));
            let each =
                chosen.map(|own| own.uncompressed_size().max(group.num_rows().saturating_mul(8)) as u64);
            each.fold(0, u64::saturating_add)
        };
        check_expansion(
            self.bytes,
            self.reader.metadata().row_groups().iter().map(size).fold(0, u64::saturating_add),
        )
    }
}

fn write(field: &Field, is_nanoseconds: bool, text: &mut String) -> std::fmt::Result {
    let time = match *field {
        Field::Null => return Ok(()),
        Field::Str(ref own) => return text.write_str(own),
        Field::Float(value) => return write!(text, "{:?}", f64::from(value)),
        Field::Double(value) => return write!(text, "{value:?}"),
        Field::Long(value) if is_nanoseconds => Some(DateTime::from_timestamp_nanos(value)),
        Field::TimestampMillis(value) => DateTime::from_timestamp_millis(value),
        Field::TimestampMicros(value) => DateTime::from_timestamp_micros(value),
        ref other => return write!(text, "{other}"),
    };
    time.map_or(Ok(()), |time| write!(text, "{}", time.naive_utc()))
}

impl Frame for Parquet {
    fn names(&self) -> &Names {
        &self.names
    }

    fn usual_columns(&self) -> Vec<usize> {
        (0..self.names.len()).filter(|&column| !self.names[column].is_empty()).collect()
    }

    fn scan(&self, columns: &[usize], visit: &mut Visit<'_>) -> Result<()> {
        let mut decoded = columns.to_vec();
        decoded.sort_unstable();
        decoded.dedup();
        if let Some(&nested) = decoded.iter().find(|&&column| self.fields[column].is_group()) {
            return Err(bad_input!("{} holds lists or records", self.describe(nested))
                .fix("leave it out, or save each of its parts as a column"));
        }
        self.check_size(&decoded)?;
        let columns: &Vec<usize> =
            &columns.iter().map(|column| decoded.partition_point(|own| own < column)).collect();
        let fields: Vec<TypePtr> = decoded.iter().map(|&column| self.fields[column].clone()).collect();
        let is_nanoseconds = |field: &TypePtr| matches!(field.get_basic_info().logical_type_ref(), Some(LogicalType::Timestamp(own)) if own.unit == TimeUnit::NANOS);
        let nanoseconds: Vec<bool> = fields.iter().map(is_nanoseconds).collect();
        let (mut record, mut text) = (StringRecord::new(), String::new());
        guarded(|| {
            let name = self.reader.metadata().file_metadata().schema().name();
            let rows = self
                .reader
                .get_row_iter(Some(Type::group_type_builder(name).with_fields(fields).build()?))?;
            for (row, number) in rows.zip(1..) {
                record.clear();
                for ((_, field), &is_nanoseconds) in row?.get_column_iter().zip(&nanoseconds) {
                    text.clear();
                    write(field, is_nanoseconds, &mut text)
                        .map_err(|error| ParquetError::General(error.to_string()))?;
                    record.push_field(&text);
                }
                if let Err(failure) = visit(Row { place: Place("row", number), record: &record, columns }) {
                    return Ok(Err(failure));
                }
            }
            Ok(Ok(()))
        })?
    }
}
