//! Losses that compare rows: those of a group, or all of a batch.

use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;

use girandole::candle_core::{DType, Device, Result, Tensor, safetensors};
use girandole::candle_nn::VarBuilder;
use girandole::models::nn;
use girandole::{
    Activations, Batch, Context, Layer, Loss, LossKind, Microbatches, Model, Pipeline, ScheduleKind, TensorBatch,
    check_gradients,
};

use crate::example_cases::{Encoder, Texts};
use crate::programs::{example, succeed};
use crate::support::*;

fn encoder() -> (Encoder, Vec<Texts>) {
    let folder = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/gradients/encoder");
    let encoder = Encoder::open(&folder).unwrap();
    let batches = Texts::read(&folder.join("pairs.tsv"), &folder, &encoder).unwrap();
    (encoder, batches)
}

/// Ranks, replicas, schedule, microbatches and recomputation. With 15 replicas, one has no rows.
fn layouts() -> [(usize, usize, ScheduleKind, Microbatches, bool); 4] {
    [
        (4, 1, ScheduleKind::OneFOneB, vec![3, 1, 6, 4].into(), false),
        (6, 3, ScheduleKind::Zbv, vec![1, 3].into(), false),
        (4, 2, ScheduleKind::GPipe, Microbatches::Auto, true),
        (15, 15, ScheduleKind::OneFOneB, Microbatches::Auto, false),
    ]
}

#[test]
fn the_contrastive_example_has_pytorchs_whole_batch_gradients_with_uneven_microbatches_and_replicas() {
    let (encoder, batches) = encoder();
    let answers = safetensors::load_buffer(include_bytes!("../gradients/contrastive.safetensors"), &Device::Cpu);
    let mut answers = Tensors::from_iter(answers.unwrap());
    let loss = values(&answers.remove("loss").unwrap())[0];
    for (ranks, replicas, schedule, microbatches, recompute) in layouts() {
        let run = train(&threads(ranks), &encoder, &batches, |builder| {
            builder
                .replicas(replicas)
                .schedule(schedule.clone())
                .microbatches(microbatches.clone())
                .recompute(recompute)
        });
        assert_near(run.reports[0].loss, loss, 1e-5, "the loss");
        assert_eq!((run.reports[0].weight, run.reports[0].metrics.iter().next().unwrap().1.weight), (7.0, 7.0));
        // The softmax ignores the keys' bias, so its gradient is only rounding.
        let telling =
            |all: &Tensors| Tensors::from_iter(all.clone().into_iter().filter(|(name, _)| !name.ends_with("key.bias")));
        assert_tensors_near(&telling(&run.gradients), &telling(&answers), 1e-4, &schedule.to_string());
    }
    let evaluated = girandole::launch(&threads(4), |comm| {
        Ok(Pipeline::builder(&encoder, comm).replicas(2).build()?.evaluate(&batches[0])?.loss().unwrap())
    });
    evaluated.unwrap().into_iter().for_each(|found| assert_near(found, loss, 1e-5, "an evaluation"));
}

#[test]
fn dropout_on_padded_scores_does_not_move_with_the_microbatches() {
    let (mut encoder, batches) = encoder();
    let without = unsplit(&encoder, &batches).reports[0].loss;
    encoder.config["attention_probs_dropout_prob"] = 0.3.into();
    encoder.config["hidden_dropout_prob"] = 0.1.into();
    let expected = unsplit(&encoder, &batches);
    assert!((expected.reports[0].loss - without).abs() > 0.01);
    for (ranks, replicas, schedule, microbatches, recompute) in layouts() {
        let found = train(&threads(ranks), &encoder, &batches, |builder| {
            builder
                .replicas(replicas)
                .schedule(schedule.clone())
                .microbatches(microbatches.clone())
                .recompute(recompute)
        });
        assert_near(found.reports[0].loss, expected.reports[0].loss, 1e-5, "the loss");
        assert_near(found.reports[0].grad_norm, expected.reports[0].grad_norm, 1e-4, "the norm");
    }
    check_gradients(&encoder, &batches[0]).unwrap();
}

#[test]
fn the_contrastive_example_learns() {
    let printed = succeed(&mut Command::new(example("contrastive")));
    assert!(
        !printed.lines().next().unwrap().contains("accuracy 1.0") && printed.trim_end().ends_with("accuracy 1.0000"),
        "{printed}"
    );
}

/// Two maps, and this loss of their output.
struct WithLoss(LossKind, fn(&Tensor, &Context) -> Result<Tensor>);

impl Model for WithLoss {
    fn layer_count(&self) -> usize {
        2
    }

    fn build_layer(&self, index: usize, vb: VarBuilder) -> Result<Box<dyn Layer>> {
        Ok(Box::new(nn::linear(4, 4, vb.pp(index))?))
    }

    fn loss(&self, output: &Activations, _: &Activations, context: &Context) -> Result<Loss> {
        Loss::new(self.1(&output[0], context)?, output[0].dim(0)? as f64)
    }

