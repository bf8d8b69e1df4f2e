//! COPY's options, checked as PostgreSQL checks them.

use kindred_catalog::{Result, SqlError, SqlState};
use kindred_planner::sql::syntax_error;

/// What follows an option's name.
#[derive(Clone, Debug)]
pub(super) enum Argument {
    None,
    /// A word, a number or a string.
    Text(String),
    Columns(Vec<String>),
    AllColumns,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Header {
    None,
    Skip,
    Match,
}

/// The bytes that give a file its structure. All of them are ASCII.
#[derive(Clone, Copy, Debug)]
pub(super) struct Syntax {
    pub delimiter: u8,
    /// `None` for the text format.
    pub quote: Option<u8>,
    /// A backslash in the text format. In CSV it acts only inside quotes.
    pub escape: u8,
}

#[derive(Clone, Debug)]
pub(super) struct Format {
    pub syntax: Syntax,
    pub null: String,
    pub header: Header,
    pub force_null: Argument,
    pub force_not_null: Argument,
}

impl Format {
    /// Takes options by their names in lower case.
    pub fn new(options: &[(String, Argument)]) -> Result<Self> {
        for (index, (name, argument)) in options.iter().enumerate() {
            if options[..index].iter().any(|(earlier, _)| earlier == name) {
                return Err(syntax_error("conflicting or redundant options"));
            }
            check_known(name, argument)?;
        }
        let given =
            |wanted: &str| options.iter().find(|(name, _)| name == wanted).map(|(_, argument)| argument);
        let text = |name: &str| given(name).map(|argument| text_of(name, argument)).transpose();
        let is_csv = match text("format")? {
            None | Some("text") => false,
            Some("csv") => true,
            Some("binary") => {
                return Err(SqlError::unsupported("COPY in binary format").hint("Use FORMAT csv or text."));
            }
            Some(other) => return Err(invalid(format!("COPY format \"{other}\" not recognized"))),
        };
        for name in ["quote", "escape", "force_null", "force_not_null"] {
            if !is_csv && given(name).is_some() {
                return Err(refused(format!("COPY {} requires CSV mode", name.to_uppercase())));
            }
        }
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
            force_null: given("force_null").cloned().unwrap_or(Argument::None),
            force_not_null: given("force_not_null").cloned().unwrap_or(Argument::None),
        };
        format.check_unambiguous().map(|()| format)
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

/// Refuses unknown options, and checks those that change nothing.
fn check_known(name: &str, argument: &Argument) -> Result<()> {
    match name {
        "format" | "delimiter" | "null" | "header" | "quote" | "escape" => Ok(()),
        "force_null" | "force_not_null" => match argument {
            Argument::Columns(_) | Argument::AllColumns => Ok(()),
            _ => Err(invalid(format!("argument to option \"{name}\" must be a list of column names"))),
        },
        "freeze" => {
            boolean(argument).map(drop).ok_or_else(|| syntax_error("freeze requires a Boolean value"))
        }
        "encoding" => {
            let encoding = text_of(name, argument)?;
            let letters: String = encoding.to_lowercase().matches(char::is_alphanumeric).collect();
            if letters == "utf8" || letters == "unicode" {
                return Ok(());
            }
            Err(SqlError::unsupported(format_args!("COPY in encoding \"{encoding}\""))
                .hint(super::hints::SAVE_AS_UTF8))
        }
        "on_error" if text_of(name, argument)?.eq_ignore_ascii_case("stop") => Ok(()),
        "force_quote" => Err(refused("COPY FORCE_QUOTE cannot be used with COPY FROM".to_owned())),
        "default" | "on_error" | "reject_limit" | "log_verbosity" => {
            Err(SqlError::unsupported(format_args!("COPY option {}", name.to_uppercase())))
        }
        _ => Err(syntax_error(format!("option \"{name}\" not recognized"))),
    }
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
