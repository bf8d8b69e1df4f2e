//! `LIKE`, `SIMILAR TO` and regular expressions, which are rewritten for `regex-automata`.
//!
//! That crate matches in linear time, so it has no back references and no lookaround.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::iter::Peekable;
use std::ops::Range;
use std::rc::Rc;
use std::str::Chars;

use kindred_catalog::{Result, SqlError, SqlState};
use regex_automata::meta::Regex;
use regex_automata::util::captures::Captures;
use regex_automata::util::syntax;
use regex_automata::{Anchored, Input, MatchKind};

use super::kinds::{Boolean, Text};
use super::overloads::{Overload, overloads};

/// How many compiled expressions each thread keeps.
const CACHED_MAX: usize = 32;
const WORD: &str = r"\p{Alphabetic}0-9_";

pub(super) static OVERLOADS: &[Overload] = overloads! {
    "like_escape"(pattern: Text, escape: Text) -> Text = like_pattern(pattern, escape_character(escape)?)?;
    "similar_to_escape"(pattern: Text, escape: Text) -> Text = similar_pattern(pattern, escape_character(escape)?);
    "~"(text: Text, pattern: Text) -> Boolean = compile(pattern, "")?.is_match(text);
    "~*"(text: Text, pattern: Text) -> Boolean = compile(pattern, "i")?.is_match(text);
};

/// Applies an operator of `LIKE` or of regular expressions, such as `!~~*`, to one pair.
pub(super) fn matches(text: &str, operator: &str, pattern: &str) -> Result<bool> {
    let lowered = |text: &str| text.chars().map(super::text::lower).collect::<String>();
    let like = |text: &str, pattern: &str| {
        let (checked, mut regex) = (like_pattern(pattern, Some('\\'))?, String::from("^"));
        let mut rest = checked.chars();
        while let Some(character) = rest.next() {
            match character {
                '%' => regex.push_str(".*"),
                '_' => regex.push('.'),
                '\\' => regex.extend(['\\', rest.next().unwrap_or(character)]),
                _ => regex
                    .extend(character.is_ascii_punctuation().then_some('\\').into_iter().chain([character])),
            }
        }
        Ok::<_, SqlError>(compile(&(regex + "$"), "")?.is_match(text))
    };
    let is_match = match operator.trim_start_matches('!') {
        "~" => compile(pattern, "")?.is_match(text),
        "~*" => compile(pattern, "i")?.is_match(text),
        "~~" => like(text, pattern)?,
        "~~*" => like(&lowered(text), &lowered(pattern))?,
        _ => return Err(SqlError::unsupported(format_args!("{operator} with ANY or ALL"))),
    };
    Ok(is_match != operator.starts_with('!'))
}

fn escape_character(escape: &str) -> Result<Option<char>> {
    if escape.chars().count() > 1 {
        return Err(SqlError::new(SqlState::INVALID_ESCAPE_SEQUENCE, "invalid escape string")
            .hint("Escape string must be empty or one character."));
    }
    Ok(escape.chars().next())
}

/// The same pattern, with a backslash before each literal `%`, `_` and `\`, and nowhere else.
fn like_pattern(pattern: &str, escape: Option<char>) -> Result<String> {
    let (mut out, mut rest) = (String::new(), pattern.chars());
    while let Some(mut character) = rest.next() {
        let is_escaped = Some(character) == escape;
        if is_escaped {
            character = rest.next().ok_or_else(|| {
                SqlError::new(
                    SqlState::INVALID_ESCAPE_SEQUENCE,
                    "LIKE pattern must not end with escape character",
                )
            })?;
        }
        if character == '\\' || is_escaped && matches!(character, '%' | '_') {
            out.push('\\');
        }
        out.push(character);
    }
    Ok(out)
}

fn similar_pattern(pattern: &str, escape: Option<char>) -> String {
    let (mut out, mut rest, mut open_brackets) = (String::from("^(?:"), pattern.chars(), 0);
    while let Some(character) = rest.next() {
        match character {
            _ if Some(character) == escape => match rest.next() {
                // These quotes mark a part to extract, and match nothing.
                Some('"') if open_brackets == 0 => out.push_str(")(?:"),
                Some(next) => out.extend(['\\', next]),
                None => {}
            },
            '\\' => out.push_str(r"\\"),
            '[' => {
                open_brackets += 1;
                out.push('[');
            }
            _ if open_brackets > 0 => {
                open_brackets -= i32::from(character == ']' && !out.ends_with('[') && !out.ends_with("[^"));
                out.push(character);
            }
            '%' => out.push_str(".*"),
            '_' => out.push('.'),
            '(' => out.push_str("(?:"),
            '.' | '^' | '$' => out.extend(['\\', character]),
            _ => out.push(character),
        }
    }
    out + ")$"
}

fn invalid(reason: impl std::fmt::Display) -> SqlError {
    SqlError::new(SqlState::INVALID_REGULAR_EXPRESSION, format!("invalid regular expression: {reason}"))
}

