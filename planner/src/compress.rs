//! Keeps the rows of columns that a mask names. Deleted rows and filters both come to this.
//!
//! Arrow's filter lists the rows first, and then copies them one by one or stretch by stretch. That
//! costs several times a whole scan, so numbers are packed straight from the mask's words instead.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, ArrowPrimitiveType, BooleanArray, PrimitiveArray, downcast_primitive_array,
};
use arrow::buffer::BooleanBuffer;
use arrow::compute::FilterBuilder;
use arrow::datatypes::ArrowNativeType;
use datafusion::common::Result;

use crate::kernels::{PREFETCHED_ROWS, ahead};

const WORD_ROWS: usize = u64::BITS as usize;
/// Where fewer than one row in this many is kept, most of the cache lines need not be read at all.
const SPARSE_ONE_IN: usize = 24;

pub fn compress<'a>(columns: impl IntoIterator<Item = &'a mut ArrayRef>, mask: &BooleanBuffer) -> Result<()> {
    let kept = mask.count_set_bits();
    let (is_dense, mut others) = (kept * SPARSE_ONE_IN >= mask.len(), Vec::new());
    let words: Vec<u64> = mask.bit_chunks().iter_padded().collect();
    for column in columns {
        let whole = column.as_ref();
        let has_kept_null = whole.nulls().is_some_and(|nulls| (nulls.inner() & mask).count_set_bits() < kept);
        let packed = match is_dense && !has_kept_null {
            true => downcast_primitive_array!(whole => Some(packed(whole, &words, kept)), _ => None),
            false => None,
        };
        match packed {
            Some(packed) => *column = packed,
            None => others.push(column),
        }
    }
    let filter = FilterBuilder::new(&BooleanArray::new(mask.clone(), None));
    let filter = if others.len() > 1 { filter.optimize() } else { filter }.build();
    for column in others {
        *column = filter.filter(column)?;
    }
    Ok(())
}

fn packed<T: ArrowPrimitiveType>(column: &PrimitiveArray<T>, words: &[u64], kept: usize) -> ArrayRef {
    let values = pack(column.values(), words, kept).into();
    Arc::new(PrimitiveArray::<T>::new(values, None).with_data_type(column.data_type().clone()))
}

fn pack<T: ArrowNativeType>(values: &[T], words: &[u64], kept: usize) -> Vec<T> {
    #[cfg(target_arch = "x86_64")]
    if matches!(size_of::<T>(), 4 | 8)
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("popcnt")
    {
        // SAFETY: the processor has just been asked for these features.
        return unsafe { pack_with_avx512(values, words, kept) };
    }
    pack_plainly(values, words, kept)
}

/// Writes every value and moves on only past those that are kept, so that no branch depends on the mask.
fn pack_plainly<T: ArrowNativeType>(values: &[T], words: &[u64], kept: usize) -> Vec<T> {
    let (mut packed, mut count) = (vec![T::default(); kept + WORD_ROWS], 0);
    for (block, words) in values.chunks(PREFETCHED_ROWS).zip(words.chunks(PREFETCHED_ROWS / WORD_ROWS)) {
        for (block, &word) in ahead(block).chunks(WORD_ROWS).zip(words) {
            let (room, mut next) = (&mut packed[count..count + WORD_ROWS], 0);
            for (row, &value) in block.iter().enumerate() {
                room[next % WORD_ROWS] = value;
                next += (word >> row & 1) as usize;
            }
            count += next;
        }
    }
    packed.truncate(kept);
    packed
}

/// For values of 4 or 8 bytes.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,popcnt")]
fn pack_with_avx512<T: ArrowNativeType>(values: &[T], words: &[u64], kept: usize) -> Vec<T> {
    use std::arch::x86_64::{
        _mm512_loadu_si512, _mm512_maskz_compress_epi32, _mm512_maskz_compress_epi64, _mm512_storeu_si512,
    };
    let (lanes, mut packed) = (64 / size_of::<T>(), Vec::<T>::with_capacity(kept + PREFETCHED_ROWS));
    let (blocks, rest) = values.as_chunks::<PREFETCHED_ROWS>();
    let (words, last_words) = words.split_at(blocks.len() * PREFETCHED_ROWS / WORD_ROWS);
    for (block, words) in blocks.iter().zip(words.as_chunks::<{ PREFETCHED_ROWS / WORD_ROWS }>().0) {
        let mut count = packed.len();
        assert!(packed.capacity() - count >= PREFETCHED_ROWS);
        for (number, vector) in ahead(block).chunks_exact(lanes).enumerate() {
            let row = number * lanes;
            let bits = words[row / WORD_ROWS] >> (row % WORD_ROWS) & ((1 << lanes) - 1);
            // SAFETY: `vector` has 64 bytes, and there is room for a whole block after `packed`'s values.
            unsafe {
                let vector = _mm512_loadu_si512(vector.as_ptr().cast());
                let vector = match lanes {
                    8 => _mm512_maskz_compress_epi64(bits as u8, vector),
                    _ => _mm512_maskz_compress_epi32(bits as u16, vector),
                };
                _mm512_storeu_si512(packed.as_mut_ptr().add(count).cast(), vector);
            }
            count += bits.count_ones() as usize;
        }
        // SAFETY: each store began where the kept values of the one before ended.
        unsafe { packed.set_len(count) };
    }
    packed.extend(pack_plainly(rest, last_words, kept - packed.len()));
    packed
}
