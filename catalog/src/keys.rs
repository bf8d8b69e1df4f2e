//! The canonical form of keys, which serves order, uniqueness and merging.
//!
//! Invariant: two keys have equal bytes exactly when SQL groups them together, and their bytes
//! sort as the values do, with NULL last. Integers of every width share one form, as do floats.

use std::cmp::Ordering;

use arrow::array::{
    Array, ArrayRef, ArrowPrimitiveType, AsArray, BinaryArray, FixedSizeBinaryArray, LargeBinaryArray,
    LargeStringArray, StringArray,
};
use arrow::buffer::{BooleanBuffer, NullBuffer, OffsetBuffer, ScalarBuffer};
use arrow::datatypes::{
    DataType, Date32Type, Decimal128Type, Float32Type, Float64Type, Int16Type, Int32Type, Int64Type,
    IntervalMonthDayNano, IntervalMonthDayNanoType, IntervalUnit, Time64MicrosecondType, TimeUnit,
    TimestampMicrosecondType, UInt32Type,
};

use crate::codec::calendar::MICROSECONDS_PER_DAY;
use crate::{Result, SqlError, json, numeric};

const END: u8 = 0;
const PRESENT: u8 = 1;
const NULL: u8 = 2;

/// Spells the key of any row of some columns, which it does not copy.
#[derive(Clone, Debug)]
pub struct KeyEncoder(Vec<(Part, Option<NullBuffer>)>);

#[derive(Clone, Debug)]
enum Part {
    Boolean(BooleanBuffer),
    Short(ScalarBuffer<i16>),
    Integer(ScalarBuffer<i32>),
    Long(ScalarBuffer<i64>),
    Real(ScalarBuffer<f32>),
    Double(ScalarBuffer<f64>),
    Decimal(ScalarBuffer<i128>),
    Numeric(LargeBinaryArray),
    Text(StringArray),
    Uuid(FixedSizeBinaryArray),
    Rare(Box<RarePart>),
}

/// Kept apart, so that the loop over the usual types stays small.
#[derive(Clone, Debug)]
enum RarePart {
    Oid(ScalarBuffer<u32>),
    Interval(ScalarBuffer<IntervalMonthDayNano>),
    Char(LargeStringArray),
    Bytea(BinaryArray),
    Jsonb(StringArray),
    Array(OffsetBuffer<i32>, KeyEncoder),
}

impl RarePart {
    fn new(column: &ArrayRef) -> Result<Self> {
        Ok(match column.data_type() {
            DataType::UInt32 => Self::Oid(column.as_primitive::<UInt32Type>().values().clone()),
            DataType::Interval(IntervalUnit::MonthDayNano) => {
                Self::Interval(column.as_primitive::<IntervalMonthDayNanoType>().values().clone())
            }
            DataType::LargeUtf8 => Self::Char(column.as_string().clone()),
            DataType::Binary => Self::Bytea(column.as_binary().clone()),
            DataType::Struct(fields) if *fields == json::jsonb_fields() => {
                Self::Jsonb(json::texts(column).clone())
            }
            DataType::List(_) => {
                let lists = column.as_list::<i32>();
                Self::Array(lists.offsets().clone(), KeyEncoder::new(std::slice::from_ref(lists.values()))?)
            }
            other => return Err(unsupported_key(other)),
        })
    }

    #[inline(never)]
    fn spell(&self, row: usize, out: &mut impl Sink) {
        match self {
            Self::Oid(values) => out.put(&(i64::from(values[row]) ^ i64::MIN).to_be_bytes()),
            Self::Interval(values) => out.put(&(interval_span(values[row]) ^ i128::MIN).to_be_bytes()),
            Self::Char(values) => {
                out.put(values.value(row).trim_end_matches(' ').as_bytes());
                out.put(&[END]);
            }
            Self::Bytea(values) => {
                for stretch in values.value(row).split_inclusive(|&byte| byte == END) {
                    out.put(stretch);
                    out.put(if stretch.ends_with(&[END]) { &[PRESENT] } else { &[] });
                }
                out.put(&[END, END]);
            }
            Self::Jsonb(values) => out.put(&json::key(values.value(row))),
            Self::Array(offsets, items) => {
                (offsets[row]..offsets[row + 1]).for_each(|item| items.spell(item as usize, out));
                out.put(&[END]);
            }
        }
    }
}

impl KeyEncoder {
    pub fn new(columns: &[ArrayRef]) -> Result<Self> {
        fn buffer<T: ArrowPrimitiveType>(column: &ArrayRef) -> ScalarBuffer<T::Native> {
            column.as_primitive::<T>().values().clone()
        }
        let part = |column: &ArrayRef| {
            let part = match column.data_type() {
                DataType::Boolean => Part::Boolean(column.as_boolean().values().clone()),
                DataType::Int16 => Part::Short(buffer::<Int16Type>(column)),
                DataType::Int32 => Part::Integer(buffer::<Int32Type>(column)),
                DataType::Date32 => Part::Integer(buffer::<Date32Type>(column)),
                DataType::Int64 => Part::Long(buffer::<Int64Type>(column)),
                DataType::Timestamp(TimeUnit::Microsecond, _) => {
                    Part::Long(buffer::<TimestampMicrosecondType>(column))
                }
                DataType::Float32 => Part::Real(buffer::<Float32Type>(column)),
                DataType::Float64 => Part::Double(buffer::<Float64Type>(column)),
                DataType::Decimal128(..) => Part::Decimal(buffer::<Decimal128Type>(column)),
                DataType::LargeBinary => Part::Numeric(column.as_binary().clone()),
                DataType::Utf8 => Part::Text(column.as_string().clone()),
                DataType::FixedSizeBinary(_) => Part::Uuid(column.as_fixed_size_binary().clone()),
                DataType::Time64(TimeUnit::Microsecond) => {
                    Part::Long(buffer::<Time64MicrosecondType>(column))
                }
                _ => Part::Rare(Box::new(RarePart::new(column)?)),
            };
            Ok((part, column.nulls().cloned()))
        };
        columns.iter().map(part).collect::<Result<_>>().map(Self)
    }

