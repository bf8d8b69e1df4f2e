//! JSON: one object on each line, or one array of objects. Each key is a column.

use std::collections::HashMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use json_event_parser::{JsonEvent, ReaderJsonParser, SliceJsonParser, WriterJsonSerializer};
use kindred_catalog::{Result, SqlError};

use crate::Options;
use crate::names::Names;
use crate::text::{
    COLUMNS_MAX, Kind, Lines, RECORD_BYTES_MAX, Record, Records, bad_file, place, too_long, too_many_columns,
};

pub(crate) struct Json {
    source: Source,
    path: PathBuf,
    options: Options,
    row: Row,
}

enum Source {
    Lines(Lines),
    /// With how many of its items have been read. Messages call those lines.
    Array(Box<ReaderJsonParser<Box<dyn Read + Send>>>, u64),
}

/// Builds a record from the events of one object.
#[derive(Default)]
struct Row {
    names: Names,
    columns: HashMap<String, usize>,
    depth: usize,
    column: usize,
    nested: Option<WriterJsonSerializer<Vec<u8>>>,
}

fn invalid(cause: impl std::fmt::Display) -> SqlError {
    bad_file("invalid JSON").detail(cause.to_string())
}

impl Row {
    /// Says whether the object is complete.
    fn take(&mut self, event: JsonEvent<'_>, record: &mut Record) -> Result<bool> {
        let (before, start) = (self.depth, record.text.len());
        match event {
            JsonEvent::StartObject | JsonEvent::StartArray => self.depth += 1,
            JsonEvent::EndObject | JsonEvent::EndArray => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        let (kind, text) = match event {
            JsonEvent::StartObject if before == 0 => return Ok(false),
            _ if before == 0 => return Err(bad_file("a row must be a JSON object")),
            _ if self.depth == 0 => return Ok(true),
            event if before.max(self.depth) > 1 => {
                let nested = self.nested.get_or_insert_with(|| WriterJsonSerializer::new(Vec::new()));
                nested.serialize_event(event).map_err(invalid)?;
                let Some(whole) = self.nested.take_if(|_| self.depth == 1) else { return Ok(false) };
                (Kind::Document, String::from_utf8(whole.finish().map_err(invalid)?).map_err(invalid)?.into())
            }
            JsonEvent::ObjectKey(key) => return self.turn_to(&key).map(|()| false),
            JsonEvent::String(text) => (Kind::String, text),
            JsonEvent::Number(text) => (Kind::Literal, text),
            JsonEvent::Boolean(flag) => (Kind::Literal, if flag { "true" } else { "false" }.into()),
            _ => return Ok(false),
        };
        record.text.push_str(&text);
        record.close(self.column, kind, start);
        if record.text.len() > RECORD_BYTES_MAX { Err(too_long()) } else { Ok(false) }
    }

    fn turn_to(&mut self, key: &str) -> Result<()> {
        self.column = match self.columns.get(key) {
            Some(&column) => column,
            None if self.columns.len() >= COLUMNS_MAX => return Err(too_many_columns()),
            None => *self.columns.entry(key.to_owned()).or_insert(self.names.add(key)),
        };
        Ok(())
    }

    fn read_line(&mut self, line: &str, record: &mut Record) -> Result<()> {
        for event in SliceJsonParser::new(line.as_bytes()) {
            self.take(event.map_err(|error| invalid(error.message()))?, record)?;
        }
        Ok(())
    }
}

impl Json {
    pub fn open(path: &Path, options: &Options) -> Result<Self> {
        let mut lines = Lines::open(path, options, options.skip.unwrap_or_default())?;
        let source = if lines.peek()?.trim_ascii_start().starts_with(b"[") {
            let input: Box<dyn Read + Send> = Box::new(lines.input);
            let mut parser = ReaderJsonParser::new(input).with_max_buffer_size(RECORD_BYTES_MAX);
            parser.parse_next().transpose().map_err(invalid)?;
            Source::Array(Box::new(parser), 0)
        } else {
            Source::Lines(lines)
        };
        Ok(Self { source, path: path.to_owned(), options: options.clone(), row: Row::default() })
    }
}

impl Records for Json {
    fn read(&mut self, record: &mut Record) -> Result<bool> {
        let Self { source, path, options, row } = self;
        record.clear();
        match source {
            Source::Lines(lines) => loop {
                record.line = lines.number + 1;
                let Some(line) = lines.next()?.map(str::trim) else { return Ok(false) };
                if !line.is_empty() && !options.omits(record.line) {
                    return row.read_line(line, record).map(|()| true).map_err(|error| {
                        let hint = format!(
                            "Each line must hold one whole object. Add {} to leave this one out.",
                            options.flag("omit", record.line)
                        );
                        error.context(place(path, record.line)).hint(hint)
                    });
                }
            },
            Source::Array(parser, count) => {
                *count += 1;
                record.line = *count;
                let in_item = |error: SqlError| error.context(format!("{}, item {count}", path.display()));
                while let Some(event) =
                    parser.parse_next().transpose().map_err(|error| in_item(invalid(error)))?
                {
                    if !(row.depth == 0 && matches!(event, JsonEvent::EndArray))
                        && row.take(event, record).map_err(in_item)?
                    {
                        return Ok(true);
                    }
                }
                Ok(false)
            }
        }
    }

    fn names(&self) -> &[String] {
        &self.row.names.list
    }
}

/// A string as a JSON value.
pub(crate) fn quoted(text: &str) -> Result<String> {
    let mut writer = WriterJsonSerializer::new(Vec::new());
    writer.serialize_event(JsonEvent::String(text.into())).map_err(invalid)?;
    String::from_utf8(writer.finish().map_err(invalid)?).map_err(invalid)
}
