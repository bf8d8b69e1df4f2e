//! The rows of one partition, as they pass between run operators.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, UInt32Array};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::take;
use datafusion::common::{Result, internal_datafusion_err};

use super::lazy::{Choice, Lazy, choose};
use crate::compress::compress;
use crate::interrupt::breathe;

/// Enough rows to spread the cost of a call, and few enough that results stay in the L2 cache.
pub const PIECE_ROWS: usize = 16_384;

/// Stands for no key or row in a list of numbers.
pub const NONE: u32 = u32::MAX;

/// Columns by position. One that is absent is either not wanted, or held in the other form.
pub type Columns = Vec<Option<ArrayRef>>;

/// Each step does a bounded amount of work, and so may yield an empty piece.
pub type Pieces = Box<dyn Iterator<Item = Result<Piece>> + Send>;

pub struct Runs {
    /// One array for each part of the affinity; none if the reader did not ask for keys.
    pub keys: Vec<ArrayRef>,
    pub key_count: usize,
    /// The columns that have one value for each key.
    pub per_key: Columns,
    /// The other columns. `None` means that each key has exactly one row, all of it in `per_key`.
    pub pieces: Option<Pieces>,
}

pub struct Piece {
    pub runs: RunList,
    pub columns: Vec<Option<Lazy>>,
}

#[derive(Clone, Default)]
pub struct RunList {
    pub keys: Vec<u32>,
    pub ends: Vec<u32>,
}

impl Runs {
    /// The pieces, also where there is one row for each key.
    pub fn take_pieces(&mut self) -> Pieces {
        let width = self.per_key.len();
        self.pieces.take().unwrap_or_else(|| {
            Box::new(piece_ranges(self.key_count).map(move |keys| {
                let runs = RunList::single_rows((keys.start as u32..keys.end as u32).collect());
                Ok(Piece { runs, columns: vec![None; width] })
            }))
        })
    }

    /// Keeps the rows of the keys in `mask`.
    pub fn retain_keys(mut self, mask: &BooleanBuffer) -> Result<Self> {
        let key_count = mask.count_set_bits();
        if key_count == self.key_count {
            return Ok(self);
        }
        compress(self.keys.iter_mut().chain(self.per_key.iter_mut().flatten()), mask)?;
        let mut numbers = vec![NONE; self.key_count];
        mask.set_indices().zip(0..).for_each(|(key, number)| numbers[key] = number);
        Ok(Self { key_count, pieces: self.pieces.map(|pieces| renumber(pieces, numbers)), ..self })
    }

    /// Which keys have a row.
    pub async fn live_keys(&mut self) -> Result<Vec<bool>> {
        let mut live = vec![self.pieces.is_none(); self.key_count];
        for piece in self.pieces.take().into_iter().flatten() {
            piece?.runs.keys.iter().for_each(|&key| live[key as usize] = true);
            breathe().await;
        }
        Ok(live)
    }
}

/// Gives each key its new number, and drops the rows of those that have none.
pub fn renumber(pieces: Pieces, numbers: Vec<u32>) -> Pieces {
    Box::new(pieces.map(move |piece| {
        let mut piece = piece?;
        piece.runs.keys.iter_mut().for_each(|key| *key = numbers[*key as usize]);
        if !piece.runs.keys.contains(&NONE) {
            return Ok(piece);
        }
        let RunList { keys, ends } = &piece.runs;
        let (mut runs, mut rows) = (RunList::default(), Vec::new());
        for run in BooleanBuffer::collect_bool(keys.len(), |run| keys[run] != NONE).set_indices() {
            rows.extend(run.checked_sub(1).map_or(0, |before| ends[before])..ends[run]);
            runs.push(keys[run], rows.len() as u32);
        }
        Ok(Piece { runs, columns: choose(&piece.columns, &Choice::of_rows(rows)) })
    }))
}

pub fn piece_ranges(rows: usize) -> impl Iterator<Item = Range<usize>> {
    (0..rows).step_by(PIECE_ROWS).map(move |start| start..rows.min(start + PIECE_ROWS))
}

impl Piece {
    pub fn rows(&self) -> usize {
        self.runs.rows()
    }

