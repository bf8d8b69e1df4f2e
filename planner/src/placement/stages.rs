//! Ends fragments: finds the members that run each one, and where its rows go.
//!
//! A shuffle sends a row to the partition of its key, by the affinity hash. Which member reads that
//! partition is settled only when the receiving fragment ends, so moved rows meet stored ones.

use std::collections::BTreeSet;

use arrow::array::new_empty_array;
use arrow::datatypes::Schema;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::physical_plan::projection::ProjectionExec;
use kindred_catalog::affinity::partitions_of;
use kindred_catalog::{MemberId, PartitionId, Placement};

use super::shares::{self, Share};
use super::{Place, Placed, Placer};
use crate::exchange::{Feed, Gather, Reason, Receive, Route, Source, Stage, Targets};
use crate::expressions::{column, selection};
use crate::key_columns::{KeyColumns, source_column};
use crate::leaf::{Expr, Leaf, Plan};
use crate::statistics::Estimate;
use crate::table_scan::TableScan;

/// One key with this many values spreads rows evenly, and suits more later steps than several would.
const EVEN_KEY_VALUES_MIN: f64 = 2000.0;

/// A fragment that has ended.
enum Ended {
    /// It needs no other member.
    Here(Plan),
    Spread(Stage),
}

pub struct Sent {
    rows: Ended,
    route: Route,
    reason: Reason,
    targets: Targets,
}

type Reduce<'a> = &'a dyn Fn(Plan) -> Result<Plan>;

/// The positions among `keys` of those to shuffle by. There are none if no key's type has a hash.
pub fn shuffle_keys(keys: &[Expr], schema: &Schema, estimate: &Estimate) -> Vec<usize> {
    let has_hash = |&at: &usize| {
        keys[at].data_type(schema).is_ok_and(|key| partitions_of(&[new_empty_array(&key)], 1).is_ok())
    };
    let usable: Vec<usize> = (0..keys.len()).filter(has_hash).collect();
    let distinct = |&at: &usize| estimate.values(&keys[at]).distinct.min(estimate.rows);
    let widest = usable.iter().rev().max_by(|a, b| distinct(a).total_cmp(&distinct(b)));
    widest.filter(|at| distinct(at) >= EVEN_KEY_VALUES_MIN).map_or(usable.clone(), |&at| vec![at])
}

fn receivers(fragment: &Plan) -> Vec<Receive> {
    let mut found = Vec::new();
    let _ = fragment.apply(|step| {
        found.extend(Receive::of(step).cloned());
        Ok(TreeNodeRecursion::Continue)
    });
    found
}

