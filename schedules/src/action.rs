//! The basic types: ranks, stages, microbatches, and the actions and transfers on them.

use std::fmt;

macro_rules! index {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub usize);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

index! {
    /// A worker of one pipeline.
    Rank
}
index! {
    /// A run of consecutive layers, numbered in the model's order.
    StageId
}
index! {
    /// A part of a batch, numbered within its step.
    Microbatch
}

/// What an [`Action`] computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ActionKind {
    /// `F`: the stage's output.
    Forward,
    /// `B`: the gradients of the stage's input and of its weights.
    Backward,
    /// `I`: the gradient of the stage's input, which the stage before waits for.
    InputGrad,
    /// `W`: the gradients of the stage's weights, which no other action waits for.
    WeightGrad,
}

impl ActionKind {
    pub(crate) const ALL: [Self; 4] = [Self::Forward, Self::Backward, Self::InputGrad, Self::WeightGrad];

    pub(crate) fn letter(self) -> char {
        ['F', 'B', 'I', 'W'][self as usize]
    }

    /// 0 for a forward, 1 for an input gradient and 2 for a weight gradient. A whole backward is 1 too, since a stage
    /// runs either that or an input gradient for a microbatch.
    pub(crate) fn phase(self) -> usize {
        [0, 1, 1, 2][self as usize]
    }

    pub(crate) fn describe(self) -> &'static str {
        ["forward", "backward", "input gradient", "weight gradient"][self as usize]
    }
}

/// One piece of compute. It prints as its CSV cell: `1F3` is the forward of microbatch 3 on stage 1.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Action {
    /// What is computed.
    pub kind: ActionKind,
    /// On which layers.
    pub stage: StageId,
    /// For which rows.
    pub microbatch: Microbatch,
}

impl Action {
    /// The action of this kind on one stage and one microbatch.
    pub fn new(kind: ActionKind, stage: StageId, microbatch: Microbatch) -> Self {
        Self { kind, stage, microbatch }
    }

    pub(crate) fn with_kind(self, kind: ActionKind) -> Self {
        Self { kind, ..self }
    }

    /// The one action whose result this one needs, in a model of `stages` stages whose backwards are split. Whatever
    /// else it needs is done before that action.
    pub(crate) fn input(self, stages: usize) -> Option<Self> {
        let (kind, stage) = match self.kind {
            ActionKind::Forward => (ActionKind::Forward, self.stage.0.checked_sub(1)?),
            ActionKind::WeightGrad => (ActionKind::InputGrad, self.stage.0),
            _ if self.stage.0 + 1 == stages => (ActionKind::Forward, self.stage.0),
            _ => (ActionKind::InputGrad, self.stage.0 + 1),
        };
        Some(Self::new(kind, StageId(stage), self.microbatch))
    }

    /// The other stage that needs this action's result.
    pub(crate) fn consumer_stage(self, stages: usize) -> Option<StageId> {
        match self.kind {
            ActionKind::Forward => Some(self.stage.0 + 1).filter(|&next| next < stages),
            ActionKind::Backward | ActionKind::InputGrad => self.stage.0.checked_sub(1),
            ActionKind::WeightGrad => None,
        }
        .map(StageId)
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{}", self.stage, self.kind.letter(), self.microbatch)
    }
}

impl fmt::Debug for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// An activation or a gradient on its way between two ranks. Stages on one rank need none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Transfer {
    /// The sender.
    pub from: Rank,
    /// The receiver.
    pub to: Rank,
    /// The action whose result is sent.
    pub producer: Action,
    /// The action that needs it.
    pub consumer: Action,
}

/// One entry of a rank's part of a [`Plan`](crate::Plan).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Step {
    /// Run an action, once its input has arrived.
    Compute(Action),
    /// Issue a send.
    Send(Transfer),
    /// Post a receive.
    Recv(Transfer),
    /// Start the sum of gradients that has this place in [`Layout::set_reductions`](crate::Layout::set_reductions).
    Reduce(usize),
    /// Move something between the device and the host.
    Copy(crate::HostCopy),
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Compute(action) => write!(f, "compute {action}"),
            Self::Send(transfer) => write!(f, "send {} to rank {}", transfer.producer, transfer.to),
            Self::Recv(transfer) => write!(f, "receive {} from rank {}", transfer.producer, transfer.from),
            Self::Reduce(index) => write!(f, "start reduction {index}"),
            Self::Copy(copy) => copy.fmt(f),
        }
    }
}
