//! Files as people save them.

mod parquet_writer;

use std::io;
use std::path::Path;

use kindred_catalog::{SqlError, SqlState};

pub use parquet_writer::ParquetWriter;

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
