//! Pipelines of stages that only copy, so that every activation and gradient can be compared with what was sent.

use std::sync::{Arc, Mutex};

use girandole::candle_core::backend::BackendStorage;
use girandole::candle_core::{CpuStorage, CudaStorage, CustomOp2, DType, Device, Layout, Result, Shape, Tensor, bail};
use girandole::candle_nn::VarBuilder;
use girandole::{Activations, Context, Layer, Loss, Model, Pipeline, ScheduleKind, TensorBatch, launch};

use crate::driver::{Log, is_on_host_with, job};

const LAYERS: usize = 8;

/// Pairs of tensors that must be equal. They are read after the step, since a read would hide a missing wait.
type Pairs = Arc<Mutex<Vec<[Tensor; 2]>>>;

#[derive(Default)]
struct Copies(Pairs);

impl Copies {
    fn assert_all_arrived(&self, microbatches: usize, schedule: &ScheduleKind) {
        let pairs = std::mem::take(&mut *self.0.lock().unwrap());
        assert_eq!(pairs.len(), microbatches * (LAYERS + 1));
        for pair in pairs {
            let [found, sent] = pair.each_ref().map(|tensor| tensor.to_vec2::<f32>().unwrap());
            assert!(found == sent && sent[0][0] > 0., "under {schedule:?}, {sent:?} became {found:?}");
        }
    }
}

/// Gives a copy of its first argument or, as the loss, of its second. The gradient of the loss is its input, so that is
/// what each layer must get back.
struct Copy {
    is_loss: bool,
    pairs: Pairs,
}

impl CustomOp2 for Copy {
    fn name(&self) -> &'static str {
        "copy"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        bail!("a stage ran on the CPU")
    }

    fn cuda_fwd(&self, x: &CudaStorage, of_x: &Layout, w: &CudaStorage, of_w: &Layout) -> Result<(CudaStorage, Shape)> {
        let (storage, layout) = if self.is_loss { (w, of_w) } else { (x, of_x) };
        Ok((storage.try_clone(layout)?, layout.shape().clone()))
    }

    fn bwd(&self, x: &Tensor, w: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<(Option<Tensor>, Option<Tensor>)> {
        if !self.is_loss {
            self.pairs.lock().unwrap().push([gradient.detach(), x.detach()]);
        }
        Ok((Some(if self.is_loss { x } else { gradient }.detach().copy()?), Some(w.zeros_like()?)))
    }
}

impl Model for Copies {
    fn layer_count(&self) -> usize {
        LAYERS
    }

    fn build_layer(&self, index: usize, vb: VarBuilder) -> Result<Box<dyn Layer>> {
        let (weight, pairs) = (vb.get(1, &format!("weight{index}"))?, self.0.clone());
        let copy = move || Copy { is_loss: false, pairs: pairs.clone() };
        Ok(Box::new(move |x: &Tensor| x.force_contiguous()?.apply_op2(&weight, copy())))
    }

    /// Its value stands for nothing.
    fn loss_kind(&self) -> girandole::LossKind {
        girandole::LossKind::PerMicrobatch
    }

    fn loss(&self, output: &Activations, labels: &Activations, _: &Context) -> Result<Loss> {
        self.0.lock().unwrap().push([output[0].detach(), labels[0].clone()]);
        let loss = Copy { is_loss: true, pairs: self.0.clone() };
        Loss::new(output[0].apply_op2(&Tensor::new(1f32, output[0].device())?, loss)?, output[0].dim(0)? as f64)
    }
}

#[test]
#[ignore = "needs the simulated driver"]
fn every_activation_and_gradient_of_uneven_microbatches_arrives_whole() {
    train_under_every_schedule();
}

#[test]
#[ignore = "needs the simulated driver"]
fn every_schedule_finishes_where_nccl_runs_one_operation_at_a_time() {
    if is_on_host_with(&[("SIMULATED_CUDA_VERSION", "12020")]) {
        train_under_every_schedule();
    }
}

fn train_under_every_schedule() {
    for schedule in ScheduleKind::BUILT_IN {
        let (model, sizes, widths) = (Copies::default(), vec![3, 1, 3, 2, 1], [5, 33]);
        launch(&job(4), |comm| {
            let builder = Pipeline::builder(&model, comm).schedule(schedule.clone());
            let mut pipeline = builder.microbatches(sizes.clone()).build()?;
            for width in widths {
                let rows = Tensor::arange(1f32, 1. + 10. * width as f32, &Device::Cpu)?.reshape((10, width))?;
                pipeline.train_step(&TensorBatch::new(rows.clone(), rows)?)?;
            }
            Ok(())
        })
        .unwrap_or_else(|error| panic!("{error}"));
        model.assert_all_arrived(widths.len() * sizes.len(), &schedule);
    }
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_microbatch_uploads_only_its_own_rows() {
    let (model, rows) = (Copies::default(), Tensor::ones((10, 1000), DType::F32, &Device::Cpu).unwrap());
    let batch = TensorBatch::new(rows.clone(), rows).unwrap();
    launch(&job(2), |comm| {
        Ok(Pipeline::builder(&model, comm).microbatches(vec![3, 1, 6]).build()?.train_step(&batch)?)
    })
    .unwrap();
    let log = Log::take();
    model.assert_all_arrived(3, &ScheduleKind::default());
    // The first rank takes the inputs, and the second the labels.
    for device in [0, 1] {
        let sizes = log.on(device, "pinned upload").map(|call| call.detail.parse::<usize>().unwrap());
        assert_eq!(sizes.filter(|&bytes| bytes >= 4000).collect::<Vec<_>>(), [12_000, 4000, 24_000]);
    }
}
