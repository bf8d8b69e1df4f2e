//! `kindred serve` and `kindred init`: from flags to a running member.
//!
//! Invariants: the SQL port refuses connections until the member can answer them. Off loopback only
//! `init` creates a cluster, so that a member with a replaced disk never starts a second one.

use std::io::Write;
use std::net::{SocketAddr, ToSocketAddrs};
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use kindred_catalog::SqlError;
use kindred_cluster::{Cluster, Config};
use kindred_engine::Engine;
use tokio::net::TcpSocket;
use tokio::sync::oneshot;

use crate::certificate::Certificate;
use crate::credentials::{CLUSTER_SECRET, PASSWORD, psql_url};
use crate::flags::{MemberFlags, ServeFlags, cores};
use crate::process::Ready;
use crate::{http, stop, units};

const BACKLOG: u32 = 1024;
/// Lets a client that removed this very member hear that it worked.
const REMOVED_GRACE: Duration = Duration::from_secs(1);

pub async fn init(flags: &MemberFlags) -> Result<()> {
    let data = flags.data.display();
    ensure!(!Cluster::exists(&flags.data), "data folder \"{data}\" already belongs to a cluster");
    Cluster::create(config(flags, &[], true)?).await.map_err(explained)?;
    println!("Created a cluster in \"{data}\". Start it with `kindred serve`.");
    show_generated_password(flags, flags.listen)
}

pub async fn serve(flags: &ServeFlags) -> Result<()> {
    let mut stop = pin!(stop::requested(flags.supervised)?);
    let member = &flags.member;
    // Ports come first, so that one in use leaves no half-made cluster and no absent member.
    let sql_socket = bind(member.listen, "--listen")?;
    let http_listener = bind(flags.http, "--http")?.listen(BACKLOG)?;
    let (sql, http) = (sql_socket.local_addr()?, http_listener.local_addr()?);

    let certificate = Certificate::find_or_generate(flags)?;
    let tls = certificate.tls(flags)?;

    let creating = flags.join.is_empty() && !Cluster::exists(&member.data);
    ensure!(
        !creating || peers_are_local(member),
        "data folder \"{}\" belongs to no cluster: pass --join, or create a new cluster with `kindred init`",
        member.data.display()
    );
    let config = config(member, &flags.join, creating)?;
    let serving = http::Serving::default();
    tokio::spawn(http::serve(http_listener, tls.clone(), serving.clone()));
    let engine = tokio::select! {
        engine = Engine::start(config, flags.threads.map_or_else(cores, usize::from)) => engine.map_err(explained)?,
        () = &mut stop => return Ok(()),
    };

    certificate.keep(&member.data);
    let cluster = engine.cluster();
    let listener = sql_socket.listen(BACKLOG).with_context(|| format!("could not listen on {sql}"))?;
    let (close, closing) = oneshot::channel::<()>();
    let clients =
        tokio::spawn(kindred_wire::serve(listener, tls, engine.clone(), async { drop(closing.await) }));
    serving.get_or_init(|| cluster.clone());
    if creating {
        show_generated_password(member, sql)?;
    }
    let peer = cluster.address().parse().unwrap_or(member.peer_listen);
    writeln!(std::io::stdout(), "{}", Ready { sql, peer, http })?;

    let outcome = tokio::select! {
        () = stop => Ok(()),
        fault = cluster.failed() => Err(explained(fault)),
        () = cluster.removed() => {
            tracing::info!("this member was removed from the cluster");
            tokio::time::sleep(REMOVED_GRACE).await;
            Ok(())
        }
    };
    tracing::info!("stopping");
    drop(close);
    clients.await?;
    if outcome.is_ok() {
        cluster.step_aside().await;
    }
    engine.shutdown().await;
    outcome
}

/// Takes an address without accepting connections on it yet.
fn bind(address: SocketAddr, flag: &str) -> Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address).with_context(|| format!("could not listen on {address} ({flag})"))?;
    Ok(socket)
}

fn peers_are_local(flags: &MemberFlags) -> bool {
    let is_loopback =
        |address: &str| address.to_socket_addrs().is_ok_and(|mut all| all.all(|one| one.ip().is_loopback()));
    flags.peer_listen.ip().is_loopback() && flags.advertise.as_deref().is_none_or(is_loopback)
}

fn config(flags: &MemberFlags, join: &[String], creating: bool) -> Result<Config> {
    let data = &flags.data;
    // The password is looked up on a restart too, which may have to finish creating the cluster.
    let [password, secret] = [PASSWORD, CLUSTER_SECRET].map(|credential| {
        if creating { credential.find_or_generate(data).map(Some) } else { credential.find(data) }
    });
    let secret = secret?.with_context(|| {
        format!(
            "the cluster's secret is needed: set {}, or copy the first member's generated file to \"{}\"",
            CLUSTER_SECRET.variable,
            CLUSTER_SECRET.path(data).display()
        )
    })?;
    Ok(Config {
        data: data.clone(),
        name: flags.name.clone().unwrap_or_else(|| default_name(flags.peer_listen)),
        peer_listen: flags.peer_listen,
        advertise: flags.advertise.clone(),
        join: join.to_vec(),
        zone: flags.zone.clone(),
        partition_count: flags.partitions,
        secret,
        first_user_verifier: password?.as_deref().map(kindred_wire::scram_verifier),
        may_create: creating,
        log_bytes_max: u64::from(flags.log_mib) << 20,
        memory_bytes_max: flags.memory.or_else(|| units::memory_share("MemTotal:")).unwrap_or(u64::MAX),
        rebuild_after: flags.rebuild_after,
    })
}

fn default_name(peer_listen: SocketAddr) -> String {
    let host = gethostname::gethostname();
    match peer_listen.port() {
        0 => format!("{}-{:08x}", host.display(), rand::random::<u32>()),
        port => format!("{}:{port}", host.display()),
    }
}

fn show_generated_password(flags: &MemberFlags, address: SocketAddr) -> Result<()> {
    if let (None, Some(password)) = (PASSWORD.given()?, PASSWORD.find(&flags.data)?) {
        let (path, url) = (PASSWORD.path(&flags.data), psql_url(&password, address));
        let path = path.display();
        writeln!(
            std::io::stdout(),
            "The password is shown only now, and kept in \"{path}\":\n\n    psql {url}\n"
        )?;
    }
    Ok(())
}

/// An error with its detail and hint, for an operator.
fn explained(error: SqlError) -> anyhow::Error {
    let lines: Vec<&str> = [Some(error.message.as_str()), error.detail.as_deref(), error.hint.as_deref()]
        .into_iter()
        .flatten()
        .collect();
    anyhow!(lines.join("\n"))
}
