//! An expression that is ready to run on pieces, and reads only the columns that it names.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::expressions::Column;

use super::piece::{Columns, Piece};
use crate::expressions::renumbered;
pub use crate::expressions::truth;
use crate::leaf::Expr;

#[derive(Debug)]
pub struct Formula {
    /// Numbers its columns by their place in `inputs`.
    expr: Expr,
    inputs: Vec<usize>,
    schema: SchemaRef,
}

impl Formula {
    pub fn new(expr: &Expr, schema: &Schema) -> Result<Self> {
        let mut inputs: Vec<usize> = Vec::new();
        let expr = renumbered(expr, |column| {
            inputs.iter().position(|&input| input == column).unwrap_or_else(|| {
                inputs.push(column);
                inputs.len() - 1
            })
        })?;
        let fields = inputs.iter().map(|&input| schema.field(input).clone().with_nullable(true));
        let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        Ok(Self { expr, inputs, schema })
    }

    /// The input column, if the expression is nothing more.
    pub fn as_column(&self) -> Option<usize> {
        self.expr.is::<Column>().then(|| self.inputs[0])
    }

    pub fn mark_inputs(&self, wanted: &mut [bool]) {
        self.inputs.iter().for_each(|&input| wanted[input] = true);
    }

    pub fn reads_only(&self, per_key: &Columns) -> bool {
        self.inputs.iter().all(|&input| per_key[input].is_some())
    }

    /// One value for each row of the piece, or one for all.
    pub fn on_rows(&self, piece: &Piece, per_key: &Columns) -> Result<ColumnarValue> {
        self.evaluate(piece.rows(), |input| piece.column(input, per_key))
    }

    pub fn array_on_rows(&self, piece: &Piece, per_key: &Columns) -> Result<ArrayRef> {
        self.on_rows(piece, per_key)?.into_array(piece.rows())
    }

    /// One value for each key.
    pub fn on_keys(&self, per_key: &Columns, key_count: usize) -> Result<ArrayRef> {
        let column = |input: usize| {
            per_key[input]
                .clone()
                .ok_or_else(|| internal_datafusion_err!("column {input} varies within a key"))
        };
        self.evaluate(key_count, column)?.into_array(key_count)
    }

    fn evaluate(&self, rows: usize, column: impl Fn(usize) -> Result<ArrayRef>) -> Result<ColumnarValue> {
        if let Some(input) = self.as_column() {
            return column(input).map(ColumnarValue::Array);
        }
        if rows == 0 {
            // A constant such as 1 / 0 must not fail where there is no row.
            return Ok(ColumnarValue::Array(arrow::array::new_empty_array(
                &self.expr.data_type(&self.schema)?,
            )));
        }
        let columns = self.inputs.iter().map(|&input| column(input)).collect::<Result<_>>()?;
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        self.expr.evaluate(&RecordBatch::try_new_with_options(self.schema.clone(), columns, &options)?)
    }
}
