//! One client's session: its transaction, and what each kind of statement does in it.
//!
//! Invariant: a failed transaction is dropped at once, which frees its locks. Only the status
//! remains, until the client ends the block.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use async_trait::async_trait;
use datafusion::common::ScalarValue;
use datafusion::sql::sqlparser::ast::{DiscardObject, ObjectType, Statement as Sql};
use datafusion::sql::sqlparser::parser::Parser;
use futures::StreamExt;
use kindred_catalog::codec::Zone;
use kindred_catalog::{Result, SqlError, SqlState, SqlType};
use kindred_cluster::{ClientId, Transaction};
use kindred_planner::semantics::to_sql_error;
use kindred_planner::sql::{self, Parameters, identifier};
use kindred_wire::{
    Description, Notice, Outcome, Parameter, Rows, Session, Startup, Statement, TransactionStatus,
};

use crate::context::Context;
use crate::copy::CopyFrom;
use crate::deadline::Deadline;
use crate::explain::{self, Explain};
use crate::settings::Settings;
use crate::writes::{self, BoundInsert};
use crate::{Engine, copy_in, set};

/// Parsing a longer text would hold up the other connections of its thread.
const LONG_TEXT_BYTES: usize = 64 << 10;

enum Parsed {
    Sql(Box<Sql>),
    Copy(Box<CopyFrom>),
}

fn read_statement(parser: &mut Parser<'_>) -> Result<Statement> {
    if let Some(copy) = CopyFrom::parse(parser)? {
        return Ok(Statement { ends_transaction: false, parsed: Arc::new(Parsed::Copy(Box::new(copy))) });
    }
    let sql = parser.parse_statement().map_err(sql::parse_error)?;
    let ends_transaction = matches!(sql, Sql::Commit { .. } | Sql::Rollback { .. });
    Ok(Statement { ends_transaction, parsed: Arc::new(Parsed::Sql(Box::new(sql))) })
}

pub struct Connection {
    engine: Arc<Engine>,
    client: ClientId,
    user: String,
    settings: Settings,
    status: TransactionStatus,
    /// With the time that it began, in microseconds since 1970.
    transaction: Option<(Transaction, i64)>,
    notices: Vec<Notice>,
}

impl Connection {
    pub fn new(engine: Arc<Engine>, startup: Startup) -> Result<Self> {
        let settings = Settings::new(&startup.settings)?;
        let status = TransactionStatus::Idle;
        Ok(Self { engine, client: ClientId::fresh(), user: startup.user, settings, status, transaction: None, notices: Vec::new() })
    }

