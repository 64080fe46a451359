//! Layers that users write: alone, with a backward pass of their own, and frozen.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use girandole::candle_core::{DType, Device, Module, Result, Tensor, Var};
use girandole::candle_nn::{self, Init, VarBuilder};
use girandole::models::layers::{CrossEntropy, Dropout, Embedding, Linear, Sequence};
use girandole::{Activations, Context, Layer, Pipeline, ScheduleKind, Standalone, TensorBatch, check_gradients};

use crate::heap::take_peak;
use crate::programs::succeed;
use crate::support::*;

const CPU: &Device = &Device::Cpu;

#[test]
fn layers_and_a_loss_run_with_no_pipeline() -> Result<()> {
    let table = Tensor::new(&[[1f32, 0.0], [0.0, 2.0], [3.0, 3.0]], CPU)?;
    let alone = Standalone::new(DType::F32, CPU)?.initial_value("table", table);
    let mut alone = alone.initial_value("head.weight", Tensor::zeros((2, 2), DType::F32, CPU)?);
    let embedding = alone.build(|vb| Embedding::new(vb.get((3, 2), "table")?, None))?;
    let head = alone.build(|vb| Ok(Sequence::new().then(Linear::new(2, 2, false, vb.pp("head"))?)))?;
    for _ in 0..2 {
        let context = alone.context();
        let vectors = embedding.run(Tensor::new(&[0u32, 1, 1], CPU)?.into(), &context)?;
        context.add_loss("size", vectors.single()?)?;
        let loss = CrossEntropy::new().apply(
            head.run(vectors, &context)?.single()?,
            &Tensor::new(&[0u32, 1, 1], CPU)?,
            &context,
        )?;
        assert_eq!(loss.weight(), 3.0);
        assert_near(values(loss.sum())[0], 3.0 * 2f64.ln(), 1e-6, "the loss");
        let found = alone.backward(loss.sum())?;
        let gradient = |name| values(found.get(&alone.weight(name).unwrap()).unwrap());
        assert_eq!(gradient("head.weight"), [-0.5, 2.0, 0.5, -2.0]);
        assert_eq!(gradient("table"), [1.0, 1.0, 2.0, 2.0, 0.0, 0.0]);
    }
    assert_eq!(alone.metrics()?.get("size"), Some(10.0));
    assert_mentions(&alone.weight("tabel").unwrap_err().to_string(), &["tabel", "\"table\""]);
    Ok(())
}

#[test]
fn a_standalone_context_has_the_settings_that_it_is_given() -> Result<()> {
    let (dropout, ones) = (Sequence::new().then(Dropout::new(0.5, "a")?), Tensor::ones((2, 32), DType::F32, CPU)?);
    let run = |set: fn(Standalone) -> Standalone| {
        values(&dropout.apply(&ones, &set(Standalone::new(DType::F32, CPU).unwrap()).context()).unwrap())
    };
    let usual = run(|alone| alone);
    assert_eq!(run(|alone| alone.training(false)), [1.0; 64]);
    assert_eq!(run(|alone| alone.first_row(1))[..32], usual[32..]);
    assert!(run(|alone| alone.seed(1)) != usual && run(|alone| alone.step(2)) != usual);
    Ok(())
}

/// Turns `[a, b, ids]` into `[a W + b, a b, ids]`, and counts the weight gradients that it takes.
struct Coupling {
    weight: Tensor,
    is_attached: bool,
    weight_gradients: Arc<AtomicUsize>,
}

impl Layer for Coupling {
    fn run(&self, input: Activations, context: &Context) -> Result<Activations> {
        let compute = |a: &Tensor, b: &Tensor, weight| {
            Ok::<_, girandole::candle_core::Error>(vec![(a.matmul(weight)? + b)?, (a * b)?, input[2].clone()])
        };
        if !self.is_attached {
            return compute(&input[0], &input[1], &self.weight).map(Into::into);
        }
        let (a, b, weight) = (input[0].detach(), input[1].detach(), self.weight.detach());
        let (outputs, sum, count) =
            (compute(&a, &b, &weight)?, context.gradient(&self.weight), self.weight_gradients.clone());
        context.attach_many(&[&input[0], &input[1], &input[2]], &outputs, sum.is_some(), move |gradients, deferred| {
            let of_a = (gradients[0].matmul(&weight.t()?)? + (&gradients[1] * b)?)?;
            let (of_b, first) = ((&gradients[0] + (&gradients[1] * &a)?)?, gradients[0].clone());
            deferred.push(move || {
                count.fetch_add(1, SeqCst);
                sum.map_or(Ok(()), |sum| sum.add(&a.t()?.matmul(&first)?))
            })?;
            Ok(vec![Some(of_a), Some(of_b), None])
        })
    }
}

fn coupling(is_attached: bool, weight_gradients: &Arc<AtomicUsize>, vb: VarBuilder) -> Result<Coupling> {
    let weight = vb.get_with_hints((3, 3), "weight", Init::Uniform { lo: -0.5, up: 0.5 })?;
    Ok(Coupling { weight, is_attached, weight_gradients: weight_gradients.clone() })
}

