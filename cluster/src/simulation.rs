//! A seeded simulation of commits and moves, on the real rules of the replicated state.
//!
//! Members apply the log at their own pace, crash, and act on whatever state they have. Their proposals
//! are dropped, repeated and reordered, and the leader's opinions are random. Each transaction adds one
//! to a counter under its primary's lock, so a lock granted twice or a copy out of sync shows at once.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kindred_catalog::{
    CommitVersion, Edit, MemberId, Object, ObjectId, PartitionId, Placement, Table, TableId, TransactionId,
};
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{Rng, SeedableRng};

use crate::holdings::{Role, new_roles};
use crate::record::{Commit, EVERY_ATTEMPT, Staged};
use crate::roster::{Change, Status};
use crate::routing::reached;
use crate::state::{Footing, Tallies};
use crate::{ClusterState, Member};

const PARTITIONS: u16 = 5;
const STEPS: usize = 2500;
const MEMBERS_MAX: usize = 7;

/// Each partition of each table holds one counter.
type Key = (TableId, PartitionId);

#[derive(Clone)]
enum Proposal {
    Change(Change),
    /// With the counter, and the value that was read from it.
    Commit(Box<Commit>, Key, u64),
    Void(TransactionId, u32),
}

struct Entry {
    state: Arc<ClusterState>,
    counters: BTreeMap<Key, u64>,
    /// The counter that it raised, and for a large write the members that have the rows.
    raised: Option<(Key, Option<Vec<MemberId>>)>,
    decided: Option<TransactionId>,
}

struct Process {
    me: Member,
    applied: usize,
    /// Its whole copies.
    copies: BTreeMap<Key, u64>,
    locks: BTreeMap<Key, TransactionId>,
}

struct Open {
    commit: Commit,
    key: Key,
    read: u64,
    is_sent: bool,
}

struct World {
    rng: StdRng,
    log: Vec<Entry>,
    tallies: Tallies,
    in_flight: Vec<Proposal>,
    processes: Vec<Process>,
    open: Vec<Open>,
    committed: BTreeSet<TransactionId>,
    events: BTreeMap<&'static str, usize>,
}

fn empty_commit(transaction: TransactionId) -> Commit {
    Commit { transaction, ..Commit::default() }
}

impl World {
    fn new(seed: u64) -> Self {
        let mut state = ClusterState::default();
        state.found(MemberId(0), PARTITIONS, String::new());
        let first = Entry { state: Arc::new(state), counters: BTreeMap::new(), raised: None, decided: None };
        let (tallies, in_flight, processes, open, committed, events) = Default::default();
        let rng = StdRng::seed_from_u64(seed);
        let mut world =
            Self { rng, log: vec![first], tallies, in_flight, processes, open, committed, events };
        for _ in 0..3 {
            world.join();
            world.deliver_all();
        }
        let table = |(id, (placement, backups))| {
            let (object, schema, name) = (ObjectId(id), ObjectId::FIRST_SCHEMA, id.to_string());
            let table =
                Table { object, schema, name, id: TableId(id), placement, backups, ..Table::default() };
            Edit { before: None, after: Some(Object::Table(Arc::new(table))) }
        };
        let kinds = [
            (Placement::Spread, 0),
            (Placement::Spread, 1),
            (Placement::Spread, 2),
            (Placement::Replicated, 1),
        ];
        let creator = TransactionId { coordinator: MemberId(0), incarnation: 1, sequence: 0 };
        let commit = Commit { edits: (1 << 20..).zip(kinds).map(table).collect(), ..empty_commit(creator) };
        world.append(Proposal::Commit(Box::new(commit), (TableId(0), PartitionId(0)), 0));
        world
    }

    fn note(&mut self, event: &'static str) {
        *self.events.entry(event).or_default() += 1;
    }

    fn latest(&self) -> &Entry {
        &self.log[self.log.len() - 1]
    }

    fn propose(&mut self, change: Change) {
        self.in_flight.push(Proposal::Change(change));
    }