    /// A column with one value for each row, in whichever form it is held.
    pub fn column(&self, position: usize, per_key: &Columns) -> Result<ArrayRef> {
        match (&self.columns[position], &per_key[position]) {
            (Some(column), _) => column.values(),
            (None, Some(column)) if self.runs.keys.len() == self.rows() => pick(column, &self.runs.keys),
            (None, Some(column)) => pick(column, &self.runs.per_row(&self.runs.keys)),
            (None, None) => Err(internal_datafusion_err!("column {position} was not read")),
        }
    }

    pub fn retain_rows(self, mask: &BooleanBuffer) -> Self {
        if mask.count_set_bits() == self.rows() {
            return self;
        }
        let runs = self.runs.cut_at(self.runs.ends_within(mask));
        Self { runs, columns: choose(&self.columns, &Choice::of_mask(mask)) }
    }

    /// The given rows, which ascend and may repeat.
    pub fn picked(&self, rows: Vec<u32>) -> Self {
        let mut taken = 0;
        let end_within = |&end: &u32| {
            taken += rows[taken..].iter().take_while(|&&row| row < end).count();
            taken as u32
        };
        let runs = self.runs.cut_at(self.runs.ends.iter().map(end_within).collect());
        Self { runs, columns: choose(&self.columns, &Choice::of_rows(rows)) }
    }
}

impl RunList {
    pub fn single_rows(keys: Vec<u32>) -> Self {
        Self { ends: (1..=keys.len() as u32).collect(), keys }
    }

    pub fn rows(&self) -> usize {
        self.ends.last().map_or(0, |&end| end as usize)
    }

    /// Adds a run that ends at `end`, unless it would be empty.
    pub fn push(&mut self, key: u32, end: u32) {
        if end as usize > self.rows() {
            self.keys.push(key);
            self.ends.push(end);
        }
    }

    /// The same runs with new ends, less those that are then empty. No branch depends on which.
    fn cut_at(&self, mut ends: Vec<u32>) -> Self {
        let (mut keys, mut count, mut last_end) = (self.keys.clone(), 0, 0);
        for run in 0..keys.len() {
            let end = ends[run];
            (keys[count], ends[count]) = (keys[run], end);
            count += usize::from(end > std::mem::replace(&mut last_end, end));
        }
        keys.truncate(count);
        ends.truncate(count);
        Self { keys, ends }
    }

    /// Repeats each run's value for each of its rows.
    pub fn per_row<T: Copy>(&self, per_run: &[T]) -> Vec<T> {
        let mut values = Vec::with_capacity(self.rows());
        per_run.iter().zip(&self.ends).for_each(|(&value, &end)| values.resize(end as usize, value));
        values
    }

    /// Where each run would end if only the rows in `mask` remained.
    pub fn ends_within(&self, mask: &BooleanBuffer) -> Vec<u32> {
        let mut words = mask.bit_chunks().iter_padded();
        let (mut word, mut word_start, mut before) = (words.next().unwrap_or(0), 0, 0);
        let end_within = |&end: &u32| {
            while end - word_start >= u64::BITS {
                before += word.count_ones();
                (word, word_start) = (words.next().unwrap_or(0), word_start + u64::BITS);
            }
            before + (word & ((1 << (end - word_start)) - 1)).count_ones()
        };
        self.ends.iter().map(end_within).collect()
    }
}

/// The values at `rows`, with NULL for `NONE`. Consecutive rows are not copied.
pub fn pick(column: &ArrayRef, rows: &[u32]) -> Result<ArrayRef> {
    let first = rows.first().map_or(0, |&first| first);
    let (mut scattered, mut missing) = (false, false);
    for (step, &row) in rows.iter().enumerate() {
        scattered |= row != first.wrapping_add(step as u32);
        missing |= row == NONE;
    }
    if !scattered && !missing {
        return Ok(column.slice(first as usize, rows.len()));
    }
    if column.is_empty() {
        return Ok(arrow::array::new_null_array(column.data_type(), rows.len()));
    }
    let nulls = missing.then(|| NullBuffer::from_iter(rows.iter().map(|&row| row != NONE)));
    let rows = rows.iter().map(|&row| if row == NONE { 0 } else { row }).collect();
    Ok(take(column, &UInt32Array::new(rows, nulls), None)?)
}

pub fn pick_all(columns: &Columns, rows: &[u32]) -> Result<Columns> {
    columns.iter().map(|column| column.as_ref().map(|column| pick(column, rows)).transpose()).collect()
}
