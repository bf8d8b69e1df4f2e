//! The table of types: each PostgreSQL type with its Arrow type, OID and modifier.
//!
//! Invariant: the Arrow type alone says how values compare and hash. Field metadata only adds what
//! limits a column or names its type, such as the length of a `VARCHAR(n)`. An enum is text to all
//! but the binder, which checks and orders its labels.

use std::collections::HashMap;
use std::fmt;

use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType, Field, IntervalUnit, TimeUnit};
use serde::{Deserialize, Serialize};

use crate::ObjectId;

const ENUM_KEY: &str = "kindred.enum";
const OID_KEY: &str = "kindred.oid";
const MODIFIER_KEY: &str = "kindred.modifier";
/// PostgreSQL counts a value's length header in the modifiers of `VARCHAR`, `CHAR` and `NUMERIC`.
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
    /// `CHAR(n)`. Values keep their padding, which comparisons ignore.
    Char(Option<u32>),
    /// The one-byte `"char"` of the system catalogs, held as it prints.
    InternalChar,
    Name,
    Bytea,
    Time,
    /// A time or timestamp that is declared with this many digits after the point.
    Rounded(Clock, u8),
    Json,
    Jsonb,
    Oid,
    /// An OID that stands for the name of an object.
    Reg(Reg),
    Void,
    /// A row as a value, which exists only inside a statement. The binder knows its fields by this number.
    Record(Option<u32>),
    /// Has one dimension, which counts from 1.
    Array(Element),
    /// This and `OidVector` are arrays that count from 0.
    Int2Vector,
    OidVector,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Clock {
    Time,
    Timestamp,
    TimestampTz,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Reg {
    Class,
    Type,
    Proc,
    Procedure,
    Namespace,
    Role,
}

/// The type of an array's items, in a form that lets `SqlType` be `Copy`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Element {
    BuiltIn { oid: u32, modifier: i32 },
    Enum(ObjectId),
}

impl Element {
    pub fn sql_type(self) -> SqlType {
        match self {
            Self::BuiltIn { oid, modifier } => {
                let found = SqlType::SCALARS.into_iter().find(|scalar| scalar.oid() == oid);
                found.unwrap_or(SqlType::Text).with_modifier(modifier)
            }
            Self::Enum(id) => SqlType::Enum(id),
        }
    }
}

/// What `pg_type` says of a type that is not an array.
struct Entry {
    oid: u32,
    array_oid: u32,
    size: i16,
    /// In messages, then in `pg_type`: for the type, then for an array of it.
    names: [&'static str; 4],
}

macro_rules! entry {
    ($oid:literal, $array_oid:literal, $size:literal, $name:literal, $short:literal) => {
        Entry {
            oid: $oid,
            array_oid: $array_oid,
            size: $size,
            names: [$name, $short, concat!($name, "[]"), concat!("_", $short)],
        }
    };
}

impl SqlType {
    /// Every type but the arrays, without modifiers. Of those that share an Arrow type, the plainest is first.
    const SCALARS: [Self; 32] = [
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
        Self::Char(None),
        Self::InternalChar,
        Self::Name,
        Self::Bytea,
        Self::Time,
        Self::Json,
        Self::Jsonb,
        Self::Oid,
        Self::Reg(Reg::Class),
        Self::Reg(Reg::Type),
        Self::Reg(Reg::Proc),
        Self::Reg(Reg::Procedure),
        Self::Reg(Reg::Namespace),
        Self::Reg(Reg::Role),
        Self::Void,
        Self::Record(None),
        Self::Int2Vector,
        Self::OidVector,
    ];

    /// Every built-in type, without modifiers.
    pub fn all() -> impl Iterator<Item = Self> {
        let arrays = Self::SCALARS.into_iter().filter(|scalar| scalar.can_be_item()).map(Self::array);
        Self::SCALARS.into_iter().chain(arrays)
    }

