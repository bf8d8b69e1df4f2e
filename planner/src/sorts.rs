//! Puts back a sort that DataFusion has moved below a union and can then no longer see.
//!
//! Each branch sorts only by the keys that vary in it. Where the branches differ in that, the union
//! claims no order, and the step above it would be refused.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::sorts::sort::SortExec;

use crate::leaf::Plan;

#[derive(Debug)]
pub struct RestoreSorts;

impl PhysicalOptimizerRule for RestoreSorts {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        plan.transform_up(restore).data()
    }

    fn name(&self) -> &str {
        "restore_sorts"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn restore(step: Plan) -> Result<Transformed<Plan>> {
    let (mut inputs, mut has_changed) = (Vec::new(), false);
    for (input, needed) in step.children().into_iter().zip(step.required_input_ordering()) {
        inputs.push(match needed.map(|needed| needed.into_single()) {
            Some(order) if !input.equivalence_properties().ordering_satisfy_requirement(order.clone())? => {
                has_changed = true;
                Arc::new(SortExec::new(order.into(), input.clone()).with_preserve_partitioning(true))
            }
            _ => input.clone(),
        });
    }
    Ok(if has_changed {
        Transformed::yes(replace_children_if_necessary(step, inputs)?)
    } else {
        Transformed::no(step)
    })
}
