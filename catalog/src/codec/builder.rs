//! PostgreSQL's input functions, appending to an Arrow column.

use std::mem::take;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, BinaryBuilder, BooleanArray, FixedSizeBinaryArray, LargeBinaryArray, LargeStringBuilder,
    NullBufferBuilder, PrimitiveArray, StringArray,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Date32Type, Decimal128Type, Float32Type, Float64Type, Int16Type, Int32Type,
    Int64Type, IntervalMonthDayNano, IntervalMonthDayNanoType, Time64MicrosecondType,
    TimestampMicrosecondType, UInt32Type,
};
use uuid::Uuid;

use super::array::ArrayBuilder;
use super::bytes::{char_byte, char_text};
use super::calendar::{self, DATES, MICROSECONDS_PER_DAY, POSTGRES_EPOCH_DAYS, TIMESTAMPS};
use super::datetime::{self, Context};
use super::{Zone, decimal, float, integer, interval, invalid_encoding, invalid_syntax, text_of, trim};
use crate::numeric::Literal;
use crate::{Result, SqlError, SqlState, SqlType, json};

const NAME_BYTES_MAX: usize = 63;
pub(super) const JSONB_VERSION: u8 = 1;

/// Builds a column from values as clients send them. A value that is refused leaves no trace.
pub struct ColumnBuilder {
    sql_type: SqlType,
    context: Context,
    values: Values,
    nulls: NullBufferBuilder,
}

enum Values {
    Boolean(Vec<bool>),
    SmallInt(Vec<i16>),
    Integer(Vec<i32>),
    BigInt(Vec<i64>),
    Real(Vec<f32>),
    Double(Vec<f64>),
    Decimal { values: Vec<i128>, precision: u16, scale: u16 },
    Numeric { bytes: Vec<u8>, offsets: Vec<i64>, modifier: Option<(u16, u16)> },
    Text { bytes: Vec<u8>, offsets: Vec<i32>, characters_max: usize },
    Date(Vec<i32>),
    Timestamp { values: Vec<i64>, with_zone: bool },
    Interval(Vec<IntervalMonthDayNano>),
    Uuid(Vec<[u8; 16]>),
    Char(LargeStringBuilder, Option<u32>),
    Bytea(BinaryBuilder),
    Time(Vec<i64>),
    Oid(Vec<u32>),
    Array(Box<ArrayBuilder>),
}

