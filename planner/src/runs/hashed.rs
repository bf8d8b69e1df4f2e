//! Where a lookup's hash table comes from.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use arrow::datatypes::SchemaRef;
use datafusion::common::{Result, internal_datafusion_err};

use super::hash_table::HashTable;
use super::keys::matches;
use super::piece::{NONE, Runs};
use super::{Operator, Request};
use crate::interrupt::breathe;
use crate::leaf::Expr;

/// No more of a probe than this is read ahead to learn its keys.
const HELD_PIECES_MAX: usize = 64;

#[derive(Debug)]
pub enum Hashed {
    /// The pipeline's table with this id.
    Shared(usize),
    /// The rows of the same partition, for a join on the affinity.
    Beside { source: Arc<dyn Operator>, schema: SchemaRef, keys: Vec<Expr> },
}

impl Hashed {
    pub fn shared<'a>(&self, tables: &'a [(usize, Arc<HashTable>)]) -> Option<&'a Arc<HashTable>> {
        tables.iter().find(|(id, _)| matches!(self, Self::Shared(own) if own == id)).map(|(_, table)| table)
    }

    /// The table in which to look up the rows of `probe`. A partition's own has only the keys that those have.
    pub async fn table(&self, probe: &mut Runs, request: Request<'_>) -> Result<Arc<HashTable>> {
        let Self::Beside { source, schema, keys } = self else {
            return self
                .shared(request.tables)
                .cloned()
                .ok_or_else(|| internal_datafusion_err!("a hash table was not built"));
        };
        let (mut live, mut held) = (vec![probe.pieces.is_none(); probe.key_count], Vec::new());
        if let Some(mut pieces) = probe.pieces.take().map(Iterator::fuse) {
            for piece in pieces.by_ref().take(HELD_PIECES_MAX) {
                let piece = piece?;
                piece.runs.keys.iter().for_each(|&key| live[key as usize] = true);
                held.push(Ok(piece));
                breathe().await;
            }
            if held.len() == HELD_PIECES_MAX {
                live.fill(true);
            }
            probe.pieces = Some(Box::new(held.into_iter().chain(pieces)));
        }
        let columns = vec![true; schema.fields().len()];
        let runs = source.clone().read(request.keyed(&columns)).await?;
        let numbers = matches(&runs.keys, &probe.keys, false)?;
        let mut runs =
            runs.retain_keys(&numbers.iter().map(|&key| key != NONE && live[key as usize]).collect())?;
        let mut batches = Vec::new();
        for piece in runs.take_pieces() {
            let piece = piece?;
            if piece.rows() > 0 {
                let values = (0..columns.len()).map(|position| piece.column(position, &runs.per_key));
                batches.push(RecordBatch::try_new(schema.clone(), values.collect::<Result<_>>()?)?);
            }
            breathe().await;
        }
        Ok(Arc::new(HashTable::new(concat_batches(schema, &batches)?, keys)?))
    }
}
