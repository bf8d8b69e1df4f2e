//! The words that every other crate shares: ids, types and their codecs, table definitions,
//! placement and the error type. Nothing here does I/O.

pub mod affinity;
pub mod codec;
mod error;
mod ids;
pub mod keys;
pub mod numeric;
mod partition_map;
mod table;
mod types;

pub use error::{Result, SqlError, SqlState};
pub use ids::{ColumnId, CommitVersion, MemberId, PartitionId, ReadView, TableId, TransactionId};
pub use partition_map::PartitionMap;
pub use table::{Catalog, Column, Placement, PrimaryKey, Table};
pub use types::SqlType;
