//! What replaces functions of `candle_nn::ops` and methods of `Tensor`. A method's receiver is the first argument:
//! `x.max_pool2d(2)` becomes `ops::max_pool2d(&x, 2)`.

mod indexing;
mod resizing;
mod sums;

pub use self::indexing::*;
pub use self::resizing::*;
pub use self::sums::*;
