//! Replicas divide the optimizer's state, and sum their gradients beside the remaining compute.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use girandole::candle_core::{DType, Result, Tensor, Var};
use girandole::candle_nn::{Module, linear};
use girandole::models::LanguageModel;
use girandole::{AdamW, Checkpoint, Optimizer, OptimizerKind, Pipeline, ScheduleKind, TensorBatch, Update};
use serde_json::Value;

use crate::support::*;

#[test]
fn dividing_the_optimizer_changes_no_bit_of_a_run_a_checkpoint_or_an_export() {
    for (case, dtype, composed) in
        [("gpt2-tiny", DType::F32, false), ("llama-tiny", DType::BF16, false), ("gpt2-tiny", DType::BF16, true)]
    {
        let (model, batches) = open_case(case, 6);
        let files = |shares: bool| {
            let folder = tempfile::tempdir().unwrap();
            let job = girandole::launch(&threads(6), |comm| {
                let builder = Pipeline::builder(&model, comm).replicas(3).dtype(dtype).force_composed(composed);
                let mut pipeline = builder.share_optimizer(shares).clip(1.0).build()?;
                batches.iter().try_for_each(|batch| pipeline.train_step(batch).map(drop))?;
                pipeline.save(folder.path().join("checkpoint"), &[])?;
                Ok(pipeline.export(folder.path().join("export"))?)
            });
            job.unwrap();
            contents(folder.path())
        };
        let (divided, whole) = (files(true), files(false));
        assert!(divided.len() >= 6 && divided == whole, "{case} in {dtype:?}");
    }
}

#[test]
fn every_rank_can_gather_the_f32_masters_of_bf16_weights() {
    let (model, batches) = open_case("llama-tiny", 1);
    let whole =
        train(&threads(2), &model, &batches, |builder| builder.replicas(2).dtype(DType::BF16).share_optimizer(false));
    let ranks = girandole::launch(&threads(2), |comm| {
        let builder = Pipeline::builder(&model, comm).optimizer(AdamW::new(1e-3).weight_decay(0.1));
        let mut pipeline = builder.replicas(2).dtype(DType::BF16).build()?;
        pipeline.train_step(&batches[0])?;
        Ok(pipeline.trained()?.weights)
    });
    ranks.unwrap().iter().for_each(|masters| assert_tensors_near(masters, &whole.weights, 0.0, "the masters"));
}

/// SGD with momentum. It notes the most elements that it was given of one parameter.
#[derive(Default)]
struct Momentum(BTreeMap<String, Tensor>, Arc<AtomicUsize>);

impl Optimizer for Momentum {
    fn step(&mut self, updates: &[Update]) -> Result<()> {
        for update in updates {
            self.1.fetch_max(update.weight.elem_count(), SeqCst);
            let earlier = self.0.remove(update.name).map_or_else(|| update.weight.zeros_like(), Ok)?;
            let velocity = ((earlier * 0.9)? + (update.gradient.as_ref().unwrap() * update.scale)?)?;
            update.weight.set(&update.weight.sub(&(&velocity * 0.1)?)?)?;
            self.0.insert(update.name.into(), velocity);
        }
        Ok(())
    }

    fn set_learning_rate(&mut self, _: f64) {}

    fn settings(&self) -> Option<String> {
        Some("momentum 0.9".into())
    }

    fn kind(&self) -> OptimizerKind {
        OptimizerKind::Elementwise
    }

    fn state(&self, name: &str) -> Result<BTreeMap<String, Tensor>> {
        Ok([("velocity".into(), self.0[name].clone())].into())
    }

    fn restore(&mut self, name: &str, _: &Var, mut state: BTreeMap<String, Tensor>) -> Result<()> {
        self.0.extend(state.remove("velocity").map(|velocity| (name.into(), velocity)));
        Ok(())
    }
}

#[test]
fn any_element_wise_optimizer_is_given_only_shards_and_resumes_under_another_layout() {
    let (model, batches) = open_case("gpt2-tiny", 3);
    for dtype in [DType::F32, DType::BF16] {
        let folder = tempfile::tempdir().unwrap();
        let run = |shares: bool, steps: usize, checkpoint: Option<&Checkpoint>| {
            let most = Arc::new(AtomicUsize::new(0));
            let ranks = girandole::launch(&threads(6), |comm| {
                let builder = Pipeline::builder(&model, comm).replicas(3).dtype(dtype).share_optimizer(shares);
                let mut pipeline =
                    builder.optimizer(Momentum(BTreeMap::new(), most.clone())).resume(checkpoint).build()?;
                batches[pipeline.steps() as usize..steps]
                    .iter()
                    .try_for_each(|batch| pipeline.train_step(batch).map(drop))?;
                (steps == 2).then(|| pipeline.save(folder.path(), &[])).transpose()?;
                Ok(pipeline.trained()?.weights)
            });
            (ranks.unwrap().remove(0), most.load(SeqCst))
        };
        let ((expected, whole), (_, shard)) = (run(false, 3, None), run(true, 2, None));
        assert!(shard < whole / 3 + 48, "{shard} of {whole}");
        let checkpoint = Checkpoint::newest(folder.path()).unwrap();
        for shares in [true, false] {
            assert_tensors_near(&run(shares, 3, checkpoint.as_ref()).0, &expected, 0.0, "the weights");
        }
    }
}

