//! The notice after a bulk load that leaves a table badly skewed.

use std::sync::Arc;

use kindred_catalog::{SqlError, SqlState, Table};
use kindred_wire::Notice;

use super::advice::SKEW_MAX;
use super::balance::{Tally, skew_of};
use crate::context::Context;
use crate::names::{quoted, shown_name};

/// Smaller loads are not worth a question to every member, and are uneven by chance.
const BULK_ROWS_MIN: usize = 10_000;

/// Call it once a statement has written `rows` new rows. It never fails the statement.
pub async fn tell_of_skew(context: &Context<'_>, table: &Arc<Table>, rows: usize) {
    if rows >= BULK_ROWS_MIN
        && !table.affinity().is_empty()
        && context.sees_all_of(table)
        && let Some(notice) = Box::pin(skew_notice(context, table)).await
    {
        context.session.tell(Notice::Notice(notice));
    }
}

async fn skew_notice(context: &Context<'_>, table: &Arc<Table>) -> Option<SqlError> {
    let statement = context.statement.latest().await.ok()?;
    let tally = Tally::of(&context.engine.cluster, &statement, table).await.ok()?;
    let skew = skew_of(&tally.partition_rows).filter(|&skew| skew >= SKEW_MAX)?;
    let empty = tally.partition_rows.iter().filter(|&&rows| rows == 0).count();
    let affinity =
        Vec::from_iter(table.affinity().iter().map(|&at| quoted(&table.columns[at].name))).join(", ");
    let name = shown_name(statement.catalog(), table.schema, &quoted(&table.name)).replace('\'', "''");
    let message =
        format!("table \"{}\" is skewed: its fullest partition holds {skew:.1} times its share", table.name);
    Some(
        SqlError::new(SqlState::SUCCESSFUL_COMPLETION, message)
            .detail(format!(
                "Its affinity ({affinity}) leaves {empty} of {} partitions empty.",
                tally.partition_rows.len()
            ))
            .hint(format!("Compare other affinities with SELECT * FROM kindred.advise_affinity('{name}').")),
    )
}
