//! The state of binding one statement, and the values that binding passes around.

use std::collections::HashSet;
use std::mem::swap;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, ScalarValue};
use datafusion::logical_expr::{Expr, LogicalPlan, SortExpr};
use datafusion::sql::sqlparser::ast;
use kindred_catalog::{Result, SqlError, SqlState, SqlType};

use super::common_tables::CommonTable;
use super::names::{Named, Names};
use super::parse::too_complex;
use super::subqueries::Subquery;
use super::windows::Window;
use super::{BoundQuery, Parameters, Scope, plans};

/// How deep expressions and queries may nest, counting each link of `a + b + c`.
const DEPTH_MAX: usize = 500;
/// How many expression nodes may be repeated, as `BETWEEN` and `WITH` repeat them.
const COPIED_NODES_MAX: usize = 1_000_000;
/// How many tables, joins and subqueries a plan may hold. The optimizer is quadratic in them.
const RELATIONS_MAX: usize = 1_000;
const COLUMNS_MAX: usize = 1664;

/// An expression and its type.
///
/// A `NUMERIC` whose scale is the same in every row carries a precision and scale even where
/// PostgreSQL's has none, because that keeps it in 128-bit integers.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Typed {
    pub expr: Expr,
    pub sql_type: SqlType,
    pub origin: Origin,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Origin {
    /// A column or a cast: clients see the type's modifier.
    Declared,
    Computed,
    /// A quoted string or `NULL`, which is text until its place gives it a type.
    UnknownLiteral,
    /// The same for a parameter, by position.
    UnknownParameter(usize),
}

impl Typed {
    pub fn new(expr: Expr, sql_type: SqlType) -> Self {
        Self { expr, sql_type, origin: Origin::Computed }
    }

    pub fn literal(value: ScalarValue, sql_type: SqlType) -> Self {
        Self::new(Expr::Literal(value, None), sql_type)
    }

    pub fn text(value: impl Into<String>) -> Self {
        Self::literal(ScalarValue::Utf8(Some(value.into())), SqlType::Text)
    }

    pub fn unknown(text: Option<String>) -> Self {
        Self { origin: Origin::UnknownLiteral, ..Self::literal(ScalarValue::Utf8(text), SqlType::Text) }
    }

    pub fn is_unknown(&self) -> bool {
        matches!(self.origin, Origin::UnknownLiteral | Origin::UnknownParameter(_))
    }

    pub fn known_type(&self) -> Option<SqlType> {
        (!self.is_unknown()).then(|| self.sql_type.base())
    }

    pub fn type_name(&self) -> &'static str {
        self.known_type().map_or("unknown", SqlType::name)
    }

    pub fn constant(&self) -> Option<&ScalarValue> {
        self.expr.as_literal()
    }

    pub fn is_null(&self) -> bool {
        self.constant().is_some_and(ScalarValue::is_null)
    }

    /// The type that clients are told.
    pub fn visible_type(&self) -> SqlType {
        if self.origin == Origin::Declared { self.sql_type } else { self.sql_type.base() }
    }
}

/// A plan and the columns that its query outputs. The plan may carry others too.
///
/// Each value is a column of the plan, or a constant whose type is still unknown.
pub(super) struct Rows {
    pub plan: LogicalPlan,
    pub columns: Vec<Named>,
}

/// Where an expression stands, which decides whether it may hold aggregates and window functions.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Clause {
    Output,
    Having,
    WindowArgument,
    AggregateArgument,
    Other(&'static str),
}

