//! Decides where each step of a plan runs, from the leaves up.
//!
//! Steps stay with the rows for as long as every partition can answer for itself. Under a join, a
//! grouping or a window that cannot, rows move between the members. Only a step that needs all rows
//! together gets a gather below it, and as much of its work as possible moves under the gather:
//!
//! ```text
//! Sort, first 10                     Sort, first 10                  (coordinator)
//!   Group by buyer_id        =>        Gather
//!     Scan trade                         Sort, first 10              (each member)
//!                                          Group by buyer_id
//!                                            Scan trade
//! ```
//!
//! It must not run `buyer LEFT JOIN trade` on each member's own copy when `buyer` is replicated: each
//! would report as unmatched the buyers whose trades lie on the others.

mod joins;
mod pruning;
mod reduction;
mod shares;
mod stages;

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{JoinType, Result};
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::scalar_subquery::ScalarSubqueryExpr;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::{CrossJoinExec, HashJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::unnest::UnnestExec;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use kindred_catalog::{PartitionId, Placement};

pub use self::pruning::fixed_values;
use self::stages::Sent;
use crate::exchange::{Reason, Route};
use crate::expressions::column;
use crate::host::{Host, Layout};
use crate::join_order::{Graph, STAGE_ROWS};
use crate::key_columns::KeyColumns;
use crate::leaf::{Expr, Leaf, Plan};
use crate::sql::{is_catalog_function, is_session_function};
use crate::statistics::{Estimate, Samples};
use crate::table_scan::TableScan;

/// The coordinator merges this many groups sooner than the members could exchange them.
const GATHERED_GROUPS_MAX: f64 = 4.0 * STAGE_ROWS;

#[derive(Clone)]
enum Place {
    /// Any member can compute all the rows, and all get the same ones.
    Replicated,
    /// Each row comes from one partition, and only these partitions have any.
    Partitioned {
        keys: KeyColumns,
        partitions: BTreeSet<PartitionId>,
    },
    Coordinator,
}

#[derive(Clone)]
struct Placed {
    plan: Plan,
    place: Place,
    estimate: Estimate,
}

impl Placed {
    /// With `step` on top, which stays with the rows and leaves their key columns where they are.
    fn under(self, step: &Plan) -> Result<Self> {
        Ok(Self { plan: replace_children_if_necessary(step.clone(), vec![self.plan])?, ..self })
    }

    /// Whether it has so many rows, and on so many members, that they had better stay spread out.
    fn is_worth_spreading(&self, rows_min: f64, rows: f64, layout: &dyn Layout) -> bool {
        matches!(&self.place, Place::Partitioned { partitions, .. } if partitions.len() > 1)
            && layout.member_count() > 1
            && rows > rows_min
    }
}

struct Placer<'a> {
    layout: &'a dyn Layout,
    host: &'a dyn Host,
    /// `None` if the plan leaves no choice that an estimate could settle.
    samples: Option<&'a Samples>,
    /// By feed number, the rows that members send each other. A gather takes those that it runs.
    sent: Vec<Option<Sent>>,
}

pub fn place(plan: Plan, layout: &dyn Layout, host: &dyn Host, samples: &Samples) -> Result<Plan> {
    let may_move = |step: &Plan| {
        step.is::<UnionExec>() || partial_aggregate(step).is_some() || window_keys(step).is_some()
    };
    let has_choice =
        |step: &Plan| Ok(join_type(step).is_some() || layout.member_count() > 1 && may_move(step));
    let samples = plan.exists(has_choice)?.then_some(samples);
    let mut placer = Placer { layout, host, samples, sent: Vec::new() };
    let placed = placer.visit(&plan)?;
    placer.gather(placed, Reason::Result)
}

