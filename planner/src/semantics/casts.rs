//! The casts that can round, fail or depend on the time zone. Text goes through the type's codec.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, ArrowPrimitiveType, AsArray, PrimitiveArray, StringBuilder};
use arrow::compute::kernels::cast::cast as arrow_cast;
use arrow::datatypes::{
    DataType, Date32Type, Decimal128Type, Float32Type, Float64Type, Int16Type, Int32Type, Int64Type,
    TimestampMicrosecondType,
};
use bigdecimal::{RoundingMode, ToPrimitive};
use kindred_catalog::codec::calendar::{MICROSECONDS_PER_DAY, TIMESTAMPS};
use kindred_catalog::codec::{ColumnBuilder, Zone};
use kindred_catalog::numeric::{Numeric, field_overflow};
use kindred_catalog::{Result, SqlError, SqlState, SqlType};

use super::arithmetic::{out_of_range, underflow};
use super::decimal::{self, Numerics, rescaled};
use super::function::Operands;

/// Takes a value, a NULL of the type to cast it to, and perhaps the name of a time zone.
pub(super) fn cast(operands: Operands) -> Result<ArrayRef> {
    by_arrow_type(&operands.array(0)?, operands.result, operands.zone(2)?)
}

pub(super) fn by_arrow_type(values: &ArrayRef, result: &DataType, zone: Zone) -> Result<ArrayRef> {
    use SqlType::*;
    let sql_type = |data_type| {
        SqlType::from_arrow(data_type)
            .ok_or_else(|| SqlError::internal(format_args!("no cast for {data_type}")))
    };
    let (from, to) = (sql_type(values.data_type())?, sql_type(result)?);
    match (from, to) {
        (Boolean, _) | (Integer, Boolean) | (SmallInt | Integer | BigInt, Real | Double) | (Real, Double) => {
            Ok(arrow_cast(values, result)?)
        }
        (Text, _) | (_, Text) => through_text(values, to, zone),
        (_, SmallInt) => to_integer::<Int16Type>(values, to),
        (_, Integer) => to_integer::<Int32Type>(values, to),
        (_, BigInt) => to_integer::<Int64Type>(values, to),
        (Double, Real) => {
            Ok(Arc::new(values.as_primitive::<Float64Type>().try_unary::<_, Float32Type, _>(to_real)?))
        }
        (Real | Double, Numeric(_)) => from_float(values, to),
        (Numeric(Some(_)), Double) if let Some(doubles) = exact_doubles(values) => Ok(doubles),
        (_, Real | Double) => through_text(values, to, zone),
        (_, Numeric(Some((precision, scale)))) => to_fixed_scale(values, precision, scale),
        (_, Numeric(None)) => {
            let numerics = Numerics::new(values);
            decimal::column_of(
                (0..values.len()).map(|row| Ok(values.is_valid(row).then(|| numerics.value(row)))),
            )
        }
        _ => between_moments(values, from, to, &zone),
    }
}

fn through_text(values: &ArrayRef, to: SqlType, zone: Zone) -> Result<ArrayRef> {
    super::recast::through_text(values, SqlType::Text, to, false, &zone)
}

/// Computes a value for each row that is not NULL.
fn by_row<T: ArrowPrimitiveType>(
    values: &ArrayRef,
    to: SqlType,
    convert: impl Fn(usize) -> Result<T::Native>,
) -> Result<ArrayRef> {
    let convert = |row| if values.is_valid(row) { convert(row) } else { Ok(Default::default()) };
    let converted = (0..values.len()).map(convert).collect::<Result<Vec<_>>>()?;
    Ok(Arc::new(
        PrimitiveArray::<T>::new(converted.into(), values.nulls().cloned()).with_data_type(to.arrow()),
    ))
}

/// Floats round half to even, and `NUMERIC` half away from zero.
fn to_integer<T: ArrowPrimitiveType<Native: TryFrom<i128>>>(
    values: &ArrayRef,
    to: SqlType,
) -> Result<ArrayRef> {
    let fitted =
        |whole: Option<i128>| whole.and_then(|whole| whole.try_into().ok()).ok_or_else(|| out_of_range(to));
    if values.data_type().is_floating() {
        let doubles = arrow_cast(values, &DataType::Float64)?;
        let doubles = doubles.as_primitive::<Float64Type>();
        return by_row::<T>(values, to, |row| fitted(doubles.value(row).round_ties_even().to_i128()));
    }
    let numerics = Numerics::new(values);
    by_row::<T>(values, to, |row| match numerics.small(row).and_then(|small| rescaled(small, 0)) {
        Some(whole) => fitted(Some(whole)),
        None => match numerics.get(row) {
            Numeric::Finite(value) => fitted(value.with_scale_round(0, RoundingMode::HalfUp).to_i128()),
            special => {
                let name = if special == Numeric::NaN { "NaN" } else { "infinity" };
                Err(SqlError::new(SqlState::FEATURE_NOT_SUPPORTED, format!("cannot convert {name} to {to}")))
            }
        },
    })
}

