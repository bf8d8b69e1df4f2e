//! `+`, `-`, `*`, `/` and `%` on numbers, with PostgreSQL's result types and errors.
//!
//! Checks cost no branch: a whole batch is computed with vector instructions, while one flag notes
//! whether any result looks doubtful. Only then are the rows computed again, one by one.

use std::mem::MaybeUninit;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, ArrowPrimitiveType, AsArray, PrimitiveArray, new_null_array};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::datatypes::{
    DECIMAL128_MAX_PRECISION, DataType, Decimal128Type, Float32Type, Float64Type, Int16Type, Int32Type,
    Int64Type,
};
use datafusion::logical_expr::ColumnarValue;
use kindred_catalog::{Result, SqlError, SqlState, SqlType};

use super::function::Operands;
use super::{decimal, to_sql_error};
use crate::kernels::{PREFETCHED_ROWS, ahead, vectorized};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Modulo,
}

use Arithmetic::{Add, Divide, Modulo, Multiply, Subtract};

impl Arithmetic {
    pub const ALL: [Self; 5] = [Add, Subtract, Multiply, Divide, Modulo];

    pub const fn symbol(self) -> &'static str {
        ["+", "-", "*", "/", "%"][self as usize]
    }

    /// The name of the function that computes it.
    pub const fn name(self) -> &'static str {
        ["add", "subtract", "multiply", "divide", "modulo"][self as usize]
    }
}

pub(crate) fn division_by_zero() -> SqlError {
    SqlError::new(SqlState::DIVISION_BY_ZERO, "division by zero")
}

pub(crate) fn out_of_range(sql_type: SqlType) -> SqlError {
    let message = match sql_type {
        SqlType::Real | SqlType::Double => "value out of range: overflow".to_owned(),
        _ => format!("{} out of range", sql_type.name()),
    };
    SqlError::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, message)
}

pub(crate) fn underflow() -> SqlError {
    SqlError::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, "value out of range: underflow")
}

/// Makes a NaN the positive one.
pub(crate) fn canonical(value: f64) -> f64 {
    if value.is_nan() { f64::NAN.abs() } else { value }
}

/// The precision and scale that hold every value of an integer or fixed-scale type.
pub(crate) fn decimal_digits(data_type: &DataType) -> Option<(u8, u8)> {
    match *data_type {
        DataType::Int16 => Some((5, 0)),
        DataType::Int32 => Some((10, 0)),
        DataType::Int64 => Some((19, 0)),
        DataType::Decimal128(precision, scale) => Some((precision, scale.try_into().ok()?)),
        _ => None,
    }
}

/// A fixed-scale result has room for any operands, so it needs no check.
pub(crate) fn result_type(op: Arithmetic, left: &DataType, right: &DataType) -> DataType {
    if left.is_floating() || right.is_floating() {
        return if left == right { left.clone() } else { DataType::Float64 };
    }
    if left.is_integer() && right.is_integer() {
        return if left.primitive_width() > right.primitive_width() { left.clone() } else { right.clone() };
    }
    let (Some(left), Some(right)) = (decimal_digits(left), decimal_digits(right)) else {
        return DataType::LargeBinary;
    };
    let (whole, scale) = ((left.0 - left.1).max(right.0 - right.1), left.1.max(right.1));
    let (precision, scale) = match op {
        Add | Subtract => (whole + scale + 1, scale),
        Multiply => (left.0 + right.0, left.1 + right.1),
        Modulo => (whole + scale, scale),
        Divide => return DataType::LargeBinary,
    };
    if precision <= DECIMAL128_MAX_PRECISION {
        DataType::Decimal128(precision, scale as i8)
    } else {
        DataType::LargeBinary
    }
}

