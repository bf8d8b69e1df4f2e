//! Date and timestamp input: ISO 8601 on a quick path, and PostgreSQL's other spellings by its
//! rules for `DateStyle = 'ISO, MDY'`. So `1/8/1999` is in January, and `18/1/1999` is an error.

use super::calendar::{
    DATES, MICROSECONDS_PER_DAY, MICROSECONDS_PER_SECOND, TIMESTAMPS, civil_from_days, days_from_civil,
    days_in_month,
};
use super::fields::{
    Fault, Field, Fields, Keyword, Parsed, clock, keyword, split_fraction, to_microseconds, whole,
};
use super::{Zone, quoted, zone};
use crate::{Result, SqlError, SqlState};

const MICROSECONDS_PER_HOUR: i64 = 3600 * MICROSECONDS_PER_SECOND;
const PART_MAX: i64 = i32::MAX as i64;

/// What a value's meaning depends on besides its text.
pub(super) struct Context {
    pub zone: Zone,
    /// The instant that `now` and `today` refer to.
    pub now: Option<i64>,
}

#[inline]
pub(super) fn parse_date(text: &str, context: &Context) -> Result<i32> {
    match parse(text, context, "date")? {
        Moment::Infinite(sign) => Ok(if sign < 0 { i32::MIN } else { i32::MAX }),
        Moment::Finite { days, .. } if DATES.contains(&days) => Ok(days as i32),
        Moment::Finite { .. } => Err(out_of_range("date", text)),
    }
}

/// Without `with_zone`, a zone in the text is checked and then ignored, as in PostgreSQL.
#[inline]
pub(super) fn parse_timestamp(text: &str, context: &Context, with_zone: bool) -> Result<i64> {
    match parse(text, context, if with_zone { "timestamp with time zone" } else { "timestamp" })? {
        Moment::Infinite(sign) => Ok(if sign < 0 { i64::MIN } else { i64::MAX }),
        Moment::Finite { days, time, offset } => {
            let local = local_time(days, time);
            let offset =
                if with_zone { offset.unwrap_or_else(|| context.zone.offset_at_local(local)) } else { 0 };
            let instant = local.saturating_sub(i64::from(offset) * MICROSECONDS_PER_SECOND);
            if TIMESTAMPS.contains(&instant) { Ok(instant) } else { Err(out_of_range("timestamp", text)) }
        }
    }
}

/// A date or a zone in the text is checked and then ignored.
pub(super) fn parse_time(text: &str, context: &Context) -> Result<i64> {
    let decode = || {
        let (fields, mut decoder) = (Fields::split(text)?, Decoder::default());
        match fields.as_slice() {
            [Field::Joined(_), _, ..] => {}
            [Field::Word(word)] if keyword(word) == Some(Keyword::Now) => {}
            _ => decoder.set_days(0)?,
        }
        fields.as_slice().iter().try_for_each(|&field| decoder.field(field, context))?;
        match (decoder.time, decoder.finish(context)?) {
            (Some((_, rest)), Moment::Finite { time, .. }) => (time <= MICROSECONDS_PER_DAY
                && rest <= MICROSECONDS_PER_HOUR)
                .then_some(time)
                .ok_or(Fault::Overflow),
            _ => Err(Fault::Syntax),
        }
    };
    decode().map_err(|fault| explain(fault, "time", text))
}

enum Moment {
    Finite { days: i64, time: i64, offset: Option<i32> },
    Infinite(i64),
}

fn local_time(days: i64, time: i64) -> i64 {
    days.saturating_mul(MICROSECONDS_PER_DAY).saturating_add(time)
}

#[inline]
fn parse(text: &str, context: &Context, type_name: &str) -> Result<Moment> {
    match parse_iso(text.as_bytes()) {
        Some(moment) => Ok(moment),
        None => Decoder::decode(text, context).map_err(|fault| explain(fault, type_name, text)),
    }
}

