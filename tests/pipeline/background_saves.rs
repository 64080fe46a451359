//! Checkpoints that are written while training goes on.

use std::fs;
use std::path::Path;

use girandole::candle_nn::linear;
use girandole::{Checkpoint, Error, Pipeline, PipelineBuilder, TensorBatch};

use crate::programs::*;
use crate::support::*;

/// Runs `work` on each rank of a job whose checkpoints have 48 MiB, after a first step.
fn on_ranks(
    ranks: usize,
    configure: impl Fn(PipelineBuilder) -> PipelineBuilder + Sync,
    work: impl Fn(&mut Pipeline, &TensorBatch) -> girandole::Result<()> + Sync,
) {
    let model = toy(4, |index, vb| Ok(Box::new(linear(1024, 1024, vb.pp(index))?)));
    let batch = TensorBatch::new(noise(&[4, 1024], 1), noise(&[4, 1024], 2)).unwrap();
    let job = girandole::launch(&threads(ranks), |comm| {
        let mut pipeline = configure(Pipeline::builder(&model, comm).profile_with(&batch).keep(1)).build()?;
        pipeline.train_step(&batch)?;
        Ok(work(&mut pipeline, &batch)?)
    });
    job.unwrap();
}

fn manifest(folder: &Path) -> Vec<u8> {
    Checkpoint::at(folder, 1).unwrap().verify().unwrap();
    fs::read(folder.join("step-00000001/manifest.json")).unwrap()
}

#[test]
fn a_save_in_the_background_holds_its_own_step_whatever_follows() {
    for replicas in [1, 2] {
        let folder = tempfile::tempdir().unwrap();
        let [at_once, later] = ["at once", "later"].map(|name| folder.path().join(name));
        on_ranks(
            2 * replicas,
            |builder| builder.replicas(replicas),
            |pipeline, batch| {
                pipeline.save(&at_once, &[])?;
                pipeline.start_save(&later, &[])?;
                pipeline.rate_checkpoint(&later, "test", 0.5)?;
                assert_eq!((pipeline.saving(), steps_in(&later)), (Some(1), vec![]));
                while pipeline.saving().is_some() {
                    pipeline.train_step(batch)?;
                    pipeline.poll_save()?;
                }
                Ok(())
            },
        );
        assert_eq!(manifest(&later), manifest(&at_once));
        assert_eq!(Checkpoint::best_loss(&later, "test"), Some(0.5));
    }
}

#[test]
fn a_save_that_fails_or_is_cut_off_is_reported_and_the_one_before_it_stays() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    on_ranks(
        2,
        |builder| builder,
        |pipeline, batch| {
            pipeline.start_save(folder, &[])?;
            pipeline.train_step(batch)?;
            pipeline.start_save(folder, &[])?;
            pipeline.train_step(batch)?;
            if pipeline.comm().rank() == 0 {
                fs::rename(folder.join("unfinished.tmp"), folder.join("gone")).unwrap();
            }
            assert!(matches!(pipeline.finish_save(), Err(Error::NotWritten { .. })));
            assert_eq!((steps_in(folder), Checkpoint::was_cut_off(folder)), (vec![1], false));
            pipeline.start_save(folder, &[])?;
            pipeline.train_step(batch)?;
            pipeline.finish_save()?;
            assert_eq!(steps_in(folder), [3]);
            pipeline.start_save(folder, &[])?;
            pipeline.train_step(batch).map(drop)
        },
    );
    assert_eq!((steps_in(folder), Checkpoint::was_cut_off(folder)), (vec![3], true));
    Checkpoint::at(folder, 3).unwrap().verify().unwrap();
}

#[test]
fn a_copy_that_would_break_a_limit_is_not_made() {
    for (budget, of_host, is_copied) in [(1000, 1000, true), (100, 1000, false), (1000, 100, false)] {
        let folder = tempfile::tempdir().unwrap();
        on_ranks(
            1,
            |builder| builder.memory(budget << 20).host_memory(of_host << 20),
            |pipeline, _| {
                pipeline.start_save(folder.path(), &[])?;
                assert_eq!((pipeline.saving().is_some(), steps_in(folder.path()).is_empty()), (is_copied, is_copied));
                pipeline.finish_save()
            },
        );
    }
}

#[test]
fn the_trainer_publishes_each_save_and_resumes_from_one_exactly() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let config =
        r#"{"model_type": "gpt2", "vocab_size": 101, "n_embd": 256, "n_layer": 4, "n_head": 4, "n_positions": 32}"#;
    fs::create_dir(folder.join("model")).unwrap();
    fs::write(folder.join("model/config.json"), config).unwrap();
    let flags = "--model model --checkpoint saved --checkpoint-every 2 --keep 9";
    succeed(&mut gpt(folder, &format!("{flags} --metrics metrics")));
    assert_eq!(steps_in(&folder.join("saved")), [2, 4, 6]);
    let whole = metrics(&folder.join("metrics"));
    fs::rename(folder.join("saved/step-00000006"), folder.join("saved/unfinished.tmp")).unwrap();
    let said = succeed(&mut gpt(folder, &format!("{flags} --metrics metrics --resume")));
    assert_mentions(&said, &["resuming after step 4", "was cut off"]);
    assert_eq!(metrics(&folder.join("metrics")), whole);
}
