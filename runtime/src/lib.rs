//! Runs a pipeline plan on one rank: its stages, their gradients, the optimizer and checkpoints.
//!
//! Describe a network as a [`Model`], then build a [`Pipeline`] on every rank and give each the same batches.
//! This crate never knows which schedule or which transport it runs, nor what a transformer is.

mod advice;
mod base;
mod batch;
mod check;
mod checkpoint;
mod context;
mod coordinates;
mod copies;
mod deferred;
mod device;
mod directory;
mod divergence;
mod error;
mod export;
mod gather;
mod gradient;
mod graph;
mod held;
mod initial;
mod interpreter;
mod lock;
mod metrics;
mod microbatch;
mod model;
#[doc(hidden)]
pub mod operation;
mod optimizer;
mod parameters;
mod parts;
mod pipeline;
mod planning;
mod plans;
mod random;
mod reduction;
mod saved;
mod scores;
mod shard;
mod splitting;
mod stage;
mod standalone;
mod tensor_file;
mod timing;
mod trace;

#[doc(hidden)]
pub use base::Trained;
pub use batch::{Batch, TensorBatch};
pub use check::{GradientCheck, check_gradients};
pub use checkpoint::Checkpoint;
pub use context::Context;
pub use deferred::Deferred;
pub use error::{Error, Result};
pub use export::Export;
#[doc(hidden)]
pub use export::Writers;
pub use girandole_kernels::Key;
pub use gradient::Gradient;
#[doc(hidden)]
pub use graph::with_backward;
pub use lock::FolderLock;
pub use metrics::{Metric, Metrics};
pub use model::{Activations, Layer, Loss, Model, Role};
pub use optimizer::{AdamW, CandleOptimizer, LearningRate, Optimizer, ParameterGroup, Update};
pub use pipeline::{Evaluation, Outcome, Pipeline, PipelineBuilder, StepReport};
pub use planning::Forecast;
#[doc(hidden)]
pub use planning::{Choices, Estimate, MicrobatchSize, Preview, Target, TensorUse, preview};
#[doc(hidden)]
pub use saved::Saved;
pub use standalone::Standalone;
pub use tensor_file::TensorFile;
pub use timing::TimedAction;
