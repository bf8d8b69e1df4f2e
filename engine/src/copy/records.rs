//! Reads a block one record at a time, removing quotes and escapes.
//!
//! A field with neither is a slice of the block, and is never copied here.

use std::ops::Range;

use kindred_catalog::codec::text_of;
use kindred_catalog::{Result, SqlError};

use super::format::{Format, Syntax};
use super::marks::Marks;
use super::{bad_format, hints};

/// More fields than any table has columns. Those beyond it are counted but not kept.
const FIELDS_KEPT_MAX: usize = 4096;

pub(super) struct Records<'a> {
    text: &'a str,
    syntax: Syntax,
    null: &'a str,
    default: Option<&'a str>,
    /// Which of the record's fields ask for their defaults. They read as NULL.
    pub defaulted: Vec<usize>,
    newline: u8,
    marks: Marks<'a, 5>,
    /// Where the current record starts, and where the next one does.
    start: usize,
    next: usize,
    line: u64,
    fields: Vec<Field>,
    field_count: usize,
    /// The values of the record's fields that had quotes or escapes.
    decoded: String,
    escaped_bytes: Vec<u8>,
}

enum Field {
    /// The NULL string, with no quotes.
    Null,
    Plain(Range<usize>),
    Decoded(Range<usize>),
}

impl<'a> Records<'a> {
    pub fn new(text: &'a str, first_line: u64, newline: u8, format: &'a Format) -> Self {
        let syntax = format.syntax;
        let wanted = [syntax.delimiter, b'\n', b'\r', syntax.quote.unwrap_or(syntax.escape), syntax.escape];
        Self {
            text,
            syntax,
            null: &format.null,
            default: format.default.as_deref(),
            defaulted: Vec::new(),
            newline,
            marks: Marks::new(text.as_bytes(), wanted),
            start: 0,
            next: 0,
            line: first_line - 1,
            fields: Vec::new(),
            field_count: 0,
            decoded: String::new(),
            escaped_bytes: Vec::new(),
        }
    }

    /// The line on which the current record ends, which is the one PostgreSQL names.
    pub fn line(&self) -> u64 {
        self.line
    }

