//! The syntax of SET, RESET and SHOW.

use datafusion::sql::sqlparser::tokenizer::Token;
use kindred_catalog::{Result, SqlError, SqlState};
use kindred_planner::sql::{identifier, parse_error};

use crate::ddl::Words;
use crate::names::{quoted, syntax_error};

/// Settings that SQL names by words of their own.
const PHRASES: [(&str, &str); 3] = [
    ("time zone", "timezone"),
    ("transaction isolation level", "transaction_isolation"),
    ("session authorization", "session_authorization"),
];

#[derive(Clone, Debug)]
pub struct Assignment {
    /// In lower case.
    pub name: String,
    /// `None` for the default.
    pub value: Option<String>,
}

impl Assignment {
    /// Reads what follows `SET`, and `SESSION` or `LOCAL`.
    pub fn parse(words: &mut Words) -> Result<Self> {
        let is_plain = |words: &Words, word: &str| {
            ["to", "=", "."].iter().any(|next| words.sees(&format!("{word} {next}")))
        };
        let spelt = [
            ("schema", "search_path"),
            ("names", "client_encoding"),
            ("role", "role"),
            ("xml option", "xmloption"),
        ];
        let found =
            spelt.iter().chain(&PHRASES).find(|(phrase, _)| !is_plain(words, phrase) && words.take(phrase));
        let name = match found {
            Some((_, name)) => (*name).to_owned(),
            None => {
                let name = setting_name(words)?;
                words.choose(&[("to", ()), ("=", ())]).map(|()| name)?
            }
        };
        let is_zone = found.is_some() && name == "timezone";
        if words.take("default") || is_zone && words.take("local") {
            return Ok(Self { name, value: None });
        }
        if is_zone && words.take("interval") {
            return Ok(Self { name, value: Some(hours_east(words)?) });
        }
        let items = words.list(|words| item(words, name == "search_path"))?;
        if items.len() > 1
            && !["search_path", "datestyle", "kindred.default_affinity"].contains(&name.as_str())
        {
            let message = format!("SET {name} takes only one argument");
            return Err(SqlError::new(SqlState::INVALID_PARAMETER_VALUE, message));
        }
        Ok(Self { name, value: Some(items.join(", ")) })
    }
}

/// Reads what follows `SHOW` or `RESET`. `None` stands for `ALL`.
pub fn named(words: &mut Words) -> Result<Option<String>> {
    match PHRASES.iter().find(|(phrase, _)| words.take(phrase)) {
        Some((_, name)) => Ok(Some((*name).to_owned())),
        None if words.take("all") => Ok(None),
        None => setting_name(words).map(Some),
    }
}

fn setting_name(words: &mut Words) -> Result<String> {
    let mut name = word(words)?;
    while words.take(".") {
        name = format!("{name}.{}", word(words)?);
    }
    Ok(name.to_lowercase())
}

/// Any word, even a reserved one.
fn word(words: &mut Words) -> Result<String> {
    if !matches!(words.0.peek_token_ref().token, Token::Word(_)) {
        return Err(words.unexpected());
    }
    Ok(identifier(&words.0.parse_identifier().map_err(parse_error)?))
}

fn item(words: &mut Words, is_name: bool) -> Result<String> {
    let sign = words.take_any(&["-", "+"]).filter(|&sign| sign == "-").unwrap_or_default();
    let text = match &words.0.peek_token_ref().token {
        Token::Number(..) => return Ok(format!("{sign}{}", words.0.next_token())),
        Token::Word(_) if sign.is_empty() => word(words)?,
        _ if sign.is_empty() => words.text()?,
        _ => return Err(words.unexpected()),
    };
    Ok(if is_name { quoted(&text) } else { text })
}

/// Reads the rest of `INTERVAL '-05:30' HOUR TO MINUTE`.
fn hours_east(words: &mut Words) -> Result<String> {
    let text = words.text()?;
    words.take_any(&["hour to minute", "hour"]);
    let (hours, minutes) =
        text.trim().split_once(':').unwrap_or((text.trim_end_matches(char::is_alphabetic).trim(), "0"));
    match (hours.parse::<f64>(), minutes.parse::<u8>()) {
        (Ok(hours), Ok(minutes @ ..60)) => {
            Ok((hours + (f64::from(minutes) / 60.0).copysign(hours)).to_string())
        }
        _ => {
            Err(syntax_error(format!("invalid time zone interval \"{text}\"")).hint("Write it as '+05:30'."))
        }
    }
}
