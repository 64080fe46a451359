//! The sizes past which input is refused before anything is allocated for it.

use crate::error::{Result, refuse};

pub(crate) const RANKS: usize = 1024;
pub(crate) const CHUNKS: usize = 64;
pub(crate) const STAGES: usize = 4096;
/// Layers, with each part of one counted.
pub(crate) const PARTS: usize = 1 << 20;
/// Stages times microbatches, to which a plan's time and memory are proportional.
pub(crate) const FORWARDS: usize = 1 << 19;
/// Rows of one microbatch. Sums of them stay exact in `f64`.
pub(crate) const ROWS: usize = 1 << 30;
/// One cost. Sums of them stay finite.
pub(crate) const COST: f64 = 1e15;
pub(crate) const FILE_BYTES: usize = 64 << 20;

/// Refuses a count outside `1..=most`. `what` is a plural noun.
pub(crate) fn check_count(setting: &'static str, what: &str, count: usize, most: usize) -> Result<()> {
    if !(1..=most).contains(&count) {
        refuse!(setting, "the number of {what} must be from 1 to {most}, not {count}");
    }
    Ok(())
}

pub(crate) fn check_forwards(stages: usize, microbatches: usize) -> Result<()> {
    if stages.saturating_mul(microbatches) > FORWARDS {
        refuse!(
            "microbatches",
            "{microbatches} microbatches on {stages} stages are too many: the limit on their product is {FORWARDS}"
        );
    }
    Ok(())
}

pub(crate) fn check_sizes(sizes: &[usize]) -> Result<()> {
    sizes.iter().try_for_each(|&size| check_count("microbatches", "rows in a microbatch", size, ROWS))
}
