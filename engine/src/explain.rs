//! EXPLAIN and EXPLAIN ANALYZE.

use std::time::Instant;

use datafusion::sql::sqlparser::ast::{Query, Statement, UtilityOption};
use kindred_catalog::{Result, SqlError};
use kindred_planner::sql::{Parameters, identifier};

use crate::context::Context;
use crate::names::{option_text, syntax_error};
use crate::settings::boolean;

pub const COLUMN: &str = "QUERY PLAN";

pub struct Explain<'a> {
    pub query: &'a Query,
    analyze: bool,
}

impl<'a> Explain<'a> {
    pub fn of(statement: &'a Statement) -> Result<Option<Self>> {
        let Statement::Explain { statement, analyze, format, options, .. } = statement else {
            return Ok(None);
        };
        let Statement::Query(query) = statement.as_ref() else {
            return Err(SqlError::unsupported("EXPLAIN of anything but a query"));
        };
        if let Some(format) = format {
            return Err(SqlError::unsupported(format_args!("EXPLAIN {format}")));
        }
        let mut explain = Self { query, analyze: *analyze };
        options.iter().flatten().try_for_each(|option| explain.apply(option))?;
        Ok(Some(explain))
    }

    fn apply(&mut self, option: &UtilityOption) -> Result<()> {
        let name = identifier(&option.name);
        let value = option.arg.as_ref().map_or(Ok("true".to_owned()), option_text)?;
        let switch =
            || boolean(&value).ok_or_else(|| syntax_error(format!("{name} requires a Boolean value")));
        match name.as_str() {
            "analyze" | "analyse" => self.analyze = switch()?,
            // The plan has one level of detail, and no figures of these kinds.
            "verbose" | "costs" | "buffers" | "timing" | "summary" => drop(switch()?),
            "format" if value.eq_ignore_ascii_case("text") => {}
            _ => return Err(SqlError::unsupported(format_args!("the EXPLAIN option {option}"))),
        }
        Ok(())
    }

    pub async fn lines(&self, context: &Context<'_>, parameters: &mut Parameters) -> Result<Vec<String>> {
        let start = Instant::now();
        let plan = context.plan(&context.bind(self.query, parameters, None)?).await?;
        let planning = start.elapsed();
        let describe = || context.engine.planner.explain(&plan, &context.layout(), self.analyze);
        if !self.analyze {
            return describe();
        }
        let rows = context.engine.planner.analyze(&plan).await?;
        let execution = start.elapsed() - planning;
        let mut lines = describe()?;
        lines.extend([
            format!("Rows returned: {rows}"),
            format!("Planning time: {:.3} ms", planning.as_secs_f64() * 1e3),
            format!("Execution time: {:.3} ms", execution.as_secs_f64() * 1e3),
            format!("Rows sent between members: {}", plan.rows_sent()),
        ]);
        Ok(lines)
    }
}
