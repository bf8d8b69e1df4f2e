//! The actions of ALTER TABLE. They all change one draft, so the rows are rewritten at most once.

use std::sync::Arc;

use datafusion::sql::sqlparser::ast::{DataType, Expr, Ident};
use kindred_catalog::{Column, ColumnDefault, Object, Result, Sequence, SqlError, SqlState, SqlType, Table};
use kindred_planner::sql::type_named;

use super::Job;
use super::alter::column_exists;
use super::constraints::missing_constraint;
use super::dependents::Part;
use super::draft::{Draft, Role};
use super::naming::not_null_name;
use super::sequences::retype;
use super::syntax::{Alteration, ColumnChange, DefaultClause, Removal};
use crate::dml::{Purpose, RowExpression, refuse_waiting_checks};
use crate::names::{missing_column, syntax_error};
use crate::sequences::find;

/// PostgreSQL's order, whatever the order in the statement.
fn pass(alteration: &Alteration) -> u8 {
    match alteration {
        Alteration::DropColumn(_) | Alteration::DropConstraint(_) => 0,
        Alteration::Column(
            _,
            ColumnChange::Default(None) | ColumnChange::Nullable(true) | ColumnChange::DropIdentity { .. },
        ) => 0,
        Alteration::Column(_, ColumnChange::Type(..)) => 1,
        Alteration::AddColumn { .. } => 2,
        Alteration::AddConstraint(_) | Alteration::Column(_, ColumnChange::Nullable(false)) => 3,
        _ => 4,
    }
}

/// Whether every value of one type is, as it is stored, a value of the other.
fn only_widens(from: SqlType, to: SqlType) -> bool {
    match (from, to) {
        (SqlType::Text | SqlType::Varchar(_), SqlType::Text | SqlType::Varchar(None)) => true,
        (SqlType::Varchar(Some(shorter)), SqlType::Varchar(Some(longer))) => shorter <= longer,
        _ => from == to,
    }
}

fn not_ready(table: &Table, column: &str, complaint: &str) -> SqlError {
    let message = format!("column \"{column}\" of relation \"{}\" {complaint}", table.name);
    SqlError::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
}

impl Job<'_, '_> {
    pub(super) async fn alter_table(&mut self, table: &Arc<Table>, alterations: &[Alteration]) -> Result<()> {
        refuse_waiting_checks(self.context, "ALTER TABLE", table)?;
        let (mut draft, mut alterations) = (self.open(table).await?, Vec::from_iter(alterations));
        alterations.sort_by_key(|alteration| pass(alteration));
        for alterations in alterations.chunk_by(|first, second| pass(first) == pass(second)) {
            let mut constraints = Vec::new();
            for alteration in alterations {
                match alteration {
                    Alteration::AddColumn { column, if_not_exists }
                        if draft.table.position(&column.name).is_some() =>
                    {
                        self.skip_if(*if_not_exists, column_exists(&table.name, &column.name))?;
                    }
                    Alteration::AddColumn { column, .. } => {
                        self.add_column(&mut draft, column)?;
                        let added = draft.column(&column.name)?.clone();
                        draft.added.push(added);
                        constraints.extend(&column.constraints);
                    }
                    Alteration::AddConstraint(constraint) => constraints.push(constraint),
                    other => self.alter_draft(&mut draft, other).await?,
                }
            }
            self.add_constraints(&mut draft, constraints)?;
        }
        self.apply(draft).await.map(drop)
    }

