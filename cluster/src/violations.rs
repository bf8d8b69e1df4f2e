//! Constraint violations, in PostgreSQL's words.

use arrow::array::{Array, ArrayRef};
use kindred_catalog::codec::{ColumnWriter, Zone};
use kindred_catalog::{Result, SqlError, SqlState, Table};
use kindred_storage::Chunk;

/// PostgreSQL cuts each value of a failing row here.
const SHOWN_VALUE_BYTES_MAX: usize = 64;

/// Checks that `chunk` has the table's types, and reports its first NULL in a column that allows none.
pub fn check_rows(table: &Table, chunk: &Chunk, lines: Option<&[u64]>, zone: &Zone) -> Result<()> {
    check_types(table, chunk, lines)?;
    check_nulls(table, chunk, lines, zone)
}

pub(crate) fn check_types(table: &Table, chunk: &Chunk, lines: Option<&[u64]>) -> Result<()> {
    let types = chunk.columns.iter().map(|column| column.data_type().clone());
    let fits = types.eq(table.columns.iter().map(|column| column.sql_type.arrow()));
    if !fits || lines.is_some_and(|lines| lines.len() != chunk.rows) {
        return Err(SqlError::internal(format_args!("a batch does not fit table \"{}\"", table.name)));
    }
    Ok(())
}

fn check_nulls(table: &Table, chunk: &Chunk, lines: Option<&[u64]>, zone: &Zone) -> Result<()> {
    let first_null = |(position, values): (usize, &ArrayRef)| {
        let required = !table.columns[position].nullable || table.key_columns().contains(&position);
        let nulls = values.nulls().filter(|nulls| required && nulls.null_count() > 0)?;
        Some((nulls.iter().position(|is_valid| !is_valid)?, position))
    };
    let Some((row, position)) = chunk.columns.iter().enumerate().filter_map(first_null).min() else {
        return Ok(());
    };
    let (column, name) = (&table.columns[position].name, &table.name);
    let message =
        format!("null value in column \"{column}\" of relation \"{name}\" violates not-null constraint");
    let error = SqlError::new(SqlState::NOT_NULL_VIOLATION, message)
        .of_column(table, column)
        .detail(failing_row(table, &chunk.slice(row, 1), zone)?);
    Err(at_line(error, table, lines.map(|lines| lines[row])))
}

pub fn failing_row(table: &Table, row: &Chunk, zone: &Zone) -> Result<String> {
    let mut values = show(&row.columns[..table.visible_columns().len()], zone)?;
    for value in values.iter_mut().filter(|value| value.len() > SHOWN_VALUE_BYTES_MAX) {
        value.replace_range(value.floor_char_boundary(SHOWN_VALUE_BYTES_MAX).., "...");
    }
    Ok(format!("Failing row contains ({}).", values.join(", ")))
}

pub(crate) fn duplicate_key(table: &Table, row: &Chunk, line: Option<u64>, zone: &Zone) -> Result<SqlError> {
    let constraint = table.primary_key.as_ref().map_or("", |key| &key.name);
    let names: Vec<_> =
        table.key_columns().iter().map(|&column| quoted(&table.columns[column].name)).collect();
    let values = show(&row.project(table.key_columns()), zone)?;
    let message = format!("duplicate key value violates unique constraint \"{constraint}\"");
    let error = SqlError::new(SqlState::UNIQUE_VIOLATION, message)
        .of_constraint(table, constraint)
        .detail(format!("Key ({})=({}) already exists.", names.join(", "), values.join(", ")));
    Ok(at_line(error, table, line))
}

pub fn at_line(error: SqlError, table: &Table, line: Option<u64>) -> SqlError {
    match line {
        Some(line) => error.context(format!("COPY {}, line {line}", table.name)),
        None => error,
    }
}

/// The text of each column's first value.
pub fn show(columns: &[ArrayRef], zone: &Zone) -> Result<Vec<String>> {
    let show = |column: &ArrayRef| {
        if column.is_null(0) {
            return Ok("null".to_owned());
        }
        let mut text = Vec::new();
        ColumnWriter::new(column, zone.clone())?.write_text(0, &mut text);
        String::from_utf8(text).map_err(SqlError::internal)
    };
    columns.iter().map(show).collect()
}

fn quoted(name: &str) -> String {
    let is_plain = !name.starts_with(|first: char| first.is_ascii_digit())
        && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
    if is_plain { name.to_owned() } else { format!("\"{}\"", name.replace('"', "\"\"")) }
}
