//! The words that every other crate shares: ids, types and their codecs, table definitions,
//! placement and the error type. Nothing here does I/O.

pub mod access;
pub mod affinity;
mod balancing;
mod catalog;
pub mod codec;
mod comments;
mod constraints;
mod error;
mod ids;
pub mod json;
pub mod keys;
mod notification;
pub mod numeric;
mod objects;
mod partition_map;
mod table;
mod types;

pub use balancing::Seat;
pub use catalog::{Catalog, Edit};
pub use comments::{Comments, Subject};
pub use constraints::{
    Check, ColumnDefault, Deferral, ForeignKey, Identity, Index, IndexDefinition, IndexItem, IndexValue,
    ReferentialAction, UniqueKey,
};
pub use error::{Result, SqlError, SqlState};
pub use ids::{ColumnId, CommitVersion, MemberId, ObjectId, PartitionId, ReadView, TableId, TransactionId};
pub use notification::Notification;
pub use objects::{
    Database, EnumType, Object, Reference, ReferencedColumn, Schema, Sequence, StoredSql, View, bad_label,
};
pub use partition_map::PartitionMap;
pub use table::{Column, OnCommit, Placement, PrimaryKey, Table};
pub use types::{Clock, Element, Reg, SqlType};
