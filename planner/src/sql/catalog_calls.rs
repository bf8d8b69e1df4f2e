//! Functions that read the catalog, and the casts between names and `regclass` and its kin.
//!
//! The engine computes them, from the statement's catalog. So no step that calls one leaves the coordinator.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility, lit,
};
use kindred_catalog::{Reg, Result, SqlError, SqlType};

use super::binder::{Binder, Origin, Typed};
use super::calls::no_function;
use super::coercion::{Category, Context, can_cast, category};
use super::expressions::choose;
use super::names::Relation;
use super::plans;
use crate::semantics::{overloads, to_engine_error};

/// Computes one output, by its position, from the columns of the arguments and the number of rows.
pub type CatalogKernel = Arc<dyn Fn(usize, &[ArrayRef], usize) -> Result<ArrayRef> + Send + Sync>;

/// One form of a function, bound to one statement.
pub struct CatalogFunction {
    pub parameters: &'static [SqlType],
    /// The further ones may be left out.
    pub required: usize,
    /// One with an empty name, or else the columns of its rows, each of which is computed as a list.
    pub outputs: &'static [(&'static str, SqlType)],
    pub is_volatile: bool,
    pub run: CatalogKernel,
}

/// The name, parameters and result of each function that has a fixed signature, and whether it is volatile.
pub fn plain_functions() -> impl Iterator<Item = (&'static str, &'static [SqlType], SqlType, bool)> {
    let is_plain = |name: &&str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let all = overloads::names().filter(is_plain).flat_map(overloads::named);
    all.map(|overload| (overload.name, overload.parameters(), overload.result, overload.is_volatile))
}

/// PostgreSQL's `castcontext`, if there is such a cast.
pub fn cast_context(from: SqlType, to: SqlType) -> Option<char> {
    let contexts = [(Context::Implicit, 'i'), (Context::Assignment, 'a'), (Context::Explicit, 'e')];
    contexts.into_iter().find(|&(context, _)| can_cast(from, to, context)).map(|(_, letter)| letter)
}

pub(crate) fn is_catalog_function(function: &ScalarUDF) -> bool {
    function.inner().downcast_ref::<Bound>().is_some()
}

pub(super) fn calls_catalog(expr: &Expr) -> bool {
    plans::contains(
        expr,
        |node| matches!(node, Expr::ScalarFunction(call) if is_catalog_function(&call.func)),
    )
}

/// The kind of name that a type, or each item of it, stands for.
pub(super) fn kind_of_name(of: SqlType) -> Option<SqlType> {
    Some(of.element().unwrap_or(of)).filter(|own| matches!(own, SqlType::Reg(_)))
}

fn is_text(of: SqlType) -> bool {
    category(of) == Category::Text
}

