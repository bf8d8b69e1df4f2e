//! PostgreSQL's output functions, reading from an Arrow column.

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BooleanArray, FixedSizeBinaryArray, LargeBinaryArray,
    LargeStringArray, StringArray,
};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Date32Type, Decimal128Type, Float32Type, Float64Type, Int16Type, Int32Type,
    Int64Type, IntervalMonthDayNano, IntervalMonthDayNanoType, IntervalUnit, Time64MicrosecondType, TimeUnit,
    TimestampMicrosecondType, UInt32Type,
};
use uuid::Uuid;

use super::array::ArrayWriter;
use super::builder::JSONB_VERSION;
use super::calendar::{self, MICROSECONDS_PER_DAY, POSTGRES_EPOCH_DAYS};
use super::{Zone, bytes, decimal, float, interval};
use crate::{Result, SqlError, SqlType, json, numeric};

/// Writes a column's values as clients read them. Rows given to it must not be NULL.
pub struct ColumnWriter {
    values: Values,
    nulls: Option<NullBuffer>,
}

enum Values {
    Boolean(BooleanArray),
    SmallInt(ScalarBuffer<i16>),
    Integer(ScalarBuffer<i32>),
    BigInt(ScalarBuffer<i64>),
    Real(ScalarBuffer<f32>),
    Double(ScalarBuffer<f64>),
    Decimal(ScalarBuffer<i128>, u16),
    Numeric(LargeBinaryArray),
    Text(StringArray),
    Date(ScalarBuffer<i32>),
    Timestamp(ScalarBuffer<i64>, Option<Zone>),
    Interval(ScalarBuffer<IntervalMonthDayNano>),
    Uuid(FixedSizeBinaryArray),
    Char(LargeStringArray),
    InternalChar(StringArray),
    Jsonb(StringArray),
    Bytea(BinaryArray),
    Time(ScalarBuffer<i64>),
    Oid(ScalarBuffer<u32>),
    Array(Box<ArrayWriter>),
}

impl ColumnWriter {
    /// For the plainest type that the column can hold, which serves to show any value.
    pub fn new(column: &ArrayRef, zone: Zone) -> Result<Self> {
        Self::typed(column, SqlType::from_arrow(column.data_type()).unwrap_or(SqlType::Text), zone)
    }

    /// `zone` is the one in which `TIMESTAMPTZ` values are shown.
    pub fn typed(column: &ArrayRef, sql_type: SqlType, zone: Zone) -> Result<Self> {
        fn buffer<T: ArrowPrimitiveType>(column: &ArrayRef) -> ScalarBuffer<T::Native> {
            column.as_primitive::<T>().values().clone()
        }
        let values = match column.data_type() {
            DataType::Boolean => Values::Boolean(column.as_boolean().clone()),
            DataType::Int16 => Values::SmallInt(buffer::<Int16Type>(column)),
            DataType::Int32 => Values::Integer(buffer::<Int32Type>(column)),
            DataType::Int64 => Values::BigInt(buffer::<Int64Type>(column)),
            DataType::Float32 => Values::Real(buffer::<Float32Type>(column)),
            DataType::Float64 => Values::Double(buffer::<Float64Type>(column)),
            DataType::Decimal128(_, scale @ 0..) => {
                Values::Decimal(buffer::<Decimal128Type>(column), scale.unsigned_abs().into())
            }
            DataType::LargeBinary => Values::Numeric(column.as_binary().clone()),
            DataType::Utf8 if sql_type == SqlType::InternalChar => {
                Values::InternalChar(column.as_string().clone())
            }
            DataType::LargeUtf8 => Values::Char(column.as_string().clone()),
            DataType::Struct(fields) if *fields == json::jsonb_fields() => {
                Values::Jsonb(json::texts(column).clone())
            }
            DataType::Binary => Values::Bytea(column.as_binary().clone()),
            DataType::Time64(TimeUnit::Microsecond) => Values::Time(buffer::<Time64MicrosecondType>(column)),
            DataType::UInt32 => Values::Oid(buffer::<UInt32Type>(column)),
            DataType::List(_) if let Some(item) = sql_type.element() => {
                Values::Array(Box::new(ArrayWriter {
                    items: Self::typed(column.as_list::<i32>().values(), item, zone)?,
                    offsets: column.as_list().offsets().clone(),
                    item_oid: item.oid(),
                    is_vector: !sql_type.is_array(),
                }))
            }
            DataType::Utf8 => Values::Text(column.as_string().clone()),
            DataType::Null | DataType::Utf8View => {
                return Self::new(&arrow::compute::cast(column, &DataType::Utf8)?, zone);
            }
            DataType::Date32 => Values::Date(buffer::<Date32Type>(column)),
            DataType::Timestamp(TimeUnit::Microsecond, marker) => Values::Timestamp(
                buffer::<TimestampMicrosecondType>(column),
                marker.is_some().then_some(zone),
            ),
            DataType::Interval(IntervalUnit::MonthDayNano) => {
                Values::Interval(buffer::<IntervalMonthDayNanoType>(column))
            }
            DataType::FixedSizeBinary(16) => Values::Uuid(column.as_fixed_size_binary().clone()),
            other => return Err(SqlError::unsupported(format_args!("output of Arrow type {other}"))),
        };
        Ok(Self { values, nulls: column.nulls().filter(|nulls| nulls.null_count() > 0).cloned() })
    }

