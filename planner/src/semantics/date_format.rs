//! Templates such as `YYYY-MM-DD`: `to_char` writes by them, and `to_date` and `to_timestamp` read.

use std::fmt::Write;

use kindred_catalog::codec::Zone;
use kindred_catalog::codec::calendar::{civil_from_days, days_from_civil, days_in_month};
use kindred_catalog::{Result, SqlError, SqlState};

use super::datetime::{DAY, HOUR, MINUTE, SECOND, is_finite, make_date, overflow, timestamp};
use super::extract::{JULIAN_EPOCH, iso_week, period, weekday};
use super::kinds::{Date, Interval, Parsed, Reading, SessionZone, Text, Timestamp, TimestampTz};
use super::overloads::{Overload, overloads};

pub(super) static OVERLOADS: &[Overload] = overloads! {
    "to_char"(time: Timestamp, template: Parsed<Template>) -> Text => template.write_time(time, None)?;
    "to_char"(time: TimestampTz, template: Parsed<Template>, zone: SessionZone) -> Text =>
        template.write_time(time, Some(&zone))?;
    "to_char"(span: Interval, template: Parsed<Template>) -> Text => {
        let months = i64::from(span.months);
        let date = (months / 12, months % 12, span.days.into());
        template.write(&Moment { date, days: None, time: span.nanoseconds / 1000, offset: 0, zone: None })?
    };
    "to_date"(text: Text, template: Parsed<Template>) -> Date = template.read_fields(text)?.date;
    "to_timestamp"(text: Text, template: Parsed<Template>, zone: SessionZone) -> TimestampTz = {
        let read = template.read_fields(text)?;
        match read.offset {
            Some(offset) => timestamp(read.date.into(), read.time - offset * SECOND)?,
            None => zone.to_instant(timestamp(read.date.into(), read.time)?)?,
        }
    };
};

const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];
const WEEKDAYS: [&str; 7] = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];
const ROMAN_MONTHS: [&str; 12] = ["I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX", "X", "XI", "XII"];

/// Each may be written in capitals or in lower case. A code precedes those that it starts with.
const CODES: &str = "A.D. A.M. AD AM B.C. BC CC DAY DDD DD DY D FF1 FF2 FF3 FF4 FF5 FF6 FX HH24 HH12 HH IDDD ID IW \
    IYYY IYY IY I J MI MM MONTH MON MS OF P.M. PM Q RM SSSSS SSSS SS TZH TZM TZ US WW W Y,YYY YYYY YYY YY Y";

#[derive(Clone, Copy, PartialEq)]
enum Case {
    Upper,
    Lower,
    Title,
}

impl Case {
    fn apply(self, word: &str) -> String {
        match self {
            Self::Upper => word.to_ascii_uppercase(),
            Self::Lower => word.to_ascii_lowercase(),
            Self::Title => word.to_owned(),
        }
    }
}

struct Field {
    code: &'static str,
    case: Case,
    /// `FM` turns padding off.
    is_padded: bool,
    /// `TH` or `th`.
    ordinal: Option<Case>,
}

enum Item {
    Literal(char),
    Field(Field),
}

struct Template(Vec<Item>);

/// Takes an upper-case word, in either letter case, off the front of `text`.
fn take_word(text: &mut &str, word: &str) -> Option<Case> {
    let start = text.get(..word.len()).filter(|start| start.eq_ignore_ascii_case(word))?;
    let is_lower = |text: &str| !text.bytes().any(|byte| byte.is_ascii_uppercase());
    let case = match word {
        _ if start == word => Case::Upper,
        _ if is_lower(start) => Case::Lower,
        "DAY" | "DY" | "MONTH" | "MON" if is_lower(&start[1..]) => Case::Title,
        _ => return None,
    };
    *text = &text[word.len()..];
    Some(case)
}

