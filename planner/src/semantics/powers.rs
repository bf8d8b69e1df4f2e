//! Roots, logarithms and powers of `NUMERIC` values.
//!
//! As in PostgreSQL, a result shows at least 16 significant digits, going by an estimate of its
//! size, and no fewer places than its arguments have.

use std::f64::consts::{LN_10, LOG10_E};

use bigdecimal::num_bigint::Sign;
use bigdecimal::{BigDecimal, One, RoundingMode, ToPrimitive, Zero};
use kindred_catalog::numeric::Numeric::{self, Finite};
use kindred_catalog::numeric::WHOLE_DIGITS_MAX;
use kindred_catalog::{Result, SqlError, SqlState};

use super::arithmetic::division_by_zero;
use super::decimal::divide_to_scale;

const RESULT_SCALE_MAX: i64 = 1000;
/// Digits computed beyond those shown, to absorb the rounding of each step.
const GUARD_DIGITS: i64 = 24;
/// The largest argument of `exp` that PostgreSQL takes.
const EXPONENT_MAX: f64 = 6000.0;

pub(super) fn check_root(value: f64) -> Result<()> {
    if value < 0.0 {
        let message = "cannot take square root of a negative number";
        return Err(SqlError::new(SqlState::INVALID_ARGUMENT_FOR_POWER, message));
    }
    Ok(())
}

pub(super) fn check_logarithm(value: f64) -> Result<()> {
    if value <= 0.0 {
        let message =
            format!("cannot take logarithm of {}", if value == 0.0 { "zero" } else { "a negative number" });
        return Err(SqlError::new(SqlState::INVALID_ARGUMENT_FOR_LOGARITHM, message));
    }
    Ok(())
}

pub(super) fn check_power(base: f64, exponent: f64, is_whole: bool) -> Result<()> {
    let message = if base == 0.0 && exponent < 0.0 {
        "zero raised to a negative power is undefined"
    } else if base < 0.0 && !is_whole && !exponent.is_nan() {
        "a negative number raised to a non-integer power yields a complex result"
    } else {
        return Ok(());
    };
    Err(SqlError::new(SqlState::INVALID_ARGUMENT_FOR_POWER, message))
}

/// NaN, an infinity, or the sign of a finite value.
pub(super) fn class(value: &Numeric) -> f64 {
    match value {
        Finite(value) => f64::from(value.cmp(&BigDecimal::zero()) as i8),
        _ => estimate(value),
    }
}

pub(super) fn estimate(value: &Numeric) -> f64 {
    match value {
        Finite(value) => float(value).clamp(f64::MIN, f64::MAX),
        Numeric::Infinity => f64::INFINITY,
        Numeric::NegativeInfinity => f64::NEG_INFINITY,
        Numeric::NaN => f64::NAN,
    }
}

fn float(value: &BigDecimal) -> f64 {
    value.to_f64().unwrap_or(f64::NAN)
}

/// The result of a function of NaN or an infinity, which is one of those, 0 or 1.
fn special(value: f64) -> Numeric {
    match value {
        f64::INFINITY => Numeric::Infinity,
        f64::NEG_INFINITY => Numeric::NegativeInfinity,
        _ if value.is_nan() => Numeric::NaN,
        _ => Finite((value as i64).into()),
    }
}

fn overflow() -> SqlError {
    SqlError::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, "value overflows numeric format")
}

/// The power of ten of the first digit.
fn magnitude(value: &BigDecimal) -> i64 {
    if value.is_zero() { 0 } else { value.digits() as i64 - value.fractional_digit_count() - 1 }
}

/// The base-10 logarithm of the absolute value, even of one that no float can hold.
fn log10(value: &BigDecimal) -> f64 {
    let (digits, scale) = value.abs().with_prec(17).into_bigint_and_scale();
    let leading = BigDecimal::new(digits, scale + magnitude(value));
    float(&leading).log10() + magnitude(value) as f64
}

fn result_scale(result_magnitude: i64, arguments: &[&BigDecimal]) -> i64 {
    let scales = arguments.iter().map(|argument| argument.fractional_digit_count());
    scales.fold(16 - result_magnitude, i64::max).clamp(0, RESULT_SCALE_MAX)
}

fn rounded(value: &BigDecimal, scale: i64) -> BigDecimal {
    value.with_scale_round(scale, RoundingMode::HalfUp)
}

fn to_digits(value: BigDecimal, digits: i64) -> BigDecimal {
    if value.digits() as i64 > digits { value.with_prec(digits.max(1) as u64) } else { value }
}

/// The root, cut off after `scale` places.
fn root(value: &BigDecimal, scale: i64) -> BigDecimal {
    BigDecimal::new(value.with_scale(2 * scale).into_bigint_and_scale().0.sqrt(), scale)
}

pub(super) fn square_root(value: Numeric) -> Result<Numeric> {
    check_root(class(&value))?;
    let Finite(value) = value else { return Ok(value) };
    let scale = result_scale(magnitude(&value).div_euclid(4) * 2 + 1, &[&value]);
    Ok(Finite(rounded(&root(&value, scale + 1), scale)))
}

/// Right to `scale` places. Takes roots until the value is near 1, then sums the series of atanh.
fn ln(value: &BigDecimal, scale: i64) -> BigDecimal {
    let scale = scale.max(0) + GUARD_DIGITS;
    let (mut near, mut factor) = (value.clone(), 2_i64);
    while log10(&near).abs() > 0.01 {
        near = root(&near, scale - magnitude(&near) / 2);
        factor *= 2;
    }
    let mut term = divide_to_scale(&(&near - 1), &(&near + 1), scale);
    let (square, mut sum, mut divisor) = (rounded(&(&term * &term), scale), BigDecimal::zero(), 1);
    while !term.is_zero() {
        sum += divide_to_scale(&term, &divisor.into(), scale);
        term = (term * &square).with_scale(scale);
        divisor += 2;
    }
    sum * factor
}

