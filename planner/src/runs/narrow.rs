//! Lets a scan skip the rows that the filter above it cannot keep, by an index or by the rows' own order.
//!
//! ```text
//! index (symbol, at)   symbol IN ('A', 'B') AND at > 5   =>   spans ('A', 5) to ('A'), ('B', 5) to ('B')
//! ```
//!
//! The spans may hold more rows than match, so the filter stays. An index cannot serve `at > 5` alone,
//! nor a test of an expression such as `lower(symbol) = 'a'`.

use arrow::datatypes::{DataType, Schema};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Operator as Op;
use datafusion::physical_expr::expressions::{BinaryExpr, Literal};
use datafusion::physical_expr::split_conjunction;
use kindred_catalog::keys::KeyEncoder;
use kindred_catalog::{ColumnId, Result, SqlType};
use kindred_storage::{Span, Visible};

use crate::key_columns::KeyColumns;
use crate::leaf::Expr;
use crate::placement::fixed_values;
use crate::table_scan::TableScan;

/// More searches than this in each segment cost more than testing its rows.
const SPANS_MAX: usize = 1000;

#[derive(Debug)]
pub struct Narrowing {
    /// `None` for the order that the rows are stored in.
    pub index: Option<String>,
    columns: Vec<ColumnId>,
    spans: Vec<Span>,
}

impl Narrowing {
    /// The one that fixes the most columns. Of equals, one that needs no list of rows.
    pub fn best(scan: &TableScan, condition: &Expr, schema: &Schema) -> Option<Self> {
        let (table, sorted_by) = (&scan.table, scan.table.sort_columns());
        // An interval compares by a key of another type, so an index ends before one.
        let has_order = |&at: &usize| table.columns[at].sql_type != SqlType::Interval;
        let positions = |columns: &[ColumnId]| {
            columns.iter().filter_map(|&id| table.position_of(id)).take_while(has_order).collect()
        };
        let indexes = table.indexes.iter().map(|index| (Some(&index.name), positions(&index.columns)));
        let unique = table.unique_keys.iter().map(|key| (Some(&key.name), positions(&key.columns)));
        let primary = table.primary_key.iter().map(|key| (Some(&key.name), key.columns.clone()));
        let candidates = [(None, sorted_by.clone())].into_iter().chain(indexes).chain(unique).chain(primary);
        let rated = candidates.filter_map(|(name, columns): (_, Vec<usize>)| {
            let (spans, fixed, bounds) = spans(scan, &columns, condition, schema)?;
            let used = &columns[..fixed + bounds.min(1)];
            let is_stored_order = sorted_by.starts_with(used);
            let columns = if is_stored_order { used } else { &columns }
                .iter()
                .map(|&at| table.columns[at].id)
                .collect();
            Some(((fixed, bounds, is_stored_order), Self { index: name.cloned(), columns, spans }))
        });
        rated.max_by_key(|(rating, _)| *rating).map(|(_, narrowing)| narrowing)
    }

    pub fn apply(&self, segments: Vec<Visible>) -> Result<Vec<Visible>> {
        segments
            .into_iter()
            .filter_map(|rows| rows.narrowed(&self.columns, &self.spans).transpose())
            .collect()
    }
}

/// Also how many leading columns they fix, and how many bounds they put on the next.
fn spans(
    scan: &TableScan,
    columns: &[usize],
    condition: &Expr,
    schema: &Schema,
) -> Option<(Vec<Span>, usize, usize)> {
    let keys = KeyColumns::of_scan(columns, &scan.columns);
    let (mut prefixes, mut fixed, mut bounds) = (vec![Vec::new()], 0, [None, None]);
    for (part, &column) in columns.iter().enumerate() {
        let stored = scan.table.columns[column].sql_type.arrow();
        let values = fixed_values(condition, &keys, part, schema)
            .filter(|values| values.len() * prefixes.len() <= SPANS_MAX);
        let values = values
            .and_then(|values| values.iter().map(|value| key_of(value, &stored)).collect::<Option<Vec<_>>>());
        let Some(values) = values else {
            bounds = range(condition, &stored, |expr| keys.carries(part, expr, schema));
            break;
        };
        prefixes = prefixes
            .iter()
            .flat_map(|prefix| values.iter().map(|value| [&prefix[..], value].concat()))
            .collect();
        fixed += 1;
    }
    prefixes.sort();
    prefixes.dedup();
    let span = |prefix: &Vec<u8>| {
        let [low, high] =
            bounds.each_ref().map(|bound| [prefix, bound.as_deref().unwrap_or_default()].concat());
        Span { low, high }
    };
    let bound_count = bounds.iter().flatten().count();
    (fixed + bound_count > 0).then(|| (prefixes.iter().map(span).collect(), fixed, bound_count))
}

/// The tightest lower and upper bounds on a column, as keys.
fn range(condition: &Expr, stored: &DataType, is_column: impl Fn(&Expr) -> bool) -> [Option<Vec<u8>>; 2] {
    let (mut lows, mut highs) = (Vec::new(), Vec::new());
    for test in split_conjunction(condition).into_iter().filter_map(|term| term.downcast_ref::<BinaryExpr>())
    {
        let (op, other) = match (is_column(test.left()), is_column(test.right())) {
            (true, _) => (Some(*test.op()), test.right()),
            (_, true) => (test.op().swap(), test.left()),
            _ => continue,
        };
        let bound = other.downcast_ref::<Literal>().and_then(|literal| key_of(literal.value(), stored));
        match op {
            Some(Op::Gt | Op::GtEq) => lows.extend(bound),
            Some(Op::Lt | Op::LtEq) => highs.extend(bound),
            _ => {}
        }
    }
    [lows.into_iter().max(), highs.into_iter().min()]
}

/// A value's canonical bytes, if they compare with those of a column of type `stored`.
fn key_of(value: &ScalarValue, stored: &DataType) -> Option<Vec<u8>> {
    let (own, mut key) = (value.data_type(), Vec::new());
    if own != *stored && !(own.is_integer() && stored.is_integer()) {
        return None;
    }
    KeyEncoder::new(&[value.to_array().ok()?]).ok()?.write(0, &mut key);
    Some(key)
}
