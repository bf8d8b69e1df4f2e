//! Dates and times as people write them: `2024-01-31`, `31/01/2024`, `Jan 31, 2024 2:05 PM`.

use std::fmt::Write;

use crate::options::DateOrder;

const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];
/// Two digits below this are a year of this century, as in PostgreSQL.
const PIVOT_YEAR: u32 = 70;
const FRACTION_DIGITS: usize = 6;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Day {
    year: u32,
    month: u32,
    day: u32,
}

pub(crate) struct Moment<'a> {
    parts: [&'a str; 3],
    /// The first that stands between the parts.
    pub mark: char,
    pub clock: Option<Clock<'a>>,
}

pub(crate) struct Clock<'a> {
    text: &'a str,
    pub has_zone: bool,
    pub is_midnight: bool,
    /// Whether it has digits beyond the microsecond.
    pub is_too_fine: bool,
}

fn number(text: &str, digits: std::ops::RangeInclusive<usize>) -> Option<u32> {
    (digits.contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_digit()))
        .then(|| text.parse().ok())?
}

fn month_named(word: &str) -> Option<u32> {
    let is_it = |name: &&str| {
        [3, 4, name.len()].contains(&word.len())
            && name.get(..word.len()).is_some_and(|start| start.eq_ignore_ascii_case(word))
    };
    MONTHS.iter().position(is_it).map(|at| at as u32 + 1)
}

fn split_while(text: &str, belongs: impl Fn(u8) -> bool) -> (&str, &str) {
    text.split_at(text.bytes().position(|byte| !belongs(byte)).unwrap_or(text.len()))
}

impl<'a> Moment<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let word = |text: &'a str| match split_while(text, |byte| byte.is_ascii_digit()) {
            ("", _) => split_while(text, |byte| byte.is_ascii_alphabetic()),
            digits => digits,
        };
        let (first, rest) = word(text);
        let mark = rest.chars().next().filter(|mark| "-/. ".contains(*mark))?;
        let (second, rest) = word(&rest[1..]);
        let (third, rest) = word(rest.strip_prefix(", ").or(rest.strip_prefix(mark))?);
        if mark == ' ' && month_named(first).or(month_named(second)).is_none() {
            return None;
        }
        let clock = match rest {
            "" => None,
            _ => Some(Clock::parse(rest.strip_prefix(", ").or(rest.strip_prefix([' ', 'T']))?)?),
        };
        Some(Self { parts: [first, second, third], mark, clock })
    }

    /// Whether only digits, two at most, stand for the year.
    pub fn has_short_year(&self) -> bool {
        self.parts.iter().all(|part| number(part, 1..=2).is_some())
    }

    /// Its day, if it has one when read in `order`. A long year or a month's name overrides the order.
    pub fn day(&self, order: DateOrder) -> Option<Day> {
        let [first, second, third] = self.parts;
        let [year, month, day] = match order {
            _ if first.len() == 4 && month_named(first).is_none() => [first, second, third],
            _ if month_named(first).is_some() => [third, first, second],
            DateOrder::YearMonthDay if third.len() <= 2 => [first, second, third],
            _ if month_named(second).is_some() => [third, second, first],
            DateOrder::DayMonthYear => [third, second, first],
            DateOrder::MonthDayYear => [third, first, second],
            DateOrder::YearMonthDay => return None,
        };
        let century = |year| year + if year < PIVOT_YEAR { 2000 } else { 1900 };
        let year =
            number(year, 4..=4).or_else(|| number(year, 2..=2).map(century)).filter(|&year| year > 0)?;
        let (month, day) = (number(month, 1..=2).or_else(|| month_named(month))?, number(day, 1..=2)?);
        chrono::NaiveDate::from_ymd_opt(year as i32, month, day).map(|_| Day { year, month, day })
    }

    /// Writes it as SQL reads it.
    pub fn write(&self, Day { year, month, day }: Day, out: &mut String) {
        _ = write!(out, "{year:04}-{month:02}-{day:02}");
        out.extend(self.clock.iter().flat_map(|clock| [" ", clock.text]));
    }
}

impl<'a> Clock<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let (time, rest) = split_while(text, |byte| byte.is_ascii_digit() || byte == b':');
        let (fraction, rest) =
            rest.strip_prefix('.').map_or(("", rest), |rest| split_while(rest, |byte| byte.is_ascii_digit()));
        let mut parts = time.split(':');
        let (hour, minute) = (number(parts.next()?, 1..=2)?, number(parts.next()?, 2..=2)?);
        let second = parts.next().map_or(fraction.is_empty().then_some(0), |second| number(second, 2..=2))?;
        let rest = rest.trim_start();
        let half = ["am", "pm"]
            .into_iter()
            .find(|half| rest.get(..2).is_some_and(|start| start.eq_ignore_ascii_case(half)));
        let zone = rest[half.map_or(0, str::len)..].trim_start();
        let is_offset = |offset: &str| {
            let (hours, minutes) = offset.split_at_checked(2).unwrap_or_default();
            number(hours, 2..=2).is_some_and(|hours| hours < 16)
                && (minutes.is_empty()
                    || number(minutes.strip_prefix(':').unwrap_or(minutes), 2..=2)
                        .is_some_and(|minutes| minutes < 60))
        };
        let is_sound = parts.next().is_none()
            && hour < if half.is_some() { 13 } else { 24 }
            && minute.max(second) < 60
            && (["", "Z", "UTC", "GMT"].contains(&zone)
                || zone.strip_prefix(['+', '-']).is_some_and(is_offset));
        let fraction_digits = fraction.trim_end_matches('0').len();
        let is_hour_zero = if half.is_some() { half == Some("am") && hour % 12 == 0 } else { hour == 0 };
        is_sound.then_some(Self {
            text,
            has_zone: !zone.is_empty(),
            is_midnight: is_hour_zero && minute + second == 0 && fraction_digits == 0,
            is_too_fine: fraction_digits > FRACTION_DIGITS,
        })
    }
}
