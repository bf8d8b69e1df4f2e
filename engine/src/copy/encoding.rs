//! The encodings other than UTF-8 that COPY's `ENCODING` can name. Each has one byte for a character,
//! so data may be cut anywhere.

use std::borrow::Cow;

use encoding_rs::mem;
use kindred_catalog::{Result, SqlError, SqlState};

/// PostgreSQL's name, and the library's.
const NAMES: [(&str, &str); 13] = [
    ("latin2", "iso-8859-2"),
    ("iso88592", "iso-8859-2"),
    ("latin9", "iso-8859-15"),
    ("iso885915", "iso-8859-15"),
    ("koi8r", "koi8-r"),
    ("win1250", "cp1250"),
    ("win1251", "cp1251"),
    ("win1252", "cp1252"),
    ("win1253", "cp1253"),
    ("win1254", "cp1254"),
    ("win1255", "cp1255"),
    ("win1256", "cp1256"),
    ("win1257", "cp1257"),
];

#[derive(Clone, Copy, Debug)]
pub(super) enum Encoding {
    /// The library takes this name for Windows-1252, as browsers do.
    Latin1,
    Other(&'static encoding_rs::Encoding),
}

impl Encoding {
    /// `None` for UTF-8.
    pub fn named(name: &str) -> Result<Option<Self>> {
        let letters =
            name.to_lowercase().matches(char::is_alphanumeric).collect::<String>().replace("windows", "win");
        let label = NAMES.iter().find(|(known, _)| *known == letters).map(|(_, label)| label.as_bytes());
        match (letters.as_str(), label.and_then(encoding_rs::Encoding::for_label)) {
            ("utf8" | "unicode" | "sqlascii", _) => Ok(None),
            ("latin1" | "iso88591", _) => Ok(Some(Self::Latin1)),
            (_, Some(other)) => Ok(Some(Self::Other(other))),
            _ => Err(SqlError::unsupported(format_args!("COPY in encoding \"{name}\""))
                .hint(super::hints::SAVE_AS_UTF8)),
        }
    }

    pub fn decode(self, bytes: &[u8]) -> Result<Cow<'_, str>> {
        match self {
            Self::Latin1 => Ok(mem::decode_latin1(bytes)),
            Self::Other(encoding) => encoding
                .decode_without_bom_handling_and_without_replacement(bytes)
                .ok_or_else(|| untranslatable(encoding.name(), "UTF8")),
        }
    }

    pub fn encode(self, text: &str) -> Result<Vec<u8>> {
        match self {
            Self::Latin1 if mem::is_str_latin1(text) => Ok(mem::encode_latin1_lossy(text).into_owned()),
            Self::Latin1 => Err(untranslatable("UTF8", "LATIN1")),
            Self::Other(encoding) => match encoding.encode(text) {
                (bytes, _, false) => Ok(bytes.into_owned()),
                _ => Err(untranslatable("UTF8", encoding.name())),
            },
        }
    }
}

fn untranslatable(from: &str, to: &str) -> SqlError {
    let message = format!("a character in encoding \"{from}\" has no equivalent in encoding \"{to}\"");
    SqlError::new(SqlState::UNTRANSLATABLE_CHARACTER, message)
}
