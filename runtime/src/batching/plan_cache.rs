//! The plans that a rank has made.

use std::collections::HashMap;

use girandole_schedules::{Layout, Plan, Slices};

use super::BatchSplit;
use crate::error::Result;

/// Plans kept at once. Past this the cache starts again, so that ever-changing batches do not grow it.
const CACHED_PLANS: usize = 64;

/// By whether they train, and by their microbatches' sizes and slices.
#[derive(Default)]
pub(crate) struct PlanCache(HashMap<(bool, Vec<usize>, Slices), Plan>);

impl PlanCache {
    pub fn get(&mut self, layout: &mut Layout, training: bool, split: &BatchSplit) -> Result<&Plan> {
        let (sizes, slices) = (&split.sizes, split.slices());
        let key = (training, sizes.clone(), slices.clone());
        if !self.0.contains_key(&key) {
            if training {
                layout.note_batch(sizes);
            }
            let plan =
                if training { layout.sliced_plan(sizes, &slices) } else { layout.forward_plan(sizes.len(), &slices) }?;
            if self.0.len() == CACHED_PLANS {
                self.0.clear();
            }
            self.0.insert(key.clone(), plan);
        }
        Ok(&self.0[&key])
    }
}
