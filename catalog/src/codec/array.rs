//! The text and binary forms of arrays and vectors, around those of their items.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, BooleanBufferBuilder, ListArray};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::filter;
use arrow::datatypes::Field;

use super::{ColumnBuilder, ColumnWriter, is_space, quoted, trim};
use crate::{Result, SqlError, SqlState, SqlType};

pub fn too_many_dimensions() -> SqlError {
    SqlError::unsupported("an array of more than one dimension")
}

pub fn other_lower_bound() -> SqlError {
    SqlError::unsupported("an array whose first subscript is not 1")
}

/// Makes a column of arrays from their items, laid end to end.
pub fn list_column(items: ArrayRef, offsets: OffsetBuffer<i32>, nulls: Option<NullBuffer>) -> ArrayRef {
    let field = Arc::new(Field::new_list_field(items.data_type().clone(), true));
    Arc::new(ListArray::new(field, offsets, items, nulls))
}

pub(super) struct ArrayBuilder {
    sql_type: SqlType,
    pub items: ColumnBuilder,
    /// For each item, whether its whole array was accepted.
    kept: BooleanBufferBuilder,
    offsets: Vec<i32>,
}

impl ArrayBuilder {
    pub fn new(sql_type: SqlType, items: ColumnBuilder) -> Self {
        Self { sql_type, items, kept: BooleanBufferBuilder::new(0), offsets: vec![0] }
    }

    pub fn push_text(&mut self, text: &str) -> Result<()> {
        let items = if self.sql_type.is_array() {
            split(text)?
        } else {
            text.split_ascii_whitespace().map(|item| Some(item.into())).collect()
        };
        self.push(&items, |builder, item| builder.push_text(item))
    }

    pub fn push_binary(&mut self, mut binary: &[u8]) -> Result<()> {
        let malformed =
            || SqlError::new(SqlState::INVALID_BINARY_REPRESENTATION, "incorrect binary data format");
        let word = |rest: &mut &[u8]| {
            let bytes = rest.split_off(..4).and_then(<[u8]>::first_chunk).ok_or_else(malformed)?;
            Ok::<_, SqlError>(i32::from_be_bytes(*bytes))
        };
        let (dimensions, _has_nulls, oid) =
            (word(&mut binary)?, word(&mut binary)?, word(&mut binary)? as u32);
        let wanted = self.sql_type.element().map_or(0, SqlType::oid);
        if oid != wanted {
            let message = format!("binary data has array element type {oid} instead of expected {wanted}");
            return Err(SqlError::new(SqlState::DATATYPE_MISMATCH, message));
        }
        let count = match dimensions {
            0 => 0,
            1 => match (word(&mut binary)?, word(&mut binary)?) {
                (..0, _) => return Err(malformed()),
                (count, first) if count == 0 || first == i32::from(self.sql_type.is_array()) => count,
                _ => return Err(other_lower_bound()),
            },
            ..0 => return Err(malformed()),
            _ => return Err(too_many_dimensions()),
        };
        let mut items = Vec::new();
        for _ in 0..count {
            items.push(match word(&mut binary)? {
                -1 => None,
                length => Some(binary.split_off(..length as usize).ok_or_else(malformed)?),
            });
        }
        if !binary.is_empty() {
            return Err(malformed());
        }
        self.push(&items, |builder, item| builder.push_binary(item))
    }

    fn push<T>(
        &mut self,
        items: &[Option<T>],
        read: impl Fn(&mut ColumnBuilder, &T) -> Result<()>,
    ) -> Result<()> {
        let end =
            i32::try_from(self.end() as usize + items.len()).map_err(|_| super::builder::too_much_text())?;
        for (position, item) in items.iter().enumerate() {
            match item {
                Some(item) => {
                    read(&mut self.items, item).inspect_err(|_| self.kept.append_n(position, false))?
                }
                None => self.items.push_null(),
            }
        }
        self.kept.append_n(items.len(), true);
        self.offsets.push(end);
        Ok(())
    }

    fn end(&self) -> i32 {
        self.offsets[self.offsets.len() - 1]
    }

    pub fn push_null(&mut self) {
        self.offsets.push(self.end());
    }

    pub fn finish(&mut self, nulls: Option<NullBuffer>) -> ArrayRef {
        let (items, kept) = (self.items.finish(), BooleanArray::new(self.kept.finish(), None));
        let offsets = OffsetBuffer::new(std::mem::replace(&mut self.offsets, vec![0]).into());
        list_column(filter(&items, &kept).expect("each item has a flag"), offsets, nulls)
    }
}

