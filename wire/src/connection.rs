//! One logged-in client: the message loop, simple queries, results and notifications.
//!
//! Invariant: every failure takes one road, `Connection::report`, so the session always hears of it
//! and each Query or Sync is answered by exactly one ReadyForQuery.

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use kindred_catalog::codec::Zone;
use kindred_catalog::{Result, SqlError, SqlState};
use pgwire::messages::response::{self, EmptyQueryResponse, NotificationResponse, ReadyForQuery};
use pgwire::messages::startup::ParameterStatus;
use tokio::time::timeout;

use crate::commands::Started;
use crate::inbox::{Body, Inbox, Message};
use crate::interrupt::Interrupt;
use crate::named::Named;
use crate::outbox::Outbox;
use crate::retry::Tries;
use crate::rows::{Cursor, Formats};
use crate::session::{Rows, Savepoints, Session, Statement, TransactionStatus};
use crate::{Flow, Stop};

/// How long a session that is told to end may go on with a commit, or with a client that does not read.
const ENDING_GRACE: Duration = Duration::from_secs(3);

impl Interrupt {
    pub(crate) async fn during<T>(&self, work: impl Future<Output = Flow<T>>) -> Flow<T> {
        let finished = self.unless_raised(work).await;
        finished
            .map_err(|error| if self.is_stopping() { Stop::Fatal(self.ending()) } else { error.into() })?
    }

    /// Runs `work` until it ends, is canceled, or has nobody left to answer.
    pub(crate) async fn watch<T>(&self, inbox: &mut Inbox, work: impl Future<Output = Result<T>>) -> Flow<T> {
        self.during(async {
            tokio::select! {
                biased;
                result = work => Ok(result?),
                () = inbox.hang_up() => Err(Stop::Closed),
            }
        })
        .await
    }
}

pub(crate) struct Connection<'a> {
    /// First, so that open results are dropped before their session.
    pub named: Named,
    pub session: Box<dyn Session>,
    pub inbox: Inbox,
    pub outbox: &'a mut Outbox,
    pub interrupt: Interrupt,
    /// Whether an Execute has already done the work of the Sync that follows it.
    pub is_committed: bool,
    /// The text of the Query or Parse message being answered, which errors point into.
    pub text: Arc<str>,
}

impl<'a> Connection<'a> {
    pub fn new(
        session: Box<dyn Session>,
        inbox: Inbox,
        outbox: &'a mut Outbox,
        interrupt: Interrupt,
    ) -> Self {
        Self {
            named: Named::default(),
            session,
            inbox,
            outbox,
            interrupt,
            is_committed: false,
            text: Arc::default(),
        }
    }

    /// Answers messages until the connection must end, and says why it must.
    pub async fn run(mut self) -> Stop {
        let interrupt = self.interrupt.clone();
        let overdue = async {
            drop(interrupt.unless_stopping(std::future::pending::<()>()).await);
            tokio::time::sleep(ENDING_GRACE).await;
        };
        tokio::select! {
            biased;
            Err(stop) = self.answer_all() => stop,
            () = overdue => Stop::Closed,
        }
    }

    async fn answer_all(&mut self) -> Flow<std::convert::Infallible> {
        self.ready().await?;
        let (mut skips_to_sync, mut tag) = (false, b'S');
        loop {
            let message = self.next_request(ends_with_ready(tag)).await?;
            tag = message.tag;
            match tag {
                b'X' => return Err(Stop::Closed),
                b'S' if skips_to_sync => skips_to_sync = false,
                // What is left of a failed COPY is ignored too.
                b'd' | b'c' | b'f' => continue,
                _ if skips_to_sync => continue,
                _ => match AssertUnwindSafe(self.answer(message)).catch_unwind().await {
                    Ok(Ok(())) => {}
                    Ok(Err(Stop::Error(error))) => skips_to_sync = self.report(error, tag).await?,
                    Ok(Err(stop)) => return Err(stop),
                    Err(panic) => {
                        skips_to_sync =
                            self.report(describe_panic(SqlState::INTERNAL_ERROR, &*panic), tag).await?
                    }
                },
            }
            self.text = Arc::default();
            if ends_with_ready(tag) {
                self.ready().await?;
            } else if self.outbox.is_full() {
                self.outbox.flush().await?;
            }
        }
    }