    /// For an array, the entry of its items.
    const fn entry(self) -> Entry {
        match self {
            Self::Boolean => entry!(16, 1000, 1, "boolean", "bool"),
            Self::SmallInt => entry!(21, 1005, 2, "smallint", "int2"),
            Self::Integer => entry!(23, 1007, 4, "integer", "int4"),
            Self::BigInt => entry!(20, 1016, 8, "bigint", "int8"),
            Self::Real => entry!(700, 1021, 4, "real", "float4"),
            Self::Double => entry!(701, 1022, 8, "double precision", "float8"),
            Self::Numeric(_) => entry!(1700, 1231, -1, "numeric", "numeric"),
            Self::Text => entry!(25, 1009, -1, "text", "text"),
            Self::Varchar(_) => entry!(1043, 1015, -1, "character varying", "varchar"),
            Self::Date => entry!(1082, 1182, 4, "date", "date"),
            Self::Timestamp | Self::Rounded(Clock::Timestamp, _) => {
                entry!(1114, 1115, 8, "timestamp without time zone", "timestamp")
            }
            Self::TimestampTz | Self::Rounded(Clock::TimestampTz, _) => {
                entry!(1184, 1185, 8, "timestamp with time zone", "timestamptz")
            }
            Self::Time | Self::Rounded(Clock::Time, _) => {
                entry!(1083, 1183, 8, "time without time zone", "time")
            }
            Self::Interval => entry!(1186, 1187, 16, "interval", "interval"),
            Self::Uuid => entry!(2950, 2951, 16, "uuid", "uuid"),
            Self::Enum(_) | Self::Array(Element::Enum(_)) => entry!(25, 1009, -1, "enum", "text"),
            Self::Char(_) => entry!(1042, 1014, -1, "character", "bpchar"),
            Self::InternalChar => entry!(18, 1002, 1, "\"char\"", "char"),
            Self::Name => entry!(19, 1003, 64, "name", "name"),
            Self::Bytea => entry!(17, 1001, -1, "bytea", "bytea"),
            Self::Json => entry!(114, 199, -1, "json", "json"),
            Self::Jsonb => entry!(3802, 3807, -1, "jsonb", "jsonb"),
            Self::Oid => entry!(26, 1028, 4, "oid", "oid"),
            Self::Reg(Reg::Class) => entry!(2205, 2210, 4, "regclass", "regclass"),
            Self::Reg(Reg::Type) => entry!(2206, 2211, 4, "regtype", "regtype"),
            Self::Reg(Reg::Proc) => entry!(24, 1008, 4, "regproc", "regproc"),
            Self::Reg(Reg::Procedure) => entry!(2202, 2207, 4, "regprocedure", "regprocedure"),
            Self::Reg(Reg::Namespace) => entry!(4089, 4090, 4, "regnamespace", "regnamespace"),
            Self::Reg(Reg::Role) => entry!(4096, 4097, 4, "regrole", "regrole"),
            Self::Void => entry!(2278, 0, 4, "void", "void"),
            Self::Record(_) => entry!(2249, 2287, -1, "record", "record"),
            Self::Int2Vector => entry!(22, 0, -1, "int2vector", "int2vector"),
            Self::OidVector => entry!(30, 0, -1, "oidvector", "oidvector"),
            Self::Array(Element::BuiltIn { oid, .. }) => {
                let mut at = 0;
                while at + 1 < Self::SCALARS.len() && Self::SCALARS[at].entry().oid != oid {
                    at += 1;
                }
                Self::SCALARS[at].entry()
            }
        }
    }

    pub const fn is_array(self) -> bool {
        matches!(self, Self::Array(_))
    }

    /// Whether there are arrays of this type.
    pub const fn can_be_item(self) -> bool {
        !self.is_array() && self.entry().array_oid != 0
    }

    /// The type `self[]`, for a type that `can_be_item`. As in PostgreSQL, `t[][]` is `t[]`.
    pub const fn array(self) -> Self {
        match self {
            Self::Array(_) | Self::Int2Vector | Self::OidVector => self,
            Self::Enum(id) => Self::Array(Element::Enum(id)),
            _ => Self::Array(Element::BuiltIn { oid: self.oid(), modifier: self.modifier() }),
        }
    }

    /// The type of the items of an array or a vector.
    pub fn element(self) -> Option<Self> {
        match self {
            Self::Array(element) => Some(element.sql_type()),
            Self::Int2Vector => Some(Self::SmallInt),
            Self::OidVector => Some(Self::Oid),
            _ => None,
        }
    }

    pub const fn oid(self) -> u32 {
        if self.is_array() { self.entry().array_oid } else { self.entry().oid }
    }

    /// The name that messages use, without a modifier.
    pub fn name(self) -> &'static str {
        self.entry().names[if self.is_array() { 2 } else { 0 }]
    }

