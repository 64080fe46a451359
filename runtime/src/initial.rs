//! Gets a tensor's first value to the rank's device: from a checkpoint, else from the model, else from the seed.

use candle_core::{DType, Device, Error, Result, Shape, Tensor, bail};
use candle_nn::Init;
use girandole_kernels::{Backend, check_size, upload_pieces};

use crate::Role;
use crate::base::{Base, Checksum, Origin};
use crate::device::{kernels, upload};
use crate::parameters::Source;
use crate::random::Drawn;

impl Source<'_, '_> {
    fn has_own_value(&self, name: &str) -> bool {
        self.checkpoint.is_some() && self.model.role(name) != Role::Base
    }

    /// On the host, unless the model gives it elsewhere.
    pub fn stored(&self, name: &str) -> Result<Option<Tensor>> {
        match self.checkpoint.filter(|_| self.has_own_value(name)) {
            Some(checkpoint) => checkpoint.weight(name).map(Some).map_err(Error::wrap),
            None => self.model.initial_value(name),
        }
    }

    /// The value of a tensor that layers will get in `dtype`, and its checksum if it is a base weight.
    pub fn initial(&self, name: &str, hint: Option<(&Shape, Init)>, dtype: DType) -> Result<(Tensor, Option<u32>)> {
        let (role, drawn) = (self.model.role(name), hint.map(|hint| Drawn::named(self.seed, name, hint)));
        // With no master to keep, it need never be on the device in a wider dtype.
        let final_dtype = (!role.is_optimized()).then_some(dtype);
        let mut checksum = (role == Role::Base).then(Checksum::default);
        let gpu = Some(kernels(self.device, dtype, self.composed)).filter(|own| own.backend() == Backend::Cuda);
        let streamed = gpu.and_then(|_| self.stream(name, final_dtype, &mut checksum).transpose()).transpose()?;
        let stored = if streamed.is_none() { self.stored(name)? } else { None };
        let mut uploaded = |value: Tensor| {
            checksum.iter_mut().try_for_each(|checksum| checksum.add(&value))?;
            upload(name, &value.detach().to_dtype(final_dtype.unwrap_or(value.dtype()))?, self.device)
        };
        let (value, origin) = match (streamed, stored, &drawn, gpu) {
            (Some(value), ..) => (value, Origin::Stored),
            (_, Some(value), ..) => (uploaded(value)?, Origin::Stored),
            (.., Some(drawn), None) => (uploaded(drawn.on_host()?)?, Origin::DrawnOnHost),
            (.., Some(Drawn { draw, shape }), Some(gpu)) => {
                (gpu.draw(draw, shape, final_dtype.unwrap_or(DType::F32), self.device)?, Origin::DrawnOnGpu)
            }
            (.., None, _) => bail!("{name} has no initial value, and no shape to draw one with"),
        };
        let Some(checksum) = checksum else { return Ok((value, None)) };
        let saved = self.checkpoint.map(Base::of).transpose().map_err(Error::wrap)?.unwrap_or_default();
        Ok((value, Some(checksum.finish(saved.0.get(name).copied(), origin, drawn.as_ref())?)))
    }

    /// From the model's file through pinned memory, if it is there in a dtype that will do.
    fn stream(&self, name: &str, wanted: Option<DType>, checksum: &mut Option<Checksum>) -> Result<Option<Tensor>> {
        let Some((file, stored)) = self.model.weight_file(name).filter(|_| !self.has_own_value(name)) else {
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
