//! Saving and resuming, through the library.

use std::fs;
use std::path::Path;

use girandole::{
    AdamW, Batch, Checkpoint, Error, Model, Pipeline, PipelineBuilder, ScheduleKind, TensorBatch, candle_nn,
};

use crate::support::*;

fn save_after<B: Batch + Sync>(model: &dyn Model, batches: &[B], ranks: usize, folder: &Path) -> Result<(), String> {
    let saved = girandole::launch(&threads(ranks), |comm| {
        let mut pipeline =
            Pipeline::builder(model, comm).optimizer(AdamW::new(1e-3).weight_decay(0.1)).seed(9).build()?;
        for batch in batches {
            pipeline.train_step(batch)?;
            pipeline.save(folder, &[("note", format!("after {}", pipeline.steps()))])?;
        }
        Ok(())
    });
    saved.map(drop).map_err(|error| error.to_string())
}

#[test]
fn a_resumed_run_is_bit_identical_on_the_same_layout_and_close_on_any_other() {
    let (folder, (model, batches)) = (tempfile::tempdir().unwrap(), open_case("gpt2-tiny", 6));
    let model = model.dropout(0.1);
    save_after(&model, &batches[..3], 4, folder.path()).unwrap();
    assert_eq!(names_in(folder.path()), ["step-00000002", "step-00000003"]);
    let checkpoint = Checkpoint::newest(folder.path()).unwrap().unwrap();
    assert_eq!((checkpoint.step(), checkpoint.note("note")), (3, Some("after 3")));

    let whole = train(&threads(4), &model, &batches, |builder| builder.seed(9));
    let same = train(&threads(4), &model, &batches[3..], |builder| builder.resume(&checkpoint));
    assert_tensors_near(&same.weights, &whole.weights, 0.0, "the same layout");
    let other = train(&threads(4), &model, &batches[3..], |builder| {
        builder.resume(&checkpoint).replicas(2).schedule(ScheduleKind::Zbv).microbatches(2)
    });
    for (other, whole) in other.reports.iter().zip(&whole.reports[3..]) {
        assert_eq!(other.step, whole.step);
        assert_near(other.loss, whole.loss, 1e-5, "another layout");
    }
}

/// A trainable, a frozen and a tied weight, and buffers.
fn small_model(width: usize) -> impl Model {
    toy(4, move |index, vb| match index {
        1 => Ok(Box::new(candle_nn::batch_norm(width, 1e-5, vb.pp("norm"))?)),
        2 => Ok(Box::new(candle_nn::linear(width, width, vb.pp("frozen"))?)),
        _ => Ok(Box::new(candle_nn::linear(width, width, vb.pp("tied"))?)),
    })
}

fn small_batches(steps: u64) -> Vec<TensorBatch> {
    (0..steps).map(|step| TensorBatch::new(noise(&[32, 3], step), noise(&[32, 3], step + 50)).unwrap()).collect()
}

