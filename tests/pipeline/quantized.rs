//! A base in 4 bits. `reference.rs` has its training, and `tests/nf4.py` compares it with bitsandbytes.

use std::fs;
use std::path::Path;

use girandole::candle_core::{DType, Device, Tensor, safetensors};
use girandole_kernels::{Buffer, COMPOSED, Key, Packed};
use serde_json::{Value, json};

use crate::budgets::{plan, summary};
use crate::programs::*;
use crate::support::*;

const RECIPE: &str = "--no-shuffle --batch-size 7 --lr 1e-3 --weight-decay 0.1 --sample 0 --threads 1";

/// The reference case with its adapter, on the base in this folder of it.
fn train(folder: &Path, base: &str, flags: &str) -> std::process::Command {
    let mut command = plain(folder, "llama-nf4", &format!("{RECIPE} {flags}"));
    command.arg("--model").arg(reference("llama-nf4").join(base)).arg("--adapter").arg(reference("llama-nf4/adapter"));
    command
}

fn loss(folder: &Path, flags: &str) -> f64 {
    let mut command = in_folder(folder, &format!("eval --format json {flags} --data"));
    let output = command.arg(reference("llama-nf4/data.jsonl")).output().unwrap();
    let found: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    found["loss"].as_f64().unwrap()
}

#[test]
fn quantising_on_loading_gives_the_reference_and_a_run_remembers_it() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    succeed(&mut train(folder, "original", "--quantize nf4 --output whole"));
    let expected: Value = serde_json::from_slice(&fs::read(reference("llama-nf4/expected.json")).unwrap()).unwrap();
    let steps = metrics(&folder.join("whole/metrics.jsonl"));
    assert_eq!(steps.len(), 6);
    for (found, expected) in steps.iter().zip(expected["steps"].as_array().unwrap()) {
        assert_near(found["loss"].as_f64().unwrap(), expected["loss"].as_f64().unwrap(), 2e-3, "--quantize nf4");
    }
    succeed(&mut train(folder, "original", "--quantize nf4 --steps 3 --no-save --checkpoint saved --metrics resumed"));
    succeed(&mut train(folder, "original", "--steps 6 --no-save --checkpoint saved --metrics resumed --resume"));
    assert_eq!(metrics(&folder.join("resumed")), steps);

    succeed(&mut train(folder, "original", "--steps 1 --output plain"));
    fail(&mut in_folder(folder, "train --output plain --resume --quantize nf4"), 2, &["trained on plain weights"]);
}

#[test]
fn a_merge_adds_to_the_decoded_base_and_gives_the_runs_loss_and_text() {
    for (base, flags) in [("", ""), ("original", "--quantize nf4")] {
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        succeed(&mut train(folder, base, &format!("--output run --ranks 3 {flags}")));
        let said = succeed(&mut in_folder(folder, "export --checkpoint run --merge --to merged"));
        assert_mentions(&said, &["decoded from 4 bits"]);
        assert!(!fs::read_to_string(folder.join("merged/config.json")).unwrap().contains("quantization_config"));
        let base = reference("llama-nf4").join(base);
        let adapted = format!("--model {} --adapter run/model {flags}", base.display());
        succeed(&mut in_folder(folder, &format!("export {adapted} --merge --to other")));
        let sources = ["--checkpoint run --ranks 2", &adapted, "--model merged", "--model other"];
        let text = |source: &str| {
            let arguments = format!("generate {source} --prompt AB --temperature 0");
            in_folder(folder, &arguments).output().unwrap().stdout
        };
        for source in sources {
            assert_near(loss(folder, source), loss(folder, sources[0]), 1e-5, source);
            assert!(text(source).len() > 4 && text(source) == text(sources[0]), "{source}");
        }
    }
}

