//! Carries a `SqlError` through DataFusion, which passes only text between members.

use datafusion::error::DataFusionError;
use kindred_catalog::{SqlError, SqlState};

/// Precedes the error's fields in hexadecimal, which no quoting on the way can alter.
const MARKER: &str = "kindred-error:";

pub fn to_engine_error(error: SqlError) -> DataFusionError {
    match postcard::to_stdvec(&error) {
        Ok(bytes) => DataFusionError::Execution(format!("{MARKER}{};", hex::encode(bytes))),
        Err(_) => DataFusionError::Internal(error.to_string()),
    }
}

/// The error that `to_engine_error` was given, however it has been wrapped since.
pub(crate) fn carried(error: &DataFusionError) -> Option<SqlError> {
    let text = error.to_string();
    let (digits, _) = text.split_once(MARKER)?.1.split_once(';')?;
    postcard::from_bytes(&hex::decode(digits).ok()?).ok()
}

pub fn to_sql_error(error: DataFusionError) -> SqlError {
    carried(&error).unwrap_or_else(|| match error.find_root() {
        DataFusionError::ResourcesExhausted(detail) => {
            SqlError::new(SqlState::OUT_OF_MEMORY, "out of memory").detail(detail)
        }
        DataFusionError::NotImplemented(detail) => SqlError::unsupported("this query").detail(detail),
        _ => SqlError::internal(&error),
    })
}
