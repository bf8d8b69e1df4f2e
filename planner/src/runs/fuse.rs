//! Turns scans, and as many of the steps above them as can follow runs, into run operators.
//!
//! ```text
//! Aggregate, final                      RunsExec
//!   Aggregate, partial                    (Aggregate
//!     HashJoin on id = buyer_id    =>       Join
//!       TableScan buyer                       Scan buyer
//!       TableScan trade                       Scan trade)
//! ```
//!
//! It must leave alone an outer join with a further condition: a merge of keys cannot tell which
//! rows that condition leaves unmatched. Such a join hashes one side instead, on the same member.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::datatypes::Schema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{JoinType, NullEquality, Result};
use datafusion::logical_expr::Operator as Op;
use datafusion::physical_expr::conjunction_opt;
use datafusion::physical_expr::expressions::BinaryExpr;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;

use super::aggregate::Aggregate;
use super::exec::{Pipeline, RunsExec};
use super::filter::Filter;
use super::formula::Formula;
use super::hashed::Hashed;
use super::join::{Join, Kind};
use super::lookup::Lookup;
use super::project::Project;
use super::scan::Scan;
use super::top::Top;
use crate::explain::{equalities, join_name};
use crate::expressions::{on_both_sides, renumbered};
use crate::key_columns::KeyColumns;
use crate::leaf::{Expr, Leaf, Plan};
use crate::placement::{partial_aggregate, uses_session};
use crate::subtotals::Subtotals;
use crate::table_scan::TableScan;

pub fn fuse(plan: Plan, threads: usize) -> Result<Plan> {
    let fused = plan.transform_up(|step| {
        if let Some(sort) = step.downcast_ref::<SortExec>()
            && let (Some(input), top @ Some(_)) = (fused(sort.input()), Top::of(sort))
        {
            let input = RunsExec::plan(Pipeline { top, ..input.clone() }, threads);
            return replace_children_if_necessary(step, vec![input]).map(Transformed::yes);
        }
        Ok(match pipeline(&step)? {
            Some(pipeline) => {
                Transformed::yes(RunsExec::plan(Pipeline { schema: step.schema(), ..pipeline }, threads))
            }
            None => Transformed::no(step),
        })
    })?;
    let in_part = |step: Plan| match step.downcast_ref().and_then(Subtotals::instead_of) {
        Some(subtotals) if !uses_session(&step)? => Ok(Transformed::yes(subtotals)),
        _ => Ok(Transformed::no(step)),
    };
    Ok(fused.data.transform_up(in_part)?.data)
}

fn fused(plan: &Plan) -> Option<&Pipeline> {
    RunsExec::of(plan).map(|exec| &exec.pipeline)
}

fn pipeline(step: &Plan) -> Result<Option<Pipeline>> {
    if uses_session(if partial_aggregate(step).is_some() { step.children()[0] } else { step })? {
        return Ok(None);
    }
    if let Some(scan) = TableScan::of(step) {
        return Ok(Some(Pipeline {
            root: Arc::new(Scan(scan.clone(), None)),
            schema: step.schema(),
            keys: scan.key_columns(),
            partitions: scan.partitions.as_slice().into(),
            view: scan.view,
            top: None,
            tables: Vec::new(),
            inputs: Vec::new(),
        }));
    }
    if let Some(filter) = step.downcast_ref::<FilterExec>().filter(|filter| filter.projection().is_none()) {
        return fused(filter.input()).map(|input| filtered(input.clone(), filter.predicate())).transpose();
    }
    if let Some(projection) = step.downcast_ref::<ProjectionExec>() {
        return fused(projection.input()).map(|input| projected(input, projection)).transpose();
    }
    if let Some(join) = step.downcast_ref::<HashJoinExec>()
        && let Some(right) = fused(join.right())
    {
        let merged = fused(join.left()).map(|left| joined(join, left, right)).transpose()?.flatten();
        return if merged.is_some() { Ok(merged) } else { looked_up(join, right) };
    }
    match partial_aggregate(step).and_then(|partial| Some((fused(partial.input())?, partial))) {
        Some((input, partial)) => grouped(input, partial),
        None => Ok(None),
    }
}

