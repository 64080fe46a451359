//! Weights that a GPU draws, or gets straight from a file, are those that the CPU would have.

use std::path::Path;

use girandole::candle_core::{DType, Device, Tensor, safetensors};
use girandole::models::{Dataset, LanguageModel, Lora};
use girandole::{Checkpoint, LaunchOptions, Pipeline, launch};

use crate::driver::{Log, Outcome, job};

/// Its table of tokens takes several pieces of the pinned memory, and a part of one more.
const CONFIG: &str = r#"{"model_type": "llama", "vocab_size": 300001, "hidden_size": 16, "intermediate_size": 16,
    "num_attention_heads": 2, "num_hidden_layers": 1, "tie_word_embeddings": true}"#;

#[test]
#[ignore = "needs the simulated driver"]
fn a_file_reaches_the_gpu_through_pinned_memory_in_any_dtype() -> Outcome {
    let (folder, frozen) = (tempfile::tempdir()?, LanguageModel::from_config(CONFIG)?.frozen());
    let weights = |options: &LaunchOptions, model: &LanguageModel, dtype| {
        let all = launch(options, |comm| Ok(Pipeline::builder(model, comm).dtype(dtype).build()?.weights()?));
        all.map(|mut all| all.remove(0))
    };
    let drawn = weights(&LaunchOptions::new(1), &frozen, DType::F32)?;
    std::fs::write(folder.path().join("config.json"), CONFIG)?;
    for (stored, dtype) in [(DType::F32, DType::F32), (DType::BF16, DType::BF16), (DType::F16, DType::BF16)] {
        let converted = drawn.iter().map(|(name, weight)| (name, weight.to_dtype(stored).unwrap()));
        safetensors::save(&converted.collect(), folder.path().join("model.safetensors"))?;
        // A trained weight has a master in f32, so the GPU converts it.
        let model = LanguageModel::open(folder.path())?;
        let model = if stored == dtype { model.frozen() } else { model };
        let (found, log) = (weights(&job(1), &model, dtype)?, Log::take());
        let bytes = |call| log.on(0, call).map(|call| call.detail.parse::<usize>().unwrap()).sum::<usize>();
        assert!(bytes("pinned upload") > 300_001 * 16 * stored.size_in_bytes() && bytes("upload") < 8 << 20);
        let values =
            |weight: &Tensor| weight.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>();
        for (name, weight) in &drawn {
            assert!(values(&found[name])? == values(&weight.to_dtype(stored)?)?, "{name} in {stored:?}");
        }
    }
    Ok(())
}

/// Resumes from the folder if it can, takes a step and saves. Returns the loss.
fn step(options: &LaunchOptions, model: &LanguageModel, folder: &Path) -> Outcome<f64> {
    let batch = Dataset::from_text("one step and another", model, Some(8))?.batches(2).next().unwrap().unwrap();
    let checkpoint = Checkpoint::newest(folder)?;
    let losses = launch(options, |comm| {
        let mut pipeline = Pipeline::builder(model, comm).resume(checkpoint.as_ref()).build()?;
        let loss = pipeline.train_step(&batch)?.loss;
        pipeline.save(folder, &[])?;
        Ok(loss)
    });
    Ok(losses?[0])
}

#[test]
#[ignore = "needs the simulated driver"]
fn an_adapter_on_a_drawn_base_resumes_on_either_device_and_on_no_other_base() -> Outcome {
    let config = CONFIG.replace("300001", "256");
    let adapted = |config: &str| LanguageModel::from_config(config)?.lora(Lora::new(4));
    let (model, other) = (adapted(&config)?, adapted(&config.replace('{', r#"{"initializer_range": 0.03,"#))?);
    let (cpu, gpu, mut runs) = (LaunchOptions::new(1), job(1), Vec::new());
    for devices in [[&cpu, &gpu, &cpu], [&gpu, &cpu, &gpu]] {
        let folder = tempfile::tempdir()?;
        runs.push(devices.map(|options| step(options, &model, folder.path()).unwrap()));
        for options in [&cpu, &gpu] {
            let refusal = step(options, &other, folder.path()).unwrap_err().to_string();
            assert!(refusal.contains("another base model"), "{refusal}");
        }
    }
    assert!(runs[0].iter().zip(runs[1]).all(|(a, b)| (a / b - 1.0).abs() < 1e-5), "{runs:?}");
    assert!(runs[0][2] < runs[0][0]);
    Ok(())
}
