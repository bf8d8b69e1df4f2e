//! `to_char` for numbers, by templates such as `FM9,999.00`.

use bigdecimal::RoundingMode;
use kindred_catalog::numeric::Numeric::{self as Number, Finite};
use kindred_catalog::{Result, SqlError, SqlState};

use super::date_format::take_literal;
use super::kinds::{BigInt, Double, Integer, Numeric, Parsed, Reading, Real, Text};
use super::overloads::{Overload, overloads};

pub(super) static OVERLOADS: &[Overload] = overloads! {
    "to_char"(x: Integer, template: Parsed<Template>) -> Text = template.write_exact(Finite(x.into()))?;
    "to_char"(x: BigInt, template: Parsed<Template>) -> Text = template.write_exact(Finite(x.into()))?;
    "to_char"(x: Numeric, template: Parsed<Template>) -> Text = template.write_exact(x)?;
    "to_char"(x: Real, template: Parsed<Template>) -> Text = template.write_float(x.into(), f32::DIGITS)?;
    "to_char"(x: Double, template: Parsed<Template>) -> Text = template.write_float(x, f64::DIGITS)?;
    "to_number"(text: Text, template: Parsed<Template>) -> Numeric => template.read_number(text)?;
};

#[derive(Clone, Copy, PartialEq)]
enum Item {
    /// `9` or `0`, with its position among the digits.
    Digit(usize),
    Point,
    Comma,
    /// `MI` and `SG`, which write the sign where they stand.
    Minus,
    Sign,
    Currency,
    Literal(char),
}

/// How the sign clings to the digits.
#[derive(Clone, Copy, Default, PartialEq)]
enum Sign {
    #[default]
    MinusOrSpace,
    Before,
    After,
    Brackets,
    Elsewhere,
}

#[derive(Default)]
struct Template {
    items: Vec<Item>,
    whole_digits: usize,
    places: usize,
    has_point: bool,
    /// The positions of the digits that are written even if they are zeros.
    zeros: Option<(usize, usize)>,
    sign: Sign,
    /// `FM` drops the padding.
    is_compact: bool,
}

impl Reading for Template {
    type Meaning = Self;

    fn read(mut rest: &str) -> Result<Self> {
        let (mut template, mut digits_before_sign) = (Self::default(), None);
        let codes = "9 0 . D , G FM MI SG SP S PR PL L B C EEEE RN TH V";
        while !rest.is_empty() {
            let is_next = |code: &&str| rest.starts_with(code) || rest.starts_with(&code.to_lowercase());
            let Some(code) = codes.split(' ').find(is_next) else {
                template.items.extend(take_literal(&mut rest).into_iter().map(Item::Literal));
                continue;
            };
            rest = &rest[code.len()..];
            let position = template.whole_digits + template.places;
            match code {
                "9" | "0" if template.sign != Sign::Brackets => {
                    if code == "0" {
                        template.zeros =
                            Some((template.zeros.map_or(position, |(first, _)| first), position));
                    }
                    *(if template.has_point { &mut template.places } else { &mut template.whole_digits }) +=
                        1;
                    template.items.push(Item::Digit(position));
                }
                "." | "D" if template.has_point => {
                    return Err(SqlError::new(SqlState::SYNTAX_ERROR, "multiple decimal points"));
                }
                "." | "D" => {
                    template.has_point = true;
                    template.items.push(Item::Point);
                }
                "," | "G" => template.items.push(Item::Comma),
                "L" => template.items.push(Item::Currency),
                "FM" => template.is_compact = true,
                "MI" | "SG" if template.sign == Sign::MinusOrSpace => {
                    template.sign = Sign::Elsewhere;
                    template.items.push(if code == "MI" { Item::Minus } else { Item::Sign });
                }
                "PR" if template.sign == Sign::MinusOrSpace => template.sign = Sign::Brackets,
                "S" if template.sign == Sign::MinusOrSpace => {
                    template.sign = if template.has_point { Sign::After } else { Sign::Before };
                    digits_before_sign = Some(template.whole_digits);
                }
                _ => return Err(SqlError::unsupported(format_args!("the pattern {code} here"))),
            }
        }
        if digits_before_sign == Some(template.whole_digits) {
            template.sign = Sign::After;
        }
        Ok(template)
    }
}

fn not_finite() -> SqlError {
    SqlError::unsupported("to_char of NaN or infinity")
}

