//! Pulls out of an `OR` the conditions that all its arms share, so that they can join or prune.
//!
//! ```text
//! (a.k = b.k AND a.x = 1) OR (a.k = b.k AND b.y = 2)   =>   a.k = b.k AND (a.x = 1 OR b.y = 2)
//! ```
//!
//! It must leave alone `random() < 0.5`, which each arm draws for itself.

use std::collections::HashSet;

use datafusion::common::Result;
use datafusion::common::tree_node::Transformed;
use datafusion::logical_expr::utils::{split_binary, split_conjunction};
use datafusion::logical_expr::{Expr, LogicalPlan, Operator};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use crate::semantics::guards::balanced;

#[derive(Debug)]
pub struct FactorDisjunctions;

impl OptimizerRule for FactorDisjunctions {
    fn name(&self) -> &str {
        "factor_disjunctions"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(&self, mut plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        let condition = match &mut plan {
            LogicalPlan::Filter(filter) => Some(&mut filter.predicate),
            LogicalPlan::Join(join) => join.filter.as_mut(),
            _ => None,
        };
        let changed =
            condition.and_then(|condition| factored(condition).map(|factored| *condition = factored));
        Ok(Transformed::new_transformed(plan, changed.is_some()))
    }
}

/// `None` if nothing can be pulled out.
fn factored(condition: &Expr) -> Option<Expr> {
    let terms = split_conjunction(condition);
    let factors: Vec<_> = terms.iter().map(|term| factors(term)).collect();
    factors.iter().any(Option::is_some).then_some(())?;
    let all = factors
        .into_iter()
        .zip(terms)
        .flat_map(|(factors, term)| factors.unwrap_or_else(|| vec![term.clone()]));
    balanced(Operator::And, all.collect())
}

fn factors(term: &Expr) -> Option<Vec<Expr>> {
    let arms: Vec<Vec<&Expr>> = split_binary(term, Operator::Or).into_iter().map(split_conjunction).collect();
    let (first, others) = arms.split_first().filter(|(_, others)| !others.is_empty())?;
    let mut shared: Vec<&Expr> = first.iter().copied().filter(|term| !term.is_volatile()).collect();
    for arm in others {
        let arm: HashSet<&Expr> = arm.iter().copied().collect();
        shared.retain(|term| arm.contains(term));
    }
    let is_shared: HashSet<&Expr> = shared.iter().copied().collect();
    let rest = |arm: &Vec<&Expr>| {
        balanced(
            Operator::And,
            arm.iter().copied().filter(|term| !is_shared.contains(term)).cloned().collect(),
        )
    };
    shared.first()?;
    // An arm with nothing left is true, and so is the whole.
    let rest = arms.iter().map(rest).collect::<Option<_>>().and_then(|arms| balanced(Operator::Or, arms));
    Some(shared.into_iter().cloned().chain(rest).collect())
}