impl ColumnBuilder {
    /// `zone` is that of `TIMESTAMPTZ` text which names none. `capacity` is in rows.
    pub fn new(sql_type: SqlType, zone: Zone, capacity: usize) -> Self {
        fn offsets<T: Default>(capacity: usize) -> Vec<T> {
            let mut offsets = Vec::with_capacity(capacity + 1);
            offsets.push(T::default());
            offsets
        }
        let bytes = || Vec::with_capacity(capacity * 8);
        let values = match sql_type {
            SqlType::Boolean => Values::Boolean(Vec::with_capacity(capacity)),
            SqlType::SmallInt => Values::SmallInt(Vec::with_capacity(capacity)),
            SqlType::Integer => Values::Integer(Vec::with_capacity(capacity)),
            SqlType::BigInt => Values::BigInt(Vec::with_capacity(capacity)),
            SqlType::Real => Values::Real(Vec::with_capacity(capacity)),
            SqlType::Double => Values::Double(Vec::with_capacity(capacity)),
            SqlType::Numeric(Some((precision, scale))) if sql_type.arrow() != DataType::LargeBinary => {
                Values::Decimal { values: Vec::with_capacity(capacity), precision, scale }
            }
            SqlType::Numeric(modifier) => {
                Values::Numeric { bytes: bytes(), offsets: offsets(capacity), modifier }
            }
            SqlType::Varchar(Some(length)) => {
                Values::Text { bytes: bytes(), offsets: offsets(capacity), characters_max: length as usize }
            }
            SqlType::Text
            | SqlType::Varchar(None)
            | SqlType::Enum(_)
            | SqlType::InternalChar
            | SqlType::Name
            | SqlType::Json
            | SqlType::Jsonb
            | SqlType::Void
            | SqlType::Record(_) => {
                Values::Text { bytes: bytes(), offsets: offsets(capacity), characters_max: usize::MAX }
            }
            SqlType::Date => Values::Date(Vec::with_capacity(capacity)),
            SqlType::Timestamp | SqlType::TimestampTz => Values::Timestamp {
                values: Vec::with_capacity(capacity),
                with_zone: sql_type == SqlType::TimestampTz,
            },
            SqlType::Interval => Values::Interval(Vec::with_capacity(capacity)),
            SqlType::Uuid => Values::Uuid(Vec::with_capacity(capacity)),
            SqlType::Char(length) => {
                Values::Char(LargeStringBuilder::with_capacity(capacity, capacity * 8), length)
            }
            SqlType::Bytea => Values::Bytea(BinaryBuilder::with_capacity(capacity, capacity * 8)),
            SqlType::Time => Values::Time(Vec::with_capacity(capacity)),
            SqlType::Rounded(..) => Self::new(sql_type.base(), zone.clone(), capacity).values,
            SqlType::Oid | SqlType::Reg(_) => Values::Oid(Vec::with_capacity(capacity)),
            SqlType::Array(_) | SqlType::Int2Vector | SqlType::OidVector => {
                let item = sql_type.element().unwrap_or(SqlType::Text);
                let mut items = Self::new(item, zone.clone(), capacity);
                if let SqlType::Numeric(modifier) = item {
                    items.values = Values::Numeric { bytes: bytes(), offsets: offsets(capacity), modifier };
                }
                Values::Array(Box::new(ArrayBuilder::new(sql_type, items)))
            }
        };
        Self {
            sql_type,
            context: Context { zone, now: None },
            values,
            nulls: NullBufferBuilder::new(capacity),
        }
    }

    /// Gives `now`, `today`, `tomorrow` and `yesterday` a meaning; without it they are refused.
    pub fn at(mut self, now_microseconds: i64) -> Self {
        self.context.now = Some(now_microseconds);
        if let Values::Array(arrays) = &mut self.values {
            arrays.items.context.now = self.context.now;
        }
        self
    }

    #[inline]
    pub fn push_text(&mut self, text: &str) -> Result<()> {
        match &mut self.values {
            Values::Boolean(values) => values.push(parse_boolean(text)?),
            Values::SmallInt(values) => values.push(integer::parse(text, SqlType::SmallInt)?),
            Values::Integer(values) => values.push(integer::parse(text, SqlType::Integer)?),
            Values::BigInt(values) => values.push(integer::parse(text, SqlType::BigInt)?),
            Values::Real(values) => values.push(float::parse(text)?),
            Values::Double(values) => values.push(float::parse(text)?),
            Values::Decimal { values, precision, scale } => {
                values.push(decimal::parse(text, *precision, *scale)?)
            }
            Values::Numeric { bytes, offsets, modifier } => {
                Literal::parse(text)?.encode(*modifier, bytes)?;
                offsets.push(bytes.len() as i64);
            }
            Values::Text { bytes, offsets, characters_max } => {
                let rewritten;
                let text = match self.sql_type {
                    _ if text.len() > *characters_max => fit_length(text, *characters_max, self.sql_type)?,
                    SqlType::Name => &text[..text.floor_char_boundary(NAME_BYTES_MAX)],
                    SqlType::Void => "",
                    SqlType::Record(_) => return Err(SqlError::unsupported("input of a record")),
                    SqlType::Json => json::check(text).map(|()| text)?,
                    SqlType::Jsonb => {
                        rewritten = json::normalize(text)?;
                        &rewritten
                    }
                    SqlType::InternalChar => {
                        rewritten = char_text(char_byte(text));
                        &rewritten
                    }
                    _ => text,
                };
                refuse_zero(text)?;
                offsets.push(i32::try_from(bytes.len() + text.len()).map_err(|_| too_much_text())?);
                bytes.extend_from_slice(text.as_bytes());
            }
            Values::Char(values, length) => {
                refuse_zero(text)?;
                match length.map(|length| length as usize) {
                    Some(length) => {
                        let text = fit_length(text, length, self.sql_type)?;
                        values.append_value([text, &" ".repeat(length - text.chars().count())].concat());
                    }
                    None => values.append_value(text),
                }
            }
            Values::Bytea(_) => return self.push_binary(&super::bytes::parse(text)?),
            Values::Time(values) => values.push(datetime::parse_time(text, &self.context)?),
            Values::Oid(values) => values.push(integer::parse_oid(text)?),
            Values::Array(arrays) => arrays.push_text(text)?,
            Values::Date(values) => values.push(datetime::parse_date(text, &self.context)?),
            Values::Timestamp { values, with_zone } => {
                values.push(datetime::parse_timestamp(text, &self.context, *with_zone)?)
            }
            Values::Interval(values) => values.push(interval::parse(text)?),
            Values::Uuid(values) => {
                values.push(parse_uuid(text).ok_or_else(|| invalid_syntax("uuid", text))?)
            }
        }
        self.nulls.append_non_null();
        Ok(())
    }

