//! The flags that decide a layout, which the trainer and `girandole plan` share. It is no interface of the library.
#![allow(missing_docs)]

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use bytesize::ByteSize;
use clap::ValueEnum;
use clap::builder::RangedU64ValueParser;

use candle_core::DType;
use girandole_comm::{Communicator, LaunchOptions, Transport};
use girandole_models::LanguageModel;
use girandole_runtime::{Choices, Model};
use girandole_schedules::{MaxSlice, Microbatches, Offload, Partition, ScheduleKind};

/// The inputs in a window of text, unless `--seq-len` is given or the model's context is shorter.
pub const WINDOW: usize = 2048;
/// The most layers that `--recompute-layers` may name.
const MOST_LAYERS: usize = 1 << 16;

#[derive(clap::Args, Clone, Default, PartialEq)]
#[command(next_help_heading = "Pipeline")]
pub struct LayoutFlags {
    /// The pipeline's depth [default: what a launcher, a schedule file or a list says; else 2, or on GPUs all that are
    /// visible, divided into replicas as is fastest]
    #[arg(long, value_name = "N", value_parser = count(1..=1 << 12))]
    pub ranks: Option<usize>,
    /// Data-parallel copies of the pipeline [default: 1, or on GPUs with no --ranks the fastest]
    #[arg(long, value_name = "N", value_parser = count(1..=1 << 12))]
    pub replicas: Option<usize>,
    /// The most that a rank's tensors may take: 70GiB for all, or 22GiB,11GiB for each. Layers are recomputed as that
    /// needs [default: on GPUs, what each has free, less a margin]
    #[arg(long, value_name = "BYTES,...", value_parser = |text: &str| list(text, bytes))]
    pub memory: Option<List<u64>>,
    /// What waits in the host's memory, on GPUs. auto offloads only where that is the fastest way to fit [default: auto]
    #[arg(long, value_name = "auto|none|activations,optimizer,weights", value_parser = offload)]
    pub offload: Option<List<Offload>>,
    /// The most that the ranks of a host may take of its memory together [default: what it has free]
    #[arg(long, value_name = "BYTES", value_parser = bytes)]
    pub host_memory: Option<u64>,
    /// Each rank's relative speed [default: equal, or measured on GPUs that differ]
    #[arg(long, value_name = "1,0.6", value_parser = |text: &str| list(text, positive))]
    pub speeds: Option<List<f64>>,
    /// auto groups rows into microbatches of equal cost; or a count, or the sizes, for one replica's share [default: auto]
    #[arg(long, value_name = "auto|N|3,1,3", allow_hyphen_values = true)]
    pub microbatches: Option<Microbatches>,
    /// The most tokens of one row in a microbatch. auto cuts long rows into slices of equal cost [default: auto]
    #[arg(long, value_name = "auto|none|N", allow_hyphen_values = true)]
    pub max_slice: Option<MaxSlice>,
    /// gpipe, 1f1b, interleaved, looped-bfs, zb-h1, zb-h2, interleaved-zb, zbv, dualpipe-v, auto, or PyTorch's CSV
    /// [default: auto]
    #[arg(long, value_name = "NAME|FILE.csv")]
    pub schedule: Option<String>,
    /// Stages per rank [default: 2 where the schedule has several; auto tries 1 and 2]
    #[arg(long, value_name = "N")]
    pub chunks: Option<usize>,
    /// The most microbatches that a rank may hold between a forward and its weight gradient [default for auto: the ranks]
    #[arg(long, value_name = "N")]
    pub max_held: Option<usize>,
    /// Layers per stage. The embedding is a layer, and so is the head. 4.5 ends a stage within a block [default: auto]
    #[arg(long, value_name = "auto|uniform|3,5,2")]
    pub partition: Option<Partition>,
    /// Keep only each layer's input, and compute its activations again
    #[arg(long)]
    pub recompute: bool,
    /// The same for these layers alone, counted from the embedding's 0
    #[arg(long, value_name = "none|1-4,9", value_parser = layers, conflicts_with = "recompute")]
    pub recompute_layers: Option<Layers>,
    /// Give every replica the whole optimizer state, in place of its part
    #[arg(long)]
    pub whole_optimizer: bool,
    /// bf16 keeps f32 master weights and gradient sums [default: bf16 on GPUs that have it, otherwise f32]
    #[arg(long)]
    pub dtype: Option<Precision>,
    /// cuda implies nccl [default: cpu]
    #[arg(long)]
    pub device: Option<DeviceKind>,
    /// tcp and nccl start a process per rank, unless a launcher did [default: threads, or nccl on cuda]
    #[arg(long, value_name = "threads|tcp|nccl")]
    pub transport: Option<Transport>,
    /// Compute threads per rank [default: the cores, shared out]
    #[arg(long, value_name = "N", value_parser = count(1..=1024))]
    pub threads: Option<usize>,
    /// Run the layers and the optimizer as candle operations, in place of Girandole's kernels
    #[arg(long)]
    pub composed: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum DeviceKind {
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Precision {
    F32,
    Bf16,
}

impl From<Precision> for DType {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::F32 => Self::F32,
            Precision::Bf16 => Self::BF16,
        }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum ExportDtype {
    F32,
    Bf16,
    F16,
}

/// The dtype of a model's exports: the given one, or that of its files, or f32 for new weights.
pub fn export_dtype(given: Option<ExportDtype>, model: &LanguageModel) -> DType {
    match given {
        None if model.exports_whole() => model.stored_dtype(),
        None | Some(ExportDtype::F32) => DType::F32,
        Some(ExportDtype::Bf16) => DType::BF16,
        Some(ExportDtype::F16) => DType::F16,
    }
}

/// The dtype that all ranks compute in. They call this together.
pub fn agreed_dtype(given: Option<Precision>, comm: &Communicator) -> girandole_comm::Result<DType> {
    let has_bf16 = comm.all_gather_bytes(&[girandole_runtime::supports_bf16(comm.device()).into()])?;
    let by_default = if has_bf16.iter().all(|has| has[..] == [1]) { DType::BF16 } else { DType::F32 };
    Ok(given.map_or(by_default, DType::from))
}

#[derive(Clone, PartialEq)]
pub struct Layers(Vec<usize>);

/// A value for each rank.
#[derive(Clone, Default, PartialEq)]
pub struct List<T>(Vec<T>);

impl LayoutFlags {
    pub fn replicas(&self) -> usize {
        self.replicas.unwrap_or(1)
    }

    pub fn schedule(&self) -> Result<Option<ScheduleKind>, String> {
        self.schedule.as_deref().map(ScheduleKind::from_name_or_file).transpose().map_err(blame_setting)
    }

    pub fn transport(&self) -> Result<Transport, String> {
        match (self.device, self.transport) {
            (Some(DeviceKind::Cuda), None) => Ok(Transport::Nccl),
            (Some(device), Some(transport)) if (device == DeviceKind::Cuda) != (transport == Transport::Nccl) => {
                Err(format!("--transport {transport} does not go with this --device: cuda needs nccl, and nccl cuda"))
            }
            (_, transport) => Ok(transport.unwrap_or_default()),
        }
    }

    /// The numbers of values in `--memory` and in `--speeds`.
    fn list_lengths(&self) -> [Option<usize>; 2] {
        [self.memory.as_ref().map(|list| list.0.len()), self.speeds.as_ref().map(|list| list.0.len())]
    }

    /// The number of values in `--memory` or `--speeds`, if either has several.
    fn listed_ranks(&self) -> Option<usize> {
        self.list_lengths().into_iter().flatten().filter(|&length| length > 1).min()
    }

    /// The depth that flags other than `--ranks` call for.
    pub fn implied_ranks(&self, schedule: Option<&ScheduleKind>) -> Option<usize> {
        ranks_of_file(schedule).or(self.listed_ranks())
    }

    /// Whether no flag was written with a certain depth in mind.
    pub fn leaves_depth_open(&self, schedule: Option<&ScheduleKind>) -> bool {
        let has_counts = !matches!(self.partition, None | Some(Partition::Auto | Partition::Uniform));
        let has_sizes = matches!(self.microbatches, Some(Microbatches::Sizes(_)));
        self.ranks.or(self.implied_ranks(schedule)).is_none() && !has_counts && !has_sizes
    }

    /// Refuses a list that does not have a value for each rank.
    pub fn check_lists(&self, depth: usize) -> Result<(), String> {
        for (flag, length) in ["memory", "speeds"].into_iter().zip(self.list_lengths()) {
            if let Some(length) = length.filter(|length| ![1, depth, depth * self.replicas()].contains(length)) {
                return Err(format!(
                    "--{flag} has {length} values, but the pipeline has {depth} ranks: give one, or one for each"
                ));
            }
        }
        Ok(())
    }

    /// The pipeline's depth: that of `--ranks`, or of a launcher's `world`, or else the default.
    pub fn depth(&self, world: Option<usize>, default: usize) -> Result<usize, String> {
        let replicas = self.replicas();
        let ranks = self.ranks.or(world.map(|world| (world / replicas).max(1))).unwrap_or(default);
        match world.filter(|&world| world != ranks * replicas) {
            Some(world) => Err(format!("--ranks {ranks} times --replicas {replicas} is not the launcher's {world}")),
            None => Ok(ranks),
        }
    }

    pub fn launch_options(&self, ranks: usize, timeout: Option<Duration>) -> Result<LaunchOptions, String> {
        let (transport, replicas) = (self.transport()?, self.replicas());
        let mut options = LaunchOptions::new(ranks * replicas);
        if let Some(threads) = self.threads {
            options = options.threads(threads);
        }
        if let Some(timeout) = timeout {
            options = options.timeout(timeout);
        }
        options.check().map_err(|error| format!("--ranks {ranks} with --replicas {replicas}: {error}"))?;
        let options = options.transport(transport);
        let flag = match self.device {
            Some(DeviceKind::Cuda) => "--device cuda".into(),
            _ => format!("--transport {transport}"),
        };
        options.check().map_err(|error| format!("{flag}: {error}"))?;
        Ok(options)
    }

    /// `schedule` is what [`schedule`](Self::schedule) gave.
    pub fn choices(&self, schedule: Option<ScheduleKind>, model: &LanguageModel) -> Choices {
        let all = self.recompute.then(|| (0..model.layer_count()).collect());
        let mut choices = Choices::default();
        choices.schedule = schedule.or(Some(ScheduleKind::Auto));
        choices.partition = self.partition.clone().or(Some(Partition::Auto));
        (choices.chunks, choices.max_held, choices.replicas) = (self.chunks, self.max_held, self.replicas());
        choices.memory = self.memory.clone().unwrap_or_default().0;
        choices.offload = self.offload.as_ref().and_then(|given| given.0.first().copied());
        choices.host_memory = self.host_memory;
        choices.speeds = self.speeds.clone().unwrap_or_default().0;
        choices.max_slice = self.max_slice.unwrap_or_default();
        choices.microbatches = self.microbatches.clone().unwrap_or(Microbatches::Auto);
        choices.recompute_layers = all.or(self.recompute_layers.clone().map(|layers| layers.0));
        let by_default = if self.transport() == Ok(Transport::Nccl) { DType::BF16 } else { DType::F32 };
        choices.dtype = self.dtype.map_or(by_default, DType::from);
        (choices.force_composed, choices.share_optimizer) = (self.composed, !self.whole_optimizer);
        choices
    }

    /// The rows in a step, given `--batch-size`.
    pub fn batch_size(&self, given: Option<usize>) -> Result<usize, String> {
        let Some(microbatches @ Microbatches::Sizes(sizes)) = &self.microbatches else {
            return Ok(given.unwrap_or(16));
        };
        let total = sizes.iter().fold(0usize, |total, &size| total.saturating_add(size));
        let rows = given.unwrap_or(total.saturating_mul(self.replicas()).min(1 << 20));
        match rows.div_ceil(self.replicas()) {
            share if share == total => Ok(rows),
            share => Err(format!(
                "--microbatches {microbatches} adds up to {total} rows, but --batch-size {rows} gives a replica {share}"
            )),
        }
    }
}

/// The ranks of a schedule file.
pub fn ranks_of_file(schedule: Option<&ScheduleKind>) -> Option<usize> {
    if let Some(ScheduleKind::Custom(file)) = schedule { Some(file.placement().ranks()) } else { None }
}

pub fn check_length(length: Option<usize>, model: &LanguageModel) -> Result<(), String> {
    match length.filter(|&length| length > model.context()) {
        Some(length) => Err(format!("--seq-len {length} is more than the model's context of {}", model.context())),
        None => Ok(()),
    }
}

/// Puts an error after the flag that it is about.
pub fn blame<E: Display>(flag: &str) -> impl Fn(E) -> String {
    move |error| format!("--{flag}: {error}")
}

/// The error, after the flag that it is about.
pub fn blame_setting(error: girandole_schedules::Error) -> String {
    format!("--{}: {error}", error.setting().unwrap_or("schedule"))
}

pub fn count(range: RangeInclusive<u64>) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(range)
}

pub fn number(range: RangeInclusive<f64>) -> impl Fn(&str) -> Result<f64, String> + Clone {
    move |text| match text.parse() {
        Ok(number) if range.contains(&number) => Ok(number),
        _ if *range.end() == f64::MAX => Err(format!("expected a number of {} or more", range.start())),
        _ => Err(format!("expected a number from {} to {}", range.start(), range.end())),
    }
}

pub fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number: &f64| number.is_finite() && *number > 0.0).ok_or("expected a number above 0")
}