/// Right to `scale` places. Halves the exponent until its series is short, then squares the sum.
fn exp(exponent: &BigDecimal, scale: i64) -> Result<BigDecimal> {
    let size = float(exponent);
    if size.abs() >= EXPONENT_MAX {
        return if size > 0.0 { Err(overflow()) } else { Ok(BigDecimal::zero().with_scale(scale)) };
    }
    let digits = (scale + (size * LOG10_E) as i64).max(0) + GUARD_DIGITS;
    let halvings = (size.abs() * 100.0).max(1.0).log2().ceil() as u32;
    let small = divide_to_scale(exponent, &(1_i64 << halvings).into(), digits);
    let (mut term, mut sum, mut index) = (BigDecimal::one(), BigDecimal::zero(), 1);
    while !term.is_zero() {
        sum += &term;
        term = divide_to_scale(&(term * &small), &index.into(), digits);
        index += 1;
    }
    Ok(rounded(&(0..halvings).fold(sum, |value, _| to_digits(&value * &value, digits)), scale))
}

pub(super) fn exponential(exponent: Numeric) -> Result<Numeric> {
    let Finite(exponent) = exponent else { return Ok(special(estimate(&exponent).exp())) };
    let size = (float(&exponent) * LOG10_E).clamp(-EXPONENT_MAX, EXPONENT_MAX);
    exp(&exponent, result_scale(size as i64, &[&exponent])).map(Finite)
}

/// The power of ten of the value's natural logarithm, roughly.
fn ln_magnitude(value: &BigDecimal) -> i64 {
    let excess: BigDecimal = value - 1;
    if excess.abs() <= BigDecimal::new(1.into(), 1) {
        magnitude(&excess)
    } else {
        (log10(value) * LN_10).abs().log10() as i64
    }
}

pub(super) fn natural_logarithm(value: Numeric) -> Result<Numeric> {
    check_logarithm(class(&value))?;
    let Finite(value) = value else { return Ok(value) };
    let scale = result_scale(ln_magnitude(&value), &[&value]);
    Ok(Finite(rounded(&ln(&value, scale), scale)))
}

pub(super) fn logarithm(base: Numeric, value: Numeric) -> Result<Numeric> {
    if base == Numeric::NaN || value == Numeric::NaN {
        return Ok(Numeric::NaN);
    }
    check_logarithm(class(&base))?;
    check_logarithm(class(&value))?;
    let (Finite(base), Finite(value)) = (&base, &value) else {
        return Ok(special(class(&value) / class(&base)));
    };
    if base.is_one() {
        return Err(division_by_zero());
    }
    let (above, below) = (ln_magnitude(value), ln_magnitude(base));
    let scale = result_scale(above - below, &[base, value]);
    Ok(Finite(divide_to_scale(&ln(value, scale - below), &ln(base, scale + above - 2 * below), scale)))
}

pub(super) fn power(base: Numeric, exponent: Numeric) -> Result<Numeric> {
    let is_whole = !matches!(&exponent, Finite(exponent) if !exponent.is_integer());
    check_power(class(&base), class(&exponent), is_whole)?;
    let (Finite(base), Finite(exponent)) = (&base, &exponent) else {
        return Ok(special(estimate(&base).powf(estimate(&exponent))));
    };
    if let Some(count) = exponent.to_i32().filter(|_| is_whole) {
        let size = if base.is_zero() { 0.0 } else { f64::from(count) * log10(base) };
        if size > WHOLE_DIGITS_MAX as f64 {
            return Err(overflow());
        }
        let scale = result_scale(size as i64, &[base, exponent]);
        return Ok(Finite(whole_power(base, count, scale, size as i64)));
    }
    if base.is_zero() {
        return Ok(Finite(BigDecimal::zero().with_scale(16)));
    }
    let positive = base.abs();
    // The result's scale follows from this estimate, so it is as rough as PostgreSQL's.
    let places = (8 - ln_magnitude(&positive)).max(0);
    let rough = rounded(&(rounded(&ln(&positive, places), places) * exponent), places);
    let size = float(&rough).clamp(-EXPONENT_MAX, EXPONENT_MAX);
    let size = (size * LOG10_E) as i64;
    let scale = result_scale(size, &[base, exponent]);
    let result = exp(&(ln(&positive, scale + size + magnitude(exponent)) * exponent), scale)?;
    let is_negative = base.sign() == Sign::Minus && exponent.with_scale(0).into_bigint_and_scale().0.bit(0);
    Ok(Finite(if is_negative { -result } else { result }))
}

/// Multiplies by repeated squaring. `size` is about the result's power of ten.
fn whole_power(base: &BigDecimal, count: i32, scale: i64, size: i64) -> BigDecimal {
    if size + 1 < -scale {
        return BigDecimal::zero().with_scale(scale);
    }
    let (digits, times) = (scale + size + GUARD_DIGITS, count.unsigned_abs());
    let mut result = BigDecimal::one();
    for bit in (0..u32::BITS - times.leading_zeros()).rev() {
        result = to_digits(&result * &result, digits);
        if times >> bit & 1 == 1 {
            result = to_digits(result * base, digits);
        }
    }
    if count < 0 { divide_to_scale(&BigDecimal::one(), &result, scale) } else { rounded(&result, scale) }
}
