//! The second pass: the rows of surveyed files, as batches of the types that the caller wants.

use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{Schema, SchemaRef};
use kindred_catalog::codec::{ColumnBuilder, Zone};
use kindred_catalog::{Result, SqlError, SqlType};

use crate::csv::Csv;
use crate::json::Json;
use crate::parquet_reader::Parquet;
use crate::reading::Reading;
use crate::text::{Record, Records, bad_file, place};
use crate::{BATCH_ROWS, Format, Survey};

const BATCH_BYTES: usize = 8 << 20;

#[derive(Clone)]
pub struct Batches {
    survey: Arc<Survey>,
    readings: Vec<Reading>,
    /// For each of the survey's columns, its place among those wanted.
    outputs: Vec<Option<usize>>,
    schema: SchemaRef,
    zone: Zone,
    /// The position of the file being read.
    file: usize,
    /// For each column of that file so far, its place among those wanted.
    targets: Vec<Option<usize>>,
    pub notes: Vec<String>,
}

enum Source {
    Text(Box<dyn Records>),
    Parquet(Parquet),
}

impl Batches {
    /// `wanted` holds columns by their position in the survey. `zone` is that of times which name none.
    pub fn new(survey: Arc<Survey>, wanted: &[(usize, SqlType)], zone: Zone) -> Result<Self> {
        let names: Vec<_> = survey.names().collect();
        let (mut readings, mut outputs, mut fields, mut notes) =
            (Vec::new(), vec![None; names.len()], Vec::new(), Vec::new());
        for &(position, sql_type) in wanted {
            let (reading, note) = survey.reading(position, sql_type)?;
            outputs[position] = Some(readings.len());
            readings.push(reading);
            fields.push(sql_type.field(names[position], true));
            notes.extend(note);
        }
        let schema = Arc::new(Schema::new(fields));
        Ok(Self { survey, readings, outputs, schema, zone, file: 0, targets: Vec::new(), notes })
    }

    pub fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    /// It blocks, and ends after its first error.
    pub fn read(mut self) -> impl Iterator<Item = Result<RecordBatch>> {
        let mut open = None;
        std::iter::from_fn(move || self.next(&mut open).inspect_err(|_| self.file = usize::MAX).transpose())
    }

    fn next(&mut self, open: &mut Option<Source>) -> Result<Option<RecordBatch>> {
        let survey = self.survey.clone();
        while let Some((path, format)) = survey.files.get(self.file) {
            let mut source = match (open.take(), format) {
                (Some(source), _) => source,
                (None, Format::Csv) => Source::Text(Box::new(Csv::open(path, &survey.options)?)),
                (None, Format::Json) => Source::Text(Box::new(Json::open(path, &survey.options)?)),
                (None, Format::Parquet) => Source::Parquet(Parquet::open(path)?),
            };
            let builder =
                |reading: &Reading| ColumnBuilder::new(reading.sql_type, self.zone.clone(), BATCH_ROWS);
            let mut builders: Vec<_> = self.readings.iter().map(builder).collect();
            let rows = match &mut source {
                Source::Text(records) => self.fill_from_text(&mut **records, &mut builders)?,
                Source::Parquet(parquet) => self.fill_from_parquet(parquet, &mut builders)?,
            };
            if rows > 0 {
                *open = Some(source);
                let options = RecordBatchOptions::new().with_row_count(Some(rows));
                let columns = builders.iter_mut().map(ColumnBuilder::finish).collect();
                return Ok(Some(RecordBatch::try_new_with_options(self.schema(), columns, &options)?));
            }
            self.file += 1;
            self.targets.clear();
        }
        Ok(None)
    }

    fn learn(&mut self, names: &[String]) -> Result<()> {
        for name in &names[self.targets.len()..] {
            let position = self
                .survey
                .positions
                .get(name)
                .ok_or_else(|| bad_file("a file changed while it was being read"))?;
            self.targets.push(self.outputs[*position]);
        }
        Ok(())
    }

    fn fill_from_text(&mut self, records: &mut dyn Records, builders: &mut [ColumnBuilder]) -> Result<usize> {
        let (mut record, mut scratch, mut cells) =
            (Record::default(), String::new(), vec![None; builders.len()]);
        let (mut rows, mut bytes) = (0, 0);
        while rows < BATCH_ROWS && bytes < BATCH_BYTES && records.read(&mut record)? {
            self.learn(records.names())?;
            for (at, cell) in record.cells.iter().enumerate() {
                self.targets[cell.column].inspect(|&output| cells[output] = Some(at));
            }
            for (output, (cell, builder)) in cells.iter_mut().zip(&mut *builders).enumerate() {
                let Some(cell) = cell.take().map(|at| &record.cells[at]) else {
                    builder.push_null();
                    continue;
                };
                let pushed = self.readings[output].push(record.value(cell), cell.kind, builder, &mut scratch);
                pushed.map_err(|error| self.in_line(error, record.line, output))?;
            }
            (rows, bytes) = (rows + 1, bytes + record.text.len());
        }
        Ok(rows)
    }

    fn in_line(&self, error: SqlError, line: u64, output: usize) -> SqlError {
        let (options, column) = (&self.survey.options, self.schema.field(output).name());
        let (omit, nulls) = (options.flag("omit", line), options.flag("nulls", "TEXT"));
        error.context(format!("{}, column {column}", place(&self.survey.files[self.file].0, line))).hint(
            format!(
                "Correct the value, add {nulls} if it marks a missing one, or {omit} to leave the row out."
            ),
        )
    }

    fn fill_from_parquet(&mut self, parquet: &mut Parquet, builders: &mut [ColumnBuilder]) -> Result<usize> {
        let Some(batch) = parquet.next()? else { return Ok(0) };
        self.learn(&parquet.names)?;
        for (output, (reading, builder)) in self.readings.iter().zip(builders).enumerate() {
            match self.targets.iter().position(|&target| target == Some(output)) {
                Some(column) => parquet.append(&batch, column, reading, builder).map_err(|error| {
                    error.context(format!(
                        "{}, column {}",
                        self.survey.files[self.file].0.display(),
                        parquet.names[column]
                    ))
                })?,
                None => (0..batch.num_rows()).for_each(|_| builder.push_null()),
            }
        }
        Ok(batch.num_rows())
    }
}
