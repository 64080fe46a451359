//! Randomness with no state, so that no result depends on which rank or device draws it, or when.

/// Random bits that depend only on the values mixed in. The same values give the same bits in every version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(u64);

impl Key {
    /// The key of a seed.
    pub fn new(seed: u64) -> Self {
        Self(0).with(seed)
    }

    /// An independent key for each `value`.
    #[must_use]
    #[inline]
    pub fn with(self, value: u64) -> Self {
        // One output of SplitMix64, whose stream is this key and whose position is `value`.
        let mut z = self.0.wrapping_add(value.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        Self(z ^ (z >> 31))
    }

    /// An independent key for each `text`.
    #[must_use]
    pub fn with_text(self, text: &str) -> Self {
        text.bytes().fold(self.with(text.len() as u64), |key, byte| key.with(byte.into()))
    }

    /// The 64 random bits.
    pub fn bits(self) -> u64 {
        self.0
    }

    /// A number drawn evenly from `0.0..1.0`.
    pub fn uniform(self) -> f64 {
        (self.0 >> 11) as f64 / (1u64 << 53) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_follow_splitmix64_so_that_old_runs_resume_alike() {
        assert_eq!(Key::new(0).bits(), 0xe220_a839_7b1d_cdaf);
        assert_eq!(Key::new(1).bits(), 0x6e78_9e6a_a1b9_65f4);
    }
}
