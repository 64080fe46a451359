//! Measures each layer's time and memory, for the automatic partition and schedule and for a budget.

use std::collections::BTreeMap;

use candle_core::{DType, Tensor};
use girandole_comm::Communicator;
use girandole_schedules::{Parts, Rank};
use serde::{Deserialize, Serialize};

use super::measured::{Measured, MeasuredLayer, Times, address, bytes};
use super::sizing::Lengths;
use crate::device::{Allocating, explain};
use crate::error::Result;
use crate::execution::{Boundary, LocalLayers, PassInput};
use crate::gather::gather;
use crate::model::{Activations, Batch, MicrobatchRows, PassSettings};
use crate::parallel::Mesh;
use crate::parameters::Source;
use crate::parameters::TensorUse;
use crate::ranges::share;

/// Timed runs of each layer. The fastest counts, since noise only ever adds.
const RUNS: usize = 6;
const TAG: u64 = 1 << 62;

/// Each rank times an equal share of the layers on one microbatch, and hands the activations on.
///
/// A layer is built for the purpose and dropped before the next, so no rank holds more than one, and the weights and
/// buffers that will be trained are never touched. Every rank returns the first replica's figures, as they would
/// be at a speed of 1 if its own is `speed`.
pub(crate) fn measure(
    comm: &Communicator,
    (mesh, speed): (Mesh, f64),
    (source, parts): (Source, &Parts),
    batch: &dyn Batch,
    rows: &MicrobatchRows,
) -> Result<Measured> {
    let ranks = 0..comm.world_size();
    let links: Vec<_> = ranks.filter(|rank| rank % mesh.depth > 0).flat_map(|r| [(r - 1, r), (r, r - 1)]).collect();
    comm.connect(&links, &[])?;

    let (rank, layer_count) = (mesh.rank.0, parts.count());
    let (mut input, mut round_trips) = (Boundary::constant(&rows.inputs(batch)?), [0.0; 2]);
    if let Some(previous) = rank.checked_sub(1).map(|previous| mesh.peer(Rank(previous))) {
        for _ in 0..2 * RUNS {
            input = comm.irecv(previous, TAG)?.describe("the activations of the profile".into()).wait()?.into();
            comm.isend(previous, TAG, input.clone().into())?.wait()?;
        }
    }
    let mut layers = Vec::new();
    for layer in share(layer_count, mesh.depth, rank) {
        comm.set_activity(format!("the profile of layer {}", parts.layer_of(layer)));
        let labels = (layer + 1 == layer_count).then(|| rows.labels(batch)).transpose()?;
        let of_inputs = (layer == 0).then(|| added_bytes(comm, || rows.inputs(batch))).transpose()?;
        let of_labels = labels.as_ref().map(|_| added_bytes(comm, || rows.labels(batch))).transpose()?;
        let of_batch = of_inputs.into_iter().chain(of_labels).sum();
        let blame = |error| comm.abort(&format!("in the profile: {}", explain(&error, Allocating::Activations)));
        let own = measure_layer(comm, (source, parts), layer, &mut input, (labels.as_ref(), of_batch), rows)
            .map_err(blame)?;
        layers.push(Layer { seconds: own.seconds.map(|time| time * speed), ..own });
    }
    if rank + 1 < mesh.depth {
        let next = mesh.peer(Rank(rank + 1));
        let tiny = Boundary::constant(&[Tensor::zeros(1, DType::F32, comm.device())?]);
        for (message, fastest) in [&tiny, &input].into_iter().zip(&mut round_trips) {
            *fastest = f64::INFINITY;
            for _ in 0..RUNS {
                let start = comm.mark()?;
                comm.isend(next, TAG, message.clone().into())?.wait()?;
                comm.irecv(next, TAG)?.wait()?;
                let end = comm.mark()?;
                comm.synchronize()?;
                *fastest = fastest.min(end.seconds_since(&start)?);
            }
        }
    }

    let sent = input.tensors.iter().map(bytes).sum::<f64>().max(1.0);
    let own = [round_trips[0] / 2.0, (round_trips[1] - round_trips[0]).max(0.0) / 2.0, sent];
    let all: Vec<(Vec<Layer>, [f64; 3])> = gather(comm, &(layers, own))?;
    let (first, links) = (&all[..mesh.depth], all[..mesh.depth - 1].iter().map(|(_, link)| link));
    // The largest transfer tells the time of a byte best.
    let byte = links.clone().max_by(|a, b| a[2].total_cmp(&b[2])).map_or(0.0, |[_, time, sent]| time / sent);
    let hop = [links.map(|link| link[0]).fold(0.0, f64::max), byte];
    let tokens = Lengths::of(source.model, batch)?.size(rows).tokens.max(1.0);
    Ok(combine(&first.iter().flat_map(|(layers, _)| layers).collect::<Vec<_>>(), hop, tokens))
}

