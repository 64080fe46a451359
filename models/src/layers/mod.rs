//! Layers with hand-written backward passes, to chain into a [`Sequence`].
//!
//! ```
//! # use candle_nn::VarBuilder;
//! use girandole_models::layers::{Gelu, Linear, Norm, Sequence};
//!
//! fn feed_forward(width: usize, vb: VarBuilder) -> candle_core::Result<Sequence> {
//!     Ok(Sequence::residual()
//!         .then(Norm::layer(width, 1e-5, vb.pp("norm"))?)
//!         .then(Linear::new(width, 4 * width, true, vb.pp("up"))?)
//!         .then(Gelu)
//!         .then(Linear::new(4 * width, width, true, vb.pp("down"))?))
//! }
//! ```
//!
//! Each has two forms. The *fused* one runs f32 on the CPU, in vectorised loops. The *composed* one is made of candle
//! operations, and runs every other device and dtype. In both, the gradients of [`Linear`] and [`Embedding`] weights
//! are computed apart from the input's, so that zero-bubble schedules can put them off.

mod activation;
mod attention;
mod cross_entropy;
mod dropout;
mod embedding;
mod linear;
mod norm;
mod rotary;
mod sequence;

pub use self::activation::{Gelu, SwiGlu};
pub use self::attention::CausalAttention;
pub use self::cross_entropy::{CrossEntropy, IGNORED};
pub use self::dropout::Dropout;
pub use self::embedding::Embedding;
pub use self::linear::Linear;
pub use self::norm::Norm;
pub use self::rotary::Rotary;
pub use self::sequence::Sequence;

/// What a [`Sequence`] chains. It is implemented only by this module's types; wrap anything else around
/// [`Sequence::apply`] in a `Layer` of your own.
pub trait Operation: forms::Forms + 'static {}

impl<T: forms::Forms + 'static> Operation for T {}

mod forms {
    use candle_core::{CpuStorage, DType, Result, Shape, Storage, Tensor, bail};
    use girandole_runtime::{Context, Deferred};

    /// Activations between fused operations: `rows` sequences of `length` vectors of `width`.
    #[derive(Clone)]
    pub struct Hidden {
        pub values: Vec<f32>,
        pub rows: usize,
        pub length: usize,
        pub width: usize,
    }

    impl Hidden {
        /// Zeros for the same sequences.
        pub fn zeros(&self, width: usize) -> Self {
            Self { values: vec![0.0; self.rows * self.length * width], width, ..*self }
        }

        pub fn expect_width(&self, width: usize, layer: &str) -> Result<()> {
            if self.width != width {
                bail!("{layer} takes vectors of width {width}, but got {}", self.width);
            }
            Ok(())
        }
    }

    /// Turns the output's gradient into the input's.
    pub type Pullback = Box<dyn FnOnce(Vec<f32>, &Deferred) -> Result<Vec<f32>> + Send>;

    pub trait Forms {
        fn fused(&self, input: Hidden, context: &Context) -> Result<(Hidden, Pullback)>;

        fn composed(&self, input: &Tensor, context: &Context) -> Result<Tensor>;

        fn is_trainable(&self) -> bool {
            false
        }
    }

    pub fn can_fuse(tensor: &Tensor) -> bool {
        tensor.device().is_cpu() && tensor.dtype() == DType::F32 && tensor.elem_count() > 0
    }

    /// The tensor in at least f32. Sums and softmaxes lose too much in 16 bits.
    pub fn widen(tensor: &Tensor) -> Result<Tensor> {
        tensor.to_dtype(if tensor.dtype() == DType::F64 { DType::F64 } else { DType::F32 })
    }

    /// A fused result, as `Context::attach` takes it.
    pub fn on_cpu(values: Vec<f32>, shape: impl Into<Shape>) -> (Storage, Shape) {
        (Storage::Cpu(CpuStorage::F32(values)), shape.into())
    }

    /// The rows, length and width of a tensor: its first dimension, the product of those between, and its last.
    pub fn extent(tensor: &Tensor) -> Result<(usize, usize, usize)> {
        match tensor.dims() {
            [rows, between @ .., width] => Ok((*rows, between.iter().product(), *width)),
            dims => bail!("a layer takes rows of vectors, but got the shape {dims:?}"),
        }
    }

    /// The tensor's shape with another last dimension.
    pub fn with_width(tensor: &Tensor, width: usize) -> Shape {
        [&tensor.dims()[..tensor.rank() - 1], &[width]].concat().into()
    }
}
