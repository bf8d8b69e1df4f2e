//! Cuts a COPY stream into blocks of whole records.
//!
//! A block is the whole records within the next window of the stream. A window that holds none is
//! doubled, so a long record costs no more than reading it twice.

use bytes::{Buf, Bytes, BytesMut};
use kindred_catalog::{Result, SqlError, SqlState};

use super::encoding::Encoding;
use super::format::{Format, Kind, Syntax};
use super::marks::Marks;
use super::{bad_format, binary, place};

const BLOCK_BYTES: usize = 2 << 20;
pub const RECORD_BYTES_MAX: usize = 128 << 20;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const END_MARKER: &[u8] = b"\\.";

/// Whole records. Only the stream's last may lack its line end.
#[derive(Clone, Debug)]
pub struct Block {
    pub(super) bytes: Bytes,
    pub(super) first_line: u64,
    /// The byte that ends lines: a carriage return if the first line ended with one alone.
    pub(super) newline: u8,
}

impl Block {
    pub fn bytes(&self) -> usize {
        self.bytes.len()
    }
}

pub struct Splitter {
    table: String,
    syntax: Syntax,
    encoding: Option<Encoding>,
    /// How many fields a row has, if the format is binary.
    binary_columns: Option<usize>,
    pending: BytesMut,
    block_bytes: usize,
    window_bytes: usize,
    next_line: u64,
    newline: Option<u8>,
    is_at_start: bool,
    /// Whether `\.` has ended the data. What follows it is ignored, as in PostgreSQL.
    is_ended: bool,
}

impl Splitter {
    pub(super) fn new(table: String, format: &Format, columns: usize) -> Self {
        Self {
            table,
            syntax: format.syntax,
            encoding: format.encoding,
            binary_columns: (format.kind == Kind::Binary).then_some(columns),
            pending: BytesMut::new(),
            block_bytes: BLOCK_BYTES,
            window_bytes: BLOCK_BYTES,
            next_line: 1,
            newline: None,
            is_at_start: true,
            is_ended: false,
        }
    }

    /// Aims at blocks of another size than 2 MiB.
    pub fn with_block_bytes(self, bytes: usize) -> Self {
        let block_bytes = bytes.clamp(BYTE_ORDER_MARK.len(), RECORD_BYTES_MAX);
        Self { block_bytes, window_bytes: block_bytes, ..self }
    }

    /// Takes the next bytes of the stream, and returns the blocks that they complete.
    pub fn push(&mut self, data: &[u8]) -> Result<Vec<Block>> {
        let mut blocks = Vec::new();
        if self.is_ended && self.binary_columns.is_none() {
            return Ok(blocks);
        }
        let decoded = self.encoding.map(|encoding| encoding.decode(data)).transpose()?;
        let data = decoded.as_ref().map_or(data, |text| text.as_bytes());
        if !self.is_at_start && self.pending.capacity() - self.pending.len() < data.len() {
            self.pending.reserve(self.window_bytes.saturating_sub(self.pending.len()) + data.len());
        }
        self.pending.extend_from_slice(data);
        if let Some(columns) = self.binary_columns {
            return self.binary_blocks(columns, false);
        }
        self.drop_byte_order_mark();
        // A few bytes beyond the window show what follows any mark inside it.
        while !self.is_ended && self.pending.len() > self.window_bytes + 3 {
            let length = self.whole_records(self.window_bytes);
            if length > 0 {
                blocks.push(self.take(length));
                self.window_bytes = self.block_bytes;
            } else if self.window_bytes < RECORD_BYTES_MAX {
                self.window_bytes = (self.window_bytes * 2).min(RECORD_BYTES_MAX);
            } else if !self.is_ended {
                return Err(self.record_too_long());
            }
        }
        Ok(blocks)
    }

    /// Ends the stream, and returns the blocks that are left.
    pub fn finish(&mut self) -> Result<Vec<Block>> {
        if let Some(columns) = self.binary_columns {
            return self.binary_blocks(columns, true);
        }
        if self.is_ended {
            return Ok(Vec::new());
        }
        let whole = self.whole_records(self.pending.len());
        let length =
            if self.is_ended { whole } else { self.before_final_marker().unwrap_or(self.pending.len()) };
        self.is_ended = true;
        Ok(Vec::from_iter((length > 0).then(|| self.take(length))))
    }

