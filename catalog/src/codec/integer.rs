//! Integer input: decimal, `0x`, `0o` and `0b`, with single underscores between digits.

use std::borrow::Cow;

use super::{invalid_syntax, quoted, trim};
use crate::{Result, SqlError, SqlState, SqlType};

#[inline]
pub(super) fn parse<T: TryFrom<i64>>(text: &str, sql_type: SqlType) -> Result<T> {
    let value = match text.parse() {
        Ok(value) => value,
        Err(_) => parse_any_spelling(text, sql_type)?,
    };
    T::try_from(value).map_err(|_| out_of_range(text, sql_type))
}

/// As in PostgreSQL, a negative number stands for the OID with the same bits.
pub(super) fn parse_oid(text: &str) -> Result<u32> {
    match parse::<i64>(text, SqlType::Oid)? {
        value @ -0x8000_0000..=0xffff_ffff => Ok(value as u32),
        _ => Err(out_of_range(text, SqlType::Oid)),
    }
}

#[cold]
fn parse_any_spelling(text: &str, sql_type: SqlType) -> Result<i64> {
    let (sign, unsigned) = match trim(text).as_bytes() {
        [b'-', rest @ ..] => (-1, rest),
        [b'+', rest @ ..] | rest => (1, rest),
    };
    let (radix, digits) = radix_prefix(unsigned).unwrap_or((10, unsigned));
    let digits = without_underscores(digits, radix).filter(|digits| !digits.is_empty());
    let append = |value: i64, &digit: &u8| {
        value.checked_mul(radix.into())?.checked_add(sign * i64::from(char::from(digit).to_digit(radix)?))
    };
    let digits = digits.ok_or_else(|| invalid_syntax(sql_type.name(), text))?;
    digits.iter().try_fold(0, append).ok_or_else(|| out_of_range(text, sql_type))
}

#[cold]
fn out_of_range(text: &str, sql_type: SqlType) -> SqlError {
    let message = format!("value {} is out of range for type {}", quoted(text), sql_type.name());
    SqlError::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, message)
}

/// The radix that a prefix such as `0x` names, and the digits after it.
pub(crate) fn radix_prefix(text: &[u8]) -> Option<(u32, &[u8])> {
    let (radix, digits) = match text {
        [b'0', b'x' | b'X', digits @ ..] => (16, digits),
        [b'0', b'o' | b'O', digits @ ..] => (8, digits),
        [b'0', b'b' | b'B', digits @ ..] => (2, digits),
        _ => return None,
    };
    Some((radix, digits.strip_prefix(b"_").unwrap_or(digits)))
}

/// The digits alone, if `text` holds only digits and underscores that each lie between two.
pub(crate) fn without_underscores(text: &[u8], radix: u32) -> Option<Cow<'_, [u8]>> {
    let all_digits = |group: &[u8]| group.iter().all(|&byte| char::from(byte).is_digit(radix));
    if all_digits(text) {
        return Some(Cow::Borrowed(text));
    }
    let groups = || text.split(|&byte| byte == b'_');
    groups()
        .all(|group| !group.is_empty() && all_digits(group))
        .then(|| groups().flatten().copied().collect())
}
