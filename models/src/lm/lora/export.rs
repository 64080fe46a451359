//! Writes an adapter as a PEFT folder, or added into the base model's weights.

use candle_core::{DType, Tensor};
use girandole_comm::Communicator;
use girandole_runtime::{Export, Trained};
use serde_json::{Value, json};

use super::{Adapter, PREFIX, WEIGHTS, is_adapters};
use crate::Result;
use crate::lm::{LanguageModel, Shapes};

impl Adapter {
    /// `base` is the base model's folder or hub id.
    pub(in crate::lm) fn config_text(&self, base: Option<&str>) -> String {
        let mut config = self.config.entries.clone();
        config.insert("base_model_name_or_path".into(), json!(base));
        config.insert("inference_mode".into(), json!(true));
        config.remove("revision");
        format!("{:#}\n", Value::Object(config))
    }
}

impl LanguageModel {
    /// The shapes of the adapter's tensors, and of the base's.
    fn shapes_apart(&self) -> (Shapes, Shapes) {
        self.shapes().into_iter().partition(|(name, _)| is_adapters(name))
    }

    pub(in crate::lm) fn write_adapted(
        &self,
        export: &Export,
        merges: bool,
        trained: &Trained,
        comm: Option<&Communicator>,
    ) -> Result<()> {
        let (adapters, base) = self.shapes_apart();
        if merges {
            let read =
                |name: &str| if is_adapters(name) { weight(trained, name) } else { self.base_weight(name, trained) };
            return Ok(export.write_computed(comm, None, &base, |name| self.merged(name, read))?);
        }
        let shapes = adapters.into_iter().map(|(name, shape)| (format!("{PREFIX}{name}"), shape)).collect();
        Ok(export.write_computed(comm, Some(WEIGHTS), &shapes, |name| weight(trained, &name[PREFIX.len()..]))?)
    }

    pub(in crate::lm) fn write_merged_files(&self, export: &Export) -> Result<()> {
        let read = |name: &str| {
            let missing = || girandole_runtime::Error::Invalid(format!("no file has {name}, so it cannot be merged"));
            self.weights.as_ref().ok_or_else(missing)?.read(name)?.ok_or_else(missing)
        };
        Ok(export.write_computed(None, None, &self.shapes_apart().1, |name| self.merged(name, read))?)
    }

    /// Refuses a run's weights unless it had this base model. It reads all of that, a tensor at a time.
    pub(in crate::lm) fn check_base(&self, trained: &Trained) -> Result<()> {
        let mut base = self.tensors.0.keys().filter(|name| !is_adapters(name));
        Ok(base.try_for_each(|name| self.base_weight(name, trained).map(drop))?)
    }

    /// From the model's files, since a rank may hold it rounded to bf16.
    fn base_weight(&self, name: &str, trained: &Trained) -> girandole_runtime::Result<Tensor> {
        let spec = &self.tensors.0[name];
        trained.base_weight(self, name, spec.stand_in.shape().clone(), spec.init)
    }

    fn merged(
        &self,
        name: &str,
        read: impl Fn(&str) -> girandole_runtime::Result<Tensor>,
    ) -> girandole_runtime::Result<Tensor> {
        let base = read(name)?;
        let adapter = name.strip_suffix(".weight").and_then(|module| self.decoder.adapters.get_key_value(module));
        let Some((module, size)) = adapter else { return Ok(base) };
        let [down, up] = ["A", "B"].map(|part| read(&format!("{module}.lora_{part}.weight")));
        let change = (up?.to_dtype(DType::F32)?.matmul(&down?.to_dtype(DType::F32)?)? * size.scale)?;
        Ok((base.to_dtype(DType::F32)? + if self.decoder.family.inputs_first { change.t()? } else { change })?)
    }
}

fn weight(trained: &Trained, name: &str) -> girandole_runtime::Result<Tensor> {
    let missing = || girandole_runtime::Error::Invalid(format!("the run has no {name}: it is of another model"));
    Ok(trained.weights.get(name).ok_or_else(missing)?.to_dtype(DType::F32)?)
}
