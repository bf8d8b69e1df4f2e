//! The leaf of a fragment at which the rows of another stage arrive.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Result, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use kindred_catalog::MemberId;

use super::part::Part;
use crate::leaf::{Leaf, Plan, stream};

#[derive(Clone, Debug)]
pub struct Receive {
    pub feed: usize,
    pub senders: Vec<MemberId>,
    schema: SchemaRef,
    /// Set by the member that runs it, which then reads one stream from each sender.
    part: Option<Arc<Part>>,
}

impl Receive {
    pub fn plan(feed: usize, senders: Vec<MemberId>, schema: SchemaRef) -> Plan {
        Self { feed, senders, schema: schema.clone(), part: None }.into_plan(schema, 1, None)
    }

    /// The fragment, ready to receive as a step of `part`.
    pub(super) fn connect(fragment: Plan, part: &Arc<Part>) -> Result<Plan> {
        let connect = |step: Plan| {
            let Some(receive) = Self::of(&step) else { return Ok(Transformed::no(step)) };
            let connected = Self { part: Some(part.clone()), ..receive.clone() };
            Ok(Transformed::yes(connected.into_plan(step.schema(), receive.senders.len(), None)))
        };
        fragment.transform_up(connect).data()
    }
}

impl Leaf for Receive {
    const NAME: &'static str = "Receive";

    fn execute(&self, sender: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let Some(part) = &self.part else { return internal_err!("a receiver was not connected") };
        Ok(stream(self.schema.clone(), part.receive(self.feed, self.senders[sender], context)?))
    }
}
