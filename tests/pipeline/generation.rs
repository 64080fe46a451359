//! Generation with kept keys and values, and `girandole generate`.

use std::fs;
use std::path::Path;
use std::process::Command;

use girandole::candle_core::{D, Device, IndexOp, Tensor};
use girandole::models::{LanguageModel, Sampling};
use girandole::{Model, Pipeline, ScheduleKind, TensorBatch};
use serde_json::{Value, json};

use crate::programs::*;
use crate::support::*;

/// Each token from a whole pass over the last `window`.
fn greedy_without_cache(pipeline: &mut Pipeline, prompt: &[u32], count: usize, window: usize) -> Vec<u32> {
    let mut tokens = prompt.to_vec();
    for _ in 0..count {
        let seen = &tokens[tokens.len().saturating_sub(window)..];
        let batch = TensorBatch::new(Tensor::new(seen, &Device::Cpu).unwrap().unsqueeze(0).unwrap(), Vec::new());
        let logits = pipeline.predict(&batch.unwrap()).unwrap()[0][0].i((0, seen.len() - 1)).unwrap();
        tokens.push(logits.argmax(D::Minus1).unwrap().to_scalar().unwrap());
    }
    tokens.split_off(prompt.len())
}

/// Weights large enough that the next token depends on all the earlier ones.
fn lively(case: &str, changes: Value) -> LanguageModel {
    let mut config: Value = serde_json::from_slice(&fs::read(reference(case).join("config.json")).unwrap()).unwrap();
    config["initializer_range"] = json!(0.3);
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    LanguageModel::from_config(&config.to_string()).unwrap()
}

#[test]
fn kept_keys_and_values_give_the_tokens_of_whole_passes() {
    let families = ["gpt2-tiny", "qwen2-tiny", "qwen3-tiny", "mistral-tiny"].map(|case| (lively(case, json!({})), 40));
    // Past the cache's first size, and the rotary table's.
    let long = lively("llama-tiny", json!({"max_position_embeddings": 400, "num_hidden_layers": 2}));
    let adapted = open_case("llama-lora", 0).0;
    for (model, count) in families.into_iter().chain([(long, 280), (adapted, 10)]) {
        girandole::launch(&threads(2), |comm| {
            let mut pipeline = Pipeline::builder(&model, comm).schedule(ScheduleKind::Zbv).build()?;
            for (prompt, count, window) in [(&[5, 9, 6][..], count, model.context()), (&[7], 12, 6), (&[3; 9], 3, 8)] {
                let sampling = Sampling::new(count).temperature(0.0).stop_at_end(false).window(window);
                let found = model.sample(&mut pipeline, prompt, sampling)?;
                assert_eq!(found, greedy_without_cache(&mut pipeline, prompt, count, window));
                assert!(count < 40 || found.iter().collect::<std::collections::BTreeSet<_>>().len() > 3, "{found:?}");
            }
            Ok(())
        })
        .unwrap();
    }
}

#[test]
fn a_model_of_ones_own_around_the_layers_is_shown_every_token() {
    let model = lively("llama-tiny", json!({}));
    let own = toy(model.layer_count() + 1, |index, vb| match index {
        // Mixes positions, and keeps nothing.
        1 => layer(|input, _| Ok(input.single()?.cumsum(1)?.into())),
        _ => model.build_layer(index.saturating_sub(1), vb),
    });
    girandole::launch(&threads(2), |comm| {
        let mut pipeline = Pipeline::builder(&own, comm).build()?;
        let found = model.sample(&mut pipeline, &[5, 9], Sampling::new(12).temperature(0.0).stop_at_end(false))?;
        assert_eq!(found, greedy_without_cache(&mut pipeline, &[5, 9], 12, 99));
        Ok(())
    })
    .unwrap();
}

fn generate(folder: &Path, prompt: &str, flags: &str) -> Command {
    let mut command = girandole();
    command
        .current_dir(folder)
        .args(["generate", "--model", "base", "--prompt", prompt])
        .args(flags.split_whitespace());
    command
}

#[test]
fn generate_prints_what_was_taught_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let config = json!({"model_type": "llama", "vocab_size": 256, "hidden_size": 48, "intermediate_size": 96,
        "num_hidden_layers": 2, "num_attention_heads": 3, "max_position_embeddings": 32, "eos_token_id": 10});
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    fs::write(folder.join("first.jsonl"), r#"{"text": "fire: 火 é!\nmore"}"#).unwrap();
    fs::write(folder.join("second.jsonl"), r#"{"text": "fire: é more\n"}"#).unwrap();
    succeed(&mut gpt(folder, "--model . --data first.jsonl --steps 80 --lr 0.01 --export base"));
    succeed(&mut gpt(folder, "--model base --data second.jsonl --steps 80 --lr 0.01 --lora-rank 8 --export adapter"));
    for (flags, expected) in [
        ("", " 火 é!\n"),
        ("--ranks 3 --dtype bf16", " 火 é!\n"),
        ("--ranks 2 --transport tcp --composed", " 火 é!\n"),
        ("--tokens 4", " 火\n"),
        ("--tokens 2", " \u{fffd}\n"),
        ("--tokens 0", "\n"),
        ("--adapter adapter --ranks 2", " é more\n"),
    ] {
        assert_eq!(succeed(&mut generate(folder, "fire:", flags)), expected, "{flags}");
    }
    let drawn = |flags: &str| succeed(&mut generate(folder, "fire:", &format!("--temperature 3 --tokens 40 {flags}")));
    assert_eq!(drawn("--seed 1"), drawn("--seed 1 --ranks 2"));
    assert_ne!(drawn("--seed 1"), drawn("--seed 2"));

    for (prompt, flags, part) in [
        ("", "", "--prompt is empty"),
        (&"a".repeat(33), "", "context of 32"),
        ("a", "--chat", "template"),
        ("a", "--temperature -1", "--temperature"),
        ("a", "--ranks 9", "layers"),
        ("a", "--model .", "no weights"),
        ("a", "--adapter base", "adapter_config.json"),
    ] {
        fail(&mut generate(folder, prompt, flags), 2, &[part]);
    }
}
