//! Activations that are kept for a backward pass, and the count of their bytes.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use girandole_kernels::Buffer;

/// The only way in which an operation keeps an activation. Its bytes count until its last clone is gone.
#[derive(Clone)]
pub struct Saved(Arc<(Buffer, Charge)>);

impl Saved {
    /// What was saved.
    pub fn buffer(&self) -> &Buffer {
        &self.0.0
    }

    /// What was saved, which kernels may overwrite if this was its last holder.
    pub fn into_buffer(self) -> Buffer {
        self.buffer().clone()
    }
}

/// The bytes that one rank has saved.
#[derive(Clone, Default)]
pub(crate) struct SavedBytes(Arc<Counts>);

#[derive(Default)]
struct Counts {
    now: AtomicUsize,
    peak: AtomicUsize,
}

impl SavedBytes {
    pub fn save(&self, buffer: Buffer) -> Saved {
        let bytes = buffer.bytes();
        self.0.peak.fetch_max(self.0.now.fetch_add(bytes, Relaxed) + bytes, Relaxed);
        Saved(Arc::new((buffer, Charge { total: self.clone(), bytes })))
    }

    pub fn now(&self) -> usize {
        self.0.now.load(Relaxed)
    }

    /// The most at one time since the last call.
    pub fn take_peak(&self) -> usize {
        self.0.peak.swap(0, Relaxed)
    }
}

/// Takes its bytes off the total when it is dropped.
struct Charge {
    total: SavedBytes,
    bytes: usize,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.total.0.now.fetch_sub(self.bytes, Relaxed);
    }
}
