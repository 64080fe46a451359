//! Faults that users of other pipeline runtimes have met, each with its right result.

use std::ops::Range;

use girandole::candle_core::{self, DType, Device, Module, Result, Tensor, bail};
use girandole::candle_nn::{self, Init, SGD, VarBuilder, VarMap};
use girandole::models::layers::{Linear, Sequence};
use girandole::{
    Activations, Batch, CandleOptimizer, Error, LaunchOptions, Layer, Model, Outcome, Partition, Pipeline,
    ScheduleKind, TensorBatch, Transport, check_gradients,
};

use crate::support::*;

fn dense(vb: VarBuilder) -> Result<Box<dyn Layer>> {
    let linear = candle_nn::linear(4, 4, vb)?;
    Ok(Box::new(move |x: &Tensor| linear.forward(x)?.tanh()))
}

fn network(layers: usize) -> impl Model {
    toy(layers, |index, vb| dense(vb.pp(index)))
}

fn rows(count: usize) -> TensorBatch {
    TensorBatch::new(noise(&[count, 4], 1), noise(&[count, 4], 2)).unwrap()
}

fn assert_as_unsplit(model: &dyn Model, ranks: usize, batches: &[impl Batch + Sync]) -> Trained {
    let expected = unsplit(model, batches);
    let tcp = LaunchOptions::new(ranks).transport(Transport::Tcp).in_process(true);
    for (options, schedule, recompute) in
        [(threads(ranks), ScheduleKind::OneFOneB, true), (tcp, ScheduleKind::ZbH1, false)]
    {
        let found = train(&options, model, batches, |builder| {
            builder.schedule(schedule.clone()).microbatches(3).recompute(recompute)
        });
        assert_same_training(&found, &expected, &schedule.to_string());
    }
    expected
}

#[test]
fn eight_rows_as_3_3_2_give_plain_candles_gradients_under_every_schedule() {
    let (model, batches) = (network(4), [rows(8)]);
    let start =
        train(&threads(1), &model, &batches, |builder| builder.optimizer(CandleOptimizer::<SGD>::new(0.0))).weights;
    let mut variables = VarMap::new();
    let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
    let plain: Vec<_> = (0..4).map(|index| candle_nn::linear(4, 4, vb.pp(index)).unwrap()).collect();
    variables.set(start.iter()).unwrap();
    let output = plain.iter().fold(noise(&[8, 4], 1), |x, linear| linear.forward(&x).unwrap().tanh().unwrap());
    let found = (candle_nn::loss::mse(&output, &noise(&[8, 4], 2)).unwrap() * 4.0).unwrap().backward().unwrap();
    let variables = variables.data().lock().unwrap();
    let expected: Tensors =
        variables.iter().map(|(name, var)| (name.clone(), found.get(var).unwrap().clone())).collect();

    // With two chunks on two ranks, activations and gradients of one shape go to the same peer.
    for schedule in ScheduleKind::BUILT_IN {
        let run = train(&threads(2), &model, &batches, |builder| {
            builder.schedule(schedule.clone()).microbatches(vec![3, 3, 2])
        });
        assert_tensors_near(&run.gradients, &expected, 1e-5, &schedule.to_string());
    }
}

#[test]
fn one_microbatch_runs_through_four_ranks_under_every_schedule() {
    let (model, batches) = (network(8), [rows(2)]);
    for schedule in ScheduleKind::BUILT_IN.into_iter().chain([ScheduleKind::Auto]) {
        let run = train(&threads(4), &model, &batches, |builder| builder.schedule(schedule.clone()).microbatches(1));
        assert_same_training(&run, &unsplit(&model, &batches), &schedule.to_string());
    }
}

