//! LoRA: what is trained, saved and exported, and which PEFT folders are read.

use std::fs;
use std::path::Path;
use std::process::Command;

use girandole::ScheduleKind;
use girandole::candle_core::{Device, safetensors};
use girandole::models::{LanguageModel, Lora};
use serde_json::{Value, json};

use crate::programs::*;
use crate::support::*;

fn on_case(folder: &Path, case: &str, flags: &str) -> Command {
    let mut command = gpt(folder, "--no-shuffle --dropout 0 --lr 0.01");
    command.arg("--model").arg(reference(case)).args(flags.split_whitespace());
    command
}

fn export(folder: &Path, model: &Path, flags: &str) -> Command {
    let mut command = girandole();
    command.current_dir(folder).args(["export", "--model"]).arg(model).args(flags.split(' '));
    command
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn losses(path: &Path) -> Vec<f64> {
    metrics(path).iter().map(|line| line["loss"].as_f64().unwrap()).collect()
}

#[test]
fn a_new_adapter_starts_with_no_effect_and_is_trained_alone() {
    for case in ["gpt2-tiny", "qwen3-tiny"] {
        let (model, batches) = open_case(case, 3);
        let model = model.dropout(0.0);
        let whole = unsplit(&model, &batches);
        let model = model.lora(Lora::new(3).alpha(6.0)).unwrap();
        let adapted = unsplit(&model, &batches);
        assert_near(adapted.reports[0].loss, whole.reports[0].loss, 1e-6, case);
        let base = safetensors::load(reference(case).join("model.safetensors"), &Device::Cpu).unwrap();
        for (name, weight) in &adapted.weights {
            match base.get(name) {
                Some(before) => assert_eq!(values(weight), values(before), "{name}"),
                None => assert!(name.contains(".lora_") && values(weight).iter().any(|&x| x != 0.0), "{name}"),
            }
        }
        assert!(adapted.gradients.keys().all(|name| name.contains(".lora_")));
    }
}

#[test]
fn adapters_with_dropout_train_alike_under_any_layout() {
    for (case, targets) in
        [("llama-tiny", &["k_proj", "up_proj", "layers.2.mlp.down_proj"][..]), ("gpt2-tiny", &["c_proj"])]
    {
        let (model, batches) = open_case(case, 3);
        let model = model.lora(Lora::new(5).alpha(8.0).targets(targets.iter().copied())).unwrap();
        let without = unsplit(&model, &batches);
        let model = model.adapter_dropout(0.3).unwrap();
        let expected = unsplit(&model, &batches);
        assert_ne!(expected.reports[1].grad_norm, without.reports[1].grad_norm);
        let found = train(&threads(4), &model, &batches, |builder| builder.schedule(ScheduleKind::Zbv).replicas(2));
        assert_same_training(&found, &expected, case);
        let found = train(&threads(3), &model, &batches, |builder| {
            builder.microbatches(vec![3, 1, 3]).recompute(true).force_composed(true)
        });
        assert_same_training(&found, &expected, case);
    }
}

#[test]
fn an_adapters_checkpoint_holds_no_base_weight_and_resumes_only_on_the_same_base() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let run = |flags: &str| on_case(folder, "llama-tiny", &format!("--lora-rank 4 --lora-dropout 0.1 {flags}"));
    succeed(&mut run("--metrics whole"));
    succeed(&mut run("--steps 3 --checkpoint run --metrics resumed"));
    let manifest = read_json(&folder.join("run/step-00000003/manifest.json"));
    assert!(manifest["contents"]["weights"].as_object().unwrap().keys().all(|name| name.contains(".lora_")));

    copy_folder(&reference("llama-tiny"), &folder.join("other"));
    let path = folder.join("other/model.safetensors");
    let mut weights = safetensors::load(&path, &Device::Cpu).unwrap();
    let name = "model.layers.6.mlp.up_proj.weight";
    weights.insert(name.into(), (&weights[name] * 1.001).unwrap());
    safetensors::save(&weights, &path).unwrap();
    let before = contents(&folder.join("run"));
    for (flags, parts) in [
        ("--model other", &["another base model", name][..]),
        ("--lora-rank 5", &["give --lora-rank 4"]),
        ("--lora-alpha 9", &["--lora-alpha 4"]),
        ("--lora-targets q_proj", &["--lora-targets", "down_proj"]),
    ] {
        fail(&mut run(&format!("--checkpoint run --resume {flags}")), 2, parts);
    }
    fail(&mut on_case(folder, "llama-tiny", "--checkpoint run --resume"), 2, &["holds an adapter"]);
    for flags in ["--checkpoint run --to out", "--checkpoint run --to out --merge"] {
        fail(&mut export(folder, Path::new("other"), flags), 2, &["another base model", name]);
        assert!(!folder.join("out").exists());
    }
    assert_eq!(contents(&folder.join("run")), before);

    succeed(&mut run("--checkpoint run --resume --metrics resumed"));
    assert_eq!(metrics(&folder.join("resumed")), metrics(&folder.join("whole")));
}

