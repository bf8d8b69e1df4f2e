//! The functions that search and split text, by regular expression or by a plain separator.

use std::ops::Range;
use std::rc::Rc;

use kindred_catalog::Result;
use regex_automata::util::captures::Captures;

use super::json::invalid;
use super::kinds::{ArrayOf, Boolean, Integer, Text, check_length};
use super::overloads::{Overload, overloads};
use super::patterns::{Matcher, compile};
use super::text::{array_literal, boundary};

/// What stands for the arguments that a call leaves out, by function and from the third.
pub(crate) fn defaults(function: &str) -> Option<&'static [&'static str]> {
    Some(match function {
        "regexp_like" | "regexp_match" | "regexp_matches " | "regexp_split_to_array" => &[""],
        "regexp_count" => &["1", ""],
        "regexp_substr" => &["1", "1", "", "0"],
        "regexp_instr" => &["1", "1", "0", "", "0"],
        _ => return None,
    })
}

pub(super) static OVERLOADS: &[Overload] = overloads! {
    "regexp_like"(text: Text, pattern: Text, flags: Text) -> Boolean = compile(pattern, flags)?.is_match(text);
    "regexp_count"(text: Text, pattern: Text, start: Integer, flags: Text) -> Integer = {
        let from = offset(text, start)?;
        let regex = compile(pattern, flags)?;
        from.map_or(0, |from| regex.matches(text, from).count() as i32)
    };
    "regexp_substr"(text: Text, pattern: Text, start: Integer, nth: Integer, flags: Text, part: Integer) -> Text =>
        locate(text, pattern, flags, [start, nth, part])?.map(|span| &text[span]);
    "regexp_instr"(text: Text, pattern: Text, start: Integer, nth: Integer, end: Integer, flags: Text, part: Integer)
        -> Integer = {
        if !matches!(end, 0 | 1) {
            return Err(invalid(format!("invalid value for parameter \"endoption\": {end}")));
        }
        let found = locate(text, pattern, flags, [start, nth, part])?;
        found.map_or(0, |span| text[..if end == 1 { span.end } else { span.start }].chars().count() as i32 + 1)
    };
    "substring"(text: Text, pattern: Text) -> Text =>
        compile(pattern, "")?.find(text, 0).and_then(|found| groups(text, &found)[0]);
    "regexp_match"(text: Text, pattern: Text, flags: Text) -> ArrayOf<Text> =>
        compile(pattern, flags)?.find(text, 0).map(|found| groups(text, &found));
    // There are no arrays of arrays, so each match is the text of one.
    "regexp_matches "(text: Text, pattern: Text, flags: Text) -> ArrayOf<Text> = {
        let (regex, most) = compile_with_count(pattern, flags)?;
        regex.matches(text, 0).take(most).map(|(_, found)| Some(array_literal(&groups(text, &found)))).collect::<Vec<_>>()
    };
    "regexp_split_to_array"(text: Text, pattern: Text, flags: Text) -> ArrayOf<Text> = {
        let (mut parts, mut start) = (Vec::new(), 0);
        for (whole, _) in compile(pattern, flags)?.matches(text, 0) {
            // An empty match splits nothing at either end, or just after another match.
            if whole.start < text.len() && whole.end > start {
                parts.push(Some(&text[start..whole.start]));
                start = whole.end;
            }
        }
        parts.push(Some(&text[start..]));
        parts
    };
    "regexp_replace"(text: Text, pattern: Text, new: Text) -> Text = replace(text, pattern, new, "", 1, None)?;
    "regexp_replace"(text: Text, pattern: Text, new: Text, flags: Text) -> Text = replace(text, pattern, new, flags, 1, None)?;
    "regexp_replace"(text: Text, pattern: Text, new: Text, start: Integer) -> Text = replace(text, pattern, new, "", start, None)?;
    "regexp_replace"(text: Text, pattern: Text, new: Text, start: Integer, nth: Integer) -> Text =
        replace(text, pattern, new, "", start, Some(nth))?;
    "regexp_replace"(text: Text, pattern: Text, new: Text, start: Integer, nth: Integer, flags: Text) -> Text =
        replace(text, pattern, new, flags, start, Some(nth))?;
    // The separator and the text that stands for NULL come in an array, since each may be NULL.
    "string_to_array with"(text: Text, options: ArrayOf<Text>) -> ArrayOf<Text> = {
        let parts: Vec<_> = match options[0] {
            _ if text.is_empty() => Vec::new(),
            None => text.split_inclusive(|_| true).collect(),
            Some("") => vec![text],
            Some(separator) => text.split(separator).collect(),
        };
        parts.into_iter().map(|part| Some(part).filter(|_| options.get(1) != Some(&Some(part)))).collect::<Vec<_>>()
    };
};

