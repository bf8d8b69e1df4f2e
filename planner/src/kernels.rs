//! Reduces each run of a column to an aggregate's partial state, with vector instructions.
//!
//! A kernel knows nothing of errors, NaN or infinity. Where it meets one it declines, and the
//! aggregate's own accumulator takes those rows one by one.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, ArrowPrimitiveType, AsArray, Int64Array, PrimitiveArray, downcast_primitive_array,
};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{DataType, Decimal128Type, Float32Type, Float64Type, Int16Type, Int32Type, Int64Type};

/// How many floats are summed side by side.
const LANES: usize = 8;
/// How many floats one step takes. A run up to this long costs no branch that depends on its length.
const BLOCK: usize = 32;
/// Any `BLOCK` consecutive entries keep a leading share of a block and clear the rest.
static KEEP: [u64; 2 * BLOCK] = {
    let mut keep = [0; 2 * BLOCK];
    let mut at = 0;
    while at < BLOCK {
        keep[at] = u64::MAX;
        at += 1;
    }
    keep
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kernel {
    Count,
    Sum,
    Min,
    Max,
}

impl Kernel {
    pub fn named(aggregate: &str) -> Option<Self> {
        Some(match aggregate {
            "count" => Self::Count,
            "sum" => Self::Sum,
            "min" => Self::Min,
            "max" => Self::Max,
            _ => return None,
        })
    }

    /// One state for each run of `values`, which holds no NULL. An empty run's state is NULL.
    pub fn reduce(self, values: &ArrayRef, ends: &[u32], state: &DataType) -> Option<ArrayRef> {
        match self {
            Self::Count => Some(count(ends)),
            Self::Sum => sum(values, ends, state),
            Self::Min | Self::Max if values.data_type() != state || !is_plainly_ordered(values) => None,
            Self::Min => {
                downcast_primitive_array!(values => Some(extreme(values, ends, |a, b| a < b)), _ => None)
            }
            Self::Max => {
                downcast_primitive_array!(values => Some(extreme(values, ends, |a, b| a > b)), _ => None)
            }
        }
    }
}

/// The rows of each run.
#[inline(always)]
pub fn ranges(ends: &[u32]) -> impl ExactSizeIterator<Item = Range<usize>> {
    let mut start = 0;
    ends.iter().map(move |&end| std::mem::replace(&mut start, end as usize)..end as usize)
}

pub fn count(ends: &[u32]) -> ArrayRef {
    Arc::new(Int64Array::from(ranges(ends).map(|rows| rows.len() as i64).collect::<Vec<_>>()))
}

fn sum(values: &ArrayRef, ends: &[u32], state: &DataType) -> Option<ArrayRef> {
    Some(match (values.data_type(), state) {
        (DataType::Float64, DataType::Float64) => {
            let sums = sum_floats(values.as_primitive::<Float64Type>().values(), ends)?;
            states::<Float64Type>(sums, ends, state)
        }
        (DataType::Int16, DataType::Int64) => {
            states::<Int64Type>(sum_widened(values.as_primitive::<Int16Type>().values(), ends), ends, state)
        }
        (DataType::Int32, DataType::Int64) => {
            states::<Int64Type>(sum_widened(values.as_primitive::<Int32Type>().values(), ends), ends, state)
        }
        (DataType::Int64, DataType::Decimal128(_, 0)) => states::<Decimal128Type>(
            sum_bigints(values.as_primitive::<Int64Type>().values(), ends),
            ends,
            state,
        ),
        (DataType::Decimal128(_, scale), DataType::Decimal128(_, state_scale)) if scale == state_scale => {
            let sums = sum_decimals(values.as_primitive::<Decimal128Type>().values(), ends)?;
            states::<Decimal128Type>(sums, ends, state)
        }
        _ => return None,
    })
}

fn states<T: ArrowPrimitiveType>(values: Vec<T::Native>, ends: &[u32], state: &DataType) -> ArrayRef {
    let has_empty_run =
        ends.first() == Some(&0) || ends.windows(2).fold(false, |any, pair| any | (pair[0] == pair[1]));
    let nulls = has_empty_run.then(|| ranges(ends).map(|rows| !rows.is_empty()).collect::<NullBuffer>());
    Arc::new(PrimitiveArray::<T>::new(values.into(), nulls).with_data_type(state.clone()))
}

/// Whether the machine's `<` orders these values as SQL does.
fn is_plainly_ordered(values: &ArrayRef) -> bool {
    fn has_no_nan<T: PartialOrd>(values: &[T]) -> bool {
        values.iter().fold(true, |all, value| all & value.partial_cmp(value).is_some())
    }
    match values.data_type() {
        DataType::Float32 => has_no_nan(values.as_primitive::<Float32Type>().values()),
        DataType::Float64 => has_no_nan(values.as_primitive::<Float64Type>().values()),
        other => !matches!(other, DataType::Interval(_)),
    }
}

/// How many rows a loop should take between calls of `ahead`.
pub const PREFETCHED_ROWS: usize = 128;

/// Returns `block`, having asked memory for the one a little further on. A loop that does more than
/// add keeps too few loads in flight by itself.
#[inline(always)]
pub fn ahead<T>(block: &[T]) -> &[T] {
    #[cfg(target_arch = "x86_64")]
    for line in (0..PREFETCHED_ROWS * size_of::<T>()).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        let address = block.as_ptr().wrapping_add(3 * PREFETCHED_ROWS).cast::<i8>().wrapping_add(line);
        // SAFETY: every x86-64 processor has the instruction, and it faults on no address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address) };
    }
    block
}