#[test]
fn a_checkpoint_of_divided_state_resumes_exactly_and_under_other_layouts() {
    for dtype in [DType::F32, DType::BF16] {
        let (folder, (model, batches)) = (tempfile::tempdir().unwrap(), open_case("llama-tiny", 6));
        let losses = |ranks, replicas, checkpoint: Option<&Checkpoint>| {
            let mut all = girandole::launch(&threads(ranks), |comm| {
                let builder = Pipeline::builder(&model, comm).replicas(replicas).dtype(dtype).share_optimizer(true);
                let (mut pipeline, mut losses) = (builder.resume(checkpoint).build()?, Vec::new());
                for batch in &batches[pipeline.steps() as usize..] {
                    losses.push(pipeline.train_step(batch)?.loss);
                    if pipeline.steps() == 3 {
                        pipeline.save(folder.path(), &[])?;
                    }
                }
                Ok(losses)
            });
            all.as_mut().unwrap().remove(0)
        };
        let (whole, checkpoint) = (losses(4, 2, None), Checkpoint::newest(folder.path()).unwrap());
        assert_eq!(losses(4, 2, checkpoint.as_ref()), whole[3..]);
        for (ranks, replicas) in [(3, 1), (3, 3)] {
            for (found, expected) in losses(ranks, replicas, checkpoint.as_ref()).iter().zip(&whole[3..]) {
                assert_near(*found, *expected, if dtype == DType::F32 { 1e-5 } else { 1e-2 }, "another layout");
            }
        }
    }
}

#[test]
fn the_last_stages_sum_ends_while_its_rank_still_computes_and_shows_in_the_trace() {
    let batch = TensorBatch::new(noise(&[2, 8], 1), noise(&[2, 8], 2)).unwrap();
    // One rank holds both stages, and the first one's backward pass is slow.
    let model = toy(2, |index, vb| {
        let map = linear(8, 8, vb.pp(index))?;
        layer(move |x, context| {
            let output = map.forward(&x[0])?;
            let copy = output.detach().force_contiguous()?;
            let (storage, layout) = copy.storage_and_layout();
            let slow = move |gradient: &Tensor, _: &_| {
                std::thread::sleep(Duration::from_millis(if index == 0 { 1500 } else { 0 }));
                Ok(Some(gradient.clone()))
            };
            Ok(context.attach(&output, (storage.try_clone(layout)?, copy.shape().clone()), false, slow)?.into())
        })
    });
    let traces = girandole::launch(&threads(2), |comm| {
        let builder = Pipeline::builder(&model, comm).replicas(2).schedule(ScheduleKind::Zbv);
        let mut pipeline = builder.trace(true).build()?;
        pipeline.train_step(&batch)?;
        Ok(pipeline.timeline()?.to_trace())
    });
    let trace: Value = serde_json::from_str(&traces.unwrap()[0]).unwrap();
    let end = |name: &str| {
        let event = trace["traceEvents"].as_array().unwrap().iter().find(|event| event["name"] == name).unwrap();
        event["ts"].as_f64().unwrap() + event["dur"].as_f64().unwrap()
    };
    assert!(end("gradients of stage 1") < end("0I0") && end("0W0") <= end("gradients of stage 0"), "{trace}");
}

#[test]
fn a_rank_that_hangs_beside_its_own_sum_is_the_one_blamed() {
    let (batch, is_over) =
        (TensorBatch::new(noise(&[2, 8], 1), noise(&[2, 8], 2)).unwrap(), Arc::new(AtomicBool::new(false)));
    let model = toy(2, |index, vb| {
        let (map, is_over) = (linear(8, 8, vb.pp(index))?, is_over.clone());
        layer(move |x, context| {
            // The second replica hangs as it computes its first layer again, after its first sum has started.
            if index == 0 && context.needs_gradients() && context.first_row() == 1 && !is_over.swap(true, SeqCst) {
                std::thread::sleep(Duration::from_secs(3));
            }
            Ok(map.forward(&x[0])?.into())
        })
    });
    let error = girandole::launch(&threads(2).timeout(Duration::from_secs(1)), |comm| {
        let builder = Pipeline::builder(&model, comm).replicas(2).schedule(ScheduleKind::Zbv);
        Ok(builder.recompute(true).build()?.train_step(&batch).map(drop)?)
    });
    assert_mentions(&error.unwrap_err().to_string(), &["rank 1 failed: it is stuck", "on stage 0"]);
}

#[test]
fn four_replicas_hold_at_most_seven_tenths_of_the_weights_gradients_and_state() {
    let model = LanguageModel::from_config(r#"{"model_type": "gpt2"}"#).unwrap();
    for (dtype, depth) in [(DType::F32, 1), (DType::F32, 4), (DType::BF16, 2)] {
        let held = |shares_optimizer| {
            let mut choices = girandole::Choices::default();
            (choices.replicas, choices.dtype, choices.share_optimizer) = (4, dtype, shares_optimizer);
            let ranks = girandole::preview(&model, &choices, (depth, true), (64, 1)).unwrap().forecast.ranks;
            ranks.into_iter().map(|rank| (rank.weights + rank.gradients + rank.optimizer) as f64)
        };
        assert!(held(true).zip(held(false)).all(|(divided, whole)| divided <= 0.63 * whole));
    }
}