#[test]
fn a_boundary_carries_integers_views_scalars_and_empty_tensors() {
    let model = toy(2, |index, vb| {
        let (linear, scale) =
            (candle_nn::linear(4, 4, vb.pp(index))?, vb.get_with_hints((), "scale", Init::Const(2.0))?);
        layer(move |x, _| {
            let big = Tensor::new(&[i64::MAX, -7], &Device::Cpu)?;
            if index == 0 {
                let y = linear.forward(&x[0])?;
                return Ok(vec![y.t()?, big, scale.sqr()?, y.narrow(1, 0, 0)?, y.to_dtype(DType::F64)?].into());
            }
            assert_eq!(x[1].to_vec1::<i64>()?, big.to_vec1::<i64>()?);
            assert_eq!((x[2].rank(), x[3].dim(1)?, x[4].dtype()), (0, 0, DType::F64));
            // The gradient of a sum is a view with stride 0.
            let sums = x[4].sum_keepdim(1)?.to_dtype(DType::F32)?;
            Ok(linear.forward(&x[0].t()?)?.broadcast_mul(&x[2])?.broadcast_add(&sums)?.into())
        })
    });
    assert_as_unsplit(&model, 2, &[rows(8), rows(5)]);
    check_gradients(&model, &rows(8)).unwrap();
}

