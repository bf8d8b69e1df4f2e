//! Mathematical functions and bit operators.

use std::cmp::Ordering;

use bigdecimal::num_bigint::Sign;
use bigdecimal::{BigDecimal, RoundingMode, ToPrimitive, Zero};
use kindred_catalog::numeric::Numeric::{self as Number, Finite};
use kindred_catalog::numeric::{SCALE_MAX, WHOLE_DIGITS_MAX};
use kindred_catalog::{Result, SqlError, SqlState, SqlType};

use super::arithmetic::out_of_range;
use super::decimal;
use super::kinds::{BigInt, Double, Integer, Numeric, SmallInt, Uuid};
use super::overloads::{Overload, overloads};
use super::powers::{self, check_logarithm, check_power, check_root};

/// The greatest number whose factorial fits a `NUMERIC`.
const FACTORIAL_MAX: i64 = 32_177;

pub(super) static OVERLOADS: &[Overload] = overloads! {
    total "round"(x: Double) -> Double = x.round_ties_even();
    "round"(x: Numeric) -> Numeric = round(x, 0, RoundingMode::HalfUp);
    "round"(x: Numeric, scale: Integer) -> Numeric = round(x, scale, RoundingMode::HalfUp);
    total "trunc"(x: Double) -> Double = x.trunc();
    total "trunc"(x: Numeric) -> Numeric = round(x, 0, RoundingMode::Down);
    total "trunc"(x: Numeric, scale: Integer) -> Numeric = round(x, scale, RoundingMode::Down);
    total "ceil"(x: Double) -> Double = x.ceil();
    "ceil"(x: Numeric) -> Numeric = round(x, 0, RoundingMode::Ceiling);
    total "floor"(x: Double) -> Double = x.floor();
    "floor"(x: Numeric) -> Numeric = round(x, 0, RoundingMode::Floor);
    total "sign"(x: Double) -> Double = f64::from(i8::from(x > 0.0) - i8::from(x < 0.0));
    total "sign"(x: Numeric) -> Numeric =
        if x == Number::NaN { x } else { Finite((x.cmp(&Finite(BigDecimal::zero())) as i8).into()) };
    "div"(x: Numeric, y: Numeric) -> Numeric = whole_quotient(&x, &y)?;
    "last step"(start: Numeric, end: Numeric, step: Numeric) -> BigInt = last_step(&start, &end, &step)?;
    total "scale"(x: Numeric) -> Integer => scale(&x);
    total "min_scale"(x: Numeric) -> Integer => scale(&trim_scale(x));
    total "trim_scale"(x: Numeric) -> Numeric = trim_scale(x);
    "gcd"(x: Integer, y: Integer) -> Integer = fit(gcd(x.into(), y.into()), SqlType::Integer)?;
    "gcd"(x: BigInt, y: BigInt) -> BigInt = fit(gcd(x, y), SqlType::BigInt)?;
    "lcm"(x: Integer, y: Integer) -> Integer = fit(lcm(x.into(), y.into()), SqlType::Integer)?;
    "lcm"(x: BigInt, y: BigInt) -> BigInt = fit(lcm(x, y), SqlType::BigInt)?;
    "gcd"(x: Numeric, y: Numeric) -> Numeric = common_measure(x, y, false);
    "lcm"(x: Numeric, y: Numeric) -> Numeric = common_measure(x, y, true);
    "width_bucket"(x: Double, low: Double, high: Double, count: Integer) -> Integer = {
        let place = || {
            let share = if (high - low).is_finite() {
                (x - low) / (high - low)
            } else {
                (x / 2.0 - low / 2.0) / (high / 2.0 - low / 2.0)
            };
            Ok((f64::from(count) * share) as i32)
        };
        bucket([x, low, high], [x, low, high], count, place)?
    };
    "width_bucket"(x: Numeric, low: Numeric, high: Numeric, count: Integer) -> Integer = {
        let place = || {
            let along = decimal::multiply(&decimal::subtract(&x, &low)?, &Finite(count.into()))?;
            Ok(powers::estimate(&whole_quotient(&along, &decimal::subtract(&high, &low)?)?) as i32)
        };
        bucket([&x, &low, &high], [&x, &low, &high].map(powers::class), count, place)?
    };

    "sqrt"(x: Double) -> Double = check_root(x).map(|()| x.sqrt())?;
    "sqrt"(x: Numeric) -> Numeric = powers::square_root(x)?;
    total "cbrt"(x: Double) -> Double = x.cbrt();
    "exp"(x: Double) -> Double = in_range(x.exp(), x.is_finite(), x.is_finite())?;
    "exp"(x: Numeric) -> Numeric = powers::exponential(x)?;
    "ln"(x: Double) -> Double = check_logarithm(x).map(|()| x.ln())?;
    "ln"(x: Numeric) -> Numeric = powers::natural_logarithm(x)?;
    "log"(x: Double) -> Double = check_logarithm(x).map(|()| x.log10())?;
    "log"(x: Numeric) -> Numeric = powers::logarithm(Finite(10.into()), x)?;
    "log"(base: Numeric, x: Numeric) -> Numeric = powers::logarithm(base, x)?;
    "log10"(x: Double) -> Double = check_logarithm(x).map(|()| x.log10())?;
    "log10"(x: Numeric) -> Numeric = powers::logarithm(Finite(10.into()), x)?;
    "power"(x: Double, y: Double) -> Double = {
        check_power(x, y, y.floor() == y)?;
        let are_finite = x.is_finite() && y.is_finite();
        in_range(x.powf(y), are_finite, are_finite && x != 0.0)?
    };
    "power"(x: Numeric, y: Numeric) -> Numeric = powers::power(x, y)?;

    "factorial"(x: BigInt) -> Numeric = match x {
        0..=FACTORIAL_MAX => Finite((1..=x).product::<bigdecimal::num_bigint::BigInt>().into()),
        _ => return Err(out_of_range(SqlType::Numeric(None))),
    };

    total "&"(x: SmallInt, y: SmallInt) -> SmallInt = x & y;
    total "&"(x: Integer, y: Integer) -> Integer = x & y;
    total "&"(x: BigInt, y: BigInt) -> BigInt = x & y;
    total "|"(x: SmallInt, y: SmallInt) -> SmallInt = x | y;
    total "|"(x: Integer, y: Integer) -> Integer = x | y;
    total "|"(x: BigInt, y: BigInt) -> BigInt = x | y;
    total "#"(x: SmallInt, y: SmallInt) -> SmallInt = x ^ y;
    total "#"(x: Integer, y: Integer) -> Integer = x ^ y;
    total "#"(x: BigInt, y: BigInt) -> BigInt = x ^ y;
    total "~"(x: SmallInt) -> SmallInt = !x;
    total "~"(x: Integer) -> Integer = !x;
    total "~"(x: BigInt) -> BigInt = !x;
    total "<<"(x: SmallInt, bits: Integer) -> SmallInt = i32::from(x).wrapping_shl(bits as u32) as i16;
    total "<<"(x: Integer, bits: Integer) -> Integer = x.wrapping_shl(bits as u32);
    total "<<"(x: BigInt, bits: Integer) -> BigInt = x.wrapping_shl(bits as u32);
    total ">>"(x: SmallInt, bits: Integer) -> SmallInt = i32::from(x).wrapping_shr(bits as u32) as i16;
    total ">>"(x: Integer, bits: Integer) -> Integer = x.wrapping_shr(bits as u32);
    total ">>"(x: BigInt, bits: Integer) -> BigInt = x.wrapping_shr(bits as u32);

    volatile "random"() -> Double = rand::random::<f64>();
    volatile "random"(low: Integer, high: Integer) -> Integer = random_between(low.into(), high.into())? as i32;
    volatile "random"(low: BigInt, high: BigInt) -> BigInt = random_between(low, high)?;
    volatile "random_normal"() -> Double = random_normal();
    volatile "random_normal"(mean: Double) -> Double = mean + random_normal();
    volatile "random_normal"(mean: Double, spread: Double) -> Double = mean + spread * random_normal();
    volatile "gen_random_uuid"() -> Uuid = uuid::Builder::from_random_bytes(rand::random()).into_uuid();
};

