//! Rows on their way into the store, and their form in messages, log records and files.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch, RecordBatchOptions, UInt32Array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::FilterBuilder;
use arrow::datatypes::{Field, Schema};
use arrow::ipc::MetadataVersion;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::{IpcWriteOptions, StreamWriter};
use kindred_catalog::{PartitionId, Result, SqlError};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The least that lets a reader use the widest values, of 128 bits, where they lie.
const IPC_ALIGNMENT_BYTES: usize = 16;

/// Columns of equal length, in their table's order. One more column may follow, of `UInt64` tags.
#[derive(Clone, Debug)]
pub struct Chunk {
    pub columns: Vec<ArrayRef>,
    pub rows: usize,
}

impl Chunk {
    /// Copies one or more chunks end to end. The result shares no memory with them.
    pub fn concat(chunks: &[Self]) -> Result<Self> {
        let concat = |column: usize| {
            // Arrow hands a lone array back as it is, which would keep its whole allocation alive.
            let nothing = chunks[0].columns[column].slice(0, 0);
            let arrays = chunks.iter().map(|chunk| chunk.columns[column].as_ref());
            arrow::compute::concat(&arrays.chain([nothing.as_ref()]).collect::<Vec<_>>())
        };
        let columns = (0..chunks[0].columns.len()).map(concat).collect::<Result<_, _>>()?;
        Ok(Self { columns, rows: chunks.iter().map(|chunk| chunk.rows).sum() })
    }

    pub fn project(&self, positions: &[usize]) -> Vec<ArrayRef> {
        positions.iter().map(|&position| self.columns[position].clone()).collect()
    }

    pub fn slice(&self, start: usize, rows: usize) -> Self {
        Self { columns: self.columns.iter().map(|column| column.slice(start, rows)).collect(), rows }
    }

    /// The size of the values, whatever allocations they lie in. A row counts for at least a byte.
    pub fn bytes(&self) -> usize {
        fn bytes_of(column: &ArrayRef) -> usize {
            // Arrow would count all the items of the column that a slice of arrays was cut from.
            if let Some(lists) = arrow::array::AsArray::as_list_opt::<i32>(column) {
                let (first, last) = (lists.offsets()[0] as usize, lists.offsets()[column.len()] as usize);
                return column.len() * size_of::<i32>()
                    + bytes_of(&lists.values().slice(first, last - first));
            }
            column.to_data().get_slice_memory_size().unwrap_or_else(|_| column.get_buffer_memory_size())
        }
        self.columns.iter().map(bytes_of).sum::<usize>().max(self.rows)
    }

    /// The rows in `kept`, or with none all of them.
    pub fn filter(&self, kept: Option<BooleanBuffer>) -> Result<Self> {
        let Some(kept) = kept else { return Ok(self.clone()) };
        let filter = FilterBuilder::new(&BooleanArray::new(kept, None)).optimize().build();
        let columns = self.columns.iter().map(|column| filter.filter(column)).collect::<Result<_, _>>()?;
        Ok(Self { columns, rows: filter.count() })
    }

    pub fn take(&self, rows: Vec<u32>) -> Result<Self> {
        let rows = UInt32Array::from(rows);
        let columns = self.columns.iter().map(|column| take(column, &rows)).collect::<Result<_>>()?;
        Ok(Self { columns, rows: rows.len() })
    }

    /// Enough room for `encode`, which adds a description and a bit per row to each column.
    pub(crate) fn encoded_bytes_guess(&self) -> usize {
        self.bytes() + (self.columns.len() + 1) * (256 + self.rows / 8)
    }

    /// Appends the chunk as an Arrow IPC stream of one batch.
    pub(crate) fn encode(&self, out: &mut Vec<u8>) -> Result<()> {
        let fields = self.columns.iter().map(|column| Field::new("", column.data_type().clone(), true));
        let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        let row_count = RecordBatchOptions::new().with_row_count(Some(self.rows));
        let batch = RecordBatch::try_new_with_options(schema.clone(), self.columns.clone(), &row_count)?;
        let options = IpcWriteOptions::try_new(IPC_ALIGNMENT_BYTES, false, MetadataVersion::V5)?;
        let mut writer = StreamWriter::try_new_with_options(out, &schema, options)?;
        writer.write(&batch)?;
        Ok(writer.finish()?)
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let batch = StreamReader::try_new(bytes, None)?.next();
        let (_, columns, rows) =
            batch.ok_or_else(|| SqlError::internal("an Arrow stream is empty"))??.into_parts();
        Ok(Self { columns, rows })
    }
}

impl Serialize for Chunk {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut bytes = Vec::with_capacity(self.encoded_bytes_guess());
        self.encode(&mut bytes).map_err(serde::ser::Error::custom)?;
        serializer.serialize_bytes(&bytes)
    }
}

impl<'de> Deserialize<'de> for Chunk {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::decode(<&[u8]>::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

pub(crate) fn take(column: &ArrayRef, rows: &UInt32Array) -> Result<ArrayRef> {
    let mut taken = arrow::compute::take(column, rows, None)?;
    taken.shrink_to_fit();
    Ok(taken)
}

/// Rows of one table, laid out partition after partition.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rows {
    chunk: Chunk,
    /// Each stretch's partition and length, which is never zero. A partition may come again.
    stretches: Vec<(PartitionId, usize)>,
}

impl Rows {
    /// Groups a chunk by the partition of each of its rows.
    pub fn split(chunk: Chunk, partitions: &[PartitionId]) -> Result<Self> {
        let slots = partitions.iter().max().map_or(0, |last| usize::from(last.0) + 1);
        let mut next = vec![0; slots];
        partitions.iter().for_each(|partition| next[usize::from(partition.0)] += 1);
        let (mut stretches, mut start) = (Vec::new(), 0);
        for (partition, next) in next.iter_mut().enumerate().filter(|(_, count)| **count > 0) {
            stretches.push((PartitionId(partition as u16), *next));
            start += std::mem::replace(next, start);
        }
        if stretches.len() == 1 {
            return Ok(Self { chunk, stretches });
        }
        let mut order = vec![0; partitions.len()];
        for (partition, row) in partitions.iter().zip(0..) {
            let next = &mut next[usize::from(partition.0)];
            order[*next] = row;
            *next += 1;
        }
        Ok(Self { chunk: chunk.take(order)?, stretches })
    }

    /// The rows of the wanted partitions, if there are any.
    pub fn select(&self, wanted: impl Fn(PartitionId) -> bool) -> Result<Option<Self>> {
        let stretches: Vec<_> = self.stretches.iter().copied().filter(|stretch| wanted(stretch.0)).collect();
        if stretches.is_empty() {
            return Ok(None);
        }
        if stretches.len() == self.stretches.len() {
            return Ok(Some(self.clone()));
        }
        let chunks: Vec<_> = self.by_partition(wanted).map(|(_, chunk)| chunk).collect();
        Ok(Some(Self { chunk: Chunk::concat(&chunks)?, stretches }))
    }

    pub fn count(&self) -> usize {
        self.chunk.rows
    }

    pub fn bytes(&self) -> usize {
        self.chunk.bytes()
    }

    pub(crate) fn by_partition(
        &self,
        wanted: impl Fn(PartitionId) -> bool,
    ) -> impl Iterator<Item = (PartitionId, Chunk)> {
        let mut end = 0;
        self.stretches.iter().filter_map(move |&(partition, rows)| {
            end += rows;
            wanted(partition).then(|| (partition, self.chunk.slice(end - rows, rows)))
        })
    }
}
