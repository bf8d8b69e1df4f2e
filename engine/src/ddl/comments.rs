//! COMMENT ON, and keeping a table's comments in step with its parts.

use std::sync::Arc;

use datafusion::sql::sqlparser::ast::ObjectName;
use kindred_catalog::{Comments, Object, ObjectId, Reference, Result, SqlError, SqlState, Subject, Table};

use super::Job;
use super::constraints::missing_constraint;
use super::draft::Draft;
use super::drop::{Found, wrong_kind};
use super::naming::{index_names, not_null_name};
use super::syntax::Kind;
use super::words::Words;
use crate::names::{missing_column, missing_relation, parts, syntax_error};

/// Every member keeps every comment, in each version of the catalog that is in use.
const COMMENT_BYTES_MAX: usize = 1 << 20;

pub(super) struct Comment {
    on: Target,
    /// Empty to remove it.
    text: String,
}

enum Target {
    Whole(Kind, ObjectName),
    Role(String),
    Column(ObjectName, String),
    Constraint(ObjectName, String),
}

impl Words<'_, '_> {
    /// What follows `COMMENT ON`.
    pub(super) fn comment(&mut self) -> Result<Comment> {
        let on = if self.take("column") {
            let mut table = self.object_name()?;
            let column = parts(&table)?.pop().filter(|_| table.0.len() > 1);
            table.0.pop();
            Target::Column(table, column.ok_or_else(|| syntax_error("column name must be qualified"))?)
        } else if self.take("constraint") {
            let name = self.name()?;
            self.expect("on")?;
            Target::Constraint(self.object_name()?, name)
        } else if self.take("role") {
            Target::Role(self.name()?)
        } else if self.sees("policy") {
            return Err(SqlError::unsupported("COMMENT ON POLICY"));
        } else {
            Target::Whole(self.kind("COMMENT ON")?, self.object_name()?)
        };
        self.expect("is")?;
        Ok(Comment { on, text: if self.take("null") { String::new() } else { self.text()? } })
    }
}

fn has_constraint(table: &Arc<Table>, name: &str) -> bool {
    Draft::of(table).has_constraint(name)
        || table
            .visible_columns()
            .iter()
            .any(|own| !own.nullable && not_null_name(&table.name, &own.name) == name)
}

impl Job<'_, '_> {
    pub(super) fn comment(&mut self, Comment { on, text }: &Comment) -> Result<()> {
        if text.len() > COMMENT_BYTES_MAX {
            let message = format!("a comment can have at most {COMMENT_BYTES_MAX} bytes");
            return Err(SqlError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        }
        let (object, subject) = self.subject(on)?;
        match on {
            Target::Role(_) if self.context.rights.administers(&self.catalog(), object) => {}
            _ => self.context.rights.require_owner(&self.catalog(), object)?,
        }
        self.change_comments(object, |comments| match text.as_str() {
            "" => _ = comments.texts.remove(&subject),
            _ => _ = comments.texts.insert(subject, text.clone()),
        })
    }

    fn subject(&self, on: &Target) -> Result<(ObjectId, Subject)> {
        let find = |kind, name: &ObjectName| match self.find(kind, name)? {
            Err(_) if matches!(kind, Kind::Table | Kind::View | Kind::Sequence | Kind::Index) => {
                let (schema, name) = self.context.split(name)?;
                Err(missing_relation(schema.as_deref(), &name))
            }
            found => found,
        };
        match on {
            Target::Role(name) => Ok((self.catalog().role_named(name)?.object, Subject::Whole)),
            Target::Whole(kind, name) => match find(*kind, name)? {
                found if found.kind() != *kind => Err(wrong_kind(name, *kind)),
                Found::Object(object) => Ok((object.id(), Subject::Whole)),
                Found::Index(table, name) => Ok((table.object, Subject::Index(name))),
            },
            Target::Column(table, name) => match find(Kind::Table, table)? {
                Found::Object(object @ (Object::Table(_) | Object::View(_))) => {
                    let column =
                        Reference::new(None, "", &object).columns.into_iter().find(|own| own.name == *name);
                    Ok((
                        object.id(),
                        Subject::Column(column.ok_or_else(|| missing_column(object.name(), name))?.id),
                    ))
                }
                _ => Err(wrong_kind(table, Kind::Table)),
            },
            Target::Constraint(table, name) => match find(Kind::Table, table)? {
                Found::Object(Object::Table(table)) if has_constraint(&table, name) => {
                    Ok((table.object, Subject::Constraint(name.clone())))
                }
                Found::Object(Object::Table(table)) => Err(missing_constraint(&table, name)),
                _ => Err(wrong_kind(table, Kind::Table)),
            },
        }
    }

    fn change_comments(&mut self, object: ObjectId, change: impl FnOnce(&mut Comments)) -> Result<()> {
        let old =
            self.catalog().comments(object).cloned().unwrap_or(Comments { object, ..Comments::default() });
        let mut new = old.clone();
        change(&mut new);
        if new == old {
            Ok(())
        } else {
            self.context.statement.put(Object::Comments(Arc::new(new))).map(drop)
        }
    }

    /// Gives each second part, of table `to`, the comment on the first, which is part of `from`.
    pub(super) fn copy_comments(
        &mut self,
        from: ObjectId,
        to: ObjectId,
        parts: Vec<(Subject, Subject)>,
    ) -> Result<()> {
        let catalog = self.catalog();
        let copied =
            |(old, new): (Subject, Subject)| Some((new, catalog.comments(from)?.texts.get(&old)?.clone()));
        self.change_comments(to, |comments| comments.texts.extend(parts.into_iter().filter_map(copied)))
    }

    /// Drops the comments on the parts that a table no longer has.
    pub(super) fn prune_comments(&mut self, table: &Arc<Table>) -> Result<()> {
        self.change_comments(table.object, |comments| {
            comments.texts.retain(|subject, _| match subject {
                Subject::Whole => true,
                Subject::Column(id) => table.position_of(*id).is_some(),
                Subject::Index(name) => index_names(table).any(|own| own == name),
                Subject::Constraint(name) => has_constraint(table, name),
            });
        })
    }

    /// Copies the comments on an index or a constraint to its new name. Pruning drops whichever are left over.
    pub(super) fn rename_comments(&mut self, table: ObjectId, old: &str, new: &str) -> Result<()> {
        self.change_comments(table, |comments| {
            for subject in [Subject::Index, Subject::Constraint] {
                if let Some(text) = comments.texts.get(&subject(old.to_owned())).cloned() {
                    comments.texts.entry(subject(new.to_owned())).or_insert(text);
                }
            }
        })
    }
}
