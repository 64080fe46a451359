//! What a GPU computes and refuses. These tests pass on the simulated driver and on a real one alike.

mod candle;
mod instructions;
mod kernels;
mod limits;
mod own_models;
mod products;
mod triton;

use candle_core::{DType, Device, Tensor};
use girandole::Key;

/// Seeded numbers from -1 to 1, on the host.
fn random(seed: u64, dims: &[usize], dtype: DType) -> Tensor {
    let values = (0..dims.iter().product::<usize>() as u64).map(|at| 2.0 * Key::new(seed).with(at).uniform() - 1.0);
    Tensor::from_iter(values, &Device::Cpu).unwrap().reshape(dims).unwrap().to_dtype(dtype).unwrap()
}

fn widen(tensor: &Tensor) -> Tensor {
    tensor.to_device(&Device::Cpu).unwrap().to_dtype(DType::F64).unwrap()
}

/// What a few roundings in this dtype can cost, as a share of the largest value.
fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 2e-2,
        DType::F16 => 3e-3,
        DType::F32 => 1e-5,
        _ => 1e-12,
    }
}

#[track_caller]
fn assert_close(what: &str, found: &Tensor, expected: &Tensor, tolerance: f64) {
    assert_eq!(found.dims(), expected.dims(), "{what}");
    let [found, expected] =
        [found, expected].map(|tensor| widen(tensor).flatten_all().unwrap().to_vec1::<f64>().unwrap());
    let allowed = tolerance * expected.iter().fold(0.0, |largest: f64, value| largest.max(value.abs()));
    for (at, (found, expected)) in found.iter().zip(&expected).enumerate() {
        assert!((found - expected).abs() <= allowed, "{what}: element {at} is {found}, but should be {expected}");
    }
}
