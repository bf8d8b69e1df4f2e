//! `CALL`, of the procedures in schema `kindred`.

use arrow::array::AsArray;
use datafusion::sql::sqlparser::ast::{Expr, Query, SelectItem, SetExpr};
use datafusion::sql::sqlparser::dialect::PostgreSqlDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use futures::TryStreamExt;
use kindred_catalog::{Result, SqlError, SqlState};
use kindred_planner::sql::{Parameters, identifier, parse_error};

use crate::context::Context;
use crate::names::SYSTEM_SCHEMA;

/// A call of `kindred.remove_member`, the only procedure.
pub struct Call {
    /// A query that gives its argument.
    argument: Box<Query>,
}

impl Call {
    /// Reads nothing if the statement is of another kind.
    pub fn parse(parser: &mut Parser<'_>) -> Result<Option<Self>> {
        if !parser.parse_keyword(Keyword::CALL) {
            return Ok(None);
        }
        let name = parser.parse_object_name(false).map_err(parse_error)?;
        parser.expect_token(&Token::LParen).map_err(parse_error)?;
        let arguments =
            parser.parse_comma_separated0(Parser::parse_expr, Token::RParen).map_err(parse_error)?;
        parser.expect_token(&Token::RParen).map_err(parse_error)?;
        let path: Vec<_> = name.0.iter().filter_map(|part| part.as_ident()).map(identifier).collect();
        if path != [SYSTEM_SCHEMA, "remove_member"] || arguments.len() != 1 {
            let message = format!("procedure {name} with {} arguments does not exist", arguments.len());
            return Err(SqlError::new(SqlState::UNDEFINED_FUNCTION, message)
                .hint("The only procedure is kindred.remove_member(name)."));
        }
        let query = Parser::new(&PostgreSqlDialect {}).try_with_sql("SELECT CAST(NULL AS TEXT)");
        let mut argument = query.and_then(|mut parser| parser.parse_query()).map_err(parse_error)?;
        if let SetExpr::Select(select) = &mut *argument.body
            && let [SelectItem::UnnamedExpr(Expr::Cast { expr, .. })] = &mut select.projection[..]
        {
            **expr = arguments[0].clone();
        }
        Ok(Some(Self { argument }))
    }

    pub fn describe(&self, context: &Context<'_>, parameters: &mut Parameters) -> Result<()> {
        context.bind(&self.argument, parameters, None).map(drop)
    }

    pub async fn run(&self, context: &Context<'_>, parameters: &mut Parameters) -> Result<()> {
        if !context.is_superuser() {
            return Err(SqlError::new(
                SqlState::INSUFFICIENT_PRIVILEGE,
                "must be superuser to remove a member",
            ));
        }
        let query = context.bind(&self.argument, parameters, None)?;
        let batches: Vec<_> = context.run(&query).await?.try_collect().await?;
        let names: Vec<_> =
            batches.iter().flat_map(|batch| batch.column(0).as_string_opt::<i32>()).flatten().collect();
        match names[..] {
            [Some(name)] => context.engine.cluster.remove_member(name).await?,
            _ => {
                return Err(SqlError::new(
                    SqlState::NULL_VALUE_NOT_ALLOWED,
                    "a member's name must be one value, not null",
                ));
            }
        }
        crate::ddl::sweep_temporary(context.engine.cluster.clone()).await;
        Ok(())
    }
}
