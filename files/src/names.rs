//! From the names in a file to the names of columns.

use std::collections::HashSet;

const NAME_BYTES_MAX: usize = 63;
/// Room for a suffix that tells equal names apart.
const SUFFIX_BYTES: usize = 5;

/// A name that needs no quotes: `Unit Price ($)` becomes `unit_price`.
pub fn plain(name: &str) -> String {
    let lower = name.to_lowercase();
    let is_gap = |character: char| {
        character.is_whitespace()
            || character.is_ascii() && !character.is_ascii_alphanumeric() && character != '_'
    };
    let mut plain = lower.split(is_gap).filter(|word| !word.is_empty()).collect::<Vec<_>>().join("_");
    plain.truncate(plain.floor_char_boundary(NAME_BYTES_MAX));
    plain
}

/// The columns of one file.
#[derive(Default)]
pub(crate) struct Names {
    pub list: Vec<String>,
    taken: HashSet<String>,
}

impl Names {
    /// Returns the new column's position.
    pub fn add(&mut self, given: &str) -> usize {
        let stem = Some(plain(given)).filter(|name| !name.is_empty());
        let stem = stem.unwrap_or_else(|| format!("column{}", self.list.len() + 1));
        let short = &stem[..stem.floor_char_boundary(NAME_BYTES_MAX - SUFFIX_BYTES)];
        let mut candidates =
            [stem.clone()].into_iter().chain((2..).map(|number| format!("{short}_{number}")));
        self.list.extend(candidates.find(|name| self.taken.insert(name.clone())));
        self.list.len() - 1
    }
}
