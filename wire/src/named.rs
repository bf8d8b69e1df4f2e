//! A connection's prepared statements, portals and cursors. SQL and the protocol share their names.
//!
//! A prepared statement lasts until it is closed, and a portal until its transaction ends. The
//! empty name stands for one of each, which the next of its kind replaces. A cursor WITH HOLD lasts
//! until it is closed, once its transaction has committed.

use std::collections::HashMap;
use std::sync::Arc;

use kindred_catalog::{Result, SqlError, SqlState, SqlType};

use crate::cursors::{CursorOptions, Source};
use crate::listing::Listed;
use crate::rows::{Cursor, Formats};
use crate::session::{Description, Parameter, RowsOf, Savepoints, Statement};

/// For each connection.
const STATEMENTS_MAX: usize = 100_000;
const PORTALS_MAX: usize = 10_000;

#[derive(Default)]
pub(crate) struct Named {
    pub statements: HashMap<String, (Arc<Prepared>, Option<Listed>)>,
    pub portals: HashMap<String, Portal>,
    pub cursors: HashMap<String, Declared>,
}

pub(crate) struct Prepared {
    /// `None` for an empty query.
    pub statement: Option<Statement>,
    pub description: Description,
    pub parameter_oids: Vec<u32>,
}

pub(crate) struct Portal {
    pub prepared: Arc<Prepared>,
    pub formats: Formats,
    pub progress: Progress,
    /// How many savepoints had been made when it was bound, or when it began to run.
    pub savepoints_made: u64,
}

pub(crate) enum Progress {
    Bound(Vec<Parameter>),
    Sending(Cursor),
    Done,
}

pub(crate) struct Declared {
    pub columns: Vec<(String, SqlType)>,
    pub options: CursorOptions,
    pub source: Source,
    /// How many savepoints had been made when it was declared. `None` once that has committed.
    pub savepoints_made: Option<u64>,
    pub _listed: Listed,
}

impl Named {
    /// Closes all that cannot outlast a transaction.
    pub fn close_portals(&mut self) {
        self.portals.clear();
        self.cursors.retain(|_, cursor| cursor.options.is_held);
    }

    pub fn note_commit(&mut self) {
        self.close_portals();
        self.cursors.values_mut().for_each(|cursor| cursor.savepoints_made = None);
    }

    /// Closes those that a return to the innermost savepoint spoils; all, if there is none.
    pub fn close_portals_since(&mut self, savepoints: Savepoints) {
        self.portals.retain(|_, portal| portal.savepoints_made < savepoints.innermost);
        self.cursors
            .retain(|_, cursor| cursor.savepoints_made.is_none_or(|made| made < savepoints.innermost));
    }

    pub fn close_unnamed(&mut self) {
        self.statements.remove("");
        self.portals.remove("");
    }

    /// Says whether there was a portal or cursor of that name.
    pub fn close(&mut self, name: &str) -> bool {
        self.portals.remove(name).is_some() || self.cursors.remove(name).is_some()
    }

    pub fn close_all(&mut self) {
        self.portals.clear();
        self.cursors.clear();
    }

    pub fn deallocate(&mut self, name: &str) -> Result<()> {
        self.statements.remove(name).map(drop).ok_or_else(|| no_statement(name))
    }

    pub fn deallocate_all(&mut self) {
        self.statements.retain(|name, _| name.is_empty());
    }

    pub fn statement(&self, name: &str) -> Result<&Arc<Prepared>> {
        self.statements.get(name).map(|(prepared, _)| prepared).ok_or_else(|| no_statement(name))
    }

    pub fn cursor(&mut self, name: &str) -> Result<&mut Declared> {
        if self.portals.contains_key(name) {
            return Err(SqlError::unsupported("FETCH or MOVE on a portal that Bind made"));
        }
        self.cursors.get_mut(name).ok_or_else(|| no_portal("cursor", name))
    }

    /// `None` if there are no rows, or nothing has that name yet.
    pub fn columns_of(&self, rows: &RowsOf) -> Option<Vec<(String, SqlType)>> {
        match rows {
            RowsOf::Statement(name) => self.statement(name).ok()?.description.columns.clone(),
            RowsOf::Cursor(name) => Some(self.cursors.get(name)?.columns.clone()),
        }
    }

    /// Drops the unnamed statement, or checks that a new name can be added.
    pub fn make_room_for_statement(&mut self, name: &str) -> Result<()> {
        if name.is_empty() {
            self.statements.remove(name);
            return Ok(());
        }
        let taken = self.statements.contains_key(name).then_some(SqlState::DUPLICATE_PREPARED_STATEMENT);
        check_room("prepared statement", name, taken, self.statements.len(), STATEMENTS_MAX)
    }

    pub fn make_room_for_portal(&mut self, name: &str) -> Result<()> {
        if name.is_empty() {
            self.portals.remove(name);
            return Ok(());
        }
        let is_taken = self.portals.contains_key(name) || self.cursors.contains_key(name);
        let count = self.portals.len() + self.cursors.len();
        check_room("cursor", name, is_taken.then_some(SqlState::DUPLICATE_CURSOR), count, PORTALS_MAX)
    }
}

fn check_room(kind: &str, name: &str, taken: Option<SqlState>, count: usize, count_max: usize) -> Result<()> {
    if let Some(state) = taken {
        return Err(SqlError::new(state, format!("{kind} \"{name}\" already exists")));
    }
    if count >= count_max {
        let message = format!("a connection cannot hold more than {count_max} {kind}s");
        return Err(SqlError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
            .hint("Close those that are no longer needed."));
    }
    Ok(())
}

fn no_statement(name: &str) -> SqlError {
    let message = match name {
        "" => "unnamed prepared statement does not exist".to_owned(),
        _ => format!("prepared statement \"{name}\" does not exist"),
    };
    SqlError::new(SqlState::INVALID_SQL_STATEMENT_NAME, message)
}

pub(crate) fn no_portal(kind: &str, name: &str) -> SqlError {
    SqlError::new(SqlState::INVALID_CURSOR_NAME, format!("{kind} \"{name}\" does not exist"))
}
