//! Foreign keys: what a change leaves to be checked or done, and doing it.
//!
//! Invariant: a new reference locks its parent's key against removal, and a removed key is claimed
//! before its references are looked for among all commits so far. So of two transactions that would
//! break a key together, the later one waits for the earlier and then sees what it did.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{ArrayRef, new_null_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::cast;
use futures::TryStreamExt;
use kindred_catalog::keys::KeyBytes;
use kindred_catalog::{
    Column, ForeignKey, ObjectId, ReferentialAction, Result, SqlError, SqlState, SqlType, Table,
};
use kindred_cluster::{Wait, violations};
use kindred_planner::sql::writes::{RowExpression, rows_among};
use kindred_storage::{Chunk, LockMode};

use super::change::TableChange;
use super::chunks::{self, KeySet, changed, filter, of_batch, pieces, project, without_nulls};
use super::rules::{Link, TableRules, existing, positions};
use crate::context::{Batches, Context};

/// With more keys than this, a scan for references reads every row instead of listing them.
const LISTED_KEYS_MAX: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
enum Event {
    Referenced,
    /// A MATCH FULL reference has some NULLs and some values.
    HalfReferenced,
    Deleted,
    /// The keys' new values follow them.
    Updated,
}

/// Something that happened to some keys, which a foreign key must answer.
#[derive(Clone)]
pub struct Duty {
    pub child: ObjectId,
    pub key: Arc<ForeignKey>,
    event: Event,
    keys: Vec<Chunk>,
}

impl Duty {
    pub fn changed_table(&self) -> ObjectId {
        if matches!(self.event, Event::Deleted | Event::Updated) { self.key.parent } else { self.child }
    }

    fn action(&self) -> ReferentialAction {
        match self.event {
            Event::Referenced | Event::HalfReferenced => ReferentialAction::NoAction,
            Event::Deleted => self.key.on_delete,
            Event::Updated => self.key.on_update,
        }
    }
}

/// Collects the duties of one change.
#[derive(Default)]
pub struct Tracker {
    duties: Vec<(Duty, KeySet)>,
}

impl Tracker {
    pub fn note(&mut self, rules: &TableRules, old: Option<&Chunk>, new: Option<&Chunk>) -> Result<()> {
        let affected = |rows: &Chunk, link: &Link| match old.zip(new) {
            Some((old, new)) => changed(old, new, &link.columns),
            None => Ok(BooleanBuffer::new_set(rows.rows)),
        };
        for (new, link) in new.iter().flat_map(|new| rules.references.iter().map(move |link| (new, link))) {
            let keys = filter(&project(new, &link.columns), &affected(new, link)?)?;
            self.add(link, Event::Referenced, filter(&keys, &without_nulls(&keys))?)?;
            if link.key.match_full {
                self.add(link, Event::HalfReferenced, filter(&keys, &half_null(&keys))?)?;
            }
        }
        for (old, link) in old.iter().flat_map(|old| rules.referrers.iter().map(move |link| (old, link))) {
            let keys = project(old, &link.columns);
            let gone = &affected(old, link)? & &without_nulls(&keys);
            let (event, keys) = match new {
                Some(new) => (Event::Updated, chunks::beside(&keys, &new.project(&link.columns))),
                None => (Event::Deleted, keys),
            };
            self.add(link, event, filter(&keys, &gone)?)?;
        }
        Ok(())
    }

    fn add(&mut self, link: &Link, event: Event, mut keys: Chunk) -> Result<()> {
        if keys.rows == 0 {
            return Ok(());
        }
        let known =
            self.duties.iter().position(|(duty, _)| Arc::ptr_eq(&duty.key, &link.key) && duty.event == event);
        let position = known.unwrap_or_else(|| {
            let duty = Duty { child: link.child, key: link.key.clone(), event, keys: Vec::new() };
            self.duties.push((duty, KeySet::default()));
            self.duties.len() - 1
        });
        let (duty, seen) = &mut self.duties[position];
        // A parent's keys are distinct already.
        if matches!(event, Event::Referenced | Event::HalfReferenced) {
            keys = filter(&keys, &seen.insert_all(&keys.columns)?)?;
        }
        duty.keys.extend((keys.rows > 0).then_some(keys));
        Ok(())
    }

