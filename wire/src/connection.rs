//! One logged-in client: the message loop, simple queries, results and COPY.
//!
//! Invariant: every failure takes one road, `Connection::report`, so the session always hears of it
//! and each Query or Sync is answered by exactly one ReadyForQuery.

use std::any::Any;
use std::panic::AssertUnwindSafe;

use futures::FutureExt;
use kindred_catalog::{Result, SqlError, SqlState};
use pgwire::messages::copy::CopyInResponse;
use pgwire::messages::response::{self, EmptyQueryResponse, ReadyForQuery};
use pgwire::messages::startup::ParameterStatus;
use tokio::time::timeout;

use crate::extended::Named;
use crate::inbox::{Body, Inbox, Message};
use crate::interrupt::{Interrupt, shutting_down};
use crate::outbox::Outbox;
use crate::retry::Tries;
use crate::rows::{Cursor, Formats};
use crate::session::{CopySink, Outcome, Parameter, Rows, Savepoints, Session, Statement, TransactionStatus};
use crate::{Flow, Stop, violation};

impl Interrupt {
    async fn during<T>(&self, work: impl Future<Output = Flow<T>>) -> Flow<T> {
        let finished = self.unless_raised(work).await;
        finished
            .map_err(|error| if self.is_stopping() { Stop::Fatal(shutting_down()) } else { error.into() })?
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

/// A statement that has begun to answer.
pub(crate) enum Started {
    Rows(Rows),
    Done(String),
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
}

impl<'a> Connection<'a> {
    pub fn new(
        session: Box<dyn Session>,
        inbox: Inbox,
        outbox: &'a mut Outbox,
        interrupt: Interrupt,
    ) -> Self {
        Self { named: Named::default(), session, inbox, outbox, interrupt, is_committed: false }
    }

    /// Answers messages until the connection must end, and says why it must.
    pub async fn run(mut self) -> Stop {
        let Err(stop) = self.answer_all().await;
        stop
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
            if ends_with_ready(tag) {
                self.ready().await?;
            } else if self.outbox.is_full() {
                self.outbox.flush().await?;
            }
        }
    }

    async fn next_request(&mut self, is_ready: bool) -> Flow<Message> {
        let was_idle = self.inbox.is_empty();
        let next = self.interrupt.unless_stopping(self.inbox.message());
        let message = match is_ready.then(|| self.session.idle_timeout()).flatten() {
            Some(limit) => Box::pin(timeout(limit, next)).await.unwrap_or_else(|_| {
                let message = "terminating connection due to idle-in-transaction timeout";
                Err(SqlError::new(SqlState::IDLE_IN_TRANSACTION_SESSION_TIMEOUT, message))
            }),
            None => next.await,
        };
        if was_idle {
            // A cancel request that found nothing to stop must not hit the next statement.
            self.interrupt.forget_cancel();
        }
        message.map_err(Stop::Fatal)?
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
        let is_in_block = self.session.transaction_status() != TransactionStatus::Idle;
        self.named.close_portals_since(if is_in_block {
            self.session.savepoints()
        } else {
            Savepoints::default()
        });
        self.session.fail().await;
        self.interrupt.forget_cancel();
        self.forward_notices();
        self.outbox.error("ERROR", &error);
        if ends_with_ready(tag) {
            return Ok(false);
        }
        self.outbox.flush().await.map(|()| true)
    }

    async fn ready(&mut self) -> Flow {
        self.forward_notices();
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

    fn forward_notices(&mut self) {
        for notice in self.session.take_notices() {
            self.outbox.notice(&notice);
        }
    }

    pub fn complete(&mut self, tag: String) {
        self.forward_notices();
        self.outbox.complete(tag);
    }

    pub async fn commit_implicit(&mut self) -> Result<()> {
        if self.session.transaction_status() != TransactionStatus::Idle {
            return Ok(());
        }
        self.named.close_portals();
        to_its_end(self.session.commit_implicit()).await
    }

    async fn simple_query(&mut self, mut body: Body) -> Flow {
        let text = body.text()?;
        body.end()?;
        self.named.close_unnamed();
        let statements = self.interrupt.watch(&mut self.inbox, self.session.parse(&text)).await?;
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
            Started::Rows(rows) => {
                self.outbox.describe_rows(&rows.columns, &Formats::default());
                let mut cursor = Cursor::new(rows, Formats::default(), self.session.zone());
                let sent = self.send_rows(&mut cursor, u64::MAX).await?;
                cursor.tag(sent)
            }
        };
        // The last tag waits for the commit, so that a client sees success or an error, never both.
        if is_last {
            self.commit_implicit().await?;
        }
        self.complete(tag);
        Ok(())
    }

    /// Runs a statement up to its first row, or to its end if it has none.
    pub async fn start(&mut self, statement: &Statement, parameters: &[Parameter]) -> Flow<Started> {
        let outcome = if statement.ends_transaction {
            let outcome = to_its_end(self.session.execute(statement, parameters)).await?;
            self.named.close_portals_since(self.session.savepoints());
            outcome
        } else {
            self.interrupt.watch(&mut self.inbox, self.session.execute(statement, parameters)).await?
        };
        self.forward_notices();
        Ok(Started::Done(match outcome {
            Outcome::Rows(rows) => return Ok(Started::Rows(rows)),
            Outcome::Done(tag) => tag,
            Outcome::CopyIn { columns, sink } => format!("COPY {}", self.copy_in(columns, sink).await?),
            Outcome::Deallocate(Some(name)) => {
                self.named.deallocate(&name).map(|()| "DEALLOCATE".to_owned())?
            }
            Outcome::Deallocate(None) => {
                self.named.deallocate_all();
                "DEALLOCATE ALL".to_owned()
            }
            Outcome::DiscardAll => {
                self.named.deallocate_all();
                self.named.close_portals();
                "DISCARD ALL".to_owned()
            }
        }))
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

    async fn copy_in(&mut self, columns: usize, mut sink: Box<dyn CopySink>) -> Flow<u64> {
        self.outbox.push(&CopyInResponse::new(0, columns as i16, vec![0; columns]));
        self.outbox.flush().await?;
        let inbox = &mut self.inbox;
        let receive = async {
            loop {
                let Message { tag, body } = inbox.message().await?;
                match tag {
                    b'd' => sink.write(body?.0).await?,
                    b'c' => return Ok(()),
                    b'f' => {
                        let message = format!("COPY from stdin failed: {}", body?.text()?);
                        return Err(SqlError::new(SqlState::QUERY_CANCELED, message).into());
                    }
                    // Drivers send these after every Execute, before they know that it is a COPY.
                    b'H' | b'S' => {}
                    b'X' => return Err(Stop::Closed),
                    _ => {
                        return Err(Stop::Fatal(violation(format!(
                            "unexpected message type 0x{tag:02X} during COPY from stdin"
                        ))));
                    }
                }
            }
        };
        self.interrupt.during(receive).await?;
        self.interrupt.watch(&mut self.inbox, sink.finish()).await
    }
}

/// Whether a message is answered with ReadyForQuery: Query, Sync and FunctionCall are.
fn ends_with_ready(tag: u8) -> bool {
    matches!(tag, b'Q' | b'S' | b'F')
}

/// Runs something that may commit. If it panics, nobody knows whether it did.
async fn to_its_end<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let caught = AssertUnwindSafe(work).catch_unwind().await;
    caught.unwrap_or_else(|panic| Err(describe_panic(SqlState::TRANSACTION_RESOLUTION_UNKNOWN, &*panic)))
}

fn describe_panic(state: SqlState, panic: &(dyn Any + Send)) -> SqlError {
    let cause =
        panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref::<&str>().copied());
    SqlError::new(state, format!("internal error: {}", cause.unwrap_or("unknown cause")))
        .hint("This is a bug in Kindred.")
}
