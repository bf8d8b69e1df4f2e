//! What the protocol asks of a database. The wire owns messages, prepared statements, portals and
//! the encoding of values; a `Session` owns SQL, settings and transactions.
//!
//! Invariants:
//! - Every error, whoever raised it, is followed by `Session::fail` or a retry. The streams and
//!   sinks that it spoils are dropped first.
//! - Every simple query and every Sync that saw no error ends with `Session::commit_implicit`.
//! - A cancel request, a hang-up or a shutdown drops the running future, stream or sink, so dropping
//!   one must stop its work. `commit_implicit`, `fail` and statements that `end_transaction` are
//!   never interrupted, so that a client is not told "canceled" about something that committed.
//! - Dropping a session rolls back whatever it has not committed.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{ArrayRef, RecordBatch};
use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use kindred_catalog::codec::Zone;
use kindred_catalog::{ObjectId, Result, SqlError, SqlState, SqlType};

use crate::{CopyData, CopyLayout, CursorOptions, Direction, Interrupt, Listing, Mailbox};

#[async_trait]
pub trait Backend: Send + Sync + 'static {
    /// The user's verifier, as `scram_verifier` makes it, or `None` if there is no such user.
    async fn verifier(&self, user: &str) -> Result<Option<String>>;

    /// Opens a session for a user who has proved the password. An error ends the connection.
    async fn open(self: Arc<Self>, startup: Startup) -> Result<Box<dyn Session>>;

    /// A number that no other session has.
    fn next_process_id(&self) -> i32 {
        rand::random_range(1..=i32::MAX)
    }

    /// Takes a cancel request that names none of this server's sessions.
    async fn cancel_elsewhere(&self, _process_id: i32, _secret: i32) {}
}

/// What a client asked for when it connected.
#[derive(Clone, Debug)]
pub struct Startup {
    pub user: String,
    pub client: std::net::SocketAddr,
    /// The user's name, if the client named no database.
    pub database: String,
    /// Settings to apply in order, with names in lower case: those of `options` (`-c name=value`),
    /// then the other startup parameters, such as `timezone` and `application_name`.
    pub settings: Vec<(String, String)>,
    /// The number that the client is given for its cancel requests.
    pub process_id: i32,
    /// For waits that dropping a future cannot stop.
    pub interrupt: Interrupt,
}

#[async_trait]
pub trait Session: Send {
    /// Splits and parses a query text, which may hold no statement at all.
    async fn parse(&mut self, text: &str) -> Result<Vec<Statement>>;

    /// Types a statement without running it. `declared` holds the parameter types that the client
    /// named, and may be shorter than the statement's list. It is called once for each Parse message.
    async fn describe(&mut self, statement: &Statement, declared: &[Option<SqlType>]) -> Result<Description>;

    /// Runs a statement in the open transaction, starting an implicit one if there is none.
    async fn execute(&mut self, statement: &Statement, parameters: &[Parameter]) -> Result<Outcome>;

    /// Computes the arguments of an EXECUTE. The statement that it names is executed next.
    async fn arguments(&mut self, _execute: &Statement, _types: &[SqlType]) -> Result<Vec<Parameter>> {
        Err(SqlError::unsupported("EXECUTE"))
    }

    /// Called before more rows of an earlier result are sent, which counts as a statement.
    fn resume(&mut self) -> Result<()> {
        if self.transaction_status() == TransactionStatus::Failed {
            Err(in_failed_transaction())
        } else {
            Ok(())
        }
    }

    /// Called before every ReadyForQuery.
    fn rest(&mut self) {}

    /// Commits the implicit transaction, if there is one. Inside BEGIN it does nothing.
    async fn commit_implicit(&mut self) -> Result<()>;

    /// Rolls back the implicit transaction, or marks an explicit one as failed.
    async fn fail(&mut self);

    /// Called after a conflict in `execute`, in its rows, or in the `commit_implicit` that directly
    /// followed. If the statement was all that its implicit transaction did, rolls that back and returns
    /// true, and the statement is run again.
    async fn prepare_retry(&mut self) -> bool {
        false
    }

    fn transaction_status(&self) -> TransactionStatus;

    fn savepoints(&self) -> Savepoints {
        Savepoints::default()
    }

    /// How long the client may now stay silent before its connection is ended.
    fn idle_timeout(&self) -> Option<Duration> {
        None
    }