impl Template {
    /// Each item of the template takes at most one character, and a digit may also take a space and a sign.
    fn read_number(&self, text: &str) -> Result<Option<Number>> {
        if self.items.is_empty() && self.sign == Sign::MinusOrSpace && !self.is_compact {
            return Ok(None);
        }
        if self.sign != Sign::MinusOrSpace {
            return Err(SqlError::unsupported("a pattern for the sign in to_number"));
        }
        let (mut rest, mut digits, mut places, mut sign) =
            (text.chars().peekable(), String::new(), None, None);
        for item in &self.items {
            match item {
                Item::Digit(_) | Item::Point => {
                    rest.next_if_eq(&' ');
                    if *item != Item::Point && sign.is_none() && digits.trim_matches('.').is_empty() {
                        sign = rest.next_if(|next| matches!(next, '-' | '+'));
                    }
                    match (rest.next(), places) {
                        (Some('0'..='9'), Some(read)) if read == self.places => {}
                        (Some(digit @ '0'..='9'), _) => {
                            digits.push(digit);
                            places = places.map(|read| read + 1);
                        }
                        (Some('.'), None) if self.has_point => {
                            digits.push('.');
                            places = Some(0);
                        }
                        _ => {}
                    }
                }
                Item::Comma => _ = rest.next_if_eq(&','),
                Item::Currency => _ = rest.next_if(|next| !matches!(next, '0'..='9' | '.' | ',' | '+' | '-')),
                _ => _ = rest.next(),
            }
        }
        let value = Number::parse(&format!("{}{digits}", sign.unwrap_or(' ')))?;
        value.fit((self.whole_digits + self.places) as u16, places.unwrap_or(0) as u16).map(Some)
    }

    fn write_exact(&self, value: Number) -> Result<String> {
        let Finite(value) = value else { return Err(not_finite()) };
        Ok(self.write(&value.with_scale_round(self.places as i64, RoundingMode::HalfUp).to_plain_string()))
    }

    /// Leaves out the places that the float's type is not sure of.
    fn write_float(&self, value: f64, sure_digits: u32) -> Result<String> {
        if !value.is_finite() {
            return Err(not_finite());
        }
        let places = (sure_digits as usize).saturating_sub(format!("{:.0}", value.abs()).len());
        Ok(self.write(&format!("{value:.0$}", places.min(self.places))))
    }

    /// The character of each digit, if it shows. A number that does not fit is all `#`.
    fn digits(&self, number: &str) -> Vec<Option<char>> {
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let Some(padding) = self.whole_digits.checked_sub(whole.len()) else {
            return vec![Some('#'); self.whole_digits + self.places];
        };
        let is_forced = |position| self.zeros.is_some_and(|(first, _)| first <= position);
        let padding = (0..padding).map(|position| is_forced(position).then_some('0'));
        let mut digits: Vec<_> = padding.chain(whole.chars().chain(fraction.chars()).map(Some)).collect();
        let kept = self.zeros.map_or(0, |(_, last)| last + 1).max(self.whole_digits);
        while self.is_compact && digits.len() > kept && digits.last() == Some(&Some('0')) {
            digits.pop();
        }
        if whole == "0" && digits.len() > self.whole_digits && !is_forced(self.whole_digits - 1) {
            digits[self.whole_digits - 1] = None;
        }
        digits
    }

    fn write(&self, number: &str) -> String {
        let (is_negative, digits) = (number.starts_with('-'), self.digits(number.trim_start_matches('-')));
        let (sign, space) = (if is_negative { '-' } else { '+' }, (!self.is_compact).then_some(' '));
        let minus = if is_negative { Some('-') } else { space };
        let (mut before, after) = match self.sign {
            Sign::MinusOrSpace => (minus, None),
            Sign::Before => (Some(sign), None),
            Sign::After => (None, Some(sign)),
            Sign::Brackets if is_negative => (Some('<'), Some('>')),
            Sign::Brackets => (space, space),
            Sign::Elsewhere => (None, None),
        };
        let shows_point = self.is_compact && self.places > 0
            || digits.len() > self.whole_digits
            || digits.contains(&Some('#'));
        let is_written = |item: &Item| {
            matches!(*item, Item::Digit(position) if position < digits.len()) || *item == Item::Point
        };
        let last = self.items.iter().rposition(is_written);
        let (mut out, mut follows_digit) = (String::new(), false);
        for (index, item) in self.items.iter().enumerate() {
            match *item {
                Item::Digit(position) => {
                    let digit = digits.get(position).copied();
                    follows_digit = digit.flatten().is_some();
                    out.extend(before.take_if(|_| follows_digit));
                    out.extend(digit.and_then(|digit| digit.or(space)));
                }
                Item::Point => {
                    follows_digit = false;
                    out.extend(before.take().into_iter().chain(shows_point.then_some('.')));
                }
                Item::Comma => out.extend(if follows_digit { Some(',') } else { space }),
                Item::Minus => out.extend(minus),
                Item::Sign => out.push(sign),
                // The C locale has no symbol.
                Item::Currency => out.push(' '),
                Item::Literal(character) => out.push(character),
            }
            out.extend(after.filter(|_| Some(index) == last));
        }
        out
    }
}
