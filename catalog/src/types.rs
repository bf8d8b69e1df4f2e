//! The table of types: each PostgreSQL type with its Arrow type, OID and modifier.
//!
//! Invariant: the Arrow type alone says how values compare, hash and print. Field metadata only
//! adds what limits a column, such as the length of a `VARCHAR(n)`. An enum is text to all but the
//! binder, which checks and orders its labels.

use std::collections::HashMap;
use std::fmt;

use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType, Field, IntervalUnit, TimeUnit};
use serde::{Deserialize, Serialize};

use crate::ObjectId;

const ENUM_KEY: &str = "kindred.enum";
const OID_KEY: &str = "kindred.oid";
const MODIFIER_KEY: &str = "kindred.modifier";
/// PostgreSQL counts a value's length header in the modifiers of `VARCHAR` and `NUMERIC`.
const HEADER_BYTES: i32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum SqlType {
    Boolean,
    SmallInt,
    Integer,
    BigInt,
    Real,
    Double,
    /// Precision and scale, if declared.
    Numeric(Option<(u16, u16)>),
    Text,
    /// The most characters a value may have, if declared.
    Varchar(Option<u32>),
    Date,
    Timestamp,
    TimestampTz,
    Interval,
    Uuid,
    /// Its values are its labels, and clients are told that they are text.
    Enum(ObjectId),
}

impl SqlType {
    /// Every type, without modifiers. `Text` precedes `Varchar`, which shares its Arrow type.
    const ALL: [Self; 14] = [
        Self::Boolean,
        Self::SmallInt,
        Self::Integer,
        Self::BigInt,
        Self::Real,
        Self::Double,
        Self::Numeric(None),
        Self::Text,
        Self::Varchar(None),
        Self::Date,
        Self::Timestamp,
        Self::TimestampTz,
        Self::Interval,
        Self::Uuid,
    ];

    /// OID, name in messages, and name in `pg_type`.
    fn entry(self) -> (u32, &'static str, &'static str) {
        match self {
            Self::Boolean => (16, "boolean", "bool"),
            Self::SmallInt => (21, "smallint", "int2"),
            Self::Integer => (23, "integer", "int4"),
            Self::BigInt => (20, "bigint", "int8"),
            Self::Real => (700, "real", "float4"),
            Self::Double => (701, "double precision", "float8"),
            Self::Numeric(_) => (1700, "numeric", "numeric"),
            Self::Text => (25, "text", "text"),
            Self::Varchar(_) => (1043, "character varying", "varchar"),
            Self::Date => (1082, "date", "date"),
            Self::Timestamp => (1114, "timestamp without time zone", "timestamp"),
            Self::TimestampTz => (1184, "timestamp with time zone", "timestamptz"),
            Self::Interval => (1186, "interval", "interval"),
            Self::Uuid => (2950, "uuid", "uuid"),
            Self::Enum(_) => (25, "enum", "text"),
        }
    }

    pub fn oid(self) -> u32 {
        self.entry().0
    }

    /// The name that messages use, without a modifier.
    pub fn name(self) -> &'static str {
        self.entry().1
    }

    /// The name that `pg_type` uses, such as `int4`.
    pub fn short_name(self) -> &'static str {
        self.entry().2
    }

    pub fn enum_id(self) -> Option<ObjectId> {
        if let Self::Enum(id) = self { Some(id) } else { None }
    }

    pub fn from_oid(oid: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|candidate| candidate.oid() == oid)
    }

    /// PostgreSQL's `atttypmod`, which is -1 where there is none.
    pub fn modifier(self) -> i32 {
        match self {
            Self::Numeric(Some((precision, scale))) => {
                (i32::from(precision) << 16 | i32::from(scale)) + HEADER_BYTES
            }
            Self::Varchar(Some(length)) => length as i32 + HEADER_BYTES,
            _ => -1,
        }
    }

    /// The same type with no modifier.
    pub fn base(self) -> Self {
        self.with_modifier(-1)
    }

    fn with_modifier(self, modifier: i32) -> Self {
        match (self, u32::try_from(modifier - HEADER_BYTES).ok()) {
            (Self::Numeric(_), bits) => Self::Numeric(bits.map(|bits| ((bits >> 16) as u16, bits as u16))),
            (Self::Varchar(_), length) => Self::Varchar(length),
            _ => self,
        }
    }

    pub fn arrow(self) -> DataType {
        match self {
            Self::Boolean => DataType::Boolean,
            Self::SmallInt => DataType::Int16,
            Self::Integer => DataType::Int32,
            Self::BigInt => DataType::Int64,
            Self::Real => DataType::Float32,
            Self::Double => DataType::Float64,
            Self::Numeric(Some((precision, scale)))
                if precision <= u16::from(DECIMAL128_MAX_PRECISION) && scale <= precision =>
            {
                DataType::Decimal128(precision as u8, scale as i8)
            }
            // See `crate::numeric` for the bytes.
            Self::Numeric(_) => DataType::LargeBinary,
            Self::Text | Self::Varchar(_) | Self::Enum(_) => DataType::Utf8,
            Self::Date => DataType::Date32,
            Self::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::TimestampTz => DataType::Timestamp(TimeUnit::Microsecond, Some("+00:00".into())),
            Self::Interval => DataType::Interval(IntervalUnit::MonthDayNano),
            Self::Uuid => DataType::FixedSizeBinary(16),
        }
    }

    /// The type whose values an Arrow type holds, if it is exactly one of ours.
    pub fn from_arrow(data_type: &DataType) -> Option<Self> {
        match *data_type {
            DataType::Decimal128(precision, scale) => {
                Some(Self::Numeric(Some((precision.into(), u16::try_from(scale).ok()?))))
            }
            _ => Self::ALL.into_iter().find(|candidate| candidate.arrow() == *data_type),
        }
    }

    /// A field that `of_field` reads back as this very type.
    pub fn field(self, name: &str, nullable: bool) -> Field {
        let field = Field::new(name, self.arrow(), nullable);
        if Self::from_arrow(field.data_type()) == Some(self) {
            return field;
        }
        if let Self::Enum(id) = self {
            return field.with_metadata(HashMap::from([(ENUM_KEY.to_owned(), id.to_string())]));
        }
        field.with_metadata(HashMap::from([
            (OID_KEY.to_owned(), self.oid().to_string()),
            (MODIFIER_KEY.to_owned(), self.modifier().to_string()),
        ]))
    }

    pub fn of_field(field: &Field) -> Option<Self> {
        let declared = || {
            if let Some(id) = field.metadata().get(ENUM_KEY) {
                return Some(Self::Enum(ObjectId(id.parse().ok()?)));
            }
            let base = Self::from_oid(field.metadata().get(OID_KEY)?.parse().ok()?)?;
            Some(base.with_modifier(field.metadata().get(MODIFIER_KEY)?.parse().ok()?))
        };
        declared()
            .filter(|declared| declared.arrow() == *field.data_type())
            .or_else(|| Self::from_arrow(field.data_type()))
    }
}

impl fmt::Display for SqlType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        match self {
            Self::Numeric(Some((precision, scale))) => write!(f, "({precision},{scale})"),
            Self::Varchar(Some(length)) => write!(f, "({length})"),
            _ => Ok(()),
        }
    }
}
