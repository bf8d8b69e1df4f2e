//! Reading `JSON` and `JSONB` values, and writing other values as JSON.

use std::borrow::Cow;

use arrow::array::{Array, ArrayRef};
use arrow::datatypes::DataType;
use kindred_catalog::codec::{ColumnWriter, Zone};
use kindred_catalog::json::{self, Shape, items, members, trimmed, unquote};
use kindred_catalog::{Result, SqlError, SqlState, SqlType};

use super::arrays::Lists;
use super::builtins::{Builtin, total};
use super::kinds::{ArrayOf, Boolean, Build, Integer, Json, Jsonb, Text};
use super::overloads::{Overload, overloads};
use super::text::array_literal;

pub(super) static BUILTINS: &[Builtin] = &[total(
    "to_json",
    |_| DataType::Utf8,
    |operands| to_json(&operands.array(0)?, operands.sql_type(1)?, &operands.zone(2)?),
)];

/// The functions that both types have, given their names. One with a space is a column of a set.
macro_rules! readers {
    ($kind:ident: $itself:literal $type_of:literal $length:literal $keys:literal
        $elements:literal $element_texts:literal $each:literal $each_value:literal $texts:literal $text_value:literal) => {
        overloads! {
            total $itself(value: $kind) -> $kind = value;
            total $type_of(value: $kind) -> Text = Shape::of(value).name();
            $length(value: $kind) -> Integer = items(require(value, Shape::Array, "get the array length of")?).count() as i32;
            $keys(value: $kind) -> ArrayOf<Text> = keys(value)?;
            $elements(value: $kind) -> ArrayOf<$kind> = elements(value)?.map(Some).collect::<Vec<_>>();
            $element_texts(value: $kind) -> ArrayOf<Text> = elements(value)?.map(as_text).collect::<Result<Vec<_>>>()?;
            $each(value: $kind) -> ArrayOf<Text> = keys(value)?;
            $each_value(value: $kind) -> ArrayOf<$kind> = pairs(value)?.map(|(_, value)| Some(value)).collect::<Vec<_>>();
            $texts(value: $kind) -> ArrayOf<Text> = keys(value)?;
            $text_value(value: $kind) -> ArrayOf<Text> =
                pairs(value)?.map(|(_, value)| as_text(value)).collect::<Result<Vec<_>>>()?;
        }
    };
}

pub(super) static JSON_READERS: &[Overload] = readers! {
    Json: "json itself" "json_typeof" "json_array_length" "json_object_keys " "json_array_elements value"
    "json_array_elements_text value" "json_each key" "json_each value" "json_each_text key" "json_each_text value"
};

pub(super) static JSONB_READERS: &[Overload] = readers! {
    Jsonb: "jsonb itself" "jsonb_typeof" "jsonb_array_length" "jsonb_object_keys " "jsonb_array_elements value"
    "jsonb_array_elements_text value" "jsonb_each key" "jsonb_each value" "jsonb_each_text key" "jsonb_each_text value"
};