/// What is found of one layer.
#[derive(Serialize, Deserialize)]
struct Layer {
    /// As in [`Times`].
    seconds: [f64; 4],
    measured: MeasuredLayer,
    tensors: BTreeMap<String, TensorUse>,
}

fn combine(layers: &[&Layer], [hop, byte]: [f64; 2], tokens: f64) -> Measured {
    let times = Times { layers: layers.iter().map(|layer| layer.seconds).collect(), hop, byte };
    let mut tensors: BTreeMap<_, TensorUse> = BTreeMap::new();
    for (name, usage) in layers.iter().flat_map(|layer| &layer.tensors) {
        tensors.entry(name).and_modify(|tied| tied.layers.extend(&usage.layers)).or_insert(usage.clone());
    }
    let layers = layers.iter().map(|layer| layer.measured.clone()).collect();
    Measured { tensors: tensors.into_values().collect(), layers, tokens, times }
}

/// The bytes that a microbatch's inputs or labels add to a rank. On the CPU, a view of the batch adds none.
fn added_bytes(comm: &Communicator, take: impl Fn() -> candle_core::Result<Activations>) -> Result<f64> {
    let (once, again) = (take()?, take()?);
    let is_new = |(one, other): &(&Tensor, &Tensor)| !comm.device().is_cpu() || address(one) != address(other);
    Ok(once.iter().zip(again.iter()).filter(is_new).map(|(tensor, _)| bytes(tensor)).sum())
}

/// Replaces `input` by the output.
fn measure_layer(
    comm: &Communicator,
    (source, parts): (Source, &Parts),
    layer: usize,
    input: &mut Boundary,
    (labels, of_batch): (Option<&Activations>, f64),
    rows: &MicrobatchRows,
) -> Result<Layer> {
    let local_layers = LocalLayers::build(parts, layer..layer + 1, source)?;
    let (settings, saved) = (PassSettings::training(source.seed, 0), || local_layers.saved_bytes.now() as f64);
    let forward = |settings| {
        local_layers.forward(layer..layer + 1, PassInput { boundary: input, labels, rows, batch: None }, settings)
    };
    // The input counts as the output of the layer before, or as the batch's.
    let of_input: f64 = input.tensors.iter().map(bytes).sum();
    let beside_input = || if saved() > of_input { saved() - of_input } else { saved() };
    let (mut seconds, mut output, mut measured) = ([f64::INFINITY; 4], input.clone(), MeasuredLayer::default());
    // The first run is the slowest anyway, so it is the one whose memory is read.
    for is_first in (0..RUNS).map(|run| run == 0) {
        let start = comm.mark()?;
        let pass = forward(settings)?;
        let forward_end = comm.mark()?;
        if is_first {
            let is_operation = local_layers.layer(layer).is_some_and(|own| own.as_operation().is_some());
            measured = MeasuredLayer::of(&pass, is_operation, of_batch, &local_layers.parameters, beside_input());
        }
        output = pass.boundary();
        // Any values of the right shape do as gradients.
        let (_, deferred) =
            local_layers.backward(pass, &Vec::from_iter(output.tensors.iter().cloned().map(Some)), true)?;
        let input_grad_end = comm.mark()?;
        if is_first {
            measured.note_split(saved());
        }
        deferred.run()?;
        let weight_grad_end = comm.mark()?;
        if measured.memory.has_early_gradients {
            forward(PassSettings { needs_gradients: false, ..settings })?;
        }
        let marks = [start, forward_end, input_grad_end, weight_grad_end, comm.mark()?];
        comm.synchronize()?;
        for (fastest, pair) in seconds.iter_mut().zip(marks.windows(2)) {
            *fastest = fastest.min(pair[1].seconds_since(&pair[0])?);
        }
    }
    if !measured.memory.has_early_gradients {
        seconds[3] = seconds[0];
    }
    *input = output;
    let tensors =
        local_layers.parameters.by_name.iter().map(|(name, parameter)| (name.clone(), parameter.usage())).collect();
    Ok(Layer { seconds, measured, tensors })
}
