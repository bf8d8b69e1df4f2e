//! Files of segments, one to a frame. Each segment remembers the frame that it was last seen in.

use std::collections::BTreeMap;
use std::sync::Arc;

use kindred_catalog::{PartitionId, Result, SqlError, TableId};

use crate::files::{self, Frames};
use crate::{Chunk, Room, Segment, Store, parallel};

#[derive(Clone)]
pub(crate) struct RowFile {
    pub(crate) name: Arc<str>,
    /// Of its frames.
    pub(crate) bytes: u64,
}

/// Where a segment is on disk.
#[derive(Clone, Debug)]
pub(crate) struct Home {
    pub(crate) file: Arc<str>,
    pub(crate) frame: usize,
    pub(crate) bytes: u64,
}

pub(crate) struct Part {
    pub(crate) table: TableId,
    pub(crate) partition: PartitionId,
    /// Whether the segment holds the keys of rows to delete, rather than rows.
    pub(crate) is_deleted: bool,
    pub(crate) segment: Arc<Segment>,
}

impl RowFile {
    /// Fails with 53100 unless the disk will still have `needed` room.
    pub(crate) fn write(store: &Store, name: Arc<str>, parts: &[Part], needed: Room) -> Result<Self> {
        let bytes: usize = parts.iter().map(|part| part.segment.chunk().encoded_bytes_guess()).sum();
        let _room = store.disk.promise(bytes as u64, needed)?;
        let mut sizes = Vec::with_capacity(parts.len());
        let frames = parts.iter().map(|Part { table, partition, is_deleted, segment }| {
            let frame = Vec::with_capacity(segment.chunk().encoded_bytes_guess());
            let mut frame =
                postcard::to_extend(&(table, partition, is_deleted), frame).map_err(SqlError::internal)?;
            segment.chunk().encode(&mut frame)?;
            sizes.push(frame.len() as u64);
            Ok(frame)
        });
        files::write_frames(&store.folder.join(&*name), frames)?;
        for (frame, (part, &bytes)) in parts.iter().zip(&sizes).enumerate() {
            *part.segment.home.lock() = Some(Home { file: name.clone(), frame, bytes });
        }
        Ok(Self { name, bytes: sizes.iter().sum() })
    }

    /// Checks the whole file, and decodes the frames whose numbers are `wanted`.
    pub(crate) fn read(
        store: &Store,
        name: Arc<str>,
        wanted: impl Fn(usize) -> bool + Sync,
    ) -> Result<(Self, BTreeMap<usize, Part>)> {
        let path = store.folder.join(&*name);
        let length = path.metadata().map_err(|error| files::io_error("read", &path, &error))?.len();
        let frames = parallel::map(Frames::open(&path)?.enumerate(), length as usize, |(number, frame)| {
            let frame = frame?;
            let home = Home { file: name.clone(), frame: number, bytes: frame.len() as u64 };
            let part = wanted(number).then(|| decode(store, &frame, home.clone())).transpose();
            Ok((home, part.map_err(|error| files::damaged(&path, error))?))
        })?;
        let bytes = frames.iter().map(|(home, _)| home.bytes).sum();
        let parts = frames.into_iter().filter_map(|(home, part)| Some((home.frame, part?))).collect();
        Ok((Self { name, bytes }, parts))
    }
}

fn decode(store: &Store, frame: &[u8], home: Home) -> Result<Part> {
    let ((table, partition, is_deleted), stream) =
        postcard::take_from_bytes(frame).map_err(SqlError::internal)?;
    let (copies, chunk) = (store.table(table)?, Chunk::decode(stream)?);
    let shape = if is_deleted { &copies.shapes.keys } else { &copies.shapes.rows };
    let types = chunk.columns.iter().map(|column| column.data_type().clone());
    if !types.eq(shape.columns.iter().map(|column| column.sql_type.arrow())) {
        return Err(SqlError::internal("its columns are not those of its table"));
    }
    let segment = Segment::from_sorted(shape, chunk)?;
    *segment.home.lock() = Some(home);
    Ok(Part { table, partition, is_deleted, segment: Arc::new(segment) })
}
