//! The rows of one copy at every stamp that a reader may ask for: layers, then a few fresh rows.
//!
//! Invariant: layers and fresh rows lie oldest first, as do the rows of a segment that share a key.
//! So the last row with a key is its newest version, and only that one can be live.
//!
//! Small writes arrive as fresh rows, which cost no Arrow work. They are sealed into a layer when
//! there are enough, or when a scan comes. Small layers form the tail, and merge as they arrive.
//! Large ones merge in the background. Both merge only with layers of a like size, so a row is
//! rewritten a logarithmic number of times and a new row never causes a large layer to be copied.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::UInt64Array;
use bytes::Bytes;
use kindred_catalog::{Result, Table};

use crate::layer::{Layer, Merger, Visible};
use crate::segment::SEGMENT_BYTES_MAX;
use crate::{Row, Segment};

/// A stamp later than any.
pub(crate) const LATEST: u64 = u64::MAX;

const FRESH_ROWS_MAX: usize = 128;
const FRESH_BYTES_MAX: usize = 64 << 10;
const TAIL_ROWS_MAX: usize = 4096;
const TAIL_BYTES_MAX: usize = 1 << 20;
/// Layers this short always merge: copying them costs less than visiting them.
const TINY_ROWS: usize = 64;
/// A layer is left alone while it is this many times larger than all newer ones together.
const SIZE_RATIO: usize = 4;
/// Or until one row in this many is dead, if those are at least `DEAD_ROWS_MIN` or half of it.
const DEAD_ONE_IN: usize = 32;
const DEAD_ROWS_MIN: usize = 256;

#[derive(Default)]
pub(crate) struct Layers {
    layers: Vec<Layer>,
    fresh: Vec<Fresh>,
    fresh_bytes: usize,
    /// How many of the oldest layers a background merge needs to stay where they are.
    reserved: usize,
}

struct Fresh {
    row: Row,
    inserted: u64,
    deleted: Option<u64>,
}

/// Where one version of a row lies, until the layers next change.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    Fresh(usize),
    Sealed { layer: usize, row: usize },
}

/// Speeds up a series of searches in the same layers, if their keys ascend.
#[derive(Default)]
pub(crate) struct Cursor {
    /// For each layer, where the last search ended; `None` if keys come in any order.
    reached: Option<Vec<usize>>,
}

impl Cursor {
    pub(crate) fn new(keys_ascend: bool) -> Self {
        Self { reached: keys_ascend.then(Vec::new) }
    }

    /// The rows of `segment`, which is layer number `layer`, that have `key`, newest first.
    pub(crate) fn rows(
        &mut self,
        layer: usize,
        segment: &Segment,
        key: &[u8],
    ) -> impl Iterator<Item = usize> {
        let from = self.reached.as_mut().map(|reached| {
            reached.resize(reached.len().max(layer + 1), 0);
            &mut reached[layer]
        });
        let end = segment.rows_up_to(key, from.as_deref().copied());
        from.into_iter().for_each(|from| *from = end);
        (0..end).rev().take_while(move |&row| segment.has_key(row, key))
    }
}

impl Layers {
    pub(crate) fn is_empty(&self) -> bool {
        self.layers.is_empty() && self.fresh.is_empty()
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        let bytes = |layer: &Layer| layer.segment.memory_bytes() + layer.segment.orders.memory_bytes();
        self.fresh_bytes + self.layers.iter().map(bytes).sum::<usize>()
    }

    /// The newest version of `key` that was inserted by `stamp`, deleted or not.
    pub(crate) fn find(&self, key: &[u8], stamp: u64, cursor: &mut Cursor) -> Option<Place> {
        let fresh = self.fresh.iter().rposition(|fresh| fresh.row.key == key && fresh.inserted <= stamp);
        fresh.map(Place::Fresh).or_else(|| {
            self.layers.iter().enumerate().rev().find_map(|(number, layer)| {
                let row =
                    cursor.rows(number, &layer.segment, key).find(|&row| layer.inserted(row) <= stamp)?;
                Some(Place::Sealed { layer: number, row })
            })
        })
    }

    /// The version of `key` that a reader at `stamp` sees.
    pub(crate) fn find_live(&self, key: &[u8], stamp: u64, cursor: &mut Cursor) -> Option<Place> {
        self.find(key, stamp, cursor).filter(|&place| self.lasts(place, stamp))
    }

    pub(crate) fn inserted(&self, place: Place) -> u64 {
        match place {
            Place::Fresh(row) => self.fresh[row].inserted,
            Place::Sealed { layer, row } => self.layers[layer].inserted(row),
        }
    }