fn round(value: Number, scale: i32, mode: RoundingMode) -> Number {
    let Finite(value) = value else { return value };
    Finite(value.with_scale_round(i64::from(scale).clamp(-WHOLE_DIGITS_MAX - 1, SCALE_MAX), mode))
}

fn whole_quotient(dividend: &Number, divisor: &Number) -> Result<Number> {
    match (dividend, divisor) {
        (Finite(dividend), Finite(divisor)) if divisor.sign() != Sign::NoSign => {
            let scale = dividend.fractional_digit_count().max(divisor.fractional_digit_count());
            let digits = |value: &BigDecimal| value.with_scale(scale).into_bigint_and_scale().0;
            Ok(Finite((digits(dividend) / digits(divisor)).into()))
        }
        _ => decimal::divide(dividend, divisor),
    }
}

/// How many whole steps of a series lie between its ends, or -1 if they lead away from the last.
fn last_step(start: &Number, end: &Number, step: &Number) -> Result<i64> {
    let (Finite(_), Finite(_), Finite(size)) = (start, end, step) else {
        return Err(SqlError::new(
            SqlState::INVALID_PARAMETER_VALUE,
            "the bounds of a series must be finite",
        ));
    };
    match (size.sign(), start.cmp(end)) {
        (Sign::NoSign, _) => Err(super::series::zero_step()),
        (Sign::Plus, Ordering::Greater) | (Sign::Minus, Ordering::Less) => Ok(-1),
        _ => match whole_quotient(&decimal::subtract(end, start)?, step)? {
            Finite(steps) if let Some(steps) = steps.to_i64() => Ok(steps),
            _ => Err(out_of_range(SqlType::BigInt)),
        },
    }
}

