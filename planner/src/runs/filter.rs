//! Keeps the rows that meet a condition. Terms that read only the key are tested once for each key.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{DataType, Schema};
use async_trait::async_trait;
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::Operator as Op;
use datafusion::physical_expr::expressions::{
    BinaryExpr, Column, InListExpr, IsNotNullExpr, IsNullExpr, Literal,
};
use datafusion::physical_expr::split_conjunction;

use super::formula::{Formula, truth};
use super::hash_table::Codes;
use super::pattern::Pattern;
use super::piece::{Columns, Piece, Runs};
use super::{Operator, Request};
use crate::explain::sql;
use crate::expressions::columns_read;
use crate::leaf::Expr;

/// The `dropping_share` of a test of narrow numbers.
const QUICK_SHARE: f64 = 0.03;

#[derive(Debug)]
pub struct Filter {
    input: Arc<dyn Operator>,
    condition: Expr,
    terms: Vec<Term>,
}

#[derive(Debug)]
struct Term {
    formula: Formula,
    /// If there is one, the formula gives the text to match it with.
    pattern: Option<Pattern>,
    /// Whether it may run on values that no surviving row has: it cannot fail or vary.
    is_harmless: bool,
    /// It is worth dropping rows before this test if at most this share of them is left.
    dropping_share: f64,
}

impl Term {
    fn new(expr: &Expr, schema: &Schema) -> Result<Self> {
        // A subquery that has become a join leaves such a test behind.
        if let Some(test) = expr.downcast_ref::<BinaryExpr>()
            && (*test.op() == Op::Eq && test.left().is::<Column>() && test.left().eq(test.right()))
        {
            return Self::new(&(Arc::new(IsNotNullExpr::new(test.left().clone())) as Expr), schema);
        }
        let is_text = |text: &Expr| text.data_type(schema).is_ok_and(|own| own == DataType::Utf8);
        let (pattern, tested) = Pattern::of(expr).filter(|(_, text)| is_text(text)).unzip();
        let tested = tested.unwrap_or(expr);
        let is_harmless = !tested.exists(|expr| Ok(!is_plain_test(expr)))?;
        let width = |column: usize| schema.field(column).data_type().primitive_width();
        let widest =
            columns_read([expr]).into_iter().try_fold(0, |widest, column| Some(width(column)?.max(widest)));
        let dropping_share = match widest {
            _ if !is_harmless => 1.0,
            _ if expr.exists(|expr| Ok(expr.is::<InListExpr>()))? => 0.6,
            None => 0.3,
            Some(..=8) => QUICK_SHARE,
            Some(_) => 0.2,
        };
        Ok(Self { formula: Formula::new(tested, schema)?, pattern, is_harmless, dropping_share })
    }

    fn passed(&self, values: &ArrayRef) -> BooleanBuffer {
        self.pattern.as_ref().map_or_else(|| truth(values), |pattern| pattern.test(values.as_string()))
    }

    fn wants_dropped(&self, passed: &BooleanBuffer) -> bool {
        passed.count_set_bits() as f64 <= self.dropping_share * passed.len() as f64
    }
}

impl Filter {
    pub fn new(input: Arc<dyn Operator>, condition: &Expr, schema: &Schema) -> Result<Self> {
        let terms = split_conjunction(condition).into_iter().map(|term| Term::new(term, schema));
        let mut terms = terms.collect::<Result<Vec<_>>>()?;
        // The cheap tests come first. Those that can fail keep their order, after all others.
        terms.sort_by(|a, b| a.dropping_share.total_cmp(&b.dropping_share));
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
            if let Some(mask) = passed.take_if(|passed| term.wants_dropped(passed)) {
                piece = piece.retain_rows(&mask);
            }
            let mask = term.passed(&term.formula.array_on_rows(&piece, per_key)?);
            passed = Some(passed.map_or(mask.clone(), |passed| &passed & &mask));
        }
        drop_unwanted(&mut piece.columns, wanted);
        Ok(match passed {
            Some(mask) => piece.retain_rows(&mask),
            None => piece,
        })
    }
}

#[async_trait]
impl Operator for Filter {
    async fn read(self: Arc<Self>, request: Request<'_>) -> Result<Runs> {
        let mut columns = request.columns.to_vec();
        self.terms.iter().for_each(|term| term.formula.mark_inputs(&mut columns));
        let mut runs = self.input.clone().read(Request { columns: &columns, ..request }).await?;

        let (mut row_terms, mut passed) = (Vec::new(), None::<BooleanBuffer>);
        for (number, term) in self.terms.iter().enumerate() {
            if runs.pieces.is_none() || term.is_harmless && term.formula.reads_only(&runs.per_key) {
                if let Some(mask) = passed.take_if(|_| !term.is_harmless) {
                    runs = runs.retain_keys(&mask)?;
                }
                let mask = term.passed(&term.formula.on_keys(&runs.per_key, runs.key_count)?);
                passed = Some(passed.map_or(mask.clone(), |passed| &passed & &mask));
            } else {
                row_terms.push(number);
            }
        }
        if row_terms.is_empty() {
            drop_unwanted(&mut runs.per_key, request.columns);
        }
        if let Some(mask) = passed {
            runs = runs.retain_keys(&mask)?;
        }
        if let Some(pieces) = runs.pieces.take() {
            let (per_key, wanted) = (runs.per_key.clone(), request.columns.to_vec());
            let is_slow = row_terms.iter().any(|&term| self.terms[term].dropping_share > QUICK_SHARE);
            let sieve = request.sieve.filter(|_| is_slow).map(|(column, table)| (column, table.clone()));
            runs.pieces = Some(Box::new(pieces.map(move |piece| {
                let mut piece = piece?;
                if let Some((column, table)) = &sieve {
                    let wanted = table.candidates(&Codes::of(&[piece.column(*column, &per_key)?])?);
                    piece = piece.retain_rows(&wanted);
                }
                self.test_rows(piece, &row_terms, &per_key, &wanted)
            })));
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

fn drop_unwanted<T>(columns: &mut [Option<T>], wanted: &[bool]) {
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
