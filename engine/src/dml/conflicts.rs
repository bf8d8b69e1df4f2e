//! ON CONFLICT.
//!
//! Invariant: a proposed row is inserted only after its keys were found free under a lock, which
//! keeps them free. So concurrent upserts of one key take turns, and none fails.

use std::sync::Arc;

use arrow::array::{AsArray, Int64Array};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::Int64Type;
use kindred_catalog::keys::KeyBytes;
use kindred_catalog::{Result, SqlError, Table};
use kindred_cluster::{Fetched, Wait, violations};
use kindred_planner::sql::writes::{Arbiter, Assigned, Conflict, Derived, Slot};
use kindred_storage::{Chunk, LockMode};

use super::chunks::{KeySet, beside, filter, pieces, project, without_nulls};
use super::rules::TableRules;
use super::write::{Writing, affected_twice};

pub struct Upsert<'a> {
    conflict: &'a Conflict,
    keys: Vec<Key>,
}

/// One of the unique keys that decide.
struct Key {
    /// The table itself or a hidden one.
    holder: Arc<Table>,
    /// Where the table has the holder's stored key.
    columns: Vec<usize>,
    /// The values that the statement has inserted or updated.
    written: KeySet,
}

impl Key {
    /// The keys of the rows that have one and are `wanted`, and the positions of those rows.
    fn of(&self, rows: &Chunk, wanted: &BooleanBuffer) -> Result<(Chunk, Vec<u32>)> {
        let keys = project(rows, &self.columns);
        let kept = wanted & &without_nulls(&keys);
        Ok((filter(&keys, &kept)?, kept.set_indices_u32().collect()))
    }
}

async fn lock(writing: &Writing<'_>, table: &Arc<Table>, keys: &Chunk, wants_rows: bool) -> Result<Fetched> {
    writing.context.statement.lock(table, keys, LockMode::NoKeyUpdate, Wait::UntilFree, wants_rows).await
}

fn repeated() -> SqlError {
    let hint = "Ensure that no rows proposed for insertion within the same command have duplicate constrained values.";
    affected_twice("ON CONFLICT DO UPDATE", hint)
}

impl<'a> Upsert<'a> {
    pub fn new(rules: &TableRules, conflict: &'a Conflict) -> Self {
        let key = |arbiter: &Arbiter| {
            let (holder, columns) = match *arbiter {
                Arbiter::StoredKey => (rules.table.clone(), rules.stored_key.clone()),
                Arbiter::UniqueKey(at) => {
                    let unique = &rules.unique_keys[at];
                    (
                        unique.hidden.clone(),
                        unique.hidden.sort_columns().iter().map(|&at| unique.columns[at]).collect(),
                    )
                }
            };
            Key { holder, columns, written: KeySet::default() }
        };
        Self { conflict, keys: conflict.arbiters.iter().map(key).collect() }
    }

    pub async fn take(&mut self, writing: &mut Writing<'_>, proposed: &Chunk) -> Result<()> {
        let zone = writing.context.settings.zone();
        writing.rules.check(proposed, None, &zone, writing.context.now)?;
        violations::check_rows(&writing.rules.table, proposed, None, &zone)?;
        for piece in pieces(proposed) {
            match &self.conflict.update {
                None => self.skip_conflicts(writing, &piece).await?,
                Some((slot, rows, assigned)) => {
                    self.update_conflicts(writing, &piece, slot, rows, assigned).await?
                }
            }
        }
        Ok(())
    }

    async fn skip_conflicts(&mut self, writing: &mut Writing<'_>, proposed: &Chunk) -> Result<()> {
        let mut is_free = vec![true; proposed.rows];
        // A row that is already in the way needs no lock, so reading first spares its writers a wait.
        for locks in [false, true] {
            for key in &self.keys {
                let (keys, rows) = key.of(proposed, &is_free.as_slice().into())?;
                let fetched = match locks {
                    _ if rows.is_empty() => continue,
                    false if !writing.sees_all_own_writes() => continue,
                    false => writing.context.statement.read(&key.holder, &keys).await?,
                    true => lock(writing, &key.holder, &keys, false).await?,
                };
                fetched.present.iter().for_each(|&at| is_free[rows[at as usize] as usize] = false);
            }
        }
        let encode = |key: &Key| {
            let keys = project(proposed, &key.columns);
            Ok((KeyBytes::encode(&keys.columns)?, without_nulls(&keys)))
        };
        let encoded = self.keys.iter().map(encode).collect::<Result<Vec<_>>>()?;
        for (row, is_free) in is_free.iter_mut().enumerate().filter(|(_, is_free)| **is_free) {
            let own = encoded.iter().map(|(keys, has_key)| has_key.value(row).then(|| keys.get(row)));
            let own = own.zip(&mut self.keys).filter_map(|(own, key)| Some((own?, &mut key.written)));
            let own: Vec<_> = own.collect();
            *is_free = own.iter().all(|(own, written)| written.number(own).is_none());
            own.into_iter().filter(|_| *is_free).for_each(|(own, written)| _ = written.insert(own));
        }
        writing.insert_proposed(filter(proposed, &is_free.into())?).await
    }

