//! The aggregates that plans can name. Those that DataFusion computes as PostgreSQL does are its own.

use std::sync::{Arc, LazyLock};

use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType, Field, FieldRef};
use datafusion::common::Result;
use datafusion::functions_aggregate::{array_agg, bool_and_or, count};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, GroupsAccumulator, Signature, Volatility,
};

use super::reducers::{Reducer, Reduction};
use super::sliding::{Running, Sliding};

static AGGREGATES: LazyLock<Vec<Arc<AggregateUDF>>> = LazyLock::new(|| {
    let ours = [
        Reduction::Sum,
        Reduction::Min,
        Reduction::Max,
        Reduction::Any,
        Reduction::Moments,
        Reduction::BitAnd,
        Reduction::BitOr,
        Reduction::BitXor,
    ]
    .map(|reduction| {
        Arc::new(Aggregate { reduction, signature: Signature::any(1, Volatility::Immutable) }.into())
    });
    let stock = [
        count::count_udaf(),
        bool_and_or::bool_and_udaf(),
        bool_and_or::bool_or_udaf(),
        array_agg::array_agg_udaf(),
    ];
    ours.into_iter().chain(stock).collect()
});

pub(super) fn all() -> Vec<Arc<AggregateUDF>> {
    AGGREGATES.clone()
}

/// The aggregate `name`, which must exist.
pub(crate) fn named(name: &str) -> Arc<AggregateUDF> {
    let is_named = |function: &&Arc<AggregateUDF>| {
        function.name() == name || function.aliases().iter().any(|alias| alias == name)
    };
    AGGREGATES.iter().find(is_named).expect("the binder names only known aggregates").clone()
}

pub(crate) fn sum_type(summed: &DataType) -> DataType {
    match *summed {
        DataType::Int16 | DataType::Int32 => DataType::Int64,
        DataType::Int64 => DataType::Decimal128(DECIMAL128_MAX_PRECISION, 0),
        DataType::Decimal128(_, scale) => DataType::Decimal128(DECIMAL128_MAX_PRECISION, scale),
        _ => summed.clone(),
    }
}

/// An aggregate whose partial state is just its result so far.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Aggregate {
    reduction: Reduction,
    signature: Signature,
}

impl Aggregate {
    fn reducer(&self, call: &AccumulatorArgs) -> Reducer {
        Reducer { reduction: self.reduction, state: call.return_type().clone() }
    }
}

impl AggregateUDFImpl for Aggregate {
    fn name(&self) -> &str {
        self.reduction.name()
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        Ok(if self.reduction == Reduction::Sum { sum_type(&arguments[0]) } else { arguments[0].clone() })
    }

    fn state_fields(&self, call: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        Ok(vec![Arc::new(Field::new(format!("{}[state]", call.name), call.return_type().clone(), true))])
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(Running::new(self.reducer(&call))))
    }

    fn create_sliding_accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(Sliding::new(self.reducer(&call))))
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs) -> bool {
        true
    }

    fn create_groups_accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        self.reducer(&call).groups()
    }
}
