//! One client's session, and what each kind of statement does in it. `block.rs` has the rules of its
//! transactions.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use async_trait::async_trait;
use datafusion::common::ScalarValue;
use datafusion::sql::sqlparser::ast::Statement as Sql;
use futures::StreamExt;
use kindred_catalog::codec::Zone;
use kindred_catalog::{Catalog, ObjectId, Result, SqlError, SqlState, SqlType};
use kindred_cluster::{Activity, SessionStatus};
use kindred_planner::semantics::to_sql_error;
use kindred_planner::sql::{self, Parameters};
use kindred_wire::{
    Description, Listing, Mailbox, Notice, Outcome, Parameter, Rows, Savepoints, Session, Startup, Statement,
    TransactionStatus, in_failed_transaction,
};
use parking_lot::Mutex;

use crate::activity::Presence;
use crate::block::Block;
use crate::calls::SessionState;
use crate::context::Context;
use crate::ddl::{self, TemporarySchema};
use crate::deadline::Deadline;
use crate::dml::{self, Deferred};
use crate::explain::{self, Explain};
use crate::identity::Identity;
use crate::listening::Listener;
use crate::parsed::{Kind, Parsed, Work};
use crate::settings::Settings;
use crate::{Engine, copy_in, copy_out, key_path};

/// Parsing a longer text would hold up the other connections of its thread.
const LONG_TEXT_BYTES: usize = 64 << 10;
/// How much of a query's text the system views show.
const SHOWN_TEXT_BYTES: usize = 16 << 10;
/// Each try keeps the locks of those before it, so the second nearly always succeeds.
const REDOS_MAX: usize = 1000;

pub struct Connection {
    pub engine: Arc<Engine>,
    pub identity: Identity,
    database: ObjectId,
    pub temporary: TemporarySchema,
    pub settings: Settings,
    pub state: Arc<SessionState>,
    pub deferred: Arc<Mutex<Deferred>>,
    pub status: TransactionStatus,
    /// A failed transaction has none, unless it has a savepoint to return to.
    pub block: Option<Block>,
    /// That of the running statement.
    pub deadline: Deadline,
    attempt: Attempt,
    pub notices: Vec<Notice>,
    /// That of the last statement, which names what its error is about.
    catalog: Arc<Catalog>,
    pub listener: Listener,
    /// Last, so that whoever waits for the session to go finds its transaction gone too.
    pub presence: Presence,
}

/// Whether the last statement can be tried again in a new transaction.
#[derive(Clone, Copy, PartialEq)]
enum Attempt {
    Final,
    /// It is all that its implicit transaction has done.
    Repeatable,
    /// It was rolled back, and is about to be run again.
    Repeating,
}

impl Connection {
    pub fn new(engine: Arc<Engine>, startup: Startup, database: ObjectId) -> Result<Self> {
        let catalog = engine.cluster.state().catalog.clone();
        let mut identity = Identity::sign_in(&catalog, &engine.logins, &startup.user, database)?;
        let mut settings = Settings::new(&identity.first_settings(&catalog, &startup.settings))?;
        identity.refresh(&catalog, &mut settings)?;
        let state =
            Arc::new(SessionState::new(startup.process_id, identity.login.clone(), startup.interrupt));
        let (role, client) = (catalog.role_named(&startup.user)?.object, Some(startup.client));
        let activity =
            Activity { process_id: startup.process_id, role, database, client, ..Activity::default() };
        Ok(Self {
            settings,
            catalog,
            listener: Listener::new(engine.sessions.channels.clone(), database, &state),
            presence: engine.sessions.enter(activity, state.interrupt.clone()),
            state,
            temporary: TemporarySchema::new(engine.cluster.clone()),
            engine,
            identity,
            database,
            deferred: Arc::default(),
            status: TransactionStatus::Idle,
            block: None,
            deadline: Deadline::default(),
            attempt: Attempt::Final,
            notices: Vec::new(),
        })
    }

    pub fn set_deadline(&mut self, deadline: Deadline) {
        (self.deadline, *self.state.deadline.lock()) = (deadline, deadline);
    }