impl Placer<'_> {
    fn all_partitions(&self) -> BTreeSet<PartitionId> {
        (0..self.layout.partition_count()).map(PartitionId).collect()
    }

    fn visit(&mut self, plan: &Plan) -> Result<Placed> {
        if let Some(scan) = TableScan::of(plan) {
            let place = match scan.table.placement {
                Placement::Replicated => Place::Replicated,
                _ => Place::Partitioned { keys: scan.key_columns(), partitions: self.all_partitions() },
            };
            let estimate = match self.samples {
                Some(samples) => Estimate::of_scan(&samples.of(scan, self.host, self.layout), &scan.columns),
                None => Estimate::of_step(plan, &[], false),
            };
            return Ok(Placed { plan: plan.clone(), place, estimate });
        }
        if let Some(partial) = partial_aggregate(plan) {
            return self.aggregate(plan, partial);
        }
        if let Some(graph) = Graph::of(plan)? {
            return self.joins(&graph, &plan.schema());
        }
        if let Some(limit) = plan.downcast_ref::<LocalLimitExec>() {
            // The limit on all streams together lies just above it.
            return self.visit(limit.input());
        }
        let inputs = plan.children().into_iter().map(|input| self.visit(input)).collect::<Result<_>>()?;
        self.step(plan, inputs)
    }

    /// Any step but a scan, an aggregate or a join that is free to move.
    fn step(&mut self, plan: &Plan, mut inputs: Vec<Placed>) -> Result<Placed> {
        let traits = Traits::of(plan)?;
        let estimates: Vec<_> = inputs.iter().map(|input| &input.estimate).collect();
        let estimate = Estimate::of_step(plan, &estimates, traits.is_plain());
        let place = if plan.is::<UnionExec>() {
            self.union(&mut inputs)?
        } else if let [input] = inputs.as_mut_slice() {
            self.beside(plan, input, traits)?
        } else {
            None
        };
        let (inputs, place) = match place.filter(|place| traits.allow(place)) {
            Some(place) => (inputs.into_iter().map(|input| input.plan).collect(), place),
            None => (self.gather_for(plan, inputs, traits)?, Place::Coordinator),
        };
        Ok(Placed { plan: replace_children_if_necessary(plan.clone(), inputs)?, place, estimate })
    }

    /// Where the rows of `plan` lie if it runs on the members; `None` if it cannot. A window's input may move.
    fn beside(&mut self, plan: &Plan, input: &mut Placed, traits: Traits) -> Result<Option<Place>> {
        let (mut keys, mut partitions) = match input.place.clone() {
            Place::Partitioned { keys, partitions } => (keys, partitions),
            Place::Replicated
                if plan.is::<FilterExec>() || plan.is::<ProjectionExec>() || plan.is::<UnnestExec>() =>
            {
                return Ok(Some(Place::Replicated));
            }
            _ => return Ok(None),
        };
        if let Some(filter) = plan.downcast_ref::<FilterExec>() {
            if let Some(possible) = pruning::possible(filter, &keys, self.layout.partition_count())? {
                partitions = &partitions & &possible;
            }
        } else if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
            keys = keys.projected(projection);
        } else if let Some(unnest) = plan.downcast_ref::<UnnestExec>() {
            let is_list =
                |at| unnest.list_column_indices().iter().any(|list| list.index_in_input_schema == at);
            let keeps_positions = plan.schema().fields().len() == input.plan.schema().fields().len();
            keys = keys.renumbered(|at| (keeps_positions && !is_list(at)).then_some(at));
        } else if let Some(exprs) = window_keys(plan) {
            if !keys.covered_by(&exprs, &input.plan.schema()) {
                let is_worth_it = traits.is_plain()
                    && input.is_worth_spreading(STAGE_ROWS, input.estimate.rows, self.layout);
                return Ok((is_worth_it && self.regroup(input, &exprs, Reason::Windows)?)
                    .then(|| input.place.clone()));
            }
        } else {
            return Ok(None);
        }
        Ok(Some(Place::Partitioned { keys, partitions }))
    }

    /// Branches that lie elsewhere are sent out to join large ones on the members.
    fn union(&mut self, inputs: &mut [Placed]) -> Result<Option<Place>> {
        if inputs.iter().all(|input| matches!(input.place, Place::Replicated)) {
            return Ok(Some(Place::Replicated));
        }
        let (mut shared, mut all, mut rows) = (None::<KeyColumns>, BTreeSet::new(), [0.0; 2]);
        for input in inputs.iter() {
            let Place::Partitioned { keys, partitions } = &input.place else {
                rows[1] += input.estimate.rows;
                continue;
            };
            shared = Some(shared.map_or_else(|| keys.clone(), |shared| shared.shared_with(keys)));
            all.extend(partitions);
            rows[0] += input.estimate.rows;
        }
        let [spread_rows, other_rows] = rows;
        if other_rows > 0.0 {
            if spread_rows < other_rows + GATHERED_GROUPS_MAX
                || all.len() < 2
                || self.layout.member_count() == 1
            {
                return Ok(None);
            }
            for input in inputs.iter_mut().filter(|input| !matches!(input.place, Place::Partitioned { .. })) {
                input.plan = self.send(input.clone(), Route::Deal, Reason::Union)?;
            }
            shared = None;
        }
        Ok(Some(Place::Partitioned { keys: shared.unwrap_or_default(), partitions: all }))
    }

    fn aggregate(&mut self, last: &Plan, partial: &AggregateExec) -> Result<Placed> {
        let (first, groups) = (last.children()[0], partial.group_expr().input_exprs());
        let traits = Traits::of(first)?;
        let mut input = self.visit(partial.input())?;
        let estimate = input.estimate.grouped(&groups, last.schema().fields().len());
        let may_move = partial.group_expr().is_single() && traits.is_plain();
        // The state of such an aggregate holds its group's rows, so there is nothing to save.
        let needs_rows = partial.aggr_expr().iter().any(|aggregate| !aggregate.order_bys().is_empty());
        let is_together = |place: &Place| matches!(place, Place::Partitioned { keys, .. } if keys.grouped(partial).is_some());
        if may_move
            && (needs_rows || partial.aggr_expr().iter().any(|aggregate| aggregate.is_distinct()))
            && !is_together(&input.place)
            && input.is_worth_spreading(GATHERED_GROUPS_MAX, input.estimate.rows, self.layout)
            && (needs_rows || estimate.rows > GATHERED_GROUPS_MAX)
        {
            self.regroup(&mut input, &groups, Reason::Groups)?;
        }
        let place = match &input.place {
            Place::Partitioned { keys, partitions } => {
                keys.grouped(partial).map(|keys| Place::Partitioned { keys, partitions: partitions.clone() })
            }
            // A float sum depends on the order of rows, which differs between members.
            Place::Replicated => partial.aggr_expr().is_empty().then_some(Place::Replicated),
            Place::Coordinator => None,
        };
        if let Some(place) = place.filter(|place| traits.allow(place)) {
            return Ok(Placed { place, estimate, ..input.under(first)?.under(last)? });
        }
        if needs_rows || traits.needs_coordinator {
            return Ok(Placed { estimate, ..self.gathered(input, Reason::Step)?.under(first)?.under(last)? });
        }
        let schema = first.schema();
        let estimated = input.estimate.grouped(&groups, schema.fields().len());
        let mut states = Placed { estimate: estimated, ..input.under(first)? };
        let groups: Vec<Expr> = (0..groups.len()).map(|at| column(&schema, at)).collect();
        let is_worth_it =
            may_move && states.is_worth_spreading(GATHERED_GROUPS_MAX, estimate.rows, self.layout);
        if !(is_worth_it && self.regroup(&mut states, &groups, Reason::PartialStates)?) {
            states = self.gathered(states, Reason::PartialStates)?;
        }
        Ok(Placed { estimate, ..states.under(last)? })
    }

    /// The inputs of a step that runs on the coordinator.
    fn gather_for(&mut self, plan: &Plan, inputs: Vec<Placed>, traits: Traits) -> Result<Vec<Plan>> {
        let is_sort = plan.is::<SortExec>() && traits.is_plain();
        let limit = plan.downcast_ref::<GlobalLimitExec>();
        let row_limit = limit.and_then(|limit| limit.fetch()?.checked_add(limit.skip()));
        let gather = |input: Placed| match row_limit {
            _ if is_sort => {
                let reason = plan.fetch().map_or(Reason::SortedRows, Reason::TopRows);
                self.gather_after(input, reason, &|input| {
                    replace_children_if_necessary(plan.clone(), vec![input])
                })
            }
            Some(rows) => self.gather_after(input, Reason::TopRows(rows), &|input| {
                Ok(Arc::new(GlobalLimitExec::new(input, 0, Some(rows))))
            }),
            None => self.gather(input, Reason::Step),
        };
        inputs.into_iter().map(gather).collect()
    }
}

