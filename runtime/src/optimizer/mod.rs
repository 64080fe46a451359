//! Optimizers, which see only the parameters of their own rank.

mod adamw;
mod candle;
mod group;
mod rate;

use std::collections::BTreeMap;
use std::ops::Range;

use candle_core::{Result, Tensor, Var, bail};

pub use self::adamw::AdamW;
pub use self::candle::CandleOptimizer;
pub use self::group::ParameterGroup;
pub use self::rate::LearningRate;

/// One parameter's part in an optimizer step.
#[non_exhaustive]
pub struct Update<'a> {
    /// The parameter's global name.
    pub name: &'a str,
    /// The master weight, to be changed in place.
    pub weight: &'a Var,
    /// The sum of its gradients over the step, or `None` for an optional parameter that got none.
    pub gradient: Option<Tensor>,
    /// What to multiply the sum by. It divides by the batch's loss weight, and clips.
    pub scale: f64,
    /// The step's number, from 1.
    pub step: u64,
    /// The copy that layers compute with, if that is narrower than the master.
    pub(crate) narrow: Option<&'a Var>,
    /// The elements that this rank updates, if replicas divide them. Only AdamW is given parts.
    pub(crate) part: Option<&'a Range<usize>>,
    /// Whether only the composed kernels may run.
    pub(crate) composed: bool,
}

/// Turns gradients into new weights. It must be deterministic, since each copy of a shared weight is updated apart.
pub trait Optimizer {
    /// Updates the weights. Every call lists all of this rank's optimized parameters, in the same order.
    fn step(&mut self, updates: &[Update]) -> Result<()>;

    /// Sets the learning rate of the next step.
    fn set_learning_rate(&mut self, rate: f64);

    /// Its settings, which all ranks must share. They are compared at the start. With `None`, the default, the copies
    /// of shared weights are compared after the first update instead.
    fn settings(&self) -> Option<String> {
        None
    }

    /// Girandole's own optimizer can update a part of a tensor, and writes the layers' bf16 copies in the same pass.
    #[doc(hidden)]
    fn as_adamw(&mut self) -> Option<&mut AdamW> {
        None
    }

    /// What a checkpoint must hold for the named parameter. By default, saving is refused.
    fn state(&self, _name: &str) -> Result<BTreeMap<String, Tensor>> {
        bail!("this optimizer's state cannot be saved: use girandole::AdamW, or implement Optimizer::state")
    }

    /// Takes back what [`state`](Self::state) gave, as tensors on the host.
    fn restore(&mut self, _name: &str, _weight: &Var, _state: BTreeMap<String, Tensor>) -> Result<()> {
        bail!("this optimizer's state cannot be restored: use girandole::AdamW, or implement Optimizer::restore")
    }
}
