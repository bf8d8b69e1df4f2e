//! What only the members can say: how large tables are, and where sequences stand.

use std::collections::HashMap;
use std::sync::Arc;

use kindred_catalog::access::Privileges;
use kindred_catalog::{Object, ObjectId, Result, Sequence, Table};

use super::directory::{Class, Kind};
use super::scene::Scene;
use super::value::Oid;
use crate::sequences::{counter, value_at};

/// Which of a table's stores to count.
#[derive(Clone, Copy, PartialEq)]
pub enum Stores {
    Rows,
    Keys,
    All,
}

impl Scene {
    /// The memory of one copy of each partition.
    fn bytes(&self, tables: &[Arc<Table>]) -> Result<u64> {
        let (cluster, statement) = (&self.engine.cluster, &self.statement);
        let copies = self.wait(async {
            statement.share_writes().await?;
            cluster.copy_sizes(statement.state(), tables, statement.view).await
        })?;
        let partitions: HashMap<_, _> =
            copies.into_iter().map(|copy| ((copy.table, copy.partition), copy.bytes)).collect();
        Ok(partitions.values().sum())
    }

    /// A unique key's size is that of its hidden table. Other indexes store nothing.
    pub fn relation_bytes(&self, oid: Oid, stores: Stores) -> Result<Option<u64>> {
        let Some(class) = self.directory().class(oid) else { return Ok(None) };
        let ids: Vec<ObjectId> = match &class.kind {
            Kind::Table(table) => {
                let keys =
                    table.unique_keys.iter().map(|key| key.hidden_table).filter(|_| stores != Stores::Rows);
                keys.chain((stores != Stores::Keys).then_some(table.object)).collect()
            }
            Kind::Index(index) if stores != Stores::Keys => index
                .table
                .unique_keys
                .iter()
                .filter(|key| key.name == class.name)
                .map(|key| key.hidden_table)
                .collect(),
            _ => Vec::new(),
        };
        let tables: Vec<_> = ids.into_iter().filter_map(|id| self.catalog().table(id).cloned()).collect();
        Ok(Some(if tables.is_empty() { 0 } else { self.bytes(&tables)? }))
    }

    pub fn database_bytes(&self, database: ObjectId) -> Result<u64> {
        let catalog = self.catalog();
        if !self.rights.acts_as(ObjectId::MONITOR) {
            self.rights.require(catalog, database, Privileges::CONNECT)?;
        }
        let objects = catalog.children(database).flat_map(|schema| catalog.children(schema.id()));
        self.bytes(&objects.filter_map(Object::as_table).cloned().collect::<Vec<_>>())
    }

    /// The last value drawn and true, or the next one and false if there is no earlier.
    pub fn sequence_position(&self, sequence: &Sequence) -> Result<(i64, bool)> {
        let next = self.wait(self.engine.cluster.take_values(counter(sequence), 0))?;
        let (last, step) = (next - i128::from(sequence.increment), i128::from(sequence.increment.signum()));
        let (first, end) =
            if step > 0 { (sequence.least, sequence.greatest) } else { (sequence.greatest, sequence.least) };
        if next == i128::from(sequence.first) || (last - i128::from(first)) * step < 0 {
            return Ok((value_at(sequence, next)?, false));
        }
        // A draw that fails at the end still moves the counter.
        Ok((value_at(sequence, last).unwrap_or(end), true))
    }

    /// The same, if it is a sequence on which the current role has any of `privileges`.
    pub fn readable_position(&self, class: &Class, privileges: Privileges) -> Result<Option<(i64, bool)>> {
        let may_read =
            |own: &&Arc<Sequence>| self.rights.held(self.catalog(), own.object).overlaps(privileges);
        class.sequence().filter(may_read).map(|sequence| self.sequence_position(sequence)).transpose()
    }
}

/// `pg_size_pretty`: the largest unit that leaves a number of at least 10, rounded half away from zero.
pub fn pretty_size(bytes: f64) -> String {
    let (mut size, mut limit) = (bytes, 10240.0);
    for unit in ["bytes", "kB", "MB", "GB", "TB"] {
        if size.abs() < limit {
            return format!("{} {unit}", size.round());
        }
        (size, limit) = (size / 1024.0, 10239.5);
    }
    format!("{} PB", size.round())
}
