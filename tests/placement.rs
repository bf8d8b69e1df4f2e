//! Where rows live and where queries run, as the system views and EXPLAIN tell it.

use crate::harness::{cluster, sessions};
use crate::session::lines;

const BUYERS: u64 = 600;
const SPEND: &str = "SUM(bid_price * order_quantity)";

#[tokio::test]
async fn only_results_cross_the_network() {
    let members = cluster::<3>().await;
    let [a, b, _] = sessions(&members).await;
    a.load_trading(BUYERS, 20 * BUYERS).await;
    a.run("CREATE TABLE label WITH (replicated = true) AS SELECT id, name FROM buyer").await;
    a.run("CREATE TABLE trade_by_id WITH (affinity = 'id') AS SELECT * FROM trade").await;

    let total = format!("SELECT buyer_id, {SPEND} FROM trade GROUP BY buyer_id");
    let joined = |table| {
        format!(
            "SELECT b.id, b.name, {SPEND} FROM trade t JOIN {table} b ON b.id = t.buyer_id GROUP BY b.id, b.name"
        )
    };
    let elsewhere = "SELECT sum(rows) FROM kindred.partitions
                     WHERE table_name = 'buyer' AND role = 'primary' AND member <> 'b'";
    let buyers_elsewhere: u64 = b.row(elsewhere).await.parse().unwrap();
    let most_rows_sent = [
        (total.clone(), buyers_elsewhere),
        (joined("buyer"), buyers_elsewhere),
        (joined("label"), buyers_elsewhere),
        (format!("{total} ORDER BY 2 DESC, 1 LIMIT 10"), 2 * 10),
        (format!("{} ORDER BY 3 DESC LIMIT 10", joined("buyer")), 2 * 10),
        ("SELECT id FROM trade ORDER BY id DESC LIMIT 10".to_owned(), 2 * 10),
        // A member may send a partial state from each of its few streams.
        ("SELECT count(*), avg(bid_price) FROM trade".to_owned(), 2 * 4),
        ("SELECT id % 5, count(*) FROM trade GROUP BY 1".to_owned(), 2 * 4 * 5),
    ];
    for (sql, most) in most_rows_sent {
        let (plan, sent) = b.analyze(&sql).await;
        assert!(plan.contains("On 3 members (a, b, c)") && (1..=most).contains(&sent), "{sql}\n{plan}");
    }
    let (plan, sent) = b.analyze(&total.replace("trade", "trade_by_id")).await;
    assert!(sent > BUYERS, "{plan}");
    let (plan, sent) = b.analyze("SELECT name FROM label").await;
    assert_eq!(sent, 0, "{plan}");
}

#[tokio::test]
async fn one_buyers_query_runs_on_the_member_that_holds_the_buyer() {
    let members = cluster::<3>().await;
    let [a, _, _] = sessions(&members).await;
    a.load_trading(BUYERS, 20 * BUYERS).await;
    for buyer in 0..8 {
        let holder = format!(
            "SELECT member FROM kindred.partitions
             WHERE table_name = 'trade' AND role = 'primary' AND partition = kindred.partition_of({buyer})"
        );
        let holder = a.row(&holder).await;
        for sql in [
            format!("SELECT {SPEND} FROM trade WHERE buyer_id = {buyer}"),
            format!(
                "SELECT {SPEND} FROM trade t JOIN buyer b ON b.id = t.buyer_id WHERE b.id = {buyer} GROUP BY b.id"
            ),
        ] {
            assert_eq!(a.row(&sql).await, "60");
            let (plan, sent) = a.analyze(&sql).await;
            assert!(plan.contains(&format!("On member {holder}")) && !plan.contains(" members ("), "{plan}");
            assert!(sent <= u64::from(holder != "a"), "{plan}");
        }
    }
}

