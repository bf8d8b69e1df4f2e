//! Runs a COPY FROM: blocks are parsed side by side, and loaded in their order.
//!
//! Invariant: of several bad lines, the error names the first.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::interleave;
use async_trait::async_trait;
use bytes::{Bytes, BytesMut};
use kindred_catalog::access::Rights;
use kindred_catalog::{ObjectId, Result, SqlError, SqlState};
use kindred_cluster::Statement;
use kindred_wire::{CopyLayout, CopySink, Notice, Outcome};
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::task::JoinHandle;

use crate::Engine;
use crate::calls::SessionState;
use crate::context::Context;
use crate::copy::{Block, BlockParser, CopyFrom, ParsedBlock, Skipping, Splitter};
use crate::ddl::TemporarySchema;
use crate::deadline::Deadline;
use crate::dml::{self, Deferred, Purpose, RowExpression, TableChange, TableRules};
use crate::settings::Settings;

const FILE_PIECE_BYTES: usize = 1 << 20;

pub async fn start(context: &Context<'_>, copy: &CopyFrom, deadline: Deadline) -> Result<Outcome> {
    if copy.file.is_some() {
        context.rights.require_superuser("read a member's files")?;
    }
    let table = context.table(&copy.table)?;
    let (splitter, parser) = copy.open(&table, context.settings.zone(), context.now)?;
    let loaded = table.visible_columns().iter().enumerate().filter(|(at, _)| parser.reads(*at));
    context.require_loading(&table, &Vec::from_iter(loaded.map(|(_, column)| column.id)))?;
    let (columns, rules) = (parser.column_count(), TableRules::new(context, &table)?);
    // The client sends its rows only once, so this is the last moment at which the statement can be redone.
    rules.keep_definitions(&context.statement).await?;
    let condition = copy.condition.as_ref().map(|condition| {
        let purpose = Purpose::Condition("COPY FROM WHERE conditions");
        context.in_scope(context, |scope| {
            RowExpression::new(scope, (&table, &table.name), condition, &[], purpose)
        })
    });
    let sink = Box::new(Sink {
        condition: condition.transpose()?,
        skipping: copy.skipping(),
        skipped: 0,
        context: KeptContext::new(context),
        splitter,
        parser: Arc::new(parser),
        parsing: VecDeque::new(),
        change: TableChange::new(context, &rules),
        rules,
        rows: 0,
        deadline,
    });
    match &copy.file {
        Some(path) => load_file(path.as_ref(), sink).await.map(|rows| Outcome::Done(format!("COPY {rows}"))),
        None => Ok(Outcome::CopyIn(CopyLayout { columns, is_binary: copy.is_binary() }, sink)),
    }
}

async fn load_file(path: &std::path::Path, mut sink: Box<Sink>) -> Result<u64> {
    let mut file = tokio::fs::File::from_std(kindred_files::open(path)?);
    loop {
        let mut piece = BytesMut::with_capacity(FILE_PIECE_BYTES);
        if file.read_buf(&mut piece).await.map_err(|error| kindred_files::file_error("read", path, &error))?
            == 0
        {
            return sink.finish().await;
        }
        sink.write(piece.freeze()).await?;
    }
}

/// A statement's context, kept beyond the call that began the statement.
pub struct KeptContext {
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
    pub fn new(context: &Context<'_>) -> Self {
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

    pub fn get(&self) -> Context<'_> {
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
    condition: Option<RowExpression>,
    skipping: Option<Skipping>,
    skipped: u64,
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
            let ParsedBlock { batch, mut lines, defaulted, skipped } =
                parsing.await.map_err(SqlError::internal)??;
            skipped.into_iter().try_for_each(|cause| self.skip(cause))?;
            let (context, mut given) = (self.context.get(), Vec::new());
            for (at, values) in batch.columns().iter().enumerate() {
                let rows: Vec<_> =
                    defaulted.iter().filter(|(column, _)| *column == at).map(|(_, row)| *row).collect();
                given.push(match rows.len() {
                    0 => self.parser.reads(at).then(|| values.clone()),
                    count => Some(replaced(values, &rows, &self.rules.default(&context, at, count).await?)?),
                });
            }
            let mut rows = self.rules.complete(&context, given, lines.len()).await?;
            if let Some(condition) = &self.condition {
                let verdicts = condition.evaluate(&rows, &[], context.now)?;
                let kept = verdicts.as_boolean().iter().map(|verdict| verdict == Some(true)).collect();
                rows = dml::filter(&rows, &kept)?;
                lines = kept.set_indices().map(|row| lines[row]).collect();
            }
            self.rows += rows.rows as u64;
            self.change.insert(rows, Some(lines)).await?;
        }
        Ok(())
    }

    fn skip(&mut self, cause: SqlError) -> Result<()> {
        let Some(Skipping { rows_max, tells_of_each, .. }) = self.skipping else { return Err(cause) };
        self.skipped += 1;
        let place = cause.context.clone().unwrap_or_default();
        if self.skipped > rows_max {
            let message =
                format!("skipped more than REJECT_LIMIT ({rows_max}) rows due to data type incompatibility");
            return Err(SqlError::new(SqlState::INVALID_TEXT_REPRESENTATION, message).context(place));
        }
        if tells_of_each {
            self.tell(format!("skipping row due to data type incompatibility: {place}"));
        }
        Ok(())
    }

    fn tell(&self, message: String) {
        self.context.session.tell(Notice::Notice(SqlError::new(SqlState::SUCCESSFUL_COMPLETION, message)));
    }
}

/// `values`, with those at `rows` taken from `others` in turn.
fn replaced(values: &ArrayRef, rows: &[usize], others: &ArrayRef) -> Result<ArrayRef> {
    let sources: Vec<_> =
        (0..values.len()).map(|row| rows.binary_search(&row).map_or((0, row), |at| (1, at))).collect();
    Ok(interleave(&[values.as_ref(), others.as_ref()], &sources)?)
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
        match self.splitter.finish() {
            Ok(blocks) => blocks.into_iter().for_each(|block| self.parse(block)),
            Err(error) => return self.load(0).await.and(Err(error)),
        }
        let deadline = self.deadline;
        deadline.bound(self.load(0)).await?;
        if self.skipped > 0 && self.skipping.is_some_and(|skipping| skipping.tells_count) {
            let rows = if self.skipped == 1 { "row was" } else { "rows were" };
            self.tell(format!("{} {rows} skipped due to data type incompatibility", self.skipped));
        }
        let context = &self.context.get();
        deadline.bound(self.change.finish(context)).await?;
        crate::system_views::tell_of_skew(context, &self.rules.table, self.rows as usize).await;
        Ok(self.rows)
    }
}
