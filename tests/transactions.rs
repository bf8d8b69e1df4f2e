//! BEGIN, COMMIT and ROLLBACK, as other members' clients see them.

use std::collections::BTreeMap;

use futures::future::join_all;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::harness::{cluster, sessions};
use crate::session::{COPY_TRADES, trade_lines};

const COUNT: &str = "SELECT count(*) FROM trade";

#[tokio::test]
async fn writes_are_private_until_commit_and_gone_after_rollback() {
    let members = cluster::<3>().await;
    let [a, b, _] = sessions(&members).await;
    a.load_trading(100, 100).await;
    for (ending, count) in [("ROLLBACK", "100"), ("COMMIT", "40202")] {
        a.run("BEGIN; INSERT INTO trade VALUES (100, 0, 2, 1.5)").await;
        a.copy(COPY_TRADES, &trade_lines(101..20_101, 100)).await.unwrap();
        assert_eq!(
            a.run("INSERT INTO trade SELECT id + 50000, buyer_id, 2, 1.5 FROM trade").await.count,
            20_101
        );
        a.run("CREATE TABLE audit AS SELECT count(*) AS trades FROM trade").await;
        assert_eq!(a.row("SELECT trades FROM audit").await, "40202");
        assert_eq!(b.row(COUNT).await, "100");
        assert_eq!(b.failure("SELECT * FROM audit").await, "42P01");
        a.run(ending).await;
        assert_eq!((a.row(COUNT).await, b.row(COUNT).await), (count.into(), count.into()));
    }
    assert_eq!(b.row("SELECT trades FROM audit").await, "40202");

    a.run("BEGIN; DROP TABLE trade").await;
    assert_eq!(a.failure(COUNT).await, "42P01");
    a.run("ROLLBACK").await;
    assert_eq!(a.row(COUNT).await, "40202");
}

#[tokio::test]
async fn an_error_spoils_the_whole_transaction() {
    let members = cluster::<3>().await;
    let [a, b, _] = sessions(&members).await;
    a.load_trading(10, 10).await;
    a.run("BEGIN; INSERT INTO trade VALUES (10, 0, 2, 1.5)").await;
    assert_eq!(a.failure("INSERT INTO trade VALUES (10, 0, 2, 1.5)").await, "23505");
    assert_eq!(a.failure("SELECT 1").await, "25P02");
    a.run("COMMIT").await;
    assert_eq!(a.failure("INSERT INTO trade VALUES (11, 1, 2, 1.5); SELECT 1 / 0").await, "22012");
    assert_eq!(b.row(COUNT).await, "10");
}

#[tokio::test]
async fn each_statement_sees_what_others_committed_before_it() {
    let members = cluster::<3>().await;
    let [a, b, _] = sessions(&members).await;
    a.load_trading(10, 10).await;
    a.run("BEGIN; INSERT INTO trade VALUES (10, 0, 2, 1.5)").await;
    assert_eq!(a.row(COUNT).await, "11");
    b.run("INSERT INTO trade VALUES (11, 1, 2, 1.5)").await;
    assert_eq!(a.row(COUNT).await, "12");
}

#[tokio::test]
async fn a_rival_for_a_key_gets_it_only_if_its_holder_gives_up() {
    let members = cluster::<3>().await;
    let [a, b, c] = sessions(&members).await;
    a.load_trading(0, 0).await;

    a.run("BEGIN; INSERT INTO buyer VALUES (1, 'holder')").await;
    let (state, _) = tokio::join!(b.failure("INSERT INTO buyer VALUES (1, 'rival')"), a.run("COMMIT"));
    assert_eq!(state, "23505");

    a.run("BEGIN; INSERT INTO buyer VALUES (2, 'holder')").await;
    tokio::join!(b.run("INSERT INTO buyer VALUES (2, 'rival')"), a.run("ROLLBACK"));

    a.run("BEGIN; INSERT INTO buyer VALUES (3, 'holder')").await;
    drop(a);
    b.run("INSERT INTO buyer VALUES (3, 'rival')").await;
    assert_eq!(c.rows("SELECT * FROM buyer ORDER BY id").await, ["1|holder", "2|rival", "3|rival"]);
}

#[tokio::test]
async fn rows_for_a_table_that_was_dropped_meanwhile_do_not_reach_its_successor() {
    let members = cluster::<3>().await;
    let [a, b, _] = sessions(&members).await;
    a.run("CREATE TABLE note (id INTEGER)").await;
    a.run("BEGIN; INSERT INTO note VALUES (1), (2), (3)").await;
    let replace = b.run("DROP TABLE note; CREATE TABLE note (body TEXT)");
    // The commit may come first and succeed, or second and fail.
    let _ = tokio::join!(replace, a.try_run("COMMIT"));
    assert_eq!(a.row("SELECT count(*), count(body) FROM note").await, "0|0");
}