    pub fn push_binary(&mut self, binary: &[u8]) -> Result<()> {
        let out_of_range =
            |name| SqlError::new(SqlState::DATETIME_FIELD_OVERFLOW, format!("{name} out of range"));
        match &mut self.values {
            Values::Boolean(values) => values.push(exactly(binary)? != [0]),
            Values::SmallInt(values) => values.push(i16::from_be_bytes(exactly(binary)?)),
            Values::Integer(values) => values.push(i32::from_be_bytes(exactly(binary)?)),
            Values::BigInt(values) => values.push(i64::from_be_bytes(exactly(binary)?)),
            Values::Real(values) => values.push(float::with_one_nan(f32::from_be_bytes(exactly(binary)?))),
            Values::Double(values) => values.push(float::with_one_nan(f64::from_be_bytes(exactly(binary)?))),
            Values::Decimal { values, precision, scale } => {
                values.push(decimal::read_binary(binary)?.to_decimal(*precision, *scale)?);
            }
            Values::Numeric { bytes, offsets, modifier } => {
                decimal::read_binary(binary)?.encode(*modifier, bytes)?;
                offsets.push(bytes.len() as i64);
            }
            Values::Text { .. } | Values::Char(..) => {
                return match (self.sql_type, binary) {
                    (SqlType::InternalChar, _) => {
                        self.push_text(&char_text(u8::from_be_bytes(exactly(binary)?)))
                    }
                    (SqlType::Jsonb, [JSONB_VERSION, text @ ..]) => self.push_text(text_of(text)?),
                    (SqlType::Jsonb, _) => Err(SqlError::new(
                        SqlState::INVALID_BINARY_REPRESENTATION,
                        "unsupported jsonb version number",
                    )),
                    _ => self.push_text(text_of(binary)?),
                };
            }
            Values::Bytea(values) => {
                i32::try_from(values.values_slice().len() + binary.len()).map_err(|_| too_much_text())?;
                values.append_value(binary);
            }
            Values::Time(values) => values.push(match i64::from_be_bytes(exactly(binary)?) {
                time @ 0..=MICROSECONDS_PER_DAY => time,
                _ => return Err(out_of_range("time")),
            }),
            Values::Oid(values) => values.push(u32::from_be_bytes(exactly(binary)?)),
            Values::Array(arrays) => arrays.push_binary(binary)?,
            Values::Date(values) => values.push(match i32::from_be_bytes(exactly(binary)?) {
                infinite @ (i32::MIN | i32::MAX) => infinite,
                days => Some(i64::from(days) + POSTGRES_EPOCH_DAYS)
                    .filter(|days| DATES.contains(days))
                    .ok_or_else(|| out_of_range("date"))? as i32,
            }),
            Values::Timestamp { values, .. } => values.push(match i64::from_be_bytes(exactly(binary)?) {
                infinite @ (i64::MIN | i64::MAX) => infinite,
                microseconds => microseconds
                    .checked_add(POSTGRES_EPOCH_DAYS * MICROSECONDS_PER_DAY)
                    .filter(|microseconds| TIMESTAMPS.contains(microseconds))
                    .ok_or_else(|| out_of_range("timestamp"))?,
            }),
            Values::Interval(values) => {
                let parts = i128::from_be_bytes(exactly(binary)?);
                let nanoseconds =
                    ((parts >> 64) as i64).checked_mul(1000).ok_or_else(|| out_of_range("interval"))?;
                values.push(IntervalMonthDayNano::new(parts as i32, (parts >> 32) as i32, nanoseconds));
            }
            Values::Uuid(values) => values.push(exactly(binary)?),
        }
        self.nulls.append_non_null();
        Ok(())
    }

