//! What training costs in launches and in bytes moved, as the simulated GPU counts them.

use girandole::candle_core::{DType, Result, Tensor, Var};
use girandole::models::{Dataset, LanguageModel, Lora, Sampling};
use girandole::{Pipeline, launch};
use girandole_kernels::{
    self as kernels, Activation, AdamWRule, AdamWUpdate, Buffer, Key, Mask, Norm, NormExtras, Rotation, Rows, Sum,
};

use crate::driver::{Log, Outcome, is_on_counting_host, job, take_executed};
use crate::gpu::Gpu;

/// With Llama-3.2-1B's blocks.
fn llama(blocks: usize) -> LanguageModel {
    let config = format!(
        r#"{{"model_type": "llama", "vocab_size": 256, "hidden_size": 2048, "intermediate_size": 8192,
            "num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": {blocks},
            "max_position_embeddings": 4096}}"#
    );
    LanguageModel::from_config(&config).unwrap()
}

fn gpt2() -> LanguageModel {
    LanguageModel::from_config(r#"{"model_type": "gpt2", "n_layer": 2}"#).unwrap()
}

/// The calls that `work` makes on one rank, the second time.
fn calls(model: &LanguageModel, work: impl Fn(&mut Pipeline) -> Outcome + Sync) -> Log {
    let logs = launch(&job(1), |comm| {
        let mut pipeline = Pipeline::builder(model, comm).dtype(DType::BF16).build()?;
        work(&mut pipeline)?;
        Log::take();
        work(&mut pipeline)?;
        Ok(Log::take())
    });
    logs.unwrap().remove(0)
}

fn step(model: &LanguageModel, rows: usize, length: usize) -> Log {
    let data = Dataset::from_text(&"a".repeat(rows * (length + 1)), model, Some(length)).unwrap();
    let batch = data.batches(rows).next().unwrap().unwrap();
    calls(model, |pipeline| Ok(pipeline.train_step(&batch).map(drop)?))
}

fn generate(model: &LanguageModel, tokens: usize) -> Log {
    let sampling = Sampling::new(tokens).stop_at_end(false);
    calls(model, |pipeline| Ok(model.sample(pipeline, &[1, 2, 3], sampling).map(drop)?))
}

fn launches(log: &Log) -> usize {
    ["launch", "set", "copy"].map(|call| log.count(0, call)).iter().sum()
}

/// For one row of 4,096 tokens, forward and backward.
fn launches_of_block(adapt: impl Fn(LanguageModel) -> LanguageModel) -> usize {
    let [fewer, more] = [1, 2].map(|blocks| launches(&step(&adapt(llama(blocks)), 1, 4096)));
    println!("{} launches for a block", more - fewer);
    more - fewer
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_block_takes_at_most_35_launches_forward_and_backward() {
    if is_on_counting_host("90") {
        assert!((20..=35).contains(&launches_of_block(|model| model)));
    }
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_block_with_lora_takes_at_most_55_launches_whatever_its_rank_and_scale() {
    if is_on_counting_host("90") {
        for (rank, alpha) in [(8, 8.0), (16, 32.0), (4, 8.0), (3, 1.0)] {
            assert!((30..=55).contains(&launches_of_block(|model| model.lora(Lora::new(rank).alpha(alpha)).unwrap())));
        }
    }
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_step_has_the_same_launches_for_8_experts_as_for_128_and_waits_as_a_dense_one_does() {
    if !is_on_counting_host("90") {
        return;
    }
    let waits = |log: &Log| log.count(0, "download");
    let adapt: [fn(LanguageModel) -> LanguageModel; 2] =
        [|model| model, |model| model.quantize_nf4().lora(Lora::new(8)).unwrap()];
    for (family, adapt) in
        ["qwen3_moe", "gpt_oss", "qwen3_5_moe_text"].into_iter().flat_map(|own| adapt.map(|adapt| (own, adapt)))
    {
        let [few, many] = [8, 128].map(|experts| {
            let config = format!(
                r#"{{"model_type": "{family}", "vocab_size": 256, "hidden_size": 256, "num_hidden_layers": 4,
                    "intermediate_size": 128, "moe_intermediate_size": 128, "num_attention_heads": 8,
                    "num_key_value_heads": 2, "num_experts": {experts}, "num_experts_per_tok": 4}}"#
            );
            step(&adapt(LanguageModel::from_config(&config).unwrap()), 2, 2048)
        });
        println!("{family}: {} launches and {} waits", launches(&many), waits(&many));
        assert_eq!(launches(&few), launches(&many), "{family}");
        assert_eq!(waits(&many), waits(&step(&llama(1), 2, 2048)), "{family}");
    }
}

#[test]
#[ignore = "needs the simulated driver"]
fn no_product_of_gpt2_or_of_a_narrow_adapter_is_unaligned() {
    if !is_on_counting_host("90") {
        return;
    }
    let adapted = |model: LanguageModel, lora| model.lora(lora).unwrap();
    let models = [
        gpt2(),
        adapted(gpt2(), Lora::new(4)),
        adapted(llama(1), Lora::new(4)),
        adapted(llama(1), Lora::new(3)).adapter_dropout(0.1).unwrap(),
    ];
    for (index, model) in models.iter().enumerate() {
        for log in [step(model, 3, 101), generate(model, 2)] {
            let unaligned: Vec<_> = log.on(0, "unaligned product").map(|call| &call.detail).collect();
            assert!(unaligned.is_empty() && launches(&log) > 10, "model {index}: {unaligned:?}");
        }
    }
}

#[test]
#[ignore = "needs the simulated driver"]
fn one_rank_joins_short_rows_into_few_microbatches() {
    if is_on_counting_host("90") {
        let microbatches = |rows, length| {
            step(&llama(1), rows, length).on(0, "launch").filter(|call| call.detail.starts_with("gather")).count()
        };
        assert_eq!([microbatches(16, 64), microbatches(16, 512), microbatches(4, 4096)], [1, 2, 4]);
    }
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_generated_token_takes_at_most_14_launches_a_block_and_only_its_number_is_read() {
    if is_on_counting_host("90") {
        let of_token = |blocks| launches(&generate(&llama(blocks), 3)) - launches(&generate(&llama(blocks), 2));
        assert!((8..=14).contains(&(of_token(2) - of_token(1))), "{}", of_token(2) - of_token(1));
        assert!(generate(&llama(1), 3).on(0, "download").map(|call| &call.detail).eq(["4"; 3]));
    }
}

#[test]
#[ignore = "needs the simulated driver"]
fn new_weights_are_drawn_on_the_gpu_and_all_blocks_share_one_rotary_table() {
    if is_on_counting_host("90") {
        let uploaded = |blocks| {
            let model = llama(blocks);
            let batch =
                Dataset::from_text(&"a".repeat(99), &model, Some(64)).unwrap().batches(1).next().unwrap().unwrap();
            launch(&job(1), |comm| Ok(Pipeline::builder(&model, comm).build()?.train_step(&batch)?)).unwrap();
            let log = Log::take();
            let uploads = log.on(0, "upload").chain(log.on(0, "pinned upload"));
            uploads.map(|call| call.detail.parse::<usize>().unwrap()).sum::<usize>()
        };
        // The first pipeline also tries the kernels.
        uploaded(1);
        assert_eq!(uploaded(3), uploaded(1));
    }
}

#[test]
#[ignore = "needs the simulated driver"]
fn kernels_move_little_more_than_they_must() -> Result<()> {
    const TOKENS: usize = 64;
    const WIDTH: usize = 1024;
    let Gpu { device, stream } = Gpu::open();
    kernels::prepare(&device)?;
    let (kernels, rows) = (kernels::fastest(&device, DType::BF16), Rows::new([(0, 40), (1, 24)]));
    let ones = |rows, width, dtype| Tensor::ones((rows, width), dtype, &device);
    // Only a kernel's own output can be changed in place.
    let matrix = |width| Buffer::of(&ones(TOKENS, width, DType::BF16)?)?.zeros_like();
    let check = |kernel: &str, least_bytes_each: f64| {
        stream.synchronize().unwrap();
        let bytes_each = take_executed(kernel).moved_bytes as f64 / (TOKENS * WIDTH) as f64;
        println!("{kernel}: {bytes_each:.2} bytes an element, for {least_bytes_each}");
        assert!((1.0..=1.1).contains(&(bytes_each / least_bytes_each)), "{kernel} moves {bytes_each} bytes an element");
    };
    take_executed("");

    kernels.add(matrix(WIDTH)?, &matrix(WIDTH)?)?;
    check("add_bf16", 6.0);
    kernels.dropout(matrix(WIDTH)?, Mask::new(Key::new(0), 0.1), &rows)?;
    check("dropout", 4.0);
    kernels.rotate(
        matrix(WIDTH)?,
        &Rotation { heads: 16, head_width: 64, table: Buffer::of(&ones(40, 64, DType::F32)?)?, reverse: false },
        &rows,
    )?;
    // Each token also has its angles, which take 4 bytes for an element of one head.
    check("rotate", 4.25);
    kernels.gather(&matrix(WIDTH)?, &[3; TOKENS])?;
    check("gather", 4.0);
    for (activation, name, inputs) in [(Activation::Gelu, "gelu", 1), (Activation::SwiGlu, "swiglu", 2)] {
        kernels.activate(&matrix(inputs * WIDTH)?, activation)?;
        check(name, 2.0 * (inputs + 1) as f64);
        kernels.activate_backward(matrix(inputs * WIDTH)?, matrix(WIDTH)?, activation)?;
        check(name, 4.0 * (inputs + 1) as f64);
    }
    let row = Buffer::of(&ones(1, WIDTH, DType::BF16)?)?;
    for (name, bias) in [("rms_norm", None), ("layer_norm", Some(row.clone()))] {
        let (norm, addend) = (Norm { weight: row.clone(), bias, offset: 0.0, epsilon: 1e-5 }, matrix(WIDTH)?);
        let (input, _) = kernels.norm(matrix(WIDTH)?, Some(&addend), &norm)?;
        check(name, 8.0);
        let mut sums = [(); 2].map(|()| Sum { like: ones(1, WIDTH, DType::F32).unwrap(), value: None });
        let [weight_sum, bias_sum] = sums.each_mut().map(Some);
        let bias_sum = bias_sum.filter(|_| norm.bias.is_some());
        let extras = NormExtras { addend: Some(&addend), weight_sum, bias_sum, rebuild: true };
        kernels.norm_backward(&input, matrix(WIDTH)?, &norm, extras)?;
        check(name, 10.0);
    }

    let [weight, first, second, bf16_copy] = [DType::F32, DType::F32, DType::F32, DType::BF16]
        .map(|dtype| Var::ones((TOKENS, WIDTH), dtype, &device).unwrap());
    let rule = AdamWRule { scale: 1.0, beta1: 0.9, beta2: 0.9, keep: 1.0, rate: 0.1, unbias: 1.0, epsilon: 1e-8 };
    let (weight, first, second, gradient) = (&weight, &first, &second, ones(TOKENS, WIDTH, DType::F32)?);
    kernels.adamw(&[AdamWUpdate {
        weight,
        bf16_copy: Some(&bf16_copy),
        gradient: Buffer::of(&gradient)?,
        first,
        second,
        rule,
    }])?;
    check("adamw", 30.0);
    kernels.sum_of_squares(&[gradient])?;
    check("sum_of_squares", 4.0);
    Ok(())
}
