//! The spellings of types.

use datafusion::sql::sqlparser::ast::{
    ArrayElemTypeDef, CharacterLength, DataType, ExactNumberInfo, ObjectName, TimezoneInfo,
};
use kindred_catalog::{Reg, Result, SqlError, SqlState, SqlType};

use super::coercion::{Category, category};
use super::parse::{qualified_name, syntax_error};
use super::records::is_record;

const NUMERIC_PRECISION_MAX: u64 = 1000;
const VARCHAR_LENGTH_MAX: u64 = 10_485_760;

/// PostgreSQL's types that the parser does not know by name and Kindred lacks.
const UNBUILT: &str = "aclitem bigserial box cid cidr circle inet jsonpath line lseg macaddr macaddr8 money path pg_lsn \
    point polygon record serial serial2 serial4 serial8 smallserial tid timetz unknown xid xid8 xml";

pub fn sql_type(data_type: &DataType) -> Result<SqlType> {
    Ok(match data_type {
        DataType::Bool | DataType::Boolean => SqlType::Boolean,
        DataType::SmallInt(None) | DataType::Int2(None) => SqlType::SmallInt,
        DataType::Int(None) | DataType::Integer(None) | DataType::Int4(None) => SqlType::Integer,
        DataType::BigInt(None) | DataType::Int8(None) => SqlType::BigInt,
        DataType::Real | DataType::Float4 | DataType::Float(ExactNumberInfo::Precision(1..=24)) => {
            SqlType::Real
        }
        DataType::DoublePrecision
        | DataType::Float8
        | DataType::Float(ExactNumberInfo::None | ExactNumberInfo::Precision(25..=53)) => SqlType::Double,
        DataType::Float(_) => return Err(invalid("precision for type float must be between 1 and 53 bits")),
        DataType::Numeric(digits) | DataType::Decimal(digits) | DataType::Dec(digits) => match *digits {
            ExactNumberInfo::None => SqlType::Numeric(None),
            ExactNumberInfo::Precision(precision) => numeric(precision, 0)?,
            ExactNumberInfo::PrecisionAndScale(precision, scale) => numeric(precision, scale)?,
        },
        DataType::Text => SqlType::Text,
        DataType::Varchar(length) | DataType::CharacterVarying(length) | DataType::CharVarying(length) => {
            with_length(SqlType::Varchar(None), *length)?
        }
        DataType::Char(None) | DataType::Character(None) => SqlType::Char(Some(1)),
        DataType::Char(length) | DataType::Character(length) => with_length(SqlType::Char(None), *length)?,
        DataType::Bytea => SqlType::Bytea,
        DataType::JSON => SqlType::Json,
        DataType::JSONB => SqlType::Jsonb,
        DataType::Regclass => SqlType::Reg(Reg::Class),
        DataType::Array(ArrayElemTypeDef::SquareBracket(item, _)) => with_brackets(sql_type(item)?)?,
        DataType::Date => SqlType::Date,
        DataType::Time(digits, TimezoneInfo::None | TimezoneInfo::WithoutTimeZone) => {
            with_digits(SqlType::Time, *digits)
        }
        DataType::Timestamp(digits, TimezoneInfo::None | TimezoneInfo::WithoutTimeZone) => {
            with_digits(SqlType::Timestamp, *digits)
        }
        DataType::Timestamp(digits, _) => with_digits(SqlType::TimestampTz, *digits),
        DataType::Interval { fields: None, precision: None | Some(6) } => SqlType::Interval,
        DataType::Uuid => SqlType::Uuid,
        DataType::Custom(name, modifiers) => {
            let (schema, name) = qualified_name(name)?;
            match by_short_name(&name).filter(|_| schema.is_none_or(|schema| schema == "pg_catalog")) {
                Some(found) if modifiers.is_empty() => found,
                Some(found) => with_modifiers(found, modifiers)?,
                None if !is_unbuilt(&name) => {
                    let message = format!("type \"{name}\" does not exist");
                    return Err(SqlError::new(SqlState::UNDEFINED_OBJECT, message));
                }
                _ => return Err(unsupported(data_type)),
            }
        }
        _ => return Err(unsupported(data_type)),
    })
}

