//! Uploads through pinned memory, so that the host waits for none in a step.

use candle_core::cuda::cudarc::driver::CudaEvent;
use candle_core::cuda::{DeviceId, WrapErr};
use candle_core::{CudaDevice, DType, Result, Storage, WithDType};
use parking_lot::Mutex;

use super::driver;

/// Enough for about 400,000 tokens between two waits for the device. The rest is copied from pageable memory.
const BYTES: usize = 8 << 20;

struct Staging {
    device: DeviceId,
    memory: &'static mut [u8],
    /// The bytes that the device may still have to read.
    used: usize,
}

static STAGINGS: Mutex<Vec<Staging>> = Mutex::new(Vec::new());

/// Pinning can wait for the device, so it is done once, before any transfer is posted.
pub fn open(device: &CudaDevice) -> Result<()> {
    if !is_open(device) {
        let staging = Staging { device: device.id(), memory: driver::pin(device, BYTES)?, used: 0 };
        STAGINGS.lock().push(staging);
    }
    Ok(())
}

pub fn is_open(device: &CudaDevice) -> bool {
    STAGINGS.lock().iter().any(|staging| staging.device == device.id())
}

/// Starts to use the memory again. The device must have done all its work.
pub fn reset(device: &CudaDevice) {
    STAGINGS.lock().iter_mut().filter(|staging| staging.device == device.id()).for_each(|staging| staging.used = 0);
}

pub fn upload<T: WithDType + bytemuck::Pod>(device: &CudaDevice, values: &[T]) -> Result<Storage> {
    let (storage, bytes) = (driver::allocate(device, T::DTYPE, values.len())?, bytemuck::cast_slice(values));
    let mut stagings = STAGINGS.lock();
    match stagings.iter_mut().find(|staging| staging.device == device.id() && bytes.len() <= BYTES - staging.used) {
        Some(staging) => {
            let pinned = &mut staging.memory[staging.used..][..bytes.len()];
            pinned.copy_from_slice(bytes);
            staging.used += bytes.len();
            driver::copy_to_device(device, &storage, 0, pinned)?;
        }
        None => {
            drop(stagings);
            driver::copy_to_device(device, &storage, 0, bytes)?;
        }
    }
    Ok(storage)
}

/// `read` fills one half of the memory while the device copies the other.
pub fn upload_pieces(
    device: &CudaDevice,
    dtype: DType,
    count: usize,
    read: &mut dyn FnMut(&mut [u8]) -> Result<()>,
) -> Result<Storage> {
    let (storage, stream, size) =
        (driver::allocate(device, dtype, count)?, device.cuda_stream(), count * dtype.size_in_bytes());
    // Taken out meanwhile, so that other devices need not wait for the lock.
    let taken = STAGINGS.lock().extract_if(.., |staging| staging.device == device.id()).next();
    let staging = taken.expect("the device is open");
    let mut copy = || {
        stream.synchronize().w()?;
        let mut copied: [Option<CudaEvent>; 2] = [None, None];
        for (half, start) in [0, 1].into_iter().cycle().zip((0..size).step_by(BYTES / 2)) {
            copied[half].iter().try_for_each(CudaEvent::synchronize).w()?;
            let pinned = &mut staging.memory[half * BYTES / 2..][..(size - start).min(BYTES / 2)];
            read(pinned)?;
            driver::copy_to_device(device, &storage, start, pinned)?;
            copied[half] = Some(stream.record_event(None).w()?);
        }
        Ok(())
    };
    let outcome = copy().and(stream.synchronize().w());
    STAGINGS.lock().push(Staging { used: 0, ..staging });
    outcome.map(|()| storage)
}
