//! Writes that need several connections, parameters or COPY. `sql/cases` has the rest.

use std::collections::BTreeSet;

use futures::future::join_all;
use tokio_postgres::types::Type;

use crate::harness::{cluster, sessions};
use crate::session::{Session, lines, reported};

/// Runs `sql` on `waiter` while `holder` has a transaction open, and gives its count or its SQLSTATE.
async fn behind(holder: &Session, held: &str, ending: &str, waiter: &Session, sql: &str) -> String {
    holder.run(&format!("BEGIN; {held}")).await;
    waiter.run("SET lock_timeout = 20").await;
    assert_eq!(waiter.failure(sql).await, "55P03", "{sql} did not wait for {held}");
    waiter.run("RESET lock_timeout").await;
    // A round trip to the holder gives the waiter's statement a start.
    let end = async { (holder.run("SELECT pg_sleep(0.05)").await, holder.run(ending).await) };
    match tokio::join!(waiter.try_run(sql), end).0 {
        Ok(answer) => answer.count.to_string(),
        Err(error) => reported(&error).code().code().to_owned(),
    }
}

#[tokio::test]
async fn concurrent_upserts_lose_no_increment() {
    let members = cluster::<3>().await;
    let clients = join_all((0..6).map(|client| members[client % 3].connect())).await;
    clients[0]
        .run(
            "CREATE TABLE by_key (word TEXT PRIMARY KEY, n INTEGER);
             CREATE TABLE by_unique (id SERIAL PRIMARY KEY, word TEXT UNIQUE, n INTEGER);
             CREATE TABLE once (id INTEGER PRIMARY KEY, word TEXT UNIQUE)",
        )
        .await;
    let work = async |(number, client): (usize, &Session)| {
        let mut inserted = 0;
        for round in 0..12 {
            for table in ["by_key", "by_unique"] {
                let upsert = format!(
                    "INSERT INTO {table} AS t (word, n) VALUES ('w{}', 1), ('all', 1)
                     ON CONFLICT (word) DO UPDATE SET n = t.n + excluded.n",
                    round / 2
                );
                assert_eq!(client.run(&upsert).await.count, 2);
            }
            let insert =
                format!("INSERT INTO once VALUES ({round}{number}, 'w{round}') ON CONFLICT DO NOTHING");
            inserted += client.run(&insert).await.count;
        }
        inserted
    };
    assert_eq!(join_all(clients.iter().enumerate().map(work)).await.iter().sum::<u64>(), 12);
    for table in ["by_key", "by_unique"] {
        let counts = format!("SELECT n, count(*) FROM {table} GROUP BY n ORDER BY n");
        assert_eq!(clients[1].rows(&counts).await, ["12|6", "72|1"]);
    }
}

#[tokio::test]
async fn an_upsert_follows_a_key_that_changes_hands_and_returns_rows_in_their_order() {
    let members = cluster::<3>().await;
    let [a, b, _] = sessions(&members).await;
    a.run(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, word TEXT UNIQUE); INSERT INTO t VALUES (1, 'a'), (2, 'b')",
    )
    .await;
    let upsert = |rows| {
        format!("INSERT INTO t VALUES {rows} ON CONFLICT (word) DO UPDATE SET id = t.id * 10 RETURNING id")
    };
    assert_eq!(behind(&a, "UPDATE t SET word = chr(99 - id)", "COMMIT", &b, &upsert("(3, 'a')")).await, "1");
    assert_eq!(behind(&a, "DELETE FROM t WHERE word = 'b'", "COMMIT", &b, &upsert("(4, 'b')")).await, "1");
    assert_eq!(b.rows(&upsert("(5, 'c'), (6, 'b'), (7, 'd'), (8, 'a')")).await, ["5", "40", "7", "200"]);
}

