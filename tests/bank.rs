//! The bank: many clients that write and audit through every member, and remember what they were told.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use tokio::time::sleep;
use tokio_postgres::{Config, Error};

use crate::harness::{Member, eventually};
use crate::session::{Session, describe, lines};

const ACCOUNTS: u64 = 40;
const COUNTERS: u64 = 5;
const PAUSE: Duration = Duration::from_millis(50);

/// The tables of events have no key, so only the commit protocol keeps a write from counting twice.
const SCHEMA: &str = "
    CREATE TABLE account (id BIGINT PRIMARY KEY, balance BIGINT NOT NULL) WITH (backups = 1);
    CREATE TABLE entry (write BIGINT, account BIGINT, amount BIGINT) WITH (affinity = 'account', backups = 1);
    CREATE TABLE event (write BIGINT, n BIGINT, amount BIGINT) WITH (affinity = 'n', backups = 1);
    CREATE TABLE bulletin (write BIGINT, n BIGINT, amount BIGINT) WITH (replicated = true);
    CREATE TABLE counter (id BIGINT PRIMARY KEY, hits BIGINT NOT NULL, last_write BIGINT) WITH (backups = 1);
    CREATE TABLE page (id BIGINT PRIMARY KEY, body TEXT) WITH (replicated = true)";

pub const TOTALS: &str = "
    SELECT (SELECT SUM(balance) FROM account), (SELECT count(*) FROM page),
           (SELECT coalesce(SUM(amount), 0) FROM event), (SELECT coalesce(SUM(amount), 0) FROM bulletin)";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Transfer,
    Upsert,
    Insert,
    Copy,
    /// Fills the log, so that it is purged past a member that is down.
    Rewrite,
    Audit,
    /// Looks for every hit that was acknowledged before it began, by key or by a scan.
    Recall,
}

const CLIENTS: [Kind; 11] = {
    use Kind::*;
    [Transfer, Transfer, Transfer, Upsert, Upsert, Insert, Insert, Copy, Rewrite, Audit, Recall]
};

struct Write {
    kind: Kind,
    /// How many rows of `entry`, `event` and `bulletin` carry its number, if it commits.
    rows: u64,
    /// `None` while it is unknown.
    is_committed: Option<bool>,
}

#[derive(Default)]
pub struct Bank {
    /// How long a client rests after each act. Without any, a test takes all the time that the machine has.
    rest: Duration,
    members: RefCell<Vec<Config>>,
    acknowledged_hits: [Cell<u64>; COUNTERS as usize],
    /// Each error but a deadlock, with the member that the client was connected to.
    failures: RefCell<Vec<(Config, String)>>,
    writes: RefCell<Vec<Write>>,
    successes: RefCell<BTreeMap<Kind, u64>>,
    is_done: Cell<bool>,
}

/// Whether a write that failed this way was committed. Only a crash's own errors are expected.
fn is_committed(error: &Error) -> Option<bool> {
    match error.code()?.code() {
        "40001" | "40P01" | "58000" => Some(false),
        state if state.starts_with("08") || state.starts_with("57P") => None,
        _ => panic!("{}", describe(error)),
    }
}

impl Bank {
    pub async fn open(members: &[Member], backups: u8) -> Self {
        let session = members[0].connect().await;
        session.run(&SCHEMA.replace("backups = 1", &format!("backups = {backups}"))).await;
        session.copy("COPY account FROM STDIN", &lines(0..ACCOUNTS, |id| format!("{id}\t0"))).await.unwrap();
        session.copy("COPY page FROM STDIN", &lines(0..10, |id| format!("{id}\t"))).await.unwrap();
        let bank = Self { rest: 4 * PAUSE, ..Self::default() };
        members.iter().for_each(|member| bank.add_branch(member));
        bank
    }

    pub fn without_rest(self) -> Self {
        Self { rest: Duration::ZERO, ..self }
    }

    pub fn add_branch(&self, member: &Member) {
        self.members.borrow_mut().push(member.client_config());
    }

