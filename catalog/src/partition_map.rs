//! The partition map: for each partition, the members that should hold it, primary first.
//!
//! One map serves all tables. A table with k backups uses the first k + 1 members of each list,
//! so the primaries of all tables coincide and equal affinity values meet on one member.

use serde::{Deserialize, Serialize};

use crate::{MemberId, PartitionId};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionMap {
    pub(crate) owners: Vec<Vec<MemberId>>,
}

impl PartitionMap {
    /// Deals primaries round the members, and each member's backups round all the others, so
    /// that no one member would inherit the whole load of another.
    pub fn even(partitions: u16, members: &[MemberId]) -> Self {
        let count = members.len();
        let owners_of = |partition: usize| {
            let (round, primary) = (partition / count, partition % count);
            let backups =
                (0..count - 1).map(|rank| members[(primary + 1 + (round + rank) % (count - 1)) % count]);
            std::iter::once(members[primary]).chain(backups).collect()
        };
        Self { owners: (0..partitions.into()).map(owners_of).collect() }
    }

    /// The same order, with only the members that are `kept`.
    pub fn restricted(&self, kept: &[MemberId]) -> Self {
        let restrict =
            |owners: &Vec<_>| owners.iter().copied().filter(|owner| kept.contains(owner)).collect();
        Self { owners: self.owners.iter().map(restrict).collect() }
    }

    pub fn partition_count(&self) -> u16 {
        self.owners.len() as u16
    }

    pub fn partitions(&self) -> impl Iterator<Item = PartitionId> + use<> {
        (0..self.partition_count()).map(PartitionId)
    }

    pub fn primary(&self, partition: PartitionId) -> MemberId {
        self.owners[usize::from(partition.0)][0]
    }

    /// The primary and up to `backups` more members.
    pub fn owners(&self, partition: PartitionId, backups: u8) -> &[MemberId] {
        let owners = &self.owners[usize::from(partition.0)];
        &owners[..owners.len().min(usize::from(backups) + 1)]
    }
}
