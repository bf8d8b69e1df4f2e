//! Starting a member: creating a cluster, joining one, or coming back to it.
//!
//! Invariant: a member serves only after this run's start is in the log and applied here. By then
//! it has every earlier commit, and nothing that its earlier runs locked or staged can commit.
//! Each step can be repeated, so a crash at any point is mended by starting again.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use kindred_catalog::{MemberId, Result, SqlError, SqlState};
use kindred_storage::files::{self, FolderLock};
use kindred_storage::{Disk, Store};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tonic::service::Routes;

use crate::checkpoints::CHECKPOINT_FILE;
use crate::commit_queue::CommitQueue;
use crate::consensus::{Network, raft_config};
use crate::counters::Counters;
use crate::leaving::was_removed;
use crate::log_store::LogStore;
use crate::machine::{Applier, Machine};
use crate::record::{Command, Node, Raft, Record};
use crate::roster::Change;
use crate::state::name_taken;
use crate::transport::{self, Credentials, Peers, Refusal, Reply, Request};
use crate::waiting::Coordinator;
use crate::{Cluster, Config, Member, offload};

const IDENTITY_FILE: &str = "identity";
const LOG_FOLDER: &str = "log";
const ROWS_FOLDER: &str = "rows";

/// How long a newcomer keeps trying, since the members that it names may be starting too.
const JOIN_TIMEOUT: Duration = Duration::from_secs(20);
const JOIN_RETRY: Duration = Duration::from_millis(100);
/// Long enough for a few pings.
const LISTEN_BEFORE_CREATING: Duration = Duration::from_millis(1500);
const WAITING_NOTICE_INTERVAL: Duration = Duration::from_secs(5);

/// Who owns a data folder.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Identity {
    cluster: u64,
    member: MemberId,
    incarnation: u64,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Stage {
    Founding,
    Joining,
    Member,
}

impl Cluster {
    /// Whether a member lives in this folder. If not, the next start creates a cluster or joins one.
    pub fn exists(data: &Path) -> bool {
        data.join(IDENTITY_FILE).exists()
    }

    /// Creates a cluster of one member in an empty folder, without serving.
    pub async fn create(config: Config) -> Result<()> {
        if Self::exists(&config.data) {
            return Err(invalid(format!(
                "data folder \"{}\" already belongs to a cluster",
                config.data.display()
            )));
        }
        check_uncalled(&config).await?;
        let config = Config { join: Vec::new(), may_create: true, ..config };
        let lock = FolderLock::acquire(&config.data)?;
        let (cluster, identity) = Self::open(&config, lock, advertised(&config, config.peer_listen)).await?;
        let entered = cluster.enter(&config, identity).await;
        cluster.shutdown().await;
        entered
    }

    /// Starts a member, and returns once it can serve. On a restart that takes a majority of the
    /// members, and it waits for them as long as it must.
    ///
    /// `routes` adds gRPC services for other members to call through `channel`. The cluster's tasks
    /// run on the current runtime, which must be kept free of long computations.
    pub async fn start(config: Config, routes: impl FnOnce(&Arc<Self>) -> Routes) -> Result<Arc<Self>> {
        let lock = FolderLock::acquire(&config.data)?;
        let cannot_listen = |error| {
            let message = format!("could not listen for members on {}: {error}", config.peer_listen);
            SqlError::new(SqlState::SYSTEM_ERROR, message)
        };
        let listener = TcpListener::bind(config.peer_listen).await.map_err(cannot_listen)?;
        let address = advertised(&config, listener.local_addr().map_err(cannot_listen)?);
        let join = config.join.iter().filter(|other| **other != address).cloned().collect();
        let config = Config { join, ..config };

        let (cluster, identity) = Self::open(&config, lock, address).await?;
        let server = transport::serve(&cluster, listener, routes(&cluster));
        cluster.tasks.lock().spawn(server);
        cluster.start_pinging();
        if let Err(error) = cluster.enter(&config, identity).await {
            cluster.shutdown().await;
            return Err(error);
        }
        cluster.start_chores();
        Ok(cluster)
    }

