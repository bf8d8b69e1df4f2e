//! COPY's options, checked as PostgreSQL checks them.

use kindred_catalog::{Result, SqlError, SqlState};
use kindred_planner::sql::syntax_error;

use super::encoding::Encoding;

/// What follows an option's name.
#[derive(Clone, Debug, Default)]
pub(super) enum Argument {
    #[default]
    None,
    /// A word, a number or a string.
    Text(String),
    Columns(Vec<String>),
    AllColumns,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Kind {
    Text,
    Csv,
    #[default]
    Binary,
    Parquet,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Header {
    #[default]
    None,
    Skip,
    Match,
}

/// The bytes that give a file its structure. All of them are ASCII.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Syntax {
    pub delimiter: u8,
    /// `None` for the text format.
    pub quote: Option<u8>,
    /// A backslash in the text format. In CSV it acts only inside quotes.
    pub escape: u8,
}

/// What `ON_ERROR ignore` does with rows that hold a bad value.
#[derive(Clone, Copy, Debug)]
pub struct Skipping {
    pub rows_max: u64,
    pub tells_of_each: bool,
    pub tells_count: bool,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Format {
    pub kind: Kind,
    pub syntax: Syntax,
    pub null: String,
    /// The text that stands for a column's default.
    pub default: Option<String>,
    pub header: Header,
    pub force_null: Argument,
    pub force_not_null: Argument,
    pub force_quote: Argument,
    pub encoding: Option<Encoding>,
    pub skipping: Option<Skipping>,
}

impl Format {
    pub fn binary() -> Self {
        Self { kind: Kind::Binary, ..Self::default() }
    }

    /// Takes options by their names in lower case.
    pub fn new(options: &[(String, Argument)], is_from: bool) -> Result<Self> {
        for (index, (name, argument)) in options.iter().enumerate() {
            if options[..index].iter().any(|(earlier, _)| earlier == name) {
                return Err(syntax_error("conflicting or redundant options"));
            }
            check_known(name, argument)?;
        }
        let given =
            |wanted: &str| options.iter().find(|(name, _)| name == wanted).map(|(_, argument)| argument);
        let text = |name: &str| given(name).map(|argument| text_of(name, argument)).transpose();
        let kind = match text("format")? {
            None | Some("text") => Kind::Text,
            Some("csv") => Kind::Csv,
            Some("binary") => Kind::Binary,
            Some("parquet") if is_from => {
                return Err(SqlError::unsupported("COPY FROM in Parquet format")
                    .hint("Use INSERT ... SELECT * FROM read_parquet(...), or kindred import."));
            }
            Some("parquet") => Kind::Parquet,
            Some(other) => return Err(invalid(format!("COPY format \"{other}\" not recognized"))),
        };
        options.iter().try_for_each(|(name, argument)| check_fit(name, argument, kind, is_from))?;
        let is_csv = kind == Kind::Csv;
        let byte = |name: &str, default: u8| match text(name)?.map(str::as_bytes) {
            None => Ok(default),
            Some([b'\n' | b'\r']) => {
                Err(invalid(format!("COPY {name} cannot be newline or carriage return")))
            }
            Some(&[byte]) => Ok(byte),
            Some(other) => {
                let error = refused(format!("COPY {name} must be a single one-byte character"));
                Err(if other == b"\\t" { error.hint("Write a tab as E'\\t'.") } else { error })
            }
        };
        let quote = is_csv.then(|| byte("quote", b'"')).transpose()?;
        let format = Self {
            kind,
            default: text("default")?.map(str::to_owned),
            force_quote: given("force_quote").cloned().unwrap_or_default(),
            encoding: text("encoding")?
                .map(Encoding::named)
                .transpose()?
                .flatten()
                .filter(|_| kind != Kind::Binary),
            skipping: skipping(text("on_error")?, text("reject_limit")?, text("log_verbosity")?)?,
            syntax: Syntax {
                delimiter: byte("delimiter", if is_csv { b',' } else { b'\t' })?,
                quote,
                escape: byte("escape", quote.unwrap_or(b'\\'))?,
            },
            null: text("null")?.unwrap_or(if is_csv { "" } else { "\\N" }).to_owned(),
            header: match given("header") {
                Some(Argument::Text(word)) if word.eq_ignore_ascii_case("match") => Header::Match,
                Some(argument) => match boolean(argument) {
                    Some(true) => Header::Skip,
                    Some(false) => Header::None,
                    None => return Err(syntax_error("header requires a Boolean value or \"match\"")),
                },
                None => Header::None,
            },
            force_null: given("force_null").cloned().unwrap_or_default(),
            force_not_null: given("force_not_null").cloned().unwrap_or_default(),
        };
        format.check_unambiguous().and_then(|()| format.check_default()).map(|()| format)
    }

    fn check_default(&self) -> Result<()> {
        let Some(default) = &self.default else { return Ok(()) };
        let holds = |byte: u8| default.as_bytes().contains(&byte);
        Err(if holds(b'\n') || holds(b'\r') {
            invalid("COPY default representation cannot use newline or carriage return".to_owned())
        } else if holds(self.syntax.delimiter) {
            refused("COPY delimiter character must not appear in the DEFAULT specification".to_owned())
        } else if self.syntax.quote.is_some_and(holds) {
            refused("CSV quote character must not appear in the DEFAULT specification".to_owned())
        } else if *default == self.null {
            refused("NULL specification and DEFAULT specification cannot be the same".to_owned())
        } else {
            return Ok(());
        })
    }

