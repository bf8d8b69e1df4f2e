//! Background work: pings, compaction, freeing what transactions left behind, and keeping the log short.
//!
//! Each chore looks at the present state and does what it calls for, so none needs to be told of
//! events, and one that fails is simply tried again.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use kindred_catalog::{CommitVersion, MemberId, Result, SqlError};
use tokio::time::{sleep, timeout};

use crate::liveness::{PING_INTERVAL, Report};
use crate::record::{Command, EVERY_ATTEMPT, Record};
use crate::transport::{SILENCE_MAX, Source};
use crate::{Cluster, offload};

const CHORE_INTERVAL: Duration = Duration::from_millis(250);
/// How long a lost member's snapshots are still respected.
const SNAPSHOT_GRACE: Duration = Duration::from_secs(10);
/// How long a lost member's transactions keep their locks.
const TRANSACTION_GRACE: Duration = Duration::from_millis(1500);
/// A checkpoint is taken after this much log.
const CHECKPOINT_LOG_BYTES: usize = 8 << 20;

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
                        loop {
                            pinger.ping(member, false).await;
                            sleep(PING_INTERVAL).await;
                        }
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
    }

    fn repeat<F: Future<Output = Result<()>> + Send + 'static>(self: &Arc<Self>, chore: fn(Arc<Self>) -> F) {
        let cluster = self.clone();
        self.run_until_stopped(async move {
            loop {
                sleep(CHORE_INTERVAL).await;
                if let Err(error) = chore(cluster.clone()).await {
                    tracing::warn!("background work failed and will be tried again: {error}");
                }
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

    /// The least of a figure over `members`, taking zero for one that has not reported.
    fn least(
        &self,
        members: impl Iterator<Item = MemberId>,
        figure: fn(&Report) -> CommitVersion,
    ) -> CommitVersion {
        let figures = members.map(|member| self.report_of(member).as_ref().map(figure));
        figures.min().flatten().unwrap_or_default()
    }

    async fn compact(&self) -> Result<()> {
        let members = self.nodes().into_iter().map(|(member, _)| member);
        let readers =
            members.filter(|&member| self.liveness.lost_for(member).is_none_or(|lost| lost < SNAPSHOT_GRACE));
        let (store, horizon) = (self.store().clone(), self.least(readers, |report| report.oldest_snapshot));
        self.coordinator.forget_dropped_tables(&self.state());
        offload(true, move || store.compact(horizon)).await
    }

    async fn sweep_transactions(&self) -> Result<()> {
        for transaction in self.store().transactions() {
            let (coordinator, applied) = (transaction.coordinator, self.applier.versions.latest());
            let has_ended =
                self.report_of(coordinator).is_some_and(|report| report.has_ended(transaction, applied));
            if has_ended || self.state().is_aborted(transaction) {
                self.release(transaction).await?;
            } else if self.liveness.lost_for(coordinator).is_some_and(|lost| lost > TRANSACTION_GRACE) {
                // Its commit record may be on its way, so only the log can abort it.
                let void = Record::encode(&Command::Void { transaction, attempt: EVERY_ATTEMPT })?;
                if timeout(SILENCE_MAX, self.propose_until_applied(void)).await.is_err() {
                    break;
                }
            }
        }
        Ok(())
    }

    async fn shorten_log(&self) -> Result<()> {
        if self.applier.unsaved_log_bytes.load(SeqCst) >= CHECKPOINT_LOG_BYTES
            || self.store().wants_checkpoint()
        {
            self.raft.trigger().snapshot().await.map_err(SqlError::internal)?;
        }
        // No other member has a holder's rows in a form that it could catch up from, so the log
        // is kept until everyone has checkpointed it.
        let needless =
            self.least(self.nodes().into_iter().map(|(member, _)| member), |report| report.checkpointed);
        if needless.0 > self.log.extent().0.unwrap_or(0) {
            self.raft.trigger().purge_log(needless.0).await.map_err(SqlError::internal)?;
        }
        Ok(())
    }
}