/// `YYYY-MM-DD[ HH:MM:SS[.FFFFFF][Z|+HH[:MM]]]`, if that is what the text is and all is in range.
#[inline]
fn parse_iso(text: &[u8]) -> Option<Moment> {
    let pair = |tens: u8, units: u8, most: i64| {
        let (tens, units) = (tens.wrapping_sub(b'0'), units.wrapping_sub(b'0'));
        Some(i64::from(tens) * 10 + i64::from(units)).filter(|&value| units < 10 && value <= most)
    };
    let &[y1, y2, y3, y4, b'-', m1, m2, b'-', d1, d2, ref rest @ ..] = text else { return None };
    let (year, month) = (pair(y1, y2, 99)? * 100 + pair(y3, y4, 99)?, pair(m1, m2, 12)?);
    let day = pair(d1, d2, days_in_month(year, month))?;
    if year == 0 || month == 0 || day == 0 {
        return None;
    }
    let days = days_from_civil(year, month, day);
    let &[b' ' | b'T', h1, h2, b':', m1, m2, b':', s1, s2, ref rest @ ..] = rest else {
        return rest.is_empty().then_some(Moment::Finite { days, time: 0, offset: None });
    };
    let mut time =
        (pair(h1, h2, 23)? * 3600 + pair(m1, m2, 59)? * 60 + pair(s1, s2, 59)?) * MICROSECONDS_PER_SECOND;
    let mut rest = rest;
    if let [b'.', fraction @ ..] = rest {
        rest = fraction;
        for unit in [100_000, 10_000, 1000, 100, 10, 1] {
            let [digit @ b'0'..=b'9', after @ ..] = rest else { break };
            time += unit * i64::from(digit - b'0');
            rest = after;
        }
    }
    let (sign, minutes) = match *rest {
        [] => return Some(Moment::Finite { days, time, offset: None }),
        [b'Z'] => (b'+', 0),
        [sign @ (b'+' | b'-'), h1, h2] => (sign, pair(h1, h2, 15)? * 60),
        [sign @ (b'+' | b'-'), h1, h2, b':', m1, m2] => (sign, pair(h1, h2, 15)? * 60 + pair(m1, m2, 59)?),
        _ => return None,
    };
    Some(Moment::Finite { days, time, offset: Some(minutes as i32 * if sign == b'-' { -60 } else { 60 }) })
}

#[cold]
fn explain(fault: Fault, type_name: &str, text: &str) -> SqlError {
    let error = |state, what: &str| SqlError::new(state, format!("{what}: {}", quoted(text)));
    let overflow = || error(SqlState::DATETIME_FIELD_OVERFLOW, "date/time field value out of range");
    match fault {
        Fault::Syntax => {
            error(SqlState::INVALID_DATETIME_FORMAT, &format!("invalid input syntax for type {type_name}"))
        }
        Fault::Overflow => overflow(),
        Fault::MonthOrDay => overflow().hint("The month is read before the day. Write dates as YYYY-MM-DD."),
        Fault::OffsetOverflow => {
            error(SqlState::INVALID_TIME_ZONE_DISPLACEMENT_VALUE, "time zone displacement out of range")
        }
        Fault::Other(error) => error,
    }
}

#[cold]
fn out_of_range(type_name: &str, text: &str) -> SqlError {
    SqlError::new(SqlState::DATETIME_FIELD_OVERFLOW, format!("{type_name} out of range: {}", quoted(text)))
}

enum GivenZone<'a> {
    Offset(i32),
    Named(Zone),
    /// An abbreviation, or a name with no slash. Which it is may depend on the date.
    Word(&'a str),
}

/// The parts of a value found so far. Giving any of them twice is an error.
#[derive(Default)]
struct Decoder<'a> {
    year: Option<i64>,
    month: Option<i64>,
    day: Option<i64>,
    day_of_year: Option<i64>,
    /// Hours, and the microseconds beyond them.
    time: Option<(i64, i64)>,
    zone: Option<GivenZone<'a>>,
    meridian: Option<i64>,
    before_christ: Option<bool>,
    weekday: Option<()>,
    /// The answer, where one word gives all of it.
    special: Option<Moment>,
    /// A `T` or `J` that says what the next field is.
    label: Option<Keyword>,
    month_is_named: bool,
    year_is_short: bool,
    /// Whether the year counts through zero, rather than as people write it.
    year_is_computed: bool,
}

