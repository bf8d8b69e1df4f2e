//! Members in one process, over real loopback sockets.
//!
//! A shutdown writes nothing, so to the data folder and to the other members it is a crash.

use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, AsArray, Int64Array, StringArray};
use arrow::datatypes::Int64Type;
use futures::future::join_all;
use kindred_catalog::codec::Zone;
use kindred_catalog::{
    Column, ColumnId, Object, ObjectId, Placement, PrimaryKey, Result, SqlType, Table, TableId,
};
use kindred_cluster::{ClientId, Cluster, ClusterState, Config, Statement, Transaction, fresh_id};
use kindred_storage::{Chunk, Intent, LockMode, Visible};
use tempfile::TempDir;
use tonic::service::Routes;

pub const PARTITIONS: u16 = 12;
/// So many rows are too large for a commit record.
pub const BULK: i64 = 6000;
pub const LOG_BYTES_MAX: u64 = 4 << 20;
const NOTE_BYTES: usize = 200;

pub struct Members {
    folder: TempDir,
    pub configs: Vec<Config>,
    pub running: Vec<Option<Arc<Cluster>>>,
}

/// A free port below those that the system hands out, so that it is still free for a restart.
pub fn free_address() -> SocketAddr {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| AtomicU16::new(rand::random_range(12_000..30_000)));
    let mut candidates =
        std::iter::repeat_with(|| ([127, 0, 0, 1], NEXT.fetch_add(1, Ordering::Relaxed)).into());
    candidates.find(|address| TcpListener::bind(address).is_ok()).unwrap()
}

pub async fn start(config: Config) -> Result<Arc<Cluster>> {
    Cluster::start(config, |_| Routes::default()).await
}

impl Members {
    pub async fn start(count: usize) -> Self {
        let mut members = Self { folder: TempDir::new().unwrap(), configs: Vec::new(), running: Vec::new() };
        for _ in 0..count {
            members.add(members.next_config()).await;
        }
        members
    }

    /// A newcomer that joins through the member added last.
    pub fn next_config(&self) -> Config {
        let name = format!("m{}", self.configs.len());
        Config {
            data: self.folder.path().join(&name),
            name,
            peer_listen: free_address(),
            advertise: None,
            join: Vec::from_iter(self.configs.last().map(|config| config.peer_listen.to_string())),
            zone: None,
            partition_count: PARTITIONS,
            secret: "secret".to_owned(),
            first_user_verifier: Some("verifier".to_owned()),
            may_create: true,
            log_bytes_max: LOG_BYTES_MAX,
            memory_bytes_max: u64::MAX,
            rebuild_after: Duration::from_secs(3600),
        }
    }

    pub async fn add(&mut self, config: Config) {
        self.running.push(Some(start(config.clone()).await.unwrap()));
        self.configs.push(config);
    }

    pub async fn crash(&mut self, member: usize) {
        self.running[member].take().unwrap().shutdown().await;
    }

    pub async fn crash_all(&mut self) {
        join_all(
            self.running.iter_mut().filter_map(Option::take).map(async |member| member.shutdown().await),
        )
        .await;
    }

    pub async fn restart(&mut self, members: &[usize]) {
        let started = join_all(members.iter().map(|&member| start(self.configs[member].clone()))).await;
        for (&member, cluster) in members.iter().zip(started) {
            self.running[member] = Some(cluster.unwrap());
        }
    }

    pub fn live(&self) -> impl Iterator<Item = &Arc<Cluster>> {
        self.running.iter().flatten()
    }

    pub async fn create(&self, table: Table) {
        let transaction = begin(self.live().next().unwrap());
        create(&transaction, table).await;
        transaction.commit().await.unwrap();
    }

    /// The ids that a statement sees, after checking that every live copy has the same.
    pub async fn ids_at(&self, statement: &Statement, name: &str) -> Vec<i64> {
        let (table, state) = (&named(statement.state(), name).unwrap(), statement.state());
        statement.share_writes().await.unwrap();
        let mut ids = Vec::new();
        for partition in state.partitions(table) {
            let mut copies = Vec::new();
            for holder in
                self.live().filter(|member| state.holders(table, partition).contains(&member.member_id()))
            {
                holder.wait_applied(statement.view.version).await.unwrap();
                let mut copy = Vec::new();
                for Visible { segment, live } in
                    holder.store().read(table.id, partition, &statement.view).unwrap()
                {
                    let ids = segment.column(ColumnId(0)).as_primitive::<Int64Type>();
                    let rows = (0..ids.len()).filter(|&row| live.as_ref().is_none_or(|live| live.value(row)));
                    copy.extend(rows.map(|row| ids.value(row)));
                }
                copy.sort_unstable();
                copies.push(copy);
            }
            assert!(copies.iter().all(|copy| *copy == copies[0]));
            ids.append(&mut copies[0]);
        }
        ids.sort_unstable();
        ids
    }

    pub async fn ids(&self, name: &str) -> Vec<i64> {
        self.ids_at(&begin(self.live().last().unwrap()).statement().await.unwrap(), name).await
    }

    /// Waits until every running member is up, and nothing moves.
    pub async fn settle(&self) {
        let is_settled = async |member: &Arc<Cluster>| {
            let state = member.snapshot().await.unwrap().state;
            state.moving_partitions().is_empty() && self.live().all(|other| state.is_up(other.member_id()))
        };
        for member in self.live() {
            eventually(async || is_settled(member).await).await;
        }
    }

