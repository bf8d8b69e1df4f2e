//! The collected side of a join, indexed by its keys. All of a member's threads share one.
//!
//! Each key becomes a 64-bit code: one integer is its own, and anything else is hashed. Codes that
//! lie close together are their own slots. A bit for each slot answers most misses from the cache.

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::buffer::{BooleanBuffer, NullBuffer, ScalarBuffer};
use arrow::compute::kernels::cmp::eq;
use datafusion::common::hash_utils::{RandomState, create_hashes};
use datafusion::common::{Result, resources_err};
use kindred_catalog::keys::widened;

use super::formula::truth;
use super::piece::{NONE, pick};
use crate::leaf::Expr;

/// Codes are their own slots if there are at most this many slots for each row, or this few in all.
const SLOTS_PER_ROW_MAX: u64 = 64;
const FEW_SLOTS: u64 = 1 << 21;
const SPARSE_ONE_IN: usize = 16;
/// Hashed codes get this many bits for each slot, as a power of two.
const BITS_PER_SLOT_LOG: u32 = 3;

#[derive(Debug)]
pub struct HashTable {
    pub rows: RecordBatch,
    keys: Vec<ArrayRef>,
    codes: Codes,
    spread: Spread,
    /// Whether any code has this position.
    taken: Vec<u64>,
    /// For each word of `taken`, the bits set before it. A dense table has a slot only for each of those.
    ranks: Vec<u32>,
    /// One more than the first row of each slot, and than the row after each row; 0 ends a chain.
    heads: Vec<u32>,
    next: Vec<u32>,
    /// Whether no two rows have one code.
    pub is_unique: bool,
}

#[derive(Debug)]
pub struct Codes {
    values: ScalarBuffer<i64>,
    /// The rows that have no NULL key.
    present: Option<NullBuffer>,
    /// Whether equal codes mean equal keys.
    is_exact: bool,
}

#[derive(Clone, Copy, Debug)]
enum Spread {
    Dense { least: i64 },
    Hashed { shift: u32 },
}

impl Spread {
    #[inline(always)]
    fn position(self, code: i64) -> u64 {
        match self {
            Self::Dense { least } => code.wrapping_sub(least) as u64,
            Self::Hashed { shift } => (code as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> shift,
        }
    }
}

impl Codes {
    pub fn of(keys: &[ArrayRef]) -> Result<Self> {
        let present =
            keys.iter().fold(None, |all, key| NullBuffer::union(all.as_ref(), key.logical_nulls().as_ref()));
        if let [key] = keys
            && let Some(values) = widened(key)
        {
            return Ok(Self { values, present, is_exact: true });
        }
        let mut hashes = vec![0; keys[0].len()];
        create_hashes(keys, &RandomState::default(), &mut hashes)?;
        Ok(Self { values: hashes.into_iter().map(|hash| hash as i64).collect(), present, is_exact: false })
    }

    fn present_rows(&self) -> impl DoubleEndedIterator<Item = (usize, i64)> {
        self.values
            .iter()
            .copied()
            .enumerate()
            .filter(|&(row, _)| self.present.as_ref().is_none_or(|all| all.is_valid(row)))
    }
}

impl HashTable {
    pub fn new(rows: RecordBatch, keys: &[Expr]) -> Result<Self> {
        let count = rows.num_rows();
        if count >= NONE as usize {
            return resources_err!("both sides of a join have over four billion rows on one member");
        }
        let keys =
            keys.iter().map(|key| key.evaluate(&rows)?.into_array(count)).collect::<Result<Vec<_>>>()?;
        let codes = Codes::of(&keys)?;
        let (least, greatest) = codes
            .present_rows()
            .fold((i64::MAX, i64::MIN), |(least, greatest), (_, code)| (least.min(code), greatest.max(code)));
        let span = greatest.abs_diff(least);
        let (spread, positions) = if codes.is_exact && span < FEW_SLOTS.max(SLOTS_PER_ROW_MAX * count as u64)
        {
            (Spread::Dense { least }, span as usize + 1)
        } else {
            let bits = (2 * count).next_power_of_two().max(64).ilog2() + BITS_PER_SLOT_LOG;
            (Spread::Hashed { shift: u64::BITS - bits }, 1 << bits)
        };
        let mut taken = vec![0_u64; positions.div_ceil(64)];
        for (_, code) in codes.present_rows() {
            let position = spread.position(code);
            taken[position as usize / 64] |= 1 << (position % 64);
        }
        let (mut ranks, mut slots) = (Vec::new(), positions >> BITS_PER_SLOT_LOG);
        if let Spread::Dense { .. } = spread {
            slots = 0;
            for word in &taken {
                ranks.push(slots as u32);
                slots += word.count_ones() as usize;
            }
        }
        let (heads, next) = (vec![0; slots], vec![0; count]);
        let mut table = Self { rows, keys, codes, spread, taken, ranks, heads, next, is_unique: true };
        for row in (0..count).rev() {
            if table.codes.present.as_ref().is_none_or(|all| all.is_valid(row)) {
                let code = table.codes.values[row];
                table.is_unique = table.is_unique && table.first(code) == NONE;
                let slot = table.slot(code);
                table.next[row] = std::mem::replace(&mut table.heads[slot], row as u32 + 1);
            }
        }
        Ok(table)
    }