#[test]
fn an_exported_adapter_and_a_merged_model_give_the_trained_loss() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    // With no weights, the base is drawn from the seed.
    fs::create_dir(folder.join("drawn")).unwrap();
    fs::copy(reference("llama-tiny/config.json"), folder.join("drawn/config.json")).unwrap();
    for (index, model) in [reference("gpt2-tiny"), reference("qwen2-tiny"), folder.join("drawn")].iter().enumerate() {
        let at = &folder.join(index.to_string());
        fs::create_dir(at).unwrap();
        let run = |flags: &str| {
            let mut command = on_case(at, "gpt2-tiny", "--seed 3 --batch-size 38");
            succeed(command.arg("--model").arg(model).args(flags.split(' ')))
        };
        let lora = "--lora-rank 4 --lora-alpha 10";
        run(&format!("{lora} --steps 4 --metrics m"));
        run(&format!("{lora} --steps 3 --export peft --checkpoint run --replicas 2"));
        run(&format!("{lora} --steps 3 --export merged --merge --ranks 3"));
        succeed(&mut export(at, model, "--checkpoint run --to saved"));
        succeed(&mut export(at, model, "--checkpoint run --to saved-merged --merge"));
        assert_eq!(names_in(&at.join("peft"))[..2], ["adapter_config.json", "adapter_model.safetensors"]);
        assert_eq!(contents(&at.join("saved")), contents(&at.join("peft")));
        let expected = losses(&at.join("m"));
        assert!(expected[3] < expected[0] - 0.01);
        for start in ["--adapter peft", "--model merged", "--model saved-merged"] {
            run(&format!("{start} --steps 1 --metrics m"));
            assert_near(losses(&at.join("m"))[0], expected[3], 1e-5, start);
        }
        fail(&mut export(at, model, "--checkpoint run --to peft --merge"), 2, &["is of an adapter"]);
        fail(&mut export(at, model, "--checkpoint run --to merged"), 2, &["is of a whole model"]);
    }
}

