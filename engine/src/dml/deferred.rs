//! Foreign-key checks that wait for the end of their transaction, and SET CONSTRAINTS.

use std::sync::Arc;

use datafusion::sql::sqlparser::ast::ObjectName;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;
use kindred_catalog::{Deferral, ForeignKey, ObjectId, Result, SqlError, SqlState, Table};
use kindred_planner::sql::parse_error;

use super::foreign_keys::{self, Duty};
use crate::context::Context;
use crate::names::parts;

/// Cloning it, as a savepoint does, costs the same however many checks are waiting.
#[derive(Clone, Default)]
pub struct Deferred {
    /// Whether SET CONSTRAINTS ALL has deferred them.
    all: Option<bool>,
    /// What has been set since for single constraints, by table and name.
    named: Arc<Vec<(ObjectId, String, bool)>>,
    newest: Option<Arc<Waiting>>,
}

struct Waiting {
    duty: Duty,
    earlier: Option<Arc<Waiting>>,
}

impl Drop for Waiting {
    // A long list would otherwise be dropped by recursion.
    fn drop(&mut self) {
        let mut next = self.earlier.take();
        while let Some(mut waiting) = next.and_then(Arc::into_inner) {
            next = waiting.earlier.take();
        }
    }
}

impl Deferred {
    /// Whether no check is waiting.
    pub fn is_empty(&self) -> bool {
        self.newest.is_none()
    }

    /// Whether a check is waiting for changes that were made to the table.
    pub fn concerns(&self, table: ObjectId) -> bool {
        let mut all = std::iter::successors(self.newest.as_deref(), |waiting| waiting.earlier.as_deref());
        all.any(|waiting| waiting.duty.changed_table() == table)
    }

    pub(super) fn defers(&self, child: ObjectId, key: &ForeignKey) -> bool {
        let named = self.named.iter().find(|(table, name, _)| *table == child && *name == key.name);
        let chosen = named.map(|(.., is_deferred)| *is_deferred).or(self.all);
        key.deferral != Deferral::NotDeferrable
            && chosen.unwrap_or(key.deferral == Deferral::InitiallyDeferred)
    }

    pub(super) fn push(&mut self, duty: Duty) {
        self.newest = Some(Arc::new(Waiting { duty, earlier: self.newest.take() }));
    }

    /// Oldest first.
    fn take(&mut self) -> Vec<Duty> {
        let newest = self.newest.take();
        let all = std::iter::successors(newest.as_deref(), |waiting| waiting.earlier.as_deref());
        let mut duties: Vec<_> = all.map(|waiting| waiting.duty.clone()).collect();
        duties.reverse();
        duties
    }
}

pub fn refuse_waiting_checks(context: &Context<'_>, command: &str, table: &Table) -> Result<()> {
    if context.deferred.lock().concerns(table.object) {
        let message = format!("cannot {command} \"{}\" because it has pending trigger events", table.name);
        return Err(SqlError::new(SqlState::OBJECT_IN_USE, message));
    }
    Ok(())
}

/// Runs every check that is waiting, as a commit must.
pub async fn check_deferred(context: &Context<'_>) -> Result<()> {
    let duties = context.deferred.lock().take();
    foreign_keys::check_all(context, duties).await
}

pub struct SetConstraints {
    /// None for ALL.
    names: Vec<ObjectName>,
    is_deferred: bool,
}

impl SetConstraints {
    /// Reads the next statement if it is one.
    pub fn parse(parser: &mut Parser<'_>) -> Result<Option<Self>> {
        let is_word = |token: &Token, wanted| matches!(token, Token::Word(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case(wanted));
        let [first, second] = parser.peek_tokens_ref();
        if !is_word(&first.token, "set") || !is_word(&second.token, "constraints") {
            return Ok(None);
        }
        parser.advance_token();
        parser.advance_token();
        Self::parse_rest(parser).map(Some).map_err(parse_error)
    }

    fn parse_rest(parser: &mut Parser<'_>) -> Result<Self, ParserError> {
        let names = match parser.parse_keyword(Keyword::ALL) {
            true => Vec::new(),
            false => parser.parse_comma_separated(|parser| parser.parse_object_name(false))?,
        };
        let mode = parser.expect_one_of_keywords(&[Keyword::DEFERRED, Keyword::IMMEDIATE])?;
        Ok(Self { names, is_deferred: mode == Keyword::DEFERRED })
    }
}

/// Also runs the waiting checks of the constraints that it makes immediate.
pub async fn set_constraints(context: &Context<'_>, statement: &SetConstraints) -> Result<()> {
    let SetConstraints { names, is_deferred } = statement;
    let mut chosen = Vec::new();
    for name in names {
        chosen.extend(constraints_named(context, name, *is_deferred)?);
    }
    let due = {
        let deferred = &mut *context.deferred.lock();
        if names.is_empty() {
            (deferred.all, deferred.named) = (Some(*is_deferred), Arc::default());
        }
        let named = Arc::make_mut(&mut deferred.named);
        for (table, name) in chosen {
            named.retain(|other| (other.0, &other.1) != (table, &name));
            named.push((table, name, *is_deferred));
        }
        let duties = if *is_deferred { Vec::new() } else { deferred.take() };
        let (waiting, due): (Vec<_>, _) =
            duties.into_iter().partition(|duty| deferred.defers(duty.child, &duty.key));
        waiting.into_iter().for_each(|duty| deferred.push(duty));
        due
    };
    foreign_keys::check_all(context, due).await
}

/// Those of that name in the first schema that has any, each with its table.
fn constraints_named(
    context: &Context<'_>,
    name: &ObjectName,
    defers: bool,
) -> Result<Vec<(ObjectId, String)>> {
    let (catalog, mut parts) = (context.statement.catalog(), parts(name)?);
    let (name, schema) = (parts.pop().unwrap_or_default(), parts.pop());
    let deferral_in = |table: &Table| {
        let hidden = table.unique_keys.iter().filter_map(|key| catalog.table(key.hidden_table));
        let mut others = (table.checks.iter().map(|check| &check.name))
            .chain(table.primary_key.iter().map(|key| &key.name))
            .chain(hidden.map(|hidden| &hidden.name));
        let key = table.foreign_keys.iter().find(|key| key.name == name);
        key.map(|key| key.deferral).or(others.any(|other| *other == name).then_some(Deferral::NotDeferrable))
    };
    let is_visible = |table: &Table| {
        context.relation(schema.as_deref(), &table.name).is_ok_and(|found| found.id() == table.object)
    };
    let found = catalog.tables().filter_map(|table| Some((table, deferral_in(table)?)));
    let found: Vec<_> = found.filter(|(table, _)| is_visible(table)).collect();
    if found.is_empty() {
        return Err(SqlError::new(
            SqlState::UNDEFINED_OBJECT,
            format!("constraint \"{name}\" does not exist"),
        ));
    }
    if defers && found.iter().any(|(_, deferral)| *deferral == Deferral::NotDeferrable) {
        return Err(SqlError::new(
            SqlState::WRONG_OBJECT_TYPE,
            format!("constraint \"{name}\" is not deferrable"),
        ));
    }
    Ok(found.into_iter().map(|(table, _)| (table.object, name.clone())).collect())
}
