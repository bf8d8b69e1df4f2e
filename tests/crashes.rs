//! Many clients write through every member, while members are killed at random moments.
//!
//! `KINDRED_TEST_ROUNDS` makes it that many times longer, and freezes members too.
//! `KINDRED_TEST_SEED` picks other moments.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rustix::process::Signal;
use tokio::time::sleep;
use tokio_postgres::{Config, Error};

use crate::harness::{Member, eventually};
use crate::power::Power;
use crate::process::MemberProcess;
use crate::session::{Session, describe, lines};

const ACCOUNTS: u64 = 40;
const COUNTERS: u64 = 5;
const PAUSE: Duration = Duration::from_millis(50);

/// The tables of events have no key, so only the commit protocol keeps a write from counting twice.
const SCHEMA: &str = "
    CREATE TABLE account (id BIGINT PRIMARY KEY, balance BIGINT NOT NULL);
    CREATE TABLE entry (write BIGINT, account BIGINT, amount BIGINT) WITH (affinity = 'account');
    CREATE TABLE event (write BIGINT, n BIGINT, amount BIGINT) WITH (affinity = 'n');
    CREATE TABLE bulletin (write BIGINT, n BIGINT, amount BIGINT) WITH (replicated = true);
    CREATE TABLE counter (id BIGINT PRIMARY KEY, hits BIGINT NOT NULL, last_write BIGINT);
    CREATE TABLE page (id BIGINT PRIMARY KEY, body TEXT) WITH (replicated = true)";

const TOTALS: &str = "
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
}

const CLIENTS: [Kind; 10] = {
    use Kind::*;
    [Transfer, Transfer, Transfer, Upsert, Upsert, Insert, Insert, Copy, Rewrite, Audit]
};

struct Write {
    kind: Kind,
    /// How many rows of `entry`, `event` and `bulletin` carry its number, if it commits.
    rows: u64,
    /// `None` while it is unknown.
    is_committed: Option<bool>,
}

#[derive(Default)]
struct Clients {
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

impl Clients {
    async fn run(&self, kind: Kind, members: &[Config], mut rng: StdRng) {
        while !self.is_done.get() {
            if let Ok(session) = Session::connect(members.choose(&mut rng).unwrap()).await {
                while !self.is_done.get() && self.act(kind, &session, &mut rng).await {}
            }
            sleep(PAUSE).await;
        }
    }

    /// Says whether the session is still of use.
    async fn act(&self, kind: Kind, session: &Session, rng: &mut StdRng) -> bool {
        let write = self.writes.borrow().len();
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
                let id = write as u64 % COUNTERS;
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
        };
        self.writes.borrow_mut().push(Write { kind, rows, is_committed: None });
        let outcome = match kind {
            Kind::Copy => session.copy(&sql, &lines(0..rows, event)).await.map(drop),
            Kind::Audit => {
                session.try_run(&sql).await.map(|totals| assert_eq!(totals.rows[0].join("|"), "0|10|0|0"))
            }
            _ => session.try_run(&sql).await.map(drop),
        };
        self.writes.borrow_mut()[write].is_committed =
            outcome.as_ref().map_or_else(is_committed, |()| Some(true));
        *self.successes.borrow_mut().entry(kind).or_default() += u64::from(outcome.is_ok());
        if outcome.is_err() || kind >= Kind::Copy {
            sleep(PAUSE * if kind == Kind::Copy { 6 } else { 1 }).await;
        }
        outcome.is_ok() || session.try_run("ROLLBACK").await.is_ok()
    }

    async fn all_succeed_again(&self) {
        let before = self.successes.borrow().clone();
        let has_succeeded =
            |kind| self.successes.borrow().get(kind).unwrap_or(&0) > before.get(kind).unwrap_or(&0);
        eventually("every kind of client succeeds", async || CLIENTS.iter().all(has_succeeded)).await;
    }

