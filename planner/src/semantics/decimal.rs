//! Arithmetic on `NUMERIC` values that each have their own scale, by PostgreSQL's rules for scales.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, LargeBinaryBuilder};
use arrow::datatypes::{DataType, Decimal128Type, Int16Type, Int32Type, Int64Type};
use bigdecimal::num_bigint::{BigInt, Sign};
use bigdecimal::{BigDecimal, RoundingMode, ToPrimitive, Zero};
use datafusion::common::ScalarValue;
use kindred_catalog::Result;
use kindred_catalog::numeric::Numeric::{self, Finite, Infinity, NaN, NegativeInfinity};
use kindred_catalog::numeric::{SCALE_MAX, decode_decimal, encode_decimal};

use super::arithmetic::{Arithmetic, division_by_zero};
use super::function::Operands;

/// A quotient shows at least this many significant digits, and at most that many after the point.
const QUOTIENT_DIGITS_MIN: i64 = 16;
const QUOTIENT_SCALE_MAX: i64 = 1000;

/// A finite value that fits 128 bits, with its scale. Most do, and then nothing is allocated.
pub(super) type Small = (i128, u16);

/// Reads an integer, fixed-scale or `NUMERIC` column.
pub(super) struct Numerics(ArrayRef);

impl Numerics {
    pub fn new(column: &ArrayRef) -> Self {
        Self(column.clone())
    }

    pub fn small(&self, row: usize) -> Option<Small> {
        match *self.0.data_type() {
            DataType::Int16 => Some((self.0.as_primitive::<Int16Type>().value(row).into(), 0)),
            DataType::Int32 => Some((self.0.as_primitive::<Int32Type>().value(row).into(), 0)),
            DataType::Int64 => Some((self.0.as_primitive::<Int64Type>().value(row).into(), 0)),
            DataType::Decimal128(_, scale) => {
                Some((self.0.as_primitive::<Decimal128Type>().value(row), scale as u16))
            }
            _ => decode_decimal(self.0.as_binary::<i64>().value(row)),
        }
    }

    pub fn get(&self, row: usize) -> Numeric {
        self.small(row).map_or_else(|| Numeric::decode(self.0.as_binary::<i64>().value(row)), enlarged)
    }

    pub fn value(&self, row: usize) -> Value {
        self.small(row).map_or_else(|| Value::Large(self.get(row)), Value::Small)
    }
}

fn enlarged((unscaled, scale): Small) -> Numeric {
    Finite(BigDecimal::new(unscaled.into(), scale.into()))
}

#[derive(Clone, Debug)]
pub(super) enum Value {
    Small(Small),
    Large(Numeric),
}

impl Value {
    pub fn apply(&self, op: Arithmetic, other: &Self) -> Result<Self> {
        if let (&Self::Small(left), &Self::Small(right)) = (self, other)
            && let Some(result) = apply_small(op, left, right)
        {
            return Ok(Self::Small(result));
        }
        let apply = [add, subtract, multiply, divide, modulo][op as usize];
        apply(&self.to_numeric(), &other.to_numeric()).map(Self::Large)
    }

    fn to_numeric(&self) -> Numeric {
        match self {
            Self::Small(value) => enlarged(*value),
            Self::Large(value) => value.clone(),
        }
    }
}

pub(super) fn column(values: impl Iterator<Item = Result<Option<Numeric>>>) -> Result<ArrayRef> {
    column_of(values.map(|value| Ok(value?.map(Value::Large))))
}

pub(super) fn column_of(values: impl Iterator<Item = Result<Option<Value>>>) -> Result<ArrayRef> {
    let (mut builder, mut bytes) = (LargeBinaryBuilder::with_capacity(values.size_hint().0, 0), Vec::new());
    for value in values {
        bytes.clear();
        match value? {
            Some(Value::Small((unscaled, scale))) => encode_decimal(unscaled, scale, &mut bytes),
            Some(Value::Large(value)) => value.checked()?.encode(&mut bytes),
            None => {}
        }
        builder.append_option((!bytes.is_empty()).then_some(&bytes));
    }
    Ok(Arc::new(builder.finish()))
}

pub(super) fn compute(op: Arithmetic, left: &ArrayRef, right: &ArrayRef) -> Result<ArrayRef> {
    let (lefts, rights) = (Numerics::new(left), Numerics::new(right));
    column_of((0..left.len()).map(|row| {
        (left.is_valid(row) && right.is_valid(row))
            .then(|| lefts.value(row).apply(op, &rights.value(row)))
            .transpose()
    }))
}

