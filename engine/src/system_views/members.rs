//! `kindred.members` and `kindred.health`.

use kindred_catalog::SqlType::{BigInt, Boolean, Integer, Text};
use kindred_catalog::{MemberId, Placement, Result};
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

async fn members(View { cluster, statement, .. }: &View) -> Result<Vec<Row>> {
    let map = &statement.state().partition_map;
    let backups = statement.catalog().tables().map(|table| table.backups).max().unwrap_or(BACKUPS_DEFAULT);
    let row = |status: MemberStatus| {
        let ranks = map
            .partitions()
            .filter_map(|at| map.owners(at, backups).iter().position(|&id| id == status.member.id));
        let (primaries, backups): (Vec<_>, Vec<_>) = ranks.partition(|&rank| rank == 0);
        vec![
            text(&status.member.name),
            text(&status.member.address),
            text(if status.is_up { "up" } else { "unreachable" }),
            status.is_leader.into(),
            integer(primaries.len()),
            integer(backups.len()),
            bigint(status.memory_bytes),
        ]
    };
    Ok(cluster.members().await.into_iter().map(row).collect())
}

/// A partition counts once, however many tables it is short of.
async fn health(View { cluster, statement, .. }: &View) -> Result<Vec<Row>> {
    let state = statement.state();
    let up: Vec<MemberId> =
        cluster.members().await.iter().filter(|status| status.is_up).map(|status| status.member.id).collect();
    let partition_count = usize::from(state.partition_map.partition_count());
    let (mut short, mut fewest_copies) = (vec![false; partition_count], vec![usize::MAX; partition_count]);
    for table in state.catalog.tables() {
        for partition in state.partitions(table) {
            let (holders, at) = (state.holders(table, partition), usize::from(partition.0));
            let wanted = match table.placement {
                Placement::Replicated => holders.len(),
                _ => usize::from(table.backups) + 1,
            };
            let live = holders.iter().filter(|holder| up.contains(holder)).count();
            short[at] |= live < wanted && state.members.len() > 1;
            fewest_copies[at] = fewest_copies[at].min(live);
        }
    }
    let keeps_majority = up.len().saturating_sub(1) > state.members.len() / 2;
    Ok(vec![vec![
        integer(up.len()),
        // Partitions never move once they hold a table.
        integer(0),
        integer(short.iter().filter(|&&short| short).count()),
        integer(fewest_copies.iter().filter(|&&copies| copies == 0).count()),
        (keeps_majority && fewest_copies.iter().all(|&copies| copies > 1)).into(),
    ]])
}
