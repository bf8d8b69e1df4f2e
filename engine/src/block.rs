//! A session's transaction: how it begins, fails and ends, and its savepoints.
//!
//! Invariant: an error takes back at once all that it spoils, so that those locks go. That is the work
//! since the innermost savepoint, or without one the whole transaction, of which only the status remains.

use std::time::Duration;

use kindred_catalog::{Result, SqlError, SqlState};
use kindred_cluster::Transaction;
use kindred_wire::TransactionStatus::{Failed, Idle, Open};
use kindred_wire::{Notice, Savepoints, Statement, in_failed_transaction};

use crate::control::{Control, Mode};
use crate::deadline::TransactionTimer;
use crate::dml::Deferred;
use crate::session::{Connection, Step};
use crate::settings::{SavedSettings, Settings};

const SAVEPOINTS_MAX: usize = 100_000;

pub struct Block {
    pub transaction: Transaction,
    /// In microseconds since 1970.
    pub began: i64,
    /// Whether several statements share it, which makes it a block even without BEGIN.
    pub is_shared: bool,
    has_statements: bool,
    pub has_snapshot: bool,
    /// What `transaction` was last told.
    lock_timeout: Option<Duration>,
    savepoints: Vec<Savepoint>,
    savepoints_made: u64,
    timer: TransactionTimer,
}

struct Savepoint {
    name: String,
    number: u64,
    writes: kindred_cluster::Savepoint,
    settings: SavedSettings,
    deferred: Deferred,
    advisory_locks: usize,
    listening_changes: usize,
}

impl Block {
    /// Says whether the statement is the first.
    pub fn note_statement(&mut self, is_in_batch: bool) -> bool {
        self.is_shared |= is_in_batch || self.has_statements;
        !std::mem::replace(&mut self.has_statements, true)
    }

    pub fn savepoint_counts(&self) -> Savepoints {
        Savepoints {
            made: self.savepoints_made,
            innermost: self.savepoints.last().map_or(0, |last| last.number),
        }
    }

    pub async fn statement(&mut self, settings: &Settings) -> Result<kindred_cluster::Statement> {
        if !std::mem::replace(&mut self.has_snapshot, true) {
            self.transaction.set_isolation(settings.modes.isolation());
        }
        if self.lock_timeout != settings.lock_timeout() {
            self.lock_timeout = settings.lock_timeout();
            self.transaction.set_lock_timeout(self.lock_timeout);
        }
        self.transaction.statement().await
    }
}

impl Connection {
    /// Checks that the statement may run now, and starts a transaction if there is none.
    pub fn admit(&mut self, statement: &Statement) -> Result<()> {
        if self.status == Failed && !statement.ends_transaction {
            return Err(in_failed_transaction());
        }
        self.begin();
        self.presence.work(&statement.text, self.block.as_ref().map(|block| block.began));
        self.settle_settings()
    }

    /// Takes up what `set_config` did, and any new limit on the transaction's time.
    pub fn settle_settings(&mut self) -> Result<()> {
        self.state.take_configured().map(|changes| changes.repeat_on(&mut self.settings)).transpose()?;
        if let Some(block) = &mut self.block {
            block.timer.follow(self.settings.transaction_timeout(), &self.state.interrupt);
        }
        Ok(())
    }

    fn begin(&mut self) {
        self.block.get_or_insert_with(|| Block {
            transaction: self.engine.cluster.begin(self.state.client),
            began: crate::activity::now(),
            is_shared: false,
            has_statements: false,
            has_snapshot: false,
            lock_timeout: None,
            savepoints: Vec::new(),
            savepoints_made: 0,
            timer: TransactionTimer::default(),
        });
    }

    pub fn block(&mut self) -> Result<&mut Block> {
        self.block.as_mut().ok_or_else(|| SqlError::internal("no transaction is open"))
    }

    pub fn is_in_block(&self) -> bool {
        self.status != Idle || self.block.as_ref().is_some_and(|block| block.is_shared)
    }

