//! Comparisons, and logic on predicates.

use std::cmp::Ordering;

use super::float::Mode;
use crate::floats::Rounding;
use crate::ptx::Result;
use crate::ptx::kernel::Effect;
use crate::ptx::operands::{Operands, not_simulated};
use crate::ptx::types::Type;
use crate::ptx::warp::{Lanes, Mask, each_lane, is_uniform};

/// The lanes in which a comparison of two registers holds.
type Comparison = Box<dyn Fn(&Lanes, &Lanes) -> Mask + Send + Sync>;

/// Whether a relation holds if the first number is less, equal or greater, and if either is NaN.
fn outcomes(name: &str) -> Option<[bool; 4]> {
    let (relation, if_nan) = name.strip_suffix('u').map_or((name, false), |ordered| (ordered, true));
    let [less, equal, greater] = match relation {
        "lt" | "lo" => [true, false, false],
        "le" | "ls" => [true, true, false],
        "eq" => [false, true, false],
        "ne" => [true, false, true],
        "ge" | "hs" => [false, true, true],
        "gt" | "hi" => [false, false, true],
        "num" => [true; 3],
        "nan" => return Some([false, false, false, true]),
        _ => return None,
    };
    Some([less, equal, greater, if_nan])
}

fn comparison(operands: &mut Operands) -> Result<Comparison> {
    fn by(outcomes: [bool; 4], order: impl Fn(u64, u64) -> Option<Ordering> + Send + Sync + 'static) -> Comparison {
        let holds = move |a, b| outcomes[order(a, b).map_or(3, |order| (order as i8 + 1) as usize)];
        Box::new(move |a, b| match is_uniform(a) && is_uniform(b) {
            true => Mask::MAX * Mask::from(holds(a[0], b[0])),
            false => a.iter().zip(b).rfold(0, |mask, (&a, &b)| mask << 1 | Mask::from(holds(a, b))),
        })
    }
    match (operands.modifier(outcomes), operands.ty()?) {
        (Some(outcomes), Type::Integer(ty)) => {
            // With its sign bit flipped, a signed number compares as an unsigned one does.
            let key = move |register: u64| register << (64 - ty.bits) ^ u64::from(ty.signed) << 63;
            Ok(by(outcomes, move |a, b| Some(key(a).cmp(&key(b)))))
        }
        (Some(outcomes), Type::Float(format)) => {
            let mode =
                Mode { format, rounding: Rounding::NearestEven, flushes: operands.flag("ftz"), saturates: false };
            Ok(by(outcomes, move |a, b| mode.read(a).partial_cmp(&mode.read(b))))
        }
        _ => not_simulated(),
    }
}

pub fn set_predicate(operands: &mut Operands) -> Result<Effect> {
    let (compare, to, [a, b]) = (comparison(operands)?, operands.predicate()?, operands.registers()?);
    Ok(Effect::Lanes(Box::new(move |warp, _, mask| {
        warp.set_predicate(to, compare(&warp.registers[a], &warp.registers[b]), mask);
        Ok(())
    })))
}

/// Gives 1.0 or all ones where the comparison holds, and zero elsewhere.
pub fn set(operands: &mut Operands) -> Result<Effect> {
    let if_true = match operands.ty()? {
        Type::Float(format) => format.encode(1.0.into(), Rounding::NearestEven),
        Type::Integer(_) => u64::MAX,
        _ => return not_simulated(),
    };
    let (compare, [to, a, b]) = (comparison(operands)?, operands.registers()?);
    Ok(Effect::Lanes(Box::new(move |warp, _, mask| {
        let holds = compare(&warp.registers[a], &warp.registers[b]);
        warp.set(to, &each_lane(mask, |lane| if holds >> lane & 1 == 1 { if_true } else { 0 }), mask);
        Ok(())
    })))
}

pub fn logic(operands: &mut Operands) -> Result<Effect> {
    let (to, a) = (operands.predicate()?, operands.predicate()?);
    let (b, combine): (_, fn(Mask, Mask) -> Mask) = match operands.name {
        "mov" => (a, |a, _| a),
        "not" => (a, |a, _| !a),
        "and" => (operands.predicate()?, |a, b| a & b),
        "or" => (operands.predicate()?, |a, b| a | b),
        "xor" => (operands.predicate()?, |a, b| a ^ b),
        _ => return not_simulated(),
    };
    Ok(Effect::Lanes(Box::new(move |warp, _, mask| {
        warp.set_predicate(to, combine(warp.holds(a), warp.holds(b)), mask);
        Ok(())
    })))
}
