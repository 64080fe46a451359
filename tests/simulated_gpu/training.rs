//! Whole training steps on four ranks, against the same steps on the CPU. A violation would abort the process.

use girandole::candle_core::{DType, Device, Result, Tensor};
use girandole::candle_nn::{self, Activation, VarBuilder};
use girandole::models::{Cursor, Dataset, LanguageModel, TokenBatch};
use girandole::{Activations, Batch, Communicator, Context, LaunchOptions, Layer, Loss, Model, TensorBatch};
use girandole::{Outcome, Pipeline, PipelineBuilder, ScheduleKind, launch};

use crate::driver::{self, Log, job};
use crate::example_cases::{Encoder, Example, Texts};
use crate::schedule_files::schedule_files;

const RANKS: usize = 4;
// Narrow, since the time goes to interpreting kernels. The reference cases run in `tests/gpu.sh`.
pub const GPT2: &str = r#"{"model_type": "gpt2", "vocab_size": 101, "n_embd": 8, "n_head": 2, "n_layer": 6,
    "n_positions": 12, "initializer_range": 0.3}"#;
pub const LLAMA: &str = r#"{"model_type": "llama", "vocab_size": 101, "hidden_size": 8, "intermediate_size": 32,
    "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 6, "max_position_embeddings": 12,
    "initializer_range": 0.3}"#;

type Configure<'a> = &'a (dyn Fn(PipelineBuilder) -> PipelineBuilder + Sync);

/// Takes three steps, evaluates and predicts. Returns the figures, and on rank 0 the log of the last two steps.
fn run(
    comm: Communicator,
    model: &dyn Model,
    batches: [&dyn Batch; 3],
    configure: Configure,
) -> driver::Outcome<(Vec<f64>, Option<Log>)> {
    let cut_log = || {
        comm.all_gather_bytes(&[])?;
        let log = (comm.rank() == 0 && comm.device().is_cuda()).then(Log::take);
        comm.all_gather_bytes(&[]).map(|_| log)
    };
    let builder = Pipeline::builder(model, comm.clone()).microbatches(vec![3, 1, 3]).profile_with(batches[0]);
    let (mut pipeline, mut figures) = (configure(builder.clip(1.0)).build()?, Vec::new());
    for (index, batch) in batches.into_iter().enumerate() {
        let report = pipeline.train_step(batch)?;
        assert_eq!(report.outcome, Outcome::Applied);
        figures.extend([report.loss, report.grad_norm]);
        if index == 0 {
            cut_log()?.iter().for_each(Log::assert_each_rank_kept_to_its_device);
        }
    }
    let log = cut_log()?;
    figures.push(pipeline.evaluate(batches[0])?.sum);
    let prediction = pipeline.predict(batches[2])?[0].single()?.to_device(&Device::Cpu)?;
    figures.push(prediction.to_dtype(DType::F64)?.sqr()?.sum_all()?.to_scalar()?);
    Ok((figures, log))
}

/// Checks that the GPUs give the CPU's figures to within `tolerance`, and returns the log of the last two steps.
fn compare<B: Batch + Sync>(model: &dyn Model, batches: &[B; 3], tolerance: f64, configure: Configure) -> Log {
    let [(expected, _), (found, log)] = [LaunchOptions::new(RANKS), job(RANKS)].map(|options| {
        let outcome = launch(&options, |comm| run(comm, model, batches.each_ref().map(|batch| batch as _), configure));
        outcome.unwrap_or_else(|error| panic!("{error}")).remove(0)
    });
    let is_close = |(found, expected): (&f64, &f64)| (found / expected - 1.0).abs() <= tolerance;
    assert!(found.iter().zip(&expected).all(is_close), "{found:?} should be {expected:?}");
    log.unwrap()
}

fn model_and_batches(config: &str) -> (LanguageModel, [TokenBatch; 3]) {
    let rows = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/reference/gpt2-tiny/data.jsonl");
    let model = LanguageModel::from_config(config).unwrap().dropout(0.1);
    let (data, mut cursor) = (Dataset::open(rows, &model, None).unwrap(), Cursor::new(None));
    (model, [7, 7, 5].map(|rows| data.next_batch(&mut cursor, rows).unwrap()))
}

/// Trains a language model with dropout and uneven microbatches.
fn train(config: &str, dtype: DType, configure: impl Fn(PipelineBuilder) -> PipelineBuilder + Sync) -> Log {
    let (model, batches) = model_and_batches(config);
    let tolerance = if dtype == DType::BF16 { 2e-2 } else { 1e-4 };
    let log = compare(&model, &batches, tolerance, &|builder| configure(builder.dtype(dtype)));
    log.assert_each_rank_kept_to_its_device();
    for device in 0..RANKS {
        let launches = |kernel: &str| log.on(device, "launch").filter(|call| call.detail == kernel).count();
        assert_eq!(log.count(device, "download"), 2, "one read from device {device} per step");
        assert_eq!(log.count(device, "synchronize") + log.count(device, "load module"), 0);
        assert!(log.count(device, "send") > 0 && log.count(device, "receive") > 0 && launches("gemm") > 0);
        assert!(log.count(device, "all-reduce") >= 2, "the loss and the norm are summed on the device");
        assert_eq!(log.count(device, "upload"), 0, "every upload is from pinned memory");
        assert!((2..=4).contains(&launches("adamw")), "AdamW takes one or two launches a step");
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
        let log = train(GPT2, DType::F32, |builder| builder.schedule(schedule.clone()));
        if matches!(schedule, ScheduleKind::GPipe | ScheduleKind::OneFOneB) {
            let tied_embedding = 101 * 8 * 4;
            let tied =
                |device| sizes(&log, device, "all-reduce").iter().filter(|&&bytes| bytes == tied_embedding).count();
            assert_eq!([0, 1, 2, 3].map(tied), [2, 0, 0, 2]);
        }
    }
}

