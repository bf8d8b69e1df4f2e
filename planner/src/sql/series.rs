//! `generate_series`. Every series with an even step streams from a counter of 64-bit integers.

use std::sync::Arc;

use arrow::array::{Int64Array, RecordBatch};
use arrow::datatypes::{DataType, Field, IntervalMonthDayNano, Schema};
use datafusion::catalog::TableProvider;
use datafusion::common::ScalarValue;
use datafusion::datasource::MemTable;
use datafusion::functions_table::generate_series::{GenSeriesArgs, GenerateSeriesTable};
use datafusion::logical_expr::{Cast, Expr, LogicalPlan, lit};
use datafusion::sql::sqlparser::ast;
use kindred_catalog::{Result, SqlError, SqlState, SqlType};

use super::binder::{Binder, Typed};
use super::calls::{Call, ambiguous_function, no_function};
use super::coercion::{Category, Context, category, common_base, is_integer};
use super::parse::qualified_name;
use super::plans;
use crate::semantics::arithmetic::Arithmetic;
use crate::semantics::datetime::{DAY, add_in_zone, interval_span};

const NAME: &str = "generate_series";
/// A series that steps by the calendar is listed before the query runs.
const LISTED_ROWS_MAX: usize = 10_000_000;

/// The call, if a select item is just `generate_series(...)`.
pub(super) fn series_call(expr: &ast::Expr) -> Option<Result<Call<'_>>> {
    match expr {
        ast::Expr::Function(function)
            if function.over.is_none() && qualified_name(&function.name).ok()?.1 == NAME =>
        {
            Some(Call::of(function))
        }
        _ => None,
    }
}

fn zero_step() -> SqlError {
    SqlError::new(SqlState::INVALID_PARAMETER_VALUE, "step size cannot equal zero")
}

fn schema() -> Arc<Schema> {
    Arc::new(Schema::new(vec![Field::new("value", DataType::Int64, false)]))
}

/// Counts from the first of `bounds` to the second by the third. It is empty without them.
fn counter(bounds: Option<[i64; 3]>) -> Result<Arc<dyn TableProvider>> {
    let args = match bounds {
        Some([_, _, 0]) => return Err(zero_step()),
        Some([start, end, step]) => {
            GenSeriesArgs::Int64Args { start, end, step, include_end: true, name: NAME }
        }
        None => GenSeriesArgs::ContainsNull { name: NAME },
    };
    Ok(Arc::new(GenerateSeriesTable::new(schema(), args)))
}

