//! Operators that work on one partition at a time and follow its runs.
//!
//! A run is a stretch of rows with one affinity value. Segments store where each run ends, so
//! grouping is one reduction per run and a join is a merge of run keys: neither hashes a row, nor
//! even reads its key. Each distinct value gets a key number, and rows flow in cache-sized pieces:
//!
//! ```text
//! keys      0: 'ann'   1: 'bob'   2: 'cy'
//! piece 1   prices [3 5 | 8 1 4]     runs (key 0, end 2) (key 1, end 5)
//! piece 2   prices [2 | 9]           runs (key 1, end 1) (key 2, end 2)
//! ```
//!
//! Invariant: keys are distinct and ascend. Runs are never empty but come in any order, so a key
//! may have several, or none once a filter has passed.

mod aggregate;
mod exec;
mod filter;
mod formula;
mod fuse;
mod hash_table;
mod hashed;
mod join;
mod keys;
mod lazy;
mod lookup;
mod narrow;
mod pattern;
mod piece;
mod project;
mod scan;
mod top;

use std::fmt::Debug;
use std::sync::Arc;

use arrow::datatypes::Schema;
use async_trait::async_trait;
use datafusion::common::Result;
use kindred_catalog::PartitionId;

pub use self::exec::RunsExec;
pub use self::fuse::fuse;
use self::hash_table::HashTable;
use self::piece::Runs;
use crate::host::Host;
use crate::leaf::Expr;

#[async_trait]
pub trait Operator: Debug + Send + Sync {
    async fn read(self: Arc<Self>, request: Request<'_>) -> Result<Runs>;

    fn inputs(&self) -> Vec<&Arc<dyn Operator>>;

    /// For a scan, one that skips rows which cannot meet `condition`.
    fn narrowed(&self, _condition: &Expr, _schema: &Schema) -> Option<Arc<dyn Operator>> {
        None
    }

    /// The pipeline's hash table that it reads, if any.
    fn hash_table(&self) -> Option<usize> {
        None
    }

    /// One line of EXPLAIN, unless the step is not worth one.
    fn describe(&self) -> Option<String>;
}

/// What a reader wants of one partition.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    host: &'a dyn Host,
    /// The pipeline's, by their ids.
    tables: &'a [(usize, Arc<HashTable>)],
    partition: PartitionId,
    /// The columns that it will look at. The others may be left out.
    columns: &'a [bool],
    /// Whether it needs true keys. If not, all rows may pass as one key's.
    keyed: bool,
    /// A column, and a table of a few values. The reader will drop the rows that have any other.
    sieve: Option<(usize, &'a Arc<HashTable>)>,
}

impl<'a> Request<'a> {
    fn keyed(self, columns: &'a [bool]) -> Self {
        Self { columns, keyed: true, sieve: None, ..self }
    }
}
