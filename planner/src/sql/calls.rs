//! Function calls: choosing among overloads as PostgreSQL does, and the functions that are not plain kernels.

use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, Operator, lit};
use datafusion::sql::sqlparser::ast;
use kindred_catalog::{Result, SqlError, SqlState, SqlType};

use super::binder::{Binder, Typed};
use super::coercion::{Category, Context, can_cast, category, is_integer, narrow};
use super::expressions::choose;
use super::operators::{ambiguous_operator, no_operator, operand_type};
use super::parse::{qualified_name, syntax_error_near};
use super::plans::{self, fold};
use super::{aggregates, identifier, type_names, windows};
use crate::semantics::arithmetic::Arithmetic;
use crate::semantics::function::{call, can_fail};
use crate::semantics::overloads::{self, Overload};

pub(super) const ARGUMENTS_MAX: usize = 100;

/// PostgreSQL's functions that Kindred lacks, wholly or for some types. A `*` stands for any ending.
const UNBUILT: &str = "array_sample array_shuffle casefold convert crc32c current_query \
    current_time enum_range erf* gamma has_* inet_* is_normalized json_agg_* json_array json_arrayagg json_objectagg json_exists \
    json_object_agg_* json_populate_* json_query json_scalar json_serialize json_value jsonb_agg_* jsonb_object_agg_* \
    jsonb_path_* jsonb_populate_* jsonb_set_lax lgamma lo_* normalize parse_ident pg_* random range_* \
    set_config setseed timeofday to_ascii to_ts* ts_* txid_* unistr uuidv7 xml*";

fn is_unbuilt(name: &str) -> bool {
    UNBUILT
        .split(' ')
        .any(|known| known.strip_suffix('*').map_or(known == name, |start| name.starts_with(start)))
}

fn spell(name: &str, arguments: &[Typed]) -> String {
    format!("function {name}({})", arguments.iter().map(Typed::type_name).collect::<Vec<_>>().join(", "))
}

pub(super) fn no_function(name: &str, arguments: &[Typed]) -> SqlError {
    if is_unbuilt(name) {
        return SqlError::unsupported(spell(name, arguments));
    }
    SqlError::new(SqlState::UNDEFINED_FUNCTION, format!("{} does not exist", spell(name, arguments))).hint(
        "No function matches the given name and argument types. You might need to add explicit type casts.",
    )
}

pub(super) fn ambiguous_function(name: &str, arguments: &[Typed]) -> SqlError {
    SqlError::new(SqlState::AMBIGUOUS_FUNCTION, format!("{} is not unique", spell(name, arguments)))
        .hint("Could not choose a best candidate function. You might need to add explicit type casts.")
}

pub(super) fn wrong_object(message: String) -> SqlError {
    SqlError::new(SqlState::WRONG_OBJECT_TYPE, message)
}

/// With its schema, unless that is `pg_catalog`.
pub(super) fn function_name(name: &ast::ObjectName) -> Result<String> {
    let (schema, name) = qualified_name(name)?;
    Ok(match schema.as_deref() {
        None | Some("pg_catalog") => name,
        Some(schema) => format!("{schema}.{name}"),
    })
}

/// The parts of a call that follow its name.
#[derive(Default)]
pub(super) struct Call<'a> {
    pub arguments: Vec<&'a ast::Expr>,
    pub star: bool,
    pub distinct: bool,
    pub order_by: &'a [ast::OrderByExpr],
    pub within_group: &'a [ast::OrderByExpr],
    pub filter: Option<&'a ast::Expr>,
}

impl<'a> Call<'a> {
    pub fn of_arguments(arguments: &'a [ast::FunctionArg]) -> Result<Self> {
        let mut call = Self::default();
        for argument in arguments {
            match argument {
                ast::FunctionArg::Unnamed(ast::FunctionArgExpr::Expr(expr)) => call.arguments.push(expr),
                ast::FunctionArg::Unnamed(ast::FunctionArgExpr::Wildcard) if arguments.len() == 1 => {
                    call.star = true
                }
                ast::FunctionArg::Unnamed(_) => return Err(SqlError::unsupported("a whole row as a value")),
                _ => return Err(SqlError::unsupported("a named argument")),
            }
        }
        Ok(call)
    }

