//! Joins the rows of a partition to a hash table, and leaves them in their runs.
//!
//! So a join off the affinity does not keep later joins and groupings from following it. Where each
//! key has one row and one partner, the table's columns join as per-key columns.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, BooleanBufferBuilder};
use arrow::buffer::BooleanBuffer;
use async_trait::async_trait;
use datafusion::common::{JoinType, Result};

use super::formula::{Formula, truth};
use super::hash_table::{Codes, HashTable};
use super::hashed::Hashed;
use super::lazy::{Choice, Lazy};
use super::piece::{Columns, NONE, PIECE_ROWS, Piece, Pieces, RunList, Runs, pick};
use super::{Operator, Request};
use crate::interrupt::breathe;

#[derive(Debug)]
pub struct Lookup {
    pub input: Arc<dyn Operator>,
    pub input_width: usize,
    pub hashed: Hashed,
    pub hashed_width: usize,
    /// With the table on the left.
    pub kind: JoinType,
    pub keys: Vec<Formula>,
    /// On the table's columns and then the input's.
    pub filter: Option<Formula>,
    pub title: String,
}

/// A lookup at work on one partition.
struct Joiner {
    lookup: Arc<Lookup>,
    table: Arc<HashTable>,
    /// The input's.
    per_key: Columns,
    /// Of the table's columns.
    wanted: Vec<bool>,
}

/// A piece whose pairs are being found.
struct Probe {
    piece: Piece,
    keys: Vec<ArrayRef>,
    codes: Codes,
    candidates: Vec<u32>,
    /// The candidate at hand, and its next partner unless it has had none.
    at: usize,
    next_partner: Option<u32>,
    matched: BooleanBufferBuilder,
}

/// Rows of a piece, ascending, each with a row of the table.
#[derive(Default)]
struct Pairs {
    rows: Vec<u32>,
    partners: Vec<u32>,
}

#[async_trait]
impl Operator for Lookup {
    async fn read(self: Arc<Self>, request: Request<'_>) -> Result<Runs> {
        let table_width = self.hashed_width;
        let mut columns = match self.gives_pairs() {
            true => request.columns.to_vec(),
            false => [&vec![false; table_width], &request.columns[..self.input_width]].concat(),
        };
        let wanted = columns[..table_width].to_vec();
        self.filter.iter().for_each(|filter| filter.mark_inputs(&mut columns));
        let columns = &mut columns[table_width..];
        self.keys.iter().for_each(|key| key.mark_inputs(columns));
        let sieve = match (self.kind, self.keys.as_slice(), self.hashed.shared(request.tables)) {
            (JoinType::Inner | JoinType::RightSemi, [key], Some(table)) if table.is_sparse() => {
                key.as_column().map(|column| (column, table))
            }
            _ => None,
        };
        let keyed = request.keyed || matches!(self.hashed, Hashed::Beside { .. });
        let mut runs = self.input.clone().read(Request { columns, keyed, sieve, ..request }).await?;
        let table = self.hashed.table(&mut runs, request).await?;

        let is_plain = |key: &Formula| key.as_column().is_some() && key.reads_only(&runs.per_key);
        let goes_by_key = runs.pieces.is_none() || self.filter.is_none() && self.keys.iter().all(is_plain);
        let joiner = Joiner { lookup: self.clone(), table, per_key: runs.per_key.clone(), wanted };
        if goes_by_key && (joiner.table.is_unique || !self.gives_pairs()) {
            return joiner.on_keys(runs).await;
        }
        let (mut pieces, mut probe) = (runs.take_pieces(), None);
        match self.kind {
            JoinType::RightMark => runs.per_key.push(None),
            _ if self.gives_pairs() => drop(runs.per_key.splice(0..0, vec![None; table_width])),
            _ => {}
        }
        let mut next = move || -> Result<Option<Piece>> {
            let mut current = match probe.take() {
                Some(current) => current,
                None => {
                    let Some(piece) = pieces.next() else { return Ok(None) };
                    joiner.start(piece?)?
                }
            };
            if current.is_done() {
                return Ok(Some(joiner.finish(current)));
            }
            let pairs = joiner.advance(&mut current)?;
            let piece = match self.gives_pairs() {
                true => joiner.paired(&current.piece, pairs, &joiner.wanted),
                false => joiner.nothing(&current.piece),
            };
            probe = (!current.is_done() || self.kind != JoinType::Inner).then_some(current);
            Ok(Some(piece))
        };
        Ok(Runs { pieces: Some(Box::new(std::iter::from_fn(move || next().transpose()))), ..runs })
    }