    /// Checks that the statement may run now, and starts a transaction if there is none.
    fn admit<'a>(&mut self, statement: &'a Statement) -> Result<&'a Parsed> {
        if self.status == TransactionStatus::Failed && !statement.ends_transaction {
            let message = "current transaction is aborted, commands ignored until end of transaction block";
            return Err(SqlError::new(SqlState::IN_FAILED_SQL_TRANSACTION, message));
        }
        if self.transaction.is_none() {
            let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as i64;
            self.transaction = Some((self.engine.cluster.begin(self.client), now));
            self.settings.begin();
        }
        statement
            .parsed
            .downcast_ref()
            .ok_or_else(|| SqlError::internal("the statement is not this session's"))
    }

    /// Takes the statement's snapshot.
    async fn start(&mut self) -> Result<(Context<'_>, &mut Vec<Notice>)> {
        let (transaction, now) =
            self.transaction.as_mut().ok_or_else(|| SqlError::internal("no transaction is open"))?;
        let statement = transaction.statement().await?;
        let context = Context {
            engine: &self.engine,
            statement,
            settings: &self.settings,
            user: &self.user,
            now: *now,
        };
        Ok((context, &mut self.notices))
    }

    async fn run(&mut self, sql: &Sql, mut parameters: Parameters, deadline: Deadline) -> Result<Outcome> {
        if let Some(explain) = Explain::of(sql)? {
            let lines = explain.lines(&self.start().await?.0, &mut parameters).await?;
            return text_rows(explain::COLUMN, lines, "EXPLAIN");
        }
        let tag = match sql {
            Sql::Query(query) => {
                let (context, ..) = self.start().await?;
                let bound = context.bind(query, &mut parameters, None)?;
                let batches = deadline.bound_stream(context.run(&bound).await?);
                return Ok(Outcome::Rows(Rows { columns: bound.columns, batches, tag: None }));
            }
            Sql::Insert(insert) => {
                let (context, _) = self.start_writing("INSERT").await?;
                BoundInsert::new(&context, insert, &mut parameters)?.run(&context).await?
            }
            Sql::CreateTable(create) => {
                let (mut context, notices) = self.start_writing("CREATE TABLE").await?;
                writes::create_table(&mut context, create, &mut parameters, notices).await?
            }
            Sql::Drop { object_type: ObjectType::Table, if_exists, names, .. } => {
                let (mut context, notices) = self.start_writing("DROP TABLE").await?;
                writes::drop_tables(&mut context, names, *if_exists, notices).await?
            }
            _ => return self.run_on_session(sql),
        };
        Ok(Outcome::Done(tag))
    }

    async fn start_writing(
        &mut self,
        command: &str,
    ) -> Result<(Context<'_>, &mut Vec<Notice>)> {
        if self.settings.is_read_only() {
            let message = format!("cannot execute {command} in a read-only transaction");
            return Err(SqlError::new(SqlState::READ_ONLY_SQL_TRANSACTION, message));
        }
        self.start().await
    }

    /// Statements that read no table.
    fn run_on_session(&mut self, sql: &Sql) -> Result<Outcome> {
        let tag = match sql {
            Sql::StartTransaction { modes, begin, modifier: None, statements, .. }
                if statements.is_empty() =>
            {
                set::set_modes(&mut self.settings, modes)?;
                if std::mem::replace(&mut self.status, TransactionStatus::Open) == TransactionStatus::Open {
                    self.warn(SqlState::ACTIVE_SQL_TRANSACTION, "there is already a transaction in progress");
                }
                if *begin { "BEGIN" } else { "START TRANSACTION" }
            }
            Sql::Set(assignment) => set::set(&mut self.settings, assignment).map(|()| "SET")?,
            Sql::Reset(statement) => set::reset(&mut self.settings, &statement.reset).map(|()| "RESET")?,
            Sql::ShowVariable { variable } => {
                let name = set::shown(variable)?;
                let (name, value) = self.settings.show(&name)?;
                return text_rows(name, vec![value.to_owned()], "SHOW");
            }
            Sql::Deallocate { name, .. } => {
                let is_all = name.quote_style.is_none() && identifier(name) == "all";
                return Ok(Outcome::Deallocate((!is_all).then(|| identifier(name))));
            }
            Sql::Discard { object_type: DiscardObject::ALL } if self.status == TransactionStatus::Open => {
                let message = "DISCARD ALL cannot run inside a transaction block";
                return Err(SqlError::new(SqlState::ACTIVE_SQL_TRANSACTION, message));
            }
            Sql::Discard { object_type: DiscardObject::ALL } => {
                self.settings.reset_all();
                return Ok(Outcome::DiscardAll);
            }
            // Neither can change an answer, and tables need neither.
            Sql::Analyze(_) => "ANALYZE",
            Sql::Vacuum(_) => "VACUUM",
            _ => return Err(unbuilt(sql)),
        };
        Ok(Outcome::Done(tag.to_owned()))
    }

    async fn end_block(&mut self, sql: &Sql) -> Result<Outcome> {
        let commits = match sql {
            Sql::Commit { chain: false, .. } => self.status != TransactionStatus::Failed,
            Sql::Rollback { chain: false, savepoint: None } => false,
            Sql::Rollback { savepoint: Some(_), .. } => {
                return Err(SqlError::unsupported("ROLLBACK TO SAVEPOINT"));
            }
            _ => return Err(SqlError::unsupported("AND CHAIN")),
        };
        if std::mem::replace(&mut self.status, TransactionStatus::Idle) == TransactionStatus::Idle {
            self.warn(SqlState::NO_ACTIVE_SQL_TRANSACTION, "there is no transaction in progress");
        }
        if commits {
            self.commit_implicit().await?
        } else {
            self.fail().await
        }
        Ok(Outcome::Done(if commits { "COMMIT" } else { "ROLLBACK" }.to_owned()))
    }

    fn warn(&mut self, state: SqlState, message: &str) {
        self.notices.push(Notice::Warning(SqlError::new(state, message)));
    }
}

#[async_trait]
impl Session for Connection {
    async fn parse(&mut self, text: &str) -> Result<Vec<Statement>> {
        let parse = || sql::parse_each(text, read_statement);
        if text.len() > LONG_TEXT_BYTES { tokio::task::block_in_place(parse) } else { parse() }
    }

