//! The schedules by name.

use std::fmt;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::str::FromStr;

use crate::error::{Error, Result, quote, refuse};
use crate::generators::{self, Generator, generate};
use crate::{Placement, Schedule, Slices, limits};

/// Which schedule to run. All but `Custom` take any number of microbatches.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScheduleKind {
    /// `gpipe`: all forwards, then all backwards.
    GPipe,
    /// `1f1b`: one forward, one backward. A rank holds at most as many microbatches as there are ranks.
    #[default]
    OneFOneB,
    /// `interleaved`: 1F1B over several chunks, for a smaller bubble.
    Interleaved,
    /// `looped-bfs`: GPipe over several chunks.
    LoopedBfs,
    /// `zb-h1`: 1F1B with weight gradients put off into the bubble, in the same memory.
    ZbH1,
    /// `zb-h2`: a smaller bubble than `zb-h1`, in twice the memory.
    ZbH2,
    /// `interleaved-zb`: `zb-h1` over several chunks.
    InterleavedZb,
    /// `zbv`: two chunks placed in a V, with split backwards, in the memory of 1F1B.
    Zbv,
    /// `dualpipe-v`: two chunks placed in a V, with most backwards whole.
    DualPipeV,
    /// `auto`: the fastest schedule that a search finds for the layers' costs, under a memory cap.
    Auto,
    /// A schedule of your own. A batch with fewer microbatches drops the actions of the missing ones.
    Custom(Schedule),
}

impl ScheduleKind {
    /// The schedules that come from a generator.
    pub const BUILT_IN: [Self; 9] = [
        Self::GPipe,
        Self::OneFOneB,
        Self::Interleaved,
        Self::LoopedBfs,
        Self::ZbH1,
        Self::ZbH2,
        Self::InterleavedZb,
        Self::Zbv,
        Self::DualPipeV,
    ];

    /// Those of them that hold no more microbatches than 1F1B.
    pub(crate) const LEAN: [Self; 4] = [Self::OneFOneB, Self::ZbH1, Self::InterleavedZb, Self::Zbv];

    /// A schedule's name, or else the path of a file for [`Schedule::from_csv`].
    pub fn from_name_or_file(text: &str) -> Result<Self> {
        let unknown = match text.parse() {
            Ok(kind) => return Ok(kind),
            Err(error) => error,
        };
        let in_file = |problem: String| Error::File { path: text.into(), problem };
        let mut bytes = Vec::new();
        match File::open(text).and_then(|file| file.take(limits::FILE_BYTES as u64 + 1).read_to_end(&mut bytes)) {
            Ok(_) => Schedule::from_csv(&bytes).map(Self::Custom).map_err(|error| in_file(error.to_string())),
            Err(error) if error.kind() == ErrorKind::NotFound && !text.contains(['.', '/', '\\']) => {
                refuse!("schedule", "{unknown}, or give the path of a CSV file")
            }
            Err(error) => Err(in_file(error.to_string())),
        }
    }

    fn name(&self) -> &'static str {
        match self {
            Self::GPipe => "gpipe",
            Self::OneFOneB => "1f1b",
            Self::Interleaved => "interleaved",
            Self::LoopedBfs => "looped-bfs",
            Self::ZbH1 => "zb-h1",
            Self::ZbH2 => "zb-h2",
            Self::InterleavedZb => "interleaved-zb",
            Self::Zbv => "zbv",
            Self::DualPipeV => "dualpipe-v",
            Self::Auto => "auto",
            Self::Custom(_) => "custom",
        }
    }

    /// This schedule on its placement; for `Auto`, every built-in one that has this placement.
    pub(crate) fn fixed_schedules(&self, placement: &Placement, batch: (usize, &Slices)) -> Result<Vec<Schedule>> {
        let suits = |kind: &Self| {
            kind.placements(placement.ranks(), Some(placement.chunks())).is_ok_and(|all| all[0] == *placement)
        };
        let kinds = match self {
            Self::Custom(schedule) => return Ok(vec![schedule.adapted(batch.0, batch.1)?]),
            Self::Auto => Self::BUILT_IN.into_iter().filter(suits).collect(),
            named => vec![named.clone()],
        };
        kinds.iter().filter_map(Self::generator).map(|generator| generate(generator, placement, batch)).collect()
    }

    /// Refuses a batch that the schedule cannot run.
    pub(crate) fn check_batch(&self, placement: &Placement, sizes: &[usize], slices: &Slices) -> Result<()> {
        slices.check(sizes.len())?;
        if let Self::Custom(schedule) = self
            && schedule.microbatches() < sizes.len()
        {
            let (most, asked) = (schedule.microbatches(), sizes.len());
            let why = if slices.is_empty() { "" } else { ": each slice takes one, so raise --max-slice" };
            refuse!("microbatches", "the custom schedule has {most} microbatches, so it cannot run {asked}{why}");
        }
        limits::check_forwards(placement.stages(), sizes.len())?;
        limits::check_sizes(sizes)
    }

    fn generator(&self) -> Option<Generator> {
        Some(match self {
            Self::GPipe | Self::LoopedBfs => generators::breadth_first,
            Self::OneFOneB => generators::one_f_one_b,
            Self::Interleaved => generators::interleaved,
            Self::ZbH1 | Self::InterleavedZb => generators::zb_h1,
            Self::ZbH2 => generators::zb_h2,
            Self::Zbv => generators::zbv,
            Self::DualPipeV => generators::dualpipe_v,
            Self::Auto | Self::Custom(_) => return None,
        })
    }

    /// The placements that this schedule can run on, simplest first: one, unless it is `Auto`.
    pub(crate) fn placements(&self, ranks: usize, chunks: Option<usize>) -> Result<Vec<Placement>> {
        limits::check_count("ranks", "ranks", ranks, limits::RANKS)?;
        if let Some(chunks) = chunks {
            limits::check_count("chunks", "chunks", chunks, limits::CHUNKS)?;
            limits::check_count("chunks", "stages (ranks times chunks)", ranks * chunks, limits::STAGES)?;
        }
        let several = chunks.unwrap_or(2);
        let placement = match self {
            Self::GPipe | Self::OneFOneB | Self::ZbH1 | Self::ZbH2 => Placement::looped(ranks, 1),
            Self::Interleaved | Self::LoopedBfs | Self::InterleavedZb => Placement::looped(ranks, several),
            Self::Zbv | Self::DualPipeV => Placement::v(ranks, 2),
            Self::Custom(schedule) => schedule.placement().clone(),
            Self::Auto => {
                let fewest = Placement::v(ranks, chunks.unwrap_or(1));
                let mut placements = vec![fewest, Placement::v(ranks, several), Placement::looped(ranks, several)];
                placements.dedup();
                return Ok(placements);
            }
        };
        if placement.ranks() != ranks {
            refuse!("ranks", "the {self} schedule has {} rows, one for each rank, not {ranks}", placement.ranks());
        }
        if let Some(chunks) = chunks.filter(|&chunks| chunks != placement.chunks()) {
            refuse!("chunks", "the chunks per rank of the {self} schedule are {}, not {chunks}", placement.chunks());
        }
        Ok(vec![placement])
    }
}

impl FromStr for ScheduleKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let named = || Self::BUILT_IN.into_iter().chain([Self::Auto]);
        match named().find(|kind| kind.name().eq_ignore_ascii_case(text)) {
            Some(kind) => Ok(kind),
            None => {
                let names: Vec<_> = named().map(|kind| kind.name()).collect();
                refuse!("schedule", "there is no schedule named {}: use one of {}", quote(text), names.join(", "))
            }
        }
    }
}

impl fmt::Display for ScheduleKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
