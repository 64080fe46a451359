//! A whole model in one place, which can be run from any layer on.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::execution::Boundary;
use candle_core::{DType, Device, Tensor};
use candle_nn::Init;
use girandole_schedules::Parts;

use girandole_kernels::Key;

use crate::error::{Error, Result, some_of, within};
use crate::execution::{LocalLayers, Pass, PassInput};
use crate::model::{Activations, Batch, MicrobatchRows, Model, PassSettings, unpadded_lengths};
use crate::parameters::{Buffers, Drawn, Source};

pub(super) struct Subject<'a> {
    pub local_layers: LocalLayers<'a>,
    pub batch: &'a dyn Batch,
    buffers: Buffers,
    /// Whether the batch's bf16 tensors become f32.
    widens: bool,
}

/// Some rows of the batch.
pub(super) struct Sample {
    pub input: Boundary,
    labels: Activations,
    rows: MicrobatchRows,
}

/// The result of a forward and a backward pass.
pub(super) struct Gradients {
    /// The sum of all losses, or for a layer alone the size that its [`projection`] has on average.
    pub loss: f64,
    pub weight: f64,
    /// Zeros where none arrived.
    pub of_parameters: BTreeMap<String, Tensor>,
    /// With its index, each input that wants one. Zeros where none arrived.
    pub of_inputs: Vec<(usize, Tensor)>,
}

impl<'a> Subject<'a> {
    pub fn build(
        model: &'a dyn Model,
        batch: &'a dyn Batch,
        dtype: DType,
        device: &Device,
        widens: bool,
    ) -> Result<Self> {
        if batch.rows() == 0 {
            return Err(nothing_scored());
        }
        if model.layer_count() == 0 {
            return Err(Error::Invalid("the model has no layers, so there is nothing to check".into()));
        }
        crate::device::prepare(device, dtype, false)?;
        let local_layers = LocalLayers::build(
            &Parts::whole(model.layer_count()),
            0..model.layer_count(),
            Source::fresh(model, 0, dtype, device),
        )?;
        Ok(Self { buffers: local_layers.parameters.snapshot_buffers(None)?, local_layers, batch, widens })
    }

    pub fn layer_count(&self) -> usize {
        self.local_layers.model.layer_count()
    }

    pub fn whole(&self) -> Result<Sample> {
        self.sample(0..self.batch.rows())
    }

    pub fn sample(&self, rows: Range<usize>) -> Result<Sample> {
        let rows =
            MicrobatchRows::new(self.batch, rows, 0, unpadded_lengths(self.local_layers.model, self.batch).as_deref());
        let prepare = |tensors: Activations| if self.widens { tensors.map(widen) } else { Ok(tensors) };
        let (input, labels) = (prepare(rows.inputs(self.batch)?)?, prepare(rows.labels(self.batch)?)?);
        Ok(Sample { input: Boundary::constant(&input), labels, rows })
    }

    /// How many places a pass can start at: each layer, and then the loss unless the last layer has it.
    pub fn starts(&self) -> usize {
        self.layer_count() + usize::from(!self.local_layers.model.last_layer_has_loss())
    }

    fn forward(&self, layers: Range<usize>, input: &Boundary, sample: &Sample, training: (bool, bool)) -> Result<Pass> {
        let (is_scored, needs_gradients) = training;
        self.buffers.restore()?;
        // Some layers add to the sums in their forward pass.
        self.local_layers.parameters.optimized().for_each(|(_, parameter)| drop(parameter.gradient.take()));
        let input =
            PassInput { boundary: input, labels: is_scored.then_some(&sample.labels), rows: &sample.rows, batch: None };
        Ok(self.local_layers.forward(
            layers,
            input,
            PassSettings { needs_gradients, is_checked: true, ..PassSettings::training(0, 1) },
        )?)
    }

    /// Runs only the layer at `start`, or the loss if that comes there.
    pub fn run_one(&self, start: usize, input: &Boundary, sample: &Sample) -> Result<Pass> {
        self.forward(start..self.layer_count().min(start + 1), input, sample, (start + 1 == self.starts(), true))
    }