    /// Whether the row had not been deleted by `stamp`.
    pub(crate) fn lasts(&self, place: Place, stamp: u64) -> bool {
        match place {
            Place::Fresh(row) => self.fresh[row].deleted.is_none_or(|deleted| deleted > stamp),
            Place::Sealed { layer, row } => self.layers[layer].lasts(row, stamp),
        }
    }

    /// As `Row::values`.
    pub(crate) fn values(&self, place: Place) -> Bytes {
        match place {
            Place::Fresh(row) => self.fresh[row].row.values.clone(),
            Place::Sealed { layer, row } => self.layers[layer].segment.values(row),
        }
    }

    /// Deletes the live row with `key`, if there is one. Here and below, no stamp is older than any before.
    pub(crate) fn delete(&mut self, key: &[u8], stamp: u64, cursor: &mut Cursor) {
        match self.find_live(key, LATEST, cursor) {
            Some(Place::Fresh(row)) => self.fresh[row].deleted = Some(stamp),
            Some(Place::Sealed { layer, row }) => self.layers[layer].delete(row, stamp),
            None => {}
        }
    }

    pub(crate) fn delete_all(&mut self, keys: &Segment, stamp: u64) {
        let (mut cursor, mut key) = (Cursor::new(true), Vec::new());
        if !self.is_empty() {
            (0..keys.rows()).for_each(|row| self.delete(keys.key(row, &mut key), stamp, &mut cursor));
        }
    }

    pub(crate) fn insert(&mut self, shape: &Arc<Table>, row: Row, stamp: u64, horizon: u64) -> Result<()> {
        self.fresh_bytes += row.bytes();
        self.fresh.push(Fresh { row, inserted: stamp, deleted: None });
        if self.fresh.len() >= FRESH_ROWS_MAX || self.fresh_bytes >= FRESH_BYTES_MAX {
            self.seal(shape, horizon)?;
        }
        Ok(())
    }

    /// For pending rows, whose large layers merge here since nothing in the background looks after them.
    pub(crate) fn insert_pending(&mut self, shape: &Arc<Table>, row: Row, stamp: u64) -> Result<()> {
        self.insert(shape, row, stamp, 0)?;
        if self.fresh.is_empty() { self.merge_from(0, 0) } else { Ok(()) }
    }

    pub(crate) fn push(&mut self, layer: Layer, horizon: u64) -> Result<()> {
        self.seal(layer.segment.table(), horizon)?;
        self.layers.push(layer);
        self.merge_tail(horizon)
    }

    /// Appends the rows that a reader at `stamp` sees.
    pub(crate) fn read(
        &mut self,
        shape: &Arc<Table>,
        stamp: u64,
        horizon: u64,
        out: &mut Vec<Visible>,
    ) -> Result<()> {
        if self.fresh.first().is_some_and(|oldest| oldest.inserted <= stamp) {
            self.seal(shape, horizon)?;
        }
        out.extend(self.layers.iter().filter_map(|layer| layer.rows_at(stamp, stamp)));
        Ok(())
    }

    /// Takes back everything stamped after `stamp`. Only pending rows can be taken back.
    pub(crate) fn truncate(&mut self, stamp: u64) -> Result<()> {
        self.fresh.retain(|fresh| fresh.inserted <= stamp);
        self.fresh
            .iter_mut()
            .for_each(|fresh| fresh.deleted = fresh.deleted.filter(|&deleted| deleted <= stamp));
        self.fresh_bytes = self.fresh.iter().map(|fresh| fresh.row.bytes()).sum();
        for mut layer in std::mem::take(&mut self.layers) {
            layer.undelete_after(stamp);
            if layer.newest <= stamp {
                self.layers.push(layer);
            } else {
                let inputs = [layer];
                self.layers.extend(Merger::new(&inputs, stamp, 0)?.finish(&inputs));
            }
        }
        Ok(())
    }

