//! The records of the log, and the types that openraft is built with.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use kindred_catalog::{
    CommitVersion, Edit, MemberId, Object, ObjectId, PartitionId, Result, SqlError, SqlState, Table, TableId,
    TransactionId,
};
use kindred_storage::Row;
use serde::{Deserialize, Serialize};

use crate::machine::Machine;
use crate::roster::Change;
use crate::state::Footing;

const FORMAT_VERSION: u8 = 3;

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
pub(crate) enum Command<'a> {
    Found {
        founder: MemberId,
        partition_count: u16,
        verifier: String,
    },
    Change(Change),
    /// They share a commit version, and are decided in order.
    Commits(Cow<'a, [Commit]>),
    /// From here on, these transactions' commits up to this attempt count for nothing.
    Void {
        transactions: Vec<TransactionId>,
        attempt: u32,
    },
    /// Moves a counter, if it stands where the leader saw it.
    Reserve {
        counter: ObjectId,
        expected: Option<i128>,
        next: i128,
    },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Commit {
    pub(crate) transaction: TransactionId,
    pub(crate) attempt: u32,
    pub(crate) notifications: Vec<kindred_catalog::Notification>,
    pub(crate) footing: Footing,
    /// Tables that must still be at these revisions.
    pub(crate) relied: Vec<(ObjectId, u64)>,
    /// Tables that must not have been written to after these versions.
    pub(crate) unchanged: Vec<(TableId, CommitVersion)>,
    pub(crate) edits: Vec<Edit>,
    /// The writes of a small transaction, in order.
    pub(crate) rows: Vec<RowsWritten>,
    pub(crate) staged: Staged,
}

/// The writes of a large transaction.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Staged {
    pub(crate) tables: Vec<TableId>,
    /// The members that have a file for it.
    pub(crate) on: BTreeSet<MemberId>,
    /// For each partition that it may have written to, the members that were sent all of that.
    pub(crate) reached: Vec<(TableId, PartitionId, Vec<MemberId>)>,
    /// The members that it did without, since they were down.
    pub(crate) left_out: BTreeSet<MemberId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RowsWritten {
    pub(crate) table: TableId,
    /// Whether `rows` are the keys of rows to delete.
    pub(crate) is_deleted: bool,
    pub(crate) rows: Vec<Row>,
}

impl Commit {
    pub(crate) fn written_tables(&self) -> impl Iterator<Item = TableId> {
        self.rows.iter().map(|rows| rows.table).chain(self.staged.tables.iter().copied())
    }

    pub(crate) fn row_bytes(&self) -> usize {
        let notified = self.notifications.iter().map(|notification| notification.bytes());
        self.rows.iter().flat_map(|written| &written.rows).map(Row::bytes).chain(notified).sum()
    }

    /// The tables whose storage it makes.
    pub(crate) fn created(&self) -> impl Iterator<Item = &Arc<Table>> {
        self.edits.iter().filter_map(|edit| stored_only_in(&edit.after, &edit.before))
    }

    /// The tables whose storage it ends.
    pub(crate) fn dropped(&self) -> impl Iterator<Item = &Arc<Table>> {
        self.edits.iter().filter_map(|edit| stored_only_in(&edit.before, &edit.after))
    }
}

fn stored_only_in<'a>(one: &'a Option<Object>, other: &Option<Object>) -> Option<&'a Arc<Table>> {
    let other = other.as_ref().and_then(Object::as_table);
    one.as_ref()?.as_table().filter(|table| other.is_none_or(|other| other.id != table.id))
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

    pub(crate) fn of_commits(commits: &[Commit]) -> Result<Self> {
        Self::encode(&Command::Commits(Cow::Borrowed(commits)))
    }

    pub(crate) fn decode(&self) -> Result<Command<'static>> {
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
