//! The tables that an affinity would put a table's rows beside.
//!
//! A foreign key says for certain which columns are joined. Without one, names are the evidence:
//! `buyer_id` goes with another table's `buyer_id`, or with the `id` of `buyer` or `buyers`.

use kindred_catalog::{ColumnId, ObjectId, Table};
use kindred_planner::sql::can_refer_to;

/// Many tables have these, for things that have nothing to do with each other.
const GENERIC_NAMES: [&str; 8] = ["id", "key", "uuid", "code", "name", "number", "created_at", "updated_at"];
/// As in `o_orderkey` and `ss_item_sk`.
const PREFIX_BYTES_MAX: usize = 2;

/// Those of `others` whose affinity is joined with the columns at `set`.
pub fn neighbours<'a>(table: &Table, set: &[usize], others: &[&'a Table]) -> Vec<&'a Table> {
    let is_beside = |other: &&Table| {
        let are_joined = |(&own, &theirs): (&usize, &usize)| {
            points_to((table, own), (other, theirs)) || points_to((other, theirs), (table, own))
        };
        other.affinity().len() == set.len() && set.iter().zip(other.affinity()).all(are_joined)
    };
    others.iter().copied().filter(is_beside).collect()
}

/// The columns of other tables that a column refers to, by its foreign keys.
fn parents(table: &Table, at: usize) -> impl Iterator<Item = (ObjectId, ColumnId)> {
    table.foreign_keys.iter().filter_map(move |key| {
        let position = key.columns.iter().position(|&id| id == table.columns[at].id)?;
        Some((key.parent, key.parent_columns[position]))
    })
}

fn points_to((child, from): (&Table, usize), (parent, to): (&Table, usize)) -> bool {
    let (source, target) = (&child.columns[from], &parent.columns[to]);
    let is_declared = parents(child, from).any(|referred| {
        referred == (parent.object, target.id) || parents(parent, to).any(|same| same == referred)
    });
    let (own, other) = (squeezed(&source.name), squeezed(&target.name));
    let is_named_alike = without_prefix(&source.name) == without_prefix(&target.name)
        && !GENERIC_NAMES.contains(&without_prefix(&source.name))
        || own.strip_suffix(&other).is_some_and(|thing| is_table_of(thing, &squeezed(&parent.name)));
    is_declared || is_named_alike && can_refer_to(source.sql_type, target.sql_type)
}

fn without_prefix(name: &str) -> &str {
    name.split_once('_').filter(|(prefix, _)| prefix.len() <= PREFIX_BYTES_MAX).map_or(name, |(_, rest)| rest)
}

/// So that `buyerId` and `buyer_id` are alike.
fn squeezed(name: &str) -> String {
    name.to_lowercase().replace('_', "")
}

fn is_table_of(thing: &str, table: &str) -> bool {
    let is_plural_in_ies =
        thing.strip_suffix('y').is_some_and(|stem| table.strip_prefix(stem) == Some("ies"));
    !thing.is_empty() && (matches!(table.strip_prefix(thing), Some("" | "s" | "es")) || is_plural_in_ies)
}