    async fn update_conflicts(
        &mut self,
        writing: &mut Writing<'_>,
        proposed: &Chunk,
        slot: &Slot,
        update: &Derived,
        assigned: &[Assigned],
    ) -> Result<()> {
        let (key, table) = (&mut self.keys[0], writing.rules.table.clone());
        let (keys, rows) = key.of(proposed, &BooleanBuffer::new_set(proposed.rows))?;
        let (existing, present) = existing_rows(writing, key, &keys).await?;
        let (conflicting, mut is_new) =
            (Vec::from_iter(present.iter().map(|&at| rows[at as usize])), vec![true; proposed.rows]);
        conflicting.iter().for_each(|&row| is_new[row as usize] = false);

        let is_new = BooleanBuffer::from(is_new);
        let mut note =
            |keys: Chunk| match key.written.insert_all(&keys.columns)?.count_set_bits() == keys.rows {
                true => Ok(()),
                false => Err(repeated()),
            };
        let proposed_keys = project(proposed, &key.columns);
        note(filter(&proposed_keys, &(&is_new & &without_nulls(&proposed_keys)))?)?;
        let (returned, mut order) = (writing.take_returned(), Vec::new());
        if existing.rows > 0 {
            writing.test(&writing.tests.to_update, &existing).await?;
            let mut excluded = proposed.take(conflicting.clone())?.columns;
            excluded.truncate(table.visible_columns().len());
            excluded.push(Arc::new(Int64Array::from_iter_values(conflicting.into_iter().map(i64::from))));
            slot.fill(vec![beside(&existing, &excluded)]);
            for rows in super::derive(writing.context, update).await? {
                order.extend(rows.columns[table.columns.len()].as_primitive::<Int64Type>().values());
                note(project(&rows, &key.columns))?;
                if writing.untouched(rows.clone())?.rows < rows.rows {
                    return Err(repeated());
                }
                writing.update(&rows, assigned, &[]).await?;
            }
        }
        order.extend(is_new.set_indices().map(|row| row as i64));
        writing.insert_proposed(filter(proposed, &is_new)?).await?;
        writing.return_in_order(returned, &order)
    }
}

/// Locks the rows that have `keys`, and the keys that have none. Returns those rows, and the positions
/// of their keys.
async fn existing_rows(writing: &Writing<'_>, key: &Key, keys: &Chunk) -> Result<(Chunk, Vec<u32>)> {
    let (table, statement) = (&writing.rules.table, &writing.context.statement);
    if key.holder.object == table.object {
        return lock(writing, table, keys, true).await.map(|fetched| (fetched.rows, fetched.present));
    }
    // Other writers lock a row before its hidden rows. Locking those that exist would deadlock with them.
    let known = if writing.sees_all_own_writes() { keys.clone() } else { keys.slice(0, 0) };
    let Fetched { rows: entries, mut present, .. } = statement.read(&key.holder, &known).await?;
    let unknown: Vec<_> = (0..keys.rows as u32).filter(|row| present.binary_search(row).is_err()).collect();
    let latest = lock(writing, &key.holder, &keys.take(unknown.clone())?, true).await?;
    present.extend(latest.present.iter().map(|&at| unknown[at as usize]));

    let mut entries = Chunk::concat(&[entries, latest.rows])?;
    let owners = Chunk { columns: entries.columns.split_off(keys.columns.len()), rows: entries.rows };
    let rows = lock(writing, table, &owners, true).await?.rows;
    let (wanted, found) = (keys.take(present.clone())?, rows.project(&key.columns));
    if !KeyBytes::encode(&wanted.columns)?.iter().eq(KeyBytes::encode(&found)?.iter()) {
        return Err(statement.stale());
    }
    Ok((rows, present))
}
