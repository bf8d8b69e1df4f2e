//! Seeded histories on a primary and its backup, against maps of rows and lists of locks.
//!
//! Several transactions at a time insert, delete, update and lock, row by row or in bulk, and take
//! statements back. Meanwhile each copy compacts, checkpoints and restarts, and the backup misses commits.

use std::collections::{BTreeMap, BTreeSet};

use arrow::array::ArrayRef;
use bytes::Bytes;
use kindred_catalog::keys::KeyBytes;
use kindred_catalog::{CommitVersion, PartitionId, ReadView, SqlType, Table, TransactionId};
use kindred_storage::{Claim, Intent, LoadOutcome, LockMode, Manifest, Refill, Segment};
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{Rng, SeedableRng};

use crate::fixture::{DELETE, Fixture, Row, claim, sorted, table, transaction};

const MODES: [LockMode; 4] = [LockMode::KeyShare, LockMode::Share, LockMode::NoKeyUpdate, LockMode::Update];
/// PostgreSQL's table of which of `MODES` conflict.
const CONFLICTS: [[u8; 4]; 4] = [[0, 0, 0, 1], [0, 0, 1, 1], [0, 1, 1, 1], [1, 1, 1, 1]];

const TYPES: [SqlType; 10] = [
    SqlType::Boolean,
    SqlType::SmallInt,
    SqlType::BigInt,
    SqlType::Real,
    SqlType::Double,
    SqlType::Numeric(None),
    SqlType::Numeric(Some((12, 1))),
    SqlType::Text,
    SqlType::Date,
    SqlType::Uuid,
];

/// A value as it prints. Some that print differently are equal.
fn value(rng: &mut StdRng, sql_type: SqlType, spread: i32) -> String {
    let number = rng.random_range(-spread..spread);
    match sql_type {
        SqlType::Real | SqlType::Double if rng.random_ratio(1, 20) => {
            ["NaN", "-0", "0", "-Infinity"].choose(rng).unwrap().to_string()
        }
        SqlType::Numeric(None) => format!("{number}{}", ["", ".0", ".00", ".5"].choose(rng).unwrap()),
        SqlType::Numeric(_) => format!("{number}.5"),
        SqlType::Text => format!("{}{number}", "é".repeat(rng.random_range(0..2))),
        SqlType::Boolean => ["t", "f"][usize::from(number < 0)].to_owned(),
        SqlType::Date => format!("{}-01-01", 1970 + number),
        SqlType::Uuid => format!("{number:08x}-0000-0000-0000-000000000000"),
        _ => number.to_string(),
    }
}

fn keys(columns: &[ArrayRef]) -> Vec<Vec<u8>> {
    if columns.is_empty() {
        Vec::new()
    } else {
        KeyBytes::encode(columns).unwrap().iter().map(Vec::from).collect()
    }
}

fn check_shape(table: &Table, segment: &Segment) {
    let keys_of = |positions: &[usize]| {
        keys(
            &positions
                .iter()
                .map(|&position| segment.column(table.columns[position].id).clone())
                .collect::<Vec<_>>(),
        )
    };
    assert!(segment.rows() > 0);
    assert!(keys_of(&table.sort_columns()).is_sorted());
    let (run_keys, mut start, mut by_runs) = (keys(segment.run_keys()), 0, Vec::new());
    assert!(run_keys.is_sorted_by(|a, b| a < b));
    assert_eq!(run_keys.len(), segment.run_ends().len());
    for (key, &end) in run_keys.iter().zip(segment.run_ends()) {
        by_runs.extend((std::mem::replace(&mut start, end)..end).map(|_| key.clone()));
    }
    assert_eq!(by_runs, keys_of(table.affinity()));
}

/// By stored key, each row and the version that wrote it.
type Rows = BTreeMap<Bytes, (Row, u64)>;

struct Write {
    claim: Claim,
    rows: Vec<Row>,
    keys: Vec<Bytes>,
}

struct Open {
    id: TransactionId,
    statement: u32,
    writes: Vec<Write>,
    locks: Vec<(u32, Bytes, LockMode)>,
    is_large: bool,
}

impl Open {
    /// `rows` after the writes of the statements before `statement`.
    fn overlay(&self, mut rows: Rows, statement: u32, version: u64) -> Rows {
        for write in self.writes.iter().filter(|write| write.claim.statement < statement) {
            for (key, row) in write.keys.iter().zip(&write.rows) {
                match write.claim.intent {
                    Intent::Insert => rows.insert(key.clone(), (row.clone(), version)),
                    _ => rows.remove(key),
                };
            }
        }
        rows
    }

