//! What the trainer keeps in a checkpoint, and what it says when a run goes on with other settings.

use girandole_models::Cursor;
use girandole_runtime::Checkpoint;

use super::flags::Flags;
use super::job::Job;
use super::run_folder::Place;
use super::settings::Settings;
use crate::flags::blame;
use crate::model_flags::Overrides;
use crate::saved;

/// The names of notes.
const POSITION: &str = "data_position";
const RUN: &str = "run";
const RATE: &str = "rate";

/// The name that tells a run's exports from another's. Runs of version 0.1 have none.
pub fn run_of(checkpoint: &Checkpoint) -> Option<String> {
    checkpoint.note(RUN).map(String::from)
}

/// The checkpoint to go on from, if any.
pub fn find(flags: &Flags, place: &Place) -> Result<Option<Checkpoint>, String> {
    match saved::choose(place.flag, &place.path, flags.step)? {
        Some(found) if !flags.resume => {
            Err(format!("{place} holds step {} of a run: add --resume, or give another folder", found.step()))
        }
        found => Ok(found),
    }
}

/// Refuses a checkpoint that is damaged or another model's. Returns its position in the data.
pub fn check(settings: &Settings, checkpoint: &Checkpoint) -> Result<Cursor, String> {
    let flag = if settings.flags().checkpoint.is_some() { "checkpoint" } else { "output" };
    saved::check(&settings.model, &settings.flags().model, checkpoint)?;
    let foreign = || format!("--{flag}: {} is foreign: another program wrote it", checkpoint.path().display());
    let cursor = checkpoint.note(POSITION).ok_or_else(foreign)?.parse().map_err(blame(flag))?;
    let (rank, ranks) = settings.launched.unwrap_or((0, 1));
    settings.heartbeat.doing("verifying the checkpoint");
    checkpoint.verify_share(rank, ranks).map(|()| cursor).map_err(blame(flag))
}

/// What the checkpoint of a step holds beside the pipeline's state.
pub fn notes(job: &Job, step: u64, cursor: &Cursor) -> Vec<(&'static str, String)> {
    let own = [(POSITION, cursor.to_string()), (RATE, job.rate.schedule().at(step).to_string())];
    changeable(job).into_iter().chain(own).chain(job.run.clone().map(|run| (RUN, run))).collect()
}

/// The settings that a resumed run may change, by their flags.
fn changeable(job: &Job) -> Vec<(&'static str, String)> {
    let (flags, optional) = (job.flags(), |value: Option<f64>| value.map_or("none".into(), |value| value.to_string()));
    let beta = job.beta().map(|beta| (crate::pairs::BETA, beta.to_string()));
    let all = [
        ("--lr", job.rate.peak.to_string()),
        ("--min-lr", optional(flags.min_lr)),
        ("--warmup-steps", flags.warmup_steps.unwrap_or(0).to_string()),
        ("--beta2", flags.beta2.to_string()),
        ("--weight-decay", flags.weight_decay.to_string()),
        ("--clip", flags.clip.to_string()),
        ("--dropout", optional(flags.overrides.dropout)),
        (Overrides::BALANCE_LOSS, optional(flags.overrides.balance_loss)),
        ("--lora-dropout", optional(flags.adapter.lora_dropout)),
        ("--batch-size", job.settings.batch_size.to_string()),
    ];
    all.into_iter().chain(beta).collect()
}

/// Where the run goes on, and all that changes.
pub fn notices(job: &Job, checkpoint: &Checkpoint) -> Vec<String> {
    let (step, request) = (checkpoint.step(), &job.settings.request);
    let rest = if step < job.steps { "" } else { ", so --steps or --epochs leaves nothing to train" };
    let mut notices = vec![format!("resuming after step {step}{rest}")];

    let of_checkpoint = changeable(job).into_iter().filter_map(|(flag, now)| {
        let then = checkpoint.note(flag).filter(|&then| then != now)?;
        Some((flag.to_string(), [then.into(), now]))
    });
    let of_settings = request.earlier.iter().flat_map(|earlier| request.lasting.changes_from(earlier));
    for (flag, [then, now]) in of_settings.chain(of_checkpoint).collect::<std::collections::BTreeMap<_, _>>() {
        let is_fixed = ["--seed", "--no-shuffle"].contains(&flag.as_str());
        let but = if is_fixed { ", but a resumed run keeps its seed and its order of rows" } else { "" };
        notices.push(format!("{flag} changes from {then} to {now}{but}"));
    }

    let (schedule, next) = (job.rate.schedule(), step + 1);
    match checkpoint.note(RATE).and_then(|rate| rate.parse::<f64>().ok()) {
        _ if step == 0 || step >= job.steps => {}
        Some(last) if last != schedule.at(step) => notices.push(format!(
            "the learning rate goes from {last:.2e} at step {step} to {:.2e} at step {next}",
            schedule.at(next)
        )),
        Some(_) => {}
        // Such a checkpoint does not tell where its decay was to end.
        None => notices.extend(checkpoint.note("--min-lr").and_then(|floor| floor.parse::<f64>().ok()).map(|floor| {
            format!("the learning rate was falling to {floor:.2e}, and is {:.2e} at step {next}", schedule.at(next))
        })),
    }
    notices
}
