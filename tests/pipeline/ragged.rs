//! Rows of very different lengths: no padding, microbatches of equal cost, and memory that follows the tokens.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use girandole::candle_core::{DType, Device, Result, Tensor};
use girandole::candle_nn::{VarBuilder, linear};
use girandole::models::layers::{CrossEntropy, Dropout, IGNORED, Sequence};
use girandole::models::{Dataset, LanguageModel, TokenBatch};
use girandole::{Activations, Batch, Context, Layer, Loss, Microbatches, Model, ScheduleKind, TensorBatch};

use crate::support::*;

pub fn llama(vocabulary: usize, blocks: usize) -> LanguageModel {
    let config = format!(
        r#"{{"model_type": "llama", "vocab_size": {vocabulary}, "hidden_size": 16, "intermediate_size": 64,
            "num_attention_heads": 4, "num_key_value_heads": 1, "num_hidden_layers": {blocks}}}"#
    );
    LanguageModel::from_config(&config).unwrap()
}

/// Rows with these numbers of inputs.
pub fn rows_of(model: &LanguageModel, lengths: &[usize]) -> [TokenBatch; 1] {
    let file = tempfile::Builder::new().suffix(".jsonl").tempfile().unwrap();
    let line =
        |&length: &usize| format!("{{\"input_ids\": {:?}}}\n", Vec::from_iter((0..=length).map(|at| at * at % 31)));
    std::fs::write(&file, lengths.iter().map(line).collect::<String>()).unwrap();
    [Dataset::open(file.path(), model, None).unwrap().batches(lengths.len()).next().unwrap().unwrap()]
}

fn saved_bytes(model: &LanguageModel, lengths: &[usize], dtype: DType) -> usize {
    train(&threads(1), model, &rows_of(model, lengths), |builder| builder.microbatches(1).dtype(dtype)).reports[0]
        .saved_bytes
}

#[test]
fn saved_bytes_follow_the_tokens_whatever_the_rows() {
    let model = llama(32, 2);
    let even = saved_bytes(&model, &[64; 8], DType::F32);
    assert_eq!([&[512][..], &[500, 1, 11]].map(|lengths| saved_bytes(&model, lengths, DType::F32)), [even; 2]);
}

#[test]
fn a_block_saves_no_output_of_a_norm_or_of_swiglu_and_the_head_saves_no_logits() {
    for (dtype, bytes) in [(DType::F32, 4), (DType::BF16, 2)] {
        let with = |vocabulary, blocks| saved_bytes(&llama(vocabulary, blocks), &[100], dtype);
        // Two norms' inputs, attention's input and output, SwiGLU's input, and an f32 for each head.
        assert_eq!(with(32, 3) - with(32, 2), 100 * ((2 * 16 + 24 + 16 + 128) * bytes + 4 * 4));
        assert_eq!(with(5000, 2), with(32, 2));
    }
}

/// As a program of version 0.1 may: it takes a language model's layers, and has a loss of its own.
struct Wrapper<'a>(&'a LanguageModel);

impl Model for Wrapper<'_> {
    fn layer_count(&self) -> usize {
        self.0.layer_count()
    }

    fn build_layer(&self, index: usize, vb: VarBuilder) -> Result<Box<dyn Layer>> {
        self.0.build_layer(index, vb)
    }

    fn loss(&self, output: &Activations, labels: &Activations, context: &Context) -> Result<Loss> {
        assert_eq!((output[0].dims3()?.2, context.row_lengths()), (self.0.vocabulary(), None));
        CrossEntropy::new().apply(&output[0], &labels[0], context)
    }

    fn initial_value(&self, name: &str) -> Result<Option<Tensor>> {
        self.0.initial_value(name)
    }
}

#[test]
fn grouped_rows_with_dropout_train_as_the_padded_unsplit_model_does() {
    for case in ["gpt2-tiny", "llama-long"] {
        let (model, batches) = open_case(case, 2);
        let model = model.dropout(0.2);
        let padded = unsplit(&Wrapper(&model), &batches);
        for (ranks, replicas, schedule) in
            [(2, 1, ScheduleKind::Zbv), (4, 2, ScheduleKind::Auto), (3, 3, ScheduleKind::GPipe)]
        {
            let grouped = train(&threads(ranks), &model, &batches, |builder| {
                builder.replicas(replicas).schedule(schedule.clone())
            });
            assert_same_training(&grouped, &padded, case);
        }
    }
}

#[test]
fn a_loss_over_several_blocks_of_logits_is_that_over_all_of_them() {
    // 96 MiB hold 251 of these rows of logits.
    let model = llama(100_000, 1);
    let table = |cell: &dyn Fn(i64) -> i64| Tensor::from_iter((0..360).map(cell), &Device::Cpu)?.reshape((2, 180));
    let labels = table(&|at| if at % 7 == 0 { IGNORED } else { at * 271 }).unwrap();
    let batches = [TensorBatch::new(table(&|at| at * at % 997).unwrap(), labels).unwrap()];
    let blocked = train(&threads(1), &model, &batches, |builder| builder.microbatches(1).recompute(true));
    let whole = unsplit(&Wrapper(&model), &batches);
    assert_near(blocked.reports[0].loss, whole.reports[0].loss, 1e-5, "the loss");
    assert_tensors_near(&blocked.gradients, &whole.gradients, 1e-4, "the gradients");
}

struct Costed(TensorBatch, Vec<f64>);

impl Batch for Costed {
    fn rows(&self) -> usize {
        self.0.rows()
    }

    fn inputs(&self, rows: Range<usize>) -> Result<Activations> {
        self.0.inputs(rows)
    }

    fn labels(&self, rows: Range<usize>) -> Result<Activations> {
        self.0.labels(rows)
    }

    fn row_cost(&self, row: usize) -> Option<f64> {
        Some(self.1[row])
    }
}

#[test]
fn any_batch_with_costs_is_grouped_evenly_across_replicas_and_stays_exact() {
    let costs: Vec<f64> = (0..96).map(|row| f64::from(1 + row * row % 23)).collect();
    let batches = [Costed(TensorBatch::new(noise(&[96, 4], 1), noise(&[96, 4], 2)).unwrap(), costs.clone())];
    let totals = Arc::new(Mutex::new(Vec::new()));
    let model = toy(1, |_, vb| {
        let (map, dropout) = (linear(4, 4, vb)?, Sequence::new().then(Dropout::new(0.3, "a")?));
        let (totals, costs) = (totals.clone(), costs.clone());
        layer(move |x, context| {
            totals.lock().unwrap().push((0..x[0].dim(0)?).map(|row| costs[context.row(row)]).sum::<f64>());
            Ok(dropout.apply(&x[0].apply(&map)?, context)?.into())
        })
    });
    let grouped = train(&threads(2), &model, &batches, |builder| builder.replicas(2));
    let found = std::mem::take(&mut *totals.lock().unwrap());
    assert_eq!(found.len(), 2 * Microbatches::DEFAULT_COUNT);
    found.iter().for_each(|&total| assert_near(total, costs.iter().sum::<f64>() / 16.0, 0.05, "a microbatch's cost"));
    assert_same_training(&grouped, &unsplit(&model, &batches), "grouped rows");

    let [Costed(batch, mut costs)] = batches;
    costs[5] = f64::NAN;
    let error = try_train(&threads(1), &model, &[Costed(batch, costs)], |builder| builder).err().unwrap();
    assert_mentions(&error.to_string(), &["the cost of row 5 is NaN"]);
}
