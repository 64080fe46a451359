//! Barriers, and the instructions by which a warp's lanes exchange values.

use crate::floats::POISON;
use crate::ptx::Result;
use crate::ptx::kernel::{Effect, Operation};
use crate::ptx::operands::{Operands, not_simulated};
use crate::ptx::syntax::Operand;
use crate::ptx::warp::{Mask, each_lane, lanes};

/// Of the whole block, or of the whole warp.
pub fn barrier(operands: &mut Operands) -> Result<Effect> {
    operands.require(&["sync"])?;
    if !operands.flag("warp") {
        operands.flag("cta");
        operands.flag("aligned");
        return if operands.literal()? == 0 { Ok(Effect::Barrier) } else { not_simulated() };
    }
    let members = operands.register()?;
    let count: Operation = Box::new(|warp, _, mask| {
        if mask != warp.live {
            return Err("a barrier for part of a warp is not simulated".into());
        }
        warp.syncs += 1;
        Ok(())
    });
    Ok(Effect::Warp(count, members))
}

pub fn shuffle(operands: &mut Operands) -> Result<Effect> {
    operands.require(&["sync", "b32"])?;
    let Some(mode) = operands.one_of(&["up", "down", "bfly", "idx"]) else { return not_simulated() };
    let [is_up, is_down, is_butterfly] = ["up", "down", "bfly"].map(|name| mode == name);
    let (to, to_predicate) = match operands.next()? {
        Operand::List(pair) if pair.len() == 2 => (&pair[0], Some(operands.symbols.predicate(&pair[1])?)),
        single => (single, None),
    };
    let (to, [from, offset, bounds, members]) = (operands.symbols.register(to)?, operands.registers()?);
    // The lane to read from, if it is within the reader's segment of the warp.
    let source = move |lane: usize, offset: u64, bounds: u64| {
        let (offset, segment, clamp) = (offset as usize & 31, bounds as usize >> 8 & 31, bounds as usize & 31);
        let (first, limit) = (lane & segment, lane & segment | clamp & !segment);
        match () {
            _ if is_up => lane.checked_sub(offset).filter(|&source| source >= limit),
            _ if is_down => Some(lane + offset).filter(|&source| source <= limit),
            _ if is_butterfly => Some(lane ^ offset).filter(|&source| source <= limit),
            _ => Some(first | offset & !segment).filter(|&source| source <= limit),
        }
    };
    Ok(Effect::Warp(
        Box::new(move |warp, _, mask| {
            let (mut in_range, [from, offset, bounds]) = (0, [from, offset, bounds].map(|own| &warp.registers[own]));
            let values = each_lane(mask, |lane| {
                let source = source(lane, offset[lane], bounds[lane]);
                in_range |= Mask::from(source.is_some()) << lane;
                // What comes from a lane that takes no part is undefined.
                let source = Some(source.unwrap_or(lane)).filter(|source| mask >> source & 1 == 1);
                source.map_or(POISON, |source| from[source])
            });
            warp.set(to, &values, mask);
            to_predicate.inspect(|&predicate| warp.set_predicate(predicate, in_range, mask));
            Ok(())
        }),
        members,
    ))
}

pub fn vote(operands: &mut Operands) -> Result<Effect> {
    operands.require(&["sync"])?;
    if operands.flag("ballot") {
        operands.require(&["b32"])?;
        let (to, predicate, members) = (operands.register()?, operands.predicate()?, operands.register()?);
        let ballot: Operation = Box::new(move |warp, _, mask| {
            let votes = warp.holds(predicate) & mask;
            warp.set(to, &each_lane(mask, |lane| u64::from(votes) & warp.registers[members][lane]), mask);
            Ok(())
        });
        return Ok(Effect::Warp(ballot, members));
    }
    operands.require(&["pred"])?;
    let Some(mode) = operands.one_of(&["all", "any"]) else { return not_simulated() };
    let (to, predicate, members) = (operands.predicate()?, operands.predicate()?, operands.register()?);
    let decide: Operation = Box::new(move |warp, _, mask| {
        let passes = |lane: usize| {
            let voters = mask & warp.registers[members][lane] as Mask;
            let votes = warp.holds(predicate) & voters;
            if mode == "all" { votes == voters } else { votes != 0 }
        };
        let passed = lanes(mask).fold(0, |passed, lane| passed | Mask::from(passes(lane)) << lane);
        warp.set_predicate(to, passed, mask);
        Ok(())
    });
    Ok(Effect::Warp(decide, members))
}