/// One query level: what its expressions can name, and the work they have left for its plan.
pub(super) struct Level<'a> {
    pub names: Names,
    pub clause: Clause,
    /// Each call with the column that will hold its result.
    pub aggregates: Vec<(Expr, Column)>,
    pub windows: Vec<(Expr, Column)>,
    /// What `DISTINCT` aggregates tell rows apart by, with the column that numbers the repeats.
    pub repeats: Vec<(Vec<Expr>, Column)>,
    /// The arguments of each `GROUPING`, with the column that will hold its result.
    pub groupings: Vec<(Vec<Expr>, Column)>,
    pub subqueries: Vec<Subquery>,
    /// The scalar subqueries of the select list and its kin, so that a repeated one is the same value.
    pub scalars: Vec<(&'a ast::Query, Typed)>,
    /// The calls of functions that return rows.
    pub sets: Vec<super::set_functions::Set>,
    /// The order of a sorted subquery in `FROM`, which `string_agg` keeps.
    pub input_order: Vec<SortExpr>,
    pub named_windows: Vec<(String, Window<'a>)>,
}

pub(super) struct Binder<'a> {
    pub scope: &'a Scope<'a>,
    pub parameters: &'a mut Parameters,
    /// The enclosing query levels, outermost first.
    pub levels: Vec<Level<'a>>,
    pub common_tables: Vec<CommonTable<'a>>,
    /// Float sums, which are never `-0` and so sort rightly as they are.
    pub float_sums: HashSet<Column>,
    pub writes: super::writes::Writes<'a>,
    /// What turns sums, counts and lists into the results of aggregates. Each is NULL for no rows.
    pub final_steps: HashSet<Expr>,
    /// The fields of each type of record.
    pub records: Vec<Vec<(String, SqlType)>>,
    /// The columns that an outer join pads with NULLs.
    pub padded: HashSet<Column>,
    /// Each function in `FROM` that has one column, which its name then stands for.
    pub lone_values: HashSet<(String, Column)>,
    /// What `statement_timestamp` gave.
    pub bound_at: Option<i64>,
    pub policed: Vec<super::access::Policed>,
    qualifiers: HashSet<String>,
    names_made: usize,
    depth: usize,
    copied_nodes: usize,
    relations: usize,
}

impl<'a> Binder<'a> {
    pub fn new(scope: &'a Scope<'a>, parameters: &'a mut Parameters) -> Self {
        Self {
            scope,
            parameters,
            levels: Vec::new(),
            common_tables: Vec::new(),
            float_sums: HashSet::new(),
            writes: Default::default(),
            final_steps: HashSet::new(),
            records: Vec::new(),
            padded: HashSet::new(),
            lone_values: HashSet::new(),
            bound_at: None,
            policed: Vec::new(),
            qualifiers: HashSet::new(),
            names_made: 0,
            depth: 0,
            copied_nodes: 0,
            relations: 0,
        }
    }

    pub fn statement(
        mut self,
        query: &'a ast::Query,
        target: Option<&[kindred_catalog::Column]>,
    ) -> Result<BoundQuery> {
        let values = super::values::plain_values(query).map(|values| self.values_statement(values, target));
        let has_names = |bound: &BoundQuery| {
            bound.columns.iter().any(|&(_, of)| super::catalog_calls::kind_of_name(of).is_some())
        };
        let bound = match values.transpose()?.filter(|bound| !has_names(bound)) {
            Some(bound) => bound,
            None => {
                let rows = self.query(query)?;
                self.finish(rows, target)?
            }
        };
        if bound.columns.len() > COLUMNS_MAX {
            let message = format!("target lists can have at most {COLUMNS_MAX} entries");
            return Err(SqlError::new(SqlState::TOO_MANY_COLUMNS, message));
        }
        if let Some(position) = self.parameters.types.iter().position(Option::is_none) {
            let message = format!("could not determine data type of parameter ${}", position + 1);
            return Err(SqlError::new(SqlState::INDETERMINATE_DATATYPE, message));
        }
        Ok(bound)
    }

    /// Gives the outputs the very types that the client or the target table expects.
    pub fn finish(&mut self, rows: Rows, target: Option<&[kindred_catalog::Column]>) -> Result<BoundQuery> {
        check_width(rows.columns.len(), target)?;
        let (mut columns, mut outputs, mut used) = (Vec::new(), Vec::new(), HashSet::new());
        for (position, Named { name, value }) in rows.columns.into_iter().enumerate() {
            let (expr, sql_type) = match target {
                Some(target) => (self.assign(value, &target[position])?, target[position].sql_type),
                None if super::records::is_record(value.sql_type) => {
                    (self.record_text(value)?, SqlType::Text)
                }
                None => {
                    let sql_type = value.visible_type();
                    let converted = Typed::new(self.convert(value, sql_type)?, sql_type);
                    (self.names_for(converted)?.expr, sql_type)
                }
            };
            outputs.push(match &expr {
                Expr::Column(column) if used.insert(column.clone()) => expr,
                _ => plans::named(expr, &self.fresh(&name)),
            });
            columns.push((name, sql_type));
        }
        Ok(BoundQuery { plan: plans::project(rows.plan, outputs)?, columns, rows: None })
    }

