//! Finds a model's tensors by building its layers with weights that take no memory.

use std::collections::BTreeMap;

use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use parking_lot::Mutex;

const MOST_ELEMENTS: usize = 1 << 32;

/// A tensor that layers ask for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TensorSpec {
    /// What they were given: one zero, seen in the tensor's shape and dtype.
    pub stand_in: Tensor,
    /// How it is drawn if it has no value.
    pub init: Init,
    /// The layers, in the order in which they asked.
    pub layers: Vec<usize>,
}

/// The tensors that layers have asked for, by name.
#[derive(Clone, Debug, Default)]
pub struct TensorSpecs(pub BTreeMap<String, TensorSpec>);

impl TensorSpecs {
    /// Runs `build` with a `VarBuilder` that records here what `layer` asks for. `has_value` answers its
    /// `contains_tensor`. A tensor of more than 2³² elements is an error.
    pub fn record<T>(
        &mut self,
        layer: usize,
        dtype: DType,
        has_value: &(dyn Fn(&str) -> bool + Sync),
        build: impl FnOnce(VarBuilder) -> T,
    ) -> T {
        let recorder = Recorder { specs: Mutex::new(self), layer, has_value };
        build(VarBuilder::from_backend(Box::new(recorder), dtype, Device::Cpu))
    }
}

struct Recorder<'a> {
    specs: Mutex<&'a mut TensorSpecs>,
    layer: usize,
    has_value: &'a (dyn Fn(&str) -> bool + Sync),
}

impl SimpleBackend for Recorder<'_> {
    fn get(&self, shape: Shape, name: &str, init: Init, dtype: DType, device: &Device) -> Result<Tensor> {
        if shape.dims().iter().fold(1usize, |count, &size| count.saturating_mul(size)) > MOST_ELEMENTS {
            let reason = format!("{name} would be {shape:?}, past the limit of 2^32 elements");
            return Err(candle_core::Error::Msg(reason));
        }
        let (stand_in, mut specs) = (Tensor::zeros((), dtype, device)?.broadcast_as(shape)?, self.specs.lock());
        let spec = specs.0.entry(name.into()).or_insert(TensorSpec { stand_in, init, layers: Vec::new() });
        if spec.layers.last() != Some(&self.layer) {
            spec.layers.push(self.layer);
        }
        Ok(spec.stand_in.clone())
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        bail!("{name} was asked for with no shape")
    }

    fn contains_tensor(&self, name: &str) -> bool {
        (self.has_value)(name)
    }
}