    pub fn of(function: &'a ast::Function) -> Result<Self> {
        let is_plain =
            matches!(function.parameters, ast::FunctionArguments::None) && !function.uses_odbc_syntax;
        if !is_plain || function.null_treatment.is_some() {
            return Err(syntax_error_near(&function.name));
        }
        let mut call = match &function.args {
            ast::FunctionArguments::None => Self::default(),
            ast::FunctionArguments::Subquery(_) => return Err(syntax_error_near("SELECT")),
            ast::FunctionArguments::List(list) => Self {
                distinct: list.duplicate_treatment == Some(ast::DuplicateTreatment::Distinct),
                order_by: match list.clauses.as_slice() {
                    [] => &[],
                    [ast::FunctionArgumentClause::OrderBy(keys)] => keys,
                    [.., other] => return Err(syntax_error_near(other)),
                },
                ..Self::of_arguments(&list.args)?
            },
        };
        call.within_group = &function.within_group;
        call.filter = function.filter.as_deref();
        Ok(call)
    }
}

impl<'a> Binder<'a> {
    pub fn call(&mut self, function: &'a ast::Function) -> Result<Typed> {
        let name = function_name(&function.name)?;
        if name == "make_interval" {
            return self.make_interval(function);
        }
        if let (ast::FunctionArguments::Subquery(query), "array") = (&function.args, name.as_str()) {
            return self.array_subquery(query);
        }
        if let Some(value) = self.rare_call(&name, function)? {
            return Ok(value);
        }
        let call = Call::of(function)?;
        match (aggregates::is_ordered_set(&name), call.within_group.is_empty()) {
            (true, true) => {
                return Err(wrong_object(format!(
                    "WITHIN GROUP is required for ordered-set aggregate {name}"
                )));
            }
            (false, false) if super::hypothetical::is_hypothetical(&name) && function.over.is_none() => {
                return self.aggregate_call(&name, &call);
            }
            (false, false) => return Err(SqlError::unsupported(format_args!("WITHIN GROUP for {name}"))),
            _ => {}
        }
        if let Some(over) = &function.over {
            return self.window_call(&name, &call, over);
        }
        if aggregates::is_aggregate(&name) {
            return self.aggregate_call(&name, &call);
        }
        if self.set_columns(&name).is_some() {
            return self.set_in_output(&name, &call.arguments);
        }
        if windows::is_window_function(&name) {
            return Err(wrong_object(format!("window function {name} requires an OVER clause")));
        }
        let sets = self.level().sets.len();
        let value = match self.session_call(&name, &call)? {
            Some(value) => value,
            None => self.expressions(call.arguments).and_then(|arguments| self.function(&name, arguments))?,
        };
        if name == "coalesce" {
            self.refuse_sets_since(sets, "COALESCE")?;
        }
        if call.star || call.distinct || !call.order_by.is_empty() || call.filter.is_some() {
            return Err(wrong_object(format!("{name} is not an aggregate function")));
        }
        Ok(value)
    }

