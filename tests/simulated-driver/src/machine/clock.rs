//! Vector clocks, by which the order of operations is judged whatever their timing happens to be.

use std::collections::BTreeMap;

/// For each stream, how many of its operations are known to come before.
#[derive(Clone, Default)]
pub struct Clock(BTreeMap<usize, u64>);

impl Clock {
    pub fn tick(&mut self, stream: usize) {
        *self.0.entry(stream).or_default() += 1;
    }

    pub fn join(&mut self, other: &Self) {
        for (&stream, &tick) in &other.0 {
            self.0.entry(stream).and_modify(|mine| *mine = tick.max(*mine)).or_insert(tick);
        }
    }

    /// Whether everything in `other` is known to come before.
    pub fn covers(&self, other: &Self) -> bool {
        other.0.iter().all(|(stream, tick)| self.0.get(stream) >= Some(tick))
    }

    /// Adds one operation, without those that came before it on other streams.
    pub fn add(&mut self, operation: &Stamp) {
        self.0.insert(operation.stream, operation.clock.0[&operation.stream]);
    }
}

/// An operation's stream, and what is known to come before it when it is queued.
#[derive(Clone)]
pub struct Stamp {
    pub stream: usize,
    pub clock: Clock,
}
