//! Sort keys, for the types whose values SQL compares otherwise than Arrow does: `-0` equals `0`,
//! `1.0` equals `1.00`, a month equals 30 days, and the padding of a `CHAR(n)` does not count.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, ArrowPrimitiveType, AsArray, BinaryBuilder, LargeBinaryArray, LargeStringArray,
};
use arrow::compute::kernels::cmp::{eq, gt, lt};
use arrow::compute::kernels::zip::zip;
use arrow::compute::{is_null, nullif, or_kleene};
use arrow::datatypes::{
    ArrowNativeTypeOp, DECIMAL128_MAX_PRECISION, DataType, Decimal128Type, Float32Type, Float64Type,
    IntervalMonthDayNanoType,
};
use datafusion::logical_expr::Expr;
use kindred_catalog::keys::{KeyEncoder, has_one_spelling};
use kindred_catalog::{Result, numeric};

use super::datetime::interval_span;
use super::function::{Operands, call};

/// The name of the function that makes sort keys.
pub(crate) const KEY: &str = "sort_key";

/// The sort key of `expr`, or `expr` itself as the error if its type needs none.
pub(crate) fn key(expr: Expr, data_type: &DataType) -> Result<Expr, Box<Expr>> {
    if has_one_spelling(data_type) { Err(Box::new(expr)) } else { Ok(call(KEY, vec![expr])) }
}

/// A key that keeps its value's type also keeps its partition.
pub(super) fn key_type(data_type: &DataType) -> DataType {
    match data_type {
        DataType::Interval(_) => DataType::Decimal128(DECIMAL128_MAX_PRECISION, 0),
        _ if data_type.is_nested() => DataType::Binary,
        _ => data_type.clone(),
    }
}

pub(crate) fn keys(values: &ArrayRef) -> ArrayRef {
    match values.data_type() {
        DataType::Float32 => without_negative_zero::<Float32Type>(values),
        DataType::Float64 => without_negative_zero::<Float64Type>(values),
        DataType::LargeBinary => {
            let numerics = values.as_binary::<i64>();
            let (first, mut bytes) = (numerics.offsets()[0], Vec::new());
            for row in 0..numerics.len() {
                numeric::trim_scale(numerics.value(row), &mut bytes);
            }
            let offsets = numerics.offsets().clone().subtract(first);
            Arc::new(LargeBinaryArray::new(offsets, bytes.into(), numerics.nulls().cloned()))
        }
        DataType::Interval(_) => {
            let spans =
                values.as_primitive::<IntervalMonthDayNanoType>().unary::<_, Decimal128Type>(interval_span);
            Arc::new(spans.with_data_type(key_type(values.data_type())))
        }
        DataType::LargeUtf8 => {
            let trimmed = values.as_string::<i64>().iter().map(|text| Some(text?.trim_end_matches(' ')));
            Arc::new(trimmed.collect::<LargeStringArray>())
        }
        nested
            if nested.is_nested()
                && let Ok(encoder) = KeyEncoder::new(std::slice::from_ref(values)) =>
        {
            let (mut keys, mut bytes) = (BinaryBuilder::new(), Vec::new());
            for row in 0..values.len() {
                bytes.clear();
                encoder.write(row, &mut bytes);
                keys.append_option(values.is_valid(row).then_some(&bytes));
            }
            Arc::new(keys.finish())
        }
        _ => values.clone(),
    }
}

fn without_negative_zero<T: ArrowPrimitiveType>(values: &ArrayRef) -> ArrayRef {
    let (floats, zero) = (values.as_primitive::<T>(), T::Native::ZERO);
    if floats.values().iter().fold(false, |any, value| any | value.is_eq(zero.neg_wrapping())) {
        Arc::new(floats.unary::<_, T>(|value| value.add_wrapping(zero)))
    } else {
        values.clone()
    }
}

/// `GREATEST` or `LEAST`, which skip NULLs and keep the first of equals.
pub(super) fn extreme(operands: Operands, is_greatest: bool) -> Result<ArrayRef> {
    let beats = if is_greatest { gt } else { lt };
    operands.arrays_from(1)?.into_iter().try_fold(operands.array(0)?, |best, next| {
        let is_better = or_kleene(&is_null(&best)?, &beats(&keys(&next), &keys(&best))?)?;
        Ok(zip(&is_better, &next, &best)?)
    })
}

pub(super) fn null_if(operands: Operands) -> Result<ArrayRef> {
    let values = operands.array(0)?;
    Ok(nullif(&values, &eq(&keys(&values), &keys(&operands.array(1)?))?)?)
}
