//! Gives each partition that a fragment reads to one member that holds all its tables there.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use kindred_catalog::{MemberId, PartitionId, Placement, SqlError, Table};

use crate::host::Layout;
use crate::leaf::{Leaf, Plan};
use crate::semantics::to_engine_error;
use crate::table_scan::TableScan;

/// The only partition of a replicated table.
const WHOLE: PartitionId = PartitionId(0);

pub struct Share {
    pub member: MemberId,
    pub partitions: Vec<PartitionId>,
}

/// Shares out `partitions`, or with none finds one member for a fragment of replicated tables.
pub fn assign(
    fragment: &Plan,
    partitions: Option<&BTreeSet<PartitionId>>,
    layout: &dyn Layout,
    coordinator: MemberId,
) -> Result<Vec<Share>> {
    let mut tables: Vec<Arc<Table>> = Vec::new();
    fragment.apply(|step| {
        tables.extend(TableScan::of(step).map(|scan| scan.table.clone()));
        Ok(TreeNodeRecursion::Continue)
    })?;
    // The first table's preference wins, and a partitioned one's spreads the work.
    tables.sort_by_key(|table| (is_replicated(table), table.id));
    tables.dedup_by_key(|table| table.id);

    let readers = |partition| common_readers(&tables, partition, layout).map_err(to_engine_error);
    let Some(partitions) = partitions else {
        let readers = readers(WHOLE)?;
        let member = if readers.contains(&coordinator) { coordinator } else { readers[0] };
        return Ok(vec![Share { member, partitions: Vec::new() }]);
    };
    // An aggregate over no rows still has an answer, so someone must run the fragment.
    let fallback = partitions.is_empty().then_some(PartitionId(0));
    let mut shares = BTreeMap::<MemberId, Vec<PartitionId>>::new();
    for partition in partitions.iter().copied().chain(fallback) {
        shares.entry(readers(partition)?[0]).or_default().push(partition);
    }
    Ok(shares.into_iter().map(|(member, partitions)| Share { member, partitions }).collect())
}

/// At least one member.
fn common_readers(
    tables: &[Arc<Table>],
    partition: PartitionId,
    layout: &dyn Layout,
) -> Result<Vec<MemberId>, SqlError> {
    let readers = |table: &Table| layout.readers(table, if is_replicated(table) { WHOLE } else { partition });
    let mut common = readers(&tables[0])?;
    for table in &tables[1..] {
        let readers = readers(table)?;
        common.retain(|member| readers.contains(member));
    }
    if common.is_empty() {
        return Err(SqlError::conflict(format!(
            "Partition {partition} of the joined tables is being moved."
        )));
    }
    Ok(common)
}

fn is_replicated(table: &Table) -> bool {
    table.placement == Placement::Replicated
}

/// The fragment with its scans narrowed to `partitions`.
pub fn bind(fragment: Plan, partitions: &[PartitionId]) -> Result<Plan> {
    let bound = fragment.transform_up(|step| {
        let Some(scan) = TableScan::of(&step) else { return Ok(Transformed::no(step)) };
        let partitions = if is_replicated(&scan.table) { vec![WHOLE] } else { partitions.to_vec() };
        Ok(Transformed::yes(TableScan { partitions, ..scan.clone() }.plan(step.schema())))
    })?;
    Ok(bound.data)
}
