//! The system relations: their columns, where their rows come from, and how a query scans one.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, LazyLock};

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use kindred_catalog::{Result, SqlError, SqlType};
use kindred_planner::semantics::to_engine_error;

use super::scene::Scene;
use super::value::{Oid, Value, to_array};
use super::{classes, dependencies, information_schema as standard, roles, server, sessions, types};
use crate::names::SYSTEM_SCHEMA;
use crate::system_views;

/// The views of schema `kindred` take their OIDs from here on.
const OWN_VIEWS: Oid = 15_000;

pub type Source = fn(&Scene, &mut Out) -> Result<()>;

/// A relation that is not here has no rows, since Kindred lacks what it lists.
static SOURCES: &[(&str, Source)] = &[
    ("applicable_roles", standard::applicable_roles),
    ("character_sets", standard::character_sets),
    ("check_constraints", standard::check_constraints),
    ("collations", standard::collations),
    ("column_privileges", standard::column_privileges),
    ("columns", standard::columns),
    ("constraint_column_usage", standard::constraint_column_usage),
    ("constraint_table_usage", standard::constraint_table_usage),
    ("enabled_roles", standard::enabled_roles),
    ("information_schema_catalog_name", standard::catalog_name),
    ("key_column_usage", standard::key_column_usage),
    ("referential_constraints", standard::referential_constraints),
    ("role_table_grants", standard::role_table_grants),
    ("schemata", standard::schemata),
    ("sequences", standard::sequences),
    ("table_constraints", standard::table_constraints),
    ("table_privileges", standard::table_privileges),
    ("tables", standard::tables),
    ("view_column_usage", standard::view_column_usage),
    ("view_table_usage", standard::view_table_usage),
    ("views", standard::views),
    ("pg_am", server::pg_am),
    ("pg_attrdef", classes::pg_attrdef),
    ("pg_attribute", classes::pg_attribute),
    ("pg_auth_members", roles::pg_auth_members),
    ("pg_authid", roles::pg_authid),
    ("pg_cast", types::pg_cast),
    ("pg_class", classes::pg_class),
    ("pg_collation", server::pg_collation),
    ("pg_constraint", classes::pg_constraint),
    ("pg_cursors", sessions::pg_cursors),
    ("pg_database", server::pg_database),
    ("pg_db_role_setting", roles::pg_db_role_setting),
    ("pg_default_acl", roles::pg_default_acl),
    ("pg_depend", dependencies::pg_depend),
    ("pg_description", dependencies::pg_description),
    ("pg_enum", types::pg_enum),
    ("pg_extension", server::pg_extension),
    ("pg_group", roles::pg_group),
    ("pg_index", classes::pg_index),
    ("pg_indexes", classes::pg_indexes),
    ("pg_language", server::pg_language),
    ("pg_namespace", server::pg_namespace),
    ("pg_opclass", server::pg_opclass),
    ("pg_policies", roles::pg_policies),
    ("pg_policy", roles::pg_policy),
    ("pg_prepared_statements", sessions::pg_prepared_statements),
    ("pg_proc", types::pg_proc),
    ("pg_rewrite", classes::pg_rewrite),
    ("pg_roles", roles::pg_roles),
    ("pg_sequence", classes::pg_sequence),
    ("pg_sequences", classes::pg_sequences),
    ("pg_settings", server::pg_settings),
    ("pg_shadow", roles::pg_shadow),
    ("pg_shdescription", dependencies::pg_shdescription),
    ("pg_stat_activity", sessions::pg_stat_activity),
    ("pg_stat_all_tables", classes::pg_stat_tables),
    ("pg_stat_user_tables", classes::pg_stat_tables),
    ("pg_tables", classes::pg_tables),
    ("pg_tablespace", server::pg_tablespace),
    ("pg_type", types::pg_type),
    ("pg_user", roles::pg_user),
    ("pg_views", classes::pg_views),
];

pub struct Relation {
    pub schema: &'static str,
    pub name: &'static str,
    pub oid: Oid,
    pub is_view: bool,
    pub columns: Vec<RelationColumn>,
}

#[derive(Clone, Copy)]
pub struct RelationColumn {
    pub name: &'static str,
    pub sql_type: SqlType,
    pub nullable: bool,
}

/// Those of `pg_catalog`, `information_schema` and `kindred`.
pub static RELATIONS: LazyLock<Vec<Relation>> = LazyLock::new(|| {
    let types: HashMap<_, _> = SqlType::all().map(|of| (of.short_name().to_string(), of)).collect();
    let lines = include_str!("relations.txt").lines().filter(|line| !line.starts_with('#'));
    let (mut words, mut relations) = (lines.flat_map(str::split_whitespace), Vec::<Relation>::new());
    while let Some(word) = words.next() {
        if let Some((schema, name)) = word.split_once('.') {
            let oid = words.next().and_then(|oid| oid.parse().ok()).expect("an OID follows the name");
            relations.push(Relation {
                schema,
                name,
                oid,
                is_view: words.next() == Some("v"),
                columns: Vec::new(),
            });
        } else if let (Some((name, of)), Some(relation)) = (word.split_once(':'), relations.last_mut()) {
            let (sql_type, nullable) = (types[of.trim_end_matches('!')], !of.ends_with('!'));
            relation.columns.push(RelationColumn { name, sql_type, nullable });
        }
    }
    for (oid, (name, columns)) in (OWN_VIEWS..).zip(system_views::shapes()) {
        let columns =
            columns.into_iter().map(|(name, sql_type)| RelationColumn { name, sql_type, nullable: true });
        relations.push(Relation {
            schema: SYSTEM_SCHEMA,
            name,
            oid,
            is_view: true,
            columns: columns.collect(),
        });
    }
    relations
});