    pub fn duties(self) -> Vec<Duty> {
        self.duties.into_iter().map(|(duty, _)| duty).collect()
    }
}

fn half_null(keys: &Chunk) -> BooleanBuffer {
    let nulls = |row| keys.columns.iter().filter(|column| column.is_null(row)).count();
    (0..keys.rows).map(|row| (1..keys.columns.len()).contains(&nulls(row))).collect()
}

/// Takes every action that follows from `duties`, and then checks or defers the rest. With
/// `is_one_change`, no later change in the statement can have taken a new reference away again.
pub async fn settle(context: &Context<'_>, duties: Vec<Duty>, mut is_one_change: bool) -> Result<()> {
    let (mut waiting, mut checks) = (VecDeque::from(duties), Vec::new());
    while let Some(duty) = waiting.pop_front() {
        let action = duty.action();
        if action != ReferentialAction::NoAction {
            let step = context.at(context.statement.latest().await?);
            if let Some(ends) = Ends::of(&step, &duty)? {
                waiting.extend(ends.act(&duty).await?);
                is_one_change &= action == ReferentialAction::Restrict;
            }
        }
        match action {
            ReferentialAction::NoAction if context.deferred.lock().defers(duty.child, &duty.key) => {
                context.deferred.lock().push(duty);
            }
            // The default may be the very key that went.
            ReferentialAction::NoAction | ReferentialAction::SetDefault => checks.push(duty),
            _ => {}
        }
    }
    for duty in checks {
        check(context, &duty, is_one_change).await?;
    }
    Ok(())
}

/// Checks the duties of many statements, all those of a kind at once.
pub async fn check_all(context: &Context<'_>, duties: Vec<Duty>) -> Result<()> {
    let mut merged = Vec::<Duty>::new();
    for duty in duties {
        let types = |duty: &Duty| {
            duty.keys[0].columns.iter().map(|keys| keys.data_type().clone()).collect::<Vec<_>>()
        };
        let is_alike = |other: &&mut Duty| {
            (other.child, other.event, &other.key) == (duty.child, duty.event, &duty.key)
                && types(other) == types(&duty)
        };
        match merged.iter_mut().find(is_alike) {
            Some(earlier) => earlier.keys.extend(duty.keys),
            None => merged.push(duty),
        }
    }
    for duty in merged {
        check(context, &duty, false).await?;
    }
    Ok(())
}

/// Fails if any of the duty's keys is referred to and has no parent.
async fn check(context: &Context<'_>, duty: &Duty, is_referenced: bool) -> Result<()> {
    let keys = Chunk::concat(&duty.keys)?;
    let mut keys = Chunk { columns: keys.columns[..duty.key.columns.len()].to_vec(), rows: keys.rows };
    if duty.event == Event::Referenced {
        let Some(ends) = Ends::of(context, duty)? else { return Ok(()) };
        keys = ends.without_parent(&keys).await?;
        if keys.rows == 0 {
            return Ok(());
        }
        if is_referenced {
            return Err(ends.violation(duty, &keys)?);
        }
    }
    loop {
        let step = context.at(context.statement.latest().await?);
        let Some(ends) = Ends::of(&step, duty)? else { return Ok(()) };
        if duty.event == Event::HalfReferenced {
            return ends.check_halves(duty).await;
        }
        if ends.check_unreferenced(duty, &keys).await? {
            return Ok(());
        }
    }
}

/// A foreign key as one step sees it.
struct Ends<'a> {
    context: &'a Context<'a>,
    key: &'a ForeignKey,
    child: &'a Arc<Table>,
    columns: Vec<usize>,
    parent: &'a Arc<Table>,
    parent_columns: Vec<usize>,
}

