//! COPY, in PostgreSQL's text, CSV and binary formats. Nothing here does I/O.
//!
//! `CopyFrom::open` gives a `Splitter`, which cuts the stream into blocks of whole records, and a
//! `BlockParser`, which turns any block into a batch on any thread. Invariant: blocks, and so rows
//! and errors, depend only on the stream's bytes, never on how the client cut them into messages.
//!
//! Beyond PostgreSQL, these are accepted because they lose no data: a UTF-8 byte order mark, LF and
//! CRLF in one file, empty lines where a row needs several fields, and the `\.` with which psql
//! before version 18 ends CSV. Nothing else is guessed; a hint names the likely cause instead.

mod binary;
mod encoder;
mod encoding;
mod format;
mod hints;
mod marks;
mod parser;
mod records;
mod splitter;
mod statement;
mod to;

pub use encoder::Encoder;
pub use format::Skipping;
pub use parser::{BlockParser, ParsedBlock};
pub use splitter::{Block, RECORD_BYTES_MAX, Splitter};
pub use statement::CopyFrom;
pub(crate) use to::CopyTo;

use kindred_catalog::{SqlError, SqlState};

fn bad_format(message: impl Into<String>) -> SqlError {
    SqlError::new(SqlState::BAD_COPY_FILE_FORMAT, message)
}

/// The start of an error's context, in PostgreSQL's words.
fn place(table: &str, line: u64) -> String {
    format!("COPY {table}, line {line}")
}
