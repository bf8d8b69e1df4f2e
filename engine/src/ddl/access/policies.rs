//! CREATE, ALTER and DROP POLICY, and the switches of row-level security.
//!
//! Invariant: they change only under the table's lock, so no writer commits rows by older rules.

use std::collections::BTreeSet;

use datafusion::sql::sqlparser::ast::{Expr, ObjectName, SetExpr, TableFactor};
use kindred_catalog::access::{Condition, Policy, PolicyCommand};
use kindred_catalog::{Column, Object, ObjectId, Result, SqlError, SqlState, StoredSql, Table};
use kindred_planner::sql::{Recorder, bind_query, stored_query};

use super::syntax::{PolicyChange, PolicyClauses, PolicyVerb, Switch};
use crate::ddl::Job;
use crate::ddl::dependents::Part;
use crate::ddl::expressions::{expression_text, no_parameters};
use crate::ddl::temporary::is_temporary;
use crate::names::syntax_error;

impl Job<'_, '_> {
    /// The current role owns `object`.
    pub(in crate::ddl) fn flip(&mut self, object: ObjectId, switch: Switch, is_on: bool) -> Result<()> {
        let mut access = self.access(object);
        *match switch {
            Switch::RowSecurity => &mut access.has_row_security,
            Switch::ForcedRowSecurity => &mut access.forces_row_security,
            Switch::Invoker => &mut access.is_invoker,
        } = is_on;
        self.put_access(access)
    }

    pub(super) async fn change_policy(
        &mut self,
        PolicyChange { name, table: written, verb }: &PolicyChange,
    ) -> Result<()> {
        let may_be_missing = matches!(verb, PolicyVerb::Drop { if_exists: true });
        let (schema, relation) = self.context.split(written)?;
        let table = match self.context.relation(schema.as_deref(), &relation) {
            Ok(Object::Table(table)) => table,
            Ok(_) => {
                return Err(SqlError::new(
                    SqlState::WRONG_OBJECT_TYPE,
                    format!("\"{relation}\" is not a table"),
                ));
            }
            Err(error) => {
                return self.skip_if(may_be_missing && error.state == SqlState::UNDEFINED_TABLE, error);
            }
        };
        self.context.require_owner(table.object)?;
        self.lock(&table).await?;
        let mut access = self.access(table.object);
        let about = |name: &str, state, verdict: &str| {
            SqlError::new(state, format!("policy \"{name}\" for table \"{relation}\" {verdict}"))
        };
        let taken = |name: &str| about(name, SqlState::DUPLICATE_OBJECT, "already exists");
        let known = access.policies.iter().position(|policy| policy.name == *name);
        match (verb, known) {
            (PolicyVerb::Create { .. }, Some(_)) => return Err(taken(name)),
            (&PolicyVerb::Create { command, is_permissive, ref clauses }, None) => {
                let (name, roles) = (name.clone(), vec![ObjectId::PUBLIC]);
                let mut policy = Policy { name, command, is_permissive, roles, using: None, check: None };
                self.apply_clauses(&mut policy, &table, written, clauses)?;
                access.policies.push(policy);
            }
            (_, None) => {
                return self
                    .skip_if(may_be_missing, about(name, SqlState::UNDEFINED_OBJECT, "does not exist"));
            }
            (PolicyVerb::Alter(clauses), Some(at)) => {
                self.apply_clauses(&mut access.policies[at], &table, written, clauses)?
            }
            (PolicyVerb::Rename(new), _) if access.policies.iter().any(|other| other.name == *new) => {
                return Err(taken(new));
            }
            (PolicyVerb::Rename(new), Some(at)) => access.policies[at].name.clone_from(new),
            (PolicyVerb::Drop { .. }, Some(at)) => drop(access.policies.remove(at)),
        }
        access.policies.sort_by(|first, second| first.name.cmp(&second.name));
        self.put_access(access)
    }