/// The child's rows that refer to some keys.
struct References {
    batches: Batches,
    wanted: KeySet,
    /// The position among the keys of each that is `wanted`.
    positions: Vec<u32>,
    /// Where the rows have the reference.
    columns: Vec<usize>,
}

impl References {
    /// Some rows, and the position of each one's key.
    async fn next(&mut self) -> Result<Option<(Chunk, Vec<u32>)>> {
        while let Some(rows) = self.batches.try_next().await?.map(of_batch) {
            let keys = KeyBytes::encode(&rows.project(&self.columns))?;
            let found = (0..).zip(keys.iter()).filter_map(|(row, key)| Some((row, self.wanted.number(key)?)));
            let (kept, keys): (Vec<u32>, Vec<u32>) =
                found.map(|(row, key)| (row, self.positions[key])).unzip();
            if !kept.is_empty() {
                return Ok(Some((rows.take(kept)?, keys)));
            }
        }
        Ok(None)
    }
}

impl<'a> Ends<'a> {
    /// `None` if the key has been dropped. It may have been renamed.
    fn of(context: &'a Context<'a>, duty: &Duty) -> Result<Option<Self>> {
        let catalog = context.statement.catalog();
        let Some(child) = catalog.table(duty.child) else { return Ok(None) };
        let is_same = |key: &&ForeignKey| {
            (&key.columns, key.parent, &key.parent_columns)
                == (&duty.key.columns, duty.key.parent, &duty.key.parent_columns)
        };
        let Some(key) = child.foreign_keys.iter().filter(is_same).min_by_key(|key| key.name != duty.key.name)
        else {
            return Ok(None);
        };
        let parent = existing(catalog, key.parent)?;
        let (columns, parent_columns) =
            (positions(child, &key.columns)?, positions(parent, &key.parent_columns)?);
        Ok(Some(Self { context, key, child, columns, parent, parent_columns }))
    }

    /// The keys in the types of some columns, with NULL where no value of a type is equal.
    fn as_values_of(&self, keys: &Chunk, table: &Table, columns: &[usize]) -> Result<Chunk> {
        let convert = |(values, &column): (&ArrayRef, &usize)| {
            let column = &table.columns[column];
            let (from, to) = (values.data_type(), column.sql_type.arrow());
            if *from == to || from.is_integer() && to.is_integer() {
                return Ok(cast(values, &to)?);
            }
            self.evaluate(values, column, RowExpression::equal_value)
        };
        Ok(Chunk {
            columns: keys.columns.iter().zip(columns).map(convert).collect::<Result<_>>()?,
            rows: keys.rows,
        })
    }

    fn evaluate(
        &self,
        values: &ArrayRef,
        column: &Column,
        compile: fn(&kindred_planner::sql::Scope, SqlType, &Column) -> Result<RowExpression>,
    ) -> Result<ArrayRef> {
        let from = column.sql_type.enum_id().map(SqlType::Enum).or(SqlType::from_arrow(values.data_type()));
        let from = from.ok_or_else(|| SqlError::internal("a key has no SQL type"))?;
        let expression = self.context.in_scope(self.context, |scope| compile(scope, from, column))?;
        let rows = Chunk { columns: Vec::new(), rows: values.len() };
        expression.evaluate(&rows, std::slice::from_ref(values), self.context.now)
    }

    /// The table whose stored key is the parent's key, and where each part of that is in the foreign key.
    fn guardian(&self) -> Result<(&'a Arc<Table>, Vec<usize>)> {
        let order = |columns: Vec<usize>| {
            let place = |column: &usize| self.parent_columns.iter().position(|own| own == column);
            let is_whole = columns.len() == self.parent_columns.len();
            columns.iter().map(place).collect::<Option<Vec<_>>>().filter(|_| is_whole)
        };
        if let Some(order) = order(self.parent.sort_columns()) {
            return Ok((self.parent, order));
        }
        for unique in &self.parent.unique_keys {
            let hidden = existing(self.context.statement.catalog(), unique.hidden_table)?;
            let columns = positions(self.parent, &unique.columns)?;
            if let Some(order) = order(hidden.sort_columns().iter().map(|&at| columns[at]).collect()) {
                return Ok((hidden, order));
            }
        }
        Err(SqlError::internal(format_args!("foreign key \"{}\" refers to no unique key", self.key.name)))
    }

