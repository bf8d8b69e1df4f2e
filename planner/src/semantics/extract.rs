//! The fields of dates, timestamps and intervals: `extract`, `date_part` and `date_trunc`.

use arrow::datatypes::IntervalMonthDayNano as Span;
use kindred_catalog::codec::Zone;
use kindred_catalog::codec::calendar::{civil_from_days, days_from_civil};
use kindred_catalog::{Result, SqlError, SqlState, SqlType, numeric};

use super::datetime::{DAY, HOUR, MINUTE, SECOND, interval, is_finite, is_finite_date, midnight, timestamp};
use super::decimal;
use super::kinds::{
    Date, Double, Encode, Interval, NamedZone, Numeric, Parsed, Reading, SessionZone, Time, Timestamp,
    TimestampTz,
};
use super::overloads::{Overload, overloads};

/// The Julian day of 1970-01-01.
pub(super) const JULIAN_EPOCH: i64 = 2_440_588;

pub(super) static OVERLOADS: &[Overload] = overloads! {
    "extract"(field: Parsed<Field>, date: Date) -> Numeric => of_date(&field, date)?;
    "extract"(field: Parsed<Field>, time: Timestamp) -> Numeric => of_time(&field, time, None)?;
    "extract"(field: Parsed<Field>, time: TimestampTz, zone: SessionZone) -> Numeric =>
        of_time(&field, time, Some(&zone))?;
    "extract"(field: Parsed<Field>, span: Interval) -> Numeric = of_interval(&field, span)?;
    "date_part"(field: Parsed<Field>, date: Date) -> Double =>
        of_time(&field, midnight(date)?, None)?.map(Part::float);
    "date_part"(field: Parsed<Field>, time: Timestamp) -> Double =>
        of_time(&field, time, None)?.map(Part::float);
    "date_part"(field: Parsed<Field>, time: TimestampTz, zone: SessionZone) -> Double =>
        of_time(&field, time, Some(&zone))?.map(Part::float);
    "date_part"(field: Parsed<Field>, span: Interval) -> Double = of_interval(&field, span)?.float();
    "extract"(field: Parsed<Field>, time: Time) -> Numeric = of_time_of_day(&field, time)?;
    "date_part"(field: Parsed<Field>, time: Time) -> Double = of_time_of_day(&field, time)?.float();
    "date_trunc"(field: Parsed<Field>, time: Timestamp) -> Timestamp = truncate(&field, time, None)?;
    "date_trunc"(field: Parsed<Field>, time: TimestampTz, zone: SessionZone) -> TimestampTz =
        truncate(&field, time, Some(&zone))?;
    "date_trunc"(field: Parsed<Field>, span: Interval) -> Interval = truncate_interval(&field, span)?;
    // `date_trunc` with a zone of its own. Its Arrow types alone would not tell it from the one above.
    "date_trunc at"(field: Parsed<Field>, time: TimestampTz, zone: NamedZone) -> TimestampTz =
        truncate(&field, time, Some(&zone))?;
};

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Unit {
    Microsecond,
    Millisecond,
    Second,
    Minute,
    Hour,
    Day,
    Week,
    Month,
    Quarter,
    Year,
    Decade,
    Century,
    Millennium,
    Zone,
    ZoneHour,
    ZoneMinute,
    // `date_trunc` does not know the rest.
    Epoch,
    Julian,
    IsoYear,
    DayOfWeek,
    IsoDayOfWeek,
    DayOfYear,
    Unknown,
}

struct Field {
    unit: Unit,
    name: String,
}

impl Reading for Field {
    type Meaning = Self;

    fn read(text: &str) -> Result<Self> {
        let name = text.to_lowercase();
        // PostgreSQL compares only the first ten letters.
        let unit = match name.get(..10).unwrap_or(&name) {
            "microsecon" | "us" | "usec" | "usecs" | "usecond" | "useconds" => Unit::Microsecond,
            "millisecon" | "ms" | "msec" | "msecs" | "msecond" | "mseconds" => Unit::Millisecond,
            "second" | "seconds" | "s" | "sec" | "secs" => Unit::Second,
            "minute" | "minutes" | "m" | "min" | "mins" => Unit::Minute,
            "hour" | "hours" | "h" | "hr" | "hrs" => Unit::Hour,
            "day" | "days" | "d" => Unit::Day,
            "week" | "weeks" | "w" => Unit::Week,
            "month" | "months" | "mon" | "mons" => Unit::Month,
            "quarter" | "qtr" => Unit::Quarter,
            "year" | "years" | "y" | "yr" | "yrs" => Unit::Year,
            "decade" | "decades" | "dec" | "decs" => Unit::Decade,
            "century" | "centuries" | "c" | "cent" => Unit::Century,
            "millennium" | "millennia" | "mil" | "mils" => Unit::Millennium,
            "timezone" => Unit::Zone,
            "timezone_h" => Unit::ZoneHour,
            "timezone_m" => Unit::ZoneMinute,
            "epoch" => Unit::Epoch,
            "julian" | "j" | "jd" => Unit::Julian,
            "isoyear" => Unit::IsoYear,
            "dow" => Unit::DayOfWeek,
            "isodow" => Unit::IsoDayOfWeek,
            "doy" => Unit::DayOfYear,
            _ => Unit::Unknown,
        };
        Ok(Self { unit, name })
    }
}

