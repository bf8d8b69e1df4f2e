//! BEGIN, COMMIT and ROLLBACK, as other members' clients see them.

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
