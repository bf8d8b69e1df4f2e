//! Writes Parquet, a piece at a time.
//!
//! A type that Parquet cannot hold exactly, such as a `NUMERIC` with no scale, is written as text.
//! Each field names its SQL type, so that Kindred reads back what it wrote.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, StringBuilder};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use kindred_catalog::codec::{ColumnWriter, Zone};
use kindred_catalog::{Result, SqlError, SqlState, SqlType};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;

/// Holds a type's OID and modifier.
pub(crate) const TYPE_KEY: &str = "kindred.type";
const ROW_GROUP_BYTES: usize = 64 << 20;

pub struct ParquetWriter {
    writer: ArrowWriter<Vec<u8>>,
    schema: SchemaRef,
    types: Vec<SqlType>,
}

fn is_native(data_type: &DataType) -> bool {
    match data_type {
        DataType::List(item) => is_native(item.data_type()),
        DataType::LargeBinary
        | DataType::FixedSizeBinary(_)
        | DataType::Interval(_)
        | DataType::Struct(_) => false,
        _ => true,
    }
}

impl ParquetWriter {
    pub fn new(columns: &[(String, SqlType)]) -> Result<Self> {
        if columns.is_empty() {
            return Err(SqlError::unsupported("a Parquet file with no columns"));
        }
        let mut fields = Vec::<Field>::new();
        for (name, sql_type) in columns {
            if fields.iter().any(|field| field.name() == name) {
                let message = format!("a Parquet file cannot have two columns named \"{name}\"");
                return Err(SqlError::new(SqlState::DUPLICATE_COLUMN, message).hint("Rename one with AS."));
            }
            let data_type = Some(sql_type.arrow()).filter(is_native).unwrap_or(DataType::Utf8);
            let note = (TYPE_KEY.to_owned(), format!("{} {}", sql_type.oid(), sql_type.modifier()));
            fields.push(Field::new(name, data_type, true).with_metadata(HashMap::from([note])));
        }
        let schema = Arc::new(Schema::new(fields));
        let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
        let writer =
            ArrowWriter::try_new(Vec::new(), schema.clone(), Some(properties)).map_err(SqlError::internal)?;
        Ok(Self { writer, schema, types: columns.iter().map(|(_, sql_type)| *sql_type).collect() })
    }

    /// Returns the file's next bytes, of which there may be none yet.
    pub fn write(&mut self, batch: &RecordBatch) -> Result<Vec<u8>> {
        let stored = |(values, sql_type): (&ArrayRef, &SqlType)| match is_native(&sql_type.arrow()) {
            true => Ok(arrow::compute::cast(values, &sql_type.arrow())?),
            false => as_text(values, *sql_type),
        };
        let columns = batch.columns().iter().zip(&self.types).map(stored).collect::<Result<_>>()?;
        self.writer
            .write(&RecordBatch::try_new(self.schema.clone(), columns)?)
            .map_err(SqlError::internal)?;
        if self.writer.memory_size() > ROW_GROUP_BYTES {
            self.writer.flush().map_err(SqlError::internal)?;
        }
        Ok(std::mem::take(self.writer.inner_mut()))
    }

    /// Returns the file's last bytes.
    pub fn finish(&mut self) -> Result<Vec<u8>> {
        self.writer.finish().map_err(SqlError::internal)?;
        Ok(std::mem::take(self.writer.inner_mut()))
    }
}

/// Each value as PostgreSQL prints it.
fn as_text(values: &ArrayRef, sql_type: SqlType) -> Result<ArrayRef> {
    let writer = ColumnWriter::typed(values, sql_type, Zone::UTC)?;
    let (mut texts, mut text) = (StringBuilder::new(), Vec::new());
    for row in 0..values.len() {
        if writer.is_null(row) {
            texts.append_null();
        } else {
            text.clear();
            writer.write_text(row, &mut text);
            texts.append_value(String::from_utf8_lossy(&text));
        }
    }
    Ok(Arc::new(texts.finish()))
}
