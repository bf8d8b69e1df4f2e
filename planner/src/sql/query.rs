//! A query's body, and the `ORDER BY` that follows one.

use datafusion::sql::sqlparser::ast;
use kindred_catalog::{Result, SqlError};

use super::binder::{Binder, Clause, Rows};
use super::names::Names;
use super::parse::{syntax_error, syntax_error_near};
use super::plans;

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
            binder.with_common_tables(query, |binder| {
                let rows = binder.ordered_body(query)?;
                binder.limited(query, rows)
            })
        })
    }

    fn ordered_body(&mut self, query: &'a ast::Query) -> Result<Rows> {
        let order_by = match query.order_by.as_ref().map(|order_by| &order_by.kind) {
            None => &[][..],
            Some(ast::OrderByKind::Expressions(keys)) => keys,
            Some(ast::OrderByKind::All(_)) => return Err(syntax_error_near("ALL")),
        };
        let mut body = &*query.body;
        while let ast::SetExpr::Query(inner) = body
            && (&inner.with, &inner.order_by, &inner.limit_clause, &inner.fetch)
                == (&None, &None, &None, &None)
            && inner.locks.is_empty()
        {
            body = &inner.body;
        }
        if let ast::SetExpr::Select(select) = body {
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
        if !matches!(body, ast::SetExpr::Values(_))
            && keys.iter().any(|key| columns.iter().all(|column| column.value.expr != key.value.expr))
        {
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
}
