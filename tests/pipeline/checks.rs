//! What `check_gradients` finds, and what it says of it.

use girandole::candle_core::{DType, Module, Result, Tensor};
use girandole::candle_nn::{self, Activation, Conv1dConfig, Conv2dConfig, VarBuilder, seq};
use girandole::models::layers::{Dropout, Embedding};
use girandole::models::nn::{self, ops};
use girandole::{Activations, Context, Error, GradientCheck, Layer, Loss, Model, TensorBatch, check_gradients};

use crate::support::*;

type Build = fn(VarBuilder) -> Result<Box<dyn Layer>>;

/// Layer 1 of 3 is the one under test. The others are right, and take any shape with four channels.
fn around(middle: Build) -> impl Model {
    toy(3, move |index, vb| {
        if index == 1 {
            return middle(vb.pp(1));
        }
        let conv = nn::conv1d(4, 4, 1, Default::default(), vb.pp(index))?;
        Ok(Box::new(move |x: &Tensor| {
            let output = conv.forward(&x.flatten_from(2)?)?.tanh()?;
            if index == 0 { output.reshape(x.shape()) } else { output.to_dtype(DType::F32)?.mean(2) }
        }))
    })
}

fn batch(dims: &[usize], dtype: DType) -> TensorBatch {
    TensorBatch::new(noise(dims, 1).to_dtype(dtype).unwrap(), (noise(&[dims[0], 4], 2) + 2.0).unwrap()).unwrap()
}

fn function(run: fn(&Tensor) -> Result<Tensor>) -> Result<Box<dyn Layer>> {
    Ok(Box::new(run))
}

const LINE: &[usize] = &[6, 4, 6];
const IMAGE: &[usize] = &[3, 4, 5, 4];
const SAME: Conv1dConfig = Conv1dConfig { padding: 1, stride: 1, dilation: 1, groups: 1, cudnn_fwd_algo: None };