    async fn open(config: &Config, lock: FolderLock, address: String) -> Result<(Arc<Self>, Identity)> {
        if config.name.is_empty() || config.secret.is_empty() {
            return Err(invalid("a member needs a name and a cluster secret"));
        }
        let disk = Arc::new(Disk::open(&config.data));
        let identity = match files::load::<Identity>(&config.data.join(IDENTITY_FILE))? {
            Some(identity) => Identity { incarnation: identity.incarnation + 1, ..identity },
            None => new_identity(config, &disk).await?,
        };
        let Identity { member: id, incarnation, .. } = identity;
        let peers = Arc::new(Peers::new(Credentials::new(&config.secret, Some(identity.cluster), id)));
        let (settings, known_peers) = (config.clone(), peers.clone());
        let (log, applier) = offload(true, move || recover(&settings, disk, identity, known_peers)).await?;

        // An earlier run may have died before syncing entries that this one will vouch for.
        log.sync().await.map_err(|error| files::io_error("write", &config.data.join(LOG_FOLDER), &error))?;

        let machine = Machine::new(applier.clone(), log.clone());
        let raft = Raft::new(id.0, raft_config()?, Network(peers.clone()), log.clone(), machine).await;
        let cluster = Self {
            me: Member { id, name: config.name.clone(), address, zone: config.zone.clone(), incarnation },
            raft: raft.map_err(|error| files::damaged(&config.data.join(LOG_FOLDER), error))?,
            log,
            applier,
            liveness: peers.liveness.clone(),
            peers,
            coordinator: Coordinator::default(),
            commits: CommitQueue::default(),
            counters: Counters::default(),
            ready: watch::Sender::new(false),
            is_stepping_aside: AtomicBool::new(false),
            removed: watch::Sender::new(false),
            memory_bytes_max: config.memory_bytes_max,
            rebuild_after: config.rebuild_after,
            admitting: tokio::sync::Mutex::default(),
            runtime: Handle::current(),
            stopping: watch::Sender::new(false),
            tasks: Mutex::default(),
            folder_lock: Mutex::new(Some(lock)),
        };
        Ok((Arc::new(cluster), identity))
    }

    async fn enter(&self, config: &Config, identity: Identity) -> Result<()> {
        let remind = async {
            loop {
                sleep(WAITING_NOTICE_INTERVAL).await;
                if self.leader().is_none_or(|leader| self.liveness.lost_for(leader).is_some()) {
                    tracing::warn!(
                        "waiting for a majority of the members, which must share the cluster secret"
                    );
                }
            }
        };
        tokio::select! {
            entered = self.take_place(config, identity) => entered,
            fault = self.failed() => Err(fault),
            () = self.removed() => Err(was_removed()),
            never = remind => never,
        }
    }

    async fn take_place(&self, config: &Config, identity: Identity) -> Result<()> {
        let identity_path = config.data.join(IDENTITY_FILE);
        let has_log = self.log.extent().1.is_some();
        match identity.stage {
            Stage::Founding => self.found(config, has_log).await?,
            Stage::Joining if !has_log => self.join(config).await?,
            Stage::Joining | Stage::Member => {}
        }
        // A newcomer catches up before it is given partitions, while a summary can still do for the log.
        self.applier.versions.reached(self.insist(|| Request::ReadIndex).await.version()?).await;
        if self.state().member(self.me.id).is_none() {
            self.weigh_partitions().await?;
        }
        self.log_change(Change::Start(self.me.clone())).await?;
        match self.state().member(self.me.id) {
            Some(logged) if *logged == self.me => {}
            Some(logged) if logged.incarnation >= self.me.incarnation => {
                return Err(files::damaged(
                    &identity_path,
                    "the cluster has seen a later copy of this folder",
                ));
            }
            None if self.state().is_removed(self.me.id) => return Err(was_removed()),
            _ => return Err(name_taken(&self.me.name)),
        }
        let (store, version) = (self.store().clone(), self.applier.versions.latest());
        let no_checkpoint = self.applier.checkpoints.lock_folder().await?;
        let settle = move || {
            let _until_done = no_checkpoint;
            store.finish_recovery(version)?;
            files::save(&identity_path, &Identity { stage: Stage::Member, ..identity })
        };
        offload(true, settle).await?;
        self.ready.send_replace(true);
        while self.applier.is_absent() {
            self.end_absence().await?;
        }
        self.insist(|| Request::ChooseVoters).await;
        // Others learn at once that this member is up, and to keep what its first snapshots need.
        self.ping_all().await;
        Ok(())
    }