pub fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|share| (0.0..1.0).contains(share)).ok_or("expected a number of 0 or more, below 1")
}

fn list<T>(text: &str, value: fn(&str) -> Result<T, &'static str>) -> Result<List<T>, &'static str> {
    text.split(',').map(|part| value(part.trim())).collect::<Result<_, _>>().map(List)
}

/// `auto` is an empty list.
fn offload(text: &str) -> Result<List<Offload>, girandole_schedules::Error> {
    (text != "auto").then(|| text.parse()).into_iter().collect::<Result<_, _>>().map(List)
}

fn bytes(text: &str) -> Result<u64, &'static str> {
    let bytes = text.parse::<ByteSize>().ok().map(|size| size.0).filter(|&bytes| bytes > 0);
    bytes.ok_or("expected an amount above 0, such as 70GiB, 1.5GB or 512MiB")
}

fn layers(text: &str) -> Result<Layers, &'static str> {
    let run = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let (first, last): (usize, usize) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        (first <= last && last < MOST_LAYERS).then_some(first..=last)
    };
    let runs = if text == "none" { Some(Vec::new()) } else { text.split(',').map(run).collect::<Option<Vec<_>>>() };
    let runs = runs.ok_or("expected none, or layers and rising ranges of them, such as 1-4,9")?;
    Ok(Layers((0..MOST_LAYERS).filter(|layer| runs.iter().any(|run| run.contains(layer))).collect()))
}
