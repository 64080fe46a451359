//! A mixture of experts, as the second residual branch of a block.
//!
//! ```text
//! norm -> router -> slots -> first map -> activation -> times the slot's weight -> second map -> sum for each token
//! ```
//!
//! The weights go in before the second map, so that its output, which is the largest, need not be kept for their gradient.

mod balance;
mod grouped;

use candle_core::{Result, Tensor};
use girandole_kernels::{Activation, Buffer, Gate, Routed, Router, Routing, Rows, Tally};
use girandole_runtime::operation::{
    Backward, Call, Fork, Hidden, HiddenGradient, Kept, Operation, OperationCost, Origin, Sizes, Vectors,
};
use girandole_runtime::{Deferred, Saved, Slicing};
use girandole_schedules::Cost;

pub use self::balance::BALANCE_LOSS;
pub(crate) use self::balance::{Balance, Tallying};
pub(crate) use self::grouped::{GroupedLinear, GroupedLowRank};
use super::{Adapted, Norm, Sequence};

/// The name of a metric: the tokens of a layer's busiest expert in a microbatch, over those of its mean one.
pub const BUSIEST_EXPERT: &str = "busiest_expert";

pub(crate) struct Mixture {
    pub norm: Norm,
    /// The map to the router's logits.
    pub logits: Adapted,
    pub router: Router,
    /// Before the activation, and after it.
    pub maps: [GroupedLinear; 2],
    pub activation: Activation,
    pub shared: Option<SharedExpert>,
}

/// One that takes every token, times the sigmoid of a gate.
pub(crate) struct SharedExpert {
    pub expert: Sequence,
    pub gate: Adapted,
}

/// From the output's gradient and that of the tally, if any, to the input's.
type MixtureBackward = Box<dyn FnOnce(Buffer, Option<Buffer>, &Deferred) -> Result<HiddenGradient> + Send>;

/// The norm's output, which is saved only if a weight gradient needs it.
struct Input {
    values: Buffer,
    saved: Option<Saved>,
}

impl Input {
    fn through(&self, operation: &dyn Operation, call: &Call) -> Result<(Buffer, Backward)> {
        let origin = self.saved.clone().map_or(Origin::Unsaved, Origin::Saved);
        let (output, backward) = operation.forward(Hidden::new(self.values.clone(), origin), call)?;
        Ok((output.into_values(call)?, backward))
    }
}

impl SharedExpert {
    fn forward(&self, input: &Input, call: &Call) -> Result<(Buffer, Backward)> {
        let ((values, of_values), (gates, of_gates)) =
            (input.through(&self.expert, call)?, input.through(&self.gate, call)?);
        let (kernels, output) = (call.kernels, call.kernels.gate(values.clone(), &gates, Gate::Sigmoid)?);
        let saved = [values, gates].map(|own| call.context.save(own));
        let backward: Backward = Box::new(move |gradient, deferred| {
            let [values, gates] = saved.map(Saved::into_buffer);
            let [values, gates, _] = kernels.gate_backward(values, gates, gradient.values, Gate::Sigmoid)?;
            Ok(kernels
                .add(of_values(values.into(), deferred)?.values, &of_gates(gates.into(), deferred)?.values)?
                .into())
        });
        Ok((output, backward))
    }
}

/// From the output's gradient to those of the input and of the slots' weights.
type ExpertsBackward = Box<dyn FnOnce(&Buffer, &Deferred) -> Result<[Buffer; 2]> + Send>;

/// Frees what `job` holds.
fn run(job: impl FnOnce() -> Result<()>) -> Result<()> {
    job()
}

impl Mixture {
    fn operations(&self) -> impl Iterator<Item = &dyn Operation> {
        let shared = self.shared.iter().flat_map(|shared| [&shared.expert as &dyn Operation, &shared.gate]);
        shared.chain([&self.logits as &dyn Operation])
    }

    fn needs_input(&self) -> bool {
        self.maps[0].is_trainable() || self.operations().any(Operation::is_trainable)
    }

    fn run_experts(&self, input: &Input, routing: &Routing, call: &Call) -> Result<(Buffer, ExpertsBackward)> {
        let (kernels, activation, routing) = (call.kernels, self.activation, routing.clone());
        let (mut first, mut second) = (self.maps[0].bind(&routing, call)?, self.maps[1].bind(&routing, call)?);
        let ones = |_| Buffer::of(&Tensor::ones((routing.count(), 1), input.values.dtype(), &input.values.device())?);
        let ones = self.maps[0].bias.as_ref().map(ones).transpose()?;
        let before = call.context.save(first.forward(Routed::ByToken(&input.values), ones.as_ref(), call)?);
        let weighed = kernels.gate(kernels.activate(before.buffer(), activation)?, &routing.weights, Gate::Plain)?;
        let of_slots = second.forward(Routed::BySlot(&weighed), Some(&routing.weights), call)?;
        drop(weighed);
        let (output, input) = (kernels.collect(&of_slots, &routing)?, input.saved.clone());

        let backward = move |gradient: &Buffer, deferred: &Deferred| {
            let of_weighed = second.backward(Routed::ByToken(gradient), Some(&routing.weights), deferred)?;
            let after = kernels.activate(before.buffer(), activation)?;
            let [of_after, of_weights, weighed] =
                kernels.gate_backward(after, routing.weights.clone(), of_weighed, Gate::Plain)?;
            let of_weights = second.add_factor_gradient(of_weights, Routed::ByToken(gradient))?;
            let (is_trained, held) = (second.is_trained(), [weighed, gradient.clone()].map(|own| deferred.save(own)));
            let job = move || {
                second.add_weight_gradients(Routed::BySlot(held[0].buffer()), Routed::ByToken(held[1].buffer()))
            };
            if is_trained { deferred.push(job) } else { run(job) }?;

            let of_before = deferred.save(kernels.activate_backward(before.into_buffer(), of_after, activation)?.0);
            let of_slots = first.backward(Routed::BySlot(of_before.buffer()), ones.as_ref(), deferred)?;
            if let Some(input) = input {
                let is_trained = first.is_trained();
                let job = move || {
                    first.add_weight_gradients(Routed::ByToken(input.buffer()), Routed::BySlot(of_before.buffer()))
                };
                if is_trained { deferred.push(job) } else { run(job) }?;
            }
            Ok([kernels.collect(&of_slots, &routing)?, of_weights])
        };
        Ok((output, Box::new(backward)))
    }

