//! How a batch is cut into microbatches.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result, quote, refuse};
use crate::limits;

/// How a batch is cut. Parses from `auto`, a count such as `4`, or sizes such as `3,1,3`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Microbatches {
    /// This many, with sizes that differ by one at most; fewer if the batch has fewer rows.
    Count(usize),
    /// These sizes, which a shorter batch fills in order.
    Sizes(Vec<usize>),
    /// Rows that have costs are grouped into microbatches of equal cost, across replicas too, and the count is chosen
    /// for the pipeline. Other rows are cut as by a count of [`DEFAULT_COUNT`](Self::DEFAULT_COUNT).
    Auto,
}

impl Microbatches {
    /// What [`Auto`](Self::Auto) cuts rows into when it knows nothing of them.
    pub const DEFAULT_COUNT: usize = 8;

    /// The size of each microbatch of a batch of `rows` rows. None is empty.
    pub fn split(&self, rows: usize) -> Result<Vec<usize>> {
        self.check()?;
        match self {
            Self::Auto => Self::Count(Self::DEFAULT_COUNT).split(rows),
            Self::Count(count) => Ok(even_parts(rows, rows.min(*count)).collect()),
            Self::Sizes(sizes) => {
                let mut left = rows;
                let fill = |&size: &usize| {
                    let taken = left.min(size);
                    left -= taken;
                    (taken > 0).then_some(taken)
                };
                let filled = sizes.iter().map_while(fill).collect();
                if left > 0 {
                    let sum = rows - left;
                    refuse!("microbatches", "the sizes {self} add up to {sum}, but the batch has {rows} rows");
                }
                Ok(filled)
            }
        }
    }

    /// [`split`](Self::split), except that sizes repeat for a batch of more rows than they add up to.
    pub fn cover(&self, rows: usize) -> Result<Vec<usize>> {
        self.check()?;
        let Self::Sizes(sizes) = self else { return self.split(rows) };
        let total: usize = sizes.iter().sum();
        let count = (rows / total).saturating_mul(sizes.len());
        limits::check_forwards(1, count)?;
        Ok([sizes.repeat(rows / total), self.split(rows % total)?].concat())
    }

    fn check(&self) -> Result<()> {
        let (count, sizes) = match self {
            Self::Auto => return Ok(()),
            Self::Count(count) => (*count, &[][..]),
            Self::Sizes(sizes) => (sizes.len(), &sizes[..]),
        };
        limits::check_count("microbatches", "microbatches", count, limits::FORWARDS)?;
        limits::check_sizes(sizes)
    }
}

/// The most tokens of one row in a microbatch. Parses from `auto`, `none` or a number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum MaxSlice {
    /// [`Microbatches::Auto`] cuts a row that costs more than a microbatch should, into slices of equal cost.
    #[default]
    Auto,
    /// No row is cut.
    None,
    /// As `Auto`, and any row or slice that has more tokens than this is cut too.
    Tokens(usize),
}

impl FromStr for MaxSlice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().parse() {
            Ok(tokens @ 1..) => Ok(Self::Tokens(tokens)),
            _ if text.eq_ignore_ascii_case("auto") => Ok(Self::Auto),
            _ if text.eq_ignore_ascii_case("none") => Ok(Self::None),
            _ => refuse!("max-slice", "{} is not auto, none, or a number of tokens above 0", quote(text)),
        }
    }
}

impl From<usize> for MaxSlice {
    fn from(tokens: usize) -> Self {
        Self::Tokens(tokens)
    }
}

/// `total` as `parts` numbers that differ by one at most, the larger first.
pub(crate) fn even_parts(total: usize, parts: usize) -> impl Iterator<Item = usize> {
    (0..parts).map(move |part| total / parts + usize::from(part < total % parts))
}

pub(crate) fn parse_list(text: &str) -> Option<Vec<usize>> {
    text.split(',').map(|number| number.trim().parse().ok()).collect()
}

pub(crate) fn comma_separated<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(",")
}

impl FromStr for Microbatches {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let microbatches = match parse_list(text) {
            Some(numbers) if numbers.len() == 1 => Self::Count(numbers[0]),
            Some(sizes) => Self::Sizes(sizes),
            None if text == "auto" => Self::Auto,
            None => refuse!("microbatches", "{} is not auto, a count such as 4, or sizes such as 3,1,3", quote(text)),
        };
        microbatches.check()?;
        Ok(microbatches)
    }
}

impl fmt::Display for Microbatches {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.pad("auto"),
            Self::Count(count) => count.fmt(f),
            Self::Sizes(sizes) => f.pad(&comma_separated(sizes)),
        }
    }
}

impl From<usize> for Microbatches {
    fn from(count: usize) -> Self {
        Self::Count(count)
    }
}

impl From<Vec<usize>> for Microbatches {
    fn from(sizes: Vec<usize>) -> Self {
        Self::Sizes(sizes)
    }
}
