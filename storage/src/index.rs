//! Finds a segment's rows by the values of some columns, without reading the others.
//!
//! The rows are in order of the sort columns already. For any other columns, a segment lists its rows
//! in their order when first asked, and keeps that list for as long as it lives.

use std::sync::{Arc, OnceLock};

use arrow::array::ArrayRef;
use kindred_catalog::keys::KeyEncoder;
use kindred_catalog::{ColumnId, Result};
use parking_lot::Mutex;

use crate::order::{Keys, partition_point};
use crate::{Segment, Visible};

/// Testing every row of a smaller segment costs less than searching it.
const SEARCHED_ROWS_MIN: usize = 64;
/// Picking out scattered rows pays only if it keeps at most one in this many.
const PICKED_ONE_IN: usize = 32;
/// The same for rows that lie together, which are not copied.
const SLICED_ONE_IN: usize = 4;

/// The keys from `low` up to the last that starts with `high`, as canonical bytes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span {
    pub low: Vec<u8>,
    pub high: Vec<u8>,
}

type Order = Arc<OnceLock<Result<Vec<u32>>>>;

/// For each list of columns, a segment's row numbers in their order.
#[derive(Debug, Default)]
pub(crate) struct Orders(Mutex<Vec<(Vec<ColumnId>, Order)>>);

impl Orders {
    pub(crate) fn memory_bytes(&self) -> usize {
        let orders = self.0.lock();
        orders.iter().filter_map(|(_, order)| order.get()?.as_deref().ok()).map(size_of_val).sum()
    }

    fn of(&self, columns: &[ColumnId]) -> Order {
        let mut orders = self.0.lock();
        if let Some((_, order)) = orders.iter().find(|(known, _)| known == columns) {
            return order.clone();
        }
        let order = Order::default();
        orders.push((columns.to_vec(), order.clone()));
        order
    }
}

impl Visible {
    /// Fewer rows, among which are all whose `columns` lie in one of `spans`, which must not overlap.
    pub fn narrowed(self, columns: &[ColumnId], spans: &[Span]) -> Result<Option<Self>> {
        let (segment, table) = (&self.segment, self.segment.table());
        if segment.rows() < SEARCHED_ROWS_MIN {
            return Ok(Some(self));
        }
        let values: Vec<ArrayRef> = columns.iter().map(|&id| segment.column(id).clone()).collect();
        let sorted_by: Vec<ColumnId> = table.sort_columns().iter().map(|&at| table.columns[at].id).collect();
        let order = (!sorted_by.starts_with(columns)).then(|| segment.orders.of(columns));
        let order = order.as_ref().map(|order| order.get_or_init(|| Ok(Keys::of(&values)?.order())));
        let order = order.map(|order| order.as_ref().map_err(Clone::clone)).transpose()?;
        let row_at = |place: usize| order.map_or(place as u32, |order| order[place]);

        let (keys, mut key) = (KeyEncoder::new(&values)?, Vec::new());
        let mut places_while = |from, test: &dyn Fn(&[u8]) -> bool| {
            partition_point(from, segment.rows(), |place| {
                key.clear();
                keys.write(row_at(place) as usize, &mut key);
                test(&key)
            })
        };
        let places = |Span { low, high }: &Span| {
            let start = places_while(None, &|key| key < low.as_slice());
            start..places_while(Some(start), &|key| key < high.as_slice() || key.starts_with(high))
        };
        let found: Vec<_> = spans.iter().map(places).filter(|places| !places.is_empty()).collect();
        let count: usize = found.iter().map(ExactSizeIterator::len).sum();

        let (chunk, live) = match (found.as_slice(), order) {
            ([], _) => return Ok(None),
            ([rows], None) if count <= segment.rows() / SLICED_ONE_IN => (
                segment.chunk().slice(rows.start, count),
                self.live.map(|live| live.slice(rows.start, count)),
            ),
            _ if count <= segment.rows() / PICKED_ONE_IN => {
                let is_live = |&row: &u32| self.live.as_ref().is_none_or(|live| live.value(row as usize));
                let mut rows: Vec<u32> = found.into_iter().flatten().map(row_at).filter(is_live).collect();
                if rows.is_empty() {
                    return Ok(None);
                }
                rows.sort_unstable();
                (segment.chunk().take(rows)?, None)
            }
            _ => return Ok(Some(self)),
        };
        Ok(Self::new(Arc::new(Segment::from_sorted(table, chunk)?), live))
    }
}
