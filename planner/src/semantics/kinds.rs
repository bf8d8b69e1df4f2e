//! Typed readers of argument columns and builders of result columns, from which `overloads!`
//! turns a formula for one row into a kernel.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BinaryBuilder, BooleanArray, FixedSizeBinaryBuilder,
    LargeBinaryBuilder, LargeStringArray, NullBufferBuilder, PrimitiveBuilder, StringArray, StringBuilder,
};
use arrow::buffer::{NullBuffer, OffsetBuffer, ScalarBuffer};
use arrow::datatypes::{self, ArrowPrimitiveType};
use datafusion::logical_expr::ColumnarValue;
use kindred_catalog::codec::array::list_column;
use kindred_catalog::codec::{TEXT_BYTES_MAX, Zone};
use kindred_catalog::{Result, SqlError, SqlState, SqlType, json, numeric};

use super::arrays::{Lists, check_items};
use super::decimal::Numerics;

/// A column of one SQL type, opened for reading.
pub(super) trait Kind: Sized {
    const TYPE: SqlType;
    const IS_SESSION_ZONE: bool = false;
    type Value<'a>
    where
        Self: 'a;

    fn open(array: &ArrayRef) -> Result<Self>;
    /// The row must not be NULL.
    fn get(&self, row: usize) -> Result<Self::Value<'_>>;
}

/// Makes a column of a kind from values of type `V`.
pub(super) trait Build<V> {
    fn build(rows: usize, value: impl FnMut(usize) -> Result<Option<V>>) -> Result<ArrayRef>;
}

/// A column, or a constant that stands for every row.
pub(super) struct Argument<K> {
    column: K,
    nulls: Option<NullBuffer>,
    /// Zero for a constant, and else all ones.
    row_mask: usize,
}

impl<K: Kind> Argument<K> {
    pub fn new(value: Option<&ColumnarValue>) -> Result<Self> {
        let (array, row_mask) = match value {
            Some(ColumnarValue::Array(array)) => (array.clone(), usize::MAX),
            Some(ColumnarValue::Scalar(scalar)) => (scalar.to_array().map_err(SqlError::internal)?, 0),
            None => return Err(SqlError::internal("a function lacks an argument")),
        };
        Ok(Self { column: K::open(&array)?, nulls: array.nulls().cloned(), row_mask })
    }

    #[inline]
    pub fn is_null(&self, row: usize) -> bool {
        self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row & self.row_mask))
    }

    #[inline]
    pub fn get(&self, row: usize) -> Result<K::Value<'_>> {
        self.column.get(row & self.row_mask)
    }
}

macro_rules! primitive_kinds {
    ($($kind:ident: $arrow:ident, $finish:expr;)*) => {$(
        pub(super) struct $kind(ScalarBuffer<<datatypes::$arrow as ArrowPrimitiveType>::Native>);

        impl Kind for $kind {
            const TYPE: SqlType = SqlType::$kind;
            type Value<'a> = <datatypes::$arrow as ArrowPrimitiveType>::Native;

            fn open(array: &ArrayRef) -> Result<Self> {
                Ok(Self(array.as_primitive::<datatypes::$arrow>().values().clone()))
            }

            #[inline]
            fn get(&self, row: usize) -> Result<Self::Value<'_>> {
                Ok(self.0[row])
            }
        }

        impl Build<<datatypes::$arrow as ArrowPrimitiveType>::Native> for $kind {
            fn build(
                rows: usize,
                mut value: impl FnMut(usize) -> Result<Option<<datatypes::$arrow as ArrowPrimitiveType>::Native>>,
            ) -> Result<ArrayRef> {
                let mut builder =
                    PrimitiveBuilder::<datatypes::$arrow>::with_capacity(rows).with_data_type(Self::TYPE.arrow());
                for row in 0..rows {
                    builder.append_option(value(row)?.map($finish));
                }
                Ok(Arc::new(builder.finish()))
            }
        }
    )*};
}

primitive_kinds! {
    SmallInt: Int16Type, std::convert::identity;
    Integer: Int32Type, std::convert::identity;
    BigInt: Int64Type, std::convert::identity;
    Real: Float32Type, std::convert::identity;
    Double: Float64Type, super::arithmetic::canonical;
    Oid: UInt32Type, std::convert::identity;
    Time: Time64MicrosecondType, std::convert::identity;
    Date: Date32Type, std::convert::identity;
    Timestamp: TimestampMicrosecondType, std::convert::identity;
    TimestampTz: TimestampMicrosecondType, std::convert::identity;
    Interval: IntervalMonthDayNanoType, std::convert::identity;
}

pub(super) struct Boolean(BooleanArray);

impl Kind for Boolean {
    const TYPE: SqlType = SqlType::Boolean;
    type Value<'a> = bool;

    fn open(array: &ArrayRef) -> Result<Self> {
        Ok(Self(array.as_boolean().clone()))
    }

