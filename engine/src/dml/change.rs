//! One statement's changes to one table, with all that its constraints add.
//!
//! Invariant: nothing is claimed before the end. Then old rows go before new ones come, and the table
//! before its hidden tables, so a key need only be unique once the whole statement has run.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::buffer::BooleanBuffer;
use futures::{StreamExt, TryStreamExt, stream};
use kindred_catalog::codec::Zone;
use kindred_catalog::{Result, SqlError, Table};
use kindred_cluster::{Statement, TableWriter};
use kindred_planner::sql::BoundQuery;
use kindred_storage::{Chunk, Intent, LockMode};

use super::chunks::{self, changed, filter, project, without_nulls};
use super::delegated;
use super::foreign_keys::{self, Duty, Tracker};
use super::rules::{TableRules, UniqueRule};
use crate::context::{Batches, Context};

/// Old rows have all the table's columns, its row id too, and each may come only once.
/// `TableRules::complete` gives new rows their defaults.
pub struct TableChange {
    rules: Arc<TableRules>,
    origin: Origin,
    now: i64,
    rows: Writers,
    /// For each unique key.
    hidden_rows: Vec<Writers>,
    foreign_keys: Tracker,
}

/// What starting a writer takes.
struct Origin {
    statement: Statement,
    zone: Zone,
    has_locks: bool,
    may_quote_rows: bool,
}

impl Origin {
    /// A violation's detail shows values that the role may not be allowed to read.
    fn told(&self, error: SqlError) -> SqlError {
        if self.may_quote_rows || !error.state.as_str().starts_with("23") {
            error
        } else {
            error.without_detail()
        }
    }
}

/// Those of one table, in the order in which they finish. Each starts with its first row.
#[derive(Default)]
struct Writers([Option<Box<TableWriter>>; 3]);

#[derive(Clone, Copy)]
enum Fate {
    /// The key goes, which foreign keys must wait for.
    Removed,
    /// A new row will have the same key.
    Replaced,
    Added,
}

impl Writers {
    async fn write(
        &mut self,
        origin: &Origin,
        table: &Arc<Table>,
        fate: Fate,
        rows: Chunk,
        lines: Option<Vec<u64>>,
    ) -> Result<()> {
        if rows.rows == 0 {
            return Ok(());
        }
        self.writer(origin, table, fate).await?.write(rows, lines).await.map_err(|error| origin.told(error))
    }

    async fn writer(&mut self, origin: &Origin, table: &Arc<Table>, fate: Fate) -> Result<&mut TableWriter> {
        let intent = match fate {
            Fate::Removed => Intent::Delete(LockMode::Update),
            Fate::Replaced => Intent::Delete(LockMode::NoKeyUpdate),
            Fate::Added => Intent::Insert,
        };
        Ok(match &mut self.0[fate as usize] {
            Some(writer) => writer,
            empty => {
                let writer = origin.statement.writer(table, intent, origin.zone.clone()).await?;
                empty.insert(Box::new(if origin.has_locks { writer.of_locked_rows() } else { writer }))
            }
        })
    }

    async fn finish(&mut self, fate: Fate) -> Result<()> {
        match self.0[fate as usize].take() {
            Some(writer) => writer.finish().await.map(drop),
            None => Ok(()),
        }
    }
}

impl UniqueRule {
    /// The hidden rows of those of `rows` that are `wanted` and have any, and which those are.
    fn entries(
        &self,
        rules: &TableRules,
        rows: &Chunk,
        wanted: &BooleanBuffer,
    ) -> Result<(Chunk, BooleanBuffer)> {
        let values = project(rows, &self.columns);
        let kept = wanted & &without_nulls(&values);
        Ok((filter(&chunks::beside(&values, &rows.project(&rules.stored_key)), &kept)?, kept))
    }

    fn keys(&self, rules: &TableRules, rows: &Chunk, wanted: &BooleanBuffer) -> Result<Chunk> {
        Ok(project(&self.entries(rules, rows, wanted)?.0, &self.hidden.sort_columns()))
    }
}

impl TableChange {
    /// The old rows are to be those that the context's statement sees.
    pub fn new(context: &Context<'_>, rules: &Arc<TableRules>) -> Self {
        Self {
            rules: rules.clone(),
            origin: Origin {
                statement: context.statement.clone(),
                zone: context.settings.zone(),
                has_locks: false,
                may_quote_rows: context.sees_all_of(&rules.table),
            },
            now: context.now,
            rows: Writers::default(),
            hidden_rows: rules.unique_keys.iter().map(|_| Writers::default()).collect(),
            foreign_keys: Tracker::default(),
        }
    }

    /// Says that the old rows come from `Statement::lock`, and so may be newer than the snapshot.
    pub fn of_locked_rows(mut self) -> Self {
        self.origin.has_locks = true;
        self
    }

