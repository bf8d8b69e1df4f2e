//! What surrounds a query's body: `WITH`, `ORDER BY` and `LIMIT`.

use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::sql::sqlparser::ast;
use kindred_catalog::{Result, SqlError, SqlState};

use super::binder::{Binder, Clause, Rows};
use super::from::rename;
use super::names::{Named, Names};
use super::parse::{qualified_name, syntax_error, syntax_error_near};
use super::shared::{Shared, volatile_twice};
use super::{identifier, plans};

/// A `WITH` query. It is bound anew for each use, so that each has column names of its own.
pub(super) struct CommonTable<'a> {
    name: String,
    definition: &'a ast::Cte,
    /// How many query levels enclose the definition.
    depth: usize,
    reading: Reading,
}

enum Reading {
    /// Each use computes the rows, where they live. The binding that checked the definition is
    /// kept for the first use.
    Apart(Option<Box<Rows>>),
    Shared(Arc<Shared>, Vec<Named>),
}

/// Whether the query might read a table of this name more than once.
fn names_twice(query: &ast::Query, name: &str) -> bool {
    let mut uses = 0;
    let count = |table: &ast::ObjectName| {
        uses +=
            usize::from(qualified_name(table).is_ok_and(|(schema, table)| schema.is_none() && table == name));
        if uses > 1 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    };
    ast::visit_relations(query, count).is_break()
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
                binder.define_common_tables(with, query)?;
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

    fn define_common_tables(&mut self, with: &'a ast::With, query: &ast::Query) -> Result<()> {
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
            let rows = self.common_table_rows(definition)?;
            let may_differ = !plans::is_repeatable(&rows.plan) && !plans::reads_outer_query(&rows.plan);
            let reading = if may_differ && names_twice(query, &name) {
                let exprs = rows.columns.iter().map(|column| column.value.expr.clone()).collect();
                Reading::Shared(self.share(rows.plan, exprs)?, rows.columns)
            } else {
                Reading::Apart(Some(Box::new(rows)))
            };
            self.common_tables.push(CommonTable { name, definition, depth: self.levels.len(), reading });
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
        match &mut table.reading {
            Reading::Apart(unused @ Some(_)) => return Ok(unused.take().map(|rows| *rows)),
            Reading::Apart(None) => {}
            Reading::Shared(shared, columns) => {
                let (shared, mut columns) = (shared.clone(), columns.clone());
                let plan = plans::scan(self.fresh_qualifier(name), shared)?;
                self.count_plan_copy(&plan)?;
                columns
                    .iter_mut()
                    .zip(plans::columns_of(&plan))
                    .for_each(|(column, read)| column.value.expr = read);
                return Ok(Some(Rows { plan, columns }));
            }
        }
        let (definition, depth) = (table.definition, table.depth);
        let (mut later_tables, mut inner_levels) =
            (self.common_tables.split_off(position), self.levels.split_off(depth));
        let rows = self.common_table_rows(definition)?;
        self.common_tables.append(&mut later_tables);
        self.levels.append(&mut inner_levels);
        self.count_plan_copy(&rows.plan)?;
        if plans::has_volatile(&rows.plan) {
            return Err(volatile_twice());
        }
        Ok(Some(rows))
    }
}
