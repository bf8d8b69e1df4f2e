//! Reads Parquet, and gives each of its types the SQL type that holds it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, StringBuilder};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, FieldRef};
use arrow::json::writer::{EncoderOptions, make_encoder};
use kindred_catalog::codec::{ColumnBuilder, ColumnWriter, Zone};
use kindred_catalog::{Result, SqlType};
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder};

use crate::names::Names;
use crate::parquet_writer::TYPE_KEY;
use crate::reading::Reading;
use crate::text::{COLUMNS_MAX, Kind, bad_file, too_many_columns};
use crate::{BATCH_ROWS, open};

pub(crate) struct Parquet {
    path: PathBuf,
    batches: ParquetRecordBatchReader,
    pub names: Vec<String>,
    pub types: Vec<SqlType>,
    pub rows: u64,
}

/// The library panics on some damaged files.
fn guarded<T, E: ToString>(path: &Path, read: impl FnOnce() -> Result<T, E>) -> Result<T> {
    let read = catch_unwind(AssertUnwindSafe(read)).map(|read| read.map_err(|error| error.to_string()));
    read.unwrap_or_else(|_| Err("It is damaged.".to_owned()))
        .map_err(|cause| bad_file(format!("cannot read \"{}\" as Parquet", path.display())).detail(cause))
}

/// The type that its values can be cast to without loss, if there is one. Others are read as text.
fn held_as(data_type: &DataType) -> Option<SqlType> {
    use DataType::*;
    Some(match data_type {
        Boolean => SqlType::Boolean,
        Int8 | UInt8 | Int16 => SqlType::SmallInt,
        UInt16 | Int32 => SqlType::Integer,
        UInt32 | Int64 => SqlType::BigInt,
        UInt64 => SqlType::Numeric(Some((20, 0))),
        Float16 | Float32 => SqlType::Real,
        Float64 => SqlType::Double,
        &(Decimal32(precision, scale @ 0..)
        | Decimal64(precision, scale @ 0..)
        | Decimal128(precision, scale @ 0..)) => {
            SqlType::Numeric(Some((precision.into(), scale.unsigned_abs().into())))
        }
        Null | Utf8 | LargeUtf8 | Utf8View => SqlType::Text,
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => SqlType::Bytea,
        Date32 | Date64 => SqlType::Date,
        Time32(_) | Time64(_) => SqlType::Time,
        Timestamp(_, None) => SqlType::Timestamp,
        Timestamp(_, Some(_)) => SqlType::TimestampTz,
        Duration(_) | Interval(_) => SqlType::Interval,
        Dictionary(_, values) => held_as(values)?,
        List(item) | LargeList(item) | FixedSizeList(item, _) => held_as(item.data_type())
            .filter(|item| item.can_be_item() && item.base().arrow() == item.arrow())?
            .array(),
        _ => return None,
    })
}

fn sql_type(field: &Field) -> SqlType {
    let noted = || {
        let (oid, modifier) = field.metadata().get(TYPE_KEY)?.split_once(' ')?;
        let noted = SqlType::from_oid(oid.parse().ok()?)?;
        // A file's word on a modifier is not to be trusted, and its values fit without one.
        (modifier == "-1" || held_as(field.data_type()).is_none_or(|held| held.base() != noted))
            .then_some(noted)
    };
    let fallback = if field.data_type().is_nested() { SqlType::Jsonb } else { SqlType::Numeric(None) };
    noted().or_else(|| held_as(field.data_type())).unwrap_or(fallback)
}

impl Parquet {
    pub fn open(path: &Path) -> Result<Self> {
        let file = open(path)?;
        let builder = guarded(path, || ParquetRecordBatchReaderBuilder::try_new(file))?;
        let (fields, rows) =
            (builder.schema().fields().clone(), builder.metadata().file_metadata().num_rows());
        if fields.len() > COLUMNS_MAX {
            return Err(too_many_columns());
        }
        let mut names = Names::default();
        fields.iter().for_each(|field| _ = names.add(field.name()));
        let is_uuid = |name: &String| {
            let mut columns = builder.parquet_schema().columns().iter();
            columns.any(|column| {
                column.path().parts() == std::slice::from_ref(name)
                    && column.logical_type_ref() == Some(&parquet::basic::LogicalType::Uuid)
            })
        };
        let typed = |field: &FieldRef| match field.data_type() {
            DataType::FixedSizeBinary(16) if is_uuid(field.name()) => SqlType::Uuid,
            _ => sql_type(field),
        };
        let types = fields.iter().map(typed).collect();
        let batches = guarded(path, || builder.with_batch_size(BATCH_ROWS).build())?;
        Ok(Self { path: path.to_owned(), batches, names: names.list, types, rows: rows.unsigned_abs() })
    }

    pub fn next(&mut self) -> Result<Option<RecordBatch>> {
        guarded(&self.path, || self.batches.next().transpose())
    }

    /// Appends one of a batch's columns. Each value passes through a codec, which checks it.
    pub fn append(
        &self,
        batch: &RecordBatch,
        column: usize,
        reading: &Reading,
        builder: &mut ColumnBuilder,
    ) -> Result<()> {
        let (values, field) = (batch.column(column), &batch.schema_ref().fields()[column]);
        let held = if self.types[column] == SqlType::Uuid && values.data_type() == &SqlType::Uuid.arrow() {
            Some(SqlType::Uuid)
        } else {
            held_as(values.data_type())
        };
        let unfit = |error| bad_file("a value does not fit its type").detail(format!("{error}"));
        let values = match held {
            None if values.data_type().is_nested() => as_json(field, values).map_err(unfit)?,
            _ => {
                let strictly = CastOptions { safe: false, ..CastOptions::default() };
                cast_with_options(values, &held.unwrap_or(SqlType::Text).arrow(), &strictly).map_err(unfit)?
            }
        };
        let writer = ColumnWriter::typed(&values, held.unwrap_or(SqlType::Text), Zone::UTC)?;
        let (mut bytes, mut scratch) = (Vec::new(), String::new());
        for row in 0..values.len() {
            bytes.clear();
            if writer.is_null(row) {
                builder.push_null();
            } else if held == Some(reading.sql_type) {
                writer.write_binary(row, &mut bytes);
                builder.push_binary(&bytes)?;
            } else {
                writer.write_text(row, &mut bytes);
                reading.push(&String::from_utf8_lossy(&bytes), Kind::Literal, builder, &mut scratch)?;
            }
        }
        Ok(())
    }
}

fn as_json(field: &FieldRef, values: &ArrayRef) -> Result<ArrayRef, arrow::error::ArrowError> {
    let options = EncoderOptions::default().with_explicit_nulls(true);
    let (mut encoder, mut texts, mut text) =
        (make_encoder(field, values, &options)?, StringBuilder::new(), Vec::new());
    for row in 0..values.len() {
        text.clear();
        if !encoder.is_null(row) {
            encoder.encode(row, &mut text);
        }
        texts.append_option((!text.is_empty()).then(|| String::from_utf8_lossy(&text)));
    }
    Ok(Arc::new(texts.finish()))
}
