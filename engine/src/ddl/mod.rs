//! Statements that define, change and drop objects. Each is a set of catalog edits in its transaction.
//!
//! `parse` reads all of them, CREATE TABLE too, so none arrives as one of sqlparser's statements.
//! A table is changed through a `Draft`, which rewrites its rows at most once.

mod access;
mod alter;
mod alter_table;
mod comments;
mod constraints;
mod databases;
mod dependents;
mod draft;
mod drop;
mod enums;
mod expressions;
mod grammar;
mod indexes;
mod naming;
mod placement;
mod rewrite;
mod sequences;
mod syntax;
mod table_grammar;
mod tables;
mod temporary;
mod views;
mod words;

use std::sync::Arc;

use kindred_catalog::{Catalog, Object, Result, SqlError, SqlState};
use kindred_planner::sql::Parameters;
use kindred_wire::Notice;

pub use self::databases::find_database;
pub use self::expressions::{numbered, own_reference};
pub use self::grammar::parse;
pub use self::naming::not_null_name;
pub use self::placement::BACKUPS_DEFAULT;
pub use self::sequences::is_identity;
use self::syntax::Action;
pub use self::syntax::Definition;
pub use self::temporary::{TemporarySchema, before_commit, discard_temporary, sweep_temporary};
pub use self::words::{RESERVED, Words};
use crate::context::Context;

/// Runs a statement, and returns its command tag.
pub async fn run(
    context: &mut Context<'_>,
    statement: &Definition,
    parameters: &mut Parameters,
    notices: &mut Vec<Notice>,
) -> Result<String> {
    let job = &mut Job { context, notices };
    match &statement.action {
        Action::CreateTable(create) => return job.create_table(create, parameters).await,
        Action::CreateIndex(create) => job.create_index(create).await?,
        Action::CreateView(create) => job.create_view(create)?,
        Action::CreateSequence(new, options) => job.create_sequence(new, options)?,
        Action::CreateEnum(name, labels) => job.create_enum(name, labels)?,
        Action::CreateSchema { name, owner, if_not_exists } => {
            job.create_schema(name.as_deref(), owner, *if_not_exists)?
        }
        Action::CreateDatabase(name, owner) => job.create_database(name, owner)?,
        Action::Access(action) => job.change_access(action).await?,
        Action::Comment(comment) => job.comment(comment)?,
        Action::Alter(alter) => job.alter(alter).await?,
        Action::Drop(drop) => job.drop_named(drop).await?,
    }
    Ok(statement.command().to_owned())
}

/// One statement at work.
struct Job<'a, 'b> {
    context: &'a mut Context<'b>,
    notices: &'a mut Vec<Notice>,
}

impl Job<'_, '_> {
    fn catalog(&self) -> Arc<Catalog> {
        self.context.statement.catalog().clone()
    }

    fn put(&mut self, object: Object) -> Result<Object> {
        self.refuse_temporary_needs(&object)?;
        self.require_types(&object)?;
        let is_new = self.context.statement.catalog().get(object.id()).is_none();
        let object = self.context.statement.put(object)?;
        if is_new {
            self.adopt(&object)?;
        }
        Ok(object)
    }

    /// Moves on to a step that sees the rows written so far.
    async fn step(&mut self) -> Result<()> {
        self.context.statement = self.context.statement.latest().await?;
        Ok(())
    }

    fn notify(&mut self, notice: SqlError) {
        self.notices.push(Notice::Notice(notice));
    }

    /// Fails with `error`, unless IF EXISTS or IF NOT EXISTS makes a notice of it.
    fn skip_if(&mut self, is_allowed: bool, error: SqlError) -> Result<()> {
        if !is_allowed {
            return Err(error);
        }
        let state =
            if error.message.ends_with("exists") { error.state } else { SqlState::SUCCESSFUL_COMPLETION };
        self.notify(SqlError::new(state, format!("{}, skipping", error.message)));
        Ok(())
    }
}
