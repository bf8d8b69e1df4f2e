//! Reads one partition's segments as runs, copying no row.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, new_empty_array};
use arrow::compute::interleave;
use arrow::datatypes::DataType;
use async_trait::async_trait;
use datafusion::common::Result;
use kindred_catalog::{ColumnId, Placement};
use kindred_storage::Segment;

use super::keys::Merged;
use super::piece::{Columns, Piece, Pieces, RunList, Runs, piece_ranges};
use super::{Operator, Request};
use crate::explain::{counted, quoted};
use crate::semantics::to_engine_error;
use crate::table_scan::TableScan;

#[derive(Debug)]
pub struct Scan(pub TableScan);

#[async_trait]
impl Operator for Scan {
    async fn read(self: Arc<Self>, request: Request<'_>) -> Result<Runs> {
        let TableScan { table, columns, view, .. } = &self.0;
        let mut segments = request.host.read(table.id, request.partition, view).map_err(to_engine_error)?;
        let mut ids: Vec<Option<ColumnId>> = columns
            .iter()
            .zip(request.columns)
            .map(|(&at, wanted)| wanted.then(|| table.columns[at].id))
            .collect();
        let mut per_key: Columns = vec![None; ids.len()];
        if !request.keyed || table.affinity().is_empty() {
            let pieces = segments.into_iter().flat_map(move |segment| {
                pieces(segment, ids.clone(), |_, rows| RunList {
                    keys: vec![0],
                    ends: vec![rows.len() as u32],
                })
            });
            return Ok(Runs { keys: Vec::new(), key_count: 1, per_key, pieces: Some(Box::new(pieces)) });
        }

        // The largest segment most often has every key already, and then nothing is rebuilt.
        segments.sort_by_key(|segment| std::cmp::Reverse(segment.rows()));
        let Merged { keys, numbers } = self.merge_keys(&segments)?;
        let key_count = keys[0].len();
        if table.affinity_is_unique() && !segments.is_empty() {
            let per_key = one_row_per_key(&segments, &numbers, &ids, key_count)?;
            return Ok(Runs { keys, key_count, per_key, pieces: None });
        }
        for (position, column) in columns.iter().enumerate() {
            if let Some(part) = table.affinity().iter().position(|part| part == column)
                && has_one_spelling(keys[part].data_type())
                && ids[position].take().is_some()
            {
                per_key[position] = Some(keys[part].clone());
            }
        }
        let pieces = segments.into_iter().zip(numbers).flat_map(move |(segment, numbers)| {
            pieces(segment, ids.clone(), move |segment, rows| runs_within(segment, numbers.as_deref(), rows))
        });
        Ok(Runs { keys, key_count, per_key, pieces: Some(Box::new(pieces)) })
    }

    fn inputs(&self) -> Vec<&Arc<dyn Operator>> {
        Vec::new()
    }

    fn describe(&self) -> Option<String> {
        let TableScan { table, partitions, .. } = &self.0;
        let name = quoted(&table.name);
        let partitions = counted(partitions.len(), "partition");
        Some(match &table.placement {
            Placement::Replicated => format!("Scan {name}: the local copy of a replicated table"),
            Placement::Spread => format!("Scan {name}: {partitions}, spread evenly"),
            Placement::Affinity(columns) => {
                let columns: Vec<_> =
                    columns.iter().map(|&column| quoted(&table.columns[column].name)).collect();
                format!("Scan {name}: {partitions}, placed by {}", columns.join(", "))
            }
        })
    }
}

impl Scan {
    fn merge_keys(&self, segments: &[Arc<Segment>]) -> Result<Merged> {
        let Some((first, rest)) = segments.split_first() else {
            let table = &self.0.table;
            let empty =
                table.affinity().iter().map(|&part| new_empty_array(&table.columns[part].sql_type.arrow()));
            return Ok(Merged { keys: empty.collect(), numbers: Vec::new() });
        };
        let mut merged = Merged::new(first.run_keys());
        rest.iter().try_for_each(|segment| merged.add(segment.run_keys()))?;
        Ok(merged)
    }
}

/// Whether equal values are identical. Rows of one run may differ as 0 and -0, or 1.0 and 1.00.
fn has_one_spelling(data_type: &DataType) -> bool {
    !data_type.is_floating() && *data_type != DataType::LargeBinary
}

fn pieces(
    segment: Arc<Segment>,
    ids: Vec<Option<ColumnId>>,
    runs: impl Fn(&Segment, Range<usize>) -> RunList + Send + 'static,
) -> Pieces {
    Box::new(piece_ranges(segment.rows()).map(move |rows| {
        let slice = |id| segment.column(id).slice(rows.start, rows.len());
        let columns = ids.iter().map(|id| id.map(slice)).collect();
        Ok(Piece { runs: runs(&segment, rows), columns })
    }))
}

/// The runs of a segment, cut to `rows`.
fn runs_within(segment: &Segment, numbers: Option<&[u32]>, rows: Range<usize>) -> RunList {
    let (start, end) = (rows.start as u32, rows.end as u32);
    let all_ends = segment.run_ends();
    let first = all_ends.partition_point(|&run_end| run_end <= start);
    // No piece has more runs than rows.
    let candidates = &all_ends[first..all_ends.len().min(first + rows.len())];
    let runs = first..first + candidates.partition_point(|&run_end| run_end < end) + 1;
    let mut ends: Vec<u32> = all_ends[runs.clone()].iter().map(|&run_end| run_end - start).collect();
    ends[runs.len() - 1] = end - start;
    RunList {
        ends,
        keys: match numbers {
            Some(numbers) => numbers[runs].to_vec(),
            None => (runs.start as u32..runs.end as u32).collect(),
        },
    }
}

/// The columns in key order, for a table whose rows each have a key of their own.
fn one_row_per_key(
    segments: &[Arc<Segment>],
    numbers: &[Option<Vec<u32>>],
    ids: &[Option<ColumnId>],
    key_count: usize,
) -> Result<Columns> {
    if let [segment] = segments {
        return Ok(ids.iter().map(|id| id.map(|id| segment.column(id).clone())).collect());
    }
    let mut sources = vec![(0, 0); key_count];
    for (source, (segment, numbers)) in segments.iter().zip(numbers).enumerate() {
        for row in 0..segment.rows() {
            sources[numbers.as_ref().map_or(row, |numbers| numbers[row] as usize)] = (source, row);
        }
    }
    let merged = |id: ColumnId| -> Result<ArrayRef> {
        let columns: Vec<&dyn Array> = segments.iter().map(|segment| segment.column(id).as_ref()).collect();
        Ok(interleave(&columns, &sources)?)
    };
    ids.iter().map(|id| id.map(merged).transpose()).collect()
}