    async fn next_request(&mut self, is_ready: bool) -> Flow<Message> {
        let was_idle = self.inbox.is_empty();
        let (interrupt, is_outside_block) = (self.interrupt.clone(), self.is_outside_block());
        let limit = is_ready.then(|| self.session.idle_timeout()).flatten();
        let next = interrupt.unless_stopping(self.message_after_notifications(is_ready && is_outside_block));
        let message = match limit {
            Some(limit) => {
                Box::pin(timeout(limit, next)).await.map_err(|_| idle_too_long(is_outside_block)).flatten()
            }
            None => next.await,
        };
        if was_idle {
            // A cancel request that found nothing to stop must not hit the next statement.
            self.interrupt.forget_cancel();
        }
        message.map_err(Stop::Fatal)?
    }

    /// Waits for the client, and meanwhile passes notifications on if it may.
    async fn message_after_notifications(&mut self, may_notify: bool) -> Flow<Message> {
        let Some(mailbox) = self.session.mailbox().filter(|_| may_notify) else {
            return self.inbox.message().await;
        };
        loop {
            tokio::select! {
                biased;
                message = self.inbox.message() => return message,
                () = mailbox.posted() => self.forward_notifications().await?,
            }
            self.outbox.flush().await?;
        }
    }

    async fn forward_notifications(&mut self) -> Flow {
        for sent in self.session.mailbox().map(|mailbox| mailbox.take()).unwrap_or_default() {
            self.outbox.push(&NotificationResponse::new(
                sent.process_id,
                sent.channel.clone(),
                sent.payload.clone(),
            ));
            if self.outbox.is_full() {
                self.outbox.flush().await?;
            }
        }
        Ok(())
    }

    pub fn is_outside_block(&self) -> bool {
        self.session.transaction_status() == TransactionStatus::Idle
    }

    async fn answer(&mut self, message: Message) -> Flow {
        let body = message.body?;
        match message.tag {
            b'Q' => self.simple_query(body).await,
            b'P' => self.parse(body).await,
            b'B' => Ok(self.bind(body)?),
            b'D' => Ok(self.describe(body)?),
            b'E' => self.execute(body).await,
            b'C' => Ok(self.close(body)?),
            b'H' => self.outbox.flush().await,
            b'S' if std::mem::take(&mut self.is_committed) => Ok(()),
            b'S' => Ok(self.commit_implicit().await?),
            _ => Err(SqlError::unsupported("the function call message").into()),
        }
    }

    /// Fails the transaction and tells the client. Returns whether to skip messages until a Sync.
    async fn report(&mut self, mut error: SqlError, tag: u8) -> Flow<bool> {
        if error.state == SqlState::STALE_STATEMENT {
            error = SqlError::conflict("The statement could not be run again on newer rows.");
        }
        // A COMMIT that failed has ended its block, savepoints and all.
        let savepoints =
            if self.is_outside_block() { Savepoints::default() } else { self.session.savepoints() };
        self.named.close_portals_since(savepoints);
        let schema = error.table.as_ref().and_then(|&(schema, _)| self.session.schema_name(schema));
        self.session.fail().await;
        self.interrupt.forget_cancel();
        self.forward_notices();
        self.outbox.statement_error(&error, &self.text, schema);
        if ends_with_ready(tag) {
            return Ok(false);
        }
        self.outbox.flush().await.map(|()| true)
    }

    async fn ready(&mut self) -> Flow {
        self.session.rest();
        self.forward_notices();
        if self.is_outside_block() {
            self.forward_notifications().await?;
        }
        for (name, value) in self.session.take_changed_settings() {
            self.outbox.push(&ParameterStatus::new(name, value));
        }
        self.outbox.push(&ReadyForQuery::new(match self.session.transaction_status() {
            TransactionStatus::Idle => response::TransactionStatus::Idle,
            TransactionStatus::Open => response::TransactionStatus::Transaction,
            TransactionStatus::Failed => response::TransactionStatus::Error,
        }));
        self.inbox.shrink();
        self.outbox.flush().await
    }

