//! Girandole's own kernels against the composed ones.

use candle_core::{DType, Device};
use girandole_kernels::check::{Case, compare, run};
use girandole_kernels::{Attention, COMPOSED, Kernels, fastest, prepare};

use super::random;
use crate::gpu::Gpu;
use crate::kernel_cases::assert_kernels_agree;

fn prepared() -> Device {
    let device = Gpu::open().device;
    prepare(&device).unwrap();
    device
}

/// A real GPU has the time for more.
fn cases() -> u32 {
    std::env::var("KERNEL_CASES").map_or(32, |cases| cases.parse().unwrap())
}

#[test]
#[ignore = "needs a GPU"]
fn f32_kernels_agree_with_the_composed_ones() {
    assert_kernels_agree(&prepared(), DType::F32, cases());
}

#[test]
#[ignore = "needs a GPU"]
fn bf16_kernels_agree_with_the_composed_ones() {
    assert_kernels_agree(&prepared(), DType::BF16, cases());
}

#[test]
#[ignore = "needs a GPU"]
fn results_repeat_bit_for_bit() {
    let device = prepared();
    let bits = || {
        let results = run(fastest(&device, DType::BF16), &device, DType::BF16, &Case::small()).unwrap();
        results.iter().flat_map(|result| result.values.to_vec1::<f32>().unwrap()).map(f32::to_bits).collect::<Vec<_>>()
    };
    assert!(bits() == bits());
}

