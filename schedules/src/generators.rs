//! The built-in schedules. Each writes one rank's row.
//!
//! The pictures show the order on 2 ranks. A rank's second chunk is in lower case.

use std::collections::VecDeque;

use crate::ActionKind::{Backward as B, Forward as F, InputGrad as I, WeightGrad as W};
use crate::microbatches::even_parts;
use crate::{Action, ActionKind, Microbatch, Placement, Rank, Result, Schedule, Slices, StageId};

pub(crate) type Generator = fn(&mut RowBuilder);

/// With slices, the pattern is made for more microbatches, and each backward takes the turn of one that many later. By
/// then its row's last slice has gone forward, so no action waits for more than it does in the pattern. For 1F1B this
/// gives the Seq1F1B of Sun et al. (2024).
pub(crate) fn generate(
    generator: Generator,
    placement: &Placement,
    (microbatches, slices): (usize, &Slices),
) -> Result<Schedule> {
    let lag = slices.longest() - 1;
    let mut rows = rows(generator, placement, microbatches + lag);
    for row in &mut rows {
        row.retain(
            |action| if action.kind == F { action.microbatch.0 < microbatches } else { action.microbatch.0 >= lag },
        );
        for action in row.iter_mut().filter(|action| action.kind != F) {
            action.microbatch = slices.reversed(Microbatch(action.microbatch.0 - lag));
        }
    }
    Schedule::for_placement(placement, (microbatches, slices), rows, true)
}

/// Forwards only. Microbatches enter one after another, with enough time between two stages for a hop. If it
/// `is_breadth_first`, all go through a chunk before any goes through the next.
pub(crate) fn forward_only(
    placement: &Placement,
    (microbatches, slices): (usize, &Slices),
    is_breadth_first: bool,
) -> Result<Schedule> {
    let mut rows =
        rows(|row| (0..row.chunks()).for_each(|c| row.repeat(row.microbatches, &[(F, c)])), placement, microbatches);
    let pace = placement.chunks();
    for row in rows.iter_mut().filter(|_| !is_breadth_first) {
        row.sort_by_key(|action| action.microbatch.0 * pace + action.stage.0 * 2);
    }
    Schedule::for_placement(placement, (microbatches, slices), rows, false)
}

fn rows(generator: Generator, placement: &Placement, microbatches: usize) -> Vec<Vec<Action>> {
    let row_of = |rank: Rank| {
        let stages = placement.chunks_of(rank).to_vec();
        let mut row = RowBuilder {
            ranks_before: rank.0,
            ranks_after: placement.ranks() - 1 - rank.0,
            microbatches,
            next: vec![[0; 2]; stages.len()],
            stages,
            deferred: VecDeque::new(),
            actions: Vec::new(),
        };
        generator(&mut row);
        row.actions.retain(|action| action.microbatch.0 < microbatches);
        row.actions
    };
    placement.each_rank().map(row_of).collect()
}

/// Builds one rank's row of actions. Each chunk takes its microbatches in order. A generator may run past the
/// last microbatch to fill its pattern: those actions are dropped, which cannot make a schedule deadlock.
pub(crate) struct RowBuilder {
    ranks_before: usize,
    ranks_after: usize,
    microbatches: usize,
    stages: Vec<StageId>,
    /// For each chunk, the microbatches of its next forward and its next backward.
    next: Vec<[usize; 2]>,
    /// The weight gradients that are put off and not in the row yet, oldest first.
    deferred: VecDeque<Action>,
    actions: Vec<Action>,
}

impl RowBuilder {
    fn ranks(&self) -> usize {
        self.ranks_before + 1 + self.ranks_after
    }

    fn chunks(&self) -> usize {
        self.stages.len()
    }

    /// Appends a chunk's next action of a kind.
    fn push(&mut self, kind: ActionKind, chunk: usize) {
        let stage = self.stages[chunk];
        if kind == W {
            let oldest = self.deferred.iter().position(|action| action.stage == stage);
            self.actions.extend(oldest.and_then(|index| self.deferred.remove(index)));
            return;
        }
        let next = &mut self.next[chunk][usize::from(kind != F)];
        let action = Action::new(kind, stage, Microbatch(*next));
        *next += 1;
        self.actions.push(action);
        if kind == I {
            self.deferred.push_back(action.with_kind(W));
        }
    }

    fn repeat(&mut self, times: usize, pattern: &[(ActionKind, usize)]) {
        for &(kind, chunk) in pattern.iter().cycle().take(times * pattern.len()) {
            self.push(kind, chunk);
        }
    }

    /// Appends the oldest deferred weight gradients, until only `left` remain.
    fn flush_deferred(&mut self, left: usize) {
        let due = self.deferred.len().saturating_sub(left);
        self.actions.extend(self.deferred.drain(..due));
    }
}

/// GPipe, and with several chunks the breadth-first schedule of Lamy-Poirier (2023).
///
/// ```text
/// rank 0  F0 F1 f0 f1 .  .  b0 b1 B0 B1
/// rank 1  .  F0 F1 f0 f1 b0 b1 B0 B1
/// ```
pub(crate) fn breadth_first(row: &mut RowBuilder) {
    for chunk in 0..row.chunks() {
        row.repeat(row.microbatches, &[(F, chunk)]);
    }
    for chunk in (0..row.chunks()).rev() {
        row.repeat(row.microbatches, &[(B, chunk)]);
    }
}

