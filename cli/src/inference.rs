//! A pipeline that trains nothing, for `eval` and `generate`.

use std::error::Error;
use std::io::Write;
use std::time::Duration;

use girandole_comm::{Communicator, LaunchOptions, Transport};
use girandole_models::LanguageModel;
use girandole_runtime::{self as runtime, Checkpoint, Choices, Model, Pipeline};
use girandole_schedules::{Partition, ScheduleKind};

use crate::flags::{DeviceKind, LayoutFlags, Precision, agreed_dtype, blame_setting, count, number};
use crate::model_flags::Overrides;
use crate::saved::WeightsFlags;

pub type Failure = Box<dyn Error + Send + Sync>;

#[derive(clap::Args)]
#[command(next_help_heading = "Pipeline")]
pub struct PipelineFlags {
    /// The pipeline's depth [default: 1, or what a launcher says]
    #[arg(long, value_name = "N", value_parser = count(1..=1 << 12))]
    ranks: Option<usize>,
    /// Layers per stage. The embedding is a layer, and so is the head [default: uniform]
    #[arg(long, value_name = "uniform|3,5,2")]
    partition: Option<Partition>,
    /// Of the weights and the computation [default: bf16 on GPUs that have it, otherwise f32]
    #[arg(long)]
    dtype: Option<Precision>,
    /// cuda implies nccl [default: cpu]
    #[arg(long)]
    device: Option<DeviceKind>,
    /// tcp and nccl start a process per rank, unless a launcher did [default: threads, or nccl on cuda]
    #[arg(long, value_name = "threads|tcp|nccl")]
    transport: Option<Transport>,
    /// Compute threads per rank [default: the cores, shared out]
    #[arg(long, value_name = "N", value_parser = count(1..=1024))]
    threads: Option<usize>,
    /// Run the layers as candle operations, in place of Girandole's kernels
    #[arg(long)]
    composed: bool,
    /// The deadline of every wait
    #[arg(long, value_name = "SECONDS", value_parser = number(0.001..=1e6))]
    timeout: Option<f64>,
}

pub struct Inference {
    pub launch: LaunchOptions,
    pub model: LanguageModel,
    pub checkpoint: Option<Checkpoint>,
    /// Whether other processes run this command too.
    pub has_processes: bool,
    /// Whether this process prints.
    pub is_first: bool,
    choices: Choices,
    dtype: Option<Precision>,
}

impl Inference {
    /// Call it while the process has one thread.
    pub fn prepare(weights: &WeightsFlags, flags: &PipelineFlags) -> Result<Self, String> {
        crate::train::show_events();
        let PipelineFlags { ranks, dtype, device, transport, threads, composed, .. } = *flags;
        let partition = flags.partition.clone().or(Some(Partition::Uniform));
        if partition == Some(Partition::Auto) {
            return Err("--partition auto is for training: give uniform, or the layers of each stage".into());
        }
        let layout =
            LayoutFlags { ranks, partition, dtype, device, transport, threads, composed, ..Default::default() };
        let rank = LaunchOptions::launcher_rank().map_err(|error| error.to_string())?;
        let ranks = layout.depth(LaunchOptions::launcher_world_size().map_err(|error| error.to_string())?, 1)?;
        let launch = layout.launch_options(ranks, flags.timeout.map(Duration::from_secs_f64))?;
        launch.set_variables().map_err(|error| error.to_string())?;

        let (model, checkpoint) = weights.open(Some(&launch))?;
        let of_run = checkpoint.as_ref().and_then(|checkpoint| checkpoint.note(Overrides::BALANCE_LOSS)?.parse().ok());
        let model = Overrides { dropout: None, balance_loss: of_run }.apply(model)?;
        let (choices, model) = (layout.choices(Some(ScheduleKind::OneFOneB), &model), model.frozen());
        choices.planner(&model, ranks).check().map_err(blame_setting)?;
        let has_processes = layout.transport()? != Transport::Threads || (rank.is_some() && ranks > 1);
        let is_first = rank.map_or(!has_processes, |rank| rank == 0);
        Ok(Self { launch, model, checkpoint, has_processes, is_first, choices, dtype })
    }

    /// With these weights, or else with the model's own. The inner error is a refusal.
    pub fn build<'m>(
        &self,
        model: &'m dyn Model,
        weights: Option<&'m Checkpoint>,
        comm: Communicator,
    ) -> Result<Result<Pipeline<'m>, String>, Failure> {
        let (mut choices, seed) = (self.choices.clone(), self.checkpoint.as_ref().map_or(0, Checkpoint::seed));
        choices.dtype = agreed_dtype(self.dtype, &comm)?;
        match Pipeline::builder(model, comm).choices(choices).seed(seed).resume(weights).build() {
            Err(foreign @ runtime::Error::Foreign { .. }) => Ok(Err(format!("--model: {foreign}"))),
            Err(runtime::Error::TooLarge { reason, .. }) => Ok(Err(reason)),
            built => Ok(Ok(built?)),
        }
    }

    /// Runs `work` on each rank, and returns what it gives in this process. An error comes with its exit code.
    pub fn run(&self, work: impl Fn(&mut Pipeline) -> Result<String, Failure> + Sync) -> Result<String, (String, u8)> {
        self.run_ranks(|comm| {
            self.build(&self.model, self.checkpoint.as_ref(), comm)?
                .map_or_else(|refusal| Ok(Err(refusal)), |mut built| work(&mut built).map(Ok))
        })
    }

    /// The same for work that builds its own pipelines.
    pub fn run_ranks(
        &self,
        of_rank: impl Fn(Communicator) -> Result<Result<String, String>, Failure> + Sync,
    ) -> Result<String, (String, u8)> {
        let ranks = girandole_comm::launch(&self.launch, of_rank);
        let ranks = ranks.map_err(|error| (error.to_string(), if error.is_usage() { 2 } else { 1 }))?;
        ranks.into_iter().collect::<Result<String, _>>().map_err(|refusal| (refusal, 2))
    }

    /// Prints a line on standard error, once for the job.
    pub fn say(&self, line: impl std::fmt::Display) {
        if self.is_first {
            let _ = writeln!(std::io::stderr(), "{}", runtime::printable(&line.to_string()));
        }
    }
}