/// Takes one character, or a run of them in double quotes, off the front of a template.
pub(super) fn take_literal(template: &mut &str) -> Vec<char> {
    let (mut rest, mut literal) = (template.chars(), Vec::new());
    match rest.next() {
        Some('"') => {
            while let Some(character) = rest.next().filter(|&character| character != '"') {
                literal.push(if character == '\\' { rest.next().unwrap_or(character) } else { character });
            }
        }
        Some('\\') if rest.as_str().starts_with('"') => literal.extend(rest.next()),
        other => literal.extend(other),
    }
    *template = rest.as_str();
    literal
}

impl Reading for Template {
    type Meaning = Self;

    fn read(mut text: &str) -> Result<Self> {
        let (rest, mut items) = (&mut text, Vec::new());
        while !rest.is_empty() {
            let is_filled = take_word(rest, "FM").is_some();
            let is_translated = !is_filled && take_word(rest, "TM").is_some();
            match CODES.split(' ').find_map(|code| Some((code, take_word(rest, code)?))) {
                Some((code, case)) => {
                    let is_name = matches!(code, "DAY" | "MONTH");
                    let is_padded = !(is_filled || is_translated && is_name);
                    items.push(Item::Field(Field { code, case, is_padded, ordinal: take_word(rest, "TH") }));
                }
                None => items.extend(take_literal(rest).into_iter().map(Item::Literal)),
            }
        }
        Ok(Self(items))
    }
}

/// A time to write. An interval has no place in the calendar, and so no `days`.
struct Moment<'a> {
    date: (i64, i64, i64),
    days: Option<i64>,
    time: i64,
    offset: i64,
    zone: Option<&'a Zone>,
}

fn format_error(message: impl Into<String>) -> SqlError {
    SqlError::new(SqlState::INVALID_DATETIME_FORMAT, message)
}

fn ordinal_ending(number: u64) -> &'static str {
    match (number % 100 / 10, number % 10) {
        (1, _) | (_, 0 | 4..) => "th",
        (_, 1) => "st",
        (_, 2) => "nd",
        _ => "rd",
    }
}