    fn inputs(&self) -> Vec<&Arc<dyn Operator>> {
        match &self.hashed {
            Hashed::Shared(_) => vec![&self.input],
            Hashed::Beside { source, .. } => vec![source, &self.input],
        }
    }

    fn hash_table(&self) -> Option<usize> {
        if let Hashed::Shared(id) = self.hashed { Some(id) } else { None }
    }

    fn describe(&self) -> Option<String> {
        let place = if self.hash_table().is_some() { "" } else { ", inside each partition" };
        Some(format!("{}{place}, by hashing", self.title))
    }
}

impl Lookup {
    fn gives_pairs(&self) -> bool {
        matches!(self.kind, JoinType::Inner | JoinType::Right)
    }
}

impl Probe {
    fn is_done(&self) -> bool {
        self.at == self.candidates.len()
    }
}

impl Joiner {
    /// Looks up each key once.
    async fn on_keys(&self, mut runs: Runs) -> Result<Runs> {
        let keys = RunList::single_rows((0..runs.key_count as u32).collect());
        let mut probe = self.start(Piece { runs: keys, columns: vec![None; self.lookup.input_width] })?;
        let mut partners = vec![NONE; if self.lookup.gives_pairs() { runs.key_count } else { 0 }];
        while !probe.is_done() {
            let pairs = self.advance(&mut probe)?;
            for (row, partner) in
                pairs.rows.into_iter().zip(pairs.partners).filter(|_| self.lookup.gives_pairs())
            {
                partners[row as usize] = partner;
            }
            breathe().await;
        }
        let (kind, matched) = (self.lookup.kind, probe.matched.finish());
        runs = match kind {
            JoinType::RightAnti => runs.retain_keys(&!&matched)?,
            JoinType::Inner | JoinType::RightSemi => runs.retain_keys(&matched)?,
            _ => runs,
        };
        partners.retain(|&partner| partner != NONE || kind == JoinType::Right);
        let (at, added): (usize, Columns) = match kind {
            JoinType::RightMark => {
                (self.lookup.input_width, vec![Some(Arc::new(BooleanArray::new(matched, None)) as ArrayRef)])
            }
            JoinType::Inner | JoinType::Right => {
                let columns = self.table.rows.columns().iter().zip(&self.wanted);
                let picked =
                    columns.map(|(column, wanted)| wanted.then(|| pick(column, &partners)).transpose());
                (0, picked.collect::<Result<_>>()?)
            }
            _ => return Ok(runs),
        };
        let width = added.len();
        runs.per_key.splice(at..at, added);
        let widen = move |mut piece: Piece| {
            piece.columns.splice(at..at, vec![None; width]);
            piece
        };
        Ok(Runs {
            pieces: runs.pieces.map(|pieces| Box::new(pieces.map(move |piece| piece.map(widen))) as Pieces),
            ..runs
        })
    }

    fn start(&self, piece: Piece) -> Result<Probe> {
        let keys = self.lookup.keys.iter().map(|key| key.array_on_rows(&piece, &self.per_key));
        let keys = keys.collect::<Result<Vec<_>>>()?;
        let (codes, mut matched) = (Codes::of(&keys)?, BooleanBufferBuilder::new(piece.rows()));
        let (found, mut candidates) = (self.table.candidates(&codes), Vec::new());
        let is_settled = self.table.is_certain() && self.lookup.filter.is_none();
        if is_settled {
            matched.append_buffer(&found);
        } else {
            matched.append_n(piece.rows(), false);
        }
        if !is_settled || self.lookup.gives_pairs() {
            candidates.reserve(found.count_set_bits());
            candidates.extend(found.set_indices_u32());
        }
        Ok(Probe { piece, keys, codes, candidates, at: 0, next_partner: None, matched })
    }

