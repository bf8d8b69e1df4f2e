//! Window functions and their frames.

use std::collections::HashSet;

use datafusion::common::{Column, ScalarValue};
use datafusion::functions_window::{cume_dist, lead_lag, nth_value, ntile, rank, row_number};
use datafusion::logical_expr::expr::{WindowFunction, WindowFunctionParams};
use datafusion::logical_expr::{
    Expr, LogicalPlan, SortExpr, WindowFrame, WindowFrameBound, WindowFrameUnits, lit,
};
use datafusion::sql::sqlparser::ast;
use kindred_catalog::{Result, SqlError, SqlState, SqlType};

use super::aggregates::{Input, is_aggregate, is_ordered_set, named_calls};
use super::binder::{Binder, Clause, Typed};
use super::calls::{Call, no_function, wrong_object};
use super::coercion::{Context, can_cast, sort_key};
use super::expressions::choose;
use super::frames::unbounded;
use super::{identifier, plans};

pub(super) fn is_window_function(name: &str) -> bool {
    matches!(name, "row_number" | "rank" | "dense_rank" | "percent_rank" | "cume_dist" | "ntile")
        || matches!(name, "lag" | "lead" | "first_value" | "last_value" | "nth_value")
}

pub(super) fn windowing_error(message: impl Into<String>) -> SqlError {
    SqlError::new(SqlState::WINDOWING_ERROR, message)
}

fn parameters(
    mut partition_by: Vec<Expr>,
    order_by: Vec<SortExpr>,
    window_frame: WindowFrame,
) -> WindowFunctionParams {
    let mut seen = HashSet::new();
    partition_by.retain(|key| key.as_literal().is_none() && seen.insert(key.clone()));
    WindowFunctionParams {
        args: Vec::new(),
        partition_by,
        order_by,
        window_frame,
        filter: None,
        null_treatment: None,
        distinct: false,
    }
}

/// A window with what it inherits from named ones filled in.
#[derive(Clone, Copy)]
pub(super) struct Window<'a> {
    partition_by: &'a [ast::Expr],
    order_by: &'a [ast::OrderByExpr],
    frame: Option<&'a ast::WindowFrame>,
}

impl<'a> Binder<'a> {
    /// Adds a column that numbers the rows of each partition from 1, as unsigned integers.
    pub fn number_rows(
        &mut self,
        plan: LogicalPlan,
        partition_by: Vec<Expr>,
        order_by: Vec<SortExpr>,
        number: &Column,
    ) -> Result<LogicalPlan> {
        let start = WindowFrameBound::Preceding(unbounded());
        let frame = WindowFrame::new_bounds(WindowFrameUnits::Rows, start, WindowFrameBound::CurrentRow);
        let params = parameters(partition_by, order_by, frame);
        let call = WindowFunction { fun: row_number::row_number_udwf().into(), params };
        self.add_windows(plan, vec![(call.into(), number.clone())])
    }

    /// Adds a column that ranks the rows from 1, as unsigned integers.
    pub fn rank_rows(
        &mut self,
        plan: LogicalPlan,
        order_by: Vec<SortExpr>,
        place: &Column,
    ) -> Result<LogicalPlan> {
        let frame = WindowFrame::new((!order_by.is_empty()).then_some(false));
        let call =
            WindowFunction { fun: rank::rank_udwf().into(), params: parameters(Vec::new(), order_by, frame) };
        self.add_windows(plan, vec![(call.into(), place.clone())])
    }

    /// Computes the calls, with one node for each partitioning and order.
    pub fn add_windows(
        &mut self,
        mut plan: LogicalPlan,
        mut calls: Vec<(Expr, Column)>,
    ) -> Result<LogicalPlan> {
        plan = self.compute_window_keys(plan, &mut calls)?;
        let arrangement = |call: &Expr| match call {
            Expr::WindowFunction(call) => {
                Some((call.params.partition_by.clone(), call.params.order_by.clone()))
            }
            _ => None,
        };
        while let Some(first) = calls.first().map(|(call, _)| arrangement(call)) {
            let together = calls.extract_if(.., |(call, _)| arrangement(call) == first).collect();
            plan = plans::window(plan, named_calls(together))?;
        }
        Ok(plan)
    }

