//! candle's kernels, against its CPU backend in f64.

use candle_core::cuda::kernels;
use candle_core::{D, DType, Device, Result, Tensor};
use candle_nn::ops;

use super::{assert_close, random, tolerance, widen};
use crate::gpu::Gpu;

type Case = (&'static str, fn(&Tensor, &Tensor) -> Result<Tensor>);

fn ids(like: &Tensor) -> Result<Tensor> {
    Tensor::new(&[3u32, 0, 3, 1, 4], like.device())
}

/// Each takes two tensors of `[3, 5, 70]`.
const CASES: &[Case] = &[
    ("affine", |x, _| x.affine(1.5, -0.25)),
    ("exp", |x, _| x.exp()),
    ("log", |x, _| (x.abs()? + 0.5)?.log()),
    ("sin", |x, _| x.sin()),
    ("cos", |x, _| x.cos()),
    ("tanh", |x, _| x.tanh()),
    ("erf", |x, _| x.erf()),
    ("gelu", |x, _| x.gelu()),
    ("silu", |x, _| x.silu()),
    ("elu", |x, _| x.elu(0.5)),
    ("relu", |x, _| x.relu()),
    ("sigmoid", |x, _| ops::sigmoid(x)),
    ("power", |x, _| (x.abs()? + 0.5)?.powf(1.5)),
    ("root", |x, _| x.sqr()?.sqrt()?.neg()),
    ("rounding", |x, _| x.floor()? + x.ceil()? + x.round()? + x.sign()?),
    ("arithmetic", |x, y| (x * y)? + (x / (y.abs()? + 1.0)?)? - y),
    ("extremes", |x, y| x.maximum(y)? - x.minimum(y)?),
    ("broadcast", |x, y| x.transpose(0, 1)?.broadcast_mul(&y.narrow(0, 1, 1)?.transpose(0, 1)?)),
    ("choice", |x, y| x.lt(y)?.where_cond(x, &y.neg()?)),
    ("short sum", |x, _| x.sum(1)),
    ("long sum", |x, _| x.abs()?.sum(D::Minus1)),
    ("maximum", |x, _| x.transpose(1, 2)?.max(1)),
    ("index of the minimum", |x, _| x.gather(&x.argmin_keepdim(2)?, 2)),
    ("sort", |x, _| Ok(x.sort_last_dim(true)?.0)),
    ("join", |x, y| Tensor::cat(&[x.narrow(2, 3, 11)?, y.clone()], 2)?.pad_with_zeros(1, 1, 2)),
    ("select", |x, _| x.index_select(&ids(x)?, 1)),
    ("add at indices", |x, y| x.index_add(&ids(x)?, y, 1)),
    ("scatter", |x, y| x.scatter_add(&ids(x)?.reshape((1, 5, 1))?.expand(x.dims())?.contiguous()?, y, 1)),
    ("softmax", |x, _| ops::softmax_last_dim(x)),
    ("convolution", |x, y| x.conv1d(&y.narrow(2, 0, 3)?.contiguous()?, 1, 2, 1, 1)),
    ("pooling", |x, _| x.unsqueeze(0)?.max_pool2d(2)?.upsample_nearest2d(4, 70)?.avg_pool2d(2)),
    ("product", |x, y| x.matmul(&y.t()?)),
];

#[test]
#[ignore = "needs a GPU, real or simulated"]
fn candles_operations_give_what_the_cpu_does() -> Result<()> {
    let device = Gpu::open().device;
    for dtype in [DType::F32, DType::BF16, DType::F16, DType::F64] {
        let [x, y] = [1, 2].map(|seed| random(seed, &[3, 5, 70], dtype));
        for (name, case) in CASES {
            let found = case(&x.to_device(&device)?, &y.to_device(&device)?)?;
            // candle's softmax and sigmoid work in f32, even on f64.
            let precision =
                if dtype == DType::F64 && ["softmax", "sigmoid"].contains(name) { DType::F32 } else { dtype };
            assert_close(&format!("{name} in {dtype:?}"), &found, &case(&widen(&x), &widen(&y))?, tolerance(precision));
        }
    }
    Ok(())
}

/// The simulated driver reports an instruction that it lacks when a kernel is first used, here to read an attribute.
#[test]
#[ignore = "needs a GPU, real or simulated"]
fn every_kernel_of_candles_loads() -> crate::driver::Outcome {
    use kernels::{AFFINE, BINARY, CAST, CONV, FILL, INDEXING, REDUCE, SORT, TERNARY, UNARY};
    let (gpu, mut count) = (Gpu::open(), 0);
    for ptx in [AFFINE, BINARY, CAST, CONV, FILL, INDEXING, REDUCE, SORT, TERNARY, UNARY].map(|module| module.ptx()) {
        let module = gpu.stream.context().load_module(ptx.into())?;
        for name in ptx.split(".entry ").skip(1).filter_map(|rest| rest.split('(').next()) {
            assert!(module.load_function(name)?.max_threads_per_block()? >= 32, "{name}");
            count += 1;
        }
    }
    assert!(count > 400, "{count}");
    Ok(())
}

/// These take the compiler's slow path: tables, local memory, long sums with carries, and calls.
#[test]
#[ignore = "needs a GPU, real or simulated"]
fn sines_of_huge_angles_are_right() -> Result<()> {
    let device = Gpu::open().device;
    for dtype in [DType::F32, DType::F64] {
        let angles = (random(3, &[200], dtype) * 1e15)?;
        assert_close("sin", &angles.to_device(&device)?.sin()?, &widen(&angles).sin()?, tolerance(dtype));
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU, real or simulated"]
fn random_numbers_have_their_distribution_and_follow_the_seed() -> Result<()> {
    let device = Gpu::open().device;
    let draw = |seed| {
        device.set_seed(seed)?;
        let both = [Tensor::rand(1f32, 3., 20_000, &device)?, Tensor::randn(-1f32, 2., 20_000, &device)?];
        Tensor::stack(&both, 0)?.to_device(&Device::Cpu)
    };
    let drawn = draw(1)?;
    let moments = Tensor::cat(&[drawn.mean(1)?, drawn.var(1)?.sqrt()?], 0)?;
    assert_close("moments", &moments, &Tensor::new(&[2., -1., 1. / 3f64.sqrt(), 2.], &Device::Cpu)?, 0.03);
    assert!(
        drawn.to_vec2::<f32>()? == draw(1)?.to_vec2::<f32>()?
            && drawn.to_vec2::<f32>()? != draw(2)?.to_vec2::<f32>()?
    );
    Ok(())
}
