//! Small constructors for plan nodes and expressions. None of them coerces or renames anything.

use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::DataType;
use datafusion::catalog::TableProvider;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema, NullEquality, ScalarValue, TableReference, UnnestOptions};
use datafusion::datasource::{DefaultTableSource, provider_as_source};
use datafusion::error::DataFusionError;
use datafusion::execution::context::ExecutionProps;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::utils::{find_valid_equijoin_key_pair, split_conjunction_owned};
use datafusion::logical_expr::{
    Aggregate, BinaryExpr, Cast, ColumnarValue, EmptyRelation, Expr, ExprSchemable, Filter, Join,
    JoinConstraint, JoinType, Limit, LogicalPlan, LogicalPlanBuilder, Operator, Projection, Sort, SortExpr,
    Union, Volatility, Window, lit,
};
use datafusion::physical_expr::create_physical_expr;
use kindred_catalog::{Result, SqlType};

use crate::recursion::Recursion;
use crate::semantics::guards::balanced;
pub(super) use crate::semantics::row_counts::ROWS_MAX;
use crate::semantics::to_sql_error;

/// The optimizer strings a filter's conditions into a chain, so those past this many stay as one.
const CONDITIONS_MAX: usize = 24;

pub(super) fn built<T>(result: Result<T, DataFusionError>) -> Result<T> {
    result.map_err(to_sql_error)
}

pub(super) fn named(expr: Expr, column: &Column) -> Expr {
    match &expr {
        Expr::Column(same) if same == column => expr,
        _ => expr.alias_qualified(column.relation.clone(), &column.name),
    }
}

/// Arrow's own cast, for the conversions that can neither round nor fail.
pub(super) fn cast(expr: Expr, to: DataType) -> Expr {
    Expr::Cast(Cast::new(Box::new(expr), to))
}

pub(super) fn null(sql_type: SqlType) -> Expr {
    Expr::Literal(ScalarValue::try_from(sql_type.arrow()).unwrap_or(ScalarValue::Null), None)
}

/// Computes an expression whose operands are all constants. One that fails is left as it is, so
/// that it raises its error only if a row reaches it.
pub(super) fn fold(expr: Expr) -> Expr {
    let mut constant = !matches!(&expr, Expr::ScalarFunction(call) if call.func.signature().volatility == Volatility::Volatile);
    let _ = expr.apply_children(|child| {
        constant &= matches!(child, Expr::Literal(..));
        Ok(datafusion::common::tree_node::TreeNodeRecursion::Continue)
    });
    match constant.then(|| evaluate(&expr)) {
        Some(Ok(value)) => Expr::Literal(value, None),
        _ => expr,
    }
}

/// The value of an expression that reads no column.
pub(super) fn evaluate(expr: &Expr) -> Result<ScalarValue> {
    if let Expr::Literal(value, _) = expr {
        return Ok(value.clone());
    }
    let schema = DFSchema::empty();
    let physical =
        create_physical_expr(expr, &schema, &ExecutionProps::new(), &PhysicalPlanningContext::default());
    let options = RecordBatchOptions::new().with_row_count(Some(1));
    let row = RecordBatch::try_new_with_options(Arc::clone(schema.inner()), Vec::new(), &options)?;
    match built(built(physical)?.evaluate(&row))? {
        ColumnarValue::Scalar(value) => Ok(value),
        ColumnarValue::Array(array) => built(ScalarValue::try_from_array(&array, 0)),
    }
}

pub(super) fn contains(expr: &Expr, mut test: impl FnMut(&Expr) -> bool) -> bool {
    expr.exists(|node| Ok(test(node))).unwrap_or(false)
}

/// Whether its value is known only when the query runs.
pub(super) fn reads_columns(expr: &Expr) -> bool {
    contains(expr, |node| matches!(node, Expr::Column(_) | Expr::OuterReferenceColumn(..)))
        || super::session_calls::calls_session(expr)
}