    fn join(&mut self) {
        let id = MemberId(self.processes.len() as u64);
        let zone =
            [None, Some("x".to_owned()), Some("y".to_owned())].choose(&mut self.rng).cloned().flatten();
        let me = Member { id, name: id.to_string(), address: id.to_string(), zone, incarnation: 1 };
        self.propose(Change::Start(me.clone()));
        self.processes.push(Process { me, applied: 0, copies: BTreeMap::new(), locks: BTreeMap::new() });
    }

    fn append(&mut self, proposal: Proposal) {
        let (before, version) = (self.latest().state.clone(), CommitVersion(self.log.len() as u64));
        let mut entry = Entry {
            state: before.clone(),
            counters: self.latest().counters.clone(),
            raised: None,
            decided: None,
        };
        match proposal {
            Proposal::Change(change) => Arc::make_mut(&mut entry.state).change(change, version),
            Proposal::Void(transaction, attempt) => {
                Arc::make_mut(&mut entry.state).void(transaction, attempt);
                entry.decided = (attempt == EVERY_ATTEMPT).then_some(transaction);
            }
            Proposal::Commit(commit, ..) if before.is_superseded(&commit) => self.note("superseded"),
            Proposal::Commit(commit, key, read) => {
                entry.decided = Some(commit.transaction);
                if entry.state.commit(&commit, version, &mut self.tallies).is_err() {
                    self.note("refused");
                } else if let Some(holding) = before.logged_holding(key.0, key.1) {
                    assert!(self.committed.insert(commit.transaction), "a commit counted twice");
                    let counter = entry.counters.entry(key).or_default();
                    assert_eq!(std::mem::replace(counter, read + 1), read, "an update was lost");
                    let reached = commit.staged.reached.first().map(|staged| staged.2.clone());
                    let counted =
                        holding.holders.iter().filter(|holder| !commit.staged.left_out.contains(holder));
                    let backups = before.catalog.table(ObjectId(key.0.0)).unwrap().backups;
                    let copies = entry.state.logged_holding(key.0, key.1).unwrap().holders.len();
                    assert!(
                        copies >= counted.count().min(usize::from(backups) + 1),
                        "a write has too few copies"
                    );
                    self.note(if reached.is_some() { "staged" } else { "logged" });
                    entry.raised = Some((key, reached));
                }
            }
        }
        for (_, holding) in entry.state.holdings.values().flat_map(|table| table.each()) {
            assert!(
                !holding.holders.is_empty()
                    && holding.recipients().all(|at| entry.state.member(at).is_some())
            );
        }
        self.log.push(entry);
    }

    fn deliver_all(&mut self) {
        std::mem::take(&mut self.in_flight).into_iter().for_each(|proposal| self.append(proposal));
    }

    fn deliver_one(&mut self) {
        let Some(at) = (0..self.in_flight.len()).choose(&mut self.rng) else { return };
        let proposal = self.in_flight.swap_remove(at);
        match self.rng.random_range(0..10) {
            0 => return,
            // A coordinator sends each attempt only once.
            1 | 2 if !matches!(proposal, Proposal::Commit(..)) => self.in_flight.push(proposal.clone()),
            _ => {}
        }
        self.append(proposal);
    }