/// The type with this name in `pg_type`.
pub(super) fn by_short_name(name: &str) -> Option<SqlType> {
    SqlType::all().find(|candidate| candidate.short_name() == name).filter(|&found| !is_record(found))
}

/// Accepts the collations that compare by bytes, as all text here does.
pub fn check_collation(collation: &ObjectName, sql_type: SqlType) -> Result<()> {
    let name = qualified_name(collation)?.1;
    if category(sql_type.element().unwrap_or(sql_type)) != Category::Text {
        let message = format!("collations are not supported by type {}", sql_type.name());
        return Err(SqlError::new(SqlState::DATATYPE_MISMATCH, message));
    }
    if !["default", "pg_c_utf8", "C", "POSIX", "ucs_basic", "C.utf8"].contains(&name.as_str()) {
        return Err(
            SqlError::unsupported(format_args!("collation \"{name}\"")).hint("Text compares by its bytes.")
        );
    }
    Ok(())
}

/// The type `item[]`.
pub(super) fn with_brackets(item: SqlType) -> Result<SqlType> {
    if item.is_array() { Ok(item) } else { super::arrays::array_of(item) }
}

/// The numbers in brackets after a name such as `pg_catalog.numeric`.
fn with_modifiers(found: SqlType, modifiers: &[String]) -> Result<SqlType> {
    let numbers = modifiers.iter().map(|text| text.parse().ok()).collect::<Option<Vec<u64>>>();
    match (found, numbers.as_deref()) {
        (SqlType::Varchar(_) | SqlType::Char(_), Some(&[length])) => {
            with_length(found, Some(CharacterLength::IntegerLength { length, unit: None }))
        }
        (SqlType::Numeric(_), Some(&[precision])) => numeric(precision, 0),
        (SqlType::Numeric(_), Some(&[precision, scale])) => {
            numeric(precision, scale.try_into().unwrap_or(i64::MAX))
        }
        (SqlType::Time | SqlType::Timestamp | SqlType::TimestampTz, Some(&[digits])) => {
            Ok(with_digits(found, Some(digits)))
        }
        _ => Err(syntax_error(format!("type modifier is not allowed for type \"{}\"", found.short_name()))),
    }
}

fn with_length(text: SqlType, length: Option<CharacterLength>) -> Result<SqlType> {
    match length {
        None => Ok(text),
        Some(CharacterLength::IntegerLength { length: length @ 1..=VARCHAR_LENGTH_MAX, unit: None }) => Ok(
            if text == SqlType::Char(None) { SqlType::Char } else { SqlType::Varchar }(Some(length as u32)),
        ),
        Some(_) => {
            Err(invalid(format!("length for type {} must be from 1 to {VARCHAR_LENGTH_MAX}", text.name())))
        }
    }
}

/// A time or timestamp has at most six digits after the point.
pub(super) fn with_digits(clock: SqlType, digits: Option<u64>) -> SqlType {
    digits.map_or(clock, |digits| clock.with_modifier(digits.min(6) as i32))
}

fn is_unbuilt(name: &str) -> bool {
    name.starts_with("reg") || name.ends_with("range") || UNBUILT.split(' ').any(|known| known == name)
}

fn numeric(precision: u64, scale: i64) -> Result<SqlType> {
    if !(1..=NUMERIC_PRECISION_MAX).contains(&precision) {
        return Err(invalid(format!(
            "NUMERIC precision {precision} must be between 1 and {NUMERIC_PRECISION_MAX}"
        )));
    }
    if scale.unsigned_abs() > NUMERIC_PRECISION_MAX {
        return Err(invalid(format!("NUMERIC scale {scale} must be between -1000 and 1000")));
    }
    let scale = u16::try_from(scale).map_err(|_| SqlError::unsupported("a negative NUMERIC scale"))?;
    Ok(SqlType::Numeric(Some((precision as u16, scale))))
}

fn invalid(message: impl Into<String>) -> SqlError {
    SqlError::new(SqlState::INVALID_PARAMETER_VALUE, message)
}

fn unsupported(data_type: &DataType) -> SqlError {
    SqlError::unsupported(format_args!("type {}", data_type.to_string().to_lowercase()))
}
