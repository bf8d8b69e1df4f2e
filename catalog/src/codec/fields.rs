//! Cuts the text of a date, a timestamp or an interval into fields, by PostgreSQL's rules.
//!
//! `Jan 8, 1999 04:05 -08` is a word, two numbers, a time and an offset. What each number means is
//! decided later, from the fields around it.

use super::calendar::MICROSECONDS_PER_SECOND;
use super::is_space;

/// PostgreSQL's limits on one value.
const FIELDS_MAX: usize = 25;
const FIELD_BYTES_MAX: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Field<'a> {
    /// Digits with at most one point.
    Number(&'a str),
    /// Parts joined by `-`, `/` or `.`: a date or the name of a zone.
    Joined(&'a str),
    Time(&'a str),
    /// A sign, as 1 or -1, and digits: an offset or a signed number.
    Signed(i64, &'a str),
    Word(&'a str),
    SignedWord(i64, &'a str),
}

/// Why a value was refused. The caller knows the type and the text, and words the error.
pub(super) enum Fault {
    Syntax,
    Overflow,
    /// A month or day that would fit if the two were swapped, or fits neither way.
    MonthOrDay,
    OffsetOverflow,
    Other(crate::SqlError),
}

pub(super) type Parsed<T> = Result<T, Fault>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Keyword {
    Month(i64),
    Weekday,
    /// Hours to add to a twelve-hour clock.
    Meridian(i64),
    Era {
        before_christ: bool,
    },
    /// The `T` of ISO 8601.
    TimeFollows,
    Julian,
    /// A unit letter, which only intervals take.
    Unit,
    Noise,
    Epoch,
    Infinity,
    Now,
    /// Midnight, this many days from today.
    Day(i64),
    MidnightUtc,
}

pub(super) fn keyword(word: &str) -> Option<Keyword> {
    let mut buffer = [0; 10];
    let lower = buffer.get_mut(..word.len())?;
    lower.copy_from_slice(word.as_bytes());
    lower.make_ascii_lowercase();
    Some(match &*lower {
        b"jan" | b"january" => Keyword::Month(1),
        b"feb" | b"february" => Keyword::Month(2),
        b"mar" | b"march" => Keyword::Month(3),
        b"apr" | b"april" => Keyword::Month(4),
        b"may" => Keyword::Month(5),
        b"jun" | b"june" => Keyword::Month(6),
        b"jul" | b"july" => Keyword::Month(7),
        b"aug" | b"august" => Keyword::Month(8),
        b"sep" | b"sept" | b"september" => Keyword::Month(9),
        b"oct" | b"october" => Keyword::Month(10),
        b"nov" | b"november" => Keyword::Month(11),
        b"dec" | b"december" => Keyword::Month(12),
        b"sun" | b"sunday" | b"mon" | b"monday" | b"tue" | b"tues" | b"tuesday" | b"wed" | b"weds"
        | b"wednesday" | b"thu" | b"thur" | b"thurs" | b"thursday" | b"fri" | b"friday" | b"sat"
        | b"saturday" => Keyword::Weekday,
        b"am" => Keyword::Meridian(0),
        b"pm" => Keyword::Meridian(12),
        b"ad" => Keyword::Era { before_christ: false },
        b"bc" => Keyword::Era { before_christ: true },
        b"t" => Keyword::TimeFollows,
        b"j" | b"jd" | b"julian" => Keyword::Julian,
        b"y" | b"m" | b"d" | b"h" | b"mm" | b"s" => Keyword::Unit,
        b"at" | b"on" => Keyword::Noise,
        b"epoch" => Keyword::Epoch,
        b"infinity" => Keyword::Infinity,
        b"now" => Keyword::Now,
        b"yesterday" => Keyword::Day(-1),
        b"today" => Keyword::Day(0),
        b"tomorrow" => Keyword::Day(1),
        b"allballs" => Keyword::MidnightUtc,
        _ => return None,
    })
}

pub(super) struct Fields<'a> {
    fields: [Field<'a>; FIELDS_MAX],
    count: usize,
}

impl<'a> Fields<'a> {
    pub fn split(text: &'a str) -> Parsed<Self> {
        let mut scanner = Scanner { text, at: 0 };
        let mut fields = Self { fields: [Field::Word(""); FIELDS_MAX], count: 0 };
        let mut bytes = 0;
        loop {
            scanner.skip(|byte| is_space(byte) || byte.is_ascii_punctuation() && !b"+-.".contains(&byte));
            if scanner.at == text.len() {
                return if bytes > FIELD_BYTES_MAX { Err(Fault::Syntax) } else { Ok(fields) };
            }
            let start = scanner.at;
            *fields.fields.get_mut(fields.count).ok_or(Fault::Syntax)? = scanner.field()?;
            fields.count += 1;
            bytes += scanner.at - start;
        }
    }

    pub fn as_slice(&self) -> &[Field<'a>] {
        &self.fields[..self.count]
    }
}

struct Scanner<'a> {
    text: &'a str,
    at: usize,
}

impl<'a> Scanner<'a> {
    fn peek(&self) -> u8 {
        self.text.as_bytes().get(self.at).copied().unwrap_or(0)
    }

    /// Moves past ASCII bytes that are `wanted`, and returns them.
    fn skip(&mut self, wanted: impl Fn(u8) -> bool) -> &'a str {
        let start = self.at;
        while wanted(self.peek()) {
            self.at += 1;
        }
        &self.text[start..self.at]
    }

    fn skip_digits_and(&mut self, others: &[u8]) -> &'a str {
        self.skip(|byte| byte.is_ascii_digit() || others.contains(&byte))
    }

    fn field(&mut self) -> Parsed<Field<'a>> {
        let start = self.at;
        let kind = match self.peek() {
            b'0'..=b'9' => self.after_digits(),
            b'.' => {
                self.at += 1;
                self.skip_digits_and(b"");
                Field::Number
            }
            sign @ (b'+' | b'-') => {
                let sign = if sign == b'-' { -1 } else { 1 };
                self.at += 1;
                self.skip(is_space);
                return match self.peek() {
                    b'0'..=b'9' => Ok(Field::Signed(sign, self.skip_digits_and(b":.-"))),
                    byte if byte.is_ascii_alphabetic() => {
                        Ok(Field::SignedWord(sign, self.skip(|byte| byte.is_ascii_alphabetic())))
                    }
                    _ => Err(Fault::Syntax),
                };
            }
            byte if byte.is_ascii_alphabetic() => {
                let word = self.skip(|byte| byte.is_ascii_alphabetic());
                match self.peek() {
                    b'-' | b'/' | b'.' => {}
                    b'+' | b'0'..=b'9' if keyword(word).is_none() => {}
                    _ => return Ok(Field::Word(word)),
                }
                self.skip(|byte| byte.is_ascii_alphanumeric() || b"+-/_.:".contains(&byte));
                Field::Joined
            }
            _ => return Err(Fault::Syntax),
        };
        Ok(kind(&self.text[start..self.at]))
    }

    /// Moves past a field that starts with a digit, and returns its kind.
    fn after_digits(&mut self) -> fn(&'a str) -> Field<'a> {
        self.skip_digits_and(b"");
        match self.peek() {
            b':' => {
                self.skip_digits_and(b":.");
                Field::Time
            }
            joint @ (b'-' | b'/' | b'.') => {
                self.at += 1;
                if self.skip_digits_and(b"").is_empty() {
                    self.skip(|byte| byte.is_ascii_alphanumeric() || byte == joint);
                } else if self.peek() == joint {
                    self.skip_digits_and(&[joint]);
                } else if joint == b'.' {
                    return Field::Number;
                }
                Field::Joined
            }
            _ => Field::Number,
        }
    }
}

/// Reads digits, and nothing else, as a number of at most `most`.
pub(super) fn whole(digits: &str, most: i64) -> Parsed<i64> {
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(Fault::Syntax);
    }
    digits.parse().ok().filter(|&value| value <= most).ok_or(Fault::Overflow)
}

/// Splits `12.5` into `12` and 0.5.
pub(super) fn split_fraction(text: &str) -> Parsed<(&str, Option<f64>)> {
    let Some(point) = text.find('.') else { return Ok((text, None)) };
    let (digits, fraction) = text.split_at(point);
    if !fraction.bytes().skip(1).all(|byte| byte.is_ascii_digit()) {
        return Err(Fault::Syntax);
    }
    Ok((digits, Some(fraction.parse().unwrap_or(0.0))))
}

pub(super) fn to_microseconds(fraction: f64) -> i64 {
    (fraction * 1e6).round_ties_even() as i64
}

/// Reads `H:M`, `H:M:S[.F]` or `M:S.F` as hours, and the microseconds beyond them.
pub(super) fn clock(text: &str) -> Parsed<(i64, i64)> {
    let (digits, fraction) = split_fraction(text)?;
    let (first, rest) = digits.split_once(':').ok_or(Fault::Syntax)?;
    let (hours, minutes, seconds) = match rest.split_once(':') {
        Some((minutes, seconds)) => (first, minutes, seconds),
        None if fraction.is_some() => ("", first, rest),
        None => (first, rest, ""),
    };
    let part = |digits: &str, most| if digits.is_empty() { Ok(0) } else { whole(digits, most) };
    let seconds = part(seconds, 60)? + part(minutes, 59)? * 60;
    Ok((part(hours, i64::MAX)?, seconds * MICROSECONDS_PER_SECOND + fraction.map_or(0, to_microseconds)))
}
