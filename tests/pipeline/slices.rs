//! Long rows in slices, for language models and for layers of a user's own; and a head that stages share.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use girandole::candle_core::{DType, Device, Module, Result, Tensor};
use girandole::candle_nn::{Linear, VarBuilder, linear};
use girandole::models::layers::{CausalAttention, Linear as FastLinear, Sequence};
use girandole::models::{Lora, Sampling};
use girandole::{
    Activations, Batch, Context, Layer, Loss, LossKind, MaxSlice, Model, Partition, Pipeline, ScheduleKind, Slicing,
    TensorBatch,
};

use crate::programs::*;
use crate::ragged::{llama, rows_of};
use crate::support::*;

fn microbatches(run: &Trained) -> usize {
    run.reports[0].actions.iter().map(|timed| timed.action.microbatch.0 + 1).max().unwrap()
}

#[test]
fn a_long_row_among_short_ones_is_cut_by_default_and_dropout_gives_the_same() {
    let model = llama(32, 2).dropout(0.2);
    let batches = rows_of(&model, &[30, 1300, 7, 41, 19]);
    let (whole, cut) = (unsplit(&model, &batches), train(&threads(2), &model, &batches, |builder| builder));
    assert_same_training(&cut, &whole, "slices of equal cost");
    assert!(microbatches(&cut) > 5);
    assert_eq!(microbatches(&train(&threads(2), &model, &batches, |builder| builder.max_slice(MaxSlice::None))), 5);
    assert_eq!(microbatches(&train(&threads(1), &model, &batches, |builder| builder)), 5);
    assert_eq!(microbatches(&train(&threads(2), &model, &batches, |builder| builder.microbatches(2))), 2);

    let half = train(&threads(2), &model, &batches, |builder| builder.dtype(DType::BF16));
    assert_tensors_near(&half.gradients, &whole.gradients, 0.1, "bf16");
}

#[test]
fn slices_keep_a_budget_in_rounds_and_with_adapters_dropout() {
    let model = llama(32, 2).lora(Lora::new(4)).unwrap().adapter_dropout(0.3).unwrap();
    let batches = [rows_of(&model, &[20; 6]), rows_of(&model, &[900, 700, 20, 800])].map(|[batch]| batch);
    let builder = |bytes: u64| {
        try_train(&threads(2), &model, &batches, move |builder| {
            builder.memory(bytes).max_slice(100).largest_batch(6, 900)
        })
    };
    let refusal = builder(1).err().unwrap().to_string();
    let least = refusal.split_once("a budget of ").unwrap().1.split_once(' ').unwrap().0;
    let found = builder(least.parse::<bytesize::ByteSize>().unwrap().0).unwrap();
    assert_same_training(&found, &unsplit(&model, &batches), "the least budget");
}

#[test]
fn a_shared_head_evaluates_predicts_generates_and_takes_padded_rows() {
    let (model, batches) = open_case("llama-tiny", 1);
    let padded = [TensorBatch::new(batches[0].inputs(0..7).unwrap(), batches[0].labels(0..7).unwrap()).unwrap()];
    let shared: Partition = "8.5,0.625,0.25,0.625".parse().unwrap();
    let found = train(&threads(4), &model, &padded, |builder| builder.partition(shared.clone()));
    assert_same_training(&found, &unsplit(&model, &batches), "padded rows");

    let answers = |ranks, partition: &Partition, max_slice: MaxSlice| {
        let job = girandole::launch(&threads(ranks), |comm| {
            let mut pipeline =
                Pipeline::builder(&model, comm).partition(partition.clone()).max_slice(max_slice).build()?;
            let logits = pipeline.predict(&batches[0])?.iter().map(|output| values(&output[0])).collect::<Vec<_>>();
            let tokens = model.sample(&mut pipeline, &[5, 6], Sampling::new(20).stop_at_end(false))?;
            Ok((pipeline.evaluate(&batches[0])?, logits, tokens))
        });
        job.unwrap().remove(0)
    };
    let (expected, found) = (answers(1, &Partition::Uniform, MaxSlice::None), answers(4, &shared, 3.into()));
    assert_near(found.0.sum, expected.0.sum, 1e-5, "evaluation");
    assert!((found.0.weight, found.1, found.2) == (expected.0.weight, expected.1, expected.2));
}

/// Rows of vectors, whose first positions count for nothing.
struct Series(Vec<Tensor>);

const UNSCORED: usize = 6;

impl Batch for Series {
    fn rows(&self) -> usize {
        self.0.len()
    }

    fn inputs(&self, rows: Range<usize>) -> Result<Activations> {
        Ok(self.0[rows.start].clone().into())
    }

    fn labels(&self, rows: Range<usize>) -> Result<Activations> {
        let positions = Tensor::arange(0, self.0[rows.start].dim(1)? as u32, &Device::Cpu)?;
        Ok(positions.ge(UNSCORED as u32)?.to_dtype(DType::F32)?.reshape((1, (), 1))?.into())
    }

    fn row_length(&self, row: usize) -> Option<usize> {
        Some(self.0[row].dims()[1])
    }
}