    pub fn function(&mut self, name: &str, mut arguments: Vec<Typed>) -> Result<Typed> {
        let now = ScalarValue::TimestampMicrosecond(Some(self.scope.now), Some("+00:00".into()));
        let late = self.writes.late_values.as_ref().map(|late| late.now.clone());
        let now = || late.clone().unwrap_or_else(|| Typed::literal(now.clone(), SqlType::TimestampTz));
        match (name, arguments.as_slice()) {
            ("now" | "current_timestamp" | "transaction_timestamp", []) => Ok(now()),
            ("statement_timestamp", []) if late.is_some() => self.function("clock_timestamp", arguments),
            ("statement_timestamp", []) => {
                let bound_at = *self.bound_at.get_or_insert_with(crate::semantics::clock::now);
                Ok(Typed::new(
                    fold(plans::cast(lit(bound_at), SqlType::TimestampTz.arrow())),
                    SqlType::TimestampTz,
                ))
            }
            ("merge_action", []) => self.merge_action(),
            ("current_date", []) => self.cast(now(), SqlType::Date, Context::Explicit),
            ("localtimestamp", []) => self.cast(now(), SqlType::Timestamp, Context::Explicit),
            ("localtime", []) => self.cast(now(), SqlType::Time, Context::Explicit),
            ("current_timestamp" | "localtimestamp" | "localtime", [digits])
                if let Some(&ScalarValue::Int32(Some(digits @ 0..))) = digits.constant() =>
            {
                let exact = self.function(name, Vec::new())?;
                let rounded = type_names::with_digits(exact.sql_type, Some(digits as u64));
                self.cast(exact, rounded, Context::Explicit)
            }
            ("session_user", []) => Ok(Typed::literal(
                ScalarValue::Utf8((self.scope.setting)("session_authorization")),
                SqlType::Name,
            )),
            ("current_user" | "current_role" | "user", []) => {
                Ok(Typed::literal(self.scope.user.into(), SqlType::Name))
            }
            ("current_database" | "current_catalog", []) => {
                Ok(Typed::literal(self.scope.relations.place().0.into(), SqlType::Name))
            }
            ("current_schema", []) => {
                Ok(Typed::literal(self.scope.relations.place().1.into(), SqlType::Name))
            }
            ("version", []) => {
                let imitated = (self.scope.setting)("server_version").unwrap_or_default();
                let number = imitated.split(' ').next().unwrap_or_default();
                Ok(Typed::text(format!("PostgreSQL {number} (Kindred {})", env!("CARGO_PKG_VERSION"))))
            }
            ("pg_typeof", [value]) if value.sql_type.enum_id().is_some() => {
                let name = lit(super::type_name(self.scope.relations, value.sql_type));
                Ok(Typed::new(fold(call("type_name", vec![value.expr.clone(), name])), SqlType::Text))
            }
            ("pg_typeof", [value]) if value.is_unknown() || value.constant().is_some() => {
                Ok(Typed::text(value.type_name()))
            }
            // The value stays in the expression, so that grouping rules still apply to it.
            ("pg_typeof", [value]) => Ok(Typed::new(
                call("type_name", vec![value.expr.clone(), lit(value.type_name())]),
                SqlType::Text,
            )),
            ("grouping", [_, ..]) => self.grouping(arguments),
            ("coalesce", [_, ..]) => self.coalesce(arguments),
            ("greatest" | "least", [_, ..]) => {
                let (exprs, unified) = self.unify(&name.to_uppercase(), arguments)?;
                if unified.sql_type.enum_id().is_some() {
                    return self.by_position(exprs, unified.sql_type, |binder, at| binder.function(name, at));
                }
                Ok(Typed { expr: fold(call(name, exprs)), ..unified })
            }
            ("nullif", [_, _]) => self.null_if(arguments.remove(0), arguments.remove(0)),
            (_, many) if many.len() > ARGUMENTS_MAX => {
                let message = format!("cannot pass more than {ARGUMENTS_MAX} arguments to a function");
                Err(SqlError::new(SqlState::TOO_MANY_ARGUMENTS, message))
            }
            ("row", _) => self.row(arguments),
            _ if let Some(result) = self.array_function(name, &arguments)? => Ok(result),
            _ if let Some(result) = self.json_function(name, &arguments)? => Ok(result),
            _ if let Some(result) = self.composed_function(name, &arguments)? => Ok(result),
            ("concat", [_, ..]) => self.concat(Typed::text(""), arguments),
            ("concat_ws", [separator, _, ..]) if category(separator.sql_type) == Category::Text => {
                self.concat(arguments.remove(0), arguments)
            }
            ("num_nulls" | "num_nonnulls", [_, ..]) => {
                let mut total = Typed::new(lit(0), SqlType::Integer);
                for value in arguments {
                    let counted =
                        if name == "num_nulls" { value.expr.is_null() } else { value.expr.is_not_null() };
                    let one =
                        self.cast(super::operators::boolean(counted), SqlType::Integer, Context::Explicit)?;
                    total = self.arithmetic(total, Arithmetic::Add, one)?;
                }
                Ok(total)
            }
            ("abs", [value]) if value.is_unknown() => {
                let value = self.cast(arguments.remove(0), SqlType::Double, Context::Implicit)?;
                self.function(name, vec![value])
            }
            ("abs", [value]) if value.known_type().map(category) == Some(Category::Number) => {
                let value = arguments.remove(0);
                Ok(Typed::new(fold(call("absolute", vec![value.expr])), value.sql_type))
            }
            ("mod", [left, right])
                if operand_type(left, right)
                    .is_some_and(|both| is_integer(both) || both == SqlType::Numeric(None)) =>
            {
                self.arithmetic(arguments.remove(0), Arithmetic::Modulo, arguments.remove(0))
            }
            ("age", [value]) if category(value.sql_type) == Category::DateTime => {
                let today = self.cast(now(), SqlType::Date, Context::Explicit)?;
                let midnight = if value.sql_type.base() == SqlType::Timestamp {
                    SqlType::Timestamp
                } else {
                    SqlType::TimestampTz
                };
                arguments.insert(0, self.cast(today, midnight, Context::Implicit)?);
                self.function("age", arguments)
            }
            ("kindred.partition_of", [_, ..]) => {
                let mut exprs = vec![lit(i32::from(self.scope.partition_count))];
                for value in arguments {
                    exprs.push(self.settled(value)?.expr);
                }
                Ok(Typed::new(fold(call("partition_of", exprs)), SqlType::Integer))
            }
            (_, [_]) if let Some(to) = type_names::by_short_name(name) => {
                self.cast(arguments.remove(0), to, Context::Explicit)
            }
            _ => {
                let name = overloads::usual_name(name);
                match best_overloads(name, &arguments).as_slice() {
                    [overload] => self.apply(overload, arguments),
                    [] => self.catalog_call(name, arguments),
                    _ => Err(ambiguous_function(name, &arguments)),
                }
            }
        }
    }

