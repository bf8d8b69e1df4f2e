//! Splits CSV into fields.
//!
//! The `csv` crate would do, but it does not say whether a field had quotes, takes a quote after a
//! space for text, and lets an unclosed quote swallow the rest of the file.

use kindred_catalog::Result;

use crate::text::{
    COLUMNS_MAX, Kind, Lines, RECORD_BYTES_MAX, Record, bad_file, place, too_long, too_many_columns,
};

/// Spreadsheets may pad rows with empty fields, up to their own width.
const FIELDS_MAX: usize = 16 * COLUMNS_MAX;

/// Reads the next record's fields, each as the cell of its position. Says whether there was a record.
pub(crate) fn read(lines: &mut Lines, delimiter: u8, record: &mut Record) -> Result<bool> {
    record.clear();
    record.line = lines.number + 1;
    let mut open_quote = None;
    loop {
        let split =
            match lines.next()? {
                Some(line) => split(line, char::from(delimiter), &mut open_quote, record),
                None if open_quote.is_none() => return Ok(false),
                None => Err(bad_file("a quote is never closed")
                    .hint("A quote inside a quoted value is written twice.")),
            };
        split.map_err(|error| error.context(place(&lines.path, record.line)))?;
        if open_quote.is_none() {
            return Ok(true);
        }
    }
}

/// `open_quote` is where the value of a field that runs over several lines starts.
fn split(line: &str, delimiter: char, open_quote: &mut Option<usize>, record: &mut Record) -> Result<()> {
    let is_space = |character: char| character != delimiter && matches!(character, ' ' | '\t' | '\r' | '\n');
    let mut rest = line;
    loop {
        if record.text.len() > RECORD_BYTES_MAX {
            return Err(too_long());
        } else if record.cells.len() > FIELDS_MAX {
            return Err(too_many_columns());
        }
        let start = record.text.len();
        if open_quote.is_none() {
            rest = rest.trim_start_matches(is_space);
            if let Some(inside) = rest.strip_prefix('"') {
                (rest, *open_quote) = (inside, Some(start));
            }
        }
        if let Some(start) = *open_quote {
            let Some(after) = unquote(rest, &mut record.text) else { return Ok(()) };
            (rest, *open_quote) = (after.trim_start_matches(is_space), None);
            record.close(record.cells.len(), Kind::Quoted, start);
        } else {
            let end = rest.bytes().position(|byte| byte == delimiter as u8).unwrap_or(rest.len());
            record.text.push_str(rest[..end].trim_end_matches(is_space));
            rest = &rest[end..];
            record.close(record.cells.len(), Kind::Bare, start);
        }
        rest = match rest.strip_prefix(delimiter) {
            Some(next) => next,
            None if rest.is_empty() => return Ok(()),
            None => {
                return Err(bad_file("a quoted value is followed by more text")
                    .hint("A quote inside a quoted value is written twice."));
            }
        };
    }
}

/// Appends the text up to the closing quote, and returns what follows that, if it is on this line.
fn unquote<'a>(mut rest: &'a str, value: &mut String) -> Option<&'a str> {
    while let Some((text, after)) = rest.split_once('"') {
        value.push_str(text);
        match after.strip_prefix('"') {
            Some(more) => rest = more,
            None => return Some(after),
        }
        value.push('"');
    }
    value.push_str(rest);
    None
}
