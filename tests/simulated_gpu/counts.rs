//! The totals of `tests/simulated-gpu.sh count`, for work whose totals are known.

use candle_core::{DType, Tensor};
use girandole::models::LanguageModel;
use serde_json::{Value, json};

use crate::driver::Outcome;
use crate::gpu::Gpu;

const FOLDER: &str = "SIMULATED_COUNT_INTO";

/// With 4 TB of tensors, which shows that no memory is touched.
fn work() -> Outcome {
    let gpu = Gpu::open();
    let small = Tensor::new(&[[1f32, 2.], [3., 4.]], &gpu.device)?;
    drop(Tensor::zeros(1_000_000_000_000, DType::F32, &gpu.device)?);
    let result = small.matmul(&small)?.exp()?.copy()?;
    let event = gpu.stream.record_event(None)?;
    while !event.try_is_complete()? {}
    assert!(event.try_is_complete()?);
    assert_eq!(result.to_vec2::<f32>()?, [[0.; 2]; 2]);
    Ok(())
}

#[test]
#[ignore = "needs the simulated driver"]
fn launches_waits_uploads_and_the_peak_are_counted() -> Outcome {
    if std::env::var_os(FOLDER).is_some() {
        return work();
    }
    let (folder, thread) = (tempfile::tempdir()?, std::thread::current());
    let mut child = std::process::Command::new(std::env::current_exe()?);
    let child = child.args(["--ignored", "--exact", thread.name().unwrap()]).env(FOLDER, folder.path()).output()?;
    assert!(child.status.success(), "{child:?}");
    let totals: Value = serde_json::from_slice(&std::fs::read(folder.path().join("00.json"))?)?;
    // The launches are the zeros, the product, the kernel and the copy. The waits are cudarc's at the start, the polled
    // event, and the download.
    let expected = json!({"launches": 4, "unaligned_products": 1, "synchronisations": 3, "uploaded_bytes": 16, "downloaded_bytes": 16, "nccl_bytes": 0, "peak_bytes": 4_000_000_000_016u64});
    assert_eq!(totals, expected);
    Ok(())
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_bf16_replica_sends_six_bytes_a_weight_less_its_own_share() -> Outcome {
    let config = r#"{"model_type": "gpt2", "n_layer": 2, "n_embd": 192}"#;
    let (model, weights) = (tempfile::tempdir()?, LanguageModel::from_config(config)?.parameter_count() as f64);
    std::fs::write(model.path().join("config.json"), config)?;
    for replicas in [2, 3, 4] {
        let sent = |steps: u64| -> Outcome<Vec<f64>> {
            let (folder, program) = (tempfile::tempdir()?, std::env::current_exe()?.with_file_name("pipeline_gpt"));
            let flags = format!(
                "--device cuda --dtype bf16 --ranks 1 --replicas {replicas} --steps {steps} --sample 0 --no-save"
            );
            let mut command = std::process::Command::new(program);
            command.args(flags.split(' ')).arg("--model").arg(model.path()).env(FOLDER, folder.path());
            let run = command
                .args(["--data", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/prose.txt"), "--seq-len", "256"])
                .output()?;
            assert!(run.status.success(), "{run:?}");
            let of_rank = |rank| -> Outcome<f64> {
                let totals: Value =
                    serde_json::from_slice(&std::fs::read(folder.path().join(format!("{rank:02}.json")))?)?;
                Ok(totals["nccl_bytes"].as_f64().unwrap())
            };
            (0..replicas).map(of_rank).collect()
        };
        for (one, two) in sent(1)?.into_iter().zip(sent(2)?) {
            let bytes = (two - one) / weights * replicas as f64 / (replicas - 1) as f64;
            println!("{bytes:.3} bytes a weight on {replicas} replicas");
            assert!((5.9..6.1).contains(&bytes));
        }
    }
    Ok(())
}
