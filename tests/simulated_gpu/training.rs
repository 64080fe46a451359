//! Whole training steps on four ranks. A violation would abort the process, so to finish is to run clean.

use std::path::Path;

use girandole::candle_core::DType;
use girandole::models::{Cursor, Dataset, LanguageModel};
use girandole::{Outcome, Pipeline, PipelineBuilder, ScheduleKind, launch};

use crate::driver::{Log, job};
use crate::schedule_files::schedule_files;

const RANKS: usize = 4;

/// Trains a reference model with uneven microbatches, and returns the driver's log of the last two steps.
fn train(case: &str, configure: impl Fn(PipelineBuilder) -> PipelineBuilder + Sync) -> Log {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference").join(case);
    let model = LanguageModel::open(&folder).unwrap().dropout(0.1);
    let (data, mut cursor) = (Dataset::open(folder.join("data.jsonl"), &model, None).unwrap(), Cursor::new(None));
    let batches = [7, 7, 5].map(|rows| data.next_batch(&mut cursor, rows).unwrap());
    let logs = launch(&job(RANKS), |comm| {
        let cut_log = || {
            comm.all_gather_bytes(&[])?;
            let log = (comm.rank() == 0).then(Log::take);
            comm.all_gather_bytes(&[]).map(|_| log)
        };
        let builder = Pipeline::builder(&model, comm.clone()).microbatches(vec![3, 1, 3]).profile_with(&batches[0]);
        let mut pipeline = configure(builder.clip(1.0)).build()?;
        pipeline.train_step(&batches[0])?;
        cut_log()?.iter().for_each(Log::assert_each_rank_kept_to_its_device);
        for batch in &batches[1..] {
            assert_eq!(pipeline.train_step(batch)?.outcome, Outcome::Applied);
        }
        let log = cut_log()?;
        pipeline.evaluate(&batches[0])?;
        pipeline.predict(&batches[2])?;
        Ok(log)
    });
    let log = logs.unwrap_or_else(|error| panic!("{error}")).remove(0).unwrap();
    log.assert_each_rank_kept_to_its_device();
    for device in 0..RANKS {
        let launches = |kernel: &str| log.on(device, "launch").filter(|call| call.detail == kernel).count();
        assert_eq!(log.count(device, "download"), 2, "one read from device {device} per step");
        assert_eq!(log.count(device, "synchronize") + log.count(device, "load module"), 0);
        assert!(log.count(device, "send") > 0 && log.count(device, "receive") > 0 && launches("gemm") > 0);
        assert!(log.count(device, "all-reduce") >= 2, "the loss and the norm are summed on the device");
        // AdamW takes a square root and then stores the weight, after the step's one read.
        let calls: Vec<_> = log.0.iter().filter(|call| call.device == device).collect();
        let after_read = calls.rsplit(|call| call.name == "download").next().unwrap();
        let roots = after_read.iter().filter(|call| call.detail == "usqrt_f32").count();
        assert!(roots > 0 && after_read.iter().filter(|call| call.name == "copy").count() >= roots);
    }
    log
}

/// The bytes of each NCCL call of this name on a device.
fn sizes(log: &Log, device: usize, name: &str) -> Vec<usize> {
    log.on(device, name).map(|call| call.detail.split(' ').next().unwrap().parse().unwrap()).collect()
}

#[test]
#[ignore = "needs the simulated driver"]
fn gpt2_trains_under_every_schedule_with_one_read_per_step() {
    for schedule in ScheduleKind::BUILT_IN.into_iter().chain([ScheduleKind::Auto]) {
        let log = train("gpt2-tiny", |builder| builder.schedule(schedule.clone()));
        if matches!(schedule, ScheduleKind::GPipe | ScheduleKind::OneFOneB) {
            let tied_embedding = 101 * 32 * 4;
            let tied =
                |device| sizes(&log, device, "all-reduce").iter().filter(|&&bytes| bytes == tied_embedding).count();
            assert_eq!([0, 1, 2, 3].map(tied), [2, 0, 0, 2]);
        }
    }
}

#[test]
#[ignore = "needs the simulated driver"]
fn replicas_recompute_and_bf16_run_clean() {
    for case in ["gpt2-tiny", "llama-tiny"] {
        let products = |log: &Log| log.on(1, "launch").filter(|call| call.detail == "gemm").count();
        let plain = train(case, |builder| builder);
        assert!(products(&train(case, |builder| builder.recompute(true))) > products(&plain));

        let sent = |log: &Log| sizes(log, 1, "send").iter().sum::<usize>();
        assert!(sent(&train(case, |builder| builder.dtype(DType::BF16))) < sent(&plain));

        let all = train(case, |builder| {
            builder.replicas(2).microbatches(3).recompute(true).dtype(DType::BF16).schedule(ScheduleKind::Zbv)
        });
        assert!((0..RANKS).all(|device| sizes(&all, device, "all-reduce").iter().any(|&bytes| bytes > 10_000)));
    }
}

#[test]
#[ignore = "needs the simulated driver"]
fn schedule_files_run_clean() {
    for schedule in schedule_files() {
        train("gpt2-tiny", |builder| builder.schedule(schedule.clone()).replicas(2).microbatches(4));
    }
}