    fn apply_clauses(
        &self,
        policy: &mut Policy,
        table: &Table,
        written: &ObjectName,
        clauses: &PolicyClauses,
    ) -> Result<()> {
        match policy.command {
            PolicyCommand::Insert if clauses.using.is_some() => {
                return Err(syntax_error("only WITH CHECK expression allowed for INSERT"));
            }
            PolicyCommand::Select | PolicyCommand::Delete if clauses.check.is_some() => {
                return Err(syntax_error("WITH CHECK cannot be applied to SELECT or DELETE"));
            }
            _ => {}
        }
        if let Some(roles) = &clauses.roles {
            let roles = self.grantees(roles)?;
            policy.roles = if roles.contains(&ObjectId::PUBLIC) { vec![ObjectId::PUBLIC] } else { roles };
        }
        for (stored, given) in [(&mut policy.using, &clauses.using), (&mut policy.check, &clauses.check)] {
            if let Some(expr) = given {
                *stored = Some(self.condition(table, written, expr)?);
            }
        }
        Ok(())
    }

    /// Binds `expr` as a query's condition, to learn what its names mean.
    fn condition(&self, table: &Table, written: &ObjectName, expr: &Expr) -> Result<Condition> {
        let (text, recorder) = (expression_text(expr.clone())?, Recorder::new(&*self.context));
        let mut query =
            stored_query(&StoredSql { text: "SELECT 1 FROM t".to_owned(), ..StoredSql::default() })?;
        if let SetExpr::Select(select) = &mut *query.body
            && let TableFactor::Table { name, .. } = &mut select.from[0].relation
        {
            name.clone_from(written);
            select.selection = Some(expr.clone());
        }
        self.context
            .in_unchecked_scope(&recorder, |scope| bind_query(&query, scope, &mut no_parameters(), None))?;
        let (references, catalog) = (recorder.into_references(), self.catalog());
        let is_fleeting =
            |id| catalog.get(id).is_some_and(|object| is_temporary(&catalog, object.identity().1));
        if !is_fleeting(table.object) && references.iter().any(|reference| is_fleeting(reference.object)) {
            return Err(SqlError::unsupported("a permanent table's policy that needs a temporary object"));
        }
        let own = references.iter().find(|reference| reference.object == table.object);
        let read = own.into_iter().flat_map(|own| &own.columns).filter(|column| column.is_read);
        let columns = read.map(|column| (column.name.clone(), column.id)).collect();
        Ok(Condition { alias: table.name.clone(), sql: StoredSql { text, columns, references } })
    }

    /// Takes the policies among `parts` off a table that stays, and the grants on the columns among them.
    pub(in crate::ddl) fn drop_from_access(&mut self, table: ObjectId, parts: &BTreeSet<Part>) -> Result<()> {
        let mut access = self.access(table);
        access.policies.retain(|policy| !parts.contains(&Part::Policy(table, policy.name.clone())));
        access.column_grants.retain(|&column, _| !parts.contains(&Part::Column(table, column)));
        self.put_access(access)
    }

    pub(in crate::ddl) fn refuse_if_in_policy(&self, table: &Table, column: &Column) -> Result<()> {
        let reads_it = |policy: &&Policy| {
            let references = policy.conditions().flat_map(|sql| &sql.references);
            let mut columns =
                references.filter(|own| own.object == table.object).flat_map(|own| &own.columns);
            columns.any(|known| known.id == column.id && known.is_read)
        };
        let mut policies = self.context.statement.catalog().accesses().flat_map(|access| &access.policies);
        policies.find(reads_it).map_or(Ok(()), |policy| {
            Err(SqlError::new(
                SqlState::FEATURE_NOT_SUPPORTED,
                "cannot alter type of a column used in a policy definition",
            )
            .detail(format!("Policy \"{}\" reads column \"{}\".", policy.name, column.name)))
        })
    }
}
