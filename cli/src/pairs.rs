//! What `train` and `eval` share for preference pairs.

use girandole_models::{Reference, TokenBatch};
use girandole_runtime::Batch;

pub const DEFAULT_BETA: f64 = 0.1;
/// The name of the checkpoint's note that holds it.
pub const BETA: &str = "--beta";

/// The batch as the pipeline takes it: with its reference, if it is of pairs.
pub fn ready(batch: TokenBatch, reference: Option<&Reference>) -> girandole_models::Result<Box<dyn Batch>> {
    Ok(match reference {
        Some(reference) => Box::new(reference.attach(batch)?),
        None => Box::new(batch),
    })
}