pub(super) fn compile(pattern: &str, flags: &str) -> Result<Rc<Matcher>> {
    thread_local! {
        static CACHE: RefCell<VecDeque<(String, String, Rc<Matcher>)>> = const { RefCell::new(VecDeque::new()) };
    }
    CACHE.with_borrow_mut(|cache| {
        if let Some((.., regex)) = cache.iter().find(|(known, with, _)| known == pattern && with == flags) {
            return Ok(regex.clone());
        }
        let regex = Rc::new(build(pattern, flags)?);
        cache.truncate(CACHED_MAX - 1);
        cache.push_front((pattern.to_owned(), flags.to_owned(), regex.clone()));
        Ok(regex)
    })
}

fn build(pattern: &str, flags: &str) -> Result<Matcher> {
    let embedded = pattern.strip_prefix("(?").and_then(|rest| rest.split_once(')'));
    let (more_flags, pattern) = embedded
        .filter(|(letters, _)| !letters.is_empty() && letters.bytes().all(|byte| byte.is_ascii_alphabetic()))
        .unwrap_or(("", pattern));
    let (mut ignores_case, mut by_lines, mut is_literal) = (false, false, false);
    for flag in flags.chars().chain(more_flags.chars()) {
        match flag {
            'i' | 'c' => ignores_case = flag == 'i',
            'n' | 'm' | 's' => by_lines = flag != 's',
            'q' => is_literal = true,
            't' => {}
            'b' | 'e' | 'p' | 'w' | 'x' => {
                return Err(SqlError::unsupported(format_args!("regular expression option \"{flag}\"")));
            }
            _ => {
                let message = format!("invalid regular expression option: \"{flag}\"");
                return Err(SqlError::new(SqlState::INVALID_PARAMETER_VALUE, message));
            }
        }
    }
    let (mut rewritten, mut is_lazy) = (String::new(), false);
    if is_literal {
        pattern.chars().for_each(|character| push_literal(character, &mut rewritten));
    } else {
        (rewritten, is_lazy) = rewrite(pattern, by_lines)?;
    }
    let options = syntax::Config::new()
        .case_insensitive(ignores_case)
        .multi_line(by_lines)
        .dot_matches_new_line(!by_lines);
    let compiled = |pattern: &str, kind| {
        let built =
            Regex::builder().syntax(options).configure(Regex::config().match_kind(kind)).build(pattern);
        built.map_err(|error| match error.syntax_error() {
            Some(report) => invalid(report.to_string().rsplit("error: ").next().unwrap_or_default()),
            None => invalid("regular expression is too complex"),
        })
    };
    Ok(Matcher {
        first: compiled(&rewritten, MatchKind::LeftmostFirst)?,
        any: compiled(&rewritten, MatchKind::All)?,
        to_the_end: compiled(&format!(r"(?:{rewritten})\z"), MatchKind::LeftmostFirst)?,
        is_lazy,
    })
}

fn push_literal(character: char, out: &mut String) {
    if character.is_ascii_punctuation() {
        out.push_str(&format!(r"\x{:02x}", character as u8));
    } else {
        out.push(character);
    }
}

/// The pattern in the crate's syntax, and whether the first choice in it is a lazy one.
fn rewrite(pattern: &str, by_lines: bool) -> Result<(String, bool)> {
    if pattern.starts_with("***") {
        return Err(SqlError::unsupported("a regular expression that starts with ***"));
    }
    let (mut out, mut rest) = (String::new(), pattern.chars().peekable());
    let (mut can_repeat, mut is_lazy) = (false, None);
    while let Some(character) = rest.next() {
        let starts_bound = character == '{' && rest.peek().is_some_and(char::is_ascii_digit);
        let repeats = starts_bound || matches!(character, '*' | '+' | '?');
        match character {
            _ if repeats && !can_repeat => return Err(invalid("quantifier operand invalid")),
            _ if repeats => {
                out.push(character);
                while starts_bound && !out.ends_with('}') {
                    out.push(rest.next().ok_or_else(|| invalid("braces {} not balanced"))?);
                }
                let mark = rest.next_if_eq(&'?');
                is_lazy.get_or_insert(mark.is_some());
                out.extend(mark);
            }
            '\\' => rewrite_escape(&mut rest, &mut out)?,
            '[' => rewrite_brackets(&mut rest, by_lines, &mut out)?,
            '(' if rest.next_if_eq(&'?').is_some() => match rest.next() {
                Some(':') => out.push_str("(?:"),
                Some('=' | '!' | '<' | '#') => {
                    return Err(SqlError::unsupported("lookaround or a comment in a regular expression"));
                }
                _ => return Err(invalid("quantifier operand invalid")),
            },
            '|' => {
                is_lazy.get_or_insert(false);
                out.push('|');
            }
            '(' | ')' | '.' | '^' | '$' => out.push(character),
            _ => push_literal(character, &mut out),
        }
        can_repeat = !repeats && !matches!(character, '(' | '|' | '^' | '$');
    }
    Ok((out, is_lazy == Some(true)))
}

