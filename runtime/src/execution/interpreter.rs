//! The one loop that runs a rank's part of any plan.

use std::collections::BTreeMap;

use foldhash::HashMap;
use girandole_comm::{Communicator, Message, RecvHandle, SendHandle};
use girandole_schedules::{Action, ActionKind, Cargo, HostCopy, Layout, Microbatch, Plan, StageId, Step, Transfer};

use super::copies::Copies;
use super::stage::{StagePass, StageState};
use super::{Boundary, BoundaryGradients, LocalLayers};
use crate::autograd::Deferred;
use crate::device::{Allocating, explain};
use crate::error::{Error, Result, catching};
use crate::model::{Activations, Batch, LossSums, MicrobatchRows, PassSettings};
use crate::parallel::{GradientSync, Mesh};
use crate::telemetry::{Timer, Work};

/// Gives the gradients of a microbatch's output.
type OutputGradients<'a> = &'a dyn Fn(&MicrobatchRows) -> candle_core::Result<BoundaryGradients>;

/// What a run of a plan is for.
#[derive(Clone, Copy)]
pub(crate) enum Goal<'a> {
    Train {
        /// For each part.
        recomputed: &'a [bool],
        /// In place of a loss.
        output_gradients: Option<OutputGradients<'a>>,
    },
    Evaluate,
    Predict(&'a dyn Fn(Activations) -> candle_core::Result<Activations>),
}

/// What a rank's stages produced.
#[derive(Default)]
pub(crate) struct Outputs {
    pub scores: LossSums,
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
enum Pending {
    Activations(StageState),
    WeightGradients(Vec<Deferred>),
}

/// Runs a plan once on one rank. Nothing that it holds outlives that.
pub(crate) struct Interpreter<'a> {
    pub comm: &'a Communicator,
    pub mesh: Mesh,
    pub layout: &'a Layout,
    pub local_layers: &'a LocalLayers<'a>,
    pub batch: &'a dyn Batch,
    /// The batch's rows in each microbatch.
    pub microbatches: &'a [MicrobatchRows],
    pub settings: PassSettings,
    pub goal: Goal<'a>,
}

#[derive(Default)]
struct State {
    /// Inputs that this rank has computed, for itself or to send.
    ready: HashMap<InputId, Message>,
    receives: HashMap<InputId, RecvHandle>,
    /// The latest to each peer.
    sends: BTreeMap<usize, SendHandle>,
    held: HashMap<(StageId, Microbatch), Pending>,
    copies: Copies,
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
    /// With `gradient_sync`, this is the step's last batch, and its gradients are summed as the plan says.
    pub fn execute(
        &self,
        plan: &Plan,
        mut timer: Option<&mut Timer>,
        gradient_sync: Option<&GradientSync>,
    ) -> Result<Outputs> {
        let (mut state, steps) = (State::default(), plan.steps(self.mesh.rank));
        for (done, step) in (1..).zip(steps) {
            match *step {
                Step::Recv(transfer) => self.receive(transfer, &mut state)?,
                Step::Send(transfer) => self.send(transfer, &mut state)?,
                Step::Reduce(index) => gradient_sync.map_or(Ok(()), |sync| sync.start(index))?,
                Step::Copy(copy) => self.copy(copy, &mut state)?,
                Step::Compute(action) => {
                    // Reductions that come right after an action may start within it. After a send they must wait, since
                    // on a GPU they would hold it up.
                    let index = |step: &Step| if let Step::Reduce(index) = step { Some(*index) } else { None };
                    let due: Vec<_> = steps[done..].iter().map_while(index).collect();
                    let listener = gradient_sync.filter(|_| !due.is_empty()).cloned().map(|sync| {
                        Box::new(move |layer| sync.start_final(&due, layer).map_err(candle_core::Error::wrap)) as _
                    });
                    let run = || self.run_action(action, plan, &mut state, timer.as_deref_mut());
                    self.local_layers.progress.listen(listener, run)?;
                }
                step => return Err(Error::Invalid(format!("the runtime cannot {step}"))),
            }
        }
        state.sends.into_values().try_for_each(SendHandle::wait)?;
        Ok(state.outputs)
    }

    fn copy(&self, copy: HostCopy, state: &mut State) -> Result<()> {
        let held = match copy {
            HostCopy::Store(Cargo::Activations(stage, microbatch)) => state.held.get_mut(&(stage, microbatch)),
            _ => None,
        };
        let inputs = if let Some(Pending::Activations(kept)) = held { kept.inputs() } else { Vec::new() };
        Ok(state.copies.run(copy, self.local_layers, inputs)?)
    }

    fn receive(&self, transfer: Transfer, state: &mut State) -> Result<()> {
        let id = InputId::of(transfer.consumer);
        let handle = self.comm.irecv(self.mesh.peer(transfer.from), id.tag())?;
        state.receives.insert(id, handle.describe(id.describe()));
        Ok(())
    }

