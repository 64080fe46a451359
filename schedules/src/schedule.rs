//! A schedule, the proof that it is complete and finishes, and its simulation.

use std::fmt;

use crate::ActionKind::{Backward, Forward, InputGrad, WeightGrad};
use crate::error::{Error, Result, refuse};
use crate::{Action, Costs, Microbatch, Placement, Rank, Slices, StageId, Timeline, Transfer, limits};

/// Names the place of a rank's n-th action in a message.
pub(crate) type Locate<'a> = &'a dyn Fn(Rank, usize) -> String;

fn in_row(rank: Rank, index: usize) -> String {
    format!("action {} of rank {rank}", index + 1)
}

/// A placement of stages, and each rank's actions in order.
///
/// Every action occurs once, and the ranks never wait for each other in a circle.
#[derive(Clone, PartialEq, Eq)]
pub struct Schedule {
    placement: Placement,
    microbatches: usize,
    slices: Slices,
    rows: Vec<Vec<Action>>,
    /// For each stage and microbatch, whether its backward is split in two.
    split: Vec<bool>,
    /// All actions, each after its input and after its predecessor on its rank.
    order: Vec<Action>,
}

impl Schedule {
    /// Verifies a training schedule given as one row of actions for each rank. A stage lives on the rank that runs
    /// it. Each stage needs, for each microbatch, a forward and then either a backward or both gradients.
    pub fn new(rows: Vec<Vec<Action>>) -> Result<Self> {
        Self::infer(rows, &in_row)
    }

    /// Derives the placement and the number of microbatches from the rows, and verifies them.
    pub(crate) fn infer(rows: Vec<Vec<Action>>, locate: Locate) -> Result<Self> {
        limits::check_count("schedule", "rows (one for each rank)", rows.len(), limits::RANKS)?;
        let mut rank_of: Vec<Option<Rank>> = Vec::new();
        let mut microbatches = 0;
        for (rank, row) in (0..).map(Rank).zip(&rows) {
            if row.is_empty() {
                refuse!("schedule", "rank {rank} has no action: every rank needs a stage");
            }
            for (index, action) in row.iter().enumerate() {
                let stages = rank_of.len().max(action.stage.0.saturating_add(1));
                microbatches = action.microbatch.0.saturating_add(1).max(microbatches);
                let within = limits::check_count("schedule", "stages", stages, limits::STAGES);
                if let Err(error) = within.and_then(|()| limits::check_forwards(stages, microbatches)) {
                    refuse!("schedule", "{}: {action}: {error}", locate(rank, index));
                }
                rank_of.resize(stages, None);
                let owner = *rank_of[action.stage.0].get_or_insert(rank);
                if owner != rank {
                    let place = locate(rank, index);
                    refuse!("schedule", "{place}: {action} is on rank {rank}, but its stage is on rank {owner}");
                }
            }
        }
        if let Some(stage) = rank_of.iter().position(Option::is_none) {
            refuse!("schedule", "no rank runs stage {stage}: number the stages from 0 without gaps");
        }
        let placement = Placement::new(rows.len(), rank_of.into_iter().flatten().collect());
        Self::verified(placement, (microbatches, &Slices::default()), rows, true, locate)
    }

    /// For rows that this crate made for a placement. Unless it `trains`, a schedule needs only forwards.
    pub(crate) fn for_placement(
        placement: &Placement,
        batch: (usize, &Slices),
        rows: Vec<Vec<Action>>,
        trains: bool,
    ) -> Result<Self> {
        Self::verified(placement.clone(), batch, rows, trains, &in_row)
    }

    fn verified(
        placement: Placement,
        (microbatches, slices): (usize, &Slices),
        rows: Vec<Vec<Action>>,
        trains: bool,
        locate: Locate,
    ) -> Result<Self> {
        let mut schedule =
            Self { placement, microbatches, slices: slices.clone(), rows, split: Vec::new(), order: Vec::new() };
        schedule.split = schedule.check_each_once(trains, locate)?;
        schedule.order = schedule.run_order(locate)?;
        Ok(schedule)
    }

