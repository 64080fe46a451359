//! Launches of `cuda/copies.cu`.

use candle_core::{DType, Result};

use super::expect_dtype;
use super::launch::{Arguments, Gpu, Offset};
use crate::{Buffer, Placed, Stack, Sum};

/// The copies in one launch.
const MOST: usize = 63;

/// `rows` rows of `to` from `row` on get those of `from`, moved right by `shift` columns, and zeros where it has none.
pub struct Placement<'a> {
    pub to: &'a Buffer,
    pub row: usize,
    pub rows: usize,
    pub from: &'a Buffer,
    pub shift: isize,
}

pub fn place(gpu: &Gpu, placements: &[Placement]) -> Result<()> {
    let Some(dtype) = placements.first().map(|first| first.to.dtype()) else { return Ok(()) };
    let extend = |arguments: &mut Arguments, &Placement { to, row, from, shift, .. }: &Placement| {
        expect_dtype(dtype, [to, from])?;
        let to_start = Offset(to, row * to.width());
        arguments.extend(&[&to_start, from, &to.width(), &from.rows(), &from.width(), &shift.cast_unsigned()])
    };
    let kernel = (&*format!("place_{}", dtype.as_str()), MOST);
    gpu.launch_over_pieces(kernel, placements, |_, _| Ok(()), |own| own.rows * own.to.width(), extend)
}

pub fn stack(gpu: &Gpu, stacks: &[Stack]) -> Result<Vec<Buffer>> {
    let allocate = |stack: &Stack| gpu.allocate(stack.blocks[0].values.dtype(), stack.rows, stack.width);
    let (matrices, mut placements) = (stacks.iter().map(allocate).collect::<Result<Vec<_>>>()?, Vec::new());
    for (stack, to) in stacks.iter().zip(&matrices) {
        for (Placed { values: from, row, column }, rows) in stack.bands() {
            placements.push(Placement { to, row: *row, rows, from, shift: column.cast_signed() });
        }
    }
    place(gpu, &placements)?;
    Ok(matrices)
}

pub fn unstack(gpu: &Gpu, blocks: &[Placed], sums: &mut [Sum]) -> Result<()> {
    let targets = sums.iter_mut().map(|sum| gpu.target(sum)).collect::<Result<Vec<_>>>()?;
    let additions: Vec<_> = blocks.iter().zip(targets).collect();
    let extend = |arguments: &mut Arguments, (block, (sum, is_first)): &(&Placed, (Buffer, bool))| {
        let Placed { values, row, column } = block;
        expect_dtype(DType::F32, [values])?;
        let from = Offset(values, row * values.width() + column);
        arguments.extend(&[sum, &from, &sum.width(), &values.width(), &u64::from(*is_first)])
    };
    gpu.launch_over_pieces(("add_blocks", MOST), &additions, |_, _| Ok(()), |(_, (sum, _))| sum.count(), extend)
}
