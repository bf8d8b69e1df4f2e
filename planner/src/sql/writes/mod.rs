//! Statements that change or lock rows.
//!
//! Such a statement is bound as steps, each with a query that finds its rows. The engine runs them in
//! order, all on the statement's snapshot. What a step returns goes into a `Slot`, which later steps
//! and the answer read like a table:
//!
//! ```text
//! WITH next AS (SELECT id FROM job LIMIT 1 FOR UPDATE)     1. lock a job           -> slot
//! UPDATE job SET done = true FROM next                     2. join job with slot, and update
//! WHERE job.id = next.id RETURNING job.id                     -> slot, which is the answer
//! ```

mod insert;
mod locks;
mod merge;
mod permission;
mod row_expression;
mod slot;
mod spelling;
mod target;
mod update;

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use datafusion::sql::sqlparser::ast::{self, SetExpr, Statement, Visit, Visitor};
use kindred_catalog::{Result, SqlError, SqlState, SqlType, Table};

pub use insert::{Arbiter, Conflict, InsertSource};
pub use locks::{Lock, LockedTable};
pub use permission::{PolicyTest, PolicyTests};
pub(super) use row_expression::parse_expression;
pub use row_expression::{Purpose, RowExpression};
pub use slot::{Derived, Slot};
pub(super) use spelling::respell;
pub(super) use target::is_default;
pub use target::rows_among;

use super::binder::{Binder, Rows};
use super::names::Named;
use super::{BoundQuery, Parameters, Scope};

/// Finds the table that a statement names as its target.
pub type Targets<'a> = &'a dyn Fn(&ast::ObjectName) -> Result<Arc<Table>>;

pub struct BoundWrite {
    pub steps: Vec<Step>,
    /// The start of the command tag if the statement itself is a write, which is then the last step.
    pub tag: Option<&'static str>,
    pub answer: Option<Derived>,
}

impl BoundWrite {
    pub fn columns(&self) -> Option<Vec<(String, SqlType)>> {
        self.answer.as_ref().map(|answer| answer.query.columns.clone())
    }
}

pub enum Step {
    Write(Box<Write>),
    Lock(Box<Lock>),
}

pub struct Write {
    pub table: Arc<Table>,
    pub work: Work,
    pub returning: Option<Returning>,
    pub tests: PolicyTests,
}

pub enum Work {
    Insert(Vec<InsertSource>, Option<Box<Conflict>>),
    Change(Box<Change>),
}

/// An UPDATE, a DELETE or a MERGE.
pub struct Change {
    /// Each row starts with all the columns of the row to change, its row id too.
    pub query: BoundQuery,
    pub actions: Vec<Action>,
    /// In a MERGE, the column that picks one of the actions by position.
    pub choice: Option<usize>,
    /// Whether a join can find a row twice.
    pub may_repeat: bool,
    /// The columns of other tables that RETURNING may read.
    pub others: Range<usize>,
}

pub enum Action {
    Insert(Vec<Assigned>),
    Update(Vec<Assigned>),
    Delete,
}

pub struct Assigned {
    pub column: usize,
    /// Where the query has the value. `None` stands for the column's default.
    pub value: Option<usize>,
}

pub struct Returning {
    /// Takes the visible columns of each row three times: as the table's name shows them, as they
    /// were and as they are now. `Change::others` follow, and last the name of the action.
    pub input: Arc<Slot>,
    pub rows: Derived,
    pub output: Arc<Slot>,
}

/// What a binder keeps for this module.
#[derive(Default)]
pub(super) struct Writes<'a> {
    pub late_values: Option<row_expression::LateValues>,
    /// `None` where only queries are allowed.
    targets: Option<Targets<'a>>,
    /// The writes that stand where one may.
    allowed: Vec<&'a Statement>,
    /// The one whose target is bound next.
    current: Option<&'a Statement>,
    steps: Vec<Step>,
    /// What each step returns, by the address of its syntax. A WITH query is bound again for each use.
    results: Vec<(usize, Arc<Slot>, Vec<Named>)>,
}

fn write_in(body: &SetExpr) -> Option<&Statement> {
    match body {
        SetExpr::Insert(write) | SetExpr::Update(write) | SetExpr::Delete(write) | SetExpr::Merge(write) => {
            Some(write)
        }
        _ => None,
    }
}