    /// Returns which backwards are split.
    fn check_each_once(&self, trains: bool, locate: Locate) -> Result<Vec<bool>> {
        let mut seen: Vec<Option<usize>> = vec![None; self.slots()];
        for (rank, row) in self.placement.each_rank().zip(&self.rows) {
            for (index, &action) in row.iter().enumerate() {
                if let Some(first) = seen[self.slot(action)].replace(index) {
                    let (here, there) = (locate(rank, index), locate(rank, first));
                    refuse!("schedule", "{here}: {action} repeats the work of {} ({there})", row[first]);
                }
            }
        }
        let mut split = Vec::with_capacity(seen.len() / 3);
        for (pair, found) in seen.chunks(3).enumerate() {
            let (stage, microbatch) = (StageId(pair / self.microbatches), Microbatch(pair % self.microbatches));
            let rank = self.placement.rank_of(stage);
            let [f, b, i, w] = crate::ActionKind::ALL.map(|kind| Action::new(kind, stage, microbatch));
            let backward = found[1].map(|index| (self.rows[rank.0][index].kind, index));
            match (found[0], backward, found[2]) {
                (None, ..) => refuse!("schedule", "rank {rank} lacks {f}"),
                (Some(index), None, _) if trains => {
                    refuse!("schedule", "{}: {f} has no backward: add {b}, or {i} and {w}", locate(rank, index))
                }
                (_, Some((InputGrad, index)), None) => {
                    refuse!("schedule", "{}: {i} has no weight gradient: add {w}, or use {b}", locate(rank, index))
                }
                (_, Some((Backward, _)), Some(index)) => {
                    refuse!("schedule", "{}: {w} repeats half of {b}: remove it, or use {i}", locate(rank, index))
                }
                _ => split.push(found[2].is_some()),
            }
        }
        Ok(split)
    }

    /// Finds an order in which all actions can run, or the deadlock. Each rank advances until it lacks an input, and
    /// goes on when that input is done.
    fn run_order(&self, locate: Locate) -> Result<Vec<Action>> {
        let mut order = Vec::with_capacity(self.rows.iter().map(Vec::len).sum());
        let mut done = vec![false; self.slots()];
        let mut waiting: Vec<Option<Rank>> = vec![None; self.slots()];
        let mut at = vec![0; self.rows.len()];
        let mut runnable: Vec<Rank> = self.placement.each_rank().collect();
        while let Some(rank) = runnable.pop() {
            while let Some(&action) = self.rows[rank.0].get(at[rank.0]) {
                if let Some(input) = self.first_undone(action, &done) {
                    if self.placement.rank_of(input.stage) != rank {
                        waiting[self.slot(input)] = Some(rank);
                    }
                    break;
                }
                done[self.slot(action)] = true;
                runnable.extend(waiting[self.slot(action)]);
                order.push(action);
                at[rank.0] += 1;
            }
        }
        let waits = |rank: Rank| {
            let action = *self.rows[rank.0].get(at[rank.0])?;
            let input = self.first_undone(action, &done)?;
            let (place, peer) = (locate(rank, at[rank.0]), self.placement.rank_of(input.stage));
            let source = if peer == rank { "later in its own row".into() } else { format!("rank {peer}") };
            Some((format!("rank {rank} stops at {action} ({place}), which needs {input} from {source}"), peer))
        };
        find_cycle(self.rows.len(), waits).map_or(Ok(order), |cycle| Err(Error::Deadlock { cycle }))
    }

    /// Where the stages are.
    pub fn placement(&self) -> &Placement {
        &self.placement
    }

    /// The number of microbatches.
    pub fn microbatches(&self) -> usize {
        self.microbatches
    }

    /// The microbatches that hold slices of rows.
    pub fn slices(&self) -> &Slices {
        &self.slices
    }

    /// A rank's actions in order. Panics if there is no such rank.
    pub fn actions(&self, rank: Rank) -> &[Action] {
        &self.rows[rank.0]
    }

    /// Times the schedule. An action starts when its rank is free and its input has arrived, and a hop between two
    /// ranks is pure latency.
    pub fn simulate(&self, costs: &Costs) -> Result<Timeline> {
        costs.check(self.placement.stages(), self.microbatches)?;
        Ok(self.timeline(costs))
    }

    pub(crate) fn timeline(&self, costs: &Costs) -> Timeline {
        let mut timeline = Timeline::new(self.rows.len());
        for (action, start, end) in self.action_times(costs) {
            let slice = self.slices.describe(action.microbatch);
            timeline.add_slice(self.placement.rank_of(action.stage), (action, slice), start, end);
            if let Some(transfer) = self.transfer_from(action) {
                timeline.add_transfer(transfer, end, end + costs.hop_to(transfer.consumer));
            }
        }
        timeline
    }

    pub(crate) fn makespan(&self, costs: &Costs) -> f64 {
        self.action_times(costs).map(|(_, _, end)| end).fold(0.0, f64::max)
    }

    /// Each action with its start and end, in an order that can run.
    pub(crate) fn action_times(&self, costs: &Costs) -> impl Iterator<Item = (Action, f64, f64)> {
        let mut ends = vec![0.0; self.slots()];
        let mut free = vec![0.0_f64; self.rows.len()];
        let time = move |&action: &Action| {
            let rank = self.placement.rank_of(action.stage);
            let arrival = self.input(action).map_or(0.0, |input| {
                ends[self.slot(input)]
                    + if self.placement.rank_of(input.stage) == rank { 0.0 } else { costs.hop_to(action) }
            });
            let start = free[rank.0].max(arrival);
            free[rank.0] = start + costs.duration(action);
            ends[self.slot(action)] = free[rank.0];
            (action, start, free[rank.0])
        };
        self.order.iter().map(time)
    }

