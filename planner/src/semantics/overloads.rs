//! The table of strict scalar functions and operators: those that give NULL for any NULL argument.

use std::collections::HashMap;
use std::sync::LazyLock;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use datafusion::logical_expr::ColumnarValue;
use kindred_catalog::{Result, SqlType};

use super::{
    arrays, bytes, clock, date_format, datetime, extract, json, json_edits, math, number_format, patterns,
    quoting, regexps, text, trigonometry,
};

pub(crate) struct Overload {
    pub name: &'static str,
    pub result: SqlType,
    /// Whether the name of the session's time zone follows the arguments.
    pub takes_zone: bool,
    pub is_volatile: bool,
    pub can_fail: bool,
    pub(super) arguments: &'static [SqlType],
    pub(super) kernel: fn(&[ColumnarValue], usize) -> Result<ArrayRef>,
}

/// Declares overloads as `"name"(argument: Kind, ...) -> Kind = formula;`, with the kinds of
/// `kinds`. A formula may use `?`. Where a result can be NULL, write `-> Kind => option;`. Before
/// the name, `total` says that it cannot fail and `volatile` that each call may differ.
macro_rules! overloads {
    ($($($mark:ident)? $name:literal($($argument:ident: $kind:ty),*) -> $result:ident $(<$item:ident>)? $(= $formula:expr)? $(=> $option:expr)?;)*) => {
        &[$($crate::semantics::overloads::Overload {
            name: $name,
            result: <$result $(<$item>)? as $crate::semantics::kinds::Kind>::TYPE,
            takes_zone: false $(|| <$kind as $crate::semantics::kinds::Kind>::IS_SESSION_ZONE)*,
            is_volatile: overloads!(@is_volatile $($mark)?),
            can_fail: overloads!(@can_fail $($mark)?),
            arguments: &[$(<$kind as $crate::semantics::kinds::Kind>::TYPE),*],
            kernel: |_arguments, rows| {
                let mut _rest = _arguments.iter();
                $(let $argument = $crate::semantics::kinds::Argument::<$kind>::new(_rest.next())?;)*
                <$result $(<$item>)? as $crate::semantics::kinds::Build<_>>::build(rows, |_row| {
                    $(if $argument.is_null(_row) {
                        return Ok(None);
                    })*
                    $(let $argument = $argument.get(_row)?;)*
                    Ok($(Some($formula))? $($option)?)
                })
            },
        }),*]
    };
    (@is_volatile volatile) => { true };
    (@is_volatile $(total)?) => { false };
    (@can_fail total) => { false };
    (@can_fail $(volatile)?) => { true };
}
pub(super) use overloads;

static BY_NAME: LazyLock<HashMap<&str, Vec<&Overload>>> = LazyLock::new(|| {
    let tables = [
        date_format::OVERLOADS,
        number_format::OVERLOADS,
        datetime::OVERLOADS,
        extract::OVERLOADS,
        arrays::OVERLOADS,
        json::JSON_READERS,
        json::JSONB_READERS,
        json::OVERLOADS,
        json_edits::OVERLOADS,
        bytes::OVERLOADS,
        clock::OVERLOADS,
        quoting::OVERLOADS,
        regexps::OVERLOADS,
        trigonometry::OVERLOADS,
        math::OVERLOADS,
        patterns::OVERLOADS,
        text::OVERLOADS,
    ];
    let mut by_name = HashMap::<_, Vec<_>>::new();
    for overload in tables.into_iter().flatten() {
        by_name.entry(overload.name).or_default().push(overload);
    }
    by_name
});

impl Overload {
    /// The types of the arguments that a query gives.
    pub fn parameters(&self) -> &'static [SqlType] {
        &self.arguments[..self.arguments.len() - usize::from(self.takes_zone)]
    }

    pub fn invoke(&self, arguments: &[ColumnarValue], rows: usize) -> Result<ArrayRef> {
        (self.kernel)(arguments, rows)
    }
}

pub(crate) fn names() -> impl Iterator<Item = &'static str> {
    BY_NAME.keys().copied()
}

pub(crate) fn named(name: &str) -> impl Iterator<Item = &'static Overload> + use<> {
    BY_NAME.get(name).into_iter().flatten().copied()
}

/// The overload that a bound call means. Its arguments include the zone, if it takes one.
pub(crate) fn resolve(name: &str, arguments: &[DataType]) -> Option<&'static Overload> {
    let holds = |(wanted, given): (&SqlType, &DataType)| match (wanted, given) {
        (SqlType::Numeric(_), DataType::Decimal128(..)) => true,
        (SqlType::TimestampTz, DataType::Timestamp(_, zone)) => zone.is_some(),
        (SqlType::TimestampTz, _) => false,
        _ => wanted.arrow() == *given,
    };
    named(name).find(|overload| {
        overload.arguments.len() == arguments.len() && overload.arguments.iter().zip(arguments).all(holds)
    })
}

/// The name under which the table lists a function or operator that has several.
pub(crate) fn usual_name(name: &str) -> &str {
    match name {
        "ceiling" => "ceil",
        "pow" | "^" => "power",
        "char_length" | "character_length" => "length",
        "^@" => "starts_with",
        "jsonb_exists" => "?",
        "jsonb_exists_any" => "?|",
        "jsonb_exists_all" => "?&",
        "jsonb_contains" => "@>",
        "jsonb_contained" => "<@",
        "uuidv4" => "gen_random_uuid",
        _ => name,
    }
}
