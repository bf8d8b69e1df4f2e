//! Reads one partition's segments as runs, copying no row.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, new_empty_array};
use arrow::compute::interleave;
use arrow::datatypes::{DataType, Schema};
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
