//! `NUMERIC` with a scale per value, held as bytes in a `LargeBinary` column.
//!
//! A value is a key followed by its display scale (two bytes, big-endian). Invariant: keys sort as
//! the values do, with NaN last; equal values have equal keys, whatever their trailing zeros; and
//! no key is a prefix of another. The bytes are part of the storage format.
//!
//! A key is a class byte. For a finite value other than zero, written as `0.DIGITS * 10^exponent`,
//! there follow the exponent (three bytes, biased), the digits in pairs (one byte each, plus one)
//! and a zero byte. A negative value has all of these inverted. So 12.50 is
//! `[POSITIVE] [0x80 0 2] [13 51] [0]`, then the scale `[0 2]`.

use std::borrow::Cow;
use std::fmt;

use bigdecimal::num_bigint::{BigInt, Sign};
use bigdecimal::{BigDecimal, RoundingMode};

use crate::codec::integer::{radix_prefix, without_underscores};
use crate::codec::{invalid_syntax, trim};
use crate::{Result, SqlError, SqlState};

/// PostgreSQL's limits on the digits before and after the point.
pub const WHOLE_DIGITS_MAX: i64 = 131_072;
pub const SCALE_MAX: i64 = 16_383;

const NEGATIVE_INFINITY: u8 = 1;
const NEGATIVE: u8 = 2;
const ZERO: u8 = 3;
const POSITIVE: u8 = 4;
const INFINITY: u8 = 5;
const NAN: u8 = 6;

const EXPONENT_BIAS: i64 = 1 << 23;
const SCALE_BYTES: usize = 2;

/// Variants are in SQL's order, in which NaN is greatest and equals itself.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Numeric {
    NegativeInfinity,
    /// The decimal's own scale is the display scale; a negative one counts as zero.
    Finite(BigDecimal),
    Infinity,
    NaN,
}

/// The part of an encoded value by which it is compared.
pub fn key(bytes: &[u8]) -> &[u8] {
    &bytes[..bytes.len().saturating_sub(SCALE_BYTES)]
}

/// Appends the same value with no trailing zeros after the point, in as many bytes.
pub fn trim_scale(bytes: &[u8], out: &mut Vec<u8>) {
    let least = |stored: Stored| {
        let places = 2 * stored.pairs.len() as i64;
        let last = (0..places).rfind(|&place| stored.digit(place) != 0);
        last.map_or(0, |last| (last + 1 - stored.exponent).max(0) as u16)
    };
    out.extend_from_slice(key(bytes));
    out.extend(Stored::new(bytes).map_or(0, least).to_be_bytes().iter().take(bytes.len()));
}

/// Encodes `unscaled * 10^-scale` without allocating.
pub fn encode_decimal(unscaled: i128, scale: u16, out: &mut Vec<u8>) {
    let mut buffer = itoa::Buffer::new();
    let digits = buffer.format(unscaled.unsigned_abs()).as_bytes();
    Digits::new(unscaled < 0, digits, b"", -i64::from(scale)).encode(out);
}

/// The unscaled value and the display scale of an encoded value, if it is finite and fits.
pub fn decode_decimal(bytes: &[u8]) -> Option<(i128, u16)> {
    let stored = Stored::new(bytes)?;
    let places = stored.exponent + i64::from(stored.scale);
    let append = |value: i128, place| value.checked_mul(10)?.checked_add(stored.digit(place).into());
    let magnitude = if stored.pairs.is_empty() { 0 } else { (0..places).try_fold(0, append)? };
    Some((if stored.negative { -magnitude } else { magnitude }, stored.scale))
}

impl Numeric {
    /// Reads bytes that `encode` wrote. The empty slot of a NULL reads as NaN.
    pub fn decode(bytes: &[u8]) -> Self {
        if let Some((unscaled, scale)) = decode_decimal(bytes) {
            return Self::Finite(BigDecimal::new(unscaled.into(), scale.into()));
        }
        let Some(stored) = Stored::new(bytes) else {
            return match bytes.first() {
                Some(&INFINITY) => Self::Infinity,
                Some(&NEGATIVE_INFINITY) => Self::NegativeInfinity,
                _ => Self::NaN,
            };
        };
        let digits: Vec<u8> =
            (0..stored.exponent + i64::from(stored.scale)).map(|place| stored.digit(place)).collect();
        let sign = if stored.negative { Sign::Minus } else { Sign::Plus };
        Self::Finite(BigDecimal::new(
            BigInt::from_radix_be(sign, &digits, 10).unwrap_or_default(),
            stored.scale.into(),
        ))
    }

