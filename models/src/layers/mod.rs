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
//! Each is written once, on kernels that have a backend for each device: vectorised loops for f32 and bf16 on the CPU,
//! and *composed* candle operations for the rest. The gradients of [`Linear`] and [`Embedding`] weights are computed
//! apart from the input's, so that zero-bubble schedules can put them off.
//!
//! Your own [`Operation`] can stand beside them. For convolutions, pooling and the rest of `candle_nn`, see [`nn`](crate::nn).

mod activation;
mod adapted;
mod attention;
mod cross_entropy;
mod delta_net;
mod dropout;
mod embedding;
mod experts;
mod forked_attention;
mod forks;
mod gated;
mod head;
mod head_norm;
mod linear;
mod norm;
mod rotary;
mod sequence;
mod stacking;
mod weights;

pub use girandole_data::IGNORED;
pub use girandole_runtime::operation::Operation;

pub(crate) use self::activation::Activate;
pub use self::activation::{Gelu, SwiGlu};
pub(crate) use self::adapted::{Adapted, LowRank};
pub use self::attention::CausalAttention;
pub(crate) use self::attention::SinkAttention;
pub use self::cross_entropy::CrossEntropy;
pub(crate) use self::delta_net::DeltaNet;
pub use self::dropout::Dropout;
pub use self::embedding::Embedding;
pub use self::experts::{BALANCE_LOSS, BUSIEST_EXPERT};
pub(crate) use self::experts::{Balance, GroupedLinear, GroupedLowRank, Mixture, SharedExpert, Tallying};
pub(crate) use self::gated::Gated;
pub use self::head::Head;
pub(crate) use self::head_norm::HeadNorms;
pub use self::linear::Linear;
pub use self::norm::Norm;
pub use self::rotary::Rotary;
pub use self::sequence::Sequence;