pub fn find(schema: &str, name: &str) -> Option<&'static Relation> {
    RELATIONS.iter().find(|relation| relation.name == name && relation.schema == schema)
}

/// The OID of a relation of `pg_catalog`, as `pg_depend` and `pg_description` name the kinds of objects.
pub fn catalog_oid(name: &str) -> Oid {
    find(super::CATALOG_SCHEMA, name).map_or(0, |relation| relation.oid)
}

/// Adds rows to an `Out`, and computes only the columns that the query reads. A column that is left
/// out is NULL, or where it cannot be, 0, false or empty.
macro_rules! fill {
    ($out:ident, for $row:pat in $rows:expr => { $($column:ident: $value:expr),* $(,)? }) => {{
        let slots = [$($out.slot(stringify!($column))?),*];
        for $row in $rows {
            let mut slots = slots.iter();
            $(if let Some(&Some(slot)) = slots.next() {
                $out.set(slot, $value.into());
            })*
            $out.end_row();
        }
    }};
}
pub(crate) use fill;

/// The rows of one scan, while they are being listed.
pub struct Out<'a> {
    columns: &'a [RelationColumn],
    /// The position of each column that is read, what it holds unless it is set, and its values.
    read: Vec<(usize, Value, Vec<Value>)>,
    rows: usize,
}

impl Out<'_> {
    pub fn slot(&self, name: &str) -> Result<Option<usize>> {
        let position = self.columns.iter().position(|column| column.name == name);
        let position =
            position.ok_or_else(|| SqlError::internal(format_args!("no column is named {name}")))?;
        Ok(self.read.iter().position(|(read, ..)| *read == position))
    }

    pub fn set(&mut self, slot: usize, value: Value) {
        self.read[slot].2.push(value);
    }

    pub fn end_row(&mut self) {
        self.rows += 1;
        for (_, blank, values) in self.read.iter_mut().filter(|(.., values)| values.len() < self.rows) {
            values.push(blank.clone());
        }
    }
}

type List = Box<dyn Fn(&Scene, &mut Out) -> Result<()> + Send + Sync>;

/// One use of a relation in a query. Its rows are listed when the query is planned.
pub struct Listing {
    scene: Scene,
    columns: &'static [RelationColumn],
    schema: SchemaRef,
    list: List,
}

impl Listing {
    pub fn new(scene: Scene, columns: &'static [RelationColumn], list: List) -> Arc<Self> {
        let fields: Vec<_> = columns.iter().map(|column| column.sql_type.field(column.name, true)).collect();
        Arc::new(Self { scene, columns, schema: Arc::new(Schema::new(fields)), list })
    }

    pub fn of(scene: Scene, relation: &'static Relation) -> Arc<Self> {
        let source = SOURCES.iter().find(|(name, _)| *name == relation.name);
        let list =
            move |scene: &Scene, out: &mut Out| source.map_or(Ok(()), |(_, source)| source(scene, out));
        Self::new(scene, &relation.columns, Box::new(list))
    }

    fn rows(&self, read: &[usize]) -> Result<RecordBatch> {
        let start = |&at: &usize| {
            let RelationColumn { sql_type, nullable, .. } = self.columns[at];
            (at, if nullable { Value::Null } else { Value::zero(&sql_type.arrow()) }, Vec::new())
        };
        let mut out = Out { columns: self.columns, read: read.iter().map(start).collect(), rows: 0 };
        (self.list)(&self.scene, &mut out)?;
        let arrays =
            out.read.into_iter().map(|(at, _, values)| to_array(values, self.schema.field(at).data_type()));
        let (schema, options) =
            (self.schema.project(read)?, RecordBatchOptions::new().with_row_count(Some(out.rows)));
        Ok(RecordBatch::try_new_with_options(Arc::new(schema), arrays.collect::<Result<_>>()?, &options)?)
    }
}

impl fmt::Debug for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Listing")
    }
}

#[async_trait]
impl TableProvider for Listing {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::View
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> datafusion::common::Result<Arc<dyn ExecutionPlan>> {
        let read = projection.cloned().unwrap_or_else(|| (0..self.columns.len()).collect());
        let rows = self.rows(&read).map_err(to_engine_error)?;
        let schema = rows.schema();
        Ok(MemorySourceConfig::try_new_exec(&[vec![rows]], schema, None)?)
    }
}
