//! Time zones: the IANA database, and fixed offsets. Offsets are seconds east of Greenwich.

use std::fmt;
use std::sync::Arc;

use chrono::{DateTime, LocalResult, NaiveDateTime, Offset, TimeDelta, TimeZone};
use chrono_tz::{OffsetName, TZ_VARIANTS, Tz};

use super::calendar::{
    MICROSECONDS_PER_DAY, MICROSECONDS_PER_SECOND, TIMESTAMPS, civil_from_days, days_from_civil,
    days_in_month, write_offset,
};
use super::quoted;
use crate::{Result, SqlError, SqlState};

/// chrono-tz lists no transitions from here on, though the rules go on applying.
const RULES_END: i64 = days_from_civil(2099, 1, 1) * MICROSECONDS_PER_DAY;
/// PostgreSQL takes any offset of less than a week.
const OFFSET_HOURS_MAX: i32 = 167;

/// The common abbreviations of PostgreSQL's default set whose meaning is fixed, by minutes east.
const ABBREVIATIONS: [(i32, &[&str]); 28] = [
    (0, &["z", "utc", "gmt", "ut", "uct", "zulu", "wet"]),
    (-600, &["hst"]),
    (-540, &["akst"]),
    (-480, &["pst", "akdt"]),
    (-420, &["mst", "pdt"]),
    (-360, &["cst", "mdt"]),
    (-300, &["est", "cdt", "cot", "pet"]),
    (-240, &["edt", "ast", "bot"]),
    (-210, &["nst"]),
    (-180, &["adt", "brt", "uyt"]),
    (-150, &["ndt"]),
    (-120, &["brst"]),
    (60, &["cet", "met", "mez", "bst", "wat"]),
    (120, &["cest", "mest", "mesz", "eet", "ist", "sast"]),
    (180, &["eest", "eat", "idt"]),
    (300, &["pkt"]),
    (345, &["npt"]),
    (360, &["bdt"]),
    (420, &["ict"]),
    (480, &["hkt", "myt", "pht", "awst"]),
    (540, &["jst", "kst"]),
    (570, &["acst"]),
    (600, &["aest"]),
    (630, &["acdt"]),
    (660, &["aedt"]),
    (720, &["nzst", "nzt", "fjt"]),
    (780, &["nzdt"]),
    (210, &["irt"]),
];

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Zone(Rules);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Rules {
    Named(Tz),
    Fixed { name: Arc<str>, seconds_east: i32 },
}

impl Zone {
    pub const UTC: Self = Self(Rules::Named(Tz::UTC));

    /// Reads a value of the `TimeZone` setting: a name in any letter case, hours east (`-8`, `5.5`),
    /// or a POSIX zone with no daylight rule (`UTC+3`, `+05:30`), whose sign means west. What
    /// `Display` writes reads back the same.
    pub fn parse(text: &str) -> Result<Self> {
        let hours = text.parse::<f64>().ok().filter(|hours| hours.abs() < f64::from(OFFSET_HOURS_MAX + 1));
        hours.map(|hours| Self::fixed((hours * 3600.0) as i32)).or_else(|| Self::named(text)).ok_or_else(
            || {
                let message = format!("invalid value for parameter \"TimeZone\": {}", quoted(text));
                SqlError::new(SqlState::INVALID_PARAMETER_VALUE, message)
            },
        )
    }

    /// Reads a zone as `AT TIME ZONE` does: an abbreviation such as `PST`, a name or a POSIX zone.
    pub fn parse_in_expression(text: &str) -> Result<Self> {
        abbreviation(text).map(Self::fixed).or_else(|| Self::named(text)).ok_or_else(|| unrecognized(text))
    }

    pub fn fixed(seconds_east: i32) -> Self {
        let mut name = vec![b'<'];
        write_offset(seconds_east, &mut name);
        name.push(b'>');
        let sign = name.len();
        write_offset(seconds_east, &mut name);
        name[sign] = if seconds_east < 0 { b'+' } else { b'-' };
        Self(Rules::Fixed { name: String::from_utf8_lossy(&name).into(), seconds_east })
    }

    pub(super) fn named(text: &str) -> Option<Self> {
        let any_case = || TZ_VARIANTS.iter().copied().find(|zone| zone.name().eq_ignore_ascii_case(text));
        let posix = || {
            Some(Rules::Fixed { seconds_east: -posix_seconds_west(text)?, name: text.to_uppercase().into() })
        };
        text.parse().ok().or_else(any_case).map(Rules::Named).or_else(posix).map(Self)
    }

    /// The offset in force at an instant, given in microseconds from 1970 UTC.
    pub fn offset_at_instant(&self, microseconds: i64) -> i32 {
        match self.0 {
            Rules::Named(Tz::UTC) => 0,
            Rules::Named(zone) => {
                zone.offset_from_utc_datetime(&within_rules(microseconds)).fix().local_minus_utc()
            }
            Rules::Fixed { seconds_east, .. } => seconds_east,
        }
    }

