//! Auxiliary losses and metrics.

use girandole::candle_core::{DType, Module, Result, Tensor};
use girandole::candle_nn::VarBuilder;
use girandole::models::nn;
use girandole::{Activations, Batch, Context, Evaluation, Layer, Loss, Metrics, Model, Outcome, Pipeline};
use girandole::{ScheduleKind, TensorBatch, check_gradients};

use crate::support::*;

const LAYERS: usize = 4;

/// Each layer has a penalty, on a side branch that nothing else trains.
enum Penalised {
    ByTheRuntime,
    /// The reference: the penalties are passed along as a second tensor, and the loss adds them.
    ByHand,
}

impl Model for Penalised {
    fn layer_count(&self) -> usize {
        LAYERS
    }

    fn build_layer(&self, index: usize, vb: VarBuilder) -> Result<Box<dyn Layer>> {
        let (map, side) = (nn::linear(4, 4, vb.pp(index))?, nn::linear(4, 2, vb.pp(index).pp("side"))?);
        let is_by_hand = matches!(self, Self::ByHand);
        layer(move |x, context| {
            let (output, penalty) = (map.forward(&x[0])?.tanh()?, (side.forward(&x[0])?.sqr()? * 0.3)?);
            if is_by_hand {
                return Ok(vec![output, x.get(1).map_or(Ok(penalty.clone()), |earlier| earlier + penalty)?].into());
            }
            context.add_loss("penalty", &penalty)?;
            let places = (0..output.dim(0)?).map(|row| context.row(row) as u32);
            context.add_metric(
                &format!("place in {index}"),
                &Tensor::from_iter(places, output.device())?,
                output.dim(0)? as f64,
            )?;
            Ok(output.into())
        })
    }

    fn loss(&self, output: &Activations, labels: &Activations, context: &Context) -> Result<Loss> {
        let (error, rows) = ((&output[0] - &labels[0])?.sqr()?, labels[0].dim(0)? as f64);
        context.add_metric("error", &error, rows)?;
        Loss::new(output.get(1).map_or(error.sum_all(), |penalty| error.sum_all()? + penalty.sum_all()?)?, rows)
    }
}

fn rows(count: usize) -> TensorBatch {
    TensorBatch::new(noise(&[count, 4], 1), noise(&[count, 4], 2)).unwrap()
}

/// The metrics are those of a batch of `count` rows, each counted once, with this loss.
#[track_caller]
fn assert_metrics(metrics: &Metrics, loss: f64, count: usize) {
    assert_eq!(metrics.iter().count(), LAYERS + 2);
    assert!(metrics.iter().all(|(_, metric)| metric.weight == count as f64), "{metrics:?}");
    (0..LAYERS).for_each(|layer| assert_eq!(metrics.get(&format!("place in {layer}")), Some((count - 1) as f64 / 2.0)));
    assert_near(metrics.get("error").unwrap() + metrics.get("penalty").unwrap(), loss, 1e-6, "the parts of the loss");
}

#[test]
fn auxiliary_losses_train_as_part_of_the_loss_under_every_layout() {
    // With one row, the second replica has none.
    let batches = [rows(9), rows(1), rows(14)];
    let expected = unsplit(&Penalised::ByHand, &batches);
    let check = |found: Trained, what: &str| {
        assert_same_training(&found, &expected, what);
        found
            .reports
            .iter()
            .zip(&batches)
            .for_each(|(report, batch)| assert_metrics(&report.metrics, report.loss, batch.rows()));
    };
    for schedule in ScheduleKind::BUILT_IN.into_iter().chain([ScheduleKind::Auto]) {
        for (replicas, recomputed) in [(1, vec![]), (2, vec![0, 1, 2, 3]), (1, vec![1, 3])] {
            let found = train(&threads(2 * replicas), &Penalised::ByTheRuntime, &batches, |builder| {
                let builder = builder.schedule(schedule.clone()).microbatches(vec![3, 1, 2]);
                builder.replicas(replicas).recompute_layers(recomputed.clone())
            });
            check(found, &format!("{schedule} with {replicas} replicas, recomputing {recomputed:?}"));
        }
    }
    check_gradients(&Penalised::ByTheRuntime, &batches[0]).unwrap();
}

#[test]
fn they_count_once_under_a_budget_that_recomputes_and_cuts_the_batch() {
    let batches = [rows(512), rows(2048)];
    let found = train(&threads(2), &Penalised::ByTheRuntime, &batches, |builder| {
        builder.schedule(ScheduleKind::GPipe).memory(60_000)
    });
    assert_same_training(&found, &unsplit(&Penalised::ByHand, &batches), "within a budget");
    found
        .reports
        .iter()
        .zip(&batches)
        .for_each(|(report, batch)| assert_metrics(&report.metrics, report.loss, batch.rows()));
}

