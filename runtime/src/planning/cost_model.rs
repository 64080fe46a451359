//! What the planner must know of a model's memory and time.

use girandole_schedules::Profile;
use girandole_schedules::memory::LayerMemory;

use crate::model::operation::MicrobatchSize;
use crate::parameters::TensorUse;

/// Either [stated](super::Stated) by the layers, or [measured](super::Measured).
pub(crate) trait CostModel {
    /// Each of the model's tensors, once.
    fn tensors(&self) -> &[TensorUse];

    /// Each layer's memory for one microbatch.
    fn memory(&self, size: MicrobatchSize) -> Vec<LayerMemory>;

    /// Each layer's time for one microbatch, in any one unit.
    fn profile(&self, size: MicrobatchSize) -> Profile;
}
