//! One replica's microbatches.

use girandole_schedules::Slices;

use crate::model::{Batch, MicrobatchRows, Model, groups, unpadded_lengths};

#[derive(Default)]
pub(crate) struct BatchSplit {
    /// The slices of a row follow each other.
    pub microbatches: Vec<MicrobatchRows>,
    /// What the planner takes their sizes to be.
    pub sizes: Vec<usize>,
}

impl BatchSplit {
    pub fn push(&mut self, microbatch: MicrobatchRows, size: usize) {
        self.microbatches.push(microbatch);
        self.sizes.push(size);
    }

    /// The number of microbatches in each run that has one row's slices, or 1 for each of the others.
    fn runs(&self) -> impl Iterator<Item = usize> {
        let goes_on = |next: &MicrobatchRows| next.slice().is_some_and(|slice| slice.start > 0);
        self.microbatches.chunk_by(move |_, next| goes_on(next)).map(<[_]>::len)
    }

    pub fn slices(&self) -> Slices {
        Slices::new(self.runs())
    }

    /// Runs of at most this many microbatches, or of all the slices of one row.
    pub fn chunks(&self, length: usize) -> Vec<Self> {
        let (mut chunks, mut all) = (Vec::<Self>::new(), self.microbatches.iter().zip(&self.sizes));
        for count in self.runs() {
            let mut chunk = chunks.pop_if(|last| last.sizes.len() + count <= length).unwrap_or_default();
            all.by_ref().take(count).for_each(|(microbatch, &size)| chunk.push(microbatch.clone(), size));
            chunks.push(chunk);
        }
        chunks
    }

    /// A microbatch to time the layers on. There must be at least one, and no slice.
    pub fn of_mean_size(&self, model: &dyn Model, batch: &dyn Batch) -> MicrobatchRows {
        let mean = self.sizes.iter().sum::<usize>().div_ceil(self.sizes.len());
        if mean == 1 {
            return self.microbatches[self.microbatches.len() / 2].clone();
        }
        MicrobatchRows::new(batch, 0..groups(batch)[mean - 1].end, 0, unpadded_lengths(model, batch).as_deref())
    }
}