#[tokio::test]
async fn lone_statements_retry_their_conflicts_and_commit_once() {
    const ROUNDS: usize = 10;
    let members = cluster::<3>().await;
    let sessions = sessions(&members).await;
    sessions[0].run("CREATE TABLE ticket (number BIGINT)").await;
    // Any two of these that overlap conflict, and learn it only when they commit.
    let draw = "INSERT INTO ticket SELECT count(*) FROM ticket RETURNING number";
    let drawn = join_all(sessions.iter().map(async |session| {
        session.run("SET default_transaction_isolation = 'serializable'").await;
        let mut numbers = Vec::new();
        for _ in 0..ROUNDS {
            numbers.push(session.row(draw).await.parse::<i64>().unwrap());
            numbers.push(session.client.query_one(draw, &[]).await.unwrap().get(0));
        }
        numbers
    }));
    let mut drawn = drawn.await.concat();
    drawn.sort_unstable();
    assert_eq!(drawn, Vec::from_iter(0..6 * ROUNDS as i64));
    assert_eq!(sessions[1].row("SELECT count(*), max(number) FROM ticket").await, "60|59");
}

#[tokio::test]
async fn random_savepoints_agree_with_a_stack_of_copies() {
    let members = cluster::<3>().await;
    let [a, b, _] = sessions(&members).await;
    a.run("CREATE TABLE pair (k INTEGER PRIMARY KEY, v INTEGER); COMMIT; BEGIN").await;
    let mut random = StdRng::seed_from_u64(3);
    let (mut rows, mut saved) = (BTreeMap::new(), Vec::new());
    let shown = |rows: &BTreeMap<i32, i32>| Vec::from_iter(rows.iter().map(|(k, v)| format!("{k}|{v}")));
    for step in 0..300 {
        let (key, depth) = (random.random_range(0..12), random.random_range(0..saved.len().max(1)));
        match random.random_range(0..8) {
            0 | 1 => {
                a.run(&format!("SAVEPOINT s{}", saved.len())).await;
                saved.push(rows.clone());
            }
            2 if !saved.is_empty() => {
                a.run(&format!("RELEASE s{depth}")).await;
                saved.truncate(depth);
            }
            3 if !saved.is_empty() => {
                if step % 2 == 0 {
                    assert_eq!(a.failure("INSERT INTO pair VALUES (-1, 0), (-1, 0)").await, "23505");
                }
                a.run(&format!("ROLLBACK TO s{depth}")).await;
                saved.truncate(depth + 1);
                rows = saved[depth].clone();
            }
            4 => {
                a.run(&format!("DELETE FROM pair WHERE k % 6 = {key}")).await;
                rows.retain(|k, _| k % 6 != key);
            }
            _ => {
                a.run(&format!(
                    "INSERT INTO pair VALUES ({key}, {step}) ON CONFLICT (k) DO UPDATE SET v = {step}"
                ))
                .await;
                rows.insert(key, step);
            }
        }
        assert_eq!(a.rows("SELECT * FROM pair ORDER BY k").await, shown(&rows), "step {step}");
        if step % 30 == 29 {
            a.run("COMMIT AND CHAIN").await;
            saved.clear();
            assert_eq!(b.rows("SELECT * FROM pair ORDER BY k").await, shown(&rows), "step {step}");
        }
    }
}

#[tokio::test]
async fn a_portal_outlasts_a_return_to_a_later_savepoint() {
    let members = cluster::<1>().await;
    let [mut a] = sessions(&members).await;
    let transaction = a.client.transaction().await.unwrap();
    let series = "SELECT * FROM generate_series(1, 9)";
    let fetch = async |portal| Ok(transaction.query_portal(portal, 1).await?[0].get::<_, i32>(0));
    let code =
        |answer: Result<i32, tokio_postgres::Error>| answer.unwrap_err().code().unwrap().code().to_owned();
    let earlier = transaction.bind(series, &[]).await.unwrap();
    assert_eq!(fetch(&earlier).await.unwrap(), 1);
    transaction.batch_execute("SAVEPOINT s").await.unwrap();
    let later = transaction.bind(series, &[]).await.unwrap();
    transaction.batch_execute("SELECT 1 / 0").await.unwrap_err();
    transaction.batch_execute("ROLLBACK TO s").await.unwrap();
    assert_eq!(fetch(&earlier).await.unwrap(), 2);
    assert_eq!(code(fetch(&later).await), "34000");
    assert_eq!(code(fetch(&earlier).await), "25P02");
}
