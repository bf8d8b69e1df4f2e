//! The `FROM` clause: tables, subqueries and joins, and the names that they bring into scope.

use datafusion::common::{Column, Constraint};
use datafusion::logical_expr::{Expr, JoinType, LogicalPlan, Operator};
use datafusion::sql::sqlparser::ast::{self, JoinConstraint, JoinOperator, TableFactor};
use kindred_catalog::{Result, SqlError, SqlState, SqlType};

use super::binder::{Binder, Clause, Origin, Rows, Typed};
use super::calls::{Call, function_name};
use super::names::{Named, Names, Relation, find};
use super::parse::{qualified_name, syntax_error, syntax_error_near};
use super::{identifier, plans};

type Source = (LogicalPlan, Names);

/// Gives the leading columns the names in an alias such as `t (a, b)`.
pub(super) fn rename(columns: &mut [Named], alias: &ast::TableAlias) -> Result<()> {
    if alias.columns.len() > columns.len() {
        let (name, available, specified) = (identifier(&alias.name), columns.len(), alias.columns.len());
        let message =
            format!("table \"{name}\" has {available} columns available but {specified} columns specified");
        return Err(SqlError::new(SqlState::INVALID_COLUMN_REFERENCE, message));
    }
    columns.iter_mut().zip(&alias.columns).for_each(|(column, new)| column.name = identifier(&new.name));
    Ok(())
}

fn source(
    Rows { plan, mut columns }: Rows,
    name: String,
    alias: Option<&ast::TableAlias>,
    primary_key: Option<Vec<Column>>,
) -> Result<Source> {
    alias.map(|alias| rename(&mut columns, alias)).transpose()?;
    let alias = alias.map_or(name, |alias| identifier(&alias.name));
    let relations = vec![Relation { alias, columns: columns.clone(), primary_key, system_name: None }];
    let schema = plan.schema().clone();
    Ok((plan, Names { relations, columns, schema }))
}

/// The names of two sources side by side, with `columns` as those that need no qualifier.
fn combine(left: Names, right: Names, columns: Vec<Named>) -> Result<Names> {
    let clash = right
        .relations
        .iter()
        .find(|relation| !relation.alias.is_empty() && left.relation(&relation.alias).is_some());
    if let Some(relation) = clash {
        let message = format!("table name \"{}\" specified more than once", relation.alias);
        return Err(SqlError::new(SqlState::DUPLICATE_ALIAS, message));
    }
    let schema = plans::built(left.schema.join(&right.schema))?.into();
    Ok(Names { relations: left.relations.into_iter().chain(right.relations).collect(), columns, schema })
}

/// The columns of a scan, by their own names.
fn scanned(plan: &LogicalPlan) -> Result<Vec<Named>> {
    let mut columns = Vec::new();
    for (qualifier, field) in plan.schema().iter() {
        let sql_type = SqlType::of_field(field)
            .ok_or_else(|| SqlError::internal(format_args!("{field} has no SQL type")))?;
        let expr = Expr::Column(Column::new(qualifier.cloned(), field.name()));
        columns.push(Named {
            name: field.name().clone(),
            value: Typed { expr, sql_type, origin: Origin::Declared },
        });
    }
    Ok(columns)
}

fn is_lateral(factor: &TableFactor) -> bool {
    matches!(
        factor,
        TableFactor::Derived { lateral: true, .. }
            | TableFactor::Function { .. }
            | TableFactor::UNNEST { .. }
            | TableFactor::Table { args: Some(_), .. }
    )
}

impl<'a> Binder<'a> {
    pub fn sources(&mut self, from: &'a [ast::TableWithJoins]) -> Result<Source> {
        let Some((first, rest)) = from.split_first() else { return Ok((plans::one_row(), Names::default())) };
        let mut left = self.joined_tables(first)?;
        for item in rest {
            let sees_left =
                is_lateral(&item.relation) || item.joins.iter().any(|join| is_lateral(&join.relation));
            let right = self.beside(&left.1, sees_left, |binder| binder.joined_tables(item))?;
            left = self.join(left, right, JoinType::Inner, &JoinConstraint::None)?;
        }
        Ok(left)
    }

    fn beside(
        &mut self,
        left: &Names,
        sees_left: bool,
        bind: impl FnOnce(&mut Self) -> Result<Source>,
    ) -> Result<Source> {
        if sees_left { Ok(self.in_level(left.clone(), Clause::Other("FROM"), bind)?.0) } else { bind(self) }
    }

