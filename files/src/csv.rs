//! CSV: finds the separator and the header from the first rows, then reads the rows under it.

use std::collections::BTreeMap;
use std::path::Path;

use kindred_catalog::codec::quoted_within;
use kindred_catalog::{Result, SqlError};

use crate::evidence::is_value;
use crate::names::Names;
use crate::text::{COLUMNS_MAX, Kind, Lines, Record, Records, bad_file, place, too_many_columns};
use crate::{Options, fields};

const DELIMITERS: [u8; 4] = [b',', b';', b'\t', b'|'];
const SAMPLE_RECORDS: usize = 200;
const SAMPLE_BYTES: usize = 1 << 20;
const TITLE_RECORDS_MAX: usize = 30;

pub(crate) struct Csv {
    lines: Lines,
    options: Options,
    pub delimiter: u8,
    names: Names,
    header: Option<Record>,
    /// A row must reach the last column that has a name.
    fields_min: usize,
    title_lines: u64,
}

fn filled(record: &Record) -> usize {
    record.values().filter(|value| !value.is_empty()).count()
}

/// How many fields there are up to the last that is not empty.
fn used_width(record: &Record) -> usize {
    record.cells.iter().rposition(|cell| !cell.range.is_empty()).map_or(0, |at| at + 1)
}

/// The first rows that are not empty, and the error that ended them, if one did.
fn sample(
    path: &Path,
    options: &Options,
    skipped: u64,
    delimiter: u8,
) -> Result<(Vec<Record>, Option<SqlError>)> {
    let (mut lines, mut records, mut bytes) = (Lines::open(path, options, skipped)?, Vec::new(), 0);
    while records.len() < SAMPLE_RECORDS && (bytes < SAMPLE_BYTES || records.len() < 2) {
        let mut record = Record::default();
        match fields::read(&mut lines, delimiter, &mut record) {
            Ok(true) if filled(&record) == 0 || options.omits(record.line) => {}
            Ok(true) => {
                bytes += record.text.len();
                records.push(record);
            }
            ended => return Ok((records, ended.err())),
        }
    }
    Ok((records, None))
}

/// The separator that gives most rows one number of fields.
fn find_delimiter(path: &Path, options: &Options, skipped: u64) -> Result<u8> {
    let mut scores = Vec::new();
    for delimiter in DELIMITERS {
        let (records, error) = sample(path, options, skipped, delimiter)?;
        let mut counts = BTreeMap::<usize, usize>::new();
        records.iter().for_each(|record| *counts.entry(record.cells.len()).or_default() += 1);
        let singles = counts.remove(&1).unwrap_or_default();
        let commonest = counts.into_iter().map(|(width, rows)| (rows, width)).max();
        // Under many lines of title there may be few rows, but then they are the last.
        let is_table = |&(rows, width): &(usize, usize)| {
            rows >= singles
                || rows > 1 && records.iter().rev().take(rows).all(|last| last.cells.len() == width)
        };
        scores.extend(
            commonest.filter(is_table).map(|(rows, width)| ((rows, error.is_none(), width), delimiter)),
        );
    }
    scores.sort();
    match scores[..] {
        [.., (second, one), (first, other)] if first == second => {
            let name =
                |byte| if byte == b'\t' { "tab".to_owned() } else { format!("'{}'", char::from(byte)) };
            let message = format!(
                "the fields of \"{}\" could be separated by {} or by {}",
                path.display(),
                name(one),
                name(other)
            );
            Err(bad_file(message).hint(format!("Say which, with {}.", options.flag("delimiter", "..."))))
        }
        [.., (_, best)] => Ok(best),
        [] => Ok(b','),
    }
}

/// How many of the first rows are a title: those above the first that is as full as any.
fn title_rows(records: &[Record]) -> usize {
    // A header may leave the column of row labels without a name.
    let fullness = |record: &Record| filled(record) + usize::from(record.values().next() == Some(""));
    let most = records.iter().map(filled).max().unwrap_or_default();
    let first_full = records.iter().position(|record| fullness(record) >= most).unwrap_or_default();
    let is_slight = |record: &Record| 2 * filled(record) <= most;
    let is_apart = first_full > 0 && records[first_full].line > records[first_full - 1].line + 1;
    // One row that is wider than the others says more about itself than about the header.
    let heads_table = |at: usize| {
        let (header, below) = (&records[at], &records[at + 1..]);
        let alike = below.iter().filter(|row| row.cells.len() == header.cells.len()).count();
        at <= TITLE_RECORDS_MAX && 2 * alike > below.len() && !header.values().any(is_value)
    };
    if first_full > 0 && heads_table(first_full) && (is_apart || records[..first_full].iter().all(is_slight))
    {
        return first_full;
    }
    records.iter().position(|record| filled(record) > 1).filter(|&at| heads_table(at)).unwrap_or_default()
}