pub(super) fn change_sign(values: &ArrayRef, only_negatives: bool) -> Result<ArrayRef> {
    let numerics = Numerics::new(values);
    let change = |value| if only_negatives && sign(&value) != Sign::Minus { value } else { negated(&value) };
    column((0..values.len()).map(|row| Ok(values.is_valid(row).then(|| change(numerics.get(row))))))
}

/// The unscaled value at another scale, rounded half away from zero, if it fits.
pub(super) fn rescaled((unscaled, scale): Small, to: u16) -> Option<i128> {
    match scale.cmp(&to) {
        Ordering::Equal => Some(unscaled),
        Ordering::Less => unscaled.checked_mul(10_i128.checked_pow((to - scale).into())?),
        Ordering::Greater => rounded_quotient(unscaled, 10_i128.checked_pow((scale - to).into())?),
    }
}

fn rounded_quotient(dividend: i128, divisor: i128) -> Option<i128> {
    let (quotient, remainder) = (dividend.checked_div(divisor)?, (dividend % divisor).unsigned_abs());
    let rounds_away = remainder >= divisor.unsigned_abs() - remainder;
    Some(quotient + if rounds_away { dividend.signum() * divisor.signum() } else { 0 })
}

/// Declines what does not fit, and division by zero.
fn apply_small(op: Arithmetic, left: Small, right: Small) -> Option<Small> {
    let scale = left.1.max(right.1);
    let aligned = || rescaled(left, scale).zip(rescaled(right, scale));
    match op {
        Arithmetic::Add => aligned().and_then(|(left, right)| Some((left.checked_add(right)?, scale))),
        Arithmetic::Subtract => aligned().and_then(|(left, right)| Some((left.checked_sub(right)?, scale))),
        Arithmetic::Modulo => aligned().and_then(|(left, right)| Some((left.checked_rem(right)?, scale))),
        Arithmetic::Multiply => Some((left.0.checked_mul(right.0)?, left.1 + right.1))
            .filter(|&(_, scale)| i64::from(scale) <= SCALE_MAX),
        Arithmetic::Divide => {
            let lead =
                |(unscaled, scale): Small| Lead::of(&unscaled.unsigned_abs().to_string(), scale.into());
            let scale = quotient_scale(lead(left), lead(right), scale.into()) as u16;
            let dividend =
                Some(scale + right.1).filter(|&to| to >= left.1).and_then(|to| rescaled(left, to))?;
            Some((rounded_quotient(dividend, right.0)?, scale))
        }
    }
}

/// A value's first digit in base 10,000, and that digit's place. PostgreSQL sizes quotients by them.
#[derive(Clone, Copy)]
struct Lead {
    digit: u32,
    place: i64,
}

impl Lead {
    fn of(digits: &str, scale: i64) -> Self {
        if digits == "0" {
            return Self { digit: 0, place: 0 };
        }
        let exponent = digits.len() as i64 - 1 - scale;
        let leading = digits.bytes().chain([b'0'; 3]).take(exponent.rem_euclid(4) as usize + 1);
        let digit = leading.fold(0, |digit, next| digit * 10 + u32::from(next - b'0'));
        Self { digit, place: exponent.div_euclid(4) }
    }
}

fn quotient_scale(dividend: Lead, divisor: Lead, scale_min: i64) -> i64 {
    let place = dividend.place - divisor.place - i64::from(dividend.digit <= divisor.digit);
    (QUOTIENT_DIGITS_MIN - 4 * place).max(scale_min).clamp(0, QUOTIENT_SCALE_MAX)
}

fn scale_of(value: &BigDecimal) -> i64 {
    value.fractional_digit_count().max(0)
}

fn sign(value: &Numeric) -> Sign {
    match value {
        Finite(value) => value.sign(),
        NegativeInfinity => Sign::Minus,
        Infinity | NaN => Sign::Plus,
    }
}

fn infinity(sign: Sign) -> Numeric {
    match sign {
        Sign::Minus => NegativeInfinity,
        Sign::NoSign => NaN,
        Sign::Plus => Infinity,
    }
}

fn negated(value: &Numeric) -> Numeric {
    match value {
        Finite(value) => Finite(-value),
        NaN => NaN,
        infinite => infinity(-sign(infinite)),
    }
}

/// Both unscaled values at the larger scale, and that scale.
fn aligned(left: &BigDecimal, right: &BigDecimal) -> (BigInt, BigInt, i64) {
    let scale = scale_of(left).max(scale_of(right));
    (
        left.with_scale(scale).into_bigint_and_scale().0,
        right.with_scale(scale).into_bigint_and_scale().0,
        scale,
    )
}

