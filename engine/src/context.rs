//! What one statement sees, and the way from its query to a stream of rows.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::catalog::TableProvider;
use datafusion::sql::sqlparser::ast::Query;
use futures::StreamExt;
use futures::stream::BoxStream;
use kindred_catalog::{Column, Result, SqlError, SqlState, Table};
use kindred_cluster::Statement;
use kindred_planner::sql::{BoundQuery, Parameters, Relations, Scope, bind_query};
use kindred_planner::{PlacedPlan, StoredTable};

use crate::host::ClusterLayout;
use crate::names::{SYSTEM_SCHEMA, USER_SCHEMA, find_table};
use crate::settings::Settings;
use crate::{Engine, system_views};

/// How many local partitions are looked at to guess a table's size.
const SAMPLED_PARTITIONS: usize = 8;

pub type Batches = BoxStream<'static, Result<RecordBatch>>;

pub struct Context<'a> {
    pub engine: &'a Arc<Engine>,
    pub statement: Statement,
    pub settings: &'a Settings,
    pub user: &'a str,
    /// When the transaction began, in microseconds since 1970.
    pub now: i64,
}

impl Context<'_> {
    pub fn bind(
        &self,
        query: &Query,
        parameters: &mut Parameters,
        target: Option<&[Column]>,
    ) -> Result<BoundQuery> {
        let scope = Scope {
            relations: self,
            zone: self.settings.zone(),
            now: self.now,
            partition_count: self.statement.state().partition_map.partition_count(),
            user: self.user,
            setting: &|name| self.settings.get(name).map(str::to_owned),
        };
        bind_query(query, &scope, parameters, target)
    }

    pub fn layout(&self) -> ClusterLayout<'_> {
        ClusterLayout::new(&self.engine.cluster, self.statement.state())
    }

    pub async fn plan(&self, query: &BoundQuery) -> Result<PlacedPlan> {
        self.statement.share_writes().await?;
        let mut layout = self.layout();
        let planned = self.engine.planner.plan(&query.plan, &layout).await;
        if planned.is_err() && layout.refresh().await {
            return self.engine.planner.plan(&query.plan, &layout).await;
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

    fn estimated_rows(&self, table: &Table) -> usize {
        let (cluster, state) = (&self.engine.cluster, self.statement.state());
        let held =
            state.partitions(table).filter(|&at| state.holders(table, at).contains(&cluster.member_id()));
        let copies = held
            .take(SAMPLED_PARTITIONS)
            .flat_map(|at| cluster.store().read(table.id, at, &self.statement.view));
        let sizes: Vec<usize> =
            copies.map(|segments| segments.iter().map(|segment| segment.rows()).sum()).collect();
        sizes.iter().sum::<usize>() * state.partitions(table).count() / sizes.len().max(1)
    }
}

impl Relations for Context<'_> {
    fn table(&self, schema: Option<&str>, name: &str) -> Result<Arc<dyn TableProvider>> {
        let missing = || {
            let name = schema.map_or_else(|| name.to_owned(), |schema| format!("{schema}.{name}"));
            SqlError::new(SqlState::UNDEFINED_TABLE, format!("relation \"{name}\" does not exist"))
        };
        match (schema, find_table(self.statement.catalog(), name)) {
            (None | Some(USER_SCHEMA), Some(table)) => {
                self.statement.note_read(table);
                Ok(Arc::new(StoredTable::new(table.clone(), self.statement.view, self.estimated_rows(table))))
            }
            (Some(SYSTEM_SCHEMA), _) => {
                system_views::find(name, &self.engine.cluster, &self.statement).ok_or_else(missing)
            }
            (Some(schema @ ("pg_catalog" | "information_schema")), _) => {
                Err(SqlError::unsupported(schema).hint("kindred.balance lists the tables."))
            }
            (None, None) if name.starts_with("pg_") => self.table(Some("pg_catalog"), name),
            _ => Err(missing()),
        }
    }
}
