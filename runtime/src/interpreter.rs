//! The one loop that runs a rank's part of any plan.

use std::collections::{HashMap, VecDeque};

use candle_core::Tensor;
use girandole_comm::{Communicator, Message, RecvHandle, SendHandle};
use girandole_schedules::{Action, ActionKind, Layout, Microbatch, Plan, StageId, Step, Transfer};

use crate::context::PassSettings;
use crate::coordinates::Coordinates;
use crate::device::{Allocating, explain};
use crate::error::catching;
use crate::microbatch::Selection;
use crate::parameters::Buffers;
use crate::shard::{Pass, PassInput, Shard, boundary};
use crate::timing::{Timer, Work};
use crate::{Activations, Batch, Deferred, Result};

/// What a run of a plan is for.
#[derive(Clone, Copy)]
pub(crate) enum Goal<'a> {
    Train { recompute: bool },
    Evaluate,
    Predict(&'a dyn Fn(Activations) -> candle_core::Result<Activations>),
}

/// What the last stage produced. It is empty on other ranks.
#[derive(Default)]
pub(crate) struct Outputs {
    /// Detached loss sums, left on the device.
    pub losses: Vec<Tensor>,
    pub weight: f64,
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
    Graph(Pass),
    /// Only the input and the buffers as they were, from which the graph is computed again.
    Input(Message, Buffers),
    WeightGradients(Deferred),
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
    sends: VecDeque<SendHandle>,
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
    pub fn execute(&self, plan: &Plan, mut timer: Option<&mut Timer>) -> Result<Outputs> {
        let mut state = State::default();
        for step in plan.steps(self.coordinates.rank) {
            match *step {
                Step::Recv(transfer) => self.receive(transfer, &mut state)?,
                Step::Send(transfer) => self.send(transfer, &mut state)?,
                Step::Compute(action) => self.run_action(action, &mut state, timer.as_deref_mut())?,
            }
        }
        state.sends.into_iter().try_for_each(SendHandle::wait)?;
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
        let handle = self.comm.isend(self.coordinates.peer(transfer.to), id.tag(), message)?;
        state.sends.push_back(handle.describe(id.describe()));
        // Frees the tensors of the sends that have finished.
        while let Some(done) = state.sends.pop_front_if(|send| send.is_done()) {
            done.wait()?;
        }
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
        let key = (action.stage, action.microbatch);
        let still_held = match state.held.remove(&key) {
            None if action.kind == ActionKind::Forward => self.first_forward(action, input, state)?,
            None => unreachable!("a verified plan runs a forward pass before its backward pass"),
            Some(Held::Graph(pass)) => self.backward(action, pass, input, state)?,
            Some(Held::Input(stage_input, buffers_then)) => {
                let buffers_now = self.shard.parameters.snapshot_buffers()?;
                buffers_then.restore()?;
                let held = self.backward(action, self.forward(action, &stage_input, true)?, input, state)?;
                buffers_now.restore()?;
                held
            }
            Some(Held::WeightGradients(deferred)) => deferred.run().map(|()| None)?,
        };
        state.held.extend(still_held.map(|held| (key, held)));
        Ok(())
    }

    /// The forward action, as opposed to a recomputation.
    fn first_forward(
        &self,
        action: Action,
        input: Option<Message>,
        state: &mut State,
    ) -> candle_core::Result<Option<Held>> {
        let input = match input {
            Some(input) => input,
            None => boundary(&self.selections[action.microbatch.0].inputs(self.batch)?),
        };
        let keeps_graph = matches!(self.goal, Goal::Train { recompute: false });
        let keeps_input = matches!(self.goal, Goal::Train { recompute: true });
        let buffers = keeps_input.then(|| self.shard.parameters.snapshot_buffers()).transpose()?;
        let pass = self.forward(action, &input, keeps_graph)?;
        self.pass_on(action, &pass, state)?;
        Ok(if keeps_graph { Some(Held::Graph(pass)) } else { buffers.map(|buffers| Held::Input(input, buffers)) })
    }

    fn is_last(&self, stage: StageId) -> bool {
        stage.0 + 1 == self.layout.placement().stages()
    }

    fn forward(&self, action: Action, message: &Message, needs_gradients: bool) -> candle_core::Result<Pass> {
        let selection = &self.selections[action.microbatch.0];
        let is_scored = self.is_last(action.stage) && !matches!(self.goal, Goal::Predict(_));
        let labels = is_scored.then(|| selection.labels(self.batch)).transpose()?;
        let training = matches!(self.goal, Goal::Train { .. });
        let settings = PassSettings { training, needs_gradients, seed: self.seed, step: self.step };
        let input = PassInput { message, labels: labels.as_ref(), selection };
        self.shard.forward(self.layout.layers(action.stage), input, settings)
    }

    fn pass_on(&self, action: Action, pass: &Pass, state: &mut State) -> candle_core::Result<()> {
        if !self.is_last(action.stage) {
            state.ready.insert(InputId { stage: StageId(action.stage.0 + 1), ..InputId::of(action) }, pass.message());
        } else if let Goal::Predict(select) = self.goal {
            state.outputs.predictions.push(select(pass.output.clone())?);
        } else if let Some(loss) = &pass.loss {
            state.outputs.losses.push(loss.sum.detach());
            state.outputs.weight += loss.weight;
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
            state.ready.insert(InputId { stage: StageId(previous), ..InputId::of(action) }, reply);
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