fn rewrite_escape(rest: &mut Peekable<Chars>, out: &mut String) -> Result<()> {
    let bad_escape = || invalid(r"invalid escape \ sequence");
    match rest.next().ok_or_else(bad_escape)? {
        'd' => out.push_str("[0-9]"),
        'D' => out.push_str("[^0-9]"),
        'w' => out.push_str(&format!("[{WORD}]")),
        'W' => out.push_str(&format!("[^{WORD}]")),
        'm' => out.push_str(r"\b{start}"),
        'M' => out.push_str(r"\b{end}"),
        'y' => out.push_str(r"\b"),
        'Y' => out.push_str(r"\B"),
        'Z' => out.push_str(r"\z"),
        'b' => out.push('\u{8}'),
        'B' => out.push_str(r"\\"),
        'e' => out.push('\u{1b}'),
        same @ ('s' | 'S' | 'A' | 'a' | 'f' | 'n' | 'r' | 't' | 'v' | 'u' | 'U') => out.extend(['\\', same]),
        'x' => {
            let digits: String = std::iter::from_fn(|| rest.next_if(char::is_ascii_hexdigit)).collect();
            out.push_str(&format!(r"\x{{{digits}}}"));
        }
        other @ ('0'..='9' | 'c') => {
            return Err(SqlError::unsupported(format_args!("\\{other} in a regular expression")));
        }
        other if other.is_ascii_alphabetic() => return Err(bad_escape()),
        other => push_literal(other, out),
    }
    Ok(())
}

fn rewrite_brackets(rest: &mut Peekable<Chars>, by_lines: bool, out: &mut String) -> Result<()> {
    out.push('[');
    if rest.next_if_eq(&'^').is_some() {
        out.push_str(if by_lines { r"^\n" } else { "^" });
    }
    let start = out.len();
    loop {
        match rest.next().ok_or_else(|| invalid("brackets [] not balanced"))? {
            ']' if out.len() > start => break,
            '\\' => rewrite_escape(rest, out)?,
            '-' if out.len() > start && !out.ends_with('-') && rest.peek() != Some(&']') => out.push('-'),
            '[' if rest.next_if_eq(&':').is_some() => {
                let name: String = rest.by_ref().take_while(|&character| character != ']').collect();
                match name.as_str() {
                    "alpha:" => out.push_str(r"\p{Alphabetic}"),
                    "alnum:" => out.push_str(r"\p{Alphabetic}0-9"),
                    "word:" => out.push_str(WORD),
                    "upper:" => out.push_str(r"\p{Uppercase}"),
                    "lower:" => out.push_str(r"\p{Lowercase}"),
                    "space:" => out.push_str(r"\s"),
                    "punct:" => out.push_str(r"\p{P}\p{S}"),
                    "cntrl:" => out.push_str(r"\p{Cc}"),
                    "print:" => out.push_str(r"\P{Cc}"),
                    "graph:" => out.push_str(r"[^\s\p{Cc}]"),
                    "digit:" | "xdigit:" | "blank:" | "ascii:" => out.push_str(&format!("[:{name}]")),
                    "<:" | ">:" => {
                        return Err(SqlError::unsupported("[[:<:]] or [[:>:]] in a regular expression"));
                    }
                    _ => return Err(invalid("invalid character class")),
                }
            }
            '[' if matches!(rest.peek(), Some('.' | '=')) => {
                return Err(SqlError::unsupported("a collating element in a regular expression"));
            }
            other => push_literal(other, out),
        }
    }
    out.push(']');
    Ok(())
}

/// Of the matches that start first, PostgreSQL takes the longest, or for a lazy pattern the shortest.
/// The crate would take the one that the pattern lists first.
pub(super) struct Matcher {
    first: Regex,
    any: Regex,
    to_the_end: Regex,
    is_lazy: bool,
}

impl Matcher {
    pub fn is_match(&self, text: &str) -> bool {
        self.first.is_match(text)
    }

    pub fn find(&self, text: &str, from: usize) -> Option<Captures> {
        let mut groups = self.first.create_captures();
        self.first.search_captures(&Input::new(text).range(from..), &mut groups);
        let found = groups.get_match()?;
        let anchored = |text| Input::new(text).range(found.start()..).anchored(Anchored::Yes);
        let end = self.any.search_half(&anchored(text).earliest(self.is_lazy))?.offset();
        if end == found.end() {
            return Some(groups);
        }
        let mut better = self.to_the_end.create_captures();
        self.to_the_end.search_captures(&anchored(&text[..end]), &mut better);
        Some(if better.is_match() { better } else { groups })
    }

    /// Successive matches, including an empty one right after another match.
    pub fn matches(&self, text: &str, from: usize) -> impl Iterator<Item = (Range<usize>, Captures)> {
        let mut next = Some(from);
        std::iter::from_fn(move || {
            let groups = self.find(text, next?)?;
            let whole = groups.get_match()?.range();
            let step =
                if whole.is_empty() { text[whole.end..].chars().next().map(char::len_utf8) } else { Some(0) };
            next = step.map(|step| whole.end + step);
            Some((whole, groups))
        })
    }
}
