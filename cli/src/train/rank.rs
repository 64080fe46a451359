//! What each rank runs: it joins the others, builds its stages, trains, and writes the results.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use girandole_comm::Communicator;
use girandole_models::{Dataset, Pairwise, Reference};
use girandole_runtime::{AdamW, Checkpoint, Choices, Error, FolderLock, Model, Pipeline};

use super::console::Console;
use super::defaults::Defaults;
use super::flags::Flags;
use super::job::Job;
use super::run_folder::Places;
use super::trainer::{End, Result, Trainer};
use super::{outputs, preamble, reference, trace};
use crate::advice;
use crate::flags::{Precision, agreed_dtype};

/// How a rank's run ended, if the job did not fail.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Complete,
    /// An output could not be written, which stopped nothing else.
    OutputMissing,
    /// The job does not fit, or its checkpoint is of another base model, and rank 0 has said so.
    Refused,
}

pub fn train(job: &Job, comm: Communicator) -> Result<Ending> {
    let is_first = comm.rank() == 0;
    let console = Console::new(is_first, job.first_step()..job.steps, &job.settings.heartbeat);
    console.doing("building the pipeline");
    agree(job, &comm)?;
    let (places, mut choices) = (places(job, &comm)?, job.settings.choices.clone());
    let fixed = (job.defaults == Defaults::Version01).then_some(Precision::F32);
    choices.dtype = agreed_dtype(job.flags().layout.dtype.or(fixed), &comm)?;
    let pairwise = job.beta().map(|beta| Pairwise::dpo(&job.settings.model, beta));
    let model = pairwise.as_ref().map_or(&job.settings.model as &dyn Model, |pairwise| pairwise);
    let (mut refusal, mut reference) = (unshared(&places, &comm)?, job.reference.clone());
    // A resumed run that goes further than it was to, or has other held-out pairs, first loads its starting weights.
    let reloads_start = job.lacks_reference && job.checkpoint.is_some();
    if let Some(own) = reference.as_mut().filter(|_| reloads_start && refusal.is_none()) {
        match build(job, (model, None), &choices, comm.clone())? {
            Ok(mut start) => {
                if !reference::complete(own, (job, &places), &mut start, &console)? {
                    return Ok(Ending::Complete);
                }
            }
            Err(reason) => refusal = Some(reason),
        }
    }
    let built = match refusal {
        Some(refusal) => Err(refusal),
        None => build(job, (model, job.checkpoint.as_ref()), &choices, comm)?,
    };
    let pipeline = match built {
        Ok(pipeline) => pipeline,
        Err(refusal) => {
            console.refuse(format_args!("error: {refusal}"));
            return Ok(Ending::Refused);
        }
    };
    let remarks = preamble::training(job, choices.dtype);
    if is_first {
        console.say(preamble::size(job));
        console.say(pipeline.layout());
        pipeline.forecast().iter().for_each(|forecast| console.say(forecast));
        let more = [Some(preamble::results(job)), preamble::row(&job.data, job.settings.model.tokenizer())];
        remarks.iter().chain(more.iter().flatten()).chain(&job.notices).for_each(|line| console.say(line));
        let going_back = job.checkpoint.as_ref().filter(|_| job.first_step() < job.steps);
        if let Some(folder) = going_back.map(Checkpoint::set_later_aside).transpose()?.flatten() {
            console.say(format_args!("the later checkpoints are moved to {}", folder.display()));
        }
    }
    let mut trainer = Trainer::start(job, places, pipeline, console, reference);
    trainer.note_output(
        "output",
        if is_first { job.places.write_settings(&job.settings.request, &remarks) } else { Ok(()) },
    );
    if let Some(own) = trainer.reference.as_mut().filter(|_| job.lacks_reference && !reloads_start)
        && !reference::complete(own, (job, &trainer.places), &mut trainer.pipeline, &trainer.console)?
    {
        return Ok(Ending::Complete);
    }
    let end = trainer.take_steps()?;
    finish(trainer, end)
}

fn finish(mut trainer: Trainer, end: End) -> Result<Ending> {
    trainer.publish(true)?;
    let (step, is_first) = (trainer.pipeline.steps(), trainer.pipeline.comm().rank() == 0);
    let is_unsaved = trainer.places.checkpoints.is_some() && !trainer.is_saved();
    trainer.wrote_all &= !is_unsaved;
    let exported = match end {
        End::Finished => trainer.export()?,
        End::Stopped if is_unsaved => trainer.export()?,
        _ => None,
    };
    trainer.console.summary(&trainer.pipeline.idle_shares()?, trainer.pipeline.comm())?;
    if let Some(path) = &trainer.job.flags().trace {
        let timeline = trainer.pipeline.timeline()?;
        trainer.note_output("trace", if is_first { trace::write(path, &timeline) } else { Ok(()) });
    }
    exported.iter().for_each(|line| trainer.console.result(line));
    let best = trainer.places.checkpoints.as_ref().and_then(|place| Checkpoint::best_step(&place.path));
    if let Some(best) = best.filter(|&best| best != step && trainer.job.held_out.is_some()) {
        trainer.console.result(format_args!("best        step {best}, which --step best takes"));
    }
    match end {
        End::Finished => trainer.sample()?,
        End::Stopped if is_unsaved => {
            trainer.console.say(format_args!("stopped after step {step}, which is not saved"))
        }
        End::Stopped => {
            let how = trainer.places.how_to_resume();
            trainer.console.say(format_args!("stopped after step {step}, which is saved. To go on, {how}"));
        }
        End::Failed(reason) => {
            trainer.pipeline.comm().barrier()?;
            return Err(format!("{reason}, so step {step} is neither saved nor exported").into());
        }
    }
    Ok(if trainer.wrote_all { Ending::Complete } else { Ending::OutputMissing })
}

