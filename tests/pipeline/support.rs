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

pub fn fault(case: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/faults").join(case)
}

/// The names in a folder, sorted, without hidden ones.
pub fn names_in(folder: &Path) -> Vec<String> {
    let names = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> = names.filter(|name| !name.starts_with('.')).collect();
    names.sort();
    names
}

/// Each file under a folder that can be read and is not hidden, by its path within the folder.
pub fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = BTreeMap::new();
    for (path, name) in names_in(folder).into_iter().map(|name| (folder.join(&name), PathBuf::from(name))) {
        if path.is_dir() {
            files.extend(contents(&path).into_iter().map(|(inner, bytes)| (name.join(inner), bytes)));
        } else {
            files.extend(std::fs::read(path).ok().map(|bytes| (name, bytes)));
        }
    }
    files
}

pub fn copy_folder(from: &Path, to: &Path) {
    assert!(std::process::Command::new("cp").arg("-R").args([from, to]).status().unwrap().success());
}

/// A reference case's model with any adapter, and its first `count` batches of 7 rows.
pub fn open_case(case: &str, count: usize) -> (LanguageModel, Vec<TokenBatch>) {
    let (mut model, adapter) = (LanguageModel::open(reference(case)).unwrap(), reference(case).join("adapter"));
    if adapter.exists() {
        model = model.adapter(adapter).unwrap();
    }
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
    /// Before the first step, and after the last.
    pub start: Tensors,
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
        let start = pipeline.weights()?;
        for batch in batches {
            reports.push(if reports.is_empty() {
                pipeline.accumulate(batch)?;
                pipeline.step_inspecting(|name, gradient| drop(gradients.insert(name.into(), gradient)))?
            } else {
                pipeline.train_step(batch)?
            });
        }
        Ok(Trained { reports, gradients, start, weights: pipeline.weights()? })
    })?;
    let figures = |run: &Trained| {
        format!("{:?}", run.reports.iter().map(|r| (r.step, r.outcome, r.loss, r.grad_norm)).collect::<Vec<_>>())
    };
    let merge = |mut all: Trained, rank: Trained| {
        assert_eq!(figures(&all), figures(&rank));
        merge(&mut all.gradients, rank.gradients);
        merge(&mut all.start, rank.start);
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
    assert_same_updates(found, expected, what);
}

/// Compares what training added to each weight, which is far smaller than the weight. AdamW scales an element's update
/// by its own gradient, so one whose gradient is only rounding moves at random, and is left out.
#[track_caller]
fn assert_same_updates(found: &Trained, expected: &Trained, what: &str) {
    assert_tensors_near(&found.start, &expected.start, 0.0, what);
    let largest = |values: &[f64]| values.iter().fold(0.0, |largest, x| x.abs().max(largest));
    let noise = 1e-3 * expected.gradients.values().map(|gradient| largest(&values(gradient))).fold(1e-3, f64::max);
    for (name, start) in &expected.start {
        let update = |run: &Trained| values(&(&run.weights[name] - start).unwrap());
        let (found, update) = (update(found), update(expected));
        let (gradient, allowed) = (expected.gradients.get(name).map(values), 0.01 * largest(&update));
        for at in (0..update.len()).filter(|&at| gradient.as_ref().is_none_or(|g| g[at].abs() > noise)) {
            let (found, update) = (found[at], update[at]);
            assert!((found - update).abs() <= allowed, "{what}: {name} moved by {found}, but expected {update}");
        }
    }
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

#[test]
#[should_panic(expected = "moved by")]
fn a_wrong_update_after_right_gradients_is_noticed() {
    let (model, batches) = open_case("gpt2-tiny", 1);
    let found =
        train(&threads(2), &model, &batches, |builder| builder.optimizer(AdamW::new(1.05e-3).weight_decay(0.1)));
    assert_same_training(&found, &unsplit(&model, &batches), "another rate");
}

/// Each colour that fills a shape of the picture also fills a square of its legend.
#[track_caller]
pub fn assert_colours_are_in_the_legend(svg: &str) {
    let fill = |line: &str| Some(line.split_once("fill=\"#")?.1[..6].to_string());
    let shapes = svg.lines().filter(|line| line.starts_with("<rect") || line.starts_with("<path"));
    let (legend, drawn): (Vec<_>, Vec<_>) = shapes.partition(|line| line.contains("width=\"16.00\" height=\"16\""));
    let legend: Vec<_> = legend.into_iter().filter_map(fill).collect();
    let drawn: Vec<_> = drawn.into_iter().filter_map(fill).collect();
    assert!(drawn.len() > 2 && drawn.iter().all(|colour| legend.contains(colour)), "{legend:?} {drawn:?}");
}

/// The reference cases with experts, DeltaNet or vision.
pub const NEWER_CASES: [&str; 8] = [
    "qwen3-moe-tiny",
    "qwen3-moe-lora",
    "mixtral-tiny",
    "gemma3-tiny",
    "gpt-oss-tiny",
    "gpt-oss-mxfp4",
    "qwen3.5-tiny",
    "qwen3.5-moe-tiny",
];
