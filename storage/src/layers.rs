//! The segments of one copy, each with the stamps from which its rows are visible.
//!
//! A stamp is a commit version, or a statement number for a transaction's pending rows.
//!
//! Small segments form the tail. They merge as they arrive and keep a stamp per row, so the tail
//! stays short however old the oldest reader is. Large ones merge in the background, once every
//! reader sees all their rows. Both merge only with segments of a like size: a row is rewritten a
//! logarithmic number of times, and a new row never causes a large segment to be copied.

use std::cmp::Reverse;
use std::sync::Arc;

use arrow::array::UInt64Array;
use arrow::buffer::ScalarBuffer;
use kindred_catalog::Result;

use crate::Segment;
use crate::segment::SEGMENT_BYTES_MAX;

const TAIL_ROWS_MAX: usize = 4096;
const TAIL_BYTES_MAX: usize = 1 << 20;
/// Segments this short always merge: copying them costs less than visiting them.
const TINY_ROWS: usize = 64;
/// A segment is left alone while it is this many times larger than all smaller ones together.
const SIZE_RATIO: usize = 4;

#[derive(Default)]
pub(crate) struct Layers(Vec<Layer>);

struct Layer {
    segment: Arc<Segment>,
    newest: u64,
    /// Each row's stamp, while some reader may see only part of the segment.
    stamps: Option<ScalarBuffer<u64>>,
}

impl Layer {
    fn is_tail(&self) -> bool {
        self.segment.rows() < TAIL_ROWS_MAX && self.segment.memory_bytes() < TAIL_BYTES_MAX
    }
}

impl Layers {
    pub(crate) fn segments(&self) -> impl Iterator<Item = &Arc<Segment>> {
        self.0.iter().map(|layer| &layer.segment)
    }

    /// Appends the rows stamped `stamp` or earlier.
    pub(crate) fn read(&self, stamp: u64, out: &mut Vec<Arc<Segment>>) -> Result<()> {
        for Layer { segment, newest, stamps } in &self.0 {
            if *newest <= stamp {
                out.push(segment.clone());
            } else if let Some(stamps) = stamps {
                let visible = stamps.iter().zip(0..).filter(|(written, _)| **written <= stamp);
                let rows: Vec<u32> = visible.map(|(_, row)| row).collect();
                if !rows.is_empty() {
                    out.push(Arc::new(Segment::from_sorted(segment.table(), segment.chunk().take(rows)?)?));
                }
            }
        }
        Ok(())
    }

    /// Adds a segment whose stamp is no older than any here.
    pub(crate) fn push(&mut self, segment: Arc<Segment>, stamp: u64) -> Result<()> {
        let table = segment.table().clone();
        self.0.push(Layer { segment, newest: stamp, stamps: None });
        let tail = self.0.iter().filter(|layer| layer.is_tail()).collect();
        let chosen = worth_merging(tail, |layer| layer.segment.rows(), TINY_ROWS);
        if chosen.is_empty() {
            return Ok(());
        }
        let stamped = |layer: &&Layer| {
            let mut chunk = layer.segment.chunk().clone();
            let stamps = layer.stamps.clone().unwrap_or_else(|| vec![layer.newest; chunk.rows].into());
            chunk.columns.push(Arc::new(UInt64Array::new(stamps, None)));
            chunk
        };
        let (merged, stamps) = Segment::with_tags(&table, chosen.iter().map(stamped).collect())?;
        let inputs: Vec<_> = chosen.iter().map(|layer| layer.segment.clone()).collect();
        self.swap(&inputs, Layer { segment: Arc::new(merged), newest: stamp, stamps });
        Ok(())
    }

    /// Forgets the stamps that no reader at `horizon` or later needs, and says whether all are gone.
    pub(crate) fn settle(&mut self, horizon: u64) -> bool {
        self.0.iter_mut().filter(|layer| layer.newest <= horizon).for_each(|layer| layer.stamps = None);
        self.0.iter().all(|layer| layer.newest <= horizon)
    }

    /// The large segments that should become one, among those that every reader sees whole.
    pub(crate) fn due_for_merge(&self, horizon: u64) -> Vec<Arc<Segment>> {
        let settled = self.0.iter().filter(|layer| !layer.is_tail() && layer.newest <= horizon);
        let growing = settled.filter(|layer| layer.segment.memory_bytes() <= SEGMENT_BYTES_MAX / 2);
        let segments = growing.map(|layer| layer.segment.clone()).collect();
        let mut chosen = worth_merging(segments, |segment| segment.memory_bytes(), 0);
        let mut bytes = 0;
        chosen.retain(|segment| {
            bytes += segment.memory_bytes();
            bytes <= SEGMENT_BYTES_MAX
        });
        chosen
    }

    /// Puts the merger of `inputs`, which `due_for_merge` chose at `horizon`, in their place.
    pub(crate) fn replace(&mut self, inputs: &[Arc<Segment>], merged: Segment, horizon: u64) {
        self.swap(inputs, Layer { segment: Arc::new(merged), newest: horizon, stamps: None });
    }

    fn swap(&mut self, inputs: &[Arc<Segment>], merged: Layer) {
        self.0.retain(|layer| !inputs.iter().any(|input| Arc::ptr_eq(input, &layer.segment)));
        self.0.push(merged);
        self.0.sort_by_key(|layer| Reverse(layer.segment.rows()));
    }
}

/// The smallest items, up to the largest that is `tiny` or not much larger than those below it.
/// The answer is empty or has at least two.
pub(crate) fn worth_merging<T>(mut items: Vec<T>, size_of: impl Fn(&T) -> usize, tiny: usize) -> Vec<T> {
    items.sort_by_key(&size_of);
    let (mut below, mut count) = (0, 0);
    for (index, size) in items.iter().map(size_of).enumerate() {
        if index > 0 && size <= tiny.max(below * SIZE_RATIO) {
            count = index + 1;
        }
        below += size;
    }
    items.truncate(count);
    items
}
