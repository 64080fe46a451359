//! The arithmetic of Girandole's layers and optimizer: one trait, [`Kernels`], with a backend for each device.
//!
//! This crate never knows about autograd, layers or ranks. Operations call it, and users' own may too.

mod buffer;
mod cache;
pub mod check;
mod composed;
pub mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod delta;
mod device;
mod experts;
mod key;
mod limits;
mod mask;
mod offload;
mod operands;
mod packed;
mod random;
mod rows;
mod sum;
mod workspace;

use std::ops::Range;

use candle_core::{DType, Device, Result, Shape, Tensor};

pub use self::buffer::Buffer;
pub use self::cache::Cache;
pub use self::delta::{DeltaGradients, DeltaHeads, DeltaRule, Recurred};
pub use self::device::{fastest, note_idle, prepare, time_launches, upload, upload_pieces};
pub use self::experts::{Grouped, Routed, Router, Routing, Tally};
pub use self::key::Key;
pub use self::limits::check_size;
pub use self::mask::Mask;
pub use self::offload::{Copying, HostLink, Parked, Room, can_offload, host_link};
pub use self::operands::*;
pub use self::packed::{Packed, Scales};
pub use self::random::{Draw, Law, Sampler};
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
///
/// A method with a body here is one that only a GPU gains by doing otherwise.
pub trait Kernels: Sync {
    /// `a + b`.
    fn add(&self, a: Buffer, b: &Buffer) -> Result<Buffer>;

    /// The matrix that `words` hold in 4 bits.
    fn decode(&self, words: &Buffer, packed: &Packed, dtype: DType) -> Result<Buffer> {
        packed.decode(words, dtype)
    }

    /// The outputs of all `maps`, side by side.
    fn linear(&self, input: &Buffer, maps: &[Affine]) -> Result<Buffer>;

    /// Adds `input` times the weight of a map with no bias to that map's columns of `output`.
    fn add_product(&self, output: Buffer, input: &Buffer, map: &Affine) -> Result<Buffer>;

    /// The gradient of [`linear`](Self::linear)'s input, through these of its maps.
    fn linear_backward(&self, gradient: &Buffer, maps: &[Affine]) -> Result<Buffer>;

    /// [`linear`](Self::linear) for one map with no bias, times `scale`.
    fn scaled_linear(&self, input: &Buffer, map: &Affine, scale: f64) -> Result<Buffer> {
        self.linear(input, std::slice::from_ref(map))?.scaled(scale)
    }

    /// [`linear_backward`](Self::linear_backward) for one map, times `scale`.
    fn scaled_linear_backward(&self, gradient: &Buffer, map: &Affine, scale: f64) -> Result<Buffer> {
        self.linear_backward(gradient, std::slice::from_ref(map))?.scaled(scale)
    }

    /// Adds the gradient of one map's weight. `gradient` is that of all the maps' outputs.
    fn add_weight_gradient(&self, input: &Buffer, gradient: &Buffer, map: &Affine, sum: &mut Sum) -> Result<()>;

    /// Adds up these columns over all rows: the gradient of a bias.
    fn add_column_sums(&self, values: &Buffer, columns: Range<usize>, sum: &mut Sum) -> Result<()>;

    /// The matrix of each stack. All have one dtype.
    fn stack(&self, stacks: &[Stack]) -> Result<Vec<Buffer>> {
        stacks.iter().map(composed::stack).collect()
    }

    /// Adds to each sum the block of its shape that starts at a place in an f32 matrix: the gradients of a stack's blocks.
    fn unstack(&self, blocks: &[Placed], sums: &mut [Sum]) -> Result<()> {
        blocks.iter().zip(sums).try_for_each(|(block, sum)| composed::unstack(block, sum))
    }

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

    /// These columns, and the others.
    fn split(&self, values: &Buffer, columns: &Columns) -> Result<[Buffer; 2]>;

    /// The reverse of [`split`](Self::split).
    fn merge(&self, parts: [&Buffer; 2], columns: &Columns) -> Result<Buffer>;

    /// Multiplies values by their gates, of which there is one for each element or one for each row.
    fn gate(&self, values: Buffer, gates: &Buffer, gate: Gate) -> Result<Buffer>;

    /// The gradients of the values and of the gates, and the output again.
    fn gate_backward(&self, values: Buffer, gates: Buffer, gradient: Buffer, gate: Gate) -> Result<[Buffer; 3]>;

    /// The rotary embedding. Its backward pass is the opposite rotation.
    fn rotate(&self, values: Buffer, rotation: &Rotation, rows: &Rows) -> Result<Buffer>;

    /// Dropout, which is its own backward pass.
    fn dropout(&self, values: Buffer, mask: Mask, rows: &Rows) -> Result<Buffer>;

    /// Causal attention within each row, in memory that is linear in its length.
    ///
    /// If the first row is a slice, `cache` has the keys and values of its earlier positions, and gets those of its own.
    fn attention(
        &self,
        input: &Buffer,
        attention: &Attention,
        rows: &Rows,
        cache: Option<&mut Cache>,
    ) -> Result<Attended>;

