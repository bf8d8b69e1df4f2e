//! Background work: pings, compaction, freeing what transactions left behind, and keeping the log short.
//!
//! Each chore looks at the present state and does what it calls for, so none needs to be told of
//! events, and one that fails is simply tried again.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use kindred_catalog::Result;
use tokio::time::{sleep, timeout};

use crate::liveness::PING_INTERVAL;
use crate::record::{Command, EVERY_ATTEMPT, Record};
use crate::transport::{SILENCE_MAX, Source};
use crate::{Cluster, offload};

const CHORE_INTERVAL: Duration = Duration::from_millis(250);
/// For the chores that writes may be waiting for.
const URGENT_INTERVAL: Duration = Duration::from_millis(100);
/// How long a lost member's snapshots are still respected.
const SNAPSHOT_GRACE: Duration = Duration::from_secs(10);
/// How long a lost member's transactions keep their locks, unless the log has it as down before.
const TRANSACTION_GRACE: Duration = Duration::from_millis(1500);

impl Cluster {
    /// Pings every other member, present and future, each at its own pace.
    pub(crate) fn start_pinging(self: &Arc<Self>) {
        let cluster = self.clone();
        self.run_until_stopped(async move {
            let mut pinged = BTreeSet::from([cluster.me.id]);
            loop {
                for (member, node) in cluster.nodes().into_iter().filter(|(member, _)| pinged.insert(*member))
                {
                    cluster.peers.learn(member, &node.address, Source::Admission);
                    let pinger = cluster.clone();
                    cluster.run_until_stopped(async move {
                        while !pinger.state().is_removed(member) {
                            // The leader acts on a short silence, so one lost ping must not make one.
                            let is_in_doubt =
                                pinger.ping(member, false).await.is_none() && pinger.state().serves(member);
                            sleep(if is_in_doubt { URGENT_INTERVAL } else { PING_INTERVAL }).await;
                        }
                        pinger.liveness.give_up_on(member);
                    });
                }
                sleep(CHORE_INTERVAL).await;
            }
        });
    }

    pub(crate) fn start_chores(self: &Arc<Self>) {
        self.repeat(|cluster| async move { cluster.compact().await });
        self.repeat(|cluster| async move { cluster.sweep_transactions().await });
        self.repeat(|cluster| async move { cluster.shorten_log().await });
        self.repeat(|cluster| async move { cluster.excuse_laggards().await });
        self.repeat(|cluster| async move { cluster.end_absence().await });
        self.repeat(|cluster| async move { cluster.tend_membership().await });
        self.repeat_every(URGENT_INTERVAL, |cluster| async move { cluster.watch_members().await });
        self.repeat_every(URGENT_INTERVAL, |cluster| async move { cluster.fill_copies().await });
        self.repeat_every(URGENT_INTERVAL, |cluster| async move { cluster.hand_over_primaries().await });
        let cluster = self.clone();
        self.run_until_stopped(async move {
            loop {
                cluster.store().disk().room_changed().await;
                cluster.ping_all().await;
            }
        });
        let cluster = self.clone();
        self.run_until_stopped(async move { cluster.propose_commits().await });
    }

    fn repeat<F: Future<Output = Result<()>> + Send + 'static>(self: &Arc<Self>, chore: fn(Arc<Self>) -> F) {
        self.repeat_every(CHORE_INTERVAL, chore);
    }

    fn repeat_every<F: Future<Output = Result<()>> + Send + 'static>(
        self: &Arc<Self>,
        pause: Duration,
        chore: fn(Arc<Self>) -> F,
    ) {
        let cluster = self.clone();
        self.run_until_stopped(async move {
            let mut last_error = None;
            loop {
                sleep(pause).await;
                let error = chore(cluster.clone()).await.err();
                if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                    tracing::warn!("background work failed and will be tried again: {error}");
                }
                last_error = error;
            }
        });
    }

    fn run_until_stopped(&self, work: impl Future<Output = ()> + Send + 'static) {
        let stopped = self.stopped();
        self.tasks.lock().spawn(async move {
            tokio::select! {
                biased;
                () = stopped => {}
                () = work => {}
            }
        });
    }

    async fn compact(&self) -> Result<()> {
        let members = self.nodes().into_iter().map(|(member, _)| member);
        let readers =
            members.filter(|&member| self.liveness.lost_for(member).is_none_or(|lost| lost < SNAPSHOT_GRACE));
        let oldest = |member| self.report_of(member).map(|report| report.oldest_snapshot).unwrap_or_default();
        let (store, horizon) = (self.store().clone(), readers.map(oldest).min().unwrap_or_default());
        offload(true, move || kindred_storage::yielding(|| store.compact(horizon))).await
    }

    async fn sweep_transactions(&self) -> Result<()> {
        let (mut reports, mut orphans) = (HashMap::new(), Vec::new());
        for transaction in self.store().transactions() {
            let (coordinator, state) = (transaction.coordinator, self.state());
            let report = reports.entry(coordinator).or_insert_with(|| self.report_of(coordinator)).as_ref();
            let has_ended =
                report.is_some_and(|report| report.has_ended(transaction, self.applier.versions.latest()));
            if has_ended || state.is_aborted(transaction) {
                self.release(transaction).await?;
            } else if self.liveness.lost_for(coordinator).is_some_and(|lost| lost > TRANSACTION_GRACE)
                || coordinator != self.me.id
                    && state.presence(coordinator).is_some()
                    && !state.serves(coordinator)
            {
                orphans.push(transaction);
            }
        }
        if !orphans.is_empty() {
            // Their commit records may be on their way, so only the log can abort them.
            let void = Record::encode(&Command::Void { transactions: orphans, attempt: EVERY_ATTEMPT })?;
            drop(timeout(SILENCE_MAX, self.propose_until_applied(void)).await);
        }
        Ok(())
    }
}
