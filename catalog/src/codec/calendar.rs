//! The proleptic Gregorian calendar over PostgreSQL's range, which is wider than chrono's, and the
//! ISO output of dates and timestamps. Year 0 is 1 BC.

use std::ops::Range;

use super::{Zone, write_padded};

pub const MICROSECONDS_PER_SECOND: i64 = 1_000_000;
pub const MICROSECONDS_PER_DAY: i64 = 86_400 * MICROSECONDS_PER_SECOND;

/// Finite dates: 4714-11-24 BC to 5874897-12-31.
pub const DATES: Range<i64> = days_from_civil(-4713, 11, 24)..days_from_civil(5_874_898, 1, 1);
/// Finite timestamps: 4714-11-24 BC to the end of 294246, the last whole year that fits 64 bits.
pub const TIMESTAMPS: Range<i64> =
    DATES.start * MICROSECONDS_PER_DAY..days_from_civil(294_247, 1, 1) * MICROSECONDS_PER_DAY;

/// The day from which PostgreSQL's binary forms count.
pub(super) const POSTGRES_EPOCH_DAYS: i64 = days_from_civil(2000, 1, 1);

const DAYS_PER_ERA: i64 = 146_097;
/// From 0000-03-01 to 1970-01-01. Years that start in March end with their leap day.
const ERA_START_TO_EPOCH_DAYS: i64 = 719_468;

/// Days from 1970-01-01.
pub const fn days_from_civil(year: i64, month: i64, day: i64) -> i64 {
    let (year, month) = if month <= 2 { (year - 1, month + 9) } else { (year, month - 3) };
    let year_of_era = year.rem_euclid(400);
    let day_of_era =
        year_of_era * 365 + year_of_era / 4 - year_of_era / 100 + (153 * month + 2) / 5 + day - 1;
    year.div_euclid(400) * DAYS_PER_ERA + day_of_era - ERA_START_TO_EPOCH_DAYS
}

/// The year, month and day that lie `days` from 1970-01-01.
pub const fn civil_from_days(days: i64) -> (i64, i64, i64) {
    let days = days + ERA_START_TO_EPOCH_DAYS;
    let day_of_era = days.rem_euclid(DAYS_PER_ERA);
    let year_of_era = (day_of_era - day_of_era / 1460 + day_of_era / 36_524 - day_of_era / 146_096) / 365;
    let day_of_year = day_of_era - (365 * year_of_era + year_of_era / 4 - year_of_era / 100);
    let month = (5 * day_of_year + 2) / 153;
    let day = day_of_year - (153 * month + 2) / 5 + 1;
    let year = days.div_euclid(DAYS_PER_ERA) * 400 + year_of_era;
    if month < 10 { (year, month + 3, day) } else { (year + 1, month - 9, day) }
}

pub const fn days_in_month(year: i64, month: i64) -> i64 {
    match month {
        2 if year % 4 == 0 && (year % 100 != 0 || year % 400 == 0) => 29,
        2 => 28,
        4 | 6 | 9 | 11 => 30,
        _ => 31,
    }
}

/// Keeps `digits` digits after the point. As in PostgreSQL, a timestamp's half goes away from the year 2000.
pub fn round(microseconds: i64, digits: u8, is_timestamp: bool) -> i64 {
    if microseconds == i64::MIN || microseconds == i64::MAX {
        return microseconds;
    }
    let step = 10_i64.pow(6_u32.saturating_sub(digits.into()));
    let is_early = is_timestamp && microseconds < POSTGRES_EPOCH_DAYS * MICROSECONDS_PER_DAY;
    (microseconds + (step - i64::from(is_early)) / 2).div_euclid(step) * step
}

pub(super) fn write_date(days: i32, out: &mut Vec<u8>) {
    match days {
        i32::MIN => out.extend_from_slice(b"-infinity"),
        i32::MAX => out.extend_from_slice(b"infinity"),
        _ => {
            let era = write_day(days.into(), out);
            out.extend_from_slice(era);
        }
    }
}

/// Writes a timestamp, or with a zone, the local time there and its offset.
pub(super) fn write_timestamp(microseconds: i64, zone: Option<&Zone>, out: &mut Vec<u8>) {
    match microseconds {
        i64::MIN => return out.extend_from_slice(b"-infinity"),
        i64::MAX => return out.extend_from_slice(b"infinity"),
        _ => {}
    }
    let offset = zone.map(|zone| zone.offset_at_instant(microseconds));
    let local = microseconds.saturating_add(i64::from(offset.unwrap_or(0)) * MICROSECONDS_PER_SECOND);
    let era = write_day(local.div_euclid(MICROSECONDS_PER_DAY), out);
    out.push(b' ');
    write_time(local.rem_euclid(MICROSECONDS_PER_DAY).unsigned_abs(), out);
    if let Some(offset) = offset {
        write_offset(offset, out);
    }
    out.extend_from_slice(era);
}

/// Writes `YYYY-MM-DD`, and returns what must end the value.
fn write_day(days: i64, out: &mut Vec<u8>) -> &'static [u8] {
    let (year, month, day) = civil_from_days(days);
    write_padded(if year > 0 { year } else { 1 - year }.unsigned_abs(), 4, out);
    write_pair(b'-', month.unsigned_abs(), out);
    write_pair(b'-', day.unsigned_abs(), out);
    if year > 0 { b"" } else { b" BC" }
}

/// Writes `HH:MM:SS`, and a fraction if there is one. There may be any number of hours.
pub(super) fn write_time(microseconds: u64, out: &mut Vec<u8>) {
    let (seconds, fraction) = (microseconds / 1_000_000, microseconds % 1_000_000);
    write_padded(seconds / 3600, 2, out);
    write_pair(b':', seconds / 60 % 60, out);
    write_pair(b':', seconds % 60, out);
    if fraction != 0 {
        out.push(b'.');
        write_padded(fraction, 6, out);
        while out.pop_if(|digit| *digit == b'0').is_some() {}
    }
}

/// Writes `+HH`, with minutes and seconds where they are not zero.
pub(super) fn write_offset(seconds_east: i32, out: &mut Vec<u8>) {
    let seconds = u64::from(seconds_east.unsigned_abs());
    out.push(if seconds_east < 0 { b'-' } else { b'+' });
    write_padded(seconds / 3600, 2, out);
    if seconds % 3600 != 0 {
        write_pair(b':', seconds / 60 % 60, out);
    }
    if seconds % 60 != 0 {
        write_pair(b':', seconds % 60, out);
    }
}

fn write_pair(separator: u8, value: u64, out: &mut Vec<u8>) {
    out.extend_from_slice(&[separator, b'0' + (value / 10) as u8, b'0' + (value % 10) as u8]);
}