    fn binary_blocks(&mut self, columns: usize, is_last: bool) -> Result<Vec<Block>> {
        self.is_at_start = self.is_at_start && !binary::take_header(&mut self.pending, is_last)?;
        let mut blocks = Vec::new();
        while !self.is_at_start
            && !self.pending.is_empty()
            && (is_last || self.pending.len() > self.window_bytes)
        {
            if self.is_ended {
                return Err(bad_format("received copy data after EOF marker"));
            }
            let window = &self.pending[..self.pending.len().min(self.window_bytes)];
            let (length, rows, stop) = binary::whole_rows(window, columns);
            let in_line = |error: SqlError| error.context(place(&self.table, self.next_line + rows));
            self.is_ended = stop.map_err(in_line)?;
            if length == 0 && !self.is_ended {
                if window.len() == self.pending.len() {
                    return Err(
                        SqlError::from(binary::Flaw::Short).context(place(&self.table, self.next_line))
                    );
                } else if self.window_bytes >= RECORD_BYTES_MAX {
                    return Err(self.record_too_long());
                }
                self.window_bytes = (self.window_bytes * 2).min(RECORD_BYTES_MAX);
                continue;
            }
            blocks.push(Block {
                bytes: self.pending.split_to(length).freeze(),
                first_line: self.next_line,
                newline: 0,
            });
            self.pending.advance(if self.is_ended { binary::TRAILER.len() } else { 0 });
            (self.next_line, self.window_bytes) = (self.next_line + rows, self.block_bytes);
        }
        Ok(blocks)
    }

    fn drop_byte_order_mark(&mut self) {
        if self.is_at_start && self.pending.len() >= BYTE_ORDER_MARK.len() {
            self.is_at_start = false;
            if self.pending.starts_with(BYTE_ORDER_MARK) {
                self.pending.advance(BYTE_ORDER_MARK.len());
            }
        }
    }

    /// The length of the whole records in the first `window` bytes, up to any end marker.
    fn whole_records(&mut self, window: usize) -> usize {
        let Syntax { quote, escape, .. } = self.syntax;
        let bytes = &self.pending[..];
        let mut marks = Marks::new(&bytes[..window], [b'\n', b'\r', quote.unwrap_or(escape), escape]);
        let (mut end, mut is_quoted) = (0, false);
        while let Some(at) = marks.next() {
            let (byte, next) = (bytes[at], bytes.get(at + 1).copied());
            if byte == b'\n' || byte == b'\r' {
                let is_crlf = byte == b'\r' && next == Some(b'\n');
                if !is_quoted && byte == *self.newline.get_or_insert(if is_crlf { b'\n' } else { byte }) {
                    end = at + 1;
                }
            } else if quote.is_none() {
                if at == end && next == Some(b'.') && matches!(bytes.get(at + 2), None | Some(b'\n' | b'\r'))
                {
                    self.is_ended = true;
                    break;
                }
                marks.skip_to(at + 2);
            } else if Some(byte) == quote {
                is_quoted = !is_quoted;
            } else if is_quoted && (next == quote || next == Some(escape)) {
                marks.skip_to(at + 2);
            }
        }
        end
    }

    /// Where the stream's last line starts, if it is CSV and that line is `\.`.
    fn before_final_marker(&self) -> Option<usize> {
        let rest = self.pending.strip_suffix(b"\n").unwrap_or(&self.pending);
        let rest = rest.strip_suffix(b"\r").unwrap_or(rest).strip_suffix(END_MARKER)?;
        (self.syntax.quote.is_some() && rest.last().is_none_or(|&last| Some(last) == self.newline))
            .then_some(rest.len())
    }

    fn take(&mut self, length: usize) -> Block {
        let newline = self.newline.unwrap_or(b'\n');
        let block =
            Block { bytes: self.pending.split_to(length).freeze(), first_line: self.next_line, newline };
        self.next_line += memchr::memchr_iter(newline, &block.bytes).count() as u64;
        block
    }

    fn record_too_long(&self) -> SqlError {
        let message = format!("a row of COPY data cannot be longer than {} MiB", RECORD_BYTES_MAX >> 20);
        let error = SqlError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
            .context(place(&self.table, self.next_line));
        if self.syntax.quote.is_some() { error.hint(super::hints::UNCLOSED_QUOTE) } else { error }
    }
}
