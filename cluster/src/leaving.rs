//! Members that go on purpose: for a while, at SIGTERM, or for good.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use kindred_catalog::{MemberId, Result, SqlError, SqlState};
use tokio::time::{sleep, timeout};

use crate::roster::{Change, Status};
use crate::{Cluster, ClusterState};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
const HAND_OVER_TIMEOUT: Duration = Duration::from_secs(7);
/// How long the statements and transactions that use a stopping member get to end.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

impl Cluster {
    /// Moves a member's partitions to the others and removes it. Once begun, that goes on without the caller.
    pub async fn remove_member(&self, name: &str) -> Result<()> {
        let state = self.snapshot().await?.state;
        let Some(member) = state.members.iter().find(|member| member.name == name).map(|member| member.id)
        else {
            return Err(SqlError::new(
                SqlState::UNDEFINED_OBJECT,
                format!("member \"{name}\" does not exist"),
            )
            .hint("kindred.members lists the members."));
        };
        self.check_removable(&state, member)?;
        let leave = async {
            self.weigh_partitions().await?;
            self.log_change(Change::Leave(member)).await?;
            while !*self.removed.borrow() && self.nodes().iter().any(|(node, _)| *node == member) {
                let state = self.state();
                if !state.is_removed(member) {
                    self.check_removable(&state, member)?;
                }
                sleep(POLL_INTERVAL).await;
            }
            Ok(())
        };
        self.while_majority(Duration::MAX, leave).await?
    }

    fn check_removable(&self, state: &ClusterState, member: MemberId) -> Result<()> {
        let refusal = |why: String| {
            let message = format!("cannot remove member \"{}\"", state.name_of(member));
            SqlError::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).detail(why)
        };
        if state.members.iter().all(|other| other.id == member || state.is_leaving(other.id)) {
            return Err(refusal("It is the last member.".to_owned()));
        }
        let is_stranded = |holders: &[MemberId]| {
            holders.contains(&member)
                && !holders.iter().any(|&holder| self.answers(holder) || state.serves(holder))
        };
        let mut tables = state.catalog.tables().filter(|_| !state.serves(member));
        match tables.find(|table| state.partitions(table).any(|at| is_stranded(state.holders(table, at)))) {
            Some(table) => Err(refusal(format!(
                "It is down, and no other member that is up has all its rows of table \"{}\".",
                table.name
            ))
            .hint("Start it again, or give those rows up with DROP TABLE or TRUNCATE.")),
            None => Ok(()),
        }
    }

    /// Resolves once the cluster has removed this member. The process should then exit.
    pub async fn removed(&self) {
        drop(self.removed.subscribe().wait_for(|removed| *removed).await);
    }

    /// Passes leadership and primaries on, and lets the others finish what they were doing here, so that
    /// `shutdown` fails none of their statements. It takes at most 9 s.
    pub async fn step_aside(&self) {
        self.is_stepping_aside.store(true, SeqCst);
        let me = self.me.id;
        if *self.removed.borrow()
            || !self.state().members.iter().any(|other| other.id != me && self.is_up(other.id))
        {
            return;
        }
        let mark = async |status| match self.state().presence(me) {
            Some(presence) => self.log_change(Change::Mark(me, presence.since, status)).await,
            None => Ok(()),
        };
        let hand_over = async {
            mark(Status::Stopping).await?;
            self.pass_leadership().await?;
            while !self.state().due_to_hand_over(me).is_empty() {
                sleep(POLL_INTERVAL).await;
            }
            mark(Status::Down).await
        };
        if let Err(error) = self.while_majority(HAND_OVER_TIMEOUT, hand_over).await.flatten() {
            return tracing::warn!("could not hand over to the other members: {error}");
        }
        let (state, down) = (self.state(), self.applier.versions.latest());
        let reads_here = |member: MemberId| {
            self.is_up(member) && self.report_of(member).is_some_and(|report| report.oldest_snapshot < down)
        };
        let drained = async {
            while !self.store().transactions().is_empty()
                || state.members.iter().any(|other| reads_here(other.id))
            {
                sleep(POLL_INTERVAL).await;
            }
        };
        drop(timeout(DRAIN_TIMEOUT, drained).await);
    }
}

pub(crate) fn was_removed() -> SqlError {
    SqlError::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, "this member was removed from the cluster")
        .hint("To join again, start with an empty data folder.")
}
