//! Arrays in the binder: constructors, subscripts, `ANY` and `ALL`, and the functions that take any array.

use arrow::array::Array;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, Operator, lit};
use datafusion::sql::sqlparser::ast::{self, Subscript};
use kindred_catalog::codec::array::too_many_dimensions;
use kindred_catalog::{Result, SqlError, SqlState, SqlType};

use super::binder::{Binder, Typed};
use super::calls::{no_function, wrong_object};
use super::coercion::{Category, Context, can_cast, category, is_integer, narrow, wider};
use super::expressions::{choose, without_brackets};
use super::operators::{boolean, comparison_named, no_operator, not_if, operand_type};
use super::parse::syntax_error_near;
use super::plans::{self, fold};
use crate::semantics::function::call;

const TEXTS: SqlType = SqlType::Text.array();

pub(super) fn array_of(item: SqlType) -> Result<SqlType> {
    match item {
        _ if item.element().is_some() => Err(too_many_dimensions()),
        _ if item.can_be_item() => Ok(item.array()),
        _ => Err(SqlError::new(
            SqlState::UNDEFINED_OBJECT,
            format!("could not find array type for data type {item}"),
        )),
    }
}

/// The type in which an array holds its items.
pub(super) fn item_type(array: SqlType) -> Option<SqlType> {
    array.element().map(|item| if let SqlType::Numeric(_) = item { item.base() } else { item })
}

/// The items of an array that is a constant, and not NULL.
pub(super) fn constant_items(array: &Typed) -> Option<Result<Vec<Typed>>> {
    let (ScalarValue::List(list), held) = (array.constant()?, item_type(array.sql_type)?) else {
        return None;
    };
    let items = list.is_valid(0).then(|| list.value(0))?;
    let item = |at| Ok(narrow(Typed::literal(plans::built(ScalarValue::try_from_array(&items, at))?, held)));
    Some((0..items.len()).map(item).collect())
}

fn first_subscript(array: SqlType) -> Expr {
    lit(i32::from(array.is_array()))
}

fn integer(expr: Expr) -> Typed {
    Typed::new(expr, SqlType::Integer)
}

fn is_array(value: &Typed) -> bool {
    value.sql_type.element().is_some()
}

impl<'a> Binder<'a> {
    /// `ARRAY[...]`. Under a cast to an array type, each item is cast by itself.
    pub fn array(&mut self, syntax: &'a ast::Array, wanted: Option<SqlType>) -> Result<Typed> {
        if syntax.elem.iter().any(|item| matches!(item, ast::Expr::Array(_))) {
            return Err(too_many_dimensions());
        }
        if !syntax.named {
            return Err(syntax_error_near("["));
        }
        let mut items = self.expressions(&syntax.elem)?;
        match wanted.filter(|wanted| wanted.is_array()).and_then(SqlType::element) {
            Some(_) if items.iter().any(is_array) => return Err(too_many_dimensions()),
            Some(item) if items.is_empty() => {
                return self.cast(Typed::unknown(Some("{}".into())), item.array(), Context::Explicit);
            }
            Some(item) => {
                items = items
                    .into_iter()
                    .map(|value| self.cast(value, item, Context::Explicit))
                    .collect::<Result<_>>()?
            }
            None if items.is_empty() => {
                return Err(SqlError::new(
                    SqlState::INDETERMINATE_DATATYPE,
                    "cannot determine type of empty array",
                )
                .hint("Cast it to the type that you want, as in ARRAY[]::integer[]."));
            }
            None => {}
        }
        self.array_from(items)
    }

    /// An array of one or more values.
    pub fn array_from(&mut self, items: Vec<Typed>) -> Result<Typed> {
        let (exprs, unified) = self.unify("ARRAY", items)?;
        let sql_type = array_of(unified.visible_type())?;
        let held = |expr| self.convert(Typed::new(expr, unified.sql_type), unified.sql_type.base());
        let exprs = exprs.into_iter().map(held).collect::<Result<_>>()?;
        Ok(Typed { expr: fold(call("array", exprs)), sql_type, origin: unified.origin })
    }

