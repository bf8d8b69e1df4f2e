//! Which statements touch one row by its key. Any doubt leaves a statement to the planner.

use std::sync::Arc;

use arrow::datatypes::{Field, Schema};
use datafusion::sql::sqlparser::ast::{
    self, AssignmentTarget, Expr, FromTable, GroupByExpr, LimitClause, LockType, ObjectName, SelectItem,
    SetExpr, Statement as Sql, TableFactor, TableObject, TableWithJoins,
};
use kindred_catalog::access::PolicyCommand;
use kindred_catalog::{Column, ColumnDefault, ColumnId, Identity, Object, SqlType};
use kindred_planner::sql::{Parameters, identifier};
use kindred_storage::LockMode;

use super::key::Key;
use super::policies::Policies;
use super::value::{Names, Value};
use super::{Action, KeyPlan, Lookup, Outputs};
use crate::context::Context;
use crate::dml::{self, Purpose, TableRules};

pub fn plan(context: &Context<'_>, sql: &Sql, parameter_types: &[SqlType]) -> Option<KeyPlan> {
    let statement = Recognizer { context, parameter_types };
    let (names, action, items) = match sql {
        Sql::Query(query) => statement.select(query)?,
        Sql::Insert(insert) => statement.insert(insert)?,
        Sql::Update(update) => statement.update(update)?,
        Sql::Delete(delete) => statement.delete(delete)?,
        _ => return None,
    };
    // The binder has the last word on what is valid, and on the outputs' names and types.
    let parameters =
        &mut Parameters { types: parameter_types.iter().copied().map(Some).collect(), values: None };
    let columns = match (sql, &action) {
        (Sql::Query(query), Action::Select(_, None)) => {
            Some(context.bind(query, parameters, None).ok()?.columns)
        }
        _ => dml::describe(context, sql, parameters).ok()?,
    };
    let outputs = match items {
        Some(items) => Some(outputs(&names, items, columns?)?),
        None => None,
    };
    let new_rows = Policies::new(
        &names,
        match action {
            Action::Insert(..) if outputs.is_none() => &[(PolicyCommand::Insert, true)],
            Action::Insert(..) => &[(PolicyCommand::Insert, true), (PolicyCommand::Select, false)],
            Action::Update(..) => &[(PolicyCommand::Update, true), (PolicyCommand::Select, false)],
            Action::Select(..) | Action::Delete(..) => &[],
        },
    )?;
    (parameters.types.len() == parameter_types.len()).then_some(KeyPlan {
        table: names.table,
        action,
        new_rows,
        outputs,
    })
}

type Recognized<'a, 's> = (Names<'a>, Action, Option<&'s [SelectItem]>);

struct Recognizer<'a> {
    context: &'a Context<'a>,
    parameter_types: &'a [SqlType],
}

