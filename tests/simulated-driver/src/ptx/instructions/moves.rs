//! Moves between registers.

use crate::ptx::Result;
use crate::ptx::kernel::Effect;
use crate::ptx::operands::{Operands, not_simulated};
use crate::ptx::types::{Integer, Space, Type};
use crate::ptx::warp::each_lane;

/// Also packs a vector into one register, or unpacks it. The first element has the lowest bits.
pub fn mov(operands: &mut Operands) -> Result<Effect> {
    let ty = operands.ty()?;
    if ty == Type::Predicate {
        return super::compare::logic(operands);
    }
    let (to, from) = (operands.vector()?, operands.vector()?);
    let part = Integer { bits: (8 * ty.bytes() / to.len().max(from.len())) as u32, signed: false };
    Ok(Effect::Lanes(match (&to[..], &from[..]) {
        (&[to], &[from]) => Box::new(move |warp, _, mask| {
            warp.set(to, &warp.registers[from].clone(), mask);
            Ok(())
        }),
        (&[to], _) => Box::new(move |warp, _, mask| {
            let parts = |lane| from.iter().rev().map(move |&register| (register, lane));
            let pack = |packed: u64, (register, lane): (usize, usize)| {
                packed << part.bits | part.extend(warp.registers[register][lane])
            };
            let packed = each_lane(mask, |lane| parts(lane).fold(0, pack));
            warp.set(to, &packed, mask);
            Ok(())
        }),
        (_, &[from]) => Box::new(move |warp, _, mask| {
            let packed = warp.registers[from];
            for (index, &to) in (0..).zip(&to) {
                warp.set(to, &packed.map(|value| value >> (index * part.bits)), mask);
            }
            Ok(())
        }),
        _ => return not_simulated(),
    }))
}

pub fn select(operands: &mut Operands) -> Result<Effect> {
    operands.ty()?;
    let ([to, if_true, if_false], predicate) = (operands.registers()?, operands.predicate()?);
    Ok(Effect::Lanes(Box::new(move |warp, _, mask| {
        let holds = warp.holds(predicate);
        let (if_true, if_false) = (&warp.registers[if_true], &warp.registers[if_false]);
        let chosen = std::array::from_fn(|lane| if holds >> lane & 1 == 1 { if_true[lane] } else { if_false[lane] });
        warp.set(to, &chosen, mask);
        Ok(())
    })))
}

/// Between an address in one space and a generic one.
pub fn convert_address(operands: &mut Operands) -> Result<Effect> {
    operands.require(&["u64"])?;
    let (is_from_generic, space) = (operands.flag("to"), operands.space());
    match space {
        Space::Generic => not_simulated(),
        _ if is_from_generic => operands.map(move |[address]| address.wrapping_sub(space.window())),
        _ => operands.map(move |[address]| space.resolve(address).1 + space.window()),
    }
}