    /// Locks the keys that have a parent, and returns the others.
    async fn without_parent(&self, keys: &Chunk) -> Result<Chunk> {
        let ((guardian, order), statement) = (self.guardian()?, &self.context.statement);
        let converted = project(&self.as_values_of(keys, self.parent, &self.parent_columns)?, &order);
        let (possible, mut is_missing) = (without_nulls(&converted), vec![true; keys.rows]);
        let (converted, mut rows) = (filter(&converted, &possible)?, possible.set_indices());
        for piece in pieces(&converted) {
            let fetched =
                statement.lock(guardian, &piece, LockMode::KeyShare, Wait::UntilFree, false).await?;
            let rows: Vec<_> = rows.by_ref().take(piece.rows).collect();
            fetched.present.iter().for_each(|&at| is_missing[rows[at as usize]] = false);
        }
        filter(keys, &is_missing.into())
    }

    /// The rows have `columns` of the child, which include those of the foreign key.
    async fn references(&self, keys: &Chunk, columns: &[usize]) -> Result<References> {
        let keys = self.as_values_of(keys, self.child, &self.columns)?;
        let (possible, bytes, mut wanted) =
            (without_nulls(&keys), KeyBytes::encode(&keys.columns)?, KeySet::default());
        let new = possible.set_indices().filter(|&row| wanted.insert(bytes.get(row)));
        let positions: Vec<_> = new.map(|row| row as u32).collect();
        let mut among = Vec::new();
        if (1..=LISTED_KEYS_MAX).contains(&positions.len()) {
            among.extend(self.columns.iter().copied().zip(keys.take(positions.clone())?.columns));
        }
        let batches = self.context.run(&rows_among(self.context, self.child, columns, &among)?).await?;
        let place = |column: &usize| columns.iter().position(|read| read == column);
        Ok(References {
            batches,
            wanted,
            positions,
            columns: self.columns.iter().filter_map(place).collect(),
        })
    }

    /// Fails if any of `keys` is referred to and, but under RESTRICT, has no parent. Returns false if
    /// the reference was being changed, and a later step must look again.
    async fn check_unreferenced(&self, duty: &Duty, keys: &Chunk) -> Result<bool> {
        let (width, statement) = (self.columns.len(), &self.context.statement);
        let columns = [self.columns.clone(), self.child.sort_columns()].concat();
        let (mut references, mut is_cleared) =
            (self.references(keys, &columns).await?, vec![false; keys.rows]);
        while let Some((rows, found)) = references.next().await? {
            let unchecked =
                found.iter().filter(|&&key| !std::mem::replace(&mut is_cleared[key as usize], true));
            let mut orphaned = keys.take(unchecked.copied().collect())?;
            if duty.action() != ReferentialAction::Restrict {
                orphaned = self.without_parent(&orphaned).await?;
            }
            if orphaned.rows == 0 {
                continue;
            }
            let (orphan, all) =
                (KeyBytes::encode(&orphaned.columns)?, KeyBytes::encode(&keys.take(found)?.columns)?);
            let row = all.iter().position(|key| key == orphan.get(0)).unwrap_or_default();
            let key = Chunk { columns: rows.slice(row, 1).columns.split_off(width), rows: 1 };
            let fetched =
                statement.lock(self.child, &key, LockMode::KeyShare, Wait::UntilFree, false).await?;
            return if fetched.is_changed { Ok(false) } else { Err(self.violation(duty, &orphaned)?) };
        }
        Ok(true)
    }