#[tokio::test]
async fn a_statement_that_is_run_again_writes_once() {
    let members = cluster::<3>().await;
    let [a, b, _] = sessions(&members).await;
    a.run(
        "CREATE TABLE account (id INTEGER PRIMARY KEY, branch INTEGER, n INTEGER) WITH (affinity = 'branch');
         CREATE TABLE journal (note TEXT);
         INSERT INTO account SELECT i, i, 0 FROM generate_series(1, 5) i",
    )
    .await;
    let moved = "UPDATE account SET branch = 9, n = n + 10 WHERE id = 3";
    let both =
        "WITH noted AS (INSERT INTO journal VALUES ('once')) UPDATE account SET n = n + 1 WHERE n < 20";
    assert_eq!(behind(&a, moved, "COMMIT", &b, both).await, "5");
    assert_eq!(behind(&a, moved, "COMMIT", &b, both).await, "4");
    assert_eq!(a.rows("SELECT n FROM account ORDER BY id").await, ["2", "2", "21", "2", "2"]);
    assert_eq!(a.row("SELECT count(*) FROM journal").await, "2");
}

#[tokio::test]
async fn a_foreign_key_makes_its_two_ends_take_turns() {
    let members = cluster::<3>().await;
    let [a, b, _] = sessions(&members).await;
    for key in ["id", "code"] {
        a.run(&format!(
            "CREATE TABLE parent (id INTEGER PRIMARY KEY, code INTEGER UNIQUE, note TEXT);
             CREATE TABLE child (parent INTEGER REFERENCES parent ({key}));
             CREATE TABLE follower (parent INTEGER REFERENCES parent ({key}) ON DELETE CASCADE);
             INSERT INTO parent SELECT i, i FROM generate_series(1, 6) i"
        ))
        .await;
        let insert = |id| format!("INSERT INTO child VALUES ({id})");
        let delete = |id| format!("DELETE FROM parent WHERE id = {id}");
        assert_eq!(behind(&a, &insert(1), "COMMIT", &b, &delete(1)).await, "23503");
        assert_eq!(behind(&a, &insert(2), "ROLLBACK", &b, &delete(2)).await, "1");
        assert_eq!(behind(&a, &delete(3), "COMMIT", &b, &insert(3)).await, "23503");
        assert_eq!(behind(&a, &delete(4), "ROLLBACK", &b, &insert(4)).await, "1");
        assert_eq!(behind(&a, "DELETE FROM child WHERE parent = 4", "COMMIT", &b, &delete(4)).await, "1");
        assert_eq!(behind(&a, "INSERT INTO follower VALUES (5)", "COMMIT", &b, &delete(5)).await, "1");
        assert_eq!(a.row("SELECT count(*) FROM follower").await, "0");

        // An update that keeps the key holds nobody up.
        a.run("BEGIN; UPDATE parent SET note = 'busy', id = id, code = code").await;
        b.run(&insert(6)).await;
        a.run("COMMIT; DROP TABLE parent, child, follower").await;
    }
}

#[tokio::test]
async fn workers_that_skip_locked_jobs_each_take_others() {
    let members = cluster::<3>().await;
    let workers = sessions(&members).await;
    let [a, b, _] = &workers;
    a.run(
        "CREATE TABLE job (id INTEGER PRIMARY KEY, taken INTEGER DEFAULT 0);
         INSERT INTO job SELECT generate_series(1, 360)",
    )
    .await;
    // More are locked than a first try allows for.
    assert_eq!(a.run("BEGIN; SELECT id FROM job ORDER BY id LIMIT 300 FOR UPDATE").await.count, 300);
    assert_eq!(b.rows("SELECT id FROM job ORDER BY id LIMIT 2 FOR SHARE SKIP LOCKED").await, ["301", "302"]);
    assert_eq!(b.failure("SELECT id FROM job WHERE id = 300 FOR KEY SHARE NOWAIT").await, "55P03");
    assert_eq!(b.failure("BEGIN; LOCK TABLE job NOWAIT").await, "55P03");
    b.run("ROLLBACK").await;
    a.run("ROLLBACK").await;
    assert_eq!(behind(a, "LOCK TABLE job", "COMMIT", b, "DELETE FROM job WHERE id > 90").await, "270");

    let work = async |worker: &Session| {
        let take = "UPDATE job SET taken = taken + 1 WHERE id IN
            (SELECT id FROM job WHERE taken = 0 ORDER BY id LIMIT 2 FOR UPDATE SKIP LOCKED) RETURNING id";
        let mut taken = Vec::new();
        while worker.row("SELECT min(taken) FROM job").await == "0" {
            taken.extend(worker.rows(take).await);
        }
        taken
    };
    let taken = join_all(workers.iter().map(work)).await.concat();
    assert_eq!((taken.len(), BTreeSet::from_iter(&taken).len()), (90, 90));
}

