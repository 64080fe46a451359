//! Operations of a user's own, written on the public API.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use girandole::candle_core::{Result, Tensor};
use girandole::candle_nn::{Init, VarBuilder};
use girandole::kernels::Buffer;
use girandole::models::layers::{Linear, Norm, Sequence};
use girandole::operation::{Backward, Call, Hidden, Operation, OperationCost, Origin, Sizes, Vectors};
use girandole::{Choices, Layer, Pipeline, TensorBatch, check_gradients, preview};

use crate::support::*;

/// Squares each element.
struct Square;

impl Operation for Square {
    fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)> {
        let input = call.context.save(input.into_values(call)?);
        let output = Buffer::of(&input.buffer().to_tensor()?.sqr()?)?;
        let backward: Backward = Box::new(move |gradient, _| {
            Ok(Buffer::of(&(gradient.values.to_tensor()? * (input.into_buffer().to_tensor()? * 2.0)?)?)?.into())
        });
        Ok((Hidden::new(output, Origin::Unsaved), backward))
    }

    fn cost(&self, input: Vectors, sizes: &Sizes) -> OperationCost {
        OperationCost { saved: input.to_save(sizes), ..OperationCost::of(Vectors::unsaved(input.width)) }
    }
}

fn block(index: usize, vb: VarBuilder) -> Result<Box<dyn Layer>> {
    let vb = vb.pp(index);
    let (up, down) = (Linear::new(16, 48, true, vb.pp("up"))?, Linear::new(48, 16, false, vb.pp("down"))?);
    Ok(Box::new(Sequence::residual().then(Norm::rms(16, 1e-5, vb.pp("norm"))?).then(up).then(Square).then(down)))
}

fn batch(rows: usize, length: usize) -> TensorBatch {
    TensorBatch::new(noise(&[rows, length, 16], 1), noise(&[rows, length, 16], 2)).unwrap()
}

#[test]
fn a_users_operation_trains_in_a_sequence_and_what_it_saves_is_forecast() {
    let (model, batches) = (toy(3, block), [batch(4, 10)]);
    check_gradients(&toy(2, block), &batch(4, 2)).unwrap();
    let mut choices = Choices::default();
    choices.microbatches = 1.into();
    let forecast = preview(&model, &choices, (1, false), (4, 10)).unwrap().forecast.ranks[0];
    assert_eq!(forecast.weights, 4 * 3 * (2 * 16 * 48 + 48 + 16));

    // Each block saves its input, and the square's input and output. The loss is taken to keep two more of the first.
    let (saved, hidden) = (unsplit(&model, &batches).reports[0].saved_bytes as u64, 40 * 16 * 4);
    assert_eq!(forecast.activations - 2 * hidden, 3 * (hidden + 2 * 3 * hidden));
    assert!(saved.abs_diff(forecast.activations - 2 * hidden) <= hidden, "{saved} and {forecast:?}");
}

#[test]
fn a_model_whose_layers_state_no_cost_has_no_preview() {
    let model = toy(1, |_, _| layer(|x, _| Ok(x)));
    let error = preview(&model, &Choices::default(), (1, false), (1, 1)).err().unwrap();
    assert_mentions(&error.to_string(), &["only a run tells"]);
}

thread_local!(static LAST_WEIGHT: RefCell<Option<Tensor>> = const { RefCell::new(None) });

/// Counts its backward passes in which the gradient of `LAST_WEIGHT` has been taken away, to be summed.
struct Watch(Arc<AtomicUsize>);

impl Operation for Watch {
    fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)> {
        let sum = LAST_WEIGHT.with_borrow(|weight| call.context.gradient(weight.as_ref().unwrap())).unwrap();
        let seen = self.0.clone();
        let backward: Backward = Box::new(move |gradient, _| {
            seen.fetch_add(usize::from(sum.update(|sum| Ok(sum.value.is_none()))?), SeqCst);
            Ok(gradient)
        });
        Ok((input, backward))
    }

    fn cost(&self, _: Vectors, _: &Sizes) -> OperationCost {
        OperationCost::of(None)
    }

    fn is_trainable(&self) -> bool {
        true
    }
}

/// Adds a penalty on a weight through candle's graph.
struct Penalty(Tensor);

impl Operation for Penalty {
    fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)> {
        call.context.add_loss("penalty", &(self.0.sqr()? * call.rows.count() as f64)?)?;
        Ok((input, Box::new(|gradient, _| Ok(gradient))))
    }

    fn cost(&self, _: Vectors, _: &Sizes) -> OperationCost {
        OperationCost::of(None)
    }
}

#[test]
fn an_operations_auxiliary_loss_is_in_the_replicas_sum() {
    let model = toy(3, |index, vb| match index {
        2 => Ok(Box::new(Sequence::new().then(Penalty(vb.get_with_hints(64, "penalised", Init::Const(0.5))?))) as _),
        _ => block(index, vb),
    });
    let batches = [batch(4, 2), batch(4, 2)];
    let found = train(&threads(2), &model, &batches, |builder| builder.replicas(2));
    assert_same_training(&found, &unsplit(&model, &batches), "a penalty");
}

#[test]
fn replicas_start_to_sum_a_layers_gradients_while_the_last_backward_pass_is_in_the_layers_before_it() {
    let taken = Arc::new(AtomicUsize::new(0));
    let model = toy(4, |index, vb| match index {
        0 => Ok(Box::new(Sequence::new().then(Watch(taken.clone()))) as _),
        _ => {
            let own = block(index, vb.clone());
            LAST_WEIGHT.set(Some(vb.pp(index).get((16, 48), "down.weight")?));
            own
        }
    });
    let job = girandole::launch(&threads(2), |comm| {
        Ok(Pipeline::builder(&model, comm).replicas(2).microbatches(3).build()?.train_step(&batch(6, 2))?)
    });
    job.unwrap();
    // In the last of each replica's three backward passes, and in no other.
    assert_eq!(taken.load(SeqCst), 2);
}
