//! MERGE: one join of the target with the source, and a column that picks each row's action.

use datafusion::logical_expr::{Case, Expr, JoinType, LogicalPlan, lit};
use datafusion::sql::sqlparser::ast::{self, JoinConstraint, MergeAction, MergeClauseKind, MergeInsertKind};
use kindred_catalog::{Result, SqlType, Table};

use super::insert::Listed;
use super::spelling::Marker;
use super::target::{Others, split_marker};
use super::{Action, Change, Work, Write};
use crate::sql::binder::{Binder, Clause};
use crate::sql::names::{Named, Names};
use crate::sql::parse::syntax_error;
use crate::sql::plans;

/// Which sides a joined row has.
#[derive(Clone, Copy, PartialEq)]
enum Sides {
    Both,
    Source,
    Target,
}

fn sides_of(clause: &ast::MergeClause) -> Sides {
    match clause.clause_kind {
        MergeClauseKind::Matched => Sides::Both,
        MergeClauseKind::NotMatched | MergeClauseKind::NotMatchedByTarget => Sides::Source,
        MergeClauseKind::NotMatchedBySource => Sides::Target,
    }
}

fn does_nothing(clause: &ast::MergeClause) -> bool {
    let marker = match &clause.action {
        MergeAction::Insert(insert) => split_marker(&insert.columns).0,
        MergeAction::Update(update) => match update.assignments.first().map(|first| &first.target) {
            Some(ast::AssignmentTarget::ColumnName(name)) => Marker::of(name),
            _ => None,
        },
        MergeAction::Delete { .. } => None,
    };
    marker == Some(Marker::DoNothing)
}

fn check_clauses(merge: &ast::Merge) -> Result<()> {
    if !merge.into
        || merge.clauses.is_empty()
        || matches!(merge.output, Some(ast::OutputClause::Output { .. }))
    {
        return Err(syntax_error("syntax error in MERGE"));
    }
    let mut closed = Vec::new();
    for clause in &merge.clauses {
        if closed.contains(&sides_of(clause)) {
            return Err(syntax_error("unreachable WHEN clause specified after unconditional WHEN clause"));
        }
        closed.extend(clause.predicate.is_none().then(|| sides_of(clause)));
    }
    Ok(())
}

fn case(branches: Vec<(Expr, Expr)>) -> Expr {
    let branches = branches.into_iter().map(|(test, then)| (Box::new(test), Box::new(then)));
    Expr::Case(Case::new(None, branches.collect(), None))
}

