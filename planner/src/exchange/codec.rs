//! Encodes table scans for the trip to another member.

use std::sync::Arc;

use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::TaskContext;
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};

use crate::leaf::{Leaf, Plan};
use crate::table_scan::TableScan;

#[derive(Debug)]
pub struct ScanCodec;

impl PhysicalExtensionCodec for ScanCodec {
    fn try_decode(
        &self,
        bytes: &[u8],
        _: &[Plan],
        _: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Plan> {
        let scan: TableScan =
            postcard::from_bytes(bytes).map_err(|error| internal_datafusion_err!("{error}"))?;
        let schema = scan.table.schema().project(&scan.columns)?;
        Ok(scan.plan(Arc::new(schema)))
    }

    fn try_encode(
        &self,
        plan: Plan,
        bytes: &mut Vec<u8>,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let scan =
            TableScan::of(&plan).ok_or_else(|| internal_datafusion_err!("{} cannot travel", plan.name()))?;
        postcard::to_io(scan, bytes).map(drop).map_err(|error| internal_datafusion_err!("{error}"))
    }
}