/// The fixture is `small_model(3)` after `small_batches(2)` on 2 ranks. It must never be written again.
#[test]
fn the_format_1_fixture_opens_whole() {
    let checkpoint =
        Checkpoint::newest(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/checkpoint-format-1")).unwrap().unwrap();
    checkpoint.verify().unwrap();
    assert_eq!((checkpoint.step(), checkpoint.note("note"), checkpoint.names().count()), (2, Some("after 2"), 8));
    let (model, batches) = (small_model(3), small_batches(4));
    let resumed = train(&threads(3), &model, &batches[2..], |builder| builder.resume(&checkpoint));
    let whole = train(&threads(1), &model, &batches, |builder: PipelineBuilder| builder.seed(9));
    assert_tensors_near(&resumed.weights, &whole.weights, 1e-5, "two more steps");
}

#[test]
fn any_changed_or_missing_byte_is_named_as_damage_or_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    save_after(&small_model(3), &small_batches(1), 2, folder.path()).unwrap();
    let read = || {
        let checkpoint = Checkpoint::newest(folder.path())?.unwrap();
        checkpoint.verify()?;
        let weights: Vec<_> = checkpoint.names().map(|name| values(&checkpoint.weight(name).unwrap())).collect();
        Ok::<_, Error>((checkpoint.step(), weights))
    };
    let (step, original) = (folder.path().join("step-00000001"), read().unwrap());
    for path in names_in(&step).iter().map(|name| step.join(name)) {
        let bytes = fs::read(&path).unwrap();
        for at in 0..bytes.len() {
            let mut changed = bytes.clone();
            changed[at] ^= 1;
            fs::write(&path, changed).unwrap();
            // The manifest's label is read before its checksum, so a change there makes it another program's.
            let label = bytes
                .windows(12)
                .position(|text| text == b"\",\n  \"versio")
                .filter(|_| path.ends_with("manifest.json"));
            match read() {
                Ok(read) => assert!(read == original, "byte {at} of {path:?}"),
                Err(Error::Damaged { path: named, .. }) => assert!(named.starts_with(&step), "{named:?}"),
                Err(Error::Foreign { .. }) if label.is_some_and(|end| at < end) => {}
                Err(other) => panic!("byte {at} of {path:?}: {other}"),
            }
        }
        fs::write(&path, &bytes[..bytes.len() - 5]).unwrap();
        assert!(matches!(read(), Err(Error::Damaged { .. })), "{path:?} cut off");
        fs::remove_file(&path).unwrap();
        assert!(matches!(read(), Err(Error::Damaged { .. })), "{path:?} missing");
        fs::write(&path, bytes).unwrap();
    }
}

#[test]
fn foreign_and_newer_checkpoints_are_named_as_such() {
    let (folder, batches) = (tempfile::tempdir().unwrap(), small_batches(1));
    save_after(&small_model(3), &batches, 2, folder.path()).unwrap();
    let checkpoint = Checkpoint::newest(folder.path()).unwrap().unwrap();
    let fewer = toy(2, |_, vb| Ok(Box::new(candle_nn::linear(3, 3, vb.pp("tied"))?)));
    for model in [&small_model(4) as &dyn Model, &fewer] {
        let error = try_train(&threads(2), model, &batches, |builder| builder.resume(&checkpoint)).err().unwrap();
        assert_mentions(&error.to_string(), &["foreign checkpoint"]);
    }
    assert_mentions(&save_after(&small_model(3), &batches, 1, folder.path()).unwrap_err(), &["did not resume from it"]);

    let manifest = checkpoint.path().join("manifest.json");
    fs::write(&manifest, r#"{"format": "girandole-checkpoint", "version": 2, "more": []}"#).unwrap();
    assert!(matches!(Checkpoint::newest(folder.path()), Err(Error::NewerFormat { version: 2, .. })));
    fs::write(&manifest, r#"{"step": 1}"#).unwrap();
    assert!(matches!(Checkpoint::newest(folder.path()), Err(Error::Foreign { .. })));
}

#[test]
fn a_failed_write_is_an_error_on_all_ranks_and_keeps_the_previous_checkpoint() {
    /// Puts a full disk where rank 1 is about to write its second checkpoint.
    struct Filler<'a>(AdamW, &'a Path, usize);

    impl girandole::Optimizer for Filler<'_> {
        fn step(&mut self, updates: &[girandole::Update]) -> girandole::candle_core::Result<()> {
            self.2 += 1;
            self.0.step(updates)
        }

        fn set_learning_rate(&mut self, _: f64) {}

        fn state(&self, name: &str) -> girandole::candle_core::Result<Tensors> {
            if self.2 == 2 && name == "1.weight" {
                // Rank 0 makes the folder.
                let part = self.1.join("unfinished.tmp/part-1.safetensors");
                crate::programs::wait_until("the folder", || std::os::unix::fs::symlink("/dev/full", &part).is_ok());
            }
            self.0.state(name)
        }
    }

    let (folder, model) =
        (tempfile::tempdir().unwrap(), toy(2, |index, vb| Ok(Box::new(candle_nn::linear(3, 3, vb.pp(index))?))));
    let job = girandole::launch(&threads(2), |comm| {
        let mut pipeline =
            Pipeline::builder(&model, comm).optimizer(Filler(AdamW::new(0.1), folder.path(), 0)).build()?;
        for batch in small_batches(3) {
            let (step, saved) = (pipeline.train_step(&batch)?.step, pipeline.save(folder.path(), &[]));
            if step == 2 {
                assert!(matches!(saved, Err(girandole::Error::NotWritten { .. })));
                assert_mentions(&saved.unwrap_err().to_string(), &["part-1.safetensors", "No space left"]);
                Checkpoint::newest(folder.path())?.unwrap().verify()?;
            }
        }
        Ok(())
    });
    job.unwrap();
    assert_eq!(Checkpoint::steps(folder.path()).unwrap(), [1, 3]);
}

