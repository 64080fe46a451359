//! The arithmetic of Girandole's layers and optimizer: one trait, [`Kernels`], with a backend for each device.
//!
//! This crate never knows about autograd, layers or ranks. It is a part of `girandole`, not an interface of its own:
//! `girandole` does not re-export it, and any version may change it.

mod buffer;
pub mod check;
mod composed;
pub mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod device;
mod key;
mod limits;
mod mask;
mod operands;
mod rows;
mod sum;
mod workspace;

use std::ops::Range;

use candle_core::{Result, Tensor};

pub use self::buffer::Buffer;
pub use self::device::{fastest, note_idle, prepare, upload};
pub use self::key::Key;
pub use self::limits::check_size;
pub use self::mask::Mask;
pub use self::operands::*;
pub use self::rows::Rows;
pub use self::sum::Sum;
pub use self::workspace::Backend;

/// An index that stands for no row and no class.
pub const NONE: u32 = u32::MAX;

/// The backend that is made of candle's operations. It serves every device and dtype, and the others are tested on it.
pub const COMPOSED: &dyn Kernels = &composed::Composed;

/// What each backend computes. A buffer has a row for each token.
///
/// Callers check that shapes fit and that indices are in range. Sums are taken in at least f32, and in an order that is
/// the same in every run. A buffer that is passed by value is overwritten if nothing else holds it.
pub trait Kernels: Sync {
    /// `a + b`.
    fn add(&self, a: Buffer, b: &Buffer) -> Result<Buffer>;

    /// The outputs of all `maps`, side by side.
    fn linear(&self, input: &Buffer, maps: &[Affine]) -> Result<Buffer>;

    /// Adds `input` times the weight of a map with no bias to that map's columns of `output`.
    fn add_product(&self, output: Buffer, input: &Buffer, map: &Affine) -> Result<Buffer>;

    /// The gradient of [`linear`](Self::linear)'s input, through these of its maps.
    fn linear_backward(&self, gradient: &Buffer, maps: &[Affine]) -> Result<Buffer>;

    /// Adds the gradient of one map's weight. `gradient` is that of all the maps' outputs.
    fn add_weight_gradient(&self, input: &Buffer, gradient: &Buffer, map: &Affine, sum: &mut Sum) -> Result<()>;

    /// Adds up these columns over all rows: the gradient of a bias.
    fn add_column_sums(&self, values: &Buffer, columns: Range<usize>, sum: &mut Sum) -> Result<()>;

    /// Returns `input + addend`, and its norm.
    fn norm(&self, input: Buffer, addend: Option<&Buffer>, norm: &Norm) -> Result<(Buffer, Buffer)>;

    /// The gradient of a norm's input and, if `extras` asks for it, the norm's output again.
    fn norm_backward(
        &self,
        input: &Buffer,
        gradient: Buffer,
        norm: &Norm,
        extras: NormExtras,
    ) -> Result<(Buffer, Option<Buffer>)>;

    /// Normalises heads.
    fn norm_heads(&self, values: Buffer, norm: &HeadNorm) -> Result<Buffer>;

    /// The gradient of their input. That of the weight is added to `sum`.
    fn norm_heads_backward(
        &self,
        input: &Buffer,
        gradient: Buffer,
        norm: &HeadNorm,
        sum: Option<&mut Sum>,
    ) -> Result<Buffer>;

    /// A non-linearity.
    fn activate(&self, input: &Buffer, activation: Activation) -> Result<Buffer>;

    /// The gradient of the non-linearity's input, and its output again.
    fn activate_backward(&self, input: Buffer, gradient: Buffer, activation: Activation) -> Result<(Buffer, Buffer)>;

    /// The rotary embedding. Its backward pass is the opposite rotation.
    fn rotate(&self, values: Buffer, rotation: &Rotation, rows: &Rows) -> Result<Buffer>;

    /// Dropout, which is its own backward pass.
    fn dropout(&self, values: Buffer, mask: Mask, rows: &Rows) -> Result<Buffer>;

    /// Causal attention within each row, in memory that is linear in its length.
    fn attention(&self, input: &Buffer, attention: &Attention, rows: &Rows) -> Result<Attended>;

    /// The gradient of attention's input. The scores are computed again.
    fn attention_backward(
        &self,
        input: &Buffer,
        attended: &Attended,
        gradient: &Buffer,
        attention: &Attention,
        rows: &Rows,
    ) -> Result<Buffer>;

    /// These rows of `table`.
    fn gather(&self, table: &Buffer, indices: &[u32]) -> Result<Buffer>;

    /// Writes each row of `values` to its index in `target`, where there are zeros. The indices differ.
    fn scatter(&self, target: Buffer, indices: &[u32], values: &Buffer) -> Result<Buffer>;

    /// Adds each row of `values` to its index in the sum, unless that is [`NONE`]: the gradient of an embedding.
    fn add_to_rows(&self, values: &Buffer, indices: &[u32], sum: &mut Sum) -> Result<()>;

    /// The summed cross-entropy as a scalar, and its gradient. Rows whose target is [`NONE`] count for nothing.
    fn cross_entropy(&self, logits: Buffer, targets: &[u32]) -> Result<(Tensor, Buffer)>;

    /// Which backend this is.
    fn backend(&self) -> Backend;

    /// One AdamW step on each tensor, in place.
    fn adamw(&self, updates: &[AdamWUpdate]) -> Result<()>;

    /// The sum of the squares of all elements, as an f64 scalar. There is at least one tensor.
    fn sum_of_squares(&self, tensors: &[Tensor]) -> Result<Tensor>;
}
