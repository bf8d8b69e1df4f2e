//! A store with one table, driven as the log would drive it.

use std::sync::Arc;

use arrow::array::{ArrayRef, UInt64Array};
use kindred_catalog::codec::{ColumnBuilder, ColumnWriter, Zone};
use kindred_catalog::{
    Column, ColumnId, CommitVersion, MemberId, PartitionId, Placement, PrimaryKey, ReadView, SqlType, Table,
    TableId, TransactionId, affinity,
};
use kindred_storage::{Chunk, LockOutcome, Rows, Segment, Store};
use tempfile::TempDir;

/// A row as text, with "null" for NULL.
pub type Row = Vec<String>;

pub struct Fixture {
    pub folder: TempDir,
    pub store: Arc<Store>,
    pub table: Arc<Table>,
    pub partitions: Vec<PartitionId>,
    pub version: CommitVersion,
}

pub fn table(types: &[SqlType], affinity: &[usize], key: &[usize]) -> Arc<Table> {
    let column =
        |(&sql_type, id)| Column { id: ColumnId(id), name: format!("c{id}"), sql_type, nullable: true };
    Arc::new(Table {
        id: TableId(1),
        name: "t".to_owned(),
        columns: types.iter().zip(0..).map(column).collect(),
        primary_key: (!key.is_empty())
            .then(|| PrimaryKey { name: "t_pkey".to_owned(), columns: key.to_vec() }),
        placement: if affinity.is_empty() {
            Placement::Replicated
        } else {
            Placement::Affinity(affinity.to_vec())
        },
        backups: 1,
    })
}

pub fn transaction(sequence: u64) -> TransactionId {
    TransactionId { coordinator: MemberId(1), incarnation: 1, sequence }
}

/// Two `BIGINT` columns, placed and keyed by the first.
pub fn pairs(keys: impl IntoIterator<Item = i64>) -> Vec<Row> {
    keys.into_iter().map(|key| vec![key.to_string(), (key * 7).to_string()]).collect()
}

impl Fixture {
    pub fn new(table: Arc<Table>, partition_count: u16) -> Self {
        let folder = TempDir::new().unwrap();
        let store = Arc::new(Store::open(folder.path()).unwrap());
        let partitions: Vec<_> = (0..partition_count).map(PartitionId).collect();
        store.create_table(&table, &partitions);
        store.finish_recovery(CommitVersion(0)).unwrap();
        Self { folder, store, table, partitions, version: CommitVersion(0) }
    }

    pub fn of_pairs(partition_count: u16) -> Self {
        Self::new(table(&[SqlType::BigInt; 2], &[0], &[0]), partition_count)
    }

    /// Forgets everything but the files.
    pub fn reopen(&mut self) {
        self.store = Arc::new(Store::open(self.folder.path()).unwrap());
        self.store.create_table(&self.table, &self.partitions);
    }

    pub fn columns(&self, rows: &[Row]) -> Vec<ArrayRef> {
        let build = |(position, column): (usize, &Column)| {
            let mut builder = ColumnBuilder::new(column.sql_type, Zone::UTC, rows.len());
            for row in rows {
                match row[position].as_str() {
                    "null" => builder.push_null(),
                    text => builder.push_text(text).unwrap(),
                }
            }
            builder.finish()
        };
        self.table.columns.iter().enumerate().map(build).collect()
    }

    fn split(&self, mut columns: Vec<ArrayRef>, first_position: Option<u64>) -> Rows {
        let rows = columns[0].len();
        let tags = first_position.filter(|_| self.table.primary_key.is_some());
        columns.extend(
            tags.map(|first| Arc::new(UInt64Array::from_iter_values((first..).take(rows))) as ArrayRef),
        );
        let chunk = Chunk { columns, rows };
        let partitions = match self.table.affinity() {
            [] => vec![PartitionId(0); rows],
            columns => {
                affinity::partitions_of(&chunk.project(columns), self.partitions.len() as u16).unwrap()
            }
        };
        Rows::split(chunk, &partitions).unwrap()
    }

    pub fn append(&self, transaction: TransactionId, columns: Vec<ArrayRef>, first_position: u64) {
        self.store.append(transaction, self.table.id, self.split(columns, Some(first_position))).unwrap();
    }

    /// One statement, whose rows arrive a thousand at a time.
    pub fn write(&self, transaction: TransactionId, statement: u32, rows: &[Row]) -> LockOutcome {
        for (rows, first) in rows.chunks(1000).zip((0..).step_by(1000)) {
            self.append(transaction, self.columns(rows), first);
        }
        self.store.sort(transaction, statement, self.table.id, &|_, _| true).unwrap();
        self.store.lock(transaction).unwrap()
    }

    pub fn advance(
        &mut self,
        apply: impl FnOnce(&Store, TableId, CommitVersion) -> kindred_catalog::Result<()>,
    ) {
        self.version.0 += 1;
        apply(&self.store, self.table.id, self.version).unwrap();
        self.store.set_applied(self.version);
    }

    pub fn commit_in_record(&mut self, rows: &[Row]) {
        let rows = self.split(self.columns(rows), None);
        self.advance(|store, table, version| store.commit_rows(table, &rows, version));
    }

    pub fn commit_in_file(&mut self, transaction: TransactionId) {
        self.store.stage(transaction, self.table.id).unwrap();
        self.advance(|store, table, version| store.commit_staged(transaction, table, version));
        self.store.release(transaction);
    }

    pub fn load(&mut self, rows: &[Row]) {
        let transaction = transaction(self.version.0);
        assert!(matches!(self.write(transaction, 1, rows), LockOutcome::Locked));
        self.commit_in_file(transaction);
    }

    pub fn latest(&self) -> ReadView {
        ReadView { version: self.version, own_writes: None }
    }

    pub fn segments(&self, view: ReadView) -> Vec<Arc<Segment>> {
        let read = |&partition| self.store.read(self.table.id, partition, &view).unwrap();
        self.partitions.iter().flat_map(read).collect()
    }

    pub fn rows(&self, view: ReadView) -> Vec<Row> {
        let mut rows = Vec::new();
        for segment in self.segments(view) {
            let write = |column: &Column| ColumnWriter::new(segment.column(column.id), Zone::UTC).unwrap();
            let writers: Vec<_> = self.table.columns.iter().map(write).collect();
            let text = |writer: &ColumnWriter, row| {
                let mut text = Vec::new();
                if writer.is_null(row) {
                    text.extend(b"null")
                } else {
                    writer.write_text(row, &mut text)
                }
                String::from_utf8(text).unwrap()
            };
            rows.extend(
                (0..segment.rows()).map(|row| writers.iter().map(|writer| text(writer, row)).collect()),
            );
        }
        sorted(rows)
    }

    pub fn files(&self) -> Vec<std::path::PathBuf> {
        self.folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path()).collect()
    }
}

pub fn sorted(mut rows: Vec<Row>) -> Vec<Row> {
    rows.sort();
    rows
}
