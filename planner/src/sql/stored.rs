//! Views and other stored SQL, whose names keep the meaning that they had when it was written.
//!
//! `Recorder` notes what each name means while the text is first bound. `Remembered` answers with
//! those objects ever after, whatever has been renamed and whatever the search path is.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::common::Column;
use datafusion::logical_expr::Expr;
use datafusion::sql::sqlparser::ast;
use kindred_catalog::{
    Catalog, ColumnId, Object, ObjectId, Reference, ReferencedColumn, Result, Sequence, SqlError, StoredSql,
    Table, View,
};
use parking_lot::Mutex;

use super::binder::{Binder, Origin, Rows, Typed};
use super::names::Named;
use super::parse::qualified_name;
use super::{Parameters, Relations, Scope, identifier, plans};

pub struct Remembered<'a> {
    pub base: &'a dyn Relations,
    pub sql: &'a StoredSql,
}

impl Relations for Remembered<'_> {
    fn catalog(&self) -> &Catalog {
        self.base.catalog()
    }

    fn place(&self) -> (&str, Option<&str>) {
        self.base.place()
    }

    fn find(&self, schema: Option<&str>, name: &str) -> Option<Object> {
        self.catalog().get(self.reference(schema, name)?.object).cloned()
    }

    fn stored(&self, table: &Arc<Table>) -> Arc<dyn TableProvider> {
        self.base.stored(table)
    }

    fn sequence(&self, sequence: &Arc<Sequence>) -> Arc<dyn TableProvider> {
        self.base.sequence(sequence)
    }

    fn system_view(&self, schema: Option<&str>, name: &str) -> Result<Arc<dyn TableProvider>> {
        self.base.system_view(schema, name)
    }

    fn reference(&self, schema: Option<&str>, name: &str) -> Option<&Reference> {
        self.sql.references.iter().find(|known| known.schema.as_deref() == schema && known.name == name)
    }
}

pub struct Recorder<'a> {
    base: &'a dyn Relations,
    references: Mutex<Vec<Reference>>,
    /// For each use of a table, the plan's columns in the table's order.
    scans: Mutex<Vec<(ObjectId, Vec<Expr>)>>,
    read: Mutex<HashSet<Column>>,
    determined: Mutex<Vec<Expr>>,
}

impl<'a> Recorder<'a> {
    pub fn new(base: &'a dyn Relations) -> Self {
        Self {
            base,
            references: Mutex::default(),
            scans: Mutex::default(),
            read: Mutex::default(),
            determined: Mutex::default(),
        }
    }

    /// What the names meant in the text that has been bound.
    pub fn into_references(self) -> Vec<Reference> {
        let (mut references, read) = (self.references.into_inner(), self.read.into_inner());
        let determined = self.determined.into_inner();
        for (table, values) in self.scans.into_inner() {
            let needs_key = values.iter().any(|value| determined.contains(value));
            references.iter_mut().for_each(|own| own.needs_key |= needs_key && own.object == table);
            let of_table = references.iter_mut().filter(|reference| reference.object == table);
            for (column, value) in of_table.flat_map(|reference| reference.columns.iter_mut().zip(&values)) {
                column.is_read |= value.column_refs().into_iter().any(|own| read.contains(own));
            }
        }
        references
    }
}

impl Relations for Recorder<'_> {
    fn catalog(&self) -> &Catalog {
        self.base.catalog()
    }

    fn place(&self) -> (&str, Option<&str>) {
        self.base.place()
    }

    fn find(&self, schema: Option<&str>, name: &str) -> Option<Object> {
        let object = self.base.find(schema, name)?;
        let (reference, mut references) = (Reference::new(schema, name, &object), self.references.lock());
        if !references.contains(&reference) {
            references.push(reference);
        }
        Some(object)
    }

    fn stored(&self, table: &Arc<Table>) -> Arc<dyn TableProvider> {
        self.base.stored(table)
    }

    fn sequence(&self, sequence: &Arc<Sequence>) -> Arc<dyn TableProvider> {
        self.base.sequence(sequence)
    }

    fn note_scan(&self, schema: Option<&str>, name: &str, columns: &mut dyn Iterator<Item = &Expr>) {
        self.scans
            .lock()
            .extend(self.base.find(schema, name).map(|table| (table.id(), columns.cloned().collect())));
    }

    fn note_determined(&self, value: &Expr) {
        self.determined.lock().push(value.clone());
    }

    fn note_named(&self, value: &Expr) {
        self.read.lock().extend(value.column_refs().into_iter().cloned());
    }

    fn system_view(&self, schema: Option<&str>, name: &str) -> Result<Arc<dyn TableProvider>> {
        self.base.system_view(schema, name)
    }
}

