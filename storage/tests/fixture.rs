//! A store with one table, driven as the log would drive it.

use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::{ArrayRef, UInt64Array};
use kindred_catalog::codec::{ColumnBuilder, ColumnWriter, Zone};
use kindred_catalog::{
    Column, ColumnId, CommitVersion, MemberId, PartitionId, Placement, PrimaryKey, ReadView, SqlType, Table,
    TableId, TransactionId, affinity,
};
use kindred_storage::{
    Chunk, Claim, Disk, Intent, LoadId, LoadOutcome, LockMode, Manifest, Rows, Segment, Store, Visible, files,
};
use tempfile::TempDir;

/// A row as text, with "null" for NULL.
pub type Row = Vec<String>;

pub const DELETE: Intent = Intent::Delete(LockMode::Update);

pub struct Fixture {
    pub folder: TempDir,
    pub store: Arc<Store>,
    pub table: Arc<Table>,
    pub partitions: Vec<PartitionId>,
    pub version: CommitVersion,
}

/// Without a key, it gets a row id after `types`.
pub fn table(types: &[SqlType], affinity: &[usize], key: &[usize]) -> Arc<Table> {
    let column = |(&sql_type, id)| Column::new(ColumnId(id), format!("c{id}"), sql_type);
    Arc::new(Table {
        id: TableId(1),
        name: "t".to_owned(),
        columns: types.iter().zip(0..).map(column).chain(key.is_empty().then(Column::row_id)).collect(),
        primary_key: (!key.is_empty())
            .then(|| PrimaryKey { name: "t_pkey".to_owned(), columns: key.to_vec() }),
        placement: if affinity.is_empty() {
            Placement::Replicated
        } else {
            Placement::Affinity(affinity.to_vec())
        },
        ..Table::default()
    })
}

pub fn transaction(sequence: u64) -> TransactionId {
    TransactionId { coordinator: MemberId(1), incarnation: 1, sequence }
}

pub fn claim(transaction: TransactionId, statement: u32, intent: Intent) -> Claim {
    Claim { transaction, statement, intent, since: None }
}

fn open(folder: &TempDir) -> Arc<Store> {
    Arc::new(Store::open(folder.path(), Arc::new(Disk::open(folder.path()))).unwrap())
}

fn load_of(claim: &Claim) -> LoadId {
    LoadId(2 * claim.statement + u32::from(claim.intent == Intent::Insert))
}

/// Two `BIGINT` columns, placed and keyed by the first.
pub fn pairs(keys: impl IntoIterator<Item = i64>) -> Vec<Row> {
    keys.into_iter().map(|key| vec![key.to_string(), (key * 7).to_string()]).collect()
}

impl Fixture {
    pub fn new(table: Arc<Table>, partition_count: u16) -> Self {
        let folder = TempDir::new().unwrap();
        let store = open(&folder);
        let partitions: Vec<_> = (0..partition_count).map(PartitionId).collect();
        store.create_table(&table, partitions.len());
        store.finish_recovery(CommitVersion(0)).unwrap();
        Self { folder, store, table, partitions, version: CommitVersion(0) }
    }

    pub fn of_pairs(partition_count: u16) -> Self {
        Self::new(table(&[SqlType::BigInt; 2], &[0], &[0]), partition_count)
    }

    pub fn copies_behind(&self) -> Vec<PartitionId> {
        self.partitions.iter().copied().filter(|&at| !self.store.is_whole(self.table.id, at)).collect()
    }

