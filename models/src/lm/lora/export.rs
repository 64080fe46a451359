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
    pub(in crate::lm) fn export_adapted(
        &self,
        export: &Export,
        trained: &Trained,
        comm: Option<&Communicator>,
    ) -> Result<()> {
        let (adapters, base): (Shapes, Shapes) = self.shapes().into_iter().partition(|(name, _)| is_adapters(name));
        if self.adapter.as_ref().is_some_and(|adapter| adapter.merges) {
            return Ok(export.write_computed(comm, None, &base, |name| self.merged(name, trained))?);
        }
        let shapes = adapters.into_iter().map(|(name, shape)| (format!("{PREFIX}{name}"), shape)).collect();
        Ok(export.write_computed(comm, Some(WEIGHTS), &shapes, |name| weight(trained, &name[PREFIX.len()..]))?)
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

    fn merged(&self, name: &str, trained: &Trained) -> girandole_runtime::Result<Tensor> {
        let base = self.base_weight(name, trained)?;
        let adapter = name.strip_suffix(".weight").and_then(|module| self.decoder.adapters.get_key_value(module));
        let Some((module, size)) = adapter else { return Ok(base) };
        let [down, up] = ["A", "B"].map(|part| weight(trained, &format!("{module}.lora_{part}.weight")));
        let change = (up?.matmul(&down?)? * size.scale)?;
        Ok((base.to_dtype(DType::F32)? + if self.decoder.family.inputs_first { change.t()? } else { change })?)
    }
}

fn weight(trained: &Trained, name: &str) -> girandole_runtime::Result<Tensor> {
    let missing = || girandole_runtime::Error::Invalid(format!("the run has no {name}: it is of another model"));
    Ok(trained.weights.get(name).ok_or_else(missing)?.to_dtype(DType::F32)?)
}
