//! Arithmetic on dates, timestamps and intervals, and the functions that make them.

use arrow::datatypes::IntervalMonthDayNano as Span;
use kindred_catalog::codec::Zone;
use kindred_catalog::codec::calendar::{
    DATES, MICROSECONDS_PER_DAY, MICROSECONDS_PER_SECOND, TIMESTAMPS, civil_from_days, days_from_civil,
    days_in_month,
};
pub(crate) use kindred_catalog::keys::interval_span;
use kindred_catalog::{Result, SqlError, SqlState};

use super::arithmetic::division_by_zero;
use super::kinds::{
    BigInt, Boolean, Date, Double, Integer, Interval, NamedZone, SessionZone, Timestamp, TimestampTz,
};
use super::overloads::{Overload, overloads};

// Lengths in microseconds.
pub(super) const DAY: i64 = MICROSECONDS_PER_DAY;
pub(super) const HOUR: i64 = 60 * MINUTE;
pub(super) const MINUTE: i64 = 60 * SECOND;
pub(super) const SECOND: i64 = MICROSECONDS_PER_SECOND;

pub(super) static OVERLOADS: &[Overload] = overloads! {
    "+"(date: Date, days: Integer) -> Date = add_days(date, days.into())?;
    "+"(days: Integer, date: Date) -> Date = add_days(date, days.into())?;
    "-"(date: Date, days: Integer) -> Date = add_days(date, -i64::from(days))?;
    "-"(end: Date, start: Date) -> Integer = days_between(end, start)?;
    "+"(date: Date, span: Interval) -> Timestamp = add_in_zone(midnight(date)?, span, &Zone::UTC)?;
    "+"(span: Interval, date: Date) -> Timestamp = add_in_zone(midnight(date)?, span, &Zone::UTC)?;
    "-"(date: Date, span: Interval) -> Timestamp = add_in_zone(midnight(date)?, negate(span)?, &Zone::UTC)?;
    "+"(time: Timestamp, span: Interval) -> Timestamp = add_in_zone(time, span, &Zone::UTC)?;
    "+"(span: Interval, time: Timestamp) -> Timestamp = add_in_zone(time, span, &Zone::UTC)?;
    "-"(time: Timestamp, span: Interval) -> Timestamp = add_in_zone(time, negate(span)?, &Zone::UTC)?;
    "-"(end: Timestamp, start: Timestamp) -> Interval = time_between(end, start)?;
    "+"(time: TimestampTz, span: Interval, zone: SessionZone) -> TimestampTz = add_in_zone(time, span, &zone)?;
    "+"(span: Interval, time: TimestampTz, zone: SessionZone) -> TimestampTz = add_in_zone(time, span, &zone)?;
    "-"(time: TimestampTz, span: Interval, zone: SessionZone) -> TimestampTz =
        add_in_zone(time, negate(span)?, &zone)?;
    "-"(end: TimestampTz, start: TimestampTz) -> Interval = time_between(end, start)?;
    "+"(left: Interval, right: Interval) -> Interval = left.checked_add(right).ok_or_else(interval_overflow)?;
    "-"(left: Interval, right: Interval) -> Interval = left.checked_sub(right).ok_or_else(interval_overflow)?;
    "-"(span: Interval) -> Interval = negate(span)?;
    "*"(span: Interval, factor: Double) -> Interval = multiply(span, factor)?;
    "*"(factor: Double, span: Interval) -> Interval = multiply(span, factor)?;
    "/"(span: Interval, divisor: Double) -> Interval = divide(span, divisor)?;

    // The steps of `avg` of intervals.
    total "months_of"(span: Interval) -> Integer = span.months;
    total "days_of"(span: Interval) -> Integer = span.days;
    total "microseconds_of"(span: Interval) -> BigInt = span.nanoseconds / 1000;
    "mean_interval"(months: Double, days: Double, time: Double, count: Double) -> Interval =
        from_parts([months, days, time].map(|sum| sum / count))?;

    "age"(end: Timestamp, start: Timestamp) -> Interval = age(end, start, end < start)?;
    "age"(end: TimestampTz, start: TimestampTz, zone: SessionZone) -> Interval =
        age(zone.to_local(end)?, zone.to_local(start)?, end < start)?;
    "date_bin"(stride: Interval, time: Timestamp, origin: Timestamp) -> Timestamp = bin(stride, time, origin)?;
    "date_bin"(stride: Interval, time: TimestampTz, origin: TimestampTz) -> TimestampTz =
        bin(stride, time, origin)?;
    total "isfinite"(date: Date) -> Boolean = is_finite_date(date);
    total "isfinite"(time: Timestamp) -> Boolean = is_finite(time);
    total "isfinite"(time: TimestampTz) -> Boolean = is_finite(time);
    total "isfinite"(_span: Interval) -> Boolean = true;
    "justify_days"(span: Interval) -> Interval = justify_days(span)?;
    "justify_hours"(span: Interval) -> Interval = justify_hours(span)?;
    "justify_interval"(span: Interval) -> Interval = {
        let total = interval_span(span);
        let (days, time) = (total / i128::from(DAY), total % i128::from(DAY));
        interval(days / 30, days % 30, time)?
    };
    "make_date"(year: Integer, month: Integer, day: Integer) -> Date = make_date(year, month, day)?;
    "make_timestamp"(year: Integer, month: Integer, day: Integer, hour: Integer, minute: Integer, second: Double)
        -> Timestamp = at_time(make_date(year, month, day)?, hour, minute, second)?;
    "make_timestamptz"(
        year: Integer, month: Integer, day: Integer, hour: Integer, minute: Integer, second: Double, zone: SessionZone
    ) -> TimestampTz = zone.to_instant(at_time(make_date(year, month, day)?, hour, minute, second)?)?;
    "make_interval"(
        years: Integer, months: Integer, weeks: Integer, days: Integer, hours: Integer, minutes: Integer, seconds: Double
    ) -> Interval = {
        let clock = i128::from(hours) * i128::from(HOUR) + i128::from(minutes) * i128::from(MINUTE);
        let seconds = whole((seconds * SECOND as f64).round_ties_even())?;
        interval(i64::from(years) * 12 + i64::from(months), i64::from(weeks) * 7 + i64::from(days), clock + seconds)?
    };
    "timezone"(zone: NamedZone, time: TimestampTz) -> Timestamp = zone.to_local(time)?;
    "timezone"(zone: NamedZone, time: Timestamp) -> TimestampTz = zone.to_instant(time)?;
    "to_timestamp"(seconds: Double) -> TimestampTz = from_epoch(seconds)?;
};

