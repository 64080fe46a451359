//! A layout as text, so that one rank can search for it and hand it to the others.

use serde::{Deserialize, Serialize};

use crate::costs::Times;
use crate::error::refuse;
use crate::{Costs, Layout, Offload, Placement, Planner, Rank, Result, Schedule, ScheduleKind, Slices, StageId};

/// What a layout has beyond its planner's settings.
#[derive(Serialize, Deserialize)]
struct Found {
    /// `None` for a schedule file, which every rank has.
    kind: Option<String>,
    rank_of: Vec<usize>,
    cuts: Vec<usize>,
    recomputed: Vec<bool>,
    offload: Offload,
    times: Times,
    unit: f64,
    /// The sizes, the slices, and the schedule as CSV.
    typical: Option<(Vec<usize>, Slices, String)>,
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
            offload: self.offload,
            times: costs.shapes[0].clone(),
            unit: costs.unit,
            typical: self
                .typical
                .as_ref()
                .map(|(sizes, schedule)| (sizes.clone(), schedule.slices().clone(), schedule.to_csv())),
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
        let mut costs = Costs::of_mean(found.times);
        costs.unit = found.unit;
        let typical = found.typical.map(|(sizes, slices, csv)| {
            Schedule::from_csv(csv.as_bytes())?.adapted(sizes.len(), &slices).map(|found| (sizes, found))
        });
        let placement = Placement::new(self.ranks, found.rank_of.into_iter().map(Rank).collect());
        Ok(Layout {
            kind: found.kind.map_or(Ok(self.kind.clone()), |name| name.parse())?,
            parts: self.parts_on(&placement),
            speeds: self.speeds_on(&placement),
            placement,
            cuts: found.cuts,
            costs,
            max_held: self.max_held,
            typical: typical.transpose()?,
            recomputed: found.recomputed,
            offload: found.offload,
            reductions: Vec::new(),
        })
    }
}