    async fn found(&self, config: &Config, has_log: bool) -> Result<()> {
        let Member { id, name, address, .. } = self.me.clone();
        if !has_log {
            let members = BTreeMap::from([(id.0, Node { name, address })]);
            self.raft.initialize(members).await.map_err(SqlError::internal)?;
        }
        let command = Command::Found {
            founder: id,
            partition_count: config.partition_count,
            verifier: founding_verifier(config)?,
        };
        self.propose_until_applied(Record::encode(&command)?).await;
        Ok(())
    }

    async fn join(&self, config: &Config) -> Result<()> {
        let ask = async |address: &str| {
            let channel = self.peers.dial(address, None);
            transport::call(channel, Request::Admit(self.me.clone()))
                .await
                .unwrap_or(Ok(Reply::NotAdmitted(None)))
        };
        let attempt = async |address: &str| {
            let reply = match ask(address).await? {
                Reply::NotAdmitted(Some(leader)) => ask(&leader).await?,
                reply => reply,
            };
            Ok(matches!(reply, Reply::Done).then_some(()).ok_or_else(|| "no leader answered".to_owned()))
        };
        let mut attempts = JoinAttempts::new(config)?;
        loop {
            let address = attempts.next().await?;
            match attempt(address).await {
                Ok(Ok(())) => return Ok(()),
                Ok(Err(obstacle)) => attempts.obstacle = obstacle,
                Err(refusal) => {
                    // The cluster has not heard of this member, so the folder is free for another try.
                    let path = config.data.join(IDENTITY_FILE);
                    std::fs::remove_file(&path).map_err(|error| files::io_error("remove", &path, &error))?;
                    return Err(refusal);
                }
            }
        }
    }
}

/// Goes round the addresses to join, until time runs out.
struct JoinAttempts<'a> {
    addresses: &'a [String],
    made: usize,
    deadline: Instant,
    /// Why the last attempt failed.
    obstacle: String,
}

impl<'a> JoinAttempts<'a> {
    fn new(config: &'a Config) -> Result<Self> {
        if config.join.is_empty() {
            return Err(invalid(format!("data folder \"{}\" belongs to no cluster", config.data.display()))
                .hint("Join one with --join, or create one with \"kindred init\"."));
        }
        Ok(Self {
            addresses: &config.join,
            made: 0,
            deadline: Instant::now() + JOIN_TIMEOUT,
            obstacle: String::new(),
        })
    }

    async fn next(&mut self) -> Result<&'a str> {
        if Instant::now() > self.deadline {
            return Err(cannot_join(&self.addresses.join(","), &self.obstacle));
        }
        if self.made >= self.addresses.len() {
            sleep(JOIN_RETRY).await;
        }
        self.made += 1;
        Ok(&self.addresses[(self.made - 1) % self.addresses.len()])
    }
}

/// Members keep calling one that has gone. So a call to this address shows that it belongs to a cluster,
/// whose member has lost its folder.
async fn check_uncalled(config: &Config) -> Result<()> {
    // The address may be another machine's, or in use until the folder is served.
    let Ok(listener) = TcpListener::bind(config.peer_listen).await else { return Ok(()) };
    let credentials = Credentials::new(&config.secret, None, MemberId::default());
    let called = async {
        while let Ok((stream, from)) = listener.accept().await {
            // A newcomer that is waiting for this cluster asks for none in particular, and is told of none.
            if let Err(Refusal::WrongCluster | Refusal::WrongSecret) = credentials.accept(stream).await {
                return Some(from.ip());
            }
        }
        None
    };
    match timeout(LISTEN_BEFORE_CREATING, called).await {
        Ok(Some(caller)) => Err(invalid(format!(
            "cannot create a cluster: a member at {caller} counts {} as one of its own",
            config.peer_listen
        ))
        .hint("Rejoin that cluster with \"kindred serve --join\", or stop its members first.")),
        _ => Ok(()),
    }
}