impl Csv {
    pub fn open(path: &Path, options: &Options) -> Result<Self> {
        let mut skipped = options.skip.unwrap_or_default();
        // Excel reads a first line such as `sep=;`.
        let declared = match Lines::open(path, options, skipped)?
            .next()?
            .map(|line| line.trim_matches(['\r', '\n', '"']).as_bytes())
        {
            Some(&[b's', b'e', b'p', b'=', delimiter]) => Some(delimiter),
            _ => None,
        };
        skipped += u64::from(declared.is_some());
        let delimiter =
            options.delimiter.or(declared).map_or_else(|| find_delimiter(path, options, skipped), Ok)?;
        let (records, error) = sample(path, options, skipped, delimiter)?;
        let has_header = options.header != Some(false);
        let title_rows = if options.skip.is_none() && has_header { title_rows(&records) } else { 0 };
        let empty = || bad_file(format!("file \"{}\" is empty", path.display()));
        let first = records.get(title_rows).ok_or_else(|| error.unwrap_or_else(empty))?;
        if let Some(value) = first.values().find(|value| options.header.is_none() && is_value(value)) {
            let (without, with) = (options.flag("header", false), options.flag("header", true));
            return Err(bad_file(format!("the first row holds {}, so it may not be a header", quoted_within(value, 40)))
                .context(place(path, first.line))
                .hint(format!("Add {without} if it is data, {with} if it names the columns, or {} to pass N lines of title.", options.flag("skip", "N"))));
        }
        let fields_min = if has_header { used_width(first) } else { first.cells.len() };
        if fields_min > COLUMNS_MAX {
            return Err(too_many_columns());
        }
        let mut names = Names::default();
        first.values().take(fields_min).for_each(|name| _ = names.add(if has_header { name } else { "" }));
        let mut lines = Lines::open(path, options, first.line - 1)?;
        if has_header {
            fields::read(&mut lines, delimiter, &mut Record::default())?;
        }
        let (header, title_lines) =
            (has_header.then(|| first.clone()), if title_rows > 0 { first.line - 1 } else { 0 });
        Ok(Self { lines, options: options.clone(), delimiter, names, header, fields_min, title_lines })
    }

    /// Files that were joined end to end repeat it.
    fn is_header(&self, record: &Record) -> bool {
        self.header.as_ref().is_some_and(|header| {
            self.fields_min > 1 && header.text == record.text && header.values().eq(record.values())
        })
    }

    fn check_width(&mut self, record: &Record) -> Result<()> {
        let room = self.header.as_ref().map_or(self.fields_min, |header| header.cells.len()).min(COLUMNS_MAX);
        let needed = used_width(record);
        if record.cells.len() < self.fields_min || needed > room {
            let (options, count) = (&self.options, record.cells.len());
            let cause = if needed > room {
                "A value that holds the separator needs quotes"
            } else {
                "The line may be cut short, or be a note"
            };
            return Err(bad_file(format!("expected {} fields, but the line has {count}", self.fields_min))
                .context(format!(
                    "{}: {}",
                    place(&self.lines.path, record.line),
                    quoted_within(
                        &record.values().collect::<Vec<_>>().join(&char::from(self.delimiter).to_string()),
                        100
                    )
                ))
                .hint(format!(
                    "{cause}. Add {} to leave it out, or {} if the separator is not {:?}.",
                    options.flag("omit", record.line),
                    options.flag("delimiter", "..."),
                    char::from(self.delimiter)
                )));
        }
        // A column with no name counts from its first value on.
        (self.names.list.len()..needed).for_each(|_| _ = self.names.add(""));
        Ok(())
    }
}

impl Records for Csv {
    fn read(&mut self, record: &mut Record) -> Result<bool> {
        while fields::read(&mut self.lines, self.delimiter, record)? {
            let is_empty = record.text.is_empty()
                && !matches!(&record.cells[..], [only] if only.kind == Kind::Quoted && self.fields_min == 1);
            if is_empty || self.options.omits(record.line) || self.is_header(record) {
                continue;
            }
            self.check_width(record)?;
            // Quotes around every field say nothing, so `""` is then as empty as no text at all.
            let quotes_matter = record.cells.iter().any(|cell| cell.kind == Kind::Bare);
            let Record { text, cells, .. } = record;
            cells.truncate(self.names.list.len());
            cells.retain(|cell| match &self.options.null {
                Some(null) => {
                    text[cell.range.clone()] != **null || quotes_matter && cell.kind == Kind::Quoted
                }
                None => !cell.range.is_empty() || quotes_matter && cell.kind == Kind::Quoted,
            });
            return Ok(true);
        }
        Ok(false)
    }

    fn names(&self) -> &[String] {
        &self.names.list
    }

    fn note(&self) -> Option<String> {
        let (path, header) = (self.lines.path.display(), self.title_lines + 1);
        (self.title_lines > 0).then(|| {
            format!("The header of \"{path}\" is on line {header}, and what is above it was left out.")
        })
    }
}
