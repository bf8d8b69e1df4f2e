//! Segments: sorted Arrow columns that hold some of one partition's rows.
//!
//! Invariants: a segment never changes, is never empty, and owns exactly the memory it uses. Its
//! rows are in the order of the canonical bytes of `Table::sort_columns`. A run is a stretch of
//! rows with one affinity value.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, OnceLock};

use arrow::array::{Array, ArrayRef, AsArray, UInt32Array};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::UInt64Type;
use bytes::Bytes;
use kindred_catalog::keys::KeyEncoder;
use kindred_catalog::{ColumnId, PartitionId, Result, Table};
use parking_lot::Mutex;

use crate::index::Orders;
use crate::order::{Keys, partition_point};
use crate::packing::{buffers_of, pack};
use crate::row::RowEncoder;
use crate::row_file::Home;
use crate::rows::{Chunk, take};

/// Keeps text offsets and row numbers well within 32 bits.
pub(crate) const SEGMENT_BYTES_MAX: usize = 1 << 30;

#[derive(Debug)]
pub struct Segment {
    table: Arc<Table>,
    chunk: Chunk,
    run_keys: Vec<ArrayRef>,
    run_ends: ScalarBuffer<u32>,
    memory_bytes: usize,
    keys: KeyEncoder,
    /// Made when a row is first read alone.
    rows: OnceLock<RowEncoder>,
    pub(crate) orders: Orders,
    pub(crate) home: Mutex<Option<Home>>,
}

impl Segment {
    /// Sorts rows, of which there must be at least one, into a segment. A column of tags after the
    /// table's own comes back in the segment's order.
    pub(crate) fn with_tags(
        table: &Arc<Table>,
        chunks: Vec<Chunk>,
    ) -> Result<(Self, Option<ScalarBuffer<u64>>)> {
        let mut chunk = Chunk::concat(&chunks)?;
        drop(chunks);
        let sort_columns = chunk.project(&table.sort_columns());
        if chunk.rows > 1 {
            let order = UInt32Array::from(Keys::of(&sort_columns)?.order());
            drop(sort_columns);
            if !order.values().is_sorted() {
                for column in &mut chunk.columns {
                    *column = take(column, &order)?;
                }
            }
        }
        let tags = chunk.columns.split_off(table.columns.len());
        let tags = tags.first().map(|tags| tags.as_primitive::<UInt64Type>().values().clone());
        pack([&mut chunk]);
        Ok((Self::from_sorted(table, chunk)?, tags))
    }

    pub(crate) fn from_sorted(table: &Arc<Table>, mut chunk: Chunk) -> Result<Self> {
        chunk.columns.iter_mut().for_each(Array::shrink_to_fit);
        let mut run_keys = chunk.project(table.affinity());
        let mut run_ends = ScalarBuffer::from(Vec::new());
        let mut run_ends_bytes = 0;
        if !run_keys.is_empty() {
            let ends = Keys::of(&run_keys)?.run_ends();
            if ends.len() == chunk.rows {
                run_ends = one_row_runs(chunk.rows);
            } else {
                let last_rows = UInt32Array::from_iter_values(ends.iter().map(|end| end - 1));
                run_keys = run_keys.iter().map(|column| take(column, &last_rows)).collect::<Result<_>>()?;
                run_ends_bytes = size_of_val(&*ends);
                run_ends = ends.into();
            }
        }
        let memory_bytes = allocated_bytes(chunk.columns.iter().chain(&run_keys)) + run_ends_bytes;
        let keys = KeyEncoder::new(&chunk.project(&table.sort_columns()))?;
        let (rows, orders, home) = Default::default();
        Ok(Self { table: table.clone(), chunk, run_keys, run_ends, memory_bytes, keys, rows, orders, home })
    }

    pub fn rows(&self) -> usize {
        self.chunk.rows
    }

    /// The values of a column, which must be one of the table's.
    pub fn column(&self, id: ColumnId) -> &ArrayRef {
        &self.chunk.columns[self.table.position_of(id).expect("the column belongs to the segment's table")]
    }

    /// For each affinity column, its value in each run, ascending. Empty without an affinity.
    pub fn run_keys(&self) -> &[ArrayRef] {
        &self.run_keys
    }

    /// The row after each run's last. Empty without an affinity.
    pub fn run_ends(&self) -> &[u32] {
        &self.run_ends
    }

    /// The size of the allocations that this segment keeps alive.
    pub fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    /// The canonical bytes of a row's stored key, written in `scratch`.
    pub(crate) fn key<'a>(&self, row: usize, scratch: &'a mut Vec<u8>) -> &'a [u8] {
        scratch.clear();
        self.keys.write(row, scratch);
        scratch
    }

    /// How many rows have a key that is at most `key`. It may be known to be at least `from`.
    pub(crate) fn rows_up_to(&self, key: &[u8], from: Option<usize>) -> usize {
        partition_point(from, self.rows(), |row| self.keys.compare(row, key).is_le())
    }

    pub(crate) fn has_key(&self, row: usize, key: &[u8]) -> bool {
        self.keys.compare(row, key).is_eq()
    }

    /// As `Row::values`.
    pub(crate) fn values(&self, row: usize) -> Bytes {
        let mut values = Vec::with_capacity(128);
        self.rows.get_or_init(|| RowEncoder::new(&self.chunk.columns)).write(row, &mut values);
        values.into()
    }

    pub(crate) fn table(&self) -> &Arc<Table> {
        &self.table
    }

    pub(crate) fn chunk(&self) -> &Chunk {
        &self.chunk
    }
}

/// The run ends 1, 2, 3 and so on, which all segments with a row per run share.
fn one_row_runs(rows: usize) -> ScalarBuffer<u32> {
    static SHARED: LazyLock<Mutex<ScalarBuffer<u32>>> = LazyLock::new(|| Mutex::new(Vec::new().into()));
    let mut shared = SHARED.lock();
    if shared.len() < rows {
        *shared = (1..=rows.next_power_of_two() as u32).collect();
    }
    shared.slice(0, rows)
}

/// Counts each allocation once, however many of the arrays point into it.
fn allocated_bytes<'a>(arrays: impl Iterator<Item = &'a ArrayRef>) -> usize {
    let mut allocations = HashMap::new();
    let mut unseen: Vec<_> = arrays.map(|array| array.to_data()).collect();
    while let Some(data) = unseen.pop() {
        unseen.extend_from_slice(data.child_data());
        for buffer in buffers_of(&data) {
            allocations.insert(buffer.data_ptr(), buffer.capacity());
        }
    }
    allocations.values().sum()
}

/// Gathers each partition's chunks into groups that each fit in a segment, in order of partition.
pub(crate) fn segment_groups(
    chunks: impl IntoIterator<Item = (PartitionId, Chunk)>,
) -> Vec<(PartitionId, Vec<Chunk>)> {
    let mut chunks = Vec::from_iter(chunks);
    chunks.sort_by_key(|(partition, _)| *partition);
    let mut groups: Vec<(PartitionId, Vec<Chunk>)> = Vec::new();
    let mut bytes = 0;
    for (partition, chunk) in chunks {
        let chunk_bytes = chunk.bytes();
        bytes += chunk_bytes;
        match groups.last_mut() {
            Some((last, group)) if *last == partition && bytes <= SEGMENT_BYTES_MAX => group.push(chunk),
            _ => {
                groups.push((partition, vec![chunk]));
                bytes = chunk_bytes;
            }
        }
    }
    groups
}