impl Moment<'_> {
    fn days(&self, code: &str) -> Result<i64> {
        self.days.ok_or_else(|| match code {
            "DDD" | "IDDD" | "IW" | "IYYY" | "IYY" | "IY" | "I" | "J" | "WW" | "W" | "CC" | "Q" | "RM"
            | "Y,YYY" => SqlError::unsupported(format_args!("the pattern {code} for an interval")),
            _ => format_error("invalid format specification for an interval value")
                .hint("Intervals are not tied to specific calendar dates."),
        })
    }

    /// The value of a numeric field, and the digits to pad it to.
    fn number(&self, code: &str) -> Result<Option<(i64, usize)>> {
        let ((year, month, day), time) = (self.date, self.time);
        let last_digits = |year: i64| match code.len() {
            4 => (year, 4),
            count => (year % 10_i64.pow(count as u32), count),
        };
        let day_of_year = || Ok::<_, SqlError>(self.days(code)? - days_from_civil(year, 1, 1) + 1);
        Ok(Some(match code {
            "HH24" => (time / HOUR, 2),
            "HH12" | "HH" => (if time / HOUR % 12 == 0 { 12 } else { time / HOUR % 12 }, 2),
            "MI" => (time / MINUTE % 60, 2),
            "SS" => (time / SECOND % 60, 2),
            "SSSS" | "SSSSS" => (time / SECOND, 0),
            "MM" => (month, 2),
            "DD" => (day, 2),
            "YYYY" | "YYY" | "YY" | "Y" => {
                last_digits(if self.days.is_some() { period(year, 1).abs() } else { year })
            }
            "IYYY" | "IYY" | "IY" | "I" => last_digits(period(iso_week(self.days(code)?).0, 1).abs()),
            "CC" => (self.days(code).map(|_| period(year, 100))?, 2),
            "Q" => (self.days(code).map(|_| (month + 2) / 3)?, 0),
            "W" => (self.days(code).map(|_| (day + 6) / 7)?, 0),
            "DDD" => (day_of_year()?, 3),
            "WW" => ((day_of_year()? + 6) / 7, 2),
            "D" => ((weekday(self.days(code)?) + 1) % 7 + 1, 0),
            "ID" => (weekday(self.days(code)?) + 1, 0),
            "IW" => (iso_week(self.days(code)?).1, 2),
            "IDDD" => (self.days(code).map(|days| iso_week(days).1 * 7 + weekday(days) - 6)?, 3),
            "J" => (self.days(code)? + JULIAN_EPOCH, 0),
            _ => return Ok(None),
        }))
    }

    /// The text of any other field, and the width to pad it to.
    fn word(&self, field: &Field) -> Result<(String, usize)> {
        let (code, (year, month, _)) = (field.code, self.date);
        let (is_afternoon, fraction) = (self.time / HOUR % 24 >= 12, self.time % SECOND);
        let places = match code {
            "MS" => Some(3),
            "US" => Some(6),
            _ => code.strip_prefix("FF").and_then(|digit| digit.parse().ok()),
        };
        if let Some(places) = places {
            return Ok((format!("{:0places$}", fraction / 10_i64.pow(6 - places as u32)), 0));
        }
        let (sign, minutes) = (if self.offset < 0 { '-' } else { '+' }, self.offset.abs() / 60);
        let (word, width) = match code {
            "FX" => ("", 0),
            "AM" | "PM" => (if is_afternoon { "PM" } else { "AM" }, 0),
            "A.M." | "P.M." => (if is_afternoon { "P.M." } else { "A.M." }, 0),
            _ => {
                let (weekday, month) = (weekday(self.days(code)?) as usize, month as usize - 1);
                match code {
                    "AD" | "BC" => (if year > 0 { "AD" } else { "BC" }, 0),
                    "A.D." | "B.C." => (if year > 0 { "A.D." } else { "B.C." }, 0),
                    "MONTH" => (MONTHS[month], 9),
                    "MON" => (&MONTHS[month][..3], 0),
                    "DAY" => (WEEKDAYS[weekday], 9),
                    "DY" => (&WEEKDAYS[weekday][..3], 0),
                    "RM" => (ROMAN_MONTHS[month], 4),
                    "TZ" if self.zone.is_none() => ("", 0),
                    "TZ" if self.zone == Some(&Zone::UTC) => ("UTC", 0),
                    "TZH" => return Ok((format!("{sign}{:02}", minutes / 60), 0)),
                    "TZM" => return Ok((format!("{:02}", minutes % 60), 0)),
                    "OF" => {
                        let hours =
                            format!("{sign}{:01$}", minutes / 60, if field.is_padded { 2 } else { 0 });
                        let is_whole = self.offset % 3600 == 0;
                        return Ok((
                            if is_whole { hours } else { format!("{hours}:{:02}", minutes % 60) },
                            0,
                        ));
                    }
                    _ => return Err(SqlError::unsupported(format_args!("the pattern {code} here"))),
                }
            }
        };
        Ok((field.case.apply(word), width))
    }
}

struct Read {
    date: i32,
    time: i64,
    /// Seconds east of Greenwich, if the text says.
    offset: Option<i64>,
}

impl Template {
    fn write_time(&self, time: i64, zone: Option<&Zone>) -> Result<Option<String>> {
        if !is_finite(time) {
            return Ok(None);
        }
        let offset = zone.map_or(0, |zone| zone.offset_at_instant(time).into());
        let local = time + offset * SECOND;
        let (days, time) = (local.div_euclid(DAY), local.rem_euclid(DAY));
        self.write(&Moment { date: civil_from_days(days), days: Some(days), time, offset, zone })
    }

    fn write(&self, moment: &Moment) -> Result<Option<String>> {
        let mut out = String::new();
        for item in &self.0 {
            let field = match item {
                Item::Literal(character) => {
                    out.push(*character);
                    continue;
                }
                Item::Field(field) => field,
            };
            let padded = |width| if field.is_padded { width } else { 0 };
            let written = match moment.number(field.code)? {
                Some((number, digits)) => {
                    // The sign of a day takes the place of a digit.
                    let width = padded(digits + usize::from(number < 0 && field.code != "DD"));
                    let ending = field.ordinal.map(|case| case.apply(ordinal_ending(number.unsigned_abs())));
                    write!(out, "{number:0width$}{}", ending.unwrap_or_default())
                }
                None => {
                    let (word, width) = moment.word(field)?;
                    write!(out, "{word:0$}", padded(width))
                }
            };
            written.map_err(SqlError::internal)?;
        }
        Ok((!self.0.is_empty()).then_some(out))
    }