    /// The most that one rank holds between forwards and their weight gradients, in microbatches of the mean size.
    pub(crate) fn peak_held(&self, costs: &Costs) -> f64 {
        let peak_of = |rank: Rank| {
            let (mut held, mut peak) = (0, 0);
            for action in self.actions(rank) {
                match action.kind {
                    Forward => held += costs.rows(action.microbatch),
                    Backward | WeightGrad => held -= costs.rows(action.microbatch),
                    InputGrad => {}
                }
                peak = held.max(peak);
            }
            peak as f64 / (self.placement.chunks_of(rank).len() as f64 * costs.unit)
        };
        self.placement.each_rank().map(peak_of).fold(0.0, f64::max)
    }

    /// The schedule of the first `microbatches` only. An action that slices need sooner moves up, with all that it needs.
    pub(crate) fn adapted(&self, microbatches: usize, slices: &Slices) -> Result<Self> {
        let sliced = Self { slices: slices.clone(), ..self.clone() };
        let (mut rows, mut done) = (vec![Vec::new(); self.rows.len()], vec![false; self.slots()]);
        let mut due: Vec<_> = self.order.iter().rev().copied().filter(|own| own.microbatch.0 < microbatches).collect();
        while let Some(action) = due.pop() {
            if let Some(needed) = sliced.first_undone(action, &done) {
                due.extend([action, needed]);
            } else if !std::mem::replace(&mut done[self.slot(action)], true) {
                rows[self.placement.rank_of(action.stage).0].push(action);
            }
        }
        Self::for_placement(&self.placement, (microbatches, slices), rows, true)
    }

    /// The action's input, or else the neighbouring slice's pass, unless both are `done`.
    fn first_undone(&self, action: Action, done: &[bool]) -> Option<Action> {
        let is_undone = |needed: &Action| !done[self.slot(*needed)];
        let of_slice = || self.slices.before(action).map(|needed| self.as_scheduled(needed));
        self.input(action).filter(is_undone).or_else(|| of_slice().filter(is_undone))
    }

    pub(crate) fn slots(&self) -> usize {
        self.placement.stages() * self.microbatches * 3
    }

    /// An action's index in a table of [`Self::slots`] entries.
    pub(crate) fn slot(&self, action: Action) -> usize {
        (action.stage.0 * self.microbatches + action.microbatch.0) * 3 + action.kind.phase()
    }

    pub(crate) fn order(&self) -> &[Action] {
        &self.order
    }

    /// A backward as this schedule runs it: whole or split. Other actions stay as they are.
    fn as_scheduled(&self, action: Action) -> Action {
        match action.kind {
            Backward | InputGrad if self.split[self.slot(action) / 3] => action.with_kind(InputGrad),
            Backward | InputGrad => action.with_kind(Backward),
            Forward | WeightGrad => action,
        }
    }

    /// The action whose result this one needs.
    pub(crate) fn input(&self, action: Action) -> Option<Action> {
        action.input(self.placement.stages()).map(|input| self.as_scheduled(input))
    }

    /// The transfer that carries an action's result away, if another rank needs it.
    pub(crate) fn transfer_from(&self, producer: Action) -> Option<Transfer> {
        let consumer =
            self.as_scheduled(Action { stage: producer.consumer_stage(self.placement.stages())?, ..producer });
        let (from, to) = (self.placement.rank_of(producer.stage), self.placement.rank_of(consumer.stage));
        (from != to).then_some(Transfer { from, to, producer, consumer })
    }
}

impl fmt::Debug for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Schedule").field(&self.rows).finish()
    }
}

/// Describes the ranks that wait in a circle, or a chain of them that ends at a finished rank. `waits` gives, for a
/// rank that is stuck, a description of its wait and the rank that it waits for.
pub(crate) fn find_cycle(ranks: usize, waits: impl Fn(Rank) -> Option<(String, Rank)>) -> Option<String> {
    let mut rank = (0..ranks).map(Rank).find(|&rank| waits(rank).is_some())?;
    let (mut visited, mut descriptions) = (Vec::new(), Vec::new());
    while let Some((description, peer)) = waits(rank) {
        visited.push(rank);
        descriptions.push(description);
        if let Some(first) = visited.iter().position(|&earlier| earlier == peer) {
            descriptions.drain(..first);
            break;
        }
        rank = peer;
    }
    Some(descriptions.join("; "))
}
