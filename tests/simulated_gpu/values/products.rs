//! cuBLAS's products in every layout and type, and its checks of their arguments.
#![allow(unsafe_code)]

use candle_core::cuda::cudarc::cublas::result::gemm_strided_batched_ex;
use candle_core::cuda::cudarc::cublas::sys::{
    cublasComputeType_t, cublasGemmAlgo_t, cublasOperation_t, cublasStatus_t, cudaDataType_t,
};
use candle_core::{DType, Result, Tensor};

use super::{assert_close, random, tolerance, widen};
use crate::gpu::{Gpu, tensor_address};

const BATCH: usize = 2;
/// Elements past each column's end, which a product must leave alone.
const PADDING: usize = 3;

#[derive(Clone, Copy, Debug)]
struct Product {
    /// m, n and k.
    sizes: [i32; 3],
    transposed: [bool; 2],
    /// Of A, B and C.
    leading: [i32; 3],
    dtypes: [DType; 3],
    batch: i32,
    beta: f32,
}

impl Product {
    /// `C = 0.5 op(A) op(B) + beta C`, where each tensor is a batch of columns.
    fn run(&self, gpu: &Gpu, tensors: [&Tensor; 3]) -> cublasStatus_t {
        let [on_a, on_b] = self.transposed.map(|transposed| match transposed {
            true => cublasOperation_t::CUBLAS_OP_T,
            false => cublasOperation_t::CUBLAS_OP_N,
        });
        let [a_type, b_type, c_type] = self.dtypes.map(|dtype| match dtype {
            DType::BF16 => cudaDataType_t::CUDA_R_16BF,
            DType::F16 => cudaDataType_t::CUDA_R_16F,
            _ => cudaDataType_t::CUDA_R_32F,
        });
        let ([m, n, k], [lda, ldb, ldc], [a, b, c]) = (self.sizes, self.leading, tensors.map(tensor_address));
        let [a_stride, b_stride, c_stride] = tensors.map(|tensor| tensor.stride()[0] as i64);
        let (handle, alpha, beta) = (gpu.device.as_cuda_device().unwrap().cublas_handle(), &0.5f32, &self.beta);
        // SAFETY: the tensors hold the matrices, unless the arguments are wrong and nothing is computed.
        #[rustfmt::skip]
        let outcome = unsafe {
            gemm_strided_batched_ex(
                *handle.handle(), on_a, on_b, m, n, k, std::ptr::from_ref(alpha).cast(),
                a as _, a_type, lda, a_stride, b as _, b_type, ldb, b_stride,
                std::ptr::from_ref(beta).cast(), c as _, c_type, ldc, c_stride,
                self.batch, cublasComputeType_t::CUBLAS_COMPUTE_32F, cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        };
        outcome.map_or_else(|error| error.0, |()| cublasStatus_t::CUBLAS_STATUS_SUCCESS)
    }
}

#[test]
#[ignore = "needs a GPU, real or simulated"]
fn products_are_right_in_every_layout_and_type() -> Result<()> {
    use DType::{BF16, F16, F32};
    let (gpu, [m, n, k]) = (Gpu::open(), [5, 7, 19]);
    for (input, output) in [(F32, F32), (BF16, BF16), (BF16, F32), (F16, F16), (F16, F32)] {
        for (transposed, beta) in [([false, false], 0.), ([true, false], 1.), ([false, true], -2.), ([true, true], 0.)]
        {
            // A matrix in padded columns, and op(matrix) with rows first.
            let matrix = |seed, rows: usize, columns: usize, is_transposed, dtype| -> Result<_> {
                let (length, count) = if is_transposed { (columns, rows) } else { (rows, columns) };
                let stored = random(seed, &[BATCH, count, length + PADDING], dtype);
                let values = widen(&stored).narrow(2, 0, length)?;
                Ok((stored.to_device(&gpu.device)?, if is_transposed { values } else { values.t()? }.contiguous()?))
            };
            let ((a, of_a), (b, of_b)) =
                (matrix(1, m, k, transposed[0], input)?, matrix(2, k, n, transposed[1], input)?);
            let (mut c, of_c) = matrix(3, m, n, false, output)?;
            let padding = widen(&c).narrow(2, m, PADDING)?;
            if beta == 0. {
                c = Tensor::cat(&[(c.narrow(2, 0, m)? * f64::NAN)?, c.narrow(2, m, PADDING)?], 2)?.contiguous()?;
            }
            let (sizes, leading) =
                ([m, n, k].map(|size| size as i32), [&a, &b, &c].map(|stored| stored.dims()[2] as i32));
            let product =
                Product { sizes, transposed, leading, dtypes: [input, input, output], batch: BATCH as i32, beta };
            assert_eq!(product.run(&gpu, [&a, &b, &c]), cublasStatus_t::CUBLAS_STATUS_SUCCESS);
            let expected = ((of_a.matmul(&of_b)? * 0.5)? + (of_c * f64::from(beta))?)?;
            let expected = Tensor::cat(&[expected.t()?, padding], 2)?;
            assert_close(&format!("{product:?}"), &c, &expected, tolerance(output));
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU, real or simulated"]
fn wrong_arguments_get_cublas_own_errors() -> Result<()> {
    use DType::{BF16, F16, F32};
    use cublasStatus_t::{
        CUBLAS_STATUS_INVALID_VALUE as INVALID, CUBLAS_STATUS_NOT_SUPPORTED as UNSUPPORTED,
        CUBLAS_STATUS_SUCCESS as SUCCESS,
    };
    let gpu = Gpu::open();
    let [a, b, c] = [(); 3].map(|()| Tensor::zeros((1, 8, 8), F32, &gpu.device).unwrap());
    let good =
        Product { sizes: [3, 4, 5], transposed: [false; 2], leading: [3, 5, 3], dtypes: [F32; 3], batch: 1, beta: 0. };
    let cases = [
        (good, SUCCESS),
        (Product { sizes: [0, 4, 5], ..good }, SUCCESS),
        (Product { sizes: [3, 4, 0], ..good }, SUCCESS),
        (Product { batch: 0, ..good }, SUCCESS),
        (Product { transposed: [true; 2], leading: [5, 4, 3], ..good }, SUCCESS),
        (Product { sizes: [-1, 4, 5], ..good }, INVALID),
        (Product { sizes: [3, -1, 5], ..good }, INVALID),
        (Product { sizes: [3, 4, -1], ..good }, INVALID),
        (Product { batch: -1, ..good }, cublasStatus_t::CUBLAS_STATUS_EXECUTION_FAILED),
        (Product { leading: [2, 5, 3], ..good }, INVALID),
        (Product { leading: [3, 4, 3], ..good }, INVALID),
        (Product { leading: [3, 5, 2], ..good }, INVALID),
        (Product { sizes: [3, 4, 0], leading: [3, 0, 3], ..good }, INVALID),
        (Product { transposed: [true; 2], leading: [4, 4, 3], ..good }, INVALID),
        (Product { transposed: [true; 2], leading: [5, 3, 3], ..good }, INVALID),
        (Product { dtypes: [BF16, F32, F32], ..good }, UNSUPPORTED),
        (Product { dtypes: [F32, F32, BF16], ..good }, UNSUPPORTED),
        (Product { dtypes: [BF16, BF16, F16], ..good }, UNSUPPORTED),
    ];
    let found = cases.iter().map(|&(product, expected)| (product, expected, product.run(&gpu, [&a, &b, &c])));
    let wrong: Vec<_> = found.filter(|(_, expected, found)| expected != found).collect();
    assert!(wrong.is_empty(), "{wrong:?}");
    gpu.device.synchronize()
}