impl Field {
    /// Units from `first_unknown` on are not recognized, and the others merely not supported.
    fn refusal(&self, sql_type: SqlType, first_unknown: Unit) -> SqlError {
        let (state, verb) = if self.unit >= first_unknown {
            (SqlState::INVALID_PARAMETER_VALUE, "recognized")
        } else {
            (SqlState::FEATURE_NOT_SUPPORTED, "supported")
        };
        SqlError::new(state, format!("unit \"{}\" not {verb} for type {sql_type}", self.name))
    }
}

enum Part {
    /// Digits, and how many of them follow the point.
    Exact(i128, u16),
    /// A day and the microseconds into it.
    Julian(i64, i64),
    Infinite {
        is_positive: bool,
    },
}

impl Part {
    fn float(self) -> f64 {
        match self {
            Self::Exact(digits, scale) => digits as f64 / 10_f64.powi(scale.into()),
            Self::Julian(day, time) => day as f64 + time as f64 / DAY as f64,
            Self::Infinite { is_positive: true } => f64::INFINITY,
            Self::Infinite { is_positive: false } => f64::NEG_INFINITY,
        }
    }
}

impl Encode for Part {
    fn encode_into(self, out: &mut Vec<u8>) -> Result<()> {
        let exact = |value: i64| numeric::Numeric::Finite(value.into());
        match self {
            Self::Exact(digits, scale) => numeric::encode_decimal(digits, scale, out),
            Self::Julian(day, time) => {
                decimal::add(&exact(day), &decimal::divide(&exact(time), &exact(DAY))?)?.encode(out)
            }
            Self::Infinite { is_positive: true } => numeric::Numeric::Infinity.encode(out),
            Self::Infinite { is_positive: false } => numeric::Numeric::NegativeInfinity.encode(out),
        }
        Ok(())
    }
}

fn whole(value: i64) -> Part {
    Part::Exact(value.into(), 0)
}

/// Monday is 0.
pub(super) fn weekday(days: i64) -> i64 {
    (days + 3).rem_euclid(7)
}

/// The ISO year and week, which are those of the week's Thursday.
pub(super) fn iso_week(days: i64) -> (i64, i64) {
    let thursday = days - weekday(days) + 3;
    let year = civil_from_days(thursday).0;
    (year, (thursday - days_from_civil(year, 1, 1)) / 7 + 1)
}

/// The number of the period of `size` years that holds a year. There is no period 0.
pub(super) fn period(year: i64, size: i64) -> i64 {
    if year > 0 { (year + size - 1) / size } else { -((size - year) / size) }
}

fn of_day(unit: Unit, days: i64) -> Option<Part> {
    let (year, month, day) = civil_from_days(days);
    Some(whole(match unit {
        Unit::Day => day,
        Unit::Week => iso_week(days).1,
        Unit::Month => month,
        Unit::Quarter => (month + 2) / 3,
        Unit::Year => period(year, 1),
        Unit::Decade => year.div_euclid(10),
        Unit::Century => period(year, 100),
        Unit::Millennium => period(year, 1000),
        Unit::Epoch => days * 86_400,
        Unit::Julian => days + JULIAN_EPOCH,
        Unit::IsoYear => period(iso_week(days).0, 1),
        Unit::DayOfWeek => (weekday(days) + 1) % 7,
        Unit::IsoDayOfWeek => weekday(days) + 1,
        Unit::DayOfYear => days - days_from_civil(year, 1, 1) + 1,
        _ => return None,
    }))
}

fn of_clock(unit: Unit, time: i64) -> Option<Part> {
    Some(match unit {
        Unit::Microsecond => whole(time % MINUTE),
        Unit::Millisecond => Part::Exact((time % MINUTE).into(), 3),
        Unit::Second => Part::Exact((time % MINUTE).into(), 6),
        Unit::Minute => whole(time / MINUTE % 60),
        Unit::Hour => whole(time / HOUR),
        _ => return None,
    })
}

/// Fields that only grow with time are infinite, and those that go round are NULL.
fn of_infinity(unit: Unit, is_positive: bool) -> Option<Part> {
    use Unit::*;
    matches!(unit, Year | Decade | Century | Millennium | Epoch | Julian | IsoYear)
        .then_some(Part::Infinite { is_positive })
}

fn of_date(field: &Field, date: i32) -> Result<Option<Part>> {
    let part = of_day(field.unit, date.into()).ok_or_else(|| field.refusal(SqlType::Date, Unit::Unknown))?;
    Ok(if is_finite_date(date) { Some(part) } else { of_infinity(field.unit, date > 0) })
}

