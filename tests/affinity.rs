//! Choosing an affinity, seeing skew, and placing a loaded table anew.

use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::join_all;
use tokio::sync::mpsc;
use tokio_postgres::{AsyncMessage, NoTls};

use crate::harness::{Member, cluster, crash_and_restart, sessions, settled};
use crate::session::{Session, lines};

/// 3,000 buyers, 50 states, 60 shops, and one customer with a third of the rows.
const SALES: &str = "SELECT n AS id, n % 3000 AS buyer_id, 'state ' || n % 50 AS state, n / 50 % 60 AS shop,
    CASE WHEN n % 3 = 0 THEN 0 ELSE n END AS customer FROM generate_series(1, 12000) n";

/// A session, and the messages of the notices that it is sent.
async fn with_notices(member: &Member) -> (Session, mpsc::UnboundedReceiver<String>) {
    let (client, mut connection) = member.client_config().connect(NoTls).await.unwrap();
    let (sender, notices) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        while let Some(Ok(message)) = std::future::poll_fn(|context| connection.poll_message(context)).await {
            if let AsyncMessage::Notice(notice) = message {
                drop(sender.send(notice.message().to_owned()));
            }
        }
    });
    (Session { client }, notices)
}

#[tokio::test]
async fn the_advisor_judges_columns_and_pairs_and_finds_neighbours() {
    let members = cluster::<2>().await;
    let session = members[1].connect().await;
    session
        .run(&format!(
            "CREATE TABLE sale AS {SALES};
             CREATE TABLE buyers (id BIGINT PRIMARY KEY); CREATE TABLE unrelated (id INTEGER PRIMARY KEY);
             CREATE TABLE visit (buyer_id INTEGER) WITH (affinity = 'buyer_id');
             CREATE TABLE firm (number INTEGER PRIMARY KEY);
             ALTER TABLE sale ADD FOREIGN KEY (customer) REFERENCES firm NOT VALID"
        ))
        .await;
    let advice =
        "SELECT columns, distinct_values, colocates_with, verdict FROM kindred.advise_affinity('sale')";
    let advice = session.rows(advice).await;
    assert_eq!(
        advice[..3],
        ["buyer_id|3000|buyers, visit|good", "id|12000|NULL|good", "state, shop|3000|NULL|good"]
    );
    for expected in ["customer|8001|firm|skewed", "state|50|NULL|too few values"] {
        assert!(advice.iter().any(|row| row == expected), "{expected} is not in {advice:#?}");
    }
    let giant = "SELECT largest_value_share, reason, skew FROM kindred.advise_affinity('public.sale') WHERE columns = 'customer'";
    let giant = session.run(giant).await.rows.remove(0);
    assert_eq!(giant[0], "0.333333");
    assert!(giant[1].starts_with("One value has 33.3% of the rows"), "{giant:?}");
    session.run("ALTER TABLE sale SET (affinity = 'customer')").await;
    assert_eq!(session.row("SELECT skew FROM kindred.balance WHERE table_name = 'sale'").await, giant[2]);

    let empty = "SELECT distinct_values, skew, colocates_with FROM kindred.advise_affinity($1) a";
    let empty = session.client.query_one(empty, &[&"buyers"]).await.unwrap();
    assert_eq!((empty.get(0), empty.get(1), empty.get(2)), (0_i64, None::<f64>, "visit"));
    assert_eq!(session.failure("SELECT * FROM kindred.advise_affinity('nothing')").await, "42P01");

    // Past the size of a sample, the count is an estimate.
    session
        .run("CREATE TABLE large AS SELECT n AS id, n % 50 AS state FROM generate_series(1, 150000) n")
        .await;
    let estimates = "SELECT columns, distinct_values / 100, verdict FROM kindred.advise_affinity('large')";
    assert_eq!(session.rows(estimates).await, ["id|1500|good", "state|0|too few values"]);
}

#[tokio::test]
async fn a_load_that_leaves_a_table_skewed_says_so() {
    let members = cluster::<2>().await;
    let (session, mut notices) = with_notices(&members[1]).await;
    let mut told =
        || std::iter::from_fn(|| notices.try_recv().ok()).filter(|text| text.contains("is skewed")).count();
    let rows = lines(0..10_000, |n| format!("{n}\t{}", n % 50));
    for (table, affinity, expected) in [("even", "id", 0), ("uneven", "state", 1)] {
        session
            .run(&format!("CREATE TABLE {table} (id INTEGER, state INTEGER) WITH (affinity = '{affinity}')"))
            .await;
        session.copy(&format!("COPY {table} FROM STDIN"), &rows).await.unwrap();
        assert_eq!(told(), expected, "COPY into {table}");
        session.run(&format!("INSERT INTO {table} SELECT * FROM even")).await;
        assert_eq!(told(), expected, "INSERT into {table}");
    }
    session.run("INSERT INTO uneven VALUES (1, 1)").await;
    assert_eq!(told(), 0);
    session.run("ALTER TABLE even SET (affinity = 'state')").await;
    assert_eq!(told(), 1);
}

