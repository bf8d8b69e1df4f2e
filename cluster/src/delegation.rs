//! Inserts whose rows go from the members that compute them straight to their holders.
//!
//! The coordinator's writer issues a ticket. Each member appends rows under it and returns a receipt.
//! The writer then sorts and claims as for any large write, so nothing counts before it finishes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use arrow::array::Int64Array;
use futures::future::try_join_all;
use futures::{Stream, TryFutureExt, TryStreamExt};
use kindred_catalog::codec::Zone;
use kindred_catalog::{CommitVersion, MemberId, Result, SqlError, Table};
use kindred_storage::{Chunk, Claim, Intent, LoadId, Room};
use serde::{Deserialize, Serialize};

use crate::changes::Target;
use crate::holder::{Action, Write};
use crate::routing::Routes;
use crate::transport::Request;
use crate::writer::{BUFFER_BYTES_MAX, Split};
use crate::{Cluster, offload, violations};

#[derive(Serialize, Deserialize)]
pub(crate) struct Ticket {
    pub(crate) table: Arc<Table>,
    pub(crate) claim: Claim,
    pub(crate) load: LoadId,
    pub(crate) version: CommitVersion,
    /// What the coordinator expects of each member.
    pub(crate) incarnations: BTreeMap<MemberId, u64>,
    pub(crate) routes: Routes,
    pub(crate) left_out: BTreeSet<MemberId>,
    pub(crate) zone: String,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Receipt {
    pub(crate) rows: u64,
    /// Each with the incarnation that took the rows.
    pub(crate) holders: BTreeMap<MemberId, u64>,
}

impl Cluster {
    /// Appends whole rows under a ticket from `TableWriter::ticket`, and returns the receipt.
    pub async fn append_for(
        &self,
        ticket: &[u8],
        mut chunks: impl Stream<Item = Result<Chunk>> + Unpin,
    ) -> Result<Vec<u8>> {
        let ticket: Ticket = postcard::from_bytes(ticket).map_err(SqlError::internal)?;
        self.wait_applied(ticket.version).await?;
        let (table, zone) = (&ticket.table, Zone::parse(&ticket.zone)?);
        let (mut receipt, mut buffer, mut buffer_bytes) = (Receipt::default(), Vec::new(), 0);
        while let Some(chunk) = chunks.try_next().await? {
            if chunk.rows == 0 {
                continue;
            }
            violations::check_rows(table, &chunk, None, &zone)?;
            self.check_room(Room::ForRows)?;
            if buffer_bytes + chunk.bytes() > BUFFER_BYTES_MAX {
                self.send_for(&ticket, std::mem::take(&mut buffer), &mut receipt).await?;
                buffer_bytes = 0;
            }
            buffer_bytes += chunk.bytes();
            receipt.rows += chunk.rows as u64;
            buffer.push(chunk);
        }
        self.send_for(&ticket, buffer, &mut receipt).await?;
        postcard::to_stdvec(&receipt).map_err(SqlError::internal)
    }

    pub async fn add_row_ids(&self, table: &Table, rows: &mut Chunk) -> Result<()> {
        if table.row_id() == Some(rows.columns.len()) {
            rows.columns.push(Arc::new(Int64Array::from_iter_values(self.row_ids(rows.rows).await?)));
        }
        Ok(())
    }

    async fn send_for(&self, ticket: &Ticket, buffer: Vec<Chunk>, receipt: &mut Receipt) -> Result<()> {
        if buffer.is_empty() {
            return Ok(());
        }
        let Ticket { table, claim, load, version, incarnations, routes, left_out, .. } = ticket;
        let target = Target { table: table.clone(), state: self.state() };
        let split = Split {
            target: target.clone(),
            shape: table.clone(),
            intent: Intent::Insert,
            routes: routes.clone(),
            left_out: left_out.clone(),
        };
        let end = receipt.rows;
        let shares = offload(true, move || split.shares(buffer, None, end)).await?;
        let incarnation_of = |member| incarnations.get(&member).copied().unwrap_or_default();
        receipt.holders.extend(shares.iter().map(|&(member, _)| (member, incarnation_of(member))));
        let send = |(member, rows)| {
            let incarnation = incarnation_of(member);
            let write = Write::new(
                &target,
                incarnation,
                *version,
                *claim,
                Action::Append(*load, rows),
                Duration::ZERO,
            );
            self.ask(member, Request::Write(write)).map_err(move |error| self.blame(error, table, member))
        };
        try_join_all(shares.into_iter().map(send)).await.map(drop)
    }
}