    fn joined_tables(&mut self, tables: &'a ast::TableWithJoins) -> Result<Source> {
        let mut left = self.factor(&tables.relation)?;
        for join in &tables.joins {
            let (kind, constraint) = match &join.join_operator {
                JoinOperator::Join(on) | JoinOperator::Inner(on) | JoinOperator::CrossJoin(on) => {
                    (JoinType::Inner, on)
                }
                JoinOperator::Left(on) | JoinOperator::LeftOuter(on) => (JoinType::Left, on),
                JoinOperator::Right(on) | JoinOperator::RightOuter(on) => (JoinType::Right, on),
                JoinOperator::FullOuter(on) => (JoinType::Full, on),
                _ => return Err(syntax_error_near("JOIN")),
            };
            if matches!(join.join_operator, JoinOperator::CrossJoin(_))
                != matches!(constraint, JoinConstraint::None)
            {
                return Err(syntax_error("every JOIN but CROSS JOIN needs ON or USING"));
            }
            let right =
                self.beside(&left.1, is_lateral(&join.relation), |binder| binder.factor(&join.relation))?;
            left = self.join(left, right, kind, constraint)?;
        }
        Ok(left)
    }

    pub fn factor(&mut self, factor: &'a TableFactor) -> Result<Source> {
        self.count_relation()?;
        if let Some((plan, alias)) = self.advice(factor)? {
            return source(
                Rows { columns: scanned(&plan)?, plan },
                "advise_affinity".to_owned(),
                alias,
                None,
            );
        }
        match factor {
            TableFactor::Table { name, alias, args: Some(call), with_ordinality: false, .. }
                if let Some(format) = super::files::format_of(name) =>
            {
                source(self.file_rows(format, &call.args)?, qualified_name(name)?.1, alias.as_ref(), None)
            }
            TableFactor::Table {
                name,
                alias,
                args: Some(ast::TableFunctionArgs { args, .. }),
                with_ordinality,
                ..
            }
            | TableFactor::Function { name, alias, args, with_ordinality, .. } => {
                let arguments = Call::of_arguments(args)?.arguments;
                let rows =
                    self.function_rows(&function_name(name)?, &arguments, alias.as_ref(), *with_ordinality)?;
                source(rows, qualified_name(name)?.1, alias.as_ref(), None)
            }
            TableFactor::UNNEST { alias, array_exprs, with_offset: false, with_ordinality, .. } => {
                let rows = self.function_rows(
                    "unnest",
                    &Vec::from_iter(array_exprs),
                    alias.as_ref(),
                    *with_ordinality,
                )?;
                source(rows, "unnest".into(), alias.as_ref(), None)
            }
            TableFactor::Table {
                name,
                alias,
                args: None,
                with_hints,
                version: None,
                with_ordinality: false,
                sample: None,
                ..
            } if with_hints.is_empty() => self.table(name, alias.as_ref()).map_err(|error| {
                super::parse::at_name(error.without_place(), name.0.first().and_then(|part| part.as_ident()))
            }),
            TableFactor::Derived { subquery, alias, sample: None, .. } => {
                let rows = self.query(subquery)?;
                source(self.settle_rows(rows)?, String::new(), alias.as_ref(), None)
            }
            TableFactor::NestedJoin { table_with_joins, alias } => {
                let (plan, names) = self.nested(|binder| binder.joined_tables(table_with_joins))?;
                match alias {
                    Some(alias) => {
                        source(Rows { plan, columns: names.columns }, String::new(), Some(alias), None)
                    }
                    None => Ok((plan, names)),
                }
            }
            _ => Err(SqlError::unsupported(format_args!("{:.60} in FROM", factor.to_string()))),
        }
    }

    fn table(&mut self, name: &ast::ObjectName, alias: Option<&ast::TableAlias>) -> Result<Source> {
        let (schema, name) = self.local_name(name)?;
        if schema.is_none()
            && let Some(rows) = self.common_table(&name)?
        {
            return source(rows, name, alias, None);
        }
        if let Some(rows) = self.view(schema.as_deref(), &name)? {
            return source(rows, name, alias, None);
        }
        let provider = self.scope.relations.table(schema.as_deref(), &name)?;
        let key_positions =
            provider.constraints().into_iter().flat_map(|all| all.iter()).find_map(|constraint| {
                match constraint {
                    Constraint::PrimaryKey(positions) => Some(positions.clone()),
                    Constraint::Unique(_) => None,
                }
            });
        let qualifier = self.fresh_qualifier(&alias.map_or(name.clone(), |alias| identifier(&alias.name)));
        let plan = plans::scan(qualifier, provider)?;
        let columns = scanned(&plan)?;
        let column_at = |position: usize| Column::from(plan.schema().qualified_field(position));
        let primary_key = key_positions.map(|positions| positions.into_iter().map(column_at).collect());
        let Rows { plan, columns } = self.permitted(schema.as_deref(), &name, Rows { plan, columns })?;
        let columns = self.as_remembered(schema.as_deref(), &name, columns)?;
        let is_system = self.scope.relations.find(schema.as_deref(), &name).is_none();
        let system_name = is_system.then(|| schema.map_or(name.clone(), |schema| format!("{schema}.{name}")));
        let (plan, mut names) = source(Rows { plan, columns }, name, alias, primary_key)?;
        names.relations[0].system_name = system_name;
        Ok((plan, names))
    }