    /// Forgets everything but the files.
    pub fn reopen(&mut self) {
        self.store = open(&self.folder);
        self.store.create_table(&self.table, self.partitions.len());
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

    /// The rows or their stored keys, as `intent` takes them, and their partitions.
    fn place(&self, intent: Intent, rows: &[Row]) -> (Chunk, Vec<PartitionId>) {
        let mut chunk = Chunk { columns: self.columns(rows), rows: rows.len() };
        let partitions = match self.table.affinity() {
            [] => vec![PartitionId(0); rows.len()],
            columns => {
                affinity::partitions_of(&chunk.project(columns), self.partitions.len() as u16).unwrap()
            }
        };
        if intent != Intent::Insert {
            chunk.columns = chunk.project(&self.table.sort_columns());
        }
        (chunk, partitions)
    }

    pub fn encode(&self, intent: Intent, rows: &[Row]) -> Vec<kindred_storage::Row> {
        let shape = if intent == Intent::Insert { Table::clone(&self.table) } else { self.table.key_shape() };
        let (chunk, partitions) = self.place(intent, rows);
        kindred_storage::Row::encode_all(&shape, &chunk, &partitions).unwrap()
    }

    /// A large write, whose rows arrive a thousand at a time.
    pub fn sort_load(&self, claim: Claim, rows: &[Row], is_primary: bool) {
        for (rows, first) in rows.chunks(1000).zip((0..).step_by(1000)) {
            let (mut chunk, partitions) = self.place(claim.intent, rows);
            if claim.intent == Intent::Insert && self.table.primary_key.is_some() {
                chunk.columns.push(Arc::new(UInt64Array::from_iter_values((first..).take(rows.len()))));
            }
            self.store.append(&claim, load_of(&claim), Rows::split(chunk, &partitions).unwrap()).unwrap();
        }
        self.store.sort(&claim, load_of(&claim), self.table.id, &|_| is_primary).unwrap();
    }

    pub fn claim_load(&self, claim: Claim, rows: &[Row]) -> LoadOutcome {
        self.sort_load(claim, rows, true);
        self.claim_again(claim)
    }

    pub fn claim_again(&self, claim: Claim) -> LoadOutcome {
        self.store.claim_load(&claim, load_of(&claim), self.table.id).unwrap()
    }

    pub fn write(&self, transaction: TransactionId, statement: u32, rows: &[Row]) -> LoadOutcome {
        self.claim_load(claim(transaction, statement, Intent::Insert), rows)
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
        self.commit_in_record_all(&[(Intent::Insert, rows.to_vec())]);
    }

    pub fn commit_in_record_all(&mut self, writes: &[(Intent, Vec<Row>)]) {
        let writes: Vec<_> = writes
            .iter()
            .map(|(intent, rows)| (self.encode(*intent, rows), *intent != Intent::Insert))
            .collect();
        self.advance(|store, table, version| {
            writes
                .iter()
                .try_for_each(|(rows, is_deleted)| store.commit_rows(table, rows, *is_deleted, version))
        });
    }

    pub fn checkpoint(&self) -> Manifest {
        let mut saved = None;
        let checkpoint = self.store.checkpoint(self.version).unwrap();
        let keep = |manifest| {
            saved = Some(manifest);
            Ok(())
        };
        checkpoint.save(keep).unwrap();
        saved.unwrap()
    }

    /// All that one copy has at `version`, as another member would fetch it, and in how many pages.
    pub fn pages(&self, partition: PartitionId, version: CommitVersion) -> (Vec<Chunk>, usize) {
        let (mut chunks, mut start, mut pages) = (Vec::new(), None::<bytes::Bytes>, 0);
        while pages == 0 || start.is_some() {
            let page = self.store.page(self.table.id, partition, version, start.as_deref()).unwrap();
            chunks.extend(page.chunks);
            (start, pages) = (page.end, pages + 1);
        }
        (chunks, pages)
    }

    pub fn commit_in_file(&mut self, transaction: TransactionId) {
        self.store.stage(transaction, &[self.table.id]).unwrap();
        self.advance(|store, _, version| store.commit_staged(transaction, version));
        self.store.release(transaction);
    }

    pub fn load(&mut self, rows: &[Row]) {
        let transaction = transaction(self.version.0);
        assert!(matches!(self.write(transaction, 1, rows), LoadOutcome::Claimed(_)));
        self.commit_in_file(transaction);
    }

    pub fn latest(&self) -> ReadView {
        ReadView { version: self.version, own_writes: None }
    }

    fn visible(&self, view: ReadView) -> impl Iterator<Item = Visible> {
        self.partitions
            .iter()
            .flat_map(move |&partition| self.store.read(self.table.id, partition, &view).unwrap())
    }

    pub fn segments(&self, view: ReadView) -> Vec<Arc<Segment>> {
        self.visible(view).map(|visible| visible.segment).collect()
    }

    pub fn rows(&self, view: ReadView) -> Vec<Row> {
        let mut rows = Vec::new();
        for Visible { segment, live } in self.visible(view) {
            let columns: Vec<_> =
                self.table.columns.iter().map(|column| segment.column(column.id).clone()).collect();
            let is_live = |(row, _): &(usize, Row)| live.as_ref().is_none_or(|live| live.value(*row));
            rows.extend(texts(&columns).into_iter().enumerate().filter(is_live).map(|(_, row)| row));
        }
        sorted(rows)
    }

    /// From `kindred_storage::Row::values`.
    pub fn decode(&self, values: &[u8]) -> Row {
        texts(&kindred_storage::Row::decode_all(&self.table, [values].into_iter()).unwrap().columns).remove(0)
    }

    pub fn files(&self) -> Vec<PathBuf> {
        let has_rows = |path: &PathBuf| path.extension().is_some_and(|extension| extension == "rows");
        files::list(self.folder.path()).unwrap().into_iter().filter(has_rows).collect()
    }

    pub fn file_bytes(&self) -> u64 {
        self.files().iter().map(|path| path.metadata().unwrap().len()).sum()
    }
}

fn texts(columns: &[ArrayRef]) -> Vec<Row> {
    let writers: Vec<_> =
        columns.iter().map(|column| ColumnWriter::new(column, Zone::UTC).unwrap()).collect();
    let text = |writer: &ColumnWriter, row| {
        let mut text = Vec::new();
        if writer.is_null(row) {
            text.extend(b"null")
        } else {
            writer.write_text(row, &mut text)
        }
        String::from_utf8(text).unwrap()
    };
    (0..columns[0].len()).map(|row| writers.iter().map(|writer| text(writer, row)).collect()).collect()
}

pub fn sorted(mut rows: Vec<Row>) -> Vec<Row> {
    rows.sort();
    rows
}
