//! A few thousand rows of each table, taken evenly from the copies on this member.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::compute::interleave;
use datafusion::common::hash_utils::{RandomState, create_hashes};
use kindred_catalog::{CommitVersion, PartitionId, Placement, Table, TableId};
use kindred_storage::Visible;
use parking_lot::Mutex;

use crate::host::{Host, Layout};
use crate::table_scan::TableScan;

const SAMPLE_ROWS_MAX: usize = 2048;
const SAMPLE_BYTES_MAX: usize = 1 << 20;
const TABLES_MAX: usize = 128;
/// A sample of a table that is being written serves for this long, unless the table's size changes.
const LIFETIME: Duration = Duration::from_secs(10);
const SIZE_CHANGE_MAX: f64 = 0.1;
/// What a table is taken to hold if this member has no part of it.
const UNSEEN_ROWS: f64 = 100_000.0;

#[derive(Default)]
pub struct Samples(Mutex<HashMap<TableId, Arc<Sample>>>);

pub struct Sample {
    /// In the whole table.
    pub rows: f64,
    /// With all the table's columns. `None` if there are no rows here.
    pub batch: Option<RecordBatch>,
    distinct: Vec<OnceLock<f64>>,
    table: Arc<Table>,
    version: CommitVersion,
    size_then: usize,
    taken: Instant,
}

impl Samples {
    pub fn of(&self, scan: &TableScan, host: &dyn Host, layout: &dyn Layout) -> Arc<Sample> {
        if let Some(known) = self.0.lock().get(&scan.table.id).filter(|known| known.serves(scan)) {
            return known.clone();
        }
        let sample = Arc::new(Sample::take(scan, host, layout));
        let mut known = self.0.lock();
        if known.len() >= TABLES_MAX {
            let oldest = known.iter().min_by_key(|(_, sample)| sample.taken).map(|(&table, _)| table);
            known.retain(|&table, _| Some(table) != oldest);
        }
        known.insert(scan.table.id, sample.clone());
        sample
    }
}

impl Sample {
    fn serves(&self, scan: &TableScan) -> bool {
        let change = scan.estimated_rows.abs_diff(self.size_then) as f64;
        // A size that comes from a few partitions says little about a small table.
        let is_recent = self.taken.elapsed() < LIFETIME && self.size_then > 0;
        (Arc::ptr_eq(&self.table, &scan.table) || self.table == scan.table)
            && change <= SIZE_CHANGE_MAX * self.size_then as f64
            && (self.version == scan.view.version || is_recent)
    }

    fn take(scan: &TableScan, host: &dyn Host, layout: &dyn Layout) -> Self {
        let table = &scan.table;
        let count = if table.placement == Placement::Replicated { 1 } else { layout.partition_count() };
        let is_here =
            |&at: &PartitionId| layout.readers(table, at).is_ok_and(|all| all.contains(&host.member_id()));
        let held = (0..count).map(PartitionId).filter(is_here);
        let copies: Vec<Vec<Visible>> =
            held.filter_map(|at| host.read(table.id, at, &scan.view).ok()).collect();
        let scale = f64::from(count) / copies.len() as f64;
        let live =
            |rows: &Visible| rows.live.as_ref().map_or(rows.segment.rows(), |live| live.count_set_bits());
        let segments: Vec<&Visible> = copies.iter().flatten().collect();
        let rows = match copies.is_empty() {
            true => UNSEEN_ROWS,
            false => segments.iter().copied().map(live).sum::<usize>() as f64 * scale,
        };
        let distinct = vec![OnceLock::new(); table.columns.len()];
        if let (&[affinity], false) = (table.affinity(), copies.is_empty()) {
            let runs = |copy: &Vec<Visible>| copy.iter().map(|rows| rows.segment.run_ends().len()).max();
            let runs = copies.iter().filter_map(runs).sum::<usize>() as f64 * scale;
            let _ = distinct[affinity].set(if table.affinity_is_unique() { rows } else { runs.min(rows) });
        }
        if let &[key] = table.key_columns() {
            let _ = distinct[key].set(rows);
        }
        let (batch, version, size_then) = (draw(table, &segments), scan.view.version, scan.estimated_rows);
        Self { rows, batch, distinct, table: table.clone(), version, size_then, taken: Instant::now() }
    }

    /// How many different values a column has in the whole table.
    pub fn distinct(&self, column: usize) -> f64 {
        let estimate = || distinct(self.batch.as_ref()?.column(column), self.rows);
        self.distinct[column].get_or_init(|| estimate().unwrap_or(self.rows)).max(1.0)
    }
}

/// Rows from evenly spaced stretches of the segments.
fn draw(table: &Table, segments: &[&Visible]) -> Option<RecordBatch> {
    let rows: usize = segments.iter().map(|rows| rows.segment.rows()).sum();
    let bytes: usize = segments.iter().map(|rows| rows.segment.memory_bytes()).sum();
    let wanted = rows.min(SAMPLE_ROWS_MAX).min(SAMPLE_BYTES_MAX / bytes.checked_div(rows)?.max(1));
    let (mut chosen, mut segment, mut start) = (Vec::new(), 0, 0);
    for number in 0..wanted {
        // A fixed step could fall in with a pattern in the rows.
        let offset =
            (number as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32) as usize % (rows / wanted);
        let row = number * rows / wanted + offset;
        while row >= start + segments[segment].segment.rows() {
            (start, segment) = (start + segments[segment].segment.rows(), segment + 1);
        }
        if segments[segment].live.as_ref().is_none_or(|live| live.value(row - start)) {
            chosen.push((segment, row - start));
        }
    }
    let values = |id| {
        let sources: Vec<&dyn Array> = segments.iter().map(|rows| rows.segment.column(id).as_ref()).collect();
        interleave(&sources, &chosen).ok()
    };
    let columns = table.columns.iter().map(|column| values(column.id)).collect::<Option<_>>()?;
    RecordBatch::try_new(table.schema(), columns).ok().filter(|batch| batch.num_rows() > 0)
}

/// Haas and Stokes' estimate: the more values were drawn just once, the more were never drawn.
fn distinct(values: &ArrayRef, rows: f64) -> Option<f64> {
    let mut hashes = vec![0; values.len()];
    create_hashes([values], &RandomState::default(), &mut hashes).ok()?;
    hashes.sort_unstable();
    let groups = || hashes.chunk_by(PartialEq::eq);
    let (drawn, seen) = (hashes.len() as f64, groups().count() as f64);
    let once = groups().filter(|group| group.len() == 1).count() as f64;
    Some((drawn * seen / (drawn - once + once * drawn / rows)).min(rows))
}
