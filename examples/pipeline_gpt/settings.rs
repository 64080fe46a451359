//! Checks the flags and the model. It reads no data, so that a process which only starts workers stays small.

use std::fmt::Display;
use std::time::Duration;

use girandole::models::LanguageModel;
use girandole::schedules::{self, Cost, Planner, Profile};
use girandole::{LaunchOptions, LearningRate, Microbatches, Model, ScheduleKind, Transport};

use crate::flags::{DeviceKind, Flags};

const SMALL_GPT: &str = r#"{
    "model_type": "gpt2", "vocab_size": 256, "n_positions": 64, "n_embd": 128, "n_layer": 4, "n_head": 4,
    "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0, "bos_token_id": 10, "eos_token_id": 10
}"#;

pub struct Settings {
    pub flags: Flags,
    pub launch: LaunchOptions,
    /// This process's rank and the number of ranks, if a launcher started it.
    pub launched: Option<(usize, usize)>,
    pub model: LanguageModel,
    pub schedule: ScheduleKind,
    pub batch_size: usize,
    pub lr: f64,
    planner: Planner,
}

pub fn blame<E: Display>(flag: &str) -> impl Fn(E) -> String {
    move |error| format!("--{flag}: {error}")
}

fn blame_setting(error: schedules::Error) -> String {
    blame(error.setting().unwrap_or("schedule"))(&error)
}

impl Settings {
    pub fn check(flags: Flags) -> Result<Self, String> {
        let schedule = ScheduleKind::from_name_or_file(&flags.schedule).map_err(blame("schedule"))?;
        let file = if let ScheduleKind::Custom(file) = &schedule { Some(file) } else { None };
        let world = LaunchOptions::launcher_world_size().map_err(|error| error.to_string())?;
        let launched = LaunchOptions::launcher_rank().map_err(|error| error.to_string())?.zip(world);
        let ranks = depth(&flags, world, file.map(|file| file.placement().ranks()))?;
        let launch = launch_options(&flags, ranks)?;
        // Before anything starts a thread.
        launch.set_variables().map_err(|error| error.to_string())?;
        let batch_size = batch_size(&flags)?;

        let model = flags.model.as_ref().map_or_else(|| LanguageModel::from_config(SMALL_GPT), LanguageModel::open);
        let mut model = model.map_err(blame("model"))?;
        if let Some(probability) = flags.dropout {
            model = model.dropout(probability);
        }
        let lr = flags.lr.unwrap_or(if model.is_pretrained() { 1e-4 } else { 1e-3 });
        if let Some(floor) = flags.min_lr.filter(|&floor| floor > lr) {
            return Err(format!("--min-lr {floor} is above --lr {lr}"));
        }
        let planner = Planner::new(schedule.clone(), ranks, model.layer_count());
        let planner = planner.chunks(flags.chunks).max_held(flags.max_held).partition(flags.partition.clone());
        if let Some(length) = flags.seq_len.filter(|&length| length > model.context()) {
            return Err(format!("--seq-len {length} is more than the model's context of {}", model.context()));
        }
        let settings = Self { flags, launch, launched, model, schedule, batch_size, lr, planner };
        let in_processes = settings.starts_workers() || launched.is_some_and(|(_, world)| world > 1);
        if let Some(path) = settings.flags.data.as_ref().filter(|path| in_processes && path.exists() && !path.is_file())
        {
            return Err(format!("--data {} must be a plain file, since each process reads it", path.display()));
        }
        settings.dry_run(batch_size, &[])?;
        Ok(settings)
    }

    /// Whether this process only starts a worker for each rank, which runs `main` again.
    pub fn starts_workers(&self) -> bool {
        let Flags { device, transport, .. } = self.flags;
        self.launched.is_none()
            && (device == Some(DeviceKind::Cuda) || transport.is_some_and(|t| t != Transport::Threads))
    }

    /// Whether rank 0 runs in this process.
    pub fn is_first(&self) -> bool {
        self.launched.is_none_or(|(rank, _)| rank == 0)
    }

