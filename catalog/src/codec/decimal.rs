//! `NUMERIC` in Arrow's 128-bit decimals, and its binary form: groups of four digits, with a
//! header that gives their count, the power of 10,000 of the first, the sign and the display scale.

use crate::numeric::{Digits, Literal, Numeric, SCALE_MAX, Stored};
use crate::{Result, SqlError, SqlState};

const POSITIVE: u16 = 0;
const NEGATIVE: u16 = 0x4000;
const NAN: u16 = 0xc000;
const INFINITY: u16 = 0xd000;
const NEGATIVE_INFINITY: u16 = 0xf000;

#[inline]
pub(super) fn parse(text: &str, precision: u16, scale: u16) -> Result<i128> {
    match parse_plain(text.as_bytes(), precision, scale) {
        Some(unscaled) => Ok(unscaled),
        None => Literal::parse(text)?.to_decimal(precision, scale),
    }
}

/// A short decimal that fits with no rounding.
#[inline]
fn parse_plain(text: &[u8], precision: u16, scale: u16) -> Option<i128> {
    let unsigned = text.strip_prefix(b"-").unwrap_or(text);
    if unsigned.len() > 18 || !unsigned.first()?.is_ascii_digit() {
        return None;
    }
    let (mut digits, mut point) = (0u64, None);
    for (index, &byte) in unsigned.iter().enumerate() {
        match byte {
            b'0'..=b'9' => digits = digits * 10 + u64::from(byte - b'0'),
            b'.' if point.is_none() => point = Some(index),
            _ => return None,
        }
    }
    let whole_digits = point.unwrap_or(unsigned.len());
    let padding = usize::from(scale).checked_sub(point.map_or(0, |point| unsigned.len() - point - 1))?;
    if whole_digits + usize::from(scale) > precision.into() {
        return None;
    }
    let magnitude = i128::from(digits) * 10i128.pow(padding as u32);
    Some(if unsigned.len() < text.len() { -magnitude } else { magnitude })
}

pub(super) fn write_text(unscaled: i128, scale: u16, out: &mut Vec<u8>) {
    let mut buffer = itoa::Buffer::new();
    let digits = buffer.format(unscaled.unsigned_abs()).as_bytes();
    let (whole, fraction) = digits.split_at(digits.len().saturating_sub(scale.into()));
    if unscaled < 0 {
        out.push(b'-');
    }
    out.extend_from_slice(if whole.is_empty() { b"0" } else { whole });
    if scale > 0 {
        out.push(b'.');
        out.extend(std::iter::repeat_n(b'0', usize::from(scale) - fraction.len()));
        out.extend_from_slice(fraction);
    }
}

pub(super) fn write_binary(unscaled: i128, scale: u16, out: &mut Vec<u8>) {
    let mut buffer = itoa::Buffer::new();
    let digits = if unscaled == 0 { &[] } else { buffer.format(unscaled.unsigned_abs()).as_bytes() };
    let digit = |place| {
        usize::try_from(place).ok().and_then(|place| digits.get(place)).map_or(0, |digit| digit - b'0')
    };
    write_groups(unscaled < 0, digits.len() as i64 - i64::from(scale), digits.len(), scale, digit, out);
}

/// The binary form of a value that `Numeric::encode` wrote.
pub(super) fn write_encoded_binary(bytes: &[u8], out: &mut Vec<u8>) {
    if let Some(stored) = Stored::new(bytes) {
        let count = stored.pairs.len() * 2;
        return write_groups(
            stored.negative,
            stored.exponent,
            count,
            stored.scale,
            |place| stored.digit(place),
            out,
        );
    }
    let sign = match Numeric::decode(bytes) {
        Numeric::Infinity => INFINITY,
        Numeric::NegativeInfinity => NEGATIVE_INFINITY,
        _ => NAN,
    };
    // PostgreSQL leaks a bit of its own representation as the scale of an infinity.
    out.extend([0, 0, sign, if sign == NAN { 0 } else { 32 }].into_iter().flat_map(u16::to_be_bytes));
}

/// Writes `0.DIGITS * 10^exponent`, which has `count` digits, the first of them not zero.
fn write_groups(
    negative: bool,
    exponent: i64,
    count: usize,
    scale: u16,
    digit: impl Fn(i64) -> u8,
    out: &mut Vec<u8>,
) {
    let (weight, groups) = match (0..count as i64).rfind(|&place| digit(place) != 0) {
        Some(last) => (
            (exponent - 1).div_euclid(4),
            (exponent - 1).div_euclid(4) - (exponent - 1 - last).div_euclid(4) + 1,
        ),
        None => (0, 0),
    };
    let header = [groups as u16, weight as u16, if negative { NEGATIVE } else { POSITIVE }, scale];
    let group = |index: i64| {
        let first = exponent - 4 * (weight - index + 1);
        (first..first + 4).fold(0, |group, place| group * 10 + u16::from(digit(place)))
    };
    out.extend(header.into_iter().chain((0..groups).map(group)).flat_map(u16::to_be_bytes));
}

pub(super) fn read_binary(bytes: &[u8]) -> Result<Literal<'static>> {
    let invalid = |part: &str| {
        SqlError::new(
            SqlState::INVALID_BINARY_REPRESENTATION,
            format!("invalid {part} in external \"numeric\" value"),
        )
    };
    let (words, odd_byte) = bytes.as_chunks();
    let words: Vec<u16> = words.iter().copied().map(u16::from_be_bytes).collect();
    let [count, weight, sign, scale, ref groups @ ..] = words[..] else { return Err(invalid("length")) };
    if groups.len() != usize::from(count) || !odd_byte.is_empty() {
        return Err(invalid("length"));
    }
    match sign {
        POSITIVE | NEGATIVE => {}
        NAN => return Ok(Literal::Special(Numeric::NaN)),
        INFINITY => return Ok(Literal::Special(Numeric::Infinity)),
        NEGATIVE_INFINITY => return Ok(Literal::Special(Numeric::NegativeInfinity)),
        _ => return Err(invalid("sign")),
    }
    if i64::from(scale) > SCALE_MAX {
        return Err(invalid("scale"));
    }
    let mut digits = Vec::with_capacity(groups.len() * 4);
    for &group in groups {
        if group > 9999 {
            return Err(invalid("digit"));
        }
        super::write_padded(group.into(), 4, &mut digits);
    }
    // Digits beyond the display scale are cut off, and missing ones are zeros.
    let kept = 4 * (i64::from(weight as i16) + 1) + i64::from(scale);
    digits.resize(usize::try_from(kept).unwrap_or(0), b'0');
    Ok(Literal::Finite(Digits::new(sign == NEGATIVE, digits, b"", -i64::from(scale))))
}