    fn check_unambiguous(&self) -> Result<()> {
        let Syntax { delimiter, quote, .. } = self.syntax;
        let null = self.null.as_bytes();
        let is_escape = matches!(delimiter, b'\\' | b'.' | b'a'..=b'z' | b'0'..=b'9');
        Err(invalid(if null.contains(&b'\n') || null.contains(&b'\r') {
            "COPY null representation cannot use newline or carriage return".to_owned()
        } else if quote.is_none() && is_escape {
            format!("COPY delimiter cannot be \"{}\"", char::from(delimiter))
        } else if quote == Some(delimiter) {
            "COPY delimiter and quote must be different".to_owned()
        } else if null.contains(&delimiter) {
            "COPY delimiter character must not appear in the NULL specification".to_owned()
        } else if quote.is_some_and(|quote| null.contains(&quote)) {
            "CSV quote character must not appear in the NULL specification".to_owned()
        } else {
            return Ok(());
        }))
    }
}

fn check_known(name: &str, argument: &Argument) -> Result<()> {
    match name {
        "format" | "delimiter" | "null" | "default" | "header" | "quote" | "escape" | "encoding"
        | "on_error" | "reject_limit" | "log_verbosity" => Ok(()),
        "force_null" | "force_not_null" | "force_quote" => match argument {
            Argument::Columns(_) | Argument::AllColumns => Ok(()),
            _ => Err(invalid(format!("argument to option \"{name}\" must be a list of column names"))),
        },
        "freeze" => {
            boolean(argument).map(drop).ok_or_else(|| syntax_error("freeze requires a Boolean value"))
        }
        _ => Err(syntax_error(format!("option \"{name}\" not recognized"))),
    }
}

/// Refuses an option that does not go with the format or the direction.
fn check_fit(name: &str, argument: &Argument, kind: Kind, is_from: bool) -> Result<()> {
    let (option, is_binary) = (name.to_uppercase(), matches!(kind, Kind::Binary | Kind::Parquet));
    let says = |word: &str| matches!(argument, Argument::Text(text) if text.eq_ignore_ascii_case(word));
    let not_in_binary = || format!("cannot specify {option} in {} mode", format!("{kind:?}").to_uppercase());
    let wrong_way =
        || format!("COPY {option} cannot be used with COPY {}", if is_from { "FROM" } else { "TO" });
    Err(match name {
        "header" | "freeze" if boolean(argument) == Some(false) => return Ok(()),
        "delimiter" | "null" | "default" if is_binary => syntax_error(not_in_binary()),
        "header" if is_binary => refused(not_in_binary()),
        "encoding" if kind == Kind::Parquet => refused(not_in_binary()),
        "header" if says("match") && !is_from => {
            refused("cannot use \"match\" with HEADER in COPY TO".to_owned())
        }
        "quote" | "escape" | "force_null" | "force_not_null" | "force_quote" if kind != Kind::Csv => {
            refused(format!("COPY {option} requires CSV mode"))
        }
        "force_quote" if is_from => refused(wrong_way()),
        "default" if !is_from => refused(wrong_way()),
        "force_null" | "force_not_null" | "freeze" | "on_error" if !is_from => invalid(wrong_way()),
        "on_error" if is_binary && says("ignore") => {
            syntax_error("only ON_ERROR STOP is allowed in BINARY mode")
        }
        _ => return Ok(()),
    })
}

fn skipping(
    on_error: Option<&str>,
    limit: Option<&str>,
    verbosity: Option<&str>,
) -> Result<Option<Skipping>> {
    let choose = |option: &str, value: Option<&str>, choices: &[&str]| {
        let position =
            value.map_or(Some(0), |value| choices.iter().position(|known| known.eq_ignore_ascii_case(value)));
        position
            .ok_or_else(|| invalid(format!("COPY {option} \"{}\" not recognized", value.unwrap_or_default())))
    };
    let ignores = choose("ON_ERROR", on_error, &["stop", "ignore"])? == 1;
    let verbosity = choose("LOG_VERBOSITY", verbosity, &["default", "verbose", "silent"])?;
    let rows_max = match limit.map(|limit| (limit, limit.parse())) {
        None => u64::MAX,
        Some((_, Ok(rows @ 1..))) if ignores => rows,
        Some((_, Ok(1..))) => {
            return Err(invalid("COPY REJECT_LIMIT requires ON_ERROR to be set to IGNORE".to_owned()));
        }
        Some((limit, _)) => return Err(invalid(format!("REJECT_LIMIT ({limit}) must be greater than zero"))),
    };
    Ok(ignores.then_some(Skipping { rows_max, tells_of_each: verbosity == 1, tells_count: verbosity != 2 }))
}

fn text_of<'a>(name: &str, argument: &'a Argument) -> Result<&'a str> {
    match argument {
        Argument::Text(text) => Ok(text),
        _ => Err(syntax_error(format!("{name} requires a parameter"))),
    }
}

fn boolean(argument: &Argument) -> Option<bool> {
    match argument {
        Argument::None => Some(true),
        Argument::Text(word) => match word.to_lowercase().as_str() {
            "true" | "on" | "1" => Some(true),
            "false" | "off" | "0" => Some(false),
            _ => None,
        },
        Argument::Columns(_) | Argument::AllColumns => None,
    }
}

fn invalid(message: String) -> SqlError {
    SqlError::new(SqlState::INVALID_PARAMETER_VALUE, message)
}

fn refused(message: String) -> SqlError {
    SqlError::new(SqlState::FEATURE_NOT_SUPPORTED, message)
}
