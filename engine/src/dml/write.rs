//! Runs one INSERT, UPDATE, DELETE or MERGE: its rows stream from its query into a `TableChange`.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, StringArray, new_null_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::interleave;
use arrow::datatypes::Int32Type;
use futures::TryStreamExt;
use kindred_catalog::{Result, SqlError, SqlState};
use kindred_planner::sql::writes::{
    Action, Assigned, Change, Conflict, InsertSource, PolicyTest, PolicyTests, Work, Write,
};
use kindred_storage::Chunk;

use super::change::TableChange;
use super::chunks::{KeySet, filter, of_batch};
use super::conflicts::Upsert;
use super::foreign_keys::Duty;
use super::rules::TableRules;
use crate::context::Context;
use crate::system_views::tell_of_skew;

pub struct Writing<'a> {
    pub context: &'a Context<'a>,
    pub rules: Arc<TableRules>,
    pub tests: &'a PolicyTests,
    change: TableChange,
    /// The stored keys that the statement has changed so far, if it may come to one again.
    touched: Option<&'a mut KeySet>,
    /// The input of RETURNING.
    returned: Option<Vec<Chunk>>,
    count: usize,
}

/// Whether the write must remember its keys even if it is the statement's only one.
pub fn may_repeat(write: &Write) -> bool {
    matches!(&write.work, Work::Change(change) if change.may_repeat)
}

/// Returns the number of rows written, and what foreign keys ask at the end of the statement.
pub async fn run(
    context: &Context<'_>,
    write: &Write,
    touched: Option<&mut KeySet>,
) -> Result<(usize, Vec<Duty>)> {
    let rules = TableRules::new(context, &write.table)?;
    let mut change = TableChange::new(context, &rules);
    if matches!(write.work, Work::Insert(..)) {
        change = change.of_locked_rows();
    }
    let returned = write.returning.as_ref().map(|_| Vec::new());
    let mut writing = Writing { context, rules, tests: &write.tests, change, touched, returned, count: 0 };
    match &write.work {
        Work::Insert(sources, conflict) => writing.insert_from(sources, conflict.as_deref()).await?,
        Work::Change(change) => writing.change_from(change).await?,
    }
    let duties = writing.change.write_out().await?;
    if matches!(write.work, Work::Insert(..)) {
        tell_of_skew(context, &write.table, writing.count).await;
    }
    if let Some((returning, rows)) = write.returning.as_ref().zip(writing.returned) {
        returning.input.fill(rows);
        returning.output.fill(super::derive(context, &returning.rows).await?);
    }
    Ok((writing.count, duties))
}

pub fn affected_twice(command: &str, hint: &str) -> SqlError {
    let message = format!("{command} command cannot affect row a second time");
    SqlError::new(SqlState::CARDINALITY_VIOLATION, message).hint(hint)
}

