//! The rotary embedding's frequencies, from a config.

use serde_json::json;

use crate::lm::config::Config;

/// transformers 5 keeps all of this under `rope_parameters`. Earlier versions have `rope_theta` and `rope_scaling`.
pub(super) fn frequencies(config: &Config, head_width: usize) -> crate::Result<Vec<f32>> {
    if let [Some((_, new)), Some((_, old))] = ["rope_parameters", "rope_scaling"].map(|key| config.find(&[key]))
        && new != old
    {
        return Err(config.error(format!("rope_parameters is {new}, but rope_scaling is {old}: keep only one")));
    }
    let mut rope = config.clone();
    rope.entries.retain(|key, _| key == "rope_theta" || key == "partial_rotary_factor");
    for key in ["rope_parameters", "rope_scaling"] {
        let entries = config.section(key)?.into_iter().flat_map(|section| section.entries);
        rope.entries.extend(entries.map(|(key, value)| (if key == "type" { "rope_type".into() } else { key }, value)));
    }
    rope.only("partial_rotary_factor", &[json!(1)])?;
    let kind = rope.find(&["rope_type"]).map_or(json!("default"), |(_, kind)| kind.clone());
    let needed =
        |key: &str| rope.positive(key)?.ok_or_else(|| rope.error(format!("rope_type is {kind}, which needs {key}")));
    let theta = rope.positive("rope_theta")?.unwrap_or(10000.0);
    let scaled =
        |frequency: f64| match kind.as_str() {
            Some("default") => Ok(frequency),
            Some("linear") => Ok(frequency / needed("factor")?),
            // Slow waves are stretched by the factor, fast ones are kept, and those between are blended.
            Some("llama3") => {
                let turns = needed("original_max_position_embeddings")? * frequency / std::f64::consts::TAU;
                let (low, high) = (needed("low_freq_factor")?, needed("high_freq_factor")?);
                let kept = if turns >= high { 1.0 } else { ((turns - low) / (high - low)).max(0.0) };
                Ok(frequency * (kept + (1.0 - kept) / needed("factor")?))
            }
            _ => Err(rope
                .error(format!("rope_scaling or rope_parameters has the rope_type {kind}, which is not implemented"))),
        };
    (0..head_width / 2).map(|pair| Ok(scaled(theta.powf(-2.0 * pair as f64 / head_width as f64))? as f32)).collect()
}
