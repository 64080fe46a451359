//! Reads and checks every flag and file, so that bad input is refused before any rank starts.

use std::fmt::Display;
use std::time::Duration;

use girandole::models::{Cursor, Dataset, LanguageModel};
use girandole::schedules::{self, Cost, Planner, Profile};
use girandole::{Checkpoint, LaunchOptions, Microbatches, Model, ScheduleKind, Transport};

use crate::flags::{DeviceKind, Flags};
use crate::outputs;

const SMALL_GPT: &str = r#"{
    "model_type": "gpt2", "vocab_size": 256, "n_positions": 64, "n_embd": 128, "n_layer": 4, "n_head": 4,
    "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0, "bos_token_id": 10, "eos_token_id": 10
}"#;

/// The name of the checkpoint's note that holds the position in the data.
pub const POSITION: &str = "data_position";

pub struct Job {
    pub flags: Flags,
    pub launch: LaunchOptions,
    pub model: LanguageModel,
    pub schedule: ScheduleKind,
    pub microbatches: Microbatches,
    pub batch_size: usize,
    pub lr: f64,
    pub data: Dataset,
    pub held_out: Option<Dataset>,
    pub checkpoint: Option<Checkpoint>,
    pub cursor: Cursor,
    pub prompt: Vec<u32>,
}

fn blame<E: Display>(flag: &str) -> impl Fn(E) -> String {
    move |error| format!("--{flag}: {error}")
}

fn blame_setting(error: schedules::Error) -> String {
    blame(error.setting().unwrap_or("schedule"))(&error)
}

impl Job {
    pub fn prepare(flags: Flags) -> Result<Self, String> {
        let schedule = ScheduleKind::from_name_or_file(&flags.schedule).map_err(blame("schedule"))?;
        let file = if let ScheduleKind::Custom(file) = &schedule { Some(file) } else { None };
        let launched = LaunchOptions::launcher_world_size().map_err(|error| error.to_string())?;
        let ranks = depth(&flags, launched, file.map(|file| file.placement().ranks()))?;
        let launch = launch_options(&flags, ranks)?;
        let microbatches = flags.microbatches.clone().unwrap_or(file.map_or(8, |file| file.microbatches()).into());
        let batch_size = batch_size(&flags, &microbatches)?;

        let model = flags.model.as_ref().map_or_else(|| LanguageModel::from_config(SMALL_GPT), LanguageModel::open);
        let mut model = model.map_err(blame("model"))?.force_composed(flags.composed);
        if let Some(probability) = flags.dropout {
            model = model.dropout(probability);
        }
        let lr = flags.lr.unwrap_or(if model.is_pretrained() { 1e-4 } else { 1e-3 });
        if let Some(floor) = flags.min_lr.filter(|&floor| floor > lr) {
            return Err(format!("--min-lr {floor} is above --lr {lr}"));
        }
        let planner = Planner::new(schedule.clone(), ranks, model.layer_count());
        let planner = planner.chunks(flags.chunks).max_held(flags.max_held).partition(flags.partition.clone());
        let sizes = microbatches.split(batch_size.div_ceil(flags.replicas)).map_err(blame_setting)?;
        // A dry run with made-up costs meets every refusal that the real plan would.
        let costs = Profile::new(vec![Cost::new(1.0, 1.0, 1.0); model.layer_count()], 0.0);
        planner.layout(Some(&costs), &sizes).and_then(|layout| layout.plan(&sizes)).map_err(blame_setting)?;

        let (data, held_out) = data(&flags, &model)?;
        let checkpoint = checkpoint(&flags, &model, launched)?;
        let cursor = match &checkpoint {
            None => Cursor::new((!flags.no_shuffle).then_some(flags.seed)),
            Some(checkpoint) => {
                let foreign =
                    || format!("--checkpoint: {} is foreign: it has no {POSITION}", checkpoint.path().display());
                checkpoint.note(POSITION).ok_or_else(foreign)?.parse().map_err(blame("checkpoint"))?
            }
        };
        let other_data = |error| format!("--resume: {error}. Give the same --data, --seq-len and --eval-fraction");
        data.next_batch(&mut cursor.clone(), 1).map_err(other_data)?;
        let prompt = prompt(&flags, &model, &data)?;
        outputs::check(&flags, &model)?;
        Ok(Self {
            flags,
            launch,
            model,
            schedule,
            microbatches,
            batch_size,
            lr,
            data,
            held_out,
            checkpoint,
            cursor,
            prompt,
        })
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

fn batch_size(flags: &Flags, microbatches: &Microbatches) -> Result<usize, String> {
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

fn data(flags: &Flags, model: &LanguageModel) -> Result<(Dataset, Option<Dataset>), String> {
    if let Some(length) = flags.seq_len.filter(|&length| length > model.context()) {
        return Err(format!("--seq-len {length} is more than the model's context of {}", model.context()));
    }
    let in_processes =
        flags.device == Some(DeviceKind::Cuda) || flags.transport.is_some_and(|t| t != Transport::Threads);
    if let Some(path) = flags.data.as_ref().filter(|path| in_processes && path.exists() && !path.is_file()) {
        return Err(format!("--data {} must be a plain file, since each process reads it", path.display()));
    }
    let data = match &flags.data {
        Some(path) => Dataset::open(path, model, flags.seq_len).map_err(blame("data"))?,
        None => Dataset::from_text(include_str!("text.txt"), model, flags.seq_len)
            .map_err(|error| format!("--data is needed, since the bundled text does not fit this model: {error}"))?,
    };
    if flags.eval_fraction == 0.0 {
        let unused = |every| format!("--eval-every {every} needs an --eval-fraction above 0");
        return flags.eval_every.filter(|&every| every > 0).map_or(Ok((data, None)), |every| Err(unused(every)));
    }
    let (data, held_out) = data.hold_out(flags.eval_fraction).map_err(blame("eval-fraction"))?;
    Ok((data, Some(held_out)))
}

fn checkpoint(flags: &Flags, model: &LanguageModel, launched: Option<usize>) -> Result<Option<Checkpoint>, String> {
    let Some(folder) = &flags.checkpoint else { return Ok(None) };
    let Some(checkpoint) = Checkpoint::newest(folder).map_err(blame("checkpoint"))? else { return Ok(None) };
    if !flags.resume {
        let (folder, step) = (folder.display(), checkpoint.step());
        return Err(format!("--checkpoint {folder} holds step {step} of a run: add --resume, or give another folder"));
    }
    model.check_checkpoint(&checkpoint).map_err(blame("checkpoint"))?;
    let rank = LaunchOptions::launcher_rank().map_err(|error| error.to_string())?;
    checkpoint.verify_share(rank.unwrap_or(0), launched.unwrap_or(1)).map_err(blame("checkpoint"))?;
    Ok(Some(checkpoint))
}

fn prompt(flags: &Flags, model: &LanguageModel, data: &Dataset) -> Result<Vec<u32>, String> {
    let Some(text) = &flags.prompt else {
        let start =
            |batch: girandole::models::TokenBatch| Some(batch.tokens().next()?.iter().copied().take(8).collect());
        return Ok(data.batches(1).filter_map(start).find(|tokens: &Vec<u32>| !tokens.is_empty()).unwrap_or(vec![0]));
    };
    let tokens = model.tokenizer().encode(text).map_err(blame("prompt"))?;
    if tokens.is_empty() || tokens.iter().any(|&token| token as usize >= model.vocabulary()) {
        return Err(format!("--prompt {text:?} is empty, or has tokens beyond the model's vocabulary"));
    }
    Ok(tokens)
}
