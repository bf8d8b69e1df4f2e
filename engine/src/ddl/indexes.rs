//! CREATE INDEX. A plain index is only an entry in its table's definition, and a unique one is a key.

use std::sync::Arc;

use datafusion::sql::sqlparser::ast::{Expr, IndexColumn};
use kindred_catalog::{
    Column, ColumnId, Index, IndexDefinition, IndexItem, IndexValue, Object, ObjectId, Result, SqlError,
    SqlState, SqlType, Table,
};
use kindred_cluster::fresh_id;
use kindred_planner::sql::identifier;

use super::Job;
use super::draft::{Role, key_columns};
use super::expressions::own_reference;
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
        let (definition, mut leading) = (self.index_definition(&table, create)?, Vec::new());
        let items = || create.items.iter().map(|item| &item.column.expr);
        for name in items().map_while(column_name) {
            if !leading.contains(&name) {
                leading.push(name);
            }
        }
        let (columns, mut draft) = (key_columns(&table, &leading, "index")?, self.open(&table).await?);
        if create.is_unique {
            if create.condition.is_some() || items().any(|item| column_name(item).is_none()) {
                return Err(SqlError::unsupported("a unique index with an expression or WHERE"));
            }
            draft.add_key(&catalog, create.name.as_deref(), columns, Role::Index)?;
            draft.define_last_key(Some(definition));
        } else {
            let words: Vec<String> = items().map(word_for).chain(create.included.clone()).collect();
            let made_up =
                || made_up(&table.name, &[&words.join("_")], "idx", |name| draft.is_taken(&catalog, name));
            let name = create.name.clone().unwrap_or_else(made_up);
            if columns.is_empty() {
                let message =
                    format!("queries will not use index \"{name}\", since it starts with an expression");
                self.notify(SqlError::new(SqlState::SUCCESSFUL_COMPLETION, message));
            }
            draft.table.indexes.push(Index {
                id: ObjectId(fresh_id()),
                name,
                columns,
                mentioned: mentioned(&definition),
                definition,
            });
        }
        self.apply(draft).await.map(drop)
    }

    /// Checks the index's expressions too.
    fn index_definition(&self, table: &Arc<Table>, create: &CreateIndex) -> Result<IndexDefinition> {
        let item = |IndexColumn { column, operator_class }: &IndexColumn| {
            let is_descending = column.options.asc == Some(false);
            Ok(IndexItem {
                value: self.index_value(table, &column.expr)?,
                operator_class: operator_class
                    .as_ref()
                    .map(parts)
                    .transpose()?
                    .and_then(|mut parts| parts.pop()),
                is_descending,
                nulls_first: column.options.nulls_first.unwrap_or(is_descending),
            })
        };
        let condition = |test| self.stored_expression(table, test, Purpose::Condition("WHERE"));
        Ok(IndexDefinition {
            method: create.method.to_owned(),
            items: create.items.iter().map(item).collect::<Result<_>>()?,
            included: key_columns(table, &create.included, "included")?,
            condition: create.condition.as_deref().map(condition).transpose()?,
        })
    }

    fn index_value(&self, table: &Arc<Table>, expr: &Expr) -> Result<IndexValue> {
        if let Some(name) = column_name(expr) {
            return Ok(IndexValue::Column(key_columns(table, &[name], "index")?[0]));
        }
        let any_value = Column::new(ColumnId(0), "", SqlType::Text);
        let sql = self.stored_expression(table, expr, Purpose::Assignment(&any_value))?;
        let references = [sql.references.clone(), vec![own_reference("t", table, &sql.columns)]].concat();
        let sql_type =
            self.context.own_query(format!("SELECT {} FROM pg_own.t", sql.text), references)?.columns[0].1;
        Ok(IndexValue::Expression { name: word_for(expr), sql, sql_type })
    }
}

/// Every column that an index names.
fn mentioned(definition: &IndexDefinition) -> Vec<ColumnId> {
    let mut columns = definition.included.clone();
    columns.extend(definition.condition.iter().flat_map(|sql| &sql.columns).map(|(_, id)| id));
    for item in &definition.items {
        match &item.value {
            IndexValue::Column(id) => columns.push(*id),
            IndexValue::Expression { sql, .. } => columns.extend(sql.columns.iter().map(|(_, id)| id)),
        }
    }
    columns
}

/// What stands for an item in a made-up name.
fn word_for(item: &Expr) -> String {
    let word = match item {
        Expr::Function(call) => parts(&call.name).ok().and_then(|mut parts| parts.pop()),
        _ => column_name(item),
    };
    word.unwrap_or_else(|| "expr".to_owned())
}