    /// Keeps the clients busy from before `trouble` begins until all succeed after it.
    pub async fn endure(&self, trouble: impl Future<Output = ()>) {
        let mut rng = seeded();
        let work = join_all(CLIENTS.map(|kind| self.run(kind, StdRng::from_rng(&mut rng))));
        let watch = async {
            self.all_succeed_again().await;
            trouble.await;
            self.all_succeed_again().await;
            self.is_done.set(true);
        };
        tokio::join!(work, watch);
        println!("of {} tries, these succeeded: {:?}", self.writes.borrow().len(), self.successes.borrow());
    }

    async fn run(&self, kind: Kind, mut rng: StdRng) {
        while !self.is_done.get() {
            let member = self.members.borrow().choose(&mut rng).unwrap().clone();
            if let Ok(session) = Session::connect(&member).await {
                while !self.is_done.get() {
                    let Err(error) = self.act(kind, &session, &mut rng).await else {
                        // Transfers are cheap, and are what has locks when trouble comes.
                        sleep(if kind == Kind::Transfer { self.rest / 4 } else { self.rest }).await;
                        continue;
                    };
                    let state = error.code().map_or("", |state| state.code());
                    if state != "40P01" {
                        self.failures
                            .borrow_mut()
                            .push((member.clone(), format!("{kind:?}: {}", describe(&error))));
                    }
                    if !state.starts_with("40") || session.try_run("ROLLBACK").await.is_err() {
                        break;
                    }
                }
            }
            sleep(PAUSE).await;
        }
    }

    /// Statements outside transactions retry by themselves, so none may fail through a healthy member.
    pub async fn must_serve(&self, session: &Session) {
        let mut rng = StdRng::from_os_rng();
        for kind in [Kind::Insert, Kind::Upsert, Kind::Audit, Kind::Recall, Kind::Insert] {
            self.act(kind, session, &mut rng)
                .await
                .unwrap_or_else(|error| panic!("{kind:?}: {}", describe(&error)));
        }
    }

    /// Whether a read and a write succeed. If they do they must be right, as any client's.
    pub async fn is_served(&self, session: &Session) -> [bool; 2] {
        let mut rng = StdRng::from_os_rng();
        let read = self.act(Kind::Recall, session, &mut rng).await.is_ok();
        [read, self.act(Kind::Upsert, session, &mut rng).await.is_ok()]
    }

    /// The errors since the last call, but for those of the clients of `member`.
    pub fn failures_beside(&self, member: Option<&Member>) -> Vec<String> {
        let (failures, own) = (self.failures.take().into_iter(), member.map(Member::client_config));
        failures.filter(|(member, _)| Some(member) != own.as_ref()).map(|(_, failure)| failure).collect()
    }

    async fn act(&self, kind: Kind, session: &Session, rng: &mut StdRng) -> Result<(), Error> {
        let write = self.writes.borrow().len();
        let id = write as u64 % COUNTERS;
        let hits = &self.acknowledged_hits[id as usize];
        let table = ["event", "bulletin"].choose(rng).unwrap();
        let event = |n: u64| format!("{write},{n},{}", if n.is_multiple_of(2) { 7 } else { -7 });
        let (rows, sql) = match kind {
            Kind::Transfer => {
                let (from, to) = (rng.random_range(0..ACCOUNTS), rng.random_range(0..ACCOUNTS));
                let amount = rng.random_range(1..50);
                let sql = format!(
                    "BEGIN;
                     UPDATE account SET balance = balance - {amount} WHERE id = {from};
                     UPDATE account SET balance = balance + {amount} WHERE id = {to};
                     INSERT INTO entry VALUES ({write}, {from}, -{amount}), ({write}, {to}, {amount});
                     COMMIT"
                );
                (2, sql)
            }
            Kind::Upsert => {
                let update = "UPDATE SET hits = counter.hits + 1, last_write = excluded.last_write";
                (0, format!("INSERT INTO counter VALUES ({id}, 1, {write}) ON CONFLICT (id) DO {update}"))
            }
            Kind::Insert => {
                let values: Vec<_> = (0..20).map(|n| format!("({})", event(n))).collect();
                (20, format!("INSERT INTO {table} VALUES {}", values.join(", ")))
            }
            Kind::Copy => {
                (*[100, 8400].choose(rng).unwrap(), format!("COPY {table} FROM STDIN (FORMAT csv)"))
            }
            Kind::Rewrite => (0, format!("UPDATE page SET body = repeat('{}', 20000)", write % 10)),
            Kind::Audit => (0, TOTALS.to_owned()),
            Kind::Recall => {
                let key = ["id", "id + 0"].choose(rng).unwrap();
                (0, format!("SELECT hits FROM counter WHERE {key} = {id}"))
            }
        };
        self.writes.borrow_mut().push(Write { kind, rows, is_committed: None });
        let outcome = match kind {
            Kind::Copy => session.copy(&sql, &lines(0..rows, event)).await.map(drop),
            Kind::Audit => {
                session.try_run(&sql).await.map(|totals| assert_eq!(totals.rows[0].join("|"), "0|10|0|0"))
            }
            Kind::Recall => {
                let acknowledged = hits.get();
                session.try_run(&sql).await.map(|found| {
                    let found = found.rows.first().map_or(0, |row| row[0].parse().unwrap());
                    assert!(found >= acknowledged, "a stale read: {found} of {acknowledged} hits");
                })
            }
            Kind::Upsert => session.try_run(&sql).await.map(|_| hits.set(hits.get() + 1)),
            _ => session.try_run(&sql).await.map(drop),
        };
        self.writes.borrow_mut()[write].is_committed =
            outcome.as_ref().map_or_else(is_committed, |()| Some(true));
        *self.successes.borrow_mut().entry(kind).or_default() += u64::from(outcome.is_ok());
        if outcome.is_err() || kind >= Kind::Copy {
            sleep(PAUSE * if kind == Kind::Copy { 6 } else { 1 }).await;
        }
        outcome
    }