fn set<T>(part: &mut Option<T>, value: T) -> Parsed<()> {
    if part.replace(value).is_some() { Err(Fault::Syntax) } else { Ok(()) }
}

impl<'a> Decoder<'a> {
    fn decode(text: &'a str, context: &Context) -> Parsed<Moment> {
        let mut decoder = Self::default();
        for &field in Fields::split(text)?.as_slice() {
            decoder.field(field, context)?;
        }
        decoder.finish(context)
    }

    fn has_date(&self) -> bool {
        self.year.is_some() && self.month.is_some() && self.day.is_some()
    }

    fn has_no_date(&self) -> bool {
        self.year.is_none() && self.month.is_none() && self.day.is_none()
    }

    fn field(&mut self, field: Field<'a>, context: &Context) -> Parsed<()> {
        match (field, self.label.take()) {
            (Field::Number(text), Some(Keyword::Julian)) => {
                let (digits, fraction) = split_fraction(text)?;
                self.set_days(DATES.start + whole(digits, PART_MAX)?)?;
                fraction.map_or(Ok(()), |fraction| {
                    set(&mut self.time, (0, (fraction * MICROSECONDS_PER_DAY as f64) as i64))
                })
            }
            (_, Some(Keyword::Julian)) => Err(Fault::Syntax),
            (Field::Number(text), Some(_)) => self.packed_time(text),
            (Field::Joined(text), Some(_)) => self.packed_time_and_offset(text),
            (Field::Time(text), _) => {
                let (hours, rest) = clock(text)?;
                if hours > 24 || hours * MICROSECONDS_PER_HOUR + rest > MICROSECONDS_PER_DAY {
                    return Err(Fault::Overflow);
                }
                set(&mut self.time, (hours, rest))
            }
            (_, Some(_)) => Err(Fault::Syntax),
            (Field::Joined(text), None) if self.month.is_none() || self.day.is_none() => {
                self.joined_date(text)
            }
            (Field::Joined(text), None) if text.as_bytes()[0].is_ascii_digit() => {
                self.packed_time_and_offset(text)
            }
            (Field::Joined(name), None) => {
                let named = Zone::named(name)
                    .ok_or_else(|| Fault::Other(zone::unrecognized(&name.to_lowercase())))?;
                set(&mut self.zone, GivenZone::Named(named))
            }
            (Field::Signed(sign, text), None) => self.offset(sign, text),
            (Field::Number(text), None) => match text.find('.') {
                Some(_) if self.has_no_date() => self.joined_date(text),
                Some(3..) => self.packed_time(text),
                _ if text.len() >= 6 && (self.has_no_date() || self.time.is_none()) => self.packed(text),
                _ => self.number(text, self.month_is_named),
            },
            (Field::SignedWord(sign, word), None) if keyword(word) == Some(Keyword::Infinity) => {
                self.set_special(Moment::Infinite(sign))
            }
            (Field::SignedWord(..), None) => Err(Fault::Syntax),
            (Field::Word(word), None) => self.word(word, context),
        }
    }

