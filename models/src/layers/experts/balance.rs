//! The balance loss: transformers' own, of each row alone, weighted by the row's scored tokens.
//!
//! It pools all layers, so each row's [tally](girandole_kernels::Tally) travels on as a second tensor, from the first
//! mixture to the last. There the slices of a row add up theirs, and the last of them gives the loss.

use candle_core::{DType, Device, Result, Tensor};
use girandole_kernels::{Buffer, Rows, upload};
use girandole_runtime::operation::{
    Backward, Call, Hidden, LayerCost, Operation, OperationCost, Origin, Sizes, Vectors, apply,
};
use girandole_runtime::{Activations, Batch, Context, Layer, Slicing};

use super::Mixture;
use crate::layers::sequence::chain;
use crate::layers::{IGNORED, Sequence};

/// The name of the balance loss among a report's metrics. It has been multiplied by its coefficient.
pub const BALANCE_LOSS: &str = "balance_loss";

/// What the last mixture needs to know.
#[derive(Clone, Copy)]
pub(crate) struct Balance {
    pub coefficient: f64,
    /// The model's mixtures.
    pub layers: usize,
}

/// A block, or half of one, that hands on the tally.
pub(crate) struct Tallying {
    pub dense: Sequence,
    /// It follows the dense part.
    pub mixture: Option<Mixture>,
    /// It is there if this is the last mixture.
    pub balance: Option<Balance>,
}

/// The tokens of each row, and of each the whole row's length and number in the batch. Padding counts as rows of no number.
fn tallied_rows((batch, rows): (&dyn Batch, Vec<usize>), call: &Call) -> (Rows, Vec<Option<(usize, usize)>>) {
    if call.context.unpadded_rows().is_some() {
        let whole = |(row, (_, tokens)): (usize, (usize, std::ops::Range<usize>))| {
            Some((row, batch.row_length(row).unwrap_or(tokens.len())))
        };
        return (call.rows.clone(), rows.into_iter().zip(call.rows.spans()).map(whole).collect());
    }
    let (mut spans, mut wholes, mut rows) = (Vec::new(), Vec::new(), rows.into_iter());
    for (place, tokens) in call.rows.spans() {
        let row = rows.next();
        let length = row.and_then(|row| batch.row_length(row)).map_or(tokens.len(), |own| own.min(tokens.len()));
        spans.extend([(place, length), (place, tokens.len() - length)]);
        wholes.extend([row.map(|row| (row, length)), None]);
    }
    (Rows::new(spans), wholes)
}

impl Balance {
    fn add_loss(
        &self,
        mut tally: Tensor,
        batch: &dyn Batch,
        mut wholes: Vec<Option<(usize, usize)>>,
        context: &Context,
    ) -> Result<()> {
        let (rows, experts) = (tally.dim(0)?, tally.dim(1)? / 2);
        if let Some(earlier) = context.carried(BALANCE_LOSS)? {
            tally = (tally + earlier.pad_with_zeros(0, 0, rows - 1)?)?;
        }
        if context.slice().is_some_and(|slice| !slice.is_last()) {
            context.carry(BALANCE_LOSS, &tally.narrow(0, 0, 1)?)?;
            wholes[0] = None;
        }
        let factor = |whole: Option<(usize, usize)>| {
            let Some((row, length)) = whole else { return Ok(0.0) };
            let scored = |labels: &Tensor| {
                let labels = labels.to_device(&Device::Cpu)?.flatten_all()?.to_dtype(DType::I64)?.to_vec1::<i64>()?;
                Ok::<_, candle_core::Error>(labels.into_iter().filter(|&label| label != IGNORED).count())
            };
            let scored = batch.labels(row..row + 1)?.first().map_or(Ok(0), scored)?;
            Ok(self.coefficient * (scored * experts) as f64 / ((self.layers * length).max(1) as f64).powi(2))
        };
        let factors = wholes.into_iter().map(factor).collect::<Result<Vec<_>>>()?;
        let factors =
            upload(&Tensor::from_vec(factors, (rows, 1), &Device::Cpu)?.to_dtype(tally.dtype())?, tally.device())?;
        let counts = tally.detach().narrow(1, 0, experts)?.broadcast_mul(&factors)?;
        context.add_loss(BALANCE_LOSS, &(tally.narrow(1, experts, experts)? * counts)?)
    }
}

impl Tallying {
    fn operations(&self) -> impl Iterator<Item = &dyn Operation> {
        [&self.dense as &dyn Operation].into_iter().chain(self.mixture.as_ref().map(|own| own as _))
    }
}

impl Layer for Tallying {
    fn run(&self, input: Activations, context: &Context) -> Result<Activations> {
        let Some((mixture, (batch, rows))) = self.mixture.as_ref().zip(context.batch()) else {
            return [apply(self, &input[0], context)].into_iter().chain(input[1..].iter().cloned().map(Ok)).collect();
        };
        let x = self.dense.apply(&input[0], context)?;
        let (call, shape) = (Call::on(&x, context)?, x.shape().clone());
        let (rows, wholes) = tallied_rows((batch, rows), &call);
        let (output, tally, backward) = mixture.mix(Hidden::new(Buffer::of(&x)?, Origin::Unsaved), rows, &call)?;
        let outputs = [output.into_values(&call)?.into_tensor(&shape)?, tally.to_tensor()?];
        let attached = context.attach_many(&[&x], &outputs, mixture.is_trainable(), move |gradients, deferred| {
            let found = backward(Buffer::of(&gradients[0])?, Some(Buffer::of(&gradients[1])?), deferred)?;
            Ok(vec![Some(found.values.into_tensor(shape)?)])
        })?;
        let (output, own) = (attached[0].clone(), &attached[1]);
        let tally = input.get(1).map_or(Ok(own.clone()), |earlier| earlier + own)?;
        match self.balance {
            Some(balance) => balance.add_loss(tally, batch, wholes, context).map(|()| output.into()),
            None => Ok(vec![output, tally].into()),
        }
    }

    fn layer_cost(&self, width: usize, sizes: &Sizes) -> Option<LayerCost> {
        Some(LayerCost::alone(self, width, sizes))
    }

    fn slicing(&self) -> Slicing {
        Slicing::Carried
    }
}

/// With no tally.
impl Operation for Tallying {
    fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)> {
        chain(self.operations(), input, call)
    }

    fn cost(&self, input: Vectors, sizes: &Sizes) -> OperationCost {
        OperationCost::of_chain(self.operations(), input, sizes)
    }

    fn is_trainable(&self) -> bool {
        self.operations().any(Operation::is_trainable)
    }
}