    pub fn subscripted(&mut self, value: Typed, subscript: &'a Subscript) -> Result<Typed> {
        let mismatch = |message: String| SqlError::new(SqlState::DATATYPE_MISMATCH, message);
        if value.sql_type == SqlType::Jsonb {
            let Subscript::Index { index } = subscript else {
                return Err(mismatch("jsonb subscript does not support slices".into()));
            };
            let step = self.expression(index)?;
            if !is_integer(step.sql_type) && category(step.sql_type) != Category::Text {
                return Err(mismatch(format!("subscript type {} is not supported", step.type_name())));
            }
            let step = self.cast(step, SqlType::Text, Context::Explicit)?;
            let path = self.array_from(vec![step])?;
            return self.operator("#>", vec![value, path]);
        }
        let Some(item) = item_type(value.sql_type) else {
            return Err(mismatch(format!("cannot subscript type {}", value.type_name())));
        };
        let mut bound = |syntax: Option<&'a ast::Expr>, otherwise: i32| match syntax {
            Some(syntax) => {
                self.expression(syntax).and_then(|at| self.require(at, SqlType::Integer, "a subscript"))
            }
            None => Ok(lit(otherwise)),
        };
        let first = first_subscript(value.sql_type);
        Ok(match subscript {
            Subscript::Index { index } => {
                let expr = fold(call("array_item", vec![value.expr, bound(Some(index), 0)?, first]));
                Typed { expr, sql_type: item, ..value }
            }
            Subscript::Slice { lower_bound, upper_bound, stride: None } => {
                let (low, high) = (bound(lower_bound.as_ref(), 0)?, bound(upper_bound.as_ref(), i32::MAX)?);
                let sql_type = if value.sql_type.is_array() { value.sql_type } else { item.array() };
                Typed {
                    expr: fold(call("array_slice", vec![value.expr, low, high, first])),
                    sql_type,
                    ..value
                }
            }
            Subscript::Slice { .. } => return Err(syntax_error_near(":")),
        })
    }

    /// The new value of a column in `SET column[subscript] = value`.
    pub fn with_item(&mut self, target: &'a ast::Expr, value: &'a ast::Expr) -> Result<Typed> {
        let ast::Expr::CompoundFieldAccess { root, access_chain } = target else {
            return Err(syntax_error_near(":="));
        };
        let (whole, value, mut steps) = (self.expression(root)?, self.expression(value)?, Vec::new());
        if access_chain.len() > super::calls::ARGUMENTS_MAX {
            return Err(super::parse::too_complex());
        }
        for access in access_chain {
            let ast::AccessExpr::Subscript(Subscript::Index { index }) = access else {
                return Err(SqlError::unsupported("assigning to a slice or a field"));
            };
            steps.push(self.expression(index)?);
        }
        let operands = match (item_type(whole.sql_type), steps.len()) {
            (Some(item), 1) => {
                let at = self.require(steps.remove(0), SqlType::Integer, "a subscript")?;
                vec![whole.expr, at, self.require(value, item, "an assignment")?]
            }
            (Some(_), _) => return Err(too_many_dimensions()),
            _ if whole.sql_type == SqlType::Jsonb => {
                let empty =
                    Typed::unknown(Some(if is_integer(steps[0].sql_type) { "[]" } else { "{}" }.into()));
                let value = Typed::new(self.require(value, SqlType::Jsonb, "an assignment")?, SqlType::Jsonb);
                let path = self.printed(&steps)?;
                let whole = self.coalesce(vec![whole, empty])?;
                let value = self.coalesce(vec![value, Typed::unknown(Some("null".into()))])?;
                return self.function("jsonb with", vec![whole, path, value]);
            }
            _ => {
                return Err(SqlError::new(
                    SqlState::DATATYPE_MISMATCH,
                    format!("cannot subscript type {}", whole.type_name()),
                ));
            }
        };
        Ok(Typed::new(fold(call("array_with", operands)), whole.sql_type.base()))
    }

    /// `left symbol ANY (right)`, or with `all`, `ALL`. That is `NOT (left inverse-of-symbol ANY (right))`.
    pub fn quantified(
        &mut self,
        left: &'a ast::Expr,
        symbol: &str,
        right: &'a ast::Expr,
        all: bool,
    ) -> Result<Typed> {
        let test = comparison_named(symbol).and_then(|op| if all { op.negate() } else { Some(op) });
        if let ast::Expr::Subquery(query) = without_brackets(right) {
            let test = test
                .ok_or_else(|| SqlError::unsupported(format_args!("{symbol} ANY or ALL over a subquery")))?;
            return Ok(not_if(all, self.any_subquery(left, test, query)?));
        }
        let (value, array) = (self.expression(left)?, self.expression(right)?);
        if !array.is_unknown() && !is_array(&array) {
            return Err(wrong_object("op ANY/ALL (array) requires array on right side".into()));
        }
        let item = match item_type(array.sql_type) {
            Some(item) => Typed::new(plans::null(item), item),
            None => Typed::unknown(None),
        };
        let base =
            operand_type(&value, &item).filter(|&base| test.is_some() || category(base) == Category::Text);
        let Some(base) = base else { return Err(no_operator(symbol, &[value, item])) };
        let any = match test {
            Some(test) => self.any_compares(value, test, array, base)?,
            None => {
                let operator = match (all, symbol.strip_prefix('!')) {
                    (false, _) => symbol.to_owned(),
                    (true, Some(plain)) => plain.to_owned(),
                    (true, None) => format!("!{symbol}"),
                };
                let (text, patterns) = (self.padded_text(value)?, self.convert(array, TEXTS)?);
                let is_empty = fold(fold(call("cardinality", vec![patterns.clone()])).eq(lit(0)));
                let matched = fold(call("any match", vec![text, patterns, lit(operator)]));
                boolean(choose(None, [(is_empty, lit(false))], matched))
            }
        };
        Ok(not_if(all, any))
    }

    fn any_compares(&mut self, value: Typed, test: Operator, array: Typed, base: SqlType) -> Result<Typed> {
        let held = item_type(array.sql_type).unwrap_or(base).base();
        let array = Typed::new(self.convert(array, array_of(held)?)?, held.array());
        // As a list of constants, it can prune partitions and use an index.
        if test == Operator::Eq
            && !value.expr.is_volatile()
            && let Some(items) = constant_items(&array)
        {
            let value = self.settled_as(value, base)?;
            let item =
                |item| if is_integer(base) { Ok(item) } else { self.cast(item, base, Context::Implicit) };
            let items = items?.into_iter().map(item).collect::<Result<_>>()?;
            let value = if is_integer(base) { value } else { self.cast(value, base, Context::Implicit)? };
            return self.in_list(value, items);
        }
        let mut operands = vec![self.convert(value, base)?, self.convert(array, base.array())?];
        if base.enum_id().is_some() {
            operands = operands.into_iter().map(|operand| self.label_positions(operand, base)).collect();
        }
        use Operator::{Eq, Gt, GtEq, Lt, LtEq, NotEq};
        let accepted = [[Lt, LtEq, NotEq], [Eq, LtEq, GtEq], [Gt, GtEq, NotEq]];
        operands.extend(accepted.map(|operators| lit(operators.contains(&test))));
        Ok(boolean(call("any", operands)))
    }

    fn settled_as(&mut self, value: Typed, to: SqlType) -> Result<Typed> {
        if value.is_unknown() { self.cast(value, to, Context::Implicit) } else { Ok(value) }
    }

    /// Converts arrays and items to one type of item, and returns the type of the arrays. `shape` has
    /// an `a` for each array and an `i` for each item.
    fn compatible(&mut self, shape: &str, values: &[Typed]) -> Result<Option<(Vec<Expr>, SqlType)>> {
        let mut common = None;
        for (value, role) in values.iter().zip(shape.chars()).filter(|(value, _)| !value.is_unknown()) {
            let own = if role == 'a' { value.sql_type.element() } else { Some(value.sql_type) };
            common = own.map(SqlType::base).and_then(|own| wider(common.unwrap_or(own), own));
            if common.is_none_or(|common| !common.can_be_item()) {
                return Ok(None);
            }
        }
        let item = common.unwrap_or(SqlType::Text);
        let convert = |(value, role): (&Typed, char)| {
            self.convert(value.clone(), if role == 'a' { item.array() } else { item })
        };
        Ok(Some((values.iter().zip(shape.chars()).map(convert).collect::<Result<_>>()?, item.array())))
    }

    /// `None` if neither operand is an array, or the operator is not one of arrays.
    pub fn array_operator(&mut self, symbol: &str, left: &Typed, right: &Typed) -> Result<Option<Typed>> {
        if !is_array(left) && !is_array(right) || !["||", "@>", "<@", "&&"].contains(&symbol) {
            return Ok(None);
        }
        let mut operands = vec![left.clone(), right.clone()];
        let result = match symbol {
            "||" if !is_array(right) && !right.is_unknown() => self.array_function("array_append", &operands),
            "||" if !is_array(left) && !left.is_unknown() => self.array_function("array_prepend", &operands),
            "||" => self.array_function("array_cat", &operands),
            _ if let Some(both) = operand_type(left, right) => {
                operands.rotate_left(usize::from(symbol == "<@"));
                let exprs =
                    operands.into_iter().map(|array| self.convert(array, both)).collect::<Result<_>>()?;
                Ok(Some(boolean(call(
                    if symbol == "&&" { "array_overlaps" } else { "array_contains" },
                    exprs,
                ))))
            }
            _ => Ok(None),
        };
        result?.map(Some).ok_or_else(|| no_operator(symbol, &[left.clone(), right.clone()]))
    }

    /// Calls an overload that takes an array's cardinality and first subscript in its place.
    pub fn of_bounds(&mut self, name: &str, arguments: &[Typed]) -> Result<Typed> {
        let count = fold(call("cardinality", vec![arguments[0].expr.clone()]));
        let bounds = [integer(count), integer(first_subscript(arguments[0].sql_type))];
        self.function(&format!("{name} of"), [&bounds, &arguments[1..]].concat()).map_err(|error| {
            if error.state == SqlState::UNDEFINED_FUNCTION { no_function(name, arguments) } else { error }
        })
    }

    /// `None` if no function of arrays has this name and takes these arguments.
    pub fn array_function(&mut self, name: &str, arguments: &[Typed]) -> Result<Option<Typed>> {
        let shape = match (name, arguments.len()) {
            ("array_cat", 2) => "aa",
            ("array_append" | "array_remove" | "array_position" | "array_positions", 2)
            | ("array_position", 3) => "ai",
            ("array_prepend", 2) => "ia",
            ("array_replace", 3) => "aii",
            _ => return self.function_of_one_array(name, arguments),
        };
        let Some((mut exprs, sql_type)) = self.compatible(shape, arguments)? else { return Ok(None) };
        let expr = match name {
            "array_position" | "array_positions" => {
                exprs.push(lit(i32::from(!matches!(
                    arguments[0].sql_type,
                    SqlType::Int2Vector | SqlType::OidVector
                ))));
                let all = Typed::new(fold(call("array_positions", exprs)), SqlType::Integer.array());
                let start = arguments.get(2).cloned().unwrap_or_else(|| integer(lit(0)));
                return Ok(Some(if name == "array_positions" {
                    all
                } else {
                    self.function("first position", vec![all, start])?
                }));
            }
            "array_remove" | "array_replace" => call("array_replace", exprs),
            _ => {
                let as_array =
                    |(expr, role)| if role == 'i' { fold(call("array", vec![expr])) } else { expr };
                call("array_cat", exprs.into_iter().zip(shape.chars()).map(as_array).collect())
            }
        };
        Ok(Some(Typed::new(fold(expr), sql_type)))
    }

    fn function_of_one_array(&mut self, name: &str, arguments: &[Typed]) -> Result<Option<Typed>> {
        let all_are = |values: &[Typed], to| {
            values.iter().all(|value| value.is_unknown() || can_cast(value.sql_type, to, Context::Implicit))
        };
        let Some((first, rest)) = arguments.split_first() else { return Ok(None) };
        let same =
            |expr| Typed::new(fold(expr), item_type(first.sql_type).unwrap_or(SqlType::Text).base().array());
        Ok(Some(match (name, rest) {
            ("array_fill", [sizes]) if !first.is_unknown() && all_are(rest, SqlType::Integer.array()) => {
                let item = first.sql_type.base();
                let exprs = vec![
                    self.convert(first.clone(), item)?,
                    self.convert(sizes.clone(), SqlType::Integer.array())?,
                ];
                Typed::new(fold(call(name, exprs)), array_of(item)?)
            }
            ("cardinality" | "array_length" | "array_to_string" | "array_upper" | "array_lower", _)
                if first.is_unknown() =>
            {
                return Err(untyped_argument());
            }
            ("width_bucket", [bounds]) if is_array(bounds) => match self.compatible("ia", arguments)? {
                Some((exprs, _)) if first.sql_type.enum_id().is_none() => {
                    integer(fold(call("array_bucket", exprs)))
                }
                _ => return Ok(None),
            },
            _ if !is_array(first) => return Ok(None),
            ("cardinality", []) => integer(fold(call(name, vec![first.expr.clone()]))),
            ("array_length" | "array_lower" | "array_upper" | "array_ndims" | "array_dims", _) => {
                self.of_bounds(name, arguments)?
            }
            ("array_reverse", []) => same(call(name, vec![first.expr.clone()])),
            ("trim_array", [_]) => {
                let (array, end) = (self.copy(first)?.expr, self.of_bounds(name, arguments)?.expr);
                same(call("array_slice", vec![array, lit(1), end, lit(1)]))
            }
            ("array_sort", [] | [_] | [_, _])
                if all_are(rest, SqlType::Boolean) && !first.expr.is_volatile() =>
            {
                let ordered = self.copy(first)?.expr;
                let mut exprs = vec![first.expr.clone(), self.label_positions(ordered, first.sql_type)];
                for flag in [rest.first(), rest.last()] {
                    exprs.push(
                        flag.map_or(Ok(lit(false)), |flag| self.convert(flag.clone(), SqlType::Boolean))?,
                    );
                }
                same(call(name, exprs))
            }
            ("array_to_string", [separator, null @ ..]) if null.len() < 2 && all_are(rest, SqlType::Text) => {
                let null = null.first().cloned().unwrap_or(Typed::unknown(None));
                let null = fold(call("array", vec![self.convert(null, SqlType::Text)?]));
                let exprs = vec![
                    self.output_text(first.clone(), TEXTS)?,
                    self.convert(separator.clone(), SqlType::Text)?,
                    null,
                ];
                Typed::new(fold(call("joined items", exprs)), SqlType::Text)
            }
            _ => return Ok(None),
        }))
    }
}

pub(super) fn untyped_argument() -> SqlError {
    SqlError::new(
        SqlState::DATATYPE_MISMATCH,
        "could not determine polymorphic type because input has type unknown",
    )
}
