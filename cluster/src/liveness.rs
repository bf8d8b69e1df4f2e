//! Pings: who answers, and what each member needs the others to keep.
//!
//! Liveness is each member's own opinion. It decides when to stop waiting and what to free, and
//! never what is committed.

use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures::future::join_all;
use kindred_catalog::{CommitVersion, MemberId, Result, TransactionId};
use kindred_storage::{Disk, Room};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};

use crate::leaving::was_removed;
use crate::transport::{Request, SILENCE_MAX, Source};
use crate::{Cluster, Member};

pub(crate) const PING_INTERVAL: Duration = Duration::from_millis(400);
const LOSS_CHECK_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Report {
    pub(crate) member: Member,
    pub(crate) is_ready: bool,
    pub(crate) is_stopping: bool,
    /// How many more bytes of copies it would take on.
    pub(crate) spare_bytes: u64,
    room: Room,
    /// The leader, if the member has long been calling it in vain, and for how long.
    unreached_leader: Option<(MemberId, Duration)>,
    /// No snapshot on the member is older.
    pub(crate) oldest_snapshot: CommitVersion,
    /// The member no longer needs the log up to here.
    pub(crate) checkpointed: CommitVersion,
    next_sequence: u64,
    /// The transactions that it coordinates, ascending.
    active: Vec<u64>,
    /// Includes the commit of every transaction that is no longer active.
    pub(crate) applied: CommitVersion,
}

impl Report {
    /// Such a member answers calls, but can neither commit nor abort what it has begun.
    pub(crate) fn cut_off_from(&self, leader: MemberId) -> Option<Duration> {
        self.unreached_leader.filter(|unreached| unreached.0 == leader).map(|unreached| unreached.1)
    }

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
    /// The same, but only an answer or a new run of the member clears it: a split may go one way.
    unanswered_at: Option<Instant>,
    answered_at: Option<Instant>,
}

impl Contact {
    fn current_report(&self) -> Option<&Report> {
        self.report.as_ref().filter(|_| self.lost_at.is_none())
    }
}

impl Liveness {
    pub(crate) fn lost_for(&self, member: MemberId) -> Option<Duration> {
        Some(self.0.lock().get(&member)?.lost_at?.elapsed())
    }

    pub(crate) fn unanswered_for(&self, member: MemberId) -> Option<Duration> {
        Some(self.0.lock().get(&member)?.unanswered_at?.elapsed())
    }

    /// For a member that is no longer pinged.
    pub(crate) fn give_up_on(&self, member: MemberId) {
        self.0.lock().entry(member).or_default().lost_at = Some(Instant::now());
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
            is_stopping: self.is_stepping_aside.load(SeqCst),
            spare_bytes: self.spare_bytes(self.store().table_bytes()),
            room: self.store().disk().room(),
            unreached_leader: self.leader().and_then(|leader| {
                Some((leader, self.liveness.unanswered_for(leader).filter(|&time| time > SILENCE_MAX)?))
            }),
            oldest_snapshot: self.applier.versions.oldest(),
            checkpointed: self.applier.checkpoints.version(),
            next_sequence,
            active,
            applied: self.applier.versions.latest(),
        }
    }

    /// Whether a member answered its last ping, and had started. This lags by up to half a second after
    /// a crash, and by 2.5 s after a silence. `members` asks afresh.
    pub fn answers(&self, member: MemberId) -> bool {
        member == self.me.id
            || self
                .liveness
                .0
                .lock()
                .get(&member)
                .and_then(Contact::current_report)
                .is_some_and(|report| report.is_ready)
    }

    /// Whether it answers, and the log has it as up too.
    pub fn is_up(&self, member: MemberId) -> bool {
        self.answers(member) && self.applier.versions.applied.borrow().1.is_up(member)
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
        if contact.report.as_ref().is_none_or(|known| known.member.incarnation < *incarnation) {
            (contact.answered_at, contact.unanswered_at) = (contact.heard_at, None);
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
        match timeout(SILENCE_MAX, sent).await.ok().flatten().map(|reply| reply?.pong()) {
            Some(Ok((report, memory_bytes))) => {
                self.hear(report);
                let mut contacts = self.liveness.0.lock();
                let contact = contacts.entry(member).or_default();
                (contact.answered_at, contact.unanswered_at) = (Some(Instant::now()), None);
                return Some(memory_bytes);
            }
            Some(Err(error)) if error == was_removed() => drop(self.removed.send_replace(true)),
            _ => {}
        }
        let mut contacts = self.liveness.0.lock();
        let contact = contacts.entry(member).or_default();
        if contact.answered_at < Some(sent_at) {
            contact.unanswered_at.get_or_insert_with(Instant::now);
        }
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

    /// The memory of a member's segments, if it answers.
    pub(crate) async fn probe(&self, member: MemberId) -> Option<u64> {
        if member == self.me.id {
            return Some(self.store().memory_bytes() as u64);
        }
        self.ping(member, true).await.filter(|_| self.answers(member))
    }
}
