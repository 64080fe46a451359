//! The `VarBuilder` that layers are built with.

use bytesize::ByteSize;
use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use girandole_kernels::check_size;
use parking_lot::Mutex;

use super::{Parameters, Source};
use crate::error::Error;

impl Parameters {
    /// Runs `build` with a `VarBuilder` that records here what `layer` asks for.
    pub fn record<T>(&mut self, source: Source, layer: usize, build: impl FnOnce(VarBuilder) -> T) -> T {
        let backend = Backend { parameters: Mutex::new(self), source, layer };
        build(VarBuilder::from_backend(Box::new(backend), source.dtype, source.device.clone()))
    }
}

struct Backend<'a> {
    parameters: Mutex<&'a mut Parameters>,
    source: Source<'a, 'a>,
    layer: usize,
}

impl Backend<'_> {
    fn tensor(&self, name: &str, hint: Option<(&Shape, Init)>, dtype: DType) -> Result<Tensor> {
        let mut parameters = self.parameters.lock();
        if !parameters.by_name.contains_key(name) {
            if let Some((shape, _)) = hint {
                check_size(name, shape.dims(), self.source.device)?;
                let bytes =
                    shape.dims().iter().fold(dtype.size_in_bytes() as u64, |all, &n| all.saturating_mul(n as u64));
                parameters.bytes = parameters.bytes.saturating_add(bytes);
                if parameters.bytes > self.source.capacity && self.source.host.is_none_or(|host| !host.offload.weights)
                {
                    let [needed, capacity] = [parameters.bytes, self.source.capacity].map(ByteSize);
                    bail!(
                        "with {name}, the rank's weights would take {needed}, but it has {capacity}: use more devices"
                    );
                }
            }
            let parameter = self.source.parameter(name, hint, dtype)?;
            if parameter.role.is_optimized() {
                parameters.gradients.insert(parameter.working().id(), parameter.gradient.clone());
            }
            parameters.by_name.insert(name.into(), parameter);
        }
        let parameter = parameters.by_name.get_mut(name).expect("it was there, or has just been added");
        parameter.unpark_weight()?;
        if parameter.layers.last() != Some(&self.layer) {
            parameter.layers.push(self.layer);
        }
        let tensor = parameter.working();
        match (hint, self.source.checkpoint) {
            (Some((shape, _)), checkpoint) if shape != tensor.shape() => {
                let reason = format!("{name} has the shape {:?}, but a layer needs {shape:?}", tensor.dims());
                let Some(checkpoint) = checkpoint else { bail!("{reason}") };
                Err(candle_core::Error::wrap(Error::foreign(checkpoint.path(), reason)))
            }
            _ if tensor.dtype() != dtype => bail!("{name} is asked for both as {:?} and as {dtype:?}", tensor.dtype()),
            _ => Ok(tensor),
        }
    }
}

impl SimpleBackend for Backend<'_> {
    fn get(&self, shape: Shape, name: &str, init: Init, dtype: DType, _: &Device) -> Result<Tensor> {
        self.tensor(name, Some((&shape, init)), dtype)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, _: &Device) -> Result<Tensor> {
        self.tensor(name, None, dtype)
    }

    // Only stored values count: what other layers have asked for depends on the partition.
    fn contains_tensor(&self, name: &str) -> bool {
        self.source.has_value(name)
    }
}