#[test]
fn an_adapters_config_is_followed_or_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    let adapter = &folder.path().join("adapter");
    copy_folder(&reference("llama-lora/adapter"), adapter);
    let open = |changes: Value| {
        let mut config = read_json(&reference("llama-lora/adapter/adapter_config.json"));
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        fs::write(adapter.join("adapter_config.json"), config.to_string()).unwrap();
        LanguageModel::open(reference("llama-lora")).unwrap().adapter(adapter)
    };
    let batches = open_case("llama-lora", 1).1;
    let loss = |changes: Value| unsplit(&open(changes).unwrap(), &batches).reports[0].loss;
    let expected = loss(json!({}));
    assert_ne!(loss(json!({"lora_alpha": 6})), expected);
    for same in [
        json!({"lora_alpha": 6, "use_rslora": true}),
        json!({"lora_alpha": 1, "r": 9, "alpha_pattern": {"[a-z]+_proj": 12}, "rank_pattern": {".*": 4}}),
        json!({"target_modules": r".*\.(q|v|o|up|down)_proj"}),
        json!({"target_modules": "all-linear", "exclude_modules": ["k_proj", "gate_proj"]}),
    ] {
        assert_eq!(loss(same.clone()), expected, "{same}");
    }
    for (changes, part) in [
        (json!({"use_dora": true}), "use_dora"),
        (json!({"modules_to_save": ["lm_head"]}), "it has no lm_head.weight"),
        (json!({"modules_to_save": ["mlp"]}), "only embeddings, norms and the head"),
        (json!({"trainable_token_indices": [101]}), "below 101"),
        (json!({"a_later_option": 3}), "a_later_option"),
        (json!({"bias": "all"}), "bias"),
        (json!({"peft_type": "IA3"}), "peft_type"),
        (json!({"task_type": "SEQ_CLS"}), "task_type"),
        (json!({"init_lora_weights": "pissa"}), "init_lora_weights"),
        (json!({"r": 8}), "makes it"),
        (json!({"r": 0}), "r is 0"),
        (json!({"lora_dropout": 1}), "lora_dropout"),
        (json!({"target_modules": ["q_proj"]}), "the model of adapter_config.json does not have"),
        (json!({"target_modules": "all-linear"}), "it has no model.layers"),
        (json!({"target_modules": ["c_attn"]}), "no linear layer"),
        (json!({"target_modules": "(q"}), "target_modules"),
        (json!({"layers_to_transform": [0]}), "the model of adapter_config.json does not have"),
        (json!({"alpha_pattern": {"q_proj": 1, "self_attn.q_proj": 2}}), "more than one"),
    ] {
        assert_mentions(&open(changes).err().unwrap().to_string(), &[part]);
    }
    let weights = fs::read(adapter.join("adapter_model.safetensors")).unwrap();
    fs::write(adapter.join("adapter_model.safetensors"), &weights[..weights.len() - 1]).unwrap();
    assert_mentions(&open(json!({})).err().unwrap().to_string(), &["adapter_model.safetensors", "damaged"]);
}

#[test]
fn sampling_refuses_an_adapter_that_is_not_finite() {
    let folder = tempfile::tempdir().unwrap();
    copy_folder(&reference("llama-lora/adapter"), &folder.path().join("adapter"));
    let path = folder.path().join("adapter/adapter_model.safetensors");
    let mut weights = safetensors::load(&path, &Device::Cpu).unwrap();
    weights.values_mut().for_each(|weight| *weight = (&*weight * f64::NAN).unwrap());
    safetensors::save(&weights, &path).unwrap();
    fail(&mut on_case(folder.path(), "llama-lora", "--adapter adapter --steps 0 --sample 3"), 1, &["not finite"]);
}

#[test]
fn flags_that_make_no_adapter_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let adapter = reference("llama-lora/adapter").display().to_string();
    for (flags, part) in [
        ("--lora-rank 0", "--lora-rank"),
        ("--lora-alpha 8", "--lora-rank"),
        ("--lora-rank 2 --lora-alpha nan", "--lora-alpha"),
        ("--lora-rank 2 --lora-targets q_proj,query", "which are down_proj, gate_proj"),
        ("--lora-rank 2 --lora-targets q_proj,", "--lora-targets"),
        ("--lora-rank 2 --lora-train head_lm", "--lora-train"),
        ("--lora-dropout 0.1", "--lora-rank"),
        ("--merge --export out", "--lora-rank"),
        ("--adapter nowhere", "adapter_config.json"),
        (&format!("--adapter {adapter} --lora-rank 2"), "cannot be used with"),
    ] {
        fail(&mut on_case(folder.path(), "llama-lora", flags), 2, &[part]);
    }
}
