//! Aggregate calls, built from a few that merge by one column: `avg(x)` is `sum(x) / count(x)`.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::Float64Type;
use datafusion::common::{Column, ScalarValue};
use datafusion::logical_expr::expr::{AggregateFunction, WindowFunction, WindowFunctionParams};
use datafusion::logical_expr::{AggregateUDF, Case, Expr, SortExpr, lit};
use datafusion::sql::sqlparser::ast;
use kindred_catalog::{Result, SqlError, SqlState, SqlType};

use super::binder::{Binder, Clause, Typed};
use super::calls::{Call, ambiguous_function, no_function, wrong_object};
use super::coercion::{Category, Context, category, is_integer, sort_key};
use super::plans;
use crate::semantics::aggregates::{self, sum_type};
use crate::semantics::arithmetic::Arithmetic;
use crate::semantics::function::call;
use crate::semantics::to_sql_error;

/// Sums of wider decimals could pass 38 digits within a few million rows.
const SUMMED_DIGITS_MAX: u16 = 31;

const PLAIN: &str = "count sum avg min max any_value bool_and bool_or every string_agg array_agg bit_and bit_or bit_xor \
    json_agg jsonb_agg json_object_agg jsonb_object_agg";
const OF_PAIRS: &str = "corr covar_pop covar_samp regr_avgx regr_avgy regr_count regr_intercept regr_r2 regr_slope \
    regr_sxx regr_sxy regr_syy";

fn is_among(names: &str, name: &str) -> bool {
    names.split(' ').any(|known| known == name)
}

pub(super) fn is_aggregate(name: &str) -> bool {
    is_among(PLAIN, name) || is_among(OF_PAIRS, name) || is_ordered_set(name) || spread_of(name).is_some()
}

/// Whether the aggregate is written with `WITHIN GROUP`.
pub(super) fn is_ordered_set(name: &str) -> bool {
    matches!(name, "percentile_cont" | "percentile_disc" | "mode")
}

/// For a measure of spread: whether it is of a sample, and whether it is the square root.
fn spread_of(name: &str) -> Option<(bool, bool)> {
    Some(match name {
        "variance" | "var_samp" => (true, false),
        "var_pop" => (false, false),
        "stddev" | "stddev_samp" => (true, true),
        "stddev_pop" => (false, true),
        _ => return None,
    })
}

pub(super) fn plain_aggregate(name: &str, argument: Expr, filter: Option<Expr>) -> Expr {
    let function = aggregates::named(name);
    Expr::AggregateFunction(AggregateFunction::new_udf(
        function,
        vec![argument],
        false,
        filter.map(Box::new),
        Vec::new(),
        None,
    ))
}

pub(super) fn count_rows(filter: Option<Expr>) -> Expr {
    plain_aggregate("count", lit(1_i64), filter)
}

/// Which rows an aggregate reads.
#[derive(Default)]
pub(super) struct Input {
    pub filter: Option<Expr>,
    pub window: Option<WindowFunctionParams>,
    pub distinct: bool,
    /// The order in which `string_agg` and its kin list them.
    pub order_by: Vec<SortExpr>,
}

impl Input {
    pub fn of_window(filter: Option<Expr>, window: WindowFunctionParams) -> Self {
        Self { filter, window: Some(window), ..Self::default() }
    }
}

impl<'a> Binder<'a> {
    pub fn aggregate_call(&mut self, name: &str, call: &Call<'a>) -> Result<Typed> {
        let result = self.checked_aggregate(name, call)?;
        let is_null_for_no_rows = !super::hypothetical::is_hypothetical(name);
        if is_null_for_no_rows && result.expr.try_as_col().is_none() && !result.expr.contains_outer() {
            self.final_steps.insert(result.expr.clone());
        }
        Ok(result)
    }

