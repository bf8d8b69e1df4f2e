//! Sorting and searching by key.
//!
//! Invariant: every comparison here agrees with the order of `KeyBytes`.

use arrow::array::ArrayRef;
use arrow::buffer::ScalarBuffer;
use kindred_catalog::Result;
use kindred_catalog::keys::{KeyBytes, as_integers};

/// The keys of some rows, in the quickest form that their types allow.
pub(crate) enum Keys {
    One(ScalarBuffer<i64>),
    Two(ScalarBuffer<i64>, ScalarBuffer<i64>),
    Bytes(KeyBytes),
}

impl Keys {
    pub(crate) fn of(columns: &[ArrayRef]) -> Result<Self> {
        let integers = match columns {
            [only] => as_integers(only).map(Self::One),
            [first, second] => as_integers(first).zip(as_integers(second)).map(|(a, b)| Self::Two(a, b)),
            _ => None,
        };
        integers.map_or_else(|| KeyBytes::encode(columns).map(Self::Bytes), Ok)
    }

    /// Row numbers in key order, with equal keys as they came. The sort finds stretches that are in order already, so joining
    /// sorted segments costs a merge.
    pub(crate) fn order(&self) -> Vec<u32> {
        fn sorted<K: Ord>(keys: impl Iterator<Item = K>) -> Vec<u32> {
            let mut entries: Vec<(K, u32)> = keys.zip(0..).collect();
            entries.sort_by(|a, b| a.0.cmp(&b.0));
            entries.iter().map(|entry| entry.1).collect()
        }
        match self {
            Self::One(keys) => packed_order(&[keys]).unwrap_or_else(|| sorted(keys.iter().copied())),
            Self::Two(first, second) => packed_order(&[first, second]).unwrap_or_else(|| {
                // One wide comparison has no branch to mispredict.
                let wide = |(&a, &b): (&i64, &i64)| i128::from(a) << 64 | i128::from((b ^ i64::MIN) as u64);
                sorted(first.iter().zip(second).map(wide))
            }),
            Self::Bytes(keys) => {
                // Most comparisons end at the first bytes in which keys differ, held beside the pointer.
                let shared = shared_prefix_bytes(keys);
                let head = |key: &[u8]| {
                    u64::from_be_bytes(std::array::from_fn(|at| key.get(shared + at).copied().unwrap_or(0)))
                };
                sorted(keys.iter().map(|key| (head(key), key)))
            }
        }
    }

    /// The end of each stretch of equal keys.
    pub(crate) fn run_ends(&self) -> Vec<u32> {
        fn ends<K: PartialEq>(keys: impl Iterator<Item = K>) -> Vec<u32> {
            let (mut keys, mut ends, mut rows) = (keys.peekable(), Vec::new(), 0);
            while let Some(key) = keys.next() {
                rows += 1;
                if keys.peek() != Some(&key) {
                    ends.push(rows);
                }
            }
            ends.shrink_to_fit();
            ends
        }
        match self {
            Self::One(keys) => ends(keys.iter()),
            Self::Two(first, second) => ends(first.iter().zip(second)),
            Self::Bytes(keys) => ends(keys.iter()),
        }
    }
}

/// Row numbers in the order of `columns`, if their ranges are narrow enough for a row's key and its
/// number to share 64 bits. Such words sort several times quicker than pairs.
fn packed_order(columns: &[&[i64]]) -> Option<Vec<u32>> {
    let width = |greatest: u64| u64::BITS - greatest.leading_zeros();
    let row_bits = width(columns[0].len() as u64);
    let mut words: Vec<u64> = (0..columns[0].len() as u64).collect();
    let mut used_bits = row_bits;
    for column in columns.iter().rev() {
        let (least, greatest) = (*column.iter().min()?, *column.iter().max()?);
        let shift = used_bits;
        used_bits += width(greatest.abs_diff(least));
        if used_bits > u64::BITS {
            return None;
        }
        for (word, value) in words.iter_mut().zip(*column) {
            *word |= (value.wrapping_sub(least) as u64).unbounded_shl(shift);
        }
    }
    words.sort();
    Some(words.iter().map(|word| (word & ((1 << row_bits) - 1)) as u32).collect())
}

fn shared_prefix_bytes(keys: &KeyBytes) -> usize {
    let shared = keys.iter().reduce(|shared, key| {
        &shared[..shared.iter().zip(key).take_while(|(ours, theirs)| ours == theirs).count()]
    });
    shared.map_or(0, <[u8]>::len)
}

/// The first place before `end` that is not `before`, or `end`. If it is known not to lie before
/// `from`, it is sought there first, so that a series of ascending searches costs a merge.
pub(crate) fn partition_point(
    from: Option<usize>,
    end: usize,
    mut before: impl FnMut(usize) -> bool,
) -> usize {
    let (mut low, mut high) = (from.unwrap_or(0), end);
    if from.is_some() {
        let mut step = 1;
        while low + step <= end && before(low + step - 1) {
            low += step;
            step *= 2;
        }
        high = end.min(low + step - 1);
    }
    while low < high {
        let middle = low.midpoint(high);
        if before(middle) { low = middle + 1 } else { high = middle }
    }
    low
}
