//! The leader's chores: logging who is down and who is back, choosing the voters, and removing members.
//!
//! A wrong opinion of a member costs some work and some retries, never a row.

use std::collections::BTreeSet;
use std::time::Duration;

use kindred_catalog::{MemberId, Result, SqlError};
use openraft::ChangeMembers;
use tokio::time::{sleep, timeout};

use crate::roster::{Change, Presence, Status};
use crate::transport::SILENCE_MAX;
use crate::{Cluster, ClusterState, Member};

const VOTERS_MAX: usize = 5;
/// After a ping has failed, long enough for another to succeed.
const DOWN_AFTER: Duration = Duration::from_millis(300);
const TRANSFER_POLL: Duration = Duration::from_millis(10);

impl Cluster {
    async fn surely_leads(&self) -> bool {
        self.leader() == Some(self.me.id)
            && timeout(SILENCE_MAX, self.read_index_as_leader()).await.is_ok_and(|index| index.is_ok())
    }

    pub(crate) async fn watch_members(&self) -> Result<()> {
        match self.leader() {
            Some(leader) if leader == self.me.id => {}
            // The others refuse while they still hear from the leader. This only spares the election timeout.
            Some(leader) if self.liveness.lost_for(leader).is_some() => {
                return self.raft.trigger().elect(true).await.map_err(SqlError::internal);
            }
            _ => return Ok(()),
        }
        let state = self.state();
        for member in &state.members {
            let Some(presence) = state.presence(member.id) else { continue };
            let Some(status) = self.due_status(member, presence) else { continue };
            if !self.surely_leads().await {
                break;
            }
            if status == Status::Lost {
                self.weigh_partitions().await?;
            }
            tracing::info!(member = member.name, ?status, "a member's status changes");
            self.log_change(Change::Mark(member.id, presence.since, status)).await?;
        }
        Ok(())
    }

    fn due_status(&self, member: &Member, Presence { status, since, .. }: Presence) -> Option<Status> {
        let report = self.report_of(member.id);
        let cut_off = report.as_ref().and_then(|report| report.cut_off_from(self.me.id));
        let silence = self.liveness.unanswered_for(member.id).max(cut_off);
        // A member that is starting again logs its own return.
        let is_starting =
            report.as_ref().is_some_and(|report| report.member.incarnation > member.incarnation);
        let is_fit =
            report.is_some_and(|report| report.is_ready && !report.is_stopping && report.applied >= since);
        match status {
            Status::Up | Status::Stopping if is_starting || silence > Some(DOWN_AFTER) => Some(Status::Down),
            Status::Down if silence > Some(self.rebuild_after) => Some(Status::Lost),
            Status::Down | Status::Lost if silence.is_none() && is_fit && !is_starting => Some(Status::Up),
            _ => None,
        }
    }

    /// Members that have been drained lose their vote, then their place, and last of all the log.
    pub(crate) async fn tend_membership(&self) -> Result<()> {
        if self.leader() != Some(self.me.id) {
            return Ok(());
        }
        let state = self.state();
        if state.is_leaving(self.me.id) {
            return self.pass_leadership().await;
        }
        self.choose_voters().await?;
        let committed = self.metrics(|metrics| metrics.committed_membership_config.clone());
        let voters: BTreeSet<_> = committed.voter_ids().chain(self.raft.voter_ids()).map(MemberId).collect();
        for (member, node) in self.nodes().into_iter().filter(|(member, _)| !voters.contains(member)) {
            if state.is_removed(member) {
                let _one_at_a_time = self.admitting.lock().await;
                let change = ChangeMembers::RemoveNodes(BTreeSet::from([member.0]));
                self.raft.change_membership(change, false).await.map_err(SqlError::internal)?;
            } else if state.is_drained(member) {
                tracing::info!(member = node.name, "removing a member whose copies are safe elsewhere");
                self.log_change(Change::Remove(member)).await?;
            }
        }
        Ok(())
    }

    /// It also finishes a change that a crash cut short.
    pub(crate) async fn choose_voters(&self) -> Result<()> {
        let _one_at_a_time = self.admitting.lock().await;
        let stored = self.metrics(|metrics| metrics.membership_config.clone());
        let voters: BTreeSet<_> = stored.voter_ids().map(MemberId).collect();
        let wanted = wanted_voters(&self.state(), &voters);
        let answering = wanted.iter().filter(|&&voter| self.liveness.unanswered_for(voter).is_none()).count();
        let is_due = wanted != voters || stored.membership().get_joint_config().len() > 1;
        if is_due && 2 * answering > wanted.len() {
            let change = ChangeMembers::ReplaceAllVoters(wanted.into_iter().map(|voter| voter.0).collect());
            self.raft.change_membership(change, true).await.map_err(SqlError::internal)?;
        }
        Ok(())
    }

    /// If this member leads, has the voter that is furthest along take over.
    pub(crate) async fn pass_leadership(&self) -> Result<()> {
        if self.leader() != Some(self.me.id) {
            return Ok(());
        }
        self.choose_voters().await?;
        let (state, progress) = (self.state(), self.metrics(|metrics| metrics.replication.clone()));
        let heirs = self.raft.voter_ids().filter(|&voter| {
            voter != self.me.id.0 && self.is_up(MemberId(voter)) && !state.is_leaving(MemberId(voter))
        });
        if let Some(heir) = heirs.max_by_key(|heir| progress.as_ref().and_then(|all| all.get(heir).copied()))
        {
            self.raft.trigger().transfer_leader(heir).await.map_err(SqlError::internal)?;
            let passed = async {
                while self.leader().is_none_or(|leader| leader == self.me.id) {
                    sleep(TRANSFER_POLL).await;
                }
            };
            drop(timeout(SILENCE_MAX, passed).await);
        }
        Ok(())
    }
}

/// Voters keep their votes until they are drained, or are lost and another member can have theirs.
fn wanted_voters(state: &ClusterState, voters: &BTreeSet<MemberId>) -> BTreeSet<MemberId> {
    let claim = |member: MemberId| match (voters.contains(&member), state.presence(member)?.status) {
        (true, _) if state.is_drained(member) => None,
        (true, Status::Lost) => Some(2),
        (true, _) => Some(0),
        (false, _) => (state.is_up(member) && !state.is_leaving(member)).then_some(1),
    };
    let mut ranked: Vec<_> =
        state.members.iter().filter_map(|member| Some((claim(member.id)?, member))).collect();
    let mut wanted = Vec::<&Member>::new();
    while wanted.len() < VOTERS_MAX {
        // Of those with an equal claim, one from the zone with the fewest votes.
        let crowding = |member: &Member| wanted.iter().filter(|voter| voter.zone == member.zone).count();
        let Some(best) = (0..ranked.len()).min_by_key(|&at| (ranked[at].0, crowding(ranked[at].1))) else {
            break;
        };
        wanted.push(ranked.remove(best).1);
    }
    // A voter that this state does not know yet has only just joined.
    let unknown =
        voters.iter().copied().filter(|&voter| state.member(voter).is_none() && !state.is_removed(voter));
    wanted.into_iter().map(|member| member.id).chain(unknown).collect()
}