    fn checked_aggregate(&mut self, name: &str, call: &Call<'a>) -> Result<Typed> {
        let refusal = match self.level().clause {
            Clause::Output | Clause::Having | Clause::WindowArgument => None,
            Clause::AggregateArgument => Some("aggregate function calls cannot be nested".to_owned()),
            Clause::Other(clause) => Some(format!("aggregate functions are not allowed in {clause}")),
        };
        // The fraction of a percentile belongs to the group, and its sort key to the rows.
        let (of_group, of_rows) = match (call.within_group, &call.arguments[..]) {
            ([], [ast::Expr::Tuple(row)]) if name == "count" && call.distinct => {
                (Vec::new(), row.iter().collect())
            }
            ([], _) => (Vec::new(), call.arguments.clone()),
            (keys, _) => {
                (self.expressions(call.arguments.clone())?, keys.iter().map(|key| &key.expr).collect())
            }
        };
        let (arguments, order, filter) = self.in_clause(Clause::AggregateArgument, |binder| {
            let arguments = binder.expressions(of_rows)?;
            let order = call.order_by.iter().map(|key| binder.order_key(key)).collect::<Result<Vec<_>>>()?;
            Ok((arguments, order, call.filter.map(|filter| binder.condition(filter, "FILTER")).transpose()?))
        })?;
        let operands = || arguments.iter().map(|argument| &argument.expr).chain(&filter);
        if operands().any(Expr::contains_outer) && !operands().any(Expr::any_column_refs) {
            return Err(SqlError::unsupported("an aggregate of an outer query's columns"));
        }
        if let Some(message) = refusal {
            return Err(SqlError::new(SqlState::GROUPING_ERROR, message));
        }
        if call.distinct
            && order.iter().any(|key| arguments.iter().all(|argument| argument.expr != key.value.expr))
        {
            let message = "in an aggregate with DISTINCT, ORDER BY expressions must appear in argument list";
            return Err(SqlError::new(SqlState::INVALID_COLUMN_REFERENCE, message));
        }
        let mut input = Input { filter, ..Input::default() };
        if super::hypothetical::is_hypothetical(name) {
            return self.hypothetical(name, of_group, arguments, call.within_group, input);
        }
        if let Some(key) = call.within_group.first() {
            return self.ordered_set(
                name,
                [of_group, arguments].concat(),
                key.options.asc == Some(false),
                &input,
            );
        }
        if arguments.len() > call.arguments.len() {
            self.skip_repeats(&arguments, &mut input)?;
            return self.aggregate(name, true, Vec::new(), &input);
        }
        if name.ends_with("_agg") {
            input.order_by =
                if order.is_empty() { self.level().input_order.clone() } else { self.sort_exprs(&order) };
        }
        if let Some(first) = arguments.first().filter(|_| call.distinct) {
            match name {
                "count" => input.distinct = true,
                "min" | "max" | "any_value" | "bool_and" | "bool_or" | "every" => {}
                _ => self.skip_repeats(&arguments, &mut input)?,
            }
            if name.ends_with("_agg") && order.is_empty() {
                input.order_by = vec![self.ordering(first.expr.clone(), first.sql_type).sort(true, false)];
            }
        }
        self.aggregate(name, call.star, arguments, &input)
    }

    /// Narrows the input to the first row with each value in its group.
    pub fn skip_repeats(&mut self, values: &[Typed], input: &mut Input) -> Result<()> {
        let keys = values.iter().map(|value| sort_key(value.expr.clone(), value.sql_type));
        let identity: Vec<_> = keys.chain(input.filter.clone()).collect();
        if identity.iter().any(Expr::is_volatile) {
            return Err(SqlError::unsupported("DISTINCT on a volatile argument of this aggregate"));
        }
        let repeat = self.fresh("repeat");
        let is_first = Expr::Column(repeat.clone()).eq(lit(1_u64));
        input.filter = Some(input.filter.take().into_iter().fold(is_first, Expr::and));
        self.level().repeats.push((identity, repeat));
        Ok(())
    }