fn filtered(input: Pipeline, condition: &Expr) -> Result<Pipeline> {
    let source = input.root.narrowed(condition, &input.schema).unwrap_or(input.root);
    let root = Arc::new(Filter::new(source, condition, &input.schema)?);
    Ok(Pipeline { root, ..input })
}

fn projected(input: &Pipeline, projection: &ProjectionExec) -> Result<Pipeline> {
    let outputs = projection.expr().iter().map(|output| Formula::new(&output.expr, &input.schema));
    let (outputs, input_width) = (outputs.collect::<Result<_>>()?, input.schema.fields().len());
    let root = Arc::new(Project { input: input.root.clone(), input_width, outputs });
    Ok(Pipeline { root, keys: input.keys.projected(projection), ..input.clone() })
}

fn grouped(input: &Pipeline, partial: &AggregateExec) -> Result<Option<Pipeline>> {
    let is_ordered = partial.aggr_expr().iter().any(|aggregate| !aggregate.order_bys().is_empty());
    let Some(keys) = input.keys.grouped(partial).filter(|_| !is_ordered) else { return Ok(None) };
    let root = Arc::new(Aggregate::new(input.root.clone(), &input.keys, partial)?);
    Ok(Some(Pipeline { root, keys, ..input.clone() }))
}

fn joined(join: &HashJoinExec, left: &Pipeline, right: &Pipeline) -> Result<Option<Pipeline>> {
    let keys = [&left.keys, &right.keys];
    if !KeyColumns::colocated(join, keys) || left.partitions != right.partitions || join.contains_projection()
    {
        return Ok(None);
    }
    let (kind, is_flipped) = match join.join_type() {
        // The left side is the smaller, and only the second is ever collected.
        JoinType::Inner => (Kind::Inner, true),
        JoinType::Left => (Kind::Outer, false),
        JoinType::Right => (Kind::Outer, true),
        JoinType::LeftSemi => (Kind::Semi, false),
        JoinType::RightSemi => (Kind::Semi, true),
        JoinType::LeftAnti => (Kind::Anti, false),
        JoinType::RightAnti => (Kind::Anti, true),
        JoinType::Full | JoinType::LeftMark | JoinType::RightMark => {
            return looked_up_beside(join, left, right);
        }
    };
    let nulls_match = join.null_equality() == NullEquality::NullEqualsNull;
    let is_on_key = |pair: &&(Expr, Expr)| {
        (0..left.keys.part_count()).any(|part| KeyColumns::ties(join, keys, part, pair))
    };
    let (on_key, others): (Vec<_>, Vec<_>) = join.on().iter().partition(is_on_key);
    let residual = residual(join, &others, nulls_match, &left.schema)?;
    if residual.is_some() && kind != Kind::Inner {
        return looked_up_beside(join, left, right);
    }
    let sides = if is_flipped { [right, left] } else { [left, right] };
    let root = Arc::new(Join {
        kind,
        sides: sides.map(|side| side.root.clone()),
        schemas: sides.map(|side| side.schema.clone()),
        is_flipped,
        nulls_match,
        title: format!("{} on {}", join_name(*join.join_type()), equalities(on_key)),
    });
    let pipeline = Pipeline {
        root,
        schema: join.join_schema().clone(),
        keys: KeyColumns::after(join, &left.keys, &right.keys),
        ..left.clone().with_tables_of(right)
    };
    match residual {
        Some(condition) => filtered(pipeline, &condition).map(Some),
        None => Ok(Some(pipeline)),
    }
}

