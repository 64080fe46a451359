//! Dropout's mask, which every backend draws alike.

use crate::Key;

/// An element is kept if `(factor * channel + offset) mod 2³²` reaches the threshold, where each vector has a random
/// factor and offset, and each channel a random number. This multiply-and-add hash makes any two elements all but
/// independent, and needs only operations that candle has on every device.
#[derive(Clone, Copy, Debug)]
pub struct Mask {
    pub(crate) vectors: Key,
    pub(crate) channels: Key,
    pub(crate) threshold: u32,
    /// What kept elements are multiplied by.
    pub(crate) scale: f64,
}

impl Mask {
    /// Drops each element with a probability below 1.
    pub fn new(key: Key, probability: f64) -> Self {
        let threshold = (probability * 2f64.powi(32)) as u32;
        Self { vectors: key.with(0), channels: key.with(1), threshold, scale: 1.0 / (1.0 - probability) }
    }

    /// The numbers of the first `count` channels, which have 31 bits.
    pub(crate) fn channels(&self, count: usize) -> Vec<u32> {
        (0..count as u64).map(|channel| (self.channels.with(channel).bits() >> 33) as u32).collect()
    }

    /// For the vector at this position of a head of the row at this place in the step.
    #[inline(always)]
    pub(crate) fn factor_and_offset(&self, place: usize, head: usize, position: usize) -> (u32, u32) {
        let bits = self.vectors.with(place as u64).with(head as u64).with(position as u64).bits();
        ((bits >> 32) as u32 | 1, bits as u32)
    }

    /// What an element is multiplied by.
    #[inline(always)]
    pub(crate) fn multiplier(&self, factor: u32, offset: u32, channel: u32) -> f32 {
        if factor.wrapping_mul(channel).wrapping_add(offset) >= self.threshold { self.scale as f32 } else { 0.0 }
    }
}
