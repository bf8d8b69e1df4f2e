//! Gives each row the number of its group.
//!
//! DataFusion's table is the only record of the groups. Keys that fit 64 bits together, such as small
//! integers and short words, are first looked up in a cache of it, which neither hashes nor compares bytes.

use arrow::array::{Array, ArrayRef, AsArray, StringArray, UInt32Array};
use arrow::compute::take_arrays;
use arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::logical_expr::EmitTo;
use datafusion::physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion::physical_plan::aggregates::order::GroupOrdering;
use kindred_catalog::keys::as_integers;

const SLOTS_MIN: usize = 512;
const SLOTS_MAX: usize = 1 << 19;
/// More keys than this have too few bits each.
const PACKED_KEYS_MAX: usize = 4;

pub struct Groups {
    /// `None` if there are no keys.
    table: Option<Box<dyn GroupValues>>,
    /// A code and one more than its group, or zeros. It is `None` once a key has not fitted.
    cache: Option<Vec<(u64, u32)>>,
    numbers: Vec<usize>,
}

impl Groups {
    pub fn new(keys: SchemaRef) -> Result<Self> {
        let count = keys.fields().len();
        let table = (count > 0).then(|| new_group_values(keys, &GroupOrdering::None)).transpose()?;
        Ok(Self { table, cache: (count <= PACKED_KEYS_MAX).then(Vec::new), numbers: Vec::new() })
    }

    pub fn count(&self) -> usize {
        self.table.as_ref().map_or(1, |table| table.len())
    }

    pub fn values(&mut self) -> Result<Vec<ArrayRef>> {
        self.table.as_mut().map_or(Ok(Vec::new()), |table| table.emit(EmitTo::All))
    }

    /// The group of each of `rows` rows, and how many groups there are by now.
    pub fn number(&mut self, keys: &[ArrayRef], rows: usize) -> Result<(&[usize], usize)> {
        let Some(table) = &mut self.table else {
            self.numbers.resize(rows, 0);
            return Ok((&self.numbers, 1));
        };
        let packed = self
            .cache
            .take()
            .filter(|_| table.len() <= SLOTS_MAX)
            .and_then(|cache| Some((cache, codes(keys)?)));
        let Some((mut cache, codes)) = packed else {
            table.intern(keys, &mut self.numbers)?;
            return Ok((&self.numbers, table.len()));
        };
        let slots = (2 * table.len()).next_power_of_two().clamp(SLOTS_MIN, SLOTS_MAX);
        if cache.len() < slots {
            cache = vec![(0, 0); (2 * slots).min(SLOTS_MAX)];
        }
        // Keys that count up then never collide.
        let (mask, is_integer) = (cache.len() - 1, keys.len() == 1 && keys[0].data_type().is_primitive());
        let slot = |code: u64| {
            (if is_integer { code } else { code.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40 }) as usize & mask
        };
        let (mut missed, mut found) = (Vec::new(), Vec::new());
        self.numbers.resize(rows, 0);
        for ((number, &code), row) in self.numbers.iter_mut().zip(&codes).zip(0_u32..) {
            match cache[slot(code)] {
                (known, group @ 1..) if known == code => *number = group as usize - 1,
                _ => missed.push(row),
            }
        }
        if !missed.is_empty() {
            let missed = UInt32Array::from(missed);
            table.intern(&take_arrays(keys, &missed, None)?, &mut found)?;
            for (&row, group) in missed.values().iter().zip(found) {
                let code = codes[row as usize];
                (self.numbers[row as usize], cache[slot(code)]) = (group, (code, group as u32 + 1));
            }
        }
        self.cache = Some(cache);
        Ok((&self.numbers, table.len()))
    }
}

/// For each row, a number that only equal keys share. `None` if a key is NULL or does not fit.
fn codes(keys: &[ArrayRef]) -> Option<Vec<u64>> {
    let (bits, mut codes) = (u64::BITS / keys.len() as u32, vec![0_u64; keys[0].len()]);
    for (key, shift) in keys.iter().zip((0..).step_by(bits as usize)) {
        let all_bits = match key.as_string_opt::<i32>().filter(|words| words.null_count() == 0) {
            Some(words) => add_words(&mut codes, words, shift),
            None => add(&mut codes, as_integers(key)?.iter().map(|&value| value as u64), shift),
        };
        let is_too_long = all_bits == u64::MAX && !key.data_type().is_primitive();
        if is_too_long || all_bits.checked_shr(bits).is_some_and(|excess| excess != 0) {
            return None;
        }
    }
    Some(codes)
}

/// Returns the bits that any of `values` has.
#[inline(always)]
fn add(codes: &mut [u64], values: impl Iterator<Item = u64>, shift: u32) -> u64 {
    codes.iter_mut().zip(values).fold(0, |all_bits, (code, value)| {
        *code |= value << shift;
        all_bits | value
    })
}

/// A word's code is its bytes under a leading one, or all ones if it is too long.
fn add_words(codes: &mut [u64], words: &StringArray, shift: u32) -> u64 {
    let (offsets, bytes) = (words.value_offsets(), words.value_data());
    if offsets.iter().zip(&offsets[1..]).fold(true, |all, (start, end)| all & (end - start == 1)) {
        return add(
            codes,
            bytes[offsets[0] as usize..].iter().map(|&letter| 1 << 8 | u64::from(letter)),
            shift,
        );
    }
    let code = |ends: &[i32]| {
        let (start, length) = (ends[0] as usize, (ends[1] - ends[0]) as usize);
        if length >= size_of::<u64>() {
            return u64::MAX;
        }
        let at_the_end = || bytes[start..].iter().rev().fold(0, |code, &byte| code << 8 | u64::from(byte));
        let eight = bytes[start..].first_chunk().map_or_else(at_the_end, |&eight| u64::from_le_bytes(eight));
        let lead = 1 << (8 * length);
        eight & (lead - 1) | lead
    };
    add(codes, offsets.windows(2).map(code), shift)
}