    /// The current record as the file has it. After an error, its first line.
    pub fn raw(&self) -> &'a str {
        let rest = &self.text[self.start..];
        match self.next - self.start {
            0 => rest.split(['\n', '\r']).next().unwrap_or(rest),
            length => rest[..length].trim_end_matches(['\n', '\r']),
        }
    }

    pub fn field_count(&self) -> usize {
        self.field_count
    }

    /// Each field's value, or `None` for the NULL string.
    #[inline]
    pub fn fields(&self) -> impl Iterator<Item = Option<&str>> {
        self.fields.iter().map(|field| match field {
            Field::Null => None,
            Field::Plain(range) => Some(&self.text[range.clone()]),
            Field::Decoded(range) => Some(&self.decoded[range.clone()]),
        })
    }

    /// Moves to the next record, and says whether there was one.
    #[inline]
    pub fn advance(&mut self) -> Result<bool> {
        let bytes = self.text.as_bytes();
        if self.next >= bytes.len() {
            return Ok(false);
        }
        self.start = self.next;
        self.line += 1;
        self.field_count = 0;
        self.fields.clear();
        self.decoded.clear();
        self.defaulted.clear();
        let mut start = self.start;
        loop {
            let mark = self.next_mark();
            let (mut field, end) = if self.ends_field(mark) {
                (if self.is_null(start..mark) { Field::Null } else { Field::Plain(start..mark) }, mark)
            } else if let Some(quote) = self.syntax.quote {
                self.quoted_field(start, mark, quote)?
            } else {
                self.escaped_field(start, mark)?
            };
            if self.default.is_some_and(|marker| marker.as_bytes() == &bytes[start..end]) {
                self.defaulted.push(self.field_count);
                field = Field::Null;
            }
            self.field_count += 1;
            if self.field_count <= FIELDS_KEPT_MAX {
                self.fields.push(field);
            }
            if bytes.get(end) != Some(&self.syntax.delimiter) {
                self.next = self.after_line_end(end)?;
                return Ok(true);
            }
            start = end + 1;
        }
    }

    #[inline]
    fn next_mark(&mut self) -> usize {
        self.marks.next().unwrap_or(self.text.len())
    }

    #[inline]
    fn ends_field(&self, mark: usize) -> bool {
        self.text
            .as_bytes()
            .get(mark)
            .is_none_or(|&byte| byte == self.syntax.delimiter || byte == b'\n' || byte == b'\r')
    }

    #[inline]
    fn is_null(&self, raw: Range<usize>) -> bool {
        raw.len() == self.null.len() && self.text.as_bytes()[raw].iter().eq(self.null.as_bytes())
    }

    #[inline]
    fn after_line_end(&mut self, end: usize) -> Result<usize> {
        match self.text.as_bytes()[end..] {
            [] => Ok(end),
            [byte, ..] if byte == self.newline => Ok(end + 1),
            [b'\r', b'\n', ..] => Ok(self.next_mark() + 1),
            [b'\r'] => Ok(end + 1),
            [byte, ..] => Err(self.stray_line_end(byte)),
        }
    }

    #[cold]
    fn stray_line_end(&self, byte: u8) -> SqlError {
        let (name, escape) = if byte == b'\r' { ("carriage return", "\\r") } else { ("newline", "\\n") };
        if self.syntax.quote.is_some() {
            bad_format(format!("unquoted {name} found in data"))
                .hint(format!("Use quoted CSV field to represent {name}."))
        } else {
            bad_format(format!("literal {name} found in data"))
                .hint(format!("Use \"{escape}\" to represent {name}."))
        }
    }

    /// Reads a CSV field from its first mark on. Quotes may open and close anywhere in it.
    fn quoted_field(&mut self, start: usize, mut mark: usize, quote: u8) -> Result<(Field, usize)> {
        let (text, escape) = (self.text, self.syntax.escape);
        let (first, mut copied, mut is_quoted, mut lines) = (self.decoded.len(), start, false, 0);
        while is_quoted || !self.ends_field(mark) {
            match text.as_bytes()[mark..] {
                [] => return Err(bad_format("unterminated CSV quoted field").hint(hints::UNCLOSED_QUOTE)),
                [byte, next, ..] if is_quoted && byte == escape && (next == quote || next == escape) => {
                    self.decoded.push_str(&text[copied..mark]);
                    copied = self.next_mark();
                }
                [byte, ..] if byte == quote => {
                    self.decoded.push_str(&text[copied..mark]);
                    (copied, is_quoted) = (mark + 1, !is_quoted);
                }
                [byte, ..] => lines += u64::from(byte == self.newline),
            }
            mark = self.next_mark();
        }
        self.line += lines;
        self.decoded.push_str(&text[copied..mark]);
        Ok((
            if self.is_null(start..mark) { Field::Null } else { Field::Decoded(first..self.decoded.len()) },
            mark,
        ))
    }

    /// Reads a field of the text format from its first backslash on.
    fn escaped_field(&mut self, start: usize, mut mark: usize) -> Result<(Field, usize)> {
        let bytes = self.text.as_bytes();
        let mut copied = start;
        self.escaped_bytes.clear();
        while !self.ends_field(mark) {
            self.escaped_bytes.extend_from_slice(&bytes[copied..mark]);
            let (value, length) = unescape(&bytes[mark + 1..])?;
            self.escaped_bytes.extend(value);
            self.line += u64::from(bytes.get(mark + 1) == Some(&self.newline));
            copied = mark + 1 + length;
            self.marks.skip_to(copied);
            mark = self.next_mark();
        }
        if self.is_null(start..mark) {
            return Ok((Field::Null, mark));
        }
        self.escaped_bytes.extend_from_slice(&bytes[copied..mark]);
        let first = self.decoded.len();
        self.decoded.push_str(text_of(&self.escaped_bytes)?);
        Ok((Field::Decoded(first..self.decoded.len()), mark))
    }
}

/// The byte that the text after a backslash stands for, and how long that text is.
fn unescape(rest: &[u8]) -> Result<(Option<u8>, usize)> {
    let number = |digits: &[u8], radix, most| {
        let values = digits.iter().take(most).map_while(|&digit| char::from(digit).to_digit(radix));
        values.fold((0, 0), |(value, length), digit| (value * radix + digit, length + 1))
    };
    let (value, length) = match rest {
        [] => return Ok((None, 0)),
        [b'.', ..] => return Err(bad_format("end-of-copy marker is not alone on its line")),
        [b'0'..=b'7', ..] => number(rest, 8, 3),
        [b'x', digit, ..] if digit.is_ascii_hexdigit() => {
            let (value, length) = number(&rest[1..], 16, 2);
            (value, length + 1)
        }
        [b'b', ..] => (8, 1),
        [b't', ..] => (9, 1),
        [b'n', ..] => (10, 1),
        [b'v', ..] => (11, 1),
        [b'f', ..] => (12, 1),
        [b'r', ..] => (13, 1),
        [other, ..] => ((*other).into(), 1),
    };
    Ok((Some(value as u8), length))
}