    /// Appends the value, which should have passed `checked` if arithmetic made it.
    pub fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Finite(value) => {
                let (unscaled, scale) = value.as_bigint_and_scale();
                let digits = unscaled.magnitude().to_string();
                Digits::new(unscaled.sign() == Sign::Minus, digits.as_bytes(), b"", -scale).encode(out);
            }
            Self::NegativeInfinity => out.extend_from_slice(&[NEGATIVE_INFINITY, 0, 0]),
            Self::Infinity => out.extend_from_slice(&[INFINITY, 0, 0]),
            Self::NaN => out.extend_from_slice(&[NAN, 0, 0]),
        }
    }

    /// PostgreSQL's input function for `NUMERIC` with no modifier.
    pub fn parse(text: &str) -> Result<Self> {
        let mut bytes = Vec::new();
        Literal::parse(text)?.encode(None, &mut bytes)?;
        Ok(Self::decode(&bytes))
    }

    /// Refuses a value with too many digits before the point, and rounds away too many after it.
    pub fn checked(self) -> Result<Self> {
        let Self::Finite(value) = &self else { return Ok(self) };
        let scale = value.fractional_digit_count();
        if value.sign() != Sign::NoSign && value.digits() as i64 - scale > WHOLE_DIGITS_MAX {
            return Err(format_overflow());
        }
        Ok(if scale > SCALE_MAX {
            Self::Finite(value.with_scale_round(SCALE_MAX, RoundingMode::HalfUp))
        } else {
            self
        })
    }

    /// The value as `NUMERIC(precision, scale)` holds it: rounded, or refused if it is too large.
    pub fn fit(&self, precision: u16, scale: u16) -> Result<Self> {
        let rounded = match self {
            Self::Finite(value) => value.with_scale_round(scale.into(), RoundingMode::HalfUp),
            Self::NaN => return Ok(Self::NaN),
            Self::Infinity | Self::NegativeInfinity => {
                return Err(field_overflow(precision, scale).detail(format!(
                    "A field with precision {precision}, scale {scale} cannot hold an infinite value."
                )));
            }
        };
        if rounded.digits() > precision.into() {
            return Err(field_overflow(precision, scale));
        }
        Ok(Self::Finite(rounded))
    }
}

impl fmt::Display for Numeric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut bytes, mut text) = (Vec::new(), Vec::new());
        self.encode(&mut bytes);
        write_text(&bytes, &mut text);
        f.write_str(&String::from_utf8_lossy(&text))
    }
}

/// The error for a value that is too large for `NUMERIC(precision, scale)`.
pub fn field_overflow(precision: u16, scale: u16) -> SqlError {
    let bound = if precision == scale {
        "1".to_owned()
    } else {
        format!("10^{}", i32::from(precision) - i32::from(scale))
    };
    SqlError::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, "numeric field overflow").detail(format!(
        "A field with precision {precision}, scale {scale} must round to an absolute value less than {bound}."
    ))
}

fn format_overflow() -> SqlError {
    SqlError::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, "value overflows numeric format")
}

/// PostgreSQL's output function, for an encoded value.
pub fn write_text(bytes: &[u8], out: &mut Vec<u8>) {
    let Some(stored) = Stored::new(bytes) else {
        return out.extend_from_slice(match Numeric::decode(bytes) {
            Numeric::Infinity => b"Infinity",
            Numeric::NegativeInfinity => b"-Infinity",
            _ => b"NaN",
        });
    };
    if stored.negative {
        out.push(b'-');
    }
    let point = stored.exponent;
    out.extend(((point - 1).min(0)..point).map(|place| b'0' + stored.digit(place)));
    if stored.scale > 0 {
        out.push(b'.');
        out.extend((point..point + i64::from(stored.scale)).map(|place| b'0' + stored.digit(place)));
    }
}

/// An encoded finite value, read in place.
pub(crate) struct Stored<'a> {
    pub negative: bool,
    pub exponent: i64,
    pub pairs: &'a [u8],
    pub scale: u16,
}

impl<'a> Stored<'a> {
    pub fn new(bytes: &'a [u8]) -> Option<Self> {
        let (key, scale) = bytes.split_last_chunk()?;
        let scale = u16::from_be_bytes(*scale);
        match *key {
            [ZERO] => Some(Self { negative: false, exponent: 0, pairs: &[], scale }),
            [class @ (NEGATIVE | POSITIVE), high, middle, low, ref pairs @ .., _] => {
                let negative = class == NEGATIVE;
                let biased =
                    u32::from_be_bytes([0, high, middle, low]) ^ if negative { 0xff_ffff } else { 0 };
                Some(Self { negative, exponent: i64::from(biased) - EXPONENT_BIAS, pairs, scale })
            }
            _ => None,
        }
    }

