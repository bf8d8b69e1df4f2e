//! The cluster: one log that orders membership, the catalog and every commit, and the traffic
//! between members. `README.md` beside this crate states the guarantee and why it holds.

mod absence;
mod changes;
mod checkpoints;
mod commit;
mod commit_queue;
mod config;
mod consensus;
mod counters;
mod delegation;
mod holder;
mod holdings;
mod keyed;
mod leaving;
mod liveness;
mod log_files;
mod log_store;
mod machine;
mod maintenance;
mod member;
mod messaging;
mod moves;
mod oversight;
mod record;
mod roster;
mod routing;
#[cfg(test)]
mod simulation;
mod snapshot;
mod startup;
mod state;
mod statement;
mod transaction;
mod transport;
pub mod violations;
mod waiting;
mod writer;

pub use config::Config;
pub use counters::Counter;
pub use holdings::Holding;
pub use keyed::Fetched;
pub use member::{Cluster, CopySize, MemberStatus};
pub use messaging::{Activity, SessionRequest, SessionStatus, Sessions};
pub use roster::Member;
pub use routing::Readers;
pub use snapshot::Snapshot;
pub use state::ClusterState;
pub use statement::{Statement, fresh_id};
pub use transaction::{Isolation, Savepoint, Transaction};
pub use waiting::{ClientId, Wait};
pub use writer::TableWriter;

use kindred_catalog::{Result, SqlError};

/// Runs `work` off the async threads if it is `heavy`. For light work the hop would cost more.
async fn offload<T: Send + 'static>(
    heavy: bool,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    if heavy { tokio::task::spawn_blocking(work).await.map_err(SqlError::internal)? } else { work() }
}
