//! Encodes fragments and batches for the trip to another member.

use std::cell::Cell;
use std::sync::{Arc, LazyLock};

use arrow::array::{AsArray, LargeBinaryArray, RecordBatch};
use arrow::buffer::{Buffer, OffsetBuffer};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use arrow::ipc::reader::StreamDecoder;
use arrow::ipc::writer::StreamWriter;
use datafusion::common::{DataFusionError, Result, internal_datafusion_err};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion_proto::bytes::{
    physical_plan_from_bytes_with_proto_converter, physical_plan_to_bytes_with_proto_converter,
};
use datafusion_proto::physical_plan::to_proto::serialize_physical_expr_with_converter;
use datafusion_proto::physical_plan::{
    PhysicalExtensionCodec, PhysicalPlanDecodeContext, PhysicalPlanNodeExt, PhysicalProtoConverterExtension,
};
use datafusion_proto::protobuf::physical_expr_node::ExprType;
use datafusion_proto::protobuf::physical_plan_node::PhysicalPlanType;
use datafusion_proto::protobuf::{
    PhysicalExprNode, PhysicalExtensionExprNode, PhysicalExtensionNode, PhysicalPlanNode,
};
use kindred_catalog::MemberId;
use prost::Message;
use serde::{Deserialize, Serialize};

use super::receive::Receive;
use super::sink::Sink;
use crate::leaf::{Expr, Leaf, Plan};
use crate::table_scan::TableScan;

/// prost refuses messages that nest 100 deep, and a step or an operation takes up to three of those.
const NESTING_MAX: usize = 16;
/// Starts a step that is a message of its own. No `Encoded` starts with it.
const NESTED: u8 = u8::MAX;

/// The schema of a batch that holds another. Outputs of any schema can then be those of one task.
pub static PARCEL: LazyLock<SchemaRef> =
    LazyLock::new(|| Arc::new(Schema::new(vec![Field::new("parcel", DataType::LargeBinary, false)])));

pub fn malformed(error: impl std::fmt::Display) -> DataFusionError {
    internal_datafusion_err!("could not pass a message between members: {error}")
}

pub fn pack(batch: &RecordBatch) -> Result<RecordBatch> {
    let mut writer = StreamWriter::try_new(Vec::new(), batch.schema_ref())?;
    writer.write(batch)?;
    let bytes = writer.into_inner()?;
    let parcel =
        LargeBinaryArray::new(OffsetBuffer::from_lengths([bytes.len()]), Buffer::from_vec(bytes), None);
    Ok(RecordBatch::try_new(PARCEL.clone(), vec![Arc::new(parcel)])?)
}

pub fn unpack(parcel: &RecordBatch) -> Result<RecordBatch> {
    let mut bytes = parcel.column(0).as_binary::<i64>().values().clone();
    StreamDecoder::new().decode(&mut bytes)?.ok_or_else(|| malformed("a parcel is empty"))
}

pub fn encode(fragment: Plan) -> Result<Vec<u8>> {
    Ok(physical_plan_to_bytes_with_proto_converter(fragment, &LeafCodec, &Shallow::default())?.into())
}

pub fn decode(bytes: &[u8], context: &TaskContext) -> Result<Plan> {
    physical_plan_from_bytes_with_proto_converter(bytes, context, &LeafCodec, &Shallow::default())
}

#[derive(Debug)]
struct LeafCodec;

#[derive(Serialize, Deserialize)]
enum Encoded {
    Scan(TableScan),
    Sink { ticket: Vec<u8> },
    Receive { feed: usize, senders: Vec<MemberId>, no_rows: Vec<u8> },
}

