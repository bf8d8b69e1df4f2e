//! Encodes result rows straight from Arrow columns into the connection's buffer.

use std::ops::Range;

use arrow::array::RecordBatch;
use futures::stream::{BoxStream, Fuse, StreamExt};
use kindred_catalog::codec::{ColumnWriter, Zone};
use kindred_catalog::{Result, SqlError, SqlState, SqlType};

use crate::outbox::FLUSH_BYTES;
use crate::session::Rows;
use crate::violation;

/// Which values are binary: no flag for none, one for all, or one for each.
#[derive(Clone, Default)]
pub(crate) struct Formats(Vec<bool>);

impl Formats {
    /// `kind` names the `count` things that the codes apply to.
    pub fn new(codes: &[u16], count: usize, kind: &str) -> Result<Self> {
        if codes.len() > 1 && codes.len() != count {
            return Err(violation(format!("bind message has {} formats for {count} {kind}", codes.len())));
        }
        match codes.iter().find(|&&code| code > 1) {
            Some(code) => Err(SqlError::new(
                SqlState::INVALID_PARAMETER_VALUE,
                format!("unsupported format code: {code}"),
            )),
            None => Ok(Self(codes.iter().map(|&code| code == 1).collect())),
        }
    }

    pub fn all(is_binary: bool) -> Self {
        Self(vec![is_binary])
    }

    pub fn is_binary(&self, index: usize) -> bool {
        self.0.get(index).or(self.0.first()).is_some_and(|&is_binary| is_binary)
    }
}

/// A result, and how far it has been sent.
pub(crate) struct Cursor {
    batches: Fuse<BoxStream<'static, Result<RecordBatch>>>,
    tag: Option<String>,
    /// What a tag that counts the rows begins with.
    verb: &'static str,
    types: Vec<SqlType>,
    formats: Formats,
    zone: Zone,
    /// The columns of the current batch, each with whether it is binary, and the rows still to send.
    columns: Vec<(ColumnWriter, bool)>,
    unsent: Range<usize>,
}

impl Cursor {
    pub fn new(rows: Rows, formats: Formats, zone: Zone) -> Self {
        let types = rows.columns.iter().map(|&(_, sql_type)| sql_type).collect();
        let (batches, tag) = (rows.batches.fuse(), rows.tag);
        Self { batches, tag, verb: "SELECT", types, formats, zone, columns: Vec::new(), unsent: 0..0 }
    }

    pub fn fetched(rows: Rows, formats: Formats, zone: Zone) -> Self {
        Self { verb: "FETCH", ..Self::new(rows, formats, zone) }
    }

    pub fn tag(&self, rows: u64) -> String {
        self.tag.clone().unwrap_or_else(|| format!("{} {rows}", self.verb))
    }

    /// Waits until there are rows to send, and says whether there are.
    pub async fn has_rows(&mut self) -> Result<bool> {
        while self.unsent.is_empty() {
            self.columns.clear();
            let Some(batch) = self.batches.next().await.transpose()? else { return Ok(false) };
            for (index, (column, &sql_type)) in batch.columns().iter().zip(&self.types).enumerate() {
                self.columns.push((
                    ColumnWriter::typed(column, sql_type, self.zone.clone())?,
                    self.formats.is_binary(index),
                ));
            }
            self.unsent = 0..batch.num_rows();
            tokio::task::consume_budget().await;
        }
        Ok(true)
    }

    /// Appends DataRow messages until the batch ends, `rows_max` is reached or `out` is worth sending.
    /// Returns how many it wrote.
    pub fn write(&mut self, rows_max: u64, out: &mut Vec<u8>) -> Result<u64> {
        let [high, low] = (self.columns.len() as u16).to_be_bytes();
        let mut rows = 0;
        while rows < rows_max && out.len() < FLUSH_BYTES {
            let Some(row) = self.unsent.next() else { break };
            let start = out.len() + 1;
            out.extend_from_slice(&[b'D', 0, 0, 0, 0, high, low]);
            for (column, is_binary) in &self.columns {
                let value_start = out.len();
                out.extend_from_slice(&(-1i32).to_be_bytes());
                if column.is_null(row) {
                    continue;
                }
                if *is_binary {
                    column.write_binary(row, out)
                } else {
                    column.write_text(row, out)
                }
                let length = (out.len() - value_start - 4) as u32;
                out[value_start..value_start + 4].copy_from_slice(&length.to_be_bytes());
            }
            set_length(out, start)?;
            rows += 1;
        }
        Ok(rows)
    }
}

/// Fills in the length, at `start`, of the message that `out` ends with.
#[inline]
pub(crate) fn set_length(out: &mut [u8], start: usize) -> Result<()> {
    let length = i32::try_from(out.len() - start).map_err(|_| {
        SqlError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, "a result row cannot be larger than 2 GiB")
    })?;
    out[start..start + 4].copy_from_slice(&length.to_be_bytes());
    Ok(())
}
