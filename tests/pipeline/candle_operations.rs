//! What each name in `tests/gradients/operations.jsonl` is in candle, and in `girandole::models::nn`.

use girandole::candle_core::{D, DType, Device, Module, ModuleT, Result, Tensor};
use girandole::candle_nn::{self, Activation, RNN, VarBuilder};
use girandole::models::nn::{self, ops};

use crate::candle_cases::{Form, Operation, cases, indices};

/// The inputs after the first, as a layer's tensors.
fn weights(x: &[Tensor]) -> VarBuilder<'static> {
    let names: &[&str] = match x.len() {
        5 => &["weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"],
        _ => &["weight", "bias"],
    };
    let last = x[x.len() - 1].detach();
    let statistics = [("running_mean", last.zeros_like().unwrap()), ("running_var", last.ones_like().unwrap())];
    let named = names.iter().copied().zip(x[1.min(x.len() - 1)..].iter().cloned()).chain(statistics);
    VarBuilder::from_tensors(named.map(|(name, tensor)| (name.into(), tensor)).collect(), last.dtype(), last.device())
}

/// The same code, with `nn` as candle's crate and then as ours.
macro_rules! both {
    ($operation:expr) => {{
        let candle: Operation = {
            use candle_nn as nn;
            $operation
        };
        (candle, Some($operation))
    }};
}

/// A method of `Tensor` on the first input, and our function of that name.
macro_rules! method {
    ($name:ident, |$x:ident, $s:ident| $($argument:expr),*) => {
        (|$x, $s| $x[0].$name($($argument),*), Some(|$x, $s| ops::$name(&$x[0], $($argument),*)))
    };
}

macro_rules! config {
    ($config:ident, $s:ident $(, $field:ident: $at:literal)*) => {{
        let mut config = candle_nn::$config { stride: $s[0], padding: $s[1], dilation: $s[2], ..Default::default() };
        $(config.$field = $s[$at];)*
        config
    }};
}

/// candle's operation, and its replacement.
pub fn operation(name: &str) -> (Operation, Option<Operation>) {
    match name {
        "Conv1d" => both!(|x, s| {
            let config = config!(Conv1dConfig, s, groups: 3);
            nn::conv1d(x[0].dim(1)?, x[2].dim(0)?, x[1].dim(2)?, config, weights(x))?.forward(&x[0])
        }),
        "ConvTranspose1d" => both!(|x, s| {
            let config = config!(ConvTranspose1dConfig, s, groups: 3, output_padding: 4);
            nn::conv_transpose1d(x[0].dim(1)?, x[2].dim(0)?, x[1].dim(2)?, config, weights(x))?.forward(&x[0])
        }),
        // From tensors, since their kernels are not square.
        "Conv2d" => both!(|x, s| {
            nn::Conv2d::new(x[1].clone(), Some(x[2].clone()), config!(Conv2dConfig, s, groups: 3)).forward(&x[0])
        }),
        "ConvTranspose2d" => both!(|x, s| {
            let config = config!(ConvTranspose2dConfig, s, output_padding: 4);
            nn::ConvTranspose2d::new(x[1].clone(), Some(x[2].clone()), config).forward(&x[0])
        }),
        "Linear" => both!(|x, _| nn::linear(4, 3, weights(x))?.forward(&x[0])),
        "Embedding" => both!(|x, s| nn::embedding(5, 4, weights(x))?.forward(&indices(&[s[0], 2], 5, x[0].device())?)),
        "PReLU" => both!(|x, _| nn::prelu(Some(4), weights(x))?.forward(&x[0])),
        "LayerNorm" => both!(|x, _| nn::layer_norm(4, 1e-5, weights(x))?.forward(&x[0])),
        "layer_norm_no_bias" => both!(|x, _| nn::layer_norm_no_bias(4, 1e-5, weights(x))?.forward(&x[0])),
        "RmsNorm" => both!(|x, _| nn::rms_norm(4, 1e-5, weights(x))?.forward(&x[0])),
        "GroupNorm" => both!(|x, _| nn::group_norm(2, 4, 1e-5, weights(x))?.forward(&x[0])),
        "BatchNorm" => both!(|x, s| nn::batch_norm(4, 1e-5, weights(x))?.forward_t(&x[0], s[0] == 1)),
        "ops::layer_norm" => both!(|x, _| nn::ops::layer_norm(&x[0], &x[1], &x[2], 1e-5)),
        "ops::rms_norm" => both!(|x, _| nn::ops::rms_norm(&x[0], &x[1], 1e-5)),
        "softmax" => both!(|x, s| nn::ops::softmax(&x[0], s[0])),
        "log_softmax" => both!(|x, s| nn::ops::log_softmax(&x[0], s[0])),
        "softmax_last_dim" => both!(|x, _| nn::ops::softmax_last_dim(&x[0])),
        "rope" => both!(|x, _| nn::rotary_emb::rope(&x[0], &x[1], &x[2])),
        "rope_i" => both!(|x, _| nn::rotary_emb::rope_i(&x[0], &x[1], &x[2])),
        "rope_thd" => both!(|x, _| nn::rotary_emb::rope_thd(&x[0], &x[1], &x[2])),
        "binary_cross_entropy_with_logit" => {
            both!(|x, s| nn::loss::binary_cross_entropy_with_logit(&(&x[0] * s[0] as f64)?, &x[1].abs()?))
        }
        "max_pool2d" => method!(max_pool2d, |x, s| (s[0], s[1])),
        "avg_pool2d" => method!(avg_pool2d, |x, s| (s[0], s[1])),
        "max_pool2d_with_stride" => method!(max_pool2d_with_stride, |x, s| (s[0], s[1]), (s[2], s[3])),
        "avg_pool2d_with_stride" => method!(avg_pool2d_with_stride, |x, s| (s[0], s[1]), (s[2], s[3])),
        "upsample_nearest1d" => method!(upsample_nearest1d, |x, s| s[0]),
        "upsample_nearest2d" => method!(upsample_nearest2d, |x, s| s[0], s[1]),
        "upsample_bilinear2d" => method!(upsample_bilinear2d, |x, s| s[0], s[1], s[2] == 1),
        "upsample_bilinear2d_with_scale" => {
            method!(upsample_bilinear2d_with_scale, |x, s| s[0] as f64 / 10.0, s[1] as f64 / 10.0, s[2] == 1)
        }
        "broadcast_add" => method!(broadcast_add, |x, _s| &x[1]),
        "broadcast_mul" => method!(broadcast_mul, |x, _s| &x[1]),
        "max" => method!(max, |x, s| s[0]),
        "min" => method!(min, |x, s| s[0]),
        "unfold" => method!(unfold, |x, s| s[0], s[1], s[2]),
        "scatter" => {
            method!(scatter, |x, _s| &Tensor::new(&[[0u32, 2, 4], [1, 3, 0], [2, 4, 1]], x[0].device())?, &x[1], 1)
        }
        "scatter_add" => method!(scatter_add, |x, s| &indices(&[3, s[0]], 5, x[0].device())?, &x[1].abs()?, 1),
        _ => (only_in_candle(name), None),
    }
}

