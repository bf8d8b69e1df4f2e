//! The values of `generate_series` as one list for each row, for series that a counter cannot stream.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, ListArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field};
use kindred_catalog::{Result, SqlError, SqlState};

use super::datetime::{add_in_zone, interval_span};
use super::function::Operands;
use super::kinds::{Argument, BigInt, Interval, SessionZone};

const LISTED_VALUES_MAX: usize = 50_000_000;

pub(crate) fn zero_step() -> SqlError {
    SqlError::new(SqlState::INVALID_PARAMETER_VALUE, "step size cannot equal zero")
}

pub(super) fn list_type(_: &[DataType]) -> DataType {
    DataType::new_list(DataType::Int64, true)
}

/// Takes the first and last values as 64-bit integers. Then a step that is one too, or an interval
/// and a time zone.
pub(super) fn list(operands: Operands) -> Result<ArrayRef> {
    let operand = |position| operands.values.get(position);
    if operands.values.len() == 3 {
        let steps = Argument::<BigInt>::new(operand(2))?;
        let direction = |row| (!steps.is_null(row)).then(|| Ok(steps.get(row)?.cmp(&0))).transpose();
        return lists(operands, direction, |row, value| Ok(value.checked_add(steps.get(row)?)));
    }
    let (steps, zone) =
        (Argument::<Interval>::new(operand(2))?, Argument::<SessionZone>::new(operand(3))?.get(0)?);
    let direction =
        |row| (!steps.is_null(row)).then(|| Ok(interval_span(steps.get(row)?).cmp(&0))).transpose();
    lists(operands, direction, |row, value| add_in_zone(value, steps.get(row)?, &zone).map(Some))
}

fn lists(
    operands: Operands,
    direction: impl Fn(usize) -> Result<Option<Ordering>>,
    after: impl Fn(usize, i64) -> Result<Option<i64>>,
) -> Result<ArrayRef> {
    let (starts, ends) =
        (Argument::<BigInt>::new(operands.values.first())?, Argument::<BigInt>::new(operands.values.get(1))?);
    let (mut values, mut offsets) = (Vec::new(), vec![0]);
    for row in 0..operands.rows {
        if let Some(beyond) = direction(row)?.filter(|_| !starts.is_null(row) && !ends.is_null(row)) {
            if beyond.is_eq() {
                return Err(zero_step());
            }
            let (mut next, end) = (Some(starts.get(row)?), ends.get(row)?);
            while let Some(value) = next.filter(|value| value.cmp(&end) != beyond) {
                if values.len() == LISTED_VALUES_MAX {
                    let message = format!("this series cannot have more than {LISTED_VALUES_MAX} rows");
                    return Err(SqlError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
                }
                values.push(value);
                next = after(row, value)?;
            }
        }
        offsets.push(values.len() as i32);
    }
    let item = Arc::new(Field::new_list_field(DataType::Int64, true));
    Ok(Arc::new(ListArray::try_new(
        item,
        OffsetBuffer::new(offsets.into()),
        Arc::new(Int64Array::from(values)),
        None,
    )?))
}
