//! Functions of text. Positions count characters from 1, and letter case follows Unicode's
//! one-to-one mappings, as in PostgreSQL's `pg_c_utf8` collation.

use std::iter::repeat_n;

use kindred_catalog::{Result, SqlError, SqlState, SqlType};
use md5::{Digest, Md5};

use super::arithmetic::out_of_range;
use super::kinds::{BigInt, Boolean, Char, Integer, Text, check_length};
use super::overloads::{Overload, overloads};

pub(super) static OVERLOADS: &[Overload] = overloads! {
    total "||"(left: Text, right: Text) -> Text = [left, right].concat();
    total "length"(text: Text) -> Integer = text.chars().count() as i32;
    total "octet_length"(text: Text) -> Integer = text.len() as i32;
    total "octet_length"(text: Char) -> Integer = text.len() as i32;
    "bit_length"(text: Text) -> Integer =
        i32::try_from(text.len() * 8).map_err(|_| out_of_range(SqlType::Integer))?;
    total "lower"(text: Text) -> Text =
        if text.is_ascii() { text.to_ascii_lowercase() } else { text.chars().map(lower).collect() };
    total "upper"(text: Text) -> Text =
        if text.is_ascii() { text.to_ascii_uppercase() } else { text.chars().map(upper).collect() };
    total "initcap"(text: Text) -> Text = capitalize(text);
    total "left"(text: Text, count: Integer) -> Text = &text[..boundary(text, count.into())];
    total "right"(text: Text, count: Integer) -> Text =
        if count == 0 { "" } else { &text[boundary(text, -i64::from(count))..] };
    total "substr"(text: Text, start: Integer) -> Text = tail(text, start.into());
    "substr"(text: Text, start: Integer, count: Integer) -> Text = slice(text, start, count)?;
    total "substring"(text: Text, start: Integer) -> Text = tail(text, start.into());
    "substring"(text: Text, start: Integer, count: Integer) -> Text = slice(text, start, count)?;
    "overlay"(text: Text, new: Text, start: Integer) -> Text = overlay(text, new, start, new.chars().count() as i32)?;
    "overlay"(text: Text, new: Text, start: Integer, count: Integer) -> Text = overlay(text, new, start, count)?;
    total "strpos"(text: Text, part: Text) -> Integer = position(text, part);
    total "position"(text: Text, part: Text) -> Integer = position(text, part);
    total "starts_with"(text: Text, start: Text) -> Boolean = text.starts_with(start);
    total "btrim"(text: Text) -> Text = text.trim_matches(' ');
    total "btrim"(text: Text, set: Text) -> Text = text.trim_matches(|character| set.contains(character));
    total "ltrim"(text: Text) -> Text = text.trim_start_matches(' ');
    total "ltrim"(text: Text, set: Text) -> Text = text.trim_start_matches(|character| set.contains(character));
    total "rtrim"(text: Text) -> Text = text.trim_end_matches(' ');
    total "rtrim"(text: Text, set: Text) -> Text = text.trim_end_matches(|character| set.contains(character));
    "lpad"(text: Text, length: Integer) -> Text = pad(text, length, " ", true)?;
    "lpad"(text: Text, length: Integer, fill: Text) -> Text = pad(text, length, fill, true)?;
    "rpad"(text: Text, length: Integer) -> Text = pad(text, length, " ", false)?;
    "rpad"(text: Text, length: Integer, fill: Text) -> Text = pad(text, length, fill, false)?;
    "repeat"(text: Text, count: Integer) -> Text = {
        check_length(text.len() * count.max(0) as usize)?;
        text.repeat(count.max(0) as usize)
    };
    "replace"(text: Text, old: Text, new: Text) -> Text = replace(text, old, new)?;
    total "reverse"(text: Text) -> Text = text.chars().rev().collect::<String>();
    "split_part"(text: Text, separator: Text, position: Integer) -> Text = split_part(text, separator, position)?;
    total "translate"(text: Text, old: Text, new: Text) -> Text = {
        let swap = |character| match old.chars().position(|listed| listed == character) {
            Some(position) => new.chars().nth(position),
            None => Some(character),
        };
        text.chars().filter_map(swap).collect::<String>()
    };
    total "ascii"(text: Text) -> Integer = text.chars().next().map_or(0, |first| first as i32);
    "chr"(code: Integer) -> Text = character(code)?.to_string();
    total "md5"(text: Text) -> Text = hex::encode(Md5::digest(text));
    total "to_hex"(value: Integer) -> Text = format!("{value:x}");
    total "to_hex"(value: BigInt) -> Text = format!("{value:x}");
    total "to_oct"(value: Integer) -> Text = format!("{value:o}");
    total "to_oct"(value: BigInt) -> Text = format!("{value:o}");
    total "to_bin"(value: Integer) -> Text = format!("{value:b}");
    total "to_bin"(value: BigInt) -> Text = format!("{value:b}");
};

