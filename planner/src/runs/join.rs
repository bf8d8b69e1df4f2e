//! Joins two inputs on their affinity, by merging their keys.
//!
//! Where one side has a single row for each key, as `buyer` has, its columns join the other
//! side as per-key columns and no row is touched. Only many-to-many joins copy rows.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, new_empty_array, new_null_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::concat;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::common::Result;

use super::keys::matches;
use super::lazy::{Choice, Lazy, choose};
use super::piece::{Columns, NONE, PIECE_ROWS, Piece, Pieces, RunList, Runs, pick_all, renumber};
use super::{Operator, Request};
use crate::interrupt::breathe;

/// What becomes of the rows of the first side.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Inner,
    /// Those without a match stay, padded with NULLs.
    Outer,
    Semi,
    Anti,
}

#[derive(Debug)]
pub struct Join {
    pub kind: Kind,
    pub sides: [Arc<dyn Operator>; 2],
    pub schemas: [SchemaRef; 2],
    /// Whether the output has the second side's columns first.
    pub is_flipped: bool,
    pub nulls_match: bool,
    /// Its kind and condition, in words.
    pub title: String,
}

#[async_trait]
impl Operator for Join {
    async fn read(self: Arc<Self>, request: Request<'_>) -> Result<Runs> {
        let widths = self.schemas.each_ref().map(|schema| schema.fields().len());
        let nothing = vec![false; widths[1]];
        let wanted = match (self.kind, self.is_flipped) {
            (Kind::Semi | Kind::Anti, _) => (request.columns, nothing.as_slice()),
            (_, false) => request.columns.split_at(widths[0]),
            (_, true) => (&request.columns[widths[1]..], &request.columns[..widths[1]]),
        };
        let first = self.sides[0].clone().read(request.keyed(wanted.0)).await?;
        let mut second = self.sides[1].clone().read(request.keyed(wanted.1)).await?;
        let order = Order { is_flipped: self.is_flipped };
        let keeps_unmatched = self.kind == Kind::Outer;

        if let Kind::Semi | Kind::Anti = self.kind {
            let live = second.live_keys().await?;
            let numbers = matches(&first.keys, &second.keys, self.nulls_match)?;
            let stays =
                |&number: &u32| (number != NONE && live[number as usize]) == (self.kind == Kind::Semi);
            first.retain_keys(&numbers.iter().map(stays).collect())
        } else if second.pieces.is_none() {
            self.attach(first, second, order, keeps_unmatched)
        } else if first.pieces.is_some() {
            let numbers = matches(&first.keys, &second.keys, self.nulls_match)?;
            let table = Table::collect(second, &self.schemas[1], wanted.1).await?;
            Ok(multiply(first, table, numbers, order, keeps_unmatched))
        } else if keeps_unmatched {
            self.pad(first, second, wanted.1, order)
        } else {
            self.attach(second, first, Order { is_flipped: !self.is_flipped }, false)
        }
    }

    fn inputs(&self) -> Vec<&Arc<dyn Operator>> {
        self.sides.iter().collect()
    }

    fn describe(&self) -> Option<String> {
        Some(format!("{}, inside each partition, by merging sorted runs", self.title))
    }
}

impl Join {
    /// Adds to `many` the columns of `single`, which has one row for each key.
    fn attach(&self, mut many: Runs, single: Runs, order: Order, keeps_unmatched: bool) -> Result<Runs> {
        let mut numbers = matches(&many.keys, &single.keys, self.nulls_match)?;
        if !keeps_unmatched && numbers.contains(&NONE) {
            many =
                many.retain_keys(&numbers.iter().map(|&number| number != NONE).collect::<BooleanBuffer>())?;
            numbers.retain(|&number| number != NONE);
        }
        let width = single.per_key.len();
        let widen = move |piece: Result<Piece>| {
            piece.map(|piece| Piece {
                runs: piece.runs,
                columns: order.join(piece.columns, vec![None; width]),
            })
        };
        Ok(Runs {
            per_key: order.join(many.per_key, pick_all(&single.per_key, &numbers)?),
            pieces: many.pieces.map(|pieces| Box::new(pieces.map(widen)) as Pieces),
            ..many
        })
    }

    /// An outer join that keeps every row of `single`, which has one for each key.
    fn pad(&self, single: Runs, mut many: Runs, wanted: &[bool], order: Order) -> Result<Runs> {
        let numbers = matches(&many.keys, &single.keys, self.nulls_match)?;
        let mut matched = renumber(as_rows(&mut many, wanted), numbers);
        let (schema, wanted, width) = (self.schemas[1].clone(), wanted.to_vec(), single.per_key.len());
        let mut seen = vec![false; single.key_count];
        let mut next_key = 0;
        let next = move || {
            if let Some(piece) = matched.next() {
                return Some(
                    piece.inspect(|piece| piece.runs.keys.iter().for_each(|&key| seen[key as usize] = true)),
                );
            }
            let unseen = (next_key..seen.len() as u32).filter(|&key| !seen[key as usize]);
            let keys: Vec<u32> = unseen.take(PIECE_ROWS).collect();
            next_key = keys.last()? + 1;
            let nulls = schema.fields().iter().zip(&wanted);
            let columns = nulls
                .map(|(field, wanted)| wanted.then(|| new_null_array(field.data_type(), keys.len()).into()));
            Some(Ok(Piece { columns: columns.collect(), runs: RunList::single_rows(keys) }))
        };
        let pieces = std::iter::from_fn(next).map(move |piece| {
            piece.map(|piece| Piece {
                runs: piece.runs,
                columns: order.join(vec![None; width], piece.columns),
            })
        });
        let per_key = order.join(single.per_key, vec![None; many.per_key.len()]);
        Ok(Runs { per_key, pieces: Some(Box::new(pieces)), ..single })
    }
}

