//! Computes output columns. A column that merely passes through keeps its form.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::common::Result;

use super::formula::Formula;
use super::piece::{Columns, Piece, Runs};
use super::{Operator, Request};

#[derive(Debug)]
pub struct Project {
    pub input: Arc<dyn Operator>,
    pub input_width: usize,
    pub outputs: Vec<Formula>,
}

#[async_trait]
impl Operator for Project {
    async fn read(self: Arc<Self>, request: Request<'_>) -> Result<Runs> {
        let outputs =
            || self.outputs.iter().zip(request.columns).map(|(output, wanted)| wanted.then_some(output));
        let mut columns = vec![false; self.input_width];
        outputs().flatten().for_each(|output| output.mark_inputs(&mut columns));
        let sieve =
            request.sieve.and_then(|(column, table)| Some((self.outputs[column].as_column()?, table)));
        let input = self.input.clone().read(Request { columns: &columns, sieve, ..request }).await?;

        let Some(pieces) = input.pieces else {
            let compute = |output: &Formula| output.on_keys(&input.per_key, input.key_count);
            let per_key = outputs().map(|output| output.map(compute).transpose()).collect::<Result<_>>()?;
            return Ok(Runs { per_key, ..input });
        };
        // Nothing is computed for each key here: it could fail on a key whose rows are all gone.
        let per_key: Columns = outputs().map(|output| input.per_key[output?.as_column()?].clone()).collect();
        let on_rows: Vec<bool> =
            outputs().zip(&per_key).map(|(output, held)| output.is_some() && held.is_none()).collect();
        let pieces = pieces.map(move |piece| {
            let piece = piece?;
            let compute = |(output, on_rows): (&Formula, &bool)| {
                Ok(match output.as_column() {
                    _ if !on_rows => None,
                    Some(column) => piece.columns[column].clone(),
                    None => Some(output.array_on_rows(&piece, &input.per_key)?.into()),
                })
            };
            let columns = self.outputs.iter().zip(&on_rows).map(compute).collect::<Result<_>>()?;
            Ok(Piece { runs: piece.runs, columns })
        });
        Ok(Runs { keys: input.keys, key_count: input.key_count, per_key, pieces: Some(Box::new(pieces)) })
    }

    fn inputs(&self) -> Vec<&Arc<dyn Operator>> {
        vec![&self.input]
    }

    fn describe(&self) -> Option<String> {
        None
    }
}
