//! Reads PEFT's `adapter_config.json`: which layers have an adapter, and its rank and scale in each.

use serde_json::{Value, json};
use tokenizers::utils::SysRegex;

use super::LowRankSizes;
use crate::Result;
use crate::lm::arrangement::name_with_vision;
use crate::lm::config::Config;
use crate::lm::decoder::{Decoder, LowRankSize, Positions, weight_of};

/// Settings that are read, or that change nothing in a finished adapter. Any other must be off.
const KNOWN: [&str; 29] = [
    "alpha_pattern",
    "auto_mapping",
    "base_model_name_or_path",
    "bias",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "init_lora_weights",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "lora_dropout",
    "megatron_core",
    "modules_to_save",
    "modules_to_tie",
    "peft_type",
    "peft_version",
    "qalora_group_size",
    "r",
    "rank_pattern",
    "revision",
    "runtime_config",
    "target_modules",
    "target_parameters",
    "task_type",
    "trainable_token_indices",
    "use_rslora",
];

pub(super) fn read(config: &Config, decoder: &Decoder) -> Result<LowRankSizes> {
    refuse_other_methods(config, decoder)?;
    let (targets, excluded) = (Modules::read(config, "target_modules")?, Modules::read(config, "exclude_modules")?);
    let parameters = Modules::read(config, "target_parameters")?;
    let targets = targets.or(parameters.as_ref().map(|_| Modules::Names(Vec::new())));
    let targets = targets.ok_or_else(|| config.error("it has no target_modules"))?;
    let is_chosen = |name: &str| targets.has(name) && !excluded.as_ref().is_some_and(|excluded| excluded.has(name));
    let is_named = |name: &&str| !matches!(targets, Modules::AllLinear) && is_chosen(name);
    if let Positions::Learned(table) = decoder.positions
        && is_named(&table.trim_end_matches(".weight"))
    {
        return Err(config.error(format!("it adapts {table}, which is not implemented")));
    }
    let (blocks, is_stabilised) = (blocks(config)?, config.flag("use_rslora", false)?);
    let (rank, alpha) = (config.size(&["r"], 8)?, config.positive("lora_alpha")?.unwrap_or(8.0));
    let ranks = Patterns::read(config, "rank_pattern", |section, key| section.size(&[key], rank))?;
    let alphas = Patterns::read(config, "alpha_pattern", |section, key| Ok(section.positive(key)?.unwrap_or(alpha)))?;

    let size_of = |name: &str| {
        let rank = ranks.of(name, config)?.unwrap_or(rank);
        let divisor = if is_stabilised { (rank as f64).sqrt() } else { rank as f64 };
        Ok::<_, crate::Error>(LowRankSize { rank, scale: alphas.of(name, config)?.unwrap_or(alpha) / divisor })
    };

    let mut sizes = LowRankSizes::new();
    for module in decoder.expert_modules().chain(decoder.router_modules()).chain(decoder.linear_modules()) {
        let weight = weight_of(&module.name);
        if parameters.as_ref().is_some_and(|parameters| parameters.has(&weight)) {
            sizes.insert(module.name, size_of(&weight)?);
        }
    }
    let linear =
        decoder.linear_modules().filter(|module| is_chosen(&module.name)).map(|own| (own.name, Some(own.block)));
    for (name, block) in
        linear.chain(decoder.table_modules().into_iter().filter(is_named).map(|name| (name.into(), None)))
    {
        // As in PEFT, a whole name counts whatever its block.
        let is_whole_name = matches!(&targets, Modules::Names(names) if names.contains(&name));
        if blocks.is_empty() || block.is_some_and(|block| blocks.contains(&block)) || is_whole_name {
            sizes.insert(name.clone(), size_of(&name)?);
        }
    }
    if sizes.is_empty() {
        return Err(config.error("its target_modules name no linear layer of this model"));
    }
    Ok(sizes)
}

