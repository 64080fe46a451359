//! Tells how far a backward pass has got, so that gradients can be summed over ranks while it goes on.

use std::sync::Arc;

use candle_core::Result;
use parking_lot::Mutex;

type Listener = Box<dyn FnMut(usize) -> Result<()> + Send>;

/// One for a rank. Clones share the listener.
#[derive(Clone, Default)]
pub(crate) struct BackwardProgress(Arc<Mutex<Option<Listener>>>);

impl BackwardProgress {
    /// Runs `work`, during which only `listener` gets each [`report`](Self::report).
    pub fn listen<T>(&self, listener: Option<Listener>, work: impl FnOnce() -> T) -> T {
        let outer = std::mem::replace(&mut *self.0.lock(), listener);
        let result = work();
        *self.0.lock() = outer;
        result
    }

    /// The pass has added all the weight gradients of this layer and of those after it.
    pub fn report(&self, first_finished: usize) -> Result<()> {
        self.0.lock().as_mut().map_or(Ok(()), |listener| listener(first_finished))
    }
}
