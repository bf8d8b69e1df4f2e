//! Transactions, as their coordinator sees them: the member that the client is connected to.
//!
//! Invariant: a transaction is listed as active from before it sends a row until its outcome is
//! applied here, or until it is certain never to propose a commit. Holders free all others.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use futures::future::try_join_all;
use kindred_catalog::codec::Zone;
use kindred_catalog::{
    Catalog, MemberId, ReadView, Result, SqlError, SqlState, Table, TableId, TransactionId,
};
use kindred_storage::Rows;
use parking_lot::Mutex;

use crate::commit::Fate;
use crate::holder::{Step, Write};
use crate::state::Footing;
use crate::transport::{Reply, Request};
use crate::{Cluster, ClusterState, Snapshot, TableWriter};

/// A READ COMMITTED transaction. Dropping it aborts it. After any error from it or from one of its
/// writers, drop it.
pub struct Transaction {
    pub(crate) shared: Arc<Shared>,
    statement: u32,
    /// The state at the current statement.
    state: Option<Arc<ClusterState>>,
}

/// What one statement sees. Keep it until the statement has read its last row.
#[derive(Clone)]
pub struct Statement {
    /// Its state's catalog includes the transaction's own `CREATE TABLE` and `DROP TABLE`.
    pub snapshot: Snapshot,
    /// Includes the rows of the transaction's earlier statements, on every holder.
    pub view: ReadView,
}

impl Statement {
    pub fn state(&self) -> &Arc<ClusterState> {
        &self.snapshot.state
    }

    pub fn catalog(&self) -> &Catalog {
        &self.snapshot.state.catalog
    }
}

impl Transaction {
    pub(crate) fn new(cluster: Arc<Cluster>) -> Self {
        let sequence = cluster.coordinator.begin();
        let id = TransactionId { coordinator: cluster.me.id, incarnation: cluster.me.incarnation, sequence };
        Self {
            shared: Arc::new(Shared { cluster, id, changes: Mutex::default() }),
            statement: 0,
            state: None,
        }
    }

    /// Starts the next statement, with a fresh snapshot. The calls below act within it.
    pub async fn statement(&mut self) -> Result<Statement> {
        let mut snapshot = self.shared.cluster.snapshot().await?;
        self.shared.share_with_backups().await?;
        let changes = self.shared.changes.lock();
        snapshot.state.check_footing(self.shared.id, &changes.footing)?;
        if !changes.created.is_empty() || !changes.dropped.is_empty() {
            let catalog = snapshot.state.catalog_with(&changes.dropped, &changes.created)?;
            Arc::make_mut(&mut snapshot.state).catalog = catalog;
        }
        self.statement = self.statement.checked_add(1).ok_or_else(|| {
            SqlError::new(
                SqlState::PROGRAM_LIMIT_EXCEEDED,
                "cannot have more than 2^32-1 commands in a transaction",
            )
        })?;
        self.state = Some(snapshot.state.clone());
        let own_writes = (!changes.is_empty()).then_some((self.shared.id, self.statement));
        Ok(Statement { view: ReadView { version: snapshot.version, own_writes }, snapshot })
    }

    /// Adds a table, under a fresh id in place of `table.id`. It can be written to at once, and read
    /// by later statements. Fails with 42P07 if the name is taken, as `commit` does if it is by then.
    pub fn create_table(&mut self, table: Table) -> Result<Arc<Table>> {
        let table = Arc::new(Table { id: TableId(rand::random()), ..table });
        Arc::make_mut(self.current()?).catalog.add(table.clone())?;
        self.shared.changes.lock().created.push(table.clone());
        Ok(table)
    }

    /// Drops a table. Fails with 42P01 if there is none of that name.
    pub fn drop_table(&mut self, name: &str) -> Result<()> {
        let catalog = &mut Arc::make_mut(self.current()?).catalog;
        let table = catalog.require(name)?.clone();
        catalog.remove(name);
        let mut changes = self.shared.changes.lock();
        changes.written.remove(&table.id);
        match changes.created.iter().position(|created| created.id == table.id) {
            Some(position) => drop(changes.created.remove(position)),
            None => changes.dropped.push(table),
        }
        Ok(())
    }

    /// Starts inserting into `table`. Error messages show values in `zone`. The transaction cannot
    /// commit unless the writer finishes.
    pub fn writer(&mut self, table: &Arc<Table>, zone: Zone) -> Result<TableWriter> {
        let state = self.current()?.clone();
        let mut changes = self.shared.changes.lock();
        changes.unfinished_writers += 1;
        if !state.has_table(table.id) {
            changes.footing.member_count.get_or_insert(state.members.len());
        }
        let target = Target { table: table.clone(), state, statement: self.statement };
        Ok(TableWriter::new(self.shared.clone(), target, zone))
    }

    /// Makes the changes durable and visible through every member, or none of them.
    ///
    /// After 08007 the outcome is unknown. After any other error nothing was committed.
    pub async fn commit(self) -> Result<()> {
        self.shared.commit().await
    }

    fn current(&mut self) -> Result<&mut Arc<ClusterState>> {
        self.state.as_mut().ok_or_else(|| SqlError::internal("no statement has been started"))
    }
}

/// The part of a transaction that its writers and its commit keep alive.
pub(crate) struct Shared {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) id: TransactionId,
    pub(crate) changes: Mutex<Changes>,
}

#[derive(Default)]
pub(crate) struct Changes {
    pub(crate) created: Vec<Arc<Table>>,
    pub(crate) dropped: Vec<Arc<Table>>,
    pub(crate) footing: Footing,
    pub(crate) written: BTreeMap<TableId, Written>,
    /// The size of all rows written so far.
    pub(crate) bytes: usize,
    /// Small writes that only their primaries have seen. Backups need them only if the transaction
    /// reads again or is staged; otherwise the commit record brings them.
    pub(crate) unshared: Vec<(Target, Rows)>,
    pub(crate) unfinished_writers: usize,
    pub(crate) fate: Fate,
}