    pub fn push_null(&mut self) {
        match &mut self.values {
            Values::Boolean(values) => values.push(false),
            Values::SmallInt(values) => values.push(0),
            Values::Integer(values) | Values::Date(values) => values.push(0),
            Values::BigInt(values) | Values::Timestamp { values, .. } | Values::Time(values) => {
                values.push(0)
            }
            Values::Char(values, _) => values.append_null(),
            Values::Bytea(values) => values.append_null(),
            Values::Oid(values) => values.push(0),
            Values::Array(arrays) => arrays.push_null(),
            Values::Real(values) => values.push(0.0),
            Values::Double(values) => values.push(0.0),
            Values::Decimal { values, .. } => values.push(0),
            Values::Numeric { bytes, offsets, .. } => offsets.push(bytes.len() as i64),
            Values::Text { bytes, offsets, .. } => offsets.push(bytes.len() as i32),
            Values::Interval(values) => values.push(IntervalMonthDayNano::ZERO),
            Values::Uuid(values) => values.push([0; 16]),
        }
        self.nulls.append_null();
    }

    /// Takes the column, of type `SqlType::arrow()`, and leaves the builder empty.
    pub fn finish(&mut self) -> ArrayRef {
        fn primitive<T: ArrowPrimitiveType>(
            values: &mut Vec<T::Native>,
            nulls: Option<NullBuffer>,
            of: SqlType,
        ) -> ArrayRef {
            Arc::new(PrimitiveArray::<T>::new(take(values).into(), nulls).with_data_type(of.arrow()))
        }
        let (nulls, of) = (self.nulls.finish(), self.sql_type);
        if let (SqlType::Rounded(_, digits), Values::Timestamp { values, .. } | Values::Time(values)) =
            (of, &mut self.values)
        {
            values
                .iter_mut()
                .for_each(|value| *value = calendar::round(*value, digits, of.base() != SqlType::Time));
        }
        match &mut self.values {
            Values::Boolean(values) => Arc::new(BooleanArray::new(take(values).into(), nulls)),
            Values::SmallInt(values) => primitive::<Int16Type>(values, nulls, of),
            Values::Integer(values) => primitive::<Int32Type>(values, nulls, of),
            Values::BigInt(values) => primitive::<Int64Type>(values, nulls, of),
            Values::Real(values) => primitive::<Float32Type>(values, nulls, of),
            Values::Double(values) => primitive::<Float64Type>(values, nulls, of),
            Values::Decimal { values, .. } => primitive::<Decimal128Type>(values, nulls, of),
            Values::Numeric { bytes, offsets, .. } => {
                let offsets = OffsetBuffer::new(std::mem::replace(offsets, vec![0]).into());
                Arc::new(LargeBinaryArray::new(offsets, take(bytes).into(), nulls))
            }
            Values::Text { bytes, offsets, .. } => {
                let offsets = OffsetBuffer::new(std::mem::replace(offsets, vec![0]).into());
                let texts = Arc::new(StringArray::new(offsets, take(bytes).into(), nulls));
                if of == SqlType::Jsonb { json::jsonb_column(texts) } else { texts }
            }
            Values::Char(values, _) => Arc::new(values.finish()),
            Values::Bytea(values) => Arc::new(values.finish()),
            Values::Time(values) => primitive::<Time64MicrosecondType>(values, nulls, of),
            Values::Oid(values) => primitive::<UInt32Type>(values, nulls, of),
            Values::Array(arrays) => arrays.finish(nulls),
            Values::Date(values) => primitive::<Date32Type>(values, nulls, of),
            Values::Timestamp { values, .. } => primitive::<TimestampMicrosecondType>(values, nulls, of),
            Values::Interval(values) => primitive::<IntervalMonthDayNanoType>(values, nulls, of),
            Values::Uuid(values) => {
                Arc::new(FixedSizeBinaryArray::new(16, take(values).into_flattened().into(), nulls))
            }
        }
    }
}

