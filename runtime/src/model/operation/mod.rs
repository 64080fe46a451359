//! Operations: layers' parts with a hand-written backward pass, which state their own memory and work.
//!
//! Girandole's layers are written on this API, and one of your own goes into a `Sequence` beside them.
//!
//! ```
//! use candle_core::Result;
//! use girandole_kernels::Buffer;
//! use girandole_runtime::operation::*;
//!
//! /// Squares each element.
//! struct Square;
//!
//! impl Operation for Square {
//!     fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)> {
//!         let input = call.context.save(input.into_values(call)?);
//!         let output = Buffer::of(&input.buffer().to_tensor()?.sqr()?)?;
//!         let backward: Backward = Box::new(move |gradient, _| {
//!             let slope = (input.into_buffer().to_tensor()? * 2.0)?;
//!             Ok(Buffer::of(&(gradient.values.to_tensor()? * slope)?)?.into())
//!         });
//!         Ok((Hidden::new(output, Origin::Unsaved), backward))
//!     }
//!
//!     fn cost(&self, input: Vectors, sizes: &Sizes) -> OperationCost {
//!         let (bytes, saved) = (sizes.vectors(input.width), input.to_save(sizes));
//!         let output = Vectors::unsaved(input.width);
//!         OperationCost { saved, forward_workspace: bytes, backward_workspace: 3.0 * bytes, ..OperationCost::of(output) }
//!     }
//! }
//! ```

mod call;
mod cost;
mod hidden;
mod node;
mod sizes;

use candle_core::Result;
use girandole_kernels::Buffer;

pub use self::call::Call;
pub use self::cost::{Kept, LayerCost, OperationCost, Vectors};
pub use self::hidden::{Hidden, HiddenGradient, Origin, WeightGradient};
pub(crate) use self::node::Node;
pub use self::node::apply;
pub use self::sizes::{MicrobatchSize, Sizes, Target};
use crate::autograd::Deferred;
use crate::model::Slicing;

/// An operation, written once for all devices: it calls kernels, and says what to save.
pub trait Operation {
    /// The output, and the backward pass.
    fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)>;

    /// What [`forward`](Self::forward) and its backward pass take. It is asked of a copy whose weights have no values.
    fn cost(&self, input: Vectors, sizes: &Sizes) -> OperationCost;

    /// Whether any of its weights is a variable. Their gradients go to [`Context::gradient`](crate::Context::gradient).
    fn is_trainable(&self) -> bool {
        false
    }

    /// Whether long rows may reach it in slices. [`Call::rows`] has each token's position in its row.
    fn slicing(&self) -> Slicing {
        Slicing::WholeRows
    }

    /// A norm can do the additions of a residual connection that starts at it.
    fn as_fork(&self) -> Option<&dyn Fork> {
        None
    }
}

/// The first operation of a residual branch.
pub trait Fork {
    /// The branch's input, the values that skip the branch, and the backward pass.
    fn fork(&self, input: Hidden, call: &Call) -> Result<(Hidden, Buffer, Join)>;
}

/// Turns the gradients of a branch's input and of the values that skipped it into that of their source.
pub type Join = Box<dyn FnOnce(HiddenGradient, &Buffer, &Deferred) -> Result<HiddenGradient> + Send>;

/// Turns the output's gradient into the input's. Of the activations, it holds only [`Saved`](crate::Saved) ones.
pub type Backward = Box<dyn FnOnce(HiddenGradient, &Deferred) -> Result<HiddenGradient> + Send>;

/// Runs backward passes from the last to the first.
pub fn in_reverse(backwards: Vec<Backward>) -> Backward {
    Box::new(move |gradient, deferred| {
        backwards.into_iter().try_rfold(gradient, |gradient, backward| backward(gradient, deferred))
    })
}
