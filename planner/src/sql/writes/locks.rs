//! FOR UPDATE and its kin: a query's rows, each with the stored keys of the rows that it came from.

use std::sync::Arc;

use datafusion::common::tree_node::TreeNode;
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::{Expr, JoinType, LogicalPlan};
use datafusion::sql::sqlparser::ast::{self, LockType, NonBlock, TableFactor};
use kindred_catalog::{Result, SqlError, SqlState, Table};
use kindred_storage::LockMode;

use super::spelling::Marker;
use super::target::whole;
use super::{Slot, Step};
use crate::StoredTable;
use crate::sql::binder::{Binder, Rows};
use crate::sql::parse::syntax_error;
use crate::sql::shared::source_of;
use crate::sql::{BoundQuery, identifier, plans};

pub struct Lock {
    /// The columns of `output`, then the stored key of each of `tables`. It has no LIMIT.
    query: BoundQuery,
    pub tables: Vec<LockedTable>,
    /// OFFSET and LIMIT, which count only rows that were locked.
    pub skip: usize,
    pub fetch: Option<usize>,
    pub output: Arc<Slot>,
}

pub struct LockedTable {
    pub table: Arc<Table>,
    pub mode: LockMode,
    pub instead_of_waiting: Option<NonBlock>,
    key: Vec<Expr>,
}

impl Lock {
    /// The first rows that might be locked, or all.
    pub fn candidates(&self, rows: Option<usize>) -> BoundQuery {
        let plan = plans::limit(self.query.plan.clone(), None, rows.map(|rows| rows as i64));
        BoundQuery { plan, columns: Vec::new(), rows: None }
    }
}

/// One FOR clause.
struct Request {
    /// None for all tables.
    aliases: Vec<String>,
    mode: LockMode,
    instead_of_waiting: Option<NonBlock>,
}

fn mode_of(clause: &ast::LockClause) -> LockMode {
    match (clause.lock_type, clause.of.as_ref().and_then(Marker::of) == Some(Marker::WeakerLock)) {
        (LockType::Update, false) => LockMode::Update,
        (LockType::Update, true) => LockMode::NoKeyUpdate,
        (LockType::Share, false) => LockMode::Share,
        (LockType::Share, true) => LockMode::KeyShare,
    }
}

pub(super) fn command(clause: &ast::LockClause) -> &'static str {
    match mode_of(clause) {
        LockMode::Update => "SELECT FOR UPDATE",
        LockMode::NoKeyUpdate => "SELECT FOR NO KEY UPDATE",
        LockMode::Share => "SELECT FOR SHARE",
        LockMode::KeyShare => "SELECT FOR KEY SHARE",
    }
}

impl Request {
    fn new(clause: &ast::LockClause) -> Result<Self> {
        let parts = match &clause.of {
            None => &[][..],
            Some(names) if Marker::of(names).is_some() => &names.0[1..],
            Some(_) => return Err(syntax_error("FOR UPDATE must specify unqualified relation names")),
        };
        let aliases = parts.iter().filter_map(|part| part.as_ident().map(identifier)).collect();
        Ok(Self { aliases, mode: mode_of(clause), instead_of_waiting: clause.nonblock })
    }
}

struct Search {
    requests: Vec<Request>,
    found: Vec<LockedTable>,
    aliases_found: Vec<String>,
}

impl Search {
    /// If `plan` scans a table that is to be locked: its alias, its whole rows and the requests for it.
    fn wanted(&self, plan: &LogicalPlan) -> Option<(String, StoredTable, Vec<&Request>)> {
        let LogicalPlan::TableScan(scan) = plan else { return None };
        let (rows, qualifier) = (whole(&*source_as_provider(&scan.source).ok()?)?, scan.table_name.table());
        let alias = qualifier.rsplit_once('#').map_or(qualifier, |(alias, _)| alias).to_owned();
        let names_it = |request: &&Request| request.aliases.is_empty() || request.aliases.contains(&alias);
        let requests: Vec<_> = self.requests.iter().filter(names_it).collect();
        (!requests.is_empty()).then_some((alias, rows, requests))
    }

