//! Decides where each step of a plan runs, from the leaves up.
//!
//! Steps stay with the rows for as long as every partition can answer for itself. The first step
//! that cannot gets a gather below it, and as much of its work as possible moves under the gather:
//!
//! ```text
//! Sort, first 10                     Sort, first 10                  (coordinator)
//!   Group by buyer_id        =>        Gather
//!     Scan trade                         Sort, first 10              (each member)
//!                                          Group by buyer_id
//!                                            Scan trade
//! ```
//!
//! It must leave `buyer LEFT JOIN trade` on the coordinator when `buyer` is replicated: each member
//! would report as unmatched the buyers whose trades lie on the others.

mod pruning;
mod shares;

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
use datafusion::physical_plan::limit::GlobalLimitExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use kindred_catalog::{MemberId, PartitionId, Placement};

pub use self::pruning::fixed_values;
use crate::exchange::{Gather, Reason};
use crate::host::Layout;
use crate::key_columns::KeyColumns;
use crate::leaf::{Expr, Leaf, Plan};
use crate::sql::{is_catalog_function, is_session_function};
use crate::table_scan::TableScan;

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

struct Placed {
    plan: Plan,
    place: Place,
}

pub struct Placer<'a> {
    pub layout: &'a dyn Layout,
    pub coordinator: MemberId,
}

