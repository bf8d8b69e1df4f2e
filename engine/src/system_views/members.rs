//! `kindred.members` and `kindred.health`.

use std::collections::{HashMap, HashSet};

use datafusion::common::ScalarValue;
use kindred_catalog::SqlType::{BigInt, Boolean, Integer, Text};
use kindred_catalog::{MemberId, PartitionId, Placement, Result, Table};
use kindred_cluster::MemberStatus;

use super::{Definition, Row, View, bigint, integer, text};
use crate::ddl::BACKUPS_DEFAULT;

pub static MEMBERS: Definition = Definition {
    name: "members",
    columns: &[&[
        ("name", Text),
        ("address", Text),
        ("state", Text),
        ("is_leader", Boolean),
        ("primary_partitions", Integer),
        ("backup_partitions", Integer),
        ("memory_bytes", BigInt),
        ("zone", Text),
        ("incoming_partitions", Integer),
    ]],
    rows: |view| Box::pin(members(view)),
};

pub static HEALTH: Definition = Definition {
    name: "health",
    columns: &[&[
        ("members_up", Integer),
        ("moving_partitions", Integer),
        ("under_replicated_partitions", Integer),
        ("unavailable_partitions", Integer),
        ("survives_member_loss", Boolean),
    ]],
    rows: |view| Box::pin(health(view)),
};

/// A partition counts once for a member, however many tables it holds there.
async fn members(View { cluster, statement, .. }: &View) -> Result<Vec<Row>> {
    let state = statement.state();
    let usual = Table { backups: BACKUPS_DEFAULT, ..Table::default() };
    let mut tables: Vec<&Table> = state.catalog.tables().map(|table| &**table).collect();
    tables.retain(|table| table.placement != Placement::Replicated);
    if tables.is_empty() {
        tables.push(&usual);
    }
    let mut roles = HashMap::<MemberId, [HashSet<PartitionId>; 3]>::new();
    for table in tables {
        for partition in state.partitions(table) {
            let holding = state.holding(table, partition);
            let holders = holding.holders.iter().enumerate().map(|(rank, &holder)| (holder, rank.min(1)));
            for (member, role) in holders.chain(holding.incoming.iter().map(|incoming| (incoming.0, 2))) {
                roles.entry(member).or_default()[role].insert(partition);
            }
        }
    }
    let row = |status: MemberStatus| {
        let [primaries, backups, incoming] = roles.remove(&status.member.id).unwrap_or_default();
        let standing = match status.memory_bytes {
            None => "unreachable",
            Some(_) if status.is_leaving => "leaving",
            Some(_) if !status.is_up || primaries.is_empty() && !incoming.is_empty() => "joining",
            Some(_) => "up",
        };
        vec![
            text(&status.member.name),
            text(&status.member.address),
            text(standing),
            status.is_leader.into(),
            integer(primaries.len()),
            integer(backups.len()),
            bigint(status.memory_bytes),
            ScalarValue::Utf8(status.member.zone),
            integer(incoming.len()),
        ]
    };
    Ok(cluster.members().await.into_iter().map(row).collect())
}

/// A partition counts once, however many tables it is short of.
async fn health(View { cluster, statement, .. }: &View) -> Result<Vec<Row>> {
    let (state, members) = (statement.state(), cluster.members().await);
    let up: Vec<_> = members.iter().filter(|status| status.is_up).collect();
    let answering: HashSet<_> = members
        .iter()
        .filter(|status| status.memory_bytes.is_some())
        .map(|status| status.member.id)
        .collect();
    let partition_count = usize::from(state.partition_map.partition_count());
    let (mut short, mut fewest_copies) = (vec![false; partition_count], vec![usize::MAX; partition_count]);
    for table in state.catalog.tables() {
        let wanted = match table.placement {
            Placement::Replicated => up.len().max(2),
            _ => usize::from(table.backups) + 1,
        };
        for partition in state.partitions(table) {
            let live =
                state.holders(table, partition).iter().filter(|holder| answering.contains(holder)).count();
            let at = usize::from(partition.0);
            short[at] |= live < wanted && members.len() > 1;
            fewest_copies[at] = fewest_copies[at].min(live);
        }
    }
    let voters = members.iter().filter(|status| status.is_voter).count();
    let keeps_majority = up.iter().filter(|status| status.is_voter).count() > voters / 2 + 1;
    // The others would share a lost member's rows about evenly.
    let could_be_rebuilt = |lost: &&MemberStatus| {
        let share = lost.memory_bytes.unwrap_or(0) / (up.len() as u64 - 1).max(1);
        up.iter().all(|heir| heir.member.id == lost.member.id || heir.spare_bytes >= share)
    };
    let survives =
        keeps_majority && fewest_copies.iter().all(|&copies| copies > 1) && up.iter().all(could_be_rebuilt);
    Ok(vec![vec![
        integer(up.len()),
        integer(state.moving_partitions().len()),
        integer(short.iter().filter(|&&short| short).count()),
        integer(fewest_copies.iter().filter(|&&copies| copies == 0).count()),
        survives.into(),
    ]])
}
