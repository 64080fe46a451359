//! The one loop that runs a rank's part of any plan.

use std::collections::{BTreeMap, HashMap};

use girandole_comm::{Communicator, Message, RecvHandle, SendHandle};
use girandole_schedules::{Action, ActionKind, Layout, Microbatch, Plan, StageId, Step, Transfer};

use crate::context::PassSettings;
use crate::coordinates::Coordinates;
use crate::device::{Allocating, explain};
use crate::error::catching;
use crate::microbatch::Selection;
use crate::reduction::Reducer;
use crate::scores::Scores;
use crate::shard::{Shard, boundary};
use crate::stage::{Kept, StagePass};
use crate::timing::{Timer, Work};
use crate::{Activations, Batch, Deferred, Result};

/// What a run of a plan is for.
#[derive(Clone, Copy)]
pub(crate) enum Goal<'a> {
    /// With, for each layer, whether it is recomputed.
    Train(&'a [bool]),
    Evaluate,
    Predict(&'a dyn Fn(Activations) -> candle_core::Result<Activations>),
}

/// What a rank's stages produced.
#[derive(Default)]
pub(crate) struct Outputs {
    pub scores: Scores,
    /// Only the last stage has any.
    pub predictions: Vec<Activations>,
}

/// Names the input of one action: activations for a forward pass, or gradients for a backward pass.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct InputId {
    stage: StageId,
    microbatch: Microbatch,
    forward: bool,
}

impl InputId {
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
    Activations(Kept),
    WeightGradients(Vec<Deferred>),
}

/// Runs a plan once on one rank. Nothing that it holds outlives that.
pub(crate) struct Interpreter<'a> {
    pub comm: &'a Communicator,
    pub coordinates: Coordinates,
    pub layout: &'a Layout,
    pub shard: &'a Shard<'a>,
    pub batch: &'a dyn Batch,
    /// The batch's rows in each microbatch.
    pub selections: &'a [Selection],
    pub seed: u64,
    pub step: u64,
    pub goal: Goal<'a>,
}

#[derive(Default)]
struct State {
    /// Inputs that this rank has computed, for itself or to send.
    ready: HashMap<InputId, Message>,
    receives: HashMap<InputId, RecvHandle>,
    /// The latest to each peer.
    sends: BTreeMap<usize, SendHandle>,
    held: HashMap<(StageId, Microbatch), Held>,
    outputs: Outputs,
}

impl State {
    /// Waits for an action's input. There is none if it takes its input from the batch, or takes none.
    fn take_input(&mut self, action: Action) -> Result<Option<Message>> {
        if action.kind == ActionKind::WeightGrad {
            return Ok(None);
        }
        match self.receives.remove(&InputId::of(action)) {
            Some(receive) => Ok(Some(receive.wait()?)),
            None => Ok(self.ready.remove(&InputId::of(action))),
        }
    }
}

