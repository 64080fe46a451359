//! Holds the models of the examples to PyTorch's answers in `tests/gradients`.

use std::collections::{BTreeMap, HashMap};

use girandole::candle_core::{DType, Device, Result, Tensor, safetensors};
use girandole::candle_nn::VarBuilder;
use girandole::{
    Activations, AdamW, Context, LaunchOptions, Layer, Loss, Model, Pipeline, PipelineBuilder, TensorBatch,
};

pub use self::contrastive::{Encoder, Texts};
use crate::candle_cases::{indices, pattern};

#[allow(dead_code)]
#[path = "../../examples/contrastive.rs"]
mod contrastive;
#[allow(dead_code)]
#[path = "../../examples/experts.rs"]
mod experts;
#[allow(dead_code)]
#[path = "../../examples/unet.rs"]
mod unet;

/// An example's model, with the weights and the batch of `make_examples.py`.
pub struct Example {
    model: &'static dyn Model,
    pub optimizer: fn() -> AdamW,
    pub batch: TensorBatch,
    answers: HashMap<String, Tensor>,
}

impl Model for Example {
    fn layer_count(&self) -> usize {
        self.model.layer_count()
    }

    fn build_layer(&self, index: usize, vb: VarBuilder) -> Result<Box<dyn Layer>> {
        self.model.build_layer(index, vb)
    }

    fn loss(&self, output: &Activations, labels: &Activations, context: &Context) -> Result<Loss> {
        self.model.loss(output, labels, context)
    }

    fn initial_value(&self, name: &str) -> Result<Option<Tensor>> {
        Ok(Some((pattern(self.answers[name].dims(), name.bytes().map(usize::from).sum())? / 2.0)?))
    }
}

impl Example {
    /// Its images are of `dtype`.
    pub fn unet(dtype: DType) -> Result<Self> {
        let [images, masks] = [0, 1].map(|seed| pattern(&[8, 1, 8, 12], seed));
        let batch = TensorBatch::new(images?.to_dtype(dtype)?, masks?.gt(0.0)?.to_dtype(DType::F32)?)?;
        let answers = safetensors::load_buffer(include_bytes!("../gradients/unet.safetensors"), &Device::Cpu)?;
        Ok(Self { model: &unet::UNet, optimizer: || AdamW::new(0.01), batch, answers })
    }

    pub fn experts() -> Result<Self> {
        let pairs = indices(&[8, 2], 11, &Device::Cpu)?;
        let sums = Tensor::from_iter(pairs.sum(1)?.to_vec1::<u32>()?.into_iter().map(|sum| sum % 11), &Device::Cpu)?;
        let answers = safetensors::load_buffer(include_bytes!("../gradients/experts.safetensors"), &Device::Cpu)?;
        Ok(Self {
            model: &experts::Adder,
            optimizer: experts::optimizer,
            batch: TensorBatch::new(pairs, sums)?,
            answers,
        })
    }

    /// With microbatches of 3, 1 and 4 rows, the first step's gradients and three steps' losses and metrics are PyTorch's.
    pub fn assert_trains_as_in_pytorch(
        &self,
        options: &LaunchOptions,
        configure: impl Fn(PipelineBuilder) -> PipelineBuilder + Sync,
    ) {
        let ranks = girandole::launch(options, |comm| {
            let builder = Pipeline::builder(self, comm).optimizer((self.optimizer)()).microbatches(vec![3, 1, 4]);
            let (mut pipeline, mut found) = (configure(builder).build()?, BTreeMap::new());
            let evaluation = pipeline.evaluate(&self.batch)?;
            pipeline.accumulate(&self.batch)?;
            let first = pipeline.step_inspecting(|name, gradient| drop(found.insert(name.to_string(), gradient)))?;
            assert_eq!((evaluation.loss(), evaluation.metrics), (Some(first.loss), first.metrics.clone()));
            let reports = [first, pipeline.train_step(&self.batch)?, pipeline.train_step(&self.batch)?];
            let mut found: BTreeMap<_, _> = found.into_iter().map(|(name, tensor)| (name, numbers(&tensor))).collect();
            for report in &reports {
                let metrics = report.metrics.iter().map(|(name, metric)| (name, metric.sum / metric.weight));
                for (name, value) in metrics.chain([("loss", report.loss)]) {
                    found.entry(format!("steps/{name}")).or_default().push(value);
                }
            }
            Ok(found)
        });
        let found: BTreeMap<_, _> = ranks.unwrap_or_else(|error| panic!("{error}")).into_iter().flatten().collect();
        assert_eq!(found.len(), self.answers.len());
        for (name, expected) in &self.answers {
            let expected = numbers(expected);
            let allowed = 1e-4 * expected.iter().fold(1e-3, |largest, value| value.abs().max(largest));
            assert_eq!(found[name].len(), expected.len(), "{name}");
            for (found, expected) in found[name].iter().zip(expected) {
                assert!((found - expected).abs() <= allowed, "{name} has {found}, but PyTorch has {expected}");
            }
        }
    }
}

fn numbers(tensor: &Tensor) -> Vec<f64> {
    let on_host = tensor.to_device(&Device::Cpu).unwrap();
    on_host.to_dtype(DType::F64).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}
