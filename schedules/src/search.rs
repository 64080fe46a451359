//! The `auto` schedule.

use crate::error::refuse;
use crate::generators::generate;
use crate::{Costs, Placement, Result, Schedule, ScheduleKind};

const ROUNDING: f64 = 1e-9;

pub(crate) fn fits(held: f64, cap: f64) -> bool {
    held <= cap * (1.0 + ROUNDING)
}

pub(crate) fn faster(time: f64, than: f64) -> bool {
    time < than * (1.0 - ROUNDING)
}

pub(crate) fn search(on: &Placement, microbatches: usize, costs: &Costs, cap: f64) -> Result<(Schedule, f64)> {
    let mut best: Option<(Schedule, f64)> = None;
    for kind in ScheduleKind::BUILT_IN {
        let suits = kind.placements(on.ranks(), Some(on.chunks())).is_ok_and(|all| all.contains(on));
        let Some(generator) = kind.generator().filter(|_| suits) else { continue };
        let schedule = generate(generator, on, microbatches)?;
        let makespan = schedule.timeline(costs).makespan();
        if fits(schedule.peak_held(costs), cap) && best.as_ref().is_none_or(|best| faster(makespan, best.1)) {
            best = Some((schedule, makespan));
        }
    }
    match best {
        Some(best) => Ok(best),
        None => refuse!("max-held", "no built-in schedule fits a cap of {cap}"),
    }
}