    /// An operator from the table of overloads.
    pub fn operator(&mut self, symbol: &str, operands: Vec<Typed>) -> Result<Typed> {
        let name = overloads::usual_name(symbol);
        let mut known = operands.iter().filter_map(Typed::known_type);
        if let (Some(only), None, 2) = (known.next(), known.next(), operands.len())
            && let Some(overload) =
                overloads::named(name).find(|overload| overload.parameters() == [only, only])
        {
            return self.apply(overload, operands);
        }
        match best_overloads(name, &operands).as_slice() {
            [overload] => self.apply(overload, operands),
            [] => Err(no_operator(symbol, &operands)),
            _ => Err(ambiguous_operator(symbol, &operands)),
        }
    }

    fn apply(&mut self, overload: &Overload, arguments: Vec<Typed>) -> Result<Typed> {
        let mut exprs = Vec::new();
        for (value, &parameter) in arguments.into_iter().zip(overload.parameters()) {
            exprs.push(self.cast(value, parameter, Context::Implicit)?.expr);
        }
        if overload.takes_zone {
            exprs.push(self.zone());
        }
        Ok(narrow(Typed::new(fold(call(overload.name, exprs)), overload.result)))
    }

    pub fn coalesce(&mut self, arguments: Vec<Typed>) -> Result<Typed> {
        let (mut exprs, unified) = self.unify("COALESCE", arguments)?;
        exprs.retain(|expr| !expr.as_literal().is_some_and(ScalarValue::is_null));
        if let Some(certain) = exprs.iter().position(|expr| expr.as_literal().is_some()) {
            exprs.truncate(certain + 1);
        }
        let Some(mut expr) = exprs.pop() else { return Ok(unified) };
        // Operands that can fail must not be computed for rows that an earlier one has settled.
        if can_fail(&expr) || exprs.iter().skip(1).any(can_fail) {
            if exprs.iter().any(Expr::is_volatile) {
                return Err(SqlError::unsupported("COALESCE of a volatile value and one that can fail"));
            }
            let branch = |value: Expr| {
                let copy = self.copy(&Typed::new(value.clone(), unified.sql_type))?;
                Ok((copy.expr.is_not_null(), value))
            };
            expr = choose(None, exprs.into_iter().map(branch).collect::<Result<Vec<_>>>()?, expr);
        } else if !exprs.is_empty() {
            exprs.push(expr);
            expr = call("coalesce", exprs);
        }
        Ok(Typed { expr, ..unified })
    }

    fn null_if(&mut self, value: Typed, other: Typed) -> Result<Typed> {
        let Some(both) = operand_type(&value, &other) else { return Err(no_operator("=", &[value, other])) };
        // The result has the type that `=` takes on its left, and `=` has forms for mixed widths.
        let keeps_type = value.known_type().is_some_and(|own| match own {
            SqlType::Real => true,
            _ if is_integer(own) => is_integer(both),
            _ => own == both || category(own) == Category::DateTime,
        });
        let value = if keeps_type { value } else { self.cast(value, both, Context::Implicit)? };
        if value.expr.is_volatile() {
            let (exprs, unified) = self.unify("NULLIF", vec![value.clone(), other])?;
            let nulled = Typed { expr: call("nullif", exprs), ..unified };
            return Ok(Typed { expr: self.convert(nulled, value.sql_type)?, ..value });
        }
        let copy = self.copy(&value)?;
        let equal = self.compare(copy, Operator::Eq, other)?;
        Ok(Typed { expr: choose(None, [(equal.expr, plans::null(value.sql_type))], value.expr), ..value })
    }

