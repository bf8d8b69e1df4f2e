//! What all the values of a column say about its type and its spelling.
//!
//! Invariant: a type is chosen only if it keeps every value. Text always does.

use kindred_catalog::SqlType;
use kindred_catalog::codec::quoted_within;

use crate::Options;
use crate::dates::{Clock, Moment};
use crate::numbers::{self, Number};
use crate::options::DateOrder::{self, DayMonthYear, MonthDayYear};
use crate::text::Kind;

/// What exports write for a missing number or date.
const MISSING: [&str; 9] = ["", "na", "n/a", "#n/a", "null", "none", "nat", "\\n", "-"];
/// A column whose values all have this many decimals, or fewer, is taken for amounts of money.
const MONEY_SCALE_MAX: usize = 4;
const MONEY_PRECISION: usize = 18;

pub(crate) fn is_missing(text: &str) -> bool {
    MISSING.iter().any(|word| word.eq_ignore_ascii_case(text))
}

/// Whether it looks like data rather than a name.
pub(crate) fn is_value(text: &str) -> bool {
    ['.', ','].iter().any(|&mark| Number::parse(text, mark).is_some())
        || Moment::parse(text)
            .is_some_and(|moment| moment.day(DayMonthYear).or(moment.day(MonthDayYear)).is_some())
}

fn is_decorated_number(text: &str) -> bool {
    let bare = text.trim_matches(['$', '€', '£', '¥', '%', ' ', '\u{a0}']);
    bare.len() < text.len() && is_value(bare)
}

