//! Turns a batch into the rows of a COPY, on any thread.
//!
//! Each column is written by itself, so that one pass over its text tells whether any of its values
//! needs quotes or escapes. The rows are then put together from those texts.

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::buffer::NullBuffer;
use kindred_catalog::codec::{ColumnWriter, Zone};
use kindred_catalog::{Result, SqlType};
use kindred_wire::CopyData;

use super::binary::{SIGNATURE, TRAILER};
use super::format::{Format, Header, Kind, Syntax};

/// Values up to this length are copied by one move of a fixed size.
const SHORT_BYTES: usize = 32;

pub struct Encoder {
    pub(super) format: Format,
    pub(super) columns: Vec<(String, SqlType)>,
    /// For each column, whether FORCE_QUOTE names it.
    pub(super) is_forced: Vec<bool>,
    pub(super) zone: Zone,
    pub(super) is_framed: bool,
}

/// A column's values, end to end.
struct Cells {
    /// With `SHORT_BYTES` to spare at the end.
    bytes: Vec<u8>,
    /// Where each value starts, and where the last one ends.
    bounds: Vec<usize>,
    nulls: Option<NullBuffer>,
    /// Whether no value needs quotes or escapes.
    is_plain: bool,
}

impl Cells {
    fn new(rows: usize, nulls: Option<NullBuffer>, mut write: impl FnMut(usize, &mut Vec<u8>)) -> Self {
        let (mut bytes, mut bounds) =
            (Vec::with_capacity(rows * 12 + SHORT_BYTES), Vec::with_capacity(rows + 1));
        bounds.push(0);
        for row in 0..rows {
            if nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)) {
                write(row, &mut bytes);
            }
            bounds.push(bytes.len());
        }
        bytes.extend_from_slice(&[b' '; SHORT_BYTES]);
        Self { bytes, bounds, nulls, is_plain: false }
    }

    #[inline]
    fn is_null(&self, row: usize) -> bool {
        self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row))
    }

    #[inline]
    fn value(&self, row: usize) -> &[u8] {
        &self.bytes[self.bounds[row]..self.bounds[row + 1]]
    }

    #[inline]
    fn copy(&self, row: usize, out: &mut Vec<u8>) {
        let (start, end) = (self.bounds[row], self.bounds[row + 1]);
        if end - start > SHORT_BYTES {
            return out.extend_from_slice(&self.bytes[start..end]);
        }
        let length = out.len() + end - start;
        out.extend_from_slice(&self.bytes[start..start + SHORT_BYTES]);
        out.truncate(length);
    }
}

impl Encoder {
    /// One for the binary format, with no messages around its rows.
    pub fn binary(columns: Vec<(String, SqlType)>) -> Self {
        Self { format: Format::binary(), columns, is_forced: Vec::new(), zone: Zone::UTC, is_framed: false }
    }

    /// What comes before the rows.
    pub fn start(&self) -> Result<CopyData> {
        let mut data = CopyData::new(self.is_framed, 0);
        if self.format.kind == Kind::Binary {
            data.open_with(&[SIGNATURE, &[0; 8]].concat());
        } else if self.format.header != Header::None {
            let name = |(name, _): &(String, _)| {
                Cells::new(1, None, |_, out| out.extend_from_slice(name.as_bytes()))
            };
            self.lines(&self.columns.iter().map(name).collect::<Vec<_>>(), &[], 1, &mut data)?;
        }
        Ok(data)
    }

    pub fn end(&self) -> Result<CopyData> {
        let mut data = CopyData::new(self.is_framed, 0);
        if self.format.kind == Kind::Binary {
            data.push(|out| out.extend_from_slice(&TRAILER))?;
        }
        Ok(data)
    }

