//! Varied jobs whose memory `girandole plan` must foretell, on the CPU and on the simulated GPU.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

const LLAMA: &str = r#"{"model_type": "llama", "vocab_size": 512, "hidden_size": 128, "intermediate_size": 352,
    "num_hidden_layers": 6, "num_attention_heads": 4, "num_key_value_heads": 2}"#;
const TIED_LLAMA: &str = r#"{"model_type": "llama", "vocab_size": 12000, "hidden_size": 192, "intermediate_size": 256,
    "num_hidden_layers": 4, "num_attention_heads": 3, "num_key_value_heads": 1, "tie_word_embeddings": true}"#;
const WIDE_LLAMA: &str = r#"{"model_type": "llama", "vocab_size": 256, "hidden_size": 512, "intermediate_size": 1536,
    "num_hidden_layers": 6, "num_attention_heads": 8}"#;
const GPT2: &str = r#"{"model_type": "gpt2", "vocab_size": 2000, "n_embd": 128, "n_layer": 6, "n_head": 2}"#;
const QWEN3: &str = r#"{"model_type": "qwen3", "vocab_size": 512, "hidden_size": 96, "intermediate_size": 256,
    "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}"#;
const QWEN3_MOE: &str = r#"{"model_type": "qwen3_moe", "vocab_size": 512, "hidden_size": 128, "num_hidden_layers": 4,
    "num_attention_heads": 4, "num_key_value_heads": 2, "moe_intermediate_size": 64, "num_experts": 16,
    "num_experts_per_tok": 4}"#;
const GPT_OSS: &str = r#"{"model_type": "gpt_oss", "vocab_size": 512, "hidden_size": 128, "intermediate_size": 128,
    "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 8}"#;
const GEMMA3: &str = r#"{"model_type": "gemma3_text", "vocab_size": 512, "hidden_size": 128, "intermediate_size": 384,
    "num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}"#;
const QWEN3_5: &str = r#"{"model_type": "qwen3_5_text", "vocab_size": 512, "hidden_size": 128, "intermediate_size": 256,
    "num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64,
    "linear_num_key_heads": 1, "linear_num_value_heads": 2}"#;
const QWEN3_5_MOE: &str = r#"{"model_type": "qwen3_5_moe_text", "vocab_size": 512, "hidden_size": 128,
    "num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "num_experts": 8,
    "num_experts_per_tok": 2, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64,
    "linear_num_key_heads": 1, "linear_num_value_heads": 2}"#;

