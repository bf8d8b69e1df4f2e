//! DataFusion's rule for moving filters towards the scans, kept from two moves that change answers.
//!
//! It moves any condition that reads no column below any step. But an aggregate without `GROUP BY`
//! gives a row even for no input, and `random() < 0.5` must be drawn once for each row that it tests.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::Transformed;
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{Expr, Filter, LogicalPlan, Operator};
use datafusion::optimizer::push_down_filter::PushDownFilter;
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use super::guards::balanced;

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
        if matches!(below, LogicalPlan::Aggregate(aggregate) if aggregate.group_expr.is_empty()) {
            return Ok(Transformed::no(plan));
        }
        match plan {
            // The steady conditions go into a filter of their own, which the next visit moves on.
            LogicalPlan::Filter(filter) if is_volatile => {
                let (volatile, steady) = split_conjunction_owned(filter.predicate).into_iter().partition(Expr::is_volatile);
                let mut plan = Arc::unwrap_or_clone(filter.input);
                for condition in [steady, volatile].into_iter().filter_map(|terms| balanced(Operator::And, terms)) {
                    plan = LogicalPlan::Filter(Filter::try_new(condition, Arc::new(plan))?);
                }
                Ok(Transformed::yes(plan))
            }
            _ => PushDownFilter::new().rewrite(plan, config),
        }
    }
}
