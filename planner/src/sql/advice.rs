//! `kindred.advise_affinity('table')` in `FROM`. The engine supplies its rows.

use datafusion::common::ScalarValue;
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::sqlparser::ast::{self, TableAlias, TableFactor};
use kindred_catalog::{Object, Result, SqlType};

use super::binder::{Binder, Clause};
use super::calls::{Call, no_function, wrong_object};
use super::names::Names;
use super::parse::qualified_name;
use super::plans;
use super::session_calls::{find, without_regclass};

const NAME: &str = "advise_affinity";

impl<'a> Binder<'a> {
    /// A scan of its rows and their alias, if that is what `factor` calls.
    pub fn advice(
        &mut self,
        factor: &'a TableFactor,
    ) -> Result<Option<(LogicalPlan, Option<&'a TableAlias>)>> {
        let (TableFactor::Table {
            name,
            alias,
            args: Some(ast::TableFunctionArgs { args, .. }),
            with_ordinality: false,
            ..
        }
        | TableFactor::Function { name, alias, args, with_ordinality: false, .. }) = factor
        else {
            return Ok(None);
        };
        let (schema, name) = qualified_name(name)?;
        if name != NAME || schema.is_some_and(|schema| schema != "kindred") {
            return Ok(None);
        }
        let call = Call::of_arguments(args)?;
        let (given, _) = self.in_level(Names::default(), Clause::Other("functions in FROM"), |binder| {
            let mut arguments = binder.expressions(call.arguments.iter().copied().map(without_regclass))?;
            if arguments.len() != 1 {
                return Err(no_function(NAME, &arguments));
            }
            let text = binder.require(arguments.remove(0), SqlType::Text, NAME)?;
            binder.constant(&text, "a table's name")
        })?;
        let table = match given {
            ScalarValue::Utf8(Some(text)) => match find(self.scope.relations, &text)? {
                Object::Table(table) => Some(table),
                other => return Err(wrong_object(format!("\"{}\" is not a table", other.name()))),
            },
            _ => None,
        };
        let provider = self.scope.session.affinity_advice(table)?;
        Ok(Some((plans::scan(self.fresh_qualifier(NAME), provider)?, alias.as_ref())))
    }
}
