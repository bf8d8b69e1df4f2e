//! Privileges and row-level security, for whatever a statement reads.
//!
//! Invariants:
//! - A column that the role may not read is bound as a marked NULL. Naming it is an error, and a
//!   path that forgot to look would still show nothing.
//! - A fence stands above a table's policies, and above another role's view. No expression that can
//!   fail is moved below it, so no error can tell of a hidden row.

use std::collections::BTreeMap;

use datafusion::common::metadata::FieldMetadata;
use datafusion::logical_expr::{Expr, LogicalPlan, Operator, lit};
use kindred_catalog::access::{Condition, Policy, PolicyCommand, Privileges, Rights, permission_denied};
use kindred_catalog::{ColumnId, Object, ObjectId, Result, SqlError, SqlState, Table, View};

use super::binder::{Binder, Clause, Origin, Rows, Typed};
use super::names::{Named, Names, Relation};
use super::writes::parse_expression;
use super::{Parameters, Remembered, Scope, plans};
use crate::semantics::fence::fence;
use crate::semantics::guards::balanced;

/// The key, in a marked NULL's metadata, of the error's message.
const DENIED: &str = "denied";

/// A table whose policies are being bound, for a role and a command.
pub(super) type Policed = (ObjectId, ObjectId, PolicyCommand);

/// Conditions of which a row must meet one: all the permissive ones, or one restrictive policy's.
pub struct Demand<'a> {
    restrictive_name: Option<&'a str>,
    pub any_of: Vec<&'a Condition>,
}

impl Demand<'_> {
    /// The error for a row that fails it: one that `is_new`, or else one that was about to change.
    pub fn complaint(&self, table: &Table, is_new: bool) -> SqlError {
        let (which, clause) = if is_new { ("new", "") } else { ("target", " (USING expression)") };
        let policy = self.restrictive_name.map(|name| format!(" \"{name}\"")).unwrap_or_default();
        let name = &table.name;
        permission_denied(format!(
            "{which} row violates row-level security policy{policy}{clause} for table \"{name}\""
        ))
    }
}

pub(super) fn denial(value: &Typed) -> Option<SqlError> {
    let Expr::Literal(_, Some(metadata)) = &value.expr else { return None };
    metadata.inner().get(DENIED).map(permission_denied)
}

/// What `policies` ask of an existing row under `command`, or with `is_new` of a row that is written.
pub fn demands<'a>(
    policies: &'a [Policy],
    rights: &Rights,
    command: PolicyCommand,
    is_new: bool,
) -> Vec<Demand<'a>> {
    let mut demands = vec![Demand { restrictive_name: None, any_of: Vec::new() }];
    for policy in policies.iter().filter(|policy| rights.is_bound_by(policy, command)) {
        match policy.check.as_ref().filter(|_| is_new).or(policy.using.as_ref()) {
            Some(condition) if policy.is_permissive => demands[0].any_of.push(condition),
            Some(own) => demands.push(Demand { restrictive_name: Some(&policy.name), any_of: vec![own] }),
            None => {}
        }
    }
    demands
}