impl Changes {
    pub(crate) fn is_empty(&self) -> bool {
        self.created.is_empty() && self.dropped.is_empty() && self.written.is_empty()
    }
}

/// What a transaction wrote to one table.
#[derive(Default)]
pub(crate) struct Written {
    pub(crate) holders: BTreeSet<MemberId>,
    /// The rows, for as long as the transaction is small enough for its commit record.
    pub(crate) rows: Vec<Rows>,
    pub(crate) column_count: usize,
}

/// The table that one statement writes to, and the state that places its rows.
#[derive(Clone)]
pub(crate) struct Target {
    pub(crate) table: Arc<Table>,
    pub(crate) state: Arc<ClusterState>,
    pub(crate) statement: u32,
}

impl Target {
    /// Each member's share of `rows`, in order of member id, going by the holders that `choose` keeps.
    pub(crate) fn shares(
        &self,
        rows: &Rows,
        choose: fn(&[MemberId]) -> &[MemberId],
    ) -> Result<BTreeMap<MemberId, Rows>> {
        let mut shares = BTreeMap::new();
        for member in &self.state.members {
            let holds = |partition| choose(self.state.holders(&self.table, partition)).contains(&member.id);
            shares.extend(rows.select(holds)?.map(|share| (member.id, share)));
        }
        Ok(shares)
    }
}

impl Shared {
    /// Has `member` take some steps of a write, noting first that it has something to free.
    pub(crate) async fn send(&self, target: &Target, member: MemberId, steps: Vec<Step>) -> Result<Reply> {
        let Target { table, state, statement } = target;
        let incarnation = {
            let mut changes = self.changes.lock();
            changes.written.entry(table.id).or_default().holders.insert(member);
            let current = state.member(member).map_or(0, |member| member.incarnation);
            *changes.footing.holders.entry(member).or_insert(current)
        };
        let write = Write {
            transaction: self.id,
            statement: *statement,
            table: table.id,
            incarnation,
            version: self.cluster.applier.versions.latest(),
            new_table: (!state.has_table(table.id)).then(|| (table.clone(), state.held_by(table, member))),
            steps,
        };
        self.cluster.ask(member, Request::Write(write)).await
    }

    pub(crate) async fn share_with_backups(&self) -> Result<()> {
        let unshared = {
            let mut changes = self.changes.lock();
            let mut unshared = std::mem::take(&mut changes.unshared);
            unshared.retain(|(target, _)| changes.written.contains_key(&target.table.id));
            // If this is cut short, some backups lack rows and the transaction must not commit.
            changes.unfinished_writers += 1;
            unshared
        };
        for (target, rows) in unshared {
            let shares = target.shares(&rows, |holders| &holders[1..])?;
            let send = |(member, rows)| self.send(&target, member, vec![Step::Append(rows), Step::Sort]);
            try_join_all(shares.into_iter().map(send)).await?;
        }
        self.changes.lock().unfinished_writers -= 1;
        Ok(())
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let changes = self.changes.get_mut();
        if changes.fate != Fate::InDoubt {
            self.cluster.coordinator.end(self.id.sequence);
        }
        if changes.fate != Fate::Open {
            return;
        }
        // A holder that misses this learns the same from the next ping.
        for &member in changes.footing.holders.keys() {
            let (cluster, request) = (self.cluster.clone(), Request::Release(self.id));
            self.cluster.runtime.spawn(async move { cluster.ask(member, request).await });
        }
    }
}

/// The transactions that this member coordinates.
#[derive(Default)]
pub(crate) struct Coordinator {
    registry: Mutex<Registry>,
    /// For each table without an affinity, how many rows have been dealt round its partitions.
    dealt: Mutex<HashMap<TableId, u64>>,
}

#[derive(Default)]
struct Registry {
    next_sequence: u64,
    /// Each active transaction, with the one whose lock it awaits.
    active: BTreeMap<u64, Option<TransactionId>>,
}

impl Coordinator {
    fn begin(&self) -> u64 {
        let mut registry = self.registry.lock();
        let sequence = registry.next_sequence;
        registry.next_sequence += 1;
        registry.active.insert(sequence, None);
        sequence
    }

    fn end(&self, sequence: u64) {
        self.registry.lock().active.remove(&sequence);
    }

    /// The next sequence number, and those below it that are active, ascending.
    pub(crate) fn active(&self) -> (u64, Vec<u64>) {
        let registry = self.registry.lock();
        (registry.next_sequence, registry.active.keys().copied().collect())
    }

    pub(crate) fn set_awaited(&self, sequence: u64, awaited: Option<TransactionId>) {
        self.registry.lock().active.entry(sequence).and_modify(|entry| *entry = awaited);
    }

    pub(crate) fn awaited(&self, sequence: u64) -> Option<TransactionId> {
        self.registry.lock().active.get(&sequence).copied().flatten()
    }

    /// Takes `rows` turns in a table's round, which starts anywhere so that restarts favour no partition.
    pub(crate) fn deal(&self, table: TableId, rows: usize) -> std::ops::Range<u64> {
        let mut dealt = self.dealt.lock();
        let next = dealt.entry(table).or_insert_with(|| rand::random::<u32>().into());
        *next += rows as u64;
        *next - rows as u64..*next
    }

    pub(crate) fn forget_dropped_tables(&self, state: &ClusterState) {
        let idle = self.registry.lock().active.is_empty();
        if idle {
            self.dealt.lock().retain(|&table, _| state.has_table(table));
        }
    }
}