fn is_uuid(text: &str) -> bool {
    let fits = |(at, byte): (usize, u8)| {
        if [8, 13, 18, 23].contains(&at) { byte == b'-' } else { byte.is_ascii_hexdigit() }
    };
    text.len() == 36 && text.bytes().enumerate().all(fits)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Class {
    Boolean,
    Number,
    Moment,
    Time,
    Uuid,
    Document,
    Text,
}

const CLASSES: [Class; 7] =
    [Class::Boolean, Class::Number, Class::Moment, Class::Time, Class::Uuid, Class::Document, Class::Text];

/// A file, by its position among those given, and a line.
pub(crate) type Place = (usize, u64);

#[derive(Clone)]
pub(crate) struct Example {
    pub place: Place,
    /// In quotes.
    pub value: String,
}

fn keep_first(example: &mut Option<Example>, place: Place, value: &str) {
    example.get_or_insert_with(|| Example { place, value: quoted_within(value, 40) });
}

/// The column's numbers, if one of point and comma is the decimal mark.
#[derive(Clone, Default)]
struct Numbers {
    /// The first that cannot be read so.
    misfit: Option<Example>,
    exceeds_bigint: bool,
    exceeds_double: bool,
    whole_digits_max: usize,
    scale: Option<usize>,
    scale_varies: bool,
    has_fraction: bool,
    is_grouped: bool,
}

impl Numbers {
    fn note(&mut self, number: &Number) {
        self.exceeds_bigint = self.exceeds_bigint || !number.fits_bigint();
        self.exceeds_double = self.exceeds_double || !number.fits_double();
        self.whole_digits_max = self.whole_digits_max.max(number.whole_digits());
        self.scale_varies |= *self.scale.get_or_insert(number.fraction.len()) != number.fraction.len()
            || !number.exponent.is_empty();
        self.has_fraction |= !number.fraction.is_empty();
        self.is_grouped |= number.is_grouped;
    }

    fn sql_type(&self) -> SqlType {
        match self.scale.filter(|_| !self.scale_varies) {
            _ if !self.exceeds_bigint => SqlType::BigInt,
            Some(scale @ 1..=MONEY_SCALE_MAX) if self.whole_digits_max + scale <= MONEY_PRECISION => {
                SqlType::Numeric(Some((MONEY_PRECISION as u16, scale as u16)))
            }
            Some(0) => SqlType::Numeric(None),
            _ if self.exceeds_double => SqlType::Numeric(None),
            _ => SqlType::Double,
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Evidence {
    /// For each class, how many values there are, and the first.
    classes: [(u64, Option<Example>); CLASSES.len()],
    /// The first word such as `NA`.
    pub missing: Option<Example>,
    /// The first value that its class's type would change, such as `007` or `$5`.
    fragile: Option<Example>,
    /// With a decimal point, and with a decimal comma.
    numbers: [Numbers; 2],
    /// The first number that is one under both marks, and not the same.
    two_way_number: Option<Example>,
    /// The first date that cannot have the day first, and the first that cannot have the month first.
    misfit_dates: [Option<Example>; 2],
    two_way_date: Option<Example>,
    has_clock: bool,
    /// The first moment without a zone, and the first with one.
    zones: [Option<Example>; 2],
}

/// What a file leaves open, with the value that shows it.
pub(crate) enum Doubt {
    Decimal(Example),
    Dates(Example),
}

impl Evidence {
    pub fn note(&mut self, text: &str, kind: Kind, place: Place, options: &Options) {
        let text = text.trim();
        if options.null.is_none() && is_missing(text) || text.is_empty() {
            return keep_first(&mut self.missing, place, text);
        }
        let class = if kind == Kind::Document {
            Class::Document
        } else if kind != Kind::String && ["true", "false"].iter().any(|word| word.eq_ignore_ascii_case(text))
        {
            Class::Boolean
        } else if self.note_number(text, kind, place) {
            if kind == Kind::String { Class::Text } else { Class::Number }
        } else if self.note_moment(text, place, options.dates) {
            Class::Moment
        } else if Clock::parse(text).is_some_and(|clock| !clock.has_zone && !clock.is_too_fine)
            && text.matches(':').count() == 2
        {
            Class::Time
        } else if is_uuid(text) {
            Class::Uuid
        } else {
            if self.fragile.is_none() && is_decorated_number(text) {
                keep_first(&mut self.fragile, place, text);
            }
            Class::Text
        };
        let (count, first) = &mut self.classes[class as usize];
        *count += 1;
        keep_first(first, place, text);
    }

    fn note_number(&mut self, text: &str, kind: Kind, place: Place) -> bool {
        if numbers::is_special(text) {
            self.numbers
                .iter_mut()
                .for_each(|numbers| (numbers.exceeds_bigint, numbers.scale_varies) = (true, true));
            return true;
        }
        let with_point = Number::parse(text, '.');
        // JSON's own numbers have a point, whatever its strings have.
        let with_comma = Number::parse(text, if kind == Kind::Literal { '.' } else { ',' });
        let Some(either) = with_point.as_ref().or(with_comma.as_ref()) else { return false };
        if either.is_code {
            keep_first(&mut self.fragile, place, text);
        }
        if with_point
            .as_ref()
            .zip(with_comma.as_ref())
            .is_some_and(|(one, other)| one.fraction != other.fraction)
        {
            keep_first(&mut self.two_way_number, place, text);
        }
        for (numbers, number) in self.numbers.iter_mut().zip([with_point, with_comma]) {
            match number {
                Some(number) => numbers.note(&number),
                None => keep_first(&mut numbers.misfit, place, text),
            }
        }
        true
    }

    fn note_moment(&mut self, text: &str, place: Place, order: Option<DateOrder>) -> bool {
        // Without slashes, `1.2.10` is as likely a version as a date.
        let is_date = |moment: &Moment| order.is_some() || moment.mark == '/' || !moment.has_short_year();
        let Some(moment) = Moment::parse(text).filter(is_date) else { return false };
        let mut days = [DayMonthYear, MonthDayYear].map(|guess| moment.day(order.unwrap_or(guess)));
        // Where points stand between its parts, nobody writes the month first.
        if moment.mark == '.' && days[0] != days[1] {
            days[1] = None;
        }
        if days == [None, None] {
            return false;
        } else if order.is_none() && (moment.has_short_year() || days[0] != days[1] && !days.contains(&None))
        {
            keep_first(&mut self.two_way_date, place, text);
        }
        for (misfit, day) in self.misfit_dates.iter_mut().zip(days) {
            // The year could be first as well, so a short one proves nothing.
            if day.is_none() && !moment.has_short_year() {
                keep_first(misfit, place, text);
            }
        }
        if moment.clock.as_ref().is_some_and(|clock| clock.is_too_fine) {
            keep_first(&mut self.fragile, place, text);
        }
        self.has_clock |= moment.clock.is_some();
        keep_first(
            &mut self.zones[usize::from(moment.clock.is_some_and(|clock| clock.has_zone))],
            place,
            text,
        );
        true
    }

    /// The only order that its dates can have.
    pub fn proved_order(&self) -> Option<DateOrder> {
        match self.misfit_dates {
            [None, Some(_)] => Some(DayMonthYear),
            [Some(_), None] => Some(MonthDayYear),
            _ => None,
        }
    }

    /// `elsewhere` is the order that the other columns prove.
    pub fn date_order(&self, options: &Options, elsewhere: Option<DateOrder>) -> Result<DateOrder, Doubt> {
        match (options.dates.or(self.proved_order()), &self.misfit_dates, &self.two_way_date) {
            (Some(order), ..) => Ok(order),
            (_, [Some(example), Some(_)], _) => {
                Err(Doubt::Dates(self.two_way_date.clone().unwrap_or(example.clone())))
            }
            (_, _, Some(example)) => elsewhere.ok_or_else(|| Doubt::Dates(example.clone())),
            _ => Ok(DayMonthYear),
        }
    }

    /// `expects_commas` says that the file's separator suggests decimal commas.
    pub fn decimal_mark(&self, options: &Options, expects_commas: bool) -> Result<char, Doubt> {
        let [point, comma] = &self.numbers;
        match (options.decimal, &point.misfit, &comma.misfit, &self.two_way_number) {
            (Some(mark), ..) => Ok(mark),
            (_, Some(_), None, _) => Ok(','),
            (_, Some(_), Some(_), Some(example)) => Err(Doubt::Decimal(example.clone())),
            (_, None, None, Some(example)) if expects_commas || point.is_grouped => {
                Err(Doubt::Decimal(example.clone()))
            }
            _ => Ok('.'),
        }
    }

    /// The class that most values have, unless that is text.
    fn usual_class(&self) -> Option<Class> {
        let count = |class: Class| self.classes[class as usize].0;
        CLASSES
            .into_iter()
            .rev()
            .max_by_key(|&class| count(class))
            .filter(|&class| class != Class::Text && count(class) > 0)
    }

    pub fn is_typed(&self) -> bool {
        self.usual_class().is_some()
    }

    /// Whether the first value of the usual class is at this place.
    pub fn has_usual_at(&self, place: Place) -> bool {
        self.usual_class()
            .and_then(|class| self.classes[class as usize].1.as_ref())
            .is_some_and(|first| first.place == place)
    }

    /// The values of other classes than the usual one: how many there are, and the first.
    pub fn strays(&self) -> Option<(u64, &Example)> {
        let usual = self.usual_class()?;
        let others =
            CLASSES.into_iter().filter(|&class| class != usual).map(|class| &self.classes[class as usize]);
        let first =
            others.clone().filter_map(|(_, first)| first.as_ref()).min_by_key(|example| example.place)?;
        Some((others.map(|(count, _)| count).sum(), first))
    }

    /// The type that keeps every value. If that is text for the sake of a few, one of those comes with it.
    pub fn sql_type(
        &self,
        options: &Options,
        expects_commas: bool,
    ) -> Result<(SqlType, Option<&Example>), Doubt> {
        if self.classes[Class::Document as usize].0 > 0 {
            return Ok((SqlType::Jsonb, None));
        }
        let Some(class) = self.usual_class() else { return Ok((SqlType::Text, self.fragile.as_ref())) };
        if let Some(example) = self.strays().map(|(_, example)| example).or(self.fragile.as_ref()) {
            return Ok((SqlType::Text, Some(example)));
        }
        Ok(match (class, &self.zones) {
            (Class::Number, _) => {
                let mark = self.decimal_mark(options, expects_commas)?;
                let numbers = &self.numbers[usize::from(mark == ',')];
                // Points between thousands and no comma anywhere: these may as well be addresses.
                let is_dotted = mark == ',' && options.decimal.is_none() && !numbers.has_fraction;
                match numbers.misfit.as_ref().or(self.numbers[0].misfit.as_ref().filter(|_| is_dotted)) {
                    Some(example) => (SqlType::Text, Some(example)),
                    None => (numbers.sql_type(), None),
                }
            }
            (Class::Moment, [Some(example), Some(_)]) => (SqlType::Text, Some(example)),
            (Class::Moment, [None, _]) => (SqlType::TimestampTz, None),
            (Class::Moment, _) => (if self.has_clock { SqlType::Timestamp } else { SqlType::Date }, None),
            (Class::Boolean, _) => (SqlType::Boolean, None),
            (Class::Time, _) => (SqlType::Time, None),
            _ => (SqlType::Uuid, None),
        })
    }
}
