//! What `COMMENT ON` says of an object and its parts.
//!
//! The comments are an entry of their own beside the object, so writing one changes no table's
//! revision and waits for no writer.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Catalog, ColumnId, Object, ObjectId};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Comments {
    pub object: ObjectId,
    pub texts: BTreeMap<Subject, String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Subject {
    Whole,
    /// In a view, by position.
    Column(ColumnId),
    Index(String),
    Constraint(String),
}

impl Comments {
    /// Dumps take this text for granted, and would otherwise erase it where they are restored.
    pub fn of_public_schema(object: ObjectId) -> Self {
        Self { object, texts: [(Subject::Whole, "standard public schema".to_owned())].into() }
    }

    /// The id of the entry for `object`. No fresh id has the top bit.
    pub fn id_for(object: ObjectId) -> ObjectId {
        ObjectId(!object.0)
    }
}

impl Catalog {
    pub fn comments(&self, object: ObjectId) -> Option<&Comments> {
        if let Object::Comments(comments) = self.get(Comments::id_for(object))? {
            Some(comments)
        } else {
            None
        }
    }
}