    /// Swaps the names made and the limits used up, to and from the binder of a view.
    pub fn trade_counts(&mut self, other: &mut Binder<'_>) {
        swap(&mut self.float_sums, &mut other.float_sums);
        swap(&mut self.records, &mut other.records);
        swap(&mut self.policed, &mut other.policed);
        swap(&mut self.qualifiers, &mut other.qualifiers);
        swap(&mut self.names_made, &mut other.names_made);
        swap(&mut self.depth, &mut other.depth);
        swap(&mut self.copied_nodes, &mut other.copied_nodes);
        swap(&mut self.relations, &mut other.relations);
    }

    /// A column name that nothing else in the statement has.
    pub fn fresh(&mut self, hint: &str) -> Column {
        self.names_made += 1;
        Column::new_unqualified(format!("{hint}#{}", self.names_made))
    }

    /// A table qualifier that nothing else in the statement has.
    pub fn fresh_qualifier(&mut self, hint: &str) -> String {
        let mut qualifier = hint.to_owned();
        while !self.qualifiers.insert(qualifier.clone()) {
            qualifier = self.fresh(hint).name;
        }
        qualifier
    }

    pub fn level(&mut self) -> &mut Level<'a> {
        self.levels.last_mut().expect("expressions are bound inside a level")
    }

    /// Runs `bind` in a new query level.
    pub fn in_level<T>(
        &mut self,
        names: Names,
        clause: Clause,
        bind: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<(T, Names)> {
        self.levels.push(Level {
            names,
            clause,
            aggregates: Vec::new(),
            windows: Vec::new(),
            repeats: Vec::new(),
            groupings: Vec::new(),
            subqueries: Vec::new(),
            scalars: Vec::new(),
            sets: Vec::new(),
            input_order: Vec::new(),
            named_windows: Vec::new(),
        });
        let bound = bind(self)?;
        Ok((bound, self.levels.pop().map(|level| level.names).unwrap_or_default()))
    }

    pub fn in_clause<T>(&mut self, clause: Clause, bind: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outer = std::mem::replace(&mut self.level().clause, clause);
        let bound = bind(self)?;
        self.level().clause = outer;
        Ok(bound)
    }

    pub fn nested<T>(&mut self, bind: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.depth += 1;
        let bound = if self.depth > DEPTH_MAX { Err(too_complex()) } else { bind(self) };
        self.depth -= 1;
        bound
    }

    /// Repeats an expression. Nested repeats double in size, so they are counted.
    pub fn copy(&mut self, value: &Typed) -> Result<Typed> {
        self.count_copy(&value.expr)?;
        Ok(value.clone())
    }

    /// Repeats a plan.
    pub fn copy_plan(&mut self, plan: &LogicalPlan) -> Result<LogicalPlan> {
        self.count_plan_copy(plan)?;
        Ok(plan.clone())
    }

    pub fn count_plan_copy(&mut self, plan: &LogicalPlan) -> Result<()> {
        plan.expressions().iter().try_for_each(|expr| self.count_copy(expr))?;
        match plans::parts(plan).as_slice() {
            [] if let Some(source) = super::shared::source_of(plan) => self.count_plan_copy(source),
            [] => self.count_relation(),
            inputs => inputs.iter().try_for_each(|input| self.count_plan_copy(input)),
        }
    }

    fn count_copy(&mut self, expr: &Expr) -> Result<()> {
        let count = |_: &Expr| {
            self.copied_nodes += 1;
            Ok(TreeNodeRecursion::Continue)
        };
        plans::built(expr.apply(count))?;
        if self.copied_nodes > COPIED_NODES_MAX { Err(too_complex()) } else { Ok(()) }
    }

    pub fn count_relation(&mut self) -> Result<()> {
        self.relations += 1;
        if self.relations > RELATIONS_MAX { Err(too_complex()) } else { Ok(()) }
    }
}

pub(super) fn check_width(width: usize, target: Option<&[kindred_catalog::Column]>) -> Result<()> {
    if target.is_some_and(|target| width > target.len()) {
        return Err(super::parse::syntax_error("INSERT has more expressions than target columns"));
    }
    Ok(())
}
