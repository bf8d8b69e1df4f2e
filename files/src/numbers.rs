//! Numbers as people write them: `1,234.50`, `1.234,50`, `(12.5)`, `1e-3`.

/// The most digits that every double keeps.
const DOUBLE_DIGITS: usize = 15;

pub(crate) struct Number<'a> {
    is_negative: bool,
    /// With any marks between thousands.
    whole: &'a str,
    pub fraction: &'a str,
    /// From its `e` on.
    pub exponent: &'a str,
    pub is_grouped: bool,
    /// Whether it is written as a code or a telephone number is: `007`, `+4930123`.
    pub is_code: bool,
}

fn is_digits(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}

/// NaN and the infinities.
pub(crate) fn is_special(text: &str) -> bool {
    let word = text.strip_prefix(['-', '+']).unwrap_or(text);
    text.eq_ignore_ascii_case("nan")
        || ["inf", "infinity"].iter().any(|known| known.eq_ignore_ascii_case(word))
}

impl<'a> Number<'a> {
    /// `mark` is the decimal mark. The other of point and comma may stand between thousands.
    pub fn parse(text: &'a str, mark: char) -> Option<Self> {
        let negated = text
            .strip_prefix(['-', '\u{2212}'])
            .or_else(|| text.strip_suffix('-'))
            .or_else(|| text.strip_prefix('(')?.strip_suffix(')'));
        let unsigned = negated.or(text.strip_prefix('+')).unwrap_or(text);
        let (digits, exponent) = unsigned.split_at(unsigned.find(['e', 'E']).unwrap_or(unsigned.len()));
        let (whole, fraction) = digits.split_once(mark).unwrap_or((digits, ""));
        let power = exponent.get(1..).map(|power| power.strip_prefix(['-', '+']).unwrap_or(power));
        let is_grouped = !is_digits(whole);
        let is_sound = is_digits(fraction)
            && whole.len() + fraction.len() > 0
            && power.is_none_or(|power| (1..=3).contains(&power.len()) && is_digits(power))
            && (!is_grouped || has_thousands(whole, mark));
        let is_code = whole.len() > 1 && whole.starts_with('0') || text.starts_with('+') && unsigned == whole;
        is_sound.then_some(Self {
            is_negative: negated.is_some(),
            whole,
            fraction,
            exponent,
            is_grouped,
            is_code,
        })
    }

    pub fn whole_digits(&self) -> usize {
        self.whole.bytes().filter(u8::is_ascii_digit).count()
    }

    /// Writes it as SQL reads it.
    pub fn write(&self, out: &mut String) {
        out.push_str(if self.is_negative { "-" } else { "" });
        out.extend(self.whole.matches(|character: char| character.is_ascii_digit()));
        if !self.fraction.is_empty() {
            out.extend([".", self.fraction]);
        }
        out.push_str(self.exponent);
    }

    fn plain(&self) -> String {
        let mut text = String::new();
        self.write(&mut text);
        text
    }

    pub fn fits_bigint(&self) -> bool {
        self.fraction.is_empty()
            && self.exponent.is_empty()
            && (self.whole.len() < 19 || self.plain().parse::<i64>().is_ok())
    }

    /// Whether a double prints the same digits again.
    pub fn fits_double(&self) -> bool {
        if self.exponent.is_empty() && self.whole.len() + self.fraction.len() <= DOUBLE_DIGITS {
            return true;
        }
        let significant = |text: &str| {
            let digits: String =
                text.split(['e', 'E']).take(1).flat_map(|part| part.matches(char::is_numeric)).collect();
            digits.trim_matches('0').to_owned()
        };
        let plain = self.plain();
        plain
            .parse::<f64>()
            .is_ok_and(|value| value.is_finite() && significant(&format!("{value:e}")) == significant(&plain))
    }
}

fn has_thousands(whole: &str, mark: char) -> bool {
    let marks = [if mark == '.' { ',' } else { '.' }, '\u{a0}', '\u{202f}', '\'', '\u{2019}'];
    let Some(between) = whole.chars().find(|character| marks.contains(character)) else { return false };
    let mut groups = whole.split(between);
    groups
        .next()
        .is_some_and(|first| (1..=3).contains(&first.len()) && is_digits(first) && !first.starts_with('0'))
        && groups.all(|group| group.len() == 3 && is_digits(group))
}
