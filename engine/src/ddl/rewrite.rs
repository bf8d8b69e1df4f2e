//! Puts a draft into the catalog, and makes the table's rows fit it.
//!
//! Invariant: a table that exists is changed only under its lock, and with a sight of all its rows.
//! If its shape changes, or a key needs a hidden table that is not there, every row is copied into
//! fresh storage. Readers keep the old storage until the commit.

use std::sync::Arc;

use arrow::array::{Array, RecordBatch};
use futures::TryStreamExt;
use kindred_catalog::{Column, Object, Result, SqlError, SqlState, Table, TableId};
use kindred_cluster::fresh_id;
use kindred_planner::sql::BoundQuery;
use kindred_storage::Chunk;

use super::Job;
use super::constraints::contains_nulls;
use super::draft::{Built, Draft, names_of};
use super::expressions::{numbered, own_reference};
use crate::dml::{RowExpression, TableChange, TableRules};
use crate::system_views::tell_of_skew;

/// Where a column's values come from when a table is filled.
pub(super) enum Source<'a> {
    Column(usize),
    Computed(&'a RowExpression),
    Default,
}

impl Job<'_, '_> {
    /// Waits for the table's writers, and keeps new ones out.
    pub(super) async fn lock(&mut self, table: &Table) -> Result<()> {
        self.context.statement = self.context.statement.lock_table(table).await?;
        Ok(())
    }

    pub(super) async fn open(&mut self, table: &Arc<Table>) -> Result<Draft> {
        self.lock(table).await?;
        Ok(Draft::of(table))
    }

    pub(super) async fn apply(&mut self, draft: Draft) -> Result<Arc<Table>> {
        let built = draft.build()?;
        self.warn_of_hops(&draft, &built.table);
        self.tell_parents(&draft).await?;
        let Some(old) = &draft.old else { return self.put_table(built, true) };
        let catalog = self.catalog();
        let is_stored =
            |table: &Table| catalog.table(table.object).is_some_and(|now| now.has_shape_of(table));
        let keeps_rows =
            draft.conversions.is_empty() && built.hidden.iter().chain([&built.table]).all(is_stored);
        for (position, (new, was)) in built.table.columns.iter().zip(&old.columns).enumerate() {
            if keeps_rows && was.nullable && !new.nullable {
                self.verify_not_null(old, position).await?;
            }
        }
        let table =
            if keeps_rows { self.put_table(built, false)? } else { self.rewrite(&draft, old, built).await? };
        for check in table.checks.iter().filter(|check| draft.unverified.contains(&check.name)) {
            self.verify_check(&table, check).await?;
        }
        for key in table.foreign_keys.iter().filter(|key| draft.unverified.contains(&key.name)) {
            self.verify_foreign_key(&table, key).await?;
        }
        if let Some(key) = old.primary_key.as_ref().filter(|&key| table.primary_key.as_ref() != Some(key)) {
            self.check_views_without_key(&table, &key.name)?;
        }
        self.verify_children(&draft).await?;
        self.prune_comments(&table)?;
        Ok(table)
    }

    fn warn_of_hops(&mut self, draft: &Draft, table: &Table) {
        for key in draft.keys.iter().filter(|key| key.omits_affinity_of(table)) {
            let was_so = |old: &Arc<Table>| {
                old.unique_keys.iter().any(|known| known.hidden_table == key.hidden_table)
                    && key.omits_affinity_of(old)
            };
            if !draft.old.as_ref().is_some_and(was_so) {
                let affinity: Vec<_> = table.affinity().iter().map(|&at| table.columns[at].id).collect();
                let message =
                    format!("key \"{}\" omits the affinity, so it costs each write an extra hop", key.name);
                let hint = format!(
                    "A key that includes ({}) is checked where the row is.",
                    names_of(table, &affinity).join(", ")
                );
                self.notify(SqlError::new(SqlState::SUCCESSFUL_COMPLETION, message).hint(hint));
            }
        }
    }

    /// Gives the parent of each new foreign key a new revision, so that its writers learn of the key.
    async fn tell_parents(&mut self, draft: &Draft) -> Result<()> {
        let old_keys = draft.old.as_ref().map_or(&[][..], |old| &old.foreign_keys);
        let is_news = |key| !old_keys.contains(key) || draft.unverified.contains(&key.name);
        let mut parents: Vec<_> =
            draft.table.foreign_keys.iter().filter(|key| is_news(key)).map(|key| key.parent).collect();
        parents.retain(|&parent| parent != draft.table.object);
        parents.sort();
        parents.dedup();
        // Should a parent have changed since the key was checked against it, locking fails.
        let catalog = self.catalog();
        for parent in parents.into_iter().filter_map(|parent| catalog.table(parent)) {
            self.lock(parent).await?;
            self.put(Object::Table(parent.clone()))?;
        }
        Ok(())
    }