/// Replaces the outermost nodes for which `replacement` has an answer.
pub(super) fn replace(expr: Expr, mut replacement: impl FnMut(&Expr) -> Option<Expr>) -> Result<Expr> {
    use datafusion::common::tree_node::TreeNodeRecursion::Jump;
    let replaced = expr.transform_down(|node| {
        Ok(replacement(&node).map_or_else(|| Transformed::no(node), |new| Transformed::new(new, true, Jump)))
    });
    Ok(built(replaced)?.data)
}

pub(super) fn columns_of(plan: &LogicalPlan) -> Vec<Expr> {
    plan.schema().columns().into_iter().map(Expr::Column).collect()
}

pub(super) fn one_row() -> LogicalPlan {
    LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: true, schema: Arc::new(DFSchema::empty()) })
}

pub(super) fn scan(qualifier: String, provider: Arc<dyn TableProvider>) -> Result<LogicalPlan> {
    let builder =
        LogicalPlanBuilder::scan(TableReference::bare(qualifier), provider_as_source(provider), None);
    built(builder.and_then(LogicalPlanBuilder::build))
}

/// What the plan scans, if it is a scan of a `T`.
pub(super) fn provider<T: TableProvider>(plan: &LogicalPlan) -> Option<&T> {
    let LogicalPlan::TableScan(scan) = plan else { return None };
    scan.source.downcast_ref::<DefaultTableSource>()?.table_provider.downcast_ref()
}

/// The plan's inputs, or the seed and step of the recursion that it scans.
pub(super) fn parts(plan: &LogicalPlan) -> Vec<&LogicalPlan> {
    provider::<Recursion>(plan)
        .map_or_else(|| plan.inputs(), |recursion| vec![&recursion.seed, &recursion.step])
}

pub(super) fn project(input: LogicalPlan, exprs: Vec<Expr>) -> Result<LogicalPlan> {
    built(Projection::try_new(exprs, Arc::new(input))).map(LogicalPlan::Projection)
}

pub(super) fn filter(input: LogicalPlan, conditions: Vec<Expr>) -> Result<LogicalPlan> {
    match all_of(conditions) {
        Some(predicate) => built(Filter::try_new(predicate, Arc::new(input))).map(LogicalPlan::Filter),
        None => Ok(input),
    }
}

fn all_of(mut conditions: Vec<Expr>) -> Option<Expr> {
    conditions.retain(|condition| *condition != lit(true));
    if conditions.len() > CONDITIONS_MAX {
        let rest = balanced(Operator::And, conditions.split_off(CONDITIONS_MAX));
        conditions.extend(rest.map(Expr::is_true));
    }
    balanced(Operator::And, conditions)
}

pub(super) fn aggregate(input: LogicalPlan, keys: Vec<Expr>, calls: Vec<Expr>) -> Result<LogicalPlan> {
    built(Aggregate::try_new(Arc::new(input), keys, calls)).map(LogicalPlan::Aggregate)
}

pub(super) fn window(input: LogicalPlan, calls: Vec<Expr>) -> Result<LogicalPlan> {
    built(Window::try_new(calls, Arc::new(input))).map(LogicalPlan::Window)
}

pub(super) fn sort(input: LogicalPlan, mut keys: Vec<SortExpr>) -> LogicalPlan {
    keys.retain(|key| key.expr.as_literal().is_none());
    if keys.is_empty() {
        input
    } else {
        LogicalPlan::Sort(Sort { expr: keys, input: Arc::new(input), fetch: None })
    }
}

/// The keys by which a plan has just sorted its rows.
pub(super) fn order_of(plan: &LogicalPlan) -> Vec<SortExpr> {
    match plan {
        LogicalPlan::Sort(sort) => sort.expr.clone(),
        LogicalPlan::Limit(limit) => order_of(&limit.input),
        _ => Vec::new(),
    }
}