    /// Separators in the template match any in the text, and spaces before a field are skipped.
    fn read_fields(&self, text: &str) -> Result<Read> {
        const SLOTS: usize = 14;
        let (mut rest, mut values, mut has_twelve_hours) = (text.trim_start(), [None; SLOTS], false);
        let mut is_west = false;
        let is_separator = |character: char| character.is_ascii() && !character.is_ascii_alphanumeric();
        for (position, item) in self.0.iter().enumerate() {
            let field = match item {
                _ if rest.is_empty() => break,
                Item::Literal(literal) => {
                    let is_skipped = |character| !is_separator(*literal) || is_separator(character);
                    let precedes_offset = matches!(self.0.get(position + 1), Some(Item::Field(next)) if matches!(next.code, "TZH" | "OF"));
                    if !(precedes_offset && rest.starts_with(['+', '-'])) {
                        rest = rest.strip_prefix(is_skipped).unwrap_or(rest);
                    }
                    continue;
                }
                Item::Field(field) => field,
            };
            rest = rest.trim_start();
            let (code, source) = (field.code, rest);
            let is_packed = field.is_padded
                && matches!(self.0.get(position + 1), Some(Item::Field(next)) if next.is_numeric());
            if matches!(code, "TZH" | "OF") {
                is_west = rest.starts_with('-');
                rest = rest.strip_prefix(['+', '-']).unwrap_or(rest);
            }
            let mut number = |width| take_number(&mut rest, code, is_packed.then_some(width));
            let (slot, value) = match code {
                "YYYY" => (0, number(4)?),
                "YY" => (
                    0,
                    number(2).map(|year| {
                        year + [2000, 1900, 0][usize::from(year >= 70) + usize::from(year >= 100)]
                    })?,
                ),
                "MM" => (1, number(2)?),
                "MONTH" | "MON" => (1, take_name(&mut rest, code, &MONTHS)? + 1),
                "DD" => (2, number(2)?),
                "HH24" | "HH12" | "HH" => (3, number(2)?),
                "MI" => (4, number(2)?),
                "SS" => (5, number(2)?),
                "MS" | "US" => {
                    let width = if code == "MS" { 3 } else { 6 };
                    let (digits, length) = (number(width)?, source.len() - rest.len());
                    (6, digits * 10_i64.pow((6 - length.min(width)) as u32))
                }
                "AM" | "PM" => (7, take_name(&mut rest, code, &["AM", "PM"])?),
                "DAY" | "DY" => (8, take_name(&mut rest, code, &WEEKDAYS)?),
                "FF1" | "FF2" | "FF3" | "FF4" | "FF5" | "FF6"
                    if source.bytes().take_while(u8::is_ascii_digit).count()
                        <= usize::from(code.as_bytes()[2] - b'0') =>
                {
                    let (digits, length) = (number(6)?, source.len() - rest.len());
                    (6, digits * 10_i64.pow(6 - length as u32))
                }
                "TZH" => (9, number(2)?),
                "TZM" => (10, number(2)?),
                "OF" => {
                    let hours = number(2)?;
                    if let Some(minutes) = rest.strip_prefix(':') {
                        rest = minutes;
                        values[10] = Some(take_number(&mut rest, code, None)?);
                    }
                    (9, hours)
                }
                "DDD" if !self.has("MM") && !self.has("DD") && self.has("YYYY") => (11, number(3)?),
                "IYYY" | "IW" | "ID"
                    if self.has("IYYY")
                        && self.has("IW")
                        && !["YYYY", "MM", "DD"].iter().any(|code| self.has(code)) =>
                {
                    match code {
                        "IYYY" => (0, number(4)?),
                        "IW" => (12, number(2)?),
                        _ => (13, number(1)?),
                    }
                }
                _ => return Err(SqlError::unsupported(format_args!("reading the pattern {code}"))),
            };
            if values[slot].replace(value).is_some_and(|earlier| earlier != 0 && earlier != value) {
                return Err(format_error(format!(
                    "conflicting values for \"{code}\" field in formatting string"
                )));
            }
            has_twelve_hours |= matches!(code, "HH12" | "HH" | "AM" | "PM");
            if field.ordinal.is_some() {
                rest = rest.get(2..).unwrap_or("");
            }
            rest = rest.trim_start();
        }
        let [
            year,
            month,
            day,
            mut hour,
            minute,
            second,
            fraction,
            half,
            _,
            east_hours,
            east_minutes,
            day_of_year,
            week,
            week_day,
        ] = values.map(|value| value.unwrap_or(0));
        if has_twelve_hours {
            if !(1..=12).contains(&hour) {
                return Err(format_error(format!("hour \"{hour}\" is invalid for the 12-hour clock")));
            }
            hour = hour % 12 + 12 * half;
        }
        let (month, day) = (month.max(1), day.max(1));
        if month > 12
            || day > days_in_month(year, month)
            || hour > 23
            || minute > 59
            || second > 59
            || fraction >= SECOND
        {
            return Err(overflow(format!("date/time field value out of range: \"{text}\"")));
        }
        let date = make_date(if year == 0 { -1 } else { year as i32 }, month as i32, day as i32)?;
        if east_hours > 15 || east_minutes > 59 {
            let message = format!("time zone displacement out of range: \"{text}\"");
            return Err(SqlError::new(SqlState::INVALID_TIME_ZONE_DISPLACEMENT_VALUE, message));
        }
        if day_of_year > 337 + days_in_month(year, 2) || week > 53 || week_day > 7 {
            return Err(overflow(format!("date/time field value out of range: \"{text}\"")));
        }
        // The first ISO week is the one that holds the fourth of January.
        let later = if week > 0 {
            3 - weekday(i64::from(date) + 3) + (week - 1) * 7 + week_day.max(1) - 1
        } else {
            day_of_year.max(1) - 1
        };
        let offset = values[9]
            .or(values[10])
            .map(|_| (east_hours * 3600 + east_minutes * 60) * if is_west { -1 } else { 1 });
        Ok(Read {
            date: date + later as i32,
            time: hour * HOUR + minute * MINUTE + second * SECOND + fraction,
            offset,
        })
    }