    pub fn learning_rate(&self) -> LearningRate {
        let rate = LearningRate::constant(self.lr).warm_up(self.flags.warmup_steps);
        self.flags.min_lr.map_or(rate, |floor| rate.cosine_to(floor, self.flags.steps))
    }

    /// Plans each replica's share of batches of `typical` and of `other` rows. With made-up costs, it meets every
    /// refusal that the real plans would.
    pub fn dry_run(&self, typical: usize, other: &[usize]) -> Result<(), String> {
        let replicas = self.flags.replicas;
        let sizes = |share: usize| match (&self.flags.microbatches, &self.schedule) {
            (Microbatches::Auto, ScheduleKind::Custom(file)) => Ok(vec![1; share.min(file.microbatches())]),
            (Microbatches::Auto, _) => Ok(vec![1; share.min(Microbatches::DEFAULT_COUNT)]),
            (microbatches, _) => microbatches.cover(share).map_err(blame_setting),
        };
        let costs = Profile::new(vec![Cost::new(1.0, 1.0, 1.0); self.model.layer_count()], 0.0);
        let layout = self.planner.layout(Some(&costs), &sizes(typical.div_ceil(replicas))?).map_err(blame_setting)?;
        let shares = other.iter().chain([&typical]).flat_map(|rows| [rows / replicas, rows.div_ceil(replicas)]);
        for share in shares.filter(|&share| share > 0).collect::<std::collections::BTreeSet<_>>() {
            layout.plan(&sizes(share)?).map_err(|error| format!("{} (for {share} rows)", blame_setting(error)))?;
        }
        Ok(())
    }
}

fn depth(flags: &Flags, launched: Option<usize>, of_file: Option<usize>) -> Result<usize, String> {
    let ranks = flags.ranks.or(launched.map(|world| (world / flags.replicas).max(1))).or(of_file).unwrap_or(2);
    match launched.filter(|&world| world != ranks * flags.replicas) {
        Some(world) => {
            Err(format!("--ranks {ranks} times --replicas {} is not the launcher's {world}", flags.replicas))
        }
        None => Ok(ranks),
    }
}

fn launch_options(flags: &Flags, ranks: usize) -> Result<LaunchOptions, String> {
    let transport = match (flags.device, flags.transport) {
        (Some(DeviceKind::Cuda), None) => Transport::Nccl,
        (Some(device), Some(transport)) if (device == DeviceKind::Cuda) != (transport == Transport::Nccl) => {
            return Err(format!(
                "--transport {transport} does not go with this --device: cuda needs nccl, and nccl cuda"
            ));
        }
        (_, transport) => transport.unwrap_or_default(),
    };
    let mut options = LaunchOptions::new(ranks * flags.replicas).graceful_stop(flags.checkpoint.is_some());
    if let Some(threads) = flags.threads {
        options = options.threads(threads);
    }
    if let Some(seconds) = flags.timeout {
        options = options.timeout(Duration::from_secs_f64(seconds));
    }
    options.check().map_err(|error| format!("--ranks {ranks} with --replicas {}: {error}", flags.replicas))?;
    let options = options.transport(transport);
    let flag = if flags.device == Some(DeviceKind::Cuda) {
        "--device cuda".into()
    } else {
        format!("--transport {transport}")
    };
    options.check().map_err(|error| format!("{flag}: {error}"))?;
    Ok(options)
}

fn batch_size(flags: &Flags) -> Result<usize, String> {
    let microbatches = &flags.microbatches;
    let Microbatches::Sizes(sizes) = microbatches else { return Ok(flags.batch_size.unwrap_or(16)) };
    let total = sizes.iter().fold(0usize, |total, &size| total.saturating_add(size));
    let rows = flags.batch_size.unwrap_or(total.saturating_mul(flags.replicas).min(1 << 20));
    match rows.div_ceil(flags.replicas) {
        share if share == total => Ok(rows),
        share => Err(format!(
            "--microbatches {microbatches} adds up to {total} rows, but --batch-size {rows} gives a replica {share}"
        )),
    }
}
