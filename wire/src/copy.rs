//! The messages of COPY, in both directions.

use futures::TryStreamExt;
use futures::stream::BoxStream;
use kindred_catalog::{Result, SqlError, SqlState};
use pgwire::messages::copy::{CopyDone, CopyInResponse, CopyOutResponse};

use crate::connection::Connection;
use crate::inbox::Message;
use crate::outbox::FLUSH_BYTES;
use crate::session::CopySink;
use crate::{Flow, Stop, violation};

#[derive(Clone, Copy)]
pub struct CopyLayout {
    pub columns: usize,
    pub is_binary: bool,
}

impl CopyLayout {
    fn describe<T>(self, message: impl FnOnce(i8, i16, Vec<i16>) -> T) -> T {
        message(self.is_binary.into(), self.columns as i16, vec![self.is_binary.into(); self.columns])
    }
}

/// A part of what a COPY puts out. It can be built on any thread.
pub struct CopyData {
    pub bytes: Vec<u8>,
    pub rows: u64,
    /// What the next message is to begin with.
    opening: Vec<u8>,
    is_framed: bool,
}

impl CopyData {
    /// For `Outcome::CopyOut` it must be framed: each piece then becomes a message, and clients
    /// count on one for each row.
    pub fn new(is_framed: bool, capacity: usize) -> Self {
        Self { bytes: Vec::with_capacity(capacity), rows: 0, opening: Vec::new(), is_framed }
    }

    /// Adds bytes that belong in the first message of the next part, as the binary format's header does.
    pub fn open_with(&mut self, bytes: &[u8]) {
        if self.is_framed { &mut self.opening } else { &mut self.bytes }.extend_from_slice(bytes);
    }

    fn prepend(&mut self, opening: &[u8]) -> Result<()> {
        let length = u32::from_be_bytes(std::array::from_fn(|at| self.bytes[1 + at])) as usize;
        self.bytes.splice(5..5, opening.iter().copied());
        crate::rows::set_length(&mut self.bytes[..1 + length + opening.len()], 1)
    }

    #[inline]
    pub fn push(&mut self, write: impl FnOnce(&mut Vec<u8>)) -> Result<()> {
        let start = self.bytes.len() + 1;
        if self.is_framed {
            self.bytes.extend_from_slice(b"d\0\0\0\0");
        }
        write(&mut self.bytes);
        if self.is_framed { crate::rows::set_length(&mut self.bytes, start) } else { Ok(()) }
    }
}

impl Connection<'_> {
    pub async fn copy_in(&mut self, layout: CopyLayout, mut sink: Box<dyn CopySink>) -> Flow<u64> {
        self.outbox.push(&layout.describe(CopyInResponse::new));
        self.outbox.flush().await?;
        let inbox = &mut self.inbox;
        let receive = async {
            loop {
                let Message { tag, body } = inbox.message().await?;
                match tag {
                    b'd' => sink.write(body?.0).await?,
                    b'c' => return Ok(()),
                    b'f' => {
                        let message = format!("COPY from stdin failed: {}", body?.text()?);
                        return Err(SqlError::new(SqlState::QUERY_CANCELED, message).into());
                    }
                    // Drivers send these after every Execute, before they know that it is a COPY.
                    b'H' | b'S' => {}
                    b'X' => return Err(Stop::Closed),
                    _ => {
                        return Err(Stop::Fatal(violation(format!(
                            "unexpected message type 0x{tag:02X} during COPY from stdin"
                        ))));
                    }
                }
            }
        };
        self.interrupt.during(receive).await?;
        self.interrupt.watch(&mut self.inbox, sink.finish()).await
    }

    pub async fn copy_out(
        &mut self,
        layout: CopyLayout,
        mut data: BoxStream<'static, Result<CopyData>>,
    ) -> Flow<u64> {
        self.outbox.push(&layout.describe(CopyOutResponse::new));
        let (mut rows, mut opening) = (0, Vec::new());
        while let Some(mut part) = self.interrupt.watch(&mut self.inbox, data.try_next()).await? {
            if !opening.is_empty() && !part.bytes.is_empty() {
                part.prepend(&std::mem::take(&mut opening))?;
            }
            opening.append(&mut part.opening);
            rows += part.rows;
            for piece in part.bytes.chunks(FLUSH_BYTES) {
                self.outbox.push_with(|out| {
                    out.extend_from_slice(piece);
                    Ok(())
                })?;
                if self.outbox.is_full() {
                    self.outbox.flush().await?;
                }
            }
        }
        self.outbox.push(&CopyDone::new());
        Ok(rows)
    }
}
