//! Starting and stopping a member.

use std::net::SocketAddr;

use rustix::process::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::harness::{Member, PASSWORD, cluster, eventually, exit_status, files, kindred, refusal, signal};
use crate::process::MemberProcess;

async fn http_status(address: SocketAddr, path: &str) -> Option<u16> {
    let mut stream = TcpStream::connect(address).await.ok()?;
    let request = format!("GET {path} HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n");
    stream.write_all(request.as_bytes()).await.ok()?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply).await.ok()?;
    reply.split(' ').nth(1)?.parse().ok()
}

#[tokio::test]
async fn sigterm_exits_with_zero_and_keeps_only_what_was_committed() {
    let [mut a] = cluster().await;
    let session = a.connect().await;
    session.load_trading(10, 100).await;
    session.run("BEGIN; INSERT INTO buyer VALUES (10, 'uncommitted')").await;
    assert_eq!(a.terminate().await.code(), Some(0));

    a.start().await;
    assert_eq!(a.connect().await.row("SELECT count(*) FROM buyer").await, "10");
}

#[tokio::test]
async fn a_member_without_a_majority_is_alive_but_takes_no_sql() {
    let [mut a, mut b, mut c] = cluster().await;
    let addresses = a.addresses;
    for (path, status) in [("/health", 200), ("/ready", 200), ("/elsewhere", 404)] {
        assert_eq!(http_status(addresses.http, path).await, Some(status));
    }
    b.kill();
    c.kill();
    eventually("a is not ready", async || http_status(addresses.http, "/ready").await == Some(503)).await;
    assert_eq!(a.terminate().await.code(), Some(0));

    let mut alone = MemberProcess::spawn(a.command()).unwrap();
    eventually("a is alive", async || http_status(addresses.http, "/health").await == Some(200)).await;
    assert_eq!(http_status(addresses.http, "/ready").await, Some(503));
    assert!(TcpStream::connect(addresses.sql).await.is_err());
    signal(&alone.child, Signal::TERM);
    assert_eq!(exit_status(&mut alone.child).await.code(), Some(0));
}

#[tokio::test]
async fn a_folder_or_a_port_in_use_is_refused() {
    let [a] = cluster().await;
    let other = Member::new("a", None);
    let mut command = other.command();
    command.arg("--data").arg(a.data());
    assert!(refusal(command).await.contains(a.data().to_str().unwrap()));

    let mut command = other.command();
    command.args(["--listen", &a.addresses.sql.to_string()]);
    assert!(refusal(command).await.contains(&a.addresses.sql.to_string()));
    assert_eq!(a.connect().await.row("SELECT 1").await, "1");
}

#[tokio::test]
async fn damaged_rows_stop_the_member_with_the_name_of_their_file() {
    let [mut a] = cluster().await;
    a.connect().await.load_trading(100, 100_000).await;
    a.kill();
    let largest = files(&a.data()).into_iter().max_by_key(|path| path.metadata().unwrap().len()).unwrap();
    let mut bytes = std::fs::read(&largest).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    std::fs::write(&largest, bytes).unwrap();

    let output = refusal(a.command()).await;
    assert!(output.contains(largest.file_name().unwrap().to_str().unwrap()), "{output}");
}

#[tokio::test]
async fn unsafe_or_senseless_settings_are_refused() {
    let member = Member::new("a", None);
    let refused = [
        ("KINDRED_TLS_CERT", "alone.crt", "--tls-key"),
        ("KINDRED_PEER_LISTEN", "0.0.0.0:0", "kindred init"),
        ("KINDRED_PASSWORD", "", "KINDRED_PASSWORD"),
        ("KINDRED_CLUSTER_SECRET", "", "KINDRED_CLUSTER_SECRET"),
        ("KINDRED_THREADS", "0", "--threads"),
        ("KINDRED_PARTITIONS", "0", "--partitions"),
        ("KINDRED_JOIN", "no port", "--join"),
    ];
    for (variable, value, complaint) in refused {
        let mut command = member.command();
        command.env(variable, value);
        let output = refusal(command).await;
        assert!(output.contains(complaint), "{variable}: {output}");
    }
}

#[tokio::test]
async fn init_creates_a_cluster_once() {
    let mut a = Member::new("a", None);
    let mut init = kindred();
    init.args(["init", "--partitions", "7", "--name", "a", "--peer-listen", &a.addresses.peer.to_string()]);
    init.arg("--data").arg(a.data()).env("KINDRED_PASSWORD", PASSWORD);
    let first = init.output().unwrap();
    assert!(first.status.success(), "{first:?}");
    let second = init.output().unwrap();
    assert!(!second.status.success() && String::from_utf8_lossy(&second.stderr).contains("already"));

    a.start().await;
    assert_eq!(a.connect().await.row("SELECT primary_partitions FROM kindred.members").await, "7");
}
