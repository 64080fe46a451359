//! The limits on the size of a job.

use crate::{Error, Result};

pub(super) const MAX_RANKS: usize = 1024;
pub(super) const MAX_THREADS: usize = 1024;

/// Refuses a count outside `1..=limit`. `what` is a plural noun.
pub(super) fn check_count(what: &str, count: usize, limit: usize) -> Result<()> {
    if (1..=limit).contains(&count) {
        return Ok(());
    }
    Err(Error::Usage(format!("the number of {what} must be from 1 to {limit}, not {count}")))
}