#[test]
fn each_wrong_layer_is_named_with_its_replacement_which_then_passes() {
    let cases: [(&[usize], &[&str], Build, Build); 10] = [
        (
            LINE,
            &["layer 1 (Conv1d, with 1.bias, 1.weight)", "nn::conv1d"],
            |vb| Ok(Box::new(candle_nn::conv1d(4, 4, 3, SAME, vb)?)),
            |vb| Ok(Box::new(nn::conv1d(4, 4, 3, SAME, vb)?)),
        ),
        (
            LINE,
            &["layer 1 (Sequential", "nn::conv1d"],
            |vb| {
                Ok(Box::new(
                    seq()
                        .add(candle_nn::conv1d(4, 4, 3, Conv1dConfig { groups: 2, ..SAME }, vb)?)
                        .add(Activation::Silu),
                ))
            },
            |vb| {
                Ok(Box::new(
                    seq().add(nn::conv1d(4, 4, 3, Conv1dConfig { groups: 2, ..SAME }, vb)?).add(Activation::Silu),
                ))
            },
        ),
        (
            IMAGE,
            &["layer 1", "nn::ops::max_pool2d"],
            |_| function(|x| x.max_pool2d(2)?.tanh()),
            |_| function(|x| ops::max_pool2d(x, 2)?.tanh()),
        ),
        (
            IMAGE,
            &["layer 1", "nn::ops::avg_pool2d"],
            |_| function(|x| x.avg_pool2d((3, 2))),
            |_| function(|x| ops::avg_pool2d(x, (3, 2))),
        ),
        (
            LINE,
            &["layer 1", "nn::ops::upsample_nearest1d"],
            |_| function(|x| Tensor::cat(&[&x.upsample_nearest1d(12)?, x], 2)),
            |_| function(|x| Tensor::cat(&[&ops::upsample_nearest1d(x, 12)?, x], 2)),
        ),
        (
            IMAGE,
            &["layer 1", "nn::ops::upsample_nearest2d"],
            |_| function(|x| Tensor::cat(&[x.upsample_nearest2d(10, 8)?.flatten_from(2)?, x.flatten_from(2)?], 2)),
            |_| {
                function(|x| Tensor::cat(&[ops::upsample_nearest2d(x, 10, 8)?.flatten_from(2)?, x.flatten_from(2)?], 2))
            },
        ),
        (
            LINE,
            &["layer 1 (RmsNorm, with 1.weight)", "nn::layer_norm or rms_norm"],
            |vb| Ok(Box::new(candle_nn::rms_norm(6, 1e-5, vb)?)),
            |vb| Ok(Box::new(nn::rms_norm(6, 1e-5, vb)?)),
        ),
        (
            LINE,
            &["layer 1", "softmax_last_dim"],
            |_| function(|x| (candle_nn::ops::softmax_last_dim(&(x * 3.0)?)? * 5.0)? * x),
            |_| function(|x| (ops::softmax_last_dim(&(x * 3.0)?)? * 5.0)? * x),
        ),
        (
            LINE,
            &["the backward pass of layer 1 (ConvTranspose1d", "nn::conv_transpose1d"],
            |vb| Ok(Box::new(candle_nn::conv_transpose1d(4, 4, 2, Default::default(), vb)?)),
            |vb| Ok(Box::new(nn::conv_transpose1d(4, 4, 2, Default::default(), vb)?)),
        ),
        (
            LINE,
            &["layer 1 (Dropout), which gives another result each time", "layers::Dropout"],
            |_| Ok(Box::new(candle_nn::Dropout::new(0.5))),
            |_| Ok(Box::new(Dropout::new(0.5, "a")?)),
        ),
    ];
    for (dims, parts, wrong, right) in cases {
        let message = check_gradients(&around(wrong), &batch(dims, DType::F32)).expect_err(parts[1]).to_string();
        assert_mentions(&message, parts);
        assert_eq!(message.matches("girandole::models").count(), 1, "{message}");
        check_gradients(&around(right), &batch(dims, DType::F32)).unwrap_or_else(|error| panic!("{parts:?}: {error}"));
    }
}

#[test]
fn a_missing_part_of_a_large_gradient_is_found_although_the_rest_is_right() {
    let model = toy(1, |_, vb| {
        let weight = vb.get_with_hints((64, 64), "weight", candle_nn::Init::Randn { mean: 0.0, stdev: 0.1 })?;
        Ok(Box::new(move |x: &Tensor| {
            x.matmul(&Tensor::cat(&[weight.narrow(1, 0, 40)?, weight.narrow(1, 40, 24)?.detach()], 1)?)
        }))
    });
    let error =
        check_gradients(&model, &TensorBatch::new(noise(&[8, 64], 1), noise(&[8, 64], 2)).unwrap()).unwrap_err();
    assert!(matches!(&error, Error::WrongGradient { names, .. } if names == &["weight"]), "{error}");
}

#[test]
fn a_wrong_gradient_is_found_although_it_is_tiny_beside_the_loss() {
    let cases: [(Build, Option<&str>); 3] = [
        (|vb| Ok(Box::new(candle_nn::conv1d(4, 4, 3, SAME, vb)?)), Some("nn::conv1d")),
        (|_| function(|x| x * x.detach()), Some("a detach")),
        (|vb| Ok(Box::new(nn::conv1d(4, 4, 3, SAME, vb)?)), None),
    ];
    let far = TensorBatch::new(noise(LINE, 1), (noise(&[6, 4], 2) * 1e7).unwrap()).unwrap();
    for (build, part) in cases {
        match (check_gradients(&around(build), &far), part) {
            (Err(error), Some(part)) => assert_mentions(&error.to_string(), &["layer 1", part]),
            (result, _) => assert!(result.is_ok() && part.is_none(), "{result:?} for {part:?}"),
        }
    }
}