/// `OP` is an `Arithmetic`, as a constant so that each loop is compiled for it.
pub(super) fn compute<const OP: u8>(operands: Operands) -> Result<ArrayRef> {
    use DataType::{Decimal128, Float32, Float64, Int16, Int32, Int64};
    let (left, right) = (operands.values[0].data_type(), operands.values[1].data_type());
    macro_rules! by_types {
        ($($pair:pat => $left:ty, $right:ty, $result:ty;)*) => {
            match (&left, &right, operands.result) {
                $($pair => machine::<OP, $left, $right, $result>(operands),)*
                _ => decimal::compute(Arithmetic::ALL[OP as usize], &operands.array(0)?, &operands.array(1)?),
            }
        };
    }
    by_types! {
        (Int16, Int16, _) => Int16Type, Int16Type, Int16Type;
        (Int32, Int32, _) => Int32Type, Int32Type, Int32Type;
        (Int32, Int64, _) => Int32Type, Int64Type, Int64Type;
        (Int64, Int32, _) => Int64Type, Int32Type, Int64Type;
        (Int64, Int64, _) => Int64Type, Int64Type, Int64Type;
        (Float32, Float32, _) => Float32Type, Float32Type, Float32Type;
        (Float64, Float64, _) => Float64Type, Float64Type, Float64Type;
        (Float64, Int32, _) => Float64Type, Int32Type, Float64Type;
        (Float64, Int64, _) => Float64Type, Int64Type, Float64Type;
        (Int32, Float64, _) => Int32Type, Float64Type, Float64Type;
        (Int64, Float64, _) => Int64Type, Float64Type, Float64Type;
        (Decimal128(..), Decimal128(..), Decimal128(..)) => Decimal128Type, Decimal128Type, Decimal128Type;
        (Decimal128(..), Int32, Decimal128(..)) => Decimal128Type, Int32Type, Decimal128Type;
        (Decimal128(..), Int64, Decimal128(..)) => Decimal128Type, Int64Type, Decimal128Type;
        (Int32, Decimal128(..), Decimal128(..)) => Int32Type, Decimal128Type, Decimal128Type;
        (Int64, Decimal128(..), Decimal128(..)) => Int64Type, Decimal128Type, Decimal128Type;
    }
}

/// A number that the processor computes with.
pub(super) trait Machine: Copy {
    /// The result, and whether it is in doubt. It takes any bits, since NULL slots hold any.
    fn quick(op: Arithmetic, left: Self, right: Self) -> (Self, bool);

    /// As `quick`, given that one operand is a whole number.
    #[inline(always)]
    fn quick_with_whole(op: Arithmetic, left: Self, right: Self) -> (Self, bool) {
        Self::quick(op, left, right)
    }

    fn exact(op: Arithmetic, left: Self, right: Self) -> Result<Self>;

    /// Moves a fixed-scale value's point.
    #[inline(always)]
    fn scaled(self, _factor: i128) -> Self {
        self
    }
}

macro_rules! integers {
    ($($native:ty: $sql_type:expr,)*) => {$(
        impl Machine for $native {
            #[inline(always)]
            fn quick(op: Arithmetic, left: Self, right: Self) -> (Self, bool) {
                let divisor = if right == 0 || right == -1 { 1 } else { right };
                match op {
                    Add => (left.wrapping_add(right), (left.wrapping_add(right) ^ left) & !(left ^ right) < 0),
                    Subtract => (left.wrapping_sub(right), (left.wrapping_sub(right) ^ left) & (left ^ right) < 0),
                    Multiply => {
                        let (left, right) = (i64::from(left), i64::from(right));
                        let product = left.wrapping_mul(right);
                        let is_wide = (left != i64::from(left as i32)) | (right != i64::from(right as i32));
                        (product as Self, is_wide | (product != i64::from(product as Self)))
                    }
                    Divide => (left / divisor, divisor != right),
                    Modulo => (left % divisor, right == 0),
                }
            }

            #[inline]
            fn exact(op: Arithmetic, left: Self, right: Self) -> Result<Self> {
                let result = match op {
                    Divide | Modulo if right == 0 => return Err(division_by_zero()),
                    Add => left.checked_add(right),
                    Subtract => left.checked_sub(right),
                    Multiply => left.checked_mul(right),
                    Divide => left.checked_div(right),
                    Modulo => Some(left.wrapping_rem(right)),
                };
                result.ok_or_else(|| out_of_range($sql_type))
            }
        }
    )*};
}

integers! {
    i16: SqlType::SmallInt,
    i32: SqlType::Integer,
    i64: SqlType::BigInt,
}

