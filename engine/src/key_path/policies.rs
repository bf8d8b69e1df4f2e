//! Row-level security for one row. A policy with a subquery leaves the statement to the planner.

use arrow::array::AsArray;
use kindred_catalog::access::{Condition, PolicyCommand};
use kindred_catalog::{Result, SqlError};
use kindred_planner::sql::demands;
use kindred_storage::Chunk;

use super::value::Names;
use crate::dml::{Purpose, RowExpression};

/// Sets of conditions, of each of which a row must meet one, and the error for a new row that does not.
#[derive(Default)]
pub struct Policies(Vec<(Vec<RowExpression>, SqlError)>);

impl Policies {
    /// Each of `asked` is a command, and whether its policies' WITH CHECK comes before their USING.
    pub fn new(Names { context, table, .. }: &Names, asked: &[(PolicyCommand, bool)]) -> Option<Self> {
        let catalog = context.statement.catalog();
        if !context.rights.is_under_policies(catalog, table.object) {
            return Some(Self::default());
        }
        let compile = |condition: &&Condition| {
            let purpose = Purpose::Condition("POLICY");
            let compiled = context
                .in_scope(*context, |scope| RowExpression::stored(scope, table, &condition.sql, purpose));
            compiled.ok().filter(RowExpression::is_reusable)
        };
        let access = catalog.access(table.object);
        let demands = asked
            .iter()
            .flat_map(|&(command, checks)| demands(&access.policies, context.rights, command, checks));
        let compiled = demands.map(|demand| {
            Some((demand.any_of.iter().map(compile).collect::<Option<_>>()?, demand.complaint(table, true)))
        });
        compiled.collect::<Option<_>>().map(Self)
    }

    /// The error for the first set that `row` fails.
    pub fn complaint(&self, row: &Chunk, now: i64) -> Result<Option<&SqlError>> {
        'sets: for (any_of, complaint) in &self.0 {
            for condition in any_of {
                if condition.evaluate(row, &[], now)?.as_boolean().true_count() == 1 {
                    continue 'sets;
                }
            }
            return Ok(Some(complaint));
        }
        Ok(None)
    }

    pub fn admit(&self, new: &Chunk, now: i64) -> Result<()> {
        self.complaint(new, now)?.cloned().map_or(Ok(()), Err)
    }
}