    /// Has a member apply the log up to `end`, and checks each copy that the log counts on.
    fn apply(&mut self, member: usize, end: usize) {
        let process = &mut self.processes[member];
        let id = process.me.id;
        while process.applied < end {
            process.applied += 1;
            let (before, entry) = (&self.log[process.applied - 1].state, &self.log[process.applied]);
            for (&table, holdings) in
                entry.state.holdings.iter().filter(|(table, _)| !before.has_table(**table))
            {
                process.copies.extend(holdings.each().map(|(partition, _)| ((table, partition), 0)));
            }
            for (table, partition, role) in new_roles(&before.holdings, &entry.state.holdings, id) {
                if matches!(role, None | Some(Role::Incoming(_))) {
                    process.copies.remove(&(table, partition));
                }
            }
            // An excused member may never see the entry.
            if let Some((key, reached)) = entry.raised.as_ref().filter(|_| !before.is_absent(id))
                && reached.as_ref().is_none_or(|reached| reached.contains(&id))
            {
                process.copies.entry(*key).and_modify(|counter| *counter += 1);
            }
            process.locks.retain(|_, owner| Some(*owner) != entry.decided && !entry.state.is_aborted(*owner));
            for (&table, holdings) in entry.state.holdings.iter() {
                for (partition, _) in holdings.each().filter(|(_, holding)| holding.holders.contains(&id)) {
                    let expected = entry.counters.get(&(table, partition)).unwrap_or(&0);
                    assert_eq!(
                        process.copies.get(&(table, partition)),
                        Some(expected),
                        "a holder is out of sync"
                    );
                }
            }
            self.open.retain(|open| {
                Some(open.commit.transaction) != entry.decided || open.commit.transaction.coordinator != id
            });
        }
    }

    /// Does what the member's own state calls for, as its chores would.
    fn tend(&mut self, member: usize) {
        let process = &mut self.processes[member];
        let (me, Entry { state, counters, .. }) = (process.me.clone(), &self.log[process.applied]);
        let (filled, handed) = (state.due_to_fill(me.id), state.due_to_hand_over(me.id));
        for &(table, partition, _) in &filled {
            process
                .copies
                .entry((table, partition))
                .or_insert(counters.get(&(table, partition)).copied().unwrap_or(0));
        }
        let changes = [
            (state.member(me.id) != Some(&me) && !state.is_removed(me.id)).then(|| Change::Start(me.clone())),
            state.is_absent(me.id).then_some(Change::Back(me.id, CommitVersion(process.applied as u64))),
            state.is_drained(me.id).then_some(Change::Remove(me.id)),
            (!filled.is_empty()).then_some(Change::Filled(me.id, filled)),
            (!handed.is_empty()).then_some(Change::HandOver(handed)),
        ];
        changes.into_iter().flatten().for_each(|change| self.propose(change));
    }

    /// Locks a counter and reads it, by a route that may be long out of date.
    fn begin(&mut self, coordinator: usize, sequence: u64) {
        let Process { me, applied, .. } = &self.processes[coordinator];
        let (state, applied) = (self.log[*applied].state.clone(), *applied);
        let transaction = TransactionId { coordinator: me.id, incarnation: me.incarnation, sequence };
        let Some((&table, holdings)) = state.holdings.iter().choose(&mut self.rng) else { return };
        let (partition, route) = holdings.each().choose(&mut self.rng).unwrap();
        let (key, primary) = ((table, partition), route.primary());
        if state.member(me.id) != Some(me) {
            return;
        }
        self.apply(primary.0 as usize, applied);
        let holder = &mut self.processes[primary.0 as usize];
        let has_started = self.log[holder.applied].state.member(primary) == Some(&holder.me);
        let is_free =
            has_started && state.member(primary) == Some(&holder.me) && !holder.locks.contains_key(&key);
        let Some(&read) = holder.copies.get(&key).filter(|_| is_free) else { return };
        holder.locks.insert(key, transaction);
        let footing = Footing {
            holders: BTreeMap::from([(primary, holder.me.incarnation)]),
            routes: BTreeMap::from([(key, route.clone())]),
            began: CommitVersion(applied as u64),
            ..Footing::default()
        };
        let mut commit = Commit { footing, ..empty_commit(transaction) };
        if self.rng.random() {
            let left_out = route.recipients().filter(|_| self.rng.random_ratio(1, 6)).collect();
            let reached = vec![(table, partition, reached(route, &left_out).collect())];
            commit.staged = Staged { tables: vec![table], reached, left_out, ..Staged::default() };
        }
        self.open.push(Open { commit, key, read, is_sent: false });
    }

