//! What a member needs to know to start.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

#[derive(Clone)]
pub struct Config {
    pub data: PathBuf,
    /// Unique in the cluster.
    pub name: String,
    /// Port 0 takes any free port; `Cluster::address` tells which.
    pub peer_listen: SocketAddr,
    /// The `host:port` by which other members reach this one, if not the address it listens on.
    pub advertise: Option<String>,
    /// Peer addresses of running members. Used only until this folder belongs to a cluster.
    pub join: Vec<String>,
    pub zone: Option<String>,
    /// Read only when the cluster is created.
    pub partition_count: u16,
    pub secret: String,
    /// The SCRAM verifier of user `kindred`. Needed only when the cluster is created.
    pub first_user_verifier: Option<String>,
    /// Whether an empty folder with nothing to join becomes a new cluster.
    pub may_create: bool,
    /// How much log is kept for a member that is away.
    pub log_bytes_max: u64,
    /// The member takes on no copies that would leave little of this free.
    pub memory_bytes_max: u64,
    /// How long a member may be silent before, under this one's leadership, its copies are rebuilt.
    pub rebuild_after: Duration,
}
