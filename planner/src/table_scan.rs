//! A stored table as DataFusion sees it, and the leaf that stands for reading it.

use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{Constraint, Constraints, Result, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, TableType};
use kindred_catalog::{PartitionId, ReadView, Table};
use serde::{Deserialize, Serialize};

use crate::key_columns::KeyColumns;
use crate::leaf::{Leaf, Plan};

#[derive(Clone, Debug)]
pub struct StoredTable {
    table: Arc<Table>,
    schema: SchemaRef,
    constraints: Constraints,
    view: ReadView,
    estimated_rows: usize,
}

impl StoredTable {
    pub fn new(table: Arc<Table>, view: ReadView, estimated_rows: usize) -> Self {
        let key = table.primary_key.iter().map(|key| Constraint::PrimaryKey(key.columns.clone()));
        let constraints = Constraints::new_unverified(key.collect());
        let schema = Arc::new(Schema::new(&table.schema().fields()[..table.visible_columns().len()]));
        Self { schema, constraints, table, view, estimated_rows }
    }

    pub fn table(&self) -> &Arc<Table> {
        &self.table
    }

    /// With the row id too, as a statement that changes rows needs.
    pub fn whole(self) -> Self {
        Self { schema: self.table.schema(), ..self }
    }
}

#[async_trait]
impl TableProvider for StoredTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn constraints(&self) -> Option<&Constraints> {
        Some(&self.constraints)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Plan> {
        let scan = TableScan {
            table: self.table.clone(),
            columns: projection.cloned().unwrap_or_else(|| (0..self.schema.fields().len()).collect()),
            view: self.view,
            partitions: Vec::new(),
            estimated_rows: self.estimated_rows,
        };
        Ok(scan.plan(Arc::new(match projection {
            Some(projection) => self.schema.project(projection)?,
            None => self.schema.as_ref().clone(),
        })))
    }
}

/// What to read. It travels between members, and each turns it into run operators.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableScan {
    pub table: Arc<Table>,
    /// Positions in the table.
    pub columns: Vec<usize>,
    pub view: ReadView,
    /// One member's share, which placement fills in.
    pub partitions: Vec<PartitionId>,
    pub estimated_rows: usize,
}

impl TableScan {
    pub fn plan(self, schema: SchemaRef) -> Plan {
        self.into_plan(schema, 1, None)
    }

    pub fn key_columns(&self) -> KeyColumns {
        KeyColumns::of_scan(self.table.affinity(), &self.columns)
    }
}

impl Leaf for TableScan {
    const NAME: &'static str = "TableScan";

    fn execute(&self, _: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        internal_err!("a table scan was not turned into run operators")
    }
}