    /// The keys that a claim in `mode` must wait for.
    fn blocked(&self, mode: LockMode) -> impl Iterator<Item = &Bytes> {
        let inserts = self.writes.iter().filter(|write| write.claim.intent == Intent::Insert);
        let inserted = inserts.flat_map(|write| &write.keys).map(|key| (key, LockMode::NoKeyUpdate));
        let held = self.locks.iter().map(|(_, key, held)| (key, *held)).chain(inserted);
        held.filter(move |&(_, held)| CONFLICTS[held as usize][mode as usize] == 1).map(|(key, _)| key)
    }
}

#[derive(Clone)]
enum Logged {
    Record(Vec<(Intent, Vec<Row>)>),
    Staged(TransactionId),
    Missed(PartitionId),
}

struct Member {
    fixture: Fixture,
    saved: (Manifest, CommitVersion),
    log: Vec<Logged>,
}

impl Member {
    fn apply(&mut self, logged: Logged) {
        match &logged {
            Logged::Record(writes) => self.fixture.commit_in_record_all(writes),
            &Logged::Staged(id) => self.fixture.advance(|store, _, version| store.commit_staged(id, version)),
            &Logged::Missed(partition) => {
                self.fixture.advance(|store, table, version| store.fall_behind(table, partition, version));
            }
        }
        self.log.push(logged);
    }

    fn restart(&mut self) {
        let (manifest, version) = self.saved.clone();
        self.fixture.reopen();
        self.fixture.store.restore(manifest, version).unwrap();
        self.fixture.version = version;
        std::mem::take(&mut self.log).into_iter().for_each(|logged| self.apply(logged));
        self.fixture.store.finish_recovery(CommitVersion(0)).unwrap();
    }
}

struct World {
    rng: StdRng,
    primary: Member,
    backup: Member,
    /// Of the backup's copies, each with the rows that it is about to get.
    refills: Vec<(Refill, Vec<kindred_storage::Chunk>, CommitVersion)>,
    history: Vec<Rows>,
    /// The last version that wrote to each key.
    touched: BTreeMap<Bytes, u64>,
    /// The oldest version that both members can serve.
    horizon: u64,
    open: Vec<Open>,
    next_id: u64,
    sizes: &'static [usize],
    spread: i32,
    seen: BTreeMap<&'static str, usize>,
}

impl World {
    fn note(&mut self, event: &'static str) {
        *self.seen.entry(event).or_default() += 1;
    }

    fn version(&self) -> u64 {
        self.history.len() as u64 - 1
    }

    fn latest(&self) -> Rows {
        self.history[self.history.len() - 1].clone()
    }

    fn new_row(&mut self) -> Row {
        let (table, rng) = (&self.primary.fixture.table, &mut self.rng);
        self.next_id += 1;
        let cell = |at: usize| match at {
            _ if table.row_id() == Some(at) => self.next_id.to_string(),
            _ if !table.key_columns().contains(&at) && rng.random_ratio(1, 10) => "null".to_owned(),
            _ => value(rng, table.columns[at].sql_type, self.spread),
        };
        (0..table.columns.len()).map(cell).collect()
    }

    fn keys_of(&self, rows: &[Row]) -> Vec<Bytes> {
        self.primary.fixture.encode(DELETE, rows).into_iter().map(|key| key.key).collect()
    }

