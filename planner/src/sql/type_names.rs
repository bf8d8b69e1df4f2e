//! The spellings of types.

use datafusion::sql::sqlparser::ast::{CharacterLength, DataType, ExactNumberInfo, TimezoneInfo};
use kindred_catalog::{Result, SqlError, SqlState, SqlType};

use super::parse::qualified_name;

const NUMERIC_PRECISION_MAX: u64 = 1000;
const VARCHAR_LENGTH_MAX: u64 = 10_485_760;

/// PostgreSQL's types that the parser does not know by name and Kindred lacks.
const UNBUILT: &str = "aclitem bigserial box bpchar bytea char cid cidr circle inet json jsonb jsonpath line lseg \
    macaddr macaddr8 money name oid path pg_lsn point polygon record serial serial2 serial4 serial8 smallserial \
    tid time timetz unknown void xid xid8 xml";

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
            match *length {
                None => SqlType::Varchar(None),
                Some(CharacterLength::IntegerLength {
                    length: length @ 1..=VARCHAR_LENGTH_MAX,
                    unit: None,
                }) => SqlType::Varchar(Some(length as u32)),
                Some(_) => {
                    return Err(invalid(format!(
                        "length for type varchar must be from 1 to {VARCHAR_LENGTH_MAX}"
                    )));
                }
            }
        }
        DataType::Date => SqlType::Date,
        DataType::Timestamp(None | Some(6), TimezoneInfo::None | TimezoneInfo::WithoutTimeZone) => {
            SqlType::Timestamp
        }
        DataType::Timestamp(None | Some(6), _) => SqlType::TimestampTz,
        DataType::Interval { fields: None, precision: None | Some(6) } => SqlType::Interval,
        DataType::Uuid => SqlType::Uuid,
        DataType::Custom(name, modifiers) => {
            let (schema, name) = qualified_name(name)?;
            match by_short_name(&name).filter(|_| schema.is_none_or(|schema| schema == "pg_catalog")) {
                Some(found) if modifiers.is_empty() => found,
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
    use SqlType::*;
    let numbers = [SmallInt, Integer, BigInt, Real, Double, Numeric(None)];
    let others = [Boolean, Text, Varchar(None), Date, Timestamp, TimestampTz, Interval, Uuid];
    numbers.into_iter().chain(others).find(|candidate| candidate.short_name() == name)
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
