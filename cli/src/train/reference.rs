//! The reference of a run on preference pairs. It has the pairs that the run will reach, and its checkpoints keep them.

use girandole_models::{Dataset, Reference, TokenBatch};
use girandole_runtime::Pipeline;

use super::console::Console;
use super::flags::Flags;
use super::job::Job;
use super::trainer::{Result, TRIED_BATCHES};
use crate::data_progress::Display;

/// Refuses flags and held-out data that do not go with this kind of data.
pub fn check(flags: &Flags, data: &Dataset, held_out: Option<&Dataset>) -> std::result::Result<(), String> {
    if held_out.is_some_and(|held_out| held_out.has_pairs() != data.has_pairs()) {
        return Err("of --data and --eval-data, only one has preference pairs, so their losses are not alike".into());
    }
    if !data.has_pairs() {
        return flags
            .beta
            .map_or(Ok(()), |_| Err("--beta is for rows with chosen and rejected, and --data has none".into()));
    }
    let unused = [
        ("dropout", flags.overrides.dropout),
        ("lora-dropout", flags.adapter.lora_dropout),
        ("balance-loss", flags.overrides.balance_loss),
    ];
    let given = unused.into_iter().find(|(_, value)| value.is_some_and(|value| value > 0.0));
    given.map_or(Ok(()), |(flag, _)| Err(format!("--{flag} is off for preference pairs: leave it out")))
}

/// Those that this start may train on or evaluate, each as it will, and how many they are. One epoch and a part has all.
fn batches(job: &Job) -> (impl Iterator<Item = girandole_models::Result<TokenBatch>>, u64) {
    let (mut cursor, size) = (job.cursor.clone(), job.settings.batch_size);
    let per_epoch = job.data.rows().div_ceil(size) as u64;
    let most = if cursor.row() == 0 { per_epoch } else { 2 * per_epoch };
    let steps = job.steps.saturating_sub(job.first_step()).saturating_add(TRIED_BATCHES as u64).min(most);
    let training = (0..steps).map(move |_| job.data.next_batch(&mut cursor, size));
    let held_out = job.held_out.iter().flat_map(move |data| data.batches(size));
    let count = steps + job.held_out.as_ref().map_or(1, |data| data.rows().div_ceil(size) as u64);
    (training.chain(held_out).chain(job.held_out.is_none().then(|| Ok(job.typical.clone()))), count)
}

/// Whether it has all that the job needs.
pub fn is_complete(reference: &Reference, job: &Job) -> bool {
    batches(job).0.all(|batch| batch.is_ok_and(|batch| reference.has(&batch)))
}

/// Adds what it lacks, from a pipeline that has the starting weights. Returns false if a signal cut that short.
pub fn complete(reference: &mut Reference, job: &Job, pipeline: &mut Pipeline, console: &Console) -> Result<bool> {
    let ((all, count), display) = (batches(job), Display::new("data", pipeline.comm().rank() == 0));
    for (done, batch) in (1..).zip(all) {
        console.doing(format_args!("computing the reference, at batch {done} of {count}"));
        let batch = batch?;
        if !reference.has(&batch) && pipeline.stop_requested()? {
            return Ok(false);
        }
        reference.measure(pipeline, &batch)?;
        display.show_task("computing the reference of", done, Some(count));
    }
    Ok(true)
}
