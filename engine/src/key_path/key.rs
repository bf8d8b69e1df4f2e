//! The key that a condition fixes: the table's own, or a unique key, which costs one more read.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::compute::cast;
use datafusion::sql::sqlparser::ast::{self, BinaryOperator, Expr, UnaryOperator};
use kindred_catalog::codec::ColumnBuilder;
use kindred_catalog::{Result, SqlType, Table};
use kindred_cluster::Statement;
use kindred_storage::Chunk;

use super::value::Names;

pub struct Key {
    /// That of a unique key, whose rows end with the stored key of the table's.
    hidden_table: Option<Arc<Table>>,
    /// For each sort column of the table that is read first.
    parts: Vec<Part>,
}

#[derive(Clone)]
enum Part {
    Constant(ArrayRef),
    Parameter(usize),
}

impl Key {
    /// With whether the condition asks nothing more.
    pub fn fixed_by(condition: &Expr, names: &Names) -> Option<(Self, bool)> {
        let (mut terms, mut fixed, mut term_count) = (vec![condition], Vec::new(), 0);
        while let Some(term) = terms.pop() {
            match term {
                Expr::Nested(inner) => terms.push(inner),
                Expr::BinaryOp { left, op: BinaryOperator::And, right } => terms.extend([&**left, right]),
                Expr::BinaryOp { left, op: BinaryOperator::Eq, right } => {
                    term_count += 1;
                    fixed.extend(equality(left, right, names).or_else(|| equality(right, left, names)));
                }
                _ => term_count += 1,
            }
        }
        let (table, catalog) = (&names.table, names.context.statement.catalog());
        let part_for =
            |column: usize| fixed.iter().find(|(fixed, _)| *fixed == column).map(|(_, part)| part.clone());
        let stored = table.sort_columns().into_iter().map(part_for).collect::<Option<_>>();
        let key = stored.map(|parts| Self { hidden_table: None, parts }).or_else(|| {
            table.unique_keys.iter().find_map(|unique| {
                let hidden = catalog.table(unique.hidden_table)?;
                let parts = hidden
                    .sort_columns()
                    .into_iter()
                    .map(|at| part_for(table.position_of(*unique.columns.get(at)?)?));
                Some(Self { parts: parts.collect::<Option<_>>()?, hidden_table: Some(hidden.clone()) })
            })
        })?;
        let is_all = key.parts.len() == term_count;
        Some((key, is_all))
    }

    pub async fn read(
        &self,
        statement: &Statement,
        table: &Arc<Table>,
        parameters: &[ArrayRef],
    ) -> Result<Option<Chunk>> {
        let first = self.hidden_table.as_ref().unwrap_or(table);
        let mut key = Vec::with_capacity(self.parts.len());
        for (part, column) in self.parts.iter().zip(first.sort_columns()) {
            let (value, wanted) = match part {
                Part::Constant(value) => (value, first.columns[column].sql_type.arrow()),
                Part::Parameter(position) => (&parameters[*position], first.columns[column].sql_type.arrow()),
            };
            // An integer too large for the column becomes NULL, and like NULL equals nothing.
            let value = if *value.data_type() == wanted { value.clone() } else { cast(value, &wanted)? };
            if value.is_null(0) {
                return Ok(None);
            }
            key.push(value);
        }
        let mut row = statement.read(first, &Chunk { columns: key, rows: 1 }).await?.rows;
        if self.hidden_table.is_some() {
            statement.note_read(table);
            row.columns.drain(..row.columns.len() - table.sort_columns().len());
            row = statement.read(table, &row).await?.rows;
        }
        Ok(Some(row).filter(|row| row.rows == 1))
    }
}

/// The column, and a value that only one of the column's values equals.
fn equality(column: &Expr, value: &Expr, names: &Names) -> Option<(usize, Part)> {
    let column = names.column(column)?;
    let wanted = names.table.columns[column].sql_type;
    // Only the binder refuses a text that is none of an enum's labels.
    if wanted.enum_id().is_some() {
        return None;
    }
    let is_integer = |of: SqlType| of.arrow().is_integer();
    if let Some((position, given)) = names.parameter(value) {
        let fits = given.arrow() == wanted.arrow() || is_integer(given) && is_integer(wanted);
        return fits.then_some((column, Part::Parameter(position)));
    }
    let (sign, literal) = match value {
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } => ("-", &**expr),
        _ => ("", value),
    };
    let Expr::Value(literal) = literal else { return None };
    let (text, read_as) = match &literal.value {
        ast::Value::Number(digits, _) if is_integer(wanted) => (format!("{sign}{digits}"), SqlType::BigInt),
        // Read with its modifier, a `NUMERIC` would be rounded to another value.
        ast::Value::SingleQuotedString(text)
            if sign.is_empty() && !matches!(wanted, SqlType::Numeric(Some(_))) =>
        {
            (text.clone(), wanted.base())
        }
        _ => return None,
    };
    // Words such as 'today' have no constant value.
    if wanted.arrow().is_temporal() && !text.starts_with(|first: char| first.is_ascii_digit()) {
        return None;
    }
    let mut builder = ColumnBuilder::new(read_as, names.context.settings.zone(), 1);
    builder.push_text(&text).ok()?;
    Some((column, Part::Constant(builder.finish())))
}
