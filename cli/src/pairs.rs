//! What `train` and `eval` share for preference pairs.

use girandole_models::{LanguageModel, Reference, TokenBatch};
use girandole_runtime::{Batch, Checkpoint};

use crate::flags::blame;

pub const DEFAULT_BETA: f64 = 0.1;
/// The name of the checkpoint's note that holds it.
pub const BETA: &str = "--beta";
pub const NEEDLESS_BETA: &str = "--beta is for rows with chosen and rejected, and --data has none";

/// What a checkpoint has of the reference. `model` has the starting weights.
pub fn saved_reference(model: &LanguageModel, checkpoint: Option<&Checkpoint>) -> Result<Reference, String> {
    let saved = Reference::new(model).and_then(|empty| checkpoint.into_iter().try_fold(empty, Reference::resume));
    saved.map_err(blame("model"))
}

/// Whether the reference lacks some of these pairs. If it cannot get them, `flag` takes the blame.
pub fn lacks_any(
    reference: &Reference,
    mut batches: impl Iterator<Item = girandole_models::Result<TokenBatch>>,
    flag: &str,
) -> Result<bool, String> {
    if batches.all(|batch| batch.is_ok_and(|batch| reference.has(&batch))) {
        return Ok(false);
    }
    reference.check_start().map(|()| true).map_err(|error| format!("--{flag}: {error}. Give its --model and --adapter"))
}

/// The batch as the pipeline takes it: with its reference, if it is of pairs.
pub fn ready(batch: TokenBatch, reference: Option<&Reference>) -> girandole_models::Result<Box<dyn Batch>> {
    Ok(match reference {
        Some(reference) => Box::new(reference.attach(batch)?),
        None => Box::new(batch),
    })
}