fn time_type(zone: Option<&Zone>) -> SqlType {
    if zone.is_some() { SqlType::TimestampTz } else { SqlType::Timestamp }
}

fn offset(time: i64, zone: Option<&Zone>) -> i64 {
    zone.map_or(0, |zone| zone.offset_at_instant(time).into())
}

fn of_time(field: &Field, time: i64, zone: Option<&Zone>) -> Result<Option<Part>> {
    if !is_finite(time) && field.unit != Unit::Unknown {
        return Ok(of_infinity(field.unit, time > 0));
    }
    let offset = offset(time, zone);
    let local = time.saturating_add(offset * SECOND);
    let (days, clock) = (local.div_euclid(DAY), local.rem_euclid(DAY));
    let part = match field.unit {
        Unit::Epoch => Some(Part::Exact(time.into(), 6)),
        Unit::Julian => Some(Part::Julian(days + JULIAN_EPOCH, clock)),
        Unit::Zone => zone.map(|_| whole(offset)),
        Unit::ZoneHour => zone.map(|_| whole(offset / 3600)),
        Unit::ZoneMinute => zone.map(|_| whole(offset / 60 % 60)),
        unit => of_clock(unit, clock).or_else(|| of_day(unit, days)),
    };
    part.map(Some).ok_or_else(|| field.refusal(time_type(zone), Unit::Unknown))
}

fn of_time_of_day(field: &Field, time: i64) -> Result<Part> {
    let epoch = (field.unit == Unit::Epoch).then_some(Part::Exact(time.into(), 6));
    epoch.or_else(|| of_clock(field.unit, time)).ok_or_else(|| field.refusal(SqlType::Time, Unit::Unknown))
}

fn of_interval(field: &Field, span: Span) -> Result<Part> {
    let (months, days, time) = (i64::from(span.months), i64::from(span.days), span.nanoseconds / 1000);
    Ok(whole(match field.unit {
        Unit::Day => days,
        Unit::Week => days / 7,
        Unit::Month => months % 12,
        Unit::Quarter if months < 0 => months % 12 / 3 - 1,
        Unit::Quarter => months % 12 / 3 + 1,
        Unit::Year => months / 12,
        Unit::Decade => months / 120,
        Unit::Century => months / 1200,
        Unit::Millennium => months / 12_000,
        Unit::Epoch => {
            // A year counts as 365.25 days.
            let hours = months / 12 * 8766 + (months % 12 * 30 + days) * 24;
            return Ok(Part::Exact(i128::from(hours) * i128::from(HOUR) + i128::from(time), 6));
        }
        unit => return of_clock(unit, time).ok_or_else(|| field.refusal(SqlType::Interval, Unit::Unknown)),
    }))
}

fn clock_step(unit: Unit) -> Option<i64> {
    [1, 1000, SECOND, MINUTE, HOUR].get(unit as usize).copied()
}

fn truncate(field: &Field, time: i64, zone: Option<&Zone>) -> Result<i64> {
    if field.unit > Unit::Millennium {
        return Err(field.refusal(time_type(zone), Unit::Epoch));
    }
    if !is_finite(time) {
        return Ok(time);
    }
    let local = time + offset(time, zone) * SECOND;
    // Within a day the offset stays, so that the two halves of a repeated hour stay apart.
    if let Some(step) = clock_step(field.unit) {
        return Ok(time - local.rem_euclid(step));
    }
    let days = local.div_euclid(DAY);
    let (year, month, _) = civil_from_days(days);
    let first_of = |size: i64| days_from_civil((year - 1).div_euclid(size) * size + 1, 1, 1);
    let start = match field.unit {
        Unit::Day => days,
        Unit::Week => days - weekday(days),
        Unit::Month => days_from_civil(year, month, 1),
        Unit::Quarter => days_from_civil(year, month - (month - 1) % 3, 1),
        Unit::Year => first_of(1),
        Unit::Decade => days_from_civil(year.div_euclid(10) * 10, 1, 1),
        Unit::Century => first_of(100),
        _ => first_of(1000),
    };
    zone.unwrap_or(&Zone::UTC).to_instant(timestamp(start, 0)?)
}

fn truncate_interval(field: &Field, span: Span) -> Result<Span> {
    let time = span.nanoseconds / 1000;
    let months = match field.unit {
        Unit::Day => return interval(span.months, span.days, 0),
        Unit::Month => 1,
        Unit::Quarter => 3,
        Unit::Year => 12,
        Unit::Decade => 120,
        Unit::Century => 1200,
        Unit::Millennium => 12_000,
        unit => {
            let step = clock_step(unit).ok_or_else(|| field.refusal(SqlType::Interval, Unit::Epoch))?;
            return interval(span.months, span.days, time - time % step);
        }
    };
    interval(span.months - span.months % months, 0, 0)
}