    fn has(&self, code: &str) -> bool {
        self.0.iter().any(|item| matches!(item, Item::Field(field) if field.code == code))
    }
}

impl Field {
    fn is_numeric(&self) -> bool {
        !matches!(self.code, "MONTH" | "MON" | "DAY" | "DY" | "AM" | "PM" | "TZH" | "OF")
    }
}

fn invalid_value(text: &str, code: &str) -> SqlError {
    format_error(format!("invalid value \"{text:.0$}\" for \"{code}\"", code.len()))
}

/// Takes all the leading digits, or exactly `width` where another number follows at once.
fn take_number(text: &mut &str, code: &str, width: Option<usize>) -> Result<i64> {
    if text.starts_with(['-', '+']) {
        return Err(SqlError::unsupported("reading a signed field of a date"));
    }
    let length = text.bytes().take(width.unwrap_or(usize::MAX)).take_while(u8::is_ascii_digit).count();
    if length < width.unwrap_or(1) {
        return Err(invalid_value(text, code));
    }
    let digits;
    (digits, *text) = text.split_at(length);
    let number = digits.parse::<i32>().map(i64::from);
    number.map_err(|_| overflow(format!("value for \"{code}\" in source string is out of range")))
}

fn take_name(text: &mut &str, code: &str, names: &[&str]) -> Result<i64> {
    for (position, name) in (0..).zip(names) {
        let name = if matches!(code, "MON" | "DY") { &name[..3] } else { name };
        if text.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name)) {
            *text = &text[name.len()..];
            return Ok(position);
        }
    }
    Err(invalid_value(text, code))
}