impl Writing<'_> {
    async fn insert_from(&mut self, sources: &[InsertSource], conflict: Option<&Conflict>) -> Result<()> {
        let mut upsert = conflict.map(|conflict| Upsert::new(&self.rules, conflict));
        for source in sources {
            let mut batches = if upsert.is_none()
                && self.returned.is_none()
                && self.touched.is_none()
                && self.tests.inserted.is_none()
            {
                let mut given = vec![None; self.rules.table.visible_columns().len()];
                source.assigned.iter().for_each(|assigned| given[assigned.column] = assigned.value);
                let (count, rest) =
                    Box::pin(self.change.insert_at_source(self.context, &source.query, given)).await?;
                self.count += count;
                rest
            } else {
                self.context.run(&source.query).await?
            };
            while let Some(given) = batches.try_next().await?.map(of_batch) {
                let mut new = self.new_rows(&given, &source.assigned).await?;
                for (column, gaps) in &source.gaps {
                    let defaults = self.rules.default(self.context, *column, gaps.count_set_bits()).await?;
                    new.columns[*column] = fill(&new.columns[*column], gaps, &defaults)?;
                }
                self.test(&self.tests.inserted, &new).await?;
                match &mut upsert {
                    Some(upsert) => Box::pin(upsert.take(self, &new)).await?,
                    None => self.insert_proposed(new).await?,
                }
            }
        }
        Ok(())
    }

    async fn change_from(&mut self, change: &Change) -> Result<()> {
        let mut batches = self.context.run(&change.query).await?;
        while let Some(batch) = batches.try_next().await?.map(of_batch) {
            for (number, action) in (0..).zip(&change.actions) {
                let mut rows = batch.clone();
                if let Some(choice) = change.choice {
                    let choices = batch.columns[choice].as_primitive::<Int32Type>().values();
                    rows = filter(&batch, &choices.iter().map(|&choice| choice == number).collect())?;
                }
                if !matches!(action, Action::Insert(_)) {
                    let (count, untouched) = (rows.rows, self.untouched(rows)?);
                    if untouched.rows < count && change.choice.is_some() {
                        let hint = "Ensure that not more than one source row matches any one target row.";
                        return Err(affected_twice("MERGE", hint));
                    }
                    rows = untouched;
                }
                let others = &rows.columns[change.others.clone()];
                match action {
                    _ if rows.rows == 0 => {}
                    Action::Insert(assigned) => {
                        let new = self.new_rows(&rows, assigned).await?;
                        self.test(&self.tests.inserted, &new).await?;
                        self.insert(new, others).await?
                    }
                    Action::Update(assigned) => {
                        self.test(&self.tests.to_update, &rows).await?;
                        self.update(&rows, assigned, others).await?
                    }
                    Action::Delete => {
                        self.test(&self.tests.to_delete, &rows).await?;
                        let old = self.old_rows(&rows);
                        self.note("DELETE", Some(&old), None, others);
                        self.change.delete(&old).await?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Fails if a policy rules out one of `rows`, which start with the table's visible columns.
    pub async fn test(&self, test: &Option<PolicyTest>, rows: &Chunk) -> Result<()> {
        let Some(PolicyTest { input, verdicts, complaints }) = test else { return Ok(()) };
        input.fill(vec![Chunk { columns: rows.columns[..input.width()].to_vec(), rows: rows.rows }]);
        let verdicts = super::derive(self.context, verdicts).await?;
        let fails =
            |at: usize| verdicts.iter().any(|own| own.columns[at].as_boolean().true_count() < own.rows);
        (0..complaints.len()).find(|&at| fails(at)).map_or(Ok(()), |at| Err(complaints[at].clone()))
    }

    /// Those that the statement has not changed yet, each once. They count as changed from now on.
    pub fn untouched(&mut self, rows: Chunk) -> Result<Chunk> {
        match &mut self.touched {
            Some(touched) => filter(&rows, &touched.insert_all(&rows.project(&self.rules.stored_key))?),
            None => Ok(rows),
        }
    }

    /// Not so if another part of the statement writes to the table, which the snapshot does not show.
    pub fn sees_all_own_writes(&self) -> bool {
        self.touched.is_none()
    }

    /// Sets aside what has been returned so far, for `return_in_order`.
    pub fn take_returned(&mut self) -> Vec<Chunk> {
        self.returned.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Sorts the rows returned since `earlier` by their `ranks`. Clients match them to the rows that
    /// they proposed by position.
    pub fn return_in_order(&mut self, mut earlier: Vec<Chunk>, ranks: &[i64]) -> Result<()> {
        let Some(returned) = &mut self.returned else { return Ok(()) };
        if !ranks.is_sorted() {
            let mut order = Vec::from_iter(0..ranks.len() as u32);
            order.sort_by_key(|&row| ranks[row as usize]);
            *returned = vec![Chunk::concat(returned)?.take(order)?];
        }
        earlier.append(returned);
        *returned = earlier;
        Ok(())
    }

    fn old_rows(&self, rows: &Chunk) -> Chunk {
        Chunk { columns: rows.columns[..self.rules.table.columns.len()].to_vec(), rows: rows.rows }
    }

    async fn new_rows(&self, values: &Chunk, assigned: &[Assigned]) -> Result<Chunk> {
        let mut given = vec![None; self.rules.table.visible_columns().len()];
        for Assigned { column, value } in assigned {
            given[*column] = value.map(|value| values.columns[value].clone());
        }
        let mut new = self.rules.complete(self.context, given, values.rows).await?;
        self.context.statement.add_row_ids(&self.rules.table, &mut new).await?;
        Ok(new)
    }

    /// Inserts for an INSERT, and keeps a later part of the statement from changing the rows again.
    pub async fn insert_proposed(&mut self, new: Chunk) -> Result<()> {
        if let Some(touched) = &mut self.touched {
            touched.insert_all(&new.project(&self.rules.stored_key))?;
        }
        self.insert(new, &[]).await
    }

    async fn insert(&mut self, new: Chunk, others: &[ArrayRef]) -> Result<()> {
        self.note("INSERT", None, Some(&new), others);
        self.change.insert(new, None).await
    }

    /// Each of `rows` is a whole old row, followed by values.
    pub async fn update(&mut self, rows: &Chunk, assigned: &[Assigned], others: &[ArrayRef]) -> Result<()> {
        let old = self.old_rows(rows);
        let mut new = old.clone();
        for Assigned { column, value } in assigned {
            new.columns[*column] = match value {
                Some(value) => rows.columns[*value].clone(),
                None => self.rules.default(self.context, *column, rows.rows).await?,
            };
        }
        self.test(&self.tests.updated, &new).await?;
        self.note("UPDATE", Some(&old), Some(&new), others);
        self.change.update(&old, new).await
    }

    fn note(&mut self, action: &str, old: Option<&Chunk>, new: Option<&Chunk>, others: &[ArrayRef]) {
        let rows = new.or(old).map_or(0, |changed| changed.rows);
        self.count += rows;
        let Some(returned) = self.returned.as_mut().filter(|_| rows > 0) else { return };
        let (visible, mut columns) = (self.rules.table.visible_columns(), Vec::new());
        for version in [new.or(old), old, new] {
            match version {
                Some(version) => columns.extend_from_slice(&version.columns[..visible.len()]),
                None => columns
                    .extend(visible.iter().map(|column| new_null_array(&column.sql_type.arrow(), rows))),
            }
        }
        columns.extend_from_slice(others);
        columns.push(Arc::new(StringArray::new_repeated(action, rows)));
        returned.push(Chunk { columns, rows });
    }
}

/// Puts `defaults` into the `gaps` of `values`.
fn fill(values: &ArrayRef, gaps: &BooleanBuffer, defaults: &ArrayRef) -> Result<ArrayRef> {
    let mut next_default = 0..;
    let pick = |(row, is_gap)| if is_gap { (1, next_default.next().unwrap_or_default()) } else { (0, row) };
    Ok(interleave(&[values, defaults], &gaps.iter().enumerate().map(pick).collect::<Vec<_>>())?)
}