    /// Also gives the tally of each of `rows`.
    fn mix(&self, input: Hidden, rows: Rows, call: &Call) -> Result<(Hidden, Buffer, MixtureBackward)> {
        let (kernels, context, (normalised, skipped, join)) =
            (call.kernels, call.context, self.norm.fork(input, call)?);
        let values = normalised.into_values(call)?;
        let input = Input { saved: self.needs_input().then(|| context.save(values.clone())), values };
        let (logits, of_logits) = input.through(&self.logits, call)?;
        let (routing, Tally { rows: tally, busiest }) = kernels.route(&logits, &self.router, &rows)?;
        if context.batch().is_some() {
            let mean = routing.count() as f64 / self.router.experts as f64;
            context.add_metric(BUSIEST_EXPERT, &busiest.into_tensor(())?, mean)?;
        }
        let (mut output, of_experts) = self.run_experts(&input, &routing, call)?;
        let mut of_shared = None;
        if let Some(shared) = &self.shared {
            let (term, backward) = shared.forward(&input, call)?;
            (output, of_shared) = (kernels.add(output, &term)?, Some(backward));
        }

        let (shares, like_tally) = (context.save(routing.shares.clone()), tally.clone());
        let backward = move |gradient: Buffer, of_tally: Option<Buffer>, deferred: &Deferred| {
            let [mut found, of_weights] = of_experts(&gradient, deferred)?;
            if let Some(backward) = of_shared {
                found = kernels.add(found, &backward(gradient.clone().into(), deferred)?.values)?;
            }
            let of_tally = of_tally.map_or_else(|| like_tally.zeros_like(), Ok)?;
            let slopes = kernels.route_backward(&routing, &of_weights, &of_tally, &rows)?;
            drop((routing, shares));
            join(kernels.add(found, &of_logits(slopes.into(), deferred)?.values)?.into(), &gradient, deferred)
        };
        Ok((Hidden::sum(output, skipped), tally, Box::new(backward)))
    }
}

impl Operation for Mixture {
    fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)> {
        let (output, _, backward) = self.mix(input, call.rows.clone(), call)?;
        Ok((output, Box::new(|gradient, deferred| backward(gradient.values, None, deferred))))
    }

    fn cost(&self, input: Vectors, sizes: &Sizes) -> OperationCost {
        let ([first, second], Router { experts, chosen, .. }) = (&self.maps, self.router);
        let (norm, hidden) = (self.norm.cost(input, sizes), sizes.vectors(first.inputs));
        let [before, after, outputs] =
            [first.outputs, second.inputs, second.outputs].map(|width| sizes.vectors(chosen * width));
        let beside: Vec<_> =
            self.operations().map(|own| own.cost(Vectors { kept: Kept::Saved, ..input }, sizes)).collect();
        let total = |part: fn(&OperationCost) -> f64| beside.iter().map(part).sum::<f64>();

        let (is_trained, is_adapted) = (sizes.is_trained(&first.weight), first.adapter.is_some());
        let input = if is_trained || is_adapted || beside.iter().any(|own| own.needs_input) { hidden } else { 0.0 };
        let lists = sizes.microbatch.tokens * 4.0 * (2 * experts + 4 * chosen) as f64;
        let of_shared = total(|own| own.saved) + self.shared.as_ref().map_or(0.0, |_| hidden);
        let of_experts = before + sizes.vectors(chosen * (first.rank() + second.rank()));
        let put_off = if is_trained { after } else { 0.0 };
        let share = chosen as f64 / experts as f64;
        let times = beside.iter().map(|own| own.time).chain(self.maps.iter().map(|map| map.time(share, sizes)));
        // The composed kernels gather their inputs, and keep their parts.
        let temporaries =
            sizes.target.backend.temporaries(3.0, sizes.microbatch.tokens * (chosen * first.inputs) as f64);
        OperationCost {
            saved: norm.saved + input + lists + of_experts + of_shared,
            forward_workspace: hidden - input + outputs + after.max(hidden) - of_shared + temporaries,
            backward_workspace: (2.0 * after).max(outputs + hidden) + temporaries,
            split_workspace: Some((2.0 * after).max(put_off + outputs + hidden) + temporaries),
            holds_gradient: is_trained,
            // All maps that read the input hold the same one.
            saved_for_weights: f64::from(is_trained) * ((2.0 - beside.len() as f64) * hidden + before + after)
                + total(|own| own.saved_for_weights),
            scratch: beside.iter().map(|own| own.scratch).fold(0.0, f64::max),
            time: Cost::sum(&times.collect::<Vec<_>>()),
            ..OperationCost::of(Vectors::unsaved(first.inputs))
        }
    }

    fn is_trainable(&self) -> bool {
        self.norm.is_trainable() || self.needs_input() || self.maps[1].is_trainable()
    }

    fn slicing(&self) -> Slicing {
        Slicing::PerToken
    }
}
