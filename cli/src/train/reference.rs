//! The reference of a run on preference pairs. It has the pairs that the run will reach, and its checkpoints keep them.

use std::time::Instant;

use girandole_models::{Dataset, Reference, TokenBatch};
use girandole_runtime::Pipeline;

use super::console::Console;
use super::flags::Flags;
use super::job::Job;
use super::outputs;
use super::run_folder::Places;
use super::trainer::{Result, TRIED_BATCHES};
use crate::data_progress::Display;
use crate::pairs;

/// Refuses flags and held-out data that do not go with this kind of data.
pub fn check(flags: &Flags, data: &Dataset, held_out: Option<&Dataset>) -> std::result::Result<(), String> {
    if held_out.is_some_and(|held_out| held_out.has_pairs() != data.has_pairs()) {
        return Err("of --data and --eval-data, only one has preference pairs, so their losses are not alike".into());
    }
    if !data.has_pairs() {
        return flags.beta.map_or(Ok(()), |_| Err(pairs::NEEDLESS_BETA.into()));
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

/// What an earlier start has found, and whether the job needs more.
pub fn open(job: &Job) -> std::result::Result<(Reference, bool), String> {
    let mut reference = pairs::saved_reference(&job.settings.model, job.checkpoint.as_ref())?;
    let draft = job.places.reference().filter(|_| job.flags().resume);
    draft.and_then(|path| std::fs::read_to_string(path).ok()).inspect(|note| reference.add_note(note));
    pairs::lacks_any(&reference, batches(job).0, "resume").map(|lacks_pairs| (reference, lacks_pairs))
}

/// Adds what it lacks, from a pipeline that has the starting weights, and saves it as often as a checkpoint. Returns false
/// if a signal cut that short.
pub fn complete(
    reference: &mut Reference,
    (job, places): (&Job, &Places),
    pipeline: &mut Pipeline,
    console: &Console,
) -> Result<bool> {
    let ((all, count), is_first, mut saved) = (batches(job), pipeline.comm().rank() == 0, Instant::now());
    let (display, draft) = (Display::new("data", is_first), places.reference().filter(|_| is_first));
    for (done, batch) in (1..).zip(all) {
        console.doing(format_args!("computing the reference, at batch {done} of {count}"));
        let batch = batch?;
        let stops = !reference.has(&batch) && pipeline.stop_requested()?;
        if !stops {
            reference.measure(pipeline, &batch)?;
        }
        let is_due = saved.elapsed().as_secs_f64() / 60.0 >= job.flags().checkpoint_minutes;
        if let Some(path) = draft.as_ref().filter(|_| stops || is_due || done == count) {
            if let Err(error) = outputs::replace(path, reference.note().1.as_bytes()) {
                console.say(format_args!("warning: the reference is not saved: {error}"));
            }
            saved = Instant::now();
        }
        if stops {
            let how = draft.map(|_| format!(". To go on, {}", places.how_to_resume())).unwrap_or_default();
            console.say(format_args!("stopped with the reference of {} pairs{how}", reference.pair_count()));
            return Ok(false);
        }
        display.show_task("computing the reference of", done, Some(count));
    }
    Ok(true)
}