    /// The input at each place that a pass can start at.
    pub fn inputs(&self, sample: &Sample) -> Result<Vec<Boundary>> {
        let mut inputs = vec![sample.input.clone()];
        for start in 0..self.starts() - 1 {
            inputs.push(self.run_one(start, &inputs[start], sample)?.boundary());
        }
        Ok(inputs)
    }

    /// The sum of all losses from `start` on.
    pub fn loss(&self, start: usize, input: &Boundary, sample: &Sample) -> Result<f64> {
        sum_of_losses(&self.forward(start..self.layer_count(), input, sample, (true, false))?)
    }

    /// Of the layers from `start` on.
    pub fn gradients(&self, start: usize, input: &Boundary, sample: &Sample) -> Result<Gradients> {
        let pass = self.forward(start..self.layer_count(), input, sample, (true, true))?;
        let (loss, weight) = (sum_of_losses(&pass)?, pass.loss.as_ref().map_or(0.0, |loss| loss.weight));
        self.backward(pass, &[], input, (loss, weight))
    }

    /// Of the layer at `start` alone, for a loss of [`projection`].
    pub fn gradients_alone(&self, start: usize, input: &Boundary, sample: &Sample) -> Result<Gradients> {
        let pass = self.run_one(start, input, sample)?;
        let (seeds, mut size) = (directions(&pass)?, sum_of_losses(&pass)?.abs());
        for (output, _) in pass.output.iter().zip(&seeds).filter(|(_, seed)| seed.is_some()) {
            size += norm(output)?;
        }
        self.backward(pass, &seeds, input, (size, 1.0))
    }

    fn backward(
        &self,
        pass: Pass,
        seeds: &[Option<Tensor>],
        input: &Boundary,
        scored: (f64, f64),
    ) -> Result<Gradients> {
        let ((loss, weight), found) = (scored, self.local_layers.backward(pass, seeds, false)?.0);
        let mut of_inputs = Vec::new();
        for (index, (tensor, gradient)) in input.tensors.iter().zip(found).enumerate() {
            if input.wants_gradient[index] {
                of_inputs.push((index, gradient.map_or_else(|| tensor.zeros_like(), Ok)?));
            }
        }
        let sums = self
            .local_layers
            .parameters
            .optimized()
            .map(|(name, held)| Ok((name.clone(), held.gradient.take_or_zero()?)));
        Ok(Gradients { loss, weight, of_parameters: sums.collect::<Result<_>>()?, of_inputs })
    }

    /// Of the whole model on the whole batch. If candle's backward pass fails, the error names the layer.
    pub fn all_gradients(&self, sample: &Sample) -> Result<Gradients> {
        let cause = match self.gradients(0, &sample.input, sample) {
            Ok(gradients) if gradients.weight > 0.0 => return Ok(gradients),
            Ok(_) => return Err(nothing_scored()),
            Err(cause) => cause,
        };
        // An error of a forward pass has named its layer already.
        self.loss(0, &sample.input, sample)?;
        for (start, input) in self.inputs(sample)?.iter().enumerate().rev() {
            if let Err(Error::Candle(cause)) = self.gradients(start, input, sample) {
                return Err(within(format_args!("the backward pass of {}", self.describe(start)), cause).into());
            }
        }
        Err(cause)
    }

    /// The names of the tensors that a layer has asked for.
    pub fn names_in(&self, layer: usize) -> impl Iterator<Item = &String> {
        let all = self.local_layers.parameters.by_name.iter();
        all.filter(move |(_, parameter)| parameter.layers.contains(&layer)).map(|(name, _)| name)
    }

    /// Such as `layer 2 (Conv1d, with 2.bias, 2.weight)`.
    pub fn describe(&self, start: usize) -> String {
        let Some(layer) = self.local_layers.layer(start) else { return "the loss".into() };
        let path = layer.layer_type_name().split('<').next().unwrap_or_default();
        let kind = path.rsplit("::").next().filter(|name| !name.contains('{')).unwrap_or("a closure");
        match self.names_in(start).map(String::as_str).collect::<Vec<_>>() {
            names if names.is_empty() => format!("layer {start} ({kind})"),
            names => format!("layer {start} ({kind}, with {})", some_of(&names)),
        }
    }
}