/// The greatest common divisor, or the least common multiple.
fn common_measure(x: Number, y: Number, is_multiple: bool) -> Number {
    let (Finite(x), Finite(y)) = (x, y) else { return Number::NaN };
    let scale = x.fractional_digit_count().max(y.fractional_digit_count());
    let [x, y] = [x, y].map(|value| value.abs().with_scale(scale).into_bigint_and_scale().0);
    let (mut divisor, mut rest) = (x.clone(), y.clone());
    while !rest.is_zero() {
        (rest, divisor) = (divisor % &rest, rest);
    }
    Finite(BigDecimal::new(if is_multiple && !divisor.is_zero() { x / divisor * y } else { divisor }, scale))
}

fn scale(value: &Number) -> Option<i32> {
    let Finite(value) = value else { return None };
    value.fractional_digit_count().max(0).to_i32()
}

fn trim_scale(value: Number) -> Number {
    if let Finite(value) = value { Finite(value.normalized()) } else { value }
}

fn gcd(x: i64, y: i64) -> u128 {
    let (mut x, mut y) = (x.unsigned_abs(), y.unsigned_abs());
    while y != 0 {
        (x, y) = (y, x % y);
    }
    x.into()
}

fn lcm(x: i64, y: i64) -> u128 {
    (i128::from(x) * i128::from(y)).unsigned_abs().checked_div(gcd(x, y)).unwrap_or(0)
}

fn fit<T: TryFrom<u128>>(value: u128, sql_type: SqlType) -> Result<T> {
    value.try_into().map_err(|_| out_of_range(sql_type))
}

/// `classes` says which of the values are NaN or infinite. `place` counts from zero, and is asked
/// only about a value between the bounds.
fn bucket<T: PartialOrd>(
    [value, low, high]: [T; 3],
    classes: [f64; 3],
    count: i32,
    place: impl FnOnce() -> Result<i32>,
) -> Result<i32> {
    let fault = if count <= 0 {
        "count must be greater than zero"
    } else if classes.iter().any(|class| class.is_nan()) {
        "operand, lower bound, and upper bound cannot be NaN"
    } else if classes[1..].iter().any(|class| class.is_infinite()) {
        "lower and upper bounds must be finite"
    } else if low == high {
        "lower bound cannot equal upper bound"
    } else {
        let (before, after) =
            if low < high { (value < low, value >= high) } else { (value > low, value <= high) };
        return match (before, after) {
            (true, _) => Ok(0),
            (_, true) => count.checked_add(1).ok_or_else(|| out_of_range(SqlType::Integer)),
            _ => Ok(place()?.min(count - 1) + 1),
        };
    };
    Err(SqlError::new(SqlState::INVALID_ARGUMENT_FOR_WIDTH_BUCKET, fault))
}

pub(super) fn in_range(result: f64, must_be_finite: bool, must_not_be_zero: bool) -> Result<f64> {
    let fault = match result {
        _ if must_be_finite && result.is_infinite() => "overflow",
        0.0 if must_not_be_zero => "underflow",
        _ => return Ok(result),
    };
    Err(SqlError::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, format!("value out of range: {fault}")))
}

pub(super) fn defined(input: f64, result: f64) -> Result<f64> {
    if result.is_nan() && !input.is_nan() {
        return Err(SqlError::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, "input is out of range"));
    }
    Ok(result)
}

/// By the Box-Muller transform.
fn random_normal() -> f64 {
    let (radius, angle) = (1.0 - rand::random::<f64>(), std::f64::consts::TAU * rand::random::<f64>());
    (-2.0 * radius.ln()).sqrt() * angle.sin()
}

fn random_between(low: i64, high: i64) -> Result<i64> {
    if low > high {
        let message = "lower bound must be less than or equal to upper bound";
        return Err(SqlError::new(SqlState::INVALID_PARAMETER_VALUE, message));
    }
    Ok(rand::random_range(low..=high))
}