const ACTIVATIONS: [Activation; 15] = {
    use Activation::*;
    let (elu, leaky) = (Elu(0.5), LeakyRelu(0.25));
    [
        Gelu,
        NewGelu,
        Relu,
        Relu2,
        Relu6,
        Silu,
        Sigmoid,
        HardSigmoid,
        Swiglu,
        Swish,
        Mish,
        HardSwish,
        elu,
        leaky,
        GeluPytorchTanh,
    ]
};

fn recurrent(layer: impl RNN, input: &Tensor) -> Result<Tensor> {
    layer.states_to_tensor(&layer.seq(input)?)?.flatten_from(1)
}

fn classes(logits: &Tensor) -> Result<Tensor> {
    indices(&logits.dims()[..1], 5, logits.device())
}

fn only_in_candle(name: &str) -> Operation {
    use candle_nn::{loss, ops, rotary_emb};
    match name {
        "LSTM" => |x, _| recurrent(candle_nn::lstm(5, 2, Default::default(), weights(x))?, &x[0]),
        "GRU" => |x, _| recurrent(candle_nn::gru(5, 2, Default::default(), weights(x))?, &x[0]),
        "Activation" => |x, s| ACTIVATIONS[s[0]].forward(&(&x[0] * 8.0)?),
        "selu" => |x, _| ops::selu(&x[0], 1.5, 1.25),
        "layer_norm_slow" => |x, _| ops::layer_norm_slow(&x[0], &x[1], &x[2], 1e-5),
        "rms_norm_slow" => |x, _| ops::rms_norm_slow(&x[0], &x[1], 1e-5),
        "rope_slow" => |x, _| rotary_emb::rope_slow(&x[0], &x[1], &x[2]),
        "rope_i_slow" => |x, _| rotary_emb::rope_i_slow(&x[0], &x[1], &x[2]),
        "pixel_shuffle" => |x, _| ops::pixel_shuffle(&x[0], 2),
        "pixel_unshuffle" => |x, _| ops::pixel_unshuffle(&x[0], 2),
        "replication_pad2d" => |x, _| ops::replication_pad2d(&x[0], 1),
        "cross_entropy" => |x, _| loss::cross_entropy(&x[0], &classes(&x[0])?),
        "nll" => |x, _| loss::nll(&(&x[0] - 1.0)?, &classes(&x[0])?),
        "mse" => |x, _| loss::mse(&x[0], &x[1]),
        "huber" => |x, _| loss::huber(&x[0], &x[1], 0.7),
        "neg" => |x, _| x[0].neg(),
        "exp" => |x, _| x[0].exp(),
        "abs" => |x, _| x[0].abs(),
        "sin" => |x, _| x[0].sin(),
        "cos" => |x, _| x[0].cos(),
        "tanh" => |x, _| x[0].tanh(),
        "erf" => |x, _| x[0].erf(),
        "recip" => |x, _| (&x[0] + 2.0)?.recip(),
        "log" => |x, _| (&x[0] + 2.0)?.log(),
        "sqrt" => |x, _| (&x[0] + 2.0)?.sqrt(),
        "sqr" => |x, _| x[0].sqr(),
        "powf" => |x, _| (&x[0] + 2.0)?.powf(1.5),
        "pow" => |x, _| (&x[0] + 2.0)?.pow(&x[1]),
        "affine" => |x, _| x[0].affine(3.0, 1.0),
        "clamp" => |x, _| x[0].clamp(-0.5, 0.25),
        "to_dtype" => |x, _| x[0].to_dtype(DType::F32),
        "add" => |x, _| &x[0] + &x[1],
        "sub" => |x, _| &x[0] - &x[1],
        "mul" => |x, _| &x[0] * &x[1],
        "div" => |x, _| &x[0] / (&x[1] + 2.0)?,
        "maximum" => |x, _| x[0].maximum(&x[1]),
        "minimum" => |x, _| x[0].minimum(&x[1]),
        "broadcast_sub" => |x, _| x[0].broadcast_sub(&x[1]),
        "broadcast_div" => |x, _| x[0].broadcast_div(&(&x[1] + 2.0)?),
        "broadcast_maximum" => |x, _| x[0].broadcast_maximum(&x[1]),
        "broadcast_minimum" => |x, _| x[0].broadcast_minimum(&x[1]),
        "broadcast_as" => |x, s| x[0].broadcast_as((s[0], 4)),
        "where_cond" => |x, _| x[0].gt(0.0)?.where_cond(&x[0], &x[1]),
        "matmul" => |x, _| x[0].matmul(&x[1]),
        "broadcast_matmul" => |x, _| x[0].broadcast_matmul(&x[1]),
        "cumsum" => |x, _| x[0].cumsum(1),
        "sum" => |x, s| x[0].abs()?.sum(s[0]),
        "mean" => |x, s| x[0].abs()?.mean(s[0]),
        "var" => |x, s| x[0].var(s[0]),
        "log_sum_exp" => |x, s| x[0].log_sum_exp(s[0]),
        "norm" => |x, _| x[0].norm(),
        "narrow" => |x, _| x[0].narrow(1, 1, 2),
        "chunk" => |x, _| x[0].chunk(2, 1).and_then(|halves| &halves[0] * &halves[1]),
        "cat" => |x, _| Tensor::cat(&[&x[0], &x[1], &x[0]], 1),
        "stack" => |x, _| Tensor::stack(x, 2),
        "transpose" => |x, _| x[0].transpose(0, 2),
        "permute" => |x, _| x[0].permute((1, 2, 0)),
        "reshape" => |x, _| x[0].reshape((6, 10)),
        "repeat" => |x, _| x[0].repeat((2, 1, 3)),
        "flip" => |x, _| x[0].flip(&[0, 2]),
        "roll" => |x, _| x[0].roll(2, 2),
        "pad_with_zeros" => |x, _| x[0].pad_with_zeros(D::Minus1, 1, 2),
        "pad_with_same" => |x, _| x[0].pad_with_same(D::Minus1, 1, 2),
        "sort_last_dim" => |x, _| Ok(x[0].sort_last_dim(true)?.0),
        "slice_scatter" => |x, _| x[0].slice_scatter(&x[1], 1, 1),
        "slice_assign" => |x, _| x[0].slice_assign(&[1..3, 0..4, 2..4], &x[1]),
        "index_select" => |x, s| x[0].index_select(&indices(s, 5, x[0].device())?, 1),
        "index_add" => |x, s| x[0].index_add(&indices(s, 5, x[0].device())?, &x[1].abs()?, 1),
        "gather" => |x, s| x[0].gather(&indices(&[3, s[0]], 5, x[0].device())?, 1),
        _ => panic!("there is no operation {name}"),
    }
}

/// Every replacement gives PyTorch's answer in every case.
pub fn assert_replacements_are_right(device: &Device, dtypes: &[DType], forms: &[Form]) {
    let (mut faults, mut count) = (Vec::new(), 0);
    for case in cases() {
        let Some(ours) = operation(&case.name).1 else { continue };
        for (&dtype, &form) in dtypes.iter().flat_map(|dtype| forms.iter().map(move |form| (dtype, form))) {
            let describe =
                |fault| format!("{} {:?} {:?} {dtype:?} {form:?}: {fault:?}", case.name, case.shapes, case.settings);
            faults.extend(case.fault(ours, form, dtype, device).map(describe));
            count += 1;
        }
    }
    assert!(count > 0 && faults.is_empty(), "{} of {count} are wrong:\n{}", faults.len(), faults.join("\n"));
}
