//! `cvt`: between integers and floats of any width.

use super::float::{Mode, rounding};
use crate::floats::{Format, Real, Rounding};
use crate::ptx::Result;
use crate::ptx::kernel::Effect;
use crate::ptx::operands::{Operands, not_simulated};
use crate::ptx::types::Type;

pub fn convert(operands: &mut Operands) -> Result<Effect> {
    let (to, from) = (operands.ty()?, operands.ty()?);
    // `.rni` and its kin round to a whole number.
    let to_whole = operands.modifier(|name| rounding(name.strip_suffix('i')?)).map(|rounding| match rounding {
        Rounding::NearestEven => f64::round_ties_even,
        Rounding::TowardZero => f64::trunc,
        Rounding::Down => f64::floor,
        Rounding::Up => f64::ceil,
    });
    let modifiers = Mode::take(operands, Format::F32);
    // `.ftz` applies to f32 alone.
    let mode = |format| Mode { format, flushes: modifiers.flushes && format == Format::F32, ..modifiers };
    match (to, from, to_whole) {
        (Type::Integer(to), Type::Integer(from), None) if modifiers.saturates => {
            operands.map(move |[a]| to.clamp(from.value(a)) as u64)
        }
        (Type::Integer(to), Type::Integer(from), None) => operands.map(move |[a]| to.extend(from.extend(a))),
        (Type::Float(to), Type::Integer(from), None) => {
            let to = mode(to);
            operands.map(move |[a]| to.write(Real::integer(from.value(a))))
        }
        (Type::Integer(to), Type::Float(from), Some(to_whole)) => {
            let nan = if from == Format::F64 || to.bits == 64 { to.extend(1 << (to.bits - 1)) } else { 0 };
            let from = mode(from);
            operands.map(move |[a]| match from.read(a) {
                value if value.is_nan() => nan,
                value => to.clamp(to_whole(value) as i128) as u64,
            })
        }
        (Type::Float(to), Type::Float(from), _) => {
            let (to, from) = (mode(to), mode(from));
            operands.map(move |[a]| to.write(to_whole.map_or(from.read(a), |to_whole| to_whole(from.read(a))).into()))
        }
        (Type::Pair(to), Type::Float(Format::F32), None) => {
            let (to, from) = (mode(to), mode(Format::F32));
            operands.map(move |[high, low]| to.write(from.read(high).into()) << 16 | to.write(from.read(low).into()))
        }
        _ => not_simulated(),
    }
}
