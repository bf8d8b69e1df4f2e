//! Keeps the rows that meet a condition. Terms that read only the key are tested once for each key.

use std::sync::Arc;

use arrow::datatypes::Schema;
use async_trait::async_trait;
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::Operator as Op;
use datafusion::physical_expr::expressions::{
    BinaryExpr, Column, InListExpr, IsNotNullExpr, IsNullExpr, Literal,
};
use datafusion::physical_expr::split_conjunction;

use super::formula::{Formula, truth};
use super::piece::{Columns, Piece, Runs};
use super::{Operator, Request};
use crate::explain::sql;
use crate::leaf::Expr;

#[derive(Debug)]
pub struct Filter {
    input: Arc<dyn Operator>,
    condition: Expr,
    terms: Vec<Term>,
}

#[derive(Debug)]
struct Term {
    formula: Formula,
    /// Whether it may run on values that no surviving row has: it cannot fail or vary.
    is_harmless: bool,
}

impl Filter {
    pub fn new(input: Arc<dyn Operator>, condition: &Expr, schema: &Schema) -> Result<Self> {
        let term = |expr: &Expr| {
            let is_harmless = !expr.exists(|expr| Ok(!is_plain_test(expr)))?;
            Ok(Term { formula: Formula::new(expr, schema)?, is_harmless })
        };
        let terms = split_conjunction(condition).into_iter().map(term).collect::<Result<_>>()?;
        Ok(Self { input, condition: condition.clone(), terms })
    }

    /// Tests `terms` in order. One that can fail sees only the rows that passed those before it.
    fn test_rows(
        &self,
        mut piece: Piece,
        terms: &[usize],
        per_key: &Columns,
        wanted: &[bool],
    ) -> Result<Piece> {
        let mut passed = None;
        for term in terms.iter().map(|&term| &self.terms[term]) {
            if let Some(mask) = passed.take_if(|_| !term.is_harmless) {
                piece = piece.retain_rows(&mask)?;
            }
            let mask = truth(&term.formula.array_on_rows(&piece, per_key)?);
            passed = Some(passed.map_or(mask.clone(), |passed| &passed & &mask));
        }
        drop_unwanted(&mut piece.columns, wanted);
        match passed {
            Some(mask) => piece.retain_rows(&mask),
            None => Ok(piece),
        }
    }
}

#[async_trait]
impl Operator for Filter {
    async fn read(self: Arc<Self>, request: Request<'_>) -> Result<Runs> {
        let mut columns = request.columns.to_vec();
        self.terms.iter().for_each(|term| term.formula.mark_inputs(&mut columns));
        let mut runs = self.input.clone().read(Request { columns: &columns, ..request }).await?;

        let mut row_terms = Vec::new();
        for (number, term) in self.terms.iter().enumerate() {
            if runs.pieces.is_none() || term.is_harmless && term.formula.reads_only(&runs.per_key) {
                let mask = truth(&term.formula.on_keys(&runs.per_key, runs.key_count)?);
                runs = runs.retain_keys(&mask)?;
            } else {
                row_terms.push(number);
            }
        }
        if let Some(pieces) = runs.pieces.take() {
            let (per_key, wanted) = (runs.per_key.clone(), request.columns.to_vec());
            runs.pieces = Some(Box::new(
                pieces.map(move |piece| self.test_rows(piece?, &row_terms, &per_key, &wanted)),
            ));
        }
        drop_unwanted(&mut runs.per_key, request.columns);
        Ok(runs)
    }

    fn inputs(&self) -> Vec<&Arc<dyn Operator>> {
        vec![&self.input]
    }

    fn describe(&self) -> Option<String> {
        Some(format!("Keep rows where {}", sql(&self.condition)))
    }
}

fn drop_unwanted(columns: &mut Columns, wanted: &[bool]) {
    columns.iter_mut().zip(wanted).filter(|(_, wanted)| !**wanted).for_each(|(column, _)| *column = None);
}

fn is_plain_test(expr: &Expr) -> bool {
    match expr.downcast_ref::<BinaryExpr>() {
        Some(binary) => {
            matches!(
                binary.op(),
                Op::Eq | Op::NotEq | Op::Lt | Op::LtEq | Op::Gt | Op::GtEq | Op::And | Op::Or
            )
        }
        None => {
            expr.is::<Column>()
                || expr.is::<Literal>()
                || expr.is::<InListExpr>()
                || expr.is::<IsNullExpr>()
                || expr.is::<IsNotNullExpr>()
        }
    }
}