    async fn check_halves(&self, duty: &Duty) -> Result<()> {
        let mut batches =
            self.context.run(&rows_among(self.context, self.child, &self.columns, &[])?).await?;
        while let Some(keys) = batches.try_next().await?.map(of_batch) {
            if half_null(&keys).count_set_bits() > 0 {
                return Err(self.violation(duty, &keys)?);
            }
        }
        Ok(())
    }

    /// Takes the duty's action, and returns what that leaves to do in turn.
    async fn act(&self, duty: &Duty) -> Result<Vec<Duty>> {
        let (mut keys, action) = (Chunk::concat(&duty.keys)?, duty.action());
        let new_keys = Chunk { columns: keys.columns.split_off(self.columns.len()), rows: keys.rows };
        if action == ReferentialAction::Restrict {
            return Ok(if self.check_unreferenced(duty, &keys).await? {
                Vec::new()
            } else {
                vec![duty.clone()]
            });
        }
        let rules = TableRules::new(self.context, self.child)?;
        let mut change = TableChange::new(self.context, &rules);
        let mut references = self.references(&keys, &Vec::from_iter(0..self.child.columns.len())).await?;
        while let Some((old, found)) = references.next().await? {
            if (action, duty.event) == (ReferentialAction::Cascade, Event::Deleted) {
                change.delete(&old).await?;
                continue;
            }
            let (mut new, new_keys) = (old.clone(), new_keys.take(found)?);
            for (part, &position) in self.columns.iter().enumerate() {
                let column = &self.child.columns[position];
                new.columns[position] = match action {
                    ReferentialAction::Cascade => {
                        self.evaluate(&new_keys.columns[part], column, RowExpression::assigned)?
                    }
                    ReferentialAction::SetDefault => rules.default(self.context, position, old.rows).await?,
                    _ => new_null_array(&column.sql_type.arrow(), old.rows),
                };
            }
            change.update(&old, new).await?;
        }
        change.write_out().await
    }

    /// The error for the first of `keys`.
    fn violation(&self, duty: &Duty, keys: &Chunk) -> Result<SqlError> {
        let (name, child, parent) = (&self.key.name, &self.child.name, &self.parent.name);
        let values = violations::show(&keys.slice(0, 1).columns, &self.context.settings.zone())?.join(", ");
        let key = |table: &Table, columns: &[usize]| {
            let names: Vec<_> = columns.iter().map(|&at| table.columns[at].name.as_str()).collect();
            format!("Key ({})=({values})", names.join(", "))
        };
        let (constraint, state) =
            (format!("foreign key constraint \"{name}\""), SqlState::FOREIGN_KEY_VIOLATION);
        let added =
            SqlError::new(state, format!("insert or update on table \"{child}\" violates {constraint}"));
        let removed = |state, rule| {
            SqlError::new(
                state,
                format!(
                    "update or delete on table \"{parent}\" violates {rule}{constraint} on table \"{child}\""
                ),
            )
        };
        let parent_key = key(self.parent, &self.parent_columns);
        let error = match duty.event {
            Event::HalfReferenced => {
                added.detail("MATCH FULL does not allow mixing of null and nonnull key values.")
            }
            Event::Referenced => added
                .detail(format!("{} is not present in table \"{parent}\".", key(self.child, &self.columns))),
            _ if duty.action() == ReferentialAction::Restrict => {
                removed(SqlState::RESTRICT_VIOLATION, "RESTRICT setting of ")
                    .detail(format!("{parent_key} is referenced from table \"{child}\"."))
            }
            _ => {
                removed(state, "").detail(format!("{parent_key} is still referenced from table \"{child}\"."))
            }
        };
        let error = error.of_constraint(self.child, name);
        let quoted = if matches!(duty.event, Event::Referenced | Event::HalfReferenced) {
            self.child
        } else {
            self.parent
        };
        Ok(if self.context.sees_all_of(quoted) { error } else { error.without_detail() })
    }
}
