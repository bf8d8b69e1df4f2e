//! Variance, correlation and regression of floats, all computed from one kind of partial state.
//!
//! A state holds the sums of squared distances from the mean, not of squares, so that values far
//! from zero lose no digits. A row is the state of one point, and states only ever merge.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, FixedSizeBinaryArray, Float64Array};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{DataType, Float64Type};
use datafusion::common::ScalarValue;
use kindred_catalog::{Result, SqlError, SqlType};

use super::arithmetic::{canonical, out_of_range};
use super::function::Operands;

const FIELDS: usize = 6;
pub(super) const STATE: DataType = DataType::FixedSizeBinary((FIELDS * size_of::<f64>()) as i32);

#[derive(Clone, Copy, Default)]
pub(super) struct Moments {
    pub count: f64,
    sum_x: f64,
    sum_y: f64,
    xx: f64,
    yy: f64,
    xy: f64,
}

impl Moments {
    pub fn read(states: &FixedSizeBinaryArray, row: usize) -> Self {
        let (fields, _) = states.value(row).as_chunks();
        let [count, sum_x, sum_y, xx, yy, xy] =
            std::array::from_fn(|index| f64::from_le_bytes(fields[index]));
        Self { count, sum_x, sum_y, xx, yy, xy }
    }

    pub fn column(
        states: impl ExactSizeIterator<Item = Self>,
        nulls: Option<NullBuffer>,
    ) -> Result<ArrayRef> {
        let mut bytes = Vec::with_capacity(states.len() * size_of::<Self>());
        for Self { count, sum_x, sum_y, xx, yy, xy } in states {
            bytes.extend_from_slice([count, sum_x, sum_y, xx, yy, xy].map(f64::to_le_bytes).as_flattened());
        }
        Ok(Arc::new(FixedSizeBinaryArray::try_new(size_of::<Self>() as i32, bytes.into(), nulls)?))
    }

    pub fn merged(self, other: Self) -> Result<Self> {
        if self.count == 0.0 || other.count == 0.0 {
            return Ok(if self.count == 0.0 { other } else { self });
        }
        let (count, sum_x, sum_y) =
            (self.count + other.count, self.sum_x + other.sum_x, self.sum_y + other.sum_y);
        // The distances between the two means, times both counts.
        let dx = other.sum_x * self.count - self.sum_x * other.count;
        let dy = other.sum_y * self.count - self.sum_y * other.count;
        let weight = self.count * other.count * count;
        let xx = self.xx + other.xx + dx * dx / weight;
        let yy = self.yy + other.yy + dy * dy / weight;
        if xx.is_infinite() || yy.is_infinite() {
            return Err(out_of_range(SqlType::Double));
        }
        Ok(Self { count, sum_x, sum_y, xx, yy, xy: self.xy + other.xy + dx * dy / weight })
    }

    fn statistic(self, name: &str) -> Option<f64> {
        let Self { count, sum_x, sum_y, xx, yy, xy } = self;
        let sample = |sum: f64| (count > 1.0).then(|| sum / (count - 1.0));
        match name {
            "var_pop" => Some(xx / count),
            "var_samp" => sample(xx),
            "covar_pop" => Some(xy / count),
            "covar_samp" => sample(xy),
            "regr_avgx" => Some(sum_x / count),
            "regr_avgy" => Some(sum_y / count),
            "regr_sxx" => Some(xx),
            "regr_syy" => Some(yy),
            "regr_sxy" => Some(xy),
            _ if xx == 0.0 => None,
            "regr_slope" => Some(xy / xx),
            "regr_intercept" => Some((sum_y - sum_x * xy / xx) / count),
            "regr_r2" => Some(if yy == 0.0 { 1.0 } else { xy * xy / (xx * yy) }),
            _ => (yy != 0.0).then(|| xy / (xx * yy).sqrt()),
        }
    }
}

/// Takes `x`, or `y` and then `x`, and gives the state of each point.
pub(super) fn of_points(operands: Operands) -> Result<ArrayRef> {
    let (ys, xs) = (operands.array(0)?, operands.array(operands.values.len() - 1)?);
    let points =
        xs.as_primitive::<Float64Type>().values().iter().zip(ys.as_primitive::<Float64Type>().values());
    // Times zero, a finite value has no spread and any other spoils the result.
    let state = |(&x, &y): (&f64, &f64)| {
        let (xx, yy) = ((x * 0.0).abs(), (y * 0.0).abs());
        Moments { count: 1.0, sum_x: x, sum_y: y, xx, yy, xy: xx + yy }
    };
    Moments::column(points.map(state), NullBuffer::union(xs.nulls(), ys.nulls()))
}

/// Takes a state, and the name of the SQL aggregate to compute from it.
pub(super) fn statistic(operands: Operands) -> Result<ArrayRef> {
    let Some(ScalarValue::Utf8(Some(name))) = operands.constant(1) else {
        return Err(SqlError::internal("statistic needs a name"));
    };
    let states = operands.array(0)?;
    let value = |row| {
        states.is_valid(row).then(|| Moments::read(states.as_fixed_size_binary(), row).statistic(name))?
    };
    Ok(Arc::new((0..states.len()).map(|row| value(row).map(canonical)).collect::<Float64Array>()))
}
