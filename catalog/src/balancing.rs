//! Evening out the partition map when members come and go.
//!
//! The ranks of the lists are filled in turn: all primaries, then all first backups, and so on. For each,
//! the aims in order are distinct zones, equal counts, few moves, even bytes, and that no member inherits
//! much of another's load. The result depends only on the arguments, since every member computes it.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{MemberId, PartitionMap};

/// Later ranks go by a hash, which is about even and as stable.
const BALANCED_RANKS: usize = 6;
/// How many partitions are weighed for one move.
const CANDIDATES_MAX: usize = 1024;

/// A member that may be given partitions.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seat {
    pub member: MemberId,
    /// A member without one is a zone of its own.
    pub zone: Option<String>,
}

impl PartitionMap {
    /// The nearest even map over `seats`, of which there is at least one. `bytes` has the size of each
    /// partition, or is empty.
    pub fn rebalanced(&self, seats: &[Seat], bytes: &[u64]) -> Self {
        let numbers: BTreeMap<_, _> = seats.iter().enumerate().map(|(at, seat)| (seat.member, at)).collect();
        let zone_of = |(at, seat): (usize, &Seat)| {
            seats.iter().position(|other| other.zone.is_some() && other.zone == seat.zone).unwrap_or(at)
        };
        let known = |owners: &Vec<MemberId>| {
            owners.iter().take(BALANCED_RANKS).map(|owner| numbers.get(owner).copied()).collect()
        };
        let mut draft = Draft {
            zones: seats.iter().enumerate().map(zone_of).collect(),
            old: self.owners.iter().map(known).collect(),
            excess: excess(bytes, self.owners.len()),
            lists: vec![Vec::new(); self.owners.len()],
        };
        for rank in 0..seats.len().min(BALANCED_RANKS) {
            let owners = Rank::new(&draft, rank).fill();
            draft.lists.iter_mut().zip(owners).for_each(|(list, owner)| list.extend(owner));
        }
        let complete = |(list, partition): (&Vec<usize>, u64)| {
            let mut rest: Vec<_> = (0..seats.len()).filter(|seat| !list.contains(seat)).collect();
            rest.sort_by_cached_key(|&at| xxh3_64_with_seed(&seats[at].member.0.to_le_bytes(), partition));
            list.iter().chain(&rest).map(|&at| seats[at].member).collect()
        };
        Self { owners: draft.lists.iter().zip(0..).map(complete).collect() }
    }
}

/// How much larger than the mean each partition is, in whole means. So those of a like size tie at 0.
fn excess(bytes: &[u64], partitions: usize) -> Vec<i64> {
    let mean = (bytes.iter().sum::<u64>() / partitions as u64).max(1);
    let of = |partition| bytes.get(partition).map_or(0, |bytes| ((bytes + mean / 2) / mean) as i64 - 1);
    (0..partitions).map(of).collect()
}

/// Members go by their positions among the seats.
struct Draft {
    zones: Vec<usize>,
    /// The start of each earlier list, with `None` for members that have gone.
    old: Vec<Vec<Option<usize>>>,
    excess: Vec<i64>,
    /// The ranks that are settled.
    lists: Vec<Vec<usize>>,
}

/// One rank while it is being filled.
struct Rank<'a> {
    draft: &'a Draft,
    rank: usize,
    /// For each partition, which members may take it.
    allowed: Vec<Vec<bool>>,
    owners: Vec<Option<usize>>,
    counts: Vec<i64>,
    excess: Vec<i64>,
    /// For each member, how many partitions it shares with each partner.
    shared: Vec<Vec<i64>>,
}

impl<'a> Rank<'a> {
    fn new(draft: &'a Draft, rank: usize) -> Self {
        let (zones, members) = (&draft.zones, draft.zones.len());
        let allowed = |list: &Vec<usize>| {
            let crowding = |member: usize| {
                (!list.contains(&member))
                    .then(|| list.iter().filter(|&&at| zones[at] == zones[member]).count())
            };
            let least = (0..members).filter_map(crowding).min();
            (0..members).map(|member| crowding(member) == least).collect()
        };
        Self {
            draft,
            rank,
            allowed: draft.lists.iter().map(allowed).collect(),
            owners: vec![None; draft.lists.len()],
            counts: vec![0; members],
            excess: vec![0; members],
            shared: vec![vec![0; members]; members],
        }
    }

    fn fill(mut self) -> Vec<Option<usize>> {
        let (partitions, members) = (0..self.owners.len(), 0..self.counts.len());
        for partition in partitions.clone() {
            let mut holders = self.holders(partition).iter().rev().flatten().copied();
            if let Some(holder) = holders.find(|&holder| self.allowed[partition][holder]) {
                self.give(partition, holder);
            }
        }
        let mut homeless: Vec<_> = partitions.filter(|&partition| self.owners[partition].is_none()).collect();
        homeless.sort_by_key(|&partition| Reverse(self.draft.excess[partition]));
        for partition in homeless {
            let load = |&member: &usize| {
                let bytes = self.excess[member] * self.draft.excess[partition];
                (self.counts[member], bytes, self.sharing(partition, member))
            };
            if let Some(member) = members.clone().filter(|&at| self.allowed[partition][at]).min_by_key(load) {
                self.give(partition, member);
            }
        }
        loop {
            let mut poorest: Vec<_> = members.clone().collect();
            poorest.sort_by_key(|&member| self.counts[member]);
            match poorest.into_iter().find_map(|member| Some((self.best_gift(member)?, member))) {
                Some((partition, member)) => self.give(partition, member),
                None => return self.owners,
            }
        }
    }

    /// The partition that `member` should take from one that has at least two more.
    fn best_gift(&self, member: usize) -> Option<usize> {
        let owned = self.owners.iter().enumerate().filter_map(|(at, owner)| Some((at, (*owner)?)));
        let gifts = owned.filter(|&(partition, owner)| {
            self.counts[owner] > self.counts[member] + 1 && self.allowed[partition][member]
        });
        let merit = |&(partition, owner): &(usize, usize)| {
            let holds = |member| i8::from(self.holders(partition).contains(&Some(member)));
            let excess = self.draft.excess[partition];
            (
                self.counts[owner],
                holds(member) - holds(owner),
                excess * (self.excess[owner] - self.excess[member] - excess),
                self.sharing(partition, owner) - self.sharing(partition, member),
            )
        };
        gifts.take(CANDIDATES_MAX).max_by_key(merit).map(|(partition, _)| partition)
    }

    /// Those that have a copy already, of the tables that reach down to this rank.
    fn holders(&self, partition: usize) -> &'a [Option<usize>] {
        let old = &self.draft.old[partition];
        &old[..old.len().min(self.rank + 1)]
    }

    /// A backup's primary, or a primary's likely backup.
    fn partner(&self, partition: usize) -> Option<usize> {
        self.draft.lists[partition].first().copied().or_else(|| *self.draft.old[partition].get(1)?)
    }

    fn sharing(&self, partition: usize, member: usize) -> i64 {
        self.partner(partition).map_or(0, |partner| self.shared[member][partner])
    }

    fn give(&mut self, partition: usize, member: usize) {
        let earlier = self.owners[partition].replace(member);
        for (member, sign) in earlier.map(|earlier| (earlier, -1)).into_iter().chain([(member, 1)]) {
            self.counts[member] += sign;
            self.excess[member] += sign * self.draft.excess[partition];
            if let Some(partner) = self.partner(partition) {
                self.shared[member][partner] += sign;
            }
        }
    }
}