#[tokio::test]
async fn even_rows_can_hide_uneven_bytes() {
    let [member] = cluster().await;
    let session = member.connect().await;
    session
        .run(
            "CREATE TABLE note WITH (affinity = 'id') AS
                 SELECT n AS id, repeat('x', CASE WHEN n = 1 THEN 1000000 ELSE 1 END) AS body FROM generate_series(1, 9000) n;
             CREATE TABLE lookup WITH (replicated = true) AS SELECT n FROM generate_series(1, 5000) n",
        )
        .await;
    let figures = "rows, skew < 2, byte_skew > 50, max_bytes > 1000000, min_rows > 0, empty_partitions";
    assert_eq!(
        session.row(&format!("SELECT {figures} FROM kindred.balance WHERE table_name = 'note'")).await,
        "9000|t|t|t|t|0"
    );
    assert_eq!(
        session.row(&format!("SELECT {figures} FROM kindred.cluster_balance")).await,
        "14000|t|t|t|t|0"
    );
}

#[tokio::test]
async fn placing_anew_lets_reads_go_on_and_is_all_or_nothing() {
    let mut members = cluster::<3>().await;
    let [admin, readers @ ..] = sessions(&members).await;
    settled(&admin, 3).await;
    admin.run(&format!("CREATE TABLE sale AS SELECT * FROM ({SALES}) s WHERE id <= 3000; ALTER TABLE sale ADD PRIMARY KEY (id)")).await;
    let totals = "SELECT count(*), sum(id), (SELECT state FROM sale WHERE id = 77) FROM sale";
    let expected = "3000|4501500|state 27";
    let copies = "SELECT count(*), count(*) FILTER (WHERE rows > 0) < 200, sum(rows) FROM kindred.partitions";
    assert_eq!(admin.row(copies).await, "542|f|6000");

    let is_done = AtomicBool::new(false);
    let read = async |reader: &Session| {
        while !is_done.load(Ordering::Relaxed) {
            assert_eq!(reader.row(totals).await, expected);
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
    };
    let alter = async {
        for (options, placed) in [
            ("affinity = 'state', backups = 2", "813|t|9000"),
            ("replicated = true", "3|t|9000"),
            ("replicated = false, affinity = 'buyer_id', backups = 0", "271|f|3000"),
        ] {
            admin.run(&format!("ALTER TABLE sale SET ({options})")).await;
            assert_eq!(admin.row(copies).await, placed);
        }
        is_done.store(true, Ordering::Relaxed);
    };
    tokio::join!(join_all(readers.iter().map(read)), alter);

    // Neither a later failure nor a crash before the commit leaves anything of it.
    assert_eq!(
        admin.failure("ALTER TABLE sale SET (affinity = 'state'), ADD CHECK (id < 3000)").await,
        "23514"
    );
    admin.run("BEGIN; ALTER TABLE sale SET (affinity = 'state', backups = 1)").await;
    assert_eq!(admin.row(copies).await, "542|t|6000");
    assert_eq!([readers[0].row(totals).await, readers[0].row(copies).await], [expected, "271|f|3000"]);
    crash_and_restart(&mut members).await;
    let admin = members[1].connect().await;
    settled(&admin, 3).await;
    assert_eq!([admin.row(totals).await, admin.row(copies).await], [expected, "271|f|3000"]);

    admin.run("ALTER TABLE sale SET (affinity = 'state', backups = 1)").await;
    crash_and_restart(&mut members).await;
    let admin = members[2].connect().await;
    settled(&admin, 3).await;
    assert_eq!([admin.row(totals).await, admin.row(copies).await], [expected, "542|t|6000"]);
    assert_eq!(admin.failure("INSERT INTO sale (id, state) VALUES (77, 'elsewhere')").await, "23505");
}

#[tokio::test]
async fn a_default_affinity_places_a_restored_schema() {
    let [member] = cluster().await;
    let session = member.connect().await;
    // In a dump's order: tables, rows, and then keys.
    session
        .run(
            "SET kindred.default_affinity = 'tenant_id';
             CREATE TABLE invoice (id INTEGER NOT NULL, tenant_id INTEGER);
             CREATE TABLE line (id INTEGER NOT NULL, invoice INTEGER, tenant_id BIGINT);
             CREATE TABLE own (id INTEGER NOT NULL, tenant_id INTEGER) WITH (affinity = 'id');
             CREATE TABLE plain (id INTEGER NOT NULL);
             INSERT INTO invoice SELECT n, 7 FROM generate_series(1, 50) n;
             INSERT INTO line SELECT id, id, 7 FROM invoice; INSERT INTO own SELECT * FROM invoice;
             INSERT INTO plain SELECT id FROM invoice;
             ALTER TABLE ONLY invoice ADD PRIMARY KEY (id); ALTER TABLE ONLY line ADD PRIMARY KEY (id);
             ALTER TABLE ONLY plain ADD PRIMARY KEY (id);
             ALTER TABLE ONLY line ADD FOREIGN KEY (invoice) REFERENCES invoice (id)",
        )
        .await;
    let with_tenant = "SELECT table_name FROM kindred.partitions WHERE rows = 50 AND partition = kindred.partition_of(7) ORDER BY 1";
    assert_eq!(session.rows(with_tenant).await, ["invoice", "line"]);
}
