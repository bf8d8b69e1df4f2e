//! Picking rows of a chunk, and telling them apart by some of their columns.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use datafusion::common::HashMap;
use kindred_catalog::Result;
use kindred_catalog::keys::KeyBytes;
use kindred_storage::Chunk;

/// How many keys are read or locked with one request.
pub const KEYS_PER_REQUEST: usize = 4096;

pub fn of_batch(batch: RecordBatch) -> Chunk {
    let (_, columns, rows) = batch.into_parts();
    Chunk { columns, rows }
}

pub fn project(chunk: &Chunk, positions: &[usize]) -> Chunk {
    Chunk { columns: chunk.project(positions), rows: chunk.rows }
}

pub fn beside(left: &Chunk, right: &[ArrayRef]) -> Chunk {
    Chunk { columns: [&left.columns, right].concat(), rows: left.rows }
}

pub fn filter(chunk: &Chunk, kept: &BooleanBuffer) -> Result<Chunk> {
    match kept.count_set_bits() {
        0 => Ok(chunk.slice(0, 0)),
        all if all == chunk.rows => Ok(chunk.clone()),
        _ => chunk.filter(Some(kept.clone())),
    }
}

/// Slices that are each small enough for one request.
pub fn pieces(chunk: &Chunk) -> impl Iterator<Item = Chunk> + Send {
    let piece = |start| chunk.slice(start, KEYS_PER_REQUEST.min(chunk.rows - start));
    (0..chunk.rows).step_by(KEYS_PER_REQUEST).map(piece)
}

/// The rows that have no NULL.
pub fn without_nulls(chunk: &Chunk) -> BooleanBuffer {
    let nulls = chunk.columns.iter().fold(None, |all, next| NullBuffer::union(all.as_ref(), next.nulls()));
    nulls.map_or_else(|| BooleanBuffer::new_set(chunk.rows), NullBuffer::into_inner)
}

/// The rows whose values in `columns` differ.
pub fn changed(old: &Chunk, new: &Chunk, columns: &[usize]) -> Result<BooleanBuffer> {
    let is_assigned = |&column: &usize| !Arc::ptr_eq(&old.columns[column], &new.columns[column]);
    let assigned: Vec<_> = columns.iter().copied().filter(is_assigned).collect();
    if assigned.is_empty() {
        return Ok(BooleanBuffer::new_unset(old.rows));
    }
    let (old, new) = (KeyBytes::encode(&old.project(&assigned))?, KeyBytes::encode(&new.project(&assigned))?);
    Ok(old.iter().zip(new.iter()).map(|(old, new)| old != new).collect())
}

/// Keys, each numbered by when it first came.
#[derive(Default)]
pub struct KeySet(HashMap<Vec<u8>, usize>);

impl KeySet {
    pub fn number(&self, key: &[u8]) -> Option<usize> {
        self.0.get(key).copied()
    }

    /// Whether the key is new.
    pub fn insert(&mut self, key: &[u8]) -> bool {
        let next = self.0.len();
        *self.0.entry_ref(key).or_insert(next) == next
    }

    /// Which of the keys are new.
    pub fn insert_all(&mut self, keys: &[ArrayRef]) -> Result<BooleanBuffer> {
        Ok(KeyBytes::encode(keys)?.iter().map(|key| self.insert(key)).collect())
    }
}