#[tokio::test]
async fn every_copy_is_where_the_views_say() {
    let members = cluster::<3>().await;
    let [a, b, _] = sessions(&members).await;
    a.load_trading(BUYERS, 5 * BUYERS).await;
    a.run(
        "CREATE TABLE bare WITH (affinity = 'id', backups = 0) AS SELECT id FROM buyer;
         CREATE TABLE eager WITH (affinity = 'id', backups = 4) AS SELECT id FROM buyer;
         CREATE TABLE everywhere WITH (replicated = true) AS SELECT id FROM buyer",
    )
    .await;

    let copies = "SELECT table_name, count(*), count(DISTINCT partition || member), sum(rows), sum(bytes) > 0
                  FROM kindred.partitions GROUP BY 1 ORDER BY 1";
    let expected = [
        "bare|271|271|600|t",
        "buyer|542|542|1200|t",
        "eager|813|813|1800|t",
        "everywhere|3|3|1800|t",
        "trade|542|542|6000|t",
    ];
    assert_eq!(b.rows(copies).await, expected);
    let hashed =
        b.rows("SELECT kindred.partition_of(buyer_id), count(*) FROM trade GROUP BY 1 ORDER BY 1").await;
    for role in ["primary", "backup"] {
        let stored = format!(
            "SELECT partition, rows FROM kindred.partitions
             WHERE table_name = 'trade' AND role = '{role}' AND rows > 0 ORDER BY 1"
        );
        assert_eq!(b.rows(&stored).await, hashed);
    }

    let described = members.iter().map(|member| format!("{}|up|t", member.name));
    let listed = b.rows("SELECT name, state, memory_bytes > 0 FROM kindred.members ORDER BY name").await;
    assert_eq!(listed, described.collect::<Vec<_>>());
    let totals = "SELECT count(*) FILTER (WHERE is_leader), count(DISTINCT address), sum(primary_partitions)
                  FROM kindred.members";
    assert_eq!(b.row(totals).await, "1|3|271");

    let health = "SELECT members_up, moving_partitions, under_replicated_partitions, unavailable_partitions
                  FROM kindred.health";
    assert_eq!(b.row(health).await, "3|0|271|0");
    assert_eq!(b.row("SELECT survives_member_loss FROM kindred.health").await, "f");
    a.run("DROP TABLE bare, eager").await;
    assert_eq!(b.row(health).await, "3|0|0|0");
}

#[tokio::test]
async fn the_balance_shows_even_and_skewed_tables() {
    const ROWS: u64 = 271 * 200;
    let [a] = cluster().await;
    let session = a.connect().await;
    session.run("CREATE TABLE spread (n BIGINT)").await;
    session.copy("COPY spread FROM STDIN", &lines(0..ROWS, |n| n.to_string())).await.unwrap();
    session
        .run(
            "CREATE TABLE sequential WITH (affinity = 'n') AS SELECT n FROM spread;
             CREATE TABLE multiples WITH (affinity = 'n') AS SELECT n * 271 AS n FROM spread;
             CREATE TABLE lopsided WITH (affinity = 'n') AS SELECT 1 AS n FROM spread",
        )
        .await;
    let balance =
        |columns, table| format!("SELECT {columns} FROM kindred.balance WHERE table_name = '{table}'");

    // A fair draw has a standard deviation near the square root of 200.
    for table in ["sequential", "multiples"] {
        let fair = balance("rows, empty_partitions, stddev_rows BETWEEN 11 AND 17", table);
        assert_eq!(session.row(&fair).await, format!("{ROWS}|0|t"));
    }
    assert_eq!(session.row(&balance("empty_partitions, skew < 1.1", "spread")).await, "0|t");
    let lopsided = balance("min_rows, max_rows, empty_partitions, round(skew)", "lopsided");
    assert_eq!(session.row(&lopsided).await, format!("0|{ROWS}|270|271"));
    assert_eq!(session.analyze("SELECT n FROM spread LIMIT 5").await.1, 0);
}
