//! Keeps an expression that can fail away from the rows that an earlier condition rules out.
//!
//! DataFusion computes both sides of `AND` and `OR` for a whole batch, and an aggregate's argument
//! before its `FILTER`. PostgreSQL stops early, and queries rely on that:
//!
//! ```text
//! Filter n <> 0 AND 10 / n > 1    =>    Filter 10 / n > 1
//!                                         Filter n <> 0
//! n = 0 OR 10 / n > 1             =>    CASE WHEN n = 0 THEN true ELSE 10 / n > 1 END
//! ```
//!
//! It must leave alone conditions that cannot fail: `CASE` is slower, and hides them from pruning.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{BinaryExpr, Case, Expr, Filter, LogicalPlan, Operator, binary_expr, lit};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use super::function::can_fail;

/// The largest condition that is repeated in order to tell NULL from false. Nested repeats double.
const REPEATED_NODES_MAX: usize = 64;

/// Joins conditions with `op`, in order, as a tree whose depth is logarithmic.
pub(crate) fn balanced(op: Operator, mut conditions: Vec<Expr>) -> Option<Expr> {
    if conditions.len() < 2 {
        return conditions.pop();
    }
    let later = conditions.split_off(conditions.len() / 2);
    Some(binary_expr(balanced(op, conditions)?, op, balanced(op, later)?))
}

#[derive(Debug)]
pub(super) struct GuardConditions;

impl OptimizerRule for GuardConditions {
    fn name(&self) -> &str {
        "guard_conditions"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        match plan {
            LogicalPlan::Filter(filter) if can_fail(&filter.predicate) => {
                let (risky, harmless): (Vec<_>, _) =
                    split_conjunction_owned(filter.predicate).into_iter().partition(can_fail);
                let mut plan = Arc::unwrap_or_clone(filter.input);
                for condition in balanced(Operator::And, harmless).into_iter().chain(risky) {
                    plan = LogicalPlan::Filter(Filter::try_new(guarded(condition, true)?, Arc::new(plan))?);
                }
                Ok(Transformed::yes(plan))
            }
            _ => plan.map_expressions(|expr| {
                Ok(if can_fail(&expr) {
                    Transformed::yes(guarded(expr, false)?)
                } else {
                    Transformed::no(expr)
                })
            }),
        }
    }
}

/// With `is_test`, the reader only asks whether the value is true, so NULL may become false.
pub(crate) fn guarded(expr: Expr, is_test: bool) -> Result<Expr> {
    match expr {
        Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::And | Operator::Or), right }) => {
            let (left, right) = (guarded(*left, is_test)?, guarded(*right, is_test)?);
            Ok(match (op, is_test) {
                _ if !can_fail(&right) => binary_expr(left, op, right),
                (Operator::And, true) => when(left, right, Some(lit(false))),
                (_, true) => when(left, lit(true), Some(right)),
                _ if !is_repeatable(&left)? => binary_expr(left, op, right),
                (Operator::And, _) => when(left.clone().is_false(), lit(false), Some(left.and(right))),
                _ => when(left.clone(), lit(true), Some(left.or(right))),
            })
        }
        Expr::Case(Case { expr: None, when_then_expr, else_expr }) => {
            let guard = |expr: Box<Expr>, is_test| guarded(*expr, is_test).map(Box::new);
            let branches = when_then_expr
                .into_iter()
                .map(|(test, then)| Ok((guard(test, true)?, guard(then, is_test)?)));
            let otherwise = else_expr.map(|otherwise| guard(otherwise, is_test)).transpose()?;
            Ok(Expr::Case(Case::new(None, branches.collect::<Result<_>>()?, otherwise)))
        }
        other => {
            let mut expr = other.map_children(|child| guarded(child, false).map(Transformed::yes))?.data;
            let (arguments, filter) = match &mut expr {
                Expr::AggregateFunction(call) => (&mut call.params.args, &call.params.filter),
                _ => return Ok(expr),
            };
            if let Some(filter) = filter.as_deref().filter(|filter| !filter.is_volatile()) {
                for argument in arguments.iter_mut().filter(|argument| can_fail(argument)) {
                    *argument = when(filter.clone(), std::mem::take(argument), None);
                }
            }
            Ok(expr)
        }
    }
}

fn when(test: Expr, then: Expr, otherwise: Option<Expr>) -> Expr {
    Expr::Case(Case::new(None, vec![(Box::new(test), Box::new(then))], otherwise.map(Box::new)))
}

fn is_repeatable(expr: &Expr) -> Result<bool> {
    let mut nodes = 0;
    expr.apply(|_| {
        nodes += 1;
        Ok(if nodes > REPEATED_NODES_MAX { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    })?;
    Ok(nodes <= REPEATED_NODES_MAX && !expr.is_volatile())
}
