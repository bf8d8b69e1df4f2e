//! Reading and claiming rows by their stored keys, with one request to each member concerned.
//!
//! Invariant: keys are claimed in order of member, partition and key. Two statements that each
//! claim only in that order cannot deadlock, so only longer transactions can.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use kindred_catalog::affinity::partitions_of;
use kindred_catalog::{MemberId, PartitionId, Placement, Result, Table};
use kindred_storage::{Chunk, Claim, Found, Intent, LockMode, Row};

use crate::changes::Target;
use crate::holder::Action;
use crate::routing::{DETOURS_MAX, FAILOVER_POLL};
use crate::state::moved;
use crate::transport::Request;
use crate::waiting::Waiting;
use crate::{ClusterState, Statement, Wait};

/// The rows that some keys have.
pub struct Fetched {
    /// With all the table's columns. It has no rows if they were not wanted.
    pub rows: Chunk,
    /// The positions of the keys that have a row, ascending. `rows` is in this order.
    pub present: Vec<u32>,
    /// The positions of those that `Wait::Skip` passed over.
    pub skipped: Vec<u32>,
    /// Whether any of them has changed since the statement's snapshot.
    pub is_changed: bool,
}

impl Fetched {
    /// `None` stands for a skipped key.
    fn new(table: &Table, found: &[Option<Found>], wants_rows: bool) -> Result<Self> {
        let positions = |wanted: fn(&Option<Found>) -> bool| {
            (0..).zip(found).filter(|(_, found)| wanted(found)).map(|(at, _)| at).collect()
        };
        let values = found.iter().flatten().filter_map(|found| found.row.as_deref().filter(|_| wants_rows));
        Ok(Self {
            rows: Row::decode_all(table, values)?,
            present: positions(|found| found.as_ref().is_some_and(|found| found.row.is_some())),
            skipped: positions(Option::is_none),
            is_changed: found.iter().flatten().any(|found| found.is_changed),
        })
    }
}

/// The partition of each row of `chunk`, which has the columns of `shape`.
pub(crate) fn place(shape: &Table, chunk: &Chunk, state: &ClusterState) -> Result<Vec<PartitionId>> {
    let count = state.partition_map.partition_count();
    Ok(match (&shape.placement, shape.row_id()) {
        (Placement::Affinity(columns), _) => partitions_of(&chunk.project(columns), count)?,
        (Placement::Spread, Some(row_id)) => {
            let ids = chunk.columns[row_id].as_primitive::<Int64Type>().values();
            ids.iter().map(|id| PartitionId(id.rem_euclid(count.into()) as u16)).collect()
        }
        _ => vec![PartitionId(0); chunk.rows],
    })
}

pub(crate) fn encode(shape: &Table, chunk: &Chunk, state: &ClusterState) -> Result<Vec<Row>> {
    Row::encode_all(shape, chunk, &place(shape, chunk, state)?)
}

/// Each row's member and position, in the order in which keys are claimed. Equal keys keep their order.
fn in_order(rows: &[Row], members: impl Iterator<Item = (MemberId, usize)>) -> Vec<(MemberId, usize)> {
    let mut order: Vec<_> = members.collect();
    order.sort_by_key(|&(member, at)| (member, rows[at].partition, &rows[at].key, at));
    order
}

impl Statement {
    /// The rows that this statement sees under `keys`, which are the table's `sort_columns`. Here and
    /// in `lock`, give some thousands of keys at a time.
    pub async fn read(&self, table: &Arc<Table>, keys: &Chunk) -> Result<Fetched> {
        let (cluster, state) = (&self.transaction.cluster, self.state());
        self.note_read(table);
        let keys = encode(&table.key_shape(), keys, state)?;
        let order = in_order(&keys, keys.iter().map(|key| self.key_reader(table, key.partition)).zip(0..));
        let mut found = vec![None; keys.len()];
        for share in order.chunk_by(|first, second| first.0 == second.0) {
            let keys = share.iter().map(|&(_, at)| keys[at].clone()).collect();
            let rows = cluster
                .ask(share[0].0, Request::Get { view: self.view, table: table.id, keys })
                .await
                .map_err(|error| cluster.blame(error, table, share[0].0))?
                .rows()?;
            share
                .iter()
                .zip(rows)
                .for_each(|(&(_, at), row)| found[at] = Some(Found { row, is_changed: false }));
        }
        Fetched::new(table, &found, true)
    }

