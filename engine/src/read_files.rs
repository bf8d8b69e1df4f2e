//! `read_csv`, `read_json` and `read_parquet`, on the files of the member that the client is connected to.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use arrow::datatypes::SchemaRef;
use datafusion::catalog::streaming::StreamingTable;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchReceiverStream;
use datafusion::physical_plan::streaming::PartitionStream;
use futures::FutureExt;
use kindred_catalog::{Result, SqlError, SqlState};
use kindred_files::{Batches, Options, Survey};
use kindred_planner::semantics::{to_engine_error, to_sql_error};
use kindred_planner::sql::{FileCall, FileRows};
use kindred_wire::Notice;
use parking_lot::Mutex;

use crate::context::Context;

const FILES_MAX: usize = 100_000;
const BATCHES_AHEAD: usize = 2;

/// A call, and each of its files with its length and the time of its last change.
type Key = (FileCall, Vec<(PathBuf, Option<(u64, SystemTime)>)>);

/// A session's last survey, since a statement is bound once to describe it and again to run it.
#[derive(Default)]
pub struct LastSurvey(Mutex<Option<(Key, Arc<Survey>)>>);

fn paths(pattern: &str) -> Result<Vec<PathBuf>> {
    if Path::new(pattern).exists() || !pattern.contains(['*', '?', '[']) {
        return Ok(vec![pattern.into()]);
    }
    let invalid = |error| {
        SqlError::new(SqlState::INVALID_PARAMETER_VALUE, format!("invalid pattern \"{pattern}\": {error}"))
    };
    let found = glob::glob(pattern).map_err(invalid)?.take(FILES_MAX + 1).collect::<Result<Vec<_>, _>>();
    let found = found.map_err(|error| kindred_files::file_error("read", error.path(), error.error()))?;
    match found.len() {
        0 => Err(SqlError::new(SqlState::UNDEFINED_FILE, format!("no file matches \"{pattern}\""))),
        1..=FILES_MAX => Ok(found),
        _ => Err(SqlError::new(
            SqlState::PROGRAM_LIMIT_EXCEEDED,
            format!("more than {FILES_MAX} files match \"{pattern}\""),
        )),
    }
}

impl Context<'_> {
    pub fn read_files(&self, call: FileCall) -> Result<FileRows> {
        self.rights.require_superuser("read a member's files")?;
        let (survey, is_new) = tokio::task::block_in_place(|| self.survey(call))?;
        let (columns, notes) = survey.infer()?;
        let wanted: Vec<_> = columns.iter().map(|(_, sql_type)| *sql_type).enumerate().collect();
        let batches = Batches::new(survey.clone(), &wanted, self.settings.zone())?;
        for note in survey.notes.iter().chain(&notes).chain(&batches.notes).filter(|_| is_new) {
            self.session.tell(Notice::Notice(SqlError::new(SqlState::SUCCESSFUL_COMPLETION, note)));
        }
        let table = StreamingTable::try_new(
            batches.schema(),
            vec![Arc::new(Files { schema: batches.schema(), batches })],
        );
        Ok((columns, Arc::new(table.map_err(to_sql_error)?)))
    }

    /// Says too whether the files had to be read.
    fn survey(&self, call: FileCall) -> Result<(Arc<Survey>, bool)> {
        let mut options = Options::of_function();
        options.set("format", &call.format)?;
        call.options.iter().try_for_each(|(name, value)| options.set(name, value))?;
        let paths = paths(&call.pattern)?;
        let stamp = |path: &PathBuf| path.metadata().and_then(|file| Ok((file.len(), file.modified()?))).ok();
        let key = (call, paths.iter().map(|path| (path.clone(), stamp(path))).collect());
        if let Some((_, survey)) =
            self.session.last_survey.0.lock().as_ref().filter(|(known, _)| *known == key)
        {
            return Ok((survey.clone(), false));
        }
        let may_go_on = |_| {
            self.session
                .interrupt
                .guard(self.deadline.bound(async { Ok(()) }))
                .now_or_never()
                .unwrap_or(Ok(()))
        };
        let survey = Arc::new(Survey::of(&paths, options, &may_go_on)?);
        *self.session.last_survey.0.lock() = Some((key, survey.clone()));
        Ok((survey, true))
    }
}

struct Files {
    schema: SchemaRef,
    batches: Batches,
}

impl fmt::Debug for Files {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("files")
    }
}

impl PartitionStream for Files {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let mut stream = RecordBatchReceiverStream::builder(self.schema.clone(), BATCHES_AHEAD);
        let (sender, batches) = (stream.tx(), self.batches.clone());
        stream.spawn_blocking(move || {
            // A send fails once the query has stopped.
            _ = batches.read().try_for_each(|batch| sender.blocking_send(batch.map_err(to_engine_error)));
            Ok(())
        });
        stream.build()
    }
}
