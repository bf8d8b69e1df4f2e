//! `kindred import`: reads files once to learn their columns, and again to send them through COPY.

mod flags;
mod target;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::Bytes;
use futures::SinkExt;
use indicatif::{HumanCount, ProgressBar};
use kindred_catalog::SqlError;
use kindred_catalog::codec::Zone;
use kindred_engine::copy::Encoder;
use kindred_files::{Batches, Survey};
use tempfile::NamedTempFile;
use tokio::sync::mpsc;
use tokio::task::{block_in_place, spawn_blocking};
use tokio_postgres::Transaction;

pub use self::flags::ImportFlags;
use self::target::{Target, quoted};
use crate::client::{self, explained, reported};
use crate::demo::progress_bar;

const PARTS_AHEAD: usize = 4;

/// Tells the user something that is not the result.
fn say(line: &str) {
    _ = writeln!(std::io::stderr(), "{line}");
}

fn failure(error: SqlError) -> anyhow::Error {
    explained(&error.message, error.context.as_deref(), error.detail.as_deref(), error.hint.as_deref())
}

pub async fn run(flags: &ImportFlags) -> Result<()> {
    let options = flags.options().map_err(failure)?;
    let mut client = client::connect(flags.url.as_deref()).await?;
    let spooled = flags.files.iter().map(|path| spool(path)).collect::<Result<Vec<_>>>()?;
    let readable = |(path, copy): (&PathBuf, &Option<NamedTempFile>)| {
        copy.as_ref().map_or(path.clone(), |copy| copy.path().to_owned())
    };
    let paths: Vec<_> = flags.files.iter().zip(&spooled).map(readable).collect();

    let spinner = ProgressBar::new_spinner();
    let show = |rows| {
        spinner.set_message(format!("Looking at the files: {} rows", HumanCount(rows)));
        Ok(())
    };
    let survey = block_in_place(|| Survey::of(&paths, options, &show));
    spinner.finish_and_clear();
    let survey = Arc::new(survey.map_err(failure)?);
    survey.notes.iter().for_each(|note| say(note));

    let transaction = client.transaction().await.map_err(reported)?;
    let target = Target::open(&transaction, flags, &survey).await?;
    let rows = load(&transaction, &target, survey).await.context("nothing was loaded")?;
    transaction.commit().await.map_err(reported)?;
    let noun = if rows == 1 { "row" } else { "rows" };
    // The rows are in, whether or not anybody reads this.
    _ = writeln!(std::io::stdout(), "Loaded {} {noun} into {}.", HumanCount(rows), flags.table);
    Ok(())
}

/// Copies standard input or a pipe to a file, which can be read twice.
fn spool(path: &Path) -> Result<Option<NamedTempFile>> {
    let mut input: Box<dyn std::io::Read> = match path.metadata() {
        _ if path == Path::new("-") => Box::new(std::io::stdin()),
        Ok(found) if !found.is_file() && !found.is_dir() => Box::new(std::fs::File::open(path)?),
        _ => return Ok(None),
    };
    let mut copy = NamedTempFile::with_prefix("input-")?;
    std::io::copy(&mut input, &mut copy).with_context(|| format!("could not read {}", path.display()))?;
    Ok(Some(copy))
}

async fn load(transaction: &Transaction<'_>, target: &Target, survey: Arc<Survey>) -> Result<u64> {
    let zone = Zone::parse(transaction.query_one("SHOW TimeZone", &[]).await.map_err(reported)?.get(0))?;
    let wanted: Vec<_> =
        target.columns.iter().map(|(position, (_, sql_type))| (*position, *sql_type)).collect();
    let bar = progress_bar("Loading".to_owned(), survey.rows);
    let batches = Batches::new(survey, &wanted, zone).map_err(failure)?;
    batches.notes.iter().for_each(|note| say(note));

    let columns: Vec<_> = target.columns.iter().map(|(_, column)| column.clone()).collect();
    let names: Vec<_> = columns.iter().map(|(name, _)| quoted(name)).collect();
    let statement = format!("COPY {} ({}) FROM STDIN (FORMAT binary)", target.table, names.join(", "));
    let mut sink = pin!(transaction.copy_in(&statement).await.map_err(reported)?);
    let (sender, mut parts) = mpsc::channel(PARTS_AHEAD);
    let reading = spawn_blocking(move || {
        let encoder = Encoder::binary(columns);
        let rows = batches.read().map(|batch| encoder.rows(&batch?));
        // A send fails once the load has.
        _ = [encoder.start()]
            .into_iter()
            .chain(rows)
            .chain([encoder.end()])
            .try_for_each(|part| sender.blocking_send(part));
    });
    while let Some(part) = parts.recv().await {
        let part = part.map_err(failure)?;
        // The member has refused the data, and says why at the end.
        if sink.send(Bytes::from(part.bytes)).await.is_err() {
            return Err(sink
                .finish()
                .await
                .map_or_else(reported, |_| anyhow::anyhow!("the member ended the load early")));
        }
        bar.inc(part.rows);
    }
    reading.await?;
    let rows = sink.finish().await.map_err(reported);
    bar.finish_and_clear();
    rows
}
