//! Window frames: which of a partition's rows each call reads.

use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, SortExpr, WindowFrame, WindowFrameBound, WindowFrameUnits};
use datafusion::sql::sqlparser::ast::WindowFrameBound::{CurrentRow, Following, Preceding};
use datafusion::sql::sqlparser::ast::{self};
use kindred_catalog::codec::Zone;
use kindred_catalog::{Result, SqlError, SqlState, SqlType};

use super::binder::{Binder, Typed};
use super::coercion::{Category, Context, can_cast, category, is_integer, sort_key};
use super::plans::{built, cast};
use super::select::OrderKey;
use super::windows::windowing_error;
use crate::semantics::arithmetic::decimal_digits;
use crate::semantics::datetime::interval_span;

const WHAT: &str = "a frame offset";

pub(super) fn unbounded() -> ScalarValue {
    ScalarValue::UInt64(None)
}

fn offset_of(bound: &ast::WindowFrameBound) -> Option<&ast::Expr> {
    match bound {
        Preceding(offset) | Following(offset) => offset.as_deref(),
        CurrentRow => None,
    }
}

impl<'a> Binder<'a> {
    /// `order_by` is the sort that `keys` ask for. A `RANGE` with offsets changes its type.
    pub fn frame(
        &mut self,
        frame: Option<&'a ast::WindowFrame>,
        keys: &[OrderKey],
        order_by: &mut [SortExpr],
    ) -> Result<WindowFrame> {
        let (units, start, end) = match frame {
            Some(frame) => (frame.units, &frame.start_bound, frame.end_bound.as_ref().unwrap_or(&CurrentRow)),
            None => (ast::WindowFrameUnits::Range, &Preceding(None), &CurrentRow),
        };
        match (start, end) {
            (Following(None), _) => return Err(windowing_error("frame start cannot be UNBOUNDED FOLLOWING")),
            (_, Preceding(None)) => return Err(windowing_error("frame end cannot be UNBOUNDED PRECEDING")),
            (CurrentRow, Preceding(_)) | (Following(_), Preceding(_) | CurrentRow) => {
                return Err(windowing_error("frame cannot end before the row it starts from"));
            }
            _ => {}
        }
        let offsets = self.expressions([start, end].into_iter().filter_map(offset_of))?;
        let (units, offsets) = match (units, keys, order_by) {
            (ast::WindowFrameUnits::Rows, ..) => (WindowFrameUnits::Rows, self.counted_offsets(offsets)?),
            (ast::WindowFrameUnits::Groups, [], _) => {
                return Err(windowing_error("GROUPS mode requires an ORDER BY clause"));
            }
            // With no order all rows are peers, so the frame is the whole partition.
            (_, _, []) if offsets.is_empty() => return Ok(WindowFrame::new(None)),
            (ast::WindowFrameUnits::Range, ..) if offsets.is_empty() => (WindowFrameUnits::Range, Vec::new()),
            (ast::WindowFrameUnits::Range, [] | [_, _, ..], _) => {
                let message = "RANGE with offset PRECEDING/FOLLOWING requires exactly one ORDER BY column";
                return Err(windowing_error(message));
            }
            (_, _, []) => {
                return Err(SqlError::unsupported("a frame offset in a window ordered by a constant"));
            }
            (ast::WindowFrameUnits::Groups, ..) => (WindowFrameUnits::Groups, self.counted_offsets(offsets)?),
            (_, [key], [sort, ..]) => {
                let measured;
                (sort.expr, measured) = self.measured_offsets(key.value.clone(), offsets)?;
                (WindowFrameUnits::Range, measured)
            }
        };
        let is_described = self.parameters.values.is_none() && !self.parameters.types.is_empty();
        let mut offsets = offsets.into_iter();
        let mut bound = |bound: &ast::WindowFrameBound| {
            let offset = match offset_of(bound).and_then(|_| offsets.next()) {
                Some(offset) if !offset.is_null() => offset,
                Some(_) if !is_described => {
                    return Err(SqlError::new(
                        SqlState::NULL_VALUE_NOT_ALLOWED,
                        "frame offset must not be null",
                    ));
                }
                _ => unbounded(),
            };
            Ok(match bound {
                Preceding(_) => WindowFrameBound::Preceding(offset),
                CurrentRow => WindowFrameBound::CurrentRow,
                Following(_) => WindowFrameBound::Following(offset),
            })
        };
        let (start, end) = (bound(start)?, bound(end)?);
        let is_empty = match (&start, &end) {
            (WindowFrameBound::Preceding(from), WindowFrameBound::Preceding(to)) => {
                !from.is_null() && from < to
            }
            (WindowFrameBound::Following(from), WindowFrameBound::Following(to)) => {
                !to.is_null() && from > to
            }
            _ => false,
        };
        if is_empty {
            return Err(SqlError::unsupported("a frame that ends before it starts"));
        }
        Ok(WindowFrame::new_bounds(units, start, end))
    }

