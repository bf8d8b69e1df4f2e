//! Definitions across connections and crashes. `sql/cases` has what one connection can show.

use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::join_all;

use crate::harness::{Member, cluster, crash_and_restart, eventually, sessions};
use crate::session::{Session, reported};

const TABLES: &str = "SELECT count(*) FROM kindred.balance";

async fn connect_to(member: &Member, database: &str) -> Result<Session, tokio_postgres::Error> {
    Session::connect(member.client_config().dbname(database)).await
}

#[tokio::test]
async fn rewrites_lose_no_concurrent_write() {
    let mut members = cluster::<3>().await;
    let ([admin, ..], writers) = (sessions(&members).await, sessions(&members).await);
    admin.run("CREATE TABLE event (id INTEGER, writer INTEGER)").await;
    let is_done = AtomicBool::new(false);
    let write = async |(number, session): (usize, &Session)| {
        let mut count = 0;
        while !is_done.load(Ordering::Relaxed) {
            session
                .run(&format!("INSERT INTO event (id, writer) VALUES ({}, {number})", count * 3 + number))
                .await;
            count += 1;
        }
        count
    };
    let alter = async {
        for change in [
            "ADD note TEXT NOT NULL DEFAULT 'n'",
            "ADD PRIMARY KEY (id)",
            "SET (affinity = 'writer')",
            "ALTER id TYPE BIGINT",
            "SET (replicated = true)",
            "ADD number SERIAL UNIQUE",
        ] {
            let rows = admin.row("SELECT count(*) FROM event").await;
            eventually("a write lands", async || admin.row("SELECT count(*) FROM event").await != rows).await;
            admin.run(&format!("ALTER TABLE event {change}")).await;
        }
        is_done.store(true, Ordering::Relaxed);
    };
    let (counts, ()) = tokio::join!(join_all(writers.iter().enumerate().map(write)), alter);
    let count: usize = counts.iter().sum();
    crash_and_restart(&mut members).await;
    let totals = "SELECT count(*), count(DISTINCT id), count(note), count(DISTINCT number) FROM event";
    assert_eq!(members[1].connect().await.row(totals).await, format!("{count}|{count}|{count}|{count}"));
}

#[tokio::test]
async fn temporary_tables_are_private_and_end_with_their_connection() {
    let mut members = cluster::<3>().await;
    let [first, second, watcher] = sessions(&members).await;
    first.run("CREATE TEMP TABLE cart (id SERIAL UNIQUE); INSERT INTO cart DEFAULT VALUES").await;
    assert_eq!(second.failure("SELECT * FROM cart").await, "42P01");
    second.run("CREATE TEMP TABLE cart AS SELECT 'other' AS id").await;
    assert_eq!(
        (&*first.row("SELECT * FROM cart").await, &*second.row("SELECT * FROM cart").await),
        ("1", "other")
    );
    assert_eq!(watcher.row(TABLES).await, "2");

    drop(first);
    eventually("the closed connection's table goes", async || watcher.row(TABLES).await == "1").await;
    members[1].kill();
    members[1].start().await;
    let is_empty = async || watcher.try_run(TABLES).await.is_ok_and(|answer| answer.rows == [["0"]]);
    eventually("the restarted member's table goes", is_empty).await;
}

#[tokio::test]
async fn databases_keep_their_objects_apart() {
    let mut members = cluster::<3>().await;
    members[0].connect().await.run("CREATE TABLE item (id INTEGER)").await;
    members[0].connect().await.run("CREATE DATABASE shop ENCODING 'UTF8' TEMPLATE template0").await;
    let shop = connect_to(&members[1], "shop").await.unwrap();
    assert_eq!(shop.row(TABLES).await, "0");
    shop.run("CREATE TABLE item AS SELECT current_database() AS name").await;
    assert_eq!(shop.failure("SELECT * FROM kindred.public.item").await, "0A000");
    assert_eq!(shop.failure("CREATE DATABASE shop").await, "42P04");

    crash_and_restart(&mut members).await;
    let shop = connect_to(&members[2], "shop").await.unwrap();
    assert_eq!(shop.row("SELECT * FROM shop.public.item").await, "shop");
    let first = members[0].connect().await;
    first.run("DROP DATABASE shop WITH (FORCE)").await;
    assert!(shop.try_run("CREATE TABLE other (id INTEGER)").await.is_err() && shop.client.is_closed());
    assert_eq!(reported(&connect_to(&members[1], "shop").await.err().unwrap()).code().code(), "3D000");
    assert_eq!(first.row("SELECT count(*) FROM item").await, "0");
}

#[tokio::test]
async fn enum_labels_are_checked_in_copy_and_parameters() {
    let members = cluster::<1>().await;
    let session = members[0].connect().await;
    session.run("CREATE TYPE size AS ENUM ('small', 'large'); CREATE TABLE shirt (id INTEGER PRIMARY KEY, size size)").await;
    let error = session.copy("COPY shirt FROM STDIN", "1\tsmall\n2\thuge\n").await.unwrap_err();
    assert_eq!(reported(&error).message(), "invalid input value for enum size: \"huge\"");
    assert_eq!(session.copy("COPY shirt FROM STDIN", "1\tsmall\n2\t\\N\n").await.unwrap(), 2);
    for sql in [
        "INSERT INTO shirt VALUES (3, $1)",
        "UPDATE shirt SET size = $1 WHERE id = 2",
        "SELECT id FROM shirt WHERE size < $1",
    ] {
        let error = session.client.execute(sql, &[&"huge"]).await.unwrap_err();
        assert_eq!(reported(&error).code().code(), "22P02", "{sql}");
        assert_eq!(session.client.execute(sql, &[&"large"]).await.unwrap(), 1, "{sql}");
    }
    let largest = session.client.query_one("SELECT max(size) FROM shirt", &[]).await.unwrap();
    assert_eq!(largest.get::<_, &str>(0), "large");
}
