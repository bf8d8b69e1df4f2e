//! Runs statements: sessions and their transactions, table definitions, loading, and system views.

// The types of the nested futures that run a write go deeper than the default allows.
#![recursion_limit = "256"]

mod activity;
mod advisory;
mod block;
mod calls;
mod command;
mod context;
mod control;
pub mod copy;
mod copy_in;
mod copy_out;
mod ddl;
mod deadline;
mod dml;
mod explain;
mod host;
mod identity;
mod key_path;
mod listening;
mod names;
mod obey;
mod parsed;
mod pg_catalog;
mod procedures;
mod read_files;
mod sequences;
mod session;
mod set;
mod set_config;
mod settings;
mod system_views;

use std::sync::Arc;

use async_trait::async_trait;
use kindred_catalog::{Result, SqlError, SqlState};
use kindred_cluster::{Cluster, Config, SessionRequest};
use kindred_planner::Planner;
use kindred_wire::{Backend, Session, Startup};
use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle, Runtime};

use crate::host::ClusterHost;
use crate::session::Connection;

/// Plans and expressions are walked by recursion, to the depth that the parser allows.
const STACK_BYTES: usize = 64 << 20;
/// A stream that waits inside a function, such as `pg_advisory_lock`, is given a thread of its own.
const WAITING_THREADS_MAX: usize = 1 << 16;

pub struct Engine {
    cluster: Arc<Cluster>,
    planner: Planner,
    pool: Pool,
    directories: pg_catalog::Directories,
    sessions: Arc<activity::Directory>,
    logins: Arc<identity::Logins>,
}

impl Engine {
    /// Starts a member that runs queries on `threads` threads of their own.
    pub async fn start(config: Config, threads: usize) -> Result<Arc<Self>> {
        let pool = Pool::start(threads)?;
        let mut planner = None;
        let cluster = Cluster::start(config, |cluster| {
            let host = Arc::new(ClusterHost(cluster.clone()));
            let planner = planner.insert(Planner::new(host, pool.handle.clone(), threads));
            tonic::service::Routes::new(planner.worker().into_worker_server())
        })
        .await?;
        let planner = planner.ok_or_else(|| SqlError::internal("the cluster asked for no routes"))?;
        tokio::spawn(ddl::sweep_temporary(cluster.clone()));
        let sessions = Arc::new(activity::Directory::new());
        cluster.attach_sessions(sessions.clone());
        Ok(Arc::new(Self {
            cluster,
            planner,
            pool,
            sessions,
            logins: Arc::default(),
            directories: Default::default(),
        }))
    }

    pub fn cluster(&self) -> &Arc<Cluster> {
        &self.cluster
    }

    pub async fn shutdown(&self) {
        self.cluster.shutdown().await;
        self.pool.stop();
    }
}

#[async_trait]
impl Backend for Engine {
    async fn verifier(&self, user: &str) -> Result<Option<String>> {
        Ok(identity::verifier(&self.cluster, user).await)
    }

    async fn open(self: Arc<Self>, startup: Startup) -> Result<Box<dyn Session>> {
        let database = ddl::find_database(&self.cluster.state().catalog, &startup.database)?;
        Ok(Box::new(Connection::new(self, startup, database)?))
    }

    fn next_process_id(&self) -> i32 {
        self.sessions.next_process_id(&self.cluster)
    }

    async fn cancel_elsewhere(&self, process_id: i32, secret: i32) {
        self.cluster.ask_sessions(SessionRequest::Cancel { process_id, secret: Some(secret) }).await;
    }
}

/// The query threads.
struct Pool {
    threads: usize,
    handle: Handle,
    runtime: Mutex<Option<Runtime>>,
}

impl Pool {
    fn start(threads: usize) -> Result<Self> {
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(threads).thread_name("query").thread_stack_size(STACK_BYTES).enable_all();
        builder.max_blocking_threads(WAITING_THREADS_MAX);
        let runtime = builder.build().map_err(|error| {
            SqlError::new(SqlState::SYSTEM_ERROR, format!("could not start the query threads: {error}"))
        })?;
        Ok(Self { threads, handle: runtime.handle().clone(), runtime: Mutex::new(Some(runtime)) })
    }

    /// Does not wait, since a runtime must not block inside another.
    fn stop(&self) {
        if let Some(runtime) = self.runtime.lock().take() {
            runtime.shutdown_background();
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.stop();
    }
}