    pub async fn all_succeed_again(&self) {
        let before = self.successes.borrow().clone();
        let has_succeeded =
            |kind| self.successes.borrow().get(kind).unwrap_or(&0) > before.get(kind).unwrap_or(&0);
        eventually("every kind of client succeeds", async || CLIENTS.iter().all(has_succeeded)).await;
    }

    pub async fn check(&self, session: &Session) {
        assert_eq!(session.row(TOTALS).await, "0|10|0|0");
        let numbers = async |sql| -> BTreeMap<u64, u64> {
            session
                .run(sql)
                .await
                .rows
                .iter()
                .map(|row| (row[0].parse().unwrap(), row[1].parse().unwrap()))
                .collect()
        };
        let found = numbers(
            "SELECT write, count(*) FROM (SELECT write FROM entry UNION ALL SELECT write FROM event
                 UNION ALL SELECT write FROM bulletin) AS written GROUP BY write",
        )
        .await;
        let hits = numbers("SELECT id, hits FROM counter").await;
        let unexplained = "SELECT id FROM account
            WHERE balance <> (SELECT coalesce(SUM(amount), 0) FROM entry WHERE entry.account = account.id)";
        assert_eq!(session.rows(unexplained).await, [""; 0]);

        let mut possible_hits = [(0, 0); COUNTERS as usize];
        for (number, Write { kind, rows, is_committed }) in (0..).zip(&*self.writes.borrow()) {
            let (least, most) =
                (u64::from(*is_committed == Some(true)), u64::from(*is_committed != Some(false)));
            let found = found.get(&number).copied().unwrap_or(0);
            assert!(
                [least * rows, most * rows].contains(&found),
                "{kind:?} {number}, {is_committed:?}: {found} of {rows} rows"
            );
            if *kind == Kind::Upsert {
                let hits = &mut possible_hits[(number % COUNTERS) as usize];
                *hits = (hits.0 + least, hits.1 + most);
            }
        }
        for (id, (least, most)) in (0..).zip(possible_hits) {
            let hits = hits.get(&id).copied().unwrap_or(0);
            assert!((least..=most).contains(&hits), "counter {id} is {hits}, not {least} to {most}");
        }
    }
}

pub fn setting(name: &str) -> u64 {
    std::env::var(name).map_or(1, |value| value.parse().unwrap())
}

pub fn seeded() -> StdRng {
    StdRng::seed_from_u64(setting("KINDRED_TEST_SEED"))
}

pub async fn some_time(rng: &mut StdRng, milliseconds: u64) {
    sleep(Duration::from_millis(rng.random_range(0..milliseconds))).await;
}