    fn seal(&mut self, shape: &Arc<Table>, horizon: u64) -> Result<()> {
        let mut fresh = std::mem::take(&mut self.fresh);
        self.fresh_bytes = 0;
        fresh.retain(|fresh| fresh.deleted.is_none_or(|deleted| deleted > horizon));
        let Some(newest) = fresh.last().map(|last| last.inserted) else { return Ok(()) };
        let mut chunk = Row::decode_all(shape, fresh.iter().map(|fresh| &*fresh.row.values))?;
        chunk.columns.push(Arc::new(UInt64Array::from_iter_values(0..fresh.len() as u64)));
        let (segment, order) = Segment::with_tags(shape, vec![chunk])?;
        let sorted = order.iter().flatten().map(|&row| &fresh[row as usize]);
        let stamps = sorted.clone().map(|fresh| fresh.inserted).collect();
        let mut layer = Layer::new(Arc::new(segment), newest, Some(stamps));
        let mut deletes: Vec<_> =
            sorted.enumerate().filter_map(|(row, fresh)| Some((fresh.deleted?, row))).collect();
        deletes.sort_unstable();
        deletes.into_iter().for_each(|(stamp, row)| layer.delete(row, stamp));
        self.layers.push(layer);
        self.merge_tail(horizon)
    }

    fn tail_start(&self) -> usize {
        let is_large = |layer: &Layer| {
            layer.segment.rows() >= TAIL_ROWS_MAX || layer.segment.memory_bytes() >= TAIL_BYTES_MAX
        };
        self.layers.iter().rposition(is_large).map_or(0, |last| last + 1)
    }

    fn merge_tail(&mut self, horizon: u64) -> Result<()> {
        self.merge_from(self.tail_start().max(self.reserved), horizon)
    }

    fn merge_from(&mut self, first: usize, horizon: u64) -> Result<()> {
        if let Some(start) = oldest_due(&self.layers[first..], is_outgrown) {
            let inputs = first + start..self.layers.len();
            let merger = Merger::new(&self.layers[inputs.clone()], LATEST, horizon)?;
            self.replace(inputs, merger);
        }
        Ok(())
    }

    /// Forgets the stamps that no reader at `horizon` or later needs, and says whether all are gone.
    pub(crate) fn settle(&mut self, horizon: u64) -> bool {
        self.layers.iter_mut().fold(true, |all, layer| layer.settle(horizon) & all)
    }

    /// The layers that should become one in the background. They stay in place until `finish_merge`.
    pub(crate) fn start_merge(&mut self, horizon: u64) -> Option<(Range<usize>, Vec<Layer>)> {
        let is_wasteful = |layer: &Layer, newer_rows: usize| {
            let (dead, rows) = (layer.dead_rows(horizon), layer.segment.rows() + newer_rows);
            dead * DEAD_ONE_IN >= rows && (dead >= DEAD_ROWS_MIN || 2 * dead >= rows)
        };
        let outgrown =
            oldest_due(&self.layers[..self.tail_start()], is_outgrown).map(|start| start..self.tail_start());
        let wasteful = oldest_due(&self.layers, is_wasteful).map(|start| start..self.layers.len());
        // A layer too large to merge with the newer ones is cleaned alone.
        let alone = self.layers.iter().position(|layer| is_wasteful(layer, 0) && is_half_full(layer));
        let inputs = wasteful.or(outgrown).or(alone.map(|layer| layer..layer + 1))?;
        self.reserved = inputs.end;
        Some((inputs.clone(), self.layers[inputs].to_vec()))
    }

    pub(crate) fn finish_merge(&mut self, inputs: Range<usize>, merger: Merger) {
        // A copy that has fallen behind meanwhile has other layers, with none reserved.
        if std::mem::take(&mut self.reserved) > 0 {
            self.replace(inputs, merger);
        }
    }

    fn replace(&mut self, inputs: Range<usize>, merger: Merger) {
        let merged = merger.finish(&self.layers[inputs.clone()]);
        self.layers.splice(inputs, merged);
    }
}

fn is_outgrown(layer: &Layer, newer_rows: usize) -> bool {
    newer_rows > 0 && layer.segment.rows() <= TINY_ROWS.max(newer_rows * SIZE_RATIO)
}

fn is_half_full(layer: &Layer) -> bool {
    layer.segment.memory_bytes() > SEGMENT_BYTES_MAX / 2
}

/// The oldest layer that is due to merge with all those after it, given their rows, and that fits in
/// one segment with them.
fn oldest_due(layers: &[Layer], is_due: impl Fn(&Layer, usize) -> bool) -> Option<usize> {
    let (mut newer_rows, mut bytes, mut oldest) = (0, 0, None);
    for (number, layer) in layers.iter().enumerate().rev() {
        bytes += layer.segment.memory_bytes();
        if bytes > SEGMENT_BYTES_MAX {
            break;
        }
        if is_due(layer, newer_rows) {
            oldest = Some(number);
        }
        newer_rows += layer.segment.rows();
    }
    oldest
}
