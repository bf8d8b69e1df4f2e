//! `kindred.advise_affinity`: which of a table's columns would place its rows well.

mod neighbours;
mod spread;

use std::cmp::Reverse;
use std::sync::Arc;

use arrow::array::{ArrayRef, new_empty_array};
use arrow::compute::concat;
use futures::TryStreamExt;
use kindred_catalog::SqlType::{BigInt, Double, Text};
use kindred_catalog::{ColumnId, Result, Table};

use self::neighbours::neighbours;
pub use self::spread::SKEW_MAX;
use self::spread::{Spread, Verdict};
use super::balance::{Tally, rounded};
use super::{Definition, Row, View, bigint, text};
use crate::context::Context;
use crate::ddl::{numbered, own_reference};
use crate::names::{quoted, shown_name};

pub static ADVICE: Definition = Definition {
    name: "advise_affinity",
    columns: &[&[
        ("columns", Text),
        ("distinct_values", BigInt),
        ("skew", Double),
        ("largest_value_share", Double),
        ("colocates_with", Text),
        ("verdict", Text),
        ("reason", Text),
    ]],
    rows: |view| Box::pin(advice(view)),
};

/// Some hundreds of rows for each partition, so that chance moves a skew by only about a sixth.
const SAMPLE_ROWS: f64 = 100_000.0;
const SAMPLE_BYTES_MAX: f64 = (128 << 20) as f64;
/// Pairs are made of this many columns that fail alone, those with the most values.
const PAIRED_COLUMNS: usize = 4;

struct Sample {
    /// The table's visible columns.
    columns: Vec<ArrayRef>,
    table_rows: u64,
}

/// Takes each row with the same chance, since whole partitions would reflect today's affinity.
async fn sample(context: &Context<'_>, table: &Arc<Table>) -> Result<Sample> {
    let size = Tally::of(&context.engine.cluster, &context.statement, table).await?;
    let chance = (SAMPLE_ROWS / size.rows as f64).min(SAMPLE_BYTES_MAX / size.bytes as f64).min(1.0);
    let references =
        vec![own_reference("t", table, &numbered(table.visible_columns().iter().map(|own| own.id)))];
    let query =
        context.own_query(format!("SELECT * FROM pg_own.t WHERE random() < {chance:.12}"), references)?;
    let batches: Vec<_> = context.run(&query).await?.try_collect().await?;
    let column = |at: usize| match batches.as_slice() {
        [] => Ok(new_empty_array(&table.columns[at].sql_type.arrow())),
        _ => concat(&Vec::from_iter(batches.iter().map(|batch| batch.column(at).as_ref()))),
    };
    let columns = (0..table.visible_columns().len()).map(column).collect::<Result<_, _>>()?;
    Ok(Sample { columns, table_rows: size.rows })
}

/// The sets of columns that the table's definition marks out: its affinity and its keys.
fn declared_sets(table: &Table) -> Vec<Vec<usize>> {
    let positions = |ids: &Vec<ColumnId>| ids.iter().filter_map(|&id| table.position_of(id)).collect();
    let keys = table
        .foreign_keys
        .iter()
        .map(|key| &key.columns)
        .chain(table.unique_keys.iter().map(|key| &key.columns));
    [table.affinity().to_vec()]
        .into_iter()
        .chain(keys.map(positions))
        .chain([table.key_columns().to_vec()])
        .collect()
}

/// Each column, each declared set, and pairs of the columns that fail alone.
fn candidates(table: &Table, sample: &Sample, partition_count: u16) -> Vec<(Vec<usize>, Spread)> {
    let mut found = Vec::<(Vec<usize>, Spread)>::new();
    let judge = |found: &mut Vec<(Vec<usize>, Spread)>, set: Vec<usize>| {
        let is_same = |known: &[usize]| known.len() == set.len() && known.iter().all(|at| set.contains(at));
        if !set.is_empty() && !found.iter().any(|(known, _)| is_same(known)) {
            let values = Vec::from_iter(set.iter().map(|&at| sample.columns[at].clone()));
            // A type that cannot be an affinity is no candidate.
            found.extend(
                Spread::of(&values, sample.table_rows, partition_count).ok().map(|spread| (set, spread)),
            );
        }
    };
    (0..sample.columns.len()).for_each(|at| judge(&mut found, vec![at]));
    let weak = found.iter().filter(|(_, spread)| spread.verdict().0 != Verdict::Good && spread.values > 1);
    let mut weak = Vec::from_iter(weak.map(|(set, spread)| (Reverse(spread.values), set[0])));
    weak.sort();
    let mut paired = Vec::from_iter(weak.iter().take(PAIRED_COLUMNS).map(|(_, at)| *at));
    paired.sort();
    let pairs = paired
        .iter()
        .flat_map(|&first| paired.iter().filter(move |&&at| at > first).map(move |&at| vec![first, at]));
    declared_sets(table).into_iter().chain(pairs).for_each(|set| judge(&mut found, set));
    found
}

/// The best candidate comes first.
async fn advice(view: &View) -> Result<Vec<Row>> {
    let Some(table) = &view.subject else { return Ok(Vec::new()) };
    let (context, catalog) = (&view.context.get(), view.statement.catalog());
    let (sample, partition_count) =
        (sample(context, table).await?, view.statement.state().partition_map.partition_count());
    let others = Vec::from_iter(
        view.all_tables().map(|(_, other)| &**other).filter(|other| other.object != table.object),
    );
    let judged = tokio::task::block_in_place(|| candidates(table, &sample, partition_count));
    let mut ranked = Vec::new();
    for (set, spread) in judged {
        let beside = neighbours(table, &set, &others);
        let names = Vec::from_iter(beside.iter().map(|other| shown_name(catalog, other.schema, &other.name)))
            .join(", ");
        let (verdict, mut reason) = spread.verdict();
        if !beside.is_empty() {
            reason += &format!(" Joins with {names} would move no rows.");
        }
        if set == table.affinity() {
            reason += " It is the affinity now.";
        }
        // Among equals, fewer values make longer runs, which group faster.
        let values = if verdict == Verdict::Good { spread.values as i64 } else { -(spread.values as i64) };
        ranked.push((
            (verdict, Reverse(beside.len()), set.len(), values),
            vec![
                text(&Vec::from_iter(set.iter().map(|&at| quoted(&table.columns[at].name))).join(", ")),
                bigint(spread.values),
                rounded(spread.skew),
                spread.largest_share.into(),
                (!beside.is_empty()).then_some(names.as_str()).into(),
                text(verdict.words()),
                text(&reason),
            ],
        ));
    }
    ranked.sort_by_key(|(rank, _)| *rank);
    Ok(ranked.into_iter().map(|(_, row)| row).collect())
}