/// Each process has read its own flags and files. The pipeline compares the rest.
fn agree(job: &Job, comm: &Communicator) -> Result<()> {
    let (flags, batch_size, steps) = (job.flags(), job.settings.batch_size, job.steps);
    let describe = |data: &Dataset| format!("{} rows with the hash {:016x}", data.rows(), data.digest());
    comm.agree("data", &format!("{}, held out {:?}", describe(&job.data), job.held_out.as_ref().map(describe)))?;
    comm.agree("order of rows", &format!("batches of {batch_size} from {}", job.cursor))?;
    comm.agree("reference", &format!("{:?} pairs", job.reference.as_ref().map(Reference::pair_count)))?;
    let (Flags { eval_every, checkpoint_every, sample, .. }, seq_len) = (flags, flags.data.seq_len);
    let named = [&flags.output, &flags.checkpoint, &flags.export, &flags.trace].map(Option::is_some);
    let run = format!(
        "--steps {steps}, --eval-every {eval_every:?}, --checkpoint-every {checkpoint_every:?}, --sample {sample:?}, \
         --seq-len {seq_len:?}, --output, --checkpoint, --export and --trace {named:?}, --no-save {}, --merge {}, \
         --beta {:?}, prompt {:?}",
        flags.no_save,
        flags.merge,
        job.beta(),
        job.prompt
    );
    Ok(comm.agree("run", &run)?)
}

/// Rank 0 tells the others the name of a new folder.
fn places(job: &Job, comm: &Communicator) -> Result<Places> {
    if !job.flags().needs_folder() {
        return Ok(job.places.clone());
    }
    let own = job.places.run.as_ref().map(std::path::absolute).transpose()?.unwrap_or_default();
    let first = PathBuf::from(OsStr::from_bytes(&comm.all_gather_bytes(own.as_os_str().as_bytes())?[0]));
    Ok(Places::of(job.flags(), job.places.run.clone().or(Some(first))))
}

/// A refusal if some rank does not see the folder of checkpoints that rank 0 has locked.
fn unshared(places: &Places, comm: &Communicator) -> Result<Option<String>> {
    let Some(place) = &places.checkpoints else { return Ok(None) };
    // Listing a folder makes NFS forget that a name was not in it.
    place.path.ancestors().take(3).for_each(|folder| drop(outputs::entries(folder)));
    let sees = comm.all_gather_bytes(&[FolderLock::was_used(&place.path).into()])?;
    Ok(sees.iter().position(|sees| sees[..] != [1]).map(|rank| {
        format!("rank {rank} does not see {place}: it must be on a file system that all ranks share, or add --no-save")
    }))
}

/// The inner error is a refusal, which all ranks get.
fn build<'j>(
    job: &'j Job,
    (model, checkpoint): (&'j dyn Model, Option<&'j Checkpoint>),
    choices: &Choices,
    comm: Communicator,
) -> Result<std::result::Result<Pipeline<'j>, String>> {
    let (flags, settings) = (job.flags(), &job.settings);
    let (is_first, is_gpu) = (comm.rank() == 0, comm.device().is_cuda());
    let rows = if job.first_step() < job.steps { job.data.rows().min(settings.batch_size) } else { 0 };
    let longest = job.held_out.iter().chain([&job.data]).map(Dataset::longest_row).max().unwrap_or(0);
    let built = Pipeline::builder(model, comm)
        .choices(choices.clone())
        .fit_devices(rows > 0)
        .profile_with(&job.typical)
        .largest_batch(rows, longest)
        .optimizer(AdamW::new(job.rate.peak).betas(0.9, flags.beta2).weight_decay(flags.weight_decay))
        .learning_rate(job.rate.schedule())
        .clip((flags.clip > 0.0).then_some(flags.clip))
        .seed(job.checkpoint.as_ref().map_or(flags.seed, Checkpoint::seed))
        .resume(checkpoint)
        .keep(flags.keep)
        .folder_lock(job.lock.as_ref())
        .trace(flags.trace.is_some())
        .build();
    Ok(match built {
        Err(Error::TooLarge { reason, .. }) if !choices.memory.is_empty() && is_first => {
            let model = (&settings.model, flags.model.name.as_deref());
            Err(format!(
                "--memory: {reason}{}",
                advice::other_flags(model, choices, (settings.ranks, is_gpu), (rows, longest))
            ))
        }
        Err(Error::TooLarge { reason, .. }) => Err(reason),
        Err(foreign @ Error::Foreign { .. }) => Err(format!("--checkpoint does not go with this --model: {foreign}")),
        built => Ok(built?),
    })
}