/// DataFusion plans an aggregate as a final step over a partial one. Given the former, the latter.
pub fn partial_aggregate(plan: &Plan) -> Option<&AggregateExec> {
    use datafusion::physical_plan::aggregates::AggregateMode::{Final, FinalPartitioned, Partial};
    let last = plan
        .downcast_ref::<AggregateExec>()
        .filter(|last| matches!(last.mode(), Final | FinalPartitioned))?;
    last.input().downcast_ref::<AggregateExec>().filter(|first| *first.mode() == Partial)
}

/// What all the functions of a window step are partitioned by.
fn window_keys(plan: &Plan) -> Option<Vec<Expr>> {
    let bounded = plan.downcast_ref::<BoundedWindowAggExec>().map(BoundedWindowAggExec::window_expr);
    let functions =
        bounded.or_else(|| plan.downcast_ref::<WindowAggExec>().map(WindowAggExec::window_expr))?;
    let is_in_all = |key: &&Expr| functions.iter().all(|function| function.partition_by().contains(key));
    Some(functions.first()?.partition_by().iter().filter(is_in_all).cloned().collect())
}

pub fn join_type(plan: &Plan) -> Option<JoinType> {
    let hashed = plan.downcast_ref::<HashJoinExec>().map(|join| *join.join_type());
    let looped = plan.downcast_ref::<NestedLoopJoinExec>().map(|join| *join.join_type());
    hashed.or(looped).or(plan.is::<CrossJoinExec>().then_some(JoinType::Inner))
}

