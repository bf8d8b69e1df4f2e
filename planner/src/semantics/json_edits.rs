//! Functions that make one JSON value from another.

use std::borrow::Cow;

use kindred_catalog::json::{self, Shape, items, members, normalize, trimmed, unquote};
use kindred_catalog::{Result, SqlError, SqlState};

use super::json::{invalid, null_key, spells};
use super::kinds::{ArrayOf, Boolean, Integer, Json, Jsonb, Text, check_length};
use super::overloads::{Overload, overloads};

pub(super) static OVERLOADS: &[Overload] = overloads! {
    "||"(left: Jsonb, right: Jsonb) -> Jsonb = concatenate(left, right)?;
    "-"(value: Jsonb, key: Text) -> Jsonb = without_keys(value, &[Some(key)])?;
    "-"(value: Jsonb, keys: ArrayOf<Text>) -> Jsonb = without_keys(value, &keys)?;
    "-"(value: Jsonb, index: Integer) -> Jsonb = match Shape::of(value) {
        Shape::Object => return Err(invalid("cannot delete from object using integer index")),
        _ => edit(value, &[Some(&index.to_string())], Edit::Delete)?,
    };
    "#-"(value: Jsonb, path: ArrayOf<Text>) -> Jsonb = edit(value, &path, Edit::Delete)?;
    "jsonb_set"(value: Jsonb, path: ArrayOf<Text>, new: Jsonb) -> Jsonb = edit(value, &path, Edit::Set { new, creates: true })?;
    "jsonb_set"(value: Jsonb, path: ArrayOf<Text>, new: Jsonb, creates: Boolean) -> Jsonb =
        edit(value, &path, Edit::Set { new, creates })?;
    "jsonb_insert"(value: Jsonb, path: ArrayOf<Text>, new: Jsonb) -> Jsonb =
        edit(value, &path, Edit::Insert { new, is_after: false })?;
    "jsonb_insert"(value: Jsonb, path: ArrayOf<Text>, new: Jsonb, is_after: Boolean) -> Jsonb =
        edit(value, &path, Edit::Insert { new, is_after })?;
    "jsonb with"(value: Jsonb, path: ArrayOf<Text>, new: Jsonb) -> Jsonb = normalize(&assign(Some(value), &path, new)?)?;
    "jsonb_strip_nulls"(value: Jsonb) -> Jsonb = normalize(&strip_nulls(value, false)?)?;
    "jsonb_strip_nulls"(value: Jsonb, in_arrays: Boolean) -> Jsonb = normalize(&strip_nulls(value, in_arrays)?)?;
    "json_strip_nulls"(value: Json) -> Json = json::check(value).and_then(|()| strip_nulls(trimmed(value), false))?;
    "json_strip_nulls"(value: Json, in_arrays: Boolean) -> Json =
        json::check(value).and_then(|()| strip_nulls(trimmed(value), in_arrays))?;
    "jsonb_pretty"(value: Jsonb) -> Text = {
        let mut out = String::new();
        write_pretty(value, 0, &mut out)?;
        out
    };
    "json_object"(parts: ArrayOf<Text>) -> Json = object_of_parts(&parts)?;
    "jsonb_object"(parts: ArrayOf<Text>) -> Jsonb = normalize(&object_of_parts(&parts)?)?;
    "json_object"(keys: ArrayOf<Text>, values: ArrayOf<Text>) -> Json = object_of(&keys, &values)?;
    "jsonb_object"(keys: ArrayOf<Text>, values: ArrayOf<Text>) -> Jsonb = normalize(&object_of(&keys, &values)?)?;
};

fn array<'a>(items: impl IntoIterator<Item = &'a str>) -> String {
    format!("[{}]", Vec::from_iter(items).join(", "))
}

fn object<'a>(members: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    format!(
        "{{{}}}",
        Vec::from_iter(members.into_iter().map(|(key, value)| format!("{key}: {value}"))).join(", ")
    )
}

fn quoted(text: &str) -> String {
    let mut out = String::new();
    json::quote(text, &mut out);
    out
}

