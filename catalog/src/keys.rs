//! The canonical form of keys, which serves order, uniqueness and merging.
//!
//! Invariant: two keys have equal bytes exactly when SQL groups them together, and their bytes
//! sort as the values do, with NULL last. Integers of every width share one form, as do floats.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::{
    DataType, Date32Type, Decimal128Type, Float32Type, Float64Type, Int16Type, Int32Type, Int64Type,
    TimeUnit, TimestampMicrosecondType,
};

use crate::{Result, SqlError, numeric};

const PRESENT: u8 = 1;
const NULL: u8 = 2;

/// The canonical bytes of many keys.
#[derive(Clone, Debug, Default)]
pub struct KeyBytes {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl KeyBytes {
    /// Encodes one key per row of `columns`, of which there must be at least one.
    pub fn encode(columns: &[ArrayRef]) -> Result<Self> {
        let writers = columns.iter().map(value_writer).collect::<Result<Vec<_>>>()?;
        let rows = columns[0].len();
        let mut keys =
            Self { bytes: Vec::with_capacity(rows * 9 * columns.len()), ends: Vec::with_capacity(rows) };
        for row in 0..rows {
            for (column, write) in columns.iter().zip(&writers) {
                if column.is_null(row) {
                    keys.bytes.push(NULL);
                } else {
                    keys.bytes.push(PRESENT);
                    write(row, &mut keys.bytes);
                }
            }
            keys.ends.push(keys.bytes.len());
        }
        Ok(keys)
    }

    pub fn get(&self, row: usize) -> &[u8] {
        &self.bytes[row.checked_sub(1).map_or(0, |previous| self.ends[previous])..self.ends[row]]
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        (0..self.ends.len()).map(|row| self.get(row))
    }
}

/// The column as 64-bit integers that sort as its canonical bytes do, if it is of such a type and
/// has no NULL. Comparing these is several times quicker than comparing bytes.
pub fn as_integers(column: &ArrayRef) -> Option<ScalarBuffer<i64>> {
    if column.null_count() > 0 { None } else { widened(column) }
}

/// The values of an integer, date or timestamp column, whatever its NULL slots hold.
pub(crate) fn widened(column: &ArrayRef) -> Option<ScalarBuffer<i64>> {
    fn widen<T: Copy + Into<i64>>(values: &[T]) -> ScalarBuffer<i64> {
        values.iter().map(|&value| value.into()).collect()
    }
    Some(match column.data_type() {
        DataType::Int16 => widen(column.as_primitive::<Int16Type>().values()),
        DataType::Int32 => widen(column.as_primitive::<Int32Type>().values()),
        DataType::Date32 => widen(column.as_primitive::<Date32Type>().values()),
        DataType::Int64 => column.as_primitive::<Int64Type>().values().clone(),
        DataType::Timestamp(TimeUnit::Microsecond, _) => {
            column.as_primitive::<TimestampMicrosecondType>().values().clone()
        }
        _ => return None,
    })
}

/// The one representative of the floats that SQL calls equal to `value`.
pub(crate) fn canonical_float(value: f64) -> f64 {
    if value.is_nan() { f64::from_bits(0x7ff8 << 48) } else { value + 0.0 }
}

/// Appends the value of one row, which is not NULL.
pub(crate) type ValueWriter<'a> = Box<dyn Fn(usize, &mut Vec<u8>) + 'a>;

fn value_writer(column: &ArrayRef) -> Result<ValueWriter<'_>> {
    fn write_float(value: f64, out: &mut Vec<u8>) {
        let bits = canonical_float(value).to_bits();
        out.extend_from_slice(&(if bits >> 63 == 1 { !bits } else { bits | 1 << 63 }).to_be_bytes());
    }
    if let Some(values) = widened(column) {
        return Ok(Box::new(move |row, out| out.extend_from_slice(&(values[row] ^ i64::MIN).to_be_bytes())));
    }
    Ok(match column.data_type() {
        DataType::Boolean => {
            let values = column.as_boolean();
            Box::new(|row, out| out.push(values.value(row).into()))
        }
        DataType::Float32 => {
            let values = column.as_primitive::<Float32Type>();
            Box::new(|row, out| write_float(values.value(row).into(), out))
        }
        DataType::Float64 => {
            let values = column.as_primitive::<Float64Type>();
            Box::new(|row, out| write_float(values.value(row), out))
        }
        DataType::Decimal128(..) => {
            let values = column.as_primitive::<Decimal128Type>();
            Box::new(|row, out| out.extend_from_slice(&(values.value(row) ^ i128::MIN).to_be_bytes()))
        }
        DataType::LargeBinary => {
            let values = column.as_binary::<i64>();
            Box::new(|row, out| out.extend_from_slice(numeric::key(values.value(row))))
        }
        DataType::Utf8 => {
            let values = column.as_string::<i32>();
            // Text never holds a zero byte, so one ends it.
            Box::new(|row, out| {
                out.extend_from_slice(values.value(row).as_bytes());
                out.push(0);
            })
        }
        DataType::FixedSizeBinary(_) => {
            let values = column.as_fixed_size_binary();
            Box::new(|row, out| out.extend_from_slice(values.value(row)))
        }
        other => return Err(unsupported_key(other)),
    })
}

pub(crate) fn unsupported_key(data_type: &DataType) -> SqlError {
    let name = crate::SqlType::from_arrow(data_type).map_or("unknown", |sql_type| sql_type.name());
    SqlError::unsupported(format_args!("a key or affinity of type {name}"))
}