    /// The offset in force when the clock reads `microseconds`. As in PostgreSQL, a time that the
    /// clocks skip takes the offset from before the change, and one they repeat the offset after it.
    pub fn offset_at_local(&self, microseconds: i64) -> i32 {
        let zone = match self.0 {
            Rules::Named(Tz::UTC) => return 0,
            Rules::Named(zone) => zone,
            Rules::Fixed { seconds_east, .. } => return seconds_east,
        };
        let local = within_rules(microseconds);
        let offset = match zone.offset_from_local_datetime(&local) {
            LocalResult::Single(offset) | LocalResult::Ambiguous(_, offset) => offset,
            LocalResult::None => zone.offset_from_utc_datetime(&(local - TimeDelta::days(1))),
        };
        offset.fix().local_minus_utc()
    }

    /// What the clock reads at an instant. Infinities stay as they are.
    pub fn to_local(&self, instant: i64) -> Result<i64> {
        shifted(instant, self.offset_at_instant(instant))
    }

    /// The instant at which the clock reads `local`. Infinities stay as they are.
    pub fn to_instant(&self, local: i64) -> Result<i64> {
        shifted(local, -self.offset_at_local(local))
    }

    /// What an abbreviation means in this zone, if the zone uses it within a year of `local`.
    pub(super) fn own_abbreviation(&self, word: &str, local: i64) -> Option<i32> {
        let Rules::Named(zone) = self.0 else { return None };
        let around = [0, -91, 91, -182, 182].map(|days| within_rules(local) + TimeDelta::days(days));
        let mut offsets = around.iter().map(|time| zone.offset_from_utc_datetime(time));
        let offset =
            offsets.find(|offset| offset.abbreviation().is_some_and(|own| own.eq_ignore_ascii_case(word)))?;
        Some(offset.fix().local_minus_utc())
    }
}

impl fmt::Display for Zone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match &self.0 {
            Rules::Named(zone) => zone.name(),
            Rules::Fixed { name, .. } => name,
        })
    }
}

pub(super) fn abbreviation(word: &str) -> Option<i32> {
    let found =
        ABBREVIATIONS.iter().find(|(_, names)| names.iter().any(|name| name.eq_ignore_ascii_case(word)));
    found.map(|(minutes, _)| minutes * 60)
}

pub(super) fn unrecognized(name: &str) -> SqlError {
    SqlError::new(SqlState::INVALID_PARAMETER_VALUE, format!("time zone {} not recognized", quoted(name)))
}

fn shifted(timestamp: i64, seconds: i32) -> Result<i64> {
    if timestamp == i64::MIN || timestamp == i64::MAX {
        return Ok(timestamp);
    }
    Some(timestamp.saturating_add(i64::from(seconds) * MICROSECONDS_PER_SECOND))
        .filter(|shifted| TIMESTAMPS.contains(shifted))
        .ok_or_else(|| SqlError::new(SqlState::DATETIME_FIELD_OVERFLOW, "timestamp out of range"))
}

/// The same time, moved if need be to a year with the same calendar that chrono-tz has rules for.
fn within_rules(microseconds: i64) -> NaiveDateTime {
    let mut microseconds = microseconds.max(TIMESTAMPS.start);
    if microseconds >= RULES_END {
        let new_year = |year| days_from_civil(year, 1, 1);
        let calendar = |year| (new_year(year) % 7, days_in_month(year, 2));
        let (year, ..) = civil_from_days(microseconds / MICROSECONDS_PER_DAY);
        let twin = (2071..2099).rfind(|&twin| calendar(twin) == calendar(year)).unwrap_or(2098);
        microseconds -= (new_year(year) - new_year(twin)) * MICROSECONDS_PER_DAY;
    }
    DateTime::from_timestamp_micros(microseconds).unwrap_or_default().naive_utc()
}

/// Reads `NAME[+-]HH[:MM[:SS]]`, where the name is letters or is in angle brackets.
fn posix_seconds_west(text: &str) -> Option<i32> {
    let offset = match text.strip_prefix('<') {
        Some(rest) => rest.split_once('>')?.1,
        None => text.trim_start_matches(|character: char| character.is_ascii_alphabetic()),
    };
    let mut parts = offset.strip_prefix(['+', '-']).unwrap_or(offset).split(':');
    let mut seconds = 0;
    for (unit, most) in [(3600, OFFSET_HOURS_MAX), (60, 59), (1, 60)] {
        let Some(part) = parts.next() else { break };
        let is_digits = part.bytes().all(|byte| byte.is_ascii_digit());
        seconds += unit * part.parse::<i32>().ok().filter(|&value| is_digits && value <= most)?;
    }
    parts.next().is_none().then_some(if offset.starts_with('-') { -seconds } else { seconds })
}