    fn word(&mut self, word: &'a str, context: &Context) -> Parsed<()> {
        let Some(keyword) = keyword(word) else { return set(&mut self.zone, GivenZone::Word(word)) };
        let local_now = || {
            let refusal = || {
                Fault::Other(SqlError::unsupported(format_args!("{} as a date or time here", quoted(word))))
            };
            let now = context.now.ok_or_else(refusal)?;
            let offset = context.zone.offset_at_instant(now);
            let local = now + i64::from(offset) * MICROSECONDS_PER_SECOND;
            Ok((local.div_euclid(MICROSECONDS_PER_DAY), local.rem_euclid(MICROSECONDS_PER_DAY), Some(offset)))
        };
        match keyword {
            Keyword::Month(month) => {
                // In `8 Jan`, the number was taken for the month.
                if !self.month_is_named
                    && self.day.is_none()
                    && self.month.is_some_and(|day| (1..=31).contains(&day))
                {
                    self.day = self.month.take();
                }
                self.month_is_named = true;
                set(&mut self.month, month)
            }
            Keyword::Weekday => set(&mut self.weekday, ()),
            Keyword::Meridian(hours) => set(&mut self.meridian, hours),
            Keyword::Era { before_christ } => set(&mut self.before_christ, before_christ),
            Keyword::TimeFollows if self.has_date() => set(&mut self.label, keyword),
            Keyword::Julian => set(&mut self.label, keyword),
            Keyword::TimeFollows | Keyword::Unit => Err(Fault::Syntax),
            Keyword::Noise => Ok(()),
            Keyword::Epoch => self.set_special(Moment::Finite { days: 0, time: 0, offset: Some(0) }),
            Keyword::Infinity => self.set_special(Moment::Infinite(1)),
            Keyword::Now => {
                let (days, time, offset) = local_now()?;
                self.set_special(Moment::Finite { days, time, offset })
            }
            Keyword::Day(days) => self.set_days(local_now()?.0 + days),
            Keyword::MidnightUtc => {
                set(&mut self.time, (0, 0)).and_then(|()| set(&mut self.zone, GivenZone::Offset(0)))
            }
        }
    }

    /// Fills every part, so that no other field can join the word.
    fn set_special(&mut self, moment: Moment) -> Parsed<()> {
        self.set_days(0)?;
        set(&mut self.time, (0, 0))?;
        set(&mut self.zone, GivenZone::Offset(0))?;
        set(&mut self.special, moment)
    }

    fn set_days(&mut self, days: i64) -> Parsed<()> {
        self.year_is_computed = true;
        self.set_date(civil_from_days(days))
    }

    fn set_date(&mut self, (year, month, day): (i64, i64, i64)) -> Parsed<()> {
        set(&mut self.year, year)?;
        set(&mut self.month, month)?;
        set(&mut self.day, day)
    }

    /// `1999-01-08`, `1/8/99`, `08-Jan-1999` or `1999.008`.
    fn joined_date(&mut self, text: &str) -> Parsed<()> {
        let parts = || {
            text.split(|character: char| !character.is_ascii_alphanumeric()).filter(|part| !part.is_empty())
        };
        let is_word = |part: &&str| part.as_bytes()[0].is_ascii_alphabetic();
        let mut month_is_named = false;
        for word in parts().filter(is_word) {
            let Some(Keyword::Month(month)) = keyword(word) else { return Err(Fault::Syntax) };
            set(&mut self.month, month)?;
            month_is_named = true;
        }
        for digits in parts().filter(|part| !is_word(part)) {
            self.number(digits, month_is_named)?;
        }
        let others = self.time.is_some()
            || self.weekday.is_some()
            || self.before_christ.is_some()
            || self.meridian.is_some();
        if self.has_date() && !others { Ok(()) } else { Err(Fault::Syntax) }
    }

    /// A lone number, which is whichever part of the date comes next.
    fn number(&mut self, text: &str, month_is_named: bool) -> Parsed<()> {
        if self.has_date() {
            return self.packed_time(text);
        }
        let value = whole(text, PART_MAX)?;
        let is_long = text.len() >= 3;
        let is_year = match (self.year, self.month, self.day) {
            (None, None, None) => is_long,
            (None, Some(_), None) => is_long && month_is_named,
            (None, Some(_), Some(_)) => true,
            (Some(year), None, None) if text.len() == 3 && (1..=366).contains(&value) => {
                (self.year, self.month, self.day, self.day_of_year) =
                    (Some(year), Some(1), Some(1), Some(value));
                return Ok(());
            }
            _ => false,
        };
        if is_year {
            self.year_is_short = !is_long;
        }
        let part = if is_year {
            &mut self.year
        } else if self.month.is_none() {
            &mut self.month
        } else {
            &mut self.day
        };
        set(part, value)
    }