fn at_least(least: i32, name: &str, value: i32) -> Result<usize> {
    if value < least {
        Err(invalid(format!("invalid value for parameter \"{name}\": {value}")))
    } else {
        Ok(value as usize)
    }
}

/// Where the character numbered `start` lies, if the text reaches that far.
fn offset(text: &str, start: i32) -> Result<Option<usize>> {
    let skipped = at_least(1, "start", start)? - 1;
    Ok((skipped == 0 || text.chars().nth(skipped - 1).is_some()).then(|| boundary(text, skipped as i64)))
}

/// With how many matches the flags ask for.
fn compile_with_count(pattern: &str, flags: &str) -> Result<(Rc<Matcher>, usize)> {
    Ok((compile(pattern, &flags.replace('g', ""))?, if flags.contains('g') { usize::MAX } else { 1 }))
}

fn group<'a>(text: &'a str, found: &Captures, number: usize) -> Option<&'a str> {
    found.get_group(number).map(|span| &text[span.range()])
}

/// What each bracketed part matched, or the whole match if there are none.
fn groups<'a>(text: &'a str, found: &Captures) -> Vec<Option<&'a str>> {
    (found.group_len().min(2) - 1..found.group_len()).map(|number| group(text, found, number)).collect()
}

fn locate(
    text: &str,
    pattern: &str,
    flags: &str,
    [start, nth, part]: [i32; 3],
) -> Result<Option<Range<usize>>> {
    let (from, nth, part) = (offset(text, start)?, at_least(1, "n", nth)?, at_least(0, "subexpr", part)?);
    let regex = compile(pattern, flags)?;
    let found = from.and_then(|from| regex.matches(text, from).nth(nth - 1));
    Ok(found
        .and_then(|(_, found)| found.get_group(if found.group_len() == 1 && part == 1 { 0 } else { part }))
        .map(|span| span.range()))
}

/// An `nth` of 0 means every match.
fn replace(
    text: &str,
    pattern: &str,
    new: &str,
    flags: &str,
    start: i32,
    nth: Option<i32>,
) -> Result<String> {
    let (from, nth) = (offset(text, start)?, nth.map(|nth| at_least(0, "n", nth)).transpose()?);
    let (regex, most) = compile_with_count(pattern, flags)?;
    let (skipped, most) = nth.map_or((0, most), |nth| if nth == 0 { (0, usize::MAX) } else { (nth - 1, 1) });
    let (mut out, mut copied) = (String::new(), 0);
    for (whole, found) in from.into_iter().flat_map(|from| regex.matches(text, from)).skip(skipped).take(most)
    {
        out.push_str(&text[copied..whole.start]);
        copied = whole.end;
        let mut rest = new.chars().peekable();
        while let Some(character) = rest.next() {
            match rest.next_if(|next| character == '\\' && matches!(next, '1'..='9' | '&' | '\\')) {
                None | Some('\\') => out.push(character),
                Some(digit) => {
                    out.push_str(group(text, &found, digit.to_digit(10).unwrap_or(0) as usize).unwrap_or(""))
                }
            }
            check_length(out.len())?;
        }
    }
    Ok(out + &text[copied..])
}