#[test]
fn other_quantisations_damaged_tensors_and_training_every_weight_are_refused() {
    let (folder, case) = (tempfile::tempdir().unwrap(), reference("llama-nf4"));
    let config: Value = serde_json::from_slice(&fs::read(case.join("config.json")).unwrap()).unwrap();
    let refuse = |settings: Value, change: &dyn Fn(&mut std::collections::HashMap<String, Tensor>), part: &str| {
        let (mut config, mut tensors) =
            (config.clone(), safetensors::load(case.join("model.safetensors"), &Device::Cpu).unwrap());
        config["quantization_config"].as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
        change(&mut tensors);
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        safetensors::save(&tensors, folder.path().join("model.safetensors")).unwrap();
        let (code, said) = run(plain(folder.path(), "llama-nf4", "--no-save --lora-rank 2 --model").arg(folder.path()));
        assert!(code != Some(0) && said.contains(part), "{said}");
    };
    refuse(json!({"quant_method": "gptq"}), &|_| (), "gptq");
    refuse(json!({"bnb_4bit_quant_type": "fp4"}), &|_| (), "fp4");
    refuse(json!({"load_in_4bit": false, "load_in_8bit": true}), &|_| (), "8 bits");
    let name = |end: &str| format!("model.layers.1.mlp.up_proj.weight{end}");
    refuse(json!({}), &|all| drop(all.remove(&name(".absmax"))), &name(".absmax"));
    refuse(json!({}), &|all| drop(all.insert(name(""), all[&name("")].narrow(0, 0, 64).unwrap())), &name(""));

    fail(&mut plain(folder.path(), "llama-nf4", "--no-save"), 2, &["--lora-rank"]);
    fail(&mut plain(folder.path(), "llama-tiny", "--no-save --quantize nf4"), 2, &["--lora-rank"]);
    fail(&mut plain(folder.path(), "llama-tiny", "--no-save --quantize int8"), 2, &["int8", "nf4"]);
}

#[test]
fn a_weight_takes_a_little_over_4_bits_and_a_refusal_suggests_that() {
    let job = "--device cuda --ranks 1 --lora-rank 8 --batch-size 2";
    let weights = |more: &str| summary("llama-8b", &format!("{job}{more}"))["memory"][0]["weights"].as_f64().unwrap();
    let in_blocks = 32.0 * 4096.0 * (2.0 * 4096.0 + 2.0 * 1024.0 + 3.0 * 14336.0);
    assert_near(16.0 - 8.0 * (weights("") - weights(" --quantize nf4")) / in_blocks, 4.127, 1e-3, "bits");
    fail(&mut plan("llama-8b", &format!("{job} --memory 9GiB --host-memory 1GiB")), 2, &["--quantize nf4"]);
}

#[test]
fn any_shape_decodes_to_near_its_values_and_a_drawn_matrix_has_its_deviation() {
    let decode = |packed: Packed, words: Tensor| {
        COMPOSED.decode(&Buffer::of(&words).unwrap(), &packed, DType::F32).unwrap().to_tensor().unwrap()
    };
    let size =
        |matrix: &Tensor| f64::from(matrix.sqr().unwrap().mean_all().unwrap().to_scalar::<f32>().unwrap().sqrt());
    for (rows, width, is_nested) in [(1, 1, true), (3, 7, false), (5, 13, true), (300, 71, true)] {
        let (packed, matrix) =
            (Packed { rows, width, is_nested, block: 64 }, noise(&[rows, width], 1).to_dtype(DType::F32).unwrap());
        assert!(size(&(decode(packed, packed.quantize(&matrix).unwrap()) - &matrix).unwrap()) < 0.12 * size(&matrix));
        assert_eq!(size(&decode(packed, packed.quantize(&matrix.zeros_like().unwrap()).unwrap())), 0.0);
        assert!(packed.quantize(&(matrix / 0.0).unwrap()).is_err());
    }
    for packed in [false, true].map(|is_nested| Packed { rows: 200, width: 200, is_nested, block: 64 }) {
        assert_near(size(&decode(packed, packed.draw(Key::new(1), 0.02).unwrap())), 0.02, 0.02, "drawn");
    }
}
