//! Chooses a rank's GPU, and gets it ready.

use candle_core::CudaDevice;
use candle_core::cuda::cudarc::driver::CudaContext;
use candle_core::cuda::kernels;

use super::raw;
use crate::collectives::CpuCollective;
use crate::endpoint::Endpoint;
use crate::error::{TryingTo, require};
use crate::{Group, Result};

/// Earlier versions crash when a communicator is created after a non-blocking operation on another.
const OLDEST_NCCL: [i32; 3] = [2, 26, 2];

pub(super) fn open(endpoint: &Endpoint, local_rank: usize) -> Result<CudaDevice> {
    check_nccl_version()?;
    let visible = CudaContext::device_count().trying_to("count the GPUs")? as usize;
    // Under Slurm each task may see a GPU of its own, numbered 0.
    let ordinal = local_rank.checked_rem(visible).ok_or("CUDA sees none").trying_to("find a GPU")?;
    let device = CudaDevice::new_with_stream(ordinal).map_err(explain).trying_to(format_args!("open GPU {ordinal}"))?;
    let has_pools = device.cuda_stream().context().has_async_alloc();
    require!(has_pools, "GPU {ordinal} has no stream-ordered memory pools, which some virtual GPUs lack");
    raw::order_by_our_events_only(&device);
    refuse_sharing(endpoint, &device, visible)?;
    preload_kernels(&device).map_err(explain).trying_to("load candle's kernels")?;
    Ok(device)
}

fn check_nccl_version() -> Result<()> {
    let found = raw::version()?;
    let [found_text, oldest] = [found, OLDEST_NCCL].map(|[major, minor, patch]| format!("{major}.{minor}.{patch}"));
    require!(
        found >= OLDEST_NCCL,
        "it loaded NCCL {found_text}, but versions before {oldest} crash on non-blocking communicators. Install a \
         later libnccl2, or `pip install 'nvidia-nccl-cu13>={oldest}'` (cu12 for CUDA 12), and put its lib folder \
         first in LD_LIBRARY_PATH"
    );
    Ok(())
}

/// An error of CUDA's or NCCL's, with what to try if it is a common one.
pub(super) fn explain(error: impl ToString) -> String {
    let error = error.to_string();
    let has = |names: &[&str]| names.iter().any(|name| error.contains(name));
    let advice = if has(&["OUT_OF_MEMORY", "ALLOC_FAILED", "out of memory"]) {
        "its GPU is out of memory. See with nvidia-smi whether another process holds some, or try smaller microbatches \
         or more ranks"
    } else if has(&["UNSUPPORTED_PTX_VERSION"]) {
        "the driver is older than the toolkit of this build: update the driver, or build with an older toolkit"
    } else if has(&["INVALID_PTX", "NO_BINARY_FOR_GPU"]) {
        "this build is for another GPU: build it again with CUDA_COMPUTE_CAP set to this one's, such as 80 for 8.0"
    } else {
        return error;
    };
    format!("{advice}. The error was: {error}")
}

/// NCCL would refuse two ranks on one GPU as well, but only with "invalid usage".
fn refuse_sharing(endpoint: &Endpoint, device: &CudaDevice, visible: usize) -> Result<()> {
    let uuid = device.cuda_stream().context().uuid().trying_to("identify the GPU")?;
    let identity = format!("{:?} {:?}", uuid.bytes, std::env::var_os("NCCL_HOSTID"));
    let world = Group::world(endpoint.monitor.settings.world_size);
    let identities =
        CpuCollective::new(endpoint, &world, "the comparison of the GPUs").all_gather(identity.as_bytes())?;
    for (rank, identity) in identities.iter().enumerate() {
        if let Some(other) = identities[..rank].iter().position(|other| other == identity) {
            let cause = format!(
                "it has the same GPU as rank {other}, and NCCL needs one for each rank; \
                 start fewer ranks on this host, or check CUDA_VISIBLE_DEVICES (visible GPUs: {visible})"
            );
            return Err(endpoint.monitor.blame(rank, &cause));
        }
    }
    Ok(())
}

/// candle loads each module on first use, which can wait for the device and so deadlock against a posted receive.
fn preload_kernels(device: &CudaDevice) -> candle_core::Result<()> {
    let one_of_each = [
        (&kernels::AFFINE, "affine_f32"),
        (&kernels::BINARY, "badd_f32"),
        (&kernels::CAST, "cast_f32_f64"),
        (&kernels::CONV, "conv1d_f32"),
        (&kernels::FILL, "fill_f32"),
        (&kernels::INDEXING, "is_u32_f32"),
        (&kernels::QUANTIZED, "quantize_q8_1"),
        (&kernels::REDUCE, "fast_sum_f32"),
        (&kernels::SORT, "asort_asc_f32"),
        (&kernels::TERNARY, "where_u8_f32"),
        (&kernels::UNARY, "ucopy_f32"),
    ];
    one_of_each.into_iter().try_for_each(|(module, kernel)| device.get_or_load_func(kernel, module).map(drop))
}
