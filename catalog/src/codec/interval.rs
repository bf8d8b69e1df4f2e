//! Intervals: PostgreSQL's own style (`1 year 2 mons 04:05:06 ago`), the SQL standard's
//! (`1-2 3 04:05:06`) and ISO 8601 (`P1Y2MT4H`).
//!
//! Arrow holds the time part in nanoseconds, so it is at most 2,562,047 hours, and there are no
//! infinite intervals. Values are whole microseconds.

use arrow::datatypes::IntervalMonthDayNano;

use super::calendar::{MICROSECONDS_PER_DAY, MICROSECONDS_PER_SECOND, write_time};
use super::fields::{Fault, Field, Fields, Parsed, clock, split_fraction, whole};
use super::quoted;
use crate::{Result, SqlError, SqlState};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Unit {
    Microsecond,
    Millisecond,
    Second,
    Minute,
    Hour,
    Day,
    Week,
    Month,
    Year,
    Decade,
    Century,
    Millennium,
}

const UNITS: [(Unit, &[&str]); 12] = [
    (Unit::Day, &["d", "day", "days"]),
    (Unit::Hour, &["h", "hr", "hrs", "hour", "hours"]),
    (Unit::Minute, &["m", "min", "mins", "minute", "minutes"]),
    (Unit::Second, &["s", "sec", "secs", "second", "seconds"]),
    (Unit::Month, &["mon", "mons", "month", "months"]),
    (Unit::Year, &["y", "yr", "yrs", "year", "years"]),
    (Unit::Week, &["w", "week", "weeks"]),
    (Unit::Millisecond, &["ms", "msec", "msecs", "msecond", "mseconds", "millisecond", "milliseconds"]),
    (Unit::Microsecond, &["us", "usec", "usecs", "usecond", "useconds", "microsecond", "microseconds"]),
    (Unit::Decade, &["dec", "decs", "decade", "decades"]),
    (Unit::Century, &["c", "cent", "century", "centuries"]),
    (Unit::Millennium, &["mil", "mils", "millennium", "millennia", "millenniums"]),
];

impl Unit {
    const SECONDS: u16 = Self::Second.bit() | Self::Millisecond.bit() | Self::Microsecond.bit();
    const CLOCK: u16 = Self::SECONDS | Self::Minute.bit() | Self::Hour.bit();

    const fn bit(self) -> u16 {
        1 << self as u16
    }

    fn named(word: &str) -> Option<Self> {
        let found = UNITS.iter().find(|(_, names)| names.iter().any(|name| name.eq_ignore_ascii_case(word)));
        found.map(|&(unit, _)| unit)
    }
}

/// Wide enough that only the final sums need a check.
#[derive(Default)]
struct Sum {
    months: i128,
    days: i128,
    microseconds: i128,
}

impl Sum {
    /// A fraction spills into the next smaller part, at 30 days a month; that of a year stops at months.
    fn add(&mut self, count: i64, fraction: f64, unit: Unit) {
        let count = i128::from(count);
        let scaled =
            |size: i64| count * i128::from(size) + (fraction * size as f64).round_ties_even() as i128;
        match unit {
            Unit::Microsecond => self.add_time(count, fraction, 1),
            Unit::Millisecond => self.add_time(count, fraction, 1000),
            Unit::Second => self.add_time(count, fraction, MICROSECONDS_PER_SECOND),
            Unit::Minute => self.add_time(count, fraction, 60 * MICROSECONDS_PER_SECOND),
            Unit::Hour => self.add_time(count, fraction, 3600 * MICROSECONDS_PER_SECOND),
            Unit::Day => self.add_days(count, fraction),
            Unit::Week => self.add_days(count * 7, fraction * 7.0),
            Unit::Month => {
                self.months += count;
                self.add_days(0, fraction * 30.0);
            }
            Unit::Year => self.months += scaled(12),
            Unit::Decade => self.months += scaled(120),
            Unit::Century => self.months += scaled(1200),
            Unit::Millennium => self.months += scaled(12_000),
        }
    }

    fn add_days(&mut self, days: i128, more: f64) {
        self.days += days + more.trunc() as i128;
        self.add_time(0, more.fract(), MICROSECONDS_PER_DAY);
    }

    /// Exactly half a microsecond is dropped, as in PostgreSQL.
    fn add_time(&mut self, count: i128, fraction: f64, size: i64) {
        let more = fraction * size as f64;
        self.microseconds +=
            count * i128::from(size) + (more.trunc() + more.fract().round_ties_even()) as i128;
    }

    fn finish(self, sign: i128) -> Option<IntervalMonthDayNano> {
        Some(IntervalMonthDayNano::new(
            (sign * self.months).try_into().ok()?,
            (sign * self.days).try_into().ok()?,
            (sign * self.microseconds * 1000).try_into().ok()?,
        ))
    }
}

pub(super) fn parse(text: &str) -> Result<IntervalMonthDayNano> {
    let parsed = match text.strip_prefix('P') {
        Some(rest) => parse_iso(rest),
        None => Fields::split(text).and_then(|fields| parse_fields(fields.as_slice())),
    };
    let error = |state, what: &str| SqlError::new(state, format!("{what}: {}", quoted(text)));
    parsed.map_err(|fault| match fault {
        Fault::Syntax => error(SqlState::INVALID_DATETIME_FORMAT, "invalid input syntax for type interval"),
        Fault::Other(error) => error,
        _ => error(SqlState::INTERVAL_FIELD_OVERFLOW, "interval field value out of range"),
    })
}

