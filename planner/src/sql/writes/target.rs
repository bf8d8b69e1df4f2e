//! What all writes share: their table, their assignments and RETURNING.

use std::sync::Arc;

use arrow::array::ArrayRef;
use datafusion::catalog::TableProvider;
use datafusion::common::{Column as PlanColumn, ScalarValue};
use datafusion::logical_expr::{Expr, LogicalPlan, lit};
use datafusion::sql::sqlparser::ast::{self, AssignmentTarget, FunctionArg, FunctionArgExpr, TableFactor};
use kindred_catalog::keys::has_one_spelling;
use kindred_catalog::{Column, ColumnDefault, Identity, Result, SqlError, SqlState, SqlType, Table};

use super::spelling::Marker;
use super::{Assigned, Derived, Returning, Slot};
use crate::StoredTable;
use crate::semantics::function::call;
use crate::sql::access::denial;
use crate::sql::aggregates::{count_rows, plain_aggregate};
use crate::sql::binder::{Binder, Clause, Origin, Rows, Typed};
use crate::sql::decorrelate::outer_columns;
use crate::sql::expressions::{is_keyword, without_brackets};
use crate::sql::names::{Named, Names, Relation};
use crate::sql::parse::{syntax_error, syntax_error_near};
use crate::sql::{BoundQuery, Relations, identifier, plans};

/// The alias under which RETURNING finds `merge_action()`. No name in SQL is like it.
const MERGE_ACTION: &str = "\0action";

pub(super) struct Target {
    pub table: Arc<Table>,
    pub alias: String,
}

/// What the tables besides the target let a statement name, with each value once.
#[derive(Default)]
pub(super) struct Others {
    names: Names,
    values: Vec<Named>,
    pub are_merge_source: bool,
}

impl Others {
    pub fn new(names: Names) -> Self {
        let mut values = Vec::<Named>::new();
        for named in names.relations.iter().flat_map(|relation| &relation.columns).chain(&names.columns) {
            if values.iter().all(|known| known.value != named.value) {
                values.push(named.clone());
            }
        }
        Self { names, values, are_merge_source: false }
    }

    pub fn exprs(&self) -> impl Iterator<Item = Expr> {
        self.values.iter().map(|named| named.value.expr.clone())
    }
}

/// Columns of a table that have yet to be given their expressions.
pub(super) fn declared(columns: &[Column]) -> Vec<Named> {
    let named = |column: &Column| Named {
        name: column.name.clone(),
        value: Typed {
            expr: plans::null(column.sql_type),
            sql_type: column.sql_type,
            origin: Origin::Declared,
        },
    };
    columns.iter().map(named).collect()
}

pub(super) fn relation(alias: &str, columns: &[Named]) -> Relation {
    Relation { alias: alias.to_owned(), columns: columns.to_vec(), primary_key: None, system_name: None }
}

/// The same rows with their row id, if they are a stored table's.
pub(super) fn whole(provider: &dyn TableProvider) -> Option<StoredTable> {
    provider.downcast_ref::<StoredTable>().map(|stored| stored.clone().whole())
}

fn scan_whole(relations: &dyn Relations, table: &Arc<Table>, qualifier: String) -> Result<LogicalPlan> {
    let rows = whole(&*relations.stored(table)).ok_or_else(|| SqlError::internal("a table is not stored"))?;
    plans::scan(qualifier, Arc::new(rows))
}

/// Some `columns` of a table: of at least those rows whose value in each of `among` is one of its array.
pub fn rows_among(
    relations: &dyn Relations,
    table: &Arc<Table>,
    columns: &[usize],
    among: &[(usize, ArrayRef)],
) -> Result<BoundQuery> {
    let plan = scan_whole(relations, table, "child".to_owned())?;
    let (all, mut conditions) = (plans::columns_of(&plan), Vec::new());
    for (column, values) in among.iter().filter(|(_, values)| has_one_spelling(values.data_type())) {
        let values = (0..values.len()).map(|row| ScalarValue::try_from_array(values, row).map(lit));
        let mut values: Vec<_> = plans::built(values.collect())?;
        let column = all[*column].clone();
        conditions.push(if values.len() == 1 {
            column.eq(values.remove(0))
        } else {
            column.in_list(values, false)
        });
    }
    let output = |(at, &column): (usize, &usize)| {
        plans::named(all[column].clone(), &PlanColumn::new_unqualified(at.to_string()))
    };
    let plan =
        plans::project(plans::filter(plan, conditions)?, columns.iter().enumerate().map(output).collect())?;
    Ok(BoundQuery { plan, columns: Vec::new(), rows: None })
}

pub(super) fn identity_of(column: &Column) -> Option<Identity> {
    if let Some(ColumnDefault::Sequence(_, identity)) = column.default { identity } else { None }
}

pub(super) fn generated_always(column: &Column, message: String) -> SqlError {
    SqlError::new(SqlState::GENERATED_ALWAYS, message)
        .detail(format!("Column \"{}\" is an identity column defined as GENERATED ALWAYS.", column.name))
}