    /// Sends an attempt, or gives one up, or sends the next once its coordinator has applied that.
    fn press_on(&mut self) {
        let Some(open) = self.open.iter_mut().choose(&mut self.rng) else { return };
        let transaction = open.commit.transaction;
        let state = &self.log[self.processes[transaction.coordinator.0 as usize].applied].state;
        if state.is_superseded(&open.commit) {
            (open.commit.attempt, open.is_sent) = (open.commit.attempt + 1, false);
        }
        self.in_flight.push(match std::mem::replace(&mut open.is_sent, true) {
            false => Proposal::Commit(Box::new(open.commit.clone()), open.key, open.read),
            true if self.rng.random_ratio(1, 8) => Proposal::Void(transaction, EVERY_ATTEMPT),
            true => Proposal::Void(transaction, open.commit.attempt),
        });
    }

    fn mark(&mut self, member: MemberId, status: Status) {
        if let Some(presence) = self.latest().state.presence(member).filter(|now| now.status != status) {
            self.propose(Change::Mark(member, presence.since, status));
        }
    }

    fn step(&mut self, number: usize) {
        let member = self.rng.random_range(0..self.processes.len());
        let id = MemberId(member as u64);
        match self.rng.random_range(0..1000) {
            0..400 => self.deliver_one(),
            400..620 => {
                let end = self.log.len().saturating_sub(self.rng.random_range(1..5));
                self.apply(member, end);
            }
            620..740 => self.begin(member, number as u64 + 1),
            740..850 => self.press_on(),
            850..940 => self.tend(member),
            940..970 => self.mark(id, Status::Up),
            970..985 => {
                let status = *[Status::Stopping, Status::Down, Status::Lost].choose(&mut self.rng).unwrap();
                self.mark(id, status);
            }
            985..992 => {
                self.processes[member].me.incarnation += 1;
                self.processes[member].locks.clear();
                self.open.retain(|open| open.commit.transaction.coordinator != id);
            }
            992..996 => self.propose(Change::Excuse(id)),
            996..999 if self.processes.len() < MEMBERS_MAX => self.join(),
            999 => self.propose(Change::Leave(id)),
            _ => {}
        }
    }

    /// Once the faults stop, every copy gets to its place, and no other is left.
    fn calm_down(&mut self) {
        while {
            self.deliver_all();
            for member in 0..self.processes.len() {
                self.apply(member, self.log.len() - 1);
                self.tend(member);
                self.mark(MemberId(member as u64), Status::Up);
            }
            !self.in_flight.is_empty()
        } {
            assert!(self.log.len() < 2 * STEPS, "the moves never end");
        }
        let state = self.latest().state.clone();
        let mut copies = 0;
        for table in state.catalog.tables() {
            for partition in state.partitions(table) {
                let wanted = match table.placement {
                    Placement::Replicated => &state.roster.seated,
                    _ => state.partition_map.owners(partition, table.backups),
                };
                let holders = state.holders(table, partition);
                assert_eq!(
                    (holders[0], BTreeSet::from_iter(holders)),
                    (wanted[0], BTreeSet::from_iter(wanted))
                );
                copies += holders.len();
            }
        }
        assert_eq!(self.processes.iter().map(|process| process.copies.len()).sum::<usize>(), copies);
        assert!(state.members.iter().all(|member| !state.is_leaving(member.id)));
        self.events.insert("removed", state.roster.removed.len());
    }
}

#[test]
fn no_order_of_events_loses_a_write_doubles_one_or_strands_a_copy() {
    let rounds = std::env::var("KINDRED_TEST_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap());
    let mut events = BTreeMap::<_, usize>::new();
    for seed in 0..30 * rounds {
        println!("seed {seed}");
        let mut world = World::new(seed);
        (0..STEPS).for_each(|number| world.step(number));
        world.calm_down();
        world.events.into_iter().for_each(|(event, count)| *events.entry(event).or_default() += count);
    }
    println!("{events:?}");
    for event in ["logged", "staged", "refused", "superseded", "removed"] {
        assert!(events.get(event) > Some(&10), "too few were {event}: {events:?}");
    }
}
