//! CREATE INDEX. A plain index is only an entry in its table's definition, and a unique one is a key.

use datafusion::sql::sqlparser::ast::Expr;
use kindred_catalog::{Column, ColumnId, Index, Object, Result, SqlError, SqlState, SqlType, Table};
use kindred_planner::sql::identifier;

use super::Job;
use super::draft::{Role, key_columns};
use super::naming::{is_taken, made_up, relation_exists};
use super::syntax::CreateIndex;
use crate::dml::Purpose;
use crate::names::parts;

fn column_name(expr: &Expr) -> Option<String> {
    match expr {
        Expr::Identifier(name) => Some(identifier(name)),
        Expr::Nested(inner) => column_name(inner),
        _ => None,
    }
}

impl Job<'_, '_> {
    pub(super) async fn create_index(&mut self, create: &CreateIndex) -> Result<()> {
        let (catalog, (schema, name)) = (self.catalog(), self.context.split(&create.table)?);
        let Object::Table(table) = self.context.relation(schema.as_deref(), &name)? else {
            return Err(SqlError::new(
                SqlState::WRONG_OBJECT_TYPE,
                format!("cannot create index on relation \"{name}\""),
            ));
        };
        self.context.require_owner(table.object)?;
        self.require_room_in(table.schema)?;
        if let Some(name) = create.name.as_ref().filter(|name| is_taken(&catalog, table.schema, name)) {
            return self.skip_if(create.if_not_exists, relation_exists(name));
        }
        let (mentioned, mut leading) = (self.mentioned(&table, create)?, Vec::new());
        for name in create.items.iter().map_while(column_name) {
            if !leading.contains(&name) {
                leading.push(name);
            }
        }
        let (columns, mut draft) = (key_columns(&table, &leading, "index")?, self.open(&table).await?);
        if create.is_unique {
            if create.condition.is_some() || create.items.iter().any(|item| column_name(item).is_none()) {
                return Err(SqlError::unsupported("a unique index with an expression or WHERE"));
            }
            draft.add_key(&catalog, create.name.as_deref(), columns, Role::Index)?;
        } else {
            let words: Vec<String> =
                create.items.iter().map(word_for).chain(create.included.clone()).collect();
            let made_up =
                || made_up(&table.name, &[&words.join("_")], "idx", |name| draft.is_taken(&catalog, name));
            let name = create.name.clone().unwrap_or_else(made_up);
            if columns.is_empty() {
                let message =
                    format!("queries will not use index \"{name}\", since it starts with an expression");
                self.notify(SqlError::new(SqlState::SUCCESSFUL_COMPLETION, message));
            }
            draft.table.indexes.push(Index { name, columns, mentioned });
        }
        self.apply(draft).await.map(drop)
    }

    /// Checks the index's expressions, and returns every column that it names.
    fn mentioned(&self, table: &Table, create: &CreateIndex) -> Result<Vec<ColumnId>> {
        let any_value = Column::new(ColumnId(0), "", SqlType::Text);
        let items = create.items.iter().map(|item| (item, Purpose::Assignment(&any_value)));
        let mut mentioned = key_columns(table, &create.included, "included")?;
        for (expr, purpose) in
            items.chain(create.condition.as_deref().map(|test| (test, Purpose::Condition("WHERE"))))
        {
            mentioned
                .extend(self.stored_expression(table, expr, purpose)?.columns.into_iter().map(|(_, id)| id));
        }
        Ok(mentioned)
    }
}

/// What stands for an item in a made-up name.
fn word_for(item: &Expr) -> String {
    let word = match item {
        Expr::Function(call) => parts(&call.name).ok().and_then(|mut parts| parts.pop()),
        _ => column_name(item),
    };
    word.unwrap_or_else(|| "expr".to_owned())
}