impl Binder<'_> {
    /// The names of the columns of a function of the catalog, if it gives rows.
    pub fn catalog_columns(&self, function: &str) -> Option<Vec<&'static str>> {
        let outputs = self.scope.session.catalog_functions(function).first()?.outputs;
        (!outputs[0].0.is_empty()).then(|| outputs.iter().map(|(name, _)| *name).collect())
    }

    /// Calls `function`, or for `function column` computes the list for that column of its rows.
    pub fn catalog_call(&mut self, name: &str, arguments: Vec<Typed>) -> Result<Typed> {
        let (function, column) = name.split_once(' ').unwrap_or((name, ""));
        let takes = |(value, &to): (&Typed, &SqlType)| match value.known_type() {
            None => Some(usize::from(is_text(to))),
            Some(from) if from == to || from.element().is_some_and(|item| Some(item) == to.element()) => {
                Some(2)
            }
            Some(from) => (can_cast(from, to, Context::Implicit)
                || is_text(from) && to == SqlType::Reg(Reg::Class))
            .then_some(0),
        };
        let scored = |form: CatalogFunction| {
            let score: Option<usize> = arguments.iter().zip(form.parameters).map(takes).sum();
            let output = form.outputs.iter().position(|(own, _)| *own == column)?;
            (form.required..=form.parameters.len())
                .contains(&arguments.len())
                .then_some((score?, output, form))
        };
        let forms = self.scope.session.catalog_functions(function).into_iter().rev().filter_map(scored);
        let (_, output, form) =
            forms.max_by_key(|(score, ..)| *score).ok_or_else(|| no_function(name, &arguments))?;
        let exprs = arguments.into_iter().zip(form.parameters).map(|(value, &to)| self.convert(value, to));
        let exprs = exprs.collect::<Result<_>>()?;
        let result = if column.is_empty() { form.outputs[0].1 } else { form.outputs[output].1.array() };
        let volatility = if form.is_volatile { Volatility::Volatile } else { Volatility::Stable };
        let bound = Bound {
            name: name.to_owned(),
            output,
            result,
            signature: Signature::user_defined(volatility),
            run: form.run,
        };
        Ok(Typed::new(plans::fold(Arc::new(ScalarUDF::from(bound)).call(exprs)), result))
    }

    /// Looks a name up, or prints one, if that is what converting `value` to `to` means.
    pub fn convert_name(&mut self, value: &Typed, to: SqlType) -> Result<Option<Expr>> {
        let items = |of: SqlType| of.element().unwrap_or(of);
        match (kind_of_name(value.sql_type), kind_of_name(to)) {
            (None, Some(kind)) if value.is_unknown() || is_text(items(value.sql_type)) => {
                let text = if to.is_array() { SqlType::Text.array() } else { SqlType::Text };
                let names = Typed::new(self.convert(value.clone(), text)?, text);
                let found =
                    self.catalog_call("reg:in", vec![Typed::new(lit(kind.oid()), SqlType::Oid), names])?.expr;
                // A bad constant is refused at once.
                if plans::reads_columns(&found) || found.is_volatile() {
                    Ok(Some(found))
                } else {
                    Ok(Some(lit(plans::evaluate(&found)?)))
                }
            }
            (Some(_), None) if is_text(items(to)) => {
                let names = self.names_for(value.clone())?;
                self.convert(names, to).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// The text that stands for a `regclass` or its kin. Any other value is left as it is.
    pub fn names_for(&mut self, value: Typed) -> Result<Typed> {
        let Some(kind) = kind_of_name(value.sql_type) else { return Ok(value) };
        let oids = Typed::new(
            value.expr,
            if value.sql_type.is_array() { SqlType::Oid.array() } else { SqlType::Oid },
        );
        self.catalog_call("reg:out", vec![Typed::new(lit(kind.oid()), SqlType::Oid), oids])
    }

    /// The hidden column `tableoid` of a system table, whose first column is never NULL but in an outer join.
    pub fn table_oid(&mut self, relation: &Relation) -> Result<Typed> {
        let name = relation
            .system_name
            .as_ref()
            .ok_or_else(|| SqlError::unsupported("tableoid outside the system's tables"))?;
        let oid = self.convert(Typed::text(name), SqlType::Reg(Reg::Class))?;
        let has_row = relation.columns[0].value.expr.clone().is_not_null();
        let expr = choose(None, [(has_row, oid)], plans::null(SqlType::Oid));
        Ok(Typed { expr, sql_type: SqlType::Oid, origin: Origin::Declared })
    }
}

struct Bound {
    name: String,
    output: usize,
    result: SqlType,
    signature: Signature,
    run: CatalogKernel,
}

impl fmt::Debug for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl PartialEq for Bound {
    fn eq(&self, other: &Self) -> bool {
        (&self.name, self.result) == (&other.name, other.result)
    }
}

impl Eq for Bound {}

impl Hash for Bound {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl ScalarUDFImpl for Bound {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, arguments: &[DataType]) -> datafusion::common::Result<Vec<DataType>> {
        Ok(arguments.to_vec())
    }

    fn return_type(&self, _: &[DataType]) -> datafusion::common::Result<DataType> {
        Ok(self.result.arrow())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> datafusion::common::Result<ColumnarValue> {
        let arguments =
            call.args.iter().map(|value| value.to_array(call.number_rows)).collect::<Result<Vec<_>, _>>()?;
        Ok((self.run)(self.output, &arguments, call.number_rows).map_err(to_engine_error)?.into())
    }
}
