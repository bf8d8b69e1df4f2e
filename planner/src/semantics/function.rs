//! Shows every scalar function to DataFusion in one way: by its name, whatever its argument types.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, new_empty_array};
use arrow::datatypes::DataType;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DataFusionError, Result, ScalarValue, internal_datafusion_err};
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

use super::builtins::{self, Builtin};
use super::overloads::{self, Overload};
use super::{to_engine_error, to_sql_error};

const SPELLED_NODES_MAX: usize = 32;

static FUNCTIONS: LazyLock<HashMap<&'static str, Arc<ScalarUDF>>> = LazyLock::new(|| {
    let builtins = builtins::ALL.iter().enumerate().map(|(position, builtin)| {
        Function::new(builtin.name, Some(position), builtin.can_fail, Volatility::Immutable)
    });
    let overloaded = overloads::names().map(|name| {
        let is_volatile = overloads::named(name).any(|overload| overload.is_volatile);
        let volatility = if is_volatile { Volatility::Volatile } else { Volatility::Immutable };
        Function::new(name, None, overloads::named(name).any(|overload| overload.can_fail), volatility)
    });
    overloaded.chain(builtins).map(|function| (function.name, Arc::new(function.into()))).collect()
});

pub(super) fn all() -> Vec<Arc<ScalarUDF>> {
    FUNCTIONS.values().cloned().collect()
}

/// A call of the built-in or overloaded function `name`, which must exist.
pub(crate) fn call(name: &str, arguments: Vec<Expr>) -> Expr {
    Expr::ScalarFunction(ScalarFunction::new_udf(FUNCTIONS[name].clone(), arguments))
}

/// Whether some row could make the expression raise an error.
pub(crate) fn can_fail(expr: &Expr) -> bool {
    let fails = |node: &Expr| match node {
        Expr::ScalarFunction(call) => {
            call.func.inner().downcast_ref::<Function>().is_none_or(|ours| ours.can_fail)
        }
        _ => false,
    };
    expr.exists(|node| Ok(fails(node))).unwrap_or(true)
}

/// The operands of one call of a built-in function.
#[derive(Clone, Copy)]
pub(super) struct Operands<'a> {
    pub values: &'a [ColumnarValue],
    pub rows: usize,
    pub result: &'a DataType,
}

impl Operands<'_> {
    /// An operand with one value for each row.
    pub fn array(&self, position: usize) -> kindred_catalog::Result<ArrayRef> {
        self.values[position].to_array(self.rows).map_err(to_sql_error)
    }

    pub fn arrays_from(&self, first: usize) -> kindred_catalog::Result<Vec<ArrayRef>> {
        (first..self.values.len()).map(|position| self.array(position)).collect()
    }

    /// An operand that the binder always gives as a literal.
    pub fn constant(&self, position: usize) -> Option<&ScalarValue> {
        match self.values.get(position)? {
            ColumnarValue::Scalar(value) => Some(value),
            ColumnarValue::Array(_) => None,
        }
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Function {
    name: &'static str,
    /// Its position in `builtins::ALL`. Any other function is in the table of overloads.
    builtin: Option<usize>,
    can_fail: bool,
    signature: Signature,
}

impl Function {
    fn new(name: &'static str, builtin: Option<usize>, can_fail: bool, volatility: Volatility) -> Self {
        Self { name, builtin, can_fail, signature: Signature::user_defined(volatility) }
    }

    fn builtin(&self) -> Option<&'static Builtin> {
        self.builtin.map(|position| builtins::ALL[position])
    }

    fn overload(&self, arguments: &[DataType]) -> Result<&'static Overload> {
        overloads::resolve(self.name, arguments)
            .ok_or_else(|| internal_datafusion_err!("{} does not take {arguments:?}", self.name))
    }
}

impl ScalarUDFImpl for Function {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    /// A computed join key is known by this name, so calls that differ must differ in it. Large
    /// ones are hashed: spelling out the arguments at each level would take cubic time.
    fn schema_name(&self, arguments: &[Expr]) -> Result<String> {
        let mut nodes = 0;
        let mut is_too_many = |_: &Expr| {
            nodes += 1;
            Ok(nodes > SPELLED_NODES_MAX)
        };
        if arguments.iter().any(|argument| argument.exists(&mut is_too_many).unwrap_or(true)) {
            let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(arguments);
            return Ok(format!("{}#{hash:x}", self.name));
        }
        let spelled: Vec<_> = arguments.iter().map(|argument| argument.schema_name().to_string()).collect();
        Ok(format!("{}({})", self.name, spelled.join(", ")))
    }

    fn coerce_types(&self, arguments: &[DataType]) -> Result<Vec<DataType>> {
        Ok(arguments.to_vec())
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        // The optimizer tries conditions on an untyped NULL, and gives that up at any error.
        if arguments.contains(&DataType::Null) {
            return Err(DataFusionError::Plan("an argument has no type".to_owned()));
        }
        match self.builtin() {
            Some(builtin) => Ok((builtin.result)(arguments)),
            None => Ok(self.overload(arguments)?.result.arrow()),
        }
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let (values, result) = (call.args.as_slice(), call.return_field.data_type());
        // A constant such as 1 / 0 must not fail where there is no row.
        if call.number_rows == 0 {
            return Ok(ColumnarValue::Array(new_empty_array(result)));
        }
        let is_constant = self.signature.volatility != Volatility::Volatile
            && values.iter().all(|value| matches!(value, ColumnarValue::Scalar(_)));
        let rows = if is_constant { 1 } else { call.number_rows };
        let column = match self.builtin() {
            Some(builtin) => (builtin.invoke)(Operands { values, rows, result }),
            None => self
                .overload(&values.iter().map(ColumnarValue::data_type).collect::<Vec<_>>())?
                .invoke(values, rows),
        };
        let column = column.map_err(to_engine_error)?;
        Ok(if is_constant { ScalarValue::try_from_array(&column, 0)?.into() } else { column.into() })
    }
}