    pub fn rows(&self, batch: &RecordBatch) -> Result<CopyData> {
        let rows = batch.num_rows();
        let columns = batch.columns().iter().enumerate().map(|(at, values)| self.cells(at, values));
        let columns = columns.collect::<Result<Vec<_>>>()?;
        let value_bytes: usize = columns.iter().map(|cells| cells.bytes.len()).sum();
        let mut data = CopyData::new(self.is_framed, value_bytes + rows * (8 + 4 * columns.len()));
        data.rows = rows as u64;
        if self.format.kind != Kind::Binary {
            return self.lines(&columns, &self.is_forced, rows, &mut data).map(|()| data);
        }
        for row in 0..rows {
            data.push(|out| {
                out.extend_from_slice(&(columns.len() as u16).to_be_bytes());
                for cells in &columns {
                    let length = if cells.is_null(row) { -1 } else { cells.value(row).len() as i32 };
                    out.extend_from_slice(&length.to_be_bytes());
                    cells.copy(row, out);
                }
            })?;
        }
        Ok(data)
    }

    fn cells(&self, at: usize, values: &ArrayRef) -> Result<Cells> {
        let writer = ColumnWriter::typed(values, self.columns[at].1, self.zone.clone())?;
        let nulls = values.logical_nulls().filter(|nulls| nulls.null_count() > 0);
        if self.format.kind == Kind::Binary {
            return Ok(Cells::new(values.len(), nulls, |row, out| writer.write_binary(row, out)));
        }
        let mut cells = Cells::new(values.len(), nulls, |row, out| writer.write_text(row, out));
        let Syntax { delimiter, quote, .. } = self.format.syntax;
        let mark = quote.unwrap_or(b'\\');
        let is_special = |byte: u8| (byte < b' ') | (byte == delimiter) | (byte == mark) | (byte == b'\\');
        let text = &cells.bytes[..cells.bytes.len() - SHORT_BYTES];
        let looks_null = |row| quote.is_some() && !cells.is_null(row) && self.is_null_text(cells.value(row));
        cells.is_plain = !self.is_forced[at]
            && !text.iter().fold(false, |found, &byte| found | is_special(byte))
            && !(0..values.len()).any(looks_null);
        Ok(cells)
    }

    #[inline]
    fn is_null_text(&self, value: &[u8]) -> bool {
        value.len() == self.format.null.len() && value == self.format.null.as_bytes()
    }

    fn lines(&self, columns: &[Cells], is_forced: &[bool], rows: usize, data: &mut CopyData) -> Result<()> {
        let Some(encoding) = self.format.encoding else {
            return (0..rows).try_for_each(|row| data.push(|out| self.line(columns, is_forced, row, out)));
        };
        for row in 0..rows {
            let mut line = Vec::new();
            self.line(columns, is_forced, row, &mut line);
            let line = encoding.encode(&String::from_utf8_lossy(&line))?;
            data.push(|out| out.extend_from_slice(&line))?;
        }
        Ok(())
    }

    #[inline]
    fn line(&self, columns: &[Cells], is_forced: &[bool], row: usize, out: &mut Vec<u8>) {
        for (at, cells) in columns.iter().enumerate() {
            if at > 0 {
                out.push(self.format.syntax.delimiter);
            }
            if cells.is_null(row) {
                out.extend_from_slice(self.format.null.as_bytes());
            } else if cells.is_plain {
                cells.copy(row, out);
            } else if let Some(quote) = self.format.syntax.quote {
                self.quoted(cells.value(row), quote, is_forced.get(at) == Some(&true), out);
            } else {
                self.escaped(cells.value(row), out);
            }
        }
        out.push(b'\n');
    }

    fn quoted(&self, value: &[u8], quote: u8, is_forced: bool, out: &mut Vec<u8>) {
        let Syntax { delimiter, escape, .. } = self.format.syntax;
        let is_special = |&byte: &u8| [delimiter, quote, b'\n', b'\r'].contains(&byte);
        let looks_like_end = self.columns.len() == 1 && value == b"\\.";
        if !(is_forced || looks_like_end || self.is_null_text(value) || value.iter().any(is_special)) {
            return out.extend_from_slice(value);
        }
        out.push(quote);
        for &byte in value {
            if byte == quote || byte == escape {
                out.push(escape);
            }
            out.push(byte);
        }
        out.push(quote);
    }

    fn escaped(&self, value: &[u8], out: &mut Vec<u8>) {
        for &byte in value {
            match byte {
                8..=13 => out.extend([b'\\', b"btnvfr"[usize::from(byte - 8)]]),
                _ if byte == b'\\' || byte == self.format.syntax.delimiter => out.extend([b'\\', byte]),
                _ => out.push(byte),
            }
        }
    }
}