#[test]
fn a_padding_token_that_gets_no_gradient_is_no_fault() {
    let model = toy(1, |_, vb| Ok(Box::new(Embedding::new(vb.get((3, 4), "table")?, None)?.padding(0))));
    let ids = Tensor::new(&[0u32, 1, 0, 2], &girandole::candle_core::Device::Cpu).unwrap();
    check_gradients(&model, &TensorBatch::new(ids, noise(&[4, 4], 1)).unwrap()).unwrap();
}

#[test]
fn a_batch_norm_is_said_to_mix_rows_however_few_they_are() {
    let model = toy(1, |_, vb| Ok(Box::new(nn::batch_norm(4, 1e-5, vb)?)));
    for rows in 3..6 {
        let error = check_gradients(&model, &batch(&[rows, 4], DType::F32)).unwrap_err();
        assert!(matches!(error, Error::DependsOnSplit { .. }), "{error}");
    }
}

#[test]
fn a_deep_network_with_kinks_passes() {
    let model = toy(6, |index, vb| {
        let same = Conv2dConfig { padding: 1, ..Default::default() };
        let block = seq().add(nn::conv2d(16, 16, 3, same, vb.pp(index))?).add(Activation::Relu);
        Ok(Box::new(if index % 3 == 1 { block.add_fn(|x| ops::max_pool2d(x, 2)) } else { block }))
    });
    for seed in 0..3 {
        let batch = TensorBatch::new(noise(&[4, 16, 12, 12], seed), noise(&[4, 16, 3, 3], 9)).unwrap();
        check_gradients(&model, &batch).unwrap();
    }
}

#[test]
fn training_names_the_replacement_of_an_operation_with_no_backward_pass() {
    let cases: [(Build, &str); 5] = [
        (|_| function(|x| x.upsample_bilinear2d(7, 7, false)), "ops::upsample_bilinear2d"),
        (|_| function(|x| x.upsample_nearest2d(7, 7)), "upsample_nearest2d"),
        (|_| function(|x| x.upsample_nearest2d(10, 4)), "ops::upsample_nearest2d"),
        (|_| function(|x| x.max_pool2d_with_stride(3, 1)), "ops::max_pool2d_with_stride"),
        (|_| function(|x| x.avg_pool2d_with_stride(3, 1)), "ops::avg_pool2d_with_stride"),
    ];
    for (build, replacement) in cases {
        let error =
            try_train(&threads(2), &around(build), &[batch(IMAGE, DType::F32)], |builder| builder).err().unwrap();
        assert_mentions(&error.to_string(), &["Use girandole::models::nn::", replacement]);
    }
}

#[test]
fn a_sum_in_16_bits_passes_in_f32_and_is_found_in_bf16() {
    let model = |add: fn(&Tensor, &Tensor) -> Result<Tensor>| {
        toy(2, move |index, vb| {
            let (map, bias) = (nn::linear(4, 4, vb.pp(index))?, vb.get(4, &format!("{index}.shift"))?);
            Ok(Box::new(move |x: &Tensor| {
                if index == 0 { add(&map.forward(x)?, &bias) } else { ops::broadcast_add(&map.forward(x)?, &bias) }
            }))
        })
    };
    let (in_bf16, rows) = (GradientCheck::new().dtype(DType::BF16), batch(&[4096, 4], DType::BF16));
    check_gradients(&model(Tensor::broadcast_add), &batch(&[4096, 4], DType::F32)).unwrap();
    let error = in_bf16.run(&model(Tensor::broadcast_add), &rows).unwrap_err();
    assert!(matches!(&error, Error::WrongGradient { names, .. } if names == &["0.shift"]), "{error}");
    assert_mentions(&error.to_string(), &["in bf16", "layer 0", "ops::broadcast_add"]);
    in_bf16.run(&model(ops::broadcast_add), &rows).unwrap();
}

