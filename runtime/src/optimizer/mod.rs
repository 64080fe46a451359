//! Optimizers, which see only the parameters of their own rank.

mod adamw;
mod candle;
mod group;
mod rate;

use std::collections::BTreeMap;

use candle_core::{Result, Shape, Tensor, Var, bail};
use girandole_kernels::Kernels;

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
    /// The whole parameter's, of which `weight` and `gradient` may be flat shards.
    pub shape: &'a Shape,
    /// For [`OptimizerKind::Fused`]: a view of the elements of `weight` that `gradient` is for.
    pub master: Tensor,
    /// The same elements of the copy that layers compute with, if that is in bf16.
    pub bf16_copy: Option<Tensor>,
    /// Those for the master's device and dtype.
    pub kernels: &'static dyn Kernels,
}

/// What an optimizer needs of a parameter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OptimizerKind {
    /// All of it, as one that takes a tensor's norm does. Every replica makes the whole update.
    #[default]
    WholeTensors,
    /// Each element's update depends on that element alone. So each replica is given only its shard, as a flat
    /// [`weight`](Update::weight), and keeps only that shard's state (ZeRO-1). Checkpoints put together the tensors of
    /// the [state](Optimizer::state) that have the shard's shape. It must give its [settings](Optimizer::settings).
    Elementwise,
    /// As `Elementwise`, but it writes to [`master`](Update::master) and to [`bf16_copy`](Update::bf16_copy) itself, which
    /// saves a copy.
    Fused,
}

/// Turns gradients into new weights. It must be deterministic, since each copy of a shared weight is updated apart.
pub trait Optimizer {
    /// Updates the weights. Every call lists all of this rank's optimized parameters, in the same order, unless
    /// it gives its [`tensors`](Self::tensors).
    fn step(&mut self, updates: &[Update]) -> Result<()>;

    /// Sets the learning rate of the next step.
    fn set_learning_rate(&mut self, rate: f64);

    /// Its settings, which all ranks must share. They are compared at the start. With `None`, the default, the copies
    /// of shared weights are compared after the first update instead.
    fn settings(&self) -> Option<String> {
        None
    }

    /// Whether replicas may divide its work and its state.
    fn kind(&self) -> OptimizerKind {
        OptimizerKind::WholeTensors
    }

    /// Checkpoints hold it, and are refused to an optimizer of another name. By default it is the type's.
    fn name(&self) -> String {
        let path = std::any::type_name::<Self>().split('<').next().unwrap_or_default();
        path.rsplit("::").next().unwrap_or(path).into()
    }

    /// Refuses settings that do not suit the whole model's optimized parameters. It is called at the start.
    fn check_names(&self, _names: &[&str]) -> Result<()> {
        Ok(())
    }

    /// May allocate the state for these elements of a master. It is called before the first batch, so that a job that
    /// does not fit fails in its first step.
    fn allocate(&mut self, _name: &str, _master: &Tensor) -> Result<()> {
        Ok(())
    }

    /// The tensors that [`allocate`](Self::allocate) or [`restore`](Self::restore) made for the named parameter, if it has
    /// any yet, so that they can wait in the host's memory. [`step`](Self::step) must then change them in place, and take
    /// the parameters a few at a time. With `None`, the default, neither they nor trained weights are offloaded.
    fn tensors(&self, _name: &str) -> Option<Vec<Tensor>> {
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