    /// Makes every key a column. DataFusion computes a key both to sort and to find the bounds of
    /// a partition, and cannot plan one that is a function of another.
    fn compute_window_keys(
        &mut self,
        plan: LogicalPlan,
        calls: &mut [(Expr, Column)],
    ) -> Result<LogicalPlan> {
        let mut computed: Vec<(Expr, Column)> = Vec::new();
        for (call, _) in calls {
            let Expr::WindowFunction(call) = call else { continue };
            let WindowFunctionParams { partition_by, order_by, .. } = &mut call.params;
            let keys = partition_by.iter_mut().chain(order_by.iter_mut().map(|key| &mut key.expr));
            for key in keys.filter(|key| key.try_as_col().is_none()) {
                let position = computed.iter().position(|(expr, _)| expr == key).unwrap_or_else(|| {
                    computed.push((key.clone(), self.fresh("key")));
                    computed.len() - 1
                });
                *key = computed[position].1.clone().into();
            }
        }
        if computed.is_empty() {
            return Ok(plan);
        }
        let exprs = [plans::columns_of(&plan), named_calls(computed)].concat();
        plans::project(plan, exprs)
    }

    pub fn define_windows(&mut self, definitions: &'a [ast::NamedWindowDefinition]) -> Result<()> {
        for ast::NamedWindowDefinition(name, definition) in definitions {
            let window = match definition {
                ast::NamedWindowExpr::WindowSpec(spec) => self.resolve_window(spec)?,
                ast::NamedWindowExpr::NamedWindow(other) => {
                    return Err(super::parse::syntax_error_near(other));
                }
            };
            if self.named_window(name).is_ok() {
                return Err(windowing_error(format!("window \"{}\" is already defined", identifier(name))));
            }
            self.level().named_windows.push((identifier(name), window));
        }
        Ok(())
    }

