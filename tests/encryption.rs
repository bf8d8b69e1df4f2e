//! TLS for clients, and between members.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_postgres::config::{ChannelBinding, SslMode, SslNegotiation};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::harness::{Member, eventually, refusal, settled};
use crate::session::{Session, reported};

const MARKER: &str = "a row that no one on the network may read";

type Recording = Arc<Mutex<Vec<u8>>>;

async fn relay(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin, seen: Recording) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok(length @ 1..) = from.read(&mut buffer).await {
        seen.lock().unwrap().extend(&buffer[..length]);
        if to.write_all(&buffer[..length]).await.is_err() {
            break;
        }
    }
}

/// Starts a member that the others reach only through a proxy, which records both directions.
async fn start_behind_proxy(member: &mut Member, seen: &Recording) -> SocketAddr {
    let proxy = TcpListener::bind(member.addresses.peer).await.unwrap();
    let target = TcpListener::bind(member.addresses.peer).await.unwrap().local_addr().unwrap();
    let (front, seen) = (proxy.local_addr().unwrap(), seen.clone());
    tokio::spawn(async move {
        while let Ok((caller, _)) = proxy.accept().await {
            let Ok(callee) = TcpStream::connect(target).await else { continue };
            [&caller, &callee].iter().for_each(|socket| socket.set_nodelay(true).unwrap());
            let ((from_caller, to_caller), (from_callee, to_callee)) =
                (caller.into_split(), callee.into_split());
            tokio::spawn(relay(from_caller, to_callee, seen.clone()));
            tokio::spawn(relay(from_callee, to_caller, seen.clone()));
        }
    });
    member.addresses.peer = target;
    let mut command = member.command();
    command.env("KINDRED_ADVERTISE", front.to_string());
    member.start_with(command).await;
    front
}

#[tokio::test]
async fn the_network_between_members_sees_no_plain_text() {
    let (seen, mut a, mut b) = (Recording::default(), Member::new("a", None), Member::new("b", None));
    b.join = Some(start_behind_proxy(&mut a, &seen).await);
    start_behind_proxy(&mut b, &seen).await;

    let session = b.connect().await;
    settled(&session, 2).await;
    session.run("CREATE TABLE confidential (id INTEGER PRIMARY KEY, note TEXT)").await;
    session
        .run(&format!("INSERT INTO confidential SELECT n, '{MARKER}' FROM generate_series(1, 2000) n"))
        .await;
    let query = format!("SELECT id, note FROM confidential WHERE note = '{MARKER}'");
    assert_eq!(session.rows(&query).await.len(), 2000);
    // While a busy member is slow to answer, its backups serve the query and no row travels.
    eventually("a query's rows cross the network", async || session.analyze(&query).await.1 > 0).await;

    let seen = seen.lock().unwrap().clone();
    assert!(seen.len() > 20_000, "the proxies carried only {} bytes", seen.len());
    let seen = String::from_utf8_lossy(&seen);
    for plain in [MARKER, "confidential", "SCRAM-SHA-256", "own secret", "KINDRED", "PRI * HTTP"] {
        assert!(!seen.contains(plain), "the proxies saw {plain:?}");
    }
}

fn trusting(certificate: &std::path::Path) -> ClientConfig {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(certificate).unwrap()).unwrap();
    let versions = ClientConfig::builder_with_provider(kindred_wire::tls_provider())
        .with_safe_default_protocol_versions();
    versions.unwrap().with_root_certificates(roots).with_no_client_auth()
}

/// Verifies the certificate, and binds the password to it.
async fn ask_over_tls(
    member: &Member,
    certificate: &std::path::Path,
    negotiation: SslNegotiation,
) -> Option<String> {
    let (mut config, mut tls) = (member.client_config(), trusting(certificate));
    tls.alpn_protocols = vec![b"postgresql".to_vec()];
    config.host("localhost").ssl_mode(SslMode::Require).ssl_negotiation(negotiation);
    config.channel_binding(ChannelBinding::Require);
    let (client, connection) = config.connect(MakeRustlsConnect::new(tls)).await.ok()?;
    tokio::spawn(connection);
    // Large enough to fill the encrypting side's buffers.
    Some(Session { client }.row("SELECT repeat('x', 3000000)").await.len().to_string())
}

async fn status_line(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> String {
    let mut answer = String::new();
    stream.write_all(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n").await.unwrap();
    stream.read_to_string(&mut answer).await.unwrap();
    answer.lines().next().unwrap().to_owned()
}

#[tokio::test]
async fn a_self_signed_certificate_lasts_and_plain_clients_can_be_refused() {
    let mut a = Member::new("a", None);
    a.start().await;
    let pinned = a.data().with_file_name("pinned.crt");
    std::fs::copy(a.data().join("tls.crt"), &pinned).unwrap();
    a.kill();
    let mut command = a.command();
    command.arg("--require-tls");
    a.start_with(command).await;

    for negotiation in [SslNegotiation::Postgres, SslNegotiation::Direct] {
        assert_eq!(ask_over_tls(&a, &pinned, negotiation).await.unwrap(), "3000000");
    }
    let error = Session::connect(&a.client_config()).await.err().expect("it connected");
    assert_eq!(reported(&error).code().code(), "28000");

    let http = || TcpStream::connect(a.addresses.http);
    assert_eq!(status_line(http().await.unwrap()).await, "HTTP/1.1 426 Upgrade Required");
    let connector = tokio_rustls::TlsConnector::from(Arc::new(trusting(&pinned)));
    let https = connector.connect("localhost".try_into().unwrap(), http().await.unwrap()).await.unwrap();
    assert_eq!(status_line(https).await, "HTTP/1.1 200 OK");
}

#[tokio::test]
async fn an_operators_certificate_is_served_and_a_wrong_key_is_refused() {
    let mut a = Member::new("a", None);
    let [certificate, key, other_key] =
        ["own.crt", "own.key", "other.key"].map(|name| a.data().with_file_name(name));
    let pair = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384).unwrap();
    let signed = rcgen::CertificateParams::new(["localhost".to_owned()]).unwrap().self_signed(&pair).unwrap();
    std::fs::write(&certificate, signed.pem()).unwrap();
    std::fs::write(&key, pair.serialize_pem()).unwrap();
    std::fs::write(&other_key, rcgen::KeyPair::generate().unwrap().serialize_pem()).unwrap();
    let with = |member: &Member, key: &std::path::Path| {
        let mut command = member.command();
        command.arg("--tls-cert").arg(&certificate).arg("--tls-key").arg(key);
        command
    };

    assert!(refusal(with(&a, &other_key)).await.contains("other.key"));
    a.start_with(with(&a, &key)).await;
    assert_eq!(ask_over_tls(&a, &certificate, SslNegotiation::Postgres).await.unwrap(), "3000000");
    assert!(!a.data().join("tls.key").exists());
}