/// A hash join whose right side is `probe`, if each of its rows stems from one of that side's.
fn looked_up(join: &HashJoinExec, probe: &Pipeline) -> Result<Option<Pipeline>> {
    use JoinType::{Inner, Right, RightAnti, RightMark, RightSemi};
    static NEXT_TABLE: AtomicUsize = AtomicUsize::new(0);
    let follows_probe = matches!(join.join_type(), Inner | Right | RightSemi | RightAnti | RightMark);
    if !follows_probe || *join.partition_mode() != PartitionMode::CollectLeft {
        return Ok(None);
    }
    let id = NEXT_TABLE.fetch_add(1, Ordering::Relaxed);
    let Some(mut pipeline) = lookup(join, Hashed::Shared(id), probe)? else { return Ok(None) };
    pipeline.tables.push((id, hashed_keys(join)));
    pipeline.inputs.push(join.left().clone());
    Ok(Some(pipeline))
}

/// A semi, anti or mark join on the affinity, which a merge of keys cannot answer.
fn looked_up_beside(join: &HashJoinExec, left: &Pipeline, right: &Pipeline) -> Result<Option<Pipeline>> {
    use JoinType::{LeftAnti, LeftMark, LeftSemi, RightAnti, RightMark, RightSemi};
    match join.join_type() {
        RightSemi | RightAnti | RightMark => {}
        LeftSemi | LeftAnti | LeftMark => {
            let swapped = join.swap_inputs(PartitionMode::CollectLeft)?;
            return swapped.downcast_ref().map_or(Ok(None), |join| looked_up_beside(join, right, left));
        }
        _ => return Ok(None),
    }
    let hashed =
        Hashed::Beside { source: left.root.clone(), schema: left.schema.clone(), keys: hashed_keys(join) };
    Ok(lookup(join, hashed, right)?.map(|pipeline| pipeline.with_tables_of(left)))
}

fn hashed_keys(join: &HashJoinExec) -> Vec<Expr> {
    join.on().iter().map(|(key, _)| key.clone()).collect()
}

fn lookup(join: &HashJoinExec, hashed: Hashed, probe: &Pipeline) -> Result<Option<Pipeline>> {
    let (kind, schema) = (*join.join_type(), join.left().schema());
    // Equal floats can differ in their bits.
    let compares_plainly =
        |(left, right): &(Expr, Expr)| match (left.data_type(&schema), right.data_type(&probe.schema)) {
            (Ok(left), Ok(right)) => {
                left == right && !left.is_floating() && !left.is_nested() && !left.is_null()
            }
            _ => false,
        };
    if join.null_equality() == NullEquality::NullEqualsNull
        || join.contains_projection()
        || !join.on().iter().all(compares_plainly)
    {
        return Ok(None);
    }
    let (both, hashed_width) =
        (Schema::new([&schema.fields()[..], &probe.schema.fields()[..]].concat()), schema.fields().len());
    let filter = join.filter().map(|filter| Formula::new(&on_both_sides(filter, hashed_width)?, &both));
    let root = Arc::new(Lookup {
        input: probe.root.clone(),
        input_width: probe.schema.fields().len(),
        hashed,
        hashed_width,
        kind,
        keys: join.on().iter().map(|(_, key)| Formula::new(key, &probe.schema)).collect::<Result<_>>()?,
        filter: filter.transpose()?,
        title: format!("{} on {}", join_name(kind), equalities(join.on())),
    });
    Ok(Some(Pipeline {
        root,
        keys: KeyColumns::after(join, &KeyColumns::default(), &probe.keys),
        ..probe.clone()
    }))
}

/// What a join asks beyond equal keys, as a condition on both sides' columns together.
fn residual(
    join: &HashJoinExec,
    equalities: &[&(Expr, Expr)],
    nulls_match: bool,
    left: &Schema,
) -> Result<Option<Expr>> {
    let left_width = left.fields().len();
    let equal = if nulls_match { Op::IsNotDistinctFrom } else { Op::Eq };
    let mut terms: Vec<Expr> = Vec::new();
    for (left, right) in equalities {
        terms.push(Arc::new(BinaryExpr::new(
            left.clone(),
            equal,
            renumbered(right, |column| column + left_width)?,
        )));
    }
    if let Some(filter) = join.filter() {
        terms.push(on_both_sides(filter, left_width)?);
    }
    Ok(conjunction_opt(terms))
}