impl<'a> Binder<'a> {
    pub(super) fn merge(&mut self, merge: &'a ast::Merge) -> Result<(Write, Vec<Named>)> {
        check_clauses(merge)?;
        let target = self.target_factor(&merge.table)?;
        let ((scan, target_names), (mut source, source_names)) =
            (self.scan_target(&target)?, self.factor(&merge.source)?);
        let mut values = plans::columns_of(&scan);
        // Neither a row id nor a primary key is ever NULL.
        let keyed = target.table.row_id().or(target.table.key_columns().first().copied()).unwrap_or_default();
        let (has_target, mut has_source) = (values[keyed].clone().is_not_null(), lit(true));
        let keeps = |sides| merge.clauses.iter().any(|clause| sides_of(clause) == sides);
        if keeps(Sides::Target) {
            let mark = self.fresh("source");
            let marked =
                plans::columns_of(&source).into_iter().chain([plans::named(lit(true), &mark)]).collect();
            (source, has_source) = (plans::project(source, marked)?, Expr::from(mark).is_not_null());
        }
        let kind = match (keeps(Sides::Target), keeps(Sides::Source)) {
            (false, false) => JoinType::Inner,
            (true, false) => JoinType::Left,
            (false, true) => JoinType::Right,
            (true, true) => JoinType::Full,
        };
        let sides = ((scan, target_names.clone()), (source, source_names.clone()));
        let (plan, all_names) =
            self.join_on(sides.0, sides.1, kind, &JoinConstraint::None, Some(&merge.on))?;
        let names_for = |clause| {
            let names = match sides_of(clause) {
                Sides::Both => &all_names,
                Sides::Source => &source_names,
                Sides::Target => &target_names,
            };
            Names { schema: all_names.schema.clone(), ..names.clone() }
        };

        let returning = match &merge.output {
            Some(ast::OutputClause::Returning { select_items, .. }) => Some(select_items.as_slice()),
            _ => None,
        };
        let mut others =
            Others::new(if returning.is_some() { source_names.clone() } else { Names::default() });
        others.are_merge_source = true;
        values.extend(others.exprs());
        let (kept, choice) = (target.table.columns.len()..values.len(), self.fresh("action"));
        values.push(choice.clone().into());

        let ((query, actions), _) = self.in_level(all_names.clone(), Clause::Other("MERGE"), |binder| {
            let (mut branches, mut acting) = (Vec::new(), Vec::new());
            for clause in &merge.clauses {
                binder.level().names = names_for(clause);
                let applies = match sides_of(clause) {
                    Sides::Both => has_target.clone().and(has_source.clone()),
                    Sides::Source => !has_target.clone(),
                    Sides::Target => !has_source.clone(),
                };
                let condition =
                    clause.predicate.as_ref().map(|test| binder.condition(test, "WHEN")).transpose()?;
                let number = if does_nothing(clause) {
                    plans::null(SqlType::Integer)
                } else {
                    lit(acting.len() as i32)
                };
                branches.push((condition.into_iter().fold(applies, Expr::and), number));
                acting.extend(Some(clause).filter(|clause| !does_nothing(clause)));
            }
            let chosen = plans::named(case(branches), &choice);
            let plan = binder.attach_subqueries(plan, [&chosen])?;
            let all = plans::columns_of(&plan).into_iter().chain([chosen]).collect();
            let mut plan =
                plans::filter(plans::project(plan, all)?, vec![Expr::from(choice.clone()).is_not_null()])?;
            let mut actions = Vec::new();
            for (number, clause) in (0_i32..).zip(acting) {
                binder.level().names = names_for(clause);
                let first = values.len();
                let action;
                (plan, action) = binder.merge_clause(&target.table, plan, &clause.action, &mut values)?;
                // A value that can fail is computed only for the rows that need it.
                for value in values[first..].iter_mut().filter(|value| value.try_as_col().is_none()) {
                    *value = case(vec![(Expr::from(choice.clone()).eq(lit(number)), std::mem::take(value))]);
                }
                actions.push(action);
            }
            Ok((binder.step_query(plan, values)?, actions))
        })?;
        let change = Change { query, actions, choice: Some(kept.end), may_repeat: true, others: kept };
        let (returning, columns) = self.returning(&target, &others, returning)?;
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

    fn merge_clause(
        &mut self,
        table: &Table,
        plan: LogicalPlan,
        action: &'a MergeAction,
        values: &mut Vec<Expr>,
    ) -> Result<(LogicalPlan, Action)> {
        match action {
            MergeAction::Delete { .. } => Ok((plan, Action::Delete)),
            MergeAction::Update(ast::MergeUpdateExpr {
                assignments,
                update_predicate: None,
                delete_predicate: None,
                ..
            }) => {
                let (plan, assigned) = self.assignments(table, plan, assignments, values)?;
                Ok((plan, Action::Update(assigned)))
            }
            MergeAction::Insert(ast::MergeInsertExpr {
                columns,
                kind: MergeInsertKind::Values(list),
                insert_predicate: None,
                ..
            }) if list.rows.len() == 1 => {
                let assigned =
                    self.inserted_row(table, &Listed::new(table, columns)?, &list.rows[0].content, values)?;
                Ok((plan, Action::Insert(assigned)))
            }
            _ => Err(syntax_error("syntax error in MERGE")),
        }
    }
}