    #[inline]
    pub fn is_null(&self, row: usize) -> bool {
        self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row))
    }

    /// Appends UTF-8. Booleans are `t` and `f`, which is not what a cast to text gives.
    #[inline]
    pub fn write_text(&self, row: usize, out: &mut Vec<u8>) {
        let mut integer = |value: i64| out.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
        match &self.values {
            Values::SmallInt(values) => integer(values[row].into()),
            Values::Integer(values) => integer(values[row].into()),
            Values::BigInt(values) => integer(values[row]),
            Values::Oid(values) => integer(values[row].into()),
            Values::Boolean(values) => out.push(if values.value(row) { b't' } else { b'f' }),
            Values::Real(values) => float::write(values[row], out),
            Values::Double(values) => float::write(values[row], out),
            Values::Decimal(values, scale) => decimal::write_text(values[row], *scale, out),
            Values::Numeric(values) => numeric::write_text(values.value(row), out),
            Values::Text(values) | Values::InternalChar(values) | Values::Jsonb(values) => {
                out.extend_from_slice(values.value(row).as_bytes())
            }
            Values::Char(values) => out.extend_from_slice(values.value(row).as_bytes()),
            Values::Bytea(values) => bytes::write(values.value(row), out),
            Values::Time(values) => calendar::write_time(values[row].unsigned_abs(), out),
            Values::Array(arrays) => arrays.write_text(row, out),
            Values::Date(values) => calendar::write_date(values[row], out),
            Values::Timestamp(values, zone) => calendar::write_timestamp(values[row], zone.as_ref(), out),
            Values::Interval(values) => interval::write_text(values[row], out),
            Values::Uuid(values) => {
                let uuid = Uuid::from_slice(values.value(row)).unwrap_or_default();
                out.extend_from_slice(uuid.hyphenated().encode_lower(&mut Uuid::encode_buffer()).as_bytes());
            }
        }
    }

    #[inline]
    pub fn write_binary(&self, row: usize, out: &mut Vec<u8>) {
        match &self.values {
            Values::Boolean(values) => out.push(values.value(row).into()),
            Values::SmallInt(values) => out.extend_from_slice(&values[row].to_be_bytes()),
            Values::Integer(values) => out.extend_from_slice(&values[row].to_be_bytes()),
            Values::BigInt(values) | Values::Time(values) => {
                out.extend_from_slice(&values[row].to_be_bytes())
            }
            Values::Oid(values) => out.extend_from_slice(&values[row].to_be_bytes()),
            Values::Char(values) => out.extend_from_slice(values.value(row).as_bytes()),
            Values::InternalChar(values) => out.push(bytes::char_byte(values.value(row))),
            Values::Jsonb(values) => {
                out.push(JSONB_VERSION);
                out.extend_from_slice(values.value(row).as_bytes());
            }
            Values::Bytea(values) => out.extend_from_slice(values.value(row)),
            Values::Array(arrays) => arrays.write_binary(row, out),
            Values::Real(values) => out.extend_from_slice(&values[row].to_be_bytes()),
            Values::Double(values) => out.extend_from_slice(&values[row].to_be_bytes()),
            Values::Decimal(values, scale) => decimal::write_binary(values[row], *scale, out),
            Values::Numeric(values) => decimal::write_encoded_binary(values.value(row), out),
            Values::Text(values) => out.extend_from_slice(values.value(row).as_bytes()),
            Values::Date(values) => {
                let days = match values[row] {
                    infinite @ (i32::MIN | i32::MAX) => infinite,
                    days => days.saturating_sub(POSTGRES_EPOCH_DAYS as i32),
                };
                out.extend_from_slice(&days.to_be_bytes());
            }
            Values::Timestamp(values, _) => {
                let microseconds = match values[row] {
                    infinite @ (i64::MIN | i64::MAX) => infinite,
                    microseconds => microseconds.saturating_sub(POSTGRES_EPOCH_DAYS * MICROSECONDS_PER_DAY),
                };
                out.extend_from_slice(&microseconds.to_be_bytes());
            }
            Values::Interval(values) => {
                let value = values[row];
                out.extend_from_slice(&(value.nanoseconds / 1000).to_be_bytes());
                out.extend_from_slice(&value.days.to_be_bytes());
                out.extend_from_slice(&value.months.to_be_bytes());
            }
            Values::Uuid(values) => out.extend_from_slice(values.value(row)),
        }
    }
}
