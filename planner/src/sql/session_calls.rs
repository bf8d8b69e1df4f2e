//! Functions that act on the session or wait: sequences, advisory locks, settings, signals and `pg_sleep`.
//!
//! Invariant: binding never runs one. They run where the session is, so no step that calls one
//! leaves the coordinator.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{ArrayRef, new_empty_array};
use arrow::datatypes::DataType;
use datafusion::catalog::TableProvider;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::dialect::PostgreSqlDialect;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use kindred_catalog::{Object, ObjectId, Reg, Result, SqlError, SqlState, SqlType, Table};

use super::binder::{Binder, Typed};
use super::calls::{Call, no_function, wrong_object};
use super::catalog_calls::CatalogFunction;
use super::coercion::{Category, Context, can_cast, category};
use super::{Relations, identifier, plans};
use crate::semantics::to_engine_error;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SessionCall {
    NextValue(ObjectId),
    CurrentValue(ObjectId),
    LastValue,
    /// Takes a `BIGINT`, and perhaps a `BOOLEAN`.
    SetValue(ObjectId),
    /// Takes seconds as a `DOUBLE PRECISION`.
    Sleep,
    /// Takes a `BIGINT` or two `INTEGER`s, as `Unlock` does.
    Lock(AdvisoryLock),
    Unlock {
        is_exclusive: bool,
    },
    UnlockAll,
    SetSetting,
    ReadSetting,
    Notify,
    /// Cancels another session's statement, or ends the session.
    Signal {
        ends: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AdvisoryLock {
    pub is_exclusive: bool,
    pub waits: bool,
    pub ends_with_transaction: bool,
}

/// Computes a column from the columns of the arguments and the number of rows.
pub type SessionFunction = Box<dyn Fn(&[ArrayRef], usize) -> Result<ArrayRef> + Send + Sync>;

/// The session, as the binder sees it.
pub trait SessionScope {
    fn process_id(&self) -> i32;

    fn function(&self, call: SessionCall) -> SessionFunction;

    /// The forms of a function that reads the catalog.
    fn catalog_functions(&self, name: &str) -> Vec<CatalogFunction>;

    /// The rows of `kindred.advise_affinity`, which has none for NULL.
    fn affinity_advice(&self, table: Option<Arc<Table>>) -> Result<Arc<dyn TableProvider>>;
    /// Whether a function bound so far may change a setting while the statement runs.
    fn changes_settings(&self) -> bool;
}

pub fn unrecognized_setting(name: &str) -> SqlError {
    SqlError::new(SqlState::UNDEFINED_OBJECT, format!("unrecognized configuration parameter \"{name}\""))
}

/// The parts of a name that was given as text, such as `public."Trade"`.
pub fn name_parts(text: &str) -> Result<Vec<String>> {
    let invalid = || SqlError::new(SqlState::INVALID_NAME, "invalid name syntax");
    let mut tokens = Tokenizer::new(&PostgreSqlDialect {}, text).tokenize().map_err(|_| invalid())?;
    tokens.retain(|token| !matches!(token, Token::Whitespace(_)));
    let part = |tokens: &[Token]| match tokens {
        [Token::Word(word)] => {
            Ok(identifier(&ast::Ident { quote_style: word.quote_style, ..word.value.as_str().into() }))
        }
        _ => Err(invalid()),
    };
    tokens.split(|token| *token == Token::Period).map(part).collect()
}

pub(crate) fn is_session_function(function: &ScalarUDF) -> bool {
    function.inner().downcast_ref::<Bound>().is_some()
}

pub(super) fn calls_session(expr: &Expr) -> bool {
    plans::contains(
        expr,
        |node| matches!(node, Expr::ScalarFunction(call) if is_session_function(&call.func)),
    )
}

/// What a function that names no sequence does, and the type of its result.
fn by_name(name: &str) -> Option<(SessionCall, SqlType)> {
    let (stem, is_exclusive) = name.strip_suffix("_shared").map_or((name, true), |stem| (stem, false));
    let lock = |waits, ends_with_transaction| {
        let call = SessionCall::Lock(AdvisoryLock { is_exclusive, waits, ends_with_transaction });
        Some((call, if waits { SqlType::Void } else { SqlType::Boolean }))
    };
    match (name, stem) {
        ("lastval", _) => Some((SessionCall::LastValue, SqlType::BigInt)),
        ("set_config", _) => Some((SessionCall::SetSetting, SqlType::Text)),
        ("current_setting", _) => Some((SessionCall::ReadSetting, SqlType::Text)),
        ("pg_notify", _) => Some((SessionCall::Notify, SqlType::Void)),
        ("pg_cancel_backend", _) => Some((SessionCall::Signal { ends: false }, SqlType::Boolean)),
        ("pg_terminate_backend", _) => Some((SessionCall::Signal { ends: true }, SqlType::Boolean)),
        ("pg_sleep", _) => Some((SessionCall::Sleep, SqlType::Void)),
        ("pg_advisory_unlock_all", _) => Some((SessionCall::UnlockAll, SqlType::Void)),
        (_, "pg_advisory_unlock") => Some((SessionCall::Unlock { is_exclusive }, SqlType::Boolean)),
        (_, "pg_advisory_lock") => lock(true, false),
        (_, "pg_advisory_xact_lock") => lock(true, true),
        (_, "pg_try_advisory_lock") => lock(false, false),
        (_, "pg_try_advisory_xact_lock") => lock(false, true),
        _ => None,
    }
}

/// Looks through `::regclass`, which tools write after the name of a sequence.
pub(super) fn without_regclass(expr: &ast::Expr) -> &ast::Expr {
    match expr {
        ast::Expr::Cast { expr, data_type, .. }
            if matches!(
                data_type.to_string().to_lowercase().as_str(),
                "regclass" | "pg_catalog.regclass"
            ) =>
        {
            expr
        }
        _ => expr,
    }
}

/// The table or sequence that a text names.
pub(super) fn find(relations: &dyn Relations, text: &str) -> Result<Object> {
    let parts = name_parts(text)?;
    let found = match parts.as_slice() {
        [name] => relations.find(None, name),
        [schema, name] => relations.find(Some(schema), name),
        [database, schema, name] if database == relations.place().0 => relations.find(Some(schema), name),
        _ => return Err(SqlError::unsupported(format_args!("the cross-database reference {text}"))),
    };
    let message = || format!("relation \"{}\" does not exist", parts.join("."));
    found.ok_or_else(|| SqlError::new(SqlState::UNDEFINED_TABLE, message()))
}

fn find_sequence(relations: &dyn Relations, text: &str) -> Result<ObjectId> {
    match find(relations, text)? {
        Object::Sequence(sequence) => Ok(sequence.object),
        other => Err(wrong_object(format!("\"{}\" is not a sequence", other.name()))),
    }
}

impl<'a> Binder<'a> {
    /// `None` if no function of the session has that name.
    pub fn session_call(&mut self, name: &str, call: &Call<'a>) -> Result<Option<Typed>> {
        use SqlType::{BigInt, Boolean, Double, Integer, Text};
        let forms: &[&[SqlType]] = match (name, by_name(name)) {
            ("nextval" | "currval", _) => &[&[Text]],
            ("setval", _) => &[&[Text, BigInt], &[Text, BigInt, Boolean]],
            ("pg_notify", _) => &[&[Text, Text]],
            ("set_config", _) => &[&[Text, Text, Boolean]],
            ("current_setting", _) => &[&[Text], &[Text, Boolean]],
            ("pg_cancel_backend", _) => &[&[Integer]],
            ("pg_terminate_backend", _) => &[&[Integer], &[Integer, BigInt]],
            ("pg_backend_pid", _) | (_, Some((SessionCall::LastValue | SessionCall::UnlockAll, _))) => &[&[]],
            (_, Some((SessionCall::Sleep, _))) => &[&[Double]],
            (_, Some(_)) => &[&[BigInt], &[Integer, Integer]],
            (_, None) => return Ok(None),
        };
        let mut arguments = self.expressions(call.arguments.iter().copied().map(without_regclass))?;
        if let ("nextval" | "currval" | "setval", Some(sequence)) = (name, arguments.first_mut())
            && category(sequence.sql_type) == Category::Oid
        {
            *sequence = self.names_for(Typed::new(sequence.expr.clone(), SqlType::Reg(Reg::Class)))?;
        }
        let takes = |(value, &to): (&Typed, &SqlType)| {
            value.known_type().is_none_or(|from| can_cast(from, to, Context::Implicit))
        };
        let fits =
            |form: &&&[SqlType]| form.len() == arguments.len() && arguments.iter().zip(**form).all(takes);
        let form = forms.iter().find(fits).ok_or_else(|| no_function(name, &arguments))?;
        let cast = |(value, &to)| Ok(self.cast(value, to, Context::Implicit)?.expr);
        let exprs = arguments.into_iter().zip(*form).map(cast).collect::<Result<Vec<_>>>()?;
        self.typed_session_call(name, exprs).map(Some)
    }

    /// Folded, so that it can fix an affinity, and so that members need not ask for it. One that is not
    /// set fails only when it is read, so that a policy or a default can be written beforehand.
    fn constant_setting(&self, arguments: &[Expr]) -> Result<Option<Typed>> {
        let missing_is_null = arguments.get(1).map_or(Ok(false.into()), plans::evaluate)?;
        let value = match (plans::evaluate(&arguments[0])?, missing_is_null) {
            (ScalarValue::Utf8(Some(name)), ScalarValue::Boolean(Some(missing_is_null))) => {
                match (self.scope.setting)(&name.to_lowercase()) {
                    None if !missing_is_null => return Ok(None),
                    value => value,
                }
            }
            _ => None,
        };
        Ok(Some(Typed::literal(ScalarValue::Utf8(value), SqlType::Text)))
    }

    fn typed_session_call(&self, name: &str, mut exprs: Vec<Expr>) -> Result<Typed> {
        let session = self.scope.session;
        let text = |expr: &Expr| match self.constant(expr, &format!("a name in {name}"))? {
            ScalarValue::Utf8(text) => Ok::<_, SqlError>(text),
            _ => Ok(None),
        };
        let (call, result) = match (name, by_name(name)) {
            ("current_setting", _)
                if !session.changes_settings()
                    && !exprs.iter().any(plans::reads_columns)
                    && let Some(value) = self.constant_setting(&exprs)? =>
            {
                return Ok(value);
            }
            (_, Some(known)) => known,
            ("pg_backend_pid", _) => {
                return Ok(Typed::literal(session.process_id().into(), SqlType::Integer));
            }
            _ => {
                let Some(sequence) = text(&exprs.remove(0))? else {
                    return Ok(Typed::new(plans::null(SqlType::BigInt), SqlType::BigInt));
                };
                let call = match name {
                    "nextval" => SessionCall::NextValue,
                    "currval" => SessionCall::CurrentValue,
                    _ => SessionCall::SetValue,
                };
                (call(find_sequence(self.scope.relations, &sequence)?), SqlType::BigInt)
            }
        };
        let bound = Bound {
            name: name.to_owned(),
            call,
            result,
            signature: Signature::user_defined(Volatility::Volatile),
            run: session.function(call),
        };
        Ok(Typed::new(Arc::new(ScalarUDF::from(bound)).call(exprs), result))
    }
}

/// One of the functions, bound to one statement of one session.
struct Bound {
    name: String,
    call: SessionCall,
    result: SqlType,
    signature: Signature,
    run: SessionFunction,
}

impl fmt::Debug for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.call.fmt(f)
    }
}

impl PartialEq for Bound {
    fn eq(&self, other: &Self) -> bool {
        self.call == other.call
    }
}

impl Eq for Bound {}

impl Hash for Bound {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.call.hash(state);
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
        let rows = call.number_rows;
        if rows == 0 {
            return Ok(new_empty_array(&self.result.arrow()).into());
        }
        let arguments = call.args.iter().map(|value| value.to_array(rows)).collect::<Result<Vec<_>, _>>()?;
        Ok((self.run)(&arguments, rows).map_err(to_engine_error)?.into())
    }
}
