//! What is sent, and who takes part in a collective.

use candle_core::Tensor;
use serde::{Deserialize, Serialize};

/// Tensors that travel together under one tag.
///
/// A message holds at most 4,096 tensors of up to 32 dimensions, 16 GiB in all, and a note of 64 KiB.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Message {
    /// `None` stands for "no tensor here", such as a gradient that does not exist.
    pub tensors: Vec<Option<Tensor>>,
    /// A few bytes in the header, which the receiver reads without touching the device.
    pub note: Vec<u8>,
}

impl Message {
    /// A message without a note.
    pub fn new(tensors: Vec<Option<Tensor>>) -> Self {
        Self { tensors, note: Vec::new() }
    }

    /// Sets the note.
    #[must_use]
    pub fn with_note(mut self, note: impl Into<Vec<u8>>) -> Self {
        self.note = note.into();
        self
    }

    pub(crate) fn of(tensor: Tensor) -> Self {
        Self::new(vec![Some(tensor)])
    }

    pub(crate) fn into_tensor(mut self) -> crate::Result<Tensor> {
        let tensor = self.tensors.pop().flatten();
        tensor.ok_or_else(|| crate::Error::Invalid("the ranks of a group called different collectives".into()))
    }

    pub(crate) fn try_map(mut self, change: impl Fn(&Tensor) -> candle_core::Result<Tensor>) -> crate::Result<Self> {
        for tensor in self.tensors.iter_mut().flatten() {
            *tensor = change(tensor)?;
        }
        Ok(self)
    }
}

/// The ranks that take part in a collective. A group of one is legal, and costs nothing.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Group(Vec<usize>);

impl Group {
    /// The group of these ranks. Their order and repeats make no difference.
    pub fn new(ranks: impl IntoIterator<Item = usize>) -> Self {
        let mut ranks: Vec<_> = ranks.into_iter().collect();
        ranks.sort_unstable();
        ranks.dedup();
        Self(ranks)
    }

    /// All ranks of a job of this size.
    pub fn world(size: usize) -> Self {
        Self((0..size).collect())
    }

    /// The members, in ascending order.
    pub fn ranks(&self) -> &[usize] {
        &self.0
    }

    /// Whether `rank` is a member.
    pub fn contains(&self, rank: usize) -> bool {
        self.position(rank).is_some()
    }

    pub(crate) fn position(&self, rank: usize) -> Option<usize> {
        self.0.binary_search(&rank).ok()
    }

    pub(crate) fn without(&self, rank: usize) -> impl Iterator<Item = usize> {
        self.0.iter().copied().filter(move |&member| member != rank)
    }
}

/// What a route carries. Transfers and collectives have separate routes, so that neither queues behind the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Traffic {
    Transfers,
    Collectives,
}

/// One ordered stream of messages between this rank and a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Route {
    pub peer: usize,
    pub traffic: Traffic,
}

impl Route {
    pub fn transfers(peer: usize) -> Self {
        Self { peer, traffic: Traffic::Transfers }
    }

    pub fn collectives(peer: usize) -> Self {
        Self { peer, traffic: Traffic::Collectives }
    }
}
