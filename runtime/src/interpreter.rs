//! The one loop that runs a rank's part of any plan.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use candle_core::Tensor;
use girandole_comm::{Communicator, Message, RecvHandle, SendHandle};
use girandole_schedules::{Action, ActionKind, Layout, Microbatch, Plan, Rank, StageId, Step};

use crate::context::Site;
use crate::device::{Filling, explain};
use crate::error::catching;
use crate::parameters::Buffers;
use crate::shard::{Pass, Shard, boundary};
use crate::timing::{Timer, Work};
use crate::{Activations, Batch, Deferred, Result};

/// Where a rank stands: ranks `0..depth` of the job are replica 0, the next `depth` are replica 1, and so on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Seat {
    pub rank: Rank,
    pub replica: usize,
    pub depth: usize,
    pub replicas: usize,
}

impl Seat {
    /// The job's number for a rank of this replica.
    pub fn peer(&self, rank: Rank) -> usize {
        self.replica * self.depth + rank.0
    }
}

/// What a run of a plan is for.
#[derive(Clone, Copy)]
pub(crate) enum Goal<'a> {
    Train { recompute: bool },
    Evaluate,
    Predict(&'a dyn Fn(Activations) -> candle_core::Result<Activations>),
}

/// What the last stage produced. It is empty on other ranks.
#[derive(Default)]
pub(crate) struct Harvest {
    /// Detached loss sums, left on the device.
    pub losses: Vec<Tensor>,
    pub weight: f64,
    pub predictions: Vec<Activations>,
}

/// The input of one action: activations for a forward pass, or gradients for a backward pass.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Slot {
    stage: StageId,
    microbatch: Microbatch,
    forward: bool,
}

impl Slot {
    fn of(consumer: Action) -> Self {
        Self { stage: consumer.stage, microbatch: consumer.microbatch, forward: consumer.kind == ActionKind::Forward }
    }

    fn tag(self) -> u64 {
        (self.stage.0 as u64) << 33 | (self.microbatch.0 as u64) << 1 | u64::from(self.forward)
    }

    fn describe(self) -> String {
        let what = if self.forward { "activations" } else { "gradient" };
        format!("the {what} of microbatch {} for stage {}", self.microbatch.0, self.stage.0)
    }
}

/// What a stage holds of a microbatch between two of its actions.
enum Held {
    Graph(Pass),
    /// Only the input and the buffers as they were, from which the graph is computed again.
    Input(Message, Buffers),
    WeightGradients(Deferred),
}

/// One run of a plan on one rank. Nothing that it holds outlives it.
pub(crate) struct Run<'a> {
    pub comm: &'a Communicator,
    pub seat: Seat,
    pub layout: &'a Layout,
    pub shard: &'a Shard<'a>,
    pub batch: &'a dyn Batch,
    /// The batch's rows in each microbatch.
    pub rows: &'a [Range<usize>],
    /// Its `first_row` is that of the batch.
    pub site: Site,
    pub goal: Goal<'a>,
}

#[derive(Default)]
struct State {
    ready: HashMap<Slot, Message>,
    held: HashMap<(StageId, Microbatch), Held>,
    harvest: Harvest,
}