    /// Takes the statement's snapshot.
    pub async fn start(&mut self) -> Result<(Context<'_>, &mut Vec<Notice>)> {
        let block = self.block.as_mut().ok_or_else(|| SqlError::internal("no transaction is open"))?;
        let statement = block.statement(&self.settings).await?;
        self.identity.refresh(statement.catalog(), &mut self.settings)?;
        if !Arc::ptr_eq(&self.catalog, statement.catalog()) {
            self.catalog = statement.catalog().clone();
        }
        let context = Context {
            engine: &self.engine,
            statement,
            settings: &self.settings,
            user: &self.identity.user,
            rights: &self.identity.rights,
            database: self.database,
            temporary: &self.temporary,
            now: block.began,
            deferred: &self.deferred,
            session: &self.state,
            deadline: self.deadline,
            is_in_block: self.status != TransactionStatus::Idle || block.is_shared,
        };
        Ok((context, &mut self.notices))
    }

    /// Runs `step`, and again on a new snapshot for as long as it finds its own stale.
    pub async fn redoing(&mut self, step: Step<'_>) -> Result<Outcome> {
        let (savepoint, deferred) = (self.block()?.transaction.savepoint(), self.deferred.lock().clone());
        let (notice_count, mut redos) = (self.notices.len(), 0);
        loop {
            match self.take_step(step).await {
                Err(error) if error.state == SqlState::STALE_STATEMENT && redos < REDOS_MAX => {
                    if !self.state.undo_statement().await {
                        return Err(error);
                    }
                }
                outcome => return outcome,
            }
            redos += 1;
            Box::pin(self.block()?.transaction.redo(&savepoint)).await?;
            *self.deferred.lock() = deferred.clone();
            self.notices.truncate(notice_count);
        }
    }

    async fn take_step(&mut self, step: Step<'_>) -> Result<Outcome> {
        let (mut context, notices) = self.start().await?;
        if let Step::Run(Work::Read(sql) | Work::Write(sql, _), cache, parameters) = step
            && let Some(plan) = cache.plan(&context, sql, parameters)
        {
            return plan.run(&context, parameters).await;
        }
        // The futures of these are large, and would make every statement pay for their room.
        match step {
            Step::Run(work, _, parameters) => Box::pin(run(&mut context, work, parameters, notices)).await,
            Step::BeforeCommit => Box::pin(before_commit(&mut context)).await.map(|()| done("")),
        }
    }

    pub async fn work(
        &mut self,
        work: &Work,
        cache: &key_path::Cache,
        parameters: &[Parameter],
    ) -> Result<Outcome> {
        if let Some(command) = work.writing_command().filter(|_| self.settings.modes.is_read_only) {
            return Err(read_only(command));
        }
        self.state.begin_statement().await?;
        match work {
            Work::Read(_) => self.take_step(Step::Run(work, cache, parameters)).await,
            _ => self.redoing(Step::Run(work, cache, parameters)).await,
        }
    }

    pub async fn columns_of_work(
        &mut self,
        work: &Work,
        parameters: &mut Parameters,
    ) -> Result<Option<Columns>> {
        Ok(match work {
            Work::Write(sql, _) => dml::describe(&self.start().await?.0, sql, parameters)?,
            Work::Call(call) => call.describe(&self.start().await?.0, parameters).map(|()| None)?,
            Work::Define(definition) if let Some(query) = definition.query() => {
                self.start().await?.0.bind(query, parameters, None).map(|_| None)?
            }
            Work::CopyTo(copy) => {
                Box::pin(self.columns_of_work(&copy.query, parameters)).await.map(|_| None)?
            }
            Work::Read(sql) => match &**sql {
                Sql::Query(query) => Some(self.start().await?.0.bind(query, parameters, None)?.columns),
                sql if let Some(explain) = Explain::of(sql)? => {
                    self.start().await?.0.bind(explain.query, parameters, None)?;
                    Some(vec![(explain::COLUMN.to_owned(), SqlType::Text)])
                }
                _ => None,
            },
            _ => None,
        })
    }
}

pub type Columns = Vec<(String, SqlType)>;

/// Something to do on one snapshot.
#[derive(Clone, Copy)]
pub enum Step<'a> {
    Run(&'a Work, &'a key_path::Cache, &'a [Parameter]),
    BeforeCommit,
}

async fn before_commit(context: &mut Context<'_>) -> Result<()> {
    dml::check_deferred(context).await?;
    if context.temporary.acts_on_commit() { ddl::before_commit(context).await } else { Ok(()) }
}