impl Binder<'_> {
    /// Says that the text names a value, by itself or by `*`.
    pub fn name_value(&self, value: &Typed) -> Result<()> {
        self.scope.relations.note_named(&value.expr);
        denial(value).map_or(Ok(()), Err)
    }

    /// What the role may see of the table, view or sequence of this name.
    pub fn permitted(&mut self, schema: Option<&str>, name: &str, mut rows: Rows) -> Result<Rows> {
        let Scope { relations, rights, .. } = *self.scope;
        if rights.is_superuser {
            return Ok(rows);
        }
        let Some(object) = relations.find(schema, name) else { return Ok(rows) };
        rights.require_on_columns(relations.catalog(), object.id(), Privileges::SELECT, &[])?;
        self.hide_columns(object.id(), &mut rows.columns, true);
        if let Object::Table(table) = &object {
            rows.plan = self.under_policies(table, rows.plan, &[PolicyCommand::Select])?;
        }
        Ok(rows)
    }

    /// Marks those of a relation's `columns` that the role may not read, or without `may_read` all.
    pub fn hide_columns(&self, relation: ObjectId, columns: &mut [Named], may_read: bool) {
        let (catalog, rights) = (self.scope.relations.catalog(), self.scope.rights);
        if may_read && rights.held(catalog, relation).contains(Privileges::SELECT) {
            return;
        }
        let mark = BTreeMap::from([(DENIED.to_owned(), catalog.denial(relation).message.clone())]);
        let mark = FieldMetadata::from(mark);
        for (at, column) in columns.iter_mut().enumerate() {
            let id = catalog.table(relation).map_or(ColumnId(at as u32), |table| table.columns[at].id);
            if !(may_read && rights.held_on_column(catalog, relation, Some(id)).contains(Privileges::SELECT))
                && let Expr::Literal(null, _) = plans::null(column.value.sql_type)
            {
                column.value.expr = Expr::Literal(null, Some(mark.clone()));
            }
        }
    }

    /// Those with which a view's query is bound: its owner's, or its reader's.
    pub fn rights_within(&self, view: &View) -> Result<Rights> {
        let catalog = self.scope.relations.catalog();
        let access = catalog.access(view.object);
        let role = if access.is_invoker { catalog.role_named(self.scope.user)?.object } else { access.owner };
        Ok(Rights::of(catalog, role, self.scope.rights.database))
    }

    /// A view may show its reader less than it reads.
    pub fn fence_view(&self, view: &View, plan: LogicalPlan) -> LogicalPlan {
        if self.scope.rights.owns(self.scope.relations.catalog(), view.object) { plan } else { fence(plan) }
    }

    /// Fails if policies apply but the session has asked for whole tables or nothing, as a dump does.
    pub fn is_under_policies(&self, table: &Table) -> Result<bool> {
        let applies = self.scope.rights.is_under_policies(self.scope.relations.catalog(), table.object);
        if applies && (self.scope.setting)("row_security").as_deref() == Some("off") {
            let name = &table.name;
            let message =
                format!("query would be affected by row-level security policy for table \"{name}\"");
            return Err(permission_denied(message));
        }
        Ok(applies)
    }

    /// Those rows of `scan` that the policies of all `commands` let through.
    pub fn under_policies(
        &mut self,
        table: &Table,
        scan: LogicalPlan,
        commands: &[PolicyCommand],
    ) -> Result<LogicalPlan> {
        if !self.is_under_policies(table)? {
            return Ok(scan);
        }
        let Scope { relations, rights, .. } = *self.scope;
        let (access, row, mut plan) =
            (relations.catalog().access(table.object), plans::columns_of(&scan), scan);
        for &command in commands {
            let policed = (table.object, rights.role, command);
            if self.policed.contains(&policed) {
                let message =
                    format!("infinite recursion detected in policy for relation \"{}\"", table.name);
                return Err(SqlError::new(SqlState::INVALID_OBJECT_DEFINITION, message));
            }
            self.policed.push(policed);
            for demand in demands(&access.policies, rights, command, false) {
                // A lone condition's subqueries can become semi joins.
                let (joined, verdict) = match demand.any_of[..] {
                    [only] => self.condition_on(table, &row, plan, only, true)?,
                    _ => self.verdict(table, &row, plan, &demand)?,
                };
                plan = plans::filter(joined, vec![verdict])?;
            }
            self.policed.pop();
        }
        Ok(fence(if plan.schema().fields().len() == row.len() { plan } else { plans::project(plan, row)? }))
    }

    /// Whether each row meets `demand`. The plan gains what the policies' subqueries yield.
    pub fn verdict(
        &mut self,
        table: &Table,
        row: &[Expr],
        mut plan: LogicalPlan,
        demand: &Demand,
    ) -> Result<(LogicalPlan, Expr)> {
        let mut verdicts = Vec::new();
        for condition in &demand.any_of {
            let verdict;
            (plan, verdict) = self.condition_on(table, row, plan, condition, false)?;
            verdicts.push(verdict);
        }
        Ok((plan, balanced(Operator::Or, verdicts).unwrap_or(lit(false))))
    }

    /// With `filters`, the plan keeps only the rows that meet the condition, so the verdict is true.
    fn condition_on(
        &mut self,
        table: &Table,
        row: &[Expr],
        plan: LogicalPlan,
        Condition { alias, sql }: &Condition,
        filters: bool,
    ) -> Result<(LogicalPlan, Expr)> {
        let named = |(name, id): &(String, ColumnId)| {
            let at = table.position_of(*id)?;
            let (expr, sql_type) = (row[at].clone(), table.columns[at].sql_type);
            Some(Named { name: name.clone(), value: Typed { expr, sql_type, origin: Origin::Declared } })
        };
        let columns: Vec<_> = sql.columns.iter().filter_map(named).collect();
        let relations = vec![Relation {
            alias: alias.clone(),
            columns: columns.clone(),
            primary_key: None,
            system_name: None,
        }];
        let names = Names { relations, columns, schema: plan.schema().clone() };

        let (expr, relations) =
            (parse_expression(&sql.text)?, Remembered { base: self.scope.relations, sql });
        let scope = Scope { relations: &relations, zone: self.scope.zone.clone(), ..*self.scope };
        let mut parameters = Parameters::default();
        let mut inner = Binder::new(&scope, &mut parameters);
        inner.trade_counts(self);
        let bound = inner.in_level(names, Clause::Other("policy expressions"), |binder| {
            let verdict = binder.condition(&expr, "POLICY")?;
            match filters {
                true => Ok((binder.filter(plan, verdict)?, lit(true))),
                false => Ok((binder.attach_subqueries(plan, [&verdict])?, verdict)),
            }
        });
        inner.trade_counts(self);
        Ok(bound?.0)
    }
}
