//! A kernel, decoded and ready to run.

use std::ops::Range;

use super::Result;
use super::block::Block;
use super::syntax::Name;
use super::warp::{Mask, Predicate, Register, Warp};

/// Where a module's own global and constant variables are.
pub const VARIABLES_ADDRESS: u64 = 1 << 40;

#[derive(Default)]
pub struct Kernel {
    pub name: String,
    /// Where each parameter lies among the bytes of the arguments.
    pub parameters: Vec<Range<usize>>,
    pub most_threads: Option<usize>,
    pub required_threads: Option<[usize; 3]>,
    /// The static shared memory that it would take on a GPU.
    pub shared_bytes: usize,
    /// Here a gap follows each static shared variable, so that an overflow does not land in the next.
    pub(super) shared_gaps: Vec<Range<usize>>,
    pub(super) dynamic_shared_start: usize,
    pub(super) local_bytes: usize,
    /// The fewest bytes that any instruction takes from shared memory at once, if any uses it.
    pub(super) narrowest_shared_access: Option<usize>,
    pub(super) variables: Vec<u8>,
    pub(super) registers: usize,
    pub(super) predicates: usize,
    /// Literals and addresses are read from registers too, which hold them from the start.
    pub(super) constants: Vec<(Register, u64)>,
    pub(super) specials: Vec<(Register, Special)>,
    pub(super) steps: Vec<Step>,
    /// The step that each label marks.
    pub(super) labels: Vec<usize>,
}

/// A register that tells a thread where it is. The number is the axis.
#[derive(Clone, Copy)]
pub(super) enum Special {
    Thread(usize),
    BlockSize(usize),
    Block(usize),
    GridSize(usize),
    Lane,
}

impl Special {
    pub fn parse(name: &str) -> Option<Self> {
        let Some((name, axis)) = name.split_once('.') else { return (name == "%laneid").then_some(Self::Lane) };
        let axis = ["x", "y", "z"].iter().position(|&known| known == axis)?;
        match name {
            "%tid" => Some(Self::Thread(axis)),
            "%ntid" => Some(Self::BlockSize(axis)),
            "%ctaid" => Some(Self::Block(axis)),
            "%nctaid" => Some(Self::GridSize(axis)),
            _ => None,
        }
    }
}

pub(super) struct Step {
    pub guard: Predicate,
    pub effect: Effect,
    pub opcode: Name,
    pub line: usize,
}

/// Carries out an instruction for the lanes in the mask.
pub(super) type Operation = Box<dyn Fn(&mut Warp, &mut Block, Mask) -> Result + Send + Sync>;

pub(super) enum Effect {
    /// Each lane does it alone.
    Lanes(Operation),
    /// The lanes that the register names do it together, once all of them have reached it.
    Warp(Operation, Register),
    Barrier,
    /// To the label with this number.
    Branch(usize),
    Exit,
}
