//! What a user implements: a model as a list of layers and a loss.

use candle_core::{ModuleT, Result, Tensor, bail};
use candle_nn::VarBuilder;

use crate::operation::Passes;
use crate::{Context, Estimate, TensorFile};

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

    /// The loss of one microbatch, from the last layer's output.
    fn loss(&self, output: &Activations, labels: &Activations, context: &Context) -> Result<Loss>;

    /// How the named tensor is trained. By default BatchNorm's statistics are buffers and all else is trainable.
    /// An override must itself return [`Role::Buffer`] for `running_mean` and `running_var`.
    fn role(&self, name: &str) -> Role {
        if name.ends_with("running_mean") || name.ends_with("running_var") { Role::Buffer } else { Role::Trainable }
    }

    /// The starting value of the named tensor, on any device. By default it is read from its
    /// [file](Self::weight_file). With `None` it is drawn from the seed and the name, as the layer's `Init` hint says.
    fn initial_value(&self, name: &str) -> Result<Option<Tensor>> {
        self.weight_file(name).map(|(file, stored)| file.read(stored).map_err(candle_core::Error::wrap)).transpose()
    }

    /// The file that holds the named tensor's [starting value](Self::initial_value) unchanged, and its name there. A GPU
    /// then gets it straight from the file, a piece at a time.
    fn weight_file(&self, _name: &str) -> Option<(&TensorFile, &str)> {
        None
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
    /// [the lengths](Context::row_lengths). `Microbatches::Auto` groups the rows by these costs.
    fn unpadded_row_cost(&self, _length: usize) -> Option<f64> {
        None
    }

    /// Whether the last layer's [`Layer::run_with_loss`] is called in place of its `run` and of [`loss`](Self::loss),
    /// so that its whole output never has to exist.
    fn last_layer_has_loss(&self) -> bool {
        false
    }

    /// For Girandole's own models.
    #[doc(hidden)]
    fn estimate(&self) -> Option<Box<dyn Estimate + '_>> {
        None
    }

    /// For Girandole's own models: whether its layers follow [`Context::earlier_positions`].
    #[doc(hidden)]
    fn continues_rows(&self) -> bool {
        false
    }

    /// Settings that all ranks must share. They are compared at start.
    fn describe(&self) -> String {
        String::new()
    }
}

/// One step of a [`Model`]. Every candle `Module` and `ModuleT` is a layer of one input and one output.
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

    /// Computes the last layer and the loss together. See [`Model::last_layer_has_loss`].
    fn run_with_loss(&self, _input: Activations, _labels: &Activations, _context: &Context) -> Result<Loss> {
        bail!("the model says that its last layer has the loss, but that layer has no run_with_loss")
    }

    /// For Girandole's own layers: the operation that [`run`](Self::run) applies to its one tensor. Neighbours that have
    /// one become a single node of candle's graph.
    #[doc(hidden)]
    fn as_operation(&self) -> Option<&dyn Passes> {
        None
    }

    /// For error messages.
    #[doc(hidden)]
    fn layer_type_name(&self) -> &'static str {
        std::any::type_name::<Self>()
    }
}

impl<M: ModuleT> Layer for M {
    fn run(&self, input: Activations, context: &Context) -> Result<Activations> {
        Ok(self.forward_t(input.single()?, context.is_training())?.into())
    }
}

/// How a named tensor is treated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// Optimized. A step in which it gets no gradient is an error.
    Trainable,
    /// Optimized in the steps in which it gets a gradient.
    Optional,
    /// Never changed.
    Frozen,
    /// Never changed, and left out of checkpoints, as an adapter's base model is. A resumed run gets it as the first run
    /// did, and is refused if its checksum has changed.
    Base,
    /// A `Var` that its layer updates, such as BatchNorm's statistics: saved, never optimized, and averaged over
    /// its copies after each step.
    Buffer,
}

impl Role {
    pub(crate) fn is_optimized(self) -> bool {
        matches!(self, Self::Trainable | Self::Optional)
    }
}

/// The tensors that pass from one layer to the next, of any number, shape and dtype.
///
/// It reads as a slice of tensors. Make one with `into` from a `Tensor` or a `Vec` of them, or with `collect`.
#[derive(Clone, Debug, Default)]
pub struct Activations(Vec<Tensor>);

impl Activations {
    /// The only tensor, or an error if there is not exactly one.
    pub fn single(&self) -> Result<&Tensor> {
        match self.0.as_slice() {
            [tensor] => Ok(tensor),
            all => bail!("expected one tensor, but got {}", all.len()),
        }
    }

    pub(crate) fn map(&self, f: impl FnMut(&Tensor) -> Result<Tensor>) -> Result<Self> {
        self.iter().map(f).collect()
    }
}

impl std::ops::Deref for Activations {
    type Target = [Tensor];

    fn deref(&self) -> &[Tensor] {
        &self.0
    }
}

impl From<Tensor> for Activations {
    fn from(tensor: Tensor) -> Self {
        Self(vec![tensor])
    }
}

impl From<Vec<Tensor>> for Activations {
    fn from(tensors: Vec<Tensor>) -> Self {
        Self(tensors)
    }
}

impl FromIterator<Tensor> for Activations {
    fn from_iter<I: IntoIterator<Item = Tensor>>(tensors: I) -> Self {
        Self(tensors.into_iter().collect())
    }
}

/// A microbatch's loss, as a sum and the weight of that sum.
///
/// The runtime divides once, by the weight of the whole batch, so microbatches may differ in size.
#[derive(Clone, Debug)]
pub struct Loss {
    pub(crate) sum: Tensor,
    pub(crate) weight: f64,
}

impl Loss {
    /// `sum` has one element. `weight` is what the mean would divide by: the rows, or the scored tokens.
    pub fn new(sum: Tensor, weight: f64) -> Result<Self> {
        if sum.elem_count() != 1 {
            bail!("a loss must be summed to one number, but its shape is {:?}", sum.dims());
        }
        if !(weight.is_finite() && weight >= 0.0) {
            bail!("the weight of a loss must be finite and not negative, but it is {weight}");
        }
        Ok(Self { sum, weight })
    }

    /// The sum, with its graph.
    pub fn sum(&self) -> &Tensor {
        &self.sum
    }

    /// What the sum is to be divided by.
    pub fn weight(&self) -> f64 {
        self.weight
    }
}
