//! A segment, with the stamps at which its rows came and went.
//!
//! A stamp is a commit version, or a statement number for a transaction's pending rows. Stamps are
//! kept only while a reader may be older than they are; the horizon is the oldest possible reader.

use std::sync::Arc;

use arrow::array::UInt64Array;
use arrow::buffer::{BooleanBuffer, Buffer, MutableBuffer, ScalarBuffer};
use arrow::util::bit_util::{get_bit, set_bit, unset_bit};
use kindred_catalog::Result;

use crate::Segment;

/// Stands for no row in a list of row numbers.
const GONE: u32 = u32::MAX;

/// The rows of a segment that one reader sees. There is at least one.
#[derive(Clone, Debug)]
pub struct Visible {
    pub segment: Arc<Segment>,
    /// `None` if it sees them all. A key may be in a segment several times, but is seen at most once.
    pub live: Option<BooleanBuffer>,
}

impl Visible {
    pub(crate) fn new(segment: Arc<Segment>, live: Option<BooleanBuffer>) -> Option<Self> {
        match live.as_ref().map(BooleanBuffer::count_set_bits) {
            Some(0) => None,
            Some(rows) if rows < segment.rows() => Some(Self { segment, live }),
            _ => Some(Self { segment, live: None }),
        }
    }

    pub fn rows(&self) -> usize {
        self.live.as_ref().map_or(self.segment.rows(), BooleanBuffer::count_set_bits)
    }

    pub(crate) fn row_numbers(&self) -> Vec<u32> {
        match &self.live {
            Some(live) => live.set_indices_u32().collect(),
            None => (0..self.segment.rows() as u32).collect(),
        }
    }

    /// A segment of just these rows.
    pub(crate) fn packed(self) -> Result<Arc<Segment>> {
        if self.live.is_none() {
            return Ok(self.segment);
        }
        Ok(Arc::new(Segment::from_sorted(
            self.segment.table(),
            self.segment.chunk().take(self.row_numbers())?,
        )?))
    }
}

#[derive(Clone)]
pub(crate) struct Layer {
    pub(crate) segment: Arc<Segment>,
    /// The stamp of its newest row.
    pub(crate) newest: u64,
    /// Each row's stamp, while some reader may see only part of the segment.
    stamps: Option<ScalarBuffer<u64>>,
    /// A bit for each row that has not been deleted, once any has.
    live: Option<Buffer>,
    deleted_rows: usize,
    /// The deletes that some reader may not see yet, oldest first: each stamp and row.
    recent: Vec<(u64, u32)>,
}

impl Layer {
    pub(crate) fn new(segment: Arc<Segment>, newest: u64, stamps: Option<ScalarBuffer<u64>>) -> Self {
        Self { segment, newest, stamps, live: None, deleted_rows: 0, recent: Vec::new() }
    }

    /// A layer that no reader older than `stamp` will ask for.
    pub(crate) fn restored(Visible { segment, live }: Visible, stamp: u64) -> Self {
        let deleted_rows = live.as_ref().map_or(0, |live| live.len() - live.count_set_bits());
        Self { live: live.map(|live| live.sliced()), deleted_rows, ..Self::new(segment, stamp, None) }
    }

    pub(crate) fn inserted(&self, row: usize) -> u64 {
        self.stamps.as_ref().map_or(self.newest, |stamps| stamps[row])
    }

    fn deleted_after(&self, stamp: u64) -> &[(u64, u32)] {
        &self.recent[self.recent.partition_point(|&(deleted, _)| deleted <= stamp)..]
    }

    /// Whether the row had not been deleted by `stamp`.
    pub(crate) fn lasts(&self, row: usize, stamp: u64) -> bool {
        self.live.as_ref().is_none_or(|live| get_bit(live, row))
            || self.deleted_after(stamp).iter().any(|&(_, deleted)| deleted as usize == row)
    }

    /// How many rows no reader at `horizon` or later can see.
    pub(crate) fn dead_rows(&self, horizon: u64) -> usize {
        self.deleted_rows - self.deleted_after(horizon).len()
    }

    /// Deletes a live row, at a stamp no older than any here.
    pub(crate) fn delete(&mut self, row: usize, stamp: u64) {
        edit_bits(&mut self.live, self.segment.rows(), |live| unset_bit(live, row));
        self.deleted_rows += 1;
        self.recent.push((stamp, row as u32));
    }

    /// Takes back the deletes made after `stamp`.
    pub(crate) fn undelete_after(&mut self, stamp: u64) {
        let undone = self.recent.split_off(self.recent.len() - self.deleted_after(stamp).len());
        self.deleted_rows -= undone.len();
        self.live = with_rows_back(self.live.take(), &undone);
    }

