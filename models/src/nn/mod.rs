//! Replacements for the parts of `candle_nn` whose gradient is wrong or missing. `docs/candle.md` lists those.
//!
//! Each has the constructor, tensor names and initial values of candle's, and is a candle `Module`. So write `nn::` in
//! place of `candle_nn::`, and the same checkpoints load. They run on the CPU and on CUDA, in f32, f64 and bf16, and
//! take their sums in at least f32.
//!
//! ```
//! use candle_nn::{Activation, Conv2dConfig, Sequential, VarBuilder, seq};
//! use girandole_models::nn;
//!
//! fn block(inputs: usize, outputs: usize, vb: VarBuilder) -> candle_core::Result<Sequential> {
//!     let same_size = Conv2dConfig { padding: 1, ..Default::default() };
//!     Ok(seq()
//!         .add(nn::conv2d(inputs, outputs, 3, same_size, vb.pp("conv"))?)
//!         .add(nn::group_norm(4, outputs, 1e-5, vb.pp("norm"))?)
//!         .add(Activation::Silu)
//!         .add_fn(|x| nn::ops::max_pool2d(x, 2)))
//! }
//! ```
//!
//! A module is not told of its pipeline, so these compute their weight's gradient together with their input's. For a
//! transformer, [`layers`](crate::layers) are faster, keep less, and put weight gradients off.

/// Defines a layer that holds candle's, for its tensors and settings, with the functions that make one.
macro_rules! wrapper {
    ($(#[$doc:meta])* $name:ident; $($make:ident($($argument:ident: $type:ty),*)),*) => {
        $(#[$doc])*
        ///
        /// It dereferences to candle's layer, for the getters. `into` makes one of that.
        #[derive(Clone, Debug)]
        pub struct $name(candle_nn::$name);

        impl From<candle_nn::$name> for $name {
            fn from(layer: candle_nn::$name) -> Self {
                Self(layer)
            }
        }

        impl std::ops::Deref for $name {
            type Target = candle_nn::$name;

            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }

        $(
            #[doc = concat!("`candle_nn::", stringify!($make), "`, with right gradients.")]
            pub fn $make($($argument: $type,)* vb: candle_nn::VarBuilder) -> candle_core::Result<$name> {
                candle_nn::$make($($argument,)* vb).map($name)
            }
        )*
    };
}

mod conv;
mod convolve;
mod dense;
pub mod loss;
mod norm;
pub mod ops;
pub mod rotary_emb;
mod windows;

use candle_core::{DType, Result, Tensor};

pub use self::conv::*;
pub use self::dense::*;
pub use self::norm::*;

fn wide_dtype(dtype: DType) -> DType {
    if matches!(dtype, DType::BF16 | DType::F16) { DType::F32 } else { dtype }
}

/// The tensor in at least f32.
fn widen(tensor: &Tensor) -> Result<Tensor> {
    tensor.to_dtype(wide_dtype(tensor.dtype()))
}

/// Computes in at least f32, and returns the input's dtype.
fn widened(input: &Tensor, compute: impl FnOnce(Tensor) -> Result<Tensor>) -> Result<Tensor> {
    compute(widen(input)?)?.to_dtype(input.dtype())
}

/// The tensor as a factor of a matrix product. cuBLAS sums 16-bit products in f32. On the CPU, candle would widen
/// all the storage behind a view for each product.
fn factor(tensor: &Tensor) -> Result<Tensor> {
    if tensor.device().is_cuda() { Ok(tensor.clone()) } else { widen(tensor) }
}