async fn run(
    context: &mut Context<'_>,
    work: &Work,
    parameters: &[Parameter],
    notices: &mut Vec<Notice>,
) -> Result<Outcome> {
    let given = parameters;
    let values = parameters.iter().map(|parameter| ScalarValue::try_from_array(&parameter.value, 0));
    let parameters = &mut Parameters {
        types: parameters.iter().map(|parameter| Some(parameter.sql_type)).collect(),
        values: Some(values.collect::<Result<_, _>>().map_err(to_sql_error)?),
    };
    match work {
        Work::Read(sql) => match (&**sql, Explain::of(sql)?) {
            (_, Some(explain)) => {
                let lines = explain.lines(context, parameters).await?;
                text_rows([(explain::COLUMN, lines.iter().map(String::as_str).collect())], "EXPLAIN")
            }
            (Sql::Query(query), None) => {
                let bound = context.bind(query, parameters, None)?;
                let batches = context.session.bound_rows(context.run(&bound).await?);
                Ok(Outcome::Rows(Rows { columns: bound.columns, batches, tag: None }))
            }
            (sql, None) => Err(unbuilt(sql)),
        },
        Work::Write(sql, _) => dml::run(context, sql, parameters).await,
        Work::Define(definition) if definition.must_run_alone() && context.is_in_block => {
            Err(runs_alone(definition.command()))
        }
        Work::Define(definition) => {
            ddl::run(context, definition, parameters, notices).await.map(Outcome::Done)
        }
        Work::Call(call) => call.run(context, parameters).await.map(|()| done("CALL")),
        Work::Copy(copy) => copy_in::start(context, copy, context.deadline).await,
        Work::CopyTo(copy) => {
            copy_out::check(context, copy)?;
            let queried = Box::pin(run(context, &copy.query, given, notices)).await;
            // A table's query is not the client's text.
            let queried =
                queried.map_err(|error| if copy.table.is_some() { error.without_place() } else { error })?;
            copy_out::start(context, copy, queried).await
        }
        Work::SetConstraints(timing) => {
            if !context.is_in_block {
                notices.push(Notice::Warning(crate::block::needs_block("SET CONSTRAINTS")));
            }
            dml::set_constraints(context, timing).await.map(|()| done("SET CONSTRAINTS"))
        }
    }
}

#[async_trait]
impl Session for Connection {
    async fn parse(&mut self, text: &str) -> Result<Vec<Statement>> {
        let parse = || sql::parse_each(text, Kind::parse);
        let kinds = if text.len() > LONG_TEXT_BYTES { tokio::task::block_in_place(parse) } else { parse() }?;
        let (is_batch, shown) =
            (kinds.len() > 1, Arc::from(&text[..text.floor_char_boundary(SHOWN_TEXT_BYTES)]));
        Ok(kinds.into_iter().map(|kind| kind.into_statement(is_batch, Arc::clone(&shown))).collect())
    }

    async fn describe(&mut self, statement: &Statement, declared: &[Option<SqlType>]) -> Result<Description> {
        self.admit(statement)?;
        let mut parameters = Parameters { types: declared.to_vec(), values: None };
        let columns = match &Parsed::of(statement)?.kind {
            Kind::Work(work) => self.columns_of_work(work, &mut parameters).await?,
            Kind::Session(command) => self.columns_of_command(command, &mut parameters).await?,
            _ => None,
        };
        let parameters = parameters.types.iter().map(|of| of.unwrap_or(SqlType::Text)).collect();
        Ok(Description { parameters, columns })
    }

    async fn execute(&mut self, statement: &Statement, parameters: &[Parameter]) -> Result<Outcome> {
        let is_repeat = std::mem::replace(&mut self.attempt, Attempt::Final) == Attempt::Repeating;
        self.admit(statement)?;
        if !is_repeat {
            self.set_deadline(Deadline::after(self.settings.statement_timeout()));
        }
        let parsed = Parsed::of(statement)?;
        let is_first = self.block.as_mut().is_some_and(|block| block.note_statement(parsed.is_in_batch));
        match &parsed.kind {
            Kind::Work(work) => {
                if is_first && self.status == TransactionStatus::Idle {
                    self.attempt = Attempt::Repeatable;
                }
                self.deadline.bound(self.work(work, &parsed.key_plan, parameters)).await
            }
            Kind::Control(control) => Box::pin(self.control(control)).await.map(done),
            Kind::Session(command) => Box::pin(self.obey(command, &parsed.key_plan, parameters)).await,
            Kind::Other(sql) => Err(unbuilt(sql)),
        }
    }

    async fn arguments(&mut self, execute: &Statement, types: &[SqlType]) -> Result<Vec<Parameter>> {
        self.admit(execute)?;
        let Parsed { kind: Kind::Session(command), is_in_batch, .. } = Parsed::of(execute)? else {
            return Ok(Vec::new());
        };
        self.block()?.is_shared |= is_in_batch;
        if self.attempt != Attempt::Repeating {
            self.attempt = Attempt::Final;
            self.set_deadline(Deadline::after(self.settings.statement_timeout()));
        }
        self.deadline.bound(self.arguments_of(command, types)).await
    }

