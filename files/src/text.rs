//! What CSV and JSON files share: lines of UTF-8, and records of cells.

use std::io::{BufRead, BufReader, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use kindred_catalog::{Result, SqlError, SqlState};

use crate::{Options, file_error, open};

pub(crate) const RECORD_BYTES_MAX: usize = 128 << 20;
pub(crate) const COLUMNS_MAX: usize = 1600;
const BUFFER_BYTES: usize = 256 << 10;
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A CSV field without quotes, and without the spaces around it.
    Bare,
    Quoted,
    /// A JSON string.
    String,
    /// A JSON number or boolean.
    Literal,
    /// A JSON object or array.
    Document,
}

#[derive(Clone)]
pub(crate) struct Cell {
    pub column: usize,
    pub kind: Kind,
    pub range: Range<usize>,
}

/// A column that has no cell is NULL.
#[derive(Clone, Default)]
pub(crate) struct Record {
    /// Where it begins, from 1.
    pub line: u64,
    pub text: String,
    pub cells: Vec<Cell>,
}

impl Record {
    pub fn clear(&mut self) {
        self.text.clear();
        self.cells.clear();
    }

    /// Makes a cell of the text from `start` on.
    pub fn close(&mut self, column: usize, kind: Kind, start: usize) {
        self.cells.push(Cell { column, kind, range: start..self.text.len() });
    }

    pub fn value(&self, cell: &Cell) -> &str {
        &self.text[cell.range.clone()]
    }

    pub fn values(&self) -> impl Iterator<Item = &str> {
        self.cells.iter().map(|cell| self.value(cell))
    }
}

pub(crate) trait Records: Send {
    /// Says whether there was another.
    fn read(&mut self, record: &mut Record) -> Result<bool>;

    /// Those of the columns met so far.
    fn names(&self) -> &[String];

    /// What a user should know about how the file was read.
    fn note(&self) -> Option<String> {
        None
    }
}

pub(crate) fn place(path: &Path, line: u64) -> String {
    format!("{}, line {line}", path.display())
}

pub(crate) fn bad_file(message: impl Into<String>) -> SqlError {
    SqlError::new(SqlState::BAD_COPY_FILE_FORMAT, message)
}

pub(crate) fn too_many_columns() -> SqlError {
    SqlError::new(SqlState::TOO_MANY_COLUMNS, format!("a file can have at most {COLUMNS_MAX} columns"))
}

pub(crate) struct Lines {
    pub path: PathBuf,
    pub input: BufReader<Box<dyn Read + Send>>,
    /// That of the last line read.
    pub number: u64,
    bytes: Vec<u8>,
    encoding_flag: String,
}

impl Lines {
    /// Starts below the first `skipped` lines.
    pub fn open(path: &Path, options: &Options, skipped: u64) -> Result<Self> {
        let mut file = BufReader::new(open(path)?);
        let is_packed =
            file.fill_buf().map_err(|error| file_error("read", path, &error))?.starts_with(GZIP_MAGIC);
        let bytes: Box<dyn Read + Send> =
            if is_packed { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
        let text = DecodeReaderBytesBuilder::new()
            .encoding(options.encoding)
            .utf8_passthru(true)
            .strip_bom(true)
            .build(bytes);
        let mut lines = Self {
            path: path.to_owned(),
            input: BufReader::with_capacity(BUFFER_BYTES, Box::new(text)),
            number: 0,
            bytes: Vec::new(),
            encoding_flag: options.flag("encoding", "windows-1252"),
        };
        while lines.number < skipped && lines.next()?.is_some() {}
        Ok(lines)
    }

    pub fn peek(&mut self) -> Result<&[u8]> {
        self.input.fill_buf().map_err(|error| file_error("read", &self.path, &error))
    }

    /// The next line, with its end: LF, CRLF or CR.
    pub fn next(&mut self) -> Result<Option<&str>> {
        self.bytes.clear();
        self.number += 1;
        loop {
            let ahead = self.input.fill_buf().map_err(|error| file_error("read", &self.path, &error))?;
            let length = match self.bytes.last() {
                Some(b'\r') => usize::from(ahead.first() == Some(&b'\n')),
                _ => memchr::memchr2(b'\n', b'\r', ahead).map_or(ahead.len(), |end| end + 1),
            };
            self.bytes.extend_from_slice(&ahead[..length]);
            self.input.consume(length);
            if length == 0 || self.bytes.ends_with(b"\n") {
                break;
            } else if self.bytes.len() > RECORD_BYTES_MAX {
                return Err(too_long().context(place(&self.path, self.number)));
            }
        }
        let not_text = |error: SqlError| {
            let cause = if self.bytes.contains(&0) { "Text cannot hold a zero byte. " } else { "" };
            let hint = format!(
                "{cause}If the file is in another encoding, name that, as in {}.",
                self.encoding_flag
            );
            error.context(place(&self.path, self.number)).hint(hint)
        };
        Ok(Some(kindred_catalog::codec::text_of(&self.bytes).map_err(not_text)?)
            .filter(|line| !line.is_empty()))
    }
}

pub(crate) fn too_long() -> SqlError {
    let message = format!("a row cannot be longer than {} MiB", RECORD_BYTES_MAX >> 20);
    SqlError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
}
