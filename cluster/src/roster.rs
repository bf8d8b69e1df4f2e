//! The members in the replicated state: how each stands, and which of them should hold what. Pure.
//!
//! Every change may be logged twice, or long after it was proposed. So each names what it expects to
//! find, and does nothing otherwise.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kindred_catalog::{CommitVersion, MemberId, PartitionMap, Seat};
use serde::{Deserialize, Serialize};

use crate::ClusterState;
use crate::holdings::CopyAt;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub id: MemberId,
    pub name: String,
    /// Where other members reach it, as `host:port`.
    pub address: String,
    pub zone: Option<String>,
    /// How many times it has started.
    pub incarnation: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Status {
    Up,
    /// It still serves, but is handing its primaries over and is given nothing new.
    Stopping,
    /// Its backups stand in for it.
    Down,
    /// As well, its copies are rebuilt elsewhere.
    Lost,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Presence {
    pub(crate) status: Status,
    pub(crate) since: CommitVersion,
    /// It is removed once others have its copies.
    pub(crate) is_leaving: bool,
}

/// A member that the log no longer waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Absence {
    /// No later commit is coordinated by the member, or changes a copy that it holds.
    pub(crate) since: CommitVersion,
    /// The log may be purged up to here.
    pub(crate) through: CommitVersion,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Change {
    /// Admits a member or a new run of one.
    Start(Member),
    /// Replaces the status that the member has had since this version.
    Mark(MemberId, CommitVersion, Status),
    Leave(MemberId),
    Remove(MemberId),
    /// The log up to here may be purged without this member.
    Excuse(MemberId),
    /// An excused member has saved a checkpoint at this version.
    Back(MemberId, CommitVersion),
    /// The bytes in each partition, for the next time that the map changes.
    Weigh(Vec<u64>),
    /// The member has saved these copies, which have been incoming since the versions given.
    Filled(MemberId, Vec<CopyAt>),
    /// The primaries of these epochs make way.
    HandOver(Vec<CopyAt>),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Roster {
    pub(crate) presence: BTreeMap<MemberId, Presence>,
    pub(crate) absences: BTreeMap<MemberId, Absence>,
    pub(crate) removed: BTreeSet<MemberId>,
    /// The members of the partition map.
    pub(crate) seated: Vec<MemberId>,
    seats: Vec<Seat>,
    /// The map to return to once no member is lost, and its seats.
    home: Option<(Vec<Seat>, Arc<PartitionMap>)>,
    bytes: Vec<u64>,
    /// Where a new table goes: the seated members that are up, and the map of just those.
    pub(crate) hosts: Vec<MemberId>,
    pub(crate) host_map: Arc<PartitionMap>,
    /// When those last changed.
    pub(crate) hosts_epoch: CommitVersion,
    /// The member that keeps advisory locks, and since when.
    pub(crate) keeper: (MemberId, CommitVersion),
}

impl ClusterState {
    pub fn member(&self, id: MemberId) -> Option<&Member> {
        self.members.iter().find(|member| member.id == id)
    }

    pub fn name_of(&self, id: MemberId) -> String {
        self.member(id).map_or_else(|| id.to_string(), |member| member.name.clone())
    }

    pub(crate) fn presence(&self, member: MemberId) -> Option<Presence> {
        self.roster.presence.get(&member).copied()
    }

    pub(crate) fn is_absent(&self, member: MemberId) -> bool {
        self.roster.absences.contains_key(&member)
    }

    pub(crate) fn has_status(&self, member: MemberId, status: Status) -> bool {
        self.presence(member).is_some_and(|presence| presence.status == status) && !self.is_absent(member)
    }

    /// Whether the log counts on it, and gives it new work.
    pub fn is_up(&self, member: MemberId) -> bool {
        self.has_status(member, Status::Up)
    }

    pub(crate) fn serves(&self, member: MemberId) -> bool {
        self.is_up(member) || self.has_status(member, Status::Stopping)
    }

    pub(crate) fn is_leaving(&self, member: MemberId) -> bool {
        self.presence(member).is_some_and(|presence| presence.is_leaving)
    }

    pub(crate) fn is_removed(&self, member: MemberId) -> bool {
        self.roster.removed.contains(&member)
    }

    pub(crate) fn change(&mut self, change: Change, version: CommitVersion) {
        match change {
            Change::Start(member) => self.start(member, version),
            Change::Mark(member, since, status) => {
                self.edit_presence(member, |presence| {
                    if presence.since == since {
                        (presence.status, presence.since) = (status, version);
                    }
                });
            }
            Change::Leave(member) => {
                if self.members.iter().any(|other| other.id != member && !self.is_leaving(other.id)) {
                    self.edit_presence(member, |presence| presence.is_leaving = true);
                }
            }
            Change::Remove(member) if self.is_drained(member) => self.remove(member),
            Change::Excuse(member) if !self.is_removed(member) => {
                let first = Absence { since: version, through: version };
                Arc::make_mut(&mut self.roster).absences.entry(member).or_insert(first).through = version;
            }
            Change::Remove(_) | Change::Excuse(_) => return,
            Change::Back(member, checkpointed) => {
                let absences = &mut Arc::make_mut(&mut self.roster).absences;
                absences.retain(|&absent, absence| absent != member || checkpointed < absence.through);
            }
            Change::Weigh(bytes) => return Arc::make_mut(&mut self.roster).bytes = bytes,
            Change::Filled(member, copies) => return self.count_filled(member, &copies, version),
            Change::HandOver(copies) => return self.hand_over(&copies, version),
        }
        self.remap();
        self.choose_hosts(version);
        self.settle_all(version);
    }

    fn edit_presence(&mut self, member: MemberId, edit: impl FnOnce(&mut Presence)) {
        Arc::make_mut(&mut self.roster).presence.get_mut(&member).map(edit);
    }

    /// A repeat, or a name that is taken, changes nothing. But a newcomer with another member's name and
    /// address too is that member with an empty folder, and takes its place.
    fn start(&mut self, member: Member, version: CommitVersion) {
        let known = self.member(member.id).map(|known| known.incarnation);
        if self.is_removed(member.id) || known >= Some(member.incarnation) {
            return;
        }
        if let Some(other) =
            self.members.iter_mut().find(|other| other.id != member.id && other.name == member.name)
        {
            if known.is_some() || other.address != member.address {
                return;
            }
            other.name = format!("{}~{:x}", other.name, other.id.0);
            let gone = Presence { status: Status::Lost, since: version, is_leaving: true };
            Arc::make_mut(&mut self.roster).presence.insert(other.id, gone);
        }
        self.voided.retain(|transaction, _| transaction.coordinator != member.id);
        let presence =
            Presence { status: Status::Up, since: version, is_leaving: self.is_leaving(member.id) };
        Arc::make_mut(&mut self.roster).presence.insert(member.id, presence);
        match self.members.iter_mut().find(|known| known.id == member.id) {
            Some(known) => *known = member,
            None => self.members.push(member),
        }
    }

    fn remove(&mut self, member: MemberId) {
        self.members.retain(|other| other.id != member);
        self.voided.retain(|transaction, _| transaction.coordinator != member);
        let roster = Arc::make_mut(&mut self.roster);
        roster.presence.remove(&member);
        roster.absences.remove(&member);
        roster.removed.insert(member);
    }

    fn remap(&mut self) {
        let staying = self.members.iter().filter(|member| !self.is_leaving(member.id));
        let all: Vec<_> =
            staying.map(|member| Seat { member: member.id, zone: member.zone.clone() }).collect();
        let is_lost = |seat: &&Seat| self.presence(seat.member).is_some_and(|now| now.status == Status::Lost);
        let seats: Vec<_> = all.iter().filter(|seat| !is_lost(seat)).cloned().collect();
        if seats.is_empty() || seats == self.roster.seats {
            return;
        }
        let roster = Arc::make_mut(&mut self.roster);
        roster.seated = seats.iter().map(|seat| seat.member).collect();
        self.partition_map = match &roster.home {
            Some((home_seats, home)) if *home_seats == seats => home.clone(),
            _ if self.holdings.is_empty() => Arc::new(
                PartitionMap::even(self.partition_map.partition_count(), &roster.seated)
                    .rebalanced(&seats, &[]),
            ),
            _ => Arc::new(self.partition_map.rebalanced(&seats, &roster.bytes)),
        };
        if seats == all {
            roster.home = Some((all, self.partition_map.clone()));
        }
        roster.seats = seats;
    }

    fn choose_hosts(&mut self, version: CommitVersion) {
        let hosts: Vec<_> = self.roster.seated.iter().copied().filter(|&member| self.is_up(member)).collect();
        let has_keeper = self.serves(self.roster.keeper.0);
        let (roster, host_map) = (Arc::make_mut(&mut self.roster), self.partition_map.restricted(&hosts));
        let Some(&first) = hosts.first() else { return };
        if !has_keeper {
            roster.keeper = (first, version);
        }
        if hosts != roster.hosts || host_map != *roster.host_map {
            (roster.hosts, roster.host_map, roster.hosts_epoch) = (hosts, Arc::new(host_map), version);
        }
    }
}