    /// Makes one claim, checks the answer, and says whether it was granted.
    fn claim(&mut self, open: &mut Open, intent: Intent, rows: Vec<Row>) -> bool {
        let since = self.rng.random_range(self.horizon..=self.version());
        let claim = Claim { since: Some(CommitVersion(since)), ..claim(open.id, open.statement, intent) };
        let mode =
            if let Intent::Delete(mode) | Intent::Lock(mode) = intent { mode } else { LockMode::NoKeyUpdate };
        let (keys, latest) = (self.keys_of(&rows), self.latest());
        let blocked: BTreeSet<_> = self
            .open
            .iter()
            .flat_map(|other| other.blocked(mode).map(|key| (key.clone(), other.id)))
            .collect();
        let is_blocked =
            |key: &Bytes| self.open.iter().any(|other| blocked.contains(&(key.clone(), other.id)));
        let first_blocked = keys.iter().position(is_blocked);

        let mut own = open.overlay(latest.clone(), u32::MAX, u64::MAX);
        let mut written: BTreeSet<_> = open.writes.iter().flat_map(|write| write.keys.clone()).collect();
        // For each key: its row, whether it must count as changed, and whether it may.
        let mut expected = Vec::new();
        for (key, row) in keys.iter().zip(&rows) {
            let is_changed =
                self.history[since as usize].get(key) != latest.get(key) && !written.contains(key);
            expected.push((
                own.get(key).map(|own| own.0.clone()),
                is_changed,
                self.touched.get(key) > Some(&since),
            ));
            match intent {
                Intent::Insert => drop(own.entry(key.clone()).or_insert((row.clone(), u64::MAX))),
                Intent::Delete(_) => drop(own.remove(key)),
                Intent::Lock(_) => continue,
            }
            written.insert(key.clone());
        }
        let first_taken = expected.iter().position(|(row, ..)| intent == Intent::Insert && row.is_some());

        let (primary, backup) = (&self.primary.fixture, &self.backup.fixture);
        let is_bulk = rows.len() > 300 || self.rng.random_ratio(1, 4);
        if is_bulk {
            match primary.claim_load(claim, &rows) {
                LoadOutcome::Blocked(by) => {
                    assert!(keys.iter().any(|key| blocked.contains(&(key.clone(), by))))
                }
                LoadOutcome::Duplicate(_) if first_blocked.is_some() => assert!(first_taken.is_some()),
                LoadOutcome::Duplicate(found) => assert_eq!(Some(found.position as usize), first_taken),
                LoadOutcome::Claimed(is_changed) => {
                    assert_eq!((first_blocked, first_taken), (None, None));
                    assert!(if is_changed {
                        expected.iter().any(|key| key.2)
                    } else {
                        !expected.iter().any(|key| key.1)
                    });
                }
            }
        } else {
            let progress = primary
                .store
                .claim_rows(&claim, primary.table.id, &primary.encode(intent, &rows), true)
                .unwrap();
            assert_eq!(progress.found.len(), first_blocked.unwrap_or(rows.len()));
            assert_eq!(
                progress.blocker.map(|by| blocked.contains(&(keys[progress.found.len()].clone(), by))),
                first_blocked.map(|_| true)
            );
            for (found, (row, must, may)) in progress.found.iter().zip(&expected) {
                assert_eq!(found.row.as_ref().map(|values| primary.decode(values)), *row);
                assert!(if found.is_changed { *may } else { !must });
            }
        }
        if first_blocked.or(first_taken).is_some() {
            self.note(if first_blocked.is_some() { "blocked" } else { "duplicate" });
            return false;
        }
        if intent != Intent::Insert {
            open.locks.extend(keys.iter().map(|key| (open.statement, key.clone(), mode)));
        }
        if !matches!(intent, Intent::Lock(_)) {
            if is_bulk {
                backup.sort_load(claim, &rows, false);
            } else {
                backup.store.copy_rows(&claim, backup.table.id, &backup.encode(intent, &rows)).unwrap();
            }
            open.is_large |= is_bulk;
            open.writes.push(Write { claim, rows, keys });
        }
        true
    }

    fn roll_back(&self, open: &mut Open, kept: u32, keeps_locks: bool) {
        for member in [&self.primary, &self.backup] {
            member.fixture.store.roll_back(open.id, kept, open.statement, keeps_locks).unwrap();
        }
        open.writes.retain(|write| write.claim.statement <= kept);
        open.locks.retain(|lock| keeps_locks || lock.0 <= kept);
    }

