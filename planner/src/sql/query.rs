//! What surrounds a query's body: `WITH`, `ORDER BY` and `LIMIT`.

use datafusion::sql::sqlparser::ast;
use kindred_catalog::{Result, SqlError, SqlState};

use super::binder::{Binder, Clause, Rows};
use super::from::rename;
use super::names::Names;
use super::parse::{syntax_error, syntax_error_near};
use super::{identifier, plans};

/// A `WITH` query. It is bound anew for each use, so that each has column names of its own.
pub(super) struct CommonTable<'a> {
    name: String,
    definition: &'a ast::Cte,
    /// How many query levels enclose the definition.
    depth: usize,
    /// The binding that checked the definition, kept for its first use.
    unused: Option<Rows>,
}

impl<'a> Binder<'a> {
    pub fn query(&mut self, query: &'a ast::Query) -> Result<Rows> {
        if query.for_clause.is_some()
            || query.settings.is_some()
            || query.format_clause.is_some()
            || !query.pipe_operators.is_empty()
        {
            return Err(syntax_error("syntax error at the end of the query"));
        }
        self.nested(|binder| {
            let outer_tables = binder.common_tables.len();
            if let Some(with) = &query.with {
                binder.define_common_tables(with)?;
            }
            let rows = binder.ordered_body(query)?;
            let (skip, fetch) = binder.limits(query)?;
            binder.common_tables.truncate(outer_tables);
            if !query.locks.is_empty() {
                return binder.locked_rows(query, rows, skip, fetch);
            }
            Ok(Rows { plan: plans::limit(rows.plan, skip, fetch), ..rows })
        })
    }

    fn ordered_body(&mut self, query: &'a ast::Query) -> Result<Rows> {
        let order_by = match query.order_by.as_ref().map(|order_by| &order_by.kind) {
            None => &[][..],
            Some(ast::OrderByKind::Expressions(keys)) => keys,
            Some(ast::OrderByKind::All(_)) => return Err(syntax_error_near("ALL")),
        };
        if let ast::SetExpr::Select(select) = &*query.body {
            return self.select(select, order_by);
        }
        let rows = self.body(&query.body)?;
        if order_by.is_empty() {
            return Ok(rows);
        }
        let Rows { plan, columns } = self.settle_rows(rows)?;
        let names = Names { relations: Vec::new(), columns: columns.clone(), schema: plan.schema().clone() };
        let (keys, _) =
            self.in_level(names, Clause::Other("ORDER BY"), |binder| binder.order_keys(order_by, &columns))?;
        if keys.iter().any(|key| columns.iter().all(|column| column.value.expr != key.value.expr)) {
            return Err(SqlError::unsupported("ordering this query by anything but its output columns"));
        }
        Ok(Rows { plan: plans::sort(plan, self.sort_exprs(&keys)), columns })
    }

    pub fn body(&mut self, body: &'a ast::SetExpr) -> Result<Rows> {
        match body {
            ast::SetExpr::Select(select) => self.select(select, &[]),
            ast::SetExpr::Query(query) => self.query(query),
            ast::SetExpr::SetOperation { .. } => self.nested(|binder| binder.set_operation(body)),
            ast::SetExpr::Values(values) => self.values(values),
            ast::SetExpr::Table(_) => Err(SqlError::unsupported("TABLE as a query")),
            _ => self.written_rows(body),
        }
    }

    fn limits(&mut self, query: &'a ast::Query) -> Result<(Option<i64>, Option<i64>)> {
        let (limit, offset) = match &query.limit_clause {
            None => (None, None),
            Some(ast::LimitClause::LimitOffset { limit, offset, limit_by }) if limit_by.is_empty() => {
                (limit.as_ref(), offset.as_ref())
            }
            Some(_) => return Err(syntax_error("LIMIT #,# syntax is not supported")),
        };
        let skip = match offset {
            Some(offset) => self.row_count(&offset.value, "OFFSET", SqlState::INVALID_ROW_COUNT_IN_OFFSET)?,
            None => None,
        };
        let limit = match (&query.fetch, limit) {
            (Some(_), Some(_)) => return Err(syntax_error("multiple LIMIT clauses not allowed")),
            (Some(fetch), _) if fetch.percent => return Err(syntax_error_near("PERCENT")),
            (Some(fetch), _) if fetch.with_ties => return Err(SqlError::unsupported("FETCH ... WITH TIES")),
            (Some(ast::Fetch { quantity: None, .. }), _) => return Ok((skip, Some(1))),
            (Some(fetch), _) => fetch.quantity.as_ref(),
            (None, limit) => limit,
        };
        let fetch = limit.map(|limit| self.row_count(limit, "LIMIT", SqlState::INVALID_ROW_COUNT_IN_LIMIT));
        Ok((skip, fetch.transpose()?.flatten()))
    }

    fn define_common_tables(&mut self, with: &'a ast::With) -> Result<()> {
        if with.recursive {
            return Err(SqlError::unsupported("WITH RECURSIVE"));
        }
        let first = self.common_tables.len();
        for definition in &with.cte_tables {
            let name = identifier(&definition.alias.name);
            if self.common_tables[first..].iter().any(|earlier| earlier.name == name) {
                let message = format!("WITH query name \"{name}\" specified more than once");
                return Err(SqlError::new(SqlState::DUPLICATE_ALIAS, message));
            }
            self.count_relation()?;
            let unused = Some(self.common_table_rows(definition)?);
            self.common_tables.push(CommonTable { name, definition, depth: self.levels.len(), unused });
        }
        Ok(())
    }

    fn common_table_rows(&mut self, definition: &'a ast::Cte) -> Result<Rows> {
        let rows = self.query(&definition.query)?;
        let mut rows = self.settle_rows(rows)?;
        rename(&mut rows.columns, &definition.alias)?;
        Ok(rows)
    }

    /// The rows of the innermost `WITH` query of this name, if there is one.
    pub fn common_table(&mut self, name: &str) -> Result<Option<Rows>> {
        let Some(position) = self.common_tables.iter().rposition(|table| table.name == name) else {
            return Ok(None);
        };
        let table = &mut self.common_tables[position];
        if let Some(rows) = table.unused.take() {
            return Ok(Some(rows));
        }
        let (definition, depth) = (table.definition, table.depth);
        let (mut later_tables, mut inner_levels) =
            (self.common_tables.split_off(position), self.levels.split_off(depth));
        let rows = self.common_table_rows(definition)?;
        self.common_tables.append(&mut later_tables);
        self.levels.append(&mut inner_levels);
        self.count_plan_copy(&rows.plan)?;
        if !plans::is_repeatable(&rows.plan) {
            let feature = format!(
                "reading WITH query \"{name}\" twice, when it is volatile or has LIMIT without ORDER BY,"
            );
            return Err(SqlError::unsupported(feature).hint("Save its rows with CREATE TABLE AS."));
        }
        Ok(Some(rows))
    }
}
