//! Runs a COPY TO: batches are encoded side by side on the query threads, and sent in their order.

use std::sync::Arc;

use arrow::array::RecordBatch;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use kindred_catalog::{Object, Result, SqlError, SqlState};
use kindred_files::{ParquetWriter, file_error};
use kindred_wire::{CopyData, CopyLayout, Outcome, Rows};
use tokio::io::AsyncWriteExt;

use crate::context::{Batches, Context};
use crate::copy::{CopyTo, Encoder};

/// Few enough that a part's text stays in cache.
const PART_ROWS: usize = 4096;
const MESSAGE_BYTES_MAX: usize = 1 << 20;

type Parts = BoxStream<'static, Result<CopyData>>;

/// Refuses the statement before its query has run.
pub fn check(context: &Context<'_>, copy: &CopyTo) -> Result<()> {
    if let Some(file) = &copy.file {
        context.rights.require_superuser("write a member's files")?;
        if std::path::Path::new(file).is_relative() {
            return Err(SqlError::new(SqlState::INVALID_NAME, "relative path not allowed for COPY to file"));
        }
    }
    let Some((schema, name)) = copy.table.as_ref().map(|table| context.split(table)).transpose()? else {
        return Ok(());
    };
    match context.lookup(schema.as_deref(), &name) {
        Some(Object::View(_)) => {
            Err(SqlError::new(SqlState::WRONG_OBJECT_TYPE, format!("cannot copy from view \"{name}\""))
                .hint("Use COPY (SELECT ...) TO."))
        }
        _ => Ok(()),
    }
}

pub async fn start(context: &Context<'_>, copy: &CopyTo, queried: Outcome) -> Result<Outcome> {
    let Outcome::Rows(Rows { columns, batches, .. }) = queried else {
        return Err(SqlError::new(
            SqlState::FEATURE_NOT_SUPPORTED,
            "COPY query must have a RETURNING clause",
        ));
    };
    let layout = CopyLayout { columns: columns.len(), is_binary: copy.is_binary() };
    let mut parts = if copy.is_parquet() {
        parquet(context, ParquetWriter::new(&columns)?, batches, copy.file.is_none())
    } else {
        encoded(context, Arc::new(copy.encoder(columns, context.settings.zone())?), batches)?
    };
    let Some(path) = &copy.file else { return Ok(Outcome::CopyOut(layout, parts)) };
    let failed = |error| file_error("write", path.as_ref(), &error);
    let (mut file, mut rows) = (tokio::fs::File::create(path).await.map_err(failed)?, 0);
    while let Some(part) = parts.try_next().await? {
        file.write_all(&part.bytes).await.map_err(failed)?;
        rows += part.rows;
    }
    file.flush().await.map_err(failed).map(|()| Outcome::Done(format!("COPY {rows}")))
}

fn encoded(context: &Context<'_>, encoder: Arc<Encoder>, batches: Batches) -> Result<Parts> {
    let (start, end) = (encoder.start()?, encoder.end()?);
    let pool = &context.engine.pool;
    let (threads, handle) = (pool.threads, pool.handle.clone());
    let cut = |batch: RecordBatch| {
        let starts = (0..batch.num_rows()).step_by(PART_ROWS);
        stream::iter(starts).map(move |start| Ok(batch.slice(start, PART_ROWS.min(batch.num_rows() - start))))
    };
    let encode = move |batch: RecordBatch| {
        let encoder = encoder.clone();
        let task = handle.spawn(async move { encoder.rows(&batch) });
        async move { task.await.map_err(SqlError::internal)? }
    };
    let rows = batches.map_ok(cut).try_flatten().map_ok(encode).try_buffered(4 * threads);
    Ok(stream::iter([Ok(start)]).chain(rows).chain(stream::iter([Ok(end)])).boxed())
}

fn parquet(context: &Context<'_>, writer: ParquetWriter, batches: Batches, is_framed: bool) -> Parts {
    let handle = context.engine.pool.handle.clone();
    let next = move |state: Option<(ParquetWriter, Batches)>| {
        let handle = handle.clone();
        async move {
            let Some((mut writer, mut batches)) = state else { return Ok(None) };
            let batch = batches.try_next().await?;
            let write = handle.spawn(async move {
                let bytes = match &batch {
                    Some(batch) => writer.write(batch)?,
                    None => writer.finish()?,
                };
                let mut data = CopyData::new(is_framed, bytes.len());
                bytes
                    .chunks(MESSAGE_BYTES_MAX)
                    .try_for_each(|piece| data.push(|out| out.extend_from_slice(piece)))?;
                data.rows = batch.as_ref().map_or(0, RecordBatch::num_rows) as u64;
                Ok(Some((data, batch.map(|_| (writer, batches)))))
            });
            write.await.map_err(SqlError::internal)?
        }
    };
    stream::try_unfold(Some((writer, batches)), next).boxed()
}
