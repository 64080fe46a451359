//! The CPU's kernels against the composed ones, and attention against its definition.

use girandole::candle_core::{DType, Device, Result, Tensor};
use girandole_kernels::{Attention, Buffer, COMPOSED, Rows, fastest};

use crate::kernel_cases::assert_kernels_agree;
use crate::support::*;

#[test]
fn cpu_kernels_agree_with_the_composed_ones_in_f32_and_bf16() {
    for dtype in [DType::F32, DType::BF16] {
        assert_kernels_agree(&Device::Cpu, dtype, 64);
    }
}

#[test]
fn a_query_sees_its_own_row_up_to_itself_and_within_the_window() -> Result<()> {
    // With equal scores, the output is the mean of the values that are seen, and each value is its token's number.
    let (lengths, window) = ([300, 0, 5], 7);
    let tokens = Tensor::arange(0f32, 305.0, &Device::Cpu)?.unsqueeze(1)?;
    let input = Buffer::of(&Tensor::cat(&[&tokens.zeros_like()?, &tokens.zeros_like()?, &tokens], 1)?)?;
    let attention = Attention { heads: 1, key_heads: 1, head_width: 1, window: Some(window), mask: None };
    for kernels in [COMPOSED, fastest(&Device::Cpu, DType::F32)] {
        let output = kernels.attention(&input, &attention, &Rows::new(lengths.into_iter().enumerate()), None)?.output;
        for (token, found) in values(&output.to_tensor()?).into_iter().enumerate() {
            let first_seen = (token + 1).saturating_sub(window).max(if token < 300 { 0 } else { 300 });
            assert_near(found, (first_seen + token) as f64 / 2.0, 1e-5, "the mean");
        }
    }
    Ok(())
}
