//! Runs a COPY: blocks are parsed side by side on the query threads, and loaded in their order.
//!
//! Invariant: of several bad lines, the error names the first.

use std::collections::VecDeque;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use kindred_catalog::{Result, SqlError};
use kindred_cluster::TableWriter;
use kindred_storage::{Chunk, Intent};
use kindred_wire::{CopySink, Outcome};
use tokio::task::JoinHandle;

use crate::Engine;
use crate::context::Context;
use crate::copy::{Block, BlockParser, CopyFrom, ParsedBlock, Splitter};
use crate::deadline::Deadline;
use crate::names::{require_table, table_name};

pub async fn start(context: &Context<'_>, copy: &CopyFrom, deadline: Deadline) -> Result<Outcome> {
    let table = require_table(context.statement.catalog(), &table_name(&copy.table)?)?;
    let zone = context.settings.zone();
    let (splitter, parser) = copy.open(table, zone.clone(), context.now)?;
    let columns = parser.column_count();
    let sink = Sink {
        engine: context.engine.clone(),
        splitter,
        parser: Arc::new(parser),
        parsing: VecDeque::new(),
        writer: context.statement.writer(table, Intent::Insert, zone).await?,
        deadline,
    };
    Ok(Outcome::CopyIn { columns, sink: Box::new(sink) })
}

struct Sink {
    engine: Arc<Engine>,
    splitter: Splitter,
    parser: Arc<BlockParser>,
    parsing: VecDeque<JoinHandle<Result<ParsedBlock>>>,
    writer: TableWriter,
    deadline: Deadline,
}

impl Sink {
    fn parse(&mut self, block: Block) {
        let parser = self.parser.clone();
        self.parsing.push_back(self.engine.pool.handle.spawn(async move { parser.parse(&block) }));
    }

    /// Loads the oldest blocks until at most `remaining` are left.
    async fn load(&mut self, remaining: usize) -> Result<()> {
        while self.parsing.len() > remaining
            && let Some(parsing) = self.parsing.pop_front()
        {
            let ParsedBlock { batch, lines } = parsing.await.map_err(SqlError::internal)??;
            let (_, columns, rows) = batch.into_parts();
            self.writer.write(Chunk { columns, rows }, Some(lines)).await?;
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
            let (deadline, in_flight) = (self.deadline, self.engine.pool.threads + 1);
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
        deadline.bound(self.writer.finish()).await
    }
}
