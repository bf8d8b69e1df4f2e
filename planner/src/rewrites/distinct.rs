//! Turns `count(DISTINCT x)` into two groupings, so that no one member has to hold all values of `x`.
//!
//! ```text
//! Group by g: count(DISTINCT x), max(y)   =>   Group by g: count(x), max(m)
//!                                                Group by g, x: max(y) AS m
//! ```
//!
//! It must leave alone distinct counts of different values, and aggregates that cannot be taken in two steps.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{Column, DFSchema, Result};
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{Aggregate, Cast, Expr, ExprSchemable, LogicalPlan, Projection, lit};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use crate::semantics::aggregates::{named, sum_type};
use crate::semantics::function::call;

#[derive(Debug)]
pub struct GroupDistinctValues;

impl OptimizerRule for GroupDistinctValues {
    fn name(&self) -> &str {
        "group_distinct_values"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        let LogicalPlan::Aggregate(aggregate) = &plan else { return Ok(Transformed::no(plan)) };
        let calls = aggregate.aggr_expr.iter().map(as_call).collect::<Option<Vec<_>>>().unwrap_or_default();
        match counted_value(&calls, aggregate.input.schema()) {
            Some(value) => in_two_steps(aggregate, &calls, value, config).map(Transformed::yes),
            None => Ok(Transformed::no(plan)),
        }
    }
}

fn as_call(expr: &Expr) -> Option<&AggregateFunction> {
    match expr {
        Expr::Alias(alias) => as_call(&alias.expr),
        Expr::AggregateFunction(call) => Some(call),
        _ => None,
    }
}

/// The one value that the distinct calls count, if all the others can be taken in two steps.
fn counted_value<'a>(calls: &[&'a AggregateFunction], input: &DFSchema) -> Option<&'a Expr> {
    let value = calls.iter().find(|call| call.params.distinct)?.params.args.first()?;
    let suits = |call: &&AggregateFunction| {
        let (name, params) = (call.func.name(), &call.params);
        params.order_by.is_empty()
            && match params.distinct {
                true => name == "count" && params.filter.is_none() && params.args == [value.clone()],
                false => {
                    matches!(name, "count" | "sum" | "min" | "max" | "any_value" | "bool_and" | "bool_or")
                }
            }
    };
    let can_group = value.get_type(input).is_ok_and(|own| !own.is_nested() && own != DataType::Null);
    (can_group && !value.is_volatile() && value.any_column_refs() && calls.iter().all(suits)).then_some(value)
}

fn in_two_steps(
    aggregate: &Aggregate,
    calls: &[&AggregateFunction],
    value: &Expr,
    config: &dyn OptimizerConfig,
) -> Result<LogicalPlan> {
    let fresh = |name: &str| Column::new_unqualified(config.alias_generator().next(name));
    let alias = |expr: Expr, column: &Column| expr.alias_qualified(column.relation.clone(), &column.name);
    let outputs = aggregate.schema.columns();
    let (groups, results) = outputs.split_at(aggregate.group_expr.len());
    let groups: Vec<Expr> = groups.iter().cloned().map(Expr::Column).collect();

    let mut keys = aggregate.group_expr.clone();
    let counted = match keys.iter().position(|key| key.clone().unalias() == *value) {
        Some(position) => groups[position].clone(),
        None if value.try_as_col().is_some() => {
            keys.push(value.clone());
            value.clone()
        }
        None => {
            let column = fresh("value");
            keys.push(alias(value.clone(), &column));
            column.into()
        }
    };
    let (mut first, mut second, mut finished) = (Vec::new(), Vec::new(), groups.clone());
    for (position, (&function, result)) in calls.iter().zip(results).enumerate() {
        if function.params.distinct {
            second.push(alias(named("count").call(vec![counted.clone()]), result));
            finished.push(result.clone().into());
            continue;
        }
        let (part, whole, name) = (fresh(function.func.name()), fresh("total"), function.func.name());
        first.push(alias(Expr::AggregateFunction(function.clone()), &part));
        second.push(alias(named(if name == "count" { "sum" } else { name }).call(vec![part.into()]), &whole));
        let wanted = aggregate.schema.field(groups.len() + position).data_type();
        let mut whole = Expr::Column(whole);
        if matches!(name, "count" | "sum") && sum_type(wanted) != *wanted {
            whole = Expr::Cast(Cast::new(Box::new(whole), wanted.clone()));
        }
        finished.push(alias(
            if name == "count" { call("coalesce", vec![whole, lit(0_i64)]) } else { whole },
            result,
        ));
    }
    let first = LogicalPlan::Aggregate(Aggregate::try_new(aggregate.input.clone(), keys, first)?);
    let second = LogicalPlan::Aggregate(Aggregate::try_new(Arc::new(first), groups, second)?);
    Projection::try_new(finished, Arc::new(second)).map(LogicalPlan::Projection)
}
