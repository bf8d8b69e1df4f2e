//! `kindred.partitions`, `kindred.balance` and `kindred.cluster_balance`.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::ScalarValue;
use kindred_catalog::SqlType::{self, BigInt, Double, Integer, Text};
use kindred_catalog::{MemberId, PartitionId, Placement, Result, Table, TableId};
use kindred_cluster::{Cluster, ClusterState, CopySize, Statement};

use super::{Definition, Row, View, bigint, integer, text};

pub static PARTITIONS: Definition = Definition {
    name: "partitions",
    columns: &[&[
        ("table_name", Text),
        ("partition", Integer),
        ("member", Text),
        ("role", Text),
        ("rows", BigInt),
        ("bytes", BigInt),
    ]],
    rows: |view| Box::pin(partitions(view)),
};

pub static BALANCE: Definition = Definition {
    name: "balance",
    columns: &[&[("table_name", Text)], FIGURES],
    rows: |view| Box::pin(balance(view)),
};

pub static CLUSTER_BALANCE: Definition =
    Definition { name: "cluster_balance", columns: &[FIGURES], rows: |view| Box::pin(cluster_balance(view)) };

const FIGURES: &[(&str, SqlType)] = &[
    ("rows", BigInt),
    ("bytes", BigInt),
    ("min_rows", BigInt),
    ("max_rows", BigInt),
    ("stddev_rows", Double),
    ("empty_partitions", Integer),
    ("skew", Double),
    ("member_skew", Double),
    ("byte_skew", Double),
    ("min_bytes", BigInt),
    ("max_bytes", BigInt),
    ("member_byte_skew", Double),
];

/// The size of every copy that can be reached.
struct Sizes<'a> {
    cluster: &'a Cluster,
    state: &'a ClusterState,
    copies: HashMap<(TableId, PartitionId, MemberId), CopySize>,
}

/// Some tables together, counting one copy of each partition.
#[derive(Default)]
pub struct Tally {
    pub rows: u64,
    pub bytes: u64,
    pub partition_rows: Vec<u64>,
    partition_bytes: Vec<u64>,
    /// The rows and bytes that each member serves.
    members: HashMap<MemberId, (u64, u64)>,
}

impl<'a> Sizes<'a> {
    async fn ask(view: &'a View) -> Result<Self> {
        let tables: Vec<Arc<Table>> = view.tables().map(|(_, table)| table.clone()).collect();
        Self::of(&view.cluster, &view.statement, &tables).await
    }

    async fn of(cluster: &'a Cluster, statement: &'a Statement, tables: &[Arc<Table>]) -> Result<Self> {
        let state = statement.state();
        statement.share_writes().await?;
        let copies = cluster.copy_sizes(state, tables, statement.view).await?;
        let copies =
            copies.into_iter().map(|copy| ((copy.table, copy.partition, copy.member), copy)).collect();
        Ok(Self { cluster, state, copies })
    }

    fn tally(&self, tables: &[&Arc<Table>]) -> Result<Tally> {
        let partition_count = tables.iter().map(|table| self.state.partitions(table).count()).max();
        let empty = vec![0; partition_count.unwrap_or(self.state.partition_map.partition_count().into())];
        let members = self.state.members.iter().map(|member| (member.id, (0, 0))).collect();
        let mut tally =
            Tally { partition_rows: empty.clone(), partition_bytes: empty, members, ..Tally::default() };
        for table in tables {
            for partition in self.state.partitions(table) {
                let holders = self.state.holders(table, partition);
                let copy = holders.iter().find_map(|&member| self.copies.get(&(table.id, partition, member)));
                let copy = copy.ok_or_else(|| self.cluster.unreachable(holders[0]))?;
                let is_replicated = table.placement == Placement::Replicated;
                (tally.rows, tally.bytes) = (tally.rows + copy.rows, tally.bytes + copy.bytes);
                // A replicated table is everywhere, so it would only make partition 0 look crowded.
                if !is_replicated || partition_count == Some(1) {
                    tally.partition_rows[usize::from(partition.0)] += copy.rows;
                    tally.partition_bytes[usize::from(partition.0)] += copy.bytes;
                }
                for &member in if is_replicated { holders } else { &holders[..1] } {
                    let (rows, bytes) = tally.members.entry(member).or_default();
                    (*rows, *bytes) = (*rows + copy.rows, *bytes + copy.bytes);
                }
            }
        }
        Ok(tally)
    }
}

impl Tally {
    pub async fn of(cluster: &Cluster, statement: &Statement, table: &Arc<Table>) -> Result<Self> {
        Sizes::of(cluster, statement, std::slice::from_ref(table)).await?.tally(&[table])
    }

    fn figures(self) -> Row {
        let Self { partition_rows: rows, partition_bytes: bytes, .. } = &self;
        let (member_rows, member_bytes): (Vec<_>, Vec<_>) = self.members.values().copied().unzip();
        let mean_rows = mean(rows);
        let variance =
            rows.iter().map(|&rows| (rows as f64 - mean_rows).powi(2)).sum::<f64>() / rows.len() as f64;
        vec![
            bigint(self.rows),
            bigint(self.bytes),
            bigint(rows.iter().copied().min()),
            bigint(rows.iter().copied().max()),
            rounded(Some(variance.sqrt())),
            integer(rows.iter().filter(|&&rows| rows == 0).count()),
            rounded(skew_of(rows)),
            rounded(skew_of(&member_rows)),
            rounded(skew_of(bytes)),
            bigint(bytes.iter().copied().min()),
            bigint(bytes.iter().copied().max()),
            rounded(skew_of(&member_bytes)),
        ]
    }
}

fn mean(values: &[u64]) -> f64 {
    values.iter().sum::<u64>() as f64 / values.len() as f64
}

/// The greatest over the mean; `None` where all are zero.
pub fn skew_of(values: &[u64]) -> Option<f64> {
    values.iter().max().filter(|&&most| most > 0).map(|&most| most as f64 / mean(values))
}

pub fn rounded(value: Option<f64>) -> ScalarValue {
    ScalarValue::Float64(value.map(|value| (value * 1e3).round() / 1e3))
}

/// A copy on a member that cannot be reached has NULL for its size.
async fn partitions(view: &View) -> Result<Vec<Row>> {
    let Sizes { state, copies, .. } = Sizes::ask(view).await?;
    let mut rows = Vec::new();
    for (name, table) in view.tables() {
        for partition in state.partitions(table) {
            for (rank, &member) in state.holders(table, partition).iter().enumerate() {
                let copy = copies.get(&(table.id, partition, member));
                rows.push(vec![
                    text(&name),
                    integer(partition.0.into()),
                    text(&state.name_of(member)),
                    text(if rank == 0 { "primary" } else { "backup" }),
                    bigint(copy.map(|copy| copy.rows)),
                    bigint(copy.map(|copy| copy.bytes)),
                ]);
            }
        }
    }
    Ok(rows)
}

async fn balance(view: &View) -> Result<Vec<Row>> {
    let sizes = Sizes::ask(view).await?;
    view.tables()
        .map(|(name, table)| Ok([vec![text(&name)], sizes.tally(&[table])?.figures()].concat()))
        .collect()
}

async fn cluster_balance(view: &View) -> Result<Vec<Row>> {
    let tables: Vec<_> = view.tables().map(|(_, table)| table).collect();
    Ok(vec![Sizes::ask(view).await?.tally(&tables)?.figures()])
}
