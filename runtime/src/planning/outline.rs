//! What a model's layers say of themselves, when they are built with no weights.

use girandole_schedules::Parts;

use super::Stated;
use crate::model::operation::Target;
use crate::model::{Batch, LossKind, Slicing, build_part};
use crate::parameters::{Source, TensorSpecs};

/// Rows are cut for their cost into slices of at least this mean length, on the CPU and on a GPU. Shorter ones would
/// spend much of their time on passes over the weights.
const LEAST_SLICE: [usize; 2] = [256, 1024];

pub(crate) struct Outline<'m> {
    pub parts: Parts,
    /// Whether all layers can go on from a row's earlier positions.
    pub takes_slices: bool,
    /// If the loss can too, the least mean length of a slice.
    pub least_slice: Option<usize>,
    /// If all layers state their costs.
    pub stated: Option<Stated<'m>>,
}

impl<'m> Outline<'m> {
    /// Every rank builds every layer for this, so it does so only if the model takes unpadded rows, or if its costs are
    /// `wanted`. A `sample` tells the form of the input.
    pub fn of(source: Source<'_, 'm>, target: Target, sample: Option<&dyn Batch>, wanted: bool) -> Self {
        let (model, mut specs) = (source.model, TensorSpecs::default());
        let (parts, is_unpadded) = (
            Parts::new((0..model.layer_count()).map(|layer| model.part_count(layer))),
            model.unpadded_row_cost(1).is_some(),
        );
        let build = |part| {
            specs
                .record(part, target.dtype, &|name| source.has_value(name), |vb| build_part(model, &parts, part, vb))
                .ok()
        };
        let built = (wanted || is_unpadded).then(|| (0..parts.count()).map(build).collect::<Option<Vec<_>>>());
        let Some(layers) = built.flatten().filter(|layers| !layers.is_empty()) else {
            return Self { parts, takes_slices: false, least_slice: None, stated: None };
        };
        let takes_slices = is_unpadded && layers.iter().all(|layer| layer.slicing() > Slicing::WholeRows);
        let (last, is_plain_sum) = (&layers[layers.len() - 1], model.loss_kind() == LossKind::PlainSum);
        let has_sliced_loss = is_plain_sum || model.loss_kind() == LossKind::PerToken;
        let least_slice = (takes_slices && has_sliced_loss).then_some(LEAST_SLICE[usize::from(target.is_gpu)]);
        let is_whole = parts.of_layer(parts.layers() - 1).len() == 1 && parts.layers() > 1;
        let may_share = is_unpadded && is_plain_sum && model.last_layer_has_loss() && is_whole;
        let shares = may_share && last.slicing() == Slicing::PerToken;
        let stated = Stated::of(model, (layers, specs), target, sample, shares);
        let parts = if shares && stated.is_some() { parts.sharing_last() } else { parts };
        Self { parts, takes_slices, least_slice, stated }
    }
}
