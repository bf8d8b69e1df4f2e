//! The privileges that a write needs, and the policies that its rows must pass.

use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::sqlparser::ast::{self, OnInsert, Statement, visit_expressions};
use kindred_catalog::access::{PolicyCommand, Privileges};
use kindred_catalog::{ColumnId, Result, SqlError, Table};

use super::target::{Target, declared};
use super::{Action, Arbiter, Assigned, Derived, Slot, Work, Write};
use crate::sql::access::demands;
use crate::sql::binder::Binder;
use crate::sql::names::Named;
use crate::sql::{identifier, plans};

/// A test of rows against policies, which fails the statement rather than skip a row.
pub struct PolicyTest {
    /// Takes the rows' visible columns.
    pub input: Arc<Slot>,
    /// Has a column for each of `complaints`, which must be true in every row.
    pub verdicts: Derived,
    pub complaints: Vec<SqlError>,
}

/// All are absent unless the role is under the table's policies.
#[derive(Default)]
pub struct PolicyTests {
    pub inserted: Option<PolicyTest>,
    pub updated: Option<PolicyTest>,
    /// For the old rows of MERGE and ON CONFLICT. UPDATE and DELETE never find rows that would fail.
    pub to_update: Option<PolicyTest>,
    pub to_delete: Option<PolicyTest>,
}

fn has_conflict_target(statement: &Statement) -> bool {
    matches!(statement, Statement::Insert(ast::Insert { on: Some(OnInsert::OnConflict(conflict)), .. })
        if conflict.conflict_target.is_some())
}

/// Whether a write may look at its table's rows, which brings in the policies for SELECT. In doubt, it does.
fn reads(statement: &Statement, table: &Table) -> bool {
    let find_column = |expr: &ast::Expr| {
        let name = match expr {
            ast::Expr::Identifier(name) => Some(name),
            ast::Expr::CompoundIdentifier(parts) => parts.last(),
            _ => None,
        };
        name.and_then(|name| table.position(&identifier(name)))
            .map_or(ControlFlow::Continue(()), ControlFlow::Break)
    };
    match statement {
        Statement::Insert(insert) => insert.returning.is_some() || has_conflict_target(statement),
        Statement::Update(ast::Update { returning: None, .. })
        | Statement::Delete(ast::Delete { returning: None, .. }) => {
            visit_expressions(statement, find_column).is_break()
        }
        _ => true,
    }
}