impl Interpreter<'_> {
    /// With a `reducer`, this is the step's last batch, and its gradients are summed as the plan says.
    pub fn execute(
        &self,
        plan: &Plan,
        mut timer: Option<&mut Timer>,
        mut reducer: Option<&mut Reducer>,
    ) -> Result<Outputs> {
        let (mut state, rank) = (State::default(), self.coordinates.rank);
        let mut reductions = plan.reductions(rank).iter().peekable();
        for (done, step) in (1..).zip(plan.steps(rank)) {
            match *step {
                Step::Recv(transfer) => self.receive(transfer, &mut state)?,
                Step::Send(transfer) => self.send(transfer, &mut state)?,
                Step::Compute(action) => self.run_action(action, &mut state, timer.as_deref_mut())?,
            }
            while let Some((reducer, due)) = reducer.as_mut().zip(reductions.next_if(|next| next.after_steps == done)) {
                reducer.start(due.index, self.comm, &self.shard.parameters)?;
            }
        }
        state.sends.into_values().try_for_each(SendHandle::wait)?;
        Ok(state.outputs)
    }

    fn receive(&self, transfer: Transfer, state: &mut State) -> Result<()> {
        let id = InputId::of(transfer.consumer);
        let handle = self.comm.irecv(self.coordinates.peer(transfer.from), id.tag())?;
        state.receives.insert(id, handle.describe(id.describe()));
        Ok(())
    }

    fn send(&self, transfer: Transfer, state: &mut State) -> Result<()> {
        let id = InputId::of(transfer.consumer);
        let message = state.ready.remove(&id).expect("a verified plan computes before it sends");
        let peer = self.coordinates.peer(transfer.to);
        // Every plan allows this wait. With one send at a time on a link, NCCL starts all in the plan's order, and a
        // host that runs ahead of its GPU holds the tensors of few.
        state.sends.remove(&peer).map_or(Ok(()), SendHandle::wait)?;
        state.sends.insert(peer, self.comm.isend(peer, id.tag(), message)?.describe(id.describe()));
        Ok(())
    }

    /// Waits for the action's input and computes it. A failure stops the job.
    fn run_action(&self, action: Action, state: &mut State, timer: Option<&mut Timer>) -> Result<()> {
        let input = state.take_input(action)?;
        let _span = tracing::debug_span!("action", %action).entered();
        self.comm.check()?;
        self.comm.set_activity(describe(action));
        let start = timer.is_some().then(|| self.comm.mark()).transpose()?;
        if let Err(cause) = catching(|| self.compute(action, input, state)) {
            let reason = format!("in {}: {}", describe(action), explain(&cause, Allocating::Activations));
            return Err(self.comm.abort(&reason).into());
        }
        if let Some((timer, start)) = timer.zip(start) {
            timer.add(Work::Action(action), start, self.comm.mark()?);
        }
        Ok(())
    }

    fn compute(&self, action: Action, input: Option<Message>, state: &mut State) -> candle_core::Result<()> {
        let (key, selection) = ((action.stage, action.microbatch), &self.selections[action.microbatch.0]);
        let labels = || selection.labels(self.batch);
        let is_scored = self.is_last(action.stage) && !matches!(self.goal, Goal::Predict(_));
        let training = matches!(self.goal, Goal::Train(_));
        let pass = StagePass {
            shard: self.shard,
            layers: self.layout.layers(action.stage),
            selection,
            settings: PassSettings { training, needs_gradients: false, ..PassSettings::training(self.seed, self.step) },
            labels: if is_scored { Some(&labels) } else { None },
        };
        let still_held = match state.held.remove(&key) {
            None if action.kind == ActionKind::Forward => self.forward(action, &pass, input, state)?,
            None => unreachable!("a verified plan runs a forward pass before its backward pass"),
            Some(Held::Activations(kept)) => {
                let split = action.kind == ActionKind::InputGrad;
                let (reply, waiting) = pass.backward(kept, input.unwrap_or_default(), split)?;
                if let Some(previous) = action.stage.0.checked_sub(1) {
                    state.ready.insert(InputId { stage: StageId(previous), ..InputId::of(action) }, reply);
                }
                split.then_some(Held::WeightGradients(waiting))
            }
            Some(Held::WeightGradients(waiting)) => waiting.into_iter().try_for_each(Deferred::run).map(|()| None)?,
        };
        state.held.extend(still_held.map(|held| (key, held)));
        Ok(())
    }

    fn is_last(&self, stage: StageId) -> bool {
        stage.0 + 1 == self.layout.placement().stages()
    }

    fn forward(
        &self,
        action: Action,
        pass: &StagePass,
        input: Option<Message>,
        state: &mut State,
    ) -> candle_core::Result<Option<Held>> {
        let input = input.map_or_else(|| pass.selection.inputs(self.batch).map(|inputs| boundary(&inputs)), Ok)?;
        let (held, output) = if let Goal::Train(recomputed) = self.goal {
            let (kept, output) = pass.forward(input, recomputed, &mut state.outputs.scores)?;
            (Some(Held::Activations(kept)), output)
        } else {
            let whole = pass.run(pass.layers.clone(), &input, false)?;
            state.outputs.scores.add(whole.loss.as_ref(), &whole.terms)?;
            (None, whole.message())
        };
        if !self.is_last(action.stage) {
            state.ready.insert(InputId { stage: StageId(action.stage.0 + 1), ..InputId::of(action) }, output);
        } else if let Goal::Predict(select) = self.goal {
            state.outputs.predictions.push(select(output.tensors.into_iter().flatten().collect())?);
        }
        Ok(held)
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