pub(super) fn overflow(message: impl Into<String>) -> SqlError {
    SqlError::new(SqlState::DATETIME_FIELD_OVERFLOW, message)
}

fn interval_overflow() -> SqlError {
    overflow("interval out of range")
}

pub(super) fn is_finite(time: i64) -> bool {
    time != i64::MIN && time != i64::MAX
}

pub(super) fn is_finite_date(date: i32) -> bool {
    date != i32::MIN && date != i32::MAX
}

/// The timestamp that lies `time` microseconds into a day.
pub(super) fn timestamp(days: i64, time: i64) -> Result<i64> {
    let sum = days.checked_mul(DAY).and_then(|start| start.checked_add(time));
    sum.filter(|sum| TIMESTAMPS.contains(sum)).ok_or_else(|| overflow("timestamp out of range"))
}

pub(super) fn midnight(date: i32) -> Result<i64> {
    match date {
        i32::MIN => Ok(i64::MIN),
        i32::MAX => Ok(i64::MAX),
        _ => timestamp(date.into(), 0).map_err(|_| overflow("date out of range for timestamp")),
    }
}

pub(super) fn interval(
    months: impl TryInto<i32>,
    days: impl TryInto<i32>,
    time: impl Into<i128>,
) -> Result<Span> {
    match (months.try_into(), days.try_into(), i64::try_from(time.into() * 1000)) {
        (Ok(months), Ok(days), Ok(nanoseconds)) => Ok(Span::new(months, days, nanoseconds)),
        _ => Err(interval_overflow()),
    }
}