    pub fn forward_notices(&mut self) {
        for notice in self.session.take_notices() {
            self.outbox.notice(&notice);
        }
    }

    pub fn complete(&mut self, tag: String) {
        self.forward_notices();
        self.outbox.complete(tag);
    }

    pub async fn commit_implicit(&mut self) -> Result<()> {
        if !self.is_outside_block() {
            return Ok(());
        }
        self.named.close_portals();
        to_its_end(self.session.commit_implicit()).await.map(|()| self.named.note_commit())
    }

    async fn simple_query(&mut self, mut body: Body) -> Flow {
        self.text = body.text()?.into();
        body.end()?;
        self.named.close_unnamed();
        let statements = self.interrupt.watch(&mut self.inbox, self.session.parse(&self.text)).await?;
        if statements.is_empty() {
            self.commit_implicit().await?;
            self.outbox.push(&EmptyQueryResponse::new());
        }
        for (index, statement) in statements.iter().enumerate() {
            let mut tries = Tries::new(self.outbox);
            while let Err(stop) = self.run_whole(statement, index + 1 == statements.len()).await {
                self.retry_after(stop, &mut tries).await?;
            }
            if self.outbox.is_full() {
                self.outbox.flush().await?;
            }
        }
        Ok(())
    }

    async fn run_whole(&mut self, statement: &Statement, is_last: bool) -> Flow {
        let tag = match self.start(statement, &[]).await? {
            Started::Done(tag) => tag,
            Started::Rows(rows) => self.send_whole(rows, Formats::default(), Cursor::new).await?,
            Started::Fetched(rows, is_binary) => {
                self.send_whole(rows, Formats::all(is_binary), Cursor::fetched).await?
            }
        };
        // The last tag waits for the commit, so that a client sees success or an error, never both.
        if is_last {
            self.commit_implicit().await?;
        }
        self.complete(tag);
        Ok(())
    }

    /// Returns the tag.
    async fn send_whole(
        &mut self,
        rows: Rows,
        formats: Formats,
        open: fn(Rows, Formats, Zone) -> Cursor,
    ) -> Flow<String> {
        self.outbox.describe_rows(&rows.columns, &formats);
        let mut cursor = open(rows, formats, self.session.zone());
        self.send_rows(&mut cursor, u64::MAX).await.map(|sent| cursor.tag(sent))
    }

    /// Sends up to `rows_max` rows, and returns how many there were.
    pub async fn send_rows(&mut self, cursor: &mut Cursor, rows_max: u64) -> Flow<u64> {
        let mut sent = 0;
        while sent < rows_max && self.interrupt.watch(&mut self.inbox, cursor.has_rows()).await? {
            sent += self.outbox.push_with(|out| cursor.write(rows_max - sent, out))?;
            if self.outbox.is_full() {
                self.outbox.flush().await?;
            }
        }
        Ok(sent)
    }
}

fn idle_too_long(is_outside_block: bool) -> SqlError {
    let (state, kind) = match is_outside_block {
        true => (SqlState::IDLE_SESSION_TIMEOUT, "idle-session"),
        false => (SqlState::IDLE_IN_TRANSACTION_SESSION_TIMEOUT, "idle-in-transaction"),
    };
    SqlError::new(state, format!("terminating connection due to {kind} timeout"))
}

/// Whether a message is answered with ReadyForQuery: Query, Sync and FunctionCall are.
fn ends_with_ready(tag: u8) -> bool {
    matches!(tag, b'Q' | b'S' | b'F')
}

/// Runs something that may commit. If it panics, nobody knows whether it did.
pub(crate) async fn to_its_end<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let caught = AssertUnwindSafe(work).catch_unwind().await;
    caught.unwrap_or_else(|panic| Err(describe_panic(SqlState::TRANSACTION_RESOLUTION_UNKNOWN, &*panic)))
}

fn describe_panic(state: SqlState, panic: &(dyn Any + Send)) -> SqlError {
    let cause =
        panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref::<&str>().copied());
    SqlError::new(state, format!("internal error: {}", cause.unwrap_or("unknown cause")))
        .hint("This is a bug in Kindred.")
}
