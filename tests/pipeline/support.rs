use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use girandole::candle_core::{DType, Device, Result, Tensor};
use girandole::candle_nn::VarBuilder;
use girandole::models::{Cursor, Dataset, LanguageModel, TokenBatch};
use girandole::{
    Activations, AdamW, Batch, Context, LaunchOptions, Layer, Loss, Model, Pipeline, PipelineBuilder, Role, StepReport,
};

pub type Tensors = BTreeMap<String, Tensor>;

pub fn reference(case: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference").join(case)
}

/// A reference case's model, and its first `count` batches of 7 rows.
pub fn open_case(case: &str, count: usize) -> (LanguageModel, Vec<TokenBatch>) {
    let model = LanguageModel::open(reference(case)).unwrap();
    let (data, mut cursor) =
        (Dataset::open(reference(case).join("data.jsonl"), &model, None).unwrap(), Cursor::new(None));
    (model, (0..count).map(|_| data.next_batch(&mut cursor, 7).unwrap()).collect())
}

/// Threads whose sends wait for their receives, as NCCL's may.
pub fn threads(ranks: usize) -> LaunchOptions {
    LaunchOptions::new(ranks).threads(1).unbuffered(true).timeout(Duration::from_secs(120))
}

pub struct Trained {
    pub reports: Vec<StepReport>,
    /// Of the first step.
    pub gradients: Tensors,
    pub weights: Tensors,
}

/// Takes a step on each batch. It also checks that all ranks report alike and that all copies are bit-equal.
pub fn try_train<'m, B: Batch + Sync>(
    options: &LaunchOptions,
    model: &'m dyn Model,
    batches: &'m [B],
    configure: impl Fn(PipelineBuilder<'m>) -> PipelineBuilder<'m> + Sync,
) -> std::result::Result<Trained, girandole::comm::Error> {
    let ranks = girandole::launch(options, |comm| {
        let builder =
            Pipeline::builder(model, comm).optimizer(AdamW::new(1e-3).weight_decay(0.1)).profile_with(&batches[0]);
        let mut pipeline = configure(builder).build()?;
        let (mut reports, mut gradients) = (Vec::new(), Tensors::new());
        for batch in batches {
            pipeline.accumulate(batch)?;
            reports.push(match reports.is_empty() {
                true => pipeline.step_inspecting(|name, gradient| drop(gradients.insert(name.into(), gradient)))?,
                false => pipeline.step()?,
            });
        }
        Ok(Trained { reports, gradients, weights: pipeline.weights()? })
    })?;
    let figures = |run: &Trained| {
        format!("{:?}", run.reports.iter().map(|r| (r.step, r.outcome, r.loss, r.grad_norm)).collect::<Vec<_>>())
    };
    let merge = |mut all: Trained, rank: Trained| {
        assert_eq!(figures(&all), figures(&rank));
        merge(&mut all.gradients, rank.gradients);
        merge(&mut all.weights, rank.weights);
        all
    };
    Ok(ranks.into_iter().reduce(merge).unwrap())
}

pub fn train<'m, B: Batch + Sync>(
    options: &LaunchOptions,
    model: &'m dyn Model,
    batches: &'m [B],
    configure: impl Fn(PipelineBuilder<'m>) -> PipelineBuilder<'m> + Sync,
) -> Trained {
    try_train(options, model, batches, configure).unwrap_or_else(|error| panic!("{error}"))
}

/// One rank and one microbatch.
pub fn unsplit<B: Batch + Sync>(model: &dyn Model, batches: &[B]) -> Trained {
    train(&threads(1), model, batches, |builder| builder.microbatches(1))
}

pub fn merge(all: &mut Tensors, more: Tensors) {
    for (name, tensor) in more {
        if let Some(copy) = all.insert(name.clone(), tensor.clone()) {
            assert!(values(&copy) == values(&tensor), "the copies of {name} differ");
        }
    }
}

pub fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.to_dtype(DType::F64).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

