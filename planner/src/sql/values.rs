//! `VALUES` lists. One that reads no column is computed here, a column at a time, into one batch.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::Schema;
use datafusion::common::ScalarValue;
use datafusion::datasource::MemTable;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::sql::sqlparser::ast::{self, UnaryOperator, Value};
use kindred_catalog::codec::ColumnBuilder;
use kindred_catalog::{Column, Result, SqlType};

use super::binder::{Binder, Clause, Rows, Typed, check_width};
use super::coercion::{Category, category, is_integer};
use super::expressions::string_of;
use super::names::{Named, Names};
use super::parse::{syntax_error, syntax_error_near};
use super::writes::is_default;
use super::{BoundQuery, plans};

/// The list, if the query is nothing else.
pub(super) fn plain_values(query: &ast::Query) -> Option<&ast::Values> {
    let is_plain = query.with.is_none()
        && query.order_by.is_none()
        && query.limit_clause.is_none()
        && query.fetch.is_none()
        && query.locks.is_empty();
    match &*query.body {
        ast::SetExpr::Values(values) if is_plain => Some(values),
        ast::SetExpr::Query(inner) if is_plain => plain_values(inner),
        _ => None,
    }
}

fn width_of(values: &ast::Values) -> Result<usize> {
    let width = values.rows.first().map_or(0, |row| row.content.len());
    if width == 0 || values.explicit_row || values.value_keyword {
        return Err(syntax_error_near("VALUES"));
    }
    if values.rows.iter().any(|row| row.content.len() != width) {
        return Err(syntax_error("VALUES lists must all be the same length"));
    }
    Ok(width)
}

/// One column of a list, of one type.
enum Cells {
    Computed(ArrayRef),
    /// Some of these read a subquery or an outer query.
    Open(Vec<Expr>),
}

impl Cells {
    fn new(exprs: Vec<Expr>) -> Result<Self> {
        if exprs.iter().any(plans::reads_columns) {
            return Ok(Self::Open(exprs));
        }
        let values = exprs.iter().map(plans::evaluate).collect::<Result<Vec<_>>>()?;
        Ok(Self::Computed(plans::built(ScalarValue::iter_to_array(values))?))
    }

    fn get(&self, row: usize) -> Result<Expr> {
        match self {
            Self::Computed(array) => {
                Ok(Expr::Literal(plans::built(ScalarValue::try_from_array(array, row))?, None))
            }
            Self::Open(exprs) => Ok(exprs[row].clone()),
        }
    }
}

impl<'a> Binder<'a> {
    pub fn values(&mut self, values: &'a ast::Values) -> Result<Rows> {
        Ok(self.list(values, None)?.0)
    }

    pub fn values_statement(
        &mut self,
        values: &'a ast::Values,
        target: Option<&[Column]>,
    ) -> Result<BoundQuery> {
        let (rows, batch) = self.list(values, target)?;
        let bound = self.finish(rows, target)?;
        let is_final = |batch: &RecordBatch| {
            batch
                .columns()
                .iter()
                .zip(&bound.columns)
                .all(|(array, (_, sql_type))| *array.data_type() == sql_type.arrow())
        };
        Ok(BoundQuery { rows: batch.filter(is_final), ..bound })
    }

    fn list(
        &mut self,
        values: &'a ast::Values,
        target: Option<&[Column]>,
    ) -> Result<(Rows, Option<RecordBatch>)> {
        let width = width_of(values)?;
        check_width(width, target)?;
        let bind = |binder: &mut Self| {
            let (mut cells, mut columns) = (Vec::new(), Vec::new());
            for position in 0..width {
                let syntax = values.rows.iter().map(|row| &row.content[position]);
                let (column, unified) = match target {
                    Some(target) => binder.assigned_cells(syntax, &target[position])?,
                    None => {
                        let values = binder.expressions(syntax)?;
                        let (exprs, unified) = binder.unify("VALUES", values)?;
                        (Cells::new(exprs)?, unified)
                    }
                };
                let name = format!("column{}", position + 1);
                columns.push(Named { value: Typed { expr: binder.fresh(&name).into(), ..unified }, name });
                cells.push(column);
            }
            binder.list_plan(&cells, columns, values.rows.len())
        };
        Ok(self.in_level(Names::default(), Clause::Other("VALUES"), bind)?.0)
    }

