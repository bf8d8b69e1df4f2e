//! What a session may know of its connection's prepared statements and cursors.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use kindred_catalog::SqlType;
use parking_lot::Mutex;

use crate::CursorOptions;

#[derive(Clone, Default)]
pub struct Listing(Arc<Mutex<BTreeMap<u64, Entry>>>);

#[derive(Clone)]
pub struct Entry {
    pub name: String,
    pub text: Arc<str>,
    pub made_at: SystemTime,
    pub kind: EntryKind,
}

#[derive(Clone)]
pub enum EntryKind {
    Statement { is_from_sql: bool, parameters: Vec<SqlType> },
    Cursor(CursorOptions),
}

/// Keeps an entry listed until it is dropped.
pub(crate) struct Listed(Listing, u64);

impl Listing {
    /// Oldest first.
    pub fn entries(&self) -> Vec<Entry> {
        self.0.lock().values().cloned().collect()
    }

    pub(crate) fn add(&self, name: &str, text: Arc<str>, kind: EntryKind) -> Listed {
        let mut entries = self.0.lock();
        let number = entries.last_key_value().map_or(0, |(last, _)| last + 1);
        entries.insert(number, Entry { name: name.to_owned(), text, made_at: SystemTime::now(), kind });
        Listed(self.clone(), number)
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}