    /// The digit `place` places after the first significant one; zero beyond either end.
    pub fn digit(&self, place: i64) -> u8 {
        let Some(&byte) = usize::try_from(place).ok().and_then(|place| self.pairs.get(place / 2)) else {
            return 0;
        };
        let pair = (if self.negative { !byte } else { byte }).wrapping_sub(1);
        if place % 2 == 0 { pair / 10 } else { pair % 10 }
    }
}

/// A finite value as ASCII digits, borrowed from its text: `WHOLE.FRACTION * 10^exponent`.
pub(crate) struct Digits<'a> {
    negative: bool,
    whole: Cow<'a, [u8]>,
    fraction: Cow<'a, [u8]>,
    exponent: i64,
}

impl<'a> Digits<'a> {
    pub fn new(
        negative: bool,
        whole: impl Into<Cow<'a, [u8]>>,
        fraction: impl Into<Cow<'a, [u8]>>,
        exponent: i64,
    ) -> Self {
        Self { negative, whole: whole.into(), fraction: fraction.into(), exponent }
    }

    fn values(&self) -> impl DoubleEndedIterator<Item = u8> {
        self.whole.iter().chain(self.fraction.iter()).map(|digit| digit - b'0')
    }

    /// How many of the digits come before the point, once the exponent has moved it.
    fn point(&self) -> i64 {
        self.whole.len() as i64 + self.exponent
    }

    fn scale(&self) -> i64 {
        (self.fraction.len() as i64 - self.exponent).max(0)
    }

    fn first_significant(&self) -> Option<usize> {
        self.values().position(|digit| digit != 0)
    }

    fn encode(&self, out: &mut Vec<u8>) {
        if let Some(first) = self.first_significant() {
            let trailing_zeros = self.values().rev().take_while(|&digit| digit == 0).count();
            let count = self.whole.len() + self.fraction.len() - trailing_zeros - first;
            out.push(if self.negative { NEGATIVE } else { POSITIVE });
            let start = out.len();
            out.extend_from_slice(&(self.point() - first as i64 + EXPONENT_BIAS).to_be_bytes()[5..]);
            let mut digits = self.values().skip(first).take(count);
            while let Some(tens) = digits.next() {
                out.push(tens * 10 + digits.next().unwrap_or(0) + 1);
            }
            out.push(0);
            if self.negative {
                out[start..].iter_mut().for_each(|byte| *byte = !*byte);
            }
        } else {
            out.push(ZERO);
        }
        out.extend_from_slice(&u16::try_from(self.scale()).unwrap_or(u16::MAX).to_be_bytes());
    }

    /// The digits of the value times `10^scale`, rounded half away from zero, or an error if there
    /// are more than `precision`. `fold` takes each digit; the flag says whether to add one.
    fn rounded<T>(
        &self,
        precision: u16,
        scale: u16,
        start: T,
        fold: impl FnMut(T, u8) -> T,
    ) -> Result<(T, bool)> {
        let Some(first) = self.first_significant() else { return Ok((start, false)) };
        let Ok(count) = usize::try_from(self.point() - first as i64 + i64::from(scale)) else {
            return Ok((start, false));
        };
        let significant = || self.values().skip(first).chain(std::iter::repeat(0));
        let round_up = significant().nth(count.min(precision.into())).is_some_and(|digit| digit >= 5);
        let carries = || round_up && significant().take(count).all(|digit| digit == 9);
        if count > usize::from(precision) || count == usize::from(precision) && carries() {
            return Err(field_overflow(precision, scale));
        }
        Ok((significant().take(count).fold(start, fold), round_up))
    }
}

/// A number as a client sent it, before any modifier is applied.
pub(crate) enum Literal<'a> {
    Finite(Digits<'a>),
    /// NaN or an infinity.
    Special(Numeric),
}

