//! cuBLAS's products, with the checks of their arguments that its manual lists. Scalars are in host memory.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use super::{Out, refuse};
use crate::floats::Format;
use crate::gemm::{Matrices, Product};
use crate::machine::machine;
use crate::violation;

const INVALID_VALUE: c_int = 7;
const EXECUTION_FAILED: c_int = 13;
const NOT_SUPPORTED: c_int = 15;
/// Values of `cudaDataType` and of `cublasComputeType_t`.
const DATA_F64: c_int = 1;
const COMPUTE_F32: c_int = 68;
const COMPUTE_F64: c_int = 70;

#[derive(Default)]
struct Handle {
    stream: AtomicUsize,
    sums_parts_in_f32: AtomicBool,
}

/// One operand, as the caller gave it.
#[derive(Clone, Copy)]
struct Operand {
    address: u64,
    data_type: c_int,
    operation: c_int,
    leading: c_int,
    stride: i64,
}

impl Operand {
    /// `rows` and `columns` are those after the operation.
    fn check(self, name: &str, rows: c_int, columns: c_int) -> Result<Matrices, c_int> {
        let Self { address, operation, leading, stride, .. } = self;
        let format = match self.data_type {
            0 => Format::F32,
            DATA_F64 => Format::F64,
            2 => Format::F16,
            14 => Format::Bf16,
            other => violation(format_args!("products of the data type {other} are not simulated")),
        };
        // For real numbers, the conjugate transpose is the transpose.
        let is_transposed = match operation {
            0 => false,
            1 | 2 => true,
            _ => return Err(refuse(INVALID_VALUE, format_args!("the operation on {name} is {operation}"))),
        };
        match (if is_transposed { columns } else { rows }).max(1) {
            least if leading < least => {
                Err(refuse(INVALID_VALUE, format_args!("the leading dimension of {name} is {leading}, below {least}")))
            }
            _ => Ok(Matrices { address, format, is_transposed, leading: leading as usize, stride }),
        }
    }
}

/// The format of `alpha` and `beta`, if cuBLAS has this combination of types.
fn scalar_format(compute_type: c_int, [a, b, c]: [Format; 3]) -> Result<Format, c_int> {
    match compute_type {
        COMPUTE_F32 if a == b && a != Format::F64 && (c == a || c == Format::F32) => Ok(Format::F32),
        COMPUTE_F64 if [a, b, c] == [Format::F64; 3] => Ok(Format::F64),
        COMPUTE_F32 | COMPUTE_F64 => {
            Err(refuse(NOT_SUPPORTED, format_args!("{a:?} times {b:?} into {c:?}, with compute type {compute_type}")))
        }
        _ => violation(format_args!("the compute type {compute_type} is not simulated")),
    }
}

fn multiply(
    handle: &Handle,
    sizes: [c_int; 4],
    scalars: [*const c_void; 2],
    [a, b, c]: [Operand; 3],
    compute_type: c_int,
) -> Result<(), c_int> {
    let [m, n, k, batch] = sizes;
    if batch < 0 {
        return Err(refuse(EXECUTION_FAILED, format_args!("a batch of {batch} products")));
    }
    if sizes.iter().any(|&size| size < 0) || scalars.iter().any(|scalar| scalar.is_null()) {
        return Err(refuse(INVALID_VALUE, format_args!("a product has a null scalar, or the sizes {sizes:?}")));
    }
    let (a, b, c) = (a.check("A", m, k)?, b.check("B", k, n)?, c.check("C", m, n)?);
    let format = scalar_format(compute_type, [a.format, b.format, c.format])?;
    // SAFETY: the caller passes scalars of the compute type.
    let [alpha, beta] = scalars.map(|at| format.read(unsafe { std::slice::from_raw_parts(at.cast(), format.bytes()) }));
    let [m, n, k, batch] = sizes.map(|size| size as usize);
    if batch > 1 && m * n > 0 && (c.stride.unsigned_abs() as usize) < m {
        violation("the results of a batch of products overlap");
    }
    let sums_parts_in_f32 = handle.sums_parts_in_f32.load(Ordering::Relaxed);
    let product = Product { m, n, k, batch, alpha, beta, a, b, c, sums_parts_in_f32 };
    let (mut machine, stream) = (machine(), handle.stream.load(Ordering::Relaxed));
    if ![a, b, c].iter().all(Matrices::is_aligned) {
        let device = machine.note(stream, "unaligned product", format_args!("{m} x {n} x {k}"));
        machine.devices[device].totals.unaligned_products += 1;
    }
    machine.launch(stream, "launch", "gemm", move |access| product.run(access));
    Ok(())
}

