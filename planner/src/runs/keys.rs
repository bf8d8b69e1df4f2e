//! Merges ascending lists of run keys, in the order that segments are sorted by.

use std::cmp::Ordering;

use arrow::array::{Array, ArrayRef};
use arrow::compute::interleave;
use datafusion::common::Result;
use kindred_catalog::keys::{KeyBytes, as_integers};

use super::piece::NONE;
use crate::semantics::to_engine_error;

/// Whether both lists are the same. It is a comparison of memory, so it is worth trying first.
pub fn identical(left: &[ArrayRef], right: &[ArrayRef]) -> bool {
    left == right
}

/// For each key of `needles`, its number in `haystack`, or else the number that it would take.
fn locate(needles: &[ArrayRef], haystack: &[ArrayRef]) -> Result<Vec<Result<u32, u32>>> {
    fn walk(
        needles: usize,
        haystack: usize,
        compare: impl Fn(usize, usize) -> Ordering,
    ) -> Vec<Result<u32, u32>> {
        let mut at = 0;
        let find = |needle| {
            while at < haystack {
                match compare(needle, at) {
                    Ordering::Greater => at += 1,
                    Ordering::Less => break,
                    Ordering::Equal => {
                        at += 1;
                        return Ok(at as u32 - 1);
                    }
                }
            }
            Err(at as u32)
        };
        (0..needles).map(find).collect()
    }
    let (needle_count, haystack_count) = (needles[0].len(), haystack[0].len());
    if let ([needles], [haystack]) = (needles, haystack)
        && let (Some(needles), Some(haystack)) = (as_integers(needles), as_integers(haystack))
    {
        return Ok(walk(needle_count, haystack_count, |needle, at| needles[needle].cmp(&haystack[at])));
    }
    let encode = |keys| KeyBytes::encode(keys).map_err(to_engine_error);
    let (needles, haystack) = (encode(needles)?, encode(haystack)?);
    Ok(walk(needle_count, haystack_count, |needle, at| needles.get(needle).cmp(haystack.get(at))))
}

/// For each key of `ours`, its number in `theirs`, or `NONE`.
pub fn matches(ours: &[ArrayRef], theirs: &[ArrayRef], nulls_match: bool) -> Result<Vec<u32>> {
    let mut numbers: Vec<u32> = if identical(ours, theirs) {
        (0..ours[0].len() as u32).collect()
    } else {
        locate(ours, theirs)?.into_iter().map(|found| found.unwrap_or(NONE)).collect()
    };
    for nulls in ours.iter().filter(|_| !nulls_match).filter_map(|part| part.nulls()) {
        (!nulls.inner()).set_indices().for_each(|key| numbers[key] = NONE);
    }
    Ok(numbers)
}

/// The keys of several segments.
pub struct Merged {
    pub keys: Vec<ArrayRef>,
    /// For each segment, the number of each of its keys; `None` where that is its position.
    pub numbers: Vec<Option<Vec<u32>>>,
}

impl Merged {
    pub fn new(first: &[ArrayRef]) -> Self {
        Self { keys: first.to_vec(), numbers: vec![None] }
    }

    pub fn add(&mut self, added: &[ArrayRef]) -> Result<()> {
        let places = locate(added, &self.keys)?;
        if places.iter().all(Result::is_ok) {
            self.numbers.push(Some(places.into_iter().flatten().collect()));
            return Ok(());
        }
        // Where each merged key comes from: 0 is the present list and 1 the added one.
        let old_count = self.keys[0].len();
        let mut sources: Vec<(usize, usize)> = Vec::with_capacity(old_count + places.len());
        let mut moved: Vec<u32> = Vec::with_capacity(old_count);
        let mut keep_until = |end: usize, sources: &mut Vec<(usize, usize)>| {
            for old in moved.len()..end {
                moved.push(sources.len() as u32);
                sources.push((0, old));
            }
        };
        let mut added_numbers = Vec::with_capacity(places.len());
        for (position, place) in places.into_iter().enumerate() {
            match place {
                Ok(old) => keep_until(old as usize + 1, &mut sources),
                Err(before) => {
                    keep_until(before as usize, &mut sources);
                    sources.push((1, position));
                }
            }
            added_numbers.push(sources.len() as u32 - 1);
        }
        keep_until(old_count, &mut sources);
        for (part, added) in self.keys.iter_mut().zip(added) {
            *part = interleave(&[part.as_ref(), added.as_ref()], &sources)?;
        }
        for numbers in &mut self.numbers {
            match numbers {
                Some(numbers) => numbers.iter_mut().for_each(|number| *number = moved[*number as usize]),
                None => *numbers = Some(moved.clone()),
            }
        }
        self.numbers.push(Some(added_numbers));
        Ok(())
    }
}
