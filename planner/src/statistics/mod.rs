//! Guesses how many rows each step gives. A wrong guess can only make a query slower.
//!
//! A filter on a table is tried on a sample of its rows, so patterns, ranges and conditions that
//! depend on each other need no rules of their own. Joins and groups go by counts of distinct values.

mod sample;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use datafusion::common::JoinType;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, InListExpr, Literal};
use datafusion::physical_expr::split_conjunction;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::unnest::UnnestExec;
use datafusion::physical_plan::{StatisticsArgs, StatisticsContext};

pub use self::sample::{Sample, Samples};
use crate::expressions::{columns_read, truth};
use crate::leaf::{Expr, Plan};

/// The share of rows that meet a condition of which nothing is known.
pub const KEPT_SHARE: f64 = 0.3;
/// What a source of which nothing is known is taken to give.
const UNKNOWN_ROWS: f64 = 100.0;
const ITEMS_PER_LIST: f64 = 10.0;

#[derive(Clone, Debug)]
pub struct Estimate {
    pub rows: f64,
    pub columns: Vec<Values>,
    /// Some of the rows themselves, for as long as they have only been filtered.
    sample: Option<RecordBatch>,
}

/// What is known of a column.
#[derive(Clone, Copy, Debug)]
pub struct Values {
    /// How many it draws from. A filter on another column leaves that as it is.
    pub distinct: f64,
    /// The rows of the table that it comes from.
    pub source_rows: f64,
}

impl Values {
    pub fn unique(rows: f64) -> Self {
        Self { distinct: rows, source_rows: rows }
    }
}

impl Estimate {
    pub fn new(rows: f64, columns: Vec<Values>) -> Self {
        Self { rows: rows.clamp(1.0, f64::from(f32::MAX)), columns, sample: None }
    }

    pub fn of_scan(sample: &Sample, columns: &[usize]) -> Self {
        let values =
            |&column: &usize| Values { distinct: sample.distinct(column), source_rows: sample.rows.max(1.0) };
        let batch = sample.batch.as_ref().and_then(|batch| batch.project(columns).ok());
        Self { sample: batch, ..Self::new(sample.rows, columns.iter().map(values).collect()) }
    }

    /// For any step but a scan, a join or an aggregate. `may_try` says if its expressions can be run now.
    pub fn of_step(step: &Plan, inputs: &[&Self], may_try: bool) -> Self {
        let rows = match inputs {
            [input] if let Some(filter) = step.downcast_ref::<FilterExec>() => {
                return input.filtered(filter.predicate(), may_try);
            }
            [input] if let Some(projection) = step.downcast_ref::<ProjectionExec>() => {
                return Self::new(
                    input.rows,
                    projection.expr().iter().map(|output| input.values(&output.expr)).collect(),
                );
            }
            [input] if step.is::<UnnestExec>() => input.rows * ITEMS_PER_LIST,
            [] => {
                let known = StatisticsContext::new().compute(step.as_ref(), &StatisticsArgs::new()).ok();
                known
                    .and_then(|known| known.num_rows.get_value().copied())
                    .map_or(UNKNOWN_ROWS, |rows| rows as f64)
            }
            _ => inputs.iter().map(|input| input.rows).sum(),
        };
        let rows = step.fetch().map_or(rows, |fetch| rows.min(fetch as f64)).max(1.0);
        let values = |column: usize| {
            let known = inputs.iter().filter_map(|input| input.columns.get(column));
            let widest = known.max_by(|a, b| a.distinct.total_cmp(&b.distinct)).copied();
            widest.filter(|_| inputs.len() == 1 || step.is::<UnionExec>()).unwrap_or(Values::unique(rows))
        };
        Self::new(rows, (0..step.schema().fields().len()).map(values).collect())
    }

    pub fn values(&self, expr: &Expr) -> Values {
        values_of(expr, &self.columns)
    }

    /// How many different rows `exprs` give.
    pub fn groups(&self, exprs: &[Expr]) -> f64 {
        let mut values: Vec<Values> = exprs.iter().map(|expr| self.values(expr)).collect();
        values.sort_by(|a, b| a.source_rows.total_cmp(&b.source_rows));
        let of_one_table = |values: &[Values]| combinations(values.iter().copied());
        values
            .chunk_by(|a, b| a.source_rows == b.source_rows)
            .map(of_one_table)
            .product::<f64>()
            .min(self.rows)
    }