    fn run_statement(&mut self, open: &mut Open) {
        open.statement += 1;
        let count = *self.sizes.choose(&mut self.rng).unwrap();
        let visible = open.overlay(self.latest(), u32::MAX, 0);
        let old: Vec<_> = visible
            .values()
            .choose_multiple(&mut self.rng, count)
            .into_iter()
            .map(|row| row.0.clone())
            .collect();
        let mut new: Vec<_> = (0..count).map(|_| self.new_row()).collect();
        let with_a_stray = [&old[..], &new[..1]].concat();
        let mode = *MODES.choose(&mut self.rng).unwrap();
        let is_granted = match self.rng.random_range(0..8) {
            0 => self.claim(open, Intent::Lock(mode), with_a_stray),
            1 => self.claim(open, DELETE, with_a_stray),
            2..5 if !old.is_empty() => {
                let kept = self.primary.fixture.table.sort_columns();
                new.truncate(old.len());
                new.iter_mut()
                    .zip(&old)
                    .for_each(|(new, old)| kept.iter().for_each(|&at| new[at] = old[at].clone()));
                self.claim(open, Intent::Delete(LockMode::NoKeyUpdate), old)
                    && self.claim(open, Intent::Insert, new)
            }
            _ => {
                if self.rng.random_ratio(3, 4) {
                    let (mut keys, mut taken) =
                        (self.keys_of(&new).into_iter(), BTreeSet::from_iter(visible.into_keys()));
                    new.retain(|_| taken.insert(keys.next().unwrap()));
                }
                self.claim(open, Intent::Insert, new)
            }
        };
        if !is_granted {
            self.roll_back(open, open.statement - 1, false);
        }
    }

    fn commit(&mut self, open: &Open) {
        let version = self.version() + 1;
        self.history.push(open.overlay(self.latest(), u32::MAX, version));
        self.touched
            .extend(open.writes.iter().flat_map(|write| &write.keys).map(|key| (key.clone(), version)));
        let writes = open.writes.iter().map(|write| (write.claim.intent, write.rows.clone()));
        let logged = if open.is_large { Logged::Staged(open.id) } else { Logged::Record(writes.collect()) };
        for member in [&mut self.primary, &mut self.backup] {
            if open.is_large {
                member.fixture.store.stage(open.id, &[member.fixture.table.id]).unwrap();
            }
            member.apply(logged.clone());
        }
        self.note(if open.is_large { "staged" } else { "logged" });
    }

    fn step_a_transaction(&mut self) {
        if self.open.len() < self.rng.random_range(1..4) {
            self.next_id += 1;
            let id = transaction(self.next_id);
            self.open.push(Open { id, statement: 0, writes: Vec::new(), locks: Vec::new(), is_large: false });
        }
        let mut open = self.open.swap_remove(self.rng.random_range(0..self.open.len()));
        match self.rng.random_range(0..20) {
            ending @ 0..6 if open.statement > 0 => {
                if ending > 0 {
                    self.commit(&open);
                }
                [&self.primary, &self.backup].iter().for_each(|member| member.fixture.store.release(open.id));
                return;
            }
            6 | 7 => {
                let (kept, keeps_locks) = (self.rng.random_range(0..=open.statement), self.rng.random());
                self.roll_back(&mut open, kept, keeps_locks);
                self.note("rolled back");
            }
            _ => self.run_statement(&mut open),
        }
        self.open.push(open);
    }

    fn step_a_member(&mut self) {
        let (version, is_primary) = (self.version(), self.rng.random());
        let member = if is_primary { &mut self.primary } else { &mut self.backup };
        match self.rng.random_range(0..16) {
            0 => {
                self.horizon = self.horizon.max(member.saved.1.0);
                self.refills.clear();
                member.restart();
                for open in std::mem::take(&mut self.open) {
                    [&self.primary, &self.backup]
                        .iter()
                        .for_each(|member| member.fixture.store.release(open.id));
                }
                self.note("restarted");
            }
            1..5 => {
                (member.saved, member.log) =
                    ((member.fixture.checkpoint(), member.fixture.version), Vec::new())
            }
            5 => {
                self.history.push(self.latest());
                self.primary.apply(Logged::Record(Vec::new()));
                self.backup
                    .apply(Logged::Missed(*self.primary.fixture.partitions.choose(&mut self.rng).unwrap()));
            }
            _ => {
                self.horizon = self.rng.random_range(self.horizon..=version);
                member.fixture.store.compact(CommitVersion(self.horizon)).unwrap();
            }
        }
    }

    /// Finishes the refills under way, or begins new ones.
    fn step_refills(&mut self) {
        let (primary, store) = (&self.primary.fixture, self.backup.fixture.store.clone());
        if self.refills.is_empty() {
            for partition in self.backup.fixture.copies_behind() {
                let refill = store.refill(primary.table.id, partition).unwrap();
                self.refills.push((refill, primary.pages(partition, primary.version).0, primary.version));
            }
            return;
        }
        for (refill, chunks, version) in std::mem::take(&mut self.refills) {
            if refill.finish(chunks, version).is_ok() {
                self.horizon = self.horizon.max(version.0);
                self.note("refilled");
            }
        }
    }

