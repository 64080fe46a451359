//! Even shares of a range.

use std::ops::Range;

/// Part `index` of `0..total` cut into `parts` runs, the longer ones first.
pub(crate) fn share(total: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (total / parts) + index.min(total % parts);
    start(index)..start(index + 1)
}
