//! What a user implements, and what that is handed.

mod activations;
mod batch;
mod context;
mod layer;
mod loss;
mod loss_sums;
mod metrics;
mod microbatch;
pub mod operation;
mod role;
mod slices;

use candle_core::{Result, Tensor, bail};
use candle_nn::VarBuilder;
use girandole_schedules::Parts;

pub use self::activations::Activations;
pub(crate) use self::batch::groups;
pub use self::batch::{Batch, Fork, TensorBatch};
pub use self::context::Context;
pub(crate) use self::context::PassSettings;
pub use self::layer::{Layer, Setting};
pub use self::loss::{Loss, LossKind};
pub(crate) use self::loss_sums::{Kind, LossNames, LossSums, Term, with_auxiliary_losses};
pub use self::metrics::{Metric, Metrics};
pub use self::microbatch::Span;
pub(crate) use self::microbatch::{MicrobatchRows, join, unpadded_lengths};
pub use self::role::Role;
pub(crate) use self::slices::{Carrying, RowStates};
pub use self::slices::{Slice, Slicing};
use crate::error::catching;
use crate::storage::Pretrained;

/// A network, described as layers that run one after another.
///
/// A model holds a description, not weights: each rank builds only the layers that it runs.
pub trait Model: Sync {
    /// The number of layers. Stages are cut between layers.
    fn layer_count(&self) -> usize;

    /// Builds one layer, taking its tensors from `vb`.
    ///
    /// `vb` has no prefix, and names are global: layers that ask for the same name share the tensor, on one rank or
    /// across ranks.
    fn build_layer(&self, index: usize, vb: VarBuilder) -> Result<Box<dyn Layer>>;

    /// How many parts a layer has, such as a block's attention and its feed-forward. A stage may end between them, and
    /// each can be recomputed alone. Settings, errors and [`Context::key`] still count whole layers.
    fn part_count(&self, _layer: usize) -> usize {
        1
    }

    /// Builds one part of a layer that has several. In their order they must compute what the whole layer does.
    fn build_part(&self, layer: usize, _part: usize, _vb: VarBuilder) -> Result<Box<dyn Layer>> {
        bail!("the model says that layer {layer} has several parts, but it has no build_part")
    }

    /// The loss of one microbatch, from the last layer's output.
    fn loss(&self, output: &Activations, labels: &Activations, context: &Context) -> Result<Loss>;

    /// Which rows a term of the loss depends on.
    fn loss_kind(&self) -> LossKind {
        LossKind::PerRow
    }

    /// How the named tensor is trained. By default BatchNorm's statistics are buffers and all else is trainable.
    /// An override must itself return [`Role::Buffer`] for `running_mean` and `running_var`.
    fn role(&self, name: &str) -> Role {
        if name.ends_with("running_mean") || name.ends_with("running_var") { Role::Buffer } else { Role::Trainable }
    }

    /// The weights that it starts from. Tensors that are missing there, or left over, are refused unless listed.
    fn pretrained(&self) -> Option<&Pretrained> {
        None
    }

    /// The starting value of a tensor, on any device. The runtime asks only for those that are not
    /// [pretrained](Self::pretrained). With `None` it is drawn from the seed and the name, as the layer's `Init` hint says.
    fn initial_value(&self, name: &str) -> Result<Option<Tensor>> {
        self.pretrained().map_or(Ok(None), |weights| weights.read(name).map_err(candle_core::Error::wrap))
    }

    /// The mean loss of a blind guess, such as the logarithm of the number of classes. It sets the scale on which a
    /// loss counts as [exploded](crate::StepReport::exploded).
    fn chance_loss(&self) -> Option<f64> {
        None
    }

    /// What a row of this length takes to compute, in any unit, for a model that needs no padding.
    ///
    /// If this gives a cost and the batch [gives lengths](crate::Batch::row_length), a microbatch's inputs and labels
    /// have their rows end to end, as `[tokens, ..]`, except in prediction. Every layer is told
    /// [the lengths](Context::row_lengths). `Microbatches::Auto` groups the rows by these costs, and cuts
    /// long ones if all layers [take slices](Layer::slicing).
    fn unpadded_row_cost(&self, _length: usize) -> Option<f64> {
        None
    }

    /// Whether its layers and its loss all heed [`Context::fork`], as Girandole's layers do.
    fn takes_forks(&self) -> bool {
        false
    }

    /// Whether the last layer's [`Layer::run_with_loss`] is called in place of its `run`, so that its whole output never
    /// has to exist. If that gives [a loss for each row](Loss::of_rows), [`loss`](Self::loss) gets those. Otherwise its
    /// loss is final.
    fn last_layer_has_loss(&self) -> bool {
        false
    }

    /// Settings that all ranks must share. They are compared at start.
    fn describe(&self) -> String {
        String::new()
    }
}

/// Builds one of `parts`. A share of the last layer is all of that layer.
pub(crate) fn build_part(model: &dyn Model, parts: &Parts, part: usize, vb: VarBuilder) -> Result<Box<dyn Layer>> {
    let (layer, own) = (parts.layer_of(part), parts.of_layer(parts.layer_of(part)));
    catching(|| match own.len() == 1 || parts.shares().contains(&part) {
        true => model.build_layer(layer, vb),
        false => model.build_part(layer, part - own.start, vb),
    })
}
