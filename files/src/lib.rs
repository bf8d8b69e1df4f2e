//! CSV, JSON and Parquet files as people save them, for `kindred import` and for SQL's `read_` functions.
//!
//! A `Survey` reads every row to settle what the files mean, and `Batches` then reads them for good.
//!
//! Invariant: nothing is guessed where a wrong guess would change a value. What the files leave open
//! is refused, with the line, the value and the option that settles it.

mod batches;
mod csv;
mod dates;
mod evidence;
mod fields;
mod json;
mod names;
mod numbers;
mod options;
mod parquet_reader;
mod parquet_writer;
mod reading;
mod survey;
mod text;

use std::io;
use std::path::Path;

use kindred_catalog::{SqlError, SqlState};

pub use batches::Batches;
pub use names::plain as plain_name;
use options::Format;
pub use options::Options;
pub use parquet_writer::ParquetWriter;
pub use survey::Survey;

const BATCH_ROWS: usize = 8192;

/// `action` is a verb, such as `read`.
pub fn file_error(action: &str, path: &Path, error: &io::Error) -> SqlError {
    let state = match error.kind() {
        io::ErrorKind::NotFound => SqlState::UNDEFINED_FILE,
        io::ErrorKind::PermissionDenied => SqlState::INSUFFICIENT_PRIVILEGE,
        io::ErrorKind::IsADirectory | io::ErrorKind::NotADirectory => SqlState::WRONG_OBJECT_TYPE,
        io::ErrorKind::StorageFull => SqlState::DISK_FULL,
        _ => SqlState::IO_ERROR,
    };
    SqlError::new(state, format!("could not {action} file \"{}\": {error}", path.display()))
}

/// Opens a file to read. Anything else, such as a pipe, could keep a thread waiting for ever.
pub fn open(path: &Path) -> Result<std::fs::File, SqlError> {
    let failed = |error| file_error("read", path, &error);
    if !path.metadata().map_err(failed)?.is_file() {
        return Err(SqlError::new(
            SqlState::WRONG_OBJECT_TYPE,
            format!("\"{}\" is not a regular file", path.display()),
        ));
    }
    std::fs::File::open(path).map_err(failed)
}
