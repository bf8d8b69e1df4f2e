//! Runs a COPY: blocks are parsed side by side, and loaded in their order.
//!
//! Invariant: of several bad lines, the error names the first.

use std::collections::VecDeque;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use kindred_catalog::{Result, SqlError};
use kindred_cluster::{TableWriter, Transaction};
use kindred_wire::{CopySink, Outcome};
use tokio::task::JoinHandle;

use crate::context::Context;
use crate::copy::{Block, BlockParser, CopyFrom, ParsedBlock, Splitter};
use crate::deadline::Deadline;
use crate::names::table_name;

pub fn start(
    context: &Context,
    transaction: &mut Transaction,
    copy: &CopyFrom,
    deadline: Deadline,
) -> Result<Outcome> {
    let table = context.statement.catalog().require(&table_name(&copy.table)?)?;
    let zone = context.settings.zone();
    let (splitter, parser) = copy.open(table, zone.clone(), context.now)?;
    let columns = parser.column_count();
    let sink = Sink {
        parsing_max: context.engine.pool.threads + 1,
        splitter,
        parser: Arc::new(parser),
        parsing: VecDeque::new(),
        writer: transaction.writer(table, zone)?,
        deadline,
    };
    Ok(Outcome::CopyIn { columns, sink: Box::new(sink) })
}

struct Sink {
    parsing_max: usize,
    splitter: Splitter,
    parser: Arc<BlockParser>,
    parsing: VecDeque<JoinHandle<Result<ParsedBlock>>>,
    writer: TableWriter,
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
            self.writer.write(batch, Some(lines)).await?;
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
            let deadline = self.deadline;
            deadline.bound(self.load(self.parsing_max)).await?;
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