macro_rules! floats {
    ($($native:ty),*) => {$(
        impl Machine for $native {
            #[inline(always)]
            fn quick(op: Arithmetic, left: Self, right: Self) -> (Self, bool) {
                let result = match op {
                    Add => left + right,
                    Subtract => left - right,
                    Multiply => left * right,
                    Divide => left / right,
                    Modulo => left % right,
                };
                let vanished = matches!(op, Multiply | Divide) & (result == 0.0) & (left != 0.0) & (right != 0.0);
                (result, !result.is_finite() | vanished)
            }

            // Such a product cannot underflow.
            #[inline(always)]
            fn quick_with_whole(op: Arithmetic, left: Self, right: Self) -> (Self, bool) {
                let (result, is_doubtful) = Self::quick(op, left, right);
                (result, if op == Multiply { !result.is_finite() } else { is_doubtful })
            }

            #[inline]
            fn exact(op: Arithmetic, left: Self, right: Self) -> Result<Self> {
                match Self::quick(op, left, right) {
                    (result, false) => Ok(result),
                    _ if op == Divide && right == 0.0 && !left.is_nan() => Err(division_by_zero()),
                    (result, _) if result.is_nan() => Ok(result.abs()),
                    (result, _) if left.is_infinite() || right.is_infinite() => Ok(result),
                    (0.0, _) => Err(underflow()),
                    _ => Err(out_of_range(SqlType::Double)),
                }
            }
        }
    )*};
}

floats!(f32, f64);

impl Machine for i128 {
    #[inline(always)]
    fn quick(op: Arithmetic, left: Self, right: Self) -> (Self, bool) {
        match op {
            Add => (left.wrapping_add(right), false),
            Subtract => (left.wrapping_sub(right), false),
            Multiply => (left.wrapping_mul(right), false),
            Divide | Modulo => (left.checked_rem(right).unwrap_or(0), right == 0),
        }
    }

    fn exact(op: Arithmetic, left: Self, right: Self) -> Result<Self> {
        match Self::quick(op, left, right) {
            (result, false) => Ok(result),
            _ => Err(division_by_zero()),
        }
    }

    #[inline(always)]
    fn scaled(self, factor: i128) -> Self {
        self.wrapping_mul(factor)
    }
}

/// Converts an operand to the type of the result, on its way through the loop.
trait Widen<To>: Copy {
    const IS_WHOLE: bool;

    fn widen(self) -> To;
}

macro_rules! widen {
    ($($from:ty => $($to:ty),*;)*) => {$($(
        impl Widen<$to> for $from {
            const IS_WHOLE: bool = 0.5 as $from == 0 as $from;

            #[inline(always)]
            fn widen(self) -> $to {
                self as $to
            }
        }
    )*)*};
}

widen! {
    i16 => i16;
    i32 => i32, i64, i128, f64;
    i64 => i64, i128, f64;
    i128 => i128;
    f32 => f32;
    f64 => f64;
}

/// One value for each row, or one for all.
fn side<T: ArrowPrimitiveType>(
    value: &ColumnarValue,
) -> Result<(ScalarBuffer<T::Native>, Option<NullBuffer>)> {
    let array = match value {
        ColumnarValue::Array(array) => array,
        ColumnarValue::Scalar(value) => &value.to_array().map_err(to_sql_error)?,
    };
    Ok((
        array.as_primitive::<T>().values().clone(),
        array.nulls().filter(|nulls| nulls.null_count() > 0).cloned(),
    ))
}

