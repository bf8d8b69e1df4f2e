//! `generate_series`. A series with constant bounds and an even step streams from a counter of
//! 64-bit integers. Any other is listed first.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::{Column, ScalarValue};
use datafusion::functions_table::generate_series::{GenSeriesArgs, GenerateSeriesTable};
use datafusion::logical_expr::{Expr, LogicalPlan, lit};
use kindred_catalog::codec::Zone;
use kindred_catalog::{Result, SqlError, SqlType};

use super::binder::{Binder, Typed};
use super::calls::{ambiguous_function, no_function};
use super::coercion::{Category, Context, category, common_base, is_integer};
use super::plans;
use crate::semantics::arithmetic::Arithmetic;
use crate::semantics::datetime::interval_span;
use crate::semantics::function::call;
use crate::semantics::series::zero_step;

const NAME: &str = "generate_series";

fn schema() -> Arc<Schema> {
    Arc::new(Schema::new(vec![Field::new("value", DataType::Int64, false)]))
}

impl Binder<'_> {
    pub fn series(&mut self, mut arguments: Vec<Typed>) -> Result<Typed> {
        if arguments.iter().all(Typed::is_unknown) {
            return Err(ambiguous_function(NAME, &arguments));
        }
        Ok(
            match (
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
                    if category(common) == Category::DateTime
                        || arguments[..2].iter().all(Typed::is_unknown) =>
                {
                    self.time_series(
                        arguments,
                        if common == SqlType::Timestamp { common } else { SqlType::TimestampTz },
                    )?
                }
                _ => return Err(no_function(NAME, &arguments)),
            },
        )
    }

    /// A plan that counts into `column`, if `list` is a series that can stream.
    pub fn streamed_series(&mut self, list: &Expr, column: &Column) -> Result<Option<LogicalPlan>> {
        let Expr::ScalarFunction(list) = list else { return Ok(None) };
        let bound =
            |bound: &Expr| if let ScalarValue::Int64(value) = bound.as_literal()? { *value } else { None };
        let bounds =
            list.args.iter().map(bound).collect::<Option<Vec<_>>>().filter(|_| list.name() == "series");
        let Some(&[start, end, step]) = bounds.as_deref() else { return Ok(None) };
        if step == 0 {
            return Err(zero_step());
        }
        let args = GenSeriesArgs::Int64Args { start, end, step, include_end: true, name: NAME };
        let plan =
            plans::scan(self.fresh_qualifier(NAME), Arc::new(GenerateSeriesTable::new(schema(), args)))?;
        let counter = plans::named(plans::columns_of(&plan).remove(0), column);
        plans::project(plan, vec![counter]).map(Some)
    }

    fn integer_series(&mut self, arguments: Vec<Typed>, sql_type: SqlType) -> Result<Typed> {
        let mut bounds = Vec::new();
        for bound in arguments {
            let bound = self.cast(bound, sql_type, Context::Implicit)?;
            bounds.push(self.convert(bound, SqlType::BigInt)?);
        }
        self.listed(bounds, sql_type)
    }

    /// The operands are those of `series`, which gives 64-bit integers.
    fn listed(&mut self, operands: Vec<Expr>, sql_type: SqlType) -> Result<Typed> {
        let counter = self.items_of(call("series", operands), SqlType::BigInt).expr;
        let expr = if sql_type == SqlType::BigInt { counter } else { plans::cast(counter, sql_type.arrow()) };
        Ok(Typed::new(expr, sql_type))
    }

    /// `start + step * n`. As in PostgreSQL, the first value keeps the scale of `start`.
    fn numeric_series(&mut self, arguments: Vec<Typed>) -> Result<Typed> {
        let mut bounds = Vec::new();
        for bound in arguments {
            let bound = self.cast(bound, SqlType::Numeric(None), Context::Implicit)?;
            bounds.push(self.copy(&bound)?);
        }
        if bounds.iter().any(|bound| bound.expr.is_volatile()) {
            return Err(SqlError::unsupported("a volatile NUMERIC bound of generate_series"));
        }
        let (start, step) = (bounds[0].clone(), bounds[2].clone());
        let last = self.function("last step", bounds)?.expr;
        let number = self.listed(vec![lit(0_i64), last, lit(1_i64)], SqlType::BigInt)?;
        let is_first = number.expr.clone().eq(lit(0_i64));
        let offset = self.arithmetic(step, Arithmetic::Multiply, number)?;
        let later = self.arithmetic(start.clone(), Arithmetic::Add, offset)?;
        let (mut exprs, unified) = self.unify(NAME, vec![start, later])?;
        let expr = super::expressions::choose(None, [(is_first, exprs.remove(0))], exprs.remove(0));
        Ok(Typed::new(expr, unified.sql_type))
    }

    fn time_series(&mut self, mut arguments: Vec<Typed>, sql_type: SqlType) -> Result<Typed> {
        let step = self.require(arguments.remove(2), SqlType::Interval, NAME)?;
        let mut operands = Vec::new();
        for bound in arguments {
            operands.push(plans::fold(plans::cast(self.require(bound, sql_type, NAME)?, DataType::Int64)));
        }
        let zone = if sql_type == SqlType::Timestamp { Zone::UTC } else { self.scope.zone.clone() };
        if let Some(&ScalarValue::IntervalMonthDayNano(Some(step))) = step.as_literal()
            && step.months == 0
            && (step.days == 0 || zone == Zone::UTC)
            && let Ok(step) = i64::try_from(interval_span(step))
        {
            operands.push(lit(step));
            return self.listed(operands, sql_type);
        }
        operands.extend([step, lit(zone.to_string())]);
        self.listed(operands, sql_type)
    }
}
