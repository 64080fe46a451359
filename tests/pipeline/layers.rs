//! Each layer on the CPU's kernels, against the composed ones and against finite differences.

use std::sync::Mutex;

use girandole::candle_core::{Device, Result, Tensor};
use girandole::candle_nn::{Init, VarBuilder};
use girandole::models::layers::*;
use girandole::{Activations, Context, LaunchOptions, Layer, Loss, Model, ScheduleKind, TensorBatch, check_gradients};

use crate::support::*;

/// Rows, length and width: from one element to past the ends of vectors, tiles and attention blocks.
const SIZES: [[usize; 3]; 5] = [[1, 1, 1], [2, 3, 5], [3, 17, 33], [1, 101, 8], [2, 49, 67]];

fn assert_forms_agree(model: impl Model, batch: TensorBatch, what: &str) {
    check_gradients(&model, &batch).unwrap_or_else(|error| panic!("{what}: {error}"));
    let batches = [batch];
    let expected = train(&threads(1), &model, &batches, |builder| builder.microbatches(1).force_composed(true));
    for composed in [false, true] {
        let split = train(&LaunchOptions::new(1).threads(3), &model, &batches, |builder| {
            builder.schedule(ScheduleKind::ZbH1).force_composed(composed)
        });
        assert_same_training(&split, &expected, what);
    }
}

/// The input is offset by a parameter of a row's shape, whose gradient is therefore that of the operation's input.
fn assert_operation_is_right<O: Operation + 'static>(
    widths: impl Fn(usize) -> (usize, usize),
    build: impl Fn(usize, VarBuilder) -> Result<O> + Sync,
) {
    for [rows, length, width] in SIZES {
        let ((inputs, outputs), build) = (widths(width), &build);
        let model = {
            toy(1, move |_, vb| {
                let offset = vb.get((length, inputs), "offset")?;
                let chain = Sequence::new().then(build(width, vb)?);
                layer(move |x, context| Ok(chain.apply(&x[0].broadcast_add(&offset)?, context)?.into()))
            })
        };
        let batch =
            TensorBatch::new((noise(&[rows, length, inputs], 1) * 3.0).unwrap(), noise(&[rows, length, outputs], 2));
        assert_forms_agree(model, batch.unwrap(), &format!("{rows} x {length} x {width}"));
    }
}

const SPREAD: Init = Init::Uniform { lo: -1.0, up: 1.0 };

#[test]
fn linear_is_right_in_both_layouts_and_joined() {
    let with_bias = |inputs, outputs, vb: VarBuilder| {
        // Asked for first, so that it does not start at zero.
        vb.get_with_hints(outputs, "bias", SPREAD)?;
        Linear::new(inputs, outputs, true, vb)
    };
    assert_operation_is_right(|width| (width, width + 2), |width, vb| with_bias(width, width + 2, vb));
    assert_operation_is_right(
        |width| (width, 2 * width + 3),
        |width, vb| {
            let (weight, bias) = (vb.get_with_hints((width, 3), "w", SPREAD)?, vb.get_with_hints(3, "b", SPREAD)?);
            let first = Linear::new(width, width, false, vb.pp("a"))?;
            Ok(first.join(Linear::from_transposed(weight, Some(bias))?).join(with_bias(width, width, vb.pp("frozen"))?))
        },
    );
}

#[test]
fn both_norms_are_right() {
    for (norm, tensors) in [Norm::layer, Norm::rms].into_iter().zip([&["weight", "bias"][..], &["weight"]]) {
        assert_operation_is_right(
            |width| (width + 2, width + 2),
            |width, vb| {
                // Asked for first, so that they do not start at one and zero.
                tensors.iter().try_for_each(|name| vb.get_with_hints(width + 2, name, SPREAD).map(drop))?;
                norm(width + 2, 1e-5, vb)
            },
        );
    }
}

#[test]
fn gelu_and_swiglu_are_right() {
    assert_operation_is_right(|width| (width, width), |_, _| Ok(Gelu));
    assert_operation_is_right(|width| (2 * width, width), |_, _| Ok(SwiGlu));
}

#[test]
fn attention_is_right_with_groups_dropout_and_a_window() {
    assert_operation_is_right(|width| (9 * width, 3 * width), |width, _| CausalAttention::new(3, 3, width));
    let grouped = |width, _: VarBuilder| Ok(CausalAttention::new(4, 2, width)?.dropout(Dropout::new(0.3, "a")?));
    assert_operation_is_right(|width| (8 * width, 4 * width), grouped);
    assert_operation_is_right(|width| (4 * width, 2 * width), |width, _| CausalAttention::new(2, 1, width)?.window(7));
}

#[test]
fn rotary_embedding_is_right() {
    let frequencies = |count| (0..count).map(|pair| 0.9f32.powi(pair as i32)).collect();
    assert_operation_is_right(|width| (4 * width + 3, 4 * width + 3), |width, _| Rotary::new(2, frequencies(width)));
}

