//! CREATE INDEX. A plain index is only an entry in its table's definition, and a unique one is a key.

use datafusion::sql::sqlparser::ast::{CreateIndex, Expr};
use kindred_catalog::{Column, ColumnId, Index, Result, SqlError, SqlState, SqlType};
use kindred_planner::sql::identifier;

use super::Job;
use super::draft::{Draft, Role, key_columns};
use super::expressions::bare_columns;
use super::naming::{made_up, relation_exists};
use crate::dml::Purpose;
use crate::names::{parts, syntax_error};

fn column_name(expr: &Expr) -> Option<String> {
    match expr {
        Expr::Identifier(name) => Some(identifier(name)),
        Expr::Nested(inner) => column_name(inner),
        _ => None,
    }
}

impl Job<'_, '_> {
    pub(super) async fn create_index(&mut self, create: &CreateIndex) -> Result<()> {
        let name = match create.name.as_ref().map(parts).transpose()?.as_deref() {
            None => None,
            Some([name]) => Some(name.clone()),
            Some(_) => return Err(syntax_error("syntax error at or near \".\"")),
        };
        if !create.index_options.is_empty() || !create.alter_options.is_empty() {
            return Err(syntax_error("syntax error at the end of CREATE INDEX"));
        }
        let (catalog, table) = (self.catalog(), self.context.table(&create.table_name)?);
        if let Some(name) = name.as_ref().filter(|name| Draft::of(&table).is_taken(&catalog, name)) {
            return self.skip_if(create.if_not_exists, relation_exists(name));
        }
        let mut draft = self.open(&table).await?;
        let items: Vec<Option<String>> = create.columns.iter().map(|item| column_name(&item.column.expr)).collect();
        let mut leading: Vec<String> = Vec::new();
        for name in items.iter().map_while(Option::as_ref) {
            if !leading.contains(name) {
                leading.push(name.clone());
            }
        }
        let (columns, mentioned) = (key_columns(&table, &leading, "index")?, self.mentioned(&draft, create)?);
        if create.unique {
            if create.predicate.is_some() || items.contains(&None) || create.nulls_distinct == Some(false) {
                return Err(SqlError::unsupported("a unique index with an expression, WHERE or NULLS NOT DISTINCT"));
            }
            draft.add_key(&catalog, name.as_deref(), columns, Role::Index)?;
        } else {
            let words = create.columns.iter().zip(&items).map(|(item, name)| match (name, &item.column.expr) {
                (Some(name), _) => name.clone(),
                (None, Expr::Function(call)) => parts(&call.name).ok().and_then(|mut parts| parts.pop()).unwrap_or_default(),
                (None, _) => "expr".to_owned(),
            });
            let words: Vec<String> = words.chain(create.include.iter().map(identifier)).collect();
            let words: Vec<&str> = words.iter().map(String::as_str).collect();
            let name = name.unwrap_or_else(|| made_up(&table.name, &words, "idx", |name| draft.is_taken(&catalog, name)));
            if columns.is_empty() {
                let message = format!("queries will not use index \"{name}\", since it starts with an expression");
                self.notify(SqlError::new(SqlState::SUCCESSFUL_COMPLETION, message));
            }
            draft.table.indexes.push(Index { name, columns, mentioned });
        }
        self.apply(draft).await.map(drop)
    }

    /// Checks the index's expressions, and returns every column that it names.
    fn mentioned(&self, draft: &Draft, create: &CreateIndex) -> Result<Vec<ColumnId>> {
        let any_value = Column::new(ColumnId(0), "", SqlType::Text);
        let items = create.columns.iter().map(|item| item.column.expr.clone()).chain(create.include.iter().cloned().map(Expr::Identifier));
        let items = items.map(|item| (item, Purpose::Assignment(&any_value)));
        let mut mentioned = Vec::new();
        for (mut expr, purpose) in items.chain(create.predicate.clone().map(|test| (test, Purpose::Condition("WHERE")))) {
            self.stored_expression(&draft.table, &expr, purpose)?;
            mentioned.extend(bare_columns(&mut expr, &draft.table).into_iter().map(|(_, id)| id));
        }
        Ok(mentioned)
    }
}
