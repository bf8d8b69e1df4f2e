//! Encodes table scans and sinks for the trip to another member.

use std::sync::Arc;

use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::TaskContext;
use datafusion_proto::bytes::{
    physical_plan_from_bytes_with_extension_codec, physical_plan_to_bytes_with_extension_codec,
};
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use serde::{Deserialize, Serialize};

use super::sink::Sink;
use crate::leaf::{Leaf, Plan};
use crate::table_scan::TableScan;

#[derive(Debug)]
pub struct LeafCodec;

#[derive(Serialize, Deserialize)]
enum Encoded {
    Scan(TableScan),
    Sink { fragment: Vec<u8>, ticket: Vec<u8> },
}

impl PhysicalExtensionCodec for LeafCodec {
    fn try_decode(
        &self,
        bytes: &[u8],
        _: &[Plan],
        context: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Plan> {
        match postcard::from_bytes(bytes).map_err(|error| internal_datafusion_err!("{error}"))? {
            Encoded::Scan(scan) => {
                let schema = scan.table.schema().project(&scan.columns)?;
                Ok(scan.plan(Arc::new(schema)))
            }
            Encoded::Sink { fragment, ticket } => {
                let fragment = physical_plan_from_bytes_with_extension_codec(&fragment, context, self)?;
                Ok(Sink { fragment, ticket }.plan())
            }
        }
    }

    fn try_encode(
        &self,
        plan: Plan,
        bytes: &mut Vec<u8>,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let encoded = match (TableScan::of(&plan), Sink::of(&plan)) {
            (Some(scan), _) => Encoded::Scan(scan.clone()),
            (_, Some(Sink { fragment, ticket })) => Encoded::Sink {
                fragment: physical_plan_to_bytes_with_extension_codec(fragment.clone(), self)?.into(),
                ticket: ticket.clone(),
            },
            _ => return Err(internal_datafusion_err!("{} cannot travel", plan.name())),
        };
        postcard::to_io(&encoded, bytes).map(drop).map_err(|error| internal_datafusion_err!("{error}"))
    }
}
