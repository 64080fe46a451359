//! Parameter groups.

use girandole::candle_core::{DType, Module, Tensor};
use girandole::models::nn;
use girandole::{AdamW, Checkpoint, LearningRate, Model, ParameterGroup, Pipeline, TensorBatch};

use crate::support::*;

/// Its weights are large enough for replicas to divide.
fn network() -> impl Model {
    toy(4, |index, vb| {
        let map = nn::linear(32, 32, vb.pp(index))?;
        Ok(Box::new(move |x: &Tensor| map.forward(&x.to_dtype(map.weight().dtype())?)?.tanh()))
    })
}

fn batches(count: usize) -> Vec<TensorBatch> {
    vec![TensorBatch::new(noise(&[8, 32], 1), noise(&[8, 32], 2)).unwrap(); count]
}

fn grouped() -> AdamW {
    AdamW::new(1.0)
        .weight_decay(0.5)
        .group(ParameterGroup::new(["0.weight", "3.*"]).learning_rate(0.003).weight_decay(2.0))
        .group(ParameterGroup::new(["1.*"]).rate_factor(0.25))
        .group(ParameterGroup::new(["*.bias"]).learning_rate(LearningRate::constant(0.08).warm_up(4)))
}

fn schedule() -> LearningRate {
    LearningRate::constant(0.02).warm_up(2)
}

#[test]
fn each_parameter_takes_the_rate_and_decay_of_its_first_group() {
    let (model, batches) = (network(), batches(1));
    let run = train(&threads(4), &model, &batches, |builder| {
        builder.replicas(2).optimizer(grouped()).learning_rate(schedule())
    });
    for (name, start) in &run.start {
        let (rate, decay) = match name.as_str() {
            "0.weight" | "3.weight" | "3.bias" => (0.003, 2.0),
            "1.weight" => (0.0025, 0.5),
            "1.bias" => (0.0025, 0.0),
            "2.weight" => (0.01, 0.5),
            _ => (0.02, 0.0),
        };
        // AdamW's first step has the length of the rate.
        let steps = values(&run.gradients[name]).into_iter().map(|gradient| gradient / (gradient.abs() + 1e-8));
        for ((start, step), found) in values(start).into_iter().zip(steps).zip(values(&run.weights[name])) {
            let expected = start * (1.0 - rate * decay) - rate * step;
            assert!((found - expected).abs() < 1e-6, "{name} is {found}, but should be {expected}");
        }
    }
}

#[test]
fn groups_give_the_same_bits_with_divided_state_and_across_a_checkpoint() {
    let (model, batches, folder) = (network(), batches(4), tempfile::tempdir().unwrap());
    for dtype in [DType::F32, DType::BF16] {
        let folder = folder.path().join(dtype.as_str());
        let run = |shares: bool, steps: usize, checkpoint: Option<&Checkpoint>, saves: bool| {
            let ranks = girandole::launch(&threads(4), |comm| {
                let builder = Pipeline::builder(&model, comm).replicas(2).dtype(dtype).share_optimizer(shares);
                let mut pipeline = builder.optimizer(grouped()).learning_rate(schedule()).resume(checkpoint).build()?;
                batches[..steps].iter().try_for_each(|batch| pipeline.train_step(batch).map(drop))?;
                saves.then(|| pipeline.save(&folder, &[])).transpose()?;
                Ok(pipeline.evaluate(&batches[0])?.sum)
            });
            ranks.unwrap()[0]
        };
        let expected = run(false, 4, None, false);
        assert_eq!(run(true, 4, None, false), expected);
        assert_ne!(run(true, 2, None, true), expected);
        assert_eq!(run(true, 2, Checkpoint::newest(&folder).unwrap().as_ref(), false), expected);
    }
}

#[test]
fn groups_that_differ_between_ranks_or_cannot_be_meant_are_refused() {
    let model = network();
    let message = |groups: fn(usize) -> Vec<ParameterGroup>| {
        let job = girandole::launch(&threads(2), |comm| {
            let optimizer = groups(comm.rank()).into_iter().fold(AdamW::new(0.1), AdamW::group);
            Ok(Pipeline::builder(&model, comm).optimizer(optimizer).build().map(drop)?)
        });
        job.unwrap_err().to_string()
    };
    assert_mentions(
        &message(|rank| vec![ParameterGroup::new(["0.*"]).rate_factor(rank as f64)]),
        &["optimizer", "factor: 1.0"],
    );
    assert_mentions(
        &message(|_| vec![ParameterGroup::new(["0.*", "bias"])]),
        &["\"bias\" fits the whole name of no", "3.weight"],
    );
    assert_mentions(
        &message(|_| vec![ParameterGroup::new(["*"]), ParameterGroup::new(["0.*"])]),
        &["[\"0.*\"] is empty"],
    );
    assert_mentions(&message(|_| vec![ParameterGroup::new(["*"]).learning_rate(-1.0)]), &["of -1"]);
    assert_mentions(&message(|_| vec![ParameterGroup::new(["*"]).weight_decay(f64::NAN)]), &["of NaN"]);
}