    /// After grouping by `exprs`, with `width` columns in all.
    pub fn grouped(&self, exprs: &[Expr], width: usize) -> Self {
        let rows = self.groups(exprs);
        let values = |column: usize| exprs.get(column).map_or(Values::unique(rows), |expr| self.values(expr));
        Self::new(rows, (0..width).map(values).collect())
    }

    pub fn selected(&self, columns: &[usize]) -> Self {
        Self::new(self.rows, columns.iter().map(|&column| self.columns[column]).collect())
    }

    fn filtered(&self, condition: &Expr, may_try: bool) -> Self {
        let (mut kept, mut guessed_rows) = (self.clone(), self.rows);
        kept.sample = kept.sample.filter(|_| may_try);
        for term in split_conjunction(condition) {
            let tried = kept.sample.take().and_then(|sample| {
                let passed = truth(&term.evaluate(&sample).ok()?.into_array(sample.num_rows()).ok()?);
                Some((
                    filter_record_batch(&sample, &BooleanArray::new(passed, None)).ok()?,
                    sample.num_rows() as f64,
                ))
            });
            let guess = self.guessed_share(term);
            guessed_rows *= guess;
            let share = match &tried {
                Some((passed, tried)) if passed.num_rows() > 0 => passed.num_rows() as f64 / tried,
                Some((_, tried)) => guess.min(0.5 / tried),
                None => guess,
            };
            if let [column] = columns_read([term])[..] {
                let distinct = &mut kept.columns[column].distinct;
                *distinct = (*distinct * share).max(1.0);
            }
            kept.rows = (kept.rows * share).max(1.0);
            kept.sample = tried.map(|(passed, _)| passed).filter(|passed| passed.num_rows() > 0);
        }
        // A rare value that happens to be in the sample is still rare.
        if kept.sample.as_ref().is_some_and(|sample| sample.num_rows() == 1) {
            kept.rows = kept.rows.min(guessed_rows).max(1.0);
        }
        kept
    }

    fn guessed_share(&self, term: &Expr) -> f64 {
        if let Some(list) = term.downcast_ref::<InListExpr>().filter(|list| !list.negated()) {
            return (list.list().len() as f64 / self.values(list.expr()).distinct).min(1.0);
        }
        match term.downcast_ref::<BinaryExpr>() {
            Some(test)
                if *test.op() == Operator::Eq
                    && (test.left().is::<Literal>() || test.right().is::<Literal>()) =>
            {
                1.0 / self.values(term).distinct
            }
            _ => KEPT_SHARE,
        }
    }
}

/// An expression has as many values as the most varied column that it reads.
pub fn values_of(expr: &Expr, columns: &[Values]) -> Values {
    let read = columns_read([expr]).into_iter().map(|column| columns[column]);
    read.max_by(|a, b| a.distinct.total_cmp(&b.distinct)).unwrap_or(Values::unique(1.0))
}

/// Columns have no more combinations than the largest of their tables has rows.
fn combinations(values: impl Iterator<Item = Values>) -> f64 {
    let (product, rows) = values.fold((1.0, 1.0), |(product, rows), values| {
        (product * values.distinct, values.source_rows.max(rows))
    });
    f64::min(product, rows)
}

/// The rows of a join whose sides have `rows`, and are equal in each pair of `keys`.
/// Its other conditions keep `share` of the pairs. An outer, semi or anti join keeps the first side.
pub fn joined_rows(kind: JoinType, rows: [f64; 2], keys: &[[Values; 2]], share: f64) -> f64 {
    let domains = [0, 1].map(|side| combinations(keys.iter().map(|pair| pair[side])));
    let present = [0, 1].map(|side| domains[side].min(rows[side]));
    // The rows that a filter has left of a calendar most likely lie within the days that have sales.
    let mut domain = domains[0].min(domains[1]);
    if keys.len() == 1 {
        domain = domain.max(present[0]).max(present[1]);
    }
    let pairs = rows[0] * rows[1] / domain * share;
    let matched = (present[1] / domain).min(1.0) * share.sqrt();
    let rows = match kind {
        JoinType::Inner => pairs,
        JoinType::LeftSemi => rows[0] * matched,
        JoinType::LeftAnti => rows[0] * (1.0 - matched).max(KEPT_SHARE),
        JoinType::LeftMark => rows[0],
        JoinType::Full => pairs.max(rows[0]).max(rows[1]),
        _ => pairs.max(rows[0]),
    };
    rows.clamp(1.0, f64::from(f32::MAX))
}
