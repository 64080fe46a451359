//! What a rank holds follows the plan.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use girandole::candle_core::Tensor;
use girandole::{Pipeline, ScheduleKind, TensorBatch};

use crate::support::*;

#[derive(Default)]
struct Census {
    /// Each pass that is alive holds a clone.
    passes: Arc<()>,
    peak: AtomicUsize,
    weight_gradients: AtomicUsize,
}

/// The most forward passes that were alive at once on each of 3 ranks.
fn peaks(schedule: ScheduleKind, microbatches: usize, steps: usize, recompute: bool) -> Vec<usize> {
    let batch = TensorBatch::new(noise(&[microbatches, 2], 1), noise(&[microbatches, 2], 2)).unwrap();
    girandole::launch(&threads(3), |comm| {
        let census = Arc::new(Census::default());
        let model = toy(3, |_, _| {
            let census = census.clone();
            layer(move |x, context| {
                let (census, held, copy) = (census.clone(), census.passes.clone(), x[0].detach().force_contiguous()?);
                census.peak.fetch_max(Arc::strong_count(&held) - 1, SeqCst);
                let (storage, layout) = copy.storage_and_layout();
                let output = (storage.try_clone(layout)?, copy.shape().clone());
                let output = context.attach(&x[0], output, true, move |gradient: &Tensor, deferred| {
                    deferred.push(move || {
                        census.weight_gradients.fetch_add(1, SeqCst);
                        drop(held);
                        Ok(())
                    })?;
                    Ok(Some(gradient.clone()))
                });
                Ok(output?.into())
            })
        });
        let builder = Pipeline::builder(&model, comm).schedule(schedule.clone()).microbatches(microbatches);
        let mut pipeline = builder.recompute(recompute).build()?;
        for step in 1..=steps {
            pipeline.train_step(&batch)?;
            assert_eq!(Arc::strong_count(&census.passes), 1, "something is held between steps");
            assert_eq!(census.weight_gradients.load(SeqCst), step * microbatches);
        }
        Ok(census.peak.load(SeqCst))
    })
    .unwrap()
}

#[test]
fn the_peak_of_1f1b_does_not_grow_with_the_microbatches_but_gpipes_does() {
    for microbatches in [4, 40] {
        assert_eq!(peaks(ScheduleKind::OneFOneB, microbatches, 2, false), [3, 2, 1]);
        assert_eq!(peaks(ScheduleKind::GPipe, microbatches, 2, false), [microbatches; 3]);
    }
}

#[test]
fn recomputation_holds_one_graph_at_a_time() {
    assert_eq!(peaks(ScheduleKind::GPipe, 12, 2, true), [1; 3]);
}

#[test]
fn recomputation_holds_one_layer_of_a_stage_even_where_weight_gradients_are_put_off() {
    let (model, batches) = open_case("llama-tiny", 1);
    for schedule in [ScheduleKind::GPipe, ScheduleKind::ZbH2] {
        let saved = |recompute| {
            let run = train(&threads(1), &model, &batches, |builder| {
                builder.schedule(schedule.clone()).microbatches(1).recompute(recompute)
            });
            run.reports[0].saved_bytes
        };
        // It has 8 blocks.
        assert!(6 * saved(true) < saved(false), "{} and {}", saved(true), saved(false));
    }
}

#[test]
fn a_zero_bubble_schedule_puts_weight_gradients_off_and_holds_nothing_after_200_steps() {
    assert_eq!(peaks(ScheduleKind::ZbH1, 8, 200, false), [3, 3, 3]);
}