    fn named_window(&mut self, name: &ast::Ident) -> Result<Window<'a>> {
        let name = identifier(name);
        let found = self.level().named_windows.iter().find(|(defined, _)| *defined == name);
        found.map(|(_, window)| *window).ok_or_else(|| {
            SqlError::new(SqlState::UNDEFINED_OBJECT, format!("window \"{name}\" does not exist"))
        })
    }

    fn resolve_window(&mut self, spec: &'a ast::WindowSpec) -> Result<Window<'a>> {
        let own = Window {
            partition_by: &spec.partition_by,
            order_by: &spec.order_by,
            frame: spec.window_frame.as_ref(),
        };
        let Some(name) = &spec.window_name else { return Ok(own) };
        let base = self.named_window(name)?;
        if !own.partition_by.is_empty()
            || base.frame.is_some()
            || !(own.order_by.is_empty() || base.order_by.is_empty())
        {
            return Err(windowing_error(format!(
                "cannot override the clauses of window \"{}\"",
                identifier(name)
            )));
        }
        Ok(Window {
            partition_by: base.partition_by,
            order_by: if own.order_by.is_empty() { base.order_by } else { own.order_by },
            ..own
        })
    }

    pub fn window_call(&mut self, name: &str, call: &Call<'a>, over: &'a ast::WindowType) -> Result<Typed> {
        match self.level().clause {
            Clause::Output => {}
            Clause::AggregateArgument => {
                let message = "aggregate function calls cannot contain window function calls";
                return Err(SqlError::new(SqlState::GROUPING_ERROR, message));
            }
            Clause::WindowArgument => return Err(windowing_error("window function calls cannot be nested")),
            Clause::Having => return Err(windowing_error("window functions are not allowed in HAVING")),
            Clause::Other(clause) => {
                return Err(windowing_error(format!("window functions are not allowed in {clause}")));
            }
        }
        if is_ordered_set(name)
            || call.distinct
            || !call.order_by.is_empty()
            || (call.filter.is_some() && !is_aggregate(name))
        {
            return Err(SqlError::unsupported(
                "DISTINCT, ORDER BY, WITHIN GROUP or FILTER in this window function",
            ));
        }
        let window = match over {
            ast::WindowType::WindowSpec(spec) => self.resolve_window(spec)?,
            ast::WindowType::NamedWindow(name) => self.named_window(name)?,
        };
        self.in_clause(Clause::WindowArgument, |binder| {
            let arguments = binder.expressions(call.arguments.iter().copied())?;
            let window = binder.window(window)?;
            if is_aggregate(name) {
                let filter = call.filter.map(|filter| binder.condition(filter, "FILTER")).transpose()?;
                binder.aggregate(name, call.star, arguments, &Input::of_window(filter, window))
            } else if is_window_function(name) {
                binder.window_function(name, arguments, window)
            } else {
                binder.function(name, arguments)?;
                Err(wrong_object(format!(
                    "OVER specified, but {name} is not a window function nor an aggregate function"
                )))
            }
        })
    }

    fn window_function(
        &mut self,
        name: &str,
        mut arguments: Vec<Typed>,
        window: WindowFunctionParams,
    ) -> Result<Typed> {
        let is_count = |value: &Typed| {
            value.is_unknown() || can_cast(value.sql_type, SqlType::Integer, Context::Implicit)
        };
        let mut args = Vec::new();
        let (function, result) = match (name, arguments.as_slice()) {
            ("row_number", []) => (row_number::row_number_udwf(), SqlType::BigInt),
            ("rank", []) => (rank::rank_udwf(), SqlType::BigInt),
            ("dense_rank", []) => (rank::dense_rank_udwf(), SqlType::BigInt),
            ("percent_rank", []) => (rank::percent_rank_udwf(), SqlType::Double),
            ("cume_dist", []) => (cume_dist::cume_dist_udwf(), SqlType::Double),
            ("ntile", [count]) if is_count(count) => {
                let Some(count) =
                    self.positive_count(name, arguments.remove(0), SqlState::INVALID_ARGUMENT_FOR_NTILE)?
                else {
                    return Ok(Typed::new(plans::null(SqlType::Integer), SqlType::Integer));
                };
                args.push(lit(count));
                (ntile::ntile_udwf(), SqlType::Integer)
            }
            ("first_value" | "last_value", [_]) | ("lag" | "lead", [_]) => {
                let value = self.settled(arguments.remove(0))?;
                args.push(value.expr);
                (value_function(name), value.sql_type)
            }
            ("nth_value" | "lag" | "lead", [_, count]) | ("lag" | "lead", [_, count, _])
                if is_count(count) =>
            {
                let (has_default, count) = (arguments.len() == 3, arguments.remove(1));
                let count = match name {
                    "nth_value" => {
                        self.positive_count(name, count, SqlState::INVALID_ARGUMENT_FOR_NTH_VALUE)?
                    }
                    _ => self.constant_count(count, SqlType::Integer, "an offset")?,
                };
                let (values, unified) = self.unify(name, arguments)?;
                let Some(count) = count else { return Ok(unified) };
                args = values;
                args.insert(1, lit(count));
                // DataFusion takes only a constant default, so ask separately whether there is a row.
                if let Some(default) = args.pop_if(|last| has_default && last.as_literal().is_none()) {
                    let mut shifted = |args| {
                        let params = WindowFunctionParams { args, ..window.clone() };
                        Expr::Column(self.column_for_call(
                            WindowFunction { fun: value_function(name).into(), params }.into(),
                            name,
                        ))
                    };
                    let is_beyond = shifted(vec![lit(true), lit(count)]).is_null();
                    return Ok(Typed::new(
                        choose(None, [(is_beyond, default)], shifted(args)),
                        unified.sql_type,
                    ));
                }
                (value_function(name), unified.sql_type)
            }
            _ => return Err(no_function(name, &arguments)),
        };
        let call = WindowFunction { fun: function.into(), params: WindowFunctionParams { args, ..window } };
        let column = Expr::Column(self.column_for_call(call.into(), name));
        let is_unsigned = matches!(name, "row_number" | "rank" | "dense_rank" | "ntile");
        Ok(Typed::new(if is_unsigned { plans::cast(column, result.arrow()) } else { column }, result))
    }

    fn positive_count(&mut self, function: &str, count: Typed, state: SqlState) -> Result<Option<i64>> {
        match self.constant_count(count, SqlType::Integer, &format!("an argument of {function}"))? {
            Some(..=0) => {
                Err(SqlError::new(state, format!("argument of {function} must be greater than zero")))
            }
            count => Ok(count),
        }
    }

    /// An integer that must be known before the query runs.
    pub fn constant_count(&mut self, count: Typed, sql_type: SqlType, what: &str) -> Result<Option<i64>> {
        let count = Typed::new(self.require(count, sql_type, what)?, sql_type);
        let count = self.convert(count, SqlType::BigInt)?;
        Ok(match self.constant(&count, what)? {
            ScalarValue::Int64(count) => count,
            _ => None,
        })
    }

    fn window(&mut self, window: Window<'a>) -> Result<WindowFunctionParams> {
        let partition_by = self.expressions(window.partition_by)?;
        let partition_by: Vec<_> =
            partition_by.into_iter().map(|key| sort_key(key.expr, key.sql_type)).collect();
        let keys = window.order_by.iter().map(|key| self.order_key(key)).collect::<Result<Vec<_>>>()?;
        let mut order_by = self.sort_exprs(&keys);
        order_by.retain(|key| key.expr.as_literal().is_none());
        let frame = self.frame(window.frame, &keys, &mut order_by)?;
        Ok(parameters(partition_by, order_by, frame))
    }
}

fn value_function(name: &str) -> std::sync::Arc<datafusion::logical_expr::WindowUDF> {
    match name {
        "lag" => lead_lag::lag_udwf(),
        "lead" => lead_lag::lead_udwf(),
        "first_value" => nth_value::first_value_udwf(),
        "last_value" => nth_value::last_value_udwf(),
        _ => nth_value::nth_value_udwf(),
    }
}