    fn join(
        &mut self,
        left: Source,
        right: Source,
        kind: JoinType,
        on: &'a JoinConstraint,
    ) -> Result<Source> {
        let condition = if let JoinConstraint::On(condition) = on { Some(condition) } else { None };
        self.join_on(left, right, kind, on, condition)
    }

    pub fn join_on(
        &mut self,
        (left_plan, left): Source,
        (right_plan, right): Source,
        kind: JoinType,
        constraint: &'a JoinConstraint,
        condition: Option<&'a ast::Expr>,
    ) -> Result<Source> {
        let shared: Vec<String> = match constraint {
            JoinConstraint::Using(names) => {
                names.iter().map(|name| Ok(qualified_name(name)?.1)).collect::<Result<_>>()?
            }
            JoinConstraint::Natural => {
                let on_both_sides = |name: &String| right.columns.iter().any(|column| column.name == *name);
                left.columns.iter().map(|column| column.name.clone()).filter(on_both_sides).collect()
            }
            JoinConstraint::On(_) | JoinConstraint::None => Vec::new(),
        };
        let (mut columns, mut conditions) = (Vec::<Named>::new(), Vec::new());
        for name in &shared {
            let side = |names: &Names, side| {
                let message =
                    || format!("column \"{name}\" specified in USING clause does not exist in {side} table");
                find(&names.columns, name)?
                    .cloned()
                    .ok_or_else(|| SqlError::new(SqlState::UNDEFINED_COLUMN, message()))
            };
            let (first, second) = (side(&left, "left")?, side(&right, "right")?);
            [&first, &second].into_iter().try_for_each(|value| self.name_value(value))?;
            if columns.iter().any(|column| column.name == *name) {
                let message = format!("column name \"{name}\" appears more than once in USING clause");
                return Err(SqlError::new(SqlState::DUPLICATE_COLUMN, message));
            }
            columns.push(Named { name: name.clone(), value: self.merged(&first, &second, kind)? });
            conditions.push(self.compare(first, Operator::Eq, second)?.expr);
        }
        columns.extend(
            left.columns
                .iter()
                .chain(&right.columns)
                .filter(|column| !shared.contains(&column.name))
                .cloned(),
        );
        for (side, padded_by) in [(&left, JoinType::Right), (&right, JoinType::Left)] {
            if kind == padded_by || kind == JoinType::Full {
                self.padded.extend(side.schema.columns());
            }
        }
        let names = combine(left, right, columns)?;
        let (plan, mut names) = self.in_level(names, Clause::Other("JOIN conditions"), |binder| {
            if let Some(condition) = condition {
                conditions.push(binder.condition(condition, "JOIN/ON")?);
            }
            match (binder.level().subqueries.is_empty(), kind) {
                (true, _) => binder.dependent_join(left_plan, right_plan, kind, conditions),
                (false, JoinType::Inner) => {
                    let product = binder.cross_join(left_plan, right_plan)?;
                    binder.filter(product, conditions.remove(0))
                }
                (false, _) => binder.outer_join([left_plan, right_plan], kind, conditions),
            }
        })?;
        names.schema = plan.schema().clone();
        Ok((plan, names))
    }

    /// The one column that `USING` makes of two.
    fn merged(&mut self, left: &Typed, right: &Typed, kind: JoinType) -> Result<Typed> {
        let (mut exprs, unified) = self.unify("JOIN/USING", vec![left.clone(), right.clone()])?;
        let expr = match kind {
            JoinType::Full => return self.coalesce(vec![left.clone(), right.clone()]),
            JoinType::Right => exprs.remove(1),
            // Where the sides are interchangeable, take the one that needs no cast.
            JoinType::Inner if left.sql_type.base() != unified.sql_type.base() => exprs.remove(1),
            _ => exprs.remove(0),
        };
        Ok(Typed { expr, ..unified })
    }

    pub fn cross_join(&mut self, left: LogicalPlan, right: LogicalPlan) -> Result<LogicalPlan> {
        match &left {
            LogicalPlan::EmptyRelation(empty) if empty.produce_one_row => Ok(right),
            _ => self.dependent_join(left, right, JoinType::Inner, Vec::new()),
        }
    }
}