    fn loss_kind(&self) -> LossKind {
        self.0
    }
}

/// Each row's first half must find its own second half.
fn in_batch(output: &Tensor, _: &Context) -> Result<Tensor> {
    let [first, second] = [0, 2].map(|start| output.narrow(1, start, 2)?.contiguous());
    let shares = nn::ops::log_softmax(&first?.matmul(&second?.t()?)?, 1)?;
    (shares * Tensor::eye(output.dim(0)?, DType::F32, &Device::Cpu)?)?.sum_all()?.neg()
}

fn rows(count: usize) -> [TensorBatch; 1] {
    [TensorBatch::new(noise(&[count, 4], 1), Vec::new()).unwrap()]
}

#[test]
fn a_loss_that_couples_rows_undeclared_is_refused_even_on_microbatches_of_one_row() {
    for (ranks, replicas, count) in [(2, 1, 8), (2, 1, 32), (2, 2, 2)] {
        let model = WithLoss(LossKind::PerRow, in_batch);
        let error =
            try_train(&threads(ranks), &model, &rows(count), |builder| builder.replicas(replicas)).err().unwrap();
        assert_mentions(&error.to_string(), &["couples rows", "LossKind::WholeBatch"]);
    }
    let expected = unsplit(&WithLoss(LossKind::PerRow, in_batch), &rows(8));
    let declared = |kind| train(&threads(2), &WithLoss(kind, in_batch), &rows(8), |builder| builder);
    assert_same_training(&declared(LossKind::WholeBatch), &expected, "the whole batch");
    assert_eq!(declared(LossKind::PerMicrobatch).reports[0].loss, 0.0);
}

#[test]
fn a_loss_over_the_whole_batch_refuses_a_step_of_several_batches() {
    let (model, [batch]) = (WithLoss(LossKind::WholeBatch, in_batch), rows(4));
    let error = girandole::launch(&threads(2), |comm| {
        let mut pipeline = Pipeline::builder(&model, comm).build()?;
        pipeline.accumulate(&batch)?;
        Ok(pipeline.accumulate(&batch)?)
    });
    assert_mentions(&error.unwrap_err().to_string(), &["all of a step's rows as one"]);
}

/// Rows in pairs, with costs if it is to be dealt by those.
struct Pairs(TensorBatch, bool);

impl Batch for Pairs {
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
        self.1.then_some((row * 7 % 5) as f64)
    }

    fn group(&self, row: usize) -> usize {
        row / 2
    }
}

#[test]
fn the_rows_of_a_group_stay_together_in_any_microbatches_and_replicas() {
    // The first row of each group must score highest.
    let model = WithLoss(LossKind::PerRow, |output, context| {
        let sizes = context.spans().chunk_by(|a, b| a.group == b.group).map(<[_]>::len);
        let scores = output.sum(1)?.reshape(((), sizes.max().unwrap()))?;
        nn::ops::log_softmax(&scores, 1)?.narrow(1, 0, 1)?.sum_all()?.neg()? + output.sqr()?.sum_all()?
    });
    for (has_costs, microbatches) in
        [(false, Microbatches::Auto), (false, vec![1, 3].into()), (true, Microbatches::Auto)]
    {
        let batches = rows(54).map(|batch| Pairs(batch, has_costs));
        let found =
            train(&threads(4), &model, &batches, |builder| builder.replicas(2).microbatches(microbatches.clone()));
        assert_same_training(&found, &unsplit(&model, &batches), "pairs");
        check_gradients(&model, &batches[0]).unwrap();
    }
}

/// Rows of ones, of these lengths, padded with zeros.
struct Padded([usize; 8]);

impl Batch for Padded {
    fn rows(&self) -> usize {
        8
    }

    fn inputs(&self, rows: Range<usize>) -> Result<Activations> {
        let longest = self.0[rows.clone()].iter().max().unwrap();
        let cells = self.0[rows.clone()].iter().flat_map(|length| (0..*longest).map(move |at| f32::from(at < *length)));
        Ok(Tensor::from_iter(cells, &Device::Cpu)?.reshape((rows.len(), ()))?.into())
    }

    fn labels(&self, rows: Range<usize>) -> Result<Activations> {
        Ok(Tensor::ones((rows.len(), 1), DType::F32, &Device::Cpu)?.into())
    }
}

#[test]
fn the_check_finds_a_layer_that_depends_on_the_padding_though_both_halves_have_a_longest_row() {
    let model = toy(1, |_, vb| {
        let map = nn::linear(1, 1, vb)?;
        layer(move |x, _| Ok(x[0].mean_keepdim(1)?.apply(&map)?.into()))
    });
    check_gradients(&model, &Padded([5; 8])).unwrap();
    let error = check_gradients(&model, &Padded([5, 4, 3, 5, 2, 4, 5, 3])).unwrap_err();
    assert_mentions(&error.to_string(), &["split into 4 and 1 and 3", "layer 0", "padding"]);
}
