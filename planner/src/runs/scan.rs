//! Reads one partition's segments as runs, copying no row.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, new_empty_array};
use arrow::compute::interleave;
use arrow::datatypes::Schema;
use async_trait::async_trait;
use datafusion::common::Result;
use kindred_catalog::keys::has_one_spelling;
use kindred_catalog::{ColumnId, Placement};
use kindred_storage::{Segment, Visible};

use super::keys::Merged;
use super::narrow::Narrowing;
use super::piece::{Columns, Piece, Pieces, RunList, Runs, piece_ranges};
use super::{Operator, Request};
use crate::explain::{counted, quoted};
use crate::kernels::ranges;
use crate::leaf::Expr;
use crate::semantics::to_engine_error;
use crate::table_scan::TableScan;

#[derive(Debug)]
pub struct Scan(pub TableScan, pub Option<Narrowing>);

#[async_trait]
impl Operator for Scan {
    async fn read(self: Arc<Self>, request: Request<'_>) -> Result<Runs> {
        let TableScan { table, columns, view, .. } = &self.0;
        let mut segments = request.host.read(table.id, request.partition, view).map_err(to_engine_error)?;
        if let Some(narrowing) = &self.1 {
            segments = narrowing.apply(segments).map_err(to_engine_error)?;
        }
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
        segments.sort_by_key(|rows| std::cmp::Reverse(rows.segment.rows()));
        let Merged { keys, numbers } = self.merge_keys(&segments)?;
        let key_count = keys[0].len();
        if table.affinity_is_unique() && !segments.is_empty() {
            return one_row_per_key(&segments, &numbers, &ids, keys);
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
            let mut run = 0;
            pieces(segment, ids.clone(), move |segment, rows| {
                runs_within(segment, numbers.as_deref(), rows, &mut run)
            })
        });
        Ok(Runs { keys, key_count, per_key, pieces: Some(Box::new(pieces)) })
    }

    fn inputs(&self) -> Vec<&Arc<dyn Operator>> {
        Vec::new()
    }

    fn narrowed(&self, condition: &Expr, schema: &Schema) -> Option<Arc<dyn Operator>> {
        Some(Arc::new(Self(self.0.clone(), Some(Narrowing::best(&self.0, condition, schema)?))))
    }

    fn describe(&self) -> Option<String> {
        let TableScan { table, partitions, .. } = &self.0;
        let name = match self.1.as_ref().and_then(|narrowing| narrowing.index.as_ref()) {
            Some(index) => format!("{} by index {}", quoted(&table.name), quoted(index)),
            None => quoted(&table.name),
        };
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
    fn merge_keys(&self, segments: &[Visible]) -> Result<Merged> {
        let Some((first, rest)) = segments.split_first() else {
            let table = &self.0.table;
            let empty =
                table.affinity().iter().map(|&part| new_empty_array(&table.columns[part].sql_type.arrow()));
            return Ok(Merged { keys: empty.collect(), numbers: Vec::new() });
        };
        let mut merged = Merged::new(first.segment.run_keys());
        rest.iter().try_for_each(|rows| merged.add(rows.segment.run_keys()))?;
        Ok(merged)
    }
}

fn pieces(
    Visible { segment, live }: Visible,
    ids: Vec<Option<ColumnId>>,
    mut runs: impl FnMut(&Segment, Range<usize>) -> RunList + Send + 'static,
) -> Pieces {
    Box::new(piece_ranges(segment.rows()).map(move |rows| {
        let slice = |id| segment.column(id).slice(rows.start, rows.len());
        let columns = ids.iter().map(|id| id.map(slice).map(Into::into)).collect();
        let piece = Piece { runs: runs(&segment, rows.clone()), columns };
        match &live {
            Some(live) => Ok(piece.retain_rows(&live.slice(rows.start, rows.len()))),
            None => Ok(piece),
        }
    }))
}

/// The runs of a segment, cut to `rows`. `first` is the run that the rows before them ended in or with.
fn runs_within(segment: &Segment, numbers: Option<&[u32]>, rows: Range<usize>, first: &mut usize) -> RunList {
    let (start, end, all_ends) = (rows.start as u32, rows.end as u32, segment.run_ends());
    // The ends are not in the cache, so reading on is quicker than a binary search.
    let before = |from: usize, row: u32| from + all_ends[from..].iter().take_while(|&&end| end < row).count();
    *first = before(*first, start + 1);
    let runs = *first..before(*first, end) + 1;
    *first = runs.end - 1;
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
    segments: &[Visible],
    numbers: &[Option<Vec<u32>>],
    ids: &[Option<ColumnId>],
    keys: Vec<ArrayRef>,
) -> Result<Runs> {
    let key_count = keys[0].len();
    if let [Visible { segment, live: None }] = segments {
        let per_key = ids.iter().map(|id| id.map(|id| segment.column(id).clone())).collect();
        return Ok(Runs { keys, key_count, per_key, pieces: None });
    }
    // A run holds the versions of one row, of which the reader sees at most one.
    let mut sources = vec![None; key_count];
    for (source, (Visible { segment, live }, numbers)) in segments.iter().zip(numbers).enumerate() {
        for (run, mut rows) in ranges(segment.run_ends()).enumerate() {
            if let Some(row) = rows.rfind(|&row| live.as_ref().is_none_or(|live| live.value(row))) {
                sources[numbers.as_ref().map_or(run, |numbers| numbers[run] as usize)] = Some((source, row));
            }
        }
    }
    let runs = Runs { keys, key_count, per_key: Vec::new(), pieces: None };
    let runs = runs.retain_keys(&sources.iter().map(Option::is_some).collect())?;
    let sources: Vec<_> = sources.into_iter().flatten().collect();
    let merged = |id: ColumnId| -> Result<ArrayRef> {
        let columns: Vec<&dyn Array> = segments.iter().map(|rows| rows.segment.column(id).as_ref()).collect();
        Ok(interleave(&columns, &sources)?)
    };
    Ok(Runs { per_key: ids.iter().map(|id| id.map(merged).transpose()).collect::<Result<_>>()?, ..runs })
}
