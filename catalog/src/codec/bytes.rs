//! The text forms of `BYTEA` and `"char"`.

use crate::{Result, SqlError, SqlState};

/// Reads `\x` and hex digits, or else the escape form.
pub(super) fn parse(text: &str) -> Result<Vec<u8>> {
    text.strip_prefix("\\x").map_or_else(|| from_escapes(text), from_hex)
}

/// Pairs of hex digits, with any white space between pairs.
pub fn from_hex(text: &str) -> Result<Vec<u8>> {
    let invalid = |message: String| SqlError::new(SqlState::INVALID_PARAMETER_VALUE, message);
    let digit = |character: char| {
        character.to_digit(16).ok_or_else(|| invalid(format!("invalid hexadecimal digit: \"{character}\"")))
    };
    let (mut rest, mut bytes) = (text.chars(), Vec::with_capacity(text.len() / 2));
    while let Some(first) = rest.find(|character| !matches!(character, ' ' | '\t' | '\n' | '\r')) {
        let high = digit(first)?;
        let second =
            rest.next().ok_or_else(|| invalid("invalid hexadecimal data: odd number of digits".into()))?;
        bytes.push((high << 4 | digit(second)?) as u8);
    }
    Ok(bytes)
}

/// Bytes that stand for themselves, but for `\\` and octal escapes such as `\001`.
pub fn from_escapes(text: &str) -> Result<Vec<u8>> {
    let (mut rest, mut bytes) = (text.as_bytes(), Vec::with_capacity(text.len()));
    loop {
        let (byte, length) = match *rest {
            [] => return Ok(bytes),
            [b'\\', b'\\', ..] => (b'\\', 2),
            [b'\\', high @ b'0'..=b'3', middle @ b'0'..=b'7', low @ b'0'..=b'7', ..] => {
                ((high - b'0') << 6 | (middle - b'0') << 3 | (low - b'0'), 4)
            }
            [b'\\', ..] => return Err(super::invalid_syntax("bytea", text)),
            [byte, ..] => (byte, 1),
        };
        bytes.push(byte);
        rest = &rest[length..];
    }
}

pub(super) fn write(bytes: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(b"\\x");
    out.extend(
        bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]).map(|half| b"0123456789abcdef"[half as usize]),
    );
}

/// The byte that a text stands for as a `"char"`.
pub fn char_byte(text: &str) -> u8 {
    match from_escapes(text).as_deref() {
        Ok(&[byte]) => byte,
        _ => text.bytes().next().unwrap_or(0),
    }
}

/// How a `"char"` is held and printed.
pub fn char_text(byte: u8) -> String {
    match byte {
        0 => String::new(),
        1..128 => char::from(byte).into(),
        _ => format!("\\{byte:o}"),
    }
}