    fn get(&self, row: usize) -> Result<bool> {
        Ok(self.0.value(row))
    }
}

impl Build<bool> for Boolean {
    fn build(rows: usize, value: impl FnMut(usize) -> Result<Option<bool>>) -> Result<ArrayRef> {
        Ok(Arc::new((0..rows).map(value).collect::<Result<BooleanArray>>()?))
    }
}

pub(super) struct Text(StringArray);

impl Kind for Text {
    const TYPE: SqlType = SqlType::Text;
    type Value<'a> = &'a str;

    fn open(array: &ArrayRef) -> Result<Self> {
        Ok(Self(array.as_string().clone()))
    }

    #[inline]
    fn get(&self, row: usize) -> Result<&str> {
        Ok(self.0.value(row))
    }
}

/// Refuses a text before it is made, if it would be too long.
pub(super) fn check_length(bytes: usize) -> Result<()> {
    if bytes > TEXT_BYTES_MAX {
        return Err(SqlError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, "requested length too large"));
    }
    Ok(())
}

impl<V: AsRef<str>> Build<V> for Text {
    fn build(rows: usize, mut value: impl FnMut(usize) -> Result<Option<V>>) -> Result<ArrayRef> {
        let mut builder = StringBuilder::with_capacity(rows, rows * 8);
        for row in 0..rows {
            let text = value(row)?;
            check_length(builder.values_slice().len() + text.as_ref().map_or(0, |text| text.as_ref().len()))?;
            builder.append_option(text);
        }
        Ok(Arc::new(builder.finish()))
    }
}

/// Kinds that are read and built as text.
macro_rules! text_kinds {
    ($($kind:ident: $finish:expr;)*) => {$(
        pub(super) struct $kind(StringArray);

        impl Kind for $kind {
            const TYPE: SqlType = SqlType::$kind;
            type Value<'a> = &'a str;

            fn open(array: &ArrayRef) -> Result<Self> {
                Ok(Self(json::texts(array).clone()))
            }

            fn get(&self, row: usize) -> Result<&str> {
                Ok(self.0.value(row))
            }
        }

        impl<V: AsRef<str>> Build<V> for $kind {
            fn build(rows: usize, value: impl FnMut(usize) -> Result<Option<V>>) -> Result<ArrayRef> {
                Text::build(rows, value).map($finish)
            }
        }
    )*};
}

text_kinds! {
    Json: std::convert::identity;
    Jsonb: json::jsonb_column;
}

/// A `CHAR(n)`, with its padding.
pub(super) struct Char(LargeStringArray);

impl Kind for Char {
    const TYPE: SqlType = SqlType::Char(None);
    type Value<'a> = &'a str;

    fn open(array: &ArrayRef) -> Result<Self> {
        Ok(Self(array.as_string().clone()))
    }

    fn get(&self, row: usize) -> Result<&str> {
        Ok(self.0.value(row))
    }
}

pub(super) struct Bytea(BinaryArray);

impl Kind for Bytea {
    const TYPE: SqlType = SqlType::Bytea;
    type Value<'a> = &'a [u8];

    fn open(array: &ArrayRef) -> Result<Self> {
        Ok(Self(array.as_binary().clone()))
    }

    fn get(&self, row: usize) -> Result<&[u8]> {
        Ok(self.0.value(row))
    }
}

impl<V: AsRef<[u8]>> Build<V> for Bytea {
    fn build(rows: usize, mut value: impl FnMut(usize) -> Result<Option<V>>) -> Result<ArrayRef> {
        let mut builder = BinaryBuilder::with_capacity(rows, rows * 8);
        for row in 0..rows {
            let bytes = value(row)?;
            check_length(
                builder.values_slice().len() + bytes.as_ref().map_or(0, |bytes| bytes.as_ref().len()),
            )?;
            builder.append_option(bytes);
        }
        Ok(Arc::new(builder.finish()))
    }
}

pub(super) struct ArrayOf<K>(Lists, K);

impl<K: Kind> Kind for ArrayOf<K> {
    const TYPE: SqlType = K::TYPE.array();
    type Value<'a>
        = Vec<Option<K::Value<'a>>>
    where
        K: 'a;

    fn open(array: &ArrayRef) -> Result<Self> {
        let lists = Lists::new(&array.clone().into())?;
        K::open(&lists.items).map(|items| Self(lists, items))
    }

    fn get(&self, row: usize) -> Result<Self::Value<'_>> {
        let item = |at| self.0.items.is_valid(at).then(|| self.1.get(at)).transpose();
        self.0.range(row).unwrap_or_default().map(item).collect()
    }
}

