//! The plans that a rank has made.

use std::collections::HashMap;

use girandole_schedules::{Layout, Plan};

use crate::error::Result;

/// Plans kept at once. Past this the cache starts again, so that ever-changing batches do not grow it.
const CACHED_PLANS: usize = 64;

/// By whether they train, and by their microbatch sizes.
#[derive(Default)]
pub(crate) struct PlanCache(HashMap<(bool, Vec<usize>), Plan>);

impl PlanCache {
    pub fn get(&mut self, layout: &mut Layout, training: bool, sizes: &[usize]) -> Result<&Plan> {
        let key = (training, sizes.to_vec());
        if !self.0.contains_key(&key) {
            if training {
                layout.note_batch(sizes);
            }
            let plan = if training { layout.plan(sizes) } else { layout.forward_plan(sizes.len()) }?;
            if self.0.len() == CACHED_PLANS {
                self.0.clear();
            }
            self.0.insert(key.clone(), plan);
        }
        Ok(&self.0[&key])
    }
}
