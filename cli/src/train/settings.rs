//! Checks the flags and the model. It reads no data, so that a process which only starts workers stays small.

use std::time::Duration;

use girandole_comm::{LaunchOptions, Transport, visible_gpus};
use girandole_models::LanguageModel;
use girandole_runtime::Choices;
use girandole_schedules::{Microbatches, ScheduleKind};

use super::flags::Flags;
use super::heartbeat::Heartbeat;
use super::run_folder::Request;
use crate::data_flags::check_rereadable;
use crate::flags::{blame_setting, check_length, export_dtype};

pub struct Settings {
    pub request: Request,
    pub launch: LaunchOptions,
    /// This process's rank and the number of ranks, if a launcher started it.
    pub launched: Option<(usize, usize)>,
    pub model: LanguageModel,
    pub choices: Choices,
    pub batch_size: usize,
    /// The depth, or all ranks if the planner is to choose the replicas.
    pub ranks: usize,
    pub heartbeat: Heartbeat,
}

impl Settings {
    pub fn check(mut request: Request) -> Result<Self, String> {
        let flags = &request.flags;
        check_needs(flags)?;
        let schedule = flags.layout.schedule()?;
        let world = LaunchOptions::launcher_world_size().map_err(|error| error.to_string())?;
        let launched = LaunchOptions::launcher_rank().map_err(|error| error.to_string())?.zip(world);
        let takes_all =
            flags.layout.transport()? == Transport::Nccl && flags.layout.leaves_depth_open(schedule.as_ref());
        let by_default = match flags.layout.implied_ranks(schedule.as_ref()) {
            None if takes_all && world.is_none() => (visible_gpus() / flags.layout.replicas()).max(1),
            implied => implied.unwrap_or(2),
        };
        let ranks = flags.layout.depth(world, by_default)?;
        flags.layout.check_lists(ranks)?;
        let launch = flags.layout.launch_options(ranks, flags.timeout.map(Duration::from_secs_f64))?;
        let launch = launch.graceful_stop(flags.keeps_checkpoints());
        // Before anything starts a thread.
        launch.set_variables().map_err(|error| error.to_string())?;
        let heartbeat = Heartbeat::start(launched.is_none_or(|(rank, _)| rank == 0), "opening the model");
        let batch_size = flags.layout.batch_size(flags.batch_size)?;

        request.flags.model.fetch_together(&launch)?;
        let (flags, model) = (&request.flags, adapted_model(&request.flags)?);
        // So that the run goes on with the same commit, whatever becomes of its branch.
        model.commit().into_iter().for_each(|commit| request.lasting.set("revision", commit));
        check_length(flags.data.seq_len, &model)?;
        let mut choices = flags.layout.choices(schedule, &model);
        choices.choose_replicas = takes_all && flags.layout.replicas.is_none() && ranks > 1;
        let settings = Self { request, launch, launched, model, choices, batch_size, ranks, heartbeat };
        if settings.starts_workers() || launched.is_some_and(|(_, world)| world > 1) {
            let flags = settings.flags();
            check_rereadable("data", &flags.data.paths)?;
            check_rereadable("eval-data", &flags.eval_data)?;
            check_rereadable("chat-template", flags.model.chat_template.as_slice())?;
            check_rereadable("config", flags.config.as_slice())?;
        }
        settings.dry_run(batch_size, &[])?;
        Ok(settings)
    }

    pub fn flags(&self) -> &Flags {
        &self.request.flags
    }

    /// Whether this process only starts a worker for each rank, which runs `main` again.
    pub fn starts_workers(&self) -> bool {
        self.launched.is_none() && self.flags().layout.transport() != Ok(Transport::Threads)
    }

    /// Whether rank 0 runs in this process.
    pub fn is_first(&self) -> bool {
        self.launched.is_none_or(|(rank, _)| rank == 0)
    }

    /// Meets every refusal that plans would, for each replica's share of batches of `typical` and of `other` rows.
    pub fn dry_run(&self, typical: usize, other: &[usize]) -> Result<(), String> {
        let depth = if self.choices.choose_replicas { 1 } else { self.ranks };
        let (planner, replicas) = (self.choices.planner(&self.model, depth), self.choices.replicas);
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

/// Refuses flags that would do nothing without another.
fn check_needs(flags: &Flags) -> Result<(), String> {
    let has_folder = flags.output.is_some() || flags.needs_folder();
    match flags {
        _ if flags.model.name.is_some() && flags.data.paths.is_empty() => {
            Err("--model needs --data, the files to train it on".into())
        }
        Flags { checkpoint_every: Some(_), .. } if !flags.keeps_checkpoints() => {
            Err("--checkpoint-every needs --output or --checkpoint".into())
        }
        Flags { merge: true, export: None, .. } if !has_folder => Err("--merge needs --output or --export".into()),
        _ => Ok(()),
    }
}

fn adapted_model(flags: &Flags) -> Result<LanguageModel, String> {
    let mut model = flags.model.open(|model| flags.adapter.apply(flags.overrides.apply(model)?))?;
    model.check_trainable().map_err(|error| error.to_string())?;
    if flags.merge {
        model = model.merge_on_export().map_err(|_| "--merge needs --lora-rank or --adapter")?;
    }
    let dtype = export_dtype(flags.export_dtype, &model);
    Ok(model.export_dtype(dtype))
}
