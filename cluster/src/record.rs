//! The records of the log, and the types that openraft is built with.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use kindred_catalog::{MemberId, Result, SqlError, SqlState, Table, TableId, TransactionId};
use kindred_storage::Rows;
use serde::{Deserialize, Serialize};

use crate::Member;
use crate::machine::Machine;
use crate::state::Footing;

const FORMAT_VERSION: u8 = 1;

/// Voids a transaction for good.
pub(crate) const EVERY_ATTEMPT: u32 = u32::MAX;

openraft::declare_raft_types!(pub(crate) Types: D = Record, R = (), Node = Node);

pub(crate) type Raft = openraft::Raft<Types, Machine>;

/// A member as it first asked to join. `ClusterState` has its later names and addresses.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Node {
    pub(crate) name: String,
    pub(crate) address: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Command {
    Found {
        founder: MemberId,
        partition_count: u16,
        verifier: String,
    },
    Start(Member),
    Commit(Commit),
    /// From here on, the transaction's commit records up to this attempt count for nothing.
    Void {
        transaction: TransactionId,
        attempt: u32,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Commit {
    pub(crate) transaction: TransactionId,
    pub(crate) attempt: u32,
    pub(crate) footing: Footing,
    pub(crate) dropped: Vec<Arc<Table>>,
    pub(crate) created: Vec<Arc<Table>>,
    /// The rows of a small transaction.
    pub(crate) rows: Vec<(TableId, Rows)>,
    /// The files of a large one: which member has one for which table.
    pub(crate) staged: Vec<(TableId, MemberId)>,
}

impl Commit {
    pub(crate) fn written_tables(&self) -> impl Iterator<Item = TableId> {
        self.rows.iter().map(|rows| rows.0).chain(self.staged.iter().map(|staged| staged.0))
    }
}

/// An encoded command, which the log stores and ships without looking inside.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Record {
    format_version: u8,
    command: Bytes,
}

impl Record {
    pub(crate) fn encode(command: &Command) -> Result<Self> {
        let command = postcard::to_stdvec(command).map_err(SqlError::internal)?.into();
        Ok(Self { format_version: FORMAT_VERSION, command })
    }

    pub(crate) fn decode(&self) -> Result<Command> {
        let unreadable =
            |why| SqlError::new(SqlState::DATA_CORRUPTED, format!("cannot read a log record: {why}"));
        if self.format_version != FORMAT_VERSION {
            return Err(unreadable(format!(
                "its format version is {}, not {FORMAT_VERSION}",
                self.format_version
            )));
        }
        postcard::from_bytes(&self.command).map_err(|error| unreadable(error.to_string()))
    }

    pub(crate) fn bytes(&self) -> usize {
        self.command.len()
    }
}

/// Shows only the size, since records hold users' rows and verifiers.
impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a record of {} bytes", self.bytes())
    }
}

impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