impl Binder<'_> {
    /// The rows that the write being bound may find, from a scan of its table and that scan's columns.
    pub(super) fn findable(
        &mut self,
        Target { table, .. }: &Target,
        scan: LogicalPlan,
        columns: &mut [Named],
    ) -> Result<LogicalPlan> {
        let statement = self.writes.current.ok_or_else(|| SqlError::internal("no write is being bound"))?;
        let is_read = !self.is_under_policies(table)? || reads(statement, table);
        self.hide_columns(table.object, columns, is_read);
        let own = match statement {
            Statement::Update(_) => Some(PolicyCommand::Update),
            Statement::Delete(_) => Some(PolicyCommand::Delete),
            _ => None,
        };
        let commands = Vec::from_iter(own.into_iter().chain(is_read.then_some(PolicyCommand::Select)));
        self.under_policies(table, scan, &commands)
    }

    /// Those rows of a scan that FOR UPDATE and its kin may lock.
    pub(super) fn lockable(&mut self, table: &Table, scan: LogicalPlan) -> Result<LogicalPlan> {
        let catalog = self.scope.relations.catalog();
        self.scope.rights.require_on_columns(catalog, table.object, Privileges::UPDATE, &[])?;
        self.under_policies(table, scan, &[PolicyCommand::Update])
    }

    /// Fails if the role may not make this write, and else says what its rows must pass.
    pub(super) fn authorize(&mut self, statement: &Statement, write: &Write) -> Result<PolicyTests> {
        use PolicyCommand::{Delete, Insert, Select, Update};
        if self.scope.rights.is_superuser {
            return Ok(PolicyTests::default());
        }
        let (table, commands) = (&*write.table, self.require_privileges(statement, write)?);
        if !self.is_under_policies(table)? {
            return Ok(PolicyTests::default());
        }
        let finds_any_row = matches!(statement, Statement::Insert(_) | Statement::Merge(_));
        let is_read = reads(statement, table);
        // MERGE does not read the rows that it inserts, unless it returns them.
        let reads_inserted =
            is_read && (matches!(statement, Statement::Insert(_)) || write.returning.is_some());
        let mut test = |command, is_new: bool, is_read: bool| {
            let is_needed = commands.contains(&command) && (is_new || finds_any_row);
            let asked = [(command, is_new)].into_iter().chain(is_read.then_some((Select, false)));
            is_needed.then(|| self.row_test(table, asked, is_new)).transpose()
        };
        Ok(PolicyTests {
            inserted: test(Insert, true, reads_inserted)?,
            updated: test(Update, true, is_read)?,
            to_update: test(Update, false, true)?,
            to_delete: test(Delete, false, false)?,
        })
    }

    /// Returns what the write may do to rows.
    fn require_privileges(&self, statement: &Statement, write: &Write) -> Result<Vec<PolicyCommand>> {
        let (catalog, rights, table) = (self.scope.relations.catalog(), self.scope.rights, &write.table);
        let id = |position: usize| table.columns[position].id;
        let require = |privilege, columns: &[ColumnId]| {
            rights.require_on_columns(catalog, table.object, privilege, columns)
        };
        let ids = |assigned: &[Assigned]| Vec::from_iter(assigned.iter().map(|assigned| id(assigned.column)));
        let insert = |assigned| require(Privileges::INSERT, &ids(assigned)).map(|()| PolicyCommand::Insert);
        let update = |assigned| require(Privileges::UPDATE, &ids(assigned)).map(|()| PolicyCommand::Update);
        match &write.work {
            Work::Insert(sources, conflict) => {
                let arbiters = conflict.iter().flat_map(|conflict| &conflict.arbiters);
                for arbiter in arbiters.filter(|_| has_conflict_target(statement)) {
                    require(
                        Privileges::SELECT,
                        &match *arbiter {
                            Arbiter::StoredKey => table.key_columns().iter().copied().map(id).collect(),
                            Arbiter::UniqueKey(at) => table.unique_keys[at].columns.clone(),
                        },
                    )?;
                }
                let updates = conflict.iter().flat_map(|conflict| &conflict.update);
                let inserts = sources.iter().map(|source| insert(&source.assigned));
                inserts.chain(updates.map(|(.., assigned)| update(assigned))).collect()
            }
            Work::Change(change) => {
                // One that only does nothing must still be no stranger to the table.
                if rights.held_on_column(catalog, table.object, None).is_empty() {
                    return Err(catalog.denial(table.object));
                }
                let commands = change.actions.iter().map(|action| match action {
                    Action::Insert(assigned) => insert(assigned),
                    Action::Update(assigned) => update(assigned),
                    Action::Delete => rights
                        .require(catalog, table.object, Privileges::DELETE)
                        .map(|()| PolicyCommand::Delete),
                });
                commands.collect()
            }
        }
    }

    /// Each of `asked` is a command, and whether its policies' WITH CHECK comes before their USING.
    fn row_test(
        &mut self,
        table: &Table,
        asked: impl Iterator<Item = (PolicyCommand, bool)>,
        is_new: bool,
    ) -> Result<PolicyTest> {
        let (scope, columns) = (self.scope, declared(table.visible_columns()));
        let (access, input) = (scope.relations.catalog().access(table.object), Slot::new(&columns));
        let mut plan = self.read_slot(&input, columns)?.plan;
        let (row, mut outputs, mut complaints) = (plans::columns_of(&plan), Vec::new(), Vec::new());
        for demand in
            asked.flat_map(|(command, checks)| demands(&access.policies, scope.rights, command, checks))
        {
            let verdict;
            (plan, verdict) = self.verdict(table, &row, plan, &demand)?;
            outputs.push(verdict);
            complaints.push(demand.complaint(table, is_new));
        }
        Ok(PolicyTest { input, verdicts: Derived::new(self.step_query(plan, outputs)?)?, complaints })
    }
}
