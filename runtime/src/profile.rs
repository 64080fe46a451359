//! Measures what each layer costs, for the automatic partition and schedule.

use candle_core::Tensor;
use girandole_comm::{Communicator, Message};
use girandole_schedules::{Cost, Profile, Rank};

use crate::batch::share;
use crate::context::PassSettings;
use crate::coordinates::Coordinates;
use crate::device::{Allocating, explain};
use crate::gather::gather;
use crate::microbatch::Selection;
use crate::parameters::Source;
use crate::shard::{PassInput, Shard, boundary};
use crate::{Activations, Batch, Result};

/// Timed runs of each layer. The fastest counts, since noise only ever adds.
const RUNS: usize = 6;
const TAG: u64 = 1 << 62;

/// Each rank times an equal share of the layers on one microbatch, and hands the activations on.
///
/// A layer is built for the purpose and dropped before the next, so no rank holds more than one, and the weights and
/// buffers that will be trained are never touched. Every rank returns the first replica's figures.
pub(crate) fn measure(
    comm: &Communicator,
    coordinates: Coordinates,
    source: Source,
    batch: &dyn Batch,
    selection: &Selection,
) -> Result<Profile> {
    let ranks = 0..comm.world_size();
    let links: Vec<_> =
        ranks.filter(|rank| rank % coordinates.depth > 0).flat_map(|r| [(r - 1, r), (r, r - 1)]).collect();
    comm.connect(&links, &[])?;

    let (rank, layer_count) = (coordinates.rank.0, source.model.layer_count());
    let (mut input, mut hop) = (boundary(&selection.inputs(batch)?), 0.0);
    if let Some(previous) = rank.checked_sub(1).map(|previous| coordinates.peer(Rank(previous))) {
        for _ in 0..RUNS {
            input = comm.irecv(previous, TAG)?.describe("the activations of the profile".into()).wait()?;
            comm.isend(previous, TAG, copy(&input))?.wait()?;
        }
    }
    let mut costs = Vec::new();
    for layer in share(layer_count, coordinates.depth, rank) {
        comm.set_activity(format!("the profile of layer {layer}"));
        let labels = (layer + 1 == layer_count).then(|| selection.labels(batch)).transpose()?;
        let blame = |error| comm.abort(&format!("in the profile: {}", explain(&error, Allocating::Activations)));
        costs.push(time_layer(comm, source, layer, &mut input, labels.as_ref(), selection).map_err(blame)?);
    }
    if rank + 1 < coordinates.depth {
        let next = coordinates.peer(Rank(rank + 1));
        hop = f64::INFINITY;
        for _ in 0..RUNS {
            let start = comm.mark()?;
            comm.isend(next, TAG, copy(&input))?.wait()?;
            comm.irecv(next, TAG)?.wait()?;
            let end = comm.mark()?;
            comm.synchronize()?;
            hop = hop.min(end.seconds_since(&start)? / 2.0);
        }
    }

    let all: Vec<(Vec<[f64; 3]>, f64)> = gather(comm, &(costs, hop))?;
    let first = &all[..coordinates.depth];
    let layers = first.iter().flat_map(|(costs, _)| costs).map(|&[f, i, w]| Cost::new(f, i, w)).collect();
    Ok(Profile::new(layers, first.iter().map(|&(_, hop)| hop).fold(0.0, f64::max)))
}

fn copy(message: &Message) -> Message {
    Message::new(message.tensors.clone()).with_note(message.note.clone())
}

/// The seconds of the forward pass, the input gradient and the weight gradient. Replaces `input` by the output.
fn time_layer(
    comm: &Communicator,
    source: Source,
    layer: usize,
    input: &mut Message,
    labels: Option<&Activations>,
    selection: &Selection,
) -> Result<[f64; 3]> {
    let shard = Shard::build(source.model, layer..layer + 1, source)?;
    let settings = PassSettings::training(source.seed, 0);
    let (mut fastest, mut output) = ([f64::INFINITY; 3], copy(input));
    for _ in 0..RUNS {
        let start = comm.mark()?;
        let pass = shard.forward(layer..layer + 1, PassInput { message: input, labels, selection }, settings)?;
        let forward = comm.mark()?;
        output = pass.message();
        // Any values of the right shape do as gradients.
        let gradients: Vec<Option<Tensor>> = output.tensors.clone();
        let (_, deferred) = shard.backward(pass, &gradients, true)?;
        let input_grad = comm.mark()?;
        deferred.run()?;
        let marks = [start, forward, input_grad, comm.mark()?];
        comm.synchronize()?;
        for (fastest, pair) in fastest.iter_mut().zip(marks.windows(2)) {
            *fastest = fastest.min(pair[1].seconds_since(&pair[0])?);
        }
    }
    *input = output;
    Ok(fastest)
}
