//! `generate_series`. A series with constant bounds and an even step streams from a counter of
//! 64-bit integers. Any other is listed first.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use datafusion::catalog::TableProvider;
use datafusion::common::ScalarValue;
use datafusion::functions_table::generate_series::{GenSeriesArgs, GenerateSeriesTable};
use datafusion::logical_expr::{Expr, LogicalPlan, lit};
use datafusion::sql::sqlparser::ast;
use kindred_catalog::codec::Zone;
use kindred_catalog::{Result, SqlError, SqlState, SqlType};

use super::binder::{Binder, Clause, Typed};
use super::calls::{ambiguous_function, no_function};
use super::coercion::{Category, Context, category, common_base, is_integer};
use super::names::Names;
use super::plans;
use crate::semantics::arithmetic::Arithmetic;
use crate::semantics::datetime::interval_span;
use crate::semantics::function::call;
use crate::semantics::series::zero_step;

const NAME: &str = "generate_series";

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
    /// A plan with one column, and that column. The arguments may read the current level's columns.
    pub fn series(&mut self, arguments: &[&'a ast::Expr]) -> Result<(LogicalPlan, Typed)> {
        let bind = |binder: &mut Self| binder.series_in_level(arguments);
        Ok(self.in_level(Names::default(), Clause::Other("arguments of generate_series"), bind)?.0)
    }

    /// A call in the select list, whose rows multiply those of the query.
    pub fn series_in_output(&mut self, arguments: &[&'a ast::Expr]) -> Result<Typed> {
        if self.level().clause != Clause::Output || self.level().series.is_some() {
            return Err(SqlError::unsupported("generate_series here"));
        }
        let (plan, value) = self.series(arguments).map_err(|error| match error.state {
            SqlState::GROUPING_ERROR | SqlState::WINDOWING_ERROR => {
                SqlError::unsupported("an aggregate or window function as a bound of generate_series")
            }
            _ => error,
        })?;
        self.level().series = Some(plan);
        Ok(value)
    }

    fn series_in_level(&mut self, arguments: &[&'a ast::Expr]) -> Result<(LogicalPlan, Typed)> {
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
        Ok(as_values(plans::scan(self.fresh_qualifier(NAME), counter)?, sql_type))
    }

    fn integer_series(&mut self, arguments: Vec<Typed>, sql_type: SqlType) -> Result<(LogicalPlan, Typed)> {
        let mut bounds = Vec::new();
        for bound in arguments {
            let bound = self.cast(bound, sql_type, Context::Implicit)?;
            bounds.push(self.convert(bound, SqlType::BigInt)?);
        }
        self.counted(bounds, sql_type)
    }

    /// The bounds and the step are 64-bit integers.
    fn counted(&mut self, bounds: Vec<Expr>, sql_type: SqlType) -> Result<(LogicalPlan, Typed)> {
        if bounds.iter().any(plans::reads_columns) {
            return self.listed(bounds, sql_type);
        }
        let bounds = match bounds.iter().map(plans::evaluate).collect::<Result<Vec<_>>>()?[..] {
            [
                ScalarValue::Int64(Some(start)),
                ScalarValue::Int64(Some(end)),
                ScalarValue::Int64(Some(step)),
            ] => Some([start, end, step]),
            _ => None,
        };
        self.scan_counter(counter(bounds)?, sql_type)
    }

    fn listed(&mut self, operands: Vec<Expr>, sql_type: SqlType) -> Result<(LogicalPlan, Typed)> {
        let (row, list) = (self.attach_subqueries(plans::one_row(), &operands)?, self.fresh(NAME));
        let lists = plans::project(row, vec![plans::named(call("series", operands), &list)])?;
        Ok(as_values(plans::unnest(lists, list)?, sql_type))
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

    fn time_series(&mut self, mut arguments: Vec<Typed>, sql_type: SqlType) -> Result<(LogicalPlan, Typed)> {
        let step = self.require(arguments.remove(2), SqlType::Interval, NAME)?;
        let mut operands = Vec::new();
        for bound in arguments {
            operands.push(plans::cast(self.require(bound, sql_type, NAME)?, DataType::Int64));
        }
        let zone = if sql_type == SqlType::Timestamp { Zone::UTC } else { self.scope.zone.clone() };
        if let Some(&ScalarValue::IntervalMonthDayNano(Some(step))) = step.as_literal()
            && step.months == 0
            && (step.days == 0 || zone == Zone::UTC)
            && let Ok(step) = i64::try_from(interval_span(step))
        {
            operands.push(lit(step));
            return self.counted(operands, sql_type);
        }
        operands.extend([step, lit(zone.to_string())]);
        self.listed(operands, sql_type)
    }
}

/// Reads the plan's one column of 64-bit integers as values of `sql_type`.
fn as_values(plan: LogicalPlan, sql_type: SqlType) -> (LogicalPlan, Typed) {
    let counter = plans::columns_of(&plan).remove(0);
    let expr = if sql_type == SqlType::BigInt { counter } else { plans::cast(counter, sql_type.arrow()) };
    (plan, Typed::new(expr, sql_type))
}