pub(super) fn add(left: &Numeric, right: &Numeric) -> Result<Numeric> {
    match (left, right) {
        (Finite(left), Finite(right)) => {
            let (left, right, scale) = aligned(left, right);
            Finite(BigDecimal::new(left + right, scale)).checked()
        }
        (Finite(_), special) | (special, Finite(_)) => Ok(special.clone()),
        _ => Ok(if left == right { left.clone() } else { NaN }),
    }
}

pub(super) fn subtract(left: &Numeric, right: &Numeric) -> Result<Numeric> {
    add(left, &negated(right))
}

pub(super) fn multiply(left: &Numeric, right: &Numeric) -> Result<Numeric> {
    match (left, right) {
        (Finite(left), Finite(right)) => {
            let unscaled = |value: &BigDecimal| value.with_scale(scale_of(value)).into_bigint_and_scale().0;
            Finite(BigDecimal::new(unscaled(left) * unscaled(right), scale_of(left) + scale_of(right)))
                .checked()
        }
        (NaN, _) | (_, NaN) => Ok(NaN),
        _ => Ok(infinity(sign(left) * sign(right))),
    }
}

pub(super) fn divide(left: &Numeric, right: &Numeric) -> Result<Numeric> {
    match (left, right) {
        (NaN, _) | (_, NaN) => Ok(NaN),
        (_, Finite(right)) if right.is_zero() => Err(division_by_zero()),
        (Finite(left), Finite(right)) => {
            let lead = |value: &BigDecimal| {
                let (unscaled, scale) = value.as_bigint_and_scale();
                Lead::of(&unscaled.magnitude().to_string(), scale)
            };
            let scale = quotient_scale(lead(left), lead(right), scale_of(left).max(scale_of(right)));
            Finite(divide_to_scale(left, right, scale)).checked()
        }
        (Finite(_), _) => Ok(Finite(BigDecimal::zero())),
        (_, Finite(_)) => Ok(infinity(sign(left) * sign(right))),
        _ => Ok(NaN),
    }
}

/// Rounds half away from zero. The divisor must not be zero.
pub(super) fn divide_to_scale(dividend: &BigDecimal, divisor: &BigDecimal, scale: i64) -> BigDecimal {
    let (dividend, divisor, _) = aligned(dividend, divisor);
    // One digit more, cut off, is enough to round by.
    let shifted = BigDecimal::from(dividend).with_scale(scale + 1).into_bigint_and_scale().0;
    BigDecimal::new(shifted / divisor, scale + 1).with_scale_round(scale, RoundingMode::HalfUp)
}

pub(super) fn modulo(left: &Numeric, right: &Numeric) -> Result<Numeric> {
    match (left, right) {
        (NaN, _) | (_, NaN) => Ok(NaN),
        (_, Finite(right)) if right.is_zero() => Err(division_by_zero()),
        (Finite(left), Finite(right)) => {
            let (left, right, scale) = aligned(left, right);
            Ok(Finite(BigDecimal::new(left % right, scale)))
        }
        (Finite(_), _) => Ok(left.clone()),
        _ => Ok(NaN),
    }
}

/// The variance, from a count, a sum and a sum of squares. Two flags follow them: whether it is of
/// a sample, and whether to take its square root.
pub(super) fn spread(operands: Operands) -> Result<ArrayRef> {
    let [counts, sums, squares] = [operands.array(0)?, operands.array(1)?, operands.array(2)?];
    let [is_sample, is_root] =
        [3, 4].map(|flag| operands.constant(flag) == Some(&ScalarValue::Boolean(Some(true))));
    let spread = |row| {
        let get = |column: &ArrayRef| Numerics::new(column).get(row);
        let count = counts.as_primitive::<Int64Type>().value(row).to_i128().unwrap_or_default();
        if sums.is_null(row) || count <= i128::from(is_sample) {
            return Ok(None);
        }
        let excess =
            subtract(&multiply(&get(&counts), &get(&squares))?, &multiply(&get(&sums), &get(&sums))?)?;
        Ok(Some(match divide(&excess, &enlarged((count * (count - i128::from(is_sample)), 0)))? {
            Finite(_) if sign(&excess) != Sign::Plus => Finite(BigDecimal::zero()),
            Finite(variance) if is_root => {
                let scale = scale_of(&variance);
                let root = variance.with_scale(2 * (scale + 1)).into_bigint_and_scale().0.sqrt();
                Finite(BigDecimal::new(root, scale + 1).with_scale_round(scale, RoundingMode::HalfUp))
            }
            Finite(variance) => Finite(variance),
            _ => NaN,
        }))
    };
    column((0..operands.rows).map(spread))
}