impl<'a> Literal<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        let invalid = || invalid_syntax("numeric", text);
        let trimmed = trim(text).as_bytes();
        let (negative, unsigned) = match trimmed {
            [sign @ (b'-' | b'+'), rest @ ..] => (*sign == b'-', rest),
            _ => (false, trimmed),
        };
        if let Some((radix, digits)) = radix_prefix(unsigned) {
            // Conversion is quadratic, so refuse what cannot fit before starting it.
            let digits =
                without_underscores(digits, radix).filter(|digits| !digits.is_empty()).ok_or_else(invalid)?;
            let significant = digits.iter().skip_while(|&&digit| digit == b'0').count();
            if significant.saturating_sub(1) as f64 * f64::from(radix).log10() > WHOLE_DIGITS_MAX as f64 {
                return Err(format_overflow());
            }
            let whole = BigInt::parse_bytes(&digits, radix).ok_or_else(invalid)?;
            return Ok(Self::Finite(Digits::new(negative, whole.to_string().into_bytes(), b"", 0)));
        }
        if unsigned.first().is_some_and(u8::is_ascii_alphabetic) {
            let infinite =
                unsigned.eq_ignore_ascii_case(b"infinity") || unsigned.eq_ignore_ascii_case(b"inf");
            return match (infinite, negative) {
                (true, false) => Ok(Self::Special(Numeric::Infinity)),
                (true, true) => Ok(Self::Special(Numeric::NegativeInfinity)),
                _ if trimmed.eq_ignore_ascii_case(b"nan") => Ok(Self::Special(Numeric::NaN)),
                _ => Err(invalid()),
            };
        }
        let digits_at = |rest: &'a [u8]| {
            let length = rest.iter().take_while(|&&byte| byte.is_ascii_digit() || byte == b'_').count();
            Ok::<_, SqlError>((
                without_underscores(&rest[..length], 10).ok_or_else(invalid)?,
                &rest[length..],
            ))
        };
        let (whole, rest) = digits_at(unsigned)?;
        let (fraction, rest) = digits_at(rest.strip_prefix(b".").unwrap_or(rest))?;
        if whole.is_empty() && fraction.is_empty() {
            return Err(invalid());
        }
        let (sign, exponent) = match rest {
            [] => return Ok(Self::Finite(Digits::new(negative, whole, fraction, 0))),
            [b'e' | b'E', b'-', exponent @ ..] => (-1, exponent),
            [b'e' | b'E', b'+', exponent @ ..] | [b'e' | b'E', exponent @ ..] => (1, exponent),
            _ => return Err(invalid()),
        };
        let exponent =
            without_underscores(exponent, 10).filter(|digits| !digits.is_empty()).ok_or_else(invalid)?;
        let append = |value: i64, digit: &u8| {
            Some(value * 10 + i64::from(digit - b'0')).filter(|&value| value <= i64::from(i32::MAX / 2))
        };
        let exponent = exponent.iter().try_fold(0, append).ok_or_else(format_overflow)?;
        Ok(Self::Finite(Digits::new(negative, whole, fraction, sign * exponent)))
    }

    /// Appends the bytes of the value under a column's precision and scale, if it has them.
    pub fn encode(&self, modifier: Option<(u16, u16)>, out: &mut Vec<u8>) -> Result<()> {
        match (self, modifier) {
            (Self::Special(value), None) => value.encode(out),
            (Self::Special(value), Some((precision, scale))) => value.fit(precision, scale)?.encode(out),
            (Self::Finite(digits), None) => {
                let whole_digits =
                    digits.first_significant().map_or(0, |first| digits.point() - first as i64);
                if whole_digits > WHOLE_DIGITS_MAX || digits.scale() > SCALE_MAX {
                    return Err(format_overflow());
                }
                digits.encode(out);
            }
            (Self::Finite(digits), Some((precision, scale))) => {
                let (value, round_up) =
                    digits.rounded(precision, scale, BigInt::ZERO, |value, digit| value * 10 + digit)?;
                let magnitude = value + u8::from(round_up);
                let unscaled = if digits.negative { -magnitude } else { magnitude };
                Numeric::Finite(BigDecimal::new(unscaled, scale.into())).encode(out);
            }
        }
        Ok(())
    }

    /// The unscaled value in a column of at most 38 digits.
    pub fn to_decimal(&self, precision: u16, scale: u16) -> Result<i128> {
        match self {
            Self::Finite(digits) => {
                let (value, round_up) =
                    digits.rounded(precision, scale, 0, |value, digit| value * 10 + i128::from(digit))?;
                let magnitude = value + i128::from(round_up);
                Ok(if digits.negative { -magnitude } else { magnitude })
            }
            Self::Special(value) => {
                value.fit(precision, scale)?;
                Err(SqlError::unsupported(format_args!("NaN in type numeric({precision},{scale})"))
                    .hint("Use numeric with no precision, or double precision."))
            }
        }
    }
}