#[test]
fn an_operation_with_several_inputs_and_outputs_trains_as_candles_own_would() {
    let count = Arc::default();
    let model = |is_attached| {
        let count = &count;
        toy(4, move |index, vb| {
            let name = if index == 2 { "frozen".into() } else { index.to_string() };
            let twice = [coupling(is_attached, count, vb.pp(&name))?, coupling(is_attached, count, vb.pp(&name))?];
            // The second is given one tensor as both of its inputs, and the loss uses only one of its outputs.
            layer(move |x, context| {
                let x = twice[0].run(x, context)?;
                let both = (&x[0] + &x[1])?.tanh()?;
                twice[1].run(vec![both.clone(), both, x[2].clone()].into(), context)
            })
        })
    };
    let ids = Tensor::arange(0u32, 6, CPU).unwrap();
    let batches = [TensorBatch::new(vec![noise(&[6, 3], 1), noise(&[6, 3], 2), ids], noise(&[6, 3], 3)).unwrap()];
    let (attached, expected) = (model(true), unsplit(&model(false), &batches));
    check_gradients(&attached, &batches[0]).unwrap();
    for schedule in ScheduleKind::BUILT_IN {
        for recompute in [false, true] {
            count.store(0, SeqCst);
            let found = train(&threads(2), &attached, &batches, |builder| {
                builder.schedule(schedule.clone()).microbatches(vec![3, 1, 2]).recompute(recompute)
            });
            assert_same_training(&found, &expected, &schedule.to_string());
            assert_eq!(count.load(SeqCst), 4 * 2 * 3);
        }
    }
}

#[test]
fn its_weight_gradient_waits_for_the_whole_backward_pass() -> Result<()> {
    let (mut alone, count) = (Standalone::new(DType::F32, CPU)?, Arc::default());
    let (layer, x) = (alone.build(|vb| coupling(true, &count, vb))?, Var::from_tensor(&noise(&[2, 3], 1))?);
    let count_before = count.clone();
    let earlier = alone.context().attach_many(&[&x], &[x.detach()], false, move |gradients, _| {
        assert_eq!(count_before.load(SeqCst), 0);
        Ok(vec![Some(gradients[0].clone())])
    })?;
    let output = layer.run(vec![earlier[0].clone(); 3].into(), &alone.context())?;
    assert!(alone.backward(&output[0].sum_all()?)?.get(&x).is_some());
    assert_eq!(count.load(SeqCst), 1);
    Ok(())
}

#[test]
fn a_backward_pass_that_returns_the_wrong_gradients_is_an_error() -> Result<()> {
    let (alone, x) = (Standalone::new(DType::F32, CPU)?, Var::from_tensor(&noise(&[2, 3], 1))?);
    for (gradients, reason) in [(vec![], "0 gradients for 1 inputs"), (vec![Some(noise(&[3], 1))], "for input 0")] {
        let output = alone.context().attach_many(&[&x], &[x.detach()], false, |_, _| Ok(gradients))?;
        assert_mentions(&alone.backward(&output[0].sum_all()?).unwrap_err().to_string(), &[reason]);
    }
    Ok(())
}

/// The most that the heap grows by, in MiB, in a step of 16 layers on 4,096 rows. Only the last layer is trained.
fn frozen_peak(ranks: usize, microbatches: usize, recompute: bool, has_buffers: bool) -> f64 {
    let model = toy(16, move |index, vb| {
        let map = candle_nn::linear(128, 128, vb.pp(if index < 15 { "frozen" } else { "head" }).pp(index))?;
        let shift = has_buffers.then(|| vb.get(128, &format!("running.{index}"))).transpose()?;
        Ok(Box::new(move |x: &Tensor| {
            map.forward(&shift.as_ref().map_or(Ok(x.clone()), |shift| x.broadcast_add(shift))?)?.tanh()
        }))
    });
    let batch = TensorBatch::new(noise(&[4096, 128], 1), noise(&[4096, 128], 2)).unwrap();
    let before = [take_peak(), take_peak()][1];
    let job = girandole::launch(&threads(ranks), |comm| {
        let builder = Pipeline::builder(&model, comm).schedule(ScheduleKind::GPipe).microbatches(microbatches);
        Ok(builder.recompute(recompute).build()?.train_step(&batch)?)
    });
    job.unwrap();
    (take_peak() - before) as f64 / f64::from(1 << 20)
}

/// It runs again in a process of its own, since the heap is counted for the whole process.
#[test]
fn frozen_layers_with_nothing_trainable_before_them_keep_nothing() {
    const ALONE: &str = "FROZEN_ALONE";
    if std::env::var_os(ALONE).is_none() {
        let mut again = Command::new(std::env::current_exe().unwrap());
        println!(
            "{}",
            succeed(again.args(["--nocapture", "--exact", std::thread::current().name().unwrap()]).env(ALONE, "1"))
        );
        return;
    }
    for (ranks, microbatches) in [(1, 1), (2, 8)] {
        for (recompute, has_buffers) in [(false, false), (true, false), (false, true)] {
            let peak = frozen_peak(ranks, microbatches, recompute, has_buffers);
            println!("{ranks} ranks, recompute {recompute}, buffers {has_buffers}: {peak:.1} MiB");
            assert!(peak <= 40.0, "{peak} MiB");
        }
    }
}

#[test]
fn a_replica_with_no_rows_leaves_the_buffers_to_the_others() {
    let model = toy(1, |_, vb| Ok(Box::new(girandole::models::nn::batch_norm(2, 1e-5, vb)?)));
    let batches = [girandole::TensorBatch::new(noise(&[1, 2, 4], 1), noise(&[1, 2, 4], 2)).unwrap()];
    let three = train(&threads(3), &model, &batches, |builder| builder.replicas(3));
    assert_same_training(&three, &unsplit(&model, &batches), "three replicas");
}
