//! CREATE TABLE, and the columns that it and ALTER TABLE define.

use datafusion::sql::sqlparser::ast::DataType;
use kindred_catalog::access::Privileges;
use kindred_catalog::{
    Check, Column, ColumnDefault, ColumnId, Identity, Index, Object, ObjectId, OnCommit, Result, SqlError,
    SqlState, SqlType, StoredSql, Subject,
};
use kindred_cluster::fresh_id;
use kindred_planner::sql::{Parameters, type_named};

use super::Job;
use super::draft::{Draft, keys_of, names_of};
use super::naming::made_up;
use super::rewrite::Source;
use super::syntax::{ColumnDefinition, CreateTable, DefaultClause, Element, Like, SequenceOption};
use super::temporary::is_temporary;
use crate::names::{parts, syntax_error};

/// The integer type that a `SERIAL` stands for.
fn serial_type(data_type: &DataType) -> Option<SqlType> {
    let DataType::Custom(name, modifiers) = data_type else { return None };
    match parts(name).ok().filter(|_| modifiers.is_empty())?.join(".").as_str() {
        "smallserial" | "serial2" => Some(SqlType::SmallInt),
        "serial" | "serial4" => Some(SqlType::Integer),
        "bigserial" | "serial8" => Some(SqlType::BigInt),
        _ => None,
    }
}

/// A query's columns, of which a list may rename the leading ones.
pub(super) fn renamed(columns: &[(String, SqlType)], names: &[String]) -> Result<Vec<(String, SqlType)>> {
    if names.len() > columns.len() {
        return Err(syntax_error("too many column names were specified"));
    }
    Ok(columns
        .iter()
        .enumerate()
        .map(|(at, (own, of))| (names.get(at).unwrap_or(own).clone(), *of))
        .collect())
}

impl Job<'_, '_> {
    /// Returns the command tag.
    pub(super) async fn create_table(
        &mut self,
        create: &CreateTable,
        parameters: &mut Parameters,
    ) -> Result<String> {
        let query =
            create.query.as_ref().map(|query| self.context.bind(query, parameters, None)).transpose()?;
        let tag = if query.is_some() { "CREATE TABLE AS" } else { "CREATE TABLE" }.to_owned();
        let Some((schema, name)) = self.free_destination(&create.new)? else { return Ok(tag) };
        let mut draft = Draft::new(schema, name);
        if let Some(query) = &query {
            for (name, sql_type) in renamed(&query.columns, &create.column_names)? {
                draft.add_column(&name, sql_type)?;
            }
        }
        self.add_elements(&mut draft, &create.elements)?;
        draft.set_options(&create.options)?;
        draft.place_by_default(self.context.settings.get("kindred.default_affinity").unwrap_or_default());
        if create.on_commit.is_some() && !is_temporary(&self.catalog(), schema) {
            let message = "ON COMMIT can only be used on temporary tables";
            return Err(SqlError::new(SqlState::INVALID_TABLE_DEFINITION, message));
        }
        draft.table.on_commit = create.on_commit.unwrap_or_default();
        if draft.table.on_commit != OnCommit::PreserveRows {
            self.context.temporary.note_commit_action();
        }
        let table = self.apply(draft).await?;
        let Some(query) = query.filter(|_| create.has_data) else { return Ok(tag) };
        let sources: Vec<_> = (0..query.columns.len()).map(Source::Column).collect();
        Ok(format!("SELECT {}", self.fill(&table, &query, &sources).await?))
    }

    fn add_elements(&mut self, draft: &mut Draft, elements: &[Element]) -> Result<()> {
        let mut constraints = Vec::new();
        for element in elements {
            match element {
                Element::Column(column) => {
                    self.add_column(draft, column)?;
                    constraints.extend(&column.constraints);
                }
                Element::Constraint(constraint) => constraints.push(constraint),
                Element::Like(like) => self.add_like(draft, like)?,
            }
        }
        self.add_constraints(draft, constraints)
    }

    /// Leaves its constraints to the caller, but for NOT NULL.
    pub(super) fn add_column(&mut self, draft: &mut Draft, definition: &ColumnDefinition) -> Result<()> {
        let ColumnDefinition { name, data_type, nullable, default, .. } = definition;
        let serial = serial_type(data_type);
        let sql_type = serial.map_or_else(|| type_named(&*self.context, data_type), Ok)?;
        let is_numbered = serial.is_some() || matches!(default, Some(DefaultClause::Identity(..)));
        if is_numbered && *nullable == Some(true) {
            return Err(syntax_error(format!(
                "conflicting NULL/NOT NULL declarations for column \"{name}\""
            )));
        }
        draft.add_column(name, sql_type)?.nullable = nullable.unwrap_or(!is_numbered);
        match (serial, default) {
            (Some(_), Some(_)) => {
                Err(syntax_error(format!("multiple default values specified for column \"{name}\"")))
            }
            (Some(_), None) => self.number_column(draft, name, None, &[]),
            (None, Some(default)) => self.set_default(draft, name, default),
            (None, None) => Ok(()),
        }
    }

