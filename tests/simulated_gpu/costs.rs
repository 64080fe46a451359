//! What training costs in launches and in bytes moved, as the simulated GPU counts them.

use girandole::candle_core::{DType, Result, Tensor, Var};
use girandole::models::{Dataset, LanguageModel};
use girandole::{Pipeline, launch};
use girandole_kernels::{
    self as kernels, Activation, AdamWRule, AdamWUpdate, Buffer, Key, Mask, Norm, NormExtras, Rotation, Rows, Sum,
};

use crate::driver::{Log, job, take_traffic};
use crate::gpu::Gpu;

/// The launches of a second step, of one microbatch.
fn launches(blocks: usize) -> usize {
    let config = format!(
        r#"{{"model_type": "llama", "vocab_size": 256, "hidden_size": 16, "intermediate_size": 32,
            "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": {blocks}}}"#
    );
    let model = LanguageModel::from_config(&config).unwrap();
    let batch = Dataset::from_text("one step and another", &model, Some(8)).unwrap().batches(1).next().unwrap();
    let counts = launch(&job(1), |comm| {
        let mut pipeline = Pipeline::builder(&model, comm).dtype(DType::BF16).build()?;
        pipeline.train_step(&batch)?;
        Log::take();
        pipeline.train_step(&batch)?;
        let log = Log::take();
        Ok(["launch", "set", "copy"].map(|call| log.count(0, call)).iter().sum())
    });
    counts.unwrap()[0]
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_block_takes_at_most_40_launches_forward_and_backward() {
    let of_block = launches(3) - launches(2);
    println!("{of_block} launches for a block");
    assert!((20..=40).contains(&of_block), "{of_block}");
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
        let bytes_each = take_traffic(kernel) as f64 / (TOKENS * WIDTH) as f64;
        println!("{kernel}: {bytes_each:.2} bytes an element, for {least_bytes_each}");
        assert!((1.0..=1.1).contains(&(bytes_each / least_bytes_each)), "{kernel} moves {bytes_each} bytes an element");
    };
    take_traffic("");

    kernels.add(matrix(WIDTH)?, &matrix(WIDTH)?)?;
    check("add_bf16", 6.0);
    kernels.dropout(matrix(WIDTH)?, Mask::new(Key::new(0), 0.1), &rows)?;
    check("dropout", 4.0);
    kernels.rotate(
        matrix(WIDTH)?,
        &Rotation { heads: 16, table: Buffer::of(&ones(40, 64, DType::F32)?)?, reverse: false },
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
        let (norm, addend) = (Norm { weight: row.clone(), bias, epsilon: 1e-5 }, matrix(WIDTH)?);
        let (input, _) = kernels.norm(matrix(WIDTH)?, Some(&addend), &norm)?;
        check(name, 8.0);
        let mut sums = [(); 2].map(|()| Sum { like: ones(1, WIDTH, DType::F32).unwrap(), value: None });
        let [weight_sum, bias_sum] = sums.each_mut().map(Some);
        let bias_sum = bias_sum.filter(|_| norm.bias.is_some());
        let extras = NormExtras { addend: Some(&addend), weight_sum, bias_sum, rebuild: true };
        kernels.norm_backward(&input, matrix(WIDTH)?, &norm, extras)?;
        check(name, 10.0);
    }

    let [weight, first, second, narrow] = [DType::F32, DType::F32, DType::F32, DType::BF16]
        .map(|dtype| Var::ones((TOKENS, WIDTH), dtype, &device).unwrap());
    let rule = AdamWRule { scale: 1.0, beta1: 0.9, beta2: 0.9, keep: 1.0, rate: 0.1, unbias: 1.0, epsilon: 1e-8 };
    let (weight, first, second, gradient) = (&weight, &first, &second, ones(TOKENS, WIDTH, DType::F32)?);
    kernels.adamw(&[AdamWUpdate {
        weight,
        narrow: Some(&narrow),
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