    /// Appends the key of `row`.
    #[inline]
    pub fn write(&self, row: usize, out: &mut Vec<u8>) {
        self.spell(row, out);
    }

    /// How the key of `row` compares with the bytes of another, without writing it out.
    #[inline]
    pub fn compare(&self, row: usize, key: &[u8]) -> Ordering {
        let mut comparison = Comparison { rest: key, order: Ordering::Equal };
        self.spell(row, &mut comparison);
        comparison.order
    }

    #[inline(always)]
    fn spell(&self, row: usize, out: &mut impl Sink) {
        let whole = |value: i64| (value ^ i64::MIN).to_be_bytes();
        let float = |value: f64| {
            let bits = canonical_float(value).to_bits();
            (if bits >> 63 == 1 { !bits } else { bits | 1 << 63 }).to_be_bytes()
        };
        for (part, nulls) in &self.0 {
            if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
                out.put(&[NULL]);
                continue;
            }
            out.put(&[PRESENT]);
            match part {
                Part::Boolean(values) => out.put(&[values.value(row).into()]),
                Part::Short(values) => out.put(&whole(values[row].into())),
                Part::Integer(values) => out.put(&whole(values[row].into())),
                Part::Long(values) => out.put(&whole(values[row])),
                Part::Real(values) => out.put(&float(values[row].into())),
                Part::Double(values) => out.put(&float(values[row])),
                Part::Decimal(values) => out.put(&(values[row] ^ i128::MIN).to_be_bytes()),
                Part::Numeric(values) => out.put(numeric::key(values.value(row))),
                Part::Uuid(values) => out.put(values.value(row)),
                Part::Rare(part) => part.spell(row, out),
                // Text never holds a zero byte, so one ends it.
                Part::Text(values) => {
                    out.put(values.value(row).as_bytes());
                    out.put(&[END]);
                }
            }
        }
    }
}

/// Takes a key's bytes, a part at a time.
trait Sink {
    fn put(&mut self, bytes: &[u8]);
}

impl Sink for Vec<u8> {
    #[inline(always)]
    fn put(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }
}

/// No key is a prefix of another, so two that agree until one ends are equal.
struct Comparison<'a> {
    rest: &'a [u8],
    order: Ordering,
}

impl Sink for Comparison<'_> {
    #[inline(always)]
    fn put(&mut self, bytes: &[u8]) {
        if self.order.is_eq() {
            self.order = match self.rest.split_off(..bytes.len()) {
                Some(theirs) => bytes.cmp(theirs),
                None => bytes.cmp(self.rest),
            };
        }
    }
}

/// The canonical bytes of many keys.
#[derive(Clone, Debug, Default)]
pub struct KeyBytes {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl KeyBytes {
    /// Encodes one key per row of `columns`, of which there must be at least one.
    pub fn encode(columns: &[ArrayRef]) -> Result<Self> {
        let (encoder, rows) = (KeyEncoder::new(columns)?, columns[0].len());
        let mut keys =
            Self { bytes: Vec::with_capacity(rows * 9 * columns.len()), ends: Vec::with_capacity(rows) };
        for row in 0..rows {
            encoder.write(row, &mut keys.bytes);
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
pub fn widened(column: &ArrayRef) -> Option<ScalarBuffer<i64>> {
    fn widen<T: Copy + Into<i64>>(values: &[T]) -> ScalarBuffer<i64> {
        values.iter().map(|&value| value.into()).collect()
    }
    Some(match column.data_type() {
        DataType::Int16 => widen(column.as_primitive::<Int16Type>().values()),
        DataType::Int32 => widen(column.as_primitive::<Int32Type>().values()),
        DataType::Date32 => widen(column.as_primitive::<Date32Type>().values()),
        DataType::UInt32 => widen(column.as_primitive::<UInt32Type>().values()),
        DataType::Int64 => column.as_primitive::<Int64Type>().values().clone(),
        DataType::Time64(TimeUnit::Microsecond) => {
            column.as_primitive::<Time64MicrosecondType>().values().clone()
        }
        DataType::Timestamp(TimeUnit::Microsecond, _) => {
            column.as_primitive::<TimestampMicrosecondType>().values().clone()
        }
        _ => return None,
    })
}

/// The microseconds by which intervals compare, at 30 days a month.
pub fn interval_span(span: IntervalMonthDayNano) -> i128 {
    (i128::from(span.months) * 30 + i128::from(span.days)) * i128::from(MICROSECONDS_PER_DAY)
        + i128::from(span.nanoseconds / 1000)
}

/// Whether equal values are identical, and ordered alike by Arrow. Not so `0` and `-0`, or `1.0` and `1.00`.
pub fn has_one_spelling(data_type: &DataType) -> bool {
    !data_type.is_floating()
        && !data_type.is_nested()
        && !matches!(data_type, DataType::LargeBinary | DataType::LargeUtf8 | DataType::Interval(_))
}

/// The one representative of the floats that SQL calls equal to `value`.
pub(crate) fn canonical_float(value: f64) -> f64 {
    if value.is_nan() { f64::from_bits(0x7ff8 << 48) } else { value + 0.0 }
}

fn unsupported_key(data_type: &DataType) -> SqlError {
    let name = crate::SqlType::from_arrow(data_type).map_or("unknown", |sql_type| sql_type.name());
    SqlError::unsupported(format_args!("a key or affinity of type {name}"))
}
