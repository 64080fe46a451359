//! A layer or a loss with no pipeline around it.

use std::collections::HashMap;

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor, Var, bail};
use candle_nn::VarBuilder;
use parking_lot::Mutex;

use crate::autograd::{Deferred, SavedBytes};
use crate::model::{
    Activations, Carrying, Context, Layer, Loss, LossSums, Metrics, MicrobatchRows, Model, PassSettings, RowStates,
    Term, with_auxiliary_losses,
};
use crate::parameters::{Parameters, Source};

/// Gives a [`Layer`] or a loss what a pipeline would, so that it can be tested alone: weights, a [`Context`], and a
/// backward pass.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use girandole_runtime::{Layer, Standalone};
///
/// let mut alone = Standalone::new(DType::F32, &Device::Cpu)?;
/// let layer = alone.build(|vb| candle_nn::linear(3, 2, vb.pp("map")))?;
/// let output = layer.run(Tensor::ones((5, 3), DType::F32, &Device::Cpu)?.into(), &alone.context())?;
/// let gradients = alone.backward(&output.single()?.sum_all()?)?;
/// assert_eq!(gradients.get(&alone.weight("map.bias")?).unwrap().to_vec1::<f32>()?, [5.0, 5.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub struct Standalone {
    dtype: DType,
    values: InitialValues,
    settings: PassSettings,
    rows: MicrobatchRows,
    parameters: Parameters,
    anchor: Var,
    deferred: Deferred,
    terms: Mutex<Vec<Term>>,
    row_states: RowStates,
    carrying: Carrying,
}

impl Standalone {
    /// For weights of this dtype on this device, in training, at step 1 with the seed 0.
    pub fn new(dtype: DType, device: &Device) -> Result<Self> {
        crate::device::prepare(device, dtype, false)?;
        Ok(Self {
            dtype,
            values: InitialValues::default(),
            settings: PassSettings::training(0, 1),
            rows: MicrobatchRows::starting_at(0),
            parameters: Parameters::default(),
            anchor: Var::zeros((), DType::F32, device)?,
            deferred: Deferred::new(SavedBytes::default()),
            terms: Mutex::default(),
            row_states: RowStates::default(),
            carrying: Carrying::default(),
        })
    }

    /// Sets [`Context::is_training`].
    #[must_use]
    pub fn training(self, training: bool) -> Self {
        Self { settings: PassSettings { training, needs_gradients: training, ..self.settings }, ..self }
    }

    /// Sets the seed of new weights and of [`Context::key`].
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { settings: PassSettings { seed, ..self.settings }, ..self }
    }

    /// Sets [`Context::step`].
    #[must_use]
    pub fn step(self, step: u64) -> Self {
        Self { settings: PassSettings { step, ..self.settings }, ..self }
    }

    /// Sets [`Context::first_row`].
    #[must_use]
    pub fn first_row(self, row: usize) -> Self {
        Self { rows: MicrobatchRows::starting_at(row), ..self }
    }

    /// Starts the named weight at this value, when a later [`build`](Self::build) asks for it. Others are drawn as in a
    /// pipeline.
    #[must_use]
    pub fn initial_value(mut self, name: &str, value: Tensor) -> Self {
        self.values.0.insert(name.into(), value);
        self
    }

    /// Makes layers. Only weights from this `VarBuilder` have a [`Context::gradient`].
    pub fn build<T>(&mut self, build: impl FnOnce(VarBuilder) -> Result<T>) -> Result<T> {
        let source = Source::fresh(&self.values, self.settings.seed, self.dtype, self.anchor.device());
        self.parameters.record(source, 0, build)
    }

    /// What to pass to [`Layer::run`] and [`Model::loss`].
    pub fn context(&self) -> Context<'_> {
        Context {
            batch: None,
            settings: self.settings,
            rows: &self.rows,
            layer: 0,
            part: 0,
            row_states: &self.row_states,
            carrying: &self.carrying,
            gradients: &self.parameters.gradients,
            is_plain_sum: false,
            anchor: &self.anchor,
            composed: false,
            deferred: &self.deferred,
            terms: &self.terms,
            host_labels: None,
            uploads: &[],
        }
    }

    /// The named tensor, as its layer got it.
    pub fn weight(&self, name: &str) -> Result<Tensor> {
        match self.parameters.by_name.get(name) {
            Some(parameter) => Ok(parameter.working()),
            None => bail!("no layer has asked for {name}, only for {:?}", self.parameters.by_name.keys()),
        }
    }

    /// The gradients of `loss`, which has one element, plus the auxiliary losses added since the last call.
    ///
    /// They are those of each [`weight`](Self::weight) and of any `Var` among the inputs. Weight gradients that can be
    /// put off run last, as under a zero-bubble schedule.
    pub fn backward(&self, loss: &Tensor) -> Result<GradStore> {
        let loss = Loss::new(loss.clone(), 1.0)?.sum;
        let root = {
            let mut terms = self.terms.lock();
            let root = with_auxiliary_losses(Some(loss.clone()), &terms)?;
            terms.iter_mut().for_each(|term| term.sum = term.sum.detach());
            root.unwrap_or(loss)
        };
        self.deferred.hold();
        let mut found = root.backward()?;
        self.parameters.add_gradients(&found)?;
        self.deferred.clone().run()?;
        for (_, parameter) in self.parameters.optimized() {
            parameter.gradient.take().map(|sum| found.insert(&parameter.working(), sum));
        }
        Ok(found)
    }

    /// All the metrics and auxiliary losses so far. The losses have the weight 1.
    pub fn metrics(&self) -> Result<Metrics> {
        let mut scores = LossSums::default();
        scores.add(Some(&Loss::new(self.anchor.as_detached_tensor(), 1.0)?), &self.terms.lock())?;
        let read = |list: &[Tensor]| list[0].to_dtype(DType::F64)?.to_scalar::<f64>();
        let totals = scores.lists(scores.names()).into_iter().map(read).collect::<Result<Vec<_>>>()?;
        Ok(scores.names().report(&totals).1)
    }
}

/// A model with no layers, for `Source`.
#[derive(Default)]
struct InitialValues(HashMap<String, Tensor>);

impl Model for InitialValues {
    fn layer_count(&self) -> usize {
        0
    }

    fn build_layer(&self, index: usize, _: VarBuilder) -> Result<Box<dyn Layer>> {
        bail!("there is no layer {index}")
    }

    fn loss(&self, _: &Activations, _: &Activations, _: &Context) -> Result<Loss> {
        bail!("there is no loss")
    }

    fn initial_value(&self, name: &str) -> Result<Option<Tensor>> {
        Ok(self.0.get(name).cloned())
    }
}
