//! Moves columns that live and die together into one allocation.
//!
//! An allocator rounds middling blocks up by as much as a quarter, and keeps them in pages that it
//! cannot give back while any neighbour lives. A large block is exact, and goes back whole.

use arrow::array::{ArrayData, make_array};
use arrow::buffer::{BooleanBuffer, Buffer, MutableBuffer, NullBuffer};

use crate::Chunk;

/// Blocks of this size are large enough to have pages of their own.
pub(crate) const BLOCK_BYTES: usize = 1 << 20;
/// Less than this is not worth a copy.
const PACKED_BYTES_MIN: usize = 64 << 10;
/// Each buffer starts on a cache line.
const ALIGNMENT_BYTES: usize = 64;

/// Buffers are copied whole, so the chunks should not be slices of larger ones.
pub(crate) fn pack<'a>(chunks: impl IntoIterator<Item = &'a mut Chunk>) {
    let columns: Vec<_> = chunks.into_iter().flat_map(|chunk| &mut chunk.columns).collect();
    let arrays: Vec<ArrayData> = columns.iter().map(|column| column.to_data()).collect();
    let padded = |buffer: &Buffer| buffer.len().next_multiple_of(ALIGNMENT_BYTES);
    let bytes = arrays.iter().flat_map(buffers_of).map(padded).sum();
    if bytes < PACKED_BYTES_MIN {
        return;
    }
    let mut block = MutableBuffer::with_capacity(bytes);
    for buffer in arrays.iter().flat_map(buffers_of) {
        block.extend_from_slice(buffer.as_slice());
        block.extend_zeros(padded(buffer) - buffer.len());
    }
    let mut rest = Buffer::from(block);
    let mut copy_of = |buffer: &Buffer| {
        let copy = rest.slice_with_length(0, buffer.len());
        rest.advance(padded(buffer));
        copy
    };
    for (column, array) in columns.into_iter().zip(arrays) {
        let buffers = array.buffers().iter().map(&mut copy_of).collect();
        let nulls = array.nulls().map(|nulls| {
            NullBuffer::new(BooleanBuffer::new(copy_of(nulls.buffer()), nulls.offset(), nulls.len()))
        });
        // SAFETY: each buffer of a valid array is replaced by an aligned one with the same bytes.
        *column = make_array(unsafe { array.into_builder().buffers(buffers).nulls(nulls).build_unchecked() });
    }
}

pub(crate) fn buffers_of(array: &ArrayData) -> impl Iterator<Item = &Buffer> {
    array.buffers().iter().chain(array.nulls().map(NullBuffer::buffer))
}
