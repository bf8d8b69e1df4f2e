//! Runs a tree of run operators over a member's partitions, on several streams.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::compute::{BatchCoalescer, concat_batches};
use arrow::datatypes::SchemaRef;
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::collect;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::TryFutureExt;
use futures::future::try_join_all;
use kindred_catalog::{PartitionId, ReadView};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::hash_table::HashTable;
use super::piece::{Columns, PIECE_ROWS, Pieces};
use super::top::{Leaders, Top};
use super::{Operator, Request};
use crate::host::Host;
use crate::interrupt::breathe;
use crate::key_columns::KeyColumns;
use crate::leaf::{Expr, Leaf, Plan};
use crate::planner::Member;
use crate::semantics::to_engine_error;

/// Smaller batches are copied together, since each batch costs the steps above a fixed amount.
const BATCH_ROWS_MIN: usize = 1024;

#[derive(Debug)]
pub struct RunsExec {
    pub(super) pipeline: Pipeline,
    threads: usize,
    rounds: Mutex<Rounds>,
}

#[derive(Clone, Debug)]
pub(super) struct Pipeline {
    pub root: Arc<dyn Operator>,
    pub schema: SchemaRef,
    pub keys: KeyColumns,
    pub partitions: Arc<[PartitionId]>,
    pub view: ReadView,
    /// Set if a sort that keeps only its first rows reads the output.
    pub top: Option<Top>,
    /// For each hash table, its id and its keys.
    pub tables: Vec<(usize, Vec<Expr>)>,
    /// The steps that give those tables' rows.
    pub inputs: Vec<Plan>,
}

/// Streams take the next unread partition when they are free, so that none waits for a slow one.
/// A plan may be run again: the nth start of each stream shares the nth round.
#[derive(Debug)]
struct Rounds {
    starts_by_stream: Vec<usize>,
    rounds: Vec<Arc<Round>>,
}

#[derive(Debug, Default)]
struct Round {
    next_partition: AtomicUsize,
    leaders: Leaders,
    /// The first stream to need them builds them.
    tables: OnceCell<Result<HashTables, Arc<DataFusionError>>>,
}

type HashTables = Vec<(usize, Arc<HashTable>)>;

impl RunsExec {
    pub(super) fn plan(pipeline: Pipeline, threads: usize) -> Plan {
        let (schema, streams) = (pipeline.schema.clone(), threads.min(pipeline.partitions.len()).max(1));
        let rounds = Mutex::new(Rounds { starts_by_stream: vec![0; streams], rounds: Vec::new() });
        Self { pipeline, threads, rounds }.into_plan(schema, streams, None)
    }

    pub fn root(&self) -> &Arc<dyn Operator> {
        &self.pipeline.root
    }

    /// The step that gives the rows of the hash table that `operator` reads.
    pub fn hashed_for(&self, operator: &dyn Operator) -> Option<&Plan> {
        let id = operator.hash_table()?;
        self.pipeline.inputs.get(self.pipeline.tables.iter().position(|(own, _)| *own == id)?)
    }

    fn round(&self, stream: usize) -> Arc<Round> {
        let mut rounds = self.rounds.lock();
        let round = rounds.starts_by_stream[stream];
        rounds.starts_by_stream[stream] += 1;
        if round == rounds.rounds.len() {
            rounds.rounds.push(Arc::default());
        }
        rounds.rounds[round].clone()
    }
}

impl Leaf for RunsExec {
    const NAME: &'static str = "RunsExec";

    fn execute(&self, stream: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let schema = self.pipeline.schema.clone();
        let reader = Reader {
            pipeline: self.pipeline.clone(),
            host: Member::of(&context)?.host.clone(),
            context,
            round: self.round(stream),
            partition: None,
            output: BatchCoalescer::new(schema.clone(), BATCH_ROWS_MIN)
                .with_biggest_coalesce_batch_size(Some(BATCH_ROWS_MIN / 2)),
        };
        let batches = futures::stream::try_unfold(reader, async |mut reader| {
            Ok(reader.next_batch().await?.map(|batch| (batch, reader)))
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(schema, batches)))
    }