#[track_caller]
pub fn assert_near(found: f64, expected: f64, tolerance: f64, what: &str) {
    assert!((found - expected).abs() <= tolerance * expected.abs(), "{what}: {found}, but expected {expected}");
}

/// Each tensor agrees to `tolerance` times its largest element.
#[track_caller]
pub fn assert_tensors_near(found: &Tensors, expected: &Tensors, tolerance: f64, what: &str) {
    assert!(
        found.keys().eq(expected.keys()) && !found.is_empty(),
        "{what}: {:?} and {:?}",
        found.keys(),
        expected.keys()
    );
    for (name, expected) in expected {
        assert_eq!(found[name].dims(), expected.dims(), "{what}: {name}");
        let (found, expected) = (values(&found[name]), values(expected));
        let allowed = tolerance * expected.iter().fold(1e-3, |largest, x| x.abs().max(largest));
        for (found, expected) in found.iter().zip(&expected) {
            assert!((found - expected).abs() <= allowed, "{what}: {name} has {found}, but expected {expected}");
        }
    }
}

#[track_caller]
pub fn assert_same_training(found: &Trained, expected: &Trained, what: &str) {
    assert_eq!(found.reports.len(), expected.reports.len());
    for (found, expected) in found.reports.iter().zip(&expected.reports) {
        assert_eq!((found.outcome, found.weight), (expected.outcome, expected.weight), "{what}");
        assert_near(found.loss, expected.loss, 1e-4, what);
        assert_near(found.grad_norm, expected.grad_norm, 1e-3, what);
    }
    assert_tensors_near(&found.gradients, &expected.gradients, 1e-4, what);
}

/// Values with no pattern, between -1 and 1.
pub fn noise(shape: &[usize], seed: u64) -> Tensor {
    let key = girandole::Key::new(seed);
    let values = (0..shape.iter().product::<usize>() as u64).map(|i| 2.0 * key.with(i).uniform() as f32 - 1.0);
    Tensor::from_iter(values, &Device::Cpu).unwrap().reshape(shape).unwrap()
}

/// A model from a closure. Its loss is the squared error of its first output, per row.
pub struct Toy<F> {
    pub layers: usize,
    pub build: F,
}

pub fn toy<F: Fn(usize, VarBuilder) -> Result<Box<dyn Layer>> + Sync>(layers: usize, build: F) -> Toy<F> {
    Toy { layers, build }
}

impl<F: Fn(usize, VarBuilder) -> Result<Box<dyn Layer>> + Sync> Model for Toy<F> {
    fn layer_count(&self) -> usize {
        self.layers
    }

    fn build_layer(&self, index: usize, vb: VarBuilder) -> Result<Box<dyn Layer>> {
        (self.build)(index, vb)
    }

    fn loss(&self, output: &Activations, labels: &Activations, _: &Context) -> Result<Loss> {
        let error = (output[0].to_dtype(DType::F32)? - &labels[0])?;
        Loss::new(error.sqr()?.sum_all()?, error.dim(0)? as f64)
    }

    fn role(&self, name: &str) -> Role {
        match name {
            _ if name.contains("frozen") => Role::Frozen,
            _ if name.contains("optional") => Role::Optional,
            _ if name.contains("running") => Role::Buffer,
            _ => Role::Trainable,
        }
    }
}

/// A layer from a closure.
pub fn layer(run: impl Fn(Activations, &Context) -> Result<Activations> + 'static) -> Result<Box<dyn Layer>> {
    struct Closure<F>(F);

    impl<F: Fn(Activations, &Context) -> Result<Activations>> Layer for Closure<F> {
        fn run(&self, input: Activations, context: &Context) -> Result<Activations> {
            (self.0)(input, context)
        }
    }

    Ok(Box::new(Closure(run)))
}

#[track_caller]
pub fn assert_mentions(message: &str, parts: &[&str]) {
    for part in parts {
        assert!(message.contains(part), "{part:?} is not in: {message}");
    }
}
