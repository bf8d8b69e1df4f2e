//! SELECT ... FOR UPDATE and its kin.
//!
//! Invariant: every row that comes out is locked and is still as the snapshot saw it. Rows are locked
//! in the query's order, and no more of them than OFFSET and LIMIT need.

use datafusion::sql::sqlparser::ast::NonBlock;
use futures::TryStreamExt;
use kindred_catalog::{Result, SqlError, SqlState};
use kindred_cluster::Wait;
use kindred_planner::sql::writes::Lock;
use kindred_storage::{Chunk, LockMode};

use super::chunks::{KEYS_PER_REQUEST, filter, of_batch, project};
use crate::context::Context;

/// How many locked rows a first try at SKIP LOCKED allows for, which spares it a sort of all rows.
const SPARE_ROWS: usize = 256;

pub async fn run(context: &Context<'_>, lock: &Lock) -> Result<()> {
    let wanted = lock.fetch.map(|rows| rows + lock.skip);
    let skips = lock.tables.iter().any(|table| table.instead_of_waiting == Some(NonBlock::SkipLocked));
    let mut candidates = wanted.map(|rows| if skips { rows + SPARE_ROWS } else { rows });
    let locked = loop {
        match lock_first(context, lock, candidates, wanted.unwrap_or(usize::MAX)).await? {
            Some(locked) => break locked,
            None => candidates = None,
        }
    };
    let (mut skip, columns) = (lock.skip, Vec::from_iter(0..lock.output.width()));
    let after_offset = |rows: Chunk| {
        let skipped = skip.min(rows.rows);
        skip -= skipped;
        project(&rows.slice(skipped, rows.rows - skipped), &columns)
    };
    lock.output.fill(locked.into_iter().map(after_offset).collect());
    Ok(())
}

/// `None` if `candidates` were too few.
async fn lock_first(
    context: &Context<'_>,
    lock: &Lock,
    candidates: Option<usize>,
    mut wanted: usize,
) -> Result<Option<Vec<Chunk>>> {
    let (mut batches, mut locked, mut seen) =
        (context.run(&lock.candidates(candidates)).await?, Vec::new(), 0);
    let mut is_stale = false;
    while wanted > 0
        && let Some(mut rest) = batches.try_next().await?.map(of_batch)
    {
        seen += rest.rows;
        while wanted > 0 && rest.rows > 0 {
            let count = wanted.min(rest.rows).min(KEYS_PER_REQUEST);
            let rows = lock_rows(context, lock, rest.slice(0, count), &mut is_stale).await?;
            (rest, wanted) = (rest.slice(count, rest.rows - count), wanted - rows.rows);
            locked.extend((rows.rows > 0).then_some(rows));
        }
    }
    // Only now, so that the next try finds all of these rows as it left them.
    if is_stale {
        return Err(context.statement.stale());
    }
    Ok((wanted == 0 || Some(seen) != candidates).then_some(locked))
}

/// Returns those of `rows` that were not skipped.
async fn lock_rows(
    context: &Context<'_>,
    lock: &Lock,
    mut rows: Chunk,
    is_stale: &mut bool,
) -> Result<Chunk> {
    let mut first_key = lock.output.width();
    for locked in &lock.tables {
        let columns = Vec::from_iter(first_key..first_key + locked.table.sort_columns().len());
        first_key += columns.len();
        let wait = match locked.instead_of_waiting {
            None => Wait::UntilFree,
            Some(NonBlock::Nowait) => Wait::Never,
            Some(NonBlock::SkipLocked) => Wait::Skip,
        };
        let keys = project(&rows, &columns);
        let fetched = match context.statement.lock(&locked.table, &keys, locked.mode, wait, false).await {
            Err(error) if error.state == SqlState::LOCK_NOT_AVAILABLE && wait == Wait::Never => {
                let message = format!("could not obtain lock on row in relation \"{}\"", locked.table.name);
                return Err(SqlError::new(error.state, message));
            }
            fetched => fetched?,
        };
        let are_all_there = fetched.present.len() + fetched.skipped.len() == keys.rows;
        *is_stale |= fetched.is_changed && !(locked.mode == LockMode::KeyShare && are_all_there);
        let mut is_kept = vec![true; rows.rows];
        fetched.skipped.iter().for_each(|&row| is_kept[row as usize] = false);
        rows = filter(&rows, &is_kept.into())?;
    }
    Ok(rows)
}
