//! Drawing from sequences.
//!
//! A sequence's position is a counter of the cluster's, which only ever moves by its increment. The
//! bounds and CYCLE are applied here, to the values that come back, so any draw is one request.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::Int64Array;
use kindred_catalog::{Catalog, Object, ObjectId, Result, Sequence, SqlError, SqlState};
use kindred_cluster::{Cluster, Counter};
use parking_lot::Mutex;

use crate::context::Context;

impl Context<'_> {
    /// The next `count` values of a sequence.
    pub async fn next_values(&self, sequence: ObjectId, count: usize) -> Result<Int64Array> {
        let sequence = find(self.statement.catalog(), sequence)?;
        self.session.sequences.take(&self.engine.cluster, sequence, count).await
    }
}

pub fn find(catalog: &Catalog, id: ObjectId) -> Result<&Arc<Sequence>> {
    match catalog.get(id) {
        Some(Object::Sequence(sequence)) => Ok(sequence),
        _ => Err(SqlError::internal("the sequence is not in the statement's catalog")),
    }
}

pub fn counter(sequence: &Sequence) -> Counter {
    Counter { id: sequence.counter, start: sequence.first, step: sequence.increment }
}

/// The sequence's value when its counter is at `position`.
pub fn value_at(sequence: &Sequence, position: i128) -> Result<i64> {
    let (least, greatest) = (i128::from(sequence.least), i128::from(sequence.greatest));
    let step = i128::from(sequence.increment);
    let (first, last, bound) =
        if step > 0 { (least, greatest, "maximum") } else { (greatest, least, "minimum") };
    let excess = (position - last) * step.signum();
    if excess <= 0 {
        return Ok(position as i64);
    }
    if !sequence.cycles {
        let message = format!("nextval: reached {bound} value of sequence \"{}\" ({last})", sequence.name);
        return Err(SqlError::new(SqlState::SEQUENCE_GENERATOR_LIMIT_EXCEEDED, message));
    }
    let period = (greatest - least) / step.abs() + 1;
    Ok((first + (excess - 1) / step.abs() % period * step) as i64)
}

/// What one session has drawn. No rollback takes it back.
#[derive(Default)]
pub struct Drawn(Mutex<Values>);

#[derive(Default)]
struct Values {
    current: HashMap<ObjectId, i64>,
    last_used: Option<ObjectId>,
}

impl Drawn {
    pub async fn take(&self, cluster: &Cluster, sequence: &Sequence, count: usize) -> Result<Int64Array> {
        if count == 0 {
            return Ok(Int64Array::new_null(0));
        }
        let first = cluster.take_values(counter(sequence), count as u64).await?;
        let value = |index| value_at(sequence, first + index as i128 * i128::from(sequence.increment));
        let values = (0..count).map(value).collect::<Result<Vec<_>>>()?;
        let mut drawn = self.0.lock();
        drawn.current.insert(sequence.object, values[count - 1]);
        drawn.last_used = Some(sequence.object);
        Ok(values.into())
    }

    /// `setval`, for each of `settings` in turn. A setting says whether its value counts as drawn.
    pub async fn set(&self, cluster: &Cluster, sequence: &Sequence, settings: &[(i64, bool)]) -> Result<()> {
        let Sequence { name, least, greatest, .. } = sequence;
        if let Some((value, _)) = settings.iter().find(|(value, _)| !(least..=greatest).contains(&value)) {
            let message = format!(
                "setval: value {value} is out of bounds for sequence \"{name}\" ({least}..{greatest})"
            );
            return Err(SqlError::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, message));
        }
        let Some(&(value, is_drawn)) = settings.last() else { return Ok(()) };
        let next = i128::from(value) + if is_drawn { i128::from(sequence.increment) } else { 0 };
        cluster.set_next_value(counter(sequence), next).await?;
        if let Some(&(value, _)) = settings.iter().rfind(|(_, is_drawn)| *is_drawn) {
            self.0.lock().current.insert(sequence.object, value);
        }
        Ok(())
    }

    /// `currval`.
    pub fn current(&self, sequence: &Sequence) -> Result<i64> {
        let value = self.0.lock().current.get(&sequence.object).copied();
        value.ok_or_else(|| not_yet(&format!("currval of sequence \"{}\"", sequence.name)))
    }

    /// `lastval`.
    pub fn last(&self, catalog: &Catalog) -> Result<i64> {
        let drawn = self.0.lock();
        let sequence = drawn.last_used.filter(|&id| catalog.get(id).is_some());
        sequence.and_then(|id| drawn.current.get(&id).copied()).ok_or_else(|| not_yet("lastval"))
    }

    pub fn forget(&self) {
        *self.0.lock() = Values::default();
    }
}

fn not_yet(what: &str) -> SqlError {
    SqlError::new(
        SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
        format!("{what} is not yet defined in this session"),
    )
}