    fn counted_offsets(&mut self, offsets: Vec<Typed>) -> Result<Vec<ScalarValue>> {
        let count = |offset| match self.constant_count(offset, SqlType::BigInt, WHAT)? {
            Some(..0) => Err(negative()),
            count => Ok(ScalarValue::UInt64(count.map(i64::unsigned_abs))),
        };
        offsets.into_iter().map(count).collect()
    }

    /// The key and the offsets as numbers of one type, in which their sums cannot overflow.
    fn measured_offsets(&mut self, key: Typed, offsets: Vec<Typed>) -> Result<(Expr, Vec<ScalarValue>)> {
        let refusal = SqlError::unsupported(format_args!("this RANGE offset over type {}", key.type_name()));
        let wanted = match key.sql_type {
            SqlType::Real | SqlType::Double => SqlType::Double,
            SqlType::Numeric(_) => SqlType::Numeric(None),
            own if is_integer(own) => SqlType::BigInt,
            own if category(own) == Category::DateTime => SqlType::Interval,
            _ => return Err(refusal),
        };
        let mut constants = Vec::new();
        for offset in offsets {
            if offset.known_type().is_some_and(|given| !can_cast(given, wanted, Context::Implicit)) {
                return Err(refusal);
            }
            let offset = self.cast(offset, wanted, Context::Implicit)?;
            constants.push(self.constant(&offset.expr, WHAT)?);
        }
        let wide = |scale| DataType::Decimal128(DECIMAL128_MAX_PRECISION, scale as i8);
        let position = match wanted {
            SqlType::Double => sort_key(self.convert(key, wanted)?, wanted),
            SqlType::Interval => {
                let has_even_days =
                    key.sql_type.base() != SqlType::TimestampTz || self.scope.zone == Zone::UTC;
                for constant in &mut constants {
                    *constant = match *constant {
                        ScalarValue::IntervalMonthDayNano(Some(span)) => {
                            if span.months != 0 || span.days != 0 && !has_even_days {
                                return Err(refusal);
                            }
                            ScalarValue::Decimal128(Some(interval_span(span)), DECIMAL128_MAX_PRECISION, 0)
                        }
                        _ => unbounded(),
                    };
                }
                let time = if key.sql_type == SqlType::Date {
                    self.convert(key, SqlType::Timestamp)?
                } else {
                    key.expr
                };
                cast(cast(time, DataType::Int64), wide(0))
            }
            _ => {
                let types =
                    constants.iter().filter(|constant| !constant.is_null()).map(ScalarValue::data_type);
                let digits = types.chain([key.sql_type.arrow()]).map(|data_type| decimal_digits(&data_type));
                let digits: Vec<_> = digits.collect::<Option<_>>().ok_or_else(|| refusal.clone())?;
                let scale = digits.iter().map(|&(_, scale)| scale).max().unwrap_or(0);
                if digits.iter().any(|&(precision, own)| precision - own + scale > DECIMAL128_MAX_PRECISION) {
                    return Err(refusal);
                }
                for constant in constants.iter_mut().filter(|constant| !constant.is_null()) {
                    *constant = built(constant.cast_to(&wide(scale)))?;
                }
                cast(key.expr, wide(scale))
            }
        };
        for constant in &constants {
            match *constant {
                ScalarValue::Decimal128(Some(..0), ..) => return Err(negative()),
                ScalarValue::Float64(Some(offset)) if offset < 0.0 || offset.is_nan() => {
                    return Err(negative());
                }
                ScalarValue::Float64(Some(f64::INFINITY)) => return Err(refusal),
                _ => {}
            }
        }
        Ok((position, constants))
    }
}

fn negative() -> SqlError {
    SqlError::new(SqlState::INVALID_FRAME_OFFSET, "frame offset must not be negative")
}