#[inline]
fn refuse_zero(text: &str) -> Result<()> {
    if text.bytes().fold(false, |found, byte| found | (byte == 0)) {
        Err(invalid_encoding(&[0]))
    } else {
        Ok(())
    }
}

fn exactly<const N: usize>(binary: &[u8]) -> Result<[u8; N]> {
    binary.try_into().map_err(|_| {
        SqlError::new(SqlState::INVALID_BINARY_REPRESENTATION, "incorrect binary data format")
            .detail(format!("Expected {N} bytes, but got {}.", binary.len()))
    })
}

/// Any unambiguous start of true, false, yes, no, on or off; or 1 or 0.
fn parse_boolean(text: &str) -> Result<bool> {
    let given = trim(text).as_bytes();
    let starts = |word: &str, least: usize| {
        given.len() >= least
            && word.as_bytes().get(..given.len()).is_some_and(|start| start.eq_ignore_ascii_case(given))
    };
    if starts("true", 1) || starts("1", 1) || starts("yes", 1) || starts("on", 2) {
        Ok(true)
    } else if starts("false", 1) || starts("0", 1) || starts("no", 1) || starts("off", 2) {
        Ok(false)
    } else {
        Err(invalid_syntax("boolean", text))
    }
}

/// 32 hex digits, with a hyphen allowed after any group of four, and optional braces.
fn parse_uuid(text: &str) -> Option<[u8; 16]> {
    if let (36, Ok(uuid)) = (text.len(), Uuid::try_parse(text)) {
        return Some(uuid.into_bytes());
    }
    let mut rest = text.strip_prefix('{').map_or(Some(text), |inner| inner.strip_suffix('}'))?.as_bytes();
    let mut digits = [[0; 4]; 8];
    for (index, group) in digits.iter_mut().enumerate() {
        let start = rest.strip_prefix(b"-").filter(|_| index > 0).unwrap_or(rest);
        (*group, rest) = start.split_first_chunk().map(|(group, rest)| (*group, rest))?;
    }
    Uuid::try_parse_ascii(digits.as_flattened()).ok().filter(|_| rest.is_empty()).map(Uuid::into_bytes)
}

/// Spaces beyond the length are dropped, as the SQL standard says; anything else is an error.
fn fit_length(text: &str, characters_max: usize, sql_type: SqlType) -> Result<&str> {
    let end = text.char_indices().nth(characters_max).map_or(text.len(), |(end, _)| end);
    if text[end..].bytes().all(|byte| byte == b' ') {
        return Ok(&text[..end]);
    }
    let message = format!("value too long for type {sql_type}");
    Err(SqlError::new(SqlState::STRING_DATA_RIGHT_TRUNCATION, message))
}

#[cold]
pub(super) fn too_much_text() -> SqlError {
    SqlError::new(
        SqlState::PROGRAM_LIMIT_EXCEEDED,
        "a batch cannot hold more than 2 GiB of text in one column",
    )
}