fn nothing_scored() -> Error {
    Error::Invalid("the batch has a loss weight of zero, so there is nothing to check".into())
}

pub(super) fn widen(tensor: &Tensor) -> candle_core::Result<Tensor> {
    if tensor.dtype() == DType::BF16 { tensor.to_dtype(DType::F32) } else { Ok(tensor.clone()) }
}

pub(super) fn sum_of_losses(pass: &Pass) -> Result<f64> {
    let auxiliary = pass.terms.iter().filter(|term| term.is_loss()).map(|term| &term.sum);
    pass.loss.iter().map(|loss| &loss.sum).chain(auxiliary).map(total).sum()
}

/// A fixed random tensor for each floating-point output.
fn directions(pass: &Pass) -> Result<Vec<Option<Tensor>>> {
    let like = |(index, output): (usize, &Tensor)| {
        let drawn = || {
            Drawn::new(Key::new(0).with(index as u64), Init::Randn { mean: 0.0, stdev: 1.0 }, output.shape()).on_host()
        };
        output.dtype().is_float().then(|| drawn()?.to_dtype(output.dtype())?.to_device(output.device())).transpose()
    };
    Ok(pass.output.iter().enumerate().map(like).collect::<candle_core::Result<_>>()?)
}

/// A pass's losses, plus its outputs along random directions.
pub(super) fn projection(pass: &Pass) -> Result<f64> {
    let mut sum = sum_of_losses(pass)?;
    for (output, direction) in pass.output.iter().zip(directions(pass)?) {
        sum += direction.map_or(Ok(0.0), |direction| total(&(exact(output)? * exact(&direction)?)?))?;
    }
    Ok(sum)
}

fn exact(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.detach().to_device(&Device::Cpu)?.to_dtype(DType::F64)?)
}

pub(super) fn total(tensor: &Tensor) -> Result<f64> {
    Ok(exact(tensor)?.flatten_all()?.to_vec1::<f64>()?.iter().sum())
}

pub(super) fn norm(tensor: &Tensor) -> Result<f64> {
    Ok(total(&exact(tensor)?.sqr()?)?.sqrt())
}

/// The norm of the difference between tensors of one shape. Elements that are both infinite or both NaN count as equal.
pub(super) fn distance(a: &Tensor, b: &Tensor) -> Result<f64> {
    let [a, b] = [exact(a)?.flatten_all()?.to_vec1::<f64>()?, exact(b)?.flatten_all()?.to_vec1()?];
    let differing = a.iter().zip(&b).filter(|(a, b)| a != b && !(a.is_nan() && b.is_nan()));
    let sum: f64 = differing.map(|(a, b)| (a - b).powi(2)).sum();
    Ok(if sum.is_nan() { f64::INFINITY } else { sum.sqrt() })
}

/// The names whose tensor in `found` is off by more than `tolerance` times the norm of the one in `expected`.
///
/// Some gradients are zero but for rounding, such as that of a bias before a norm. So a tensor is taken to be at least a
/// tenth as large, element for element, as the others in its layers.
pub(super) fn differing(
    subject: &Subject,
    found: &BTreeMap<String, Tensor>,
    expected: &BTreeMap<String, Tensor>,
    tolerance: f64,
) -> Result<Vec<String>> {
    let size = |tensor: &Tensor| norm(tensor).map(|norm| norm / (tensor.elem_count().max(1) as f64).sqrt());
    let sizes = expected.iter().map(|(name, tensor)| Ok((name, size(tensor)?))).collect::<Result<BTreeMap<_, _>>>()?;
    let mut names = Vec::new();
    for (name, tensor) in expected {
        let layers = subject.local_layers.parameters.by_name[name].layers.iter();
        let others = layers.flat_map(|&layer| subject.names_in(layer)).filter_map(|other| sizes.get(other));
        let size = others.fold(sizes[name], |size, other| size.max(0.1 * other));
        if distance(&found[name], tensor)? > tolerance * size * (tensor.elem_count() as f64).sqrt() {
            names.push(name.clone());
        }
    }
    Ok(names)
}