#[derive(Clone, Copy)]
struct Order {
    is_flipped: bool,
}

impl Order {
    fn join<T>(self, first: Vec<T>, second: Vec<T>) -> Vec<T> {
        let (mut left, right) = if self.is_flipped { (second, first) } else { (first, second) };
        left.extend(right);
        left
    }
}

/// The pieces of `runs`, with every wanted column spelt out for each row.
fn as_rows(runs: &mut Runs, wanted: &[bool]) -> Pieces {
    let (per_key, wanted) = (runs.per_key.clone(), wanted.to_vec());
    Box::new(runs.take_pieces().map(move |piece| {
        let piece = piece?;
        let column = |(position, wanted): (usize, &bool)| match &piece.columns[position] {
            None if *wanted => Ok(Some(piece.column(position, &per_key)?.into())),
            held => Ok(held.clone().filter(|_| *wanted)),
        };
        let columns = wanted.iter().enumerate().map(column).collect::<Result<_>>()?;
        Ok(Piece { runs: piece.runs, columns })
    }))
}

/// One side's rows in one partition, listed by key.
struct Table {
    columns: Columns,
    /// The rows of key k are `rows[starts[k]..starts[k + 1]]`.
    rows: Vec<u32>,
    starts: Vec<usize>,
}

impl Table {
    async fn collect(mut runs: Runs, schema: &SchemaRef, wanted: &[bool]) -> Result<Self> {
        let mut pieces = Vec::new();
        let mut keys: Vec<u32> = Vec::new();
        for piece in as_rows(&mut runs, wanted) {
            let piece = piece?;
            keys.extend(piece.runs.per_row(&piece.runs.keys));
            let values = piece.columns.iter().map(|column| column.as_ref().map(Lazy::values).transpose());
            pieces.push(values.collect::<Result<Columns>>()?);
            breathe().await;
        }
        let mut rows: Vec<u32> = (0..keys.len() as u32).collect();
        rows.sort_by_key(|&row| keys[row as usize]);
        let mut starts = vec![0; runs.key_count + 1];
        keys.iter().for_each(|&key| starts[key as usize + 1] += 1);
        (1..starts.len()).for_each(|key| starts[key] += starts[key - 1]);
        let whole = |position: usize| -> Result<ArrayRef> {
            let parts: Vec<&dyn Array> =
                pieces.iter().filter_map(|piece| piece[position].as_deref()).collect();
            Ok(if parts.is_empty() {
                new_empty_array(schema.field(position).data_type())
            } else {
                concat(&parts)?
            })
        };
        let columns =
            wanted.iter().enumerate().map(|(position, wanted)| wanted.then(|| whole(position)).transpose());
        Ok(Self { columns: columns.collect::<Result<_>>()?, rows, starts })
    }

    fn rows_of(&self, key: u32) -> &[u32] {
        if key == NONE { &[] } else { &self.rows[self.starts[key as usize]..self.starts[key as usize + 1]] }
    }
}

/// Pairs each row of `probe` with each row of `table` that has its key, a piece at a time.
fn multiply(mut probe: Runs, table: Table, numbers: Vec<u32>, order: Order, keeps_unmatched: bool) -> Runs {
    let mut pieces = probe.take_pieces();
    let per_key = order.join(probe.per_key, vec![None; table.columns.len()]);
    let mut piece = Piece { runs: RunList::default(), columns: Vec::new() };
    let (mut run, mut row, mut paired) = (0, 0, 0);
    let next = move || {
        if row == piece.rows() {
            piece = match pieces.next()? {
                Ok(piece) => piece,
                Err(error) => return Some(Err(error)),
            };
            (run, row) = (0, 0);
        }
        let (mut runs, mut probe_rows, mut table_rows) = (RunList::default(), Vec::new(), Vec::new());
        while row < piece.rows() && probe_rows.len() < PIECE_ROWS {
            let key = piece.runs.keys[run];
            let partners = match table.rows_of(numbers[key as usize]) {
                [] if keeps_unmatched => &[NONE],
                partners => &partners[paired..],
            };
            let fitting = partners.len().min(PIECE_ROWS - probe_rows.len());
            table_rows.extend_from_slice(&partners[..fitting]);
            probe_rows.resize(table_rows.len(), row as u32);
            (row, paired) = if fitting == partners.len() { (row + 1, 0) } else { (row, paired + fitting) };
            let run_ended = row == piece.runs.ends[run] as usize;
            if run_ended || probe_rows.len() == PIECE_ROWS {
                runs.push(key, probe_rows.len() as u32);
            }
            run += usize::from(run_ended);
        }
        let table_rows = Choice::of_rows(table_rows);
        let partners = table.columns.iter().map(|column| Some(Lazy::chosen(column.clone()?, &table_rows)));
        let columns = order.join(choose(&piece.columns, &Choice::of_rows(probe_rows)), partners.collect());
        Some(Ok(Piece { runs, columns }))
    };
    Runs { per_key, pieces: Some(Box::new(std::iter::from_fn(next))), ..probe }
}
