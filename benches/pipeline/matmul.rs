//! Our matrix product beside the gemm crate's, on one core, in the three forms of a linear layer. An element is a FLOP.

use criterion::{Criterion, Throughput};
use girandole::candle_core::{Device, Tensor};
use girandole_kernels::cpu::{Matrix, Mode, Output, product};

use crate::group;

pub fn bench(criterion: &mut Criterion) {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    let mut group = group(criterion, "matmul");
    for (tokens, inputs, outputs) in [(256, 256, 1024), (200, 200, 600), (192, 3072, 768)] {
        group.throughput(Throughput::Elements(2 * (tokens * inputs * outputs) as u64));
        let forms = [
            ("forward", (tokens, inputs, false), (inputs, outputs, false)),
            ("input-gradient", (tokens, outputs, false), (inputs, outputs, true)),
            ("weight-gradient", (tokens, inputs, true), (tokens, outputs, false)),
        ];
        for (form, a, b) in forms {
            let name = format!("{tokens}x{inputs}x{outputs}/{form}");
            let values =
                [a, b].map(|(rows, columns, _)| (0..rows * columns).map(|i| (i as f32).sin()).collect::<Vec<_>>());
            let [(a, a_tensor), (b, b_tensor)] =
                [(a, &values[0]), (b, &values[1])].map(|((rows, columns, turned), values)| {
                    let (matrix, tensor) = (
                        Matrix::new(values, columns),
                        Tensor::from_slice(values, (rows, columns), &Device::Cpu).unwrap(),
                    );
                    if turned { (matrix.t(), tensor.t().unwrap()) } else { (matrix, tensor) }
                });
            let (rows, columns) = (a_tensor.dims()[0], b_tensor.dims()[1]);
            let ours = || {
                let mut out = vec![0.0; rows * columns];
                product::<f32, f32>(Output::new(&mut out, columns), a, b, Mode::Set);
                out
            };
            let time = |runs: u64, run: &(dyn Fn() + Sync)| {
                pool.install(|| {
                    let start = std::time::Instant::now();
                    (0..runs).for_each(|_| run());
                    start.elapsed()
                })
            };
            group.bench_function(format!("{name}/ours"), |bencher| {
                bencher.iter_custom(|runs| time(runs, &|| drop(std::hint::black_box(ours()))));
            });
            group.bench_function(format!("{name}/gemm"), |bencher| {
                bencher.iter_custom(|runs| time(runs, &|| drop(a_tensor.matmul(&b_tensor).unwrap())));
            });
        }
    }
}