    /// Makes `plan` output the keys of the tables to lock. Subqueries in expressions have become the
    /// right sides of joins, which are not `is_main`, and their rows are not locked.
    fn carry_keys(&mut self, binder: &mut Binder, plan: &LogicalPlan, is_main: bool) -> Result<LogicalPlan> {
        let (earlier, mut exprs) = (self.found.len(), plan.expressions());
        let inputs = match plan {
            LogicalPlan::TableScan(scan) if let Some((alias, rows, requests)) = self.wanted(plan) => {
                let (table, mode) = (rows.table().clone(), requests.iter().map(|request| request.mode).max());
                let instead = |wanted| {
                    requests.iter().find_map(|own| own.instead_of_waiting.filter(|&own| own == wanted))
                };
                let instead_of_waiting = instead(NonBlock::Nowait).or(instead(NonBlock::SkipLocked));
                let scan = plans::scan(scan.table_name.table().to_owned(), Arc::new(rows))?;
                let columns = plans::columns_of(&scan);
                let key = table.sort_columns().iter().map(|&at| columns[at].clone()).collect();
                let scan = binder.lockable(&table, scan)?;
                self.found.push(LockedTable {
                    table,
                    mode: mode.unwrap_or(LockMode::Update),
                    instead_of_waiting,
                    key,
                });
                self.aliases_found.push(alias);
                return Ok(scan);
            }
            LogicalPlan::Projection(_)
            | LogicalPlan::Filter(_)
            | LogicalPlan::Sort(_)
            | LogicalPlan::Limit(_) => {
                vec![self.carry_keys(binder, plan.inputs()[0], is_main)?]
            }
            LogicalPlan::Join(join) => {
                let left = self.carry_keys(binder, &join.left, is_main)?;
                let on_left = self.found.len();
                let right = match join.join_type {
                    JoinType::LeftSemi | JoinType::LeftAnti | JoinType::LeftMark => {
                        LogicalPlan::clone(&join.right)
                    }
                    _ => self.carry_keys(binder, &join.right, false)?,
                };
                if on_left > earlier && matches!(join.join_type, JoinType::Right | JoinType::Full)
                    || self.found.len() > on_left && matches!(join.join_type, JoinType::Left | JoinType::Full)
                {
                    return Err(SqlError::unsupported("locking the nullable side of an outer join"));
                }
                vec![left, right]
            }
            // Such rows are computed apart, where their keys are out of reach.
            LogicalPlan::TableScan(scan)
                if is_main && source_of(plan).is_some() && scan.table_name.table().starts_with("shared") =>
            {
                return Err(SqlError::unsupported(
                    "locking volatile or limited rows that a correlated subquery reads",
                ));
            }
            _ if is_main && plans::built(plan.exists(|step| Ok(self.wanted(step).is_some())))? => {
                return Err(SqlError::unsupported(
                    "locking rows under a grouping, a window or a set operation",
                ));
            }
            _ => Vec::new(),
        };
        if self.found.len() == earlier {
            return Ok(plan.clone());
        }
        if let LogicalPlan::Projection(projection) = plan {
            let is_dropped =
                |key: &&Expr| key.try_as_col().is_some_and(|key| !projection.schema.has_column(key));
            exprs.extend(
                self.found[earlier..].iter().flat_map(|table| &table.key).filter(is_dropped).cloned(),
            );
        }
        plans::built(plan.with_new_exprs(exprs, inputs))
    }
}

/// Whether FROM has a subquery, a view or the like under this alias.
fn has_alias(body: &ast::SetExpr, wanted: &str) -> bool {
    let from = body.as_select().map_or(&[][..], |select| &select.from);
    let mut factors =
        from.iter().flat_map(|item| item.joins.iter().map(|join| &join.relation).chain([&item.relation]));
    factors.any(|factor| match factor {
        TableFactor::Table { alias: Some(alias), .. } | TableFactor::Derived { alias: Some(alias), .. } => {
            identifier(&alias.name) == wanted
        }
        TableFactor::Table { name, .. } => {
            name.0.last().and_then(|part| part.as_ident()).is_some_and(|name| identifier(name) == wanted)
        }
        _ => false,
    })
}

impl Binder<'_> {
    /// `rows` are those of `query` before its OFFSET and LIMIT.
    pub fn locked_rows(
        &mut self,
        query: &ast::Query,
        rows: Rows,
        skip: Option<i64>,
        fetch: Option<i64>,
    ) -> Result<Rows> {
        if self.writes.targets.is_none() {
            return Err(SqlError::unsupported("locking rows in a view, in CREATE TABLE AS or under EXPLAIN"));
        }
        if plans::reads_outer_query(&rows.plan) {
            return Err(SqlError::unsupported("locking rows in a correlated subquery"));
        }
        self.step(std::ptr::from_ref(&query.locks[0]).addr(), |binder| {
            let requests = query.locks.iter().map(Request::new).collect::<Result<_>>()?;
            let mut search = Search { requests, found: Vec::new(), aliases_found: Vec::new() };
            let plan = search.carry_keys(binder, &rows.plan, true)?;
            let mut aliases = search.requests.iter().flat_map(|request| &request.aliases);
            match aliases.find(|alias| !search.aliases_found.contains(alias)) {
                Some(alias) if has_alias(&query.body, alias) => {
                    return Err(SqlError::unsupported("naming anything but a table after FOR UPDATE OF"));
                }
                Some(alias) => {
                    let message =
                        format!("relation \"{alias}\" in FOR UPDATE clause not found in FROM clause");
                    return Err(SqlError::new(SqlState::UNDEFINED_TABLE, message));
                }
                None => {}
            }
            let typed = rows.columns.iter().filter(|column| !column.value.is_unknown());
            let keys = search.found.iter().flat_map(|table| &table.key);
            let values = typed.map(|column| &column.value.expr).chain(keys).cloned().collect();
            let output = Slot::new(&rows.columns);
            let lock = Lock {
                query: binder.step_query(plan, values)?,
                tables: search.found,
                skip: skip.unwrap_or(0) as usize,
                fetch: fetch.map(|rows| rows as usize),
                output: output.clone(),
            };
            Ok((Step::Lock(Box::new(lock)), output, rows.columns))
        })
    }
}