/// A config, and flags that follow `--batch-size 8 --seq-len 256`. On a GPU no rank holds less than the 5 MiB that the
/// check of the kernels takes at the start.
pub const CASES: [(&str, &str); 60] = [
    (LLAMA, "--ranks 1 --microbatches 1"),
    (LLAMA, "--ranks 1 --microbatches 1 --recompute"),
    (LLAMA, "--ranks 2"),
    (LLAMA, "--ranks 4 --schedule gpipe"),
    (LLAMA, "--ranks 2 --schedule gpipe --recompute"),
    (LLAMA, "--ranks 2 --schedule zbv --dtype bf16"),
    (LLAMA, "--ranks 3 --schedule zb-h1 --microbatches 3,1,4"),
    (LLAMA, "--ranks 2 --schedule zb-h2 --recompute-layers 1-2,5"),
    (LLAMA, "--ranks 2 --schedule interleaved --chunks 3 --microbatches 4"),
    (LLAMA, "--ranks 2 --schedule dualpipe-v --batch-size 4 --seq-len 700"),
    (LLAMA, "--ranks 2 --replicas 2 --partition 2,6"),
    (LLAMA, "--ranks 2 --memory 24MiB"),
    (LLAMA, "--ranks 2 --composed"),
    (TIED_LLAMA, "--ranks 1 --batch-size 2 --seq-len 16"),
    (TIED_LLAMA, "--ranks 1 --replicas 4 --batch-size 4 --seq-len 32"),
    (TIED_LLAMA, "--ranks 1 --replicas 4 --batch-size 4 --seq-len 32 --dtype bf16"),
    (TIED_LLAMA, "--ranks 2 --replicas 2 --batch-size 4 --seq-len 64 --whole-optimizer"),
    (TIED_LLAMA, "--ranks 2 --schedule zbv --batch-size 4"),
    (TIED_LLAMA, "--ranks 3 --batch-size 4 --microbatches 2 --dtype bf16 --recompute"),
    (LLAMA, "--ranks 2 --lora-rank 8"),
    (LLAMA, "--ranks 2 --schedule zbv --lora-rank 32 --lora-dropout 0.1 --dtype bf16"),
    (TIED_LLAMA, "--ranks 2 --replicas 2 --batch-size 4 --lora-rank 4 --lora-targets q_proj,v_proj --recompute"),
    (GPT2, "--ranks 3 --schedule zb-h1 --lora-rank 16 --seq-len 512"),
    (QWEN3, "--ranks 1 --microbatches 1 --lora-rank 8 --lora-dropout 0.1"),
    (LLAMA, "--ranks 2 --lora-rank 8 --quantize nf4"),
    (WIDE_LLAMA, "--ranks 1 --lora-rank 8 --quantize nf4 --batch-size 2 --seq-len 64 --dtype bf16"),
    (WIDE_LLAMA, "--ranks 1 --batch-size 2 --seq-len 32 --offload optimizer"),
    (WIDE_LLAMA, "--ranks 1 --batch-size 2 --seq-len 32 --offload optimizer,weights"),
    (LLAMA, "--ranks 2 --schedule gpipe --microbatches 8 --seq-len 512 --offload activations"),
    (
        TIED_LLAMA,
        "--ranks 2 --schedule interleaved-zb --chunks 3 --batch-size 4 --offload activations,optimizer,weights",
    ),
    (QWEN3, "--ranks 2"),
    (QWEN3, "--ranks 2 --schedule zb-h2 --dtype bf16"),
    (GPT2, "--ranks 2"),
    (GPT2, "--ranks 2 --dropout 0 --schedule looped-bfs"),
    (GPT2, "--ranks 2 --schedule interleaved-zb --dtype bf16"),
    (GPT2, "--ranks 4 --schedule zbv --microbatches 4"),
    (GPT2, "--ranks 3 --schedule zb-h2 --recompute --microbatches 4"),
    (GPT2, "--ranks 1 --batch-size 1 --seq-len 1024"),
    (GPT2, "--ranks 3 --memory 20MiB --dtype bf16"),
    (LLAMA, "--ranks 2 --batch-size 1 --seq-len 2048"),
    (LLAMA, "--ranks 3 --schedule 1f1b --batch-size 2 --seq-len 700 --max-slice 128 --recompute"),
    (LLAMA, "--ranks 2 --batch-size 2 --seq-len 1024 --max-slice 200 --lora-rank 8 --dtype bf16"),
    (GPT2, "--ranks 2 --schedule zb-h1 --batch-size 2 --seq-len 1024 --max-slice 256 --partition 4.5,3.5"),
    (LLAMA, "--ranks 2 --schedule gpipe --partition 2.5,5.5 --recompute-layers 2-3"),
    (TIED_LLAMA, "--ranks 3 --schedule 1f1b --partition 4.5,0.875,0.625 --batch-size 4"),
    (TIED_LLAMA, "--ranks 4 --batch-size 4 --dtype bf16"),
    (LLAMA, "--ranks 2 --memory 30MiB,12MiB"),
    (QWEN3_MOE, "--ranks 1 --microbatches 1"),
    (QWEN3_MOE, "--ranks 2 --schedule zbv --dtype bf16"),
    (QWEN3_MOE, "--ranks 1 --microbatches 1 --recompute --lora-rank 8 --quantize nf4"),
    (GPT_OSS, "--ranks 2 --schedule zb-h2"),
    (GPT_OSS, "--ranks 1 --microbatches 1 --lora-rank 8"),
    (GEMMA3, "--ranks 2 --schedule zb-h1 --microbatches 4"),
    (GEMMA3, "--ranks 1 --microbatches 1 --recompute --lora-rank 8"),
    (QWEN3_5, "--ranks 1 --microbatches 1"),
    (QWEN3_5, "--ranks 2 --schedule zbv --dtype bf16 --microbatches 4"),
    (QWEN3_5, "--ranks 1 --microbatches 1 --recompute --lora-rank 8"),
    (QWEN3_5, "--ranks 2 --batch-size 1 --seq-len 4096 --max-slice 512 --recompute"),
    (QWEN3_5_MOE, "--ranks 2 --schedule zb-h2"),
    (QWEN3_5_MOE, "--ranks 1 --microbatches 1 --recompute --dtype bf16"),
];

/// Writes the config into `folder`, and returns all the case's flags.
pub fn prepare(folder: &Path, (config, flags): (&str, &str)) -> Vec<String> {
    std::fs::write(folder.join("config.json"), config).unwrap();
    let model = ["--model", folder.to_str().unwrap()].into_iter();
    model.chain("--batch-size 8 --seq-len 256".split(' ')).chain(flags.split(' ')).map(String::from).collect()
}

/// Each rank's peak, by `girandole plan`.
pub fn foretold(mut girandole: Command, flags: &[String]) -> Vec<f64> {
    let output = girandole.args(["plan", "--format", "json"]).args(flags).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let summary: Value = serde_json::from_slice(&output.stdout).unwrap();
    summary["peak_bytes"].as_array().unwrap().iter().map(|bytes| bytes.as_f64().unwrap()).collect()
}

/// Prints each rank's forecast over its peak. Returns whether all are within 10%, and within any budget in `flags`.
pub fn compare(flags: &str, foretold: &[f64], peaks: &[f64]) -> bool {
    assert_eq!(foretold.len(), peaks.len());
    let ratios: Vec<_> = foretold.iter().zip(peaks).map(|(foretold, peak)| foretold / peak).collect();
    println!("{ratios:.3?} for {flags}");
    let budgets = flags.split_once("--memory ").map_or("inf", |(_, rest)| rest.split(' ').next().unwrap()).split(',');
    let budgets = budgets.map(|amount| amount.trim_end_matches("MiB").parse::<f64>().unwrap() * (1 << 20) as f64);
    ratios.iter().all(|ratio| (0.9..=1.1).contains(ratio))
        && peaks.iter().zip(budgets.cycle()).all(|(&peak, budget)| peak <= budget)
}
