//! One step of a model.

use candle_core::{ModuleT, Result, bail};

use super::operation::{LayerCost, Operation, Sizes};
use super::{Activations, Context, Loss, Slicing};

/// One step of a [`Model`](crate::Model). Every candle `Module` and `ModuleT` is a layer of one input and one output.
///
/// Implement it to take or return several tensors, or to use the [`Context`]. A skip connection is a tensor that the
/// layers in between pass along. [`Standalone`](crate::Standalone) runs a layer with no pipeline.
///
/// ```
/// use candle_core::{Module, Result};
/// use girandole_runtime::{Activations, Context, Layer};
///
/// /// Changes the first tensor, and passes on the others.
/// struct Middle(candle_nn::Linear);
///
/// impl Layer for Middle {
///     fn run(&self, input: Activations, _: &Context) -> Result<Activations> {
///         let mut tensors = input.to_vec();
///         tensors[0] = self.0.forward(&tensors[0])?.relu()?;
///         Ok(tensors.into())
///     }
/// }
/// ```
pub trait Layer {
    /// Computes the layer on one microbatch.
    fn run(&self, input: Activations, context: &Context) -> Result<Activations>;

    /// Computes the last layer and the loss together. See [`Model::last_layer_has_loss`](crate::Model::last_layer_has_loss).
    fn run_with_loss(&self, _input: Activations, _labels: &Activations, _context: &Context) -> Result<Loss> {
        bail!("the model says that its last layer has the loss, but that layer has no run_with_loss")
    }

    /// The operation that [`run`](Self::run) applies to its one tensor, if it does nothing else. Neighbours that have one
    /// become a single node of candle's graph, and replicas sum their gradients as the backward pass leaves each.
    fn as_operation(&self) -> Option<&dyn Operation> {
        None
    }

    /// Its memory and time for a microbatch of vectors of this width, by default those of its
    /// [operation](Self::as_operation). If all layers state theirs, a model needs no run for its forecast.
    fn layer_cost(&self, width: usize, sizes: &Sizes) -> Option<LayerCost> {
        Some(LayerCost::of(self.as_operation()?, width, sizes))
    }

    /// Whether long rows may reach it in [slices](Context::slice), by default as its [operation](Self::as_operation)
    /// says. In generation, a model of such layers computes each token once.
    fn slicing(&self) -> Slicing {
        self.as_operation().map_or(Slicing::WholeRows, Operation::slicing)
    }

    /// What it computes with that no tensor's shape shows, such as the base of its rotary angles. Checkpoints hold these.
    fn checkpoint_settings(&self) -> Vec<Setting> {
        Vec::new()
    }

    /// What error messages call it.
    fn layer_type_name(&self) -> &'static str {
        std::any::type_name::<Self>()
    }
}

impl<M: ModuleT> Layer for M {
    fn run(&self, input: Activations, context: &Context) -> Result<Activations> {
        Ok(self.forward_t(input.single()?, context.is_training())?.into())
    }
}

/// A [note](crate::Checkpoint::note) that a layer puts into every checkpoint.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Setting {
    pub(crate) name: String,
    pub(crate) value: String,
    pub(crate) is_fixed: bool,
}

impl Setting {
    /// A checkpoint that has another value for it is refused.
    pub fn fixed(name: impl Into<String>, value: impl ToString) -> Self {
        Self { name: name.into(), value: value.to_string(), is_fixed: true }
    }

    /// A resumed run may change it.
    pub fn changeable(name: impl Into<String>, value: impl ToString) -> Self {
        Self { is_fixed: false, ..Self::fixed(name, value) }
    }
}
