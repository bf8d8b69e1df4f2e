//! Starts a statement, and carries out the SQL commands that act on prepared statements and cursors.

use futures::TryStreamExt;
use kindred_catalog::SqlError;

use crate::connection::{Connection, to_its_end};
use crate::cursors::{CursorOptions, Direction, Source};
use crate::extended::check_unchanged;
use crate::listing::EntryKind;
use crate::named::{Declared, no_portal};
use crate::session::{Command, Outcome, Parameter, Rows, RowsOf, Statement};
use crate::{Flow, Stop};

/// A statement that has begun to answer.
pub(crate) enum Started {
    Rows(Rows),
    /// With whether its cursor is binary.
    Fetched(Rows, bool),
    Done(String),
}

impl Connection<'_> {
    /// Runs a statement up to its first row, or to its end if it has none.
    pub async fn start(&mut self, statement: &Statement, parameters: &[Parameter]) -> Flow<Started> {
        let outcome = if statement.ends_transaction {
            let outcome = to_its_end(self.session.execute(statement, parameters)).await?;
            match &outcome {
                Outcome::Done(tag) if tag == "COMMIT" => self.named.note_commit(),
                _ => self.named.close_portals_since(self.session.savepoints()),
            }
            outcome
        } else if let Some(RowsOf::Statement(name)) = &statement.rows_of {
            Box::pin(self.execute_prepared(statement, name)).await?
        } else {
            self.interrupt.watch(&mut self.inbox, self.session.execute(statement, parameters)).await?
        };
        self.forward_notices();
        Ok(Started::Done(match outcome {
            Outcome::Rows(rows) => return Ok(Started::Rows(rows)),
            Outcome::Done(tag) => tag,
            Outcome::CopyIn(layout, sink) => format!("COPY {}", Box::pin(self.copy_in(layout, sink)).await?),
            Outcome::CopyOut(layout, data) => {
                format!("COPY {}", Box::pin(self.copy_out(layout, data)).await?)
            }
            Outcome::Command(command) => return Box::pin(self.carry_out(*command, statement)).await,
        }))
    }

    async fn execute_prepared(&mut self, execute: &Statement, name: &str) -> Flow<Outcome> {
        let prepared = self.named.statement(name)?.clone();
        let statement =
            prepared.statement.as_ref().filter(|inner| !inner.ends_transaction && inner.rows_of.is_none());
        let statement = statement.ok_or_else(|| SqlError::unsupported("EXECUTE of such a statement"))?;
        let arguments = self.session.arguments(execute, &prepared.description.parameters);
        let arguments = self.interrupt.watch(&mut self.inbox, arguments).await?;
        match self.interrupt.watch(&mut self.inbox, self.session.execute(statement, &arguments)).await {
            Ok(Outcome::Rows(rows)) => {
                check_unchanged(prepared.description.columns.as_deref(), &rows.columns)?;
                Ok(Outcome::Rows(rows))
            }
            // Its place is in another text.
            Err(Stop::Error(error)) => Err(error.without_place().into()),
            other => other,
        }
    }

    async fn carry_out(&mut self, command: Command, asker: &Statement) -> Flow<Started> {
        let tag = match command {
            Command::Prepare { name, statement, declared } => {
                self.named.make_room_for_statement(&name)?;
                self.prepare(name, Some(statement), &declared, Some(asker)).await.map(|()| "PREPARE")?
            }
            Command::Deallocate(Some(name)) => self.named.deallocate(&name).map(|()| "DEALLOCATE")?,
            Command::Deallocate(None) => {
                self.named.deallocate_all();
                "DEALLOCATE ALL"
            }
            Command::Declare { name, options, rows } => {
                self.declare(name, options, rows, asker).await.map(|()| "DECLARE CURSOR")?
            }
            Command::Fetch(name, direction) => {
                let (rows, is_binary) = self.fetch(&name, direction).await?;
                return Ok(Started::Fetched(rows, is_binary));
            }
            Command::Move(name, direction) => {
                return Ok(Started::Done(format!("MOVE {}", self.skip(&name, direction).await?)));
            }
            Command::Close(Some(name)) if self.named.close(&name) => "CLOSE CURSOR",
            Command::Close(Some(name)) => return Err(no_portal("cursor", &name).into()),
            Command::Close(None) => {
                self.named.close_all();
                "CLOSE CURSOR ALL"
            }
            Command::DiscardAll => {
                self.named.deallocate_all();
                self.named.close_all();
                "DISCARD ALL"
            }
        };
        Ok(Started::Done(tag.to_owned()))
    }

    async fn declare(&mut self, name: String, options: CursorOptions, rows: Rows, asker: &Statement) -> Flow {
        self.named.make_room_for_portal(&name)?;
        let kept_bytes = self.named.cursors.values().map(|cursor| cursor.source.kept_bytes()).sum();
        let source =
            self.interrupt.watch(&mut self.inbox, Source::open(rows.batches, options, kept_bytes)).await?;
        let cursor = Declared {
            columns: rows.columns,
            options,
            source,
            savepoints_made: Some(self.session.savepoints().made),
            _listed: self.session.listing().add(&name, asker.text.clone(), EntryKind::Cursor(options)),
        };
        self.named.cursors.insert(name, cursor);
        Ok(())
    }

    /// The rows, and whether the cursor is binary.
    pub async fn fetch(&mut self, name: &str, direction: Direction) -> Flow<(Rows, bool)> {
        let cursor = self.named.cursor(name)?;
        let batches = cursor.source.fetch(name, direction).await?;
        Ok((Rows { columns: cursor.columns.clone(), batches, tag: None }, cursor.options.is_binary))
    }

    async fn skip(&mut self, name: &str, direction: Direction) -> Flow<usize> {
        if let Direction::Rows(0) | Direction::Relative(0) = direction {
            return Ok(self.named.cursor(name)?.source.is_on_row().await.into());
        }
        let (mut batches, mut rows) = (self.fetch(name, direction).await?.0.batches, 0);
        while let Some(batch) = self.interrupt.watch(&mut self.inbox, batches.try_next()).await? {
            rows += batch.num_rows();
            tokio::task::consume_budget().await;
        }
        Ok(rows)
    }
}
