//! Hugging Face folders, in and out.

use std::collections::HashMap;
use std::fs;

use girandole::Pipeline;
use girandole::candle_core::{DType, Device, Tensor, safetensors};
use girandole::models::LanguageModel;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

/// A copy of a reference case, with these config entries replaced and each tensor changed or dropped.
fn variant(case: &str, entries: Value, change: impl Fn(String, Tensor) -> Option<(String, Tensor)>) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let mut config: Value = serde_json::from_slice(&fs::read(reference(case).join("config.json")).unwrap()).unwrap();
    config.as_object_mut().unwrap().extend(entries.as_object().unwrap().clone());
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let tensors = safetensors::load(reference(case).join("model.safetensors"), &Device::Cpu).unwrap();
    let tensors: HashMap<_, _> = tensors.into_iter().filter_map(|(name, tensor)| change(name, tensor)).collect();
    safetensors::save(&tensors, folder.path().join("model.safetensors")).unwrap();
    folder
}

fn same(name: String, tensor: Tensor) -> Option<(String, Tensor)> {
    Some((name, tensor))
}

fn first_loss(case: &str, folder: &TempDir) -> f64 {
    unsplit(&LanguageModel::open(folder.path()).unwrap(), &open_case(case, 1).1).reports[0].loss
}

#[test]
fn old_spellings_bare_names_and_narrow_files_give_the_same_model() {
    let expected = first_loss("gpt2-tiny", &variant("gpt2-tiny", json!({}), same));
    let bare = variant("gpt2-tiny", json!({ "n_positions": null, "n_ctx": 32 }), |name, t| {
        same(name.replace("transformer.", ""), t)
    });
    assert_eq!(first_loss("gpt2-tiny", &bare), expected);
    for dtype in [DType::F16, DType::BF16] {
        let narrow = variant("gpt2-tiny", json!({}), |name, tensor| same(name, tensor.to_dtype(dtype).unwrap()));
        assert_near(first_loss("gpt2-tiny", &narrow), expected, 2e-3, "a narrow file");
    }

    let loss = |entries| first_loss("llama-tiny", &variant("llama-tiny", entries, same));
    let new = loss(json!({ "rope_parameters": { "rope_theta": 50.0, "rope_type": "linear", "factor": 2.0 } }));
    assert_eq!(
        loss(json!({ "rope_parameters": null, "rope_theta": 50, "rope_scaling": { "type": "linear", "factor": 2 } })),
        new
    );
    assert_ne!(loss(json!({})), new);
}

#[test]
fn what_is_not_implemented_or_does_not_fit_is_refused_by_name() {
    let cases = [
        ("gpt2-tiny", json!({ "activation_function": "relu" }), ["activation_function", "relu"]),
        ("gpt2-tiny", json!({ "scale_attn_by_inverse_layer_idx": true }), ["scale_attn_by_inverse_layer_idx", "true"]),
        ("gpt2-tiny", json!({ "model_type": "bert" }), ["model_type", "bert"]),
        ("gpt2-tiny", json!({ "n_head": 5 }), ["n_head", "5"]),
        ("gpt2-tiny", json!({ "n_head": 0 }), ["n_head", "0"]),
        ("gpt2-tiny", json!({ "n_layer": 1_000_000 }), ["1000000", "limit"]),
        ("gpt2-tiny", json!({ "n_embd": 16_000_000 }), ["16000000", "limit"]),
        ("gpt2-tiny", json!({ "n_layer": 9 }), ["model.safetensors", "no transformer.h.8"]),
        ("gpt2-tiny", json!({ "n_layer": 7 }), ["model.safetensors", "holds transformer.h.7"]),
        ("gpt2-tiny", json!({ "vocab_size": 99 }), ["wte.weight", "[99, 32]"]),
        ("llama-tiny", json!({ "transformers_weights": "b.safetensors" }), ["transformers_weights", "b.safetensors"]),
        ("llama-tiny", json!({ "hidden_act": "gelu" }), ["hidden_act", "gelu"]),
        ("llama-tiny", json!({ "per_layer_config": { "1": { "head_dim": 4 } } }), ["per_layer_config", "head_dim"]),
        ("llama-tiny", json!({ "pad_token_id": 101 }), ["pad_token_id", "101"]),
        ("llama-tiny", json!({ "rope_parameters": { "rope_type": "longrope" } }), ["rope_type", "longrope"]),
    ];
    for (case, entries, parts) in cases {
        assert_mentions(&LanguageModel::open(variant(case, entries, same).path()).err().unwrap().to_string(), &parts);
    }
    let pickled = variant("gpt2-tiny", json!({}), same);
    fs::rename(pickled.path().join("model.safetensors"), pickled.path().join("pytorch_model.bin")).unwrap();
    assert_mentions(&LanguageModel::open(pickled.path()).err().unwrap().to_string(), &["pytorch_model.bin"]);
}