/// The statement's own write, with the name of its command and the start of its tag.
fn main_write(statement: &Statement) -> Option<(&Statement, &'static str, &'static str)> {
    match statement {
        Statement::Insert(_) => Some((statement, "INSERT", "INSERT 0")),
        Statement::Update(_) => Some((statement, "UPDATE", "UPDATE")),
        Statement::Delete(_) => Some((statement, "DELETE", "DELETE")),
        Statement::Merge(_) => Some((statement, "MERGE", "MERGE")),
        Statement::Query(query) => main_write(write_in(&query.body)?),
        _ => None,
    }
}

/// The name of the command, if the statement is one for `bind_write`.
pub fn command(statement: &Statement) -> Option<&'static str> {
    struct Finder;
    impl Visitor for Finder {
        type Break = &'static str;

        fn pre_visit_query(&mut self, query: &ast::Query) -> ControlFlow<&'static str> {
            match (write_in(&query.body), query.locks.first()) {
                (Some(_), _) => ControlFlow::Break("SELECT"),
                (_, Some(lock)) => ControlFlow::Break(locks::command(lock)),
                _ => ControlFlow::Continue(()),
            }
        }
    }
    match (main_write(statement), statement) {
        (Some((_, command, _)), _) => Some(command),
        (_, Statement::Query(query)) => query.visit(&mut Finder).break_value(),
        _ => None,
    }
}

pub fn bind_write(
    statement: &Statement,
    scope: &Scope,
    targets: Targets,
    parameters: &mut Parameters,
) -> Result<BoundWrite> {
    let (mut binder, main) = (Binder::new(scope, parameters), main_write(statement));
    binder.writes.targets = Some(targets);
    binder.writes.allowed.extend(main.map(|(write, ..)| write));
    let rows = match statement {
        Statement::Query(query) => {
            let common = query.with.iter().flat_map(|with| &with.cte_tables);
            binder.writes.allowed.extend(common.filter_map(|table| write_in(&table.query.body)));
            binder.query(query)?
        }
        _ => binder.write(statement)?,
    };
    let is_silent = matches!(binder.writes.steps.last(), Some(Step::Write(last)) if last.returning.is_none());
    let answer = match main {
        Some(_) if is_silent => None,
        _ => Some(Derived::new(binder.finish(rows, None)?)?),
    };
    if let Some(position) = binder.parameters.types.iter().position(Option::is_none) {
        let message = format!("could not determine data type of parameter ${}", position + 1);
        return Err(SqlError::new(SqlState::INDETERMINATE_DATATYPE, message));
    }
    Ok(BoundWrite { steps: binder.writes.steps, tag: main.map(|(.., tag)| tag), answer })
}

impl<'a> Binder<'a> {
    /// What a write that stands for a query's body returns.
    pub fn written_rows(&mut self, body: &'a SetExpr) -> Result<Rows> {
        let is_allowed =
            |write: &&Statement| self.writes.allowed.iter().any(|own| std::ptr::eq(*own, *write));
        match write_in(body).filter(is_allowed) {
            Some(write) => self.write(write),
            None => {
                Err(SqlError::unsupported("changing rows anywhere but at the top of a statement or its WITH"))
            }
        }
    }

    fn write(&mut self, statement: &'a Statement) -> Result<Rows> {
        self.step(std::ptr::from_ref(statement).addr(), |binder| {
            binder.writes.current = Some(statement);
            let (mut write, columns) = match statement {
                Statement::Insert(insert) => binder.insert(insert)?,
                Statement::Update(update) => binder.update(update)?,
                Statement::Delete(delete) => binder.delete(delete)?,
                Statement::Merge(merge) => binder.merge(merge)?,
                _ => return Err(SqlError::internal("the statement changes no rows")),
            };
            write.tests = binder.authorize(statement, &write)?;
            let slot = write.returning.as_ref().map_or_else(Slot::unreadable, |own| own.output.clone());
            Ok((Step::Write(Box::new(write)), slot, columns))
        })
    }

    /// Reads what the step for the syntax at `address` returns, and binds that step if it is new.
    fn step(
        &mut self,
        address: usize,
        bind: impl FnOnce(&mut Self) -> Result<(Step, Arc<Slot>, Vec<Named>)>,
    ) -> Result<Rows> {
        let (_, slot, columns) = match self.writes.results.iter().find(|result| result.0 == address) {
            Some(known) => known.clone(),
            None => {
                let (step, slot, columns) = bind(self)?;
                self.writes.steps.push(step);
                self.writes.results.push((address, slot.clone(), columns.clone()));
                (address, slot, columns)
            }
        };
        self.read_slot(&slot, columns)
    }
}
