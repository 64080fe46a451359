//! Gets a tensor's first value to the rank's device: from a checkpoint, else from the model, else from the seed.

use candle_core::{DType, Device, Error, Result, Shape, Tensor, bail};
use candle_nn::Init;
use girandole_kernels::{Backend, check_size, upload_pieces};

use super::checksum::{Base, Checksum, Provenance};
use super::{Drawn, Host, Parameter};
use crate::device::{kernels, upload};
use crate::model::{Model, Role};
use crate::storage::Checkpoint;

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
    /// It is there if anything is offloaded.
    pub host: Option<&'a Host>,
}

impl<'a, 'm> Source<'a, 'm> {
    /// With no checkpoint and no limit.
    pub fn fresh(model: &'m dyn Model, seed: u64, dtype: DType, device: &'a Device) -> Self {
        Self { model, checkpoint: None, seed, dtype, device, composed: false, capacity: u64::MAX, host: None }
    }
}

impl Source<'_, '_> {
    fn checkpoint_for(&self, name: &str) -> Option<&Checkpoint> {
        self.checkpoint.filter(|_| !self.model.role(name).is_base())
    }

    /// Whether it need not be drawn.
    pub fn has_value(&self, name: &str) -> bool {
        match self.checkpoint_for(name) {
            Some(checkpoint) => checkpoint.form(name).is_ok(),
            None if self.model.pretrained().is_some_and(|weights| weights.contains(name)) => true,
            None => matches!(self.model.initial_value(name), Ok(Some(_))),
        }
    }

    /// On the host, unless the model gives it elsewhere.
    pub(super) fn stored(&self, name: &str) -> Result<Option<Tensor>> {
        let from_file = match (self.checkpoint_for(name), self.model.pretrained()) {
            (Some(checkpoint), _) => checkpoint.weight(name).map(Some),
            (_, Some(weights)) => weights.read(name),
            _ => Ok(None),
        };
        from_file
            .map_err(|error| Error::Msg(error.to_string()))?
            .map_or_else(|| self.model.initial_value(name), |value| Ok(Some(value)))
    }

    /// A tensor that layers will get in `dtype`.
    pub(super) fn parameter(&self, name: &str, hint: Option<(&Shape, Init)>, dtype: DType) -> Result<Parameter> {
        let (role, drawn) = (self.model.role(name), hint.map(|hint| Drawn::named(self.seed, name, hint)));
        // With no master to keep, it need never be on the device in a wider dtype.
        let final_dtype = (!role.is_optimized()).then_some(dtype);
        let mut checksum = role.is_base().then(Checksum::default);
        let gpu = Some(kernels(self.device, dtype, self.composed)).filter(|own| own.backend() == Backend::Cuda);
        let streamed = gpu.and_then(|_| self.stream(name, final_dtype, &mut checksum).transpose()).transpose()?;
        let stored = if streamed.is_none() { self.stored(name)? } else { None };
        let is_lent = role.is_base() && stored.as_ref().is_some_and(|value| !value.device().is_cpu());
        let mut uploaded = |value: Tensor| {
            checksum.iter_mut().try_for_each(|checksum| checksum.add(&value))?;
            upload(name, &value.detach().to_dtype(final_dtype.unwrap_or(value.dtype()))?, self.device)
        };
        let (value, provenance) = match (streamed, stored, &drawn, gpu) {
            (Some(value), ..) => (value, Provenance::Stored),
            (_, Some(value), ..) => (uploaded(value)?, Provenance::Stored),
            _ if role == Role::Base => bail!(
                "{name} has Role::Base, so it would never be trained, but the model gives it no value. Give one, or \
                 another role"
            ),
            (.., Some(drawn), None) => (uploaded(drawn.on_host()?)?, Provenance::DrawnOnHost),
            (.., Some(Drawn { draw, shape }), Some(gpu)) => {
                (gpu.draw(draw, shape, final_dtype.unwrap_or(DType::F32), self.device)?, Provenance::DrawnOnGpu)
            }
            (.., None, _) => bail!("{name} has no initial value, and no shape to draw one with"),
        };
        let mut parameter = Parameter::new(value, role, dtype)?;
        parameter.parking.is_lent = is_lent;
        parameter.park_state(self.host, Vec::new())?;
        parameter.is_drawn = provenance != Provenance::Stored;
        if let Some(checksum) = checksum {
            let saved = self.checkpoint.map(Base::of).transpose().map_err(Error::wrap)?.unwrap_or_default();
            parameter.checksum = Some(checksum.finish(saved.0.get(name).copied(), provenance, drawn.as_ref())?);
        }
        Ok(parameter)
    }

    /// From the model's file through pinned memory, if it is there in a dtype that will do.
    fn stream(&self, name: &str, wanted: Option<DType>, checksum: &mut Option<Checksum>) -> Result<Option<Tensor>> {
        let Some((file, stored)) =
            self.model.pretrained().filter(|_| self.checkpoint_for(name).is_none()).and_then(|all| all.place(name))
        else {
            return Ok(None);
        };
        let (dtype, dims) = file.form(stored).map_err(Error::wrap)?;
        if wanted.is_some_and(|wanted| wanted != dtype) {
            return Ok(None);
        }
        check_size(name, dims, self.device)?;
        let mut read = file.reader(stored).map_err(Error::wrap)?;
        upload_pieces(&dims.into(), dtype, self.device, &mut |bytes| {
            read(bytes).map_err(Error::wrap)?;
            let values = || Tensor::from_raw_buffer(bytes, dtype, &[bytes.len() / dtype.size_in_bytes()], &Device::Cpu);
            checksum.iter_mut().try_for_each(|checksum| checksum.add(&values()?))
        })
    }
}