pub(super) fn negate(span: Span) -> Result<Span> {
    span.checked_neg().ok_or_else(interval_overflow)
}

fn add_days(date: i32, days: i64) -> Result<i32> {
    if !is_finite_date(date) {
        return Ok(date);
    }
    let sum = i64::from(date) + days;
    if DATES.contains(&sum) { Ok(sum as i32) } else { Err(overflow("date out of range")) }
}

fn days_between(end: i32, start: i32) -> Result<i32> {
    if !is_finite_date(end) || !is_finite_date(start) {
        return Err(overflow("cannot subtract infinite dates"));
    }
    Ok(end - start)
}

/// Months and days move the zone's calendar, each in turn, and the rest is elapsed time.
pub(super) fn add_in_zone(mut time: i64, span: Span, zone: &Zone) -> Result<i64> {
    if !is_finite(time) {
        return Ok(time);
    }
    if span.months != 0 {
        let local = zone.to_local(time)?;
        let (year, month, day) = civil_from_days(local.div_euclid(DAY));
        let months = year * 12 + month - 1 + i64::from(span.months);
        let (year, month) = (months.div_euclid(12), months.rem_euclid(12) + 1);
        let days = days_from_civil(year, month, day.min(days_in_month(year, month)));
        time = zone.to_instant(timestamp(days, local.rem_euclid(DAY))?)?;
    }
    if span.days != 0 {
        let local = zone.to_local(time)?;
        time =
            zone.to_instant(timestamp(local.div_euclid(DAY) + i64::from(span.days), local.rem_euclid(DAY))?)?;
    }
    timestamp(time.div_euclid(DAY), time.rem_euclid(DAY) + span.nanoseconds / 1000)
}

fn require_finite(end: i64, start: i64) -> Result<()> {
    match (is_finite(end) && is_finite(start), end == start) {
        (true, _) => Ok(()),
        (false, true) => Err(interval_overflow()),
        (false, false) => Err(SqlError::unsupported("an infinite interval")),
    }
}

fn time_between(end: i64, start: i64) -> Result<Span> {
    require_finite(end, start)?;
    let elapsed = end.checked_sub(start).ok_or_else(interval_overflow)?;
    interval(0, elapsed / DAY, elapsed % DAY)
}

/// Subtracts field by field. Days are borrowed from the month of the earlier time.
fn age(end: i64, start: i64, is_negative: bool) -> Result<Span> {
    require_finite(end, start)?;
    let (sign, later, earlier) = if is_negative { (-1, start, end) } else { (1, end, start) };
    let (to, from) = (civil_from_days(later.div_euclid(DAY)), civil_from_days(earlier.div_euclid(DAY)));
    let time = later.rem_euclid(DAY) - earlier.rem_euclid(DAY);
    let mut months = (to.0 - from.0) * 12 + to.1 - from.1;
    let mut days = to.2 - from.2 + time.div_euclid(DAY);
    while days < 0 {
        days += days_in_month(from.0, from.1);
        months -= 1;
    }
    interval(sign * months, sign * days, sign * time.rem_euclid(DAY))
}

fn whole(value: f64) -> Result<i128> {
    if value.abs() < i64::MAX as f64 { Ok(value as i128) } else { Err(interval_overflow()) }
}

fn multiply(span: Span, factor: f64) -> Result<Span> {
    if factor.is_infinite() && interval_span(span) != 0 {
        return Err(SqlError::unsupported("an infinite interval"));
    }
    from_parts(parts(span).map(|part| part * factor))
}

/// The interval that lies `share` of the way from `low` to `high`.
pub(super) fn interpolate(low: Span, high: Span, share: f64) -> Result<Span> {
    let step = multiply(high.checked_sub(low).ok_or_else(interval_overflow)?, share)?;
    low.checked_add(step).ok_or_else(interval_overflow)
}

fn divide(span: Span, divisor: f64) -> Result<Span> {
    if divisor == 0.0 { Err(division_by_zero()) } else { from_parts(parts(span).map(|part| part / divisor)) }
}

