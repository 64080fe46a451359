//! The named tensors that one rank holds, and the `VarBuilder` that creates them.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use bytesize::ByteSize;
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Shape, Tensor, TensorId, Var, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use girandole_kernels::check_size;
use parking_lot::Mutex;

use crate::held::Held;
use crate::parts::{Stored, view};
use crate::{Checkpoint, Gradient, Model, Role, TensorUse};

/// Where tensors get their first values: a checkpoint, else the model, else the seed.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a, 'm> {
    pub model: &'m dyn Model,
    pub checkpoint: Option<&'a Checkpoint>,
    pub seed: u64,
    pub dtype: DType,
    pub device: &'a Device,
    /// Whether only the composed kernels may run.
    pub composed: bool,
    /// The most bytes that the rank's tensors could take.
    pub capacity: u64,
}

impl<'a, 'm> Source<'a, 'm> {
    /// With no checkpoint and no limit.
    pub fn fresh(model: &'m dyn Model, seed: u64, dtype: DType, device: &'a Device) -> Self {
        Self { model, checkpoint: None, seed, dtype, device, composed: false, capacity: u64::MAX }
    }
}

pub(crate) struct Parameter {
    /// What the optimizer updates and checkpoints hold. Beside a narrow copy, it may have only the elements of `part`.
    pub master: Held,
    /// What layers compute with, if that is narrower than the master.
    pub narrow: Option<Var>,
    pub role: Role,
    pub gradient: Gradient,
    /// The layers on this rank that asked for it, in ascending order.
    pub layers: Vec<usize>,
    /// The elements that this rank updates, if replicas divide them.
    pub part: Option<Range<usize>>,
    /// Of a base weight, as it was given.
    pub checksum: Option<u32>,
}

impl Parameter {
    fn new(value: Tensor, role: Role, dtype: DType) -> Result<Self> {
        let role = if role.is_optimized() && !dtype.is_float() { Role::Frozen } else { role };
        let is_narrow = role.is_optimized() && dtype.size_in_bytes() < 4;
        let converted = value.to_dtype(if is_narrow { DType::F32 } else { dtype })?;
        drop(value);
        let master =
            if role == Role::Base { Held::Constant(converted.contiguous()?) } else { Held::copy_of(&converted)? };
        drop(converted);
        let narrow = is_narrow.then(|| Var::from_tensor(&master.detach().to_dtype(dtype)?)).transpose()?;
        Ok(Self {
            gradient: Gradient::of(&master)?,
            master,
            narrow,
            role,
            layers: Vec::new(),
            part: None,
            checksum: None,
        })
    }

    /// What layers compute with.
    pub fn whole(&self) -> &Tensor {
        self.narrow.as_deref().unwrap_or(&self.master)
    }

    pub fn usage(&self) -> TensorUse {
        let (whole, is_optimized) = (self.whole(), self.role.is_optimized());
        let (elements, element_bytes) = (whole.elem_count(), whole.dtype().size_in_bytes());
        TensorUse { elements, element_bytes, is_optimized, layers: self.layers.clone() }
    }

    pub fn keep_part(&mut self, part: Range<usize>, of_master_too: bool) -> Result<()> {
        if self.narrow.is_some() && of_master_too {
            self.master = Held::copy_of(&view(&self.master, Some(&part))?)?;
        }
        self.part = Some(part);
        Ok(())
    }

    pub fn has_whole_master(&self) -> bool {
        self.master.shape() == self.whole().shape()
    }

    /// All the elements, as exactly as this rank has them.
    pub fn most_exact(&self) -> &Tensor {
        if self.has_whole_master() { &self.master } else { self.whole() }
    }

    /// A view of the master's elements that this rank updates.
    pub fn own_master(&self) -> Result<Tensor> {
        view(&self.master, self.part.as_ref().filter(|_| self.has_whole_master()))
    }

    /// The master, for a file.
    pub fn stored(&self, name: &str) -> Stored {
        let whole = (!self.has_whole_master()).then(|| self.whole().shape().clone());
        Stored { name: name.into(), own: self.master.detach(), whole, dtype: self.master.dtype() }
    }

    pub fn copy(&self) -> Result<Tensor> {
        self.most_exact().detach().copy()?.to_dtype(self.master.dtype())
    }

    /// The tensor that layers get.
    pub fn working(&self) -> Tensor {
        if matches!(self.role, Role::Frozen | Role::Base) { self.whole().detach() } else { self.whole().clone() }
    }

    /// Lets layers see a changed master, which must be whole.
    pub fn refresh(&self) -> Result<()> {
        let Some(narrow) = &self.narrow else { return Ok(()) };
        narrow.set(&self.master.detach().to_dtype(narrow.dtype())?)
    }
}

#[derive(Default)]
pub(crate) struct Parameters {
    pub by_name: BTreeMap<String, Parameter>,
    gradients: HashMap<TensorId, Gradient>,
    bytes: u64,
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

    /// Adds the gradients that candle has found to their sums.
    pub fn add_gradients(&self, found: &GradStore) -> Result<()> {
        let mut with_sum = found.get_ids().filter_map(|&id| self.gradient(id).zip(found.get_id(id)));
        with_sum.try_for_each(|(sum, gradient)| sum.add(gradient))
    }

    pub fn optimized(&self) -> impl Iterator<Item = (&String, &Parameter)> {
        self.by_name.iter().filter(|(_, parameter)| parameter.role.is_optimized())
    }

    /// The buffers of one layer, or of all, as they are now.
    pub fn snapshot_buffers(&self, layer: Option<usize>) -> Result<Buffers> {
        let buffers = self.by_name.values().filter(|parameter| parameter.role == Role::Buffer);
        let buffers = buffers.filter(|buffer| layer.is_none_or(|layer| buffer.layers.contains(&layer)));
        let copy = |buffer: &Parameter| Ok((buffer.master.variable().clone(), buffer.master.detach().copy()?));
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
                if parameters.bytes > self.source.capacity {
                    let [needed, capacity] = [parameters.bytes, self.source.capacity].map(ByteSize);
                    bail!(
                        "with {name}, the rank's weights would take {needed}, but it has {capacity}: use more devices"
                    );
                }
            }
            let (value, checksum) = self.source.initial(name, hint, dtype)?;
            let parameter = Parameter { checksum, ..Parameter::new(value, self.source.model.role(name), dtype)? };
            if parameter.role.is_optimized() {
                parameters.gradients.insert(parameter.working().id(), parameter.gradient.clone());
            }
            parameters.by_name.insert(name.into(), parameter);
        }
        let parameter = parameters.by_name.get_mut(name).expect("it was there, or has just been added");
        if parameter.layers.last() != Some(&self.layer) {
            parameter.layers.push(self.layer);
        }
        let tensor = parameter.working();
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
        matches!(self.source.stored(name), Ok(Some(_)))
    }
}
