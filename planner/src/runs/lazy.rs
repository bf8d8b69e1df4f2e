//! A column of a piece whose rows have been chosen but not yet copied.
//!
//! Filters and joins only narrow the choice. So a column is copied at most once, when it is first
//! read, and a row that a later step drops is never fetched from memory.

use std::sync::{Arc, OnceLock};

use arrow::array::ArrayRef;
use arrow::buffer::BooleanBuffer;
use datafusion::common::Result;

use super::piece::{NONE, pick};
use crate::compress::compress;

#[derive(Clone)]
pub struct Lazy {
    source: ArrayRef,
    choice: Option<Arc<Choice>>,
    copy: OnceLock<ArrayRef>,
}

/// Rows of an array.
pub struct Choice {
    mask: Option<BooleanBuffer>,
    /// `NONE` stands for a NULL.
    rows: OnceLock<Vec<u32>>,
}

impl Choice {
    pub fn of_mask(mask: &BooleanBuffer) -> Arc<Self> {
        Arc::new(Self { mask: Some(mask.clone()), rows: OnceLock::new() })
    }

    pub fn of_rows(rows: Vec<u32>) -> Arc<Self> {
        Arc::new(Self { mask: None, rows: rows.into() })
    }

    pub fn rows(&self) -> &[u32] {
        self.rows.get_or_init(|| {
            let mut rows = Vec::with_capacity(self.mask.as_ref().map_or(0, BooleanBuffer::count_set_bits));
            self.mask.iter().for_each(|mask| rows.extend(mask.set_indices_u32()));
            rows
        })
    }

    /// Those of its rows that `next` chooses.
    fn then(&self, next: &Self) -> Arc<Self> {
        let rows = self.rows();
        Self::of_rows(next.rows().iter().map(|&at| rows.get(at as usize).copied().unwrap_or(NONE)).collect())
    }
}

impl From<ArrayRef> for Lazy {
    fn from(source: ArrayRef) -> Self {
        Self { source, choice: None, copy: OnceLock::new() }
    }
}

impl Lazy {
    pub fn chosen(source: ArrayRef, choice: &Arc<Choice>) -> Self {
        Self { choice: Some(choice.clone()), ..source.into() }
    }

    pub fn values(&self) -> Result<ArrayRef> {
        let Some(choice) = self.choice.as_ref().filter(|_| self.copy.get().is_none()) else {
            return Ok(self.copy.get().unwrap_or(&self.source).clone());
        };
        let mut values = self.source.clone();
        match &choice.mask {
            Some(mask) => compress([&mut values], mask)?,
            None => values = pick(&values, choice.rows())?,
        }
        Ok(self.copy.get_or_init(|| values).clone())
    }
}

/// Those rows of `columns` that `choice` names. Columns that shared a choice go on sharing one.
pub fn choose(columns: &[Option<Lazy>], choice: &Arc<Choice>) -> Vec<Option<Lazy>> {
    let mut combined: Vec<(Arc<Choice>, Arc<Choice>)> = Vec::new();
    let mut narrow = |column: &Lazy| match (column.copy.get(), &column.choice) {
        (None, Some(earlier)) => {
            let known =
                combined.iter().position(|(from, _)| Arc::ptr_eq(from, earlier)).unwrap_or_else(|| {
                    combined.push((earlier.clone(), earlier.then(choice)));
                    combined.len() - 1
                });
            Lazy::chosen(column.source.clone(), &combined[known].1)
        }
        (copy, _) => Lazy::chosen(copy.unwrap_or(&column.source).clone(), choice),
    };
    columns.iter().map(|column| column.as_ref().map(&mut narrow)).collect()
}