/// ```text
/// rank 0  F0 F1 .  B0 F2 B1 .  B2
/// rank 1  .  F0 B0 F1 B1 F2 B2
/// ```
pub(crate) fn one_f_one_b(row: &mut RowBuilder) {
    alternate(row, row.ranks_after, B, 0);
}

/// The interleaved 1F1B of Narayanan et al. (2021).
///
/// ```text
/// rank 0  F0 F1 f0 f1 F2 b0 F3 b1 f2 B0 f3 B1 b2 b3 B2 B3
/// rank 1  .  F0 F1 f0 b0 f1 b1 F2 B0 F3 B1 f2 b2 f3 b3 B2 B3
/// ```
pub(crate) fn interleaved(row: &mut RowBuilder) {
    alternate(row, 2 * row.ranks_after, B, 0);
}

/// ZB-H1 of Qi et al. (2024), and with several chunks its interleaved form. Later ranks put off weight gradients
/// until they hold as much as the first.
///
/// ```text
/// rank 0  F0 F1 .  I0 W0 F2 I1 W1 I2 W2
/// rank 1  .  F0 I0 F1 I1 W0 F2 I2 W1 W2
/// ```
pub(crate) fn zb_h1(row: &mut RowBuilder) {
    alternate(row, row.ranks_after, I, row.ranks_before);
}

/// ZB-H2 of Qi et al. (2024): more forwards fill the wait for the first gradient, in twice the memory of ZB-H1.
///
/// ```text
/// rank 0  F0 F1 F2 I0 W0 F3 I1 W1 I2 W2 I3 W3
/// rank 1  .  F0 I0 F1 I1 F2 I2 W0 F3 I3 W1 W2 W3
/// ```
pub(crate) fn zb_h2(row: &mut RowBuilder) {
    alternate(row, 2 * row.ranks_after, I, 2 * row.ranks_before);
}

/// The 1F1B family: forwards and backwards take turns, with the forwards `lead` ahead of what the last rank needs
/// and the weight gradients `lag` behind.
fn alternate(row: &mut RowBuilder, lead: usize, backward: ActionKind, lag: usize) {
    // A chunk runs a round of microbatches before the next chunk does. A round is long enough for its first
    // microbatch to have gone through all ranks by then.
    let chunks = row.chunks();
    let rounds: Vec<usize> = even_parts(row.microbatches, (row.microbatches / row.ranks()).max(1)).collect();
    let chunk_order: Vec<usize> =
        rounds.iter().flat_map(|&size| (0..chunks * size).map(move |turn| turn / size)).collect();

    let mut forwards = chunk_order.iter();
    for &chunk in forwards.by_ref().take((chunks - 1) * rounds[0] + lead) {
        row.push(F, chunk);
    }
    for &chunk in &chunk_order {
        if let Some(&chunk) = forwards.next() {
            row.push(F, chunk);
        }
        row.push(backward, chunks - 1 - chunk);
        row.flush_deferred(lag);
    }
    row.flush_deferred(0);
}

/// ZB-V of Qi et al. (2024), on the V placement.
///
/// ```text
/// rank 0  F0 F1 F2 f0 i0 w0 f1 i1 w1 I0 W0 f2 i2 w2 I1 W1 I2 W2
/// rank 1  .  F0 f0 F1 f1 i0 w0 F2 I0 W0 f2 i1 w1 I1 i2 I2 W1 w2 W2
/// ```
pub(crate) fn zbv(row: &mut RowBuilder) {
    let RowBuilder { ranks_before, ranks_after, .. } = *row;
    let steady = row.microbatches.max(2 * row.ranks() - 1) - row.ranks();

    row.repeat(2 * ranks_after + 1, &[(F, 0)]);
    row.repeat(ranks_before, &[(F, 1), (F, 0)]);
    row.repeat(ranks_after + 1, &[(F, 1), (I, 1), (W, 1)]);
    row.repeat(steady, &[(F, 0), (I, 0), (W, 0), (F, 1), (I, 1), (W, 1)]);
    row.repeat(ranks_before, &[(I, 0), (I, 1)]);
    row.repeat(ranks_after + 1, &[(I, 0), (W, 0)]);
    row.flush_deferred(0);
}

/// DeepSeek's DualPipeV, on the V placement. Its overlapped pairs run one after the other.
///
/// ```text
/// rank 0  F0 F1 F2 f0 i0 w0 f1 F3 b1 f2 B0 b2 f3 B1 b3 I2 W2 I3 W3
/// rank 1  .  F0 f0 F1 f1 F2 b0 f2 B0 F3 b1 f3 B1 b2 B2 i3 I3 w3 W3
/// ```
pub(crate) fn dualpipe_v(row: &mut RowBuilder) {
    let RowBuilder { ranks_before, ranks_after, .. } = *row;
    let steady = row.microbatches.saturating_sub(2 * row.ranks()) + ranks_before + 1;

    row.repeat(2 * ranks_after, &[(F, 0)]);
    row.repeat(ranks_before + 1, &[(F, 0), (F, 1)]);
    row.repeat(ranks_after, &[(I, 1), (W, 1), (F, 1)]);
    row.repeat(steady, &[(F, 0), (B, 1), (F, 1), (B, 0)]);
    row.repeat(ranks_after, &[(B, 1), (F, 1), (B, 0)]);
    // The chunks take turns, and the second half of these backwards is split to send gradients sooner.
    for turn in 0..2 * (ranks_before + 1) {
        row.push(if turn <= ranks_before { B } else { I }, 1 - turn % 2);
    }
    for _ in 0..ranks_after {
        row.flush_deferred(ranks_before);
        row.push(I, 0);
    }
    row.flush_deferred(0);
}
