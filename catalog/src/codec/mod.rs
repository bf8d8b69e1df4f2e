//! One text and one binary codec per type: PostgreSQL's input and output functions, under
//! `DateStyle = 'ISO, MDY'` and `IntervalStyle = 'postgres'`.
//!
//! Invariant: literals, casts, parameters, COPY and results all come through here, so a value is
//! spelled and refused the same way everywhere. The usual spelling of each type allocates nothing.
//!
//! Dates count days, and timestamps microseconds, from 1970-01-01. The least and greatest integers
//! stand for `-infinity` and `infinity`.

pub mod array;
mod builder;
pub mod bytes;
pub mod calendar;
mod datetime;
mod decimal;
mod fields;
mod float;
pub(crate) mod integer;
mod interval;
mod writer;
mod zone;

pub use builder::ColumnBuilder;
pub use writer::ColumnWriter;
pub use zone::Zone;

use crate::{Result, SqlError, SqlState};

/// The most bytes in one text value, as in PostgreSQL.
pub const TEXT_BYTES_MAX: usize = (1 << 30) - 5;
/// The most characters of a bad value that a message repeats.
const QUOTED_CHARACTERS_MAX: usize = 200;

/// Reads bytes from a client as text, which is UTF-8 with no zero byte.
pub fn text_of(bytes: &[u8]) -> Result<&str> {
    match std::str::from_utf8(bytes) {
        Ok(text) if !bytes.contains(&0) => Ok(text),
        Ok(_) => Err(invalid_encoding(&[0])),
        Err(error) => {
            let (valid, rest) = bytes.split_at(error.valid_up_to());
            Err(invalid_encoding(if valid.contains(&0) { &[0] } else { rest }))
        }
    }
}

/// The error for bytes that begin with a bad character.
fn invalid_encoding(bytes: &[u8]) -> SqlError {
    let claimed = bytes[0].leading_ones() as usize;
    let shown = bytes.iter().take(if (2..=4).contains(&claimed) { claimed } else { 1 });
    let shown: Vec<_> = shown.map(|byte| format!("0x{byte:02x}")).collect();
    let message = format!("invalid byte sequence for encoding \"UTF8\": {}", shown.join(" "));
    SqlError::new(SqlState::CHARACTER_NOT_IN_REPERTOIRE, message)
}

/// `text` in double quotes for a message, cut short after `characters_max`.
pub fn quoted_within(text: &str, characters_max: usize) -> String {
    match text.char_indices().nth(characters_max) {
        Some((end, _)) => format!("\"{}...\"", &text[..end]),
        None => format!("\"{text}\""),
    }
}

fn quoted(text: &str) -> String {
    quoted_within(text, QUOTED_CHARACTERS_MAX)
}

#[cold]
pub(crate) fn invalid_syntax(type_name: &str, text: &str) -> SqlError {
    let message = format!("invalid input syntax for type {type_name}: {}", quoted(text));
    SqlError::new(SqlState::INVALID_TEXT_REPRESENTATION, message)
}

/// White space as C knows it, which unlike Rust's includes the vertical tab.
fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t'..=b'\r')
}

pub(crate) fn trim(text: &str) -> &str {
    text.trim_matches(|character| u8::try_from(character).is_ok_and(is_space))
}

/// Appends `value` with zeros before it, up to `width` digits.
fn write_padded(value: u64, width: usize, out: &mut Vec<u8>) {
    let mut buffer = itoa::Buffer::new();
    let digits = buffer.format(value).as_bytes();
    out.extend(std::iter::repeat_n(b'0', width.saturating_sub(digits.len())));
    out.extend_from_slice(digits);
}