#[test]
fn a_batch_with_no_scored_tokens_changes_nothing_and_says_so() {
    let (model, folder) = (open_case("gpt2-tiny", 0).0, tempfile::tempdir().unwrap());
    let (unscored, scored) =
        (r#"{"input_ids": [1, 2, 3], "labels": [-100, -100, -100]}"#, r#"{"input_ids": [4, 5, 6, 7, 8]}"#);
    let lines =
        [scored, unscored, r#"{"input_ids": [9, 1]}"#, unscored, r#"{"input_ids": [3]}"#, r#"{"input_ids": []}"#];
    std::fs::write(folder.path().join("rows.jsonl"), lines.join("\n")).unwrap();
    let data = girandole::models::Dataset::open(folder.path().join("rows.jsonl"), &model, None).unwrap();
    let batches: Vec<_> = data.batches(3).map(|batch| batch.unwrap()).collect();

    let both = assert_as_unsplit(&model, 3, &batches);
    let outcomes: Vec<_> = both.reports.iter().map(|report| (report.outcome, report.weight)).collect();
    assert_eq!(outcomes, [(Outcome::Applied, 5.0), (Outcome::NothingScored, 0.0)]);
    assert_tensors_near(&both.weights, &unsplit(&model, &batches[..1]).weights, 0.0, "after the empty step");
}

#[test]
fn batches_of_different_shapes_accumulate_as_one() {
    let model = open_case("gpt2-tiny", 0).0.dropout(0.1);
    let data = girandole::models::Dataset::open(reference("gpt2-tiny/data.jsonl"), &model, None).unwrap();
    let expected = unsplit(&model, &[data.batches(9).next().unwrap().unwrap()]);
    let ranks = girandole::launch(&threads(3), |comm| {
        let (mut pipeline, mut gradients) = (Pipeline::builder(&model, comm).microbatches(2).build()?, Tensors::new());
        let mut cursor = girandole::models::Cursor::new(None);
        for size in [4, 0, 5] {
            pipeline.accumulate(&data.next_batch(&mut cursor, size)?)?;
            pipeline.evaluate(&data.batches(2).next().unwrap().unwrap())?;
        }
        let report = pipeline.step_inspecting(|name, gradient| drop(gradients.insert(name.into(), gradient)))?;
        assert_near(report.loss, expected.reports[0].loss, 1e-5, "the loss");
        Ok(gradients)
    });
    let mut gradients = Tensors::new();
    ranks.unwrap().into_iter().for_each(|rank| merge(&mut gradients, rank));
    assert_tensors_near(&gradients, &expected.gradients, 1e-4, "accumulated");
}

#[test]
fn a_weight_tied_across_ranks_starts_equal_and_counts_once() {
    let model = toy(3, |index, vb| {
        let weight = vb.get_with_hints((4, 4), "tied", Init::Randn { mean: 0.0, stdev: 0.3 + index as f64 })?;
        Ok(Box::new(candle_nn::Linear::new(weight, None)))
    });
    let run = assert_as_unsplit(&model, 3, &[rows(8), rows(8)]);
    let norm = values(&run.gradients["tied"]).iter().map(|x| x * x).sum::<f64>().sqrt();
    assert_near(run.reports[0].grad_norm, norm, 1e-6, "the norm");
}

#[test]
fn clipping_takes_one_norm_over_the_whole_model() {
    let (model, batches) = (network(3), [rows(8)]);
    let weights = |rate| {
        train(&threads(3), &model, &batches, |builder| builder.optimizer(CandleOptimizer::<SGD>::new(rate)).clip(0.1))
            .weights
    };
    let (before, after) = (weights(0.0), weights(1.0));
    let moved = before.iter().flat_map(|(name, before)| values(&(before - &after[name]).unwrap()));
    assert_near(moved.map(|x| x * x).sum::<f64>().sqrt(), 0.1, 1e-4, "the length of the step");
}

#[test]
fn one_stages_nan_gradient_skips_the_step_everywhere() {
    let model = toy(3, |index, vb| {
        if index != 1 {
            return dense(vb.pp(index));
        }
        // The root of zero is finite, and its slope is not.
        let (zero, norm) = (vb.get(4, "zero")?, candle_nn::batch_norm(4, 1e-5, vb.pp("norm"))?);
        layer(move |x, context| {
            let root = (zero.sqr()? + if context.step() == 2 { 0.0 } else { 1.0 })?.sqrt()?;
            Ok(x[0].apply_t(&norm, true)?.broadcast_add(&root)?.into())
        })
    });
    let run = |steps| train(&threads(3), &model, &vec![rows(8); steps], |builder| builder.microbatches(2));
    let outcomes: Vec<_> = run(3).reports.iter().map(|report| report.outcome).collect();
    assert_eq!(outcomes, [Outcome::Applied, Outcome::NotFinite, Outcome::Applied]);
    assert!(run(2).reports[1].loss.is_finite());
    assert_tensors_near(&run(2).weights, &run(1).weights, 0.0, "weights and buffers");
}

#[test]
fn an_ignored_input_gets_no_gradient_and_that_is_no_error() {
    let model = toy(2, |index, vb| {
        let (main, side) = (candle_nn::linear(4, 4, vb.pp(index))?, candle_nn::linear(4, 4, vb.pp("optional"))?);
        layer(move |x, context| match index {
            0 => Ok(vec![main.forward(&x[0])?, side.forward(&x[0])?, x[0].clone()].into()),
            _ if context.step() == 1 && context.first_row() == 0 => Ok((main.forward(&x[0])? + &x[1] + &x[2])?.into()),
            _ => Ok(main.forward(&x[0])?.into()),
        })
    });
    let run = |ranks, steps| train(&threads(ranks), &model, &vec![rows(8); steps], |builder| builder.microbatches(4));
    assert_same_training(&run(2, 2), &run(1, 2), "two ranks");
    let (once, twice) = (run(2, 1).weights, run(2, 2).weights);
    assert_eq!(values(&once["optional.weight"]), values(&twice["optional.weight"]));
    assert_ne!(values(&once["0.weight"]), values(&twice["0.weight"]));
}

#[test]
fn frozen_and_empty_stages_pass_gradients_on() {
    let model = toy(5, |index, vb| match index {
        0 | 3 => Ok(Box::new(Sequence::new().then(Linear::new(4, 4, true, vb.pp("frozen").pp(index))?))),
        2 => Ok(Box::new(|x: &Tensor| Ok(x.clone()))),
        _ => Ok(Box::new(Sequence::new().then(Linear::new(4, 4, true, vb.pp(index))?))),
    });
    let run = assert_as_unsplit(&model, 5, &[rows(8), rows(8)]);
    assert!(run.gradients.keys().eq(["1.bias", "1.weight", "4.bias", "4.weight"]));
    let after_one = unsplit(&model, &[rows(8)]).weights;
    assert_eq!(values(&run.weights["frozen.3.weight"]), values(&after_one["frozen.3.weight"]));
    check_gradients(&model, &rows(8)).unwrap();
}

#[test]
fn buffers_are_averaged_over_replicas_and_not_updated_by_recomputation_or_profiling() {
    let model = toy(1, |_, vb| Ok(Box::new(candle_nn::batch_norm(4, 1e-5, vb)?)));
    let run = train(&threads(2), &model, &[rows(8)], |builder| {
        builder.replicas(2).microbatches(1).recompute(true).partition(Partition::Auto)
    });
    let expected = (noise(&[8, 4], 1).mean(0).unwrap() * 0.1).unwrap();
    for (found, expected) in values(&run.weights["running_mean"]).into_iter().zip(values(&expected)) {
        assert_near(found, expected, 1e-4, "the running mean");
    }
}

fn with_layer_norm(skip: bool) -> impl Model {
    toy(3, move |index, vb| {
        if index != 1 {
            return dense(vb.pp(index));
        }
        let norm = candle_nn::layer_norm(4, 1e-5, vb.pp(if skip { "frozen" } else { "norm" }))?;
        Ok(Box::new(move |x: &Tensor| if skip { norm.forward(x)? + x } else { norm.forward(x) }))
    })
}

#[test]
fn candles_layer_norm_is_an_error_that_names_the_parameters_and_the_cure() {
    let error = try_train(&threads(3), &with_layer_norm(false), &[rows(8)], |builder| builder).err().unwrap();
    assert_mentions(&error.to_string(), &["norm.bias, norm.weight, 0.bias, 0.weight", "layer_norm_slow"]);
}

#[test]
fn check_gradients_finds_a_cut_beside_a_skip_connection() {
    let error = check_gradients(&with_layer_norm(true), &rows(8)).unwrap_err();
    assert!(matches!(&error, Error::WrongGradient { names, .. } if names == &["0.bias", "0.weight"]), "{error}");
}

#[test]
fn an_error_or_a_panic_in_a_layer_names_its_rank_stage_and_microbatch() {
    for panics in [false, true] {
        let model = toy(3, move |index, _| {
            layer(move |x, context| match (index, context.first_row()) {
                (1, 4) if panics => panic!("out of cheese"),
                (1, 4) => bail!("out of cheese"),
                _ => Ok(x),
            })
        });
        let error = try_train(&threads(3), &model, &[rows(8)], |builder| builder.microbatches(4)).err().unwrap();
        assert_eq!(error.rank_at_fault(), Some(1));
        assert_mentions(&error.to_string(), &["rank 1 failed", "microbatch 2 on stage 1", "layer 1", "out of cheese"]);
    }
}

#[test]
fn a_rank_builds_only_its_own_layers_and_reads_only_what_it_needs() {
    struct Counting(TensorBatch, usize);

    impl Batch for Counting {
        fn rows(&self) -> usize {
            self.0.rows()
        }

        fn inputs(&self, rows: Range<usize>) -> Result<Activations> {
            assert_eq!(self.1, 0);
            self.0.inputs(rows)
        }

        fn labels(&self, rows: Range<usize>) -> Result<Activations> {
            assert_eq!(self.1, 1);
            self.0.labels(rows)
        }
    }

    let names = girandole::launch(&threads(2), |comm| {
        let (model, batch) = (network(3), Counting(rows(4), comm.rank()));
        let mut pipeline = Pipeline::builder(&model, comm).build()?;
        pipeline.train_step(&batch)?;
        Ok(pipeline.weights()?.into_keys().collect::<Vec<_>>().join(" "))
    });
    assert_eq!(names.unwrap(), ["0.bias 0.weight 1.bias 1.weight", "2.bias 2.weight"]);
}

#[test]
fn ranks_that_disagree_are_told_on_what() {
    for field in ["model", "plan", "settings", "optimizer"] {
        let error = girandole::launch(&threads(3), |comm| {
            let odd = |of| comm.rank() == 2 && field == of;
            let model = network(if odd("model") { 4 } else { 3 });
            let schedule = if odd("plan") { ScheduleKind::GPipe } else { ScheduleKind::OneFOneB };
            let optimizer = girandole::AdamW::new(0.1).weight_decay(if odd("optimizer") { 0.5 } else { 0.0 });
            let builder = Pipeline::builder(&model, comm.clone()).schedule(schedule).optimizer(optimizer);
            builder.recompute(odd("settings")).build()?;
            Ok(())
        });
        assert_mentions(&error.unwrap_err().to_string(), &["rank 2 failed", field]);
    }
}

#[test]
fn recomputation_sees_the_buffers_that_the_forward_pass_saw() {
    let model = toy(1, |_, vb| {
        let (linear, count) =
            (candle_nn::linear(4, 4, vb.clone())?, candle_core::Var::from_tensor(&vb.get((), "running")?)?);
        layer(move |x, _| {
            let next = (count.as_detached_tensor() + 1.0)?;
            count.set(&next)?;
            Ok(linear.forward(&x[0])?.broadcast_mul(&next)?.into())
        })
    });
    let run = |again| {
        train(&threads(1), &model, &[rows(8)], |builder| builder.schedule(ScheduleKind::GPipe).recompute(again))
    };
    assert_same_training(&run(true), &run(false), "recomputed");
    assert_eq!(values(&run(true).weights["running"]), [8.0]);
}

#[test]
fn a_weight_computed_from_a_parameter_is_refused_by_our_layers() {
    let model =
        toy(1, |_, vb| Ok(Box::new(Sequence::new().then(Linear::from_weights(vb.get((4, 4), "w")?.t()?, None)?))));
    assert_mentions(&check_gradients(&model, &rows(2)).unwrap_err().to_string(), &["computed from a parameter"]);
}

#[test]
fn optimizers_are_compared_by_their_settings_or_else_by_their_first_update() {
    struct Hidden(CandleOptimizer<SGD>);

    impl girandole::Optimizer for Hidden {
        fn step(&mut self, updates: &[girandole::Update]) -> Result<()> {
            self.0.step(updates)
        }

        fn set_learning_rate(&mut self, _: f64) {}
    }

    let model = network(1);
    for (is_hidden, parts) in
        [(true, ["ranks 0 and 1", "optimizer settings"]), (false, ["its optimizer differs", "rate 1.1"])]
    {
        let error = girandole::launch(&threads(2), |comm| {
            let optimizer = CandleOptimizer::<SGD>::new(0.1 + comm.rank() as f64);
            let builder = Pipeline::builder(&model, comm).replicas(2);
            let builder = if is_hidden { builder.optimizer(Hidden(optimizer)) } else { builder.optimizer(optimizer) };
            Ok(builder.build()?.train_step(&rows(8))?)
        });
        assert_mentions(&error.unwrap_err().to_string(), &parts);
    }
}

#[test]
fn nine_rows_evaluate_and_train_as_3_3_2_and_1() {
    let (model, batches) = (network(4), [rows(9)]);
    let expected = unsplit(&model, &batches);
    let losses = girandole::launch(&threads(2), |comm| {
        let mut pipeline = Pipeline::builder(&model, comm).microbatches(vec![3, 3, 2]).build()?;
        let sizes: Vec<_> = pipeline.predict(&batches[0])?.iter().map(|output| output[0].dims()[0]).collect();
        assert_eq!(sizes, [3, 3, 2, 1]);
        Ok(pipeline.evaluate(&batches[0])?.loss().unwrap())
    });
    assert_near(losses.unwrap()[0], expected.reports[0].loss, 1e-6, "evaluation");
    let found = train(&threads(2), &model, &batches, |builder| builder.microbatches(vec![3, 3, 2]));
    assert_same_training(&found, &expected, "training");
}

#[test]
fn a_cap_that_the_first_batch_fits_holds_for_every_shorter_one() {
    let model = network(2);
    girandole::launch(&threads(2), |comm| {
        let mut pipeline = Pipeline::builder(&model, comm).max_held(2).build()?;
        Ok((1..=16).rev().try_for_each(|count| pipeline.train_step(&rows(count)).map(drop))?)
    })
    .unwrap();
}

#[test]
fn a_main_that_returns_our_error_prints_the_report() {
    let error = girandole::launch(&threads(2), |comm| match comm.rank() {
        0 => Err("out of cheese".into()),
        _ => Ok(comm.barrier()?),
    });
    let error = girandole::models::Error::from(Error::from(error.unwrap_err()));
    assert!(format!("{error:?}").starts_with("rank 0 failed: out of cheese\n"), "{error:?}");
}

#[test]
fn launch_leaves_the_environment_alone_in_a_program_that_has_threads() {
    let before: Vec<_> = std::env::vars_os().collect();
    let options = LaunchOptions::new(1).threads(7);
    std::thread::scope(|scope| scope.spawn(|| girandole::launch(&options, |_| Ok(())).unwrap()).join().unwrap());
    assert!(std::env::vars_os().eq(before));
}
