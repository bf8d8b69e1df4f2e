//! Turns a block of records into a batch, or names the line, column and value that it cannot take.

use std::sync::Arc;

use arrow::array::{RecordBatch, new_null_array};
use arrow::datatypes::{Schema, SchemaRef};
use kindred_catalog::codec::{ColumnBuilder, Zone, quoted_within, text_of};
use kindred_catalog::{Column, Result, SqlError, Table};

use super::format::{Format, Header};
use super::records::Records;
use super::splitter::Block;
use super::{bad_format, hints, place};

/// How much of a line or value an error's context repeats, as in PostgreSQL.
const CONTEXT_CHARACTERS_MAX: usize = 100;

/// One of the columns that the file holds.
pub(super) struct FileColumn {
    /// Its position in the table.
    pub position: usize,
    pub column: Column,
    pub force_null: bool,
    pub force_not_null: bool,
}

pub struct BlockParser {
    table: String,
    schema: SchemaRef,
    columns: Vec<FileColumn>,
    format: Format,
    zone: Zone,
    now: i64,
}

pub struct ParsedBlock {
    /// Every column of the table, NULL where the file lacks it. All are marked nullable, since the
    /// table's constraints have yet to be checked. It may have no rows.
    pub batch: RecordBatch,
    /// Each row's line in the stream, from 1.
    pub lines: Vec<u64>,
}

impl BlockParser {
    pub(super) fn new(table: &Table, columns: Vec<FileColumn>, format: Format, zone: Zone, now: i64) -> Self {
        let fields: Vec<_> =
            table.visible_columns().iter().map(|column| column.sql_type.field(&column.name, true)).collect();
        Self { table: table.name.clone(), schema: Arc::new(Schema::new(fields)), columns, format, zone, now }
    }

    /// How many fields each record has.
    pub fn column_count(&self) -> usize {
        self.columns.len()
    }

    /// Whether the file has the column at this position of the table.
    pub fn reads(&self, position: usize) -> bool {
        self.columns.iter().any(|file| file.position == position)
    }

    pub fn parse(&self, block: &Block) -> Result<ParsedBlock> {
        let text = text_of(&block.bytes).map_err(|error| self.locate_bad_encoding(error, block))?;
        let mut records =
            Records::new(text, block.first_line, block.newline, self.format.syntax, &self.format.null);
        // A row takes at least a byte for each field, however many empty lines there are.
        let line_count = memchr::memchr_iter(block.newline, &block.bytes).count();
        let rows_max = line_count.min(text.len() / self.columns.len().max(1)) + 1;
        let new_builder = |file: &FileColumn| {
            ColumnBuilder::new(file.column.sql_type, self.zone.clone(), rows_max).at(self.now)
        };
        let mut builders: Vec<_> = self.columns.iter().map(new_builder).collect();
        let mut lines = Vec::with_capacity(rows_max);
        let mut is_header = block.first_line == 1 && self.format.header != Header::None;
        while records.advance().map_err(|error| self.in_line(error, &records))? {
            if std::mem::take(&mut is_header) {
                self.check_header(&records)?;
            } else if records.field_count() == self.columns.len() {
                self.append_row(&records, &mut builders)?;
                lines.push(records.line());
            } else if !records.raw().is_empty() {
                return Err(self.wrong_field_count(&records));
            }
        }
        let mut arrays = vec![None; self.schema.fields().len()];
        for (file, builder) in self.columns.iter().zip(&mut builders) {
            arrays[file.position] = Some(builder.finish());
        }
        let arrays = arrays.into_iter().zip(self.schema.fields());
        let arrays = arrays
            .map(|(array, field)| array.unwrap_or_else(|| new_null_array(field.data_type(), lines.len())));
        Ok(ParsedBlock { batch: RecordBatch::try_new(self.schema.clone(), arrays.collect())?, lines })
    }

    #[inline]
    fn append_row(&self, records: &Records<'_>, builders: &mut [ColumnBuilder]) -> Result<()> {
        let null = self.format.null.as_str();
        for ((field, file), builder) in records.fields().zip(&self.columns).zip(builders) {
            let value = match field {
                Some(value) if !(file.force_null && value == null) => value,
                None if file.force_not_null => null,
                _ => {
                    builder.push_null();
                    continue;
                }
            };
            builder.push_text(value).map_err(|error| self.bad_value(error, records, &file.column, value))?;
        }
        Ok(())
    }

    fn check_header(&self, records: &Records<'_>) -> Result<()> {
        if self.format.header != Header::Match {
            return Ok(());
        }
        let (got, expected) = (records.field_count(), self.columns.len());
        if got != expected {
            let error =
                bad_format(format!("wrong number of fields in header line: got {got}, expected {expected}"));
            let hint = hints::for_field_count(records, &self.columns, &self.format);
            return Err(self.in_line(error.hint(hint), records));
        }
        for (index, (field, file)) in records.fields().zip(&self.columns).enumerate() {
            let name = &file.column.name;
            let got = match field {
                Some(field) if field == name => continue,
                Some(field) => quoted_within(field, CONTEXT_CHARACTERS_MAX),
                None => format!("null value (\"{}\")", self.format.null),
            };
            let message = format!(
                "column name mismatch in header line field {}: got {got}, expected \"{name}\"",
                index + 1
            );
            return Err(self.in_line(bad_format(message).hint(hints::for_header_name(field, name)), records));
        }
        Ok(())
    }

    #[cold]
    fn wrong_field_count(&self, records: &Records<'_>) -> SqlError {
        let message = match self.columns.get(records.field_count()) {
            Some(file) => format!("missing data for column \"{}\"", file.column.name),
            None => "extra data after last expected column".to_owned(),
        };
        let error = bad_format(message)
            .detail(format!(
                "Expected {} fields, but the line has {}.",
                self.columns.len(),
                records.field_count()
            ))
            .hint(hints::for_field_count(records, &self.columns, &self.format));
        self.in_line(error, records)
    }

    #[cold]
    fn bad_value(&self, error: SqlError, records: &Records<'_>, column: &Column, value: &str) -> SqlError {
        let (place, shown) =
            (place(&self.table, records.line()), quoted_within(value, CONTEXT_CHARACTERS_MAX));
        let error = error.context(format!("{place}, column {}: {shown}", column.name));
        match hints::for_value(value, column.sql_type, records, &self.columns, &self.format) {
            Some(hint) => error.hint(hint),
            None => error,
        }
    }

    #[cold]
    fn in_line(&self, error: SqlError, records: &Records<'_>) -> SqlError {
        let shown = quoted_within(records.raw(), CONTEXT_CHARACTERS_MAX);
        error.context(format!("{}: {shown}", place(&self.table, records.line())))
    }

    #[cold]
    fn locate_bad_encoding(&self, error: SqlError, block: &Block) -> SqlError {
        let valid = block.bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        let before = valid.split('\0').next().unwrap_or(valid);
        let line = block.first_line + memchr::memchr_iter(block.newline, before.as_bytes()).count() as u64;
        error.context(place(&self.table, line)).hint(hints::for_encoding(&block.bytes))
    }
}