    fn inputs(&self) -> &[Plan] {
        &self.pipeline.inputs
    }

    fn over(&self, inputs: Vec<Plan>) -> Option<Plan> {
        Some(Self::plan(Pipeline { inputs, ..self.pipeline.clone() }, self.threads))
    }
}

impl Pipeline {
    pub fn with_tables_of(mut self, other: &Self) -> Self {
        self.tables.extend_from_slice(&other.tables);
        self.inputs.extend_from_slice(&other.inputs);
        self
    }

    async fn build_tables(&self, context: &Arc<TaskContext>) -> Result<Vec<(usize, Arc<HashTable>)>> {
        let mut builds = Vec::new();
        for ((id, keys), input) in self.tables.iter().zip(&self.inputs) {
            builds.push(async move {
                let rows = concat_batches(&input.schema(), &collect(input.clone(), context.clone()).await?)?;
                Ok((*id, Arc::new(HashTable::new(rows, keys)?)))
            });
        }
        try_join_all(builds).await
    }
}

struct Reader {
    pipeline: Pipeline,
    host: Arc<dyn Host>,
    context: Arc<TaskContext>,
    round: Arc<Round>,
    /// What remains of the partition at hand. It is `None` before the first one.
    partition: Option<(Columns, Pieces)>,
    output: BatchCoalescer,
}

impl Reader {
    async fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        if self.partition.is_none() {
            self.host.catch_up(&self.pipeline.view).await.map_err(to_engine_error)?;
        }
        while !self.output.has_completed_batch() {
            breathe().await;
            if let Some((per_key, pieces)) = &mut self.partition
                && let Some(piece) = pieces.next().transpose()?
            {
                if piece.rows() == 0 {
                    continue;
                }
                let columns = (0..per_key.len()).map(|position| piece.column(position, per_key));
                let (columns, rows) = (columns.collect::<Result<_>>()?, piece.rows());
                self.push(columns, rows)?;
            } else if !self.open_next().await? {
                self.output.finish_buffered_batch()?;
                break;
            }
        }
        Ok(self.output.next_completed_batch())
    }

    async fn open_next(&mut self) -> Result<bool> {
        let Some(&partition) =
            self.pipeline.partitions.get(self.round.next_partition.fetch_add(1, Ordering::Relaxed))
        else {
            return Ok(false);
        };
        let columns = vec![true; self.pipeline.schema.fields().len()];
        let round = self.round.clone();
        let built =
            round.tables.get_or_init(|| self.pipeline.build_tables(&self.context).map_err(Arc::new)).await;
        let tables = built.as_ref().map_err(|error| DataFusionError::Shared(error.clone()))?;
        let request = Request {
            host: self.host.as_ref(),
            tables,
            partition,
            columns: &columns,
            keyed: false,
            sieve: None,
        };
        let mut runs = self.pipeline.root.clone().read(request).await?;
        if runs.pieces.is_none() && runs.key_count <= PIECE_ROWS {
            self.push(runs.per_key.drain(..).flatten().collect(), runs.key_count)?;
            runs.key_count = 0;
        }
        let pieces = runs.take_pieces();
        self.partition = Some((runs.per_key, pieces));
        Ok(true)
    }

    fn push(&mut self, columns: Vec<arrow::array::ArrayRef>, rows: usize) -> Result<()> {
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        let mut batch = RecordBatch::try_new_with_options(self.pipeline.schema.clone(), columns, &options)?;
        if let Some(top) = self.pipeline.top.as_ref().filter(|_| rows > 0) {
            batch = top.narrow(batch, &self.round.leaders)?;
        }
        Ok(self.output.push_batch(batch)?)
    }
}
