//! Floats as text. Output is the shortest that reads back as the same value.

use std::fmt::LowerExp;
use std::str::FromStr;

use bigdecimal::num_traits;

use super::{invalid_syntax, quoted, trim, write_padded};
use crate::{Result, SqlError, SqlState, SqlType};

pub(super) trait Float: num_traits::Float + zmij::Float + FromStr + LowerExp {
    const SQL_TYPE: SqlType;
    /// PostgreSQL writes an exponent for magnitudes outside these bounds.
    const PLAIN: std::ops::Range<Self>;
}

impl Float for f32 {
    const SQL_TYPE: SqlType = SqlType::Real;
    const PLAIN: std::ops::Range<Self> = 1e-4..1e6;
}

impl Float for f64 {
    const SQL_TYPE: SqlType = SqlType::Double;
    const PLAIN: std::ops::Range<Self> = 1e-4..1e15;
}

#[inline]
pub(super) fn parse<F: Float>(text: &str) -> Result<F> {
    match text.parse::<F>() {
        Ok(value) if value.is_normal() => Ok(value),
        _ => parse_any_spelling(text),
    }
}

/// Arrow sorts a NaN by its sign bit, and SQL has one NaN, which sorts last.
pub(super) fn with_one_nan<F: Float>(value: F) -> F {
    if value.is_nan() { F::nan().abs() } else { value }
}

fn parse_any_spelling<F: Float>(text: &str) -> Result<F> {
    let trimmed = trim(text);
    let (value, exponent_marks) = match trimmed.parse::<F>() {
        Ok(value) => (value, ['e', 'E']),
        Err(_) => (parse_hex(trimmed).ok_or_else(|| invalid_syntax(F::SQL_TYPE.name(), text))?, ['p', 'P']),
    };
    let mantissa = trimmed.split(exponent_marks).next().unwrap_or_default();
    let is_word = !trimmed.bytes().any(|byte| byte.is_ascii_digit());
    let is_zero = !mantissa.bytes().any(|byte| byte.is_ascii_hexdigit() && byte != b'0');
    if value.is_infinite() && !is_word || value.is_zero() && !is_zero {
        let message = format!("{} is out of range for type {}", quoted(trimmed), F::SQL_TYPE.name());
        return Err(SqlError::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, message));
    }
    Ok(with_one_nan(value))
}

/// C's hexadecimal floats, such as `0x1.8p3`.
fn parse_hex<F: Float>(text: &str) -> Option<F> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let digits = unsigned.strip_prefix("0x").or_else(|| unsigned.strip_prefix("0X"))?;
    let (mantissa, exponent) = digits.split_once(['p', 'P']).unwrap_or((digits, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    if whole.is_empty() && fraction.is_empty() {
        return None;
    }
    let append = |value: u128, digit: char| value.checked_mul(16)?.checked_add(digit.to_digit(16)?.into());
    let mantissa = whole.chars().chain(fraction.chars()).try_fold(0, append)?;
    let exponent =
        (i64::from(exponent.parse::<i32>().ok()?) - 4 * fraction.len() as i64).clamp(-2000, 2000) as i32;
    let magnitude = mantissa as f64 * 2f64.powi(exponent / 2) * 2f64.powi(exponent - exponent / 2);
    num_traits::cast(if text.starts_with('-') { -magnitude } else { magnitude })
}

#[inline]
pub(super) fn write<F: Float>(value: F, out: &mut Vec<u8>) {
    if F::PLAIN.contains(&value.abs()) || value.is_zero() {
        let mut buffer = zmij::Buffer::new();
        let text = buffer.format_finite(value).as_bytes();
        out.extend_from_slice(text.strip_suffix(b".0").unwrap_or(text));
    } else {
        write_with_exponent(value, out);
    }
}

fn write_with_exponent<F: Float>(value: F, out: &mut Vec<u8>) {
    if value.is_nan() {
        return out.extend_from_slice(b"NaN");
    }
    if value.is_sign_negative() {
        out.push(b'-');
    }
    if value.is_infinite() {
        return out.extend_from_slice(b"Infinity");
    }
    let (digits, exponent) = shortest(value.abs());
    let mut buffer = itoa::Buffer::new();
    let (first, rest) = buffer.format(digits).as_bytes().split_at(1);
    out.extend_from_slice(first);
    if !rest.is_empty() {
        out.push(b'.');
        out.extend_from_slice(rest);
    }
    let exponent = exponent + rest.len() as i32;
    out.extend_from_slice(if exponent < 0 { b"e-" } else { b"e+" });
    write_padded(exponent.unsigned_abs().into(), 2, out);
}

/// A positive value as `digits * 10^exponent`. Unlike most printers, PostgreSQL never picks a
/// decimal exactly halfway between two floats, so `1e23` comes out as `9.999999999999999e+22`.
fn shortest<F: Float>(value: F) -> (u64, i32) {
    let mantissa = value.integer_decode().0;
    let is_halfway = |(digits, exponent): (u64, i32)| {
        let power = u32::try_from(exponent).ok().and_then(|exponent| 5u64.checked_pow(exponent));
        let odd_part = power.and_then(|power| power.checked_mul(digits >> digits.trailing_zeros()));
        odd_part.is_some_and(|odd_part| odd_part.abs_diff(2 * mantissa) == 1)
    };
    let shortest = digits_and_exponent(zmij::Buffer::new().format_finite(value));
    if !is_halfway(shortest) {
        return shortest;
    }
    let longer = (shortest.0.ilog10() as usize..17).map(|places| format!("{value:.places$e}"));
    let exact = longer.filter(|text| text.parse::<F>().is_ok_and(|parsed| parsed == value));
    exact.map(|text| digits_and_exponent(&text)).find(|&decimal| !is_halfway(decimal)).unwrap_or(shortest)
}

fn digits_and_exponent(text: &str) -> (u64, i32) {
    let (mantissa, exponent) = text.split_once('e').unwrap_or((text, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let mut exponent = exponent.parse::<i32>().unwrap_or(0) - fraction.len() as i32;
    let mut digits =
        whole.bytes().chain(fraction.bytes()).fold(0, |value, digit| value * 10 + u64::from(digit - b'0'));
    while digits >= 10 && digits % 10 == 0 {
        digits /= 10;
        exponent += 1;
    }
    (digits, exponent)
}
