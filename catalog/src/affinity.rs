//! The affinity hash, which is part of the storage format: `docs/architecture.md` publishes it.
//!
//! Invariant: values that SQL calls equal hash alike, whatever the width or scale of their type.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{DataType, Decimal128Type, Float32Type, Float64Type};
use bigdecimal::{BigDecimal, ToPrimitive};
use xxhash_rust::xxh3::xxh3_64;

use crate::codec::calendar::MICROSECONDS_PER_DAY;
use crate::keys::{KeyEncoder, canonical_float, widened};
use crate::numeric::Numeric;
use crate::{PartitionId, Result};

const NULL: u8 = 0;
const WHOLE: u8 = 1;
const FLOAT: u8 = 2;
const DECIMAL: u8 = 3;
const BYTES: u8 = 4;
const KEY: u8 = 5;

/// The partition of each row of `columns`, of which there must be at least one.
pub fn partitions_of(columns: &[ArrayRef], partition_count: u16) -> Result<Vec<PartitionId>> {
    let writers = columns.iter().map(value_writer).collect::<Result<Vec<_>>>()?;
    let nulls: Vec<_> = columns.iter().map(|column| column.logical_nulls()).collect();
    let mut bytes = Vec::new();
    let partition_of = |row| {
        bytes.clear();
        for (nulls, write) in nulls.iter().zip(&writers) {
            if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
                bytes.push(NULL);
            } else {
                write(row, &mut bytes);
            }
        }
        PartitionId((xxh3_64(&bytes) % u64::from(partition_count)) as u16)
    };
    Ok((0..columns[0].len()).map(partition_of).collect())
}

/// Appends the value of one row, which is not NULL.
type ValueWriter<'a> = Box<dyn Fn(usize, &mut Vec<u8>) + 'a>;

fn value_writer(column: &ArrayRef) -> Result<ValueWriter<'_>> {
    if let Some(values) = widened(column) {
        let unit = if *column.data_type() == DataType::Date32 { MICROSECONDS_PER_DAY } else { 1 };
        return Ok(Box::new(move |row, out| write_whole(values[row].saturating_mul(unit), out)));
    }
    Ok(match *column.data_type() {
        DataType::Null => Box::new(|_, out| out.push(NULL)),
        DataType::Boolean => {
            let values = column.as_boolean();
            Box::new(|row, out| write_whole(values.value(row).into(), out))
        }
        DataType::Float32 => {
            let values = column.as_primitive::<Float32Type>();
            Box::new(|row, out| write_float(values.value(row).into(), out))
        }
        DataType::Float64 => {
            let values = column.as_primitive::<Float64Type>();
            Box::new(|row, out| write_float(values.value(row), out))
        }
        DataType::Decimal128(_, scale) => {
            let values = column.as_primitive::<Decimal128Type>();
            Box::new(move |row, out| {
                write_decimal(&BigDecimal::new(values.value(row).into(), scale.into()), out)
            })
        }
        DataType::LargeBinary => {
            let values = column.as_binary::<i64>();
            Box::new(|row, out| match Numeric::decode(values.value(row)) {
                Numeric::Finite(value) => write_decimal(&value, out),
                Numeric::NaN => write_float(f64::NAN, out),
                Numeric::Infinity => write_float(f64::INFINITY, out),
                Numeric::NegativeInfinity => write_float(f64::NEG_INFINITY, out),
            })
        }
        DataType::Utf8 => {
            let values = column.as_string::<i32>();
            Box::new(|row, out| write_bytes(BYTES, values.value(row).as_bytes(), out))
        }
        DataType::FixedSizeBinary(_) => {
            let values = column.as_fixed_size_binary();
            Box::new(|row, out| write_bytes(BYTES, values.value(row), out))
        }
        DataType::LargeUtf8 => {
            let values = column.as_string::<i64>();
            Box::new(|row, out| write_bytes(BYTES, values.value(row).trim_end_matches(' ').as_bytes(), out))
        }
        DataType::Binary => {
            let values = column.as_binary::<i32>();
            Box::new(|row, out| write_bytes(BYTES, values.value(row), out))
        }
        _ => {
            let keys = KeyEncoder::new(std::slice::from_ref(column))?;
            Box::new(move |row, out| {
                out.push(KEY);
                keys.write(row, out);
            })
        }
    })
}

fn write_whole(value: i64, out: &mut Vec<u8>) {
    out.push(WHOLE);
    out.extend_from_slice(&value.to_le_bytes());
}

fn write_float(value: f64, out: &mut Vec<u8>) {
    match value.to_i64().filter(|_| value.fract() == 0.0) {
        Some(whole) => write_whole(whole, out),
        None => {
            out.push(FLOAT);
            out.extend_from_slice(&canonical_float(value).to_le_bytes());
        }
    }
}

fn write_decimal(value: &BigDecimal, out: &mut Vec<u8>) {
    match value.to_i64().filter(|_| value.is_integer()) {
        Some(whole) => write_whole(whole, out),
        None => write_bytes(DECIMAL, value.normalized().to_plain_string().as_bytes(), out),
    }
}

fn write_bytes(tag: u8, value: &[u8], out: &mut Vec<u8>) {
    out.push(tag);
    out.extend_from_slice(&(value.len() as u32).to_le_bytes());
    out.extend_from_slice(value);
}