pub(super) static OVERLOADS: &[Overload] = overloads! {
    total "->"(value: Json, key: Text) -> Json => member(value, key, false);
    total "->"(value: Jsonb, key: Text) -> Jsonb => member(value, key, true);
    total "->"(value: Json, index: Integer) -> Json => element(value, index);
    total "->"(value: Jsonb, index: Integer) -> Jsonb => element_or_scalar(value, index);
    "->>"(value: Json, key: Text) -> Text => member(value, key, false).map_or(Ok(None), as_text)?;
    total "->>"(value: Jsonb, key: Text) -> Text => member(value, key, true).map_or(Ok(None), as_text)?;
    "->>"(value: Json, index: Integer) -> Text => element(value, index).map_or(Ok(None), as_text)?;
    total "->>"(value: Jsonb, index: Integer) -> Text => element_or_scalar(value, index).map_or(Ok(None), as_text)?;
    total "#>"(value: Json, path: ArrayOf<Text>) -> Json => follow(value, &path, false);
    total "#>"(value: Jsonb, path: ArrayOf<Text>) -> Jsonb => follow(value, &path, true);
    "#>>"(value: Json, path: ArrayOf<Text>) -> Text => follow(value, &path, false).map_or(Ok(None), as_text)?;
    total "#>>"(value: Jsonb, path: ArrayOf<Text>) -> Text => follow(value, &path, true).map_or(Ok(None), as_text)?;
    total "@>"(value: Jsonb, part: Jsonb) -> Boolean = contains(value, part, true);
    total "<@"(part: Jsonb, value: Jsonb) -> Boolean = contains(value, part, true);
    total "?"(value: Jsonb, key: Text) -> Boolean = has_key(value, key);
    total "?|"(value: Jsonb, keys: ArrayOf<Text>) -> Boolean = keys.iter().flatten().any(|key| has_key(value, key));
    total "?&"(value: Jsonb, keys: ArrayOf<Text>) -> Boolean = keys.iter().flatten().all(|key| has_key(value, key));

    // The steps of builders and of records.
    "json key"(key: Json, is_binary: Boolean) -> Text = match Shape::of(key) {
        Shape::String => key.to_owned(),
        Shape::Number | Shape::Boolean => format!("\"{key}\""),
        Shape::Null if !is_binary => return Err(null_key()),
        Shape::Null => return Err(invalid("key must not be null")),
        _ => return Err(invalid("key value must be scalar, not array, composite, or json")),
    };
    total "json in lines"(value: Json, is_pretty: Boolean) -> Json = match Shape::of(value) {
        _ if !is_pretty => value.to_owned(),
        Shape::Array => format!("[{}]", items(value).collect::<Vec<_>>().join(",\n ")),
        _ => format!("{{{}}}", members(value).map(|(key, value)| format!("{key}:{value}")).collect::<Vec<_>>().join(",\n ")),
    };
    "json field"(object: Json, key: Text, keeps_json: Boolean, is_array: Boolean) -> Text =>
        match member(require(object, Shape::Object, "make a record of")?, key, false) {
            Some(value) if is_array && Shape::of(value) == Shape::Array => {
                let items = items(value).map(|item| input_text(item, keeps_json)).collect::<Result<Vec<_>>>()?;
                Some(array_literal(&items).into())
            }
            Some(value) => input_text(value, keeps_json && !is_array)?,
            None => None,
        };
    total "record field"(text: Text) -> Text = {
        let is_special = |character: char| character.is_ascii_whitespace() || "\"\\(),\u{b}".contains(character);
        if text.is_empty() || text.contains(is_special) {
            format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\"\""))
        } else {
            text.to_owned()
        }
    };
};

pub(super) fn invalid(message: impl Into<String>) -> SqlError {
    SqlError::new(SqlState::INVALID_PARAMETER_VALUE, message)
}

pub(super) fn null_key() -> SqlError {
    SqlError::new(SqlState::NULL_VALUE_NOT_ALLOWED, "null value not allowed for object key")
}

fn require<'a>(value: &'a str, shape: Shape, action: &str) -> Result<&'a str> {
    match Shape::of(value) {
        found if found == shape => Ok(value),
        found => Err(invalid(format!("cannot {action} a JSON {}", found.name()))),
    }
}

fn elements(array: &str) -> Result<impl Iterator<Item = &str>> {
    require(array, Shape::Array, "extract elements from").map(items)
}

fn pairs(object: &str) -> Result<impl Iterator<Item = (&str, &str)>> {
    require(object, Shape::Object, "extract keys from").map(members)
}

fn keys(object: &str) -> Result<Vec<Option<Cow<'_, str>>>> {
    pairs(object)?.map(|(key, _)| unquote(key).map(Some)).collect()
}

fn as_text(value: &str) -> Result<Option<Cow<'_, str>>> {
    input_text(value, false)
}

/// What another type's input function reads for a JSON value.
fn input_text(value: &str, keeps_json: bool) -> Result<Option<Cow<'_, str>>> {
    match Shape::of(value) {
        Shape::Null => Ok(None),
        Shape::String if !keeps_json => unquote(trimmed(value)).map(Some),
        _ => Ok(Some(value.into())),
    }
}

/// Whether a value is the JSON string for `text`.
pub(super) fn spells(value: &str, text: &str) -> bool {
    value.len() >= text.len() + 2 && value.starts_with('"') && unquote(value).is_ok_and(|own| own == text)
}

/// The last of equal keys wins, unless they are known to be unique.
fn member<'a>(object: &'a str, key: &str, is_unique: bool) -> Option<&'a str> {
    let object = (Shape::of(object) == Shape::Object).then_some(object)?;
    let mut found = members(object).filter(|(own, _)| spells(own, key));
    if is_unique { found.next() } else { found.last() }.map(|(_, value)| value)
}

