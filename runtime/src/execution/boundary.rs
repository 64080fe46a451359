//! What passes from one run of layers to the next.

use candle_core::Tensor;
use girandole_comm::Message;

use crate::autograd::wants_gradient;

/// Tensors that have left their graph.
#[derive(Clone, Default)]
pub(crate) struct Boundary {
    pub tensors: Vec<Tensor>,
    /// For each, whether the layers that made it want its gradient back.
    pub wants_gradient: Vec<bool>,
}

/// What comes back: one entry for each tensor, with `None` where no gradient arrived.
pub(crate) type BoundaryGradients = Vec<Option<Tensor>>;

impl Boundary {
    /// Of a pass's output.
    pub fn of_graph(tensors: &[Tensor]) -> Self {
        Self { wants_gradient: tensors.iter().map(wants_gradient).collect(), ..Self::constant(tensors) }
    }

    /// Of tensors that want no gradient.
    pub fn constant(tensors: &[Tensor]) -> Self {
        Self { tensors: tensors.iter().map(Tensor::detach).collect(), wants_gradient: vec![false; tensors.len()] }
    }
}

impl From<Boundary> for Message {
    fn from(Boundary { tensors, wants_gradient }: Boundary) -> Self {
        let note: Vec<_> = wants_gradient.into_iter().map(u8::from).collect();
        Self::new(tensors.into_iter().map(Some).collect()).with_note(note)
    }
}

impl From<Message> for Boundary {
    fn from(message: Message) -> Self {
        let wants_gradient = message.note.iter().map(|&byte| byte == 1).collect();
        Self { tensors: message.tensors.into_iter().flatten().collect(), wants_gradient }
    }
}