    pub(super) fn set_default(
        &mut self,
        draft: &mut Draft,
        name: &str,
        default: &DefaultClause,
    ) -> Result<()> {
        match default {
            DefaultClause::Identity(identity, options) => {
                self.number_column(draft, name, Some(*identity), options)
            }
            DefaultClause::Expression(expr) => {
                let column = draft.column(name)?;
                self.default_of(column, expr).map(|default| column.default = default)
            }
        }
    }

    /// Gives a column a sequence of its own.
    fn number_column(
        &mut self,
        draft: &mut Draft,
        name: &str,
        identity: Option<Identity>,
        options: &[SequenceOption],
    ) -> Result<()> {
        let column = draft.column(name)?.clone();
        let sequence = self.create_owned_sequence(draft, &column, options)?;
        draft.column(name)?.default = Some(ColumnDefault::Sequence(sequence, identity));
        Ok(())
    }

    fn add_like(&mut self, draft: &mut Draft, like: &Like) -> Result<()> {
        let (schema, name) = self.context.split(&like.table)?;
        let model = self.context.relation(schema.as_deref(), &name)?;
        self.context.require(model.id(), Privileges::SELECT)?;
        let model = match model {
            Object::Table(model) => model,
            Object::View(view) => {
                return view.columns.iter().try_for_each(|(name, of)| draft.add_column(name, *of).map(drop));
            }
            _ => {
                return Err(SqlError::new(
                    SqlState::WRONG_OBJECT_TYPE,
                    format!("relation \"{name}\" is invalid in LIKE clause"),
                ));
            }
        };
        let (catalog, first) = (self.catalog(), draft.table.columns.len());
        let includes = |word| like.included.contains(&word);
        for column in model.visible_columns() {
            let copy = draft.add_column(&column.name, column.sql_type)?;
            copy.nullable = column.nullable;
            match column.default {
                Some(ColumnDefault::Sequence(sequence, identity @ Some(_))) if includes("identity") => {
                    let options = super::sequences::options_of(crate::sequences::find(&catalog, sequence)?);
                    self.number_column(draft, &column.name, identity, &options)?;
                }
                Some(ColumnDefault::Sequence(_, Some(_))) => {}
                _ => copy.default = column.default.clone().filter(|_| includes("defaults")),
            }
        }
        let ids: Vec<ColumnId> = draft.table.columns[first..].iter().map(|column| column.id).collect();
        let own = |id: &ColumnId| model.position_of(*id).map_or(*id, |at| ids[at]);
        let column = |column: &Column| (Subject::Column(column.id), Subject::Column(own(&column.id)));
        let mut parts: Vec<_> = model.visible_columns().iter().map(column).collect();
        for Check { name, condition, .. } in model.checks.iter().filter(|_| includes("constraints")) {
            parts.push((Subject::Constraint(name.clone()), Subject::Constraint(name.clone())));
            let columns = condition.columns.iter().map(|(name, id)| (name.clone(), own(id))).collect();
            draft.table.checks.push(Check {
                name: name.clone(),
                condition: StoredSql { columns, ..condition.clone() },
                is_validated: true,
            });
        }
        if includes("indexes") {
            for key in keys_of(&model) {
                draft.add_key(&catalog, None, key.columns.iter().map(own).collect(), key.role)?;
                draft.define_last_key(key.definition.map(|definition| definition.copied(own)));
                parts.extend(
                    draft.keys.last().map(|new| (Subject::Index(key.name), Subject::Index(new.name.clone()))),
                );
            }
            for Index { name: old_name, columns, mentioned, definition, .. } in &model.indexes {
                let name = made_up(&draft.table.name, &names_of(&model, columns), "idx", |name| {
                    draft.is_taken(&catalog, name)
                });
                parts.push((Subject::Index(old_name.clone()), Subject::Index(name.clone())));
                let [columns, mentioned] = [columns, mentioned].map(|ids| ids.iter().map(own).collect());
                draft.table.indexes.push(Index {
                    id: ObjectId(fresh_id()),
                    name,
                    columns,
                    mentioned,
                    definition: definition.copied(own),
                });
            }
        }
        if includes("comments") {
            self.copy_comments(model.object, draft.table.object, parts)
        } else {
            Ok(())
        }
    }
}
