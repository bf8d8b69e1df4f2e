//! COPY, INSERT and CREATE TABLE AS: all of a statement's rows arrive on every copy, or none does.

use bytes::Bytes;
use futures::SinkExt;

use crate::harness::{cluster, sessions};
use crate::session::{COPY_TRADES, describe, lines, reported, trade_lines};

const COPIES: &str = "SELECT role, count(*), sum(rows) FROM kindred.partitions WHERE table_name = 'trade' GROUP BY 1 ORDER BY 1";

#[tokio::test]
async fn any_member_takes_any_statement_and_the_others_see_it_at_once() {
    let members = cluster::<3>().await;
    let sessions = sessions(&members).await;
    for first in 0..3 {
        let session = |step: usize| &sessions[(first + step) % 3];
        session(0).run("CREATE TABLE note (id INTEGER PRIMARY KEY, body TEXT)").await;
        assert_eq!(session(1).run("INSERT INTO note VALUES (1, 'a'), (2, 'b')").await.count, 2);
        assert_eq!(session(2).copy("COPY note FROM STDIN", "3\tc\n4\t\\N\n").await.unwrap(), 2);
        assert_eq!(session(0).run("INSERT INTO note SELECT id + 4, body FROM note").await.count, 4);
        assert_eq!(session(1).row("SELECT count(*), count(body), sum(id) FROM note").await, "8|6|36");
        session(2).run("DROP TABLE note").await;
        assert_eq!(session(0).failure("SELECT * FROM note").await, "42P01");
    }
}

#[tokio::test]
async fn a_bad_row_is_named_and_nothing_is_loaded() {
    let members = cluster::<3>().await;
    let [a, b, c] = sessions(&members).await;
    a.load_trading(100, 1000).await;
    let (before, after) = (trade_lines(1000..31_000, 100), trade_lines(31_000..32_000, 100));
    let bad_rows: [(&str, &str, &[&str]); 8] = [
        ("50000,1,many,1.5", "22P02", &["line 30001", "column order_quantity", "\"many\""]),
        ("50000,1,3000000000,1.5", "22003", &["line 30001", "column order_quantity", "3000000000"]),
        ("50000,1,,1.5", "23502", &["line 30001", "order_quantity"]),
        (",1,2,1.5", "23502", &["line 30001", "\"id\""]),
        ("50000,1,2", "22P04", &["line 30001", "bid_price"]),
        ("50000,1,2,1.5,spare", "22P04", &["line 30001"]),
        ("207,7,2,1.5", "23505", &["line 30001", "(id, buyer_id)=(207, 7)"]),
        ("1207,7,2,1.5", "23505", &["line 30001", "(id, buyer_id)=(1207, 7)"]),
    ];
    for (row, state, facts) in bad_rows {
        let error = describe(&b.copy(COPY_TRADES, &format!("{before}{row}\n{after}")).await.unwrap_err());
        assert!(error.starts_with(state) && facts.iter().all(|fact| error.contains(fact)), "{row}: {error}");
        assert_eq!(c.rows(COPIES).await, ["backup|271|1000", "primary|271|1000"]);
    }

    let mut abandoned = Box::pin(b.client.copy_in(COPY_TRADES).await.unwrap());
    abandoned.send(Bytes::from(before.clone())).await.unwrap();
    drop(abandoned);
    // None of the failures holds on to a key.
    assert_eq!(b.copy(COPY_TRADES, &(before + &after)).await.unwrap(), 31_000);
    assert_eq!(c.rows(COPIES).await, ["backup|271|32000", "primary|271|32000"]);
}

#[tokio::test]
async fn an_insert_is_all_or_nothing_across_members() {
    let members = cluster::<3>().await;
    let [a, b, c] = sessions(&members).await;
    a.load_trading(100, 1000).await;
    let good = lines(1000..1100, |id| format!("({id}, {id}, 2, 1.5),"));
    let endings = [
        ("(7, 7, 1, 1)", "23505"),
        ("(1000, 1000, 1, 1)", "23505"),
        ("(1, 2, NULL, 1)", "23502"),
        ("(1, 2, 1 / 0, 1)", "22012"),
    ];
    for (last, state) in endings {
        assert_eq!(b.failure(&format!("INSERT INTO trade VALUES {good} {last}")).await, state);
    }
    assert_eq!(b.failure("INSERT INTO trade SELECT id + 900, buyer_id, 2, 1.5 FROM trade").await, "23505");
    assert_eq!(
        b.failure("INSERT INTO trade SELECT id + 1000, 1, 1 / (id - 999), 1 FROM trade").await,
        "22012"
    );
    assert_eq!(c.rows(COPIES).await, ["backup|271|1000", "primary|271|1000"]);
}

#[tokio::test]
async fn of_rivals_for_the_same_keys_exactly_one_wins() {
    let members = cluster::<3>().await;
    let sessions = sessions(&members).await;
    sessions[0].load_trading(100, 0).await;
    let mut total = 0;
    for size in [1, 1, 1, 5, 5, 200, 20_000] {
        let rows = trade_lines(total..total + size, 100);
        let copies = sessions.iter().map(|session| session.copy(COPY_TRADES, &rows));
        let outcomes = futures::future::join_all(copies).await;
        let losses: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).collect();
        // Rivals that each lock some of the keys first are in a deadlock, as they are in PostgreSQL.
        let lost_fairly =
            losses.iter().all(|error| ["23505", "40P01"].contains(&reported(error).code().code()));
        assert!(losses.len() == 2 && lost_fairly, "{size} rows: {outcomes:?}");
        total += size;
    }
    let counts = sessions[0].row("SELECT count(*), count(DISTINCT id) FROM trade").await;
    assert_eq!(counts, format!("{total}|{total}"));
}

#[tokio::test]
async fn readers_never_see_part_of_a_load() {
    let members = cluster::<3>().await;
    let [a, b, _] = sessions(&members).await;
    a.load_trading(100, 0).await;
    let write = async {
        for start in (0..6000).step_by(300) {
            a.copy(COPY_TRADES, &trade_lines(start..start + 300, 100)).await.unwrap();
        }
    };
    let read = async {
        let mut seen = 0;
        while seen < 6000 {
            let count: u64 = b.row("SELECT count(*) FROM trade").await.parse().unwrap();
            assert!(count >= seen && count.is_multiple_of(300), "{count} rows after {seen}");
            seen = count;
        }
    };
    tokio::join!(write, read);
}

#[tokio::test]
async fn create_table_as_saves_totals_beside_their_buyers() {
    let members = cluster::<3>().await;
    let [a, b, c] = sessions(&members).await;
    a.load_trading(400, 4000).await;
    let create = "CREATE TABLE spend WITH (affinity = 'buyer_id') AS
                  SELECT buyer_id, SUM(bid_price * order_quantity) AS total FROM trade GROUP BY buyer_id";
    assert_eq!(b.run(create).await.count, 400);
    assert_eq!(c.row("SELECT count(*), min(total), max(total) FROM spend").await, "400|30|30");
    let layout = |table| {
        format!(
            "SELECT partition, member, role, rows FROM kindred.partitions WHERE table_name = '{table}' ORDER BY 1, 2"
        )
    };
    assert_eq!(c.rows(&layout("spend")).await, c.rows(&layout("buyer")).await);

    assert_eq!(b.failure(create).await, "42P07");
    assert_eq!(b.failure("CREATE TABLE broken AS SELECT 1 / (id - 3999) AS ratio FROM trade").await, "22012");
    assert_eq!(c.failure("SELECT * FROM broken").await, "42P01");
}
