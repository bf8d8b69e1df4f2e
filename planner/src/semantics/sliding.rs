//! A reduction over one group: all rows so far, or a window's frame, from which rows also leave.

use arrow::array::{Array, ArrayRef, new_null_array};
use arrow::compute::{filter, is_not_null};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{Accumulator, EmitTo};

use super::reducers::Reducer;
use crate::kernels::Kernel;

impl Reducer {
    /// The state of `earlier` and then all of `values`, which are rows or states.
    fn extended(&self, earlier: &ArrayRef, values: &ArrayRef) -> Result<ArrayRef> {
        let values =
            if values.null_count() > 0 { filter(values, &is_not_null(values)?)? } else { values.clone() };
        let kernel = Kernel::named(self.reduction.name());
        let reduced = kernel.and_then(|kernel| kernel.reduce(&values, &[values.len() as u32], &self.state));
        let mut group = self.groups()?;
        for values in [earlier.clone(), reduced.unwrap_or(values)] {
            group.update_batch(std::slice::from_ref(&values), &vec![0; values.len()], None, 1)?;
        }
        group.evaluate(EmitTo::All)
    }

    fn nothing(&self) -> ArrayRef {
        new_null_array(&self.state, 1)
    }
}

#[derive(Debug)]
pub(super) struct Running {
    reducer: Reducer,
    state: ArrayRef,
}

impl Running {
    pub fn new(reducer: Reducer) -> Self {
        Self { state: reducer.nothing(), reducer }
    }
}

impl Accumulator for Running {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.state = self.reducer.extended(&self.state, &values[0])?;
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.update_batch(states)
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        ScalarValue::try_from_array(&self.state, 0)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![self.evaluate()?])
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.state.get_array_memory_size()
    }
}

/// A queue made of two stacks. Nothing is ever subtracted, so a value that has left the frame
/// leaves no rounding error, NaN or scale behind.
#[derive(Debug)]
pub(super) struct Sliding {
    /// For each of the older rows, oldest last, the state of it and all the older rows after it.
    leaving: Vec<ArrayRef>,
    arrived: Vec<ArrayRef>,
    arrived_state: Running,
}

impl Sliding {
    pub fn new(reducer: Reducer) -> Self {
        Self { leaving: Vec::new(), arrived: Vec::new(), arrived_state: Running::new(reducer) }
    }

    fn turn_over(&mut self) -> Result<()> {
        let reducer = &self.arrived_state.reducer;
        let mut state = reducer.nothing();
        for values in self.arrived.drain(..).rev() {
            for row in (0..values.len()).rev() {
                state = reducer.extended(&values.slice(row, 1), &state)?;
                self.leaving.push(state.clone());
            }
        }
        self.arrived_state.state = reducer.nothing();
        Ok(())
    }
}

impl Accumulator for Sliding {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.arrived.push(values[0].clone());
        self.arrived_state.update_batch(values)
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for _ in 0..values[0].len() {
            if self.leaving.is_empty() {
                self.turn_over()?;
            }
            self.leaving.pop();
        }
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.update_batch(states)
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let Running { reducer, state } = &self.arrived_state;
        match self.leaving.last() {
            Some(older) => ScalarValue::try_from_array(&reducer.extended(older, state)?, 0),
            None => self.arrived_state.evaluate(),
        }
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![self.evaluate()?])
    }

    fn size(&self) -> usize {
        self.arrived_state.size() * (1 + self.leaving.len() + self.arrived.len())
    }
}