    /// Where its notifications arrive, if it has ever listened.
    fn mailbox(&self) -> Option<Arc<Mailbox>> {
        None
    }

    /// Where the wire is to list its named statements and cursors.
    fn listing(&self) -> Listing {
        Listing::default()
    }

    /// The name of a schema that the last statement's error is about.
    fn schema_name(&self, _schema: ObjectId) -> Option<String> {
        None
    }

    /// The zone in which `TIMESTAMPTZ` parameters are read and results are written.
    fn zone(&self) -> Zone;

    /// Notices raised since the last call. They are sent before the statement's tag or error.
    fn take_notices(&mut self) -> Vec<Notice>;

    /// Settings to report (`server_version`, `TimeZone`, ...) that changed since the last call: all
    /// of them on the first. It is called before every ReadyForQuery.
    fn take_changed_settings(&mut self) -> Vec<(String, String)>;
}

/// A parsed statement. Only the session that made it looks inside.
#[derive(Clone)]
pub struct Statement {
    pub parsed: Arc<dyn Any + Send + Sync>,
    /// Whether it is a COMMIT or any ROLLBACK, which run to their end and close portals.
    pub ends_transaction: bool,
    pub rows_of: Option<RowsOf>,
    /// The query that it came in, which may be cut short.
    pub text: Arc<str>,
}

/// What an EXECUTE or a FETCH names. The wire holds that, and so knows the columns.
#[derive(Clone)]
pub enum RowsOf {
    Statement(String),
    Cursor(String),
}

#[derive(Clone, Debug, Default)]
pub struct Description {
    pub parameters: Vec<SqlType>,
    /// The name and type of each result column, or `None` if the statement returns no rows.
    pub columns: Option<Vec<(String, SqlType)>>,
}

/// The value of a `$n`. Its type is the one that `describe` gave, without any modifier.
#[derive(Clone, Debug)]
pub struct Parameter {
    pub sql_type: SqlType,
    /// One row of `sql_type.arrow()`, which may be NULL.
    pub value: ArrayRef,
}

pub enum Outcome {
    Rows(Rows),
    /// A whole command tag, such as `INSERT 0 3` or `CREATE TABLE`.
    Done(String),
    CopyIn(CopyLayout, Box<dyn CopySink>),
    CopyOut(CopyLayout, BoxStream<'static, Result<CopyData>>),
    Command(Box<Command>),
}

/// The wire holds prepared statements and cursors, so it does what these ask. No name means all.
pub enum Command {
    Prepare {
        name: String,
        statement: Statement,
        declared: Vec<Option<SqlType>>,
    },
    Deallocate(Option<String>),
    Declare {
        name: String,
        options: CursorOptions,
        rows: Rows,
    },
    Fetch(String, Direction),
    Move(String, Direction),
    Close(Option<String>),
    /// The session has reset itself.
    DiscardAll,
}

impl From<Command> for Outcome {
    fn from(command: Command) -> Self {
        Self::Command(Box::new(command))
    }
}

pub struct Rows {
    pub columns: Vec<(String, SqlType)>,
    /// Polled only as fast as the client reads. Each column has its type's `SqlType::arrow()`.
    pub batches: BoxStream<'static, Result<RecordBatch>>,
    /// A tag such as `SHOW` or `EXPLAIN`; `None` gives `SELECT` and the number of rows.
    pub tag: Option<String>,
}

/// Takes the bytes of a COPY, cut anywhere. Dropping it aborts the COPY.
#[async_trait]
pub trait CopySink: Send {
    async fn write(&mut self, data: Bytes) -> Result<()>;

    /// Ends the data and returns the number of rows loaded.
    async fn finish(self: Box<Self>) -> Result<u64>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionStatus {
    /// Outside BEGIN.
    Idle,
    Open,
    Failed,
}

pub fn in_failed_transaction() -> SqlError {
    let message = "current transaction is aborted, commands ignored until end of transaction block";
    SqlError::new(SqlState::IN_FAILED_SQL_TRANSACTION, message)
}

/// A transaction's savepoints are numbered from 1. A portal outlasts a return to any that came after it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Savepoints {
    pub made: u64,
    /// 0 if there is none.
    pub innermost: u64,
}

#[derive(Clone, Debug)]
pub enum Notice {
    Notice(SqlError),
    Warning(SqlError),
}