    /// For a code whose position is taken.
    #[inline(always)]
    fn slot(&self, code: i64) -> usize {
        let position = self.spread.position(code) as usize;
        match self.spread {
            Spread::Dense { .. } => {
                let before = self.taken[position / 64] & ((1 << (position % 64)) - 1);
                self.ranks[position / 64] as usize + before.count_ones() as usize
            }
            Spread::Hashed { .. } => position >> BITS_PER_SLOT_LOG,
        }
    }

    /// The rows of `codes` that may have a match. If `is_certain`, each has one.
    pub fn candidates(&self, codes: &Codes) -> BooleanBuffer {
        let found = match self.spread {
            spread @ Spread::Dense { .. } => self.test(&codes.values, |code| spread.position(code)),
            spread @ Spread::Hashed { .. } => self.test(&codes.values, |code| spread.position(code)),
        };
        codes.present.as_ref().map_or(found.clone(), |present| &found & present.inner())
    }

    #[inline(always)]
    fn test(&self, codes: &[i64], position: impl Fn(i64) -> u64) -> BooleanBuffer {
        let is_taken = |&code: &i64| {
            let position = position(code);
            self.taken.get((position / 64) as usize).map_or(0, |word| word >> (position % 64) & 1)
        };
        let word = |codes: &[i64]| {
            codes.iter().enumerate().fold(0, |word, (bit, code)| word | is_taken(code) << bit)
        };
        BooleanBuffer::new(codes.chunks(64).map(word).collect::<Vec<u64>>().into(), 0, codes.len())
    }

    /// Whether it has only a small share of the integers between its least and its greatest.
    pub fn is_sparse(&self) -> bool {
        self.is_certain() && self.heads.len() * SPARSE_ONE_IN <= self.taken.len() * 64
    }

    /// Whether every candidate has a match.
    pub fn is_certain(&self) -> bool {
        matches!(self.spread, Spread::Dense { .. })
    }

    /// The first row with the code of a candidate, or `NONE`.
    #[inline(always)]
    pub fn first(&self, code: i64) -> u32 {
        self.along_chain(self.heads[self.slot(code)], code)
    }

    /// The next row with the same code, or `NONE`.
    #[inline(always)]
    pub fn after(&self, row: u32) -> u32 {
        self.along_chain(self.next[row as usize], self.codes.values[row as usize])
    }

    #[inline(always)]
    fn along_chain(&self, mut link: u32, code: i64) -> u32 {
        while !self.is_certain() && link != 0 && self.codes.values[link as usize - 1] != code {
            link = self.next[link as usize - 1];
        }
        link.wrapping_sub(1)
    }

    /// Of pairs of rows with equal codes, those whose keys are equal. `None` means all.
    pub fn verify(&self, keys: &[ArrayRef], rows: &[u32], partners: &[u32]) -> Result<Option<BooleanBuffer>> {
        let mut equal: Option<BooleanBuffer> = None;
        for (theirs, ours) in keys.iter().zip(&self.keys).filter(|_| !self.codes.is_exact) {
            let part =
                truth(&(std::sync::Arc::new(eq(&pick(theirs, rows)?, &pick(ours, partners)?)?) as ArrayRef));
            equal = Some(equal.map_or(part.clone(), |equal| &equal & &part));
        }
        Ok(equal)
    }
}

impl Codes {
    #[inline(always)]
    pub fn get(&self, row: u32) -> i64 {
        self.values[row as usize]
    }
}
