//! Arithmetic on integers, and operations on bits.

use crate::ptx::Result;
use crate::ptx::kernel::Effect;
use crate::ptx::operands::{Operands, not_simulated};
use crate::ptx::types::Integer;
use crate::ptx::warp::{Mask, each_lane};

pub fn arithmetic(operands: &mut Operands, ty: Integer) -> Result<Effect> {
    let (keeps_carry, bits) = (operands.flag("cc"), u64::from(ty.bits));
    let unsigned = Integer { signed: false, ..ty };
    match operands.name {
        name if keeps_carry || matches!(name, "addc" | "subc" | "madc") => with_carry(operands, ty, keeps_carry),
        "add" => operands.map(|[a, b]| a.wrapping_add(b)),
        "sub" => operands.map(|[a, b]| a.wrapping_sub(b)),
        "neg" => operands.map(|[a]| a.wrapping_neg()),
        "abs" => operands.map(move |[a]| ty.value(a).unsigned_abs() as u64),
        "min" => operands.map(move |[a, b]| if ty.value(a) < ty.value(b) { a } else { b }),
        "max" => operands.map(move |[a, b]| if ty.value(a) > ty.value(b) { a } else { b }),
        "mul" => {
            let product = product(operands, ty)?;
            operands.map(move |[a, b]| product(a, b))
        }
        "mad" => {
            let product = product(operands, ty)?;
            operands.map(move |[a, b, c]| product(a, b).wrapping_add(c))
        }
        // Division by zero gives an unspecified value, and does not trap.
        "div" | "rem" => {
            let is_quotient = operands.name == "div";
            operands.map(move |[a, b]| match (ty.extend(a), ty.extend(b)) {
                (_, 0) => u64::MAX,
                (a, b) if ty.signed && is_quotient => (a as i64).wrapping_div(b as i64) as u64,
                (a, b) if ty.signed => (a as i64).wrapping_rem(b as i64) as u64,
                (a, b) if is_quotient => a / b,
                (a, b) => a % b,
            })
        }
        "and" => operands.map(|[a, b]| a & b),
        "or" => operands.map(|[a, b]| a | b),
        "xor" => operands.map(|[a, b]| a ^ b),
        "not" => operands.map(|[a]| !a),
        "shl" => operands.map(|[a, count]| a.unbounded_shl(count as u32)),
        "shr" if ty.signed => operands.map(move |[a, count]| (ty.extend(a) as i64).unbounded_shr(count as u32) as u64),
        "shr" => operands.map(move |[a, count]| ty.extend(a).unbounded_shr(count as u32)),
        "shf" if bits == 32 => funnel_shift(operands),
        "clz" => operands.map(move |[a]| u64::from(unsigned.extend(a).leading_zeros()) + bits - 64),
        "popc" => operands.map(move |[a]| unsigned.extend(a).count_ones().into()),
        "brev" => operands.map(move |[a]| a.reverse_bits() >> (64 - bits)),
        "bfe" => operands.map(move |[a, start, length]| extract_field(ty, a, start as u8, length as u8)),
        "bfi" => operands.map(|[field, into, start, length]| {
            let (start, length) = (u32::from(start as u8), u32::from(length as u8));
            let place = (!u64::MAX.unbounded_shl(length)).unbounded_shl(start);
            into & !place | field.unbounded_shl(start) & place
        }),
        "prmt" if bits == 32 => operands.map(|[low, high, selectors]| permute_bytes(join(low, high), selectors)),
        _ => not_simulated(),
    }
}

/// The half of a product that the modifier names, or all of it.
fn product(operands: &mut Operands, ty: Integer) -> Result<impl Fn(u64, u64) -> u64 + Copy + use<>> {
    let is_high = operands.one_of(&["lo", "hi", "wide"]).map_or_else(not_simulated, Ok)? == "hi";
    Ok(move |a, b| match is_high {
        true => (ty.value(a).wrapping_mul(ty.value(b)) >> ty.bits) as u64,
        false => ty.extend(a).wrapping_mul(ty.extend(b)),
    })
}

/// The pieces of longer sums. `addc`, `subc` and `madc` take the carry or borrow that an earlier `.cc` left.
fn with_carry(operands: &mut Operands, ty: Integer, keeps_carry: bool) -> Result<Effect> {
    let (name, unsigned) = (operands.name, Integer { signed: false, ..ty });
    let product = if name.starts_with("mad") { Some(product(operands, ty)?) } else { None };
    let [to, a, b] = operands.registers()?;
    let last = if product.is_some() { operands.register()? } else { b };
    let (takes_carry, sign) = (name.ends_with('c'), if name.starts_with("sub") { -1 } else { 1 });
    if !["add", "sub", "mad"].contains(&name.trim_end_matches('c')) {
        return not_simulated();
    }
    Ok(Effect::Lanes(Box::new(move |warp, _, mask| {
        let mut carries: Mask = 0;
        let sums = each_lane(mask, |lane| {
            let [a, b, last] = [a, b, last].map(|register| warp.registers[register][lane]);
            let carry = i128::from(takes_carry && warp.carry >> lane & 1 == 1);
            let sum =
                unsigned.value(product.map_or(a, |product| product(a, b))) + sign * (unsigned.value(last) + carry);
            carries |= Mask::from(sum != unsigned.clamp(sum)) << lane;
            sum as u64
        });
        warp.set(to, &sums, mask);
        if keeps_carry {
            warp.carry = warp.carry & !mask | carries;
        }
        Ok(())
    })))
}

fn join(low: u64, high: u64) -> u64 {
    high << 32 | u64::from(low as u32)
}

fn funnel_shift(operands: &mut Operands) -> Result<Effect> {
    let (Some(direction), Some(mode)) = (operands.one_of(&["l", "r"]), operands.one_of(&["wrap", "clamp"])) else {
        return not_simulated();
    };
    let (is_left, wraps) = (direction == "l", mode == "wrap");
    operands.map(move |[low, high, count]| {
        let count = if wraps { count as u32 % 32 } else { (count as u32).min(32) };
        if is_left { join(low, high) << count >> 32 } else { join(low, high) >> count }
    })
}

/// Bits past the end of `value` repeat its sign, if it has one.
fn extract_field(ty: Integer, value: u64, start: u8, length: u8) -> u64 {
    let shifted = ty.value(value) >> start.min(127);
    if length == 0 { 0 } else { Integer { bits: length.min(64).into(), ..ty }.extend(shifted as u64) }
}

/// Each of four 4-bit selectors names a byte, or with its top bit that byte's sign.
fn permute_bytes(bytes: u64, selectors: u64) -> u64 {
    let pick = |index: usize| {
        let selector = selectors >> (4 * index);
        let byte = bytes.to_le_bytes()[selector as usize & 7];
        if selector & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 }
    };
    u32::from_le_bytes(std::array::from_fn(pick)).into()
}
