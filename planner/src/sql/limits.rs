//! `LIMIT`, `OFFSET` and `FETCH`.
//!
//! Constant counts become a limit step. `WITH TIES`, and counts that only the running query knows,
//! number the rows and filter by that number.

use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, LogicalPlan, lit};
use datafusion::sql::sqlparser::ast;
use kindred_catalog::{Result, SqlError, SqlState, SqlType};

use super::binder::{Binder, Clause, Rows};
use super::names::Names;
use super::parse::{syntax_error, syntax_error_near};
use super::plans;
use crate::semantics::function::call;
use crate::semantics::row_counts::row_count;

struct Limits<'a> {
    skip: Option<&'a ast::Expr>,
    fetch: Option<&'a ast::Expr>,
    /// `FETCH FIRST ROW`, with no count.
    fetches_one: bool,
    has_ties: bool,
}

impl<'a> Limits<'a> {
    fn of(query: &'a ast::Query) -> Result<Self> {
        let (limit, offset) = match &query.limit_clause {
            None => (None, None),
            Some(ast::LimitClause::LimitOffset { limit, offset, limit_by }) if limit_by.is_empty() => {
                (limit.as_ref(), offset.as_ref())
            }
            Some(_) => return Err(syntax_error("LIMIT #,# syntax is not supported")),
        };
        let skip = offset.map(|offset| &offset.value);
        match &query.fetch {
            None => Ok(Self { skip, fetch: limit, fetches_one: false, has_ties: false }),
            Some(_) if limit.is_some() => Err(syntax_error("multiple LIMIT clauses not allowed")),
            Some(fetch) if fetch.percent => Err(syntax_error_near("PERCENT")),
            Some(fetch) if fetch.with_ties && query.order_by.is_none() => {
                Err(syntax_error("WITH TIES cannot be specified without ORDER BY clause"))
            }
            Some(ast::Fetch { quantity, with_ties, .. }) => Ok(Self {
                skip,
                fetch: quantity.as_ref(),
                fetches_one: quantity.is_none(),
                has_ties: *with_ties,
            }),
        }
    }
}

impl<'a> Binder<'a> {
    /// Applies the query's limits, and its locks, which count only the rows that they get.
    pub fn limited(&mut self, query: &'a ast::Query, rows: Rows) -> Result<Rows> {
        let limits = Limits::of(query)?;
        let bind = |binder: &mut Self| {
            let skip = binder.row_count(limits.skip, "OFFSET")?;
            let fetch =
                if limits.fetches_one { lit(1_i64) } else { binder.row_count(limits.fetch, "LIMIT")? };
            if limits.has_ties && fetch.as_literal().is_some_and(ScalarValue::is_null) {
                let message = "row count cannot be null in FETCH FIRST ... WITH TIES clause";
                return Err(SqlError::new(SqlState::INVALID_ROW_COUNT_IN_LIMIT, message));
            }
            if let (Some(&ScalarValue::Int64(skip)), Some(&ScalarValue::Int64(fetch)), false) =
                (skip.as_literal(), fetch.as_literal(), limits.has_ties)
            {
                return Ok((rows, skip, fetch));
            }
            if !query.locks.is_empty() {
                return Err(SqlError::unsupported(
                    "locking rows under WITH TIES or a limit that is not constant",
                ));
            }
            Ok((
                Rows { plan: binder.by_number(rows.plan, skip, fetch, limits.has_ties)?, ..rows },
                None,
                None,
            ))
        };
        let (rows, skip, fetch) = self.in_level(Names::default(), Clause::Output, bind)?.0;
        if !query.locks.is_empty() {
            return self.locked_rows(query, rows, skip, fetch);
        }
        Ok(Rows { plan: plans::limit(rows.plan, skip, fetch), ..rows })
    }

    /// A `BIGINT` that is NULL for no limit.
    fn row_count(&mut self, count: Option<&'a ast::Expr>, clause: &'static str) -> Result<Expr> {
        let Some(count) = count else { return Ok(plans::null(SqlType::BigInt)) };
        let count = self.in_clause(Clause::Other(clause), |binder| binder.expression(count))?;
        let count = self.require(count, SqlType::BigInt, clause)?;
        if plans::reads_columns(&count) {
            return match count.is_volatile() {
                true => Err(SqlError::unsupported(format_args!("a volatile {clause} that reads a query"))),
                false => Ok(call("row_count", vec![count, lit(clause)])),
            };
        }
        Ok(match plans::evaluate(&count)? {
            ScalarValue::Int64(Some(count)) => lit(row_count(count, clause)?),
            _ => plans::null(SqlType::BigInt),
        })
    }

    fn by_number(
        &mut self,
        plan: LogicalPlan,
        skip: Expr,
        fetch: Expr,
        has_ties: bool,
    ) -> Result<LogicalPlan> {
        if matches!(&plan, LogicalPlan::Projection(outputs) if matches!(*outputs.input, LogicalPlan::Sort(_)))
        {
            return Err(SqlError::unsupported("a function of the session under this kind of limit"));
        }
        let (order, number, place) = (plans::order_of(&plan), self.fresh("row_number"), self.fresh("rank"));
        let mut plan = self.number_rows(plan, Vec::new(), order.clone(), &number)?;
        if has_ties {
            plan = self.rank_rows(plan, order.clone(), &place)?;
        }
        let signed = |column| plans::cast(Expr::Column(column), SqlType::BigInt.arrow());
        let (first, last) = (signed(number.clone()), signed(if has_ties { place } else { number }));
        let or = |count, otherwise: i64| plans::fold(call("coalesce", vec![count, lit(otherwise)]));
        let (skip, fetch) = (or(skip, 0), or(fetch, plans::ROWS_MAX));
        let is_kept = first.gt(skip.clone()).and(last.lt_eq(skip + fetch.clone())).and(fetch.gt(lit(0_i64)));
        Ok(plans::sort(self.filter(plan, is_kept)?, order))
    }
}