/// Compiles functions once for each width of vector. The widest that the processor has will run.
macro_rules! vectorized {
    ($($function:item)*) => {$(
        #[multiversion::multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2+bmi2"))]
        $function
    )*};
}
pub(crate) use vectorized;

vectorized! {
    fn sum_floats(values: &[f64], ends: &[u32]) -> Option<Vec<f64>> {
        // Adding -0 changes nothing, not even the sign of a zero.
        const NOTHING: f64 = -0.0;
        let mut sums = vec![NOTHING; ends.len()];
        for (sum, rows) in sums.iter_mut().zip(ranges(ends)) {
            let (blocks, rest) = values[rows.clone()].as_chunks::<BLOCK>();
            let mut lanes = [NOTHING; BLOCK];
            match values[rows.end - rest.len()..].first_chunk::<BLOCK>() {
                Some(block) => {
                    let keep = &KEEP[BLOCK - rest.len()..][..BLOCK];
                    for at in 0..BLOCK {
                        lanes[at] = f64::from_bits(block[at].to_bits() & keep[at] | NOTHING.to_bits() & !keep[at]);
                    }
                }
                None => *sum = rest.iter().sum(),
            }
            for block in blocks {
                for at in 0..BLOCK {
                    lanes[at] += block[at];
                }
            }
            let eight: [f64; LANES] =
                std::array::from_fn(|at| (lanes[at] + lanes[at + 8]) + (lanes[at + 16] + lanes[at + 24]));
            let four: [f64; 4] = std::array::from_fn(|at| eight[at] + eight[at + 4]);
            *sum += (four[0] + four[2]) + (four[1] + four[3]);
        }
        sums.iter().fold(true, |all, sum| all & sum.is_finite()).then_some(sums)
    }

    // A piece is far too short for these to overflow.
    fn sum_widened<T: Copy + Into<i64>>(values: &[T], ends: &[u32]) -> Vec<i64> {
        let mut sums = vec![0; ends.len()];
        for (sum, rows) in sums.iter_mut().zip(ranges(ends)) {
            *sum = values[rows].iter().map(|&value| value.into()).sum::<i64>();
        }
        sums
    }

    // The two halves are summed apart, since no vector instruction adds 128 bits.
    fn sum_bigints(values: &[i64], ends: &[u32]) -> Vec<i128> {
        let mut sums = vec![0; ends.len()];
        for (sum, rows) in sums.iter_mut().zip(ranges(ends)) {
            let (mut high, mut low) = (0, 0);
            for &value in &values[rows] {
                high += value >> 32;
                low += value & 0xffff_ffff;
            }
            *sum = (i128::from(high) << 32) + i128::from(low);
        }
        sums
    }

    fn extremes<T: Copy + Default, F: Fn(T, T) -> bool>(values: &[T], ends: &[u32], beats: F) -> Vec<T> {
        let better = |best: T, value: T| if beats(value, best) { value } else { best };
        let mut results = vec![T::default(); ends.len()];
        for (result, rows) in results.iter_mut().zip(ranges(ends)) {
            let Some(&first) = values[rows.clone()].first() else { continue };
            let (chunks, rest) = values[rows].as_chunks::<LANES>();
            let mut lanes = [first; LANES];
            for chunk in chunks {
                for at in 0..LANES {
                    lanes[at] = better(lanes[at], chunk[at]);
                }
            }
            *result = lanes.iter().chain(rest).copied().fold(first, better);
        }
        results
    }
}

fn sum_decimals(values: &[i128], ends: &[u32]) -> Option<Vec<i128>> {
    let mut overflowed = false;
    let sum = |rows: Range<usize>| {
        values[rows].iter().fold(0, |sum: i128, &value: &i128| {
            let (sum, overflow) = sum.overflowing_add(value);
            overflowed |= overflow;
            sum
        })
    };
    let sums = ranges(ends).map(sum).collect();
    (!overflowed).then_some(sums)
}

fn extreme<T: ArrowPrimitiveType>(
    values: &PrimitiveArray<T>,
    ends: &[u32],
    beats: impl Fn(T::Native, T::Native) -> bool,
) -> ArrayRef {
    states::<T>(extremes(values.values(), ends, beats), ends, values.data_type())
}