#[test]
#[ignore = "needs a GPU"]
fn a_matrix_in_4_bits_is_decoded_to_the_hosts_bits() -> candle_core::Result<()> {
    use girandole_kernels::{Buffer, Packed};

    let device = prepared();
    for (stored, is_nested, width) in [(DType::F32, true, 200), (DType::F16, true, 201), (DType::BF16, false, 3)] {
        let packed = Packed { rows: 91, width, is_nested, block: Packed::NF4_BLOCK };
        let words = packed.quantize(&random(1, &[packed.rows, width], stored))?;
        for dtype in [DType::F32, DType::BF16] {
            let [found, expected] = [&device, &Device::Cpu].map(|device| {
                let matrix = fastest(device, dtype).decode(&Buffer::of(&words.to_device(device)?)?, &packed, dtype)?;
                matrix.to_tensor()?.to_dtype(DType::F32)?.to_vec2::<f32>()
            });
            assert!(found? == expected?);
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn the_widest_norms_and_heads_agree_too() -> candle_core::Result<()> {
    use girandole_kernels::{Buffer, Norm, NormExtras};

    let device = prepared();
    // The last is past the kernels' limit, as is the head below.
    for (width, dtype) in [(4096, DType::BF16), (4104, DType::BF16), (8192, DType::F32), (8200, DType::F32)] {
        let results = |kernels: &dyn Kernels, device: &Device| {
            let buffer = |seed, rows| Buffer::of(&random(seed, &[rows, width], dtype).to_device(device)?);
            let norm = Norm { weight: buffer(0, 1)?, bias: None, offset: 0.0, epsilon: 1e-5 };
            let (input, output) = kernels.norm(buffer(1, 2)?, None, &norm)?;
            let gradient = kernels.norm_backward(&input, buffer(2, 2)?, &norm, NormExtras::default())?.0;
            candle_core::Tensor::cat(&[output.to_tensor()?, gradient.to_tensor()?], 0)
        };
        let (found, expected) = (results(fastest(&device, dtype), &device)?, results(COMPOSED, &Device::Cpu)?);
        super::assert_close("a wide norm", &found, &expected, super::tolerance(dtype));
    }
    let wide = |head_width| Attention { heads: 1, key_heads: 1, head_width, window: None, mask: None };
    compare(&device, DType::F32, &Case { attentions: vec![wide(256), wide(258)], ..Case::plain(vec![5], 2..4, 4) })
}

#[test]
#[ignore = "needs a GPU"]
fn the_optimizer_takes_more_tensors_than_fit_one_launch() -> candle_core::Result<()> {
    use candle_core::{Tensor, Var};
    use girandole_kernels::{AdamWRule, AdamWUpdate, Buffer};

    let results = |kernels: &dyn Kernels, device: &Device| {
        let draw = |seed: u64| random(seed, &[if seed == 50 { 9000 } else { 1 + seed as usize % 7 }], DType::F32);
        let gradients = (0..180).map(|seed| draw(seed).to_device(device)).collect::<Result<Vec<_>, _>>()?;
        let state = |gradient: &Tensor| [(); 3].map(|()| Var::from_tensor(&gradient.abs().unwrap()).unwrap());
        let states: Vec<_> = gradients.iter().map(state).collect();
        let rule = AdamWRule { scale: 0.5, beta1: 0.9, beta2: 0.8, keep: 0.9, rate: 0.7, unbias: 1.5, epsilon: 0.01 };
        let updates = states.iter().zip(&gradients).map(|([weight, first, second], gradient)| AdamWUpdate {
            weight,
            bf16_copy: None,
            gradient: Buffer::of(gradient).unwrap(),
            first,
            second,
            rule,
        });
        kernels.adamw(&updates.collect::<Vec<_>>())?;
        let weights: Vec<_> = states.iter().map(|state| state[0].as_detached_tensor()).collect();
        Ok::<_, candle_core::Error>([Tensor::cat(&weights, 0)?, kernels.sum_of_squares(&gradients)?])
    };
    let device = prepared();
    for (found, expected) in
        results(fastest(&device, DType::F32), &device)?.iter().zip(&results(COMPOSED, &Device::Cpu)?)
    {
        super::assert_close("many tensors", found, expected, 1e-5);
    }
    Ok(())
}

/// cuBLAS may add the parts of a long sum in the format of the result, unless it is told not to.
#[test]
#[ignore = "needs a GPU"]
fn a_long_product_in_bf16_is_summed_in_f32() -> candle_core::Result<()> {
    use candle_core::Tensor;
    use girandole_kernels::{Affine, Buffer};

    const TERMS: usize = 8192;
    let device = prepared();
    // The first half adds up to 4,097, which bf16 cannot hold, and the second to -4,096.
    let term = |at: usize| if at == 0 { 2f32 } else { [1.0, -1.0][2 * at / TERMS] };
    let rows = |row: Tensor| Buffer::of(&row.repeat((8, 1))?.to_dtype(DType::BF16)?.to_device(&device)?);
    let input = rows(Tensor::from_iter((0..TERMS).map(term), &Device::Cpu)?)?;
    let map = Affine::of_weight(rows(Tensor::ones(TERMS, DType::F32, &Device::Cpu)?)?, false, 0..8);
    let sums = fastest(&device, DType::BF16).linear(&input, &[map])?;
    assert_eq!(super::widen(&sums.to_tensor()?).to_vec2::<f64>()?, [[1.0; 8]; 8]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn no_token_is_drawn_from_logits_that_are_not_finite() -> candle_core::Result<()> {
    use girandole_kernels::{Buffer, Key, NONE, Sampler};

    let device = prepared();
    for (odd, expected) in [(f32::NAN, NONE), (f32::INFINITY, NONE), (f32::NEG_INFINITY, 1500)] {
        let mut logits = vec![0f32; 2000];
        (logits[1500], logits[1999]) = (50.0, odd);
        let logits = Buffer::of(&candle_core::Tensor::new(logits, &device)?)?;
        let sampler = Sampler { key: Key::new(0), temperature: 1.0, min_p: 0.0 };
        assert_eq!(fastest(&device, DType::F32).sample(&logits, &sampler)?.to_vec1::<u32>()?, [expected]);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn the_tiles_of_cards_with_less_or_more_shared_memory_agree_too() {
    // A real GPU has only its own.
    for capability in ["89", "90"].into_iter().filter(|_| crate::driver::is_simulated()) {
        if crate::driver::is_on_host_with(&[("SIMULATED_COMPUTE_CAP", capability)]) {
            assert_kernels_agree(&prepared(), DType::BF16, 8);
        }
    }
}