fn machine<const OP: u8, L, R, O>(Operands { values, rows, result }: Operands) -> Result<ArrayRef>
where
    L: ArrowPrimitiveType<Native: Widen<O::Native>>,
    R: ArrowPrimitiveType<Native: Widen<O::Native>>,
    O: ArrowPrimitiveType<Native: Machine>,
{
    if values.iter().any(|value| matches!(value, ColumnarValue::Scalar(value) if value.is_null())) {
        return Ok(new_null_array(result, rows));
    }
    let ((left, left_nulls), (right, right_nulls)) = (side::<L>(&values[0])?, side::<R>(&values[1])?);
    let nulls = NullBuffer::union(left_nulls.as_ref(), right_nulls.as_ref());
    let scale = |data_type: &DataType| decimal_digits(data_type).map_or(0, |(_, scale)| u32::from(scale));
    let factors =
        [0, 1].map(|side| 10_i128.pow(scale(result).saturating_sub(scale(&values[side].data_type()))));
    let widened = move |left: L::Native, right: R::Native| match Arithmetic::ALL[OP as usize] {
        Multiply => (left.widen(), right.widen()),
        _ => (left.widen().scaled(factors[0]), right.widen().scaled(factors[1])),
    };
    let (mut results, is_doubtful) = pairwise(&left, &right, move |left, right| {
        let (left, right) = widened(left, right);
        if L::Native::IS_WHOLE || R::Native::IS_WHOLE {
            O::Native::quick_with_whole(Arithmetic::ALL[OP as usize], left, right)
        } else {
            O::Native::quick(Arithmetic::ALL[OP as usize], left, right)
        }
    });
    if is_doubtful {
        for row in (0..rows).filter(|&row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row))) {
            let (left, right) = widened(left[row.min(left.len() - 1)], right[row.min(right.len() - 1)]);
            results[row] = O::Native::exact(Arithmetic::ALL[OP as usize], left, right)?;
        }
    }
    Ok(Arc::new(PrimitiveArray::<O>::new(results.into(), nulls).with_data_type(result.clone())))
}

vectorized! {
    /// A side with one value stands for that value in every row.
    fn pairwise<L: Copy, R: Copy, O, F: Fn(L, R) -> (O, bool)>(left: &[L], right: &[R], compute: F) -> (Vec<O>, bool) {
        let rows = left.len().max(right.len());
        let mut results = Vec::with_capacity(rows);
        let mut is_doubtful = false;
        let mut write = |slot: &mut MaybeUninit<O>, (result, doubt): (O, bool)| {
            slot.write(result);
            is_doubtful |= doubt;
        };
        for (block, slots) in results.spare_capacity_mut()[..rows].chunks_mut(PREFETCHED_ROWS).enumerate() {
            let (start, count) = (block * PREFETCHED_ROWS, slots.len());
            match (left, right) {
                (_, &[right]) => {
                    let left = ahead(&left[start..][..count]);
                    for row in 0..count {
                        write(&mut slots[row], compute(left[row], right));
                    }
                }
                (&[left], _) => {
                    let right = ahead(&right[start..][..count]);
                    for row in 0..count {
                        write(&mut slots[row], compute(left, right[row]));
                    }
                }
                _ => {
                    let (left, right) = (ahead(&left[start..][..count]), ahead(&right[start..][..count]));
                    for row in 0..count {
                        write(&mut slots[row], compute(left[row], right[row]));
                    }
                }
            }
        }
        // SAFETY: the blocks cover the first `rows` slots, and each loop writes all of its block.
        unsafe { results.set_len(rows) };
        (results, is_doubtful)
    }
}

/// Negates each value, or with `only_negatives` takes its absolute value.
pub(super) fn change_sign(values: &ArrayRef, only_negatives: bool) -> Result<ArrayRef> {
    fn whole<T: ArrowPrimitiveType<Native: Machine>>(
        values: &ArrayRef,
        only_negatives: bool,
    ) -> Result<ArrayRef> {
        let zero = T::Native::default();
        let change = |value| {
            if only_negatives && value > zero { Ok(value) } else { Machine::exact(Subtract, zero, value) }
        };
        Ok(Arc::new(
            values
                .as_primitive::<T>()
                .try_unary::<_, T, _>(change)?
                .with_data_type(values.data_type().clone()),
        ))
    }
    let float = |value: f64| canonical(if only_negatives { value.abs() } else { -value });
    match values.data_type() {
        DataType::Int16 => whole::<Int16Type>(values, only_negatives),
        DataType::Int32 => whole::<Int32Type>(values, only_negatives),
        DataType::Int64 => whole::<Int64Type>(values, only_negatives),
        DataType::Decimal128(..) => whole::<Decimal128Type>(values, only_negatives),
        DataType::Float32 => Ok(Arc::new(
            values.as_primitive::<Float32Type>().unary::<_, Float32Type>(|value| float(value.into()) as f32),
        )),
        DataType::Float64 => {
            Ok(Arc::new(values.as_primitive::<Float64Type>().unary::<_, Float64Type>(float)))
        }
        _ => decimal::change_sign(values, only_negatives),
    }
}
