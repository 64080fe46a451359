//! Writes an adapter as a PEFT folder, or added into the base model's weights.

use std::collections::BTreeMap;

use candle_core::{DType, Tensor};
use girandole_comm::Communicator;
use girandole_runtime::{Export, Model, Trained};
use serde_json::{Value, json};

use super::whole::stored_name;
use super::{Adapter, PREFIX, TOKEN_ROWS, WEIGHTS, experts, is_adapters, vision};
use crate::Result;
use crate::lm::arrangement::name_with_vision;
use crate::lm::decoder::module_of;
use crate::lm::{HEAD, LanguageModel, Shapes};

impl Adapter {
    /// `base` is the base model's folder or hub id.
    pub(in crate::lm) fn config_text(&self, base: Option<&str>, has_vision: bool) -> String {
        let mut config = self.config.entries.clone();
        config.insert("base_model_name_or_path".into(), json!(base));
        config.insert("inference_mode".into(), json!(true));
        config.remove("revision");
        if has_vision && self.config.find(&["exclude_modules"]).is_none() {
            config.insert("exclude_modules".into(), json!(vision::OTHER_MODULES));
        }
        format!("{:#}\n", Value::Object(config))
    }
}

impl LanguageModel {
    fn shapes_where(&self, is_wanted: impl Fn(&str) -> bool) -> Shapes {
        self.shapes().into_iter().filter(|(name, _)| is_wanted(name)).collect()
    }

    pub(in crate::lm) fn write_adapted(
        &self,
        export: &Export,
        merges: bool,
        trained: &Trained,
        comm: Option<&Communicator>,
    ) -> Result<()> {
        if merges {
            let read = |name: &str| {
                if self.is_in_adapter(name) { weight(trained, name) } else { self.base_weight(name, trained) }
            };
            let shapes = self.shapes_where(|name| !is_adapters(name));
            return Ok(export.write_computed(comm, None, &shapes, |name| self.merged(name, read))?);
        }
        let (mut shapes, table) = (self.shapes_where(|name| self.is_in_adapter(name)), self.decoder.family.token_table);
        // PEFT looks for both names of a tied table.
        let of_head = |name: String| if name == HEAD && self.decoder.tied { table.into() } else { name };
        shapes.extend(shapes.get(table).filter(|_| self.decoder.tied).map(|shape| (HEAD.into(), shape.clone())));
        let stored = |name: &str| match stored_name(name, &self.decoder) {
            stored if self.has_vision() => format!("{PREFIX}{}", name_with_vision(&stored)),
            stored => format!("{PREFIX}{stored}"),
        };
        let names: BTreeMap<_, _> = shapes.keys().map(|name| (stored(name), of_head(name.clone()))).collect();
        let shapes =
            shapes.into_iter().map(|(name, shape)| (stored(&name), experts::stored_shape(&name, shape))).collect();
        let value = |stored: &str| Ok(experts::stored(stored, weight(trained, &names[stored])?)?);
        Ok(export.write_computed(comm, Some(WEIGHTS), &shapes, value)?)
    }

    pub(in crate::lm) fn write_merged_files(&self, export: &Export) -> Result<()> {
        let read = |name: &str| {
            let missing = || girandole_runtime::Error::Invalid(format!("no file has {name}, so it cannot be merged"));
            match self.decoded(name, |words| self.initial_value(words)?.ok_or_else(missing))? {
                Some(decoded) => Ok(decoded),
                None => self.weights.as_ref().ok_or_else(missing)?.read(name)?.ok_or_else(missing),
            }
        };
        Ok(export.write_computed(None, None, &self.shapes_where(|name| !is_adapters(name)), |name| {
            self.merged(name, read)
        })?)
    }

    /// Refuses a run's weights unless it had this base model. It reads all of that, a tensor at a time.
    pub(in crate::lm) fn check_base(&self, trained: &Trained) -> Result<()> {
        let mut base = self.tensors.0.keys().filter(|name| !self.is_in_adapter(name));
        Ok(base.try_for_each(|name| self.base_weight(name, trained).map(drop))?)
    }

    /// From the model's files, since a rank may hold it rounded to bf16. One in 4 bits is decoded from those.
    fn base_weight(&self, name: &str, trained: &Trained) -> girandole_runtime::Result<Tensor> {
        let spec = &self.tensors.0[name];
        let read = |name: &str| trained.base_weight(self, name, spec.stand_in.shape().clone(), spec.init);
        self.decoded(name, read)?.map_or_else(|| read(name), Ok)
    }

    fn merged(
        &self,
        name: &str,
        read: impl Fn(&str) -> girandole_runtime::Result<Tensor>,
    ) -> girandole_runtime::Result<Tensor> {
        let (base, module) = (read(name)?, module_of(name));
        let part =
            |end: &str| Ok::<_, girandole_runtime::Error>(read(&format!("{module}{end}"))?.to_dtype(DType::F32)?);
        if let Some(tokens) = self.decoder.token_rows.get(module) {
            let (table, rows) = (base.to_dtype(DType::F32)?.copy()?, part(TOKEN_ROWS)?);
            for (at, &token) in tokens.iter().enumerate() {
                table.slice_set(&rows.narrow(0, at, 1)?, 0, token as usize)?;
            }
            return Ok(table);
        }
        let Some(size) = self.decoder.adapters.get(module) else { return Ok(base) };
        let change = match name == self.decoder.family.token_table {
            true => part(".lora_embedding_B")?.matmul(&part(".lora_embedding_A")?)?,
            false => {
                let (up, down) = (part(".lora_B.weight")?, part(".lora_A.weight")?);
                // Experts have a pair of factors each.
                up.matmul(&down.reshape([&up.dims()[..up.rank() - 2], &[size.rank, down.dim(1)?]].concat())?)?
            }
        };
        let is_turned =
            name == self.decoder.family.token_table || (self.decoder.is_inputs_first(module) && name != HEAD);
        Ok((base.to_dtype(DType::F32)? + (if is_turned { change.t()? } else { change } * size.scale)?)?)
    }
}

fn weight(trained: &Trained, name: &str) -> girandole_runtime::Result<Tensor> {
    let missing = || girandole_runtime::Error::Invalid(format!("the run has no {name}: it is of another model"));
    Ok(trained.weights.get(name).ok_or_else(missing)?.to_dtype(DType::F32)?)
}
