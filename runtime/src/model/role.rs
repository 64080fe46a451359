//! Which tensors are trained, and which are saved.

/// How a named tensor is treated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// Optimized. A step in which it gets no gradient is an error.
    Trainable,
    /// Optimized in the steps in which it gets a gradient. If no tensor at all has had one, a step is an error.
    Optional,
    /// Never changed.
    Frozen,
    /// Never changed, and left out of checkpoints, as an adapter's base model is. A resumed run gets it as the first run
    /// did, and is refused if its checksum has changed. The model must give its value.
    Base,
    /// As `Base`, but drawn from the seed.
    RandomBase,
    /// A `Var` that its layer updates, such as BatchNorm's statistics: saved, never optimized, and averaged over
    /// its copies after each step.
    Buffer,
}

impl Role {
    pub(crate) fn is_optimized(self) -> bool {
        matches!(self, Self::Trainable | Self::Optional)
    }

    /// Whether checkpoints leave it out.
    pub fn is_base(self) -> bool {
        matches!(self, Self::Base | Self::RandomBase)
    }
}
