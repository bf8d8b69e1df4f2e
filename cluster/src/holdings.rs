//! Who holds each partition of each table, and the pure rules that move copies towards the partition map.
//!
//! Invariants:
//! - A holder that has applied the log up to a version has every row of that version.
//! - A partition always has a holder.
//! - Its epoch moves whenever its primary does.
//!
//! Nobody plans a move. After each record, `settle` makes the members that the map wants incoming, and
//! drops the copies that are no longer needed. Members then log what they have done about it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kindred_catalog::{CommitVersion, MemberId, PartitionId, Placement, Table, TableId};
use serde::{Deserialize, Serialize};

use crate::ClusterState;
use crate::record::Staged;

/// A partition of a table, and the version that a record expects to find there.
pub(crate) type CopyAt = (TableId, PartitionId, CommitVersion);
pub(crate) type Holdings = BTreeMap<TableId, Arc<TableHoldings>>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holding {
    /// The members whose copies are in sync, primary first.
    pub holders: Vec<MemberId>,
    /// Those that are filling one, each with the version since which it has missed no commit.
    pub incoming: Vec<(MemberId, CommitVersion)>,
    /// When the primary last changed. Locks from before then count for nothing.
    pub(crate) epoch: CommitVersion,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TableHoldings {
    backups: u8,
    pub(crate) is_replicated: bool,
    pub(crate) partitions: Vec<Arc<Holding>>,
    /// Whether every partition is just where the map wants it.
    is_settled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Primary,
    Backup,
    Incoming(CommitVersion),
}

impl Holding {
    pub fn primary(&self) -> MemberId {
        self.holders[0]
    }

    /// Everyone who is due its writes, primary first.
    pub(crate) fn recipients(&self) -> impl Iterator<Item = MemberId> {
        self.holders.iter().copied().chain(self.incoming.iter().map(|incoming| incoming.0))
    }

    pub(crate) fn role_of(&self, member: MemberId) -> Option<Role> {
        match self.holders.iter().position(|&holder| holder == member) {
            Some(0) => Some(Role::Primary),
            Some(_) => Some(Role::Backup),
            None => {
                self.incoming.iter().find(|incoming| incoming.0 == member).map(|own| Role::Incoming(own.1))
            }
        }
    }

    fn promote(&mut self, member: MemberId, version: CommitVersion) {
        self.holders.sort_by_key(|&holder| holder != member);
        self.epoch = version;
    }

    fn holds_all(&self, members: &[MemberId]) -> bool {
        members.iter().all(|member| self.holders.contains(member))
    }
}

impl TableHoldings {
    pub(crate) fn each(&self) -> impl Iterator<Item = (PartitionId, &Arc<Holding>)> {
        (0..).map(PartitionId).zip(&self.partitions)
    }

    fn at(&mut self, partition: PartitionId) -> &mut Holding {
        self.is_settled = false;
        Arc::make_mut(&mut self.partitions[usize::from(partition.0)])
    }
}

/// Each copy in which `member` has another role `after`, with that role. To a store, a new
/// table begins as backups of everything.
pub(crate) fn new_roles(
    before: &Holdings,
    after: &Holdings,
    member: MemberId,
) -> Vec<(TableId, PartitionId, Option<Role>)> {
    let mut changed = Vec::new();
    for (&id, table) in after {
        let earlier = before.get(&id);
        for (partition, holding) in
            table.each().take_while(|_| earlier.is_none_or(|it| !Arc::ptr_eq(it, table)))
        {
            let old_role =
                |earlier: &Arc<TableHoldings>| earlier.partitions[usize::from(partition.0)].role_of(member);
            let (old, new) = (earlier.map_or(Some(Role::Backup), old_role), holding.role_of(member));
            changed.extend((old != new).then_some((id, partition, new)));
        }
    }
    changed
}

impl ClusterState {
    /// The partitions that `table` has: only partition 0 if it is replicated.
    pub fn partitions(&self, table: &Table) -> impl ExactSizeIterator<Item = PartitionId> + use<> {
        let replicated = table.placement == Placement::Replicated;
        (0..if replicated { 1 } else { self.partition_map.partition_count() }).map(PartitionId)
    }

    /// The members with a copy of a partition, primary first. Any of them can serve any read.
    /// It also answers for a table that a transaction is creating.
    pub fn holders(&self, table: &Table, partition: PartitionId) -> &[MemberId] {
        match self.logged_holding(table.id, partition) {
            Some(holding) => &holding.holders,
            None if table.placement == Placement::Replicated => &self.roster.hosts,
            None => self.roster.host_map.owners(partition, table.backups),
        }
    }

    pub fn holding(&self, table: &Table, partition: PartitionId) -> Arc<Holding> {
        let new =
            || Arc::new(Holding { holders: self.holders(table, partition).to_vec(), ..Holding::default() });
        self.logged_holding(table.id, partition).map_or_else(new, Arc::clone)
    }

    pub(crate) fn logged_holding(&self, table: TableId, partition: PartitionId) -> Option<&Arc<Holding>> {
        self.holdings.get(&table)?.partitions.get(usize::from(partition.0))
    }

    /// The partitions of `table` of which `member` has a copy.
    pub fn held_by(&self, table: &Table, member: MemberId) -> Vec<PartitionId> {
        self.partitions(table).filter(|&partition| self.holders(table, partition).contains(&member)).collect()
    }

    pub(crate) fn has_table(&self, table: TableId) -> bool {
        self.holdings.contains_key(&table)
    }

    fn targets(&self, table: &TableHoldings, partition: PartitionId) -> &[MemberId] {
        if table.is_replicated {
            &self.roster.seated
        } else {
            self.partition_map.owners(partition, table.backups)
        }
    }

    /// The holder that should take over as primary, if one should and can.
    fn successor(&self, holding: &Holding, targets: &[MemberId]) -> Option<MemberId> {
        let (primary, mut holders) = (holding.primary(), holding.holders.iter());
        let can_lead = |member: &&MemberId| self.is_up(**member) && holding.holders.contains(member);
        let successor = match self.is_up(primary) {
            true => targets.first().filter(can_lead),
            false => targets.iter().chain(holders.clone()).find(can_lead),
        };
        let stand_in = || holders.find(|&&holder| !self.serves(primary) && self.serves(holder));
        successor.or_else(stand_in).copied().filter(|&successor| successor != primary)
    }

    fn is_served(&self, holding: &Holding) -> bool {
        self.serves(holding.primary())
    }

    /// The partitions that are not where the map wants them, each with the members that it wants.
    fn unsettled(&self) -> impl Iterator<Item = (TableId, PartitionId, &Holding, &[MemberId])> {
        self.holdings.iter().filter(|(_, table)| !table.is_settled).flat_map(move |(&id, table)| {
            table
                .each()
                .map(move |(partition, holding)| (id, partition, &**holding, self.targets(table, partition)))
        })
    }

    /// The copies that `member` is to fill. Replicated tables come first, since joins need them.
    pub(crate) fn due_to_fill(&self, member: MemberId) -> Vec<CopyAt> {
        let due =
            self.unsettled().filter_map(|(table, partition, holding, _)| match holding.role_of(member)? {
                Role::Incoming(since) => Some((table, partition, since)),
                Role::Primary | Role::Backup => None,
            });
        let mut due: Vec<_> = due.collect();
        due.sort_by_key(|&(table, partition, _)| (!self.holdings[&table].is_replicated, partition));
        due
    }

    /// The primaries that `member` is to hand over.
    pub(crate) fn due_to_hand_over(&self, member: MemberId) -> Vec<CopyAt> {
        let due = self.unsettled().filter(|(_, _, holding, targets)| {
            holding.primary() == member && self.successor(holding, targets).is_some()
        });
        due.map(|(table, partition, holding, _)| (table, partition, holding.epoch)).collect()
    }

    /// The partitions of which some table has a copy on its way, or a primary about to change.
    pub fn moving_partitions(&self) -> BTreeSet<PartitionId> {
        let moving = self.unsettled().filter(|(_, _, holding, targets)| {
            !holding.incoming.is_empty() || self.successor(holding, targets).is_some()
        });
        moving.map(|(_, partition, ..)| partition).collect()
    }

    /// Whether a member is leaving, and nothing depends on it any more. It keeps its replicated tables to
    /// the end, since the others' rows are joined with them there.
    pub(crate) fn is_drained(&self, member: MemberId) -> bool {
        let needs_it = |(table, _, holding, targets): (TableId, _, &Holding, &[MemberId])| {
            let table = &self.holdings[&table];
            let copies = targets.iter().filter(|target| holding.holders.contains(target)).count();
            let is_short = copies < targets.len().min(usize::from(table.backups) + 1);
            holding.holders.contains(&member)
                && (!table.is_replicated || is_short || holding.primary() == member)
        };
        self.is_leaving(member) && !self.roster.seated.contains(&member) && !self.unsettled().any(needs_it)
    }

    fn edit_holding(&mut self, table: TableId, partition: PartitionId, edit: impl FnOnce(&mut Holding)) {
        if let Some(table) = Arc::make_mut(&mut self.holdings).get_mut(&table) {
            edit(Arc::make_mut(table).at(partition));
        }
    }

    pub(crate) fn place_table(&mut self, table: &Table) {
        let holdings = TableHoldings {
            backups: table.backups,
            is_replicated: table.placement == Placement::Replicated,
            partitions: self.partitions(table).map(|partition| self.holding(table, partition)).collect(),
            is_settled: false,
        };
        Arc::make_mut(&mut self.holdings).insert(table.id, Arc::new(holdings));
    }

    pub(crate) fn count_filled(&mut self, member: MemberId, copies: &[CopyAt], version: CommitVersion) {
        for &(table, partition, since) in copies {
            self.edit_holding(table, partition, |holding| {
                if holding.incoming.contains(&(member, since)) {
                    holding.incoming.retain(|incoming| incoming.0 != member);
                    holding.holders.push(member);
                }
            });
        }
        self.settle(version);
    }

    pub(crate) fn hand_over(&mut self, copies: &[CopyAt], version: CommitVersion) {
        for &(table, partition, epoch) in copies {
            if let Some(holding) = self.logged_holding(table, partition).filter(|now| now.epoch == epoch)
                && let Some(successor) =
                    self.successor(holding, self.targets(&self.holdings[&table], partition))
            {
                self.edit_holding(table, partition, |holding| holding.promote(successor, version));
                self.last_epoch = version;
            }
        }
        self.settle(version);
    }

    /// Whether a large write would leave a partition with too few copies, for no better reason than that
    /// some of them moved after its rows were sent.
    pub(crate) fn would_thin_out(&self, staged: &Staged) -> bool {
        staged.reached.iter().any(|(table, partition, reached)| {
            self.logged_holding(*table, *partition).is_some_and(|holding| {
                let (kept, missed): (Vec<MemberId>, Vec<_>) =
                    holding.holders.iter().partition(|holder| reached.contains(holder));
                kept.len() <= self.holdings[table].backups.into()
                    && missed.iter().any(|holder| !staged.left_out.contains(holder))
            })
        })
    }

    /// Takes the copies that a large write did not reach out of sync, and says whether there were any.
    pub(crate) fn drop_unreached(&mut self, staged: &Staged) -> bool {
        let mut any = false;
        for (table, partition, reached) in &staged.reached {
            let is_missed = |member| !reached.contains(&member);
            if self.logged_holding(*table, *partition).is_some_and(|now| now.recipients().any(is_missed)) {
                any = true;
                self.edit_holding(*table, *partition, |holding| {
                    holding.holders.retain(|holder| reached.contains(holder));
                    holding.incoming.retain(|incoming| reached.contains(&incoming.0));
                });
            }
        }
        any
    }

    /// For when the map or a member's standing has changed.
    pub(crate) fn settle_all(&mut self, version: CommitVersion) {
        for table in Arc::make_mut(&mut self.holdings).values_mut() {
            Arc::make_mut(table).is_settled = false;
        }
        self.settle(version);
    }

    pub(crate) fn settle(&mut self, version: CommitVersion) {
        self.revise(|state, _, _, holding, targets| state.with_stand_ins(holding, targets, version));

        // A copy stays until all tables have arrived, so that some member can always join them.
        let mut has_arrived = vec![true; self.partition_map.partition_count().into()];
        for (table, partition, holding, targets) in self.unsettled().filter(|now| self.is_served(now.2)) {
            if self.holdings[&table].is_replicated {
                for (partition, arrived) in self.partition_map.partitions().zip(&mut has_arrived) {
                    *arrived &= holding.holders.contains(&self.partition_map.primary(partition));
                }
            } else {
                has_arrived[usize::from(partition.0)] &= holding.holds_all(targets);
            }
        }
        self.revise(|state, table, partition, holding, targets| {
            let is_safe = has_arrived[usize::from(partition.0)]
                && holding.holds_all(targets)
                && targets.iter().all(|&target| state.is_up(target));
            // With too few members, a lost one's copy is better than none.
            let is_spare = |member: &MemberId| {
                !targets.contains(member)
                    && *member != holding.primary()
                    && (state.is_leaving(*member) || targets.len() > table.backups.into())
            };
            (is_safe && !table.is_replicated && holding.holders.iter().any(is_spare)).then(|| Holding {
                holders: holding.holders.iter().copied().filter(|holder| !is_spare(holder)).collect(),
                ..holding.clone()
            })
        });

        let unsettled = self.holdings.iter().filter(|(_, table)| !table.is_settled);
        let has_settled = |(_, table): &(&TableId, &Arc<TableHoldings>)| {
            table.each().all(|(partition, holding)| {
                let targets = self.targets(table, partition);
                holding.holders.len() == targets.len()
                    && holding.holds_all(targets)
                    && self.successor(holding, targets).is_none()
            })
        };
        for id in unsettled.filter(has_settled).map(|(&id, _)| id).collect::<Vec<_>>() {
            let holdings = Arc::make_mut(&mut self.holdings);
            holdings.entry(id).and_modify(|table| Arc::make_mut(table).is_settled = true);
        }
    }

    /// Replaces the unsettled holdings for which `revised` has a better one.
    fn revise(
        &mut self,
        revised: impl Fn(&Self, &TableHoldings, PartitionId, &Holding, &[MemberId]) -> Option<Holding>,
    ) {
        let revisions = self.unsettled().filter_map(|(table, partition, holding, targets)| {
            Some((table, partition, revised(self, &self.holdings[&table], partition, holding, targets)?))
        });
        for (table, partition, revision) in revisions.collect::<Vec<_>>() {
            self.last_epoch = self.last_epoch.max(revision.epoch);
            self.edit_holding(table, partition, |holding| *holding = revision);
        }
    }

    /// The holding after failing over, and with the right members incoming, if that is another.
    fn with_stand_ins(&self, old: &Holding, targets: &[MemberId], version: CommitVersion) -> Option<Holding> {
        let mut new = old.clone();
        if let Some(successor) = self.successor(old, targets).filter(|_| !self.is_served(old)) {
            new.promote(successor, version);
        }
        // Until some holder serves, there is no source to fill from and no write to miss.
        let is_served = self.is_served(&new);
        new.holders.retain(|&holder| !(self.is_removed(holder) || is_served && self.is_absent(holder)));
        let lacks = |member: &&MemberId| is_served && self.is_up(**member) && !new.holders.contains(member);
        let incoming = |&member| {
            old.incoming.iter().copied().find(|incoming| incoming.0 == member).unwrap_or((member, version))
        };
        new.incoming = targets.iter().filter(lacks).map(incoming).collect();
        (new != *old).then_some(new)
    }
}
