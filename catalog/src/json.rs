//! `JSON` and `JSONB`, which are both held as text and read in place.
//!
//! Invariant: every text that reaches a function here other than `check` and `normalize` is valid
//! JSON. A `JSONB` text is the one that PostgreSQL prints, so any value inside it is normalized too.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::fmt::Write;
use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, AsArray, StringArray, StructArray};
use arrow::datatypes::{DataType, Field, Fields};
use json_event_parser::{JsonEvent, SliceJsonParser};

use crate::numeric::{self, Literal};
use crate::{Result, SqlError, SqlState};

/// Functions walk a document by recursion.
const DEPTH_MAX: usize = 1000;
const SPACE: [char; 4] = [' ', '\t', '\n', '\r'];

/// In the order in which `JSONB` values sort.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Null = 1,
    String,
    Number,
    Boolean,
    Array,
    Object,
}

impl Shape {
    pub fn of(value: &str) -> Self {
        match value.trim_start_matches(SPACE).as_bytes().first() {
            Some(b'{') => Self::Object,
            Some(b'[') => Self::Array,
            Some(b'"') => Self::String,
            Some(b't' | b'f') => Self::Boolean,
            Some(b'n') | None => Self::Null,
            Some(_) => Self::Number,
        }
    }

    pub fn name(self) -> &'static str {
        ["null", "string", "number", "boolean", "array", "object"][self as usize - 1]
    }

    pub fn is_scalar(self) -> bool {
        !matches!(self, Self::Array | Self::Object)
    }
}

/// A `JSONB` column wraps its text in a struct, since it does not compare as text does.
pub(crate) fn jsonb_fields() -> Fields {
    static FIELDS: LazyLock<Fields> =
        LazyLock::new(|| vec![Field::new("jsonb", DataType::Utf8, true)].into());
    FIELDS.clone()
}

/// A `JSONB` column, from normalized texts.
pub fn jsonb_column(texts: ArrayRef) -> ArrayRef {
    let nulls = texts.nulls().cloned();
    Arc::new(StructArray::new(jsonb_fields(), vec![texts], nulls))
}

/// The texts of a `JSON` or `JSONB` column. Only the column itself says which are NULL.
pub fn texts(column: &dyn Array) -> &StringArray {
    column.as_struct_opt().map_or(column, |wrapper| wrapper.column(0)).as_string()
}

fn invalid(detail: impl std::fmt::Display) -> SqlError {
    SqlError::new(SqlState::INVALID_TEXT_REPRESENTATION, "invalid input syntax for type json")
        .detail(format!("{detail}."))
}

/// PostgreSQL's input function for `JSON`.
pub fn check(text: &str) -> Result<()> {
    if text.starts_with('\u{feff}') {
        return Err(invalid("The text starts with a byte order mark"));
    }
    let mut depth = 0;
    for event in SliceJsonParser::new(text.as_bytes()) {
        match event.map_err(|error| invalid(error.message()))? {
            JsonEvent::StartArray | JsonEvent::StartObject if depth == DEPTH_MAX => {
                let message = format!("JSON cannot be nested more than {DEPTH_MAX} deep");
                return Err(SqlError::new(SqlState::STATEMENT_TOO_COMPLEX, message));
            }
            JsonEvent::StartArray | JsonEvent::StartObject => depth += 1,
            JsonEvent::EndArray | JsonEvent::EndObject => depth -= 1,
            _ => {}
        }
    }
    Ok(())
}

/// PostgreSQL's input function for `JSONB`: keys are sorted, and the last of equal keys wins.
pub fn normalize(text: &str) -> Result<String> {
    check(text)?;
    let mut out = String::with_capacity(text.len());
    write_normalized(trimmed(text), &mut out)?;
    Ok(out)
}

/// The order of the keys of a `JSONB` object.
pub fn key_order(left: &str, right: &str) -> Ordering {
    (left.len(), left).cmp(&(right.len(), right))
}

fn write_normalized(value: &str, out: &mut String) -> Result<()> {
    match Shape::of(value) {
        Shape::Object => {
            let pairs = members(value).map(|(key, value)| Ok((unquote(key)?, value)));
            let mut pairs = pairs.collect::<Result<Vec<_>>>()?;
            pairs.reverse();
            pairs.sort_by(|left, right| key_order(&left.0, &right.0));
            pairs.dedup_by(|later, kept| later.0 == kept.0);
            out.push('{');
            for (position, (key, value)) in pairs.iter().enumerate() {
                out.push_str(if position > 0 { ", " } else { "" });
                quote(key, out);
                out.push_str(": ");
                write_normalized(value, out)?;
            }
            out.push('}');
        }
        Shape::Array => {
            out.push('[');
            for (position, item) in items(value).enumerate() {
                out.push_str(if position > 0 { ", " } else { "" });
                write_normalized(item, out)?;
            }
            out.push(']');
        }
        Shape::String if value.contains('\\') => quote(&unquote(value)?, out),
        Shape::Number if value.contains(['e', 'E']) || value.starts_with("-0") || value.len() > 1000 => {
            let (mut encoded, mut digits) = (Vec::new(), Vec::new());
            Literal::parse(value)?.encode(None, &mut encoded)?;
            numeric::write_text(&encoded, &mut digits);
            out.push_str(&String::from_utf8_lossy(&digits));
            // A short exponent can spell a long number.
            if out.len() > crate::codec::TEXT_BYTES_MAX {
                return Err(SqlError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, "jsonb value is too large"));
            }
        }
        _ => out.push_str(value),
    }
    Ok(())
}

