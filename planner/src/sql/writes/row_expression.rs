//! Expressions over single rows, such as defaults and checks, which run without a plan.

use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, TimestampMicrosecondArray};
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::{Column as PlanColumn, DFSchema};
use datafusion::execution::TaskContext;
use datafusion::execution::context::ExecutionProps;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::physical_expr::{PhysicalExpr, create_physical_expr};
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion_proto::bytes::{physical_plan_from_bytes, physical_plan_to_bytes};
use kindred_catalog::{Column, Result, SqlError, SqlType, StoredSql, Table};
use kindred_storage::Chunk;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use crate::semantics::guards::guarded;
use crate::sql::binder::{Binder, Clause, Origin, Typed};
use crate::sql::names::{Named, Names, Relation};
use crate::sql::session_calls::calls_session;
use crate::sql::{Parameters, Remembered, Scope, parse_each, parse_error, plans};

/// What an expression's value is for.
#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    /// A Boolean, for the construct of this name.
    Condition(&'static str),
    /// To be stored in this column.
    Assignment(&'a Column),
}

#[derive(Clone, Debug)]
pub struct RowExpression {
    expr: Arc<dyn PhysicalExpr>,
    /// Of what it reads, which `inputs` says where to find.
    schema: SchemaRef,
    inputs: Vec<Input>,
    is_reusable: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum Input {
    Column(usize),
    Parameter(usize),
    Now,
}

/// The columns that stand in for values which other statements fold into constants.
pub(in crate::sql) struct LateValues {
    pub parameters: Vec<Typed>,
    pub now: Typed,
}

impl RowExpression {
    /// Compiles `expr` against the columns of `table`, which it may qualify by `alias`.
    pub fn new(
        scope: &Scope,
        (table, alias): (&Table, &str),
        expr: &ast::Expr,
        parameter_types: &[SqlType],
        purpose: Purpose,
    ) -> Result<Self> {
        let columns = table.visible_columns().iter().enumerate();
        let columns = columns.map(|(at, column)| (column.name.as_str(), at, column.sql_type));
        Self::bind(scope, alias, columns.collect(), expr, parameter_types, purpose)
    }

    /// Compiles a default or a check of `table`.
    pub fn stored(scope: &Scope, table: &Table, sql: &StoredSql, purpose: Purpose) -> Result<Self> {
        let columns = sql.columns.iter().filter_map(|(name, id)| {
            table.position_of(*id).map(|at| (name.as_str(), at, table.columns[at].sql_type))
        });
        let relations = Remembered { base: scope.relations, sql };
        let scope = &Scope { relations: &relations, zone: scope.zone.clone(), ..*scope };
        Self::bind(scope, &table.name, columns.collect(), &parse_expression(&sql.text)?, &[], purpose)
    }

    /// Gives `$1` as it is stored in `column`.
    pub fn assigned(scope: &Scope, from: SqlType, column: &Column) -> Result<Self> {
        Self::bind(scope, "", Vec::new(), &parse_expression("$1")?, &[from], Purpose::Assignment(column))
    }

    /// Gives `$1` as a value of `column`, or NULL if none equals it.
    pub fn equal_value(scope: &Scope, from: SqlType, column: &Column) -> Result<Self> {
        let cast = format!("CAST($1 AS {})", column.sql_type);
        let expr = parse_expression(&format!("CASE WHEN {cast} = $1 THEN {cast} END"))?;
        Self::bind(scope, "", Vec::new(), &expr, &[from], Purpose::Assignment(column))
    }

    fn bind(
        scope: &Scope,
        alias: &str,
        columns: Vec<(&str, usize, SqlType)>,
        expr: &ast::Expr,
        parameter_types: &[SqlType],
        purpose: Purpose,
    ) -> Result<Self> {
        let (mut inputs, mut fields) = (Vec::new(), Vec::new());
        let mut input = |input: Input, sql_type: SqlType| {
            let name = format!("input{}", inputs.len());
            inputs.push(input);
            fields.push(sql_type.field(&name, true));
            Typed { expr: PlanColumn::new_unqualified(name).into(), sql_type, origin: Origin::Declared }
        };
        let columns: Vec<_> = columns
            .into_iter()
            .map(|(name, at, of)| Named { name: name.to_owned(), value: input(Input::Column(at), of) })
            .collect();
        let parameters = parameter_types.iter().enumerate().map(|(at, &of)| input(Input::Parameter(at), of));
        let late =
            LateValues { parameters: parameters.collect(), now: input(Input::Now, SqlType::TimestampTz) };

        let schema = Arc::new(plans::built(DFSchema::try_from(Schema::new(fields)))?);
        let relation = Relation {
            alias: alias.to_owned(),
            columns: columns.clone(),
            primary_key: None,
            system_name: None,
        };
        let names = Names { relations: vec![relation], columns, schema: schema.clone() };
        let mut no_others = Parameters { types: Vec::new(), values: Some(Vec::new()) };
        let mut binder = Binder::new(scope, &mut no_others);
        binder.writes.late_values = Some(late);
        let (expr, _) = binder.in_level(names, Clause::Other("this expression"), |binder| {
            let value = binder.expression(expr)?;
            if !binder.level().subqueries.is_empty() {
                return Err(SqlError::unsupported("a subquery in this expression"));
            }
            match purpose {
                Purpose::Condition(construct) => binder.require(value, SqlType::Boolean, construct),
                Purpose::Assignment(column) => binder.assign(value, column),
            }
        })?;
        Self::compile(expr, &schema, |position| inputs[position])
    }

    /// `input_at` says where to find each column of `schema`.
    pub(super) fn compile(expr: Expr, schema: &DFSchema, input_at: impl Fn(usize) -> Input) -> Result<Self> {
        let positions = expr.column_refs().into_iter().map(|column| schema.index_of_column(column));
        let positions: Vec<_> = plans::built(positions.collect())?;
        let fields = positions.iter().map(|&at| schema.qualified_field(at));
        let fields = fields.map(|(qualifier, field)| (qualifier.cloned(), field.clone())).collect();
        let schema = plans::built(DFSchema::new_with_metadata(fields, Default::default()))?;
        let is_reusable = !calls_session(&expr) && !crate::sql::catalog_calls::calls_catalog(&expr);
        let expr = plans::built(guarded(expr.unalias(), false))?;
        let expr =
            create_physical_expr(&expr, &schema, &ExecutionProps::new(), &PhysicalPlanningContext::default());
        let inputs = positions.into_iter().map(input_at).collect();
        Ok(Self { expr: plans::built(expr)?, schema: schema.inner().clone(), inputs, is_reusable })
    }

    /// Whether it serves the session's later statements too, while the catalog and the settings last.
    pub fn is_reusable(&self) -> bool {
        self.is_reusable
    }

    /// One value for each of `rows`, which need have only the columns that the expression reads. Each
    /// of `parameters` is as long. `now` is when the transaction began.
    pub fn evaluate(&self, rows: &Chunk, parameters: &[ArrayRef], now: i64) -> Result<ArrayRef> {
        let column = |input: &Input| match *input {
            Input::Column(at) => rows.columns[at].clone(),
            Input::Parameter(at) => parameters[at].clone(),
            Input::Now => Arc::new(TimestampMicrosecondArray::from_value(now, rows.rows).with_timezone_utc()),
        };
        let (columns, count) = (self.inputs.iter().map(column).collect(), Some(rows.rows));
        let options = RecordBatchOptions::new().with_row_count(count);
        let batch = RecordBatch::try_new_with_options(self.schema.clone(), columns, &options)?;
        plans::built(self.expr.evaluate(&batch).and_then(|value| value.into_array(rows.rows)))
    }
}

/// A reusable expression can travel to another member. It goes as a projection, which carries its schema.
impl Serialize for RowExpression {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let input = Arc::new(EmptyExec::new(self.schema.clone()));
        let plan = ProjectionExec::try_new([(self.expr.clone(), String::new())], input);
        let bytes =
            plan.and_then(|plan| physical_plan_to_bytes(Arc::new(plan))).map_err(ser::Error::custom)?;
        (&bytes[..], &self.inputs).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for RowExpression {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        static FUNCTIONS: LazyLock<Arc<TaskContext>> =
            LazyLock::new(|| crate::semantics::session(Default::default()).build().task_ctx());
        let (bytes, inputs): (Vec<u8>, _) = Deserialize::deserialize(deserializer)?;
        let plan = physical_plan_from_bytes(&bytes, &FUNCTIONS).map_err(de::Error::custom)?;
        let plan =
            plan.downcast_ref::<ProjectionExec>().ok_or_else(|| de::Error::custom("not a projection"))?;
        Ok(Self {
            expr: plan.expr()[0].expr.clone(),
            schema: plan.input().schema(),
            inputs,
            is_reusable: true,
        })
    }
}

pub(in crate::sql) fn parse_expression(text: &str) -> Result<ast::Expr> {
    let parsed = parse_each(text, |parser: &mut Parser| parser.parse_expr().map_err(parse_error))?.pop();
    parsed.ok_or_else(|| SqlError::internal("a stored expression is empty"))
}