/// `state = tanh(input + map(state))`, which is also its output.
struct Recurrent {
    map: Linear,
    slicing: Slicing,
    longest: Arc<Mutex<usize>>,
}

impl Layer for Recurrent {
    fn run(&self, input: Activations, context: &Context) -> Result<Activations> {
        let (mut outputs, mut before) = (Vec::<Tensor>::new(), context.carried("state")?);
        for (row, length) in context.row_lengths().unwrap().into_iter().enumerate() {
            let mut state = before.take().map_or_else(|| Tensor::zeros((1, 4), DType::F32, &Device::Cpu), Ok)?;
            for _ in 0..length {
                state = (input[0].narrow(0, outputs.len(), 1)? + self.map.forward(&state)?)?.tanh()?;
                outputs.push(state.clone());
            }
            if row == 0 {
                context.carry("state", &state)?;
            }
            let mut longest = self.longest.lock().unwrap();
            *longest = length.max(*longest);
        }
        Ok(Tensor::cat(&outputs, 0)?.into())
    }

    fn slicing(&self) -> Slicing {
        self.slicing
    }
}

struct Mixed(Slicing, LossKind, Arc<Mutex<usize>>);

impl Model for Mixed {
    fn layer_count(&self) -> usize {
        4
    }

    fn build_layer(&self, index: usize, vb: VarBuilder) -> Result<Box<dyn Layer>> {
        if index.is_multiple_of(2) {
            return Ok(Box::new(Recurrent {
                map: linear(4, 4, vb.pp(index))?,
                slicing: self.0,
                longest: self.2.clone(),
            }));
        }
        let attend = |chain: Sequence, name| -> Result<_> {
            Ok(chain.then(FastLinear::new(4, 12, false, vb.pp(index).pp(name))?).then(CausalAttention::new(2, 2, 2)?))
        };
        Ok(Box::new(attend(attend(Sequence::residual(), "first")?, "second")?))
    }

    /// It has no graph where nothing is scored, though later slices need the gradients of such a one.
    fn loss(&self, output: &Activations, labels: &Activations, _: &Context) -> Result<Loss> {
        match f64::from(labels[0].sum_all()?.to_scalar::<f32>()?) {
            0.0 => Loss::new(Tensor::zeros((), DType::F32, &Device::Cpu)?, 0.0),
            weight => Loss::new((&output[0] - 0.5)?.sqr()?.broadcast_mul(&labels[0])?.sum_all()?, weight),
        }
    }

    fn loss_kind(&self) -> LossKind {
        self.1
    }

    fn unpadded_row_cost(&self, length: usize) -> Option<f64> {
        Some(length as f64)
    }
}

#[test]
fn a_users_layer_carries_its_state_and_one_that_does_not_say_so_gets_whole_rows() {
    let batches =
        [1, 2].map(|seed| Series([23, 9, 3, 16].map(|length| noise(&[1, length, 4], seed + length as u64)).into()));
    for (slicing, kind, longest) in [
        (Slicing::Carried, LossKind::PerToken, 4),
        (Slicing::WholeRows, LossKind::PerToken, 23),
        (Slicing::Carried, LossKind::PerRow, 23),
    ] {
        let expected = unsplit(&Mixed(slicing, kind, Arc::default()), &batches);
        for (schedule, recompute) in
            [(ScheduleKind::OneFOneB, false), (ScheduleKind::Zbv, false), (ScheduleKind::Auto, true)]
        {
            let model = Mixed(slicing, kind, Arc::default());
            let found = train(&threads(2), &model, &batches, |builder| {
                builder.schedule(schedule.clone()).recompute(recompute).max_slice(4)
            });
            assert_same_training(&found, &expected, "carried state");
            assert!(schedule == ScheduleKind::Auto || *model.2.lock().unwrap() == longest);
        }
    }
}

#[test]
fn the_trace_shows_slices_and_a_sliced_run_resumes_to_the_bit() {
    let folder = tempfile::tempdir().unwrap();
    let train = |flags: &str| succeed(&mut gpt(folder.path(), &format!("--max-slice 5 --dropout 0.1 {flags}")));
    assert_mentions(&train("--metrics whole --trace t.json"), &["slices"]);
    let trace = std::fs::read_to_string(folder.path().join("t.json")).unwrap();
    assert_mentions(&trace, &[r#""args":{"slice":"slice 2 of "#, "positions 0 to "]);
    train("--checkpoint c --metrics resumed --steps 3 --trace t.svg");
    assert_colours_are_in_the_legend(&std::fs::read_to_string(folder.path().join("t.svg")).unwrap());
    train("--checkpoint c --metrics resumed --resume");
    let figures = |name| {
        metrics(&folder.path().join(name)).into_iter().map(|step| [step["loss"].clone(), step["grad_norm"].clone()])
    };
    assert!(figures("whole").eq(figures("resumed")) && figures("whole").count() == 6);
    for value in ["0", "-3", "many"] {
        fail(&mut gpt(folder.path(), &format!("--max-slice {value}")), 2, &["--max-slice"]);
    }
}