    /// The rows inserted by `inserted_by` and not deleted by `deleted_by`.
    pub(crate) fn rows_at(&self, inserted_by: u64, deleted_by: u64) -> Option<Visible> {
        let rows = self.segment.rows();
        let lasting = with_rows_back(self.live.clone(), self.deleted_after(deleted_by));
        let mut live = lasting.map(|bits| BooleanBuffer::new(bits, 0, rows));
        if self.newest > inserted_by {
            let stamps = self.stamps.as_ref()?;
            let inserted = BooleanBuffer::collect_bool(rows, |row| stamps[row] <= inserted_by);
            live = Some(live.map_or(inserted.clone(), |live| &live & &inserted));
        }
        Visible::new(self.segment.clone(), live)
    }

    /// Forgets the stamps that no reader at `horizon` or later needs, and says whether all are gone.
    pub(crate) fn settle(&mut self, horizon: u64) -> bool {
        self.recent.drain(..self.recent.len() - self.deleted_after(horizon).len());
        self.recent.shrink_to(2 * self.recent.len());
        if self.newest <= horizon {
            self.stamps = None;
        }
        self.newest <= horizon && self.recent.is_empty()
    }
}

/// Changes the bits of `rows` rows, all set to begin with. Readers that hold them keep theirs.
pub(crate) fn edit_bits(bits: &mut Option<Buffer>, rows: usize, edit: impl FnOnce(&mut [u8])) {
    let mut own = match bits.take().map(Buffer::into_mutable) {
        Some(Ok(unshared)) => unshared,
        Some(Err(shared)) => MutableBuffer::from(shared.to_vec()),
        None => MutableBuffer::from(vec![u8::MAX; rows.div_ceil(8)]),
    };
    edit(&mut own);
    *bits = Some(own.into());
}

fn with_rows_back(mut live: Option<Buffer>, deletes: &[(u64, u32)]) -> Option<Buffer> {
    if !deletes.is_empty() {
        edit_bits(&mut live, 0, |live| deletes.iter().for_each(|&(_, row)| set_bit(live, row as usize)));
    }
    live
}

/// Several layers as one. Making it takes no lock, so the inputs may get more deletes meanwhile.
pub(crate) struct Merger {
    layer: Option<Layer>,
    /// For each input, where each of its rows went.
    moved: Vec<Vec<u32>>,
    horizon: u64,
}

impl Merger {
    /// Merges `inputs`, oldest first, without the rows inserted after `until` or dead at `horizon`.
    pub(crate) fn new(inputs: &[Layer], until: u64, horizon: u64) -> Result<Self> {
        let mut moved: Vec<_> = inputs.iter().map(|input| vec![GONE; input.segment.rows()]).collect();
        let mut chunks = Vec::new();
        for (number, input) in (0_u64..).zip(inputs) {
            let Some(kept) = input.rows_at(until, horizon) else { continue };
            let origins = kept.row_numbers().into_iter().map(|row| number << 32 | u64::from(row));
            let mut chunk = kept.segment.chunk().filter(kept.live)?;
            chunk.columns.push(Arc::new(UInt64Array::from_iter_values(origins)));
            chunks.push(chunk);
        }
        if chunks.is_empty() {
            return Ok(Self { layer: None, moved, horizon });
        }
        let (segment, origins) = Segment::with_tags(inputs[0].segment.table(), chunks)?;
        let origins =
            origins.iter().flatten().map(|&origin| ((origin >> 32) as usize, origin as u32 as usize));
        origins.clone().zip(0..).for_each(|((input, row), place)| moved[input][row] = place);
        let newest = inputs.iter().map(|input| input.newest).max().unwrap_or(0).min(until);
        let stamps =
            (newest > horizon).then(|| origins.map(|(input, row)| inputs[input].inserted(row)).collect());
        Ok(Self { layer: Some(Layer::new(Arc::new(segment), newest, stamps)), moved, horizon })
    }

    /// The layer, with the deletes that `inputs` have by now.
    pub(crate) fn finish(self, inputs: &[Layer]) -> Option<Layer> {
        let mut layer = self.layer?;
        let mut deletes: Vec<(u64, u32)> = Vec::new();
        for (input, moved) in inputs.iter().zip(&self.moved) {
            let carried =
                input.deleted_after(self.horizon).iter().map(|&(stamp, row)| (stamp, moved[row as usize]));
            deletes.extend(carried.filter(|&(_, row)| row != GONE));
        }
        deletes.sort();
        deletes.into_iter().for_each(|(stamp, row)| layer.delete(row as usize, stamp));
        Some(layer)
    }
}