pub(in crate::sql) fn is_default(expr: &ast::Expr) -> bool {
    is_keyword(without_brackets(expr), "default")
}

pub(super) fn column_named(table: &Table, name: &ast::ObjectName) -> Result<usize> {
    let first = name.0.first().and_then(|part| part.as_ident()).map(identifier).unwrap_or_default();
    let position = table.position(&first).ok_or_else(|| {
        let message = format!("column \"{first}\" of relation \"{}\" does not exist", table.name);
        SqlError::new(SqlState::UNDEFINED_COLUMN, message)
    })?;
    match name.0.get(1) {
        Some(field) => {
            let message = format!("cannot assign to field \"{field}\" of column \"{first}\"");
            Err(SqlError::new(SqlState::DATATYPE_MISMATCH, message))
        }
        None => Ok(position),
    }
}

/// The items of `(a, b)` or `ROW(a, b)`.
fn row_items(expr: &ast::Expr) -> Option<Vec<&ast::Expr>> {
    match expr {
        ast::Expr::Tuple(items) => Some(items.iter().collect()),
        ast::Expr::Function(ast::Function { name, args: ast::FunctionArguments::List(list), .. })
            if name.to_string().eq_ignore_ascii_case("row") =>
        {
            let items = list.args.iter().map(|argument| match argument {
                FunctionArg::Unnamed(FunctionArgExpr::Expr(item)) => Some(item),
                _ => None,
            });
            items.collect()
        }
        _ => None,
    }
}

impl<'a> Binder<'a> {
    pub(super) fn target(&self, name: &ast::ObjectName, alias: Option<&ast::Ident>) -> Result<Target> {
        let find = self.writes.targets.ok_or_else(|| SqlError::unsupported("changing rows here"))?;
        let table = find(name)?;
        Ok(Target { alias: alias.map_or_else(|| table.name.clone(), identifier), table })
    }

    pub(super) fn target_factor(&self, factor: &TableFactor) -> Result<Target> {
        match factor {
            TableFactor::Table {
                name, alias, args: None, sample: None, version: None, with_hints, ..
            } if with_hints.is_empty() && alias.as_ref().is_none_or(|alias| alias.columns.is_empty()) => {
                self.target(name, alias.as_ref().map(|alias| &alias.name))
            }
            _ => Err(syntax_error_near(format_args!("{:.60}", factor.to_string()))),
        }
    }

    /// The plan has the row id too, which has no name.
    pub(super) fn scan_target(
        &mut self,
        target @ Target { table, alias }: &Target,
    ) -> Result<(LogicalPlan, Names)> {
        let plan = scan_whole(self.scope.relations, table, self.fresh_qualifier(alias))?;
        let mut columns = declared(table.visible_columns());
        columns.iter_mut().zip(plans::columns_of(&plan)).for_each(|(column, read)| column.value.expr = read);
        let plan = self.findable(target, plan, &mut columns)?;
        let names =
            Names { relations: vec![relation(alias, &columns)], columns, schema: plan.schema().clone() };
        Ok((plan, names))
    }

    /// Binds SET in the current level, and appends the new values to `values`.
    pub(super) fn assignments(
        &mut self,
        table: &Table,
        mut plan: LogicalPlan,
        assignments: &'a [ast::Assignment],
        values: &mut Vec<Expr>,
    ) -> Result<(LogicalPlan, Vec<Assigned>)> {
        let mut assigned = Vec::<Assigned>::new();
        for ast::Assignment { target, value } in assignments {
            let mut bind = |item| if is_default(item) { Ok(None) } else { self.expression(item).map(Some) };
            let (names, given): (_, Vec<_>) = match (target, value) {
                (AssignmentTarget::ColumnName(name), _) => (std::slice::from_ref(name), vec![bind(value)?]),
                (AssignmentTarget::Tuple(names), ast::Expr::Subquery(query)) => {
                    let row;
                    (plan, row) = self.join_only_row(plan, query)?;
                    (names, row.into_iter().map(Some).collect())
                }
                (AssignmentTarget::Tuple(names), _) => {
                    let items = row_items(value).ok_or_else(|| {
                        SqlError::unsupported("assigning to several columns anything but a row or a subquery")
                    })?;
                    (names, items.into_iter().map(bind).collect::<Result<_>>()?)
                }
            };
            if names.len() != given.len() {
                return Err(syntax_error("number of columns does not match number of values"));
            }
            for (name, value) in names.iter().zip(given) {
                let position = column_named(table, name)?;
                let column = &table.columns[position];
                if assigned.iter().any(|earlier| earlier.column == position) {
                    return Err(syntax_error(format!(
                        "multiple assignments to same column \"{}\"",
                        column.name
                    )));
                }
                if value.is_some() && identity_of(column) == Some(Identity::Always) {
                    let message = format!("column \"{}\" can only be updated to DEFAULT", column.name);
                    return Err(generated_always(column, message));
                }
                assigned.push(self.assigned(table, position, value, values)?);
            }
        }
        Ok((plan, assigned))
    }

