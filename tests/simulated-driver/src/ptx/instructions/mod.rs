//! What each instruction does, a family to a file.

mod compare;
mod convert;
mod float;
mod integer;
mod memory;
mod moves;
mod tensor_cores;
mod warp_wide;

use super::Result;
use super::kernel::Effect;
use super::operands::Operands;
use super::types::Type;

pub fn decode(operands: &mut Operands) -> Result<Effect> {
    match operands.name {
        "mov" => moves::mov(operands),
        "selp" => moves::select(operands),
        "cvta" => moves::convert_address(operands),
        "cvt" => convert::convert(operands),
        "setp" => compare::set_predicate(operands),
        "set" => compare::set(operands),
        "ld" => memory::load(operands),
        "st" => memory::store(operands),
        "atom" | "red" => memory::atomic(operands),
        "cp" => memory::async_copy(operands),
        "bar" | "barrier" => warp_wide::barrier(operands),
        "shfl" => warp_wide::shuffle(operands),
        "vote" => warp_wide::vote(operands),
        "ldmatrix" => tensor_cores::load_matrices(operands),
        "mma" => tensor_cores::multiply(operands),
        _ => match operands.ty()? {
            Type::Predicate => compare::logic(operands),
            Type::Integer(integer) => integer::arithmetic(operands, integer),
            Type::Float(format) => float::arithmetic(operands, format, false),
            Type::Pair(format) => float::arithmetic(operands, format, true),
        },
    }
}