fn concatenate(left: &str, right: &str) -> Result<String> {
    if [left, right].map(Shape::of) == [Shape::Object; 2] {
        return normalize(&object(members(left).chain(members(right))));
    }
    let as_items =
        |value| if Shape::of(value) == Shape::Array { items(value).collect() } else { vec![value] };
    normalize(&array([as_items(left), as_items(right)].concat()))
}

fn without_keys(value: &str, keys: &[Option<&str>]) -> Result<String> {
    let is_kept = |own: &str| !keys.iter().flatten().any(|key| spells(own, key));
    match Shape::of(value) {
        Shape::Object => Ok(object(members(value).filter(|(key, _)| is_kept(key)))),
        Shape::Array => Ok(array(items(value).filter(|item| is_kept(item)))),
        _ => Err(invalid("cannot delete from scalar")),
    }
}

#[derive(Clone, Copy)]
enum Edit<'a> {
    Delete,
    Set { new: &'a str, creates: bool },
    Insert { new: &'a str, is_after: bool },
}

impl<'a> Edit<'a> {
    /// What to add where the path's last step finds nothing.
    fn created(self) -> Option<&'a str> {
        match self {
            Self::Set { new, creates: true } | Self::Insert { new, .. } => Some(new),
            _ => None,
        }
    }
}

fn edit(value: &str, path: &[Option<&str>], change: Edit) -> Result<String> {
    if Shape::of(value).is_scalar() {
        return Err(invalid("cannot change a path in a scalar"));
    }
    if change.created().is_none() && items(value).next().is_none() {
        return Ok(value.to_owned());
    }
    normalize(&edit_at(value, path, 0, change)?)
}

fn edit_at<'a>(value: &'a str, path: &[Option<&str>], depth: usize, change: Edit) -> Result<Cow<'a, str>> {
    let (position, is_last) = (depth + 1, depth + 1 == path.len());
    let Some(step) = path.get(depth) else { return Ok(value.into()) };
    let step = step.ok_or_else(|| {
        SqlError::new(
            SqlState::NULL_VALUE_NOT_ALLOWED,
            format!("path element at position {position} is null"),
        )
    })?;
    let (inner, key);
    Ok(match Shape::of(value) {
        Shape::Object => {
            let mut pairs: Vec<_> = members(value).collect();
            match (pairs.iter().position(|(own, _)| spells(own, step)), change) {
                (Some(at), _) if !is_last => {
                    inner = edit_at(pairs[at].1, path, position, change)?;
                    pairs[at].1 = &inner;
                }
                (Some(at), Edit::Delete) => drop(pairs.remove(at)),
                (Some(at), Edit::Set { new, .. }) => pairs[at].1 = new,
                (Some(_), Edit::Insert { .. }) => return Err(invalid("cannot replace existing key")),
                (None, _) => {
                    key = quoted(step);
                    pairs.extend(change.created().filter(|_| is_last).map(|new| (key.as_str(), new)));
                }
            }
            object(pairs).into()
        }
        Shape::Array => {
            let index = index_of(step)?;
            let mut items: Vec<_> = items(value).collect();
            let at = usize::try_from(i64::from(index) + if index < 0 { items.len() as i64 } else { 0 });
            match (at.ok().filter(|&at| at < items.len()), change) {
                (Some(at), _) if !is_last => {
                    inner = edit_at(items[at], path, position, change)?;
                    items[at] = &inner;
                }
                (Some(at), Edit::Delete) => items.drain(at..=at).for_each(drop),
                (Some(at), Edit::Set { new, .. }) => items[at] = new,
                (Some(at), Edit::Insert { new, is_after }) => items.insert(at + usize::from(is_after), new),
                (None, _) if is_last && let Some(new) = change.created() => {
                    items.insert(if index < 0 { 0 } else { items.len() }, new)
                }
                (None, _) => {}
            }
            array(items).into()
        }
        _ => value.into(),
    })
}

