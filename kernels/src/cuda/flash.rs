//! The sizes in which flash attention is built, and which of them suits a card.

use std::cmp::Reverse;

/// The shared memory that the driver keeps for each block.
const RESERVED_BYTES: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
pub enum Pass {
    Forward,
    BackwardQueries,
    BackwardKeys,
}

impl Pass {
    /// As in the kernels' names.
    pub fn name(self) -> &'static str {
        match self {
            Self::Forward => "forward",
            Self::BackwardQueries => "backward_queries",
            Self::BackwardKeys => "backward_keys",
        }
    }
}

/// A line of `cuda/flash_tiles.cuh`.
pub struct Flash {
    pub name: String,
    /// The widest head, whether it has dropout, and its pass.
    pub serves: (usize, bool, Pass),
    /// The positions that a block holds.
    pub own: usize,
    /// Those that pass it at a time.
    step: usize,
}

impl Flash {
    /// From a name such as `flash_128_dropout_backward_keys_1x16`.
    pub fn named(name: &str) -> Option<Self> {
        let (width, rest) = name.strip_prefix("flash_")?.split_once('_')?;
        let (pass, sizes) = rest.trim_start_matches("dropout_").rsplit_once('_')?;
        let pass =
            [Pass::Forward, Pass::BackwardQueries, Pass::BackwardKeys].into_iter().find(|one| one.name() == pass)?;
        let (serves, (m, step)) = ((width.parse().ok()?, rest.starts_with("dropout_"), pass), sizes.split_once('x')?);
        Some(Self { name: name.into(), serves, own: 64 * m.parse::<usize>().ok()?, step: step.parse().ok()? })
    }

    /// What `Layout` takes.
    pub fn shared_bytes(&self) -> usize {
        let (width, _, pass) = self.serves;
        let vectors = (if pass == Pass::Forward { self.own } else { 2 * self.own }) + 4 * self.step;
        2 * width * vectors + if pass == Pass::BackwardKeys { 4 * self.step * size_of::<f32>() } else { 0 }
    }

    /// Least for the largest of which two blocks fit in a multiprocessor with this much shared memory, so that one
    /// multiplies while the other waits. After all those comes the smallest.
    pub fn preference(&self, shared_bytes: usize) -> impl Ord + use<> {
        let is_too_large = 2 * (self.shared_bytes() + RESERVED_BYTES) > shared_bytes;
        (is_too_large.then(|| self.shared_bytes()), Reverse((self.own, self.step)))
    }
}
