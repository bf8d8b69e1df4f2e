//! The shared vocabulary: codecs, numerics, keys and placement.

mod balancing;
mod codec;
mod keys;
mod placement;

use arrow::array::ArrayRef;
use kindred_catalog::SqlType;
use kindred_catalog::codec::{ColumnBuilder, Zone};

/// A column of values as a client would write them, with `NULL` for none.
fn column<S: AsRef<str>>(sql_type: SqlType, values: &[S]) -> ArrayRef {
    let mut builder = ColumnBuilder::new(sql_type, Zone::UTC, values.len());
    for value in values {
        match value.as_ref() {
            "NULL" => builder.push_null(),
            text => builder.push_text(text).unwrap(),
        }
    }
    builder.finish()
}
