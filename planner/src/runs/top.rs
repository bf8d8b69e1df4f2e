//! Drops, as each partition finishes, the rows that can no longer be among a sort's first few.
//!
//! All threads share one bound: the nth best value of the first sort key so far. A row that is worse
//! is dropped after one vector comparison. Ties stay, so the sort above still has the last word.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch, Scalar};
use arrow::buffer::BooleanBuffer;
use arrow::compute::kernels::cmp::{gt_eq, lt_eq};
use arrow::compute::{concat, filter, filter_record_batch, sort_limit};
use datafusion::common::Result;
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::sorts::sort::SortExec;
use parking_lot::Mutex;

use super::formula::truth;

#[derive(Clone, Debug)]
pub struct Top {
    key: PhysicalSortExpr,
    rows: usize,
}

/// What one run of a plan has seen.
#[derive(Debug, Default)]
pub struct Leaders(Mutex<Candidates>);

#[derive(Debug, Default)]
struct Candidates {
    values: Vec<ArrayRef>,
    count: usize,
    bound: Option<ArrayRef>,
}

impl Top {
    pub fn of(sort: &SortExec) -> Option<Self> {
        let key = sort.expr().first().clone();
        sort.fetch().filter(|&rows| rows > 0 && !is_volatile(&key.expr)).map(|rows| Self { key, rows })
    }

    pub fn narrow(&self, mut batch: RecordBatch, leaders: &Leaders) -> Result<RecordBatch> {
        let mut values = self.key.expr.evaluate(&batch)?.into_array(batch.num_rows())?;
        let bound = leaders.0.lock().bound.clone();
        if let Some(bound) = bound {
            let contenders = self.contenders(&values, bound)?;
            if contenders.true_count() == 0 {
                return Ok(batch.slice(0, 0));
            }
            (values, batch) = (filter(&values, &contenders)?, filter_record_batch(&batch, &contenders)?);
        }
        let mut candidates = leaders.0.lock();
        candidates.count += values.len();
        candidates.values.push(values);
        // Sorting only once their number has doubled keeps the work linear.
        if candidates.count / 2 >= self.rows {
            let all = concat(&candidates.values.iter().map(AsRef::as_ref).collect::<Vec<_>>())?;
            let best = sort_limit(&all, Some(self.key.options), Some(self.rows))?;
            *candidates = Candidates {
                bound: Some(best.slice(self.rows - 1, 1)),
                values: vec![best],
                count: self.rows,
            };
        }
        Ok(batch)
    }

    /// The values that sort no later than `bound`.
    fn contenders(&self, values: &ArrayRef, bound: ArrayRef) -> Result<BooleanArray> {
        let options = self.key.options;
        if bound.is_null(0) && !options.nulls_first {
            return Ok(BooleanArray::new(BooleanBuffer::new_set(values.len()), None));
        }
        let reaches = if options.descending { gt_eq } else { lt_eq };
        let reaching = truth(&(Arc::new(reaches(values, &Scalar::new(bound))?) as ArrayRef));
        Ok(BooleanArray::new(
            match values.nulls().filter(|_| options.nulls_first) {
                Some(present) => &reaching | &!present.inner(),
                None => reaching,
            },
            None,
        ))
    }
}