    async fn describe(&mut self, statement: &Statement, declared: &[Option<SqlType>]) -> Result<Description> {
        let Parsed::Sql(sql) = self.admit(statement)? else { return Ok(Description::default()) };
        let sql = sql.as_ref();
        let mut parameters = Parameters { types: declared.to_vec(), values: None };
        let explain = Explain::of(sql)?;
        let query = match sql {
            Sql::Query(query) => Some(query.as_ref()),
            Sql::CreateTable(create) => create.query.as_deref(),
            _ => explain.as_ref().map(|explain| explain.query),
        };
        let selected = match query {
            Some(query) => Some(self.start().await?.0.bind(query, &mut parameters, None)?.columns),
            None => None,
        };
        let text_column = |name: &str| Some(vec![(name.to_owned(), SqlType::Text)]);
        let columns = match sql {
            Sql::Query(_) => selected,
            Sql::Explain { .. } => text_column(explain::COLUMN),
            Sql::ShowVariable { variable } => text_column(self.settings.show(&set::shown(variable)?)?.0),
            Sql::Insert(insert) => {
                BoundInsert::new(&self.start().await?.0, insert, &mut parameters).map(|_| None)?
            }
            _ => None,
        };
        Ok(Description {
            parameters: parameters.types.iter().map(|of| of.unwrap_or(SqlType::Text)).collect(),
            columns,
        })
    }

    async fn execute(&mut self, statement: &Statement, parameters: &[Parameter]) -> Result<Outcome> {
        let deadline = Deadline::after(self.settings.statement_timeout());
        let sql = match self.admit(statement)? {
            Parsed::Sql(sql) => sql,
            Parsed::Copy(copy) => {
                let (context, _) = deadline.bound(self.start_writing("COPY FROM")).await?;
                return deadline.bound(copy_in::start(&context, copy, deadline)).await;
            }
        };
        if statement.ends_transaction {
            return self.end_block(sql).await;
        }
        let values = parameters.iter().map(|parameter| ScalarValue::try_from_array(&parameter.value, 0));
        let parameters = Parameters {
            types: parameters.iter().map(|parameter| Some(parameter.sql_type)).collect(),
            values: Some(values.collect::<Result<_, _>>().map_err(to_sql_error)?),
        };
        deadline.bound(self.run(sql, parameters, deadline)).await
    }

    async fn commit_implicit(&mut self) -> Result<()> {
        if self.status == TransactionStatus::Idle
            && let Some((transaction, _)) = self.transaction.take()
        {
            transaction.commit().await?;
            self.settings.commit();
        }
        Ok(())
    }

    async fn fail(&mut self) {
        self.transaction = None;
        self.settings.roll_back();
        if self.status == TransactionStatus::Open {
            self.status = TransactionStatus::Failed;
        }
    }

    fn transaction_status(&self) -> TransactionStatus {
        self.status
    }

    fn zone(&self) -> Zone {
        self.settings.zone()
    }

    fn take_notices(&mut self) -> Vec<Notice> {
        let mut notices = std::mem::take(&mut self.notices);
        notices.retain(|notice| {
            self.settings.wants(if matches!(notice, Notice::Notice(_)) { "notice" } else { "warning" })
        });
        notices
    }

    fn take_changed_settings(&mut self) -> Vec<(String, String)> {
        self.settings.take_changed()
    }
}

fn text_rows(column: &str, values: Vec<String>, tag: &'static str) -> Result<Outcome> {
    let batch = RecordBatch::try_from_iter([(column, Arc::new(StringArray::from(values)) as ArrayRef)])?;
    let batches = futures::stream::iter([Ok(batch)]).boxed();
    Ok(Outcome::Rows(Rows { columns: vec![(column.to_owned(), SqlType::Text)], batches, tag: Some(tag) }))
}

/// Names a statement by its leading keywords.
fn unbuilt(sql: &Sql) -> SqlError {
    let text = sql.to_string();
    let words = if ["CREATE", "ALTER", "DROP"].iter().any(|verb| text.starts_with(verb)) { 2 } else { 1 };
    let text = text.replacen(" OR REPLACE", "", 1).replacen(" UNIQUE", "", 1);
    SqlError::unsupported(text.split(' ').take(words).collect::<Vec<_>>().join(" "))
}
