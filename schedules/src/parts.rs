//! The places at which a stage may end within a layer.

use std::ops::Range;

use crate::limits::PARTS;
use crate::partition::running_sum;

/// A model's layers, each as one or more parts, which are numbered through the whole model.
///
/// The parts of most layers run one after another, as a block's attention and feed-forward do. Those of a *shared* last
/// layer each take an eighth of the tokens through all of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parts {
    /// Each layer's first part, and then the number of parts.
    starts: Vec<usize>,
    is_last_shared: bool,
}

impl Parts {
    /// The parts of a shared last layer.
    pub const SHARES: usize = 8;

    /// From each layer's number of parts, of which it has at least one. It reads only as far as a planner needs to refuse
    /// more than 2^20 parts.
    pub fn new(counts: impl IntoIterator<Item = usize>) -> Self {
        let counts = counts.into_iter().take(PARTS + 1).map(|count| count.clamp(1, PARTS + 1));
        Self { starts: running_sum(counts), is_last_shared: false }
    }

    /// Layers that cannot be cut.
    pub fn whole(layers: usize) -> Self {
        Self::new(std::iter::repeat_n(1, layers))
    }

    /// The same, where several stages may share the last layer.
    #[must_use]
    pub fn sharing_last(mut self) -> Self {
        if let [.., last, end] = &mut self.starts[..] {
            (*end, self.is_last_shared) = (*last + Self::SHARES, true);
        }
        self
    }

    /// The number of layers.
    pub fn layers(&self) -> usize {
        self.starts.len() - 1
    }

    /// The number of parts.
    pub fn count(&self) -> usize {
        self.starts[self.layers()]
    }

    /// A layer's parts. Panics if there is no such layer.
    pub fn of_layer(&self, layer: usize) -> Range<usize> {
        self.starts[layer]..self.starts[layer + 1]
    }

    /// The layer that has a part. Past the last part, it is the number of layers.
    pub fn layer_of(&self, part: usize) -> usize {
        self.starts.partition_point(|&start| start <= part) - 1
    }

    /// The parts of a shared last layer. Otherwise there are none, at the model's end.
    pub fn shares(&self) -> Range<usize> {
        self.count() - if self.is_last_shared { Self::SHARES } else { 0 }..self.count()
    }

    /// The number of parts, with a shared layer's as one.
    pub(crate) fn unshared_count(&self) -> usize {
        self.count().min(self.shares().start + 1)
    }

    /// Where a part starts, in layers.
    pub(crate) fn position(&self, part: usize) -> f64 {
        let layer = self.layer_of(part);
        let within = (layer < self.layers()).then(|| self.of_layer(layer));
        layer as f64 + within.map_or(0.0, |own| (part - own.start) as f64 / own.len() as f64)
    }

    /// As in `3`, `3-5` or `3b-5a`, where letters count the parts of a layer that is cut. There is at least one part.
    pub fn describe(&self, parts: Range<usize>) -> String {
        let [first, last] = [parts.start, parts.end - 1].map(|part| {
            let (layer, own) = (self.layer_of(part), self.of_layer(self.layer_of(part)));
            let is_cut = own.start < parts.start || own.end > parts.end;
            let letter = ('a'..='z').nth(part - own.start).filter(|_| is_cut);
            format!("{layer}{}", String::from_iter(letter))
        });
        if first == last { first } else { format!("{first}-{last}") }
    }
}
