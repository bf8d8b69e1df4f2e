//! Inserts whose rows never reach the coordinator: the member that computes a row also finishes it.

use std::sync::Arc;

use arrow::array::new_null_array;
use futures::TryStreamExt;
use kindred_catalog::codec::Zone;
use kindred_catalog::{Column, Result, SqlError, Table};
use kindred_cluster::{Cluster, TableWriter};
use kindred_storage::Chunk;
use serde::{Deserialize, Serialize};

use super::rules::{RowTests, TableRules};
use super::{RowExpression, of_batch};
use crate::context::Batches;

/// Where a column's values come from.
#[derive(Serialize, Deserialize)]
pub(super) enum Source {
    /// A position in the query's rows.
    Given(usize),
    Default(RowExpression),
    Null,
}

#[derive(Serialize, Deserialize)]
struct Ticket {
    for_writer: Vec<u8>,
    table: Arc<Table>,
    sources: Vec<Source>,
    tests: RowTests,
    zone: String,
    now: i64,
}

pub(super) async fn ticket(
    writer: &mut TableWriter,
    rules: &TableRules,
    sources: Vec<Source>,
    zone: &Zone,
    now: i64,
) -> Result<Vec<u8>> {
    let (table, tests) = (rules.table.clone(), rules.row_tests.clone());
    let ticket =
        Ticket { for_writer: writer.ticket().await?, table, sources, tests, zone: zone.to_string(), now };
    postcard::to_stdvec(&ticket).map_err(SqlError::internal)
}

/// Adds this member's share of the rows, and returns the receipt for the coordinator's writer.
pub async fn insert_delegated(cluster: &Cluster, ticket: &[u8], rows: Batches) -> Result<Vec<u8>> {
    let Ticket { for_writer, table, sources, tests, zone, now } =
        &postcard::from_bytes(ticket).map_err(SqlError::internal)?;
    let zone = &Zone::parse(zone)?;
    let finish = move |given: Chunk| async move {
        let values = |(column, source): (&Column, &Source)| match source {
            Source::Given(position) => Ok(given.columns[*position].clone()),
            Source::Default(value) if given.rows > 0 => value.evaluate(&given, &[], *now),
            _ => Ok(new_null_array(&column.sql_type.arrow(), given.rows)),
        };
        let columns = table.visible_columns().iter().zip(sources).map(values).collect::<Result<_>>()?;
        let mut new = Chunk { columns, rows: given.rows };
        cluster.add_row_ids(table, &mut new).await?;
        tests.check(table, &new, None, zone, *now).map(|()| new)
    };
    let rows = rows.try_filter(|batch| std::future::ready(batch.num_rows() > 0));
    cluster.append_for(for_writer, Box::pin(rows.map_ok(of_batch).and_then(finish))).await
}