impl<'a> Binder<'a> {
    /// A plan with one column, and that column.
    pub fn series(&mut self, arguments: &[&'a ast::Expr]) -> Result<(LogicalPlan, Typed)> {
        let mut arguments = self.expressions(arguments.iter().copied())?;
        if arguments.iter().all(Typed::is_unknown) {
            return Err(ambiguous_function(NAME, &arguments));
        }
        let (plan, mut value) = match (
            arguments.len(),
            common_base(NAME, &arguments),
            common_base(NAME, arguments.iter().take(2)),
        ) {
            (2 | 3, Ok(common), _) if is_integer(common) || common == SqlType::Numeric(None) => {
                arguments.resize(3, Typed::new(lit(1), SqlType::Integer));
                match common {
                    SqlType::Numeric(_) => self.numeric_series(arguments)?,
                    SqlType::BigInt => self.integer_series(arguments, common)?,
                    _ => self.integer_series(arguments, SqlType::Integer)?,
                }
            }
            (3, _, Ok(common))
                if category(common) == Category::DateTime || arguments[..2].iter().all(Typed::is_unknown) =>
            {
                self.time_series(
                    arguments,
                    if common == SqlType::Timestamp { common } else { SqlType::TimestampTz },
                )?
            }
            _ => return Err(no_function(NAME, &arguments)),
        };
        Ok((self.compute(plan, &mut [&mut value], 1)?, value))
    }

    fn scan_counter(
        &mut self,
        counter: Arc<dyn TableProvider>,
        sql_type: SqlType,
    ) -> Result<(LogicalPlan, Typed)> {
        let plan = plans::scan(self.fresh_qualifier(NAME), counter)?;
        let mut expr = plans::columns_of(&plan).remove(0);
        if sql_type != SqlType::BigInt {
            expr = Expr::Cast(Cast::new(Box::new(expr), sql_type.arrow()));
        }
        Ok((plan, Typed::new(expr, sql_type)))
    }

    fn integer_series(&mut self, arguments: Vec<Typed>, sql_type: SqlType) -> Result<(LogicalPlan, Typed)> {
        let bounds = arguments
            .into_iter()
            .map(|bound| self.constant_count(bound, sql_type, "a bound of generate_series"));
        let bounds: Option<Vec<_>> = bounds.collect::<Result<Vec<_>>>()?.into_iter().collect();
        self.scan_counter(counter(bounds.and_then(|bounds| bounds.try_into().ok()))?, sql_type)
    }

    /// `start + step * n`. As in PostgreSQL, the first value keeps the scale of `start`.
    fn numeric_series(&mut self, arguments: Vec<Typed>) -> Result<(LogicalPlan, Typed)> {
        let mut bounds = Vec::new();
        for bound in arguments {
            let bound = self.cast(bound, SqlType::Numeric(None), Context::Implicit)?;
            bounds.push(Typed::literal(
                self.constant(&bound.expr, "a bound of generate_series")?,
                bound.sql_type,
            ));
        }
        let (start, end, step) = (bounds.remove(0), bounds.remove(0), bounds.remove(0));
        let span = self.arithmetic(end, Arithmetic::Subtract, start.clone())?;
        let steps = self.function("div", vec![span.clone(), step.clone()])?;
        let direction = self.arithmetic(span, Arithmetic::Multiply, step.clone())?;
        let direction = self.function("sign", vec![direction])?;
        let count = |binder: &mut Self, value| binder.constant_count(value, SqlType::BigInt, NAME);
        let steps = count(self, steps)
            .map_err(|error| if error.state == SqlState::DIVISION_BY_ZERO { zero_step() } else { error })?;
        let is_forward = count(self, direction)? >= Some(0);
        let (plan, number) = self.scan_counter(
            counter(steps.filter(|_| is_forward).map(|steps| [0, steps, 1]))?,
            SqlType::BigInt,
        )?;
        let is_first = number.expr.clone().eq(lit(0_i64));
        let offset = self.arithmetic(step, Arithmetic::Multiply, number)?;
        let later = self.arithmetic(start.clone(), Arithmetic::Add, offset)?;
        let (mut exprs, unified) = self.unify(NAME, vec![start, later])?;
        let expr = super::expressions::choose(None, [(is_first, exprs.remove(0))], exprs.remove(0));
        Ok((plan, Typed::new(expr, unified.sql_type)))
    }

    fn time_series(&mut self, arguments: Vec<Typed>, sql_type: SqlType) -> Result<(LogicalPlan, Typed)> {
        let mut bounds = Vec::new();
        for (bound, to) in arguments.into_iter().zip([sql_type, sql_type, SqlType::Interval]) {
            let bound = self.require(bound, to, NAME)?;
            bounds.push(self.constant(&bound, "a bound of generate_series")?);
        }
        let provider = match bounds[..] {
            [
                ScalarValue::TimestampMicrosecond(Some(start), _),
                ScalarValue::TimestampMicrosecond(Some(end), _),
                ScalarValue::IntervalMonthDayNano(Some(step)),
            ] => {
                if step.months == 0 && (step.days == 0 || sql_type == SqlType::Timestamp) {
                    counter(Some([
                        start,
                        end,
                        i64::from(step.days).saturating_mul(DAY).saturating_add(step.nanoseconds / 1000),
                    ]))?
                } else {
                    self.calendar_steps(start, end, step, sql_type)?
                }
            }
            _ => counter(None)?,
        };
        self.scan_counter(provider, sql_type)
    }

    fn calendar_steps(
        &self,
        mut next: i64,
        end: i64,
        step: IntervalMonthDayNano,
        sql_type: SqlType,
    ) -> Result<Arc<dyn TableProvider>> {
        let zone = if sql_type == SqlType::Timestamp {
            kindred_catalog::codec::Zone::UTC
        } else {
            self.scope.zone.clone()
        };
        let beyond = interval_span(step).cmp(&0);
        if beyond.is_eq() {
            return Err(zero_step());
        }
        let mut values = Vec::new();
        while next.cmp(&end) != beyond {
            if values.len() == LISTED_ROWS_MAX {
                let message =
                    format!("a series of days or months cannot have more than {LISTED_ROWS_MAX} rows");
                return Err(SqlError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
            }
            values.push(next);
            next = add_in_zone(next, step, &zone)?;
        }
        let batch = RecordBatch::try_new(schema(), vec![Arc::new(Int64Array::from(values))])?;
        Ok(Arc::new(plans::built(MemTable::try_new(schema(), vec![vec![batch]]))?))
    }
}