fn calls_session(expr: &Expr) -> bool {
    expr.downcast_ref::<ScalarFunctionExpr>()
        .is_some_and(|call| is_session_function(call.fun()) || is_catalog_function(call.fun()))
}

/// Whether a step calls a function of the session, which must see every row, one call at a time.
pub fn uses_session(step: &Plan) -> Result<bool> {
    let search = |expr: &Expr| {
        Ok(if calls_session(expr) { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    };
    Ok(step.apply_expressions(&mut |root| root.apply(search))? == TreeNodeRecursion::Stop)
}

/// What a step's expressions do that limits where it may run.
#[derive(Clone, Copy, Default)]
pub struct Traits {
    is_volatile: bool,
    /// The value of a scalar subquery is known only on the coordinator, and so is the session.
    needs_coordinator: bool,
}

impl Traits {
    pub fn of(plan: &Plan) -> Result<Self> {
        let mut traits = Self::default();
        plan.apply_expressions(&mut |root| {
            root.apply(|expr| {
                traits.is_volatile |= expr.is_volatile_node();
                traits.needs_coordinator |= expr.is::<ScalarSubqueryExpr>() || calls_session(expr);
                Ok(TreeNodeRecursion::Continue)
            })
        })?;
        Ok(traits)
    }

    /// Whether its expressions may run anywhere, and any number of times.
    pub fn is_plain(self) -> bool {
        !self.is_volatile && !self.needs_coordinator
    }

    fn allow(self, place: &Place) -> bool {
        !(self.needs_coordinator || self.is_volatile && matches!(place, Place::Replicated))
    }
}
