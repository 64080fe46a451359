//! Times launches by the GPU's own clock, so that the host's speed does not count.

use std::cell::RefCell;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::CudaEvent;
use candle_core::cuda::cudarc::driver::sys::CUevent_flags::CU_EVENT_DEFAULT;
use candle_core::{CudaDevice, Result};

/// A launch's name, its start and its end.
type Timed = (String, [CudaEvent; 2]);

thread_local! {
    /// `None` unless launches are being timed.
    static TIMED: RefCell<Option<Vec<Timed>>> = const { RefCell::new(None) };
}

pub fn time_launches(work: impl FnOnce() -> Result<()>) -> Result<Vec<(String, f64)>> {
    TIMED.set(Some(Vec::new()));
    let (outcome, timed) = (work(), TIMED.take().unwrap_or_default());
    outcome?;
    timed.into_iter().map(|(name, [start, end])| Ok((name, f64::from(start.elapsed_ms(&end).w()?) / 1e3))).collect()
}

pub fn timed(device: &CudaDevice, name: &str, launch: impl FnOnce() -> Result<()>) -> Result<()> {
    TIMED.with_borrow_mut(|timed| {
        let Some(timed) = timed else { return launch() };
        let mark = || device.cuda_stream().record_event(Some(CU_EVENT_DEFAULT)).w();
        let start = mark()?;
        launch()?;
        timed.push((name.into(), [start, mark()?]));
        Ok(())
    })
}
