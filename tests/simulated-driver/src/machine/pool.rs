//! Pools of stream-ordered memory, and the waits that they add.

use std::sync::Arc;

use super::stream::Watched;

pub struct Pool {
    pub device: usize,
    /// `CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES`, which is on at first.
    pub may_wait_for_frees: bool,
    /// The stream of the latest free, and whether that has got there.
    pub latest_free: Option<(usize, Arc<Watched<bool>>)>,
}

impl Pool {
    pub fn new(device: usize) -> Self {
        Self { device, may_wait_for_frees: true, latest_free: None }
    }

    /// The driver may hand out memory that another stream has yet to free, and make this stream wait for that. Here it
    /// always does. That delays the stream, but orders nothing that a program may rely on.
    pub fn awaited_by(&self, stream: usize) -> Option<Arc<Watched<bool>>> {
        let (_, is_done) =
            self.latest_free.as_ref().filter(|(other, _)| self.may_wait_for_frees && *other != stream)?;
        Some(is_done.clone())
    }
}