fn parts(span: Span) -> [f64; 3] {
    [span.months.into(), span.days.into(), (span.nanoseconds / 1000) as f64]
}

/// Fractions of a month spill into days, and those of a day into time, but nothing carries upward.
fn from_parts([months, days, time]: [f64; 3]) -> Result<Span> {
    let to_millionths = |value: f64| (value * 1e6).round_ties_even() / 1e6;
    let spilled_days = to_millionths(months.fract() * 30.0);
    let seconds = to_millionths((days.fract() + spilled_days - spilled_days.trunc()) * 86_400.0);
    let time = time + seconds % 86_400.0 * 1e6;
    let days = whole(days)? + whole(spilled_days)? + whole(seconds / 86_400.0)?;
    interval(whole(months)?, days, whole(time.round_ties_even())?)
}

/// Moves whole `size`s of `small` into `large`, and leaves the two with one sign.
fn carry(large: i64, small: i64, size: i64) -> (i128, i128) {
    let total = i128::from(large) * i128::from(size) + i128::from(small);
    (total / i128::from(size), total % i128::from(size))
}

fn justify_days(span: Span) -> Result<Span> {
    let (months, days) = carry(span.months.into(), span.days.into(), 30);
    interval(months, days, span.nanoseconds / 1000)
}

fn justify_hours(span: Span) -> Result<Span> {
    let (days, time) = carry(span.days.into(), span.nanoseconds / 1000, DAY);
    interval(span.months, days, time)
}

fn bin(stride: Span, time: i64, origin: i64) -> Result<i64> {
    if !is_finite(time) {
        return Ok(time);
    }
    if !is_finite(origin) {
        return Err(overflow("origin out of range"));
    }
    if stride.months != 0 {
        let message = "timestamps cannot be binned into intervals containing months or years";
        return Err(SqlError::new(SqlState::FEATURE_NOT_SUPPORTED, message));
    }
    let stride = i64::try_from(interval_span(stride)).map_err(|_| interval_overflow())?;
    if stride <= 0 {
        return Err(overflow("stride must be greater than zero"));
    }
    let past = time.checked_sub(origin).ok_or_else(interval_overflow)?.rem_euclid(stride);
    timestamp(0, time.saturating_sub(past))
}

/// A negative year is one before Christ.
pub(super) fn make_date(year: i32, month: i32, day: i32) -> Result<i32> {
    let spelled = || format!("{year}-{month:02}-{day:02}");
    let (counted, month, day) = (i64::from(year) + i64::from(year < 0), i64::from(month), i64::from(day));
    if year == 0 || !(1..=12).contains(&month) || !(1..=days_in_month(counted, month)).contains(&day) {
        return Err(overflow(format!("date field value out of range: {}", spelled())));
    }
    let days = days_from_civil(counted, month, day);
    if DATES.contains(&days) {
        Ok(days as i32)
    } else {
        Err(overflow(format!("date out of range: {}", spelled())))
    }
}

pub(super) fn at_time(date: i32, hour: i32, minute: i32, second: f64) -> Result<i64> {
    let fraction = (second * SECOND as f64).round_ties_even();
    let in_range = (0..=24).contains(&hour) && (0..60).contains(&minute) && (0.0..=60e6).contains(&fraction);
    let time = in_range.then(|| i64::from(hour) * HOUR + i64::from(minute) * MINUTE + fraction as i64);
    match time.filter(|&time| time <= DAY) {
        Some(time) => timestamp(date.into(), time),
        None => Err(overflow(format!("time field value out of range: {hour}:{minute:02}:{second:02}"))),
    }
}

fn from_epoch(seconds: f64) -> Result<i64> {
    // PostgreSQL rounds on its own scale, which starts in 2000.
    const START: i64 = days_from_civil(2000, 1, 1);
    if seconds.is_nan() {
        return Err(overflow("timestamp cannot be NaN"));
    }
    if seconds.is_infinite() {
        return Ok(seconds as i64);
    }
    timestamp(START, ((seconds - (START * 86_400) as f64) * 1e6).round_ties_even() as i64)
}
