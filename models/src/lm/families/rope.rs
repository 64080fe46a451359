//! The rotary embedding, from a config.

use std::f64::consts::TAU;

use serde_json::{Map, Value, json};

use crate::Result;
use crate::lm::config::Config;
use crate::lm::decoder::Positions;

/// transformers 5 keeps all of this under `rope_parameters`. Earlier versions have `rope_theta` and `rope_scaling`.
fn settings(config: &Config) -> Result<Config> {
    let mut rope = config.clone();
    rope.entries.retain(|key, _| key == "rope_theta" || key == "partial_rotary_factor");
    let section = |key: &str| {
        let Some(Config { mut entries, .. }) = config.section(key)? else { return Ok(None) };
        entries.retain(|_, value| !value.is_null());
        let kind = entries.remove("type").filter(|_| !entries.contains_key("rope_type"));
        entries.extend(kind.map(|kind| ("rope_type".into(), kind)));
        Ok::<_, crate::Error>(Some(rope.entries.clone().into_iter().chain(entries).collect::<Map<_, _>>()))
    };
    rope.entries = match (section("rope_parameters")?, section("rope_scaling")?) {
        (Some(new), Some(old)) if new != old => {
            let [new, old] = [new, old].map(Value::Object);
            return Err(config.error(format!("rope_parameters is {new}, but rope_scaling is {old}: keep only one")));
        }
        (new, old) => new.or(old).unwrap_or(rope.entries),
    };
    rope.entries.retain(|_, value| !value.is_null());
    Ok(rope)
}

/// Rewrites a config's settings in the earlier form, which transformers 4 and 5 both read.
pub(super) fn in_earlier_form(config: &mut Config) -> Result<()> {
    let mut scaling = settings(config)?.entries;
    config.entries.retain(|key, _| key != "rope_parameters" && key != "rope_scaling");
    config.entries.extend(scaling.remove_entry("rope_theta"));
    scaling.remove("partial_rotary_factor");
    if scaling.get("rope_type").is_some_and(|kind| kind != "default") {
        config.entries.insert("rope_scaling".into(), scaling.into());
    }
    Ok(())
}

/// How many of a head's elements turn. With no `default` share, they must be all.
pub(super) fn turned_width(config: &Config, head_width: usize, default: Option<f64>) -> Result<usize> {
    const KEY: &str = "partial_rotary_factor";
    let rope = settings(config)?;
    let Some(default) = default else { return rope.only(KEY, &[json!(1)]).map(|()| head_width) };
    match (rope.positive(KEY)?.unwrap_or(default) * head_width as f64) as usize {
        width if width > 0 && width <= head_width && width.is_multiple_of(2) => Ok(width),
        width => {
            Err(rope
                .error(format!("{KEY} would turn {width} of a head's {head_width} elements, which are no pairs of it")))
        }
    }
}

/// For heads of which `head_width` elements turn. Also returns the most tokens in a row, for a config that gives `context`.
pub(super) fn read(config: &Config, head_width: usize, context: usize) -> Result<(Positions, usize)> {
    let rope = settings(config)?;
    if let Some((key, _)) = rope.entries.iter().find(|(_, value)| value.is_object()) {
        return Err(rope.error(format!("rope_parameters has settings for {key}, which is not implemented")));
    }
    let kind = rope.find(&["rope_type"]).map_or(json!("default"), |(_, kind)| kind.clone());
    let needed =
        |key: &str| rope.positive(key)?.ok_or_else(|| rope.error(format!("rope_type is {kind}, which needs {key}")));
    const ORIGINAL: &str = "original_max_position_embeddings";
    let original = config.positive(ORIGINAL)?.or(rope.positive(ORIGINAL)?).unwrap_or(context as f64);
    let theta = rope.positive("rope_theta")?.unwrap_or(10000.0);
    let plain = |pair: usize| theta.powf(-2.0 * pair as f64 / head_width as f64);
    // Slow waves are stretched by the factor, fast ones are kept, and those between are blended.
    let blended = |factor: f64, kept: &dyn Fn(usize) -> f64| {
        (0..head_width / 2).map(|pair| (plain(pair) * (kept(pair) + (1.0 - kept(pair)) / factor)) as f32).collect()
    };
    Ok(match kind.as_str() {
        // `dynamic` changes nothing until a row is longer than the context.
        Some("default" | "dynamic") => (Positions::Rotary(blended(1.0, &|_| 1.0), 1.0), context),
        Some("linear") => (Positions::Rotary(blended(needed("factor")?, &|_| 0.0), 1.0), context),
        Some("llama3") => {
            let (low, high) = (needed("low_freq_factor")?, needed("high_freq_factor")?);
            let kept = |pair| {
                let turns = original * plain(pair) / TAU;
                if turns >= high { 1.0 } else { ((turns - low) / (high - low)).max(0.0) }
            };
            (Positions::Rotary(blended(needed("factor")?, &kept), 1.0), context)
        }
        Some("yarn") => {
            let factor = rope.positive("factor")?.unwrap_or(context as f64 / original);
            let pair_with = |key, turns| {
                let turns = rope.positive(key)?.unwrap_or(turns);
                Ok::<_, crate::Error>(head_width as f64 * (original / (turns * TAU)).ln() / (2.0 * theta.ln()))
            };
            let (mut first, mut last) = (pair_with("beta_fast", 32.0)?, pair_with("beta_slow", 1.0)?);
            if rope.flag("truncate", true)? {
                (first, last) = (first.floor(), last.ceil());
            }
            let (first, last) = (first.max(0.0), last.min(head_width as f64 - 1.0));
            let width = if first == last { 0.001 } else { last - first };
            let kept = |pair: usize| 1.0 - ((pair as f64 - first) / width).clamp(0.0, 1.0);
            let scale_at = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
            let weight = |key: &str| rope.entries.get(key).and_then(Value::as_f64).filter(|&weight| weight != 0.0);
            let scale = weight("mscale")
                .zip(weight("mscale_all_dim"))
                .map_or(scale_at(1.0), |(own, all)| scale_at(own) / scale_at(all));
            let scale = rope.positive("attention_factor")?.unwrap_or(scale);
            (
                Positions::Rotary(blended(factor, &kept), scale as f32),
                context.max((factor * original).min(16_777_216.0) as usize),
            )
        }
        _ => {
            return Err(rope
                .error(format!("rope_scaling or rope_parameters has the rope_type {kind}, which is not implemented")));
        }
    })
}