pub(super) fn limit(input: LogicalPlan, skip: Option<i64>, fetch: Option<i64>) -> LogicalPlan {
    if skip.is_none() && fetch.is_none() {
        return input;
    }
    if fetch == Some(0) {
        return LogicalPlan::EmptyRelation(EmptyRelation {
            produce_one_row: false,
            schema: input.schema().clone(),
        });
    }
    // DataFusion keeps a subquery's sort only if a limit above it has an end.
    let fetch = fetch.or(matches!(input, LogicalPlan::Sort(_)).then_some(ROWS_MAX));
    let count = |rows: Option<i64>| rows.map(|rows| Box::new(lit(rows)));
    LogicalPlan::Limit(Limit { skip: count(skip), fetch: count(fetch), input: Arc::new(input) })
}

pub(super) fn union(mut inputs: Vec<LogicalPlan>) -> Result<LogicalPlan> {
    if inputs.len() == 1 {
        return Ok(inputs.remove(0));
    }
    built(Union::try_new_with_loose_types(inputs.into_iter().map(Arc::new).collect())).map(LogicalPlan::Union)
}

/// Joins on `conditions`, with the equalities between the two sides as keys.
pub(super) fn join(
    left: LogicalPlan,
    right: LogicalPlan,
    kind: JoinType,
    conditions: Vec<Expr>,
) -> Result<LogicalPlan> {
    let (mut keys, mut rest) = (Vec::new(), Vec::new());
    for condition in conditions.into_iter().flat_map(split_conjunction_owned) {
        let pair = match &condition {
            Expr::BinaryExpr(BinaryExpr { left: first, op: Operator::Eq, right: second })
                if !condition.is_volatile() =>
            {
                built(find_valid_equijoin_key_pair(first, second, left.schema(), right.schema()))?
            }
            _ => None,
        };
        match pair {
            Some(pair) if keys.contains(&pair) => {}
            Some(pair) => keys.push(pair),
            None => rest.push(condition),
        }
    }
    let (left, right, nulls) = (Arc::new(left), Arc::new(right), NullEquality::NullEqualsNothing);
    built(Join::try_new(left, right, keys, all_of(rest), kind, JoinConstraint::On, nulls, false))
        .map(LogicalPlan::Join)
}

/// Turns the items of list columns into rows, side by side.
pub(super) fn unnest(input: LogicalPlan, lists: Vec<Column>, options: UnnestOptions) -> Result<LogicalPlan> {
    built(
        LogicalPlanBuilder::from(input)
            .unnest_columns_with_options(lists, options)
            .and_then(LogicalPlanBuilder::build),
    )
}

fn any_expression(plan: &LogicalPlan, test: &impl Fn(&Expr) -> bool) -> bool {
    plan.expressions().iter().any(|expr| contains(expr, test))
        || parts(plan).iter().any(|input| any_expression(input, test))
}

/// Or the last round of an enclosing recursion, which changes as an outer query's values do.
pub(super) fn reads_outer_query(plan: &LogicalPlan) -> bool {
    any_expression(plan, &|node| matches!(node, Expr::OuterReferenceColumn(..)))
        || super::recursive::reads_round(plan, &|_| true)
}

pub(super) fn has_volatile(plan: &LogicalPlan) -> bool {
    any_expression(plan, &Expr::is_volatile_node)
}

/// Whether running the plan twice in one statement is sure to give the same rows. Not so if it is
/// volatile, or depends on the order in which rows arrive: on ties, or on how a float sum rounds.
pub(super) fn is_repeatable(plan: &LogicalPlan) -> bool {
    let is_float = |expr: &Expr| {
        plan.inputs().iter().any(|input| expr.get_type(input.schema()).is_ok_and(|own| own.is_floating()))
    };
    let varies = |node: &Expr| match node {
        Expr::AggregateFunction(call) => match call.func.name() {
            "sum" => call.params.args.iter().any(is_float),
            name => matches!(name, "any_value" | "array_agg" | "moments"),
        },
        Expr::WindowFunction(_) => true,
        _ => node.is_volatile_node(),
    };
    !matches!(plan, LogicalPlan::Limit(_))
        && !plan.expressions().iter().any(|expr| contains(expr, varies))
        && parts(plan).into_iter().all(is_repeatable)
}