impl PhysicalExtensionCodec for LeafCodec {
    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Plan],
        context: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Plan> {
        Ok(match postcard::from_bytes(bytes).map_err(malformed)? {
            Encoded::Scan(scan) => {
                let schema = scan.table.schema().project(&scan.columns)?;
                scan.plan(Arc::new(schema))
            }
            Encoded::Sink { ticket } => Sink::plan(inputs[0].clone(), ticket),
            Encoded::Receive { feed, senders, no_rows } => {
                Receive::plan(feed, senders, decode(&no_rows, context)?.schema())
            }
        })
    }

    fn try_encode(
        &self,
        plan: Plan,
        bytes: &mut Vec<u8>,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let encoded = if let Some(scan) = TableScan::of(&plan) {
            Encoded::Scan(scan.clone())
        } else if let Some(sink) = Sink::of(&plan) {
            Encoded::Sink { ticket: sink.ticket.clone() }
        } else if let Some(Receive { feed, senders, .. }) = Receive::of(&plan) {
            let no_rows = encode(Arc::new(EmptyExec::new(plan.schema())))?;
            Encoded::Receive { feed: *feed, senders: senders.clone(), no_rows }
        } else {
            return Err(malformed(format_args!("{} cannot travel", plan.name())));
        };
        postcard::to_io(&encoded, bytes).map(drop).map_err(malformed)
    }
}

/// Makes every so many levels of a plan or an expression a message of their own.
#[derive(Default)]
struct Shallow {
    depth: Cell<usize>,
}

impl Shallow {
    fn nest<M: Message>(
        &self,
        convert: impl FnOnce() -> Result<M>,
        wrap: impl FnOnce(Vec<u8>) -> M,
    ) -> Result<M> {
        let depth = self.depth.get() + 1;
        self.depth.set(depth);
        let message = convert()?;
        self.depth.set(depth - 1);
        Ok(if depth.is_multiple_of(NESTING_MAX) { wrap(message.encode_to_vec()) } else { message })
    }
}

impl PhysicalProtoConverterExtension for Shallow {
    fn execution_plan_to_proto(
        &self,
        plan: &Plan,
        codec: &dyn PhysicalExtensionCodec,
    ) -> Result<PhysicalPlanNode> {
        let wrap = |bytes: Vec<u8>| {
            let nested = PhysicalExtensionNode { node: [&[NESTED], &bytes[..]].concat(), inputs: Vec::new() };
            PhysicalPlanNode { physical_plan_type: Some(PhysicalPlanType::Extension(nested)) }
        };
        self.nest(|| PhysicalPlanNode::try_from_physical_plan_with_converter(plan.clone(), codec, self), wrap)
    }

    fn proto_to_execution_plan(
        &self,
        step: &PhysicalPlanNode,
        context: &PhysicalPlanDecodeContext,
    ) -> Result<Plan> {
        if let Some(PhysicalPlanType::Extension(extension)) = &step.physical_plan_type
            && let [NESTED, bytes @ ..] = extension.node.as_slice()
        {
            return self.proto_to_execution_plan(&Message::decode(bytes).map_err(malformed)?, context);
        }
        self.default_proto_to_execution_plan(step, context)
    }

    fn physical_expr_to_proto(
        &self,
        expr: &Expr,
        codec: &dyn PhysicalExtensionCodec,
    ) -> Result<PhysicalExprNode> {
        let wrap = |bytes| {
            let nested = PhysicalExtensionExprNode { expr: bytes, inputs: Vec::new() };
            PhysicalExprNode { expr_id: None, expr_type: Some(ExprType::Extension(nested)) }
        };
        self.nest(|| serialize_physical_expr_with_converter(expr, codec, self), wrap)
    }

    fn proto_to_physical_expr(
        &self,
        expr: &PhysicalExprNode,
        schema: &Schema,
        context: &PhysicalPlanDecodeContext,
    ) -> Result<Expr> {
        if let Some(ExprType::Extension(nested)) = &expr.expr_type {
            let expr = Message::decode(nested.expr.as_slice()).map_err(malformed)?;
            return self.proto_to_physical_expr(&expr, schema, context);
        }
        self.default_proto_to_physical_expr(expr, schema, context)
    }
}