#[tokio::test]
async fn parameters_take_their_types_from_where_they_stand() {
    let [member] = cluster::<1>().await;
    let session = member.connect().await;
    session.run("CREATE TABLE t (id BIGINT PRIMARY KEY, n SMALLINT, note TEXT DEFAULT 'none')").await;
    for sql in [
        "INSERT INTO t VALUES ($1, $2, DEFAULT), (0, NULL, 'a') RETURNING n",
        "INSERT INTO t SELECT $1 ON CONFLICT (id) DO UPDATE SET n = $2 RETURNING n",
        "UPDATE t SET (n, note) = ($2, DEFAULT) FROM t other WHERE t.id = $1 RETURNING t.n",
        "SELECT n FROM t WHERE n = $2 LIMIT $1 FOR UPDATE",
        "MERGE INTO t USING (SELECT 1) s ON id = $1 WHEN MATCHED THEN UPDATE SET n = $2 RETURNING n",
        "WITH gone AS (DELETE FROM t WHERE id = $1 RETURNING n) SELECT n FROM gone WHERE n = $2",
    ] {
        let statement = session.client.prepare(sql).await.unwrap();
        assert_eq!(statement.params(), [Type::INT8, Type::INT2], "{sql}");
        let rows = session.client.query(&statement, &[&7_i64, &3_i16]).await.unwrap();
        assert_eq!(rows[0].get::<_, i16>("n"), 3, "{sql}");
    }
    assert_eq!(session.rows("SELECT id FROM t").await, ["0"]);
}

#[tokio::test]
async fn copy_fills_defaults_and_names_the_line_that_breaks_a_constraint() {
    let members = cluster::<3>().await;
    let session = members[1].connect().await;
    session
        .run(
            "CREATE TABLE kind (id INTEGER PRIMARY KEY);
             INSERT INTO kind VALUES (1);
             CREATE TABLE part (id INTEGER GENERATED ALWAYS AS IDENTITY PRIMARY KEY, code INTEGER UNIQUE,
                 kind INTEGER REFERENCES kind CHECK (kind > 0), note TEXT NOT NULL DEFAULT 'new')",
        )
        .await;
    let copy = "COPY part (code, kind) FROM STDIN (FORMAT csv)";
    for rows in [10, 20_000] {
        let good = format!(",1\n{}", lines(2..rows, |code| format!("{code},1")));
        for (bad, state) in [("2,1", "23505"), ("0,0", "23514"), ("0,2", "23503")] {
            let error = session.copy(copy, &format!("{good}{bad}\n")).await.unwrap_err();
            let place = (state != "23503").then(|| format!("COPY part, line {rows}"));
            assert_eq!(
                (reported(&error).code().code(), reported(&error).where_()),
                (state, place.as_deref())
            );
        }
        assert_eq!(session.copy(copy, &good).await.unwrap(), rows - 1);
        let summary = "SELECT count(DISTINCT id), count(code), min(note) FROM part";
        assert_eq!(session.row(summary).await, format!("{}|{}|new", rows - 1, rows - 2));
        session.run("TRUNCATE part").await;
    }
}
