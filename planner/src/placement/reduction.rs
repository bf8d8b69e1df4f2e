//! Keeps a grouped subquery from working on groups that its join would drop.
//!
//! ```text
//! Join on part.id = t.part_id              Join on part.id = t.part_id
//!   Filter (Scan part)              =>       Filter (Scan part)
//!   Group by part_id (Scan trade) t          Group by part_id
//!                                              Semi join on part_id (Scan trade, Filter (Scan part))
//! ```
//!
//! It must leave alone a relation that could give other rows when read twice, such as one with a `LIMIT`.

use std::sync::Arc;

use datafusion::common::tree_node::TreeNode;
use datafusion::common::{JoinType, NullEquality, Result};
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode};
use datafusion::physical_plan::projection::ProjectionExec;

use super::{Traits, partial_aggregate};
use crate::expressions::{as_column, column};
use crate::join_order::{Graph, Term};
use crate::leaf::{Leaf, Plan};
use crate::statistics::Estimate;
use crate::table_scan::TableScan;

/// A relation is worth reading twice if it has at most this share of its table's keys.
const KEY_SHARE_MAX: f64 = 0.1;
/// A table this small is grouped sooner than a further join could be planned.
const GROUPED_ROWS_MIN: usize = 5000;

/// Whether `plan` only filters one table, and perhaps drops repeated rows.
pub fn can_reduce(plan: &Plan) -> Result<bool> {
    let is_other = |step: &Plan| {
        let is_distinct =
            step.downcast_ref::<AggregateExec>().is_some_and(|groups| groups.aggr_expr().is_empty());
        let is_known = is_distinct
            || step.is::<FilterExec>()
            || step.is::<ProjectionExec>()
            || TableScan::of(step).is_some();
        Ok(!is_known || !Traits::of(step)?.is_plain())
    };
    Ok(!plan.exists(is_other)?)
}

/// The plan of one of a graph's relations, made cheaper if it can be by one of the `reducers`.
/// That has an estimate for each relation that `can_reduce`.
pub fn reduced(graph: &Graph, relation: usize, reducers: &[Option<&Estimate>]) -> Result<Plan> {
    let own = &graph.relations[relation];
    let local = |term: &Term| {
        let relation = term.reads.checked_ilog2()? as usize;
        let columns = &graph.relations[relation].columns;
        Some((relation, as_column(&term.expr).filter(|at| columns.contains(at))? - columns.start))
    };
    // Each column of its own, with a term that equals it wherever one of its rows matters.
    let mut tied: Vec<(&Term, &Term)> = match &own.attachment {
        Some(attached)
            if attached.kind == JoinType::Full || attached.nulls == NullEquality::NullEqualsNull =>
        {
            Vec::new()
        }
        Some(attached) => attached.keys.iter().map(|[kept, own]| (own, kept)).collect(),
        None => graph
            .classes
            .iter()
            .flatten()
            .filter(|term| term.reads == 1 << relation)
            .map(|term| (term, term))
            .collect(),
    };
    for at in 0..tied.len() {
        let (own, term) = tied[at];
        let class =
            graph.classes.iter().filter(|class| class.iter().any(|member| member.expr.eq(&term.expr)));
        let semi_joined = graph.relations.iter().filter_map(|other| other.attachment.as_ref());
        let semi_joined = semi_joined
            .filter(|attached| attached.kind == JoinType::LeftSemi)
            .flat_map(|attached| &attached.keys);
        let partners = semi_joined.filter(|[kept, _]| kept.expr.eq(&term.expr)).map(|[_, partner]| partner);
        tied.extend(class.flatten().chain(partners).map(|other| (own, other)));
    }
    let options = tied.into_iter().filter_map(|(own, other)| {
        let ((_, own), (other, key)) = (local(own)?, local(other)?);
        let estimate = reducers[other]?;
        let share = estimate.rows / estimate.columns[key].source_rows;
        (share <= KEY_SHARE_MAX).then_some((share, own, other, key))
    });
    let Some((_, own_key, other, key)) = options.min_by(|a, b| a.0.total_cmp(&b.0)) else {
        return Ok(own.plan.clone());
    };
    Ok(under_grouping(&own.plan, own_key, (&graph.relations[other].plan, key))?
        .unwrap_or_else(|| own.plan.clone()))
}

/// `plan`, without the groups whose value in column `own_key` is not in that column of the reducer.
fn under_grouping(plan: &Plan, own_key: usize, reducer: (&Plan, usize)) -> Result<Option<Plan>> {
    let over = |step: &Plan, input: Plan| replace_children_if_necessary(step.clone(), vec![input]);
    if let Some(partial) = partial_aggregate(plan).filter(|partial| partial.group_expr().is_single()) {
        let is_large =
            |step: &Plan| Ok(TableScan::of(step).is_some_and(|scan| scan.estimated_rows >= GROUPED_ROWS_MIN));
        let Some((key, _)) =
            partial.group_expr().expr().get(own_key).filter(|(key, _)| as_column(key).is_some())
        else {
            return Ok(None);
        };
        if !partial.input().exists(is_large)? {
            return Ok(None);
        }
        let (input, on) =
            (partial.input().clone(), vec![(key.clone(), column(&reducer.0.schema(), reducer.1))]);
        let (kind, mode, nulls) =
            (JoinType::LeftSemi, PartitionMode::CollectLeft, NullEquality::NullEqualsNothing);
        let join =
            HashJoinExec::try_new(input, reducer.0.clone(), on, None, &kind, None, mode, nulls, false)?;
        return over(plan, over(plan.children()[0], Arc::new(join))?).map(Some);
    }
    let below = match plan.downcast_ref::<ProjectionExec>() {
        Some(projection) => as_column(&projection.expr()[own_key].expr),
        None => plan.is::<FilterExec>().then_some(own_key),
    };
    let input = below.map(|key| under_grouping(plan.children()[0], key, reducer)).transpose()?.flatten();
    input.map(|input| over(plan, input)).transpose()
}
