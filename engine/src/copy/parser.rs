//! Turns a block of records into a batch, or names the line, column and value that it cannot take.

use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch, RecordBatchOptions, new_null_array};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{Schema, SchemaRef};
use kindred_catalog::codec::{ColumnBuilder, Zone, quoted_within, text_of};
use kindred_catalog::{Column, Result, SqlError, Table};

use super::format::{Format, Header, Kind};
use super::records::Records;
use super::splitter::Block;
use super::{bad_format, binary, hints, place};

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
    /// The values that are to be defaults, each by its column's position in the table and its row.
    pub defaulted: Vec<(usize, usize)>,
    /// Why each row that ON_ERROR left out was bad.
    pub skipped: Vec<SqlError>,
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
        if self.format.kind == Kind::Binary {
            return self.parse_binary(block);
        }
        let text = text_of(&block.bytes).map_err(|error| self.locate_bad_encoding(error, block))?;
        let mut records = Records::new(text, block.first_line, block.newline, &self.format);
        // A row takes at least a byte for each field, however many empty lines there are.
        let line_count = memchr::memchr_iter(block.newline, &block.bytes).count();
        let rows_max = line_count.min(text.len() / self.columns.len().max(1)) + 1;
        let (mut builders, mut lines) = (self.builders(rows_max), Vec::with_capacity(rows_max));
        let (mut defaulted, mut skipped, mut skipped_rows) = (Vec::new(), Vec::new(), Vec::new());
        let mut is_header = block.first_line == 1 && self.format.header != Header::None;
        while records.advance().map_err(|error| self.in_line(error, &records))? {
            if std::mem::take(&mut is_header) {
                self.check_header(&records)?;
            } else if records.field_count() != self.columns.len() {
                if !records.raw().is_empty() {
                    return Err(self.wrong_field_count(&records));
                }
            } else if let Some(&at) =
                records.defaulted.iter().find(|&&at| self.columns[at].column.default.is_none())
            {
                let detail = format!("Column \"{}\" has no default value.", self.columns[at].column.name);
                return Err(self
                    .in_line(bad_format("unexpected default marker in COPY data").detail(detail), &records));
            } else if let Err((done, error)) = self.append_row(&records, &mut builders) {
                if self.format.skipping.is_none() {
                    return Err(error);
                }
                builders[done..].iter_mut().for_each(ColumnBuilder::push_null);
                skipped_rows.push(lines.len() + skipped.len());
                skipped.push(error);
            } else {
                defaulted
                    .extend(records.defaulted.iter().map(|&at| (self.columns[at].position, lines.len())));
                lines.push(records.line());
            }
        }
        let mut batch = self.batch(builders, lines.len() + skipped.len())?;
        if !skipped.is_empty() {
            let is_kept = (0..batch.num_rows()).map(|row| Some(skipped_rows.binary_search(&row).is_err()));
            batch = filter_record_batch(&batch, &is_kept.collect::<BooleanArray>())?;
        }
        Ok(ParsedBlock { batch, lines, defaulted, skipped })
    }

    /// The splitter has checked each row's count of fields.
    fn parse_binary(&self, block: &Block) -> Result<ParsedBlock> {
        let mut builders = self.builders(block.bytes.len() / (2 + 8 * self.columns.len()));
        let (mut rest, mut line) = (&block.bytes[..], block.first_line);
        while rest.split_off(..2).is_some() {
            for (builder, file) in builders.iter_mut().zip(&self.columns) {
                match binary::field(&mut rest)? {
                    Some(value) => builder.push_binary(value).map_err(|error| {
                        error.context(format!("{}, column {}", place(&self.table, line), file.column.name))
                    })?,
                    None => builder.push_null(),
                }
            }
            line += 1;
        }
        let lines: Vec<_> = (block.first_line..line).collect();
        Ok(ParsedBlock {
            batch: self.batch(builders, lines.len())?,
            lines,
            defaulted: Vec::new(),
            skipped: Vec::new(),
        })
    }

    fn builders(&self, rows: usize) -> Vec<ColumnBuilder> {
        let builder = |file: &FileColumn| {
            ColumnBuilder::new(file.column.sql_type, self.zone.clone(), rows).at(self.now)
        };
        self.columns.iter().map(builder).collect()
    }

    fn batch(&self, mut builders: Vec<ColumnBuilder>, rows: usize) -> Result<RecordBatch> {
        let mut arrays = vec![None; self.schema.fields().len()];
        for (file, builder) in self.columns.iter().zip(&mut builders) {
            arrays[file.position] = Some(builder.finish());
        }
        let arrays = arrays.into_iter().zip(self.schema.fields());
        let arrays =
            arrays.map(|(array, field)| array.unwrap_or_else(|| new_null_array(field.data_type(), rows)));
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        Ok(RecordBatch::try_new_with_options(self.schema.clone(), arrays.collect(), &options)?)
    }

    /// An error comes with the number of columns that have their value.
    #[inline]
    fn append_row(
        &self,
        records: &Records<'_>,
        builders: &mut [ColumnBuilder],
    ) -> Result<(), (usize, SqlError)> {
        let null = self.format.null.as_str();
        for (at, ((field, file), builder)) in records.fields().zip(&self.columns).zip(builders).enumerate() {
            let value = match field {
                Some(value) if !(file.force_null && value == null) => value,
                None if file.force_not_null && !records.defaulted.contains(&at) => null,
                _ => {
                    builder.push_null();
                    continue;
                }
            };
            builder
                .push_text(value)
                .map_err(|error| (at, self.bad_value(error, records, &file.column, value)))?;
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
