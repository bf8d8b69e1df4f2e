//! Temporary objects: ordinary ones, in a schema that only their connection can name.
//!
//! Invariant: nothing outside that schema depends on anything in it, so it can always be dropped whole.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use kindred_catalog::{Catalog, Object, ObjectId, OnCommit, Result, Schema, SqlError, Table, TableId};
use kindred_cluster::{ClientId, Cluster, Statement, fresh_id};

use super::Job;
use super::dependents::Part;
use crate::context::Context;
use crate::names::TEMPORARY_SCHEMA;

/// What is still there after these tries goes when the member next starts.
const SWEEP_TRIES: u32 = 12;
const FIRST_PAUSE: Duration = Duration::from_millis(20);

/// A connection holds one. Dropping it drops the connection's temporary objects.
pub struct TemporarySchema {
    /// The schema exists only from its first use.
    schema: ObjectId,
    cluster: Arc<Cluster>,
    is_used: AtomicBool,
    acts_on_commit: AtomicBool,
}

impl TemporarySchema {
    pub fn new(cluster: Arc<Cluster>) -> Self {
        Self { schema: ObjectId(fresh_id()), cluster, is_used: false.into(), acts_on_commit: false.into() }
    }

    pub fn schema(&self) -> ObjectId {
        self.schema
    }

    /// Whether `discard_temporary` may have anything to do.
    pub fn is_used(&self) -> bool {
        self.is_used.load(Ordering::Relaxed)
    }

    /// Whether `before_commit` may have anything to do.
    pub fn acts_on_commit(&self) -> bool {
        self.acts_on_commit.load(Ordering::Relaxed)
    }

    pub(super) fn note_commit_action(&self) {
        self.acts_on_commit.store(true, Ordering::Relaxed);
    }
}

impl Drop for TemporarySchema {
    fn drop(&mut self) {
        if self.is_used()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let (cluster, id) = (self.cluster.clone(), self.schema);
            runtime.spawn(async move { sweep(&cluster, |schema| schema.object == id).await });
        }
    }
}

/// Drops what the connections of this member's earlier runs, or of removed members, left behind.
pub async fn sweep_temporary(cluster: Arc<Cluster>) {
    let (me, run) = this_run(&cluster);
    let has_ended = |(member, then)| member == me && then < run || cluster.state().member(member).is_none();
    let is_left = |schema: &Schema| schema.temporary_on.is_some_and(has_ended);
    if schemas(&cluster.state().catalog).any(is_left) {
        sweep(&cluster, is_left).await;
    }
}

fn this_run(cluster: &Cluster) -> (kindred_catalog::MemberId, u64) {
    let me = cluster.member_id();
    (me, cluster.state().member(me).map_or(0, |member| member.incarnation))
}

fn schemas(catalog: &Catalog) -> impl Iterator<Item = &Schema> {
    catalog
        .objects()
        .filter_map(|object| if let Object::Schema(schema) = object { Some(&**schema) } else { None })
}

async fn sweep(cluster: &Arc<Cluster>, is_left: impl Fn(&Schema) -> bool) {
    for attempt in 0..SWEEP_TRIES {
        let transaction = cluster.begin(ClientId::fresh());
        if let Ok(mut statement) = transaction.statement().await {
            let catalog = statement.catalog().clone();
            schemas(&catalog)
                .filter(|schema| is_left(schema))
                .for_each(|left| remove(&mut statement, left.object));
            if transaction.commit().await.is_ok() {
                return;
            }
        }
        tokio::time::sleep(FIRST_PAUSE * (1 << attempt)).await;
    }
}

/// No other connection can be writing to its tables, so this takes no locks.
fn remove(statement: &mut Statement, schema: ObjectId) {
    let catalog = statement.catalog().clone();
    catalog.children(schema).chain(catalog.get(schema)).for_each(|object| statement.remove(object.id()));
}

pub fn discard_temporary(context: &mut Context) {
    remove(&mut context.statement, context.temporary.schema);
}

/// Carries out ON COMMIT DROP and ON COMMIT DELETE ROWS.
pub async fn before_commit(context: &mut Context<'_>) -> Result<()> {
    let job = &mut Job { context, notices: &mut Vec::new() };
    let (catalog, schema) = (job.catalog(), job.context.temporary.schema);
    let tables = || catalog.children(schema).filter_map(Object::as_table);
    for table in tables().filter(|table| table.on_commit == OnCommit::DeleteRows) {
        if job.has_rows(table).await? {
            for emptied in tables().filter(|other| other.owner.unwrap_or(other.object) == table.object) {
                job.put(Object::Table(Arc::new(Table { id: TableId(fresh_id()), ..Table::clone(emptied) })))?;
            }
        }
    }
    let dropped =
        tables().filter(|table| table.on_commit == OnCommit::Drop).map(|table| Part::Object(table.object));
    job.drop_parts(dropped.collect(), true, None).await
}

pub(super) fn is_temporary(catalog: &Catalog, schema: ObjectId) -> bool {
    matches!(catalog.get(schema), Some(Object::Schema(schema)) if schema.temporary_on.is_some())
}

impl Job<'_, '_> {
    /// Creates the schema if this is its first use.
    pub(super) fn temporary_schema(&mut self) -> Result<ObjectId> {
        let Context { temporary, database, .. } = *self.context;
        if self.catalog().get(temporary.schema).is_none() {
            temporary.is_used.store(true, Ordering::Relaxed);
            let (object, temporary_on) = (temporary.schema, Some(this_run(&temporary.cluster)));
            let name = format!("{TEMPORARY_SCHEMA}_{object}");
            self.put(Object::Schema(Arc::new(Schema { object, database, name, temporary_on })))?;
        }
        Ok(temporary.schema)
    }

    pub(super) fn refuse_temporary_needs(&self, object: &Object) -> Result<()> {
        let (catalog, schema) = (self.context.statement.catalog(), object.identity().1);
        let needed = object.dependencies().into_iter().filter_map(|id| catalog.get(id));
        match needed
            .map(Object::identity)
            .find(|&(_, within, _)| within != schema && is_temporary(catalog, within))
        {
            Some((.., name)) => {
                Err(SqlError::unsupported(format_args!("a permanent object that needs temporary \"{name}\"")))
            }
            None => Ok(()),
        }
    }
}
