//! Runs a COPY: blocks are parsed side by side, and loaded in their order.
//!
//! Invariant: of several bad lines, the error names the first.

use std::collections::VecDeque;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use kindred_catalog::access::Rights;
use kindred_catalog::{ObjectId, Result, SqlError};
use kindred_cluster::Statement;
use kindred_wire::{CopySink, Outcome};
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use crate::Engine;
use crate::calls::SessionState;
use crate::context::Context;
use crate::copy::{Block, BlockParser, CopyFrom, ParsedBlock, Splitter};
use crate::ddl::TemporarySchema;
use crate::deadline::Deadline;
use crate::dml::{Deferred, TableChange, TableRules};
use crate::settings::Settings;

pub async fn start(context: &Context<'_>, copy: &CopyFrom, deadline: Deadline) -> Result<Outcome> {
    let table = context.table(&copy.table)?;
    let (splitter, parser) = copy.open(&table, context.settings.zone(), context.now)?;
    let (columns, rules) = (parser.column_count(), TableRules::new(context, &table)?);
    // The client sends its rows only once, so this is the last moment at which the statement can be redone.
    rules.keep_definitions(&context.statement).await?;
    let sink = Sink {
        context: KeptContext::new(context),
        splitter,
        parser: Arc::new(parser),
        parsing: VecDeque::new(),
        change: TableChange::new(context, &rules),
        rules,
        rows: 0,
        deadline,
    };
    Ok(Outcome::CopyIn { columns, sink: Box::new(sink) })
}

/// A statement's context, kept beyond the call that began the statement.
struct KeptContext {
    engine: Arc<Engine>,
    statement: Statement,
    settings: Settings,
    user: String,
    rights: Arc<Rights>,
    database: ObjectId,
    /// An empty one, since no name is left to look up.
    temporary: TemporarySchema,
    now: i64,
    deferred: Arc<Mutex<Deferred>>,
    session: Arc<SessionState>,
    deadline: Deadline,
    is_in_block: bool,
}

impl KeptContext {
    fn new(context: &Context<'_>) -> Self {
        Self {
            engine: context.engine.clone(),
            statement: context.statement.clone(),
            settings: context.settings.clone(),
            user: context.user.to_owned(),
            rights: context.rights.clone(),
            database: context.database,
            temporary: TemporarySchema::new(context.engine.cluster.clone()),
            now: context.now,
            deferred: context.deferred.clone(),
            session: context.session.clone(),
            deadline: context.deadline,
            is_in_block: context.is_in_block,
        }
    }

    fn get(&self) -> Context<'_> {
        Context {
            engine: &self.engine,
            statement: self.statement.clone(),
            settings: &self.settings,
            user: &self.user,
            rights: &self.rights,
            database: self.database,
            temporary: &self.temporary,
            now: self.now,
            deferred: &self.deferred,
            session: &self.session,
            deadline: self.deadline,
            is_in_block: self.is_in_block,
        }
    }
}

struct Sink {
    context: KeptContext,
    splitter: Splitter,
    parser: Arc<BlockParser>,
    parsing: VecDeque<JoinHandle<Result<ParsedBlock>>>,
    rules: Arc<TableRules>,
    change: TableChange,
    rows: u64,
    deadline: Deadline,
}

impl Sink {
    fn parse(&mut self, block: Block) {
        let parser = self.parser.clone();
        self.parsing.push_back(tokio::task::spawn_blocking(move || parser.parse(&block)));
    }

    /// Loads the oldest blocks until at most `remaining` are left.
    async fn load(&mut self, remaining: usize) -> Result<()> {
        while self.parsing.len() > remaining
            && let Some(parsing) = self.parsing.pop_front()
        {
            let ParsedBlock { batch, lines } = parsing.await.map_err(SqlError::internal)??;
            let columns = batch.columns().iter().enumerate();
            let given = columns.map(|(at, values)| self.parser.reads(at).then(|| values.clone())).collect();
            let rows = self.rules.complete(&self.context.get(), given, lines.len()).await?;
            self.rows += rows.rows as u64;
            self.change.insert(rows, Some(lines)).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl CopySink for Sink {
    async fn write(&mut self, data: Bytes) -> Result<()> {
        let blocks = match self.splitter.push(&data) {
            Ok(blocks) => blocks,
            Err(error) => return self.load(0).await.and(Err(error)),
        };
        for block in blocks {
            self.parse(block);
            let (deadline, in_flight) = (self.deadline, self.context.engine.pool.threads + 1);
            deadline.bound(self.load(in_flight)).await?;
        }
        Ok(())
    }

    async fn finish(mut self: Box<Self>) -> Result<u64> {
        if let Some(block) = self.splitter.finish() {
            self.parse(block);
        }
        let deadline = self.deadline;
        deadline.bound(self.load(0)).await?;
        deadline.bound(self.change.finish(&self.context.get())).await.map(|()| self.rows)
    }
}
