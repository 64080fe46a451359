//! The replacements of candle's layers, and the examples that are made of them, against PyTorch's answers.

use candle_core::DType;
use girandole::{LaunchOptions, Transport};

use crate::candle_cases::Form;
use crate::candle_operations::assert_replacements_are_right;
use crate::example_cases::Example;
use crate::gpu::Gpu;

#[test]
#[ignore = "needs a GPU, real or simulated"]
fn the_replacements_give_pytorchs_gradients() {
    assert_replacements_are_right(
        &Gpu::open().device,
        &[DType::F32, DType::BF16],
        &[Form::Plain, Form::UsedBefore, Form::UsedAfter, Form::AllAreViews],
    );
}

#[test]
#[ignore = "needs a GPU, real or simulated"]
fn both_examples_train_as_in_pytorch_on_one_gpu() {
    let options = LaunchOptions::new(1).transport(Transport::Nccl).in_process(true);
    for example in [Example::unet(DType::F32).unwrap(), Example::experts().unwrap()] {
        example.assert_trains_as_in_pytorch(&options, |builder| builder);
    }
}
