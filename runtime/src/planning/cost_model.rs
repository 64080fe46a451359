//! What the planner must know of a model's memory and time.

use girandole_schedules::Profile;
use girandole_schedules::memory::LayerMemory;

use crate::model::operation::MicrobatchSize;
use crate::parameters::TensorUse;

/// Either [stated](super::Stated) by the layers, or [measured](super::Measured).
pub(crate) trait CostModel {
    /// Each of the model's tensors, once.
    fn tensors(&self) -> &[TensorUse];

    /// Each part's memory for one microbatch, and its time in any one unit.
    fn costs(&self, size: MicrobatchSize) -> (Vec<LayerMemory>, Profile);

    /// The time in which a link moves a byte, in that unit.
    fn byte_time(&self) -> f64;
}
