//! The base model's tensors that an adapter holds whole or in rows: PEFT's `modules_to_save`, its tables of a larger
//! vocabulary, and `trainable_token_indices`.

use std::collections::BTreeMap;

use serde_json::Value;

use super::peft::ends_in;
use super::{PREFIX, TOKEN_ROWS, is_adapters};
use crate::Result;
use crate::lm::arrangement::text_name;
use crate::lm::config::Config;
use crate::lm::decoder::{Decoder, weight_of};
use crate::lm::{HEAD, Shapes};

pub(super) const TOKENS_KEY: &str = "trainable_token_indices";

/// By their names in the model, whether each is trained.
pub(super) type WholeTensors = BTreeMap<String, bool>;

/// The name of a PEFT file's tensor within the text model.
pub(super) fn bare_name(stored: &str) -> String {
    text_name(stored.strip_prefix(PREFIX).unwrap_or(stored))
}

/// The model's name for it. A wrapped module's own weight is one level down.
pub(super) fn own_name(stored: &str) -> String {
    [".token_adapter.base_layer", ".base_layer", ".modules_to_save"]
        .iter()
        .fold(bare_name(stored), |name: String, level| name.replace(level, ""))
}

/// The reverse of [`own_name`], with no prefix.
pub(super) fn stored_name(name: &str, decoder: &Decoder) -> String {
    match name.strip_suffix(".weight") {
        Some(module) if decoder.adapters.contains_key(module) => format!("{module}.base_layer.weight"),
        Some(module) if decoder.token_rows.contains_key(module) => {
            format!("{module}.token_adapter.base_layer.weight")
        }
        _ => super::experts::stored_name(name, decoder).unwrap_or(name.into()),
    }
}

/// The tensors among `base` of the modules whose names end in `target`.
pub(super) fn tensors_of<'a>(target: &'a str, base: &'a Shapes) -> impl Iterator<Item = &'a str> {
    let is_in = move |name: &&str| name.match_indices('.').any(|(at, _)| ends_in(&name[..at], target));
    base.keys().map(String::as_str).chain([HEAD]).filter(is_in)
}

/// Gives `decoder`, which has its adapters, the vocabulary, the rows and the head that the adapter calls for. `base` has
/// the model's tensors, and `stored` those that the adapter has values for.
pub(super) fn read(config: &Config, decoder: &mut Decoder, base: &Shapes, stored: &Shapes) -> Result<WholeTensors> {
    let (table, [embedding, head]) = (decoder.family.token_table, decoder.table_modules());
    let targets = config.find(&["modules_to_save"]).map_or(Ok(Vec::new()), |(key, list)| {
        serde_json::from_value::<Vec<String>>(list.clone())
            .map_err(|_| config.error(format!("{key} is {list}, but must be a list of names")))
    })?;
    let mut whole: WholeTensors =
        targets.iter().flat_map(|own| tensors_of(own, base)).map(|name| (name.into(), true)).collect();
    let is_whole = |module: &str| whole.contains_key(&weight_of(module));
    if let Some(module) = decoder.linear_modules().chain(decoder.expert_modules()).find(|module| is_whole(&module.name))
    {
        return Err(
            config.error(format!("it trains all of {}, but only embeddings, norms and the head can be", module.name))
        );
    }
    decoder.vocabulary = stored.get(table).and_then(|shape| shape.first().copied()).unwrap_or(decoder.vocabulary);
    decoder.token_rows = token_rows(config, decoder)?;
    let is_adapted = |module: &str| decoder.adapters.contains_key(module);
    let ways = |module: &str| [is_whole(module), is_adapted(module), decoder.token_rows.contains_key(module)];
    if let Some(module) = [embedding, head].into_iter().find(|own| ways(own).into_iter().filter(|&is| is).count() > 1) {
        return Err(config.error(format!("it trains {module} in two ways: keep one")));
    }

    // PEFT gives each of a tied pair a change of its own, except for rows of the embedding, or if it is told not to.
    let stays_tied = config.flag("ensure_weight_tying", false)?;
    if decoder.tied && stays_tied && [embedding, head].into_iter().any(is_adapted) {
        return Err(config.error("it has ensure_weight_tying and adapts a tied table, which is not implemented"));
    }
    let shares_rows = decoder.token_rows.get(head).is_none_or(|own| Some(own) == decoder.token_rows.get(embedding));
    decoder.tied &=
        shares_rows && (stays_tied || ![embedding, head].into_iter().any(|own| is_whole(own) || is_adapted(own)));
    for name in stored.keys().filter(|name| !is_adapters(name) && (base.contains_key(*name) || *name == HEAD)) {
        // Earlier releases of PEFT took `norm` for the end of `input_layernorm` too.
        let module = name.rsplit_once('.').map_or("", |(module, _)| module);
        whole.entry(name.clone()).or_insert(targets.iter().any(|target| module.ends_with(target)));
    }
    if decoder.tied {
        decoder.token_rows.remove(head);
        whole.extend(whole.get(HEAD).filter(|&&is_trained| is_trained).map(|_| (table.into(), true)));
        whole.remove(HEAD);
    }
    if !decoder.tied && decoder.vocabulary != base[table][0] && !stored.contains_key(HEAD) {
        return Err(config.error(format!("its {table} has {} tokens, but it has no such {HEAD}", decoder.vocabulary)));
    }
    Ok(whole)
}

/// A list is of the embedding.
pub(super) fn token_rows(config: &Config, decoder: &Decoder) -> Result<BTreeMap<String, Vec<u32>>> {
    let (modules, size) = (decoder.table_modules(), decoder.vocabulary);
    let lists: Vec<(&str, &Value)> = match config.find(&[TOKENS_KEY]) {
        None => Vec::new(),
        Some((_, Value::Object(lists))) => lists.iter().map(|(name, list)| (name.as_str(), list)).collect(),
        Some((_, list)) => vec![(modules[0], list)],
    };
    let read = |(name, list): (&str, &Value)| {
        let tokens = serde_json::from_value::<Vec<u32>>(list.clone()).ok();
        let is_sound = |tokens: &Vec<u32>| {
            tokens.iter().all(|&token| (token as usize) < size)
                && std::collections::BTreeSet::from_iter(tokens).len() == tokens.len()
        };
        let found = modules.into_iter().find(|module| ends_in(module, name)).zip(tokens.filter(is_sound));
        found.map(|(module, tokens)| (module.to_string(), tokens)).ok_or_else(|| {
            config.error(format!(
                "{TOKENS_KEY} must give the embedding or the head different tokens below {size}, not {name} {list}"
            ))
        })
    };
    lists.into_iter().filter(|(_, list)| list.as_array().is_none_or(|all| !all.is_empty())).map(read).collect()
}

/// The tensors of a file that only repeat others: PEFT's untrained copies, and the head's side of a tied pair.
pub(super) fn repeats(decoder: &Decoder) -> Vec<String> {
    let of_head = [HEAD.into(), format!("{}{TOKEN_ROWS}", decoder.table_modules()[1])];
    of_head.into_iter().filter(|_| decoder.tied).chain(["*.original_module.*".into()]).collect()
}
