//! Identifiers, each with its own type so that swapped arguments fail to compile.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

id! {
    /// A member, for as long as it keeps its data folder.
    MemberId(u64)
}
id! {
    /// Anything in the catalog, whatever its name becomes.
    ObjectId(u64)
}
id! {
    /// A table's stored rows. A table that is emptied or rewritten gets a new id for them.
    TableId(u64)
}
id! {
    /// A column within its table, whatever its name or position becomes.
    ColumnId(u32)
}
id! {
    /// One of the cluster's partitions. A replicated table has only partition 0.
    PartitionId(u16)
}
id! {
    /// A place in commit order. A snapshot at V sees exactly the commits up to and including V.
    CommitVersion(u64)
}

/// A transaction, named by the run of the member that coordinates it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TransactionId {
    pub coordinator: MemberId,
    pub incarnation: u64,
    pub sequence: u64,
}

/// The rows that one statement sees, on every member alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReadView {
    pub version: CommitVersion,
    /// The reader's transaction and statement number: it also sees what its earlier statements wrote.
    pub own_writes: Option<(TransactionId, u32)>,
}
