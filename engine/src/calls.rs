//! Runs the functions that need the session, wherever in a plan they are called.
//!
//! DataFusion computes expressions without awaiting. So a call hands its thread's other tasks to a
//! spare thread, and waits on its own.
//!
//! Invariants:
//! - A session runs one call at a time.
//! - No call outlasts `end_calls`, so none takes a lock for a transaction that is over.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Int64Array, StringArray};
use arrow::datatypes::{Float64Type, Int32Type, Int64Type};
use datafusion::catalog::TableProvider;
use kindred_catalog::access::{Privileges, Rights};
use kindred_catalog::{ObjectId, Result, SqlError, SqlState, Table};
use kindred_cluster::{ClientId, Cluster, Statement};
use kindred_planner::sql::{CatalogFunction, SessionCall, SessionFunction, SessionScope};
use kindred_storage::LockName;
use kindred_wire::{Interrupt, Listing, Notice};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::watch;

use crate::advisory::{AdvisoryLocks, Asker};
use crate::context::Context;
use crate::deadline::Deadline;
use crate::identity::Login;
use crate::sequences::{self, Drawn};
use crate::session::read_only;
use crate::set_config::{self, Configured};
use crate::settings::Settings;
use crate::{activity, listening};

/// For each statement. Further ones would only repeat them.
const NOTICES_MAX: usize = 100;

/// The part of a session that its running plans share.
pub struct SessionState {
    pub client: ClientId,
    pub interrupt: Interrupt,
    pub sequences: Drawn,
    pub process_id: i32,
    pub listing: Listing,
    pub last_survey: crate::read_files::LastSurvey,
    /// That of the running statement, for rows that an earlier one left to be fetched.
    pub deadline: Mutex<Deadline>,
    /// The settings, from when the running statement binds `set_config`.
    configured: Mutex<Option<Configured>>,
    login: Login,
    /// Until a function is bound, nothing below needs to be looked at.
    is_used: AtomicBool,
    /// Held by the running call.
    locks: tokio::sync::Mutex<AdvisoryLocks>,
    /// Counts up to stop the functions bound so far.
    era: watch::Sender<u64>,
    notices: Mutex<Vec<Notice>>,
    /// What the running statement does with sequences.
    usage: Mutex<Usage>,
}

#[derive(Default)]
struct Usage {
    moved: HashSet<ObjectId>,
    /// How many more times `currval` and `lastval` may be computed: once for each mention.
    reads_left: usize,
}

impl SessionState {
    pub fn new(process_id: i32, login: Login, interrupt: Interrupt) -> Self {
        Self {
            client: ClientId::fresh(),
            interrupt,
            sequences: Drawn::default(),
            process_id,
            login,
            listing: Listing::default(),
            last_survey: Default::default(),
            deadline: Mutex::default(),
            configured: Mutex::default(),
            is_used: AtomicBool::new(false),
            locks: Default::default(),
            era: watch::Sender::new(0),
            notices: Mutex::default(),
            usage: Mutex::default(),
        }
    }

    pub fn is_used(&self) -> bool {
        self.is_used.load(Ordering::Relaxed)
    }

    async fn locks(&self) -> Option<tokio::sync::MutexGuard<'_, AdvisoryLocks>> {
        if self.is_used() { Some(self.locks.lock().await) } else { None }
    }

    pub async fn begin_statement(&self) -> Result<()> {
        let Some(mut locks) = self.locks().await else { return Ok(()) };
        *self.usage.lock() = Usage::default();
        locks.begin_statement();
        locks.check()
    }

    /// Readies the statement to be run again, and says whether it can be.
    pub async fn undo_statement(&self) -> bool {
        self.stop_calls();
        let Some(mut locks) = self.locks().await else { return true };
        self.notices.lock().clear();
        self.take_configured();
        locks.undo_statement().await
    }

    pub fn stop_calls(&self) {
        if self.is_used() {
            self.era.send_modify(|era| *era += 1);
        }
    }

    /// Stops the running call and waits for its end. Functions that were bound before fail from now on.
    pub async fn end_calls(&self) {
        self.stop_calls();
        drop(self.locks().await);
    }

    pub async fn check_locks(&self) -> Result<()> {
        self.locks().await.map_or(Ok(()), |mut locks| locks.check())
    }

    pub async fn transaction_lock_count(&self) -> usize {
        self.locks().await.map_or(0, |locks| locks.transaction_hold_count())
    }

    pub async fn free_transaction_locks(&self, kept: usize) {
        if let Some(mut locks) = self.locks().await {
            Box::pin(locks.free_transaction_holds(kept)).await;
        }
    }

    pub async fn discard(&self) {
        self.sequences.forget();
        if let Some(mut locks) = self.locks().await {
            locks.unlock_all().await;
        }
    }

    pub fn take_configured(&self) -> Option<Configured> {
        self.is_used().then(|| self.configured.lock().take()).flatten()
    }

    pub fn take_notices(&self) -> Vec<Notice> {
        if self.is_used() { std::mem::take(&mut self.notices.lock()) } else { Vec::new() }
    }

    /// Past the limit, each takes the place of the last, so that a closing summary gets through.
    pub fn tell(&self, notice: Notice) {
        self.is_used.store(true, Ordering::Relaxed);
        let mut notices = self.notices.lock();
        notices.truncate(NOTICES_MAX - 1);
        notices.push(notice);
    }

    fn warn(&self, message: String) {
        self.tell(Notice::Warning(SqlError::new(SqlState::WARNING, message)));
    }
}

