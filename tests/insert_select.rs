//! INSERT ... SELECT, whose rows go from the members that compute them straight to their holders.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};

use crate::harness::{Member, cluster, crash_and_restart};
use crate::session::lines;

/// Relays connections to `target`, and counts their bytes both ways.
async fn relay(listener: TcpListener, target: SocketAddr, count: Arc<AtomicUsize>) {
    async fn pass(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, count: Arc<AtomicUsize>) {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(bytes @ 1..) = from.read(&mut buffer).await
            && to.write_all(&buffer[..bytes]).await.is_ok()
        {
            count.fetch_add(bytes, Ordering::Relaxed);
        }
    }
    while let Ok((caller, _)) = listener.accept().await {
        let Ok(callee) = TcpStream::connect(target).await else { continue };
        let (caller, callee) = (caller.into_split(), callee.into_split());
        tokio::spawn(pass(caller.0, callee.1, count.clone()));
        tokio::spawn(pass(callee.0, caller.1, count.clone()));
    }
}

#[tokio::test]
async fn rows_that_keep_their_affinity_stay_on_their_member() {
    let [a] = cluster().await;
    let mut b = Member::new("b", Some(&a));
    b.start().await;
    b.kill();
    let listener = TcpListener::bind((b.addresses.peer.ip(), 0)).await.unwrap();
    let (mut command, count) = (b.command(), Arc::new(AtomicUsize::new(0)));
    command.env("KINDRED_ADVERTISE", listener.local_addr().unwrap().to_string());
    tokio::spawn(relay(listener, b.addresses.peer, count.clone()));
    b.start_with(command).await;

    let session = a.connect().await;
    for name in ["source", "target"] {
        session
            .run(&format!("CREATE TABLE {name} (id BIGINT PRIMARY KEY, note TEXT) WITH (backups = 0)"))
            .await;
    }
    session.copy("COPY source FROM STDIN", &lines(0..4000, |id| format!("{id}\t{id:01000}"))).await.unwrap();
    let traffic = async |sql| {
        let before = count.load(Ordering::Relaxed);
        assert_eq!(session.run(sql).await.count, 4000);
        count.load(Ordering::Relaxed) - before
    };
    assert!(traffic("SELECT * FROM source").await > 1_500_000);
    assert!(traffic("INSERT INTO target SELECT * FROM source").await < 200_000);
    assert!(
        traffic("CREATE TABLE made WITH (affinity = 'id', backups = 0) AS SELECT * FROM source").await
            < 200_000
    );
    session
        .run(
            "CREATE TYPE mood AS ENUM ('calm', 'wild');
             CREATE TABLE ruled (id BIGINT CHECK (id % 5000 <> 4999), note TEXT, mood mood DEFAULT 'calm',
                 at TIMESTAMPTZ DEFAULT now(), tag UUID DEFAULT gen_random_uuid()) WITH (affinity = 'id', backups = 0)",
        )
        .await;
    assert!(traffic("INSERT INTO ruled (id, note) SELECT * FROM source").await < 200_000);
    let filled = "SELECT max(mood), count(DISTINCT at), count(DISTINCT tag) FROM ruled";
    assert_eq!(session.row(filled).await, "calm|1|4000");
    assert_eq!(session.failure("INSERT INTO ruled (id) SELECT id + 1000 FROM source").await, "23514");
    let same = "SELECT count(*) FROM source JOIN target USING (id, note) JOIN made USING (id, note)";
    assert_eq!(session.row(same).await, "4000");
}

#[tokio::test]
async fn such_rows_are_checked_taken_back_and_kept_like_any_others() {
    let mut members = cluster::<3>().await;
    let session = members[1].connect().await;
    session.load_trading(50, 600).await;
    session
        .run(
            "CREATE TABLE moved (id BIGINT PRIMARY KEY, buyer_id BIGINT NOT NULL, note TEXT);
             CREATE TABLE spread (id BIGINT);
             CREATE TABLE everywhere (id BIGINT) WITH (replicated = true)",
        )
        .await;
    assert_eq!(session.failure("INSERT INTO moved SELECT buyer_id, id FROM trade").await, "23505");
    assert_eq!(session.failure("INSERT INTO moved SELECT id, nullif(buyer_id, 7) FROM trade").await, "23502");
    assert_eq!(session.failure("INSERT INTO moved SELECT id, 1 / (id - 333) FROM trade").await, "22012");
    assert_eq!(session.run("INSERT INTO moved SELECT id, buyer_id FROM trade WHERE id < 0").await.count, 0);

    session.run("BEGIN; INSERT INTO moved VALUES (-1, 0); SAVEPOINT before").await;
    assert_eq!(session.failure("INSERT INTO moved SELECT id - 1, buyer_id FROM trade").await, "23505");
    session.run("ROLLBACK TO before; INSERT INTO moved (buyer_id, id) SELECT buyer_id, id FROM trade").await;
    assert_eq!(session.run("INSERT INTO moved SELECT id + 1000, buyer_id FROM moved").await.count, 601);
    session
        .run("INSERT INTO spread SELECT id FROM moved; INSERT INTO everywhere SELECT id FROM spread; COMMIT")
        .await;

    crash_and_restart(&mut members).await;
    for member in &members {
        let session = member.connect().await;
        for table in ["moved", "spread", "everywhere"] {
            assert_eq!(session.row(&format!("SELECT count(*), SUM(id) FROM {table}")).await, "1202|960398");
        }
        let uneven = "SELECT count(*) FROM (SELECT 1 FROM kindred.partitions
            GROUP BY table_name, partition HAVING min(rows) <> max(rows)) AS uneven";
        assert_eq!(session.row(uneven).await, "0");
    }
}