fn refuse_other_methods(config: &Config, decoder: &Decoder) -> Result<()> {
    if config.find(&["peft_type"]).is_none() {
        return Err(config.error("it has no peft_type, which must be LORA"));
    }
    config.only("peft_type", &[json!("LORA")])?;
    config.only("task_type", &[json!("CAUSAL_LM")])?;
    config.only("bias", &[json!("none")])?;
    // The other ways to start an adapter also change the base model's weights.
    let plain_starts = [json!(true), json!(false), json!("gaussian"), json!("eva"), json!("orthogonal")];
    config.only("init_lora_weights", &plain_starts)?;
    let blocks = super::short_name(decoder.family.blocks);
    config.only("layers_pattern", &[json!(blocks), json!([blocks]), json!(""), json!([])])?;
    let mut others = config.entries.keys().filter(|key| !KNOWN.contains(&key.as_str()));
    others.try_for_each(|key| config.only(key, &[json!(false), json!({}), json!([])]))
}

/// The blocks that are adapted, or none for all.
fn blocks(config: &Config) -> Result<Vec<usize>> {
    let Some((key, value)) = config.find(&["layers_to_transform"]) else { return Ok(Vec::new()) };
    let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let blocks: Option<_> = values.iter().map(|block| block.as_u64()?.try_into().ok()).collect();
    blocks.ok_or_else(|| config.error(format!("{key} is {value}, but must be a block's number or a list of them")))
}

pub(super) fn ends_in(module: &str, end: &str) -> bool {
    module.strip_suffix(end).is_some_and(|start| start.is_empty() || start.ends_with('.'))
}

/// A regular expression that must match a whole name.
fn whole_name(pattern: &str, config: &Config, key: &str) -> Result<SysRegex> {
    SysRegex::new(&format!("^(?:{pattern})$")).map_err(|error| config.error(format!("{key} has {pattern:?}: {error}")))
}

enum Modules {
    AllLinear,
    /// The ends of names.
    Names(Vec<String>),
    Pattern(SysRegex),
}

impl Modules {
    fn read(config: &Config, key: &str) -> Result<Option<Self>> {
        let Some((_, value)) = config.find(&[key]) else { return Ok(None) };
        Ok(Some(match value {
            Value::String(text) if text.eq_ignore_ascii_case("all-linear") => Self::AllLinear,
            Value::String(pattern) => Self::Pattern(whole_name(pattern, config, key)?),
            _ => Self::Names(serde_json::from_value(value.clone()).map_err(|_| {
                config.error(format!("{key} is {value}, but must be a list of names or a regular expression"))
            })?),
        }))
    }

    /// Under its name in the text model, or within one with vision.
    fn has(&self, module: &str) -> bool {
        self.has_name(module) || (!matches!(self, Self::AllLinear) && self.has_name(&name_with_vision(module)))
    }

    fn has_name(&self, module: &str) -> bool {
        match self {
            Self::AllLinear => true,
            Self::Names(names) => names.iter().any(|name| ends_in(module, name)),
            Self::Pattern(pattern) => pattern.find_iter(module).next().is_some(),
        }
    }
}

/// Values for the modules whose names end in a regular expression.
struct Patterns<T> {
    key: &'static str,
    values: Vec<(SysRegex, T)>,
}

impl<T: Copy + PartialEq> Patterns<T> {
    fn read(config: &Config, key: &'static str, value: impl Fn(&Config, &str) -> Result<T>) -> Result<Self> {
        let Some(section) = config.section(key)? else { return Ok(Self { key, values: Vec::new() }) };
        let entry = |end: &String| Ok((whole_name(&format!(r"(.*\.)?({end})"), config, key)?, value(&section, end)?));
        Ok(Self { key, values: section.entries.keys().map(entry).collect::<Result<_>>()? })
    }

    /// PEFT takes the first match, but sorts the keys when it saves, so several values leave the right one unknown.
    fn of(&self, module: &str, config: &Config) -> Result<Option<T>> {
        let mut found = self.values.iter().filter(|(pattern, _)| pattern.find_iter(module).next().is_some());
        let first = found.next().map(|&(_, value)| value);
        if found.any(|&(_, other)| Some(other) != first) {
            return Err(config.error(format!("{} gives {module} more than one value", self.key)));
        }
        Ok(first)
    }
}
