//! What survives when members die.

use std::cell::Cell;

use rustix::process::Signal;

use crate::harness::{Member, cluster, crash_and_restart, eventually, files, sessions, settled};
use crate::session::{COPY_TRADES, Session, trade_lines};

#[tokio::test]
async fn one_member_keeps_acknowledged_rows_through_kill_9() {
    keeps_acknowledged_rows(&mut cluster::<1>().await).await;
}

#[tokio::test]
async fn three_members_keep_acknowledged_rows_through_kill_9() {
    keeps_acknowledged_rows(&mut cluster::<3>().await).await;
}

async fn keeps_acknowledged_rows(members: &mut [Member]) {
    const COPIES: &str =
        "SELECT table_name, partition, member, role, rows FROM kindred.partitions ORDER BY 1, 2, 3";
    let session = members[0].connect().await;
    session.load_trading(100, 0).await;
    session.run("CREATE TABLE gone AS SELECT * FROM buyer").await;
    session.run("DROP TABLE gone").await;
    for round in 0..2 {
        let (start, end) = (round * 40_000, (round + 1) * 40_000);
        let (session, unfinished) = (members[0].connect().await, members.last().unwrap().connect().await);
        unfinished.run("BEGIN").await;
        unfinished.copy(COPY_TRADES, &trade_lines(end..end + 40_000, 100)).await.unwrap();
        session.copy(COPY_TRADES, &trade_lines(start..end - 5, 100)).await.unwrap();
        for id in end - 5..end {
            session.run(&format!("INSERT INTO trade VALUES ({id}, {}, 2, 1.5)", id % 100)).await;
        }
        let copies = session.rows(COPIES).await;

        crash_and_restart(members).await;
        settled(&members[0].connect().await, members.len()).await;
        for member in &*members {
            let session = member.connect().await;
            let totals =
                session.row("SELECT count(*), max(id), SUM(bid_price * order_quantity) FROM trade").await;
            assert_eq!(totals, format!("{end}|{}|{}", end - 1, end * 3));
            assert_eq!(session.rows(COPIES).await, copies);
            assert_eq!(session.failure("INSERT INTO trade VALUES (7, 7, 1, 1)").await, "23505");
            assert_eq!(session.failure("SELECT * FROM gone").await, "42P01");
        }
    }
}

#[tokio::test]
async fn writes_cut_off_by_a_crash_are_whole_or_absent() {
    const BATCH: u64 = 50;
    let mut members = cluster::<3>().await;
    let [a, b, _] = sessions(&members).await;
    a.load_trading(BATCH, 0).await;
    let acknowledged = Cell::new(0);
    let write = async {
        while b
            .copy(COPY_TRADES, &trade_lines(acknowledged.get()..acknowledged.get() + BATCH, BATCH))
            .await
            .is_ok()
        {
            acknowledged.set(acknowledged.get() + BATCH);
        }
    };
    let crash = async {
        eventually("some writes succeed", async || acknowledged.get() >= 10 * BATCH).await;
        crash_and_restart(&mut members).await;
    };
    tokio::join!(write, crash);

    let found = members[2].connect().await.row("SELECT count(*), max(id) + 1 FROM trade").await;
    let allowed = [acknowledged.get(), acknowledged.get() + BATCH].map(|count| format!("{count}|{count}"));
    assert!(allowed.contains(&found), "{found}, where {allowed:?} are allowed");
}

#[tokio::test]
async fn a_dead_member_gives_errors_never_short_answers_and_its_rows_return_with_it() {
    let [mut a, b, c] = cluster().await;
    let session = b.connect().await;
    session.load_trading(300, 3000).await;
    session.run("CREATE TABLE lone WITH (affinity = 'id', backups = 0) AS SELECT id FROM buyer").await;
    a.kill();

    let error = session.failure("SELECT count(*) FROM lone").await;
    assert_ne!(error, "XX000");
    eventually("a is unreachable", async || {
        let state = session.try_run("SELECT state FROM kindred.members WHERE name = 'a'").await;
        state.is_ok_and(|answer| answer.rows == [["unreachable"]])
    })
    .await;
    assert_eq!(session.row("SELECT members_up, unavailable_partitions > 0 FROM kindred.health").await, "2|t");
    assert_ne!(session.failure("SELECT count(*) FROM lone").await, "XX000");
    if let Ok(answer) = session.try_run("SELECT count(*) FROM trade").await {
        assert_eq!(answer.rows, [["3000"]]);
    }

    a.start().await;
    for member in [&a, &b, &c] {
        let session = member.connect().await;
        assert_eq!(
            session.row("SELECT count(*) FROM lone l JOIN trade t ON t.buyer_id = l.id").await,
            "3000"
        );
    }
    assert_eq!(session.copy(COPY_TRADES, &trade_lines(3000..3300, 300)).await.unwrap(), 300);
}

