//! One row as bytes: the form of small writes in messages, in the log and at the head of a copy.
//!
//! Each value is a byte that says whether it is present, then its Arrow bytes. Values of varying
//! length have that length first, in 32 bits. An array is its count of items and then each item, as a
//! value of varying length. All numbers are little-endian.

use arrow::array::{
    Array, ArrayData, ArrayRef, AsArray, BooleanBufferBuilder, NullBufferBuilder, make_array,
};
use arrow::buffer::{Buffer, MutableBuffer, OffsetBuffer};
use arrow::datatypes::DataType;
use bytes::Bytes;
use kindred_catalog::codec::array::list_column;
use kindred_catalog::keys::KeyEncoder;
use kindred_catalog::{PartitionId, Result, SqlError, Table, json};
use serde::{Deserialize, Serialize};

use crate::Chunk;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    pub partition: PartitionId,
    /// The canonical bytes of its stored key.
    pub key: Bytes,
    pub values: Bytes,
}

impl Row {
    /// The rows of `chunk`, which has the columns of `shape`.
    pub fn encode_all(shape: &Table, chunk: &Chunk, partitions: &[PartitionId]) -> Result<Vec<Self>> {
        let keys = KeyEncoder::new(&chunk.project(&shape.sort_columns()))?;
        let (values, mut buffer) =
            (RowEncoder::new(&chunk.columns[..shape.columns.len()]), Vec::with_capacity(128));
        let encode = |(row, &partition)| {
            buffer.clear();
            keys.write(row, &mut buffer);
            let key_length = buffer.len();
            values.write(row, &mut buffer);
            let mut values = Bytes::copy_from_slice(&buffer);
            Self { partition, key: values.split_to(key_length), values }
        };
        Ok(partitions.iter().enumerate().map(encode).collect())
    }

    pub fn bytes(&self) -> usize {
        self.key.len() + self.values.len()
    }

    /// The columns of `shape`, from the `values` of some rows.
    pub fn decode_all<'a>(shape: &Table, values: impl Iterator<Item = &'a [u8]>) -> Result<Chunk> {
        let mut unread: Vec<&[u8]> = values.collect();
        let columns = shape.columns.iter().map(|column| decode_column(column.sql_type.arrow(), &mut unread));
        Ok(Chunk { columns: columns.collect::<Result<_>>()?, rows: unread.len() })
    }
}

/// The size of each value, if all have the same.
fn width_of(data_type: &DataType) -> Option<usize> {
    match *data_type {
        DataType::FixedSizeBinary(width) => Some(width as usize),
        _ => data_type.primitive_width(),
    }
}

/// Each column, with its width and its bytes if its values are all of one size.
#[derive(Debug)]
pub(crate) struct RowEncoder(Vec<(ArrayRef, Option<(usize, Buffer)>)>);

impl RowEncoder {
    pub(crate) fn new(columns: &[ArrayRef]) -> Self {
        let fixed = |column: &ArrayRef, width| {
            let data = column.to_data();
            (width, data.buffers()[0].slice(data.offset() * width))
        };
        let part = |column: &ArrayRef| {
            (column.clone(), width_of(column.data_type()).map(|width| fixed(column, width)))
        };
        Self(columns.iter().map(part).collect())
    }

    pub(crate) fn write(&self, row: usize, out: &mut Vec<u8>) {
        for (column, fixed) in &self.0 {
            let is_present = column.is_valid(row);
            out.push(is_present.into());
            let mut sized = |value: &[u8]| {
                out.extend_from_slice(&(value.len() as u32).to_le_bytes());
                out.extend_from_slice(value);
            };
            match (fixed, column.data_type()) {
                _ if !is_present => {}
                (Some((width, bytes)), _) => out.extend_from_slice(&bytes[row * width..][..*width]),
                (None, DataType::Boolean) => out.push(column.as_boolean().value(row).into()),
                (None, DataType::Utf8 | DataType::Struct(_)) => {
                    sized(json::texts(column).value(row).as_bytes())
                }
                (None, DataType::LargeUtf8) => sized(column.as_string::<i64>().value(row).as_bytes()),
                (None, DataType::Binary) => sized(column.as_binary::<i32>().value(row)),
                (None, DataType::List(_)) => write_items(column.as_list::<i32>().value(row), out),
                (None, _) => sized(column.as_binary::<i64>().value(row)),
            }
        }
    }
}

fn write_items(items: ArrayRef, out: &mut Vec<u8>) {
    out.extend_from_slice(&(items.len() as u32).to_le_bytes());
    let encoder = RowEncoder::new(std::slice::from_ref(&items));
    for item in 0..items.len() {
        let start = out.len() + 4;
        out.resize(start, 0);
        encoder.write(item, out);
        let length = (out.len() - start) as u32;
        out[start - 4..start].copy_from_slice(&length.to_le_bytes());
    }
}

/// Takes the next value off each row.
fn decode_column(data_type: DataType, rows: &mut [&[u8]]) -> Result<ArrayRef> {
    fn take<'a>(row: &mut &'a [u8], length: usize) -> Result<&'a [u8]> {
        row.split_off(..length).ok_or_else(|| SqlError::internal("a row ends too soon"))
    }
    fn take_length(row: &mut &[u8]) -> Result<usize> {
        Ok(take(row, 4)?.first_chunk().copied().map_or(0, u32::from_le_bytes) as usize)
    }
    if let DataType::Struct(_) = data_type {
        return decode_column(DataType::Utf8, rows).map(json::jsonb_column);
    }
    let (count, mut nulls) = (rows.len(), NullBufferBuilder::new(rows.len()));
    let mut is_present = |row: &mut &[u8]| {
        let is_present = take(row, 1)? != [0];
        nulls.append(is_present);
        Ok::<_, SqlError>(is_present)
    };
    if let DataType::List(item) = &data_type {
        let (mut offsets, mut items) = (vec![0], Vec::new());
        for row in rows {
            for _ in 0..if is_present(row)? { take_length(row)? } else { 0 } {
                items.push(take_length(row).and_then(|length| take(row, length))?);
            }
            offsets.push(items.len() as i32);
        }
        let items = decode_column(item.data_type().clone(), &mut items)?;
        return Ok(list_column(items, OffsetBuffer::new(offsets.into()), nulls.finish()));
    }
    let buffers = if let Some(width) = width_of(&data_type) {
        let mut values = MutableBuffer::new(count * width);
        for row in rows {
            if is_present(row)? {
                values.extend_from_slice(take(row, width)?)
            } else {
                values.extend_zeros(width)
            }
        }
        vec![values.into()]
    } else if data_type == DataType::Boolean {
        let mut values = BooleanBufferBuilder::new(count);
        for row in rows {
            values.append(is_present(row)? && take(row, 1)? != [0]);
        }
        vec![values.finish().into_inner()]
    } else {
        let (mut offsets, mut values) = (vec![0], Vec::new());
        for row in rows {
            if is_present(row)? {
                let length = take_length(row)?;
                values.extend_from_slice(take(row, length)?);
            }
            offsets.push(values.len() as i64);
        }
        let offsets = match data_type {
            DataType::Utf8 | DataType::Binary => offsets.iter().map(|&offset| offset as i32).collect(),
            _ => Buffer::from_vec(offsets),
        };
        vec![offsets, Buffer::from_vec(values)]
    };
    Ok(make_array(ArrayData::builder(data_type).len(count).buffers(buffers).nulls(nulls.finish()).build()?))
}