/// The items of `{a,"b c",NULL}`.
fn split(text: &str) -> Result<Vec<Option<Cow<'_, str>>>> {
    let malformed = || {
        SqlError::new(
            SqlState::INVALID_TEXT_REPRESENTATION,
            format!("malformed array literal: {}", quoted(text)),
        )
    };
    let (mut rest, mut declared) = (trim(text), None);
    if let Some((bounds, after)) = rest.strip_prefix('[').and_then(|inner| inner.split_once(']')) {
        let (first, last) = bounds.split_once(':').unwrap_or(("1", bounds));
        let (first, last) =
            first.parse::<i32>().ok().zip(last.parse::<usize>().ok()).ok_or_else(malformed)?;
        if trim(after).starts_with('[') {
            return Err(too_many_dimensions());
        }
        if first != 1 {
            return Err(other_lower_bound());
        }
        (rest, declared) = (trim(trim(after).strip_prefix('=').ok_or_else(malformed)?), Some(last));
    }
    rest = trim(rest.strip_prefix('{').ok_or_else(malformed)?);
    if rest.starts_with('{') {
        return Err(too_many_dimensions());
    }
    let mut items = Vec::new();
    while rest != "}" || !items.is_empty() {
        let (item, after) = next_item(rest).ok_or_else(malformed)?;
        items.push(item);
        match trim(after) {
            "}" => break,
            more => rest = trim(more.strip_prefix(',').ok_or_else(malformed)?),
        }
    }
    if declared.is_some_and(|count| count != items.len()) { Err(malformed()) } else { Ok(items) }
}

/// The item that `text` starts with, and what follows it.
fn next_item(text: &str) -> Option<(Option<Cow<'_, str>>, &str)> {
    let (is_quoted, text) = text.strip_prefix('"').map_or((false, text), |inner| (true, inner));
    let (bytes, mut at, mut end, mut has_escape) = (text.as_bytes(), 0, 0, false);
    loop {
        match *bytes.get(at)? {
            b'\\' => (at, end, has_escape) = (at + 1, at + 2, true),
            b'"' if is_quoted => break,
            b',' | b'}' if !is_quoted => break,
            b'"' | b'{' if !is_quoted => return None,
            byte if is_space(byte) && !is_quoted => {}
            _ => end = at + 1,
        }
        at += 1;
    }
    let (spelled, rest) = (&text[..end], &text[at + usize::from(is_quoted)..]);
    if has_escape {
        let mut characters = spelled.chars();
        let next = || {
            characters.next().and_then(|first| if first == '\\' { characters.next() } else { Some(first) })
        };
        return Some((Some(std::iter::from_fn(next).collect::<String>().into()), rest));
    }
    let is_null = !is_quoted && spelled.eq_ignore_ascii_case("null");
    (is_quoted || !spelled.is_empty()).then(|| ((!is_null).then_some(spelled.into()), rest))
}

pub(super) struct ArrayWriter {
    pub items: ColumnWriter,
    pub offsets: OffsetBuffer<i32>,
    pub item_oid: u32,
    pub is_vector: bool,
}

impl ArrayWriter {
    fn positions(&self, row: usize) -> std::ops::Range<usize> {
        self.offsets[row] as usize..self.offsets[row + 1] as usize
    }

    pub fn write_text(&self, row: usize, out: &mut Vec<u8>) {
        let [open, between, close] = if self.is_vector { ["", " ", ""] } else { ["{", ",", "}"] };
        out.extend_from_slice(open.as_bytes());
        for (index, position) in self.positions(row).enumerate() {
            if index > 0 {
                out.extend_from_slice(between.as_bytes());
            }
            if self.items.is_null(position) {
                out.extend_from_slice(b"NULL");
                continue;
            }
            let start = out.len();
            self.items.write_text(position, out);
            let item = &out[start..];
            let is_special = |&byte: &u8| is_space(byte) || b"{},\"\\".contains(&byte);
            if item.is_empty() || item.eq_ignore_ascii_case(b"null") || item.iter().any(is_special) {
                let item = out.split_off(start);
                out.push(b'"');
                for byte in item {
                    out.extend(matches!(byte, b'"' | b'\\').then_some(b'\\'));
                    out.push(byte);
                }
                out.push(b'"');
            }
        }
        out.extend_from_slice(close.as_bytes());
    }

    pub fn write_binary(&self, row: usize, out: &mut Vec<u8>) {
        let positions = self.positions(row);
        let has_bounds = self.is_vector || !positions.is_empty();
        let has_nulls = positions.clone().any(|position| self.items.is_null(position));
        let header = [
            has_bounds.into(),
            has_nulls.into(),
            self.item_oid,
            positions.len() as u32,
            (!self.is_vector).into(),
        ];
        out.extend(header[..if has_bounds { 5 } else { 3 }].iter().flat_map(|word| word.to_be_bytes()));
        for position in positions {
            out.extend_from_slice(&(-1_i32).to_be_bytes());
            if !self.items.is_null(position) {
                let start = out.len();
                self.items.write_binary(position, out);
                let length = (out.len() - start) as u32;
                out[start - 4..start].copy_from_slice(&length.to_be_bytes());
            }
        }
    }
}