/// Reads from the right, so that each number's unit is known when it is reached.
fn parse_fields(fields: &[Field<'_>]) -> Parsed<IntervalMonthDayNano> {
    let (direction, fields) = match fields {
        [Field::Word(word) | Field::SignedWord(_, word)] if word.eq_ignore_ascii_case("infinity") => {
            return Err(Fault::Other(SqlError::unsupported("an infinite interval")));
        }
        [rest @ .., Field::Word(word)] if word.eq_ignore_ascii_case("ago") => (-1, rest),
        _ => (1, fields),
    };
    let (mut sum, mut seen, mut awaits_number) = (Sum::default(), 0, false);
    let mut next_unit = (direction > 0).then_some(Unit::Second);
    for &field in fields.iter().rev() {
        let (sign, text) = match field {
            Field::Word(word) if !awaits_number => {
                (next_unit, awaits_number) = (Some(Unit::named(word).ok_or(Fault::Syntax)?), true);
                continue;
            }
            Field::Word(_) | Field::SignedWord(..) => return Err(Fault::Syntax),
            Field::Signed(sign, text) => (sign, text),
            Field::Number(text) | Field::Joined(text) | Field::Time(text) => (1, text),
        };
        let given = if text.contains(':') {
            let (hours, rest) = clock(text)?;
            // As in PostgreSQL, a clock replaces any time that a fraction of a day left over.
            sum.microseconds = 0;
            sum.add(sign * hours, 0.0, Unit::Hour);
            sum.add(sign * rest, 0.0, Unit::Microsecond);
            next_unit = Some(Unit::Day);
            Unit::CLOCK
        } else if let Some((years, months)) = text.split_once('-') {
            sum.add(sign * whole(years, i64::MAX)?, 0.0, Unit::Year);
            sum.add(sign * whole(months, 11)?, 0.0, Unit::Month);
            next_unit = Some(Unit::Month);
            Unit::Month.bit()
        } else {
            let (digits, fraction) = split_fraction(text)?;
            let count = if digits.is_empty() { 0 } else { whole(digits, i64::MAX)? };
            let (unit, fraction) = (next_unit.ok_or(Fault::Syntax)?, fraction.unwrap_or(0.0));
            sum.add(sign * count, sign as f64 * fraction, unit);
            if unit == Unit::Hour {
                next_unit = Some(Unit::Day);
            }
            if unit == Unit::Second && fraction != 0.0 { Unit::SECONDS } else { unit.bit() }
        };
        if seen & given != 0 {
            return Err(Fault::Syntax);
        }
        seen |= given;
        awaits_number = false;
    }
    if seen == 0 || awaits_number { Err(Fault::Syntax) } else { sum.finish(direction).ok_or(Fault::Overflow) }
}

/// What follows the `P` of `P1Y2M3DT4H5M6S` or `P0001-02-03T04:05:06`.
fn parse_iso(text: &str) -> Parsed<IntervalMonthDayNano> {
    if text.is_empty() {
        return Err(Fault::Syntax);
    }
    let (date, time) = text.split_once('T').unwrap_or((text, ""));
    let mut sum = Sum::default();
    let date_units = [('Y', Unit::Year), ('M', Unit::Month), ('D', Unit::Day), ('W', Unit::Week)];
    let time_units = [('H', Unit::Hour), ('M', Unit::Minute), ('S', Unit::Second)];
    for (half, units, separator, packed_length) in
        [(date, &date_units[..], '-', 8), (time, &time_units[..], ':', 6)]
    {
        let mut add = |number: &str, unit| {
            let is_plain = number.bytes().all(|byte| byte.is_ascii_digit() || b".-".contains(&byte));
            let value = number.parse::<f64>().ok().filter(|_| is_plain).ok_or(Fault::Syntax)?;
            if value.abs() > 1e15 {
                return Err(Fault::Overflow);
            }
            sum.add(value.trunc() as i64, value.fract(), unit);
            Ok(())
        };
        if half.ends_with(|character: char| character.is_ascii_digit()) {
            let mut positions = units[..3].iter().map(|&(_, unit)| unit);
            let mut add_next = |number| add(number, positions.next().ok_or(Fault::Syntax)?);
            if half.len() == packed_length && half.bytes().all(|byte| byte.is_ascii_digit()) {
                let (first, rest) = half.split_at(packed_length - 4);
                [first, &rest[..2], &rest[2..]].into_iter().try_for_each(&mut add_next)?;
            } else {
                half.split(separator).try_for_each(&mut add_next)?;
            }
        } else {
            for part in half.split_inclusive(|character: char| character.is_ascii_alphabetic()) {
                let found = units.iter().find_map(|&(letter, unit)| Some((part.strip_suffix(letter)?, unit)));
                let (number, unit) = found.ok_or(Fault::Syntax)?;
                add(number, unit)?;
            }
        }
    }
    sum.finish(1).ok_or(Fault::Overflow)
}

pub(super) fn write_text(value: IntervalMonthDayNano, out: &mut Vec<u8>) {
    let start = out.len();
    let mut follows_negative = false;
    let mut begin_part = |amount: i64, out: &mut Vec<u8>| {
        if out.len() > start {
            out.push(b' ');
        }
        if amount < 0 {
            out.push(b'-');
        } else if follows_negative {
            out.push(b'+');
        }
        follows_negative = amount < 0;
    };
    for (amount, unit) in [(value.months / 12, " year"), (value.months % 12, " mon"), (value.days, " day")] {
        if amount != 0 {
            begin_part(amount.into(), out);
            out.extend_from_slice(itoa::Buffer::new().format(amount.unsigned_abs()).as_bytes());
            out.extend_from_slice(unit.as_bytes());
            if amount != 1 {
                out.push(b's');
            }
        }
    }
    let microseconds = value.nanoseconds / 1000;
    if microseconds != 0 || out.len() == start {
        begin_part(microseconds, out);
        write_time(microseconds.unsigned_abs(), out);
    }
}