pub fn stored_query(sql: &StoredSql) -> Result<Box<ast::Query>> {
    match super::parse(&sql.text)?.pop() {
        Some(ast::Statement::Query(query)) => Ok(query),
        _ => Err(SqlError::internal("stored SQL is not a query")),
    }
}

impl Binder<'_> {
    /// The schema and the name, which may follow the name of the current database.
    pub fn local_name(&self, name: &ast::ObjectName) -> Result<(Option<String>, String)> {
        match name.0.as_slice() {
            [database, rest @ ..]
                if rest.len() == 2
                    && database.as_ident().map(identifier).as_deref()
                        == Some(self.scope.relations.place().0) =>
            {
                qualified_name(&ast::ObjectName(rest.to_vec()))
            }
            _ => qualified_name(name),
        }
    }

    /// The rows of the view of this name, if it is one.
    pub fn view(&mut self, schema: Option<&str>, name: &str) -> Result<Option<Rows>> {
        let Some(Object::View(view)) = self.scope.relations.find(schema, name) else { return Ok(None) };
        let Rows { plan, columns } =
            self.view_rows(&view).and_then(|rows| self.permitted(schema, name, rows))?;
        let plan = self.fence_view(&view, plan);
        Ok(Some(Rows { plan, columns: self.as_remembered(schema, name, columns)? }))
    }

    fn view_rows(&mut self, view: &View) -> Result<Rows> {
        let query = stored_query(&view.query)?;
        let relations = Remembered { base: self.scope.relations, sql: &view.query };
        let rights = &self.rights_within(view)?;
        let scope = Scope { relations: &relations, rights, zone: self.scope.zone.clone(), ..*self.scope };
        let mut parameters = Parameters::default();
        let mut inner = Binder::new(&scope, &mut parameters);
        inner.trade_counts(self);
        let rows = inner.query(&query).and_then(|rows| inner.settle_rows(rows));
        inner.trade_counts(self);
        let mut rows = rows?;
        rows.columns
            .iter_mut()
            .zip(&view.columns)
            .for_each(|(column, (name, _))| column.name.clone_from(name));
        Ok(rows)
    }

    /// A table's or view's columns as the stored SQL that is being bound knew them.
    pub fn as_remembered(&self, schema: Option<&str>, name: &str, columns: Vec<Named>) -> Result<Vec<Named>> {
        self.scope.relations.note_scan(schema, name, &mut columns.iter().map(|column| &column.value.expr));
        let Some(reference) = self.scope.relations.reference(schema, name) else { return Ok(columns) };
        let remembered = |known: &ReferencedColumn| {
            let now = self.position_now(reference.object, known.id).and_then(|at| columns.get(at));
            let value = match now.map(|column| &column.value) {
                Some(value) if value.sql_type.base() == known.sql_type.base() => value.clone(),
                // Nothing reads it, but it keeps its place among the names.
                _ if !known.is_read => Typed {
                    expr: plans::null(known.sql_type),
                    sql_type: known.sql_type,
                    origin: Origin::Declared,
                },
                _ => {
                    return Err(SqlError::internal(format_args!(
                        "\"{name}\" has lost a column that a view reads"
                    )));
                }
            };
            Ok(Named { name: known.name.clone(), value })
        };
        reference.columns.iter().map(remembered).collect()
    }

    /// The columns that a `*` stands for.
    pub fn all_named(&self, columns: Vec<Named>) -> Result<Vec<Named>> {
        columns.iter().try_for_each(|column| self.name_value(&column.value)).map(|()| columns)
    }

    fn position_now(&self, relation: ObjectId, column: ColumnId) -> Option<usize> {
        match self.scope.relations.catalog().table(relation) {
            Some(table) => table.position_of(column),
            None => Some(column.0 as usize),
        }
    }
}
