//! Snapshots, and the count of them that holds back compaction.
//!
//! Invariant: no snapshot on this member, now or later, is older than what `oldest` has returned.

use std::collections::BTreeMap;
use std::sync::Arc;

use kindred_catalog::{CommitVersion, ReadView};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::ClusterState;

/// The whole cluster at one commit version. Every member can serve it while a clone of it lives.
#[derive(Clone)]
pub struct Snapshot {
    pub version: CommitVersion,
    pub state: Arc<ClusterState>,
    _pin: Arc<Pin>,
}

impl Snapshot {
    /// The view of a reader that has written nothing.
    pub fn view(&self) -> ReadView {
        ReadView { version: self.version, own_writes: None }
    }
}

/// What this member has applied, and which versions of it are being read.
#[derive(Default)]
pub(crate) struct Versions {
    pub(crate) applied: watch::Sender<(CommitVersion, Arc<ClusterState>)>,
    pins: Mutex<BTreeMap<CommitVersion, usize>>,
}

impl Versions {
    pub(crate) fn latest(&self) -> CommitVersion {
        self.applied.borrow().0
    }

    pub(crate) fn state(&self) -> Arc<ClusterState> {
        self.applied.borrow().1.clone()
    }

    pub(crate) async fn reached(&self, version: CommitVersion) {
        // The sender lives in `self`, so the wait cannot fail.
        let _ = self.applied.subscribe().wait_for(|applied| applied.0 >= version).await;
    }

    pub(crate) fn pin_latest(self: &Arc<Self>) -> Snapshot {
        let mut pins = self.pins.lock();
        let (version, state) = self.applied.borrow().clone();
        *pins.entry(version).or_default() += 1;
        Snapshot { version, state, _pin: Arc::new(Pin { versions: self.clone(), version }) }
    }

    pub(crate) fn oldest(&self) -> CommitVersion {
        let pins = self.pins.lock();
        pins.keys().next().copied().unwrap_or_else(|| self.latest())
    }
}

struct Pin {
    versions: Arc<Versions>,
    version: CommitVersion,
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut pins = self.versions.pins.lock();
        let count = pins.entry(self.version).or_insert(1);
        *count -= 1;
        if *count == 0 {
            pins.remove(&self.version);
        }
    }
}