    /// Tests the foreign keys that refer to a retyped column.
    async fn verify_children(&mut self, draft: &Draft) -> Result<()> {
        let is_retyped = |column| draft.conversions.iter().any(|(retyped, _)| retyped == column);
        for child in self.catalog().tables() {
            let keys = child.foreign_keys.iter().filter(|key| key.parent == draft.table.object);
            for key in keys.filter(|key| key.parent_columns.iter().any(is_retyped)) {
                self.lock(child).await?;
                self.verify_foreign_key(child, key).await?;
            }
        }
        Ok(())
    }

    /// With `is_fresh`, the table and its hidden tables start empty.
    fn put_table(&mut self, Built { table, hidden }: Built, is_fresh: bool) -> Result<Arc<Table>> {
        let catalog = self.catalog();
        let old_keys = catalog.table(table.object).into_iter().flat_map(|old| &old.unique_keys);
        for key in old_keys.filter(|key| hidden.iter().all(|kept| kept.object != key.hidden_table)) {
            self.context.statement.remove(key.hidden_table);
        }
        let object = table.object;
        for table in hidden.into_iter().chain([table]) {
            let kept = catalog.table(table.object).filter(|_| !is_fresh);
            let id = kept.map_or_else(|| TableId(fresh_id()), |kept| kept.id);
            self.put(Object::Table(Arc::new(Table { id, ..table })))?;
        }
        self.catalog()
            .table(object)
            .cloned()
            .ok_or_else(|| SqlError::internal("a table that was put is missing"))
    }

    async fn rewrite(&mut self, draft: &Draft, old: &Arc<Table>, built: Built) -> Result<Arc<Table>> {
        let every_column = numbered(old.visible_columns().iter().map(|column| column.id));
        let old_rows = self
            .context
            .own_query("SELECT * FROM pg_own.t".to_owned(), vec![own_reference("t", old, &every_column)])?;
        let table = self.put_table(built, true)?;
        let source = |id| match draft.conversions.iter().find(|(retyped, _)| *retyped == id) {
            Some((_, conversion)) => Source::Computed(conversion),
            None => old.position_of(id).map_or(Source::Default, Source::Column),
        };
        let sources: Vec<_> = table.visible_columns().iter().map(|column| source(column.id)).collect();
        // The rows passed these once, or are tested against them afterwards.
        let mut bare = Table { checks: Vec::new(), foreign_keys: Vec::new(), ..Table::clone(&table) };
        for column in &mut bare.columns {
            column.default = draft
                .added
                .iter()
                .find(|added| added.id == column.id)
                .and_then(|added| added.default.clone());
        }
        self.fill(&Arc::new(bare), &old_rows, &sources).await.map_err(as_duplicate)?;
        self.step().await?;
        Ok(table)
    }

    /// Inserts the rows of a query, and returns how many there were.
    pub(super) async fn fill(
        &self,
        table: &Arc<Table>,
        query: &BoundQuery,
        sources: &[Source<'_>],
    ) -> Result<usize> {
        let context = &*self.context;
        let rules = TableRules::new(context, table)?;
        let mut change = TableChange::new(context, &rules);
        let as_is = |(source, column): (&Source, &Column)| match source {
            Source::Column(at) if column.nullable => Some(Some(*at)),
            _ => None,
        };
        let (mut count, mut batches) = match sources.iter().zip(&table.columns).map(as_is).collect() {
            Some(given) => change.insert_at_source(context, query, given).await?,
            None => (0, context.run(query).await?),
        };
        while let Some((_, columns, rows)) = batches.try_next().await?.map(RecordBatch::into_parts) {
            let old = Chunk { columns, rows };
            let given = sources.iter().map(|source| match source {
                Source::Column(at) => Ok(Some(old.columns[*at].clone())),
                Source::Computed(value) => value.evaluate(&old, &[], context.now).map(Some),
                Source::Default => Ok(None),
            });
            let given = given.collect::<Result<_>>()?;
            let new = rules.complete(context, given, rows).await?;
            let has_bad_nulls =
                |at: &usize| !table.columns[*at].nullable && new.columns[*at].null_count() > 0;
            if let Some(position) = (0..new.columns.len()).find(has_bad_nulls) {
                return Err(contains_nulls(table, position));
            }
            change.insert(new, None).await?;
            count += rows;
        }
        change.finish(context).await?;
        tell_of_skew(context, table, count).await;
        Ok(count)
    }
}

/// Words a writer's complaint of a duplicate as being about the rows that were there.
fn as_duplicate(error: SqlError) -> SqlError {
    match (error.state, error.message.split_once('"'), &error.detail) {
        (SqlState::UNIQUE_VIOLATION, Some((_, name)), Some(detail)) => {
            let detail = detail
                .strip_suffix("already exists.")
                .map_or(detail.clone(), |key| format!("{key}is duplicated."));
            SqlError::new(error.state, format!("could not create unique index \"{name}")).detail(detail)
        }
        _ => error,
    }
}