    fn concat(&mut self, separator: Typed, parts: Vec<Typed>) -> Result<Typed> {
        let mut exprs = vec![self.convert(separator, SqlType::Text)?];
        for part in parts {
            exprs.push(self.output_text(part, SqlType::Text)?);
        }
        Ok(Typed::new(fold(call("concat_ws", exprs)), SqlType::Text))
    }

    /// The one function whose arguments may be named or left out.
    fn make_interval(&mut self, function: &'a ast::Function) -> Result<Typed> {
        const NAMES: [&str; 7] = ["years", "months", "weeks", "days", "hours", "mins", "secs"];
        let (ast::FunctionArguments::List(list), None) = (&function.args, &function.over) else {
            return Err(syntax_error_near(&function.name));
        };
        let mut values = vec![None; NAMES.len()];
        for (position, argument) in list.args.iter().enumerate() {
            let (position, value) = match argument {
                ast::FunctionArg::Unnamed(value) => (Some(position), value),
                ast::FunctionArg::Named { name, arg, .. } => {
                    (NAMES.iter().position(|known| *known == identifier(name)), arg)
                }
                _ => return Err(syntax_error_near(argument)),
            };
            match (position.and_then(|position| values.get_mut(position)), value) {
                (Some(slot @ None), ast::FunctionArgExpr::Expr(expr)) => *slot = Some(self.expression(expr)?),
                _ => {
                    let message = format!(
                        "function make_interval has no place for argument {:.60}",
                        argument.to_string()
                    );
                    return Err(SqlError::new(SqlState::UNDEFINED_FUNCTION, message));
                }
            }
        }
        let or_zero = |value: Option<Typed>| value.unwrap_or_else(|| Typed::new(lit(0), SqlType::Integer));
        self.function("make_interval", values.into_iter().map(or_zero).collect())
    }

    /// The value of an expression that must be known before the query runs.
    pub fn constant(&self, expr: &Expr, what: &str) -> Result<ScalarValue> {
        if plans::reads_columns(expr) {
            return Err(SqlError::unsupported(format_args!("{what} that is not constant")));
        }
        plans::evaluate(expr)
    }
}

fn is_preferred(sql_type: SqlType) -> bool {
    matches!(
        sql_type,
        SqlType::Double | SqlType::Text | SqlType::TimestampTz | SqlType::Interval | SqlType::Boolean
    )
}

/// The steps of "Type Conversion: Functions" in PostgreSQL's manual. One survivor is the answer.
fn best_overloads(name: &str, arguments: &[Typed]) -> Vec<&'static Overload> {
    let given: Vec<_> = arguments.iter().map(Typed::known_type).collect();
    let count = |overload: &Overload, test: &dyn Fn(SqlType, SqlType) -> bool| {
        given
            .iter()
            .zip(overload.parameters())
            .filter(|(from, to)| from.is_some_and(|from| test(from, **to)))
            .count()
    };
    let mut candidates: Vec<_> = overloads::named(name)
        .filter(|overload| overload.parameters().len() == given.len())
        .filter(|overload| count(overload, &|from, to| !can_cast(from, to, Context::Implicit)) == 0)
        .collect();
    let keep_best = |candidates: &mut Vec<&Overload>, score: &dyn Fn(&Overload) -> usize| {
        let best = candidates.iter().map(|overload| score(overload)).max();
        candidates.retain(|overload| Some(score(overload)) == best);
    };
    keep_best(&mut candidates, &|overload| count(overload, &|from, to| from == to));
    keep_best(&mut candidates, &|overload| count(overload, &|from, to| from == to || is_preferred(to)));
    for position in (0..given.len()).filter(|&position| given[position].is_none()) {
        let wanted = |overload: &Overload| overload.parameters()[position];
        keep_best(&mut candidates, &|overload| usize::from(wanted(overload) == SqlType::Text));
        if candidates.windows(2).all(|pair| category(wanted(pair[0])) == category(wanted(pair[1]))) {
            keep_best(&mut candidates, &|overload| usize::from(is_preferred(wanted(overload))));
        }
    }
    // Last, suppose that the unknown arguments are of the type that all the known ones share.
    if let Some(&shared) =
        given.iter().flatten().next().filter(|&first| given.iter().flatten().all(|other| other == first))
    {
        let accepts = |overload: &Overload| {
            overload.parameters().iter().all(|&to| can_cast(shared, to, Context::Implicit))
        };
        keep_best(&mut candidates, &|overload| usize::from(accepts(overload)));
    }
    candidates
}