/// A negative index counts from the end.
fn element(array: &str, index: i32) -> Option<&str> {
    let mut items = items((Shape::of(array) == Shape::Array).then_some(array)?);
    let skipped = if index < 0 {
        items.clone().count().checked_sub(index.unsigned_abs() as usize)?
    } else {
        index as usize
    };
    items.nth(skipped)
}

/// PostgreSQL holds a `JSONB` scalar as an array of one item, and lets that show.
fn element_or_scalar(value: &str, index: i32) -> Option<&str> {
    if Shape::of(value).is_scalar() {
        matches!(index, 0 | -1).then_some(value)
    } else {
        element(value, index)
    }
}

fn follow<'a>(value: &'a str, path: &[Option<&str>], is_unique: bool) -> Option<&'a str> {
    let start = if Shape::of(value).is_scalar() { value.trim_end() } else { trimmed(value) };
    path.iter().try_fold(start, |value, &step| match Shape::of(value) {
        Shape::Array => element(value, step?.trim_start().parse().ok()?),
        _ => member(value, step?, is_unique),
    })
}

fn has_key(value: &str, key: &str) -> bool {
    match Shape::of(value) {
        Shape::Object => member(value, key, true).is_some(),
        Shape::Array => items(value).any(|item| spells(item, key)),
        _ => spells(value, key),
    }
}

/// Only at the top does an array contain a bare scalar.
fn contains(value: &str, part: &str, is_top: bool) -> bool {
    match (Shape::of(value), Shape::of(part)) {
        (Shape::Object, Shape::Object) => {
            // Both list their keys in one order.
            let mut held = members(value);
            members(part).all(|(key, wanted)| {
                held.find(|(own, _)| *own == key).is_some_and(|(_, own)| contains(own, wanted, false))
            })
        }
        (Shape::Array, Shape::Array) => {
            items(part).all(|wanted| items(value).any(|own| contains(own, wanted, false)))
        }
        (Shape::Array, shape) if is_top && shape.is_scalar() => {
            items(value).any(|own| contains(own, part, false))
        }
        (Shape::Number, Shape::Number) => without_zeros(value) == without_zeros(part),
        _ => value == part,
    }
}

fn without_zeros(number: &str) -> &str {
    if number.contains('.') { number.trim_end_matches('0').trim_end_matches('.') } else { number }
}

fn to_json(values: &ArrayRef, sql_type: SqlType, zone: &Zone) -> Result<ArrayRef> {
    use SqlType::*;
    if let Some(item) = sql_type.element() {
        let lists = Lists::new(&values.clone().into())?;
        let items = to_json(&lists.items, item, zone)?;
        let items = json::texts(&items);
        let item = |at| if items.is_null(at) { "null" } else { items.value(at) };
        return super::kinds::Text::build(values.len(), |row| {
            Ok(lists.range(row).map(|range| format!("[{}]", range.map(item).collect::<Vec<_>>().join(","))))
        });
    }
    let (writer, mut bytes) = (ColumnWriter::typed(values, sql_type, zone.clone())?, Vec::new());
    super::kinds::Text::build(values.len(), |row| {
        if writer.is_null(row) {
            return Ok(None);
        }
        bytes.clear();
        writer.write_text(row, &mut bytes);
        let (text, mut out) = (String::from_utf8_lossy(&bytes), String::new());
        match sql_type.base() {
            Json | Jsonb | Record(_) => out.push_str(&text),
            Boolean => out.push_str(if text == "t" { "true" } else { "false" }),
            SmallInt | Integer | BigInt | Real | Double | Numeric(_) if !text.ends_with(['N', 'y']) => {
                out.push_str(&text)
            }
            Timestamp | TimestampTz => {
                let (time, era) = text.strip_suffix(" BC").map_or((&*text, ""), |time| (time, " BC"));
                let has_bare_offset = time.contains(' ') && time[time.len() - 3..].starts_with(['+', '-']);
                out = format!(
                    "\"{}{}{era}\"",
                    time.replacen(' ', "T", 1),
                    if has_bare_offset { ":00" } else { "" }
                );
            }
            _ => json::quote(&text, &mut out),
        }
        Ok(Some(out))
    })
}