    /// The next pairs that match, from a bounded number of tries.
    fn advance(&self, probe: &mut Probe) -> Result<Pairs> {
        let (table, gives_pairs) = (self.table.as_ref(), self.lookup.gives_pairs());
        let mut pairs = if table.is_unique {
            let partners = probe.candidates.iter().map(|&row| table.first(probe.codes.get(row))).collect();
            Pairs { rows: std::mem::take(&mut probe.candidates), partners }
        } else {
            Pairs::default()
        };
        // Without a further condition, the first partner nearly always settles whether a row has one.
        let is_first_enough = !gives_pairs && self.lookup.filter.is_none();
        let mut retried = Vec::new();
        while !probe.is_done() && pairs.rows.len() < PIECE_ROWS {
            let row = probe.candidates[probe.at];
            let resumed = probe.next_partner.take();
            let mut partner = resumed.unwrap_or_else(|| table.first(probe.codes.get(row)));
            if !gives_pairs && probe.matched.get_bit(row as usize) {
                partner = NONE;
            }
            while partner != NONE && pairs.rows.len() < PIECE_ROWS {
                pairs.rows.push(row);
                pairs.partners.push(partner);
                partner = table.after(partner);
                if is_first_enough && partner != NONE {
                    retried.push((row, std::mem::replace(&mut partner, NONE)));
                }
            }
            probe.next_partner = Some(partner).filter(|&partner| partner != NONE);
            probe.at += usize::from(partner == NONE);
        }
        self.keep_matches(probe, &mut pairs)?;
        // Only keys that differ and hash alike get here.
        for (row, mut partner) in retried {
            while partner != NONE && !probe.matched.get_bit(row as usize) {
                self.keep_matches(probe, &mut Pairs { rows: vec![row], partners: vec![partner] })?;
                partner = table.after(partner);
            }
        }
        Ok(pairs)
    }

    fn keep_matches(&self, probe: &mut Probe, pairs: &mut Pairs) -> Result<()> {
        if self.table.is_certain() && self.lookup.filter.is_none() {
            return Ok(());
        }
        if pairs.partners.contains(&NONE) {
            pairs.retain(&pairs.partners.iter().map(|&partner| partner != NONE).collect());
        }
        if let Some(equal) = self.table.verify(&probe.keys, &pairs.rows, &pairs.partners)? {
            pairs.retain(&equal);
        }
        if let Some(filter) = &self.lookup.filter {
            let (tried, all) = (
                Pairs { rows: pairs.rows.clone(), partners: pairs.partners.clone() },
                vec![true; self.wanted.len()],
            );
            let per_key = [vec![None; all.len()], self.per_key.clone()].concat();
            pairs.retain(&truth(&filter.array_on_rows(&self.paired(&probe.piece, tried, &all), &per_key)?));
        }
        pairs.rows.iter().for_each(|&row| probe.matched.set_bit(row as usize, true));
        Ok(())
    }

    fn paired(&self, piece: &Piece, pairs: Pairs, wanted: &[bool]) -> Piece {
        self.with_partners(piece.picked(pairs.rows), pairs.partners, wanted)
    }

    fn with_partners(&self, mut piece: Piece, partners: Vec<u32>, wanted: &[bool]) -> Piece {
        let (partners, columns) = (Choice::of_rows(partners), self.table.rows.columns().iter().zip(wanted));
        piece.columns.splice(
            0..0,
            columns.map(|(column, wanted)| wanted.then(|| Lazy::chosen(column.clone(), &partners))),
        );
        piece
    }

    /// What is left to give of a piece whose pairs have all been found.
    fn finish(&self, Probe { mut piece, mut matched, .. }: Probe) -> Piece {
        let matched = matched.finish();
        match self.lookup.kind {
            JoinType::RightSemi => piece.retain_rows(&matched),
            JoinType::RightAnti => piece.retain_rows(&!&matched),
            JoinType::RightMark => {
                piece.columns.push(Some((Arc::new(BooleanArray::new(matched, None)) as ArrayRef).into()));
                piece
            }
            JoinType::Right => {
                let unmatched = piece.retain_rows(&!&matched);
                let nobody = vec![NONE; unmatched.rows()];
                self.with_partners(unmatched, nobody, &self.wanted)
            }
            _ => self.nothing(&piece),
        }
    }

    /// A piece with the output's columns and no rows.
    fn nothing(&self, input: &Piece) -> Piece {
        let mut piece = input.picked(Vec::new());
        if self.lookup.gives_pairs() {
            return self.with_partners(piece, Vec::new(), &self.wanted);
        }
        let marks = || Some((Arc::new(BooleanArray::new_null(0)) as ArrayRef).into());
        piece.columns.extend((self.lookup.kind == JoinType::RightMark).then(marks));
        piece
    }
}

impl Pairs {
    fn retain(&mut self, mask: &BooleanBuffer) {
        if mask.count_set_bits() < self.rows.len() {
            let kept = |values: &[u32]| mask.set_indices().map(|at| values[at]).collect();
            *self = Self { rows: kept(&self.rows), partners: kept(&self.partners) };
        }
    }
}