    fn resume(&mut self) -> Result<()> {
        self.set_deadline(Deadline::after(self.settings.statement_timeout()));
        self.presence.work(&Arc::default(), self.block.as_ref().map(|block| block.began));
        if self.status == TransactionStatus::Failed { Err(in_failed_transaction()) } else { Ok(()) }
    }

    fn rest(&mut self) {
        if let Err(error) = self.settle_settings() {
            self.notices.push(Notice::Warning(error));
        }
        self.presence.rest(match self.status {
            TransactionStatus::Idle => SessionStatus::Idle,
            TransactionStatus::Open => SessionStatus::IdleInTransaction,
            TransactionStatus::Failed => SessionStatus::IdleInFailedTransaction,
        });
    }

    fn mailbox(&self) -> Option<Arc<Mailbox>> {
        self.listener.mailbox.clone()
    }

    fn listing(&self) -> Listing {
        self.state.listing.clone()
    }

    fn schema_name(&self, schema: ObjectId) -> Option<String> {
        self.catalog.get(schema).map(|schema| schema.name().to_owned())
    }

    async fn commit_implicit(&mut self) -> Result<()> {
        if self.status == TransactionStatus::Idle { self.commit().await } else { Ok(()) }
    }

    async fn fail(&mut self) {
        self.attempt = Attempt::Final;
        self.abort().await;
    }

    async fn prepare_retry(&mut self) -> bool {
        if self.attempt != Attempt::Repeatable || !self.state.undo_statement().await {
            return false;
        }
        self.roll_back().await;
        self.notices.clear();
        self.attempt = Attempt::Repeating;
        true
    }

    fn transaction_status(&self) -> TransactionStatus {
        self.status
    }

    fn savepoints(&self) -> Savepoints {
        self.block.as_ref().map(Block::savepoint_counts).unwrap_or_default()
    }

    fn idle_timeout(&self) -> Option<Duration> {
        self.settings.idle_timeout(self.status != TransactionStatus::Idle)
    }

    fn zone(&self) -> Zone {
        self.settings.zone()
    }

    fn take_notices(&mut self) -> Vec<Notice> {
        let mut notices = std::mem::take(&mut self.notices);
        notices.append(&mut self.state.take_notices());
        notices.retain(|notice| {
            self.settings.wants(if matches!(notice, Notice::Notice(_)) { "notice" } else { "warning" })
        });
        notices
    }

    fn take_changed_settings(&mut self) -> Vec<(String, String)> {
        let changed = self.settings.take_changed();
        if let Some((_, application)) = changed.iter().find(|(name, _)| name == "application_name") {
            self.presence.rename(application);
        }
        changed
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.state.stop_calls();
    }
}

pub fn read_only(command: &str) -> SqlError {
    let message = format!("cannot execute {command} in a read-only transaction");
    SqlError::new(SqlState::READ_ONLY_SQL_TRANSACTION, message)
}

pub fn runs_alone(command: &str) -> SqlError {
    SqlError::new(
        SqlState::ACTIVE_SQL_TRANSACTION,
        format!("{command} cannot run inside a transaction block"),
    )
}

pub fn done(tag: &str) -> Outcome {
    Outcome::Done(tag.to_owned())
}

/// A result from each column's name and values.
pub fn text_rows<const N: usize>(columns: [(&str, Vec<&str>); N], tag: &'static str) -> Result<Outcome> {
    let named = columns.iter().map(|(name, _)| ((*name).to_owned(), SqlType::Text)).collect();
    let batch = RecordBatch::try_from_iter(
        columns.map(|(name, values)| (name, Arc::new(StringArray::from(values)) as ArrayRef)),
    )?;
    let batches = futures::stream::iter([Ok(batch)]).boxed();
    Ok(Outcome::Rows(Rows { columns: named, batches, tag: Some(tag.to_owned()) }))
}

/// Names a statement by its leading keywords.
fn unbuilt(sql: &Sql) -> SqlError {
    let text = sql.to_string();
    let words = if ["CREATE", "ALTER", "DROP"].iter().any(|verb| text.starts_with(verb)) { 2 } else { 1 };
    let text = text.replacen(" OR REPLACE", "", 1).replacen(" UNIQUE", "", 1);
    SqlError::unsupported(text.split(' ').take(words).collect::<Vec<_>>().join(" "))
}