#[test]
fn accumulated_batches_and_added_evaluations_count_as_one_batch() {
    let whole = rows(11);
    let part = |rows: std::ops::Range<usize>| TensorBatch::new(whole.inputs(rows.clone())?, whole.labels(rows)?);
    let expected = unsplit(&Penalised::ByHand, std::slice::from_ref(&whole)).reports.remove(0);
    let job = girandole::launch(&threads(4), |comm| {
        let mut pipeline = Pipeline::builder(&Penalised::ByTheRuntime, comm).replicas(2).microbatches(2).build()?;
        pipeline.accumulate(&part(0..4)?)?;
        // Neither leaves anything in the step.
        let (evaluation, _) = (pipeline.evaluate(&whole)?, pipeline.predict(&whole)?);
        let added = Evaluation::default() + pipeline.evaluate(&part(0..1)?)? + pipeline.evaluate(&part(1..11)?)?;
        let report = pipeline.train_step(&part(4..11)?)?;
        assert_near(report.grad_norm, expected.grad_norm, 1e-5, "the norm");
        for (loss, metrics) in [(report.loss, &report.metrics), (evaluation.loss().unwrap(), &evaluation.metrics)] {
            assert_near(loss, expected.loss, 1e-6, "the loss");
            assert_metrics(metrics, loss, 11);
        }
        assert_near(added.loss().unwrap(), expected.loss, 1e-6, "the added loss");
        assert_near(
            added.metrics.get("penalty").unwrap(),
            report.metrics.get("penalty").unwrap(),
            1e-6,
            "the added penalty",
        );
        Ok(())
    });
    job.unwrap();
}

/// Two layers that change nothing, and first call `note` with their index.
fn noting(note: fn(usize, &Tensor, &Context) -> Result<()>) -> impl Model {
    toy(2, move |index, vb| {
        let shift = vb.get(4, &index.to_string())?;
        layer(move |x, context| {
            let output = x[0].broadcast_add(&shift)?;
            note(index, &output, context).map(|()| output.into())
        })
    })
}

#[test]
fn a_metric_is_summed_exactly_in_any_dtype_and_may_come_from_some_rows_only() {
    let model = noting(|index, x, context| {
        let ones = |dtype| Tensor::ones(1000, dtype, x.device());
        context.add_metric("bytes", &ones(DType::U8)?, 1000.0)?;
        context.add_metric("halves", &ones(DType::BF16)?, 2000.0)?;
        context.add_metric("empty", &x.narrow(0, 0, 0)?, 0.0)?;
        if (index, context.first_row()) == (0, 6) {
            context.add_metric("rare", &ones(DType::I64)?, 4.0)
        } else {
            Ok(())
        }
    });
    let run = train(&threads(4), &model, &[rows(8)], |builder| builder.replicas(2).microbatches(2));
    assert_eq!(format!("{:.1}", run.reports[0].metrics), "bytes 1.0  halves 0.5  rare 250.0");
    assert_eq!(["empty", "unknown"].map(|name| run.reports[0].metrics.get(name)), [None; 2]);
}

#[test]
fn a_loss_that_is_not_finite_skips_the_step_but_such_a_metric_does_not() {
    let outcome = |note| train(&threads(2), &noting(note), &[rows(4)], |builder| builder).reports[0].outcome;
    assert_eq!(outcome(|_, x, context| context.add_loss("a", &(x.detach() * f64::NAN)?)), Outcome::NotFinite);
    assert_eq!(outcome(|_, x, context| context.add_metric("a", &(x * f64::NAN)?, 1.0)), Outcome::Applied);
}

#[test]
fn a_misused_name_weight_or_dtype_is_an_error() {
    let message =
        |note| try_train(&threads(2), &noting(note), &[rows(4)], |builder| builder).err().unwrap().to_string();
    let on_two_ranks = message(
        |index, x, context| if index == 0 { context.add_loss("a", x) } else { context.add_metric("a", x, 1.0) },
    );
    assert_mentions(&on_two_ranks, &["\"a\" names both"]);
    assert_mentions(&message(|_, x, context| context.add_metric("a", x, f64::NAN)), &["weight of the metric \"a\""]);
    assert_mentions(&message(|_, x, context| context.add_loss("a", &x.gt(0.0)?)), &["is U8, not a float"]);
}

#[test]
fn a_report_holds_any_number_of_names() {
    let model =
        noting(|index, x, context| (0..200).try_for_each(|at| context.add_metric(&format!("{index} {at}"), x, 1.0)));
    assert_eq!(
        train(&threads(2), &model, &[rows(4)], |builder| builder).reports[0].metrics.iter().count(),
        200 * girandole::Model::layer_count(&model)
    );
}