#[test]
#[ignore = "needs the simulated driver"]
fn replicas_recompute_and_bf16_run_clean() {
    for case in [GPT2, LLAMA] {
        let products = |log: &Log| log.on(1, "launch").filter(|call| call.detail == "gemm").count();
        let plain = train(case, DType::F32, |builder| builder);
        assert!(products(&train(case, DType::F32, |builder| builder.recompute(true))) > products(&plain));

        let sent = |log: &Log| sizes(log, 1, "send").iter().sum::<usize>();
        assert!(sent(&train(case, DType::BF16, |builder| builder)) < sent(&plain));

        let all = train(case, DType::BF16, |builder| {
            builder.replicas(2).share_optimizer(true).microbatches(3).recompute(true).schedule(ScheduleKind::Zbv)
        });
        for device in 0..RANKS {
            let [scattered, gathered] =
                ["reduce-scatter", "all-gather"].map(|call| sizes(&all, device, call).iter().sum::<usize>());
            assert!(scattered > 2000 && 2 * gathered == scattered, "{scattered} in f32 and {gathered} in bf16");
            assert!(all.streams(device, "reduce-scatter").is_disjoint(&all.streams(device, "launch")));
        }
    }
}

/// A language model whose loss is no plain sum of its rows' losses.
struct Curved(LanguageModel);

impl Model for Curved {
    fn layer_count(&self) -> usize {
        self.0.layer_count()
    }

    fn build_layer(&self, index: usize, vb: VarBuilder) -> Result<Box<dyn Layer>> {
        self.0.build_layer(index, vb)
    }

    fn loss(&self, output: &Activations, _: &Activations, _: &Context) -> Result<Loss> {
        Loss::of_rows(&vec![output[0].sqr()?, output[1].clone()].into())
    }

    fn last_layer_has_loss(&self) -> bool {
        true
    }
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_function_of_the_rows_losses_and_a_loss_over_the_whole_batch_train_with_no_more_reads() {
    let (model, batches) = model_and_batches(GPT2);
    let of_rows = compare(&Curved(model), &batches, 1e-4, &|builder| builder.schedule(ScheduleKind::ZbH1));

    let folder = std::path::Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/gradients/encoder"));
    let encoder = Encoder::open(folder).unwrap();
    let batches = [(); 3].map(|()| Texts::read(&folder.join("pairs.tsv"), folder, &encoder).unwrap().remove(0));
    let of_batch = compare(&encoder, &batches, 1e-3, &|builder| builder.replicas(2));
    assert_eq!([of_rows, of_batch].map(|log| log.count(RANKS - 1, "download")), [2, 2]);
}

#[test]
#[ignore = "needs the simulated driver"]
fn the_composed_kernels_train_too_and_launch_none_of_ours() {
    let (model, batches) = model_and_batches(LLAMA);
    let log = compare(&model, &batches, 1e-4, &|builder| builder.force_composed(true).schedule(ScheduleKind::ZbH1));
    assert!(log.0.iter().all(|call| call.detail != "adamw" && !call.detail.starts_with("attention")));
}

#[test]
#[ignore = "needs the simulated driver"]
fn schedule_files_run_clean() {
    for schedule in schedule_files() {
        train(GPT2, DType::F32, |builder| builder.schedule(schedule.clone()).replicas(2).microbatches(4));
    }
}

/// Layers of candle's own, some with kernels of `candle_nn` and one with buffers.
struct PlainCandle;

impl Model for PlainCandle {
    fn layer_count(&self) -> usize {
        4
    }

    fn build_layer(&self, index: usize, vb: VarBuilder) -> Result<Box<dyn Layer>> {
        if index == 1 {
            return Ok(Box::new(candle_nn::batch_norm(6, 1e-3, vb.pp(index))?));
        }
        Ok(Box::new(candle_nn::seq().add(candle_nn::linear(6, 6, vb.pp(index))?).add(Activation::Sigmoid)))
    }

    fn loss(&self, output: &Activations, labels: &Activations, _: &Context) -> Result<Loss> {
        let error = (output.single()? - labels.single()?)?;
        Loss::new(error.sqr()?.sum_all()?, error.elem_count() as f64)
    }
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_model_of_plain_candle_layers_trains_in_f32_and_f64() {
    for (dtype, tolerance) in [(DType::F32, 1e-4), (DType::F64, 1e-6)] {
        let batches = [12., 10., 8.].map(|rows| {
            let inputs = Tensor::arange(0., 6. * rows, &Device::Cpu)?.sin()?.reshape(((), 6))?.to_dtype(dtype)?;
            TensorBatch::new(inputs.clone(), inputs.sqr()?)
        });
        let batches = batches.map(Result::unwrap);
        compare(&PlainCandle, &batches, tolerance, &|builder| builder.dtype(dtype).replicas(2).microbatches(2));
    }
}

#[test]
#[ignore = "needs the simulated driver"]
fn both_examples_train_as_in_pytorch() {
    for example in [Example::unet(DType::F32).unwrap(), Example::experts().unwrap()] {
        for schedule in [ScheduleKind::OneFOneB, ScheduleKind::Zbv] {
            example.assert_trains_as_in_pytorch(&job(2), |builder| builder.schedule(schedule.clone()));
        }
    }
}
