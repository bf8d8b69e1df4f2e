//! What one statement sees, and the way from its query to a stream of rows.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::catalog::TableProvider;
use datafusion::sql::sqlparser::ast::Query;
use futures::StreamExt;
use futures::stream::BoxStream;
use kindred_catalog::access::Rights;
use kindred_catalog::{Catalog, Column, Object, ObjectId, Result, Sequence, Table};
use kindred_cluster::{Cluster, Statement};
use kindred_planner::sql::{BoundQuery, Parameters, Relations, Scope, bind_query};
use kindred_planner::{PlacedPlan, StoredTable};
use parking_lot::Mutex;

use crate::calls::SessionState;
use crate::deadline::Deadline;
use crate::dml::Deferred;
use crate::host::{ClusterLayout, look_again};
use crate::names::{SYSTEM_SCHEMA, missing_relation};
use crate::settings::Settings;
use crate::{Engine, system_views};

/// How many local partitions are looked at to guess a table's size.
const SAMPLED_PARTITIONS: usize = 8;

pub type Batches = BoxStream<'static, Result<RecordBatch>>;

#[derive(Clone)]
pub struct Context<'a> {
    pub engine: &'a Arc<Engine>,
    pub statement: Statement,
    pub settings: &'a Settings,
    /// The current role's name.
    pub user: &'a str,
    pub rights: &'a Arc<Rights>,
    pub database: ObjectId,
    pub temporary: &'a crate::ddl::TemporarySchema,
    /// When the transaction began, in microseconds since 1970.
    pub now: i64,
    /// The checks that wait for the transaction's commit.
    pub deferred: &'a Arc<Mutex<Deferred>>,
    pub session: &'a Arc<SessionState>,
    pub deadline: Deadline,
    /// Whether it runs after BEGIN, or shares its transaction with other statements.
    pub is_in_block: bool,
}

impl Context<'_> {
    pub fn bind(
        &self,
        query: &Query,
        parameters: &mut Parameters,
        target: Option<&[Column]>,
    ) -> Result<BoundQuery> {
        self.in_scope(self, |scope| bind_query(query, scope, parameters, target))
    }

    /// Hands `bind` this statement's scope, with `relations` to look names up in.
    ///
    /// A plan that calls a function of the session, such as `nextval`, serves only this statement.
    pub fn in_scope<T>(&self, relations: &dyn Relations, bind: impl FnOnce(&Scope) -> T) -> T {
        bind(&Scope {
            relations,
            session: self,
            zone: self.settings.zone(),
            now: self.now,
            partition_count: self.statement.state().partition_map.partition_count(),
            user: self.user,
            rights: self.rights,
            setting: &|name| self.settings.get(name).map(str::to_owned),
        })
    }

    /// The same context for a further step of the statement, such as `Statement::latest` gives.
    pub fn at(&self, statement: Statement) -> Self {
        Self { statement, ..*self }
    }

    pub fn layout(&self) -> ClusterLayout<'_> {
        ClusterLayout::new(&self.statement)
    }

    pub async fn plan(&self, query: &BoundQuery) -> Result<PlacedPlan> {
        self.statement.share_writes().await?;
        let planned = self.engine.planner.plan(&query.plan, &self.layout()).await;
        if let Err(error) = &planned
            && look_again(&self.engine.cluster, self.statement.state(), error).await
        {
            return self.engine.planner.plan(&query.plan, &self.layout()).await;
        }
        planned
    }

    pub async fn run(&self, query: &BoundQuery) -> Result<Batches> {
        match &query.rows {
            Some(rows) => Ok(futures::stream::iter([Ok(rows.clone())]).boxed()),
            None => Ok(self.execute(&self.plan(query).await?)),
        }
    }

    pub fn execute(&self, plan: &PlacedPlan) -> Batches {
        // The snapshot must outlive the stream, or compaction could take away its version.
        let snapshot = self.statement.snapshot.clone();
        self.engine.planner.execute(plan).inspect(move |_| _ = &snapshot).boxed()
    }
}

pub fn estimated_rows(cluster: &Cluster, statement: &Statement, table: &Table) -> usize {
    let state = statement.state();
    let held = state.partitions(table).filter(|&at| state.holders(table, at).contains(&cluster.member_id()));
    let copies =
        held.take(SAMPLED_PARTITIONS).flat_map(|at| cluster.store().read(table.id, at, &statement.view));
    let sizes: Vec<usize> =
        copies.map(|segments| segments.iter().map(|segment| segment.rows()).sum()).collect();
    sizes.iter().sum::<usize>() * state.partitions(table).count() / sizes.len().max(1)
}

impl Relations for Context<'_> {
    fn catalog(&self) -> &Catalog {
        self.statement.catalog()
    }

    fn place(&self) -> (&str, Option<&str>) {
        (
            self.database_name(),
            self.search_path().find_map(|name| self.usable_schema(&name)).map(Object::name),
        )
    }

    fn find(&self, schema: Option<&str>, name: &str) -> Option<Object> {
        self.lookup(schema, name).cloned()
    }

    fn files(&self, call: kindred_planner::sql::FileCall) -> Result<kindred_planner::sql::FileRows> {
        self.read_files(call)
    }

    fn stored(&self, table: &Arc<Table>) -> Arc<dyn TableProvider> {
        self.statement.note_read(table);
        Arc::new(StoredTable::new(
            table.clone(),
            self.statement.view,
            estimated_rows(&self.engine.cluster, &self.statement, table),
        ))
    }

    fn sequence(&self, sequence: &Arc<Sequence>) -> Arc<dyn TableProvider> {
        crate::pg_catalog::sequence_rows(self, sequence.clone())
    }

    fn system_view(&self, schema: Option<&str>, name: &str) -> Result<Arc<dyn TableProvider>> {
        if let Some(found) = crate::pg_catalog::find(self, schema, name)? {
            return Ok(found);
        }
        self.require_usage(schema)?;
        let found = match schema {
            Some(SYSTEM_SCHEMA) => system_views::find(name, self),
            None if self.search_path().any(|schema| schema == SYSTEM_SCHEMA) => {
                system_views::find(name, self)
            }
            _ => None,
        };
        found.ok_or_else(|| missing_relation(schema, name))
    }
}
