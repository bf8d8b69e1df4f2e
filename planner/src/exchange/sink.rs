//! The end of a fragment whose rows are inserted from the member that computes them.

use std::sync::Arc;

use arrow::array::{BinaryArray, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::execute_stream;
use futures::{StreamExt, TryStreamExt};

use crate::leaf::{Leaf, Plan, stream};
use crate::planner::Member;
use crate::semantics::{to_engine_error, to_sql_error};

/// Its one row is the receipt from `Host::insert`.
#[derive(Debug)]
pub struct Sink {
    input: [Plan; 1],
    pub ticket: Vec<u8>,
}

impl Sink {
    fn schema() -> SchemaRef {
        Arc::new(Schema::new(vec![Field::new("receipt", DataType::Binary, false)]))
    }

    pub fn plan(input: Plan, ticket: Vec<u8>) -> Plan {
        Self { input: [input], ticket }.into_plan(Self::schema(), 1, None)
    }
}

impl Leaf for Sink {
    const NAME: &'static str = "Sink";

    fn execute(&self, _: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (host, ticket) = (Member::of(&context)?.host.clone(), self.ticket.clone());
        let batches = execute_stream(self.input[0].clone(), context)?.map_err(to_sql_error).boxed();
        let receipt = async move {
            let receipt = host.insert(&ticket, batches).await.map_err(to_engine_error)?;
            Ok(RecordBatch::try_new(Self::schema(), vec![Arc::new(BinaryArray::from_vec(vec![&receipt]))])?)
        };
        Ok(stream(Self::schema(), futures::stream::once(receipt)))
    }

    fn inputs(&self) -> &[Plan] {
        &self.input
    }

    fn over(&self, mut inputs: Vec<Plan>) -> Option<Plan> {
        Some(Self::plan(inputs.pop()?, self.ticket.clone()))
    }
}