impl<'a> Recognizer<'a> {
    fn select<'s>(&self, query: &'s ast::Query) -> Option<Recognized<'a, 's>> {
        let SetExpr::Select(select) = &*query.body else { return None };
        let keeps_a_row = match &query.limit_clause {
            None => true,
            Some(LimitClause::LimitOffset { limit: Some(Expr::Value(limit)), offset: None, .. }) => {
                limit.to_string().parse::<u32>().is_ok_and(|rows| rows > 0)
            }
            Some(_) => false,
        };
        let is_grouped = select.having.is_some()
            || !matches!(&select.group_by, GroupByExpr::Expressions(keys, _) if keys.is_empty());
        if !keeps_a_row
            || is_grouped
            || select.distinct.is_some()
            || query.with.is_some()
            || query.order_by.is_some()
            || query.fetch.is_some()
        {
            return None;
        }
        let lock = match query.locks.as_slice() {
            [] => None,
            [ast::LockClause { lock_type: LockType::Update, of: None, nonblock: None }] => {
                Some(LockMode::Update)
            }
            _ => return None,
        };
        let names = self.only_table(&select.from)?;
        let action = Action::Select(
            lookup(&names, select.selection.as_ref(), lock.map(|_| PolicyCommand::Update))?,
            lock,
        );
        Some((names, action, Some(&select.projection)))
    }

    fn insert<'s>(&self, insert: &'s ast::Insert) -> Option<Recognized<'a, 's>> {
        let (TableObject::TableName(name), Some(source), None) = (&insert.table, &insert.source, &insert.on)
        else {
            return None;
        };
        let SetExpr::Values(values) = &*source.body else { return None };
        let [row] = values.rows.as_slice() else { return None };
        if insert.table_alias.is_some()
            || source.with.is_some()
            || source.limit_clause.is_some()
            || source.fetch.is_some()
        {
            return None;
        }
        let names = self.names(name, None)?;
        let mut given: Vec<_> = names.table.visible_columns().iter().map(|_| None).collect();
        for (position, value) in row.content.iter().enumerate() {
            let column = match insert.columns.as_slice() {
                [] => position,
                listed => column_named(&names, listed.get(position)?)?,
            };
            *given.get_mut(column)? = Some(assigned(&names, column, value)?);
        }
        let action = Action::Insert(rules(&names)?, given);
        Some((names, action, insert.returning.as_deref()))
    }

    fn update<'s>(&self, update: &'s ast::Update) -> Option<Recognized<'a, 's>> {
        let names = self.only_table(std::slice::from_ref(&update.table)).filter(|_| update.from.is_none())?;
        let lookup = lookup(&names, update.selection.as_ref(), Some(PolicyCommand::Update))?;
        let assignment = |ast::Assignment { target, value }: &ast::Assignment| {
            let AssignmentTarget::ColumnName(name) = target else { return None };
            column_named(&names, name).and_then(|column| Some((column, assigned(&names, column, value)?)))
        };
        let assignments = update.assignments.iter().map(assignment).collect::<Option<_>>()?;
        let action = Action::Update(lookup, rules(&names)?, assignments);
        Some((names, action, update.returning.as_deref()))
    }

    fn delete<'s>(&self, delete: &'s ast::Delete) -> Option<Recognized<'a, 's>> {
        let (FromTable::WithFromKeyword(from), None) = (&delete.from, &delete.using) else { return None };
        let names = self.only_table(from)?;
        let action = Action::Delete(
            lookup(&names, delete.selection.as_ref(), Some(PolicyCommand::Delete))?,
            rules(&names)?,
        );
        Some((names, action, delete.returning.as_deref()))
    }

    fn only_table(&self, from: &[TableWithJoins]) -> Option<Names<'a>> {
        let [
            TableWithJoins {
                relation: TableFactor::Table { name, alias, args: None, sample: None, .. },
                joins,
            },
        ] = from
        else {
            return None;
        };
        let is_plain = joins.is_empty() && alias.iter().all(|alias| alias.columns.is_empty());
        self.names(name, alias.as_ref().map(|alias| identifier(&alias.name))).filter(|_| is_plain)
    }

    fn names(&self, name: &ObjectName, alias: Option<String>) -> Option<Names<'a>> {
        let Self { context, parameter_types } = *self;
        let (schema, name) = context.split(name).ok()?;
        let table = context.lookup(schema.as_deref(), &name).and_then(Object::as_table)?.clone();
        Some(Names { context, table, alias: alias.unwrap_or(name), parameter_types })
    }
}

fn rules(names: &Names) -> Option<Arc<TableRules>> {
    TableRules::new(names.context, &names.table).ok().filter(|rules| rules.are_reusable())
}

/// The row must pass the policies for SELECT, and those for `command`.
fn lookup(names: &Names, condition: Option<&Expr>, command: Option<PolicyCommand>) -> Option<Lookup> {
    let (key, is_all) = Key::fixed_by(condition?, names)?;
    let condition = if is_all { None } else { Some(names.value(condition?, Purpose::Condition("WHERE"))?) };
    let asked =
        Vec::from_iter(command.into_iter().chain([PolicyCommand::Select]).map(|command| (command, false)));
    Some(Lookup { key, policies: Policies::new(names, &asked)?, condition })
}

fn column_named(names: &Names, name: &ObjectName) -> Option<usize> {
    let [part] = name.0.as_slice() else { return None };
    names.table.position(&identifier(part.as_ident()?))
}

/// An identity column has rules of its own for the values that it is given.
fn assigned(names: &Names, column: usize, value: &Expr) -> Option<Value> {
    let column = names.table.visible_columns().get(column)?;
    let is_identity = matches!(
        column.default,
        Some(ColumnDefault::Sequence(_, Some(Identity::Always | Identity::ByDefault)))
    );
    names.value(value, Purpose::Assignment(column)).filter(|_| !is_identity)
}

fn outputs(names: &Names, items: &[SelectItem], columns: Vec<(String, SqlType)>) -> Option<Outputs> {
    let mut values = Vec::new();
    for item in items {
        match item {
            SelectItem::Wildcard(_) => {
                values.extend((0..names.table.visible_columns().len()).map(Value::Column))
            }
            SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } => {
                let output = Column::new(ColumnId::default(), "", columns.get(values.len())?.1);
                values.push(names.value(expr, Purpose::Assignment(&output))?);
            }
            _ => return None,
        }
    }
    let fields: Vec<_> = columns.iter().map(|(name, of)| Field::new(name, of.arrow(), true)).collect();
    (values.len() == columns.len()).then(|| Outputs {
        columns,
        schema: Arc::new(Schema::new(fields)),
        values,
    })
}