fn to_real(value: f64) -> Result<f32> {
    match value as f32 {
        real if real.is_infinite() && value.is_finite() => Err(out_of_range(SqlType::Real)),
        0.0 if value != 0.0 => Err(underflow()),
        real => Ok(real),
    }
}

/// Keeps the digits that the float's type is sure of: 6 or 15.
fn from_float(values: &ArrayRef, to: SqlType) -> Result<ArrayRef> {
    let digits = if *values.data_type() == DataType::Float32 { f32::DIGITS } else { f64::DIGITS } as usize;
    let mut builder = ColumnBuilder::new(to, Zone::UTC, values.len());
    for value in arrow_cast(values, &DataType::Float64)?.as_primitive::<Float64Type>() {
        match value.map(|value| format!("{value:.*e}", digits - 1)) {
            Some(text) => match text.split_once('e') {
                Some((digits, exponent)) => {
                    builder.push_text(&format!("{}e{exponent}", digits.trim_end_matches('0')))?
                }
                None => builder.push_text(&text)?,
            },
            None => builder.push_null(),
        }
    }
    Ok(builder.finish())
}

/// One division rounds rightly, if a double holds both of its operands exactly.
fn exact_doubles(values: &ArrayRef) -> Option<ArrayRef> {
    let decimals = values.as_primitive::<Decimal128Type>();
    let is_exact =
        decimals.values().iter().all(|unscaled| unscaled.unsigned_abs() < 1 << f64::MANTISSA_DIGITS);
    (is_exact && decimals.scale() <= 22).then(|| {
        let divisor = 10_i128.pow(decimals.scale() as u32) as f64;
        Arc::new(decimals.unary::<_, Float64Type>(|unscaled| unscaled as i64 as f64 / divisor)) as _
    })
}

fn to_fixed_scale(values: &ArrayRef, precision: u16, scale: u16) -> Result<ArrayRef> {
    let (numerics, to) = (Numerics::new(values), SqlType::Numeric(Some((precision, scale))));
    let bound = 10_u128.pow(precision.into());
    by_row::<Decimal128Type>(values, to, |row| {
        match numerics.small(row).and_then(|small| rescaled(small, scale)) {
            Some(unscaled) if unscaled.unsigned_abs() < bound => Ok(unscaled),
            Some(_) => Err(field_overflow(precision, scale)),
            None => Ok(through_text(&values.slice(row, 1), to, Zone::UTC)?
                .as_primitive::<Decimal128Type>()
                .value(0)),
        }
    })
}

/// Between dates and both kinds of timestamp, by way of the local time.
fn between_moments(values: &ArrayRef, from: SqlType, to: SqlType, zone: &Zone) -> Result<ArrayRef> {
    let local = |row| match from {
        SqlType::Date => match values.as_primitive::<Date32Type>().value(row) {
            i32::MIN => Ok(i64::MIN),
            i32::MAX => Ok(i64::MAX),
            days => Some(i64::from(days).saturating_mul(MICROSECONDS_PER_DAY))
                .filter(|midnight| TIMESTAMPS.contains(midnight))
                .ok_or_else(|| {
                    SqlError::new(SqlState::DATETIME_FIELD_OVERFLOW, "date out of range for timestamp")
                }),
        },
        SqlType::Timestamp => Ok(values.as_primitive::<TimestampMicrosecondType>().value(row)),
        _ => zone.to_local(values.as_primitive::<TimestampMicrosecondType>().value(row)),
    };
    match to {
        SqlType::Date => by_row::<Date32Type>(values, to, |row| {
            Ok(match local(row)? {
                i64::MIN => i32::MIN,
                i64::MAX => i32::MAX,
                local => local.div_euclid(MICROSECONDS_PER_DAY) as i32,
            })
        }),
        SqlType::Timestamp => by_row::<TimestampMicrosecondType>(values, to, local),
        _ => by_row::<TimestampMicrosecondType>(values, to, |row| zone.to_instant(local(row)?)),
    }
}

/// Appends to a text column, whose offsets have 32 bits.
pub(super) fn append_text(texts: &mut StringBuilder, text: Option<&str>) -> Result<()> {
    if texts.values_slice().len() + text.map_or(0, str::len) > i32::MAX as usize {
        return Err(SqlError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, "one batch of text cannot exceed 2 GB"));
    }
    texts.append_option(text);
    Ok(())
}