    pub fn aggregate(
        &mut self,
        name: &str,
        star: bool,
        mut arguments: Vec<Typed>,
        input: &Input,
    ) -> Result<Typed> {
        let given = arguments.first().and_then(Typed::known_type).map(category);
        match (name, arguments.len(), given) {
            ("count", 0, _) if star => Ok(self.reduce("count", lit(1_i64), SqlType::BigInt, input)),
            ("count", 0, _) => {
                Err(wrong_object("count(*) must be used to call a parameterless aggregate function".into()))
            }
            ("count", 1, _) => {
                let value = arguments.remove(0);
                let counted = if input.distinct { sort_key(value.expr, value.sql_type) } else { value.expr };
                Ok(self.reduce("count", counted, SqlType::BigInt, input))
            }
            ("sum" | "avg", 1, None) => Err(ambiguous_function(name, &arguments)),
            ("sum", 1, Some(Category::Number | Category::Interval)) => self.sum(arguments.remove(0), input),
            ("avg", 1, Some(Category::Number | Category::Interval)) => {
                self.average(arguments.remove(0), input)
            }
            (
                "min" | "max",
                1,
                Some(
                    Category::Boolean
                    | Category::Uuid
                    | Category::Other(SqlType::Json | SqlType::Jsonb | SqlType::Void),
                ),
            ) => Err(no_function(name, &arguments)),
            ("min" | "max", 1, _) if super::records::is_record(arguments[0].sql_type) => {
                Err(SqlError::unsupported("comparing records"))
            }
            ("bit_and" | "bit_or" | "bit_xor", 1, _) if is_integer(arguments[0].sql_type) => {
                let value = arguments.remove(0);
                Ok(self.reduce(name, value.expr, value.sql_type, input))
            }
            ("array_agg", 1, None) => Err(ambiguous_function(name, &arguments)),
            ("array_agg", 1, _) => self.array_agg(arguments.remove(0), input),
            _ if let Some(result) = self.json_aggregate(name, &arguments, input)? => Ok(result),
            ("min" | "max", 1, _) if arguments[0].sql_type.enum_id().is_some() => {
                let Typed { expr, sql_type, .. } = arguments.remove(0);
                self.by_position(vec![expr], sql_type, |binder, at| binder.aggregate(name, false, at, input))
            }
            ("min" | "max" | "any_value", 1, _) => {
                let value = self.settled(arguments.remove(0))?;
                let result = match value.sql_type {
                    own if name == "any_value" => own,
                    SqlType::Varchar(_) | SqlType::Name | SqlType::InternalChar => SqlType::Text,
                    SqlType::Reg(_) => SqlType::Oid,
                    own => own,
                };
                Ok(self.reduce(name, value.expr, result, input))
            }
            ("bool_and" | "every" | "bool_or", 1, None | Some(Category::Boolean)) => {
                let value = self.convert(arguments.remove(0), SqlType::Boolean)?;
                let name = match (name, &input.window) {
                    ("bool_or", None) => "bool_or",
                    ("bool_or", Some(_)) => "max",
                    (_, None) => "bool_and",
                    (_, Some(_)) => "min",
                };
                Ok(self.reduce(name, value, SqlType::Boolean, input))
            }
            ("string_agg", 2, _)
                if arguments.iter().all(|value| category(value.sql_type) == Category::Text) =>
            {
                self.string_agg(arguments.remove(0), arguments.remove(0), input)
            }
            ("string_agg", 2, Some(Category::Other(SqlType::Bytea))) => {
                let hex = |value| self.function("encode", vec![value, Typed::text("hex")]);
                let mut parts = arguments.into_iter().map(hex).collect::<Result<Vec<_>>>()?;
                let joined = self.string_agg(parts.remove(0), parts.remove(0), input)?;
                self.function("decode", vec![joined, Typed::text("hex")])
            }
            ("sum" | "avg", 1, Some(Category::Other(SqlType::Time))) => {
                let span = self.cast(arguments.remove(0), SqlType::Interval, Context::Implicit)?;
                self.aggregate(name, false, vec![span], input)
            }
            (_, 1, None | Some(Category::Number)) if let Some((sample, root)) = spread_of(name) => {
                self.spread(arguments.remove(0), sample, root, input)
            }
            (_, 2, _) if is_among(OF_PAIRS, name) && arguments.iter().all(is_number) => {
                let pair = arguments.into_iter().map(|value| self.convert(value, SqlType::Double));
                let pair = pair.collect::<Result<_>>()?;
                Ok(match name {
                    "regr_count" => self.reduce("count", call("point", pair), SqlType::BigInt, input),
                    _ => self.statistic(name, pair, input),
                })
            }
            _ => Err(no_function(name, &arguments)),
        }
    }

    /// Gathers each group's values in a list, which percentiles of the same value share.
    fn ordered_set(
        &mut self,
        name: &str,
        arguments: Vec<Typed>,
        is_descending: bool,
        input: &Input,
    ) -> Result<Typed> {
        let (fraction, value) = match (name, &arguments[..]) {
            ("mode" | "percentile_disc", [fraction @ .., value]) if value.sql_type.enum_id().is_some() => {
                return self.by_position(vec![value.expr.clone()], value.sql_type, |binder, at| {
                    binder.ordered_set(name, [fraction, &at].concat(), is_descending, input)
                });
            }
            (_, [.., value]) if matches!(value.sql_type, SqlType::Json | SqlType::Record(_)) => {
                return Err(no_function(name, &arguments));
            }
            ("percentile_cont" | "percentile_disc", [fractions, value])
                if fractions.sql_type.element().is_some() =>
            {
                return self.percentiles(name, fractions, value, is_descending, input);
            }
            ("mode", [value]) => (None, self.settled(value.clone())?),
            ("percentile_disc", [fraction, value]) if is_number(fraction) => {
                (Some(fraction), self.settled(value.clone())?)
            }
            ("percentile_cont", [fraction, value])
                if is_number(fraction) && value.sql_type == SqlType::Interval =>
            {
                (Some(fraction), value.clone())
            }
            ("percentile_cont", [fraction, value]) if is_number(fraction) && is_number(value) => {
                (Some(fraction), self.cast(value.clone(), SqlType::Double, Context::Implicit)?)
            }
            _ => return Err(no_function(name, &arguments)),
        };
        let list = self.result_column(aggregates::named("array_agg"), vec![value.expr], input);
        let mut operands = vec![list.into(), lit(is_descending)];
        operands
            .extend(fraction.map(|fraction| self.convert(fraction.clone(), SqlType::Double)).transpose()?);
        Ok(Typed::new(call(name, operands), value.sql_type))
    }