impl Run<'_> {
    pub fn execute(&self, plan: &Plan, mut timer: Option<&mut Timer>) -> Result<Harvest> {
        let mut state = State::default();
        let mut receives: HashMap<Slot, RecvHandle> = HashMap::new();
        let mut sends: VecDeque<SendHandle> = VecDeque::new();
        for step in plan.steps(self.seat.rank) {
            match *step {
                Step::Recv(transfer) => {
                    let slot = Slot::of(transfer.consumer);
                    let handle = self.comm.irecv(self.seat.peer(transfer.from), slot.tag())?;
                    receives.insert(slot, handle.describe(slot.describe()));
                }
                Step::Send(transfer) => {
                    let slot = Slot::of(transfer.consumer);
                    let message = state.ready.remove(&slot).expect("a verified plan computes before it sends");
                    let handle = self.comm.isend(self.seat.peer(transfer.to), slot.tag(), message)?;
                    sends.push_back(handle.describe(slot.describe()));
                    while let Some(done) = sends.pop_front_if(|send| send.is_done()) {
                        done.wait()?;
                    }
                }
                Step::Compute(action) => {
                    let slot = Slot::of(action);
                    let input = match action.kind {
                        ActionKind::WeightGrad => None,
                        _ => receives.remove(&slot).map(RecvHandle::wait).transpose()?.or(state.ready.remove(&slot)),
                    };
                    let _span = tracing::debug_span!("action", %action).entered();
                    self.comm.check()?;
                    self.comm.set_activity(describe(action));
                    let start = timer.is_some().then(|| self.comm.mark()).transpose()?;
                    catching(|| self.compute(action, input, &mut state)).map_err(|cause| {
                        self.comm.abort(&format!("in {}: {}", describe(action), explain(&cause, Filling::Activations)))
                    })?;
                    if let (Some(timer), Some(start)) = (timer.as_deref_mut(), start) {
                        timer.add(Work::Action(action), start, self.comm.mark()?);
                    }
                }
            }
        }
        sends.into_iter().try_for_each(SendHandle::wait)?;
        Ok(state.harvest)
    }

    /// `input` is `None` where the action takes its input from the batch, or takes none.
    fn compute(&self, action: Action, input: Option<Message>, state: &mut State) -> candle_core::Result<()> {
        let Action { kind, stage, microbatch } = action;
        let held = state.held.remove(&(stage, microbatch));
        let keep = match (kind, held) {
            (ActionKind::Forward, _) => {
                let from_batch = || self.batch.inputs(self.rows[microbatch.0].clone()).map(|inputs| boundary(&inputs));
                let input = input.map_or_else(from_batch, Ok)?;
                let recompute = matches!(self.goal, Goal::Train { recompute: true });
                let buffers = recompute.then(|| self.shard.parameters.snapshot_buffers()).transpose()?;
                let pass = self.forward(action, &input)?;
                self.pass_on(action, &pass, state)?;
                match buffers {
                    Some(buffers) => Some(Held::Input(input, buffers)),
                    None => self.site.training.then_some(Held::Graph(pass)),
                }
            }
            (_, Some(Held::Graph(pass))) => self.backward(action, pass, input, state)?,
            (_, Some(Held::Input(kept, then))) => {
                let now = self.shard.parameters.snapshot_buffers()?;
                then.restore()?;
                let keep = self.backward(action, self.forward(action, &kept)?, input, state)?;
                now.restore()?;
                keep
            }
            (_, Some(Held::WeightGradients(deferred))) => deferred.run().map(|()| None)?,
            (_, None) => unreachable!("a verified plan runs a forward pass before its backward pass"),
        };
        state.held.extend(keep.map(|held| ((stage, microbatch), held)));
        Ok(())
    }

    fn is_last(&self, stage: StageId) -> bool {
        stage.0 + 1 == self.layout.placement().stages()
    }

    fn forward(&self, action: Action, input: &Message) -> candle_core::Result<Pass> {
        let rows = self.rows[action.microbatch.0].clone();
        let site = Site { first_row: self.site.first_row + rows.start, ..self.site };
        let scored = self.is_last(action.stage) && !matches!(self.goal, Goal::Predict(_));
        let labels = scored.then(|| self.batch.labels(rows)).transpose()?;
        self.shard.forward(self.layout.layers(action.stage), input, labels.as_ref(), site)
    }

    fn pass_on(&self, action: Action, pass: &Pass, state: &mut State) -> candle_core::Result<()> {
        if !self.is_last(action.stage) {
            state.ready.insert(Slot { stage: StageId(action.stage.0 + 1), ..Slot::of(action) }, pass.message());
        } else if let Goal::Predict(select) = self.goal {
            state.harvest.predictions.push(select(pass.output.clone())?);
        } else if let Some(loss) = &pass.loss {
            state.harvest.losses.push(loss.sum.detach());
            state.harvest.weight += loss.weight;
        }
        Ok(())
    }

    fn backward(
        &self,
        action: Action,
        pass: Pass,
        gradients: Option<Message>,
        state: &mut State,
    ) -> candle_core::Result<Option<Held>> {
        let split = action.kind == ActionKind::InputGrad;
        let gradients = gradients.map(|message| message.tensors).unwrap_or_default();
        let (reply, deferred) = self.shard.backward(pass, &gradients, split)?;
        if let Some(previous) = action.stage.0.checked_sub(1) {
            state.ready.insert(Slot { stage: StageId(previous), ..Slot::of(action) }, reply);
        }
        Ok(split.then_some(Held::WeightGradients(deferred)))
    }
}

fn describe(action: Action) -> String {
    let what = match action.kind {
        ActionKind::Forward => "forward",
        ActionKind::Backward => "backward",
        ActionKind::InputGrad => "input gradient",
        ActionKind::WeightGrad => "weight gradient",
    };
    format!("the {what} of microbatch {} on stage {}", action.microbatch.0, action.stage.0)
}