#[test]
fn dropout_in_a_residual_is_right() {
    assert_operation_is_right(|width| (width, width), |_, _| Ok(Sequence::residual().then(Dropout::new(0.4, "a")?)));
}

/// As an expert does that gets no token.
#[test]
fn a_sequence_takes_no_rows_at_all() {
    let model = toy(1, |_, vb| {
        let chain = Sequence::residual().then(Norm::rms(4, 1e-5, vb.pp("a"))?).then(Linear::new(4, 12, true, vb)?);
        let chain = chain.then(Gelu).then(CausalAttention::new(1, 1, 4)?);
        layer(move |x, context| {
            let none = chain.apply(&x[0].narrow(0, 0, 0)?, context)?;
            Ok(Tensor::cat(&[&none, &x[0]], 0)?.into())
        })
    });
    let run = unsplit(&model, &[TensorBatch::new(noise(&[2, 3, 4], 1), noise(&[2, 3, 4], 2)).unwrap()]);
    assert_eq!((run.gradients.len(), run.reports[0].grad_norm), (3, 0.0));
}

#[test]
fn a_layer_can_share_its_context_with_other_threads() {
    let model = toy(1, |_, vb| {
        let weight = vb.get(4, "weight")?;
        layer(move |x, context| {
            assert_eq!(std::thread::scope(|scope| scope.spawn(|| context.step()).join()).unwrap(), 1);
            Ok(x[0].broadcast_add(&weight)?.into())
        })
    });
    unsplit(&model, &[TensorBatch::new(noise(&[2, 4], 1), noise(&[2, 4], 2)).unwrap()]);
}

#[test]
fn dropout_drops_its_share_independently_by_element_step_and_seed() {
    let masks = std::sync::Arc::new(Mutex::new(Vec::new()));
    let model = toy(1, |_, _| {
        let (chain, masks) = (Sequence::new().then(Dropout::new(0.25, "a")?), masks.clone());
        layer(move |x, context| {
            let y = chain.apply(&x[0], context)?;
            masks.lock().unwrap().push(values(&y));
            Ok(y.into())
        })
    });
    let ones = noise(&[16, 64, 128], 0).ones_like().unwrap();
    let batches = vec![TensorBatch::new(ones.clone(), ones).unwrap(); 2];
    for seed in [1, 2] {
        train(&threads(1), &model, &batches, |builder| builder.seed(seed).microbatches(1));
    }
    let masks = masks.lock().unwrap();
    let mean_product = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>() / b.len() as f64;
    assert_near(mean_product(&masks[0], &masks[0]), 4.0 / 3.0, 0.01, "kept");
    for other in [&masks[0][1..], &masks[0][128..], &masks[0][64 * 128..], &masks[1], &masks[2]] {
        assert_near(mean_product(&masks[0], other), 1.0, 0.01, "correlation");
    }
}

/// Embeddings used as logits, so that both ends of a language model are checked with nothing between.
struct Ends {
    classes: usize,
}

impl Model for Ends {
    fn layer_count(&self) -> usize {
        1
    }

    fn build_layer(&self, _: usize, vb: VarBuilder) -> Result<Box<dyn Layer>> {
        let table = |rows, name| vb.get_with_hints((rows, self.classes), name, SPREAD);
        let embedding = Embedding::new(table(7, "tokens")?, Some(table(103, "positions")?))?;
        layer(move |ids, context| Ok(embedding.apply(&ids[0], context)?.into()))
    }

    fn loss(&self, output: &Activations, labels: &Activations, context: &Context) -> Result<Loss> {
        CrossEntropy::new().apply(&output[0], &labels[0], context)
    }
}

#[test]
fn embedding_and_cross_entropy_are_right() {
    for [rows, length, classes] in SIZES.map(|[rows, length, width]| [rows, length, width + 1]) {
        let table = |cell: &dyn Fn(i64) -> i64| {
            Tensor::from_iter((0..(rows * length) as i64).map(cell), &Device::Cpu)
                .unwrap()
                .reshape((rows, length))
                .unwrap()
        };
        let labels = table(&|i| if i % 4 == 3 { IGNORED } else { i * 5 % classes as i64 });
        let batch = TensorBatch::new(table(&|i| i * i % 7), labels).unwrap();
        assert_forms_agree(Ends { classes }, batch, &format!("{rows} x {length} x {classes}"));
    }
}

#[test]
fn results_do_not_depend_on_the_thread_count() {
    let config = r#"{"model_type": "gpt2", "vocab_size": 256, "n_embd": 128, "n_layer": 1, "n_head": 4}"#;
    let model = girandole::models::LanguageModel::from_config(config).unwrap();
    let data = girandole::models::Dataset::from_text(&"the quick brown fox ".repeat(30), &model, Some(200)).unwrap();
    let batches: Vec<_> = data.batches(2).map(|batch| batch.unwrap()).collect();
    let run =
        |threads| train(&LaunchOptions::new(1).threads(threads), &model, &batches, |builder| builder.microbatches(1));
    assert_tensors_near(&run(5).weights, &run(1).weights, 0.0, "five threads");
}
