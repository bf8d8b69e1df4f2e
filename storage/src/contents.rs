//! One copy's committed rows, and what open transactions have written and locked there.
//!
//! There is no table of locks: a transaction's pending rows and keys are its locks, in the same
//! sorted form as any rows. So a million locks cost what a million keys do.
//!
//! Invariant: on a primary, a key is claimed only while no other transaction has a claim that
//! conflicts. A commit changes the rows before its claims go, so its keys are never free in between.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::buffer::BooleanBuffer;
use arrow::util::bit_util::unset_bit;
use bytes::Bytes;
use kindred_catalog::{CommitVersion, ReadView, Result, Table, TransactionId};
use serde::{Deserialize, Serialize};

use crate::layer::{Layer, Visible, edit_bits};
use crate::layers::{Cursor, LATEST, Layers, Place};
use crate::refill::Standing;
use crate::{Row, Segment};

/// PostgreSQL's locks on rows, weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum LockMode {
    /// Keeps the key from going, as a foreign key needs.
    KeyShare,
    Share,
    /// For an update that keeps the key.
    NoKeyUpdate,
    Update,
}

impl LockMode {
    const ALL: [Self; 4] = [Self::KeyShare, Self::Share, Self::NoKeyUpdate, Self::Update];

    fn conflicts_with(self, other: Self) -> bool {
        self as u8 + other as u8 >= Self::Update as u8
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Intent {
    /// Takes whole rows. The other two take stored keys, which need not exist.
    Insert,
    Delete(LockMode),
    Lock(LockMode),
}

/// What a statement means to do with some keys.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Claim {
    pub transaction: TransactionId,
    pub statement: u32,
    pub intent: Intent,
    /// The snapshot that it acts on, if it needs to know of later changes.
    pub since: Option<CommitVersion>,
}

/// What a key was like just before it was claimed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Found {
    /// Its newest row, as `Row::values`. The bytes are left out unless they were asked for.
    pub row: Option<Bytes>,
    /// Whether another transaction has inserted, updated or deleted it after the claim's snapshot.
    pub is_changed: bool,
}

/// A table's rows and its stored keys, as segments need them described.
pub(crate) struct Shapes {
    pub(crate) rows: Arc<Table>,
    pub(crate) keys: Arc<Table>,
}

impl Shapes {
    pub(crate) fn of(&self, intent: Intent) -> &Arc<Table> {
        if intent == Intent::Insert { &self.rows } else { &self.keys }
    }
}

#[derive(Default)]
pub(crate) struct Contents {
    pub(crate) committed: Layers,
    pub(crate) standing: Standing,
    /// It grants no more locks, since it is being handed over or has been.
    pub(crate) is_closed: bool,
    pub(crate) pending: BTreeMap<TransactionId, Box<Pending>>,
}

/// Stamped by statement. Nothing here is settled, since any statement may be taken back.
#[derive(Default)]
pub(crate) struct Pending {
    pub(crate) inserted: Layers,
    /// Keys whose committed row is gone, if there was one.
    pub(crate) deleted: Layers,
    /// Keys, by `LockMode`.
    locked: [Layers; 4],
}

impl Pending {
    pub(crate) fn add_row(&mut self, shapes: &Shapes, claim: &Claim, row: &Row) -> Result<()> {
        let (stamp, cursor) = (claim.statement.into(), &mut Cursor::default());
        let (Intent::Delete(mode) | Intent::Lock(mode)) = claim.intent else {
            return self.inserted.insert_pending(&shapes.rows, row.clone(), stamp);
        };
        let mut note = |keys: &mut Layers| match keys.find(&row.key, LATEST, cursor) {
            Some(_) => Ok(()),
            None => keys.insert_pending(&shapes.keys, row.clone(), stamp),
        };
        note(&mut self.locked[mode as usize])?;
        if let Intent::Delete(_) = claim.intent {
            note(&mut self.deleted)?;
            self.inserted.delete(&row.key, stamp, cursor);
        }
        Ok(())
    }

    pub(crate) fn add_segment(&mut self, claim: &Claim, segment: Arc<Segment>) -> Result<()> {
        let layer = Layer::new(segment, claim.statement.into(), None);
        match claim.intent {
            Intent::Insert => self.inserted.push(layer, 0),
            Intent::Lock(mode) => self.locked[mode as usize].push(layer, 0),
            Intent::Delete(mode) => {
                self.inserted.delete_all(&layer.segment, layer.newest);
                self.deleted.push(layer.clone(), 0)?;
                self.locked[mode as usize].push(layer, 0)
            }
        }
    }

    /// Takes back what the statements after `statement` did.
    pub(crate) fn truncate(&mut self, statement: u32, keeps_locks: bool) -> Result<()> {
        let locks = if keeps_locks { &mut [][..] } else { &mut self.locked };
        let mut all = [&mut self.inserted, &mut self.deleted].into_iter().chain(locks);
        all.try_for_each(|layers| layers.truncate(statement.into()))
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        self.locked.iter().chain([&self.inserted]).map(Layers::memory_bytes).sum()
    }
}

impl Contents {
    /// Every row that `view` sees.
    pub(crate) fn read(&mut self, shapes: &Shapes, view: &ReadView, horizon: u64) -> Result<Vec<Visible>> {
        self.serves(view.version)?;
        let mut rows = Vec::new();
        self.committed.read(&shapes.rows, view.version.0, horizon, &mut rows)?;
        if let Some((transaction, statement @ 1..)) = view.own_writes
            && let Some(own) = self.pending.get_mut(&transaction)
        {
            let (earlier, mut deleted) = (u64::from(statement) - 1, Vec::new());
            own.deleted.read(&shapes.keys, earlier, 0, &mut deleted)?;
            for keys in &deleted {
                rows = rows.into_iter().filter_map(|rows| without(rows, keys)).collect();
            }
            own.inserted.read(&shapes.rows, earlier, 0, &mut rows)?;
        }
        Ok(rows)
    }