    fn list_plan(
        &mut self,
        cells: &[Cells],
        mut columns: Vec<Named>,
        row_count: usize,
    ) -> Result<(Rows, Option<RecordBatch>)> {
        let names: Vec<_> =
            columns.iter().filter_map(|column| column.value.expr.try_as_col().cloned()).collect();
        let computed = cells.iter().map(|cells| match cells {
            Cells::Computed(array) => Some(Arc::clone(array)),
            Cells::Open(_) => None,
        });
        let Some(arrays) = computed.collect::<Option<Vec<_>>>() else {
            let listed = cells.iter().map(|cells| (0..row_count).map(|row| cells.get(row)).collect());
            if let Some(rows) = self.list_with_calls(listed.collect::<Result<_>>()?, &columns)? {
                return Ok((rows, None));
            }
            let row_plan = |row| -> Result<LogicalPlan> {
                self.count_relation()?;
                let exprs =
                    cells.iter().zip(&names).map(|(cells, name)| Ok(plans::named(cells.get(row)?, name)));
                let exprs = exprs.collect::<Result<Vec<_>>>()?;
                plans::project(self.attach_subqueries(plans::one_row(), &exprs)?, exprs)
            };
            let plan = plans::union((0..row_count).map(row_plan).collect::<Result<_>>()?)?;
            return Ok((Rows { plan, columns }, None));
        };
        let fields =
            columns.iter().zip(&names).map(|(column, name)| column.value.sql_type.field(&name.name, true));
        let batch = RecordBatch::try_new(Arc::new(Schema::new(fields.collect::<Vec<_>>())), arrays)?;
        let table = plans::built(MemTable::try_new(batch.schema(), vec![vec![batch.clone()]]))?;
        let plan = plans::scan(self.fresh_qualifier("values"), Arc::new(table))?;
        columns
            .iter_mut()
            .zip(plans::columns_of(&plan))
            .for_each(|(column, scanned)| column.value.expr = scanned);
        Ok((Rows { plan, columns }, Some(batch)))
    }

    fn assigned_cells(
        &mut self,
        syntax: impl ExactSizeIterator<Item = &'a ast::Expr> + Clone,
        column: &Column,
    ) -> Result<(Cells, Typed)> {
        let assigned = Typed::new(plans::null(column.sql_type), column.sql_type);
        let mut builder =
            ColumnBuilder::new(column.sql_type, self.scope.zone.clone(), syntax.len()).at(self.scope.now);
        let mut is_plain = true;
        for cell in syntax.clone() {
            is_plain = is_plain && push_plain(&mut builder, cell, column.sql_type)?;
        }
        if is_plain {
            return Ok((Cells::Computed(builder.finish()), assigned));
        }
        let assign = |cell| {
            // No column has a default but NULL.
            let value = if is_default(cell) { Typed::unknown(None) } else { self.expression(cell)? };
            self.assign(value, column)
        };
        Ok((Cells::new(syntax.map(assign).collect::<Result<_>>()?)?, assigned))
    }
}

/// Pushes a literal that the column's input function reads just as a cast would. Declines any other.
fn push_plain(builder: &mut ColumnBuilder, cell: &ast::Expr, to: SqlType) -> Result<bool> {
    let (value, is_negated) = match cell {
        ast::Expr::Value(value) => (&value.value, false),
        ast::Expr::UnaryOp { op: UnaryOperator::Minus, expr } if let ast::Expr::Value(value) = &**expr => {
            (&value.value, true)
        }
        _ => return Ok(false),
    };
    let reads_as_number = |digits: &str| {
        let is_whole = digits.bytes().all(|digit| digit.is_ascii_digit());
        category(to) == Category::Number && (is_whole || !is_integer(to)) && !digits.contains('_')
    };
    match (value, is_negated) {
        (Value::Number(digits, _), false) if reads_as_number(digits) => builder.push_text(digits)?,
        // A literal has no negative zero, but a float's input function does.
        (Value::Number(digits, _), true) if reads_as_number(digits) && digits.parse() != Ok(0.0) => {
            builder.push_text(&format!("-{digits}"))?
        }
        (Value::Null, false) => builder.push_null(),
        (Value::Boolean(value), false) if to == SqlType::Boolean => {
            builder.push_text(if *value { "t" } else { "f" })?
        }
        (_, false) if let Some(text) = string_of(value) => builder.push_text(text)?,
        _ => return Ok(false),
    }
    Ok(true)
}
