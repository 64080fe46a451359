//! Which layers form which stage.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result, quote, refuse};
use crate::microbatches::{comma_separated, parse_list};
use crate::{Parts, Placement};

/// How many layers each stage gets. Parses from `uniform`, `auto` or counts such as `3,5,2` or `4.5,5.5`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Partition {
    /// Equal counts. Spare layers go to the outermost stages first: 10 over 4 is 3, 2, 2, 3.
    #[default]
    Uniform,
    /// The split that minimises the busiest rank's time. Among those close to it, the one that runs a typical step
    /// fastest in simulation. A stage may end between the [parts](Parts) of a layer.
    Auto,
    /// These counts, one for each stage.
    Layers(Vec<usize>),
    /// The same in thousandths of a layer, for stages that end between parts.
    Thousandths(Vec<usize>),
}

impl Partition {
    /// The number of stages, if it says.
    pub(crate) fn stages(&self) -> Option<usize> {
        if let Self::Layers(counts) | Self::Thousandths(counts) = self { Some(counts.len()) } else { None }
    }

    /// The first part of each stage, and then the number of parts. For `Auto` they are only a start.
    pub(crate) fn cuts(&self, parts: &Parts, placement: &Placement) -> Result<Vec<usize>> {
        let (layers, stages, ranks) = (parts.layers(), placement.stages(), placement.ranks());
        let most = match self {
            Self::Auto => parts.unshared_count(),
            Self::Thousandths(_) => parts.count(),
            _ => layers,
        };
        if stages > most {
            let setting = if ranks > most { "ranks" } else { "chunks" };
            let has =
                if most > layers { format!("{layers} layers, in {most} parts") } else { format!("{layers} layers") };
            refuse!(setting, "{stages} stages on {ranks} ranks need a layer each, but the model has {has}");
        }
        let (counts, unit) = match self {
            Self::Layers(counts) => (counts, 1),
            Self::Thousandths(counts) => (counts, 1000),
            _ if stages > layers => return Ok([&uniform_cuts(most, stages)[..stages], &[parts.count()]].concat()),
            _ => (&uniform_cuts(layers, stages).windows(2).map(|cut| cut[1] - cut[0]).collect(), 1),
        };
        if counts.len() != stages {
            let given = counts.len();
            refuse!("partition", "{self} describes {given} stages, but the schedule has {stages} on {ranks} ranks");
        }
        let ends = running_sum(counts.iter().map(|&count| count as f64 / f64::from(unit)));
        if (ends[stages] - layers as f64).abs() > ROUNDING {
            refuse!("partition", "{self} adds up to {} layers, but the model has {layers}", rounded(ends[stages]));
        }
        let mut cuts = vec![0];
        for (stage, end) in ends[1..].iter().enumerate() {
            match (cuts[stage]..=parts.count()).find(|&part| (parts.position(part) - end).abs() <= ROUNDING) {
                Some(cut) if cut > cuts[stage] => cuts.push(cut),
                Some(_) => refuse!("partition", "{self} leaves stage {stage} without a layer"),
                None => refuse!("partition", "{self} ends stage {stage} where layer {} cannot be cut", *end as usize),
            }
        }
        Ok(cuts)
    }
}

/// Thirds of layers, written with three decimals, add up to within this of a cut.
const ROUNDING: f64 = 0.005;

pub(crate) fn rounded(layers: f64) -> f64 {
    (layers * 1000.0).round() / 1000.0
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
        let thousandths = |count: &str| {
            let layers = count.trim().parse().ok().filter(|layers: &f64| (0.0..1e9).contains(layers))?;
            Some((layers * 1000.0).round() as usize)
        };
        match parse_list(text) {
            Some(counts) => Ok(Self::Layers(counts)),
            None if text.eq_ignore_ascii_case("uniform") => Ok(Self::Uniform),
            None if text.eq_ignore_ascii_case("auto") => Ok(Self::Auto),
            None => match text.split(',').map(thousandths).collect() {
                Some(counts) => Ok(Self::Thousandths(counts)),
                None => refuse!("partition", "{} is not uniform, auto or layers per stage such as 3,5,2", quote(text)),
            },
        }
    }
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Uniform => f.pad("uniform"),
            Self::Auto => f.pad("auto"),
            Self::Layers(counts) => f.pad(&comma_separated(counts)),
            Self::Thousandths(counts) => f.pad(&comma_separated(counts.iter().map(|&count| count as f64 / 1000.0))),
        }
    }
}
