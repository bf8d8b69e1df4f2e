//! The first pass over some files: which columns they have, and what all their values say of each.

use std::collections::HashMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use kindred_catalog::{Result, SqlError, SqlState, SqlType};

use crate::csv::Csv;
use crate::evidence::{Doubt, Evidence, Example, Place};
use crate::json::Json;
use crate::options::DateOrder;
use crate::parquet_reader::Parquet;
use crate::reading::{Family, Reading};
use crate::text::{COLUMNS_MAX, Record, Records, bad_file, place, too_many_columns};
use crate::{BATCH_ROWS, Format, Options, file_error, open};

/// What a spreadsheet's last row is called when it sums up the others.
const TOTALS: [&str; 6] = ["total", "totals", "grand total", "sum", "summe", "gesamt"];

type Columns = Vec<(String, SqlType)>;

pub struct Survey {
    pub(crate) options: Options,
    pub(crate) files: Vec<(PathBuf, Format)>,
    pub(crate) positions: HashMap<String, usize>,
    columns: Vec<Column>,
    expects_commas: bool,
    pub rows: u64,
    /// What a user should know about how the files are read.
    pub notes: Vec<String>,
}

#[derive(Default)]
struct Column {
    name: String,
    evidence: Evidence,
    /// The types that Parquet files give it.
    declared: Vec<SqlType>,
    is_in_text: bool,
}

fn format_of(path: &Path, options: &Options) -> Result<Format> {
    let mut start = Vec::new();
    open(path)?.take(4).read_to_end(&mut start).map_err(|error| file_error("read", path, &error))?;
    let name = path.to_string_lossy().to_lowercase();
    match (options.format, &start[..], name.trim_end_matches(".gz").rsplit('.').next()) {
        (_, b"PK\x03\x04" | b"\xd0\xcf\x11\xe0", _) => {
            Err(bad_file(format!("\"{}\" is a workbook or an archive", path.display()))
                .hint("Save it as CSV, or unpack it."))
        }
        (Some(format), ..) => Ok(format),
        (_, b"PAR1", _) | (_, _, Some("parquet")) => Ok(Format::Parquet),
        (_, [b'{', ..], _) | (_, _, Some("json" | "jsonl" | "ndjson")) => Ok(Format::Json),
        _ => Ok(Format::Csv),
    }
}

impl Survey {
    /// Reads every row of text files, and only the description of Parquet ones. It blocks, and calls
    /// `watch` with the rows so far, which may stop it.
    pub fn of(paths: &[PathBuf], options: Options, watch: &dyn Fn(u64) -> Result<()>) -> Result<Self> {
        let files =
            paths.iter().map(|path| Ok((path.clone(), format_of(path, &options)?))).collect::<Result<_>>()?;
        let (positions, columns, notes) = Default::default();
        let mut survey = Self { options, files, positions, columns, expects_commas: false, rows: 0, notes };
        for (file, path) in paths.iter().enumerate() {
            watch(survey.rows)?;
            match survey.files[file].1 {
                Format::Parquet => survey.describe(&Parquet::open(path)?)?,
                Format::Json => survey.read(file, &mut Json::open(path, &survey.options)?, watch)?,
                Format::Csv => {
                    let mut csv = Csv::open(path, &survey.options)?;
                    survey.expects_commas |= csv.delimiter == b';';
                    survey.read(file, &mut csv, watch)?;
                }
            }
        }
        if let Some(stray) = survey.options.text.iter().find(|name| !survey.positions.contains_key(*name)) {
            return Err(SqlError::new(
                SqlState::UNDEFINED_COLUMN,
                format!("the files have no column \"{stray}\""),
            ));
        }
        match paths.first() {
            Some(path) if survey.columns.is_empty() => {
                Err(bad_file(format!("file \"{}\" is empty", path.display())))
            }
            _ => Ok(survey),
        }
    }

    fn position(&mut self, name: &str) -> Result<usize> {
        let position = *self.positions.entry(name.to_owned()).or_insert(self.columns.len());
        if position == self.columns.len() {
            self.columns.push(Column { name: name.to_owned(), ..Column::default() });
        }
        if position < COLUMNS_MAX { Ok(position) } else { Err(too_many_columns()) }
    }

    fn describe(&mut self, file: &Parquet) -> Result<()> {
        for (name, &sql_type) in file.names.iter().zip(&file.types) {
            let position = self.position(name)?;
            self.columns[position].declared.push(sql_type);
        }
        self.rows += file.rows;
        Ok(())
    }

    fn read(
        &mut self,
        file: usize,
        records: &mut dyn Records,
        watch: &dyn Fn(u64) -> Result<()>,
    ) -> Result<()> {
        let (mut record, mut last, mut positions, mut first_line) =
            (Record::default(), Record::default(), Vec::new(), None);
        loop {
            let has_record = records.read(&mut record)?;
            for name in &records.names()[positions.len()..] {
                positions.push(self.position(name)?);
            }
            if !has_record {
                break;
            }
            for cell in &record.cells {
                let column = &mut self.columns[positions[cell.column]];
                column.is_in_text = true;
                column.evidence.note(record.value(cell), cell.kind, (file, record.line), &self.options);
            }
            first_line.get_or_insert(record.line);
            std::mem::swap(&mut record, &mut last);
            self.rows += 1;
            if self.rows.is_multiple_of(BATCH_ROWS as u64) {
                watch(self.rows)?;
            }
        }
        self.notes.extend(records.note());
        match first_line {
            Some(first)
                if self.options.omit.is_none() && self.files[file].1 == Format::Csv && first != last.line =>
            {
                self.check_edges(file, first, &last)
            }
            _ => Ok(()),
        }
    }

