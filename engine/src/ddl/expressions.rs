//! Turns defaults, checks and queries into stored SQL, and reads tables by id rather than by name.

use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::sql::sqlparser::ast::{self, Expr, VisitMut, visit_expressions_mut};
use futures::TryStreamExt;
use kindred_catalog::{
    Column, ColumnDefault, ColumnId, Object, Reference, Result, SqlError, SqlState, StoredSql, Table,
};
use kindred_planner::sql::{
    BoundQuery, Parameters, Recorder, Remembered, bind_query, identifier, parse_each, parse_error,
    stored_query,
};

use super::Job;
use crate::context::Context;
use crate::dml::{Purpose, RowExpression};

/// A schema that no user can create, for the tables in our own queries.
const OWN_SCHEMA: &str = "pg_own";

pub(super) fn no_parameters() -> Parameters {
    Parameters { types: Vec::new(), values: Some(Vec::new()) }
}

/// Respells what sqlparser would print as something else: quotes in a string, and `- -1`.
fn respell(node: &mut Expr) -> ControlFlow<()> {
    match node {
        Expr::Value(literal) => {
            if let ast::Value::SingleQuotedString(text) = &literal.value
                && text.contains('\'')
            {
                literal.value = ast::Value::EscapedStringLiteral(text.clone());
            }
        }
        Expr::UnaryOp { op, expr }
            if *op != ast::UnaryOperator::Not && matches!(**expr, Expr::UnaryOp { .. }) =>
        {
            **expr = Expr::Nested(expr.clone());
        }
        _ => {}
    }
    ControlFlow::Continue(())
}

/// The text of a syntax tree, if reading it back gives the same tree.
pub(super) fn faithful_text<T: ToString + PartialEq + VisitMut>(
    mut tree: T,
    read: impl Fn(&str) -> Result<Option<T>>,
) -> Result<String> {
    let _ = visit_expressions_mut(&mut tree, respell);
    let text = tree.to_string();
    if read(&text).ok().flatten() == Some(tree) {
        return Ok(text);
    }
    Err(SqlError::unsupported("storing this SQL as it is written"))
}

pub(super) fn expression_text(expr: Expr) -> Result<String> {
    faithful_text(expr, |text| Ok(parse_each(text, |parser| parser.parse_expr().map_err(parse_error))?.pop()))
}

/// Drops the table's name from before its columns, and returns the columns that `expr` names.
fn bare_columns(expr: &mut Expr, table: &Table) -> Vec<(String, ColumnId)> {
    let mut named = Vec::new();
    let _: ControlFlow<()> = visit_expressions_mut(expr, |node| {
        if let Expr::CompoundIdentifier(parts) = node
            && let [.., qualifier, column] = parts.as_slice()
            && identifier(qualifier) == table.name
        {
            *node = Expr::Identifier(column.clone());
        }
        if let Expr::Identifier(name) = node
            && let Some(column) = table.position(&identifier(name)).map(|at| &table.columns[at])
            && named.iter().all(|(_, id)| *id != column.id)
        {
            named.push((column.name.clone(), column.id));
        }
        ControlFlow::Continue(())
    });
    named
}

/// Whether the expression is one call of `nextval`, and nothing else.
fn is_next_value(expr: &Expr) -> bool {
    match expr {
        Expr::Nested(inner) => is_next_value(inner),
        Expr::Function(call) => call
            .name
            .0
            .last()
            .and_then(|part| part.as_ident())
            .is_some_and(|name| identifier(name) == "nextval"),
        _ => false,
    }
}

/// `table` as `pg_own.{alias}`, with only these columns and under these names.
pub fn own_reference(alias: &str, table: &Arc<Table>, columns: &[(String, ColumnId)]) -> Reference {
    let mut reference = Reference::new(Some(OWN_SCHEMA), alias, &Object::Table(table.clone()));
    let renamed = |(name, id): &(String, ColumnId)| {
        let column = reference.columns.iter().find(|column| column.id == *id)?;
        Some(kindred_catalog::ReferencedColumn { name: name.clone(), is_read: true, ..column.clone() })
    };
    reference.columns = columns.iter().filter_map(renamed).collect();
    reference
}

/// Names the columns `c0`, `c1` and so on.
pub fn numbered(columns: impl IntoIterator<Item = ColumnId>) -> Vec<(String, ColumnId)> {
    columns.into_iter().enumerate().map(|(at, id)| (format!("c{at}"), id)).collect()
}

impl Context<'_> {
    /// Binds a query of the engine's own, which no privilege or policy narrows.
    pub fn own_query(&self, text: String, references: Vec<Reference>) -> Result<BoundQuery> {
        let sql = &StoredSql { text, columns: Vec::new(), references };
        let (query, relations) = (stored_query(sql)?, Remembered { base: self, sql });
        self.in_unchecked_scope(&relations, |scope| bind_query(&query, scope, &mut no_parameters(), None))
    }
}

impl Job<'_, '_> {
    pub(super) fn stored_expression(
        &self,
        table: &Table,
        expr: &Expr,
        purpose: Purpose,
    ) -> Result<StoredSql> {
        let mut expr = expr.clone();
        let (columns, recorder) = (bare_columns(&mut expr, table), Recorder::new(&*self.context));
        self.context
            .in_scope(&recorder, |scope| RowExpression::new(scope, (table, ""), &expr, &[], purpose))?;
        Ok(StoredSql { text: expression_text(expr)?, columns, references: recorder.into_references() })
    }

    pub(super) fn default_of(&self, column: &Column, expr: &Expr) -> Result<Option<ColumnDefault>> {
        if matches!(expr, Expr::Value(value) if value.value == ast::Value::Null) {
            return Ok(None);
        }
        let sql = self.stored_expression(&Table::default(), expr, Purpose::Assignment(column)).map_err(
            |error| match error.state {
                SqlState::UNDEFINED_COLUMN => SqlError::new(
                    SqlState::FEATURE_NOT_SUPPORTED,
                    "cannot use column reference in DEFAULT expression",
                ),
                _ => error,
            },
        )?;
        Ok(Some(match sql.references.as_slice() {
            [sequence] if is_next_value(expr) => ColumnDefault::Sequence(sequence.object, None),
            _ => ColumnDefault::Expression(sql),
        }))
    }

    /// Compiles stored SQL again, to see that it still fits its table.
    pub(super) fn recompile(&self, table: &Table, sql: &StoredSql, purpose: Purpose) -> Result<()> {
        self.context
            .in_scope(&*self.context, |scope| RowExpression::stored(scope, table, sql, purpose))
            .map(drop)
    }

    /// The first row of a query, if it has any.
    pub(super) async fn first_row(
        &self,
        text: String,
        references: Vec<Reference>,
    ) -> Result<Option<arrow::array::RecordBatch>> {
        let query = self.context.own_query(text + " LIMIT 1", references)?;
        self.context
            .run(&query)
            .await?
            .try_filter(|batch| std::future::ready(batch.num_rows() > 0))
            .try_next()
            .await
    }

    pub(super) async fn has_rows(&self, table: &Arc<Table>) -> Result<bool> {
        Ok(self
            .first_row("SELECT 1 FROM pg_own.t".to_owned(), vec![own_reference("t", table, &[])])
            .await?
            .is_some())
    }
}
