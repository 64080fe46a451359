//! Which layers form which stage.

use std::fmt;
use std::str::FromStr;

use crate::Placement;
use crate::error::{Error, Result, quote, refuse};
use crate::microbatches::{comma_separated, parse_list};

/// How many layers each stage gets. Parses from `uniform`, `auto` or counts such as `3,5,2`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Partition {
    /// Equal counts. Spare layers go to the outermost stages first: 10 over 4 is 3, 2, 2, 3.
    #[default]
    Uniform,
    /// The split that minimises the busiest rank's measured time. Among those within 5% of it, which a profile cannot
    /// tell apart, the one that runs a typical step fastest in simulation.
    Auto,
    /// These counts, one for each stage.
    Layers(Vec<usize>),
}

impl Partition {
    pub(crate) fn check(&self, layers: usize, placement: &Placement) -> Result<()> {
        let (stages, ranks) = (placement.stages(), placement.ranks());
        if stages > layers {
            let setting = if ranks > layers { "ranks" } else { "chunks" };
            refuse!(setting, "{stages} stages on {ranks} ranks need a layer each, but the model has {layers} layers");
        }
        let Self::Layers(counts) = self else { return Ok(()) };
        if counts.len() != stages {
            let given = counts.len();
            refuse!("partition", "{self} describes {given} stages, but the schedule has {stages} on {ranks} ranks");
        }
        if let Some(stage) = counts.iter().position(|&count| count == 0) {
            refuse!("partition", "{self} leaves stage {stage} without a layer");
        }
        let sum: u128 = counts.iter().map(|&count| count as u128).sum();
        if sum != layers as u128 {
            refuse!("partition", "{self} adds up to {sum} layers, but the model has {layers}");
        }
        Ok(())
    }
}

/// The *cuts* of `Partition::Uniform`: the first layer of each stage, then the number of layers.
pub(crate) fn uniform_cuts(layers: usize, stages: usize) -> Vec<usize> {
    // The order in which stages get a spare layer: first, last, second, second to last, and so on.
    let spare_order = |stage: usize| (2 * stage).min(2 * (stages - stage) - 1);
    running_sum((0..stages).map(|stage| layers / stages + usize::from(spare_order(stage) < layers % stages)))
}

/// Zero, then the sum up to each value.
pub(crate) fn running_sum<T: Copy + Default + std::ops::Add<Output = T>>(values: impl Iterator<Item = T>) -> Vec<T> {
    let mut sums = vec![T::default()];
    for value in values {
        sums.push(sums[sums.len() - 1] + value);
    }
    sums
}

impl FromStr for Partition {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match parse_list(text) {
            Some(counts) => Ok(Self::Layers(counts)),
            None if text.eq_ignore_ascii_case("uniform") => Ok(Self::Uniform),
            None if text.eq_ignore_ascii_case("auto") => Ok(Self::Auto),
            None => refuse!("partition", "{} is not uniform, auto or layers per stage such as 3,5,2", quote(text)),
        }
    }
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Uniform => f.pad("uniform"),
            Self::Auto => f.pad("auto"),
            Self::Layers(counts) => f.pad(&comma_separated(counts)),
        }
    }
}
