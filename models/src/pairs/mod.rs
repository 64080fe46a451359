//! Training on preference pairs. It uses only the runtime's public API.
//!
//! A pair is one row with a [fork](girandole_runtime::Batch::fork), so its prompt is computed once. The head gives the loss
//! of each branch. The slices of a row add up theirs, and the last of them gives the pair's loss.

mod reference;

use candle_core::{Device, Result, Tensor, bail};
use candle_nn::VarBuilder;
use girandole_kernels::upload;
use girandole_runtime::{Activations, Context, Layer, Loss, LossKind, Model, Pretrained, Role};

pub use self::reference::{PairBatch, Reference};
use crate::LanguageModel;

/// The names of DPO's metrics: the mean of the chosen answer's reward less the rejected one's, and the share of pairs in
/// which that is above 0.
pub const REWARD_MARGIN: &str = "reward_margin";
/// See [`REWARD_MARGIN`].
pub const REWARD_ACCURACY: &str = "reward_accuracy";

/// The pairs of a microbatch. Each tensor is `[pairs, 2]`, with the chosen answer first.
#[non_exhaustive]
pub struct Pairs {
    /// The answers' log-probabilities, with their graph.
    pub log_probabilities: Tensor,
    /// The same under the [`Reference`].
    pub reference: Tensor,
    /// Their scored tokens.
    pub lengths: Tensor,
}

type PairLoss<'m> = Box<dyn Fn(&Pairs, &Context) -> Result<Tensor> + Send + Sync + 'm>;

/// A language model with a loss of preference pairs. Its batches come from [`Reference::attach`].
///
/// ```no_run
/// # use girandole_models::{Dataset, LanguageModel, Pairwise, Reference};
/// # fn run(comm: girandole_comm::Communicator) -> Result<(), Box<dyn std::error::Error>> {
/// let model = LanguageModel::open("my-model")?.for_pairs();
/// let data = Dataset::open("pairs.jsonl", &model, None)?;
/// // A hinge on the margin.
/// let hinge = Pairwise::new(&model, |pairs, _| {
///     let gains = (&pairs.log_probabilities - &pairs.reference)?;
///     (gains.narrow(1, 0, 1)? - gains.narrow(1, 1, 1)?)?.affine(-0.1, 1.0)?.relu()
/// });
/// let mut pipeline = girandole_runtime::Pipeline::builder(&hinge, comm).build()?;
/// let mut reference = Reference::new(&model)?;
/// for batch in data.batches(16) {
///     reference.measure(&mut pipeline, &batch?)?;
/// }
/// for batch in data.batches(16) {
///     pipeline.train_step(&reference.attach(batch?)?)?;
/// }
/// # Ok(()) }
/// ```
pub struct Pairwise<'m> {
    model: &'m LanguageModel,
    loss: PairLoss<'m>,
}

impl<'m> Pairwise<'m> {
    /// `loss` gives a loss for each pair, and a step's is their mean. The model must be [for pairs](LanguageModel::for_pairs).
    pub fn new(model: &'m LanguageModel, loss: impl Fn(&Pairs, &Context) -> Result<Tensor> + Send + Sync + 'm) -> Self {
        Self { model, loss: Box::new(loss) }
    }

    /// Direct preference optimisation, by Rafailov et al. An answer's reward is `beta` times what its log-probability has
    /// gained over the reference's.
    pub fn dpo(model: &'m LanguageModel, beta: f64) -> Self {
        Self::new(model, move |pairs, context| {
            let rewards = ((&pairs.log_probabilities - &pairs.reference)? * beta)?;
            let margins = (rewards.narrow(1, 0, 1)? - rewards.narrow(1, 1, 1)?)?;
            context.add_metric(REWARD_MARGIN, &margins, margins.elem_count() as f64)?;
            context.add_metric(REWARD_ACCURACY, &margins.gt(0.0)?, margins.elem_count() as f64)?;
            // `ln(1 + exp(-margin))`, shifted by a constant so that nothing overflows and its slope at 0 is right.
            let shift = margins.detach().neg()?.relu()?;
            (shift.neg()?.exp()? + (margins + &shift)?.neg()?.exp()?)?.log()? + shift
        })
    }
}

impl Model for Pairwise<'_> {
    fn layer_count(&self) -> usize {
        self.model.layer_count()
    }

    fn build_layer(&self, index: usize, vb: VarBuilder) -> Result<Box<dyn Layer>> {
        if !self.model.is_for_pairs() {
            bail!("pairs need a model with no dropout and no balance loss: call LanguageModel::for_pairs");
        }
        self.model.build_layer(index, vb)
    }

    fn part_count(&self, layer: usize) -> usize {
        self.model.part_count(layer)
    }

    fn build_part(&self, layer: usize, part: usize, vb: VarBuilder) -> Result<Box<dyn Layer>> {
        if self.part_count(layer) == 1 { self.build_layer(layer, vb) } else { self.model.build_part(layer, part, vb) }
    }

    fn loss(&self, output: &Activations, labels: &Activations, context: &Context) -> Result<Loss> {
        let (Some(rows), true) =
            (context.unpadded_rows(), context.spans().iter().all(|span| context.fork(span).is_some()))
        else {
            bail!("a pairwise loss needs rows with chosen and rejected answers");
        };
        let (count, losses) = (rows.count(), &output[0]);
        let (own, nothing) = (losses.neg()?.reshape((count, 2))?, || Loss::new((losses.sum_all()? * 0.0)?, 0.0));
        let Some(known) = labels.get(1) else {
            reference::report(&own, context)?;
            return nothing();
        };
        let mut log_probabilities = own;
        if let Some(earlier) = context.carried("pair")? {
            log_probabilities = (log_probabilities + earlier.pad_with_zeros(0, 0, count - 1)?)?;
        }
        context.carry("pair", &log_probabilities.narrow(0, 0, 1)?)?;
        let first = usize::from(context.slice().is_some_and(|slice| !slice.is_last()));
        if first == count {
            return nothing();
        }
        let starts = Tensor::from_iter(rows.spans().skip(first).map(|(_, tokens)| tokens.start as u32), &Device::Cpu)?;
        let known = known.index_select(&upload(&starts, known.device())?, 0)?.to_dtype(losses.dtype())?;
        let pairs = Pairs {
            log_probabilities: log_probabilities.narrow(0, first, count - first)?,
            reference: known.narrow(1, 0, 2)?,
            lengths: known.narrow(1, 2, 2)?,
        };
        let found = (self.loss)(&pairs, context)?;
        if found.elem_count() != count - first {
            bail!(
                "a pairwise loss must give one number for each of {} pairs, but gave {:?}",
                count - first,
                found.dims()
            );
        }
        Loss::new(found.sum_all()?, (count - first) as f64)
    }

    fn loss_kind(&self) -> LossKind {
        LossKind::PerToken
    }

    fn takes_forks(&self) -> bool {
        true
    }

    fn unpadded_row_cost(&self, length: usize) -> Option<f64> {
        self.model.unpadded_row_cost(length)
    }

    fn last_layer_has_loss(&self) -> bool {
        true
    }

    fn pretrained(&self) -> Option<&Pretrained> {
        self.model.pretrained()
    }

    fn role(&self, name: &str) -> Role {
        self.model.role(name)
    }

    fn initial_value(&self, name: &str) -> Result<Option<Tensor>> {
        self.model.initial_value(name)
    }

    fn describe(&self) -> String {
        format!("for pairs, {}", self.model.describe())
    }
}
