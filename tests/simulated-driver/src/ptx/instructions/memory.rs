//! Loads, stores, atomic operations and asynchronous copies.

use super::float::Mode;
use crate::floats::{Format, Real, Rounding, read_word, write_word};
use crate::ptx::Result;
use crate::ptx::kernel::{Effect, Operation};
use crate::ptx::operands::{Address, Operands, not_simulated};
use crate::ptx::shared::Thread;
use crate::ptx::syntax::Operand;
use crate::ptx::types::{Integer, Space, Type};
use crate::ptx::warp::{AsyncCopy, LANES, Register, each_lane, is_uniform, lanes};

/// The type of an access's elements, and its size in bytes. Hints to the caches are dropped.
fn element_and_size(operands: &mut Operands) -> Result<(Integer, usize)> {
    while operands.one_of(&["nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "volatile"]).is_some() {}
    let count = operands.one_of(&["v2", "v4"]).map_or(1, |name| if name == "v2" { 2 } else { 4 });
    match operands.ty()? {
        Type::Integer(integer) => Ok((integer, count * integer.bits as usize / 8)),
        ty => Ok((Integer { bits: 8 * ty.bytes() as u32, signed: false }, count * ty.bytes())),
    }
}

/// Picks the instance of a function for an access's size, which the compiler then knows.
macro_rules! of_size {
    ($function:ident, $size:expr, $($argument:expr),*) => {
        match $size {
            1 => Ok(Effect::Lanes($function::<1>($($argument),*))),
            2 => Ok(Effect::Lanes($function::<2>($($argument),*))),
            4 => Ok(Effect::Lanes($function::<4>($($argument),*))),
            8 => Ok(Effect::Lanes($function::<8>($($argument),*))),
            16 => Ok(Effect::Lanes($function::<16>($($argument),*))),
            _ => not_simulated(),
        }
    };
}

pub fn load(operands: &mut Operands) -> Result<Effect> {
    fn load<const SIZE: usize>(element: Integer, to: Vec<Register>, from: Address) -> Operation {
        Box::new(move |warp, block, mask| {
            let (first, last) = (mask.trailing_zeros() as usize, mask.ilog2() as usize);
            // Lanes that read one place get the same. Any race with one of them is a race with one of any two.
            let readers = match from.of(warp, first).0 {
                _ if !is_uniform(&warp.registers[from.base]) => mask,
                Space::Global | Space::Parameter => 1 << first,
                Space::Shared => 1 << first | 1 << last,
                _ => mask,
            };
            let mut words = [[0; LANES]; 2];
            for lane in lanes(readers) {
                let mut bytes = [0; 16];
                block.load(warp, lane, from.of(warp, lane), &mut bytes[..SIZE])?;
                (words[0][lane], words[1][lane]) = (read_word(&bytes[..8]), read_word(&bytes[8..]));
            }
            if readers != mask {
                words = words.map(|word| [word[first]; LANES]);
            }
            for (&register, bit) in to.iter().zip((0..).step_by(element.bits as usize)) {
                warp.set(register, &each_lane(mask, |lane| element.extend(words[bit / 64][lane] >> (bit % 64))), mask);
            }
            Ok(())
        })
    }
    let (space, (element, size)) = (operands.space(), element_and_size(operands)?);
    let (to, from) = (operands.vector()?, operands.address(space, size)?);
    of_size!(load, size, element, to, from)
}

pub fn store(operands: &mut Operands) -> Result<Effect> {
    fn store<const SIZE: usize>(element: Integer, to: Address, from: Vec<Register>) -> Operation {
        let element = Integer { signed: false, ..element };
        Box::new(move |warp, block, mask| {
            lanes(mask).try_for_each(|lane| {
                let values = from.iter().map(|&register| element.extend(warp.registers[register][lane]));
                let whole = values.rfold(0u128, |whole, value| whole << element.bits | u128::from(value));
                block.store(warp, lane, to.of(warp, lane), &whole.to_le_bytes()[..SIZE])
            })
        })
    }
    let (space, (element, size)) = (operands.space(), element_and_size(operands)?);
    let (to, from) = (operands.address(space, size)?, operands.vector()?);
    of_size!(store, size, element, to, from)
}

/// `atom` returns the old value, and `red` does not.
pub fn atomic(operands: &mut Operands) -> Result<Effect> {
    let (space, ty) = (operands.space(), operands.ty()?);
    let name = operands.one_of(&["add", "min", "max", "and", "or", "xor", "exch", "cas"]).unwrap_or("");
    let keeps_subnormals = operands.flag("noftz") || ty != Type::Float(Format::F32);
    let change: Box<dyn Fn(u64, u64, u64) -> u64 + Send + Sync> = match (name, ty) {
        ("add", Type::Float(format)) => {
            let mode = Mode { format, rounding: Rounding::NearestEven, flushes: !keeps_subnormals, saturates: false };
            Box::new(move |old, a, _| mode.write(Real::sum(mode.read(old), mode.read(a))))
        }
        ("add", Type::Integer(_)) => Box::new(|old, a, _| old.wrapping_add(a)),
        ("min", Type::Integer(ty)) => Box::new(move |old, a, _| ty.value(old).min(ty.value(a)) as u64),
        ("max", Type::Integer(ty)) => Box::new(move |old, a, _| ty.value(old).max(ty.value(a)) as u64),
        ("and", Type::Integer(_)) => Box::new(|old, a, _| old & a),
        ("or", Type::Integer(_)) => Box::new(|old, a, _| old | a),
        ("xor", Type::Integer(_)) => Box::new(|old, a, _| old ^ a),
        ("exch", Type::Integer(_)) => Box::new(|_, a, _| a),
        ("cas", Type::Integer(ty)) => Box::new(move |old, a, b| if ty.value(old) == ty.value(a) { b } else { old }),
        _ => return not_simulated(),
    };
    let to = if operands.name == "atom" { Some(operands.register()?) } else { None };
    let (address, a) = (operands.address(space, ty.bytes())?, operands.register()?);
    let b = if name == "cas" { operands.register()? } else { a };
    Ok(Effect::Lanes(Box::new(move |warp, block, mask| {
        for lane in lanes(mask) {
            let (place, a, b) = (address.of(warp, lane), warp.registers[a][lane], warp.registers[b][lane]);
            let bytes = block.atomic(warp, lane, place, ty.bytes())?;
            let old = read_word(bytes);
            write_word(bytes, change(old, a, b));
            if let Some(to) = to {
                warp.registers[to][lane] = old;
            }
        }
        Ok(())
    })))
}

/// `cp.async`, from global to shared memory, and the instructions that group such copies and wait for them.
pub fn async_copy(operands: &mut Operands) -> Result<Effect> {
    operands.require(&["async"])?;
    let (commits, groups_left) = match operands.one_of(&["ca", "cg", "commit_group", "wait_group", "wait_all"]) {
        Some("commit_group") => (true, usize::MAX),
        Some("wait_group") => (false, operands.literal()? as usize),
        Some("wait_all") => (true, 0),
        Some(_) => return start_copy(operands),
        None => return not_simulated(),
    };
    Ok(Effect::Lanes(Box::new(move |warp, block, mask| {
        for lane in lanes(mask) {
            let (thread, copies) = (Thread::of(warp, lane), warp.copies_of(lane));
            if commits {
                copies.groups.push_back(std::mem::take(&mut copies.uncommitted));
            }
            for copy in copies.groups.drain(..copies.groups.len().saturating_sub(groups_left)).flatten() {
                block.shared.finish_copy(thread, copy.to, &copy.bytes[..copy.size]);
            }
        }
        Ok(())
    })))
}

/// An optional last operand says how many of the bytes are read. The rest become zeros.
fn start_copy(operands: &mut Operands) -> Result<Effect> {
    operands.one_of(&["L2::64B", "L2::128B", "L2::256B"]);
    let (Space::Shared, Space::Global, Some(&Operand::Literal(size @ (4 | 8 | 16)))) =
        (operands.space(), operands.space(), operands.peek(2))
    else {
        return not_simulated();
    };
    let size = size as usize;
    let (to, from) = (operands.address(Space::Shared, size)?, operands.address(Space::Global, size)?);
    let whole = operands.register()?;
    let read = if operands.peek(0).is_some() { operands.register()? } else { whole };
    Ok(Effect::Lanes(Box::new(move |warp, block, mask| {
        for lane in lanes(mask) {
            let (mut copy, from) = (AsyncCopy { to: to.of(warp, lane).1, bytes: [0; 16], size }, from.of(warp, lane));
            block.start_copy(warp, lane, copy.to, from.1, size)?;
            match warp.registers[read][lane] as u32 as usize {
                0 => {}
                read if read <= size => block.load_unaligned(warp, lane, from, &mut copy.bytes[..read])?,
                read => return Err(format!("lane {lane} reads {read} bytes for a copy of {size}")),
            }
            warp.copies_of(lane).uncommitted.push(copy);
        }
        Ok(())
    })))
}
