//! An expression much as the user wrote it, without the steps and names that binding added.

use std::sync::Arc;

use datafusion::common::ScalarValue;
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::{BinaryExpr, CastExpr, Column, Literal};
use datafusion::physical_expr_common::physical_expr::fmt_sql;
use kindred_catalog::SqlType;
use kindred_catalog::codec::{ColumnWriter, Zone};

use crate::leaf::Expr;
use crate::semantics::arithmetic::Arithmetic;
use crate::semantics::comparison::KEY;

pub fn sql(expr: &Expr) -> String {
    text(expr, false)
}

/// An operand that is itself an operation gets brackets.
fn text(expr: &Expr, is_operand: bool) -> String {
    let infix = |left: &Expr, symbol: &str, right: &Expr| {
        let text = format!("{} {symbol} {}", text(left, true), text(right, true));
        if is_operand { format!("({text})") } else { text }
    };
    if let Some(column) = expr.downcast_ref::<Column>() {
        let unnumbered = column.name().rsplit_once('#').filter(|(_, number)| number.parse::<usize>().is_ok());
        return unnumbered.map_or(column.name(), |(name, _)| name).to_owned();
    }
    if let Some(constant) = expr.downcast_ref::<Literal>() {
        return literal(constant.value()).unwrap_or_else(|| "NULL".to_owned());
    }
    if let Some(widening) = expr.downcast_ref::<CastExpr>() {
        return text(widening.expr(), is_operand);
    }
    if let Some(binary) = expr.downcast_ref::<BinaryExpr>() {
        return infix(binary.left(), &binary.op().to_string(), binary.right());
    }
    if let Some(call) = expr.downcast_ref::<ScalarFunctionExpr>() {
        let operator = Arithmetic::ALL.into_iter().find(|op| op.name() == call.name());
        return match (operator.map_or(call.name(), |op| op.symbol()), call.args()) {
            (KEY, [value]) => text(value, is_operand),
            ("cast" | "recast", [value, ..]) if let Some(to) = SqlType::from_arrow(call.return_type()) => {
                format!("{}::{to}", text(value, true))
            }
            (symbol, [left, right]) if !symbol.starts_with(char::is_alphabetic) => infix(left, symbol, right),
            (name, arguments) => {
                format!("{name}({})", arguments.iter().map(sql).collect::<Vec<_>>().join(", "))
            }
        };
    }
    // DataFusion spells the rest, around operands that are already spelt.
    let operands =
        expr.children().into_iter().map(|child| Arc::new(Column::new(&text(child, true), 0)) as Expr);
    let spelt = expr.clone().with_new_children(operands.collect());
    fmt_sql(spelt.as_ref().unwrap_or(expr).as_ref()).to_string()
}

fn literal(value: &ScalarValue) -> Option<String> {
    let writer =
        ColumnWriter::new(&value.to_array().ok()?, Zone::UTC).ok().filter(|writer| !writer.is_null(0))?;
    let mut bytes = Vec::new();
    writer.write_text(0, &mut bytes);
    let text = String::from_utf8_lossy(&bytes);
    Some(match value {
        ScalarValue::Boolean(Some(truth)) => truth.to_string(),
        _ if value.data_type().is_numeric() || matches!(value, ScalarValue::LargeBinary(_)) => {
            text.into_owned()
        }
        _ => format!("'{}'", text.replace('\'', "''")),
    })
}