/// The text that an array's input function reads as these items.
pub(super) fn array_literal(items: &[Option<impl AsRef<str>>]) -> String {
    let spell = |item: &str| format!("\"{}\"", item.replace('\\', "\\\\").replace('"', "\\\""));
    let items = items.iter().map(|item| item.as_ref().map_or("NULL".to_owned(), |item| spell(item.as_ref())));
    format!("{{{}}}", items.collect::<Vec<_>>().join(","))
}

pub(super) fn lower(character: char) -> char {
    character.to_lowercase().next().unwrap_or(character)
}

fn upper(character: char) -> char {
    let mut mapped = character.to_uppercase();
    if mapped.len() == 1 { mapped.next().unwrap_or(character) } else { character }
}

fn capitalize(text: &str) -> String {
    let mut in_word = false;
    let change = |character: char| {
        let changed = if in_word { lower(character) } else { upper(character) };
        in_word = character.is_alphabetic() || character.is_ascii_digit();
        changed
    };
    text.chars().map(change).collect()
}

/// The byte offset after `count` characters, or before the last `-count` of them.
pub(super) fn boundary(text: &str, count: i64) -> usize {
    let mut starts = text.char_indices().map(|(start, _)| start);
    match usize::try_from(count) {
        Ok(count) => starts.nth(count).unwrap_or(text.len()),
        Err(_) => starts.nth_back(count.unsigned_abs() as usize - 1).unwrap_or(0),
    }
}

fn position(text: &str, part: &str) -> i32 {
    text.find(part).map_or(0, |start| text[..start].chars().count() as i32 + 1)
}

pub(super) fn negative_length() -> SqlError {
    SqlError::new(SqlState::SUBSTRING_ERROR, "negative substring length not allowed")
}

fn tail(text: &str, start: i64) -> &str {
    &text[boundary(text, (start - 1).max(0))..]
}

fn slice(text: &str, start: i32, count: i32) -> Result<&str> {
    if count < 0 {
        return Err(negative_length());
    }
    let (rest, start) = (tail(text, start.into()), i64::from(start));
    Ok(&rest[..boundary(rest, (start + i64::from(count) - start.max(1)).max(0))])
}

fn overlay(text: &str, new: &str, start: i32, count: i32) -> Result<String> {
    let before = slice(text, 1, start.saturating_sub(1))?;
    let end = start.checked_add(count).ok_or_else(|| out_of_range(SqlType::Integer))?;
    Ok([before, new, tail(text, end.into())].concat())
}

fn pad(text: &str, length: i32, fill: &str, at_start: bool) -> Result<String> {
    let length = length.max(0) as usize;
    let kept = &text[..boundary(text, length as i64)];
    if !fill.is_empty() {
        check_length(length * char::MAX.len_utf8())?;
    }
    let missing = if fill.is_empty() { 0 } else { length - kept.chars().count() };
    let padding: String = repeat_n(fill, missing).flat_map(str::chars).take(missing).collect();
    Ok(if at_start { padding + kept } else { [kept, &padding].concat() })
}

fn replace(text: &str, old: &str, new: &str) -> Result<String> {
    if old.is_empty() {
        return Ok(text.to_owned());
    }
    if new.len() > old.len() {
        check_length(text.len() + text.matches(old).count() * (new.len() - old.len()))?;
    }
    Ok(text.replace(old, new))
}

fn split_part<'a>(text: &'a str, separator: &str, position: i32) -> Result<&'a str> {
    let skipped = (position.unsigned_abs() as usize).wrapping_sub(1);
    let part = match position {
        0 => return Err(SqlError::new(SqlState::INVALID_PARAMETER_VALUE, "field position must not be zero")),
        _ if separator.is_empty() => (skipped == 0).then_some(text),
        1.. => text.split(separator).nth(skipped),
        // Separators that overlap are still found from the left.
        _ => (text.split(separator).count() - 1)
            .checked_sub(skipped)
            .and_then(|index| text.split(separator).nth(index)),
    };
    Ok(part.unwrap_or(""))
}

fn character(code: i32) -> Result<char> {
    let (state, message) = match (code, char::from_u32(code as u32)) {
        (..0, _) => (SqlState::INVALID_PARAMETER_VALUE, "character number must be positive".to_owned()),
        (0, _) => (SqlState::PROGRAM_LIMIT_EXCEEDED, "null character not permitted".to_owned()),
        (_, None) => {
            (SqlState::PROGRAM_LIMIT_EXCEEDED, format!("requested character not valid for encoding: {code}"))
        }
        (_, Some(character)) => return Ok(character),
    };
    Err(SqlError::new(state, message))
}