pub fn trimmed(text: &str) -> &str {
    text.trim_matches(SPACE)
}

/// The length of the value that `text` starts with.
fn value_length(text: &str) -> usize {
    let (bytes, mut at, mut depth) = (text.as_bytes(), 0, 0);
    while let Some(&byte) = bytes.get(at) {
        match byte {
            b'"' => {
                at += 1;
                while let Some(&inner) = bytes.get(at).filter(|&&inner| inner != b'"') {
                    at += 1 + usize::from(inner == b'\\');
                }
            }
            b'[' | b'{' => depth += 1,
            b']' | b'}' | b',' | b':' | b' ' | b'\t' | b'\n' | b'\r' if depth == 0 => break,
            b']' | b'}' => depth -= 1,
            _ => {}
        }
        at += 1;
    }
    at.min(bytes.len())
}

/// The items of an array. Of an object, its keys and values in turn.
pub fn items(container: &str) -> impl Iterator<Item = &str> + Clone {
    let mut rest = trimmed(container).get(1..).unwrap_or_default();
    std::iter::from_fn(move || {
        let skipped = rest.bytes().take_while(|byte| matches!(byte, b',' | b':' | ..=b' ')).count();
        let value;
        (value, rest) = rest[skipped..].split_at(value_length(&rest[skipped..]));
        (!value.is_empty()).then_some(value)
    })
}

/// The keys of an object, still quoted, with their values.
pub fn members(object: &str) -> impl Iterator<Item = (&str, &str)> + Clone {
    let mut parts = items(object);
    std::iter::from_fn(move || parts.next().zip(parts.next()))
}

/// The text of a JSON string.
pub fn unquote(string: &str) -> Result<Cow<'_, str>> {
    if !string.contains('\\') {
        return Ok(string.get(1..string.len().saturating_sub(1)).unwrap_or_default().into());
    }
    match SliceJsonParser::new(string.as_bytes()).next() {
        Some(Ok(JsonEvent::String(text))) if !text.contains('\0') => Ok(text),
        _ => Err(SqlError::new(SqlState::UNTRANSLATABLE_CHARACTER, "unsupported Unicode escape sequence")
            .detail("\\u0000 cannot be converted to text.")),
    }
}

/// Appends `text` as a JSON string.
pub fn quote(text: &str, out: &mut String) {
    out.push('"');
    for character in text.chars() {
        match character {
            '"' | '\\' => out.extend(['\\', character]),
            '\u{8}' => out.push_str("\\b"),
            '\u{c}' => out.push_str("\\f"),
            '\n' => out.push_str("\\n"),
            '\r' => out.push_str("\\r"),
            '\t' => out.push_str("\\t"),
            ..' ' => write!(out, "\\u{:04x}", character as u8).unwrap_or_default(),
            _ => out.push(character),
        }
    }
    out.push('"');
}

/// Bytes that are equal and ordered as `JSONB` values are. None is a prefix of another.
pub fn key(jsonb: &str) -> Vec<u8> {
    // PostgreSQL sorts an empty array before the scalars, but only at the top.
    let mut out = vec![u8::from(jsonb != "[]")];
    write_key(jsonb, &mut out);
    out
}

fn write_key(value: &str, out: &mut Vec<u8>) {
    let shape = Shape::of(value);
    out.push(shape as u8);
    match shape {
        Shape::Null => {}
        Shape::Boolean => out.push((value == "true").into()),
        Shape::String => {
            out.extend_from_slice(unquote(value).unwrap_or_default().as_bytes());
            out.push(0);
        }
        Shape::Number => {
            let mut encoded = Vec::new();
            if Literal::parse(value).and_then(|number| number.encode(None, &mut encoded)).is_ok() {
                out.extend_from_slice(numeric::key(&encoded));
            }
        }
        Shape::Array | Shape::Object => {
            out.extend_from_slice(&(items(value).count() as u32).to_be_bytes());
            items(value).for_each(|item| write_key(item, out));
        }
    }
}