    async fn alter_draft(&mut self, draft: &mut Draft, alteration: &Alteration) -> Result<()> {
        match alteration {
            Alteration::DropColumn(Removal { name, if_exists, cascades }) => {
                match draft.column(name).map(|column| column.id) {
                    Ok(id) => {
                        self.drop_parts(vec![Part::Column(draft.table.object, id)], *cascades, Some(draft))
                            .await
                    }
                    Err(missing) => self.skip_if(*if_exists, missing),
                }
            }
            Alteration::DropConstraint(removal) => self.drop_constraint(draft, removal).await,
            Alteration::Column(name, change) => self.change_column(draft, name, change).await,
            Alteration::Validate(name) | Alteration::Defer(name, _) if !draft.has_constraint(name) => {
                Err(missing_constraint(&draft.table, name))
            }
            Alteration::Validate(name) => {
                let Table { checks, foreign_keys, .. } = &mut draft.table;
                checks.iter_mut().for_each(|check| check.is_validated |= check.name == *name);
                foreign_keys.iter_mut().for_each(|key| key.is_validated |= key.name == *name);
                draft.unverified.push(name.clone());
                Ok(())
            }
            Alteration::Defer(name, deferral) => {
                let key = draft.table.foreign_keys.iter_mut().find(|key| key.name == *name);
                let wrong = || {
                    SqlError::new(
                        SqlState::WRONG_OBJECT_TYPE,
                        format!("constraint \"{name}\" is not a foreign key"),
                    )
                };
                key.map(|key| key.deferral = *deferral).ok_or_else(wrong)
            }
            Alteration::Switch(switch, is_on) => self.flip(draft.table.object, *switch, *is_on),
            Alteration::Set(options) => draft.set_options(options),
            Alteration::Reset(names) => names.iter().try_for_each(|name| draft.reset_option(name)),
            Alteration::AddColumn { .. } | Alteration::AddConstraint(_) => Ok(()),
        }
    }

    async fn drop_constraint(
        &mut self,
        draft: &mut Draft,
        Removal { name, if_exists, cascades }: &Removal,
    ) -> Result<()> {
        let table = &draft.table;
        let is_named =
            |column: &&Column| !column.nullable && not_null_name(&table.name, &column.name) == *name;
        let part = if draft.keys.iter().any(|key| key.name == *name && key.role != Role::Index) {
            Part::Index(table.object, name.clone())
        } else if draft.has_constraint(name) {
            Part::Constraint(table.object, name.clone())
        } else if let Some(column) = table.columns.iter().find(is_named).map(|column| column.name.clone()) {
            return self.change_column(draft, &column, &ColumnChange::Nullable(true)).await;
        } else {
            return self.skip_if(*if_exists, missing_constraint(table, name));
        };
        self.drop_parts(vec![part], *cascades, Some(draft)).await
    }

    async fn change_column(&mut self, draft: &mut Draft, name: &str, change: &ColumnChange) -> Result<()> {
        let column = draft.column(name)?.clone();
        let identity = match column.default {
            Some(ColumnDefault::Sequence(sequence, Some(identity))) => Some((sequence, identity)),
            _ => None,
        };
        let table = &draft.table;
        match (change, identity) {
            (ColumnChange::Type(to, using), _) => return self.retype(draft, &column, to, using.as_deref()),
            (ColumnChange::Default(Some(DefaultClause::Identity(..))), _)
                if column.nullable || column.default.is_some() =>
            {
                return Err(not_ready(
                    table,
                    name,
                    "must be NOT NULL and have no default before identity can be added",
                ));
            }
            (ColumnChange::Default(_) | ColumnChange::Nullable(true), Some(_)) => {
                return Err(syntax_error(format!(
                    "column \"{name}\" of relation \"{}\" is an identity column",
                    table.name
                )));
            }
            (ColumnChange::Default(Some(default)), None) => self.set_default(draft, name, default)?,
            (ColumnChange::Default(None), None) => draft.column(name)?.default = None,
            (ColumnChange::Nullable(true), _)
                if draft.primary_key().is_some_and(|key| key.columns.contains(&column.id)) =>
            {
                return Err(SqlError::new(
                    SqlState::INVALID_TABLE_DEFINITION,
                    format!("column \"{name}\" is in a primary key"),
                ));
            }
            (ColumnChange::Nullable(nullable), _) => draft.column(name)?.nullable = *nullable,
            (ColumnChange::Identity(new, options), Some((sequence, old))) => {
                draft.column(name)?.default = Some(ColumnDefault::Sequence(sequence, new.or(Some(old))));
                self.alter_sequence(find(&self.catalog(), sequence)?, options).await?;
            }
            (ColumnChange::DropIdentity { .. }, Some((sequence, _))) => {
                draft.column(name)?.default = None;
                self.drop_parts(vec![Part::Object(sequence)], false, Some(draft)).await?;
            }
            (ColumnChange::Identity(..) | ColumnChange::DropIdentity { .. }, None) => {
                let is_allowed = matches!(change, ColumnChange::DropIdentity { if_exists: true });
                self.skip_if(is_allowed, not_ready(table, name, "is not an identity column"))?;
            }
            (ColumnChange::Hint, _) => {}
        }
        Ok(())
    }