impl Placer<'_> {
    pub(super) fn gather(&mut self, input: Placed, reason: Reason) -> Result<Plan> {
        self.gather_after(input, reason, &Ok)
    }

    pub(super) fn gathered(&mut self, input: Placed, reason: Reason) -> Result<Placed> {
        let estimate = input.estimate.clone();
        Ok(Placed { plan: self.gather(input, reason)?, place: Place::Coordinator, estimate })
    }

    /// Brings rows to the coordinator. If any must travel, each member first applies `reduce`.
    pub(super) fn gather_after(&mut self, input: Placed, reason: Reason, reduce: Reduce) -> Result<Plan> {
        let stage = match self.end(input, reduce)? {
            Ended::Here(plan) => return Ok(plan),
            Ended::Spread(stage) => stage,
        };
        let (mut feeds, mut inputs, mut waiting) = (Vec::new(), Vec::new(), receivers(&stage.whole));
        while let Some(Receive { feed: number, .. }) = waiting.pop() {
            let Sent { rows, route, reason, targets } = self.take_sent(number)?;
            let source = match rows {
                Ended::Here(plan) => {
                    inputs.push(plan);
                    Source::Input(inputs.len() - 1)
                }
                Ended::Spread(stage) => {
                    waiting.extend(receivers(&stage.whole));
                    Source::Members(stage)
                }
            };
            feeds.push(Feed { number, source, route, targets, reason, rows_sent: Default::default() });
        }
        Ok(Gather::plan(stage, reason, feeds, inputs, self.layout.member_name(self.host.member_id())))
    }

    /// The leaf at which another fragment receives the rows of `input`.
    pub(super) fn send(&mut self, input: Placed, route: Route, reason: Reason) -> Result<Plan> {
        let schema = input.plan.schema();
        let rows = self.end(input, &Ok)?;
        let senders = match &rows {
            Ended::Here(_) => vec![self.host.member_id()],
            Ended::Spread(stage) => stage.tasks.iter().map(|(member, ..)| *member).collect(),
        };
        self.sent.push(Some(Sent { rows, route, reason, targets: Targets::default() }));
        Ok(Receive::plan(self.sent.len() - 1, senders, schema))
    }

    /// Sends each row to the partition of its `keys`.
    pub(super) fn shuffle(&mut self, input: &mut Placed, keys: &[Expr], reason: Reason) -> Result<()> {
        let schema = input.plan.schema();
        let own: Vec<usize> = (0..schema.fields().len()).collect();
        let mut outputs: Vec<_> =
            own.iter().map(|&at| (column(&schema, at), schema.field(at).name().clone())).collect();
        let mut position = |key: &Expr| {
            source_column(key, &schema).unwrap_or_else(|| {
                outputs.push((key.clone(), crate::explain::sql(key)));
                outputs.len() - 1
            })
        };
        let columns: Vec<usize> = keys.iter().map(&mut position).collect();
        let mut sent = input.clone();
        if outputs.len() > own.len() {
            sent.plan = std::sync::Arc::new(ProjectionExec::try_new(outputs, sent.plan)?);
        }
        let keys = KeyColumns::of_columns(&columns).renumbered(|at| (at < own.len()).then_some(at));
        input.plan = selection(self.send(sent, Route::Shuffle(columns), reason)?, &own)?;
        input.place = Place::Partitioned { keys, partitions: self.all_partitions() };
        Ok(())
    }

    /// Brings together the rows that agree on `exprs`. Says whether it could.
    pub(super) fn regroup(&mut self, input: &mut Placed, exprs: &[Expr], reason: Reason) -> Result<bool> {
        let chosen = shuffle_keys(exprs, &input.plan.schema(), &input.estimate);
        let keys: Vec<Expr> = chosen.into_iter().map(|at| exprs[at].clone()).collect();
        if !keys.is_empty() {
            self.shuffle(input, &keys, reason)?;
        }
        Ok(!keys.is_empty())
    }

    fn take_sent(&mut self, feed: usize) -> Result<Sent> {
        self.sent[feed].take().ok_or_else(|| internal_datafusion_err!("a feed has two receivers"))
    }

    fn end(&mut self, input: Placed, reduce: Reduce) -> Result<Ended> {
        let partitions = match &input.place {
            Place::Coordinator => return Ok(Ended::Here(input.plan)),
            Place::Replicated => None,
            Place::Partitioned { partitions, .. } => Some(partitions),
        };
        let received = receivers(&input.plan);
        let shares = self.share_out(&input.plan, partitions, &received)?;
        let is_here =
            |receive: &Receive| matches!(self.sent[receive.feed], Some(Sent { rows: Ended::Here(_), .. }));
        if let [share] = shares.as_slice()
            && share.member == self.host.member_id()
            && received.iter().all(is_here)
        {
            let inline = |step: Plan| match Receive::of(&step)
                .map(|receive| self.take_sent(receive.feed))
                .transpose()?
            {
                Some(Sent { rows: Ended::Here(plan), .. }) => Ok(Transformed::yes(plan)),
                _ => Ok(Transformed::no(step)),
            };
            return shares::bind(input.plan, &share.partitions)?.transform_up(inline).data().map(Ended::Here);
        }
        let mut readers = vec![None; self.layout.partition_count().into()];
        for (share, position) in shares.iter().zip(0..) {
            share.partitions.iter().for_each(|partition| readers[usize::from(partition.0)] = Some(position));
        }
        let targets = Targets { members: shares.iter().map(|share| share.member).collect(), readers };
        for receive in &received {
            self.sent[receive.feed].iter_mut().for_each(|sent| sent.targets = targets.clone());
        }
        let fragment = reduce(input.plan)?;
        let task = |share: &Share| {
            Ok((
                share.member,
                self.layout.member_name(share.member),
                shares::bind(fragment.clone(), &share.partitions)?,
            ))
        };
        let all: Vec<PartitionId> =
            shares.iter().flat_map(|share| share.partitions.iter().copied()).collect();
        let tasks = shares.iter().map(task).collect::<Result<_>>()?;
        Ok(Ended::Spread(Stage { whole: shares::bind(fragment, &all)?, tasks, partition_count: all.len() }))
    }

    /// A fragment that reads no partition of a table runs on the members that send it its rows.
    fn share_out(
        &self,
        fragment: &Plan,
        partitions: Option<&BTreeSet<PartitionId>>,
        received: &[Receive],
    ) -> Result<Vec<Share>> {
        let reads = |is_replicated: bool| {
            let is_such = |scan: &TableScan| (scan.table.placement == Placement::Replicated) == is_replicated;
            fragment.exists(|step| Ok(TableScan::of(step).is_some_and(is_such)))
        };
        let has_stored_rows = reads(false)?;
        let Some(partitions) = partitions.filter(|_| !has_stored_rows) else {
            return shares::assign(fragment, partitions, self.layout, self.host.member_id());
        };
        let mut members: BTreeSet<MemberId> =
            received.iter().flat_map(|receive| receive.senders.clone()).collect();
        if reads(true)? {
            let holder = |member| Ok(shares::assign(fragment, None, self.layout, member)?[0].member);
            members = members.into_iter().map(holder).collect::<Result<_>>()?;
        }
        let (count, share) = (members.len(), |member| Share { member, partitions: Vec::new() });
        let mut shares: Vec<Share> = members.into_iter().take(partitions.len().max(1)).map(share).collect();
        partitions
            .iter()
            .enumerate()
            .for_each(|(at, &partition)| shares[at % count].partitions.push(partition));
        Ok(shares)
    }
}