    /// `19990108` or `990108`, or `040506` once the date is known.
    fn packed(&mut self, text: &str) -> Parsed<()> {
        if self.has_date() || text.contains('.') {
            return self.packed_time(text);
        }
        let value = whole(text, PART_MAX * 10_000)?;
        self.year_is_short = text.len() == 6;
        self.set_date((value / 10_000, value / 100 % 100, value % 100))
    }

    /// `0405`, `040506` or `040506.789`.
    fn packed_time(&mut self, text: &str) -> Parsed<()> {
        let (digits, fraction) = split_fraction(text)?;
        let value = match digits.len() {
            4 => whole(digits, PART_MAX)? * 100,
            6 => whole(digits, PART_MAX)?,
            _ => return Err(Fault::Syntax),
        };
        let seconds = value / 100 % 100 * 60 + value % 100;
        set(
            &mut self.time,
            (value / 10_000, seconds * MICROSECONDS_PER_SECOND + fraction.map_or(0, to_microseconds)),
        )
    }

    /// `040506-08`.
    fn packed_time_and_offset(&mut self, text: &str) -> Parsed<()> {
        let (time, offset) = text.split_once('-').filter(|_| self.time.is_none()).ok_or(Fault::Syntax)?;
        self.offset(-1, offset)?;
        self.packed_time(time)
    }

    /// What follows the sign in `+8`, `-0800` or `+05:30`.
    fn offset(&mut self, sign: i64, text: &str) -> Parsed<()> {
        let mut parts = text.splitn(3, ':');
        let mut next =
            || match parts.next().filter(|part| !part.is_empty()).map_or(Ok(0), |part| whole(part, PART_MAX))
            {
                Err(Fault::Overflow) => Err(Fault::OffsetOverflow),
                other => other,
            };
        let (mut hours, mut minutes, seconds) = (next()?, next()?, next()?);
        if text.len() > 2 && !text.contains(':') {
            (hours, minutes) = (hours / 100, hours % 100);
        }
        if hours > 15 || minutes > 59 || seconds > 59 {
            return Err(Fault::OffsetOverflow);
        }
        set(&mut self.zone, GivenZone::Offset((sign * (hours * 3600 + minutes * 60 + seconds)) as i32))
    }

    fn finish(self, context: &Context) -> Parsed<Moment> {
        if self.label.is_some() {
            return Err(Fault::Syntax);
        }
        if let Some(moment) = self.special {
            return Ok(moment);
        }
        let year = match self.year {
            Some(year) if self.year_is_computed => Some(year),
            Some(0) if self.before_christ == Some(true) || !self.year_is_short => {
                return Err(Fault::Overflow);
            }
            Some(year) if self.before_christ == Some(true) => Some(1 - year),
            Some(year) if self.year_is_short => Some(year + if year < 70 { 2000 } else { 1900 }),
            other => other,
        };
        let outside = |part: Option<i64>, most| part.is_some_and(|value| !(1..=most).contains(&value));
        if outside(self.month, 12) || outside(self.day, 31) {
            return Err(Fault::MonthOrDay);
        }
        let (Some(year), Some(month), Some(day)) = (year, self.month, self.day) else {
            return Err(Fault::Syntax);
        };
        let (hours, rest) = self.time.unwrap_or_default();
        if day > days_in_month(year, month) || self.meridian.is_some() && hours > 12 {
            return Err(Fault::Overflow);
        }
        let days = days_from_civil(year, month, day) + self.day_of_year.map_or(0, |day| day - 1);
        let time = self.meridian.map_or(hours, |added| hours % 12 + added) * MICROSECONDS_PER_HOUR + rest;
        let local = local_time(days, time);
        let offset = match self.zone {
            None => None,
            Some(GivenZone::Offset(offset)) => Some(offset),
            Some(GivenZone::Named(zone)) => Some(zone.offset_at_local(local)),
            Some(GivenZone::Word(word)) => {
                let abbreviated =
                    context.zone.own_abbreviation(word, local).or_else(|| zone::abbreviation(word));
                Some(
                    abbreviated
                        .or_else(|| Some(Zone::named(word)?.offset_at_local(local)))
                        .ok_or(Fault::Syntax)?,
                )
            }
        };
        Ok(Moment::Finite { days, time, offset })
    }
}