#[test]
fn an_export_opens_as_the_trained_model_and_replaces_an_earlier_one() {
    for case in ["gpt2-tiny", "llama-tiny"] {
        let (folder, (model, batches)) = (tempfile::tempdir().unwrap(), open_case(case, 3));
        for (ranks, steps) in [(1, 1), (3, 2)] {
            let losses = girandole::launch(&threads(ranks), |comm| {
                let mut pipeline = Pipeline::builder(&model, comm).build()?;
                batches[..steps].iter().try_for_each(|batch| pipeline.train_step(batch).map(drop))?;
                model.export(&mut pipeline, folder.path())?;
                Ok(pipeline.evaluate(&batches[0])?.loss().unwrap())
            });
            assert_near(first_loss(case, &folder), losses.unwrap()[0], 1e-6, case);
        }
        assert!(model.check_export(reference(case)).is_err());
    }
}

#[test]
fn an_export_is_cut_into_shards_of_a_given_size() {
    let (folder, (model, batches)) = (tempfile::tempdir().unwrap(), open_case("llama-tiny", 1));
    let config = fs::read(reference("llama-tiny/config.json")).unwrap();
    let export = girandole::Export::new(folder.path()).file("config.json", config).shard_bytes(50_000);
    let losses = girandole::launch(&threads(4), |comm| {
        let mut pipeline = Pipeline::builder(&model, comm).replicas(2).build()?;
        pipeline.train_step(&batches[0])?;
        pipeline.export_with(&export)?;
        Ok(pipeline.evaluate(&batches[0])?.loss().unwrap())
    });
    let sizes = Vec::from_iter(contents(folder.path()).into_values().map(|bytes| bytes.len()));
    assert!(sizes.len() > 8 && sizes.iter().all(|&size| size < 53_000), "{sizes:?}");
    assert_near(first_loss("llama-tiny", &folder), losses.unwrap()[0], 1e-6, "shards");
}

#[test]
fn a_byte_models_export_has_a_tokenizer_that_gives_the_same_bytes() {
    let config = r#"{"model_type": "gpt2", "vocab_size": 256, "n_embd": 4, "n_layer": 1, "n_head": 1}"#;
    let (folder, model) = (tempfile::tempdir().unwrap(), LanguageModel::from_config(config).unwrap());
    girandole::launch(&threads(1), |comm| {
        Ok(model.export(&mut Pipeline::builder(&model, comm).build()?, folder.path())?)
    })
    .unwrap();
    assert!(folder.path().join("tokenizer.json").exists());
    let (exported, text) = (LanguageModel::open(folder.path()).unwrap(), "A\tnaïve\u{ad} 火 \u{7f}\n".repeat(12_000));
    let tokens = |model| {
        let data = girandole::models::Dataset::from_text(&text, model, None).unwrap();
        data.batches(usize::MAX).next().unwrap().unwrap().tokens().flatten().copied().collect::<Vec<_>>()
    };
    assert!(tokens(&exported) == tokens(&model));
}

#[test]
fn llamas_padding_token_gets_no_gradient_from_its_lookups() {
    let (plain, batches) = open_case("llama-tiny", 1);
    let (token, table) = (batches[0].tokens().next().unwrap()[0] as usize, "model.embed_tokens.weight");
    let mut expected = unsplit(&plain, &batches).gradients;
    let row = expected[table].narrow(0, token, 1).unwrap();
    assert!(values(&row).iter().any(|&x| x != 0.0));
    expected.insert(table.into(), expected[table].slice_scatter0(&row.zeros_like().unwrap(), token).unwrap());
    let folder = variant("llama-tiny", json!({ "pad_token_id": token }), same);
    for composed in [false, true] {
        let model = LanguageModel::open(folder.path()).unwrap();
        let found = train(&threads(1), &model, &batches, |builder| builder.force_composed(composed));
        assert_tensors_near(&found.gradients, &expected, 1e-4, "with padding");
    }
}