calls! {
    fn cublasCreate_v2(handle: Out<Box<Handle>>) { handle.write(Box::default()) }
    fn cublasDestroy_v2(handle: Box<Handle>) { drop(handle) }
    fn cublasSetStream_v2(handle: &Handle, stream: usize) { handle.stream.store(stream, Ordering::Relaxed) }
    fn cublasSetMathMode(handle: &Handle, mode: c_int) {
        const DISALLOW_REDUCED_PRECISION_REDUCTION: c_int = 16;
        if mode & !DISALLOW_REDUCED_PRECISION_REDUCTION != 0 {
            violation(format_args!("the math mode {mode} is not simulated"));
        }
        handle.sums_parts_in_f32.store(mode != 0, Ordering::Relaxed)
    }
    fn cublasSetSmCountTarget(handle: &Handle, count: c_int) {
        if count < 0 {
            return refuse(INVALID_VALUE, format_args!("products are to run on {count} multiprocessors"));
        }
        machine().note(handle.stream.load(Ordering::Relaxed), "multiprocessors for products", count)
    }
    fn cublasGemmStridedBatchedEx(
        handle: &Handle, on_a: c_int, on_b: c_int, m: c_int, n: c_int, k: c_int, alpha: *const c_void,
        a: u64, a_type: c_int, lda: c_int, a_stride: i64, b: u64, b_type: c_int, ldb: c_int, b_stride: i64,
        beta: *const c_void, c: u64, c_type: c_int, ldc: c_int, c_stride: i64, batch: c_int, compute_type: c_int
    ) {
        let a = Operand { address: a, data_type: a_type, operation: on_a, leading: lda, stride: a_stride };
        let b = Operand { address: b, data_type: b_type, operation: on_b, leading: ldb, stride: b_stride };
        let c = Operand { address: c, data_type: c_type, operation: 0, leading: ldc, stride: c_stride };
        if let Err(code) = multiply(handle, [m, n, k, batch], [alpha, beta], [a, b, c], compute_type) {
            return code;
        }
    }
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
extern "C" fn cublasGemmEx(
    handle: &Handle, on_a: c_int, on_b: c_int, m: c_int, n: c_int, k: c_int, alpha: *const c_void,
    a: u64, a_type: c_int, lda: c_int, b: u64, b_type: c_int, ldb: c_int,
    beta: *const c_void, c: u64, c_type: c_int, ldc: c_int, compute_type: c_int,
) -> c_int {
    cublasGemmStridedBatchedEx(
        handle, on_a, on_b, m, n, k, alpha, a, a_type, lda, 0, b, b_type, ldb, 0, beta, c, c_type, ldc, 0, 1, compute_type,
    )
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
extern "C" fn cublasDgemmStridedBatched(
    handle: &Handle, on_a: c_int, on_b: c_int, m: c_int, n: c_int, k: c_int, alpha: *const c_void,
    a: u64, lda: c_int, a_stride: i64, b: u64, ldb: c_int, b_stride: i64,
    beta: *const c_void, c: u64, ldc: c_int, c_stride: i64, batch: c_int,
) -> c_int {
    cublasGemmStridedBatchedEx(
        handle, on_a, on_b, m, n, k, alpha, a, DATA_F64, lda, a_stride, b, DATA_F64, ldb, b_stride,
        beta, c, DATA_F64, ldc, c_stride, batch, COMPUTE_F64,
    )
}