#[tokio::test]
async fn a_frozen_leader_is_given_up_on_and_misses_nothing() {
    let [a, b, _c] = cluster().await;
    let (frozen, session) = (a.connect().await, b.connect().await);
    session.load_trading(300, 3000).await;
    session.run("CREATE TABLE lone WITH (affinity = 'id', backups = 0) AS SELECT id FROM buyer").await;
    a.signal(Signal::STOP);
    assert_eq!(session.failure("SELECT count(*) FROM lone").await, "58000");
    let count = async |session: &Session, table: &str| {
        let sql = format!("SELECT count(*) FROM {table}");
        eventually(&sql, async || session.try_run(&sql).await.is_ok()).await;
        session.row(&sql).await
    };
    assert_eq!(count(&session, "trade").await, "3000");
    session.run("DROP TABLE buyer").await;

    // It wakes believing that it leads, yet must not answer from its old state.
    a.signal(Signal::CONT);
    assert!(["42P01", "58000"].contains(&frozen.failure("SELECT * FROM buyer").await.as_str()));
    assert_eq!(count(&frozen, "lone").await, "300");
}

#[tokio::test]
async fn a_restart_works_while_its_join_address_is_down() {
    let [mut a, mut b, c] = cluster().await;
    a.kill();
    b.kill();
    b.start().await;
    assert_eq!(b.join, Some(a.addresses.peer));
    for member in [&b, &c] {
        assert_eq!(member.connect().await.row("SELECT count(*) FROM kindred.members").await, "3");
    }
}

#[tokio::test]
async fn a_member_frozen_for_more_than_the_log_holds_catches_up_while_it_runs() {
    let mut members: Vec<Member> = Vec::new();
    for name in ["a", "b", "c"] {
        let mut member = Member::new(name, members.first());
        let mut command = member.command();
        command.envs([("KINDRED_PARTITIONS", "13"), ("KINDRED_LOG_MIB", "1")]);
        member.start_with(command).await;
        members.push(member);
    }
    let (session, frozen) = (members[0].connect().await, members[2].connect().await);
    session.run("CREATE TABLE lone (id BIGINT PRIMARY KEY) WITH (backups = 0)").await;
    session.run("CREATE TABLE page (edits BIGINT, body TEXT) WITH (replicated = true)").await;
    session.run("INSERT INTO page VALUES (0, '')").await;
    session.run("BEGIN; INSERT INTO lone SELECT * FROM generate_series(1, 50)").await;
    frozen.run("BEGIN; INSERT INTO lone SELECT * FROM generate_series(51, 100)").await;
    members[2].signal(Signal::STOP);
    session.run("COMMIT").await;
    let mut edits = 0;
    eventually("the log is purged", async || {
        session.run("UPDATE page SET edits = edits + 1, body = repeat('x', 200000)").await;
        edits += 1;
        // Each edit fills most of a file.
        let is_purged = |member: &Member| files(&member.data().join("log")).len() < edits / 8;
        members[..2].iter().all(is_purged)
    })
    .await;

    members[2].signal(Signal::CONT);
    eventually("c is up", async || session.row("SELECT members_up FROM kindred.health").await == "3").await;
    assert!(members[2].output().contains("set aside"));
    // It stands unless the others had time to abort it.
    if frozen.try_run("COMMIT").await.is_err() {
        frozen.run("INSERT INTO lone SELECT * FROM generate_series(51, 100)").await;
    }
    assert_eq!(frozen.row("SELECT count(*), max(id) FROM lone").await, "100|100");
    members[0].kill();
    eventually("c reads its own copy", async || frozen.try_run("SELECT edits FROM page").await.is_ok()).await;
    assert_eq!(frozen.row("SELECT edits FROM page").await, edits.to_string());
}