    pub(super) fn assigned(
        &mut self,
        table: &Table,
        column: usize,
        value: Option<Typed>,
        values: &mut Vec<Expr>,
    ) -> Result<Assigned> {
        let Some(value) = value else { return Ok(Assigned { column, value: None }) };
        values.push(self.assign(value, &table.columns[column])?);
        Ok(Assigned { column, value: Some(values.len() - 1) })
    }

    /// Gives each row of `plan` the one row of a subquery, or NULLs if it has none.
    fn join_only_row(
        &mut self,
        plan: LogicalPlan,
        query: &'a ast::Query,
    ) -> Result<(LogicalPlan, Vec<Typed>)> {
        let rows = self.query(query)?;
        let (rows, count) = (self.settle_rows(rows)?, self.fresh("count"));
        let (mut calls, mut values) = (vec![plans::named(count_rows(None), &count)], Vec::new());
        for Named { value, .. } in rows.columns {
            let any = self.fresh("subquery");
            calls.push(plans::named(plain_aggregate("any_value", value.expr, None), &any));
            values.push(Typed { expr: call("only_row", vec![any.into(), count.clone().into()]), ..value });
        }
        let row = plans::aggregate(rows.plan, Vec::new(), calls)?;
        let is_correlated = !outer_columns(&row, plan.schema()).is_empty();
        Ok((
            if is_correlated { self.join_aggregates(plan, row)? } else { self.cross_join(plan, row)? },
            values,
        ))
    }

    /// Also gives the columns that it returns.
    pub(super) fn returning(
        &mut self,
        Target { table, alias }: &Target,
        others: &Others,
        items: Option<&'a [ast::SelectItem]>,
    ) -> Result<(Option<Returning>, Vec<Named>)> {
        let Some(items) = items else { return Ok((None, Vec::new())) };
        let (own, action) =
            (declared(table.visible_columns()), Named { name: String::new(), value: Typed::text("") });
        let columns = [&own[..], &own, &own, &others.values, &[action]].concat();
        let input = Slot::new(&columns);
        let Rows { plan, mut columns } = self.read_slot(&input, columns)?;
        columns
            .chunks_mut(own.len())
            .take(3)
            .for_each(|version| self.hide_columns(table.object, version, true));
        let (versions, rest) = columns.split_at(3 * own.len());
        let version = |number: usize| &versions[number * own.len()..][..own.len()];

        let mut names = Names { schema: plan.schema().clone(), ..others.names.clone() };
        let named = names.relations.iter_mut().flat_map(|relation| &mut relation.columns);
        for Named { value, .. } in
            named.chain(&mut names.columns).filter(|named| denial(&named.value).is_none())
        {
            let position = others.values.iter().position(|known| known.value == *value);
            *value = position.map_or_else(|| value.clone(), |position| rest[position].value.clone());
        }
        let place = if others.are_merge_source { names.columns.len() } else { 0 };
        names.columns.splice(place..place, version(0).iter().cloned());
        // An earlier relation hides a later one of the same name.
        names.relations.extend([
            relation(alias, version(0)),
            relation("old", version(1)),
            relation("new", version(2)),
        ]);
        if others.are_merge_source {
            names.relations.push(relation(MERGE_ACTION, &rest[others.values.len()..]));
        }
        let ((query, columns), _) = self.in_level(names, Clause::Other("RETURNING"), |binder| {
            let mut columns = binder.plain_outputs(items)?;
            for column in &mut columns {
                column.value = binder.settled(column.value.clone())?;
            }
            let values = columns.iter().map(|column| column.value.expr.clone()).collect();
            Ok((binder.step_query(plan, values)?, columns))
        })?;
        Ok((Some(Returning { input, rows: Derived::new(query)?, output: Slot::new(&columns) }), columns))
    }

    fn plain_outputs(&mut self, items: &'a [ast::SelectItem]) -> Result<Vec<Named>> {
        let columns = self.outputs(items)?;
        self.refuse_sets_since(0, "RETURNING").map(|()| columns)
    }

    pub fn merge_action(&mut self) -> Result<Typed> {
        let action = self.levels.last().and_then(|level| level.names.relation(MERGE_ACTION));
        action.map(|action| Typed::new(action.columns[0].value.expr.clone(), SqlType::Text)).ok_or_else(
            || syntax_error("MERGE_ACTION() can only be used in the RETURNING list of a MERGE command"),
        )
    }
}

/// The marker among the names that an INSERT lists, if there is one, and the real names.
pub(super) fn split_marker(names: &[ast::ObjectName]) -> (Option<Marker>, &[ast::ObjectName]) {
    match names.split_last() {
        Some((last, others)) if let Some(marker) = Marker::of(last) => (Some(marker), others),
        _ => (None, names),
    }
}
