//! Names the likely cause of a refused line. A hint never changes what is loaded.

use kindred_catalog::SqlType;

use super::format::{Format, Header};
use super::parser::FileColumn;
use super::records::Records;

pub(super) const SAVE_AS_UTF8: &str = "Save the file as UTF-8, or convert it with iconv.";
pub(super) const UNCLOSED_QUOTE: &str = "A quote on this line is never closed. A quote inside a value is doubled, and the value is put in quotes.";

const COLUMN_ORDER: &str = "HEADER does not read the names. If the file's columns are in another order, list them after the table's name.";

/// What exports commonly write for NULL.
const NULL_SPELLINGS: [&str; 8] = ["", "NA", "N/A", "#N/A", "NULL", "None", "\\N", "-"];

pub(super) fn for_encoding(bytes: &[u8]) -> String {
    let cause = match bytes {
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [1..=255, 0, 1..=255, 0, ..] | [0, 1..=255, 0, 1..=255, ..] => {
            "The file looks like UTF-16."
        }
        [0x1f, 0x8b, ..] => return "The file looks compressed. Unpack it first.".to_owned(),
        [b'P', b'K', 3, 4, ..] => {
            return "The file looks like a workbook or a zip archive. Save it as CSV.".to_owned();
        }
        _ if bytes.contains(&0) => return "Text cannot hold a zero byte.".to_owned(),
        _ => "The file may be in Latin-1 or Windows-1252.",
    };
    format!("{cause} {SAVE_AS_UTF8}")
}

pub(super) fn for_field_count(records: &Records<'_>, columns: &[FileColumn], format: &Format) -> String {
    let (raw, count) = (records.raw(), records.field_count());
    let is_csv = format.syntax.quote.is_some();
    let others =
        [',', ';', '\t', '|'].into_iter().filter(|&other| other != char::from(format.syntax.delimiter));
    let likeliest = others.map(|other| (raw.matches(other).count() + 1, other)).max();
    match likeliest.filter(|&(fields, _)| fields >= columns.len().max(2)) {
        Some((_, ',')) if !is_csv => "The fields look separated by commas. Add FORMAT csv.".to_owned(),
        Some((_, '\t')) => "The fields look separated by tabs. Add DELIMITER E'\\t'.".to_owned(),
        Some((_, other)) => format!("The fields look separated by \"{other}\". Add DELIMITER '{other}'."),
        None if raw.trim().is_empty() => "The line is blank. Remove it.".to_owned(),
        None if count == 1 => "If this line is a title, a comment or a total, remove it.".to_owned(),
        None if count > columns.len()
            && records.fields().skip(columns.len()).all(|field| field.is_none_or(str::is_empty)) =>
        {
            "The line ends with empty fields. Remove the delimiters after the last column.".to_owned()
        }
        None if count > columns.len() && is_csv => {
            "Put quotes around values that hold the delimiter, and give the table a column for every field."
                .to_owned()
        }
        None => "List the file's columns, in its order, after the table's name.".to_owned(),
    }
}

pub(super) fn for_header_name(field: Option<&str>, name: &str) -> &'static str {
    if field.is_some_and(|field| same_name(field, name)) {
        "The names differ only in letter case, spaces or punctuation. Use HEADER without MATCH to skip the line."
    } else {
        "The header must be the first line. List the file's columns, in its order, after the table's name."
    }
}

pub(super) fn for_value(
    value: &str,
    sql_type: SqlType,
    records: &Records<'_>,
    columns: &[FileColumn],
    format: &Format,
) -> Option<String> {
    let is_a_name = |field: &&str| columns.iter().any(|file| same_name(field, &file.column.name));
    if records.fields().flatten().filter(is_a_name).count() * 2 > columns.len() {
        return Some(if format.header == Header::None && records.line() == 1 {
            "This line looks like a header. Add HEADER to skip it.".to_owned()
        } else {
            "This line looks like a header. Only the first line can be one: remove any title or blank lines above it, \
             or this line if it is a repeat."
                .to_owned()
        });
    }
    if matches!(sql_type, SqlType::Text | SqlType::Varchar(_)) {
        return None;
    }
    let trimmed = value.trim();
    if value == format.null {
        return Some("A quoted value is not NULL. List the column in FORCE_NULL to make it so.".to_owned());
    }
    if NULL_SPELLINGS.iter().any(|spelling| spelling.eq_ignore_ascii_case(trimmed)) {
        return Some(format!("If \"{value}\" marks a missing value, add NULL '{value}'."));
    }
    let hint = if records.field_count() > 1
        && records.fields().skip(1).all(|field| field.is_none_or(str::is_empty))
    {
        "The rest of the line is empty. If it is a title or a comment, remove it."
    } else if format.syntax.quote.is_none() && trimmed.starts_with('"') {
        "The text format has no quotes. Add FORMAT csv."
    } else if !value.is_ascii()
        && value.chars().any(|character| character.is_whitespace() || character == '\u{feff}')
    {
        "The value may hold an invisible character, such as a no-break space."
    } else {
        for_spelling(trimmed, sql_type).or((format.header == Header::Skip).then_some(COLUMN_ORDER))?
    };
    Some(hint.to_owned())
}

fn for_spelling(value: &str, sql_type: SqlType) -> Option<&'static str> {
    let is_plain_number = value.parse::<f64>().is_ok();
    let is_decorated = !is_plain_number && value.contains(|character: char| character.is_ascii_digit());
    match sql_type {
        SqlType::SmallInt | SqlType::Integer | SqlType::BigInt
            if is_plain_number && value.contains(['.', 'e', 'E']) =>
        {
            Some(
                "An integer has no decimal point or exponent. Use numeric or double precision for this column.",
            )
        }
        SqlType::SmallInt
        | SqlType::Integer
        | SqlType::BigInt
        | SqlType::Real
        | SqlType::Double
        | SqlType::Numeric(_) => is_decorated.then_some(
            "Write numbers as -1234.5: a point for decimals, and no thousands separators, currency or units.",
        ),
        SqlType::Date | SqlType::Timestamp | SqlType::TimestampTz => Some(
            "Write dates as YYYY-MM-DD, and times as HH:MM:SS. In a date such as 1/8/1999 the month comes first.",
        ),
        SqlType::Boolean => Some("Write true or false, t or f, yes or no, on or off, or 1 or 0."),
        _ => None,
    }
}

fn same_name(field: &str, name: &str) -> bool {
    let letters = |text: &str| text.to_lowercase().matches(char::is_alphanumeric).collect::<String>();
    field.len() <= 4 * name.len() + 8 && letters(field) == letters(name)
}
