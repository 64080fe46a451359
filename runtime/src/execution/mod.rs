//! One plan on one rank: the interpreter, its stages, and their passes over the rank's layers.

mod boundary;
mod candle_advice;
mod copies;
mod coupled_loss;
mod interpreter;
mod local_layers;
mod pass;
mod share;
mod stage;

pub(crate) use self::boundary::{Boundary, BoundaryGradients};
pub(crate) use self::interpreter::{Goal, Interpreter, Outputs};
pub(crate) use self::local_layers::LocalLayers;
pub(crate) use self::pass::{Pass, PassInput};