    fn check_a_view(&mut self) {
        let is_primary = self.rng.random() || !self.backup.fixture.copies_behind().is_empty();
        let version = self.rng.random_range(self.horizon..=self.version());
        let (view, expected) = match self.open.choose(&mut self.rng) {
            Some(open) if self.rng.random() => {
                let statement = self.rng.random_range(1..=open.statement + 1);
                let view =
                    ReadView { own_writes: Some((open.id, statement)), ..self.primary.fixture.latest() };
                (view, open.overlay(self.latest(), statement, 0))
            }
            _ => (
                ReadView { version: CommitVersion(version), own_writes: None },
                self.history[version as usize].clone(),
            ),
        };
        let fixture = if is_primary { &self.primary.fixture } else { &self.backup.fixture };
        let known = self.history.choose(&mut self.rng).unwrap().values().chain(expected.values());
        let sought: Vec<_> =
            known.choose_multiple(&mut self.rng, 8).into_iter().map(|row| row.0.clone()).collect();
        for key in fixture.encode(DELETE, &sought) {
            let found = fixture.store.get(fixture.table.id, &key, &view).unwrap();
            assert_eq!(
                found.map(|values| fixture.decode(&values)).as_ref(),
                expected.get(&key.key).map(|row| &row.0)
            );
        }
        // A scan seals the fresh rows, so most checks go without.
        if self.rng.random_ratio(1, 4) {
            assert_eq!(fixture.rows(view), sorted(expected.into_values().map(|row| row.0).collect()));
            fixture.segments(view).iter().for_each(|segment| check_shape(&fixture.table, segment));
        }
    }
}

/// Returns how often each kind of event happened.
fn run(seed: u64, is_large: bool) -> BTreeMap<&'static str, usize> {
    println!("seed {seed}");
    let mut rng = StdRng::seed_from_u64(seed);
    let types: Vec<_> =
        (0..3).map(|_| if is_large { SqlType::BigInt } else { *TYPES.choose(&mut rng).unwrap() }).collect();
    let shapes: [(&[usize], &[usize]); 7] = [
        (&[0], &[0]),
        (&[1], &[0, 1]),
        (&[2, 0], &[0, 1, 2]),
        (&[0], &[]),
        (&[], &[1, 0]),
        (&[], &[]),
        (&[1], &[0]),
    ];
    let (affinity, key) = shapes[seed as usize % shapes.len()];
    let [primary, backup] = [(); 2].map(|()| Member {
        fixture: Fixture::new(table(&types, affinity, key), if is_large { 1 } else { 3 }),
        saved: Default::default(),
        log: Vec::new(),
    });
    let mut world = World {
        rng,
        primary,
        backup,
        refills: Vec::new(),
        history: vec![Rows::new()],
        touched: BTreeMap::new(),
        horizon: 0,
        open: Vec::new(),
        next_id: 0,
        sizes: if is_large { &[1, 5, 200, 4500] } else { &[1, 1, 1, 3, 3, 25, 90] },
        spread: if is_large { 100_000 } else { [400, 400, 20, 8][key.len()] },
        seen: BTreeMap::new(),
    };
    for _ in 0..if is_large { 70 } else { 160 } {
        match world.rng.random_range(0..10) {
            0 | 1 => world.step_a_member(),
            2 => world.step_refills(),
            _ => world.step_a_transaction(),
        }
        world.check_a_view();
    }
    world.seen
}

/// `KINDRED_TEST_ROUNDS` multiplies the number of seeds.
fn seeds(count: u64) -> std::ops::Range<u64> {
    0..count * std::env::var("KINDRED_TEST_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap())
}

#[test]
fn every_view_and_every_claim_finds_what_the_model_does() {
    let runs: Vec<_> = seeds(14).map(|seed| run(seed, false)).collect();
    for event in ["blocked", "duplicate", "staged", "logged", "rolled back", "restarted", "refilled"] {
        assert!(runs.iter().filter_map(|seen| seen.get(event)).sum::<usize>() >= 7, "{event}");
    }
}

#[test]
fn so_they_do_in_large_segments() {
    assert!(seeds(1).map(|seed| run(seed, true)).all(|seen| seen.contains_key("staged")));
}