    fn send(&self, transfer: Transfer, state: &mut State) -> Result<()> {
        let id = InputId::of(transfer.consumer);
        let message = state.ready.remove(&id).expect("a verified plan computes before it sends");
        let peer = self.mesh.peer(transfer.to);
        // Every plan allows this wait. With one send at a time on a link, NCCL starts all in the plan's order, and a
        // host that runs ahead of its GPU holds the tensors of few.
        state.sends.remove(&peer).map_or(Ok(()), SendHandle::wait)?;
        state.sends.insert(peer, self.comm.isend(peer, id.tag(), message)?.describe(id.describe()));
        Ok(())
    }

    /// Waits for the action's input and computes it. A failure stops the job.
    fn run_action(&self, action: Action, plan: &Plan, state: &mut State, timer: Option<&mut Timer>) -> Result<()> {
        let input = state.take_input(action)?;
        state.copies.before(action)?;
        let _span = tracing::debug_span!("action", %action).entered();
        self.comm.check()?;
        self.comm.set_activity(describe(action));
        let start = timer.is_some().then(|| self.comm.mark()).transpose()?;
        if let Err(cause) = catching(|| self.compute(action, input, state)) {
            let reason = format!("in {}: {}", describe(action), explain(&cause, Allocating::Activations));
            return Err(self.comm.abort(&reason).into());
        }
        if let Some((timer, start)) = timer.zip(start) {
            let (rows, name) =
                (&self.microbatches[action.microbatch.0], plan.schedule().slices().describe(action.microbatch));
            let slice = rows.slice().zip(name).map(|(slice, name)| {
                format!("{name}: row {}, positions {} to {}", rows.place(0), slice.start, slice.end() - 1)
            });
            timer.add(Work::Action(action, slice), start, self.comm.mark()?);
        }
        Ok(())
    }

    fn compute(&self, action: Action, input: Option<Message>, state: &mut State) -> candle_core::Result<()> {
        let (key, rows) = ((action.stage, action.microbatch), &self.microbatches[action.microbatch.0]);
        rows.check_forks(self.local_layers.model, self.batch)?;
        let labels = || rows.labels(self.batch);
        let output_gradients = match self.goal {
            Goal::Train { output_gradients, .. } => output_gradients.filter(|_| self.is_last(action.stage)),
            _ => None,
        };
        let (parts, all) = (self.layout.parts_of(action.stage), self.layout.parts());
        let has_loss = self.is_last(action.stage) || parts.end > all.shares().start;
        let is_scored = has_loss && !matches!(self.goal, Goal::Predict(_)) && output_gradients.is_none();
        let checks_coupling = self.settings.checks_coupling && action.microbatch.0 == 0;
        let pass = StagePass {
            local_layers: self.local_layers,
            parts,
            rows,
            batch: Some(self.batch).filter(|_| !matches!(self.goal, Goal::Predict(_))),
            settings: PassSettings { checks_coupling, ..self.settings },
            labels: if is_scored { Some(&labels) } else { None },
        };
        let still_held = match state.held.remove(&key) {
            None if action.kind == ActionKind::Forward => self.forward(action, &pass, input, state)?,
            None => unreachable!("a verified plan runs a forward pass before its backward pass"),
            Some(Pending::Activations(kept)) => {
                let split = action.kind == ActionKind::InputGrad;
                let gradients = output_gradients.map_or(Ok(input.unwrap_or_default().tensors), |of| of(rows))?;
                let (reply, waiting) = pass.backward(kept, gradients, split)?;
                if let Some(previous) = action.stage.0.checked_sub(1) {
                    state
                        .ready
                        .insert(InputId { stage: StageId(previous), ..InputId::of(action) }, Message::new(reply));
                }
                split.then_some(Pending::WeightGradients(waiting))
            }
            Some(Pending::WeightGradients(waiting)) => {
                waiting.into_iter().try_for_each(Deferred::run).map(|()| None)?
            }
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
    ) -> candle_core::Result<Option<Pending>> {
        let input = match input {
            Some(message) => message.into(),
            None => Boundary::constant(&pass.rows.inputs(self.batch)?),
        };
        let recomputed = if let Goal::Train { recomputed, .. } = self.goal { Some(recomputed) } else { None };
        let (kept, output) = pass.forward(input, recomputed, &mut state.outputs.scores)?;
        if !self.is_last(action.stage) {
            state.ready.insert(InputId { stage: StageId(action.stage.0 + 1), ..InputId::of(action) }, output.into());
        } else if let Goal::Predict(select) = self.goal {
            state.outputs.predictions.push(select(output.tensors.into())?);
        }
        Ok(recomputed.map(|_| Pending::Activations(kept)))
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