/// Assigns through subscripts. What the path lacks is made: an array for a number, padded with nulls.
fn assign(value: Option<&str>, path: &[Option<&str>], new: &str) -> Result<String> {
    let [step, rest @ ..] = path else { return Ok(new.to_owned()) };
    let step = step.ok_or_else(|| {
        SqlError::new(SqlState::NULL_VALUE_NOT_ALLOWED, "jsonb subscript in assignment must not be null")
    })?;
    let value = value.unwrap_or(if step.parse::<i32>().is_ok() { "[]" } else { "{}" });
    match Shape::of(value) {
        Shape::Object => {
            let old = members(value).find(|(key, _)| spells(key, step)).map(|(_, old)| old);
            let (key, inner) = (quoted(step), assign(old, rest, new)?);
            Ok(object(members(value).chain([(key.as_str(), inner.as_str())])))
        }
        Shape::Array => {
            let (index, mut items) = (index_of(step)?, items(value).collect::<Vec<_>>());
            let at = usize::try_from(i64::from(index) + if index < 0 { items.len() as i64 } else { 0 })
                .map_err(|_| invalid(format!("path element is out of range: {index}")))?;
            super::arrays::check_items(at)?;
            let inner = assign(items.get(at).copied(), rest, new)?;
            items.resize(items.len().max(at + 1), "null");
            items[at] = &inner;
            Ok(array(items))
        }
        _ => Err(invalid("cannot replace existing key").detail("The path leads into a scalar value.")),
    }
}

fn index_of(step: &str) -> Result<i32> {
    step.trim_start().parse().map_err(|_| {
        SqlError::new(
            SqlState::INVALID_TEXT_REPRESENTATION,
            format!("path element is not an integer: \"{step:.60}\""),
        )
    })
}

/// The result has no white space.
fn strip_nulls(value: &str, in_arrays: bool) -> Result<String> {
    let strip = |inner| strip_nulls(inner, in_arrays);
    Ok(match Shape::of(value) {
        Shape::Object => {
            let kept = members(value).filter(|(_, inner)| *inner != "null");
            let kept = kept.map(|(key, inner)| Ok(format!("{}:{}", strip(key)?, strip(inner)?)));
            format!("{{{}}}", kept.collect::<Result<Vec<_>>>()?.join(","))
        }
        Shape::Array => {
            let kept = items(value).filter(|item| !in_arrays || *item != "null").map(strip);
            format!("[{}]", kept.collect::<Result<Vec<_>>>()?.join(","))
        }
        Shape::String => quoted(&unquote(value)?),
        _ => value.to_owned(),
    })
}

fn write_pretty(value: &str, depth: usize, out: &mut String) -> Result<()> {
    check_length(out.len())?;
    let shape = Shape::of(value);
    if shape.is_scalar() {
        out.push_str(value);
        return Ok(());
    }
    out.push_str(&value[..1]);
    for (position, part) in items(value).enumerate() {
        if shape == Shape::Object && position % 2 == 1 {
            out.push_str(": ");
        } else {
            out.extend([if position > 0 { ",\n" } else { "\n" }, &"    ".repeat(depth + 1)]);
        }
        write_pretty(part, depth + 1, out)?;
    }
    out.extend(["\n", &"    ".repeat(depth), &value[value.len() - 1..]]);
    Ok(())
}

fn object_of_parts(parts: &[Option<&str>]) -> Result<String> {
    let every_other = |first| parts.iter().skip(first).step_by(2).copied().collect::<Vec<_>>();
    object_of(&every_other(0), &every_other(1))
}

fn object_of(keys: &[Option<&str>], values: &[Option<&str>]) -> Result<String> {
    if keys.len() != values.len() {
        return Err(SqlError::new(SqlState::ARRAY_SUBSCRIPT_ERROR, "there must be as many keys as values"));
    }
    let member = |(key, value): (&Option<&str>, &Option<&str>)| {
        Ok(format!("{} : {}", quoted(key.ok_or_else(null_key)?), value.map_or("null".into(), quoted)))
    };
    Ok(format!("{{{}}}", keys.iter().zip(values).map(member).collect::<Result<Vec<_>>>()?.join(", ")))
}
