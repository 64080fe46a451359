//! Chooses a rank's GPU, and gets it ready.

use candle_core::CudaDevice;
use candle_core::cuda::cudarc::driver::CudaContext;
use candle_core::cuda::kernels;

use super::raw;
use crate::collectives::Round;
use crate::error::Attempt;
use crate::host::Host;
use crate::{Group, Result};

pub(super) fn open(host: &Host, local_rank: usize) -> Result<CudaDevice> {
    let visible = CudaContext::device_count().to("count the GPUs")? as usize;
    // Under Slurm each task may see a GPU of its own, numbered 0.
    let ordinal = local_rank.checked_rem(visible).ok_or("CUDA sees none").to("find a GPU")?;
    let device = CudaDevice::new_with_stream(ordinal)?;
    raw::order_by_our_events_only(&device);
    refuse_sharing(host, &device, visible)?;
    preload_kernels(&device)?;
    Ok(device)
}

/// NCCL would refuse two ranks on one GPU as well, but only with "invalid usage".
fn refuse_sharing(host: &Host, device: &CudaDevice, visible: usize) -> Result<()> {
    let uuid = device.cuda_stream().context().uuid().to("identify the GPU")?;
    let identity = format!("{:?} {:?}", uuid.bytes, std::env::var_os("NCCL_HOSTID"));
    let world = Group::world(host.job.settings.world_size);
    let identities = Round::new(host, &world, "the comparison of the GPUs").all_gather(identity.as_bytes())?;
    for (rank, identity) in identities.iter().enumerate() {
        if let Some(other) = identities[..rank].iter().position(|other| other == identity) {
            let cause = format!(
                "it has the same GPU as rank {other}, and NCCL needs one for each rank; \
                 start fewer ranks on this host, or check CUDA_VISIBLE_DEVICES (visible GPUs: {visible})"
            );
            return Err(host.job.blame(rank, &cause));
        }
    }
    Ok(())
}

/// candle loads each module on first use, which can wait for the device and so deadlock against a posted receive.
fn preload_kernels(device: &CudaDevice) -> Result<()> {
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
    Ok(one_of_each.into_iter().try_for_each(|(module, kernel)| device.get_or_load_func(kernel, module).map(drop))?)
}