    fn retype(
        &mut self,
        draft: &mut Draft,
        column: &Column,
        to: &DataType,
        using: Option<&Expr>,
    ) -> Result<()> {
        let old = draft.old.clone().ok_or_else(|| missing_column(&draft.table.name, &column.name))?;
        let new = Column { sql_type: type_named(&*self.context, to)?, ..column.clone() };
        if draft.conversions.iter().any(|(retyped, _)| *retyped == column.id) {
            return Err(SqlError::new(
                SqlState::FEATURE_NOT_SUPPORTED,
                format!("cannot alter type of column \"{}\" twice", column.name),
            ));
        }
        self.refuse_if_viewed(&old, column)?;
        self.refuse_if_in_policy(&old, column)?;
        let uncastable = |what: &str, error: SqlError| match error.state {
            SqlState::DATATYPE_MISMATCH => {
                let to = kindred_planner::sql::type_name(&*self.context, new.sql_type);
                SqlError::new(
                    error.state,
                    format!("{what}column \"{}\" cannot be cast automatically to type {to}", new.name),
                )
            }
            _ => error,
        };
        if using.is_some() || !only_widens(column.sql_type, new.sql_type) {
            let own_value = Expr::Identifier(Ident::with_quote('"', &column.name));
            let conversion = self.context.in_scope(&*self.context, |scope| {
                RowExpression::new(
                    scope,
                    (&old, &old.name),
                    using.unwrap_or(&own_value),
                    &[],
                    Purpose::Assignment(&new),
                )
            });
            let what = if using.is_some() { "result of USING clause for " } else { "" };
            draft.conversions.push((column.id, conversion.map_err(|error| uncastable(what, error))?));
            let checks = draft
                .table
                .checks
                .iter()
                .filter(|check| check.condition.columns.iter().any(|(_, id)| *id == column.id));
            let keys = draft.table.foreign_keys.iter().filter(|key| key.columns.contains(&column.id));
            draft
                .unverified
                .extend(checks.map(|check| check.name.clone()).chain(keys.map(|key| key.name.clone())));
        }
        match &column.default {
            Some(ColumnDefault::Sequence(sequence, Some(_))) => {
                let mut sequence = Sequence::clone(find(&self.catalog(), *sequence)?);
                retype(&mut sequence, new.sql_type, "identity column")?;
                self.put(Object::Sequence(Arc::new(sequence)))?;
            }
            Some(_) if !kindred_planner::sql::can_assign(column.sql_type, new.sql_type) => {
                return Err(uncastable("default for ", SqlError::new(SqlState::DATATYPE_MISMATCH, "")));
            }
            Some(ColumnDefault::Expression(sql)) => {
                self.recompile(&old, sql, Purpose::Assignment(&new))
                    .map_err(|error| uncastable("default for ", error))?;
            }
            _ => {}
        }
        *draft.column(&column.name)? = new;
        Ok(())
    }

    fn refuse_if_viewed(&self, table: &Table, column: &Column) -> Result<()> {
        let catalog = self.catalog();
        let reads_it = |object: &&Object| {
            let Object::View(view) = object else { return false };
            let references =
                view.query.references.iter().filter(|reference| reference.object == table.object);
            references
                .flat_map(|reference| &reference.columns)
                .any(|known| known.id == column.id && known.is_read)
        };
        catalog.objects().find(reads_it).map_or(Ok(()), |view| {
            Err(SqlError::new(
                SqlState::FEATURE_NOT_SUPPORTED,
                "cannot alter type of a column used by a view or rule",
            )
            .detail(format!("View \"{}\" reads column \"{}\".", view.name(), column.name)))
        })
    }
}
