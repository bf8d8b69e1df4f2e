//! DataFusion's rules that carry filters towards the scans, kept from moves that change answers or
//! take exponential time.
//!
//! They move any condition that reads no column below any step. But an aggregate without `GROUP BY`
//! gives a row even for no input, and `random() < 0.5` must be drawn once for each row that it tests.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, HashMap, Result};
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{Expr, Filter, LogicalPlan, Operator};
use datafusion::optimizer::eliminate_outer_join::EliminateOuterJoin;
use datafusion::optimizer::push_down_filter::PushDownFilter;
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use super::fence::{fenced, let_harmless_through};
use super::guards::balanced;

/// A condition takes a copy of each expression that it moves past, so its size can double at every step.
const GROWTH_MAX: usize = 500;

#[derive(Debug)]
pub(super) struct PushDownSafeFilters;

impl OptimizerRule for PushDownSafeFilters {
    fn name(&self) -> &str {
        "push_down_safe_filters"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::TopDown)
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        let (mut below, mut is_volatile) = (&plan, false);
        while let LogicalPlan::Filter(filter) = below {
            is_volatile |= filter.predicate.is_volatile();
            below = &filter.input;
        }
        if matches!(plan, LogicalPlan::Filter(_)) && fenced(below).is_some() {
            return let_harmless_through(&plan).map(Transformed::yes);
        }
        let must_stay = match below {
            LogicalPlan::Aggregate(aggregate) => {
                aggregate.group_expr.is_empty()
                    || growth(&plan, &aggregate.schema, &aggregate.group_expr) > GROWTH_MAX
            }
            LogicalPlan::Projection(projection) => {
                growth(&plan, &projection.schema, &projection.expr) > GROWTH_MAX
            }
            _ => false,
        };
        if must_stay {
            return Ok(Transformed::no(plan));
        }
        match plan {
            // The steady conditions go into a filter of their own, which the next visit moves on.
            LogicalPlan::Filter(filter) if is_volatile => {
                let (volatile, steady) =
                    split_conjunction_owned(filter.predicate).into_iter().partition(Expr::is_volatile);
                let mut plan = Arc::unwrap_or_clone(filter.input);
                for condition in
                    [steady, volatile].into_iter().filter_map(|terms| balanced(Operator::And, terms))
                {
                    plan = LogicalPlan::Filter(Filter::try_new(condition, Arc::new(plan))?);
                }
                Ok(Transformed::yes(plan))
            }
            _ => PushDownFilter::new().rewrite(plan, config),
        }
    }
}

/// Makes an outer join inner where a filter above it drops the padded rows anyway.
#[derive(Debug)]
pub(super) struct NarrowOuterJoins;

impl OptimizerRule for NarrowOuterJoins {
    fn name(&self) -> &str {
        "narrow_outer_joins"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::TopDown)
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        let LogicalPlan::Filter(filter) = &plan else { return Ok(Transformed::no(plan)) };
        // The rule writes the condition out in terms of the join's columns.
        let (mut below, mut factor) = (&*filter.input, 1_usize);
        while let LogicalPlan::Projection(projection) = below {
            factor = factor.saturating_mul(projection.expr.iter().map(operand_count).fold(1, usize::max));
            below = &projection.input;
        }
        if factor > GROWTH_MAX {
            Ok(Transformed::no(plan))
        } else {
            EliminateOuterJoin::new().rewrite(plan, config)
        }
    }
}

/// How many nodes an expression has below its root.
fn operand_count(expr: &Expr) -> usize {
    let mut nodes = 0;
    let _ = expr.apply(|node| {
        nodes += usize::from(!matches!(node, Expr::Alias(_)));
        Ok(TreeNodeRecursion::Continue)
    });
    nodes - 1
}

/// How many nodes the filters at the top of `plan` gain if `exprs` replace the leading columns of `schema`.
fn growth(mut plan: &LogicalPlan, schema: &DFSchema, exprs: &[Expr]) -> usize {
    let mut uses = HashMap::new();
    while let LogicalPlan::Filter(filter) = plan {
        filter.predicate.add_column_ref_counts(&mut uses);
        plan = &filter.input;
    }
    let gain =
        |(column, count)| Some(operand_count(exprs.get(schema.maybe_index_of_column(column)?)?) * count);
    uses.into_iter().filter_map(gain).sum()
}