    /// The row with `key` that `view` sees, as `Row::values`.
    pub(crate) fn get(&self, key: &[u8], view: &ReadView) -> Result<Option<Bytes>> {
        self.serves(view.version)?;
        let cursor = &mut Cursor::default();
        if let Some((transaction, statement @ 1..)) = view.own_writes
            && let Some(own) = self.pending.get(&transaction)
        {
            let earlier = u64::from(statement) - 1;
            if let Some(place) = own.inserted.find_live(key, earlier, cursor) {
                return Ok(Some(own.inserted.values(place)));
            }
            if own.deleted.find(key, earlier, cursor).is_some() {
                return Ok(None);
            }
        }
        Ok(self.committed.find_live(key, view.version.0, cursor).map(|place| self.committed.values(place)))
    }

    /// `applied` must be read while this copy is locked. A later commit may be half applied, with a row
    /// deleted and not yet put back, and its locks do not keep `KeyShare` out.
    pub(crate) fn checker(&self, claim: &Claim, applied: u64, keys_ascend: bool) -> Result<Checker<'_>> {
        self.serves(CommitVersion(applied))?;
        let search = |layers| Search { layers, stamp: LATEST, cursor: Cursor::new(keys_ascend) };
        let mode = match claim.intent {
            Intent::Insert => LockMode::NoKeyUpdate,
            Intent::Delete(mode) | Intent::Lock(mode) => mode,
        };
        let mut rivals = Vec::new();
        for (&other, pending) in self.pending.iter().filter(|(other, _)| **other != claim.transaction) {
            let locks = LockMode::ALL
                .into_iter()
                .zip(&pending.locked)
                .chain([(LockMode::NoKeyUpdate, &pending.inserted)]);
            let conflicting = locks.filter(|(held, keys)| held.conflicts_with(mode) && !keys.is_empty());
            rivals.extend(conflicting.map(|(_, keys)| (other, search(keys))));
        }
        let own =
            self.pending.get(&claim.transaction).map(|own| [search(&own.inserted), search(&own.deleted)]);
        Ok(Checker {
            rivals,
            own,
            committed: Search { stamp: applied, ..search(&self.committed) },
            since: claim.since,
            lacks_history: claim.since.is_some_and(|since| self.serves(since).is_err()),
        })
    }
}

fn without(Visible { segment, live }: Visible, keys: &Visible) -> Option<Visible> {
    let mut bits = live.map(|live| live.sliced());
    let (mut cursor, mut key) = (Cursor::new(true), Vec::new());
    edit_bits(&mut bits, segment.rows(), |live| {
        for deleted in keys.row_numbers() {
            cursor
                .rows(0, &segment, keys.segment.key(deleted as usize, &mut key))
                .for_each(|row| unset_bit(live, row));
        }
    });
    let live = bits.map(|bits| BooleanBuffer::new(bits, 0, segment.rows()));
    Visible::new(segment, live)
}

struct Search<'a> {
    layers: &'a Layers,
    stamp: u64,
    cursor: Cursor,
}

impl Search<'_> {
    fn newest(&mut self, key: &[u8]) -> Option<Place> {
        self.layers.find(key, self.stamp, &mut self.cursor)
    }

    fn row(&self, place: Place, wants_values: bool) -> Option<Bytes> {
        self.layers
            .lasts(place, self.stamp)
            .then(|| if wants_values { self.layers.values(place) } else { Bytes::new() })
    }
}

/// Tells one claim how its keys stand.
pub(crate) struct Checker<'a> {
    rivals: Vec<(TransactionId, Search<'a>)>,
    /// The claimant's inserted rows and deleted keys.
    own: Option<[Search<'a>; 2]>,
    committed: Search<'a>,
    pub(crate) since: Option<CommitVersion>,
    /// The copy came to this member after the claim's snapshot, so any key may have changed.
    lacks_history: bool,
}

impl Checker<'_> {
    /// Whether every key is absent and free.
    pub(crate) fn finds_nothing(&self) -> bool {
        self.rivals.is_empty()
            && self.own.is_none()
            && !self.lacks_history
            && self.committed.layers.is_empty()
    }

    /// Fails with a transaction that must end first.
    pub(crate) fn check(&mut self, key: &[u8], wants_values: bool) -> Result<Found, TransactionId> {
        if let Some(blocker) =
            self.rivals.iter_mut().find_map(|(other, keys)| keys.newest(key).map(|_| *other))
        {
            return Err(blocker);
        }
        if let Some([inserted, deleted]) = &mut self.own {
            let own_row = inserted.newest(key).and_then(|place| inserted.row(place, wants_values));
            if own_row.is_some() || deleted.newest(key).is_some() {
                return Ok(Found { row: own_row, is_changed: false });
            }
        }
        let Some(place) = self.committed.newest(key) else {
            return Ok(Found { row: None, is_changed: self.lacks_history });
        };
        let committed = self.committed.layers;
        let row = self.committed.row(place, wants_values);
        let is_changed = self.since.is_some_and(|CommitVersion(since)| {
            self.lacks_history
                || committed.inserted(place) > since
                || row.is_none() && committed.lasts(place, since)
        });
        Ok(Found { row, is_changed })
    }
}
