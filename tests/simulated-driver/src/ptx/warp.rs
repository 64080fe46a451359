//! A warp's registers, and the loop that runs its lanes as they branch apart and meet again.

use std::collections::VecDeque;

use super::Result;
use super::block::Block;
use super::kernel::{Effect, Kernel, Step};
use crate::floats::{POISON, poison};

pub const LANES: usize = 32;

/// A bit for each lane.
pub type Mask = u32;
/// A register's value in each lane. The bits above the register's own width are arbitrary.
pub type Lanes = [u64; LANES];
/// An index into [`Warp::registers`].
pub type Register = usize;

#[derive(Clone, Copy)]
pub struct Predicate {
    index: usize,
    negated: bool,
}

impl Predicate {
    pub const TRUE: Self = Self::new(0);

    pub const fn new(index: usize) -> Self {
        Self { index, negated: false }
    }
}

impl std::ops::Not for Predicate {
    type Output = Self;

    fn not(self) -> Self {
        Self { negated: !self.negated, ..self }
    }
}

pub fn lanes(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// `f` of each lane in the mask, and zero for the others.
#[inline(always)]
pub fn each_lane(mask: Mask, mut f: impl FnMut(usize) -> u64) -> Lanes {
    if mask == Mask::MAX {
        return std::array::from_fn(f);
    }
    let mut values = [0; LANES];
    lanes(mask).for_each(|lane| values[lane] = f(lane));
    values
}

/// Whether all lanes hold the same. Sizes and strides do, and are much of what kernels load and compare.
#[inline]
pub fn is_uniform(values: &Lanes) -> bool {
    values.iter().fold(0, |differences, value| differences | (value ^ values[0])) == 0
}

/// A `cp.async` that has started. Its bytes reach shared memory only when its thread waits for it.
pub struct AsyncCopy {
    pub to: u64,
    pub bytes: [u8; 16],
    pub size: usize,
}

/// One thread's unfinished copies.
#[derive(Default)]
pub struct AsyncCopies {
    pub uncommitted: Vec<AsyncCopy>,
    /// The oldest is first.
    pub groups: VecDeque<Vec<AsyncCopy>>,
}

/// Lanes that are at the same step.
#[derive(Clone, Copy)]
struct Path {
    step: usize,
    lanes: Mask,
    /// Whether it waits there for other lanes.
    is_waiting: bool,
}

pub struct Warp {
    pub registers: Vec<Lanes>,
    predicates: Vec<Mask>,
    pub carry: Mask,
    /// Each lane's local memory, one after another.
    pub local: Vec<u8>,
    /// For each lane, or empty until the first copy.
    copies: Vec<AsyncCopies>,
    /// The number of lane 0 among the block's threads.
    pub first_thread: usize,
    /// How many times the whole warp has passed a `bar.warp.sync`.
    pub syncs: u32,
    /// The lanes that have not exited.
    pub live: Mask,
    paths: Vec<Path>,
}

#[derive(PartialEq)]
pub enum Stop {
    Barrier,
    Exited,
}

impl Warp {
    pub fn new(kernel: &Kernel) -> Self {
        let mut registers = vec![[POISON; LANES]; kernel.registers];
        kernel.constants.iter().for_each(|&(register, value)| registers[register] = [value; LANES]);
        let (predicates, local, copies) = (vec![Mask::MAX; kernel.predicates], Vec::new(), Vec::new());
        Self { registers, predicates, carry: 0, local, copies, first_thread: 0, syncs: 0, live: 0, paths: Vec::new() }
    }

    /// Makes this the warp of `threads` threads from `first_thread` on, at the kernel's first step.
    pub fn restart(&mut self, kernel: &Kernel, first_thread: usize, threads: usize) {
        (self.first_thread, self.syncs, self.live) = (first_thread, 0, Mask::MAX >> (LANES - threads));
        self.local = poison(LANES * kernel.local_bytes.next_multiple_of(2));
        self.paths.push(Path { step: 0, lanes: self.live, is_waiting: false });
    }

    #[inline(always)]
    pub fn set(&mut self, register: Register, values: &Lanes, mask: Mask) {
        let register = &mut self.registers[register];
        if mask == Mask::MAX {
            *register = *values;
        } else {
            lanes(mask).for_each(|lane| register[lane] = values[lane]);
        }
    }

    /// The lanes in which a predicate holds.
    #[inline]
    pub fn holds(&self, predicate: Predicate) -> Mask {
        if predicate.negated { !self.predicates[predicate.index] } else { self.predicates[predicate.index] }
    }

    #[inline]
    pub fn set_predicate(&mut self, predicate: Predicate, holds: Mask, mask: Mask) {
        let old = &mut self.predicates[predicate.index];
        *old = *old & !mask | holds & mask;
    }

    pub fn copies_of(&mut self, lane: usize) -> &mut AsyncCopies {
        self.copies.resize_with(LANES, AsyncCopies::default);
        &mut self.copies[lane]
    }

    /// Runs until the warp reaches a barrier or ends. The lanes that are furthest behind go first, so that they catch
    /// up with the others where their branches join.
    pub fn run(&mut self, kernel: &Kernel, block: &mut Block) -> Result<Stop> {
        while !self.paths.is_empty() {
            let Some(index) = self.paths.iter().position(|path| !path.is_waiting) else {
                let error = "the lanes wait for others that never come, since they took another branch";
                return Err(self.locate(&kernel.steps[self.paths[0].step], error));
            };
            let path = self.paths.remove(index);
            let next_path = self.paths.get(index).map_or(usize::MAX, |next| next.step);
            if self.follow(kernel, block, path, next_path)? == Some(Stop::Barrier) {
                return Ok(Stop::Barrier);
            }
        }
        Ok(Stop::Exited)
    }

    /// Runs one path until it reaches the step `next_path`, splits or must wait, and then puts its lanes back.
    fn follow(&mut self, kernel: &Kernel, block: &mut Block, path: Path, next_path: usize) -> Result<Option<Stop>> {
        let Path { step: mut at, lanes, .. } = path;
        while at < next_path {
            let step = &kernel.steps[at];
            let mask = lanes & self.holds(step.guard);
            let awaited = match step.effect {
                _ if mask == 0 => 0,
                Effect::Warp(_, members) => self.registers[members][mask.trailing_zeros() as usize] as Mask,
                Effect::Barrier => Mask::MAX,
                _ => 0,
            };
            if awaited != 0 && awaited >> mask.trailing_zeros() & 1 == 0 {
                return Err(self.locate(step, "a lane is missing from its own member mask"));
            }
            if awaited & self.live & !mask != 0 {
                self.join(Path { step: at, lanes, is_waiting: true });
                return Ok(None);
            }
            at += 1;
            match &step.effect {
                _ if mask == 0 => {}
                Effect::Lanes(operation) | Effect::Warp(operation, _) => {
                    operation(self, block, mask).map_err(|error| self.locate(step, &error))?;
                }
                Effect::Barrier => {
                    self.resume_at(at, lanes);
                    return Ok(Some(Stop::Barrier));
                }
                Effect::Branch(label) if mask == lanes && self.paths.is_empty() => at = kernel.labels[*label],
                Effect::Branch(label) => {
                    self.resume_at(kernel.labels[*label], mask);
                    self.resume_at(at, lanes & !mask);
                    return Ok(None);
                }
                Effect::Exit => {
                    self.exit(mask).map_err(|error| self.locate(step, &error))?;
                    self.resume_at(at, lanes & !mask);
                    return Ok(None);
                }
            }
        }
        self.resume_at(at, lanes);
        Ok(None)
    }

    fn resume_at(&mut self, step: usize, lanes: Mask) {
        if lanes != 0 {
            self.join(Path { step, lanes, is_waiting: false });
        }
    }

    /// Keeps the paths in the order of their steps, with one for each step.
    fn join(&mut self, path: Path) {
        match self.paths.binary_search_by_key(&path.step, |other| other.step) {
            Ok(index) => {
                self.paths[index] = Path { lanes: self.paths[index].lanes | path.lanes, is_waiting: false, ..path }
            }
            Err(index) => self.paths.insert(index, path),
        }
    }

    fn exit(&mut self, mask: Mask) -> Result {
        for (lane, copies) in self.copies.iter_mut().enumerate().filter(|(lane, _)| mask >> lane & 1 == 1) {
            if !copies.uncommitted.is_empty() || copies.groups.iter().any(|group| !group.is_empty()) {
                return Err(format!("lane {lane} ends with a cp.async that nobody waited for"));
            }
            copies.groups.clear();
        }
        self.live &= !mask;
        // Nobody waits for lanes that have exited.
        self.paths.iter_mut().for_each(|path| path.is_waiting = false);
        Ok(())
    }

    fn locate(&self, step: &Step, error: &str) -> String {
        format!("warp {}, `{}` on line {}: {error}", self.first_thread / LANES, step.opcode, step.line)
    }
}
