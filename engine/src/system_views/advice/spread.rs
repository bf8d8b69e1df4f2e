//! How a sample's values would spread over the partitions, and the verdict on that.

use std::collections::HashMap;

use arrow::array::ArrayRef;
use kindred_catalog::Result;
use kindred_catalog::affinity::partitions_of;
use kindred_catalog::keys::KeyBytes;

use crate::system_views::balance::skew_of;

/// From here on the fullest partition decides how long a query takes.
pub const SKEW_MAX: f64 = 5.0;
/// With fewer values for each partition, chance alone leaves many empty and others crowded.
const VALUES_PER_PARTITION_MIN: u64 = 3;
/// One value is a giant if it fills this many partitions, and is this many times the mean value.
const GIANT_PARTITIONS: f64 = 2.0;
const GIANT_FACTOR: f64 = 10.0;

/// The better first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Good,
    Skewed,
    TooFewValues,
}

impl Verdict {
    pub fn words(self) -> &'static str {
        match self {
            Self::Good => "good",
            Self::Skewed => "skewed",
            Self::TooFewValues => "too few values",
        }
    }
}

pub struct Spread {
    /// In the whole table, as far as the sample tells. NULL counts as one.
    pub values: u64,
    /// Both are `None` for no rows.
    pub skew: Option<f64>,
    pub largest_share: Option<f64>,
    is_largest_null: bool,
    is_exact: bool,
    table_rows: u64,
    partition_count: u16,
}

impl Spread {
    pub fn of(sample: &[ArrayRef], table_rows: u64, partition_count: u16) -> Result<Self> {
        let (keys, mut partition_rows) = (KeyBytes::encode(sample)?, vec![0; partition_count.into()]);
        partitions_of(sample, partition_count)?.iter().for_each(|at| partition_rows[usize::from(at.0)] += 1);
        // Each value's count, and a row that has it.
        let mut counts = HashMap::<&[u8], (u64, usize)>::new();
        keys.iter().enumerate().for_each(|(row, key)| counts.entry(key).or_insert((0, row)).0 += 1);
        let (rows, largest) = (keys.iter().len() as f64, counts.values().max());
        let (seen, seen_once) =
            (counts.len() as f64, counts.values().filter(|(count, _)| *count == 1).count() as f64);
        // Haas and Stokes: the more values were seen only once, the more were missed.
        let values = rows * seen / (rows - seen_once + seen_once * rows / table_rows as f64);
        Ok(Self {
            values: (values.round() as u64).min(table_rows),
            skew: skew_of(&partition_rows),
            largest_share: largest.map(|(count, _)| (*count as f64 / rows * 1e6).round() / 1e6),
            is_largest_null: largest.is_some_and(|&(_, row)| sample.iter().all(|column| column.is_null(row))),
            is_exact: rows as u64 == table_rows || seen_once == 0.0,
            table_rows,
            partition_count,
        })
    }

    /// With its reason, in sentences.
    pub fn verdict(&self) -> (Verdict, String) {
        let Some((skew, share)) = self.skew.zip(self.largest_share) else {
            return (
                Verdict::TooFewValues,
                "The table is empty, so there is nothing to judge yet.".to_owned(),
            );
        };
        let (values, partitions) = (self.values, u64::from(self.partition_count));
        let counted = format!(
            "{}{values} value{}",
            if self.is_exact { "" } else { "about " },
            if values == 1 { "" } else { "s" }
        );
        let fullest = format!("the fullest partition would hold {skew:.1} times its share");
        let enough = partitions * VALUES_PER_PARTITION_MIN;
        let has_giant =
            share * partitions as f64 >= GIANT_PARTITIONS && share * values as f64 >= GIANT_FACTOR;
        if has_giant && values >= partitions {
            let giant = if self.is_largest_null { "NULL" } else { "One value" };
            (Verdict::Skewed, format!("{giant} has {:.1}% of the rows, so {fullest}.", share * 100.0))
        } else if self.table_rows < enough {
            let reason = format!(
                "The whole table has only {} rows. If it stays small, make it replicated.",
                self.table_rows
            );
            (Verdict::TooFewValues, reason)
        } else if values < enough {
            (
                Verdict::TooFewValues,
                format!("It has only {counted} for {partitions} partitions, so {fullest}."),
            )
        } else if skew >= SKEW_MAX {
            (Verdict::Skewed, format!("A few large values fall together, so {fullest}."))
        } else {
            (Verdict::Good, format!("It has {counted} for {partitions} partitions, and {fullest}."))
        }
    }
}