    /// Waits until no member keeps rows of a partition that it does not hold.
    pub async fn drop_strays(&self) {
        for member in self.live() {
            let (state, id) = (member.state(), member.member_id());
            for table in state.catalog.tables() {
                for partition in state.partitions(table).filter(|&at| !state.holders(table, at).contains(&id))
                {
                    eventually(async || member.store().copy_bytes(table.id, partition) == Ok(0)).await;
                }
            }
        }
    }

    /// Waits until no member has a row in memory or in a file.
    pub async fn become_empty(&self) {
        eventually(async || {
            self.live()
                .all(|member| member.store().memory_bytes() == 0 && member.store().transactions().is_empty())
                && self.configs.iter().all(|config| files_in(&config.data.join("rows")).is_empty())
        })
        .await;
    }
}

impl std::ops::Index<usize> for Members {
    type Output = Arc<Cluster>;

    fn index(&self, member: usize) -> &Arc<Cluster> {
        self.running[member].as_ref().unwrap()
    }
}

/// `(id BIGINT, note TEXT NOT NULL)`, with `id` as its key.
pub fn table(name: &str, placement: Placement) -> Table {
    let column = |id, name, sql_type| Column { nullable: false, ..Column::new(ColumnId(id), name, sql_type) };
    let key = PrimaryKey { name: format!("{name}_pkey"), columns: vec![0] };
    Table {
        object: ObjectId(fresh_id()),
        schema: ObjectId::FIRST_SCHEMA,
        id: TableId(fresh_id()),
        name: name.to_owned(),
        columns: vec![column(0, "id", SqlType::BigInt), column(1, "note", SqlType::Text)],
        primary_key: Some(key),
        placement,
        backups: 1,
        ..Table::default()
    }
}

pub fn keyless(mut table: Table) -> Table {
    table.columns.push(Column::row_id());
    Table { primary_key: None, ..table }
}

pub fn named(state: &ClusterState, name: &str) -> Option<Arc<Table>> {
    state.catalog.find(ObjectId::FIRST_SCHEMA, name)?.as_table().cloned()
}

pub fn begin(member: &Arc<Cluster>) -> Transaction {
    member.begin(ClientId::fresh())
}

pub async fn create(transaction: &Transaction, table: Table) {
    transaction.statement().await.unwrap().put(Object::Table(Arc::new(table))).unwrap();
}

/// Without waiting for its writers, as when their member is out of reach.
pub async fn drop_table(transaction: &Transaction, name: &str) {
    let mut statement = transaction.statement().await.unwrap();
    statement.remove(named(statement.state(), name).unwrap().object);
}

pub fn keyed(name: &str) -> Table {
    table(name, Placement::Affinity(vec![0]))
}

pub fn keys(ids: impl IntoIterator<Item = i64>) -> Chunk {
    let ids = Int64Array::from_iter_values(ids);
    Chunk { rows: ids.len(), columns: vec![Arc::new(ids) as ArrayRef] }
}

pub fn batch(ids: impl IntoIterator<Item = i64>) -> Chunk {
    let mut chunk = keys(ids);
    chunk.columns.push(Arc::new(StringArray::from_iter_values(std::iter::repeat_n(
        "n".repeat(NOTE_BYTES),
        chunk.rows,
    ))));
    chunk
}

pub async fn act(
    statement: &Statement,
    name: &str,
    intent: Intent,
    rows: Chunk,
    lines: Option<Vec<u64>>,
) -> Result<u64> {
    let mut writer = statement.writer(&named(statement.state(), name).unwrap(), intent, Zone::UTC).await?;
    writer.write(rows, lines).await?;
    writer.finish().await
}

pub async fn write(
    transaction: &Transaction,
    name: &str,
    rows: Chunk,
    lines: Option<Vec<u64>>,
) -> Result<u64> {
    act(&transaction.statement().await?, name, Intent::Insert, rows, lines).await
}

pub async fn erase(statement: &Statement, name: &str, ids: impl IntoIterator<Item = i64>) -> Result<u64> {
    act(statement, name, Intent::Delete(LockMode::Update), keys(ids), None).await
}

pub async fn delete(member: &Arc<Cluster>, name: &str, ids: impl IntoIterator<Item = i64>) -> Result<()> {
    let transaction = begin(member);
    erase(&transaction.statement().await?, name, ids).await?;
    transaction.commit().await
}

/// A transaction that has inserted `ids` and is still open.
pub async fn pending(
    member: &Arc<Cluster>,
    name: &str,
    ids: impl IntoIterator<Item = i64>,
) -> Result<Transaction> {
    let transaction = begin(member);
    write(&transaction, name, batch(ids), None).await?;
    Ok(transaction)
}

pub async fn insert(member: &Arc<Cluster>, name: &str, ids: impl IntoIterator<Item = i64>) -> Result<()> {
    pending(member, name, ids).await?.commit().await
}

pub fn range(ids: std::ops::Range<i64>) -> Vec<i64> {
    ids.collect()
}

pub fn files_in(folder: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

pub async fn eventually(mut holds: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(180);
    while !holds().await {
        assert!(Instant::now() < deadline, "the condition never held");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