    /// Refuses a row of units at the top, or of totals at the bottom, which would pass for data.
    fn check_edges(&self, file: usize, first_line: u64, last: &Record) -> Result<()> {
        let typed = || self.columns.iter().filter(|column| column.evidence.is_typed());
        let has_lone_stray = |column: &Column| {
            column
                .evidence
                .strays()
                .is_some_and(|(count, first)| count == 1 && first.place == (file, first_line))
        };
        let label = last.values().next().unwrap_or_default().trim_end_matches(':').to_lowercase();
        let is_units = typed().any(has_lone_stray)
            && typed().all(|column| !column.evidence.has_usual_at((file, first_line)));
        let (line, looks) = if TOTALS.contains(&label.as_str()) && typed().count() > 0 {
            (last.line, "totals")
        } else if is_units {
            (first_line, "units, or a second header,")
        } else {
            return Ok(());
        };
        let (leave, keep) = (self.options.flag("omit", line), self.options.flag("omit", "none"));
        Err(bad_file(format!("a row looks like {looks} rather than data"))
            .context(self.place((file, line)))
            .hint(format!("Add {leave} to leave it out, or {keep} to load it.")))
    }

    fn place(&self, (file, line): Place) -> String {
        place(&self.files[file].0, line)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.columns.iter().map(|column| column.name.as_str())
    }

    /// Whether the files name their columns.
    pub fn has_names(&self) -> bool {
        self.options.header != Some(false)
    }

    /// The type of each column, and notes on those that a user may not expect.
    pub fn infer(&self) -> Result<(Columns, Vec<String>)> {
        let (mut columns, mut notes) = (Vec::new(), Vec::new());
        for column @ Column { name, evidence, declared, is_in_text } in &self.columns {
            let mut types = declared.clone();
            if self.options.text.contains(name) {
                types = vec![SqlType::Text];
            } else if *is_in_text {
                let found = evidence.sql_type(&self.options, self.expects_commas);
                let (sql_type, cause) = found.map_err(|doubt| self.explain(doubt, column))?;
                notes.extend(cause.map(|Example { place, value }| {
                    format!("Column \"{name}\" is text, to keep {value} ({}).", self.place(*place))
                }));
                types.push(sql_type);
            }
            columns.push((name.clone(), types.into_iter().reduce(holding_both).unwrap_or(SqlType::Text)));
        }
        Ok((columns, notes))
    }

    /// How to read a column as `sql_type`, and a note if words in it are taken for NULL.
    pub(crate) fn reading(&self, position: usize, sql_type: SqlType) -> Result<(Reading, Option<String>)> {
        let (column, family) = (&self.columns[position], Family::of(sql_type));
        let knows_missing = self.options.null.is_none() && column.is_in_text;
        let mut reading = Reading {
            sql_type,
            family,
            decimal_mark: '.',
            date_order: DateOrder::YearMonthDay,
            knows_missing,
        };
        let explain = |doubt| self.explain(doubt, column);
        match family {
            Family::Number => {
                reading.decimal_mark =
                    column.evidence.decimal_mark(&self.options, self.expects_commas).map_err(explain)?
            }
            Family::Moment if column.is_in_text => {
                let mut proved = self.columns.iter().filter_map(|other| other.evidence.proved_order());
                let elsewhere = proved.next().filter(|&first| proved.all(|other| other == first));
                reading.date_order = column.evidence.date_order(&self.options, elsewhere).map_err(explain)?;
            }
            Family::Moment => reading.date_order = self.options.dates.unwrap_or(DateOrder::YearMonthDay),
            _ => {}
        }
        let missing = column
            .evidence
            .missing
            .as_ref()
            .filter(|word| ![Family::Text, Family::Json].contains(&family) && word.value != "\"\"");
        Ok((
            reading,
            missing.map(|word| {
                format!(
                    "{} in column \"{}\" is read as NULL ({}).",
                    word.value,
                    column.name,
                    self.place(word.place)
                )
            }),
        ))
    }

    fn explain(&self, doubt: Doubt, Column { name, .. }: &Column) -> SqlError {
        let (example, question, option, choices) = match doubt {
            Doubt::Dates(example) => (example, "which part of the date is the day", "dates", ["dmy", "mdy"]),
            Doubt::Decimal(example) => {
                (example, "which mark stands before the decimals", "decimal", ["point", "comma"])
            }
        };
        let [one, other] = choices.map(|choice| self.options.flag(option, choice));
        bad_file(format!("{} is ambiguous: the column does not show {question}", example.value))
            .context(format!("{}, column {name}", self.place(example.place)))
            .hint(format!(
                "Add {one} or {other}, or {} to keep it as it is written.",
                self.options.flag("text", name)
            ))
    }
}

/// A type for the values of two files.
fn holding_both(one: SqlType, other: SqlType) -> SqlType {
    let is_whole = |sql_type| matches!(sql_type, SqlType::SmallInt | SqlType::Integer | SqlType::BigInt);
    match (Family::of(one), Family::of(other)) {
        _ if one == other => one,
        _ if is_whole(one) && is_whole(other) => SqlType::BigInt,
        (Family::Number, Family::Number) => SqlType::Numeric(None),
        _ => SqlType::Text,
    }
}
