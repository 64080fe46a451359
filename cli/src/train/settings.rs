//! Checks the flags and the model. It reads no data, so that a process which only starts workers stays small.

use std::fmt::Display;
use std::time::Duration;

use crate::flags::{blame_setting, check_length, ranks_of_file};
use girandole_comm::{LaunchOptions, Transport};
use girandole_models::LanguageModel;
use girandole_runtime::{Choices, LearningRate, Model};
use girandole_schedules::{Microbatches, ScheduleKind};

use super::flags::Flags;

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
    pub choices: Choices,
    pub batch_size: usize,
    pub lr: f64,
    /// In place of the one that the flags give.
    pub own_rate: Option<LearningRate>,
    ranks: usize,
}

pub fn blame<E: Display>(flag: &str) -> impl Fn(E) -> String {
    move |error| format!("--{flag}: {error}")
}

impl Settings {
    pub fn check(flags: Flags) -> Result<Self, String> {
        let schedule = flags.layout.schedule()?;
        let world = LaunchOptions::launcher_world_size().map_err(|error| error.to_string())?;
        let launched = LaunchOptions::launcher_rank().map_err(|error| error.to_string())?.zip(world);
        let ranks = flags.layout.depth(world, ranks_of_file(schedule.as_ref()).unwrap_or(2))?;
        let launch = flags.layout.launch_options(ranks, flags.timeout.map(Duration::from_secs_f64))?;
        let launch = launch.graceful_stop(flags.checkpoint.is_some());
        // Before anything starts a thread.
        launch.set_variables().map_err(|error| error.to_string())?;
        let batch_size = flags.layout.batch_size(flags.batch_size)?;

        let model = open_model(&flags)?;
        let lr = flags.lr.unwrap_or(match (model.is_pretrained(), model.adapter_parameter_count()) {
            (false, _) => 1e-3,
            (true, None) => 1e-4,
            (true, Some(_)) => 3e-4,
        });
        if let Some(floor) = flags.min_lr.filter(|&floor| floor > lr) {
            return Err(format!("--min-lr {floor} is above --lr {lr}"));
        }
        check_length(flags.seq_len, &model)?;
        let choices = flags.layout.choices(schedule, &model);
        let settings = Self { flags, launch, launched, model, choices, batch_size, lr, own_rate: None, ranks };
        if settings.starts_workers() || launched.is_some_and(|(_, world)| world > 1) {
            settings.flags.data.check_rereadable()?;
        }
        settings.dry_run(batch_size, &[])?;
        Ok(settings)
    }

    /// Whether this process only starts a worker for each rank, which runs `main` again.
    pub fn starts_workers(&self) -> bool {
        self.launched.is_none() && self.flags.layout.transport() != Ok(Transport::Threads)
    }

    /// Whether rank 0 runs in this process.
    pub fn is_first(&self) -> bool {
        self.launched.is_none_or(|(rank, _)| rank == 0)
    }

    pub fn learning_rate(&self) -> LearningRate {
        let rate = LearningRate::constant(self.lr).warm_up(self.flags.warmup_steps);
        self.own_rate.unwrap_or(self.flags.min_lr.map_or(rate, |floor| rate.cosine_to(floor, self.flags.steps)))
    }

    /// Meets every refusal that plans would, for each replica's share of batches of `typical` and of `other` rows.
    pub fn dry_run(&self, typical: usize, other: &[usize]) -> Result<(), String> {
        let (planner, replicas) = (self.choices.planner(self.ranks, self.model.layer_count()), self.choices.replicas);
        let sizes = |share: usize| match (&self.choices.microbatches, &self.choices.schedule) {
            (Microbatches::Auto, Some(ScheduleKind::Custom(file))) => Ok(vec![1; share.min(file.microbatches())]),
            (Microbatches::Auto, _) => Ok(vec![1; share.min(Microbatches::DEFAULT_COUNT)]),
            (microbatches, _) => microbatches.cover(share).map_err(blame_setting),
        };
        let typical_sizes = sizes(typical.div_ceil(replicas))?;
        planner.check().map_err(blame_setting)?;
        let shares = other.iter().chain([&typical]).flat_map(|rows| [rows / replicas, rows.div_ceil(replicas)]);
        for share in shares.filter(|&share| share > 0).collect::<std::collections::BTreeSet<_>>() {
            let checked = planner.check_batch(&typical_sizes, &sizes(share)?);
            checked.map_err(|error| format!("{} (for {share} rows)", blame_setting(error)))?;
        }
        Ok(())
    }
}

fn open_model(flags: &Flags) -> Result<LanguageModel, String> {
    let model = flags.model.as_ref().map_or_else(|| LanguageModel::from_config(SMALL_GPT), LanguageModel::open);
    let mut model = model.map_err(blame("model"))?.export_dtype(flags.export_dtype.into());
    if let Some(probability) = flags.dropout {
        model = model.dropout(probability);
    }
    let model = flags.adapter.apply(model)?;
    if flags.merge { model.merge_on_export().map_err(blame("merge")) } else { Ok(model) }
}