impl<V, K: Build<V>> Build<Vec<Option<V>>> for ArrayOf<K> {
    fn build(
        rows: usize,
        mut value: impl FnMut(usize) -> Result<Option<Vec<Option<V>>>>,
    ) -> Result<ArrayRef> {
        let (mut items, mut offsets, mut nulls) = (Vec::new(), vec![0], NullBufferBuilder::new(rows));
        for row in 0..rows {
            let array = value(row)?;
            nulls.append(array.is_some());
            items.extend(array.into_iter().flatten());
            check_items(items.len())?;
            offsets.push(items.len() as i32);
        }
        let items = K::build(items.len(), |at| Ok(items[at].take()))?;
        Ok(list_column(items, OffsetBuffer::new(offsets.into()), nulls.finish()))
    }
}

pub(super) struct Numeric(Numerics);

impl Kind for Numeric {
    const TYPE: SqlType = SqlType::Numeric(None);
    type Value<'a> = numeric::Numeric;

    fn open(array: &ArrayRef) -> Result<Self> {
        Ok(Self(Numerics::new(array)))
    }

    fn get(&self, row: usize) -> Result<numeric::Numeric> {
        Ok(self.0.get(row))
    }
}

/// A value that can be written as a `NUMERIC`.
pub(super) trait Encode {
    fn encode_into(self, out: &mut Vec<u8>) -> Result<()>;
}

impl Encode for numeric::Numeric {
    fn encode_into(self, out: &mut Vec<u8>) -> Result<()> {
        self.checked().map(|value| value.encode(out))
    }
}

impl<V: Encode> Build<V> for Numeric {
    fn build(rows: usize, mut value: impl FnMut(usize) -> Result<Option<V>>) -> Result<ArrayRef> {
        let (mut builder, mut bytes) = (LargeBinaryBuilder::with_capacity(rows, rows * 12), Vec::new());
        for row in 0..rows {
            bytes.clear();
            let written = value(row)?.map(|value| value.encode_into(&mut bytes)).transpose()?;
            builder.append_option(written.map(|()| &bytes));
        }
        Ok(Arc::new(builder.finish()))
    }
}

pub(super) struct Uuid(arrow::array::FixedSizeBinaryArray);

impl Kind for Uuid {
    const TYPE: SqlType = SqlType::Uuid;
    type Value<'a> = uuid::Uuid;

    fn open(array: &ArrayRef) -> Result<Self> {
        Ok(Self(array.as_fixed_size_binary().clone()))
    }

    fn get(&self, row: usize) -> Result<uuid::Uuid> {
        uuid::Uuid::from_slice(self.0.value(row)).map_err(SqlError::internal)
    }
}

impl Build<uuid::Uuid> for Uuid {
    fn build(rows: usize, mut value: impl FnMut(usize) -> Result<Option<uuid::Uuid>>) -> Result<ArrayRef> {
        let mut builder = FixedSizeBinaryBuilder::with_capacity(rows, 16);
        for row in 0..rows {
            match value(row)? {
                Some(uuid) => builder.append_value(uuid.as_bytes())?,
                None => builder.append_null(),
            }
        }
        Ok(Arc::new(builder.finish()))
    }
}

/// A way to read a text argument that is usually the same in every row, such as a format.
pub(super) trait Reading {
    const IS_SESSION_ZONE: bool = false;
    type Meaning;

    fn read(text: &str) -> Result<Self::Meaning>;
}

/// A text column that is read again only where it changes.
pub(super) struct Parsed<R: Reading> {
    texts: StringArray,
    last: RefCell<Option<(usize, Rc<R::Meaning>)>>,
    reading: PhantomData<R>,
}

impl<R: Reading> Kind for Parsed<R> {
    const TYPE: SqlType = SqlType::Text;
    const IS_SESSION_ZONE: bool = R::IS_SESSION_ZONE;
    type Value<'a>
        = Rc<R::Meaning>
    where
        R: 'a;

    fn open(array: &ArrayRef) -> Result<Self> {
        Ok(Self { texts: array.as_string().clone(), last: RefCell::new(None), reading: PhantomData })
    }

    #[inline]
    fn get(&self, row: usize) -> Result<Rc<R::Meaning>> {
        let mut last = self.last.borrow_mut();
        match &*last {
            Some((seen, meaning)) if *seen == row || self.texts.value(*seen) == self.texts.value(row) => {
                Ok(meaning.clone())
            }
            _ => Ok(last.insert((row, Rc::new(R::read(self.texts.value(row))?))).1.clone()),
        }
    }
}

pub(super) struct ZoneSetting;

impl Reading for ZoneSetting {
    const IS_SESSION_ZONE: bool = true;
    type Meaning = Zone;

    fn read(text: &str) -> Result<Zone> {
        Zone::parse(text)
    }
}

pub(super) struct ZoneName;

impl Reading for ZoneName {
    type Meaning = Zone;

    fn read(text: &str) -> Result<Zone> {
        Zone::parse_in_expression(text)
    }
}

/// The last argument of an overload that depends on the session's time zone. The binder adds it.
pub(super) type SessionZone = Parsed<ZoneSetting>;
pub(super) type NamedZone = Parsed<ZoneName>;