#[test]
fn layers_that_cannot_run_in_bf16_are_named_with_their_replacement() {
    let check = GradientCheck::new().dtype(DType::BF16).allow_mixed_rows(true);
    let cases: [(Build, Build, &str); 2] = [
        (
            |vb| Ok(Box::new(candle_nn::conv2d(4, 4, 2, Default::default(), vb)?)),
            |vb| Ok(Box::new(nn::conv2d(4, 4, 2, Default::default(), vb)?)),
            "nn::conv2d",
        ),
        (
            |vb| Ok(Box::new(candle_nn::batch_norm(4, 1e-5, vb)?)),
            |vb| Ok(Box::new(nn::batch_norm(4, 1e-5, vb)?)),
            "nn::batch_norm",
        ),
    ];
    for (wrong, right, replacement) in cases {
        assert_mentions(
            &check.run(&around(wrong), &batch(IMAGE, DType::BF16)).unwrap_err().to_string(),
            &["layer 1", replacement],
        );
        check.run(&around(right), &batch(IMAGE, DType::BF16)).unwrap();
    }
    let refused = GradientCheck::new().dtype(DType::U8).run(&around(cases[0].1), &batch(LINE, DType::F32));
    assert_mentions(&refused.unwrap_err().to_string(), &["U8 cannot be checked"]);
    GradientCheck::new().dtype(DType::F64).run(&around(cases[0].1), &batch(IMAGE, DType::F64)).unwrap();
}

#[test]
fn a_layer_that_mixes_rows_is_named_unless_that_is_allowed() {
    let cases: [Build; 3] = [
        |vb| Ok(Box::new(candle_nn::batch_norm(4, 1e-5, vb)?)),
        |_| function(|x| ops::softmax(x, 0)),
        // It takes a row's place in the microbatch for its place in the batch.
        |_| function(|x| x.broadcast_add(&Tensor::arange(0f32, x.dim(0)? as f32, x.device())?.reshape(((), 1, 1))?)),
    ];
    for build in cases {
        let error = check_gradients(&around(build), &batch(LINE, DType::F32)).unwrap_err();
        assert!(matches!(error, Error::DependsOnSplit { layer: Some(1), .. }), "{error}");
        assert_mentions(
            &error.to_string(),
            &["6 rows are split into 2 and 4", "The output of layer 1", "allow_mixed_rows"],
        );
        GradientCheck::new().allow_mixed_rows(true).run(&around(build), &batch(LINE, DType::F32)).unwrap();
    }
}

/// One layer, and this loss of its output.
struct Scored(fn(&Tensor) -> Result<Loss>);

impl Model for Scored {
    fn layer_count(&self) -> usize {
        1
    }

    fn build_layer(&self, _: usize, vb: VarBuilder) -> Result<Box<dyn Layer>> {
        Ok(Box::new(nn::linear(4, 4, vb)?))
    }

    fn loss(&self, output: &Activations, _: &Activations, _: &Context) -> Result<Loss> {
        self.0(output.single()?)
    }
}

#[test]
fn a_fault_in_the_loss_is_not_laid_on_a_layer() {
    let message = |loss| check_gradients(&Scored(loss), &batch(&[6, 4], DType::F32)).unwrap_err().to_string();
    assert_mentions(&message(|x| Loss::new(x.sqr()?.mean_all()?, 1.0)), &["must be a sum", "not a mean"]);
    assert_mentions(&message(|x| Loss::new(x.sqr()?.mean_all()?, x.dim(0)? as f64)), &["must be a sum"]);
    assert_mentions(
        &message(|x| Loss::new((x * x.detach())?.sum_all()?, x.dim(0)? as f64)),
        &["The fault is in the loss"],
    );
    let mean = Scored(|x| Loss::new(x.sqr()?.mean_all()?, 1.0));
    let allowed = GradientCheck::new().allow_mixed_rows(true).run(&mean, &batch(&[2, 4], DType::F32));
    assert_mentions(&allowed.unwrap_err().to_string(), &["not a mean"]);
    assert_mentions(&message(|x| Loss::new((x.sum_all()? * f64::NAN)?, 1.0)), &["the loss is NaN"]);
}
