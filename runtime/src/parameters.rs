//! The named tensors that one rank holds, and the `VarBuilder` that creates them.

use std::collections::{BTreeMap, HashMap};

use candle_core::{DType, Device, Result, Shape, Tensor, TensorId, Var, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use girandole_kernels::check_size;
use parking_lot::Mutex;

use crate::device::upload;
use crate::random::draw;
use crate::{Checkpoint, Gradient, Key, Model, Role};

/// Where tensors get their first values: a checkpoint, else the model, else the seed.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a> {
    pub model: &'a dyn Model,
    pub checkpoint: Option<&'a Checkpoint>,
    pub seed: u64,
    pub dtype: DType,
    pub device: &'a Device,
    /// Whether only the composed kernels may run.
    pub composed: bool,
}

pub(crate) struct Parameter {
    /// What the optimizer updates and checkpoints hold.
    pub master: Var,
    /// What layers compute with, if that is narrower than the master.
    pub narrow: Option<Var>,
    pub role: Role,
    pub gradient: Gradient,
    /// The first layer on this rank that asked for it.
    pub layer: usize,
}

impl Parameter {
    fn new(value: &Tensor, role: Role, dtype: DType, layer: usize) -> Result<Self> {
        let role = if role.is_optimized() && !dtype.is_float() { Role::Frozen } else { role };
        let is_narrow = role.is_optimized() && dtype.size_in_bytes() < 4;
        let master = Var::from_tensor(&value.to_dtype(if is_narrow { DType::F32 } else { dtype })?)?;
        let narrow = is_narrow.then(|| Var::from_tensor(&value.to_dtype(dtype)?)).transpose()?;
        Ok(Self { gradient: Gradient::of(&master), master, narrow, role, layer })
    }

    /// The tensor that layers get.
    fn working(&self) -> Tensor {
        let var = self.narrow.as_ref().unwrap_or(&self.master);
        if self.role == Role::Frozen { var.as_detached_tensor() } else { var.as_tensor().clone() }
    }

    /// Lets layers see a changed master.
    pub fn refresh(&self) -> Result<()> {
        let Some(narrow) = &self.narrow else { return Ok(()) };
        narrow.set(&self.master.as_detached_tensor().to_dtype(narrow.dtype())?)
    }
}

#[derive(Default)]
pub(crate) struct Parameters {
    pub by_name: BTreeMap<String, Parameter>,
    gradients: HashMap<TensorId, Gradient>,
}

impl Parameters {
    /// Runs `build` with a `VarBuilder` that records here what `layer` asks for.
    pub fn record<T>(&mut self, source: Source, layer: usize, build: impl FnOnce(VarBuilder) -> T) -> T {
        let backend = Backend { parameters: Mutex::new(self), source, layer };
        build(VarBuilder::from_backend(Box::new(backend), source.dtype, source.device.clone()))
    }

    /// The gradient sum of a tensor that layers were given, if it is optimized.
    pub fn gradient(&self, id: TensorId) -> Option<&Gradient> {
        self.gradients.get(&id)
    }

    pub fn optimized(&self) -> impl Iterator<Item = (&String, &Parameter)> {
        self.by_name.iter().filter(|(_, parameter)| parameter.role.is_optimized())
    }

    /// The buffers as they are now.
    pub fn snapshot_buffers(&self) -> Result<Buffers> {
        let buffers = self.by_name.values().filter(|parameter| parameter.role == Role::Buffer);
        let copy = |buffer: &Parameter| Ok((buffer.master.clone(), buffer.master.as_detached_tensor().copy()?));
        buffers.map(copy).collect::<Result<_>>().map(Buffers)
    }
}

/// Copies of the buffers, with which to undo a forward pass that must leave no trace.
#[derive(Default)]
pub(crate) struct Buffers(Vec<(Var, Tensor)>);

impl Buffers {
    pub fn restore(&self) -> Result<()> {
        self.0.iter().try_for_each(|(buffer, saved)| buffer.set(saved))
    }
}

struct Backend<'a> {
    parameters: Mutex<&'a mut Parameters>,
    source: Source<'a>,
    layer: usize,
}

impl Backend<'_> {
    fn stored(&self, name: &str) -> Result<Option<Tensor>> {
        match self.source.checkpoint {
            Some(checkpoint) => checkpoint.weight(name).map(Some).map_err(candle_core::Error::wrap),
            None => self.source.model.initial_value(name),
        }
    }

    fn tensor(&self, name: &str, hint: Option<(&Shape, Init)>, dtype: DType) -> Result<Tensor> {
        let mut parameters = self.parameters.lock();
        if !parameters.by_name.contains_key(name) {
            hint.map_or(Ok(()), |(shape, _)| check_size(name, shape.dims(), self.source.device))?;
            let value = match (self.stored(name)?, hint) {
                (Some(value), _) => value,
                (None, Some((shape, init))) => draw(Key::new(self.source.seed).with_text(name), init, shape)?,
                (None, None) => bail!("{name} has no initial value, and no shape to draw one with"),
            };
            let value = upload(name, &value.detach(), self.source.device)?;
            let parameter = Parameter::new(&value, self.source.model.role(name), dtype, self.layer)?;
            if parameter.role.is_optimized() {
                parameters.gradients.insert(parameter.working().id(), parameter.gradient.clone());
            }
            parameters.by_name.insert(name.into(), parameter);
        }
        let tensor = parameters.by_name[name].working();
        match (hint, self.source.checkpoint) {
            (Some((shape, _)), checkpoint) if shape != tensor.shape() => {
                let reason = format!("{name} has the shape {:?}, but a layer needs {shape:?}", tensor.dims());
                let Some(checkpoint) = checkpoint else { bail!("{reason}") };
                Err(candle_core::Error::wrap(crate::Error::foreign(checkpoint.path(), reason)))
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
        matches!(self.stored(name), Ok(Some(_)))
    }
}
