//! Writing text as SQL: quoted names and literals, and `format`.

use kindred_catalog::{Result, SqlError, SqlState};

use super::json::invalid;
use super::kinds::{ArrayOf, Text, check_length};
use super::overloads::{Overload, overloads};

/// The words that cannot stand for every kind of name.
pub const KEYWORDS: &str = "all analyse analyze and any array as asc asymmetric authorization between bigint binary bit \
    boolean both case cast char character check coalesce collate collation column concurrently constraint create \
    cross current_catalog current_date current_role current_schema current_time current_timestamp current_user dec \
    decimal default deferrable desc distinct do else end except exists extract false fetch float for foreign freeze \
    from full grant greatest group grouping having ilike in initially inner inout int integer intersect interval \
    into is isnull join json json_array json_arrayagg json_exists json_object json_objectagg json_query json_scalar \
    json_serialize json_table json_value lateral leading least left like limit localtime localtimestamp merge_action \
    national natural nchar none normalize not notnull null nullif numeric offset on only or order out outer overlaps \
    overlay placing position precision primary real references returning right row select session_user setof similar \
    smallint some substring symmetric system_user table tablesample then time timestamp to trailing treat trim true \
    union unique user using values varchar variadic verbose when where window with xmlattributes xmlconcat \
    xmlelement xmlexists xmlforest xmlnamespaces xmlparse xmlpi xmlroot xmlserialize xmltable";

pub(super) static OVERLOADS: &[Overload] = overloads! {
    total "quote_ident"(name: Text) -> Text = quote_ident(name);
    total "quote_literal"(text: Text) -> Text = quote_literal(text);
    "format with"(template: Text, values: ArrayOf<Text>) -> Text = format(template, &values)?;
};

/// The name as SQL must spell it.
pub fn quote_ident(name: &str) -> String {
    let is_plain = name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
        && KEYWORDS.split(' ').all(|keyword| keyword != name);
    if is_plain { name.to_owned() } else { format!("\"{}\"", name.replace('"', "\"\"")) }
}

pub fn quote_literal(text: &str) -> String {
    let quoted = text.replace('\'', "''").replace('\\', "\\\\");
    format!("{}'{quoted}'", if text.contains('\\') { "E" } else { "" })
}

fn too_large() -> SqlError {
    SqlError::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, "number is out of range")
}

/// Takes any digits off the front of `rest`.
fn take_number(rest: &mut &str) -> Result<Option<i32>> {
    let digits;
    (digits, *rest) = rest.split_at(rest.bytes().take_while(u8::is_ascii_digit).count());
    (!digits.is_empty()).then(|| digits.parse().map_err(|_| too_large())).transpose()
}

/// Takes a position such as `2$` off the front of `rest`, if one is there.
fn take_position(rest: &mut &str) -> Result<Option<usize>> {
    let mut after = *rest;
    let Some((number, after)) = take_number(&mut after)?.zip(after.strip_prefix('$')) else {
        return Ok(None);
    };
    *rest = after;
    if number == 0 {
        Err(invalid("format specifies argument 0, but arguments are numbered from 1"))
    } else {
        Ok(Some(number as usize))
    }
}

/// Each specifier is `%[position$][-][width]type`. A width of `*` is read from an argument.
fn format(mut rest: &str, values: &[Option<&str>]) -> Result<String> {
    let (mut out, mut last) = (String::new(), 0);
    let mut value = |position: Option<usize>| {
        last = position.unwrap_or(last + 1);
        values.get(last - 1).copied().ok_or_else(|| invalid("too few arguments for format()"))
    };
    while let Some((text, after)) = rest.split_once('%') {
        out.push_str(text);
        rest = after;
        if let Some(after) = rest.strip_prefix('%') {
            out.push('%');
            rest = after;
            continue;
        }
        let (position, is_left) = (take_position(&mut rest)?, rest.starts_with('-'));
        rest = rest.trim_start_matches('-');
        let width = match rest.strip_prefix('*') {
            Some(after) => {
                rest = after;
                let width = value(take_position(&mut rest)?)?.unwrap_or("0");
                width.trim().parse().map_err(|_| {
                    SqlError::new(
                        SqlState::INVALID_TEXT_REPRESENTATION,
                        "a width in format() must be an integer",
                    )
                })?
            }
            None => take_number(&mut rest)?.unwrap_or(0),
        };
        let text = match rest.chars().next() {
            Some('s') => value(position)?.unwrap_or_default().to_owned(),
            Some('L') => value(position)?.map_or("NULL".to_owned(), quote_literal),
            Some('I') => quote_ident(value(position)?.ok_or_else(|| {
                SqlError::new(
                    SqlState::NULL_VALUE_NOT_ALLOWED,
                    "null values cannot be formatted as an SQL identifier",
                )
            })?),
            _ => return Err(invalid("unrecognized format() type specifier")),
        };
        let missing =
            (width.checked_abs().ok_or_else(too_large)? as usize).saturating_sub(text.chars().count());
        check_length(out.len() + text.len() + missing)?;
        let padding = " ".repeat(missing);
        out.extend(if is_left || width < 0 { [text, padding] } else { [padding, text] });
        rest = &rest[1..];
    }
    Ok(out + rest)
}