async fn new_identity(config: &Config, disk: &Arc<Disk>) -> Result<Identity> {
    if config.data.join(LOG_FOLDER).is_dir()
        && LogStore::open(&config.data.join(LOG_FOLDER), disk.clone(), config.log_bytes_max)?
            .extent()
            .1
            .is_some()
    {
        return Err(files::damaged(&config.data.join(IDENTITY_FILE), "it is missing"));
    }
    let new_id = || rand::random_range(1..=i64::MAX as u64);
    let member = MemberId(new_id());
    if config.join.is_empty() && config.may_create {
        founding_verifier(config)?;
        return Ok(Identity { cluster: new_id(), member, incarnation: 1, stage: Stage::Founding });
    }
    let (credentials, mut attempts) =
        (Credentials::new(&config.secret, None, member), JoinAttempts::new(config)?);
    loop {
        let address = attempts.next().await?;
        match credentials.connect(address, None).await {
            Ok((_, 0)) => attempts.obstacle = "it is still being created".to_owned(),
            Ok((_, cluster)) => {
                return Ok(Identity { cluster, member, incarnation: 1, stage: Stage::Joining });
            }
            Err(Refusal::NoAnswer(error)) if error.kind() != std::io::ErrorKind::InvalidInput => {
                attempts.obstacle = error.to_string();
            }
            Err(refusal) => return Err(cannot_join(address, &refusal.to_string())),
        }
    }
}

/// Claims the folder for this run, and loads its log and its last checkpoint.
fn recover(
    config: &Config,
    disk: Arc<Disk>,
    identity: Identity,
    peers: Arc<Peers>,
) -> Result<(LogStore, Arc<Applier>)> {
    let data = &config.data;
    files::save(&data.join(IDENTITY_FILE), &identity)?;
    let log = LogStore::open(&data.join(LOG_FOLDER), disk.clone(), config.log_bytes_max)?;
    let store = Store::open(&data.join(ROWS_FOLDER), disk)?;
    let applier = Applier::open(identity.member, peers, store, data)?;
    let checkpointed = applier.checkpoints.version().0;
    match log.extent() {
        _ if identity.stage != Stage::Member => {}
        // A member that has jumped to the leader's checkpoint saves it before its log follows.
        (_, last) if last < Some(checkpointed) && (last.is_none() || !applier.is_absent()) => {
            return Err(files::damaged(&data.join(LOG_FOLDER), "entries are missing"));
        }
        (Some(purged), _) if purged > checkpointed => {
            return Err(files::damaged(&data.join(CHECKPOINT_FILE), "it is missing or older than the log"));
        }
        _ => {}
    }
    Ok((log, Arc::new(applier)))
}

fn founding_verifier(config: &Config) -> Result<String> {
    if config.partition_count == 0 {
        return Err(invalid("a cluster needs at least one partition"));
    }
    config
        .first_user_verifier
        .clone()
        .ok_or_else(|| invalid("a new cluster needs a password for its first user"))
}

fn advertised(config: &Config, listening: SocketAddr) -> String {
    match &config.advertise {
        Some(address) => address.clone(),
        None if listening.ip().is_unspecified() => {
            format!("{}:{}", gethostname::gethostname().to_string_lossy(), listening.port())
        }
        None => listening.to_string(),
    }
}

fn cannot_join(address: &str, why: &str) -> SqlError {
    SqlError::new(SqlState::SYSTEM_ERROR, format!("could not join the cluster at \"{address}\": {why}"))
}

fn invalid(message: impl Into<String>) -> SqlError {
    SqlError::new(SqlState::INVALID_PARAMETER_VALUE, message)
}
