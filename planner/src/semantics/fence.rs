//! A step that keeps expressions that can fail away from the rows that are dropped below it.
//!
//! It is a limit with no bounds, which no rule moves a filter past. Once filters have settled it goes.
//!
//! ```text
//! Filter id = 7 AND 1 / pay > 0         Filter 1 / pay > 0
//!   Fence                        =>       Fence
//!     Filter tenant = 3                     Filter id = 7 AND tenant = 3
//! ```

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{Expr, Filter, Limit, LogicalPlan, Operator, lit};
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};

use super::function::can_fail;
use super::guards::balanced;

pub(crate) fn fence(plan: LogicalPlan) -> LogicalPlan {
    match plan {
        LogicalPlan::Limit(_) => plan,
        _ => LogicalPlan::Limit(Limit { skip: None, fetch: None, input: Arc::new(plan) }),
    }
}

/// What lies below `plan`, if it is a fence.
pub(crate) fn fenced(plan: &LogicalPlan) -> Option<&LogicalPlan> {
    if let LogicalPlan::Limit(Limit { skip: None, fetch: None, input }) = plan { Some(input) } else { None }
}

/// Moves the harmless conditions of the filters at the top of `plan` below the fence under them.
pub(super) fn let_harmless_through(mut plan: &LogicalPlan) -> Result<LogicalPlan> {
    let mut conditions = Vec::new();
    while let LogicalPlan::Filter(filter) = plan {
        conditions.splice(0..0, split_conjunction_owned(filter.predicate.clone()));
        plan = &filter.input;
    }
    let filtered = |input, terms| match balanced(Operator::And, terms) {
        Some(condition) => Filter::try_new(condition, Arc::new(input)).map(LogicalPlan::Filter),
        None => Ok(input),
    };
    let (kept, harmless) =
        conditions.into_iter().partition(|term: &Expr| can_fail(term) || term.is_volatile());
    filtered(fence(filtered(fenced(plan).unwrap_or(plan).clone(), harmless)?), kept)
}

/// Must come after every rule that moves or merges filters.
#[derive(Debug)]
pub(super) struct LiftFences;

impl OptimizerRule for LiftFences {
    fn name(&self) -> &str {
        "lift_fences"
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        if !plan.exists(|step| Ok(fenced(step).is_some()))? {
            return Ok(Transformed::no(plan));
        }
        let is_join = |step: &LogicalPlan| matches!(step, LogicalPlan::Join(_));
        let has_risky_join =
            plan.exists(|step| Ok(is_join(step) && step.expressions().iter().any(can_fail)))?;
        plan.transform_up(|step| match fenced(&step) {
            // Joins are put in order later, but never across a filter.
            Some(below) if has_risky_join && below.exists(|step| Ok(is_join(step)))? => {
                Filter::try_new(lit(true), Arc::new(below.clone()))
                    .map(LogicalPlan::Filter)
                    .map(Transformed::yes)
            }
            Some(below) => Ok(Transformed::yes(below.clone())),
            None => Ok(Transformed::no(step)),
        })
    }
}
