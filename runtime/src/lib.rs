//! Runs a pipeline plan on one rank: its stages, their gradients, the optimizer and checkpoints.
//!
//! Describe a network as a [`Model`], then build a [`Pipeline`] on every rank and give each the same batches.
//! This crate never knows which schedule or which transport it runs, nor what a transformer is.

mod autograd;
mod batching;
mod check;
mod device;
mod error;
mod execution;
mod gather;
mod model;
mod optimizer;
mod parallel;
mod parameters;
mod pipeline;
mod planning;
mod ranges;
mod storage;
mod telemetry;
mod warning;

pub use autograd::{Deferred, Gradient, Saved, with_backward};
pub use check::{GradientCheck, Standalone, check_gradients};
pub use device::supports_bf16;
pub use error::{Error, Result};
pub use girandole_kernels::Key;
pub use model::{
    Activations, Batch, Context, Fork, Layer, Loss, LossKind, Metric, Metrics, Model, Role, Setting, Slice, Slicing,
    Span, TensorBatch, operation,
};
pub use optimizer::{AdamW, CandleOptimizer, LearningRate, Optimizer, OptimizerKind, ParameterGroup, Update};
pub use parameters::{TensorSpec, TensorSpecs, Trained};
pub use pipeline::{Evaluation, Outcome, Pipeline, PipelineBuilder, StepReport};
pub use planning::{Choices, Forecast, Preview, fits_budget, preview};
pub use storage::{Checkpoint, Export, FolderLock, Pretrained, TensorFile, replace_file};
pub use telemetry::TimedAction;
pub use warning::{printable, warn};

#[cfg(test)]
mod tests {
    use std::path::{Path, PathBuf};

    fn files(path: &Path) -> Vec<PathBuf> {
        match path.read_dir() {
            Ok(entries) => entries.flat_map(|entry| files(&entry.unwrap().path())).collect(),
            Err(_) => vec![path.with_extension("rs")],
        }
    }

    #[test]
    fn each_module_imports_only_those_before_it_in_the_code_map() {
        let order = "error warning ranges gather device autograd storage telemetry model parameters optimizer \
                     parallel batching execution planning check pipeline";
        let (order, source) = (Vec::from_iter(order.split(' ')), Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
        assert_eq!(source.read_dir().unwrap().count(), order.len() + 1);
        for (place, module) in order.iter().enumerate() {
            for file in files(&source.join(module)) {
                let text = std::fs::read_to_string(&file).unwrap();
                let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
                for path in code.flat_map(|line| line.split("crate::").skip(1)) {
                    let imported = path.split([':', ';']).next().unwrap();
                    assert!(order[..=place].contains(&imported), "{file:?} imports {path}");
                }
            }
        }
    }
}