impl SessionScope for Context<'_> {
    fn process_id(&self) -> i32 {
        self.session.process_id
    }

    fn changes_settings(&self) -> bool {
        self.session.is_used() && self.session.configured.lock().is_some()
    }

    fn function(&self, call: SessionCall) -> SessionFunction {
        self.session.is_used.store(true, Ordering::Relaxed);
        let mut usage = self.session.usage.lock();
        match call {
            SessionCall::NextValue(sequence) | SessionCall::SetValue(sequence) => {
                _ = usage.moved.insert(sequence)
            }
            SessionCall::CurrentValue(_) | SessionCall::LastValue => usage.reads_left += 1,
            SessionCall::SetSetting => {
                self.session.configured.lock().get_or_insert_with(|| Configured::new(self.settings.clone()));
            }
            _ => {}
        }
        let caller = Caller {
            session: self.session.clone(),
            era: *self.session.era.borrow(),
            cluster: self.engine.cluster.clone(),
            statement: self.statement.clone(),
            database: self.database,
            settings: self.settings.clone(),
            rights: self.rights.clone(),
        };
        Box::new(move |arguments, rows| {
            tokio::task::block_in_place(|| {
                Handle::current().block_on(caller.until_stopped(call, arguments, rows))
            })
        })
    }

    fn affinity_advice(&self, table: Option<Arc<Table>>) -> Result<Arc<dyn TableProvider>> {
        crate::system_views::advice(self, table)
    }

    fn catalog_functions(&self, name: &str) -> Vec<CatalogFunction> {
        crate::pg_catalog::functions_named(self, name)
    }
}

/// The statement that a function was bound in.
struct Caller {
    session: Arc<SessionState>,
    era: u64,
    cluster: Arc<Cluster>,
    statement: Statement,
    database: ObjectId,
    settings: Settings,
    rights: Arc<Rights>,
}

impl Caller {
    async fn until_stopped(
        &self,
        call: SessionCall,
        arguments: &[ArrayRef],
        rows: usize,
    ) -> Result<ArrayRef> {
        let (mut era, deadline) = (self.session.era.subscribe(), *self.session.deadline.lock());
        let run = async { self.run(&mut *self.session.locks.lock().await, call, arguments, rows).await };
        tokio::select! {
            biased;
            _ = era.wait_for(|&era| era != self.era) => {
                Err(SqlError::new(SqlState::QUERY_CANCELED, "canceling statement whose transaction has moved on"))
            }
            result = self.session.interrupt.guard(deadline.bound(run)) => result,
        }
    }

