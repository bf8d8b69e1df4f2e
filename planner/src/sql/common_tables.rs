//! `WITH` queries: their names, and what each use of one reads.

use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::sqlparser::ast::{self, Visit};
use kindred_catalog::{Result, SqlError, SqlState};

use super::binder::{Binder, Rows};
use super::from::rename;
use super::names::Named;
use super::parse::qualified_name;
use super::shared::{Shared, volatile_twice};
use super::{identifier, plans};
use crate::recursion::LastRound;

pub(super) struct CommonTable<'a> {
    name: String,
    /// How many query levels enclose the definition.
    depth: usize,
    reading: Reading<'a>,
}

enum Reading<'a> {
    /// Each use is bound anew, so that it has column names of its own, and computes the rows where
    /// they live. The binding that checked the definition is kept for the first use.
    Apart(Definition<'a>, Option<Box<Rows>>),
    Shared(Arc<Shared>, Vec<Named>),
    /// Inside the query's own recursive step.
    LastRound(Arc<LastRound>, Vec<Named>),
}

#[derive(Clone, Copy)]
struct Definition<'a> {
    syntax: &'a ast::Cte,
    is_recursive: bool,
}

/// How often the text might read a table of this name, counting up to two.
pub(super) fn count_uses(text: &impl Visit, name: &str) -> usize {
    let mut uses = 0;
    let _ = ast::visit_relations(text, |table| {
        uses +=
            usize::from(qualified_name(table).is_ok_and(|(schema, table)| schema.is_none() && table == name));
        if uses > 1 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    uses
}

/// The leading columns of a scan, under the names and types of `columns`.
pub(super) fn read_as(plan: LogicalPlan, mut columns: Vec<Named>) -> Rows {
    columns.iter_mut().zip(plans::columns_of(&plan)).for_each(|(column, read)| column.value.expr = read);
    Rows { plan, columns }
}

/// Under `RECURSIVE` a query may read a later one, which must then be bound first.
fn in_binding_order(with: &ast::With) -> Result<Vec<&ast::Cte>> {
    let (mut waiting, mut ordered) = (Vec::from_iter(&with.cte_tables), Vec::new());
    while with.recursive && !waiting.is_empty() {
        let is_ready = |at: &usize| {
            let mut others = waiting.iter().enumerate().filter(|(other, _)| other != at);
            others.all(|(_, other)| count_uses(&waiting[*at].query, &identifier(&other.alias.name)) == 0)
        };
        let next = (0..waiting.len()).find(is_ready);
        ordered.push(
            waiting.remove(next.ok_or_else(|| SqlError::unsupported("mutual recursion between WITH items"))?),
        );
    }
    Ok([ordered, waiting].concat())
}

impl<'a> Binder<'a> {
    /// Runs `bind` with the query's `WITH` clause in scope.
    pub fn with_common_tables<T>(
        &mut self,
        query: &'a ast::Query,
        bind: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let outer_tables = self.common_tables.len();
        if let Some(with) = &query.with {
            self.define_common_tables(with, query)?;
        }
        let bound = bind(self)?;
        self.common_tables.truncate(outer_tables);
        Ok(bound)
    }

    pub fn with_last_round<T>(
        &mut self,
        name: &str,
        table: &Arc<LastRound>,
        columns: &[Named],
        bind: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let reading = Reading::LastRound(table.clone(), columns.to_vec());
        self.common_tables.push(CommonTable { name: name.to_owned(), depth: self.levels.len(), reading });
        let bound = bind(self)?;
        self.common_tables.pop();
        Ok(bound)
    }

    fn define_common_tables(&mut self, with: &'a ast::With, query: &ast::Query) -> Result<()> {
        let first = self.common_tables.len();
        with.cte_tables.iter().try_for_each(|_| self.count_relation())?;
        for syntax in in_binding_order(with)? {
            let name = identifier(&syntax.alias.name);
            if self.common_tables[first..].iter().any(|earlier| earlier.name == name) {
                let message = format!("WITH query name \"{name}\" specified more than once");
                return Err(SqlError::new(SqlState::DUPLICATE_ALIAS, message));
            }
            let is_recursive = with.recursive && count_uses(&syntax.query, &name) > 0;
            let definition = Definition { syntax, is_recursive };
            let rows = self.common_table_rows(definition)?;
            let may_differ = !plans::is_repeatable(&rows.plan) && !plans::reads_outer_query(&rows.plan);
            let reading = if may_differ && count_uses(query, &name) > 1 {
                let exprs = rows.columns.iter().map(|column| column.value.expr.clone()).collect();
                Reading::Shared(self.share(rows.plan, exprs)?, rows.columns)
            } else {
                Reading::Apart(definition, Some(Box::new(rows)))
            };
            self.common_tables.push(CommonTable { name, depth: self.levels.len(), reading });
        }
        Ok(())
    }

    fn common_table_rows(&mut self, Definition { syntax, is_recursive }: Definition<'a>) -> Result<Rows> {
        if is_recursive {
            return self.nested(|binder| binder.recursive_rows(syntax));
        }
        let rows = self.query(&syntax.query)?;
        let mut rows = self.settle_rows(rows)?;
        rename(&mut rows.columns, &syntax.alias)?;
        Ok(rows)
    }

    /// The rows of the innermost `WITH` query of this name, if there is one.
    pub fn common_table(&mut self, name: &str) -> Result<Option<Rows>> {
        let Some(position) = self.common_tables.iter().rposition(|table| table.name == name) else {
            return Ok(None);
        };
        let depth = self.common_tables[position].depth;
        let definition = match &mut self.common_tables[position].reading {
            Reading::Apart(_, unused @ Some(_)) => return Ok(unused.take().map(|rows| *rows)),
            Reading::Apart(definition, None) => *definition,
            Reading::Shared(shared, columns) => {
                let (shared, columns) = (shared.clone(), columns.clone());
                let plan = plans::scan(self.fresh_qualifier(name), shared)?;
                self.count_plan_copy(&plan)?;
                return Ok(Some(read_as(plan, columns)));
            }
            Reading::LastRound(table, columns) => {
                let (table, columns) = (table.clone(), columns.clone());
                return Ok(Some(read_as(self.read_last_round(name, table, depth)?, columns)));
            }
        };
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
