//! Waits that end without the lock: deadlocks, cancellation, and lost connections and members.

use std::time::Duration;

use futures::future::join_all;
use tokio_postgres::NoTls;

use crate::harness::{cluster, eventually, patiently, sessions};
use crate::session::{Session, reported};

const ACCOUNTS: &str = "CREATE TABLE account (id INTEGER PRIMARY KEY, balance INTEGER);
    INSERT INTO account VALUES (0, 0), (1, 0), (2, 0)";

/// Cancels again and again, since a request that comes before its statement stops nothing.
async fn canceled(session: &Session, sql: &str) -> String {
    let cancel = async {
        loop {
            tokio::time::sleep(Duration::from_millis(50)).await;
            session.client.cancel_token().cancel_query(NoTls).await.unwrap();
        }
    };
    tokio::select! {
        state = session.failure(sql) => state,
        never = cancel => never,
    }
}

#[tokio::test]
async fn a_cycle_of_waits_through_three_members_has_one_victim() {
    let members = cluster::<3>().await;
    let sessions = sessions(&members).await;
    sessions[0].run(ACCOUNTS).await;
    let row: fn(usize) -> String = |id| format!("UPDATE account SET balance = balance + 1 WHERE id = {id}");
    let of_transaction: fn(usize) -> String = |key| format!("SELECT pg_advisory_xact_lock({key})");
    let of_session: fn(usize) -> String = |key| format!("SELECT pg_advisory_lock({key})");
    for locks in [[row; 3], [of_transaction; 3], [row, of_session, of_transaction]] {
        for (at, session) in sessions.iter().enumerate() {
            session.run(&format!("BEGIN; {}", locks[at](at))).await;
        }
        let states = join_all(sessions.iter().enumerate().map(async |(at, session)| {
            let next = (at + 1) % 3;
            let error = session.try_run(&locks[next](next)).await.err();
            session.run("ROLLBACK; SELECT pg_advisory_unlock_all()").await;
            error.map(|error| reported(&error).code().code().to_owned())
        }));
        assert_eq!(Vec::from_iter(states.await.into_iter().flatten()), ["40P01"]);
    }
}

#[tokio::test]
async fn a_canceled_wait_takes_no_lock() {
    let members = cluster::<3>().await;
    let [a, b, _] = sessions(&members).await;
    a.run(ACCOUNTS).await;
    a.run("CREATE TABLE entry (account_id INTEGER REFERENCES account DEFERRABLE INITIALLY DEFERRED)").await;
    a.run("BEGIN; DELETE FROM account WHERE id = 1; SELECT pg_advisory_xact_lock(1)").await;
    for waiting in [
        "SELECT pg_advisory_lock(1)",
        "SELECT pg_advisory_xact_lock(id) FROM account",
        "UPDATE account SET balance = 1",
        "INSERT INTO entry VALUES (1)",
        "SELECT pg_sleep(1e9)",
        "UPDATE account SET balance = 1 WHERE id = 0 RETURNING pg_sleep(1e9)",
    ] {
        assert_eq!(canceled(&members[2].connect().await, waiting).await, "57014", "{waiting}");
    }
    a.run("ROLLBACK").await;
    b.run("SELECT pg_advisory_lock(id) FROM account; UPDATE account SET balance = balance + 2").await;
    assert_eq!(b.row("SELECT sum(balance), (SELECT count(*) FROM entry) FROM account").await, "6|0");
}

#[tokio::test]
async fn more_waiters_than_threads_take_turns() {
    let members = cluster::<1>().await;
    let [a] = sessions(&members).await;
    a.run(ACCOUNTS).await;
    join_all((0..24).map(async |_| {
        let session = members[0].connect().await;
        session.run("SELECT pg_advisory_lock(1)").await;
        let balance: i32 = session.row("SELECT sum(balance) FROM account").await.parse().unwrap();
        session.run(&format!("UPDATE account SET balance = {} WHERE id = 0", balance + 1)).await;
        // Hanging up frees the lock.
    }))
    .await;
    assert_eq!(a.row("SELECT sum(balance) FROM account").await, "24");
}

#[tokio::test]
async fn a_session_that_idles_in_a_transaction_is_ended() {
    let members = cluster::<1>().await;
    let [b] = sessions(&members).await;
    b.run(ACCOUNTS).await;
    let (client, connection) = members[0].client_config().connect(NoTls).await.unwrap();
    let ended = tokio::spawn(connection);
    let hold = "BEGIN; DELETE FROM account; SET idle_in_transaction_session_timeout = '20ms'";
    client.batch_execute(hold).await.unwrap();
    assert_eq!(b.run("UPDATE account SET balance = 1").await.count, 3);
    let error = patiently("the end of the connection", ended).await.unwrap().unwrap_err();
    assert_eq!(reported(&error).code().code(), "25P03");
}

#[tokio::test]
async fn a_session_is_told_when_a_restart_has_lost_its_advisory_locks() {
    let mut members = cluster::<3>().await;
    let [a, b, c] = sessions(&members).await;
    a.run(ACCOUNTS).await;
    b.run("SELECT pg_advisory_lock(1)").await;
    c.run("BEGIN; SELECT pg_advisory_xact_lock(2); CREATE SEQUENCE guarded").await;
    members[0].kill();
    members[0].start().await;
    let a = members[0].connect().await;
    assert_eq!(a.row("SELECT pg_try_advisory_lock(1), pg_try_advisory_lock(2)").await, "t|t");
    assert_eq!(b.failure("SELECT 1").await, "55P03");
    assert!(["55P03", "40001"].contains(&c.failure("COMMIT").await.as_str()));
    assert_eq!(a.failure("SELECT nextval('guarded')").await, "42P01");
    drop(a);
    let retake = async || b.try_run("SELECT pg_advisory_lock(1)").await.is_ok();
    eventually("the lock is taken again", retake).await;
}