    /// An array with one percentile for each of `fractions`.
    fn percentiles(
        &mut self,
        name: &str,
        fractions: &Typed,
        value: &Typed,
        is_descending: bool,
        input: &Input,
    ) -> Result<Typed> {
        let fractions = self.cast(fractions.clone(), SqlType::Double.array(), Context::Implicit)?;
        let fractions =
            self.constant(&fractions.expr, "an array of percentiles")?.to_array().map_err(to_sql_error)?;
        let mut items = Vec::new();
        for fraction in fractions.as_list::<i32>().value(0).as_primitive::<Float64Type>() {
            let fraction = Typed::literal(ScalarValue::Float64(fraction), SqlType::Double);
            items.push(self.ordered_set(name, vec![fraction, value.clone()], is_descending, input)?);
        }
        if items.is_empty() {
            return Err(SqlError::unsupported("an empty array of percentiles"));
        }
        let count = self.reduce("count", value.expr.clone(), SqlType::BigInt, input).expr;
        let array = self.array_from(items)?;
        Ok(Typed { expr: only_when(&count.gt(lit(0_i64)), array.expr), ..array })
    }

    fn statistic(&mut self, name: &str, coordinates: Vec<Expr>, input: &Input) -> Typed {
        let moments =
            self.result_column(aggregates::named("moments"), vec![call("point", coordinates)], input);
        Typed::new(call("statistic", vec![moments.into(), lit(name)]), SqlType::Double)
    }

    fn sum(&mut self, value: Typed, input: &Input) -> Result<Typed> {
        let summed = match value.sql_type {
            SqlType::Numeric(Some((precision, _))) if precision > SUMMED_DIGITS_MAX => SqlType::Numeric(None),
            own => own,
        };
        let result = SqlType::from_arrow(&sum_type(&summed.arrow())).unwrap_or(summed);
        let expr = self.convert(value, summed)?;
        let sum = self.reduce("sum", expr, result, input);
        if let (SqlType::Real | SqlType::Double, Expr::Column(column)) = (result, &sum.expr) {
            self.float_sums.insert(column.clone());
        }
        Ok(sum)
    }

    fn average(&mut self, mut value: Typed, input: &Input) -> Result<Typed> {
        if value.sql_type == SqlType::Real {
            value = self.cast(value, SqlType::Double, Context::Implicit)?;
        }
        let counted = self.copy(&value)?.expr;
        let count = self.reduce("count", counted, SqlType::BigInt, input);
        if value.sql_type == SqlType::Interval {
            // The parts are summed apart, since their total may be too long for an interval.
            let mut operands = Vec::new();
            for part in ["months_of", "days_of", "microseconds_of"] {
                let copy = self.copy(&value)?;
                let part = self.function(part, vec![copy])?;
                operands.push(self.sum(part, input)?);
            }
            operands.push(count);
            return self.function("mean_interval", operands);
        }
        let mut sum = self.sum(value, input)?;
        if sum.sql_type == SqlType::BigInt {
            sum = self.cast(sum, SqlType::Numeric(None), Context::Implicit)?;
        }
        // With no rows the sum is NULL, so the zero count raises no error.
        self.arithmetic(sum, Arithmetic::Divide, count)
    }

