//! Turns the values of one column into those of its type, or refuses one that the type would change.

use kindred_catalog::codec::{ColumnBuilder, quoted_within};
use kindred_catalog::{Result, SqlError, SqlState, SqlType};

use crate::dates::Moment;
use crate::evidence::is_missing;
use crate::json;
use crate::numbers::Number;
use crate::options::DateOrder;
use crate::text::Kind;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Family {
    Text,
    Number,
    Moment,
    Json,
    Other,
}

impl Family {
    pub fn of(sql_type: SqlType) -> Self {
        use SqlType::*;
        match sql_type.base() {
            Text | Varchar(_) | Char(_) | Name | Enum(_) => Self::Text,
            SmallInt | Integer | BigInt | Real | Double | Numeric(_) => Self::Number,
            Date | Timestamp | TimestampTz => Self::Moment,
            Json | Jsonb => Self::Json,
            _ => Self::Other,
        }
    }
}

#[derive(Clone)]
pub(crate) struct Reading {
    pub sql_type: SqlType,
    pub family: Family,
    pub decimal_mark: char,
    pub date_order: DateOrder,
    /// Whether words such as `NA` are NULL, unless the column is text.
    pub knows_missing: bool,
}

impl Reading {
    /// `scratch` is room to respell the value in.
    pub fn push(
        &self,
        text: &str,
        kind: Kind,
        builder: &mut ColumnBuilder,
        scratch: &mut String,
    ) -> Result<()> {
        let trimmed = text.trim();
        match self.family {
            Family::Text => return builder.push_text(text),
            Family::Json if kind == Kind::String => return builder.push_text(&json::quoted(text)?),
            _ if trimmed.is_empty() || self.knows_missing && is_missing(trimmed) => {
                builder.push_null();
                return Ok(());
            }
            _ => scratch.clear(),
        }
        match self.family {
            Family::Number => self.respell_number(
                trimmed,
                if kind == Kind::Literal { '.' } else { self.decimal_mark },
                scratch,
            )?,
            Family::Moment => self.respell_moment(trimmed, scratch)?,
            _ => {}
        }
        builder.push_text(if scratch.is_empty() { trimmed } else { scratch })
    }

    fn respell_number(&self, text: &str, mark: char, out: &mut String) -> Result<()> {
        let Some(mut number) = Number::parse(text, mark) else {
            let is_misread = mark == ',' && text.contains('.');
            return if is_misread {
                Err(self.refusal(text, "it has a point where the others have a comma"))
            } else {
                Ok(())
            };
        };
        let scale = match self.sql_type {
            SqlType::SmallInt | SqlType::Integer | SqlType::BigInt => Some(0),
            SqlType::Numeric(Some((_, scale))) => Some(i64::from(scale)),
            _ => None,
        };
        if let Some(scale) = scale {
            number.fraction = number.fraction.trim_end_matches('0');
            let power: i64 = number.exponent.get(1..).and_then(|power| power.parse().ok()).unwrap_or(0);
            if !number.fraction.is_empty() && number.fraction.len() as i64 - power > scale
                || number.fraction.is_empty() && -power > scale
            {
                return Err(self.refusal(text, "it would be rounded"));
            }
        }
        number.write(out);
        if out.is_empty() || out == "-" {
            out.push('0');
        }
        Ok(())
    }

    fn respell_moment(&self, text: &str, out: &mut String) -> Result<()> {
        let Some((moment, day)) =
            Moment::parse(text).and_then(|moment| moment.day(self.date_order).map(|day| (moment, day)))
        else {
            // SQL would take the month to be first.
            let digits = text.bytes().take_while(u8::is_ascii_digit).count();
            return match digits {
                1 | 2 => Err(self.refusal(text, "it is not a date in the order of the others")),
                5 => Err(self.refusal(
                    text,
                    "it looks like a spreadsheet's count of days, so format those cells as dates",
                )),
                _ => Ok(()),
            };
        };
        match (self.sql_type.base(), &moment.clock) {
            (SqlType::Date, Some(clock)) if !clock.is_midnight => {
                Err(self.refusal(text, "its time of day would be lost"))
            }
            (SqlType::Timestamp, Some(clock)) if clock.has_zone => {
                Err(self.refusal(text, "its time zone would be lost"))
            }
            _ => {
                moment.write(day, out);
                Ok(())
            }
        }
    }

    fn refusal(&self, text: &str, cause: &str) -> SqlError {
        let message = format!("cannot read {} as {}: {cause}", quoted_within(text, 40), self.sql_type);
        SqlError::new(SqlState::INVALID_TEXT_REPRESENTATION, message)
    }
}