impl Placer<'_> {
    pub fn place(&self, plan: Plan) -> Result<Plan> {
        self.gather(self.visit(plan)?, Reason::Result)
    }

    fn visit(&self, plan: Plan) -> Result<Placed> {
        if let Some(scan) = TableScan::of(&plan) {
            let partitions = (0..self.layout.partition_count()).map(PartitionId).collect();
            let place = match scan.table.placement {
                Placement::Replicated => Place::Replicated,
                _ => Place::Partitioned { keys: scan.key_columns(), partitions },
            };
            return Ok(Placed { plan, place });
        }
        if let Some(partial) = partial_aggregate(&plan) {
            return self.aggregate(plan.clone(), partial);
        }
        let inputs = plan.children().into_iter().map(|input| self.visit(input.clone()));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let traits = Traits::of(&plan)?;
        let place = match self.beside_inputs(&plan, &inputs)? {
            Some(place) if traits.allow(&place) => place,
            _ => return self.on_coordinator(plan, inputs, traits),
        };
        let inputs = inputs.into_iter().map(|input| input.plan).collect();
        Ok(Placed { plan: replace_children_if_necessary(plan, inputs)?, place })
    }

    /// Where the rows of `plan` lie if it runs where its inputs do; `None` if it cannot.
    fn beside_inputs(&self, plan: &Plan, inputs: &[Placed]) -> Result<Option<Place>> {
        if plan.is::<UnionExec>() {
            let mut places = inputs.iter().map(|input| input.place.clone());
            return Ok(places.next().and_then(|first| places.try_fold(first, union)));
        }
        Ok(match inputs {
            [left, right] => join(plan, &left.place, &right.place),
            [Placed { place: Place::Replicated, .. }] => {
                (plan.is::<FilterExec>() || plan.is::<ProjectionExec>()).then_some(Place::Replicated)
            }
            [Placed { place: Place::Partitioned { keys, partitions }, plan: input }] => {
                let (mut keys, mut partitions) = (keys.clone(), partitions.clone());
                if let Some(filter) = plan.downcast_ref::<FilterExec>() {
                    if let Some(possible) = pruning::possible(filter, &keys, self.layout.partition_count())? {
                        partitions = &partitions & &possible;
                    }
                } else if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
                    keys = keys.projected(projection);
                } else if !window_keys(plan).is_some_and(|exprs| keys.covered_by(&exprs, &input.schema())) {
                    return Ok(None);
                }
                Some(Place::Partitioned { keys, partitions })
            }
            _ => None,
        })
    }

    fn aggregate(&self, last: Plan, partial: &AggregateExec) -> Result<Placed> {
        let first = last.children()[0].clone();
        let traits = Traits::of(&first)?;
        let input = self.visit(partial.input().clone())?;
        let place = match &input.place {
            Place::Partitioned { keys, partitions } => {
                keys.grouped(partial).map(|keys| Place::Partitioned { keys, partitions: partitions.clone() })
            }
            // A float sum depends on the order of rows, which differs between members.
            Place::Replicated => partial.aggr_expr().is_empty().then_some(Place::Replicated),
            Place::Coordinator => None,
        };
        let over = |step: Plan, input: Plan| replace_children_if_necessary(step, vec![input]);
        if let Some(place) = place.filter(|place| traits.allow(place)) {
            return Ok(Placed { plan: over(last, over(first, input.plan)?)?, place });
        }
        let is_ordered = partial.aggr_expr().iter().any(|aggregate| !aggregate.order_bys().is_empty());
        let states = if is_ordered || traits.needs_coordinator {
            over(first, self.gather(input, Reason::Step)?)?
        } else {
            self.gather(Placed { plan: over(first, input.plan)?, place: input.place }, Reason::PartialStates)?
        };
        Ok(Placed { plan: over(last, states)?, place: Place::Coordinator })
    }

    fn on_coordinator(&self, plan: Plan, inputs: Vec<Placed>, traits: Traits) -> Result<Placed> {
        let is_sort = plan.is::<SortExec>() && !traits.is_volatile && !traits.needs_coordinator;
        let limit = plan.downcast_ref::<GlobalLimitExec>();
        let row_limit = limit.and_then(|limit| limit.fetch()?.checked_add(limit.skip()));
        let gather = |input: Placed| match row_limit {
            _ if is_sort => {
                let reason = plan.fetch().map_or(Reason::SortedRows, Reason::TopRows);
                self.gather_after(input, reason, |input| {
                    replace_children_if_necessary(plan.clone(), vec![input])
                })
            }
            Some(rows) => self.gather_after(input, Reason::TopRows(rows), |input| {
                Ok(Arc::new(GlobalLimitExec::new(input, 0, Some(rows))))
            }),
            None if join_type(&plan).is_some() => self.gather(input, Reason::Join),
            None => self.gather(input, Reason::Step),
        };
        let inputs = inputs.into_iter().map(gather).collect::<Result<_>>()?;
        Ok(Placed { plan: replace_children_if_necessary(plan, inputs)?, place: Place::Coordinator })
    }

    fn gather(&self, input: Placed, reason: Reason) -> Result<Plan> {
        self.gather_after(input, reason, Ok)
    }

    /// Brings rows to the coordinator. If any must travel, each member first applies `reduce`.
    fn gather_after(
        &self,
        input: Placed,
        reason: Reason,
        reduce: impl FnOnce(Plan) -> Result<Plan>,
    ) -> Result<Plan> {
        let partitions = match &input.place {
            Place::Coordinator => return Ok(input.plan),
            Place::Replicated => None,
            Place::Partitioned { partitions, .. } => Some(partitions),
        };
        let shares = shares::assign(&input.plan, partitions, self.layout, self.coordinator)?;
        if let [share] = shares.as_slice()
            && share.member == self.coordinator
        {
            return shares::bind(input.plan, &share.partitions);
        }
        let fragment = reduce(input.plan)?;
        let tasks = shares.iter().map(|share| {
            Ok((
                share.member,
                self.layout.member_name(share.member),
                shares::bind(fragment.clone(), &share.partitions)?,
            ))
        });
        let all: Vec<PartitionId> =
            shares.iter().flat_map(|share| share.partitions.iter().copied()).collect();
        Ok(Gather::plan(&shares::bind(fragment.clone(), &all)?, tasks.collect::<Result<_>>()?, reason))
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

fn window_keys(plan: &Plan) -> Option<Vec<Expr>> {
    let bounded = plan.downcast_ref::<BoundedWindowAggExec>().map(BoundedWindowAggExec::partition_keys);
    bounded.or_else(|| plan.downcast_ref::<WindowAggExec>().map(WindowAggExec::partition_keys))
}

fn union(first: Place, second: Place) -> Option<Place> {
    match (first, second) {
        (Place::Replicated, Place::Replicated) => Some(Place::Replicated),
        (
            Place::Partitioned { keys, partitions },
            Place::Partitioned { keys: more_keys, partitions: more },
        ) => Some(Place::Partitioned { keys: keys.shared_with(&more_keys), partitions: &partitions | &more }),
        _ => None,
    }
}

pub fn join_type(plan: &Plan) -> Option<JoinType> {
    let hashed = plan.downcast_ref::<HashJoinExec>().map(|join| *join.join_type());
    let looped = plan.downcast_ref::<NestedLoopJoinExec>().map(|join| *join.join_type());
    hashed.or(looped).or(plan.is::<CrossJoinExec>().then_some(JoinType::Inner))
}

fn join(plan: &Plan, left: &Place, right: &Place) -> Option<Place> {
    use JoinType::*;
    let join_type = join_type(plan)?;
    // Whether each row of the result stems from exactly one row of that side.
    let follows_left = matches!(join_type, Inner | Left | LeftSemi | LeftAnti | LeftMark);
    let follows_right = matches!(join_type, Inner | Right | RightSemi | RightAnti | RightMark);
    let none = KeyColumns::default();
    let (left_keys, right_keys, partitions) = match (left, right) {
        (Place::Replicated, Place::Replicated) => return Some(Place::Replicated),
        (Place::Partitioned { keys, partitions }, Place::Replicated) if follows_left => {
            (keys, &none, partitions.clone())
        }
        (Place::Replicated, Place::Partitioned { keys, partitions }) if follows_right => {
            (&none, keys, partitions.clone())
        }
        (
            Place::Partitioned { keys: left_keys, partitions: left },
            Place::Partitioned { keys: right_keys, partitions: right },
        ) if KeyColumns::colocated(plan.downcast_ref()?, [left_keys, right_keys]) => {
            let partitions = match (follows_left, follows_right) {
                (true, true) => left & right,
                (true, false) => left.clone(),
                (false, true) => right.clone(),
                (false, false) => left | right,
            };
            (left_keys, right_keys, partitions)
        }
        _ => return None,
    };
    let left_width = plan.children()[0].schema().fields().len();
    Some(Place::Partitioned {
        keys: KeyColumns::joined(join_type, left_keys, right_keys, left_width),
        partitions,
    })
}

fn calls_session(expr: &Expr) -> bool {
    expr.downcast_ref::<ScalarFunctionExpr>().is_some_and(|call| is_session_function(call.fun()) || is_catalog_function(call.fun()))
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
struct Traits {
    is_volatile: bool,
    /// The value of a scalar subquery is known only on the coordinator, and so is the session.
    needs_coordinator: bool,
}

impl Traits {
    fn of(plan: &Plan) -> Result<Self> {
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

    fn allow(self, place: &Place) -> bool {
        !(self.needs_coordinator || self.is_volatile && matches!(place, Place::Replicated))
    }
}
