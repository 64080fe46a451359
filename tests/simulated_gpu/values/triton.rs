//! Triton's kernels. Others wrote its compiler, so a wrong idea of the tensor cores' layouts here cannot cancel out.

use candle_core::cuda::cudarc::driver::LaunchConfig;
use candle_core::{DType, Device, Result, Tensor};

use super::{assert_close, random, tolerance, widen};
use crate::gpu::{Gpu, built, launch, tensor_address};

const TILE: usize = 64;

/// Runs a kernel of `triton_kernels.py` on its inputs, an f32 output of `dims` and `numbers`, a program for each tile.
fn run(name: &str, inputs: &[&Tensor], dims: (usize, usize), numbers: &[u64]) -> Result<Tensor> {
    let (gpu, ptx) = (Gpu::open(), std::fs::read_to_string(built(&format!("{name}.ptx")))?);
    for opcode in ["mma.sync.aligned.m16n8k16", "ldmatrix.sync.aligned.m8n8.x4.trans", "cp.async.wait_group"] {
        assert!(ptx.contains(opcode), "{name} does not check {opcode}");
    }
    let about: serde_json::Value = serde_json::from_slice(&std::fs::read(built(&format!("{name}.json")))?).unwrap();
    let [threads, shared_mem_bytes, parameters] =
        ["threads", "shared_bytes", "parameters"].map(|key| about[key].as_u64().unwrap() as u32);

    let output = Tensor::full(f32::NAN, dims, &Device::Cpu)?.contiguous()?;
    let tensors =
        inputs.iter().chain([&&output]).map(|tensor| tensor.to_device(&gpu.device)).collect::<Result<Vec<_>>>()?;
    let mut arguments: Vec<_> = tensors.iter().map(tensor_address).chain(numbers.iter().copied()).collect();
    arguments.resize(parameters as usize, 0);
    let grid_dim = ((dims.0 / TILE) as u32, (dims.1 / TILE) as u32, 1);
    let shape = LaunchConfig { grid_dim, block_dim: (threads, 1, 1), shared_mem_bytes };
    launch(&gpu.stream, &gpu.load(&ptx, name).unwrap(), shape, &arguments).unwrap();
    tensors[inputs.len()].to_device(&Device::Cpu)
}

#[test]
#[ignore = "needs a GPU, real or simulated"]
fn tritons_product_is_right() -> Result<()> {
    let (rows, depth, columns) = (2 * TILE, 5 * TILE, 3 * TILE);
    let (left, right) = (random(1, &[rows, depth], DType::BF16), random(2, &[depth, columns], DType::BF16));
    let found = run("triton_matmul", &[&left, &right], (rows, columns), &[columns as u64, depth as u64])?;
    assert_close("the product", &found, &widen(&left).matmul(&widen(&right))?, tolerance(DType::F32));
    Ok(())
}

#[test]
#[ignore = "needs a GPU, real or simulated"]
fn tritons_attention_is_right() -> Result<()> {
    let (length, scale) = (4 * TILE, 0.75f32);
    let [queries, keys, values] = [1, 2, 3].map(|seed| random(seed, &[length, TILE], DType::F16));
    let found = run("triton_attention", &[&queries, &keys, &values], (length, TILE), &[scale.to_bits().into()])?;
    let scores = (widen(&queries).matmul(&widen(&keys).t()?)? * f64::from(scale))?;
    let future = Tensor::tril2(length, DType::F64, &Device::Cpu)?.affine(1e30, -1e30)?;
    let expected = candle_nn::ops::softmax(&(scores + future)?, 1)?.matmul(&widen(&values))?;
    assert_close("attention", &found, &expected, tolerance(DType::F16));
    Ok(())
}
