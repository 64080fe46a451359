//! The layers that one rank holds, and the forward and backward passes over a run of them.

use std::collections::BTreeMap;
use std::ops::Range;

use candle_core::{DType, Result, Shape, Tensor, Var, bail};
use girandole_comm::Message;

use crate::context::{Site, node};
use crate::device::{check_dtype, check_size, upload};
use crate::error::{catching, within};
use crate::parameters::{Parameters, Source};
use crate::{Activations, Context, Deferred, Layer, Loss, Model};

pub(crate) struct Shard<'m> {
    pub model: &'m dyn Model,
    pub parameters: Parameters,
    layers: BTreeMap<usize, Box<dyn Layer>>,
    anchor: Var,
}

/// A forward pass, holding what its backward pass needs.
pub(crate) struct Pass {
    /// The inputs whose gradients the previous stage wants.
    leaves: Vec<Option<Tensor>>,
    pub output: Activations,
    pub loss: Option<Loss>,
    deferred: Deferred,
}

impl Pass {
    /// The output as the next stage gets it. The note has a byte per tensor: whether a gradient is wanted.
    pub fn message(&self) -> Message {
        let wanted: Vec<u8> = self.output.iter().map(|tensor| u8::from(wants_gradient(tensor))).collect();
        boundary(&self.output).with_note(wanted)
    }
}

/// Tensors that enter a stage and want no gradient.
pub(crate) fn boundary(tensors: &Activations) -> Message {
    Message::new(tensors.iter().map(|tensor| Some(tensor.detach())).collect())
}

fn wants_gradient(tensor: &Tensor) -> bool {
    tensor.track_op() && tensor.dtype().is_float()
}

impl<'m> Shard<'m> {
    /// Builds `layers`, which must ascend.
    pub fn build(model: &'m dyn Model, layers: impl Iterator<Item = usize>, source: Source) -> Result<Self> {
        check_dtype(source.dtype, source.device)?;
        let mut parameters = Parameters::default();
        let build = |index| {
            let layer = parameters.record(source, index, |vb| catching(|| model.build_layer(index, vb)));
            Ok((index, layer.map_err(|cause| within(format_args!("building layer {index}"), cause))?))
        };
        let layers = layers.map(build).collect::<Result<_>>()?;
        Ok(Self { model, parameters, layers, anchor: Var::zeros((), DType::F32, source.device)? })
    }

    /// Runs `layers` on `input`, and then the loss if there are `labels`.
    pub fn forward(
        &self,
        layers: Range<usize>,
        input: &Message,
        labels: Option<&Activations>,
        site: Site,
    ) -> Result<Pass> {
        let device = self.anchor.device();
        let (mut leaves, mut tensors, mut uploads) = (Vec::new(), Vec::new(), Vec::new());
        let mut on_device = |what, tensor: &Tensor| {
            let copy = upload(what, tensor, device)?;
            uploads.push((copy.id(), tensor.clone()));
            Ok(copy)
        };
        for (index, tensor) in input.tensors.iter().flatten().enumerate() {
            let wanted = input.note.get(index) == Some(&1);
            let leaf = wanted.then(|| Var::from_tensor(tensor).map(Var::into_inner)).transpose()?;
            // Made contiguous here because only some transports do so, and layers must not see the difference.
            tensors.push(leaf.clone().map_or_else(|| on_device("an input", &tensor.contiguous()?), Ok)?);
            leaves.push(leaf);
        }
        let device_labels = labels.map(|labels| labels.map(|tensor| on_device("a label", tensor))).transpose()?;

        let deferred = Deferred::new();
        let (parameters, anchor, uploads) = (&self.parameters, self.anchor.as_tensor(), &uploads[..]);
        let context =
            |layer, host_labels| Context { site, layer, parameters, anchor, deferred: &deferred, host_labels, uploads };
        let fitting = |output: Activations| {
            output.iter().try_for_each(|tensor| check_size("its output", tensor.dims(), device)).map(|()| output)
        };
        let mut output = Activations::from(tensors);
        for (&index, layer) in self.layers.range(layers.clone()) {
            output = catching(|| layer.run(output, &context(index, None)))
                .and_then(fitting)
                .map_err(|cause| within(format_args!("layer {index}"), cause))?;
            if !site.training {
                // candle always records a graph. Cutting it after each layer frees it.
                output = output.detach();
            }
        }
        let loss = device_labels
            .map(|on_device| catching(|| self.model.loss(&output, &on_device, &context(layers.end, labels))))
            .transpose()
            .map_err(|cause| within("the loss", cause))?;
        Ok(Pass { leaves, output, loss, deferred })
    }

    /// Runs the backward pass from the loss, or else from the `gradients` of the output, and returns the gradients of
    /// the input. With `split`, the weight gradients that can wait are left in the returned queue.
    pub fn backward(&self, pass: Pass, gradients: &[Option<Tensor>], split: bool) -> Result<(Message, Deferred)> {
        if split {
            pass.deferred.hold();
        }
        let root = match &pass.loss {
            Some(loss) => Some(loss.sum.clone()),
            None => self.seed(&pass.output, gradients)?,
        };
        let found = root.map(|root| catching(|| root.backward())).transpose()?.unwrap_or_default();
        for &id in found.get_ids() {
            if let (Some(sum), Some(gradient)) = (self.parameters.gradient(id), found.get_id(id)) {
                sum.add(gradient)?;
            }
        }
        let of_leaf = |leaf: &Option<Tensor>| found.get(leaf.as_ref()?).map(Tensor::detach);
        Ok((Message::new(pass.leaves.iter().map(of_leaf).collect()), pass.deferred))
    }

    /// A scalar whose backward pass hands each output its gradient, since `Tensor::backward` takes none.
    fn seed(&self, outputs: &[Tensor], gradients: &[Option<Tensor>]) -> Result<Option<Tensor>> {
        if outputs.len() != gradients.len() {
            bail!("{} gradients came back for {} outputs", gradients.len(), outputs.len());
        }
        let mut root: Option<Tensor> = None;
        for (output, gradient) in outputs.iter().zip(gradients) {
            let Some(gradient) = gradient.clone().filter(|_| wants_gradient(output)) else { continue };
            let zero = {
                let (storage, layout) = self.anchor.storage_and_layout();
                storage.try_clone(layout)?
            };
            let term = node(output, &self.anchor, (zero, Shape::from(())), |_| Ok(Some(gradient)))?;
            root = Some(root.map_or(Ok(term.clone()), |root| root + term)?);
        }
        Ok(root)
    }
}