    fn spread(&mut self, value: Typed, sample: bool, root: bool, input: &Input) -> Result<Typed> {
        if matches!(value.known_type(), None | Some(SqlType::Real | SqlType::Double)) {
            let value = self.convert(value, SqlType::Double)?;
            let variance = self.statistic(if sample { "var_samp" } else { "var_pop" }, vec![value], input);
            return if root { self.function("sqrt", vec![variance]) } else { Ok(variance) };
        }
        if value.expr.is_volatile() {
            return Err(SqlError::unsupported("the exact variance of a volatile value"));
        }
        let value = self.cast(value, SqlType::Numeric(None), Context::Implicit)?;
        let (first, second) = (self.copy(&value)?, self.copy(&value)?);
        let square = self.arithmetic(first, Arithmetic::Multiply, second)?;
        let count = self.reduce("count", value.expr.clone(), SqlType::BigInt, input);
        let operands = vec![
            count.expr,
            self.sum(value, input)?.expr,
            self.sum(square, input)?.expr,
            lit(sample),
            lit(root),
        ];
        Ok(Typed::new(call("exact_spread", operands), SqlType::Numeric(None)))
    }

    /// NULL for no rows.
    pub fn array_agg(&mut self, value: Typed, input: &Input) -> Result<Typed> {
        let item = value.sql_type.base();
        let (sql_type, value) = (super::arrays::array_of(item)?, self.convert(value, item)?);
        // A window's filter makes NULLs of the rows that it rejects, and here NULLs count.
        let counted = input.filter.clone().filter(|_| input.window.is_some());
        let mut listed =
            |expr| Expr::Column(self.result_column(aggregates::named("array_agg"), vec![expr], input));
        let mut operands = vec![listed(value), counted.map_or(lit(true), |test| listed(test.is_true()))];
        for key in &input.order_by {
            operands.extend([listed(key.expr.clone()), lit(!key.asc), lit(key.nulls_first)]);
        }
        Ok(Typed::new(call("array_agg", operands), sql_type))
    }

    pub fn string_agg(&mut self, value: Typed, separator: Typed, input: &Input) -> Result<Typed> {
        let (value, separator) =
            (self.convert(value, SqlType::Text)?, self.convert(separator, SqlType::Text)?);
        let mut listed =
            |expr| Expr::Column(self.result_column(aggregates::named("array_agg"), vec![expr], input));
        let mut operands =
            vec![listed(value), if separator.as_literal().is_some() { separator } else { listed(separator) }];
        for key in &input.order_by {
            operands.extend([listed(key.expr.clone()), lit(!key.asc), lit(key.nulls_first)]);
        }
        Ok(Typed::new(call("string_agg", operands), SqlType::Text))
    }

    fn reduce(&mut self, name: &str, argument: Expr, result: SqlType, input: &Input) -> Typed {
        Typed::new(self.result_column(aggregates::named(name), vec![argument], input).into(), result)
    }

    fn result_column(&mut self, function: Arc<AggregateUDF>, args: Vec<Expr>, input: &Input) -> Column {
        let (name, filter) = (function.name().to_owned(), input.filter.clone().map(Box::new));
        let call = match &input.window {
            Some(window) => {
                // A window's `FILTER` is lost on the way to another member, but all of these skip NULLs.
                let args = match &input.filter {
                    Some(test) => args.into_iter().map(|value| only_when(test, value)).collect(),
                    None => args,
                };
                let params = WindowFunctionParams { args, ..window.clone() };
                Expr::from(WindowFunction { fun: function.into(), params })
            }
            None => Expr::AggregateFunction(AggregateFunction::new_udf(
                function,
                args,
                input.distinct,
                filter,
                Vec::new(),
                None,
            )),
        };
        self.column_for_call(call, &name)
    }

    /// The column that will hold an aggregate's or window function's result. Equal calls share one.
    pub fn column_for_call(&mut self, call: Expr, hint: &str) -> Column {
        let column = self.fresh(hint);
        let level = self.level();
        let calls =
            if matches!(call, Expr::WindowFunction(_)) { &mut level.windows } else { &mut level.aggregates };
        match calls.iter().find(|(earlier, _)| *earlier == call) {
            Some((_, earlier)) => earlier.clone(),
            None => {
                calls.push((call, column.clone()));
                column
            }
        }
    }
}

/// The calls under the names of their columns.
pub(super) fn named_calls(calls: Vec<(Expr, Column)>) -> Vec<Expr> {
    calls.into_iter().map(|(call, column)| plans::named(call, &column)).collect()
}

fn is_number(value: &Typed) -> bool {
    value.is_unknown() || category(value.sql_type) == Category::Number
}

fn only_when(test: &Expr, value: Expr) -> Expr {
    Expr::Case(Case::new(None, vec![(Box::new(test.clone()), Box::new(value))], None))
}