    /// Returns the command's tag.
    pub async fn control(&mut self, control: &Control) -> Result<&'static str> {
        match control {
            Control::Begin { tag, modes } => {
                if std::mem::replace(&mut self.status, Open) == Open {
                    self.warn(SqlState::ACTIVE_SQL_TRANSACTION, "there is already a transaction in progress");
                }
                self.set_modes("", modes).map(|()| *tag)
            }
            Control::SetTransaction(modes) => {
                self.warn_outside_block("SET TRANSACTION");
                self.set_modes("", modes).map(|()| "SET")
            }
            Control::SetDefaults(modes) => self.set_modes("default_", modes).map(|()| "SET"),
            Control::Commit { chains } => self.end(true, *chains).await,
            Control::RollBack { chains } => self.end(false, *chains).await,
            Control::Savepoint(name) => self.add_savepoint(name).await.map(|()| "SAVEPOINT"),
            Control::Release(name) => {
                let position = self.find_savepoint("RELEASE SAVEPOINT", name)?;
                let released = self.block()?.savepoints.drain(position..).next();
                self.settings.modes =
                    released.map_or(self.settings.modes, |savepoint| savepoint.settings.modes);
                Ok("RELEASE")
            }
            Control::RollBackTo(name) => {
                let position = self.find_savepoint("ROLLBACK TO SAVEPOINT", name)?;
                self.block()?.savepoints.truncate(position + 1);
                self.return_to_savepoint().await?;
                self.status = Open;
                Ok("ROLLBACK")
            }
        }
    }

    fn set_modes(&mut self, prefix: &str, modes: &[Mode]) -> Result<()> {
        modes.iter().try_for_each(|(name, value)| {
            self.change_settings(|settings| settings.set(&format!("{prefix}{name}"), Some(value), false))
        })
    }

    /// Fails if `change` gives the transaction a mode that it is too late for.
    pub fn change_settings(&mut self, change: impl FnOnce(&mut Settings) -> Result<()>) -> Result<()> {
        let before = self.settings.modes;
        change(&mut self.settings)?;
        let (after, block) = (self.settings.modes, self.block()?);
        let when = match (block.has_snapshot, block.savepoints.is_empty()) {
            (_, false) => "must not be called in a subtransaction",
            (true, true) => "must be called before any query",
            (false, true) => return Ok(()),
        };
        after.check_late_change(before, when)
    }

    async fn end(&mut self, is_commit: bool, chains: bool) -> Result<&'static str> {
        if self.status == Idle && chains {
            return Err(needs_block(if is_commit { "COMMIT AND CHAIN" } else { "ROLLBACK AND CHAIN" }));
        }
        // From here on the block is over, whatever fails.
        let (status, modes) = (std::mem::replace(&mut self.status, Idle), self.settings.modes);
        if status == Idle {
            self.warn(SqlState::NO_ACTIVE_SQL_TRANSACTION, "there is no transaction in progress");
        }
        let commits = is_commit && status != Failed;
        if commits {
            self.commit().await?;
        } else {
            self.roll_back().await;
        }
        if chains {
            self.begin();
            (self.status, self.settings.modes) = (Open, modes);
        }
        Ok(if commits { "COMMIT" } else { "ROLLBACK" })
    }

    /// After an error, call `roll_back`.
    pub async fn commit(&mut self) -> Result<()> {
        if self.block.is_none() {
            return Ok(());
        }
        self.state.end_calls().await;
        self.settle_settings()?;
        if self.temporary.acts_on_commit() || !self.deferred.lock().is_empty() {
            // As in PostgreSQL, these can be canceled, but have no statement timeout.
            let (interrupt, deadline) = (self.state.interrupt.clone(), self.deadline);
            self.set_deadline(Default::default());
            let checked = Box::pin(interrupt.guard(self.redoing(Step::BeforeCommit))).await;
            self.set_deadline(deadline);
            checked?;
        }
        self.state.check_locks().await?;
        self.listener.before_commit();
        if let Some(block) = self.block.take() {
            drop(block.timer);
            block.transaction.commit().await?;
        }
        self.listener.commit();
        self.settings.commit();
        self.clear().await;
        Ok(())
    }

    pub async fn roll_back(&mut self) {
        self.state.end_calls().await;
        if let Some(block) = self.block.take() {
            block.transaction.roll_back().await;
        }
        self.state.take_configured();
        self.listener.roll_back();
        self.settings.roll_back();
        self.clear().await;
    }

    async fn clear(&mut self) {
        *self.deferred.lock() = Deferred::default();
        self.state.free_transaction_locks(0).await;
    }

    /// Takes back what an error has spoilt.
    pub async fn abort(&mut self) {
        if self.status != Idle {
            self.status = Failed;
        }
        if self.status == Idle || self.block.as_ref().is_none_or(|block| block.savepoints.is_empty()) {
            let modes = self.settings.modes;
            self.roll_back().await;
            if self.status == Failed {
                // AND CHAIN passes them on.
                self.settings.modes = modes;
            }
            return;
        }
        // ROLLBACK TO does this again, and reports its failure.
        if let Err(error) = self.return_to_savepoint().await {
            tracing::debug!("could not roll back to a savepoint: {error}");
        }
    }

    async fn add_savepoint(&mut self, name: &str) -> Result<()> {
        if self.status == Idle {
            return Err(needs_block("SAVEPOINT"));
        }
        let (settings, deferred) = (self.settings.save(), self.deferred.lock().clone());
        let listening_changes = self.listener.changes.len();
        let advisory_locks = self.state.transaction_lock_count().await;
        let Block { transaction, savepoints, savepoints_made, .. } = self.block()?;
        if savepoints.len() >= SAVEPOINTS_MAX {
            let message = format!("a transaction cannot hold more than {SAVEPOINTS_MAX} savepoints");
            return Err(SqlError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
                .hint("Release those that are no longer needed."));
        }
        let (name, writes) = (name.to_owned(), transaction.savepoint());
        *savepoints_made += 1;
        savepoints.push(Savepoint {
            name,
            number: *savepoints_made,
            writes,
            settings,
            deferred,
            advisory_locks,
            listening_changes,
        });
        Ok(())
    }

    fn find_savepoint(&mut self, command: &str, name: &str) -> Result<usize> {
        if self.status == Idle {
            return Err(needs_block(command));
        }
        self.block()?.savepoints.iter().rposition(|savepoint| savepoint.name == name).ok_or_else(|| {
            SqlError::new(
                SqlState::INVALID_SAVEPOINT_SPECIFICATION,
                format!("savepoint \"{name}\" does not exist"),
            )
        })
    }

    /// Takes back everything since the innermost savepoint, which stays.
    async fn return_to_savepoint(&mut self) -> Result<()> {
        let Some(Block { transaction, savepoints, .. }) = &self.block else { return Ok(()) };
        let Some(savepoint) = savepoints.last() else { return Ok(()) };
        self.state.end_calls().await;
        self.state.take_configured();
        self.settings.restore(&savepoint.settings);
        self.listener.changes.truncate(savepoint.listening_changes);
        *self.deferred.lock() = savepoint.deferred.clone();
        let taken_back = transaction.roll_back_to(&savepoint.writes).await;
        self.state.free_transaction_locks(savepoint.advisory_locks).await;
        taken_back
    }

    pub fn warn_outside_block(&mut self, command: &str) {
        if !self.is_in_block() {
            self.notices.push(Notice::Warning(needs_block(command)));
        }
    }

    fn warn(&mut self, state: SqlState, message: &str) {
        self.notices.push(Notice::Warning(SqlError::new(state, message)));
    }
}

pub fn needs_block(command: &str) -> SqlError {
    SqlError::new(
        SqlState::NO_ACTIVE_SQL_TRANSACTION,
        format!("{command} can only be used in transaction blocks"),
    )
}