    /// The name that `pg_type` uses, such as `int4`.
    pub fn short_name(self) -> &'static str {
        self.entry().names[if self.is_array() { 3 } else { 1 }]
    }

    /// PostgreSQL's `typlen`, which is -1 where values differ in length.
    pub fn size(self) -> i16 {
        if self.is_array() { -1 } else { self.entry().size }
    }

    /// The enum that this type is, or is an array of.
    pub fn enum_id(self) -> Option<ObjectId> {
        if let Self::Enum(id) | Self::Array(Element::Enum(id)) = self { Some(id) } else { None }
    }

    pub fn from_oid(oid: u32) -> Option<Self> {
        Self::all().find(|candidate| candidate.oid() == oid)
    }

    /// PostgreSQL's `atttypmod`, which is -1 where there is none.
    pub const fn modifier(self) -> i32 {
        match self {
            Self::Numeric(Some((precision, scale))) => {
                ((precision as i32) << 16 | scale as i32) + HEADER_BYTES
            }
            Self::Varchar(Some(length)) | Self::Char(Some(length)) => length as i32 + HEADER_BYTES,
            Self::Rounded(_, digits) => digits as i32,
            Self::Record(Some(shape)) => shape as i32,
            Self::Array(Element::BuiltIn { modifier, .. }) => modifier,
            _ => -1,
        }
    }

    /// The same type with no modifier.
    pub fn base(self) -> Self {
        self.with_modifier(-1)
    }

    pub fn with_modifier(self, modifier: i32) -> Self {
        let rounded =
            |clock, plain| u8::try_from(modifier).map_or(plain, |digits| Self::Rounded(clock, digits));
        match (self, u32::try_from(modifier.saturating_sub(HEADER_BYTES)).ok()) {
            (Self::Numeric(_), bits) => Self::Numeric(bits.map(|bits| ((bits >> 16) as u16, bits as u16))),
            (Self::Varchar(_), length) => Self::Varchar(length),
            (Self::Record(None), _) => Self::Record(u32::try_from(modifier).ok()),
            (Self::Char(_), length) => Self::Char(length),
            (Self::Time | Self::Rounded(Clock::Time, _), _) => rounded(Clock::Time, Self::Time),
            (Self::Timestamp | Self::Rounded(Clock::Timestamp, _), _) => {
                rounded(Clock::Timestamp, Self::Timestamp)
            }
            (Self::TimestampTz | Self::Rounded(Clock::TimestampTz, _), _) => {
                rounded(Clock::TimestampTz, Self::TimestampTz)
            }
            (Self::Array(element), _) => element.sql_type().with_modifier(modifier).array(),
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
            Self::Text
            | Self::Varchar(_)
            | Self::Enum(_)
            | Self::InternalChar
            | Self::Name
            | Self::Json
            | Self::Void
            | Self::Record(_) => DataType::Utf8,
            Self::Char(_) => DataType::LargeUtf8,
            Self::Bytea => DataType::Binary,
            Self::Date => DataType::Date32,
            Self::Time => DataType::Time64(TimeUnit::Microsecond),
            Self::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::TimestampTz => DataType::Timestamp(TimeUnit::Microsecond, Some("+00:00".into())),
            Self::Rounded(..) => self.base().arrow(),
            Self::Interval => DataType::Interval(IntervalUnit::MonthDayNano),
            Self::Uuid => DataType::FixedSizeBinary(16),
            Self::Jsonb => DataType::Struct(crate::json::jsonb_fields()),
            Self::Oid | Self::Reg(_) => DataType::UInt32,
            // Without the modifier, so that all arrays of `NUMERIC` have one form.
            Self::Array(element) => DataType::new_list(element.sql_type().base().arrow(), true),
            Self::Int2Vector => DataType::new_list(DataType::Int16, true),
            Self::OidVector => DataType::new_list(DataType::UInt32, true),
        }
    }

    /// The plainest type whose values an Arrow type holds, if it is exactly one of ours.
    pub fn from_arrow(data_type: &DataType) -> Option<Self> {
        match *data_type {
            DataType::Decimal128(precision, scale) => {
                Some(Self::Numeric(Some((precision.into(), u16::try_from(scale).ok()?))))
            }
            DataType::List(ref item) => {
                Some(Self::from_arrow(item.data_type())?.array()).filter(|array| array.arrow() == *data_type)
            }
            _ => Self::SCALARS.into_iter().find(|candidate| candidate.arrow() == *data_type),
        }
    }

    /// A field that `of_field` reads back as this very type.
    pub fn field(self, name: &str, nullable: bool) -> Field {
        let field = Field::new(name, self.arrow(), nullable);
        if Self::from_arrow(field.data_type()) == Some(self) {
            return field;
        }
        if let Some(id) = self.enum_id() {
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
                let labels = Self::Enum(ObjectId(id.parse().ok()?));
                return Some(if field.data_type().is_nested() { labels.array() } else { labels });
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
        let name = self.name();
        match self {
            Self::Numeric(Some((precision, scale))) => write!(f, "{name}({precision},{scale})"),
            Self::Varchar(Some(length)) | Self::Char(Some(length)) => write!(f, "{name}({length})"),
            // Without a length, `character` would mean `character(1)`.
            Self::Char(None) => f.write_str("bpchar"),
            Self::Rounded(_, digits) => f.write_str(&name.replacen(' ', &format!("({digits}) "), 1)),
            Self::Array(element) => write!(f, "{}[]", element.sql_type()),
            _ => f.write_str(name),
        }
    }
}
