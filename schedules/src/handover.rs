//! A layout as text, so that one rank can search for it and hand it to the others.

use serde::{Deserialize, Serialize};

use crate::error::refuse;
use crate::{Cost, Costs, Layout, Placement, Planner, Rank, Result, Schedule, ScheduleKind, StageId};

/// What a layout has beyond its planner's settings.
#[derive(Serialize, Deserialize)]
struct Found {
    /// `None` for a schedule file, which every rank has.
    kind: Option<String>,
    rank_of: Vec<usize>,
    cuts: Vec<usize>,
    recomputed: Vec<bool>,
    stage_costs: Vec<[f64; 3]>,
    hop: f64,
    unit: f64,
    /// The sizes, and the schedule as CSV.
    typical: Option<(Vec<usize>, String)>,
}

impl Layout {
    /// For [`Planner::take_over`].
    pub fn hand_over(&self) -> String {
        let Self { kind, placement, costs, .. } = self;
        let found = Found {
            kind: (!matches!(kind, ScheduleKind::Custom(_))).then(|| kind.to_string()),
            rank_of: (0..placement.stages()).map(|stage| placement.rank_of(StageId(stage)).0).collect(),
            cuts: self.cuts.clone(),
            recomputed: self.recomputed.clone(),
            stage_costs: costs.stages.iter().map(|cost| [cost.forward, cost.input_grad, cost.weight_grad]).collect(),
            hop: costs.hop,
            unit: costs.unit,
            typical: self.typical.as_ref().map(|(sizes, schedule)| (sizes.clone(), schedule.to_csv())),
        };
        serde_json::to_string(&found).expect("it holds only text and numbers")
    }
}

impl Planner {
    /// The layout that a planner with the same settings found.
    pub fn take_over(&self, text: &str) -> Result<Layout> {
        let Ok(found) = serde_json::from_str::<Found>(text) else {
            refuse!("schedule", "the layout is from another version: start all ranks with the same program");
        };
        let mut costs =
            Costs::per_stage(found.stage_costs.iter().map(|&[f, i, w]| Cost::new(f, i, w)).collect(), found.hop);
        costs.unit = found.unit;
        let typical = found.typical.map(|(sizes, csv)| Schedule::from_csv(csv.as_bytes()).map(|found| (sizes, found)));
        Ok(Layout {
            kind: found.kind.map_or(Ok(self.kind.clone()), |name| name.parse())?,
            placement: Placement::new(self.ranks, found.rank_of.into_iter().map(Rank).collect()),
            cuts: found.cuts,
            costs,
            max_held: self.max_held,
            typical: typical.transpose()?,
            recomputed: found.recomputed,
            reductions: Vec::new(),
        })
    }
}