    /// Takes new rows, with or without row ids. For COPY, `lines` gives each one's line.
    pub async fn insert(&mut self, mut new: Chunk, lines: Option<Vec<u64>>) -> Result<()> {
        let Self { rules, origin, .. } = self;
        if new.rows == 0 {
            return Ok(());
        }
        origin.statement.add_row_ids(&rules.table, &mut new).await?;
        rules.check(&new, lines.as_deref(), &origin.zone, self.now).map_err(|error| origin.told(error))?;
        for (unique, writers) in rules.unique_keys.iter().zip(&mut self.hidden_rows) {
            // A NULL in the stored key is for the table's own writer to report.
            let keyed = without_nulls(&project(&new, rules.table.key_columns()));
            let (entries, kept) = unique.entries(rules, &new, &keyed)?;
            let lines = lines.as_ref().map(|lines| kept.set_indices().map(|row| lines[row]).collect());
            writers.write(origin, &unique.hidden, Fate::Added, entries, lines).await?;
        }
        self.foreign_keys.note(rules, None, Some(&new))?;
        self.rows.write(origin, &rules.table, Fate::Added, new, lines).await
    }

    /// Runs a query whose rows are to be inserted. `given` says where they have each visible column.
    ///
    /// If they can, the members that compute the rows send them straight to their holders. Returns the
    /// number of those, and the rows that are left for `insert`.
    pub async fn insert_at_source(
        &mut self,
        context: &Context<'_>,
        query: &BoundQuery,
        given: Vec<Option<usize>>,
    ) -> Result<(usize, Batches)> {
        let sources = query.rows.is_none().then(|| self.rules.sources_elsewhere(given)).flatten();
        let Some(sources) = sources else { return Ok((0, context.run(query).await?)) };
        let plan = context.plan(query).await?;
        if !plan.suits_sinks(context.statement.state().partition_map.partition_count()) {
            return Ok((0, context.execute(&plan)));
        }
        let writer = self.rows.writer(&self.origin, &self.rules.table, Fate::Added).await?;
        let ticket = delegated::ticket(writer, &self.rules, sources, &self.origin.zone, self.now).await?;
        let (mut receipts, mut count) = (context.execute(&plan.with_sinks(&ticket)?), 0);
        while let Some(batch) = receipts.try_next().await? {
            for receipt in batch.column(0).as_binary::<i32>().iter().flatten() {
                count += writer.add_receipt(receipt)? as usize;
            }
        }
        Ok((count, stream::empty().boxed()))
    }

    pub async fn delete(&mut self, old: &Chunk) -> Result<()> {
        let Self { rules, origin, .. } = self;
        for (unique, writers) in rules.unique_keys.iter().zip(&mut self.hidden_rows) {
            let keys = unique.keys(rules, old, &BooleanBuffer::new_set(old.rows))?;
            writers.write(origin, &unique.hidden, Fate::Removed, keys, None).await?;
        }
        self.foreign_keys.note(rules, Some(old), None)?;
        self.rows.write(origin, &rules.table, Fate::Removed, project(old, &rules.stored_key), None).await
    }

    /// `new` has the same row ids. It costs least if its unassigned columns are the very arrays of `old`.
    pub async fn update(&mut self, old: &Chunk, new: Chunk) -> Result<()> {
        let Self { rules, origin, .. } = self;
        if old.rows == 0 {
            return Ok(());
        }
        rules.check(&new, None, &origin.zone, self.now).map_err(|error| origin.told(error))?;
        self.rows.write(origin, &rules.table, Fate::Added, new.clone(), None).await?;
        let (keys, moved) = (project(old, &rules.stored_key), changed(old, &new, &rules.stored_key)?);
        if moved.count_set_bits() == 0 {
            self.rows.write(origin, &rules.table, Fate::Replaced, keys, None).await?;
        } else {
            self.rows.write(origin, &rules.table, Fate::Removed, filter(&keys, &moved)?, None).await?;
            self.rows.write(origin, &rules.table, Fate::Replaced, filter(&keys, &!&moved)?, None).await?;
        }
        for (unique, writers) in rules.unique_keys.iter().zip(&mut self.hidden_rows) {
            let differs = changed(old, &new, &unique.columns)?;
            let rewritten = &differs | &moved;
            if rewritten.count_set_bits() == 0 {
                continue;
            }
            for (fate, rows) in [
                (Fate::Removed, unique.keys(rules, old, &differs)?),
                (Fate::Replaced, unique.keys(rules, old, &(&moved & &!&differs))?),
                (Fate::Added, unique.entries(rules, &new, &rewritten)?.0),
            ] {
                writers.write(origin, &unique.hidden, fate, rows, None).await?;
            }
        }
        self.foreign_keys.note(rules, Some(old), Some(&new))
    }

    /// Writes the rows, then runs or defers what foreign keys ask.
    pub async fn finish(self, context: &Context<'_>) -> Result<()> {
        let duties = self.write_out().await?;
        if duties.is_empty() { Ok(()) } else { Box::pin(foreign_keys::settle(context, duties, true)).await }
    }

    /// Writes the rows, and returns what foreign keys ask at the end of the statement.
    pub(super) async fn write_out(mut self) -> Result<Vec<Duty>> {
        for fates in [&[Fate::Removed, Fate::Replaced][..], &[Fate::Added]] {
            for writers in std::iter::once(&mut self.rows).chain(&mut self.hidden_rows) {
                for &fate in fates {
                    writers.finish(fate).await.map_err(|error| self.origin.told(error))?;
                }
            }
        }
        Ok(self.foreign_keys.duties())
    }
}
