//! Pings: who answers, and what each member needs the others to keep.
//!
//! Liveness is each member's own opinion. It decides when to stop waiting and what to free, and
//! never what is committed.

use std::collections::HashMap;
use std::time::Duration;

use futures::future::join_all;
use kindred_catalog::{CommitVersion, MemberId, Result, TransactionId};
use kindred_storage::{Disk, Room};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};

use crate::transport::{Request, SILENCE_MAX, Source};
use crate::{Cluster, Member};

pub(crate) const PING_INTERVAL: Duration = Duration::from_millis(400);
const LOSS_CHECK_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Report {
    member: Member,
    is_ready: bool,
    is_caught_up: bool,
    room: Room,
    /// No snapshot on the member is older.
    pub(crate) oldest_snapshot: CommitVersion,
    /// The member no longer needs the log up to here.
    pub(crate) checkpointed: CommitVersion,
    next_sequence: u64,
    /// The transactions that it coordinates, ascending.
    active: Vec<u64>,
    /// Includes the commit of every transaction that is no longer active.
    applied: CommitVersion,
}

impl Report {
    /// Whether a holder that has applied `applied` may free what `transaction` left with it.
    pub(crate) fn has_ended(&self, transaction: TransactionId, applied: CommitVersion) -> bool {
        transaction.incarnation == self.member.incarnation
            && transaction.sequence < self.next_sequence
            && self.active.binary_search(&transaction.sequence).is_err()
            && applied >= self.applied
    }
}

#[derive(Default)]
pub(crate) struct Liveness(Mutex<HashMap<MemberId, Contact>>);

#[derive(Default)]
struct Contact {
    report: Option<Report>,
    heard_at: Option<Instant>,
    /// When pings began to fail.
    lost_at: Option<Instant>,
}

impl Contact {
    fn current_report(&self) -> Option<&Report> {
        self.report.as_ref().filter(|_| self.lost_at.is_none())
    }
}

impl Liveness {
    pub(crate) fn is_up(&self, member: MemberId) -> bool {
        self.answers(member, |report| report.is_ready && report.is_caught_up)
    }

    fn answers(&self, member: MemberId, is_fit: fn(&Report) -> bool) -> bool {
        self.0.lock().get(&member).and_then(Contact::current_report).is_some_and(is_fit)
    }

    pub(crate) fn lost_for(&self, member: MemberId) -> Option<Duration> {
        Some(self.0.lock().get(&member)?.lost_at?.elapsed())
    }

    /// Resolves when pings to `member` are failing, but gives a call to it a moment first.
    pub(crate) async fn lost(&self, member: MemberId) {
        sleep(LOSS_CHECK_INTERVAL).await;
        while self.lost_for(member).is_none() {
            sleep(LOSS_CHECK_INTERVAL).await;
        }
    }
}

impl Cluster {
    pub(crate) fn report(&self) -> Report {
        // Read before `applied`, which must cover every transaction that this leaves out.
        let (next_sequence, active) = self.coordinator.active();
        Report {
            member: self.me.clone(),
            is_ready: *self.ready.borrow(),
            is_caught_up: self.is_caught_up(),
            room: self.store().disk().room(),
            oldest_snapshot: self.applier.versions.oldest(),
            checkpointed: self.applier.checkpoints.version(),
            next_sequence,
            active,
            applied: self.applier.versions.latest(),
        }
    }

    /// Whether a member serves its primaries and takes pending rows, as it does while it refills backups.
    pub fn has_primaries_up(&self, member: MemberId) -> bool {
        member == self.me.id
            || self.liveness.answers(member, |report| report.is_ready)
                && !self.state().absences.contains_key(&member)
    }

    /// Fails with 53100 unless every member that answers has `needed` room, since all of them keep the log.
    pub(crate) fn check_room(&self, needed: Room) -> Result<()> {
        let lacks_room = |(&member, contact): (&MemberId, &Contact)| {
            (contact.current_report()?.room < needed).then_some(member)
        };
        let here = (self.store().disk().room() < needed).then_some(self.me.id);
        let full = here.or_else(|| self.liveness.0.lock().iter().find_map(lacks_room));
        full.map_or(Ok(()), |member| {
            Err(Disk::full(format_args!("member \"{}\"", self.state().name_of(member))))
        })
    }

    /// The latest report from a member, which may be this one.
    pub(crate) fn report_of(&self, member: MemberId) -> Option<Report> {
        if member == self.me.id {
            Some(self.report())
        } else {
            self.liveness.0.lock().get(&member)?.report.clone()
        }
    }

    pub(crate) fn hear(&self, report: Report) {
        let Member { id, name, address, incarnation, .. } = &report.member;
        // A member that has moved tells the others this way, since the log cannot reach it yet.
        self.peers.learn(*id, address, Source::Incarnation(*incarnation));
        let mut contacts = self.liveness.0.lock();
        let contact = contacts.entry(*id).or_default();
        contact.heard_at = Some(Instant::now());
        if contact.lost_at.take().is_some() {
            tracing::info!(member = name, "a member answers again");
            self.peers.redial(*id);
        }
        // Reports can overtake each other, but a member never goes back to being unready.
        let progress = |report: &Report| (report.member.incarnation, report.is_ready, report.applied);
        if contact.report.as_ref().is_none_or(|known| progress(known) <= progress(&report)) {
            contact.report = Some(report);
        }
    }

    /// Swaps reports with another member, and returns its memory if that was to be measured.
    pub(crate) async fn ping(&self, member: MemberId, measure_memory: bool) -> Option<u64> {
        let sent_at = Instant::now();
        let sent = self.peers.call(member, Request::Ping { report: self.report(), measure_memory });
        if let Ok(Some(Ok(reply))) = timeout(SILENCE_MAX, sent).await
            && let Ok((report, memory_bytes)) = reply.pong()
        {
            self.hear(report);
            return Some(memory_bytes);
        }
        let mut contacts = self.liveness.0.lock();
        let contact = contacts.entry(member).or_default();
        // A member that has spoken since may have started after this ping was sent.
        if contact.lost_at.is_none() && contact.heard_at < Some(sent_at) {
            tracing::warn!(member = self.state().name_of(member), "a member does not answer");
            contact.lost_at = Some(Instant::now());
        }
        None
    }

    /// Lets the others know at once how this member stands.
    pub(crate) async fn ping_all(&self) {
        let state = self.state();
        let others = state.members.iter().filter(|other| other.id != self.me.id);
        join_all(others.map(|other| self.ping(other.id, false))).await;
    }

    /// The memory of a member's segments, if it is up.
    pub(crate) async fn probe(&self, member: MemberId) -> Option<u64> {
        if member == self.me.id {
            return Some(self.store().memory_bytes() as u64);
        }
        self.ping(member, true).await.filter(|_| self.is_up(member))
    }
}