    async fn check(&self, session: &Session) {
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

fn setting(name: &str) -> u64 {
    std::env::var(name).map_or(1, |value| value.parse().unwrap())
}

async fn survive_crashes(size: usize, power: Option<Power>) {
    let command = |member: &Member| {
        let mut command = member.command();
        command.envs([("KINDRED_PARTITIONS", "13"), ("KINDRED_LOG_MIB", "1")]);
        power.iter().for_each(|power| power.watch(member, &mut command));
        command
    };
    let start = async |member: &mut Member| member.start_with(command(member)).await;
    let mut members: Vec<Member> = Vec::new();
    for name in &["a", "b", "c"][..size] {
        let mut member = Member::new(name, members.first());
        start(&mut member).await;
        members.push(member);
    }
    let session = members[0].connect().await;
    session.run(SCHEMA).await;
    session.copy("COPY account FROM STDIN", &lines(0..ACCOUNTS, |id| format!("{id}\t0"))).await.unwrap();
    session.copy("COPY page FROM STDIN", &lines(0..10, |id| format!("{id}\t"))).await.unwrap();

    let mut rng = StdRng::seed_from_u64(setting("KINDRED_TEST_SEED"));
    let (clients, configs) = (Clients::default(), Vec::from_iter(members.iter().map(Member::client_config)));
    let work = join_all(CLIENTS.map(|kind| clients.run(kind, &configs, StdRng::from_rng(&mut rng))));
    let chaos = async {
        let cut_power =
            |member: &Member, rng: &mut StdRng| power.iter().for_each(|power| power.cut(member, rng));
        let some_time =
            |rng: &mut StdRng, milliseconds| sleep(Duration::from_millis(rng.random_range(0..milliseconds)));
        for round in 0..4 * setting("KINDRED_TEST_ROUNDS") as usize {
            clients.all_succeed_again().await;
            some_time(&mut rng, 500).await;
            // Each member in turn, and then all at once.
            let victims = if round % 4 < size { &mut members[round % 4..][..1] } else { &mut members[..] };
            if round >= 4 && victims.len() < size && rng.random_ratio(1, 3) {
                victims[0].signal(Signal::STOP);
                some_time(&mut rng, 12_000).await;
                victims[0].signal(Signal::CONT);
                continue;
            }
            victims.iter_mut().for_each(Member::kill);
            victims.iter().for_each(|member| cut_power(member, &mut rng));
            if victims.len() < size {
                some_time(&mut rng, 5000).await;
            }
            if rng.random() {
                let starting = victims.iter().map(|member| MemberProcess::spawn(command(member)).unwrap());
                let starting: Vec<_> = starting.collect();
                some_time(&mut rng, 1500).await;
                drop(starting);
                victims.iter().for_each(|member| cut_power(member, &mut rng));
            }
            join_all(victims.iter_mut().map(&start)).await;
        }
        clients.all_succeed_again().await;
        clients.is_done.set(true);
    };
    tokio::join!(work, chaos);
    println!("of {} tries, these succeeded: {:?}", clients.writes.borrow().len(), clients.successes.borrow());

    // With a member down, its partitions are read from their other copies.
    clients.check(&members[0].connect().await).await;
    for down in (0..size).filter(|_| size > 1) {
        let session = members[(down + 1) % size].connect().await;
        let is_whole =
            async || session.row("SELECT members_up FROM kindred.health").await == size.to_string();
        eventually("every member is up", is_whole).await;
        members[down].kill();
        eventually("reads go on", async || session.try_run(TOTALS).await.is_ok()).await;
        clients.check(&session).await;
        start(&mut members[down]).await;
    }
}

#[tokio::test]
async fn three_members_killed_at_random_keep_each_acknowledged_write_once() {
    survive_crashes(3, None).await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn so_they_do_when_all_that_was_not_synced_is_lost() {
    survive_crashes(3, Some(Power::new())).await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn and_so_does_one_member() {
    survive_crashes(1, Some(Power::new())).await;
}
