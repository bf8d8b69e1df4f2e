//! What NOTIFY sends.

use serde::{Deserialize, Serialize};

use crate::ObjectId;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Notification {
    pub database: ObjectId,
    pub channel: String,
    pub payload: String,
    /// That of the session which sent it.
    pub process_id: i32,
}

impl Notification {
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.channel.len() + self.payload.len()
    }
}
