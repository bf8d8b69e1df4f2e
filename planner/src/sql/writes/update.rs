//! UPDATE and DELETE.

use datafusion::logical_expr::{Expr, JoinType, LogicalPlan};
use datafusion::sql::sqlparser::ast::{self, FromTable, JoinConstraint, UpdateTableFromKind};
use kindred_catalog::Result;

use super::target::{Others, Target};
use super::{Action, Change, Work, Write};
use crate::sql::binder::{Binder, Clause};
use crate::sql::names::Named;
use crate::sql::parse::syntax_error;
use crate::sql::plans;

/// The clauses that the two have in common.
struct Clauses<'a> {
    target: &'a ast::TableWithJoins,
    from: &'a [ast::TableWithJoins],
    condition: Option<&'a ast::Expr>,
    returning: Option<&'a [ast::SelectItem]>,
}

impl<'a> Binder<'a> {
    pub(super) fn update(&mut self, update: &'a ast::Update) -> Result<(Write, Vec<Named>)> {
        let is_foreign = update.or.is_some()
            || update.output.is_some()
            || update.limit.is_some()
            || !update.order_by.is_empty()
            || !update.table.joins.is_empty();
        let from = match &update.from {
            None if !is_foreign => &[][..],
            Some(UpdateTableFromKind::AfterSet(from)) if !is_foreign => from,
            _ => return Err(syntax_error("syntax error in UPDATE")),
        };
        let (condition, returning) = (update.selection.as_ref(), update.returning.as_deref());
        self.change(
            Clauses { target: &update.table, from, condition, returning },
            |binder, target, plan, values| {
                let (plan, assigned) = binder.in_clause(Clause::Other("UPDATE"), |binder| {
                    binder.assignments(&target.table, plan, &update.assignments, values)
                })?;
                Ok((plan, Action::Update(assigned)))
            },
        )
    }

    pub(super) fn delete(&mut self, delete: &'a ast::Delete) -> Result<(Write, Vec<Named>)> {
        let is_foreign = !delete.tables.is_empty()
            || delete.output.is_some()
            || delete.limit.is_some()
            || !delete.order_by.is_empty();
        let target = match &delete.from {
            FromTable::WithFromKeyword(from)
                if !is_foreign && from.len() == 1 && from[0].joins.is_empty() =>
            {
                &from[0]
            }
            _ => return Err(syntax_error("syntax error in DELETE")),
        };
        let (condition, returning) = (delete.selection.as_ref(), delete.returning.as_deref());
        let from = delete.using.as_deref().unwrap_or_default();
        self.change(
            Clauses { target, from, condition, returning },
            |_, Target { table, .. }, plan, values| {
                // Without RETURNING, only keys need to be read.
                let stored_key = table.sort_columns();
                for (at, column) in table.columns.iter().enumerate().filter(|_| returning.is_none()) {
                    if !stored_key.contains(&at)
                        && table.unique_keys.iter().all(|key| !key.columns.contains(&column.id))
                    {
                        values[at] = plans::null(column.sql_type);
                    }
                }
                Ok((plan, Action::Delete))
            },
        )
    }

    fn change(
        &mut self,
        clauses: Clauses<'a>,
        action: impl FnOnce(&mut Self, &Target, LogicalPlan, &mut Vec<Expr>) -> Result<(LogicalPlan, Action)>,
    ) -> Result<(Write, Vec<Named>)> {
        let target = self.target_factor(&clauses.target.relation)?;
        let (mut source, mut others) = (self.scan_target(&target)?, Others::default());
        let mut values = plans::columns_of(&source.0);
        if !clauses.from.is_empty() {
            let from = self.sources(clauses.from)?;
            if clauses.returning.is_some() {
                others = Others::new(from.1.clone());
            }
            source = self.join_on(source, from, JoinType::Inner, &JoinConstraint::None, None)?;
        }
        values.extend(others.exprs());
        let (kept, (mut plan, names)) = (target.table.columns.len()..values.len(), source);
        let ((query, action), _) = self.in_level(names, Clause::Other("WHERE"), |binder| {
            if let Some(condition) = clauses.condition {
                let condition = binder.condition(condition, "WHERE")?;
                plan = binder.filter(plan, condition)?;
            }
            let (plan, action) = action(binder, &target, plan, &mut values)?;
            Ok((binder.step_query(plan, values)?, action))
        })?;
        let may_repeat = !clauses.from.is_empty();
        let change = Change { query, actions: vec![action], choice: None, may_repeat, others: kept };
        let (returning, columns) = self.returning(&target, &others, clauses.returning)?;
        Ok((
            Write {
                table: target.table,
                work: Work::Change(Box::new(change)),
                returning,
                tests: Default::default(),
            },
            columns,
        ))
    }
}
