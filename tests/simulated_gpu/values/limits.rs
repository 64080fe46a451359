//! Launches past the limits that all GPUs share.

use candle_core::cuda::cudarc::driver::LaunchConfig;
use candle_core::cuda::cudarc::driver::sys::CUfunction_attribute;

use crate::gpu::{Gpu, launch, shape};

const KERNELS: &str = "
    .version 7.0
    .target sm_80
    .address_size 64
    .entry plain() { ret; }
    .entry bounded() .maxntid 64, 2 { ret; }
    .entry exact() .reqntid 64 { ret; }";

#[test]
#[ignore = "needs a GPU, real or simulated"]
fn a_launch_is_refused_just_past_each_limit() {
    let gpu = Gpu::open();
    let one = shape(1, 1);
    let cases = [
        ("plain", one, shape(0, 1)),
        ("plain", one, shape(1, 0)),
        ("plain", one, shape(1 << 31, 1)),
        ("plain", shape(1, 1024), shape(1, 1025)),
        ("plain", LaunchConfig { block_dim: (32, 32, 1), ..one }, LaunchConfig { block_dim: (32, 32, 2), ..one }),
        ("plain", LaunchConfig { block_dim: (1, 1, 64), ..one }, LaunchConfig { block_dim: (1, 1, 65), ..one }),
        ("plain", LaunchConfig { grid_dim: (1, 65535, 1), ..one }, LaunchConfig { grid_dim: (1, 65536, 1), ..one }),
        ("plain", LaunchConfig { grid_dim: (1, 1, 65535), ..one }, LaunchConfig { grid_dim: (1, 1, 65536), ..one }),
        ("plain", LaunchConfig { shared_mem_bytes: 49152, ..one }, LaunchConfig { shared_mem_bytes: 49153, ..one }),
        ("bounded", shape(1, 128), shape(1, 129)),
        ("exact", shape(1, 64), shape(1, 32)),
    ];
    for (name, within, past) in cases {
        let kernel = gpu.load(KERNELS, name).unwrap();
        launch(&gpu.stream, &kernel, within, &[]).unwrap_or_else(|error| panic!("{name} on {within:?}: {error}"));
        let refusal = launch(&gpu.stream, &kernel, past, &[]).expect_err(&format!("{name} on {past:?}"));
        assert!(refusal.to_string().contains("INVALID_VALUE"), "{name} on {past:?}: {refusal}");
    }

    let kernel = gpu.load(KERNELS, "plain").unwrap();
    let ask =
        |bytes| kernel.set_attribute(CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes);
    assert!(ask(1 << 20).is_err() && ask(60_000).is_ok());
    let with = |shared_mem_bytes| launch(&gpu.stream, &kernel, LaunchConfig { shared_mem_bytes, ..one }, &[]);
    assert!(with(60_001).is_err() && with(60_000).is_ok());
    assert!(gpu.load(KERNELS, "missing").unwrap_err().to_string().contains("NOT_FOUND"));
    gpu.stream.synchronize().unwrap();
}