    async fn run(
        &self,
        locks: &mut AdvisoryLocks,
        call: SessionCall,
        arguments: &[ArrayRef],
        rows: usize,
    ) -> Result<ArrayRef> {
        let (drawn, catalog) = (&self.session.sequences, self.statement.catalog());
        match call {
            SessionCall::NextValue(id) => {
                self.rights.require(catalog, id, Privileges::USAGE | Privileges::UPDATE)?
            }
            SessionCall::CurrentValue(id) => {
                self.rights.require(catalog, id, Privileges::USAGE | Privileges::SELECT)?
            }
            SessionCall::SetValue(id) => self.rights.require(catalog, id, Privileges::UPDATE)?,
            _ => {}
        }
        // A function does nothing for a row with a NULL argument.
        let is_given = |row: usize| arguments.iter().all(|argument| argument.is_valid(row));
        let given = || (0..rows).filter(|&row| is_given(row));
        let void = || Arc::new((0..rows).map(|row| is_given(row).then_some("")).collect::<StringArray>());
        Ok(match call {
            SessionCall::NextValue(_) if self.settings.modes.is_read_only => {
                return Err(read_only("nextval()"));
            }
            SessionCall::SetValue(_) if self.settings.modes.is_read_only => {
                return Err(read_only("setval()"));
            }
            SessionCall::NextValue(id) => {
                Arc::new(drawn.take(&self.cluster, sequences::find(catalog, id)?, rows).await?)
            }
            SessionCall::SetValue(id) => {
                let values = arguments[0].as_primitive::<Int64Type>();
                let is_drawn = |row| arguments.get(1).is_none_or(|flags| flags.as_boolean().value(row));
                let settings: Vec<_> = given().map(|row| (values.value(row), is_drawn(row))).collect();
                drawn.set(&self.cluster, sequences::find(catalog, id)?, &settings).await?;
                Arc::new(
                    (0..rows).map(|row| is_given(row).then(|| values.value(row))).collect::<Int64Array>(),
                )
            }
            SessionCall::CurrentValue(id) => {
                self.check_read(Some(id), rows)?;
                Arc::new(Int64Array::from_value(drawn.current(sequences::find(catalog, id)?)?, rows))
            }
            SessionCall::LastValue => {
                self.check_read(None, rows)?;
                Arc::new(Int64Array::from_value(drawn.last(catalog)?, rows))
            }
            SessionCall::Sleep => {
                let seconds = arguments[0].as_primitive::<Float64Type>().iter().flatten();
                let seconds: f64 = seconds.filter(|&seconds| seconds > 0.0).sum();
                tokio::time::sleep(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)).await;
                void()
            }
            SessionCall::SetSetting => {
                let mut configured = self.session.configured.lock();
                let configured = configured.get_or_insert_with(|| Configured::new(self.settings.clone()));
                let values = configured.set(arguments)?;
                self.session.login.wanted(catalog, configured.settings()).map(|_| values)?
            }
            SessionCall::ReadSetting => {
                let configured = self.session.configured.lock();
                set_config::read(configured.as_ref().map_or(&self.settings, Configured::settings), arguments)?
            }
            SessionCall::Notify => {
                for (channel, payload) in
                    arguments[0].as_string::<i32>().iter().zip(arguments[1].as_string::<i32>())
                {
                    let (channel, payload) = (channel.unwrap_or_default(), payload.unwrap_or_default());
                    self.statement.notify(listening::notification(
                        &self.session,
                        self.database,
                        channel,
                        payload,
                    )?)?;
                }
                Arc::new(StringArray::from(vec![""; rows]))
            }
            SessionCall::Signal { ends } => {
                let mut answers = vec![None; rows];
                for row in given() {
                    let patience =
                        arguments.get(1).map_or(0, |times| times.as_primitive::<Int64Type>().value(row));
                    answers[row] = Some(
                        self.signal(arguments[0].as_primitive::<Int32Type>().value(row), ends, patience)
                            .await?,
                    );
                }
                Arc::new(BooleanArray::from(answers))
            }
            SessionCall::UnlockAll => {
                locks.unlock_all().await;
                void()
            }
            SessionCall::Lock(lock) => {
                let Self { cluster, statement, .. } = self;
                let asker = Asker {
                    cluster,
                    client: self.session.client,
                    statement,
                    timeout: self.settings.lock_timeout(),
                };
                let mut answers = vec![None; rows];
                for row in given() {
                    answers[row] = Some(locks.lock(&asker, self.lock_name(arguments, row), lock).await?);
                }
                if lock.waits { void() } else { Arc::new(BooleanArray::from(answers)) }
            }
            SessionCall::Unlock { is_exclusive } => {
                let mut answers = vec![None; rows];
                for row in given() {
                    if !*answers[row].insert(locks.unlock(self.lock_name(arguments, row), is_exclusive).await)
                    {
                        let kind = if is_exclusive { "ExclusiveLock" } else { "ShareLock" };
                        self.session.warn(format!("the session does not hold a lock of type {kind}"));
                    }
                }
                Arc::new(BooleanArray::from(answers))
            }
        })
    }

    /// Waits up to `milliseconds` for a session that it ends to be gone.
    async fn signal(&self, process_id: i32, ends: bool, milliseconds: i64) -> Result<bool> {
        let negative =
            |_| SqlError::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, "\"timeout\" must not be negative");
        let patience = Duration::from_millis(milliseconds.try_into().map_err(negative)?);
        if !activity::signal(&self.cluster, &self.rights, self.statement.catalog(), process_id, ends).await? {
            self.session.warn(format!("PID {process_id} is not a session's"));
            return Ok(false);
        }
        let is_it = |session: &kindred_cluster::Activity| session.process_id == process_id;
        Ok(patience.is_zero() || activity::await_leaving(&self.cluster, patience, is_it).await == 0)
    }

    /// Values are drawn for many rows at once, so no row could be told its own.
    fn check_read(&self, sequence: Option<ObjectId>, rows: usize) -> Result<()> {
        let mut usage = self.session.usage.lock();
        if sequence.map_or(!usage.moved.is_empty(), |sequence| usage.moved.contains(&sequence)) {
            usage.reads_left = usage.reads_left.checked_sub(rows).ok_or_else(|| {
                SqlError::unsupported(
                    "currval or lastval for several rows, in a statement that moves the sequence,",
                )
                .hint("Call nextval in a subquery, and use its column.")
            })?;
        }
        Ok(())
    }

    fn lock_name(&self, arguments: &[ArrayRef], row: usize) -> LockName {
        let half = |keys: &ArrayRef| keys.as_primitive::<Int32Type>().value(row);
        let key = match arguments {
            [high, low] => i64::from(half(high)) << 32 | i64::from(half(low) as u32),
            _ => arguments[0].as_primitive::<Int64Type>().value(row),
        };
        LockName::Advisory { database: self.database, key, is_pair: arguments.len() == 2 }
    }
}