#[test]
fn another_runs_checkpoint_of_the_same_step_and_a_users_copy_are_never_replaced() {
    let (ours, theirs, model) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap(), small_model(3));
    for folder in [&ours, &theirs] {
        save_after(&model, &small_batches(1), 1, folder.path()).unwrap();
    }
    let checkpoint = Checkpoint::newest(ours.path()).unwrap().unwrap();
    let go_on = |folder: &Path| {
        girandole::launch(&threads(1), |comm| {
            let mut pipeline = Pipeline::builder(&model, comm).resume(&checkpoint).build()?;
            pipeline.train_step(&small_batches(1)[0])?;
            Ok(pipeline.save(folder, &[])?)
        })
    };
    assert_mentions(&go_on(theirs.path()).unwrap_err().to_string(), &["did not resume from it"]);
    fs::rename(theirs.path().join("step-00000001"), ours.path().join("step-1")).unwrap();
    go_on(ours.path()).unwrap();
    assert_eq!(names_in(ours.path()), ["step-00000001", "step-00000002", "step-1"]);
}

#[test]
fn a_program_that_saves_ruined_weights_keeps_its_last_good_checkpoint() {
    let (folder, model, batches) = (tempfile::tempdir().unwrap(), small_model(3), small_batches(4));
    save_after(&model, &batches[..2], 2, folder.path()).unwrap();
    let checkpoint = Checkpoint::newest(folder.path()).unwrap().unwrap();
    let go_on = |rate: f64| {
        let exploded = girandole::launch(&threads(2), |comm| {
            let builder = Pipeline::builder(&model, comm).optimizer(AdamW::new(rate)).resume(&checkpoint);
            let (mut pipeline, mut exploded) = (builder.keep(1).build()?, Vec::new());
            for batch in &batches[1..] {
                exploded.push(pipeline.train_step(batch)?.exploded);
                pipeline.save(folder.path(), &[])?;
            }
            Ok((exploded, pipeline.has_diverged(&batches[0])?))
        });
        exploded.unwrap().remove(0)
    };
    assert_eq!(go_on(1e4), (vec![false, true, true], Some(true)));
    let kept = names_in(folder.path());
    assert_eq!(kept, [2, 3, 4, 5].map(|step| format!("step-0000000{step}")));
    kept[1..].iter().for_each(|ruin| fs::remove_dir_all(folder.path().join(ruin)).unwrap());
    assert_eq!(go_on(1e-3), (vec![false; 3], Some(false)));
    assert_eq!(names_in(folder.path()), ["step-00000005"]);
}

#[test]
fn a_save_into_a_folder_that_another_job_has_locked_is_refused() {
    let (folder, model) = (tempfile::tempdir().unwrap(), small_model(3));
    let lock = girandole::FolderLock::acquire(folder.path()).unwrap();
    assert_mentions(&save_after(&model, &small_batches(1), 2, folder.path()).unwrap_err(), &["in use by another job"]);
    drop(lock);
    save_after(&model, &small_batches(1), 2, folder.path()).unwrap();
}
