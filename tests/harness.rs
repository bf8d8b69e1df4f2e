//! Clusters of real processes. Each has its own folder and free ports, so tests run side by side.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::process::{MemberProcess, Ready};
use crate::session::Session;

pub const PASSWORD: &str = "p@ss/word: 100%";
/// Only a hang takes this long, however busy the machine is.
const PATIENCE: Duration = Duration::from_secs(180);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The binary under test, deaf to any `KINDRED_*` variables of whoever runs the tests.
pub fn kindred() -> Command {
    let binary = std::env::var_os("KINDRED_BINARY").unwrap_or(env!("CARGO_BIN_EXE_kindred").into());
    let mut command = Command::new(binary);
    for (name, _) in
        std::env::vars().filter(|(name, _)| name.starts_with("KINDRED_") && name != "KINDRED_LOG")
    {
        command.env_remove(name);
    }
    command
}

pub async fn patiently<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("timed out: {what:.300}"))
}

pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    patiently(what, async {
        while !holds().await {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    })
    .await;
}

pub fn signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_child(child), signal).unwrap();
}

pub async fn exit_status(child: &mut Child) -> ExitStatus {
    eventually("the process exits", async || child.try_wait().unwrap().is_some()).await;
    child.wait().unwrap()
}

/// Runs a `serve` that must fail with a positive status, and returns what it printed.
pub async fn refusal(command: Command) -> String {
    let mut process = MemberProcess::spawn(command).unwrap();
    let error = patiently("a refusal", process.ready()).await.expect_err("the member started");
    let status = exit_status(&mut process.child).await;
    assert!(status.code().is_some_and(|code| code > 0), "{status}: {error}");
    assert!(!process.output().contains("panicked"), "{error}");
    process.output()
}

/// A loopback address that no other test uses, so that a stopped member's port stays free for it.
/// Some systems have only 127.0.0.1.
fn own_host() -> IpAddr {
    let host = Ipv4Addr::new(127, rand::random_range(1..255), rand::random(), rand::random_range(1..255));
    if TcpListener::bind((host, 0)).is_ok() { host } else { Ipv4Addr::LOCALHOST }.into()
}

pub struct Member {
    pub name: String,
    pub addresses: Ready,
    pub join: Option<SocketAddr>,
    variables: Vec<(&'static str, String)>,
    process: Option<MemberProcess>,
    folder: TempDir,
}

impl Member {
    /// A member that has not been started yet.
    pub fn new(name: &str, join: Option<&Member>) -> Self {
        let any_port = SocketAddr::new(own_host(), 0);
        Self {
            name: name.to_owned(),
            addresses: Ready { sql: any_port, peer: any_port, http: any_port },
            join: join.map(|member| member.addresses.peer),
            variables: Vec::new(),
            process: None,
            folder: TempDir::new().unwrap(),
        }
    }

    pub fn data(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    /// The command that `start` runs. It sets variables, so that a test's flags override them.
    pub fn command(&self) -> Command {
        let mut command = kindred();
        command.arg("serve").env("KINDRED_DATA", self.data()).envs([
            ("KINDRED_NAME", self.name.as_str()),
            ("KINDRED_LISTEN", &self.addresses.sql.to_string()),
            ("KINDRED_PEER_LISTEN", &self.addresses.peer.to_string()),
            ("KINDRED_HTTP", &self.addresses.http.to_string()),
            ("KINDRED_THREADS", "2"),
            ("KINDRED_PASSWORD", PASSWORD),
            ("KINDRED_CLUSTER_SECRET", "the members' own secret"),
        ]);
        command.envs(self.join.map(|address| ("KINDRED_JOIN", address.to_string())));
        command.envs(self.variables.iter().cloned());
        command
    }

    /// Sets a variable for every later start.
    pub fn set(&mut self, variable: &'static str, value: impl ToString) {
        self.variables.push((variable, value.to_string()));
    }

    pub fn process_id(&self) -> u32 {
        self.process.as_ref().unwrap().child.id()
    }

    pub async fn start(&mut self) {
        self.start_with(self.command()).await;
    }

    pub async fn start_with(&mut self, command: Command) {
        let process = self.process.insert(MemberProcess::spawn(command).unwrap());
        self.addresses = patiently("a member starts", process.ready()).await.unwrap();
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn signal(&self, sent: Signal) {
        signal(&self.process.as_ref().unwrap().child, sent);
    }

    pub async fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.exit_status().await
    }

    pub async fn exit_status(&mut self) -> ExitStatus {
        exit_status(&mut self.process.as_mut().unwrap().child).await
    }

    pub fn output(&self) -> String {
        self.process.as_ref().map(MemberProcess::output).unwrap_or_default()
    }

    pub fn client_config(&self) -> tokio_postgres::Config {
        let mut config = tokio_postgres::Config::new();
        config.hostaddr(self.addresses.sql.ip()).port(self.addresses.sql.port());
        config.user("kindred").dbname("kindred").password(PASSWORD);
        config
    }

    pub async fn connect(&self) -> Session {
        Session::connect(&self.client_config()).await.unwrap()
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- member {} printed:\n{}", self.name, self.output());
        }
    }
}

/// Starts members named a, b, c and so on.
pub async fn cluster<const SIZE: usize>() -> [Member; SIZE] {
    let mut members: [Member; SIZE] =
        std::array::from_fn(|index| Member::new(&char::from(b'a' + index as u8).to_string(), None));
    let mut join = None;
    for member in &mut members {
        member.join = join;
        member.start().await;
        // Joining through the newest member also tries one that is not the leader.
        join = Some(member.addresses.peer);
    }
    members
}

pub async fn sessions<const SIZE: usize>(members: &[Member; SIZE]) -> [Session; SIZE] {
    let sessions = futures::future::join_all(members.iter().map(Member::connect)).await;
    sessions.try_into().ok().unwrap()
}

/// Waits until so many members are up, and every copy is in its place.
pub async fn settled(session: &Session, members: usize) {
    let health = "SELECT members_up, moving_partitions, under_replicated_partitions FROM kindred.health";
    let is_settled = async || {
        session.try_run(health).await.is_ok_and(|answer| answer.rows[0].join("|") == format!("{members}|0|0"))
    };
    eventually("the cluster settles", is_settled).await;
}

/// Kills every member with `kill -9`, then starts them all together.
pub async fn crash_and_restart(members: &mut [Member]) {
    members.iter_mut().for_each(Member::kill);
    futures::future::join_all(members.iter_mut().rev().map(Member::start)).await;
}

/// Every file under `folder`.
pub fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}