    /// Locks `keys`, whether they have rows or not, and returns their newest rows: those of this very
    /// statement too. Above READ COMMITTED, a row that has changed since the snapshot fails it, unless
    /// `KeyShare` finds the key still there.
    pub async fn lock(
        &self,
        table: &Arc<Table>,
        keys: &Chunk,
        mode: LockMode,
        wait: Wait,
        wants_rows: bool,
    ) -> Result<Fetched> {
        let target = self.target(table).await?;
        let keys = encode(&table.key_shape(), keys, &target.state)?;
        let found =
            self.claim_rows(&target, self.claim(Intent::Lock(mode), true), &keys, wait, wants_rows).await?;
        let matters = |found: &Found| found.is_changed && (mode != LockMode::KeyShare || found.row.is_none());
        if found.iter().flatten().any(matters) && self.transaction.changes.lock().snapshot.is_some() {
            return Err(self.stale());
        }
        Fetched::new(table, &found, wants_rows)
    }

    /// Claims rows at their primaries. A skipped row's answer is `None`. An insert stops at the first
    /// lock in its way once it has met a key that is taken, since it is bound to fail.
    pub(crate) async fn claim_rows(
        &self,
        target: &Target,
        claim: Claim,
        rows: &[Row],
        wait: Wait,
        wants_values: bool,
    ) -> Result<Vec<Option<Found>>> {
        let transaction = &self.transaction;
        let (mut found, mut waiting) = (vec![None; rows.len()], Waiting::new(transaction, wait));
        let (mut is_doomed, mut unclaimed) = (false, Vec::from_iter(0..rows.len()));
        'routing: for detour in 0..DETOURS_MAX {
            if detour > 0 {
                Box::pin(tokio::time::sleep(FAILOVER_POLL)).await;
            }
            let partition_of = |&at: &usize| rows[at].partition;
            let partitions: Vec<_> = unclaimed.iter().map(partition_of).collect();
            let routes = transaction.routes(target, &partitions, false).await?;
            let order =
                in_order(rows, routes.iter().map(|route| route.primary()).zip(unclaimed.iter().copied()));
            let mut rest = &order[..];
            while let Some(&(member, _)) = rest.first() {
                let share = rest.iter().take_while(|next| next.0 == member);
                let sent: Vec<_> = share.map(|&(_, at)| rows[at].clone()).collect();
                let (count, action) = (sent.len(), Action::Claim { rows: sent, wants_values });
                let progress =
                    transaction.send(target, member, claim, action, waiting.patience()).await?.progress()?;
                let is_short = progress.found.len() < count;
                for (answer, &(_, at)) in progress.found.into_iter().zip(rest) {
                    let route = &routes[unclaimed.partition_point(|&other| other < at)];
                    transaction.pin(&target.table, rows[at].partition, route)?;
                    is_doomed |= claim.intent == Intent::Insert && answer.row.is_some();
                    found[at] = Some(answer);
                    rest = &rest[1..];
                }
                match progress.blocker {
                    Some(_) if is_doomed => return Ok(found),
                    Some(_) if wait == Wait::Skip => rest = &rest[1..],
                    Some(blocker) => {
                        transaction.cluster.state().check_placement(&transaction.changes.lock().footing)?;
                        waiting.go_on(blocker).await?;
                    }
                    None if is_short => {
                        unclaimed = rest.iter().map(|&(_, at)| at).collect();
                        unclaimed.sort_unstable();
                        continue 'routing;
                    }
                    None => {}
                }
            }
            return Ok(found);
        }
        Err(moved())
    }
}
