//! What a user can say about a file, by flags of `kindred import` or by arguments in SQL.

use encoding_rs::Encoding;
use kindred_catalog::{Result, SqlError, SqlState};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Csv,
    Json,
    Parquet,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DateOrder {
    DayMonthYear,
    MonthDayYear,
    YearMonthDay,
}

/// Whatever is left out is worked out from the file, or refused if the file leaves it open.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Options {
    /// Whether messages spell options as SQL arguments.
    pub(crate) is_sql: bool,
    pub(crate) format: Option<Format>,
    pub(crate) encoding: Option<&'static Encoding>,
    pub(crate) delimiter: Option<u8>,
    pub(crate) header: Option<bool>,
    pub(crate) skip: Option<u64>,
    pub(crate) omit: Option<Vec<u64>>,
    pub(crate) null: Option<String>,
    pub(crate) dates: Option<DateOrder>,
    pub(crate) decimal: Option<char>,
    pub(crate) text: Vec<String>,
}

impl Options {
    pub fn of_function() -> Self {
        Self { is_sql: true, ..Self::default() }
    }

    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let invalid = |expected: &str| {
            SqlError::new(SqlState::INVALID_PARAMETER_VALUE, format!("invalid value for {name}: \"{value}\""))
                .hint(format!("It must be {expected}."))
        };
        let items = || value.split(',').map(str::trim);
        match (name, value.to_lowercase().as_str()) {
            ("format", "csv" | "tsv") => self.format = Some(Format::Csv),
            ("format", "json" | "jsonl" | "ndjson") => self.format = Some(Format::Json),
            ("format", "parquet") => self.format = Some(Format::Parquet),
            ("format", _) => return Err(invalid("csv, json or parquet")),
            ("encoding", label) => {
                let found = Encoding::for_label_no_replacement(label.as_bytes());
                let found = found.ok_or_else(|| invalid("a name such as windows-1252 or shift_jis"))?;
                // UTF-8 is left as it is, so that a bad byte is refused and not replaced.
                self.encoding = Some(found).filter(|&found| found != encoding_rs::UTF_8);
            }
            ("delimiter", "tab" | "\\t") => self.delimiter = Some(b'\t'),
            ("delimiter", _) => match value.as_bytes() {
                &[byte] if !b"\"\r\n".contains(&byte) => self.delimiter = Some(byte),
                _ => return Err(invalid("one ASCII character, or tab")),
            },
            ("header", word) => self.header = Some(word.parse().map_err(|_| invalid("true or false"))?),
            ("skip", count) => self.skip = Some(count.parse().map_err(|_| invalid("a number of lines"))?),
            ("omit", "none") => self.omit = Some(Vec::new()),
            ("omit", _) => {
                let lines = items().map(str::parse).collect::<Result<Vec<u64>, _>>();
                self.omit = Some(lines.map_err(|_| invalid("line numbers such as 2,40, or none"))?);
            }
            ("null" | "nulls", _) => self.null = Some(value.to_owned()),
            ("dates", "dmy") => self.dates = Some(DateOrder::DayMonthYear),
            ("dates", "mdy") => self.dates = Some(DateOrder::MonthDayYear),
            ("dates", "ymd") => self.dates = Some(DateOrder::YearMonthDay),
            ("dates", _) => return Err(invalid("dmy, mdy or ymd")),
            ("decimal", "point" | ".") => self.decimal = Some('.'),
            ("decimal", "comma" | ",") => self.decimal = Some(','),
            ("decimal", _) => return Err(invalid("point or comma")),
            ("text", _) => self.text = items().map(crate::names::plain).collect(),
            _ => {
                return Err(SqlError::new(SqlState::INVALID_PARAMETER_VALUE, format!("option \"{name}\" not recognized"))
                    .hint("The options are encoding, delimiter, header, skip, omit, nulls, dates, decimal and text."));
            }
        }
        Ok(())
    }

    pub(crate) fn omits(&self, line: u64) -> bool {
        self.omit.as_ref().is_some_and(|lines| lines.contains(&line))
    }

    /// How the user would give an option.
    pub(crate) fn flag(&self, name: &str, value: impl std::fmt::Display) -> String {
        if self.is_sql { format!("{name} => '{value}'") } else { format!("--{name} {value}") }
    }
}
