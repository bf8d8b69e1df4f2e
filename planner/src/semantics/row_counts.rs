//! The counts of `LIMIT` and `OFFSET`.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::Int64Type;
use kindred_catalog::{Result, SqlError, SqlState};

use super::function::Operands;

/// No table is this long, and the optimizer adds counts of rows together.
pub(crate) const ROWS_MAX: i64 = i64::MAX >> 16;

pub(crate) fn row_count(count: i64, clause: &str) -> Result<i64> {
    let state = match clause {
        _ if count >= 0 => return Ok(count.min(ROWS_MAX)),
        "LIMIT" => SqlState::INVALID_ROW_COUNT_IN_LIMIT,
        _ => SqlState::INVALID_ROW_COUNT_IN_OFFSET,
    };
    Err(SqlError::new(state, format!("{clause} must not be negative")))
}

/// Takes counts, and the name of their clause.
pub(super) fn row_counts(operands: Operands) -> Result<ArrayRef> {
    let (counts, clause) = (operands.array(0)?, operands.array(1)?);
    let checked = |count| row_count(count, clause.as_string::<i32>().value(0));
    Ok(Arc::new(counts.as_primitive::<Int64Type>().try_unary::<_, Int64Type, _>(checked)?))
}
