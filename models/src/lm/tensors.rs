//! Finds a model's tensors by building its layers with no weights.

use std::collections::BTreeMap;

use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use girandole_runtime::Model;
use parking_lot::Mutex;

use super::LanguageModel;
use super::config::Config;
use crate::Result;

const TENSOR_LIMIT: usize = 1 << 32;

/// The shape of each of a model's tensors.
pub(super) type Shapes = BTreeMap<String, Vec<usize>>;

pub(super) struct Uses {
    /// Those that ask for the tensor.
    pub layers: Vec<usize>,
    /// How it is drawn if the model has no weights.
    pub init: Init,
}

impl LanguageModel {
    /// A layer that cannot be built is an error in `config`.
    pub(super) fn find_tensors(self, config: &Config) -> Result<Self> {
        let (mut shapes, mut uses) = (Shapes::new(), BTreeMap::new());
        for index in 0..self.layer_count() {
            let own = Mutex::new(Vec::new());
            let vb = VarBuilder::from_backend(Box::new(ShapeRecorder(&own)), DType::F32, Device::Cpu);
            self.build_layer(index, vb).map_err(|error| config.error(error))?;
            for (name, shape, init) in own.into_inner() {
                uses.entry(name.clone()).or_insert(Uses { layers: Vec::new(), init }).layers.push(index);
                shapes.insert(name, shape.into_dims());
            }
        }
        Ok(Self { shapes, uses, ..self })
    }
}

/// Notes what the layers ask for, and gives them tensors that take no memory.
struct ShapeRecorder<'a>(&'a Mutex<Vec<(String, Shape, Init)>>);

impl SimpleBackend for ShapeRecorder<'_> {
    fn get(&self, shape: Shape, name: &str, init: Init, dtype: DType, device: &Device) -> candle_core::Result<Tensor> {
        if shape.dims().iter().fold(1usize, |count, &size| count.saturating_mul(size)) > TENSOR_LIMIT {
            return Err(candle_core::Error::Msg(format!("{name} would be {shape:?}, past the limit of 2^32 elements")));
        }
        self.0.lock().push((name.into(), shape.clone(), init));
        Tensor::zeros((), dtype, device)?.broadcast_as(shape)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> candle_core::Result<Tensor> {
        candle_core::bail!("{name} was asked for with no shape")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        false
    }
}