    /// The gradient of attention's input. The scores are computed again.
    ///
    /// The slices of a row go back from the last to the first. Each adds to the gradients in `cache`, and takes from
    /// there those of its own keys and values.
    fn attention_backward(
        &self,
        input: &Buffer,
        attended: &Attended,
        gradient: &Buffer,
        attention: &Attention,
        rows: &Rows,
        cache: Option<&mut Cache>,
    ) -> Result<Buffer>;

    /// What attention gives if each head also has a key with the score of its sink, and a value of zeros. Its own
    /// backward pass then holds as it is.
    fn add_sinks(&self, attended: Attended, sinks: &Buffer) -> Result<Attended>;

    /// Adds the gradient of the sinks, given their result and its gradient.
    fn add_sinks_gradient(&self, attended: &Attended, gradient: &Buffer, sinks: &Buffer, sum: &mut Sum) -> Result<()>;

    /// SiLU of a causal convolution of each of the first columns, which has a row of `weight`. The others pass through.
    /// Each row starts from zeros, a slice too.
    fn convolve(&self, input: &Buffer, weight: &Buffer, rows: &Rows) -> Result<Buffer>;

    /// The gradient of its input. That of the weight is added to `sum`.
    fn convolve_backward(
        &self,
        input: &Buffer,
        gradient: Buffer,
        weight: &Buffer,
        rows: &Rows,
        sum: Option<&mut Sum>,
    ) -> Result<Buffer>;

    /// The gated delta rule within each row. Each state starts at zero, unless the first row is given one.
    fn delta_rule(&self, input: &Buffer, rule: &DeltaRule, rows: &Rows, first: Option<&Buffer>) -> Result<Recurred>;

    /// Its gradients, from the `states` that it gave. `of_last` is the gradient of the state after the first row.
    fn delta_rule_backward(
        &self,
        input: &Buffer,
        states: &Buffer,
        gradient: &Buffer,
        rule: &DeltaRule,
        rows: &Rows,
        of_last: Option<&Buffer>,
    ) -> Result<DeltaGradients>;

    /// Chooses each token's experts by its logits, and sorts the choices into slots.
    fn route(&self, logits: &Buffer, router: &Router, rows: &Rows) -> Result<(Routing, Tally)> {
        router.route_on_host(logits, rows)
    }

    /// The gradient of the logits, from those of the slots' weights and of the tally's rows.
    fn route_backward(&self, routing: &Routing, of_weights: &Buffer, of_tally: &Buffer, rows: &Rows) -> Result<Buffer> {
        routing.backward_on_host(of_weights, of_tally, rows)
    }

    /// Each slot's vector times its expert's matrix, added to `onto` if there is that.
    fn grouped_product(&self, onto: Option<Buffer>, input: Routed, map: &Grouped, routing: &Routing) -> Result<Buffer>;

    /// Adds to each expert's matrix of the sum `leftᵀ right`, over that expert's slots.
    fn add_grouped_gradient(&self, left: Routed, right: Routed, routing: &Routing, sum: &mut Sum) -> Result<()>;

    /// For each token, the sum of its slots' vectors.
    fn collect(&self, values: &Buffer, routing: &Routing) -> Result<Buffer>;

    /// These rows of `table`.
    fn gather(&self, table: &Buffer, indices: &[u32]) -> Result<Buffer>;

    /// Writes each row of `values` to its index in `target`, where there are zeros. The indices differ.
    fn scatter(&self, target: Buffer, indices: &[u32], values: &Buffer) -> Result<Buffer>;

    /// Adds each row of `values` to its index in the sum, unless that is [`NONE`]: the gradient of an embedding.
    fn add_to_rows(&self, values: &Buffer, indices: &[u32], sum: &mut Sum) -> Result<()>;

    /// The summed cross-entropy as a scalar, and its gradient. Rows whose target is [`NONE`] count for nothing.
    fn cross_entropy(&self, logits: Buffer, targets: &[u32]) -> Result<(Tensor, Buffer)>;

    /// [`cross_entropy`](Self::cross_entropy) of the outputs of `maps`. The gradient may have columns past theirs.
    fn linear_cross_entropy(&self, input: &Buffer, maps: &[Affine], targets: &[u32]) -> Result<(Tensor, Buffer)> {
        self.cross_entropy(self.linear(input, maps)?, targets)
    }

    /// A token drawn from one row of logits, as one u32. It is [`NONE`] if a logit is NaN or positive infinity.
    fn sample(&self, logits: &Buffer, sampler: &Sampler) -> Result<Tensor> {
        let values = logits.to_tensor()?.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?;
        Tensor::new(&[sampler.token(&values)], &logits.device())
    }

    /// New values.
    fn draw(&self, draw: &Draw, shape: &Shape, dtype: DType, device: &Device) -> Result<Tensor> {
        Tensor::from_vec(draw.values(shape.elem_count()), shape, &Device::Cpu)?.to_dtype(dtype)?.to_device(device)
    }

    /// Which backend this is.
    fn backend(&self) -> Backend;

    /// One AdamW step on each tensor, in place.
    fn adamw(&self, updates: &[AdamWUpdate]) -> Result<()>;

    /// The sum of the squares of all elements, as an f64 scalar. There is at least one tensor.
    fn sum_of_squares(&self, tensors: &[Tensor]) -> Result<Tensor>;
}
