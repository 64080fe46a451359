//! `ldmatrix` and `mma`, which spread matrices over a warp's registers.
//!
//! Both work in tiles of 8 by 8 elements of 16 bits, one register a tile. Lane `l` holds the two elements of
//! row `l / 4` from column `l % 4 * 2` on.

use crate::floats::{Format, read_word};
use crate::ptx::Result;
use crate::ptx::kernel::{Effect, Operation};
use crate::ptx::operands::{Operands, not_simulated};
use crate::ptx::types::{Space, Type};
use crate::ptx::warp::{LANES, Lanes, Mask};

const TILE: usize = 8;

/// The row of a lane's two elements, and the column of the first.
fn place(lane: usize) -> (usize, usize) {
    (lane / 4, lane % 4 * 2)
}

fn by_whole_warp(operands: &mut Operands, operation: Operation) -> Effect {
    let checked: Operation = Box::new(move |warp, block, mask| match mask {
        Mask::MAX => operation(warp, block, mask),
        _ => Err("it needs all 32 lanes".into()),
    });
    Effect::Warp(checked, operands.symbols.constant(Mask::MAX.into()))
}

/// Each run of eight lanes gives the addresses of one tile's rows.
pub fn load_matrices(operands: &mut Operands) -> Result<Effect> {
    operands.require(&["sync", "aligned", "m8n8", "b16"])?;
    let (is_transposed, space, tiles) = (operands.flag("trans"), operands.space(), operands.vector()?);
    operands.require(&[&format!("x{}", tiles.len())])?;
    let rows = operands.address(space, 2 * TILE)?;
    let operation: Operation = Box::new(move |warp, block, _| {
        block.executed.loaded_matrices += tiles.len() as u64;
        let mut bytes = [[0; 2 * TILE]; LANES];
        for (lane, row) in bytes.iter_mut().enumerate().take(TILE * tiles.len()) {
            match rows.of(warp, lane) {
                place @ (Space::Shared, _) => block.load(warp, lane, place, row)?,
                _ => return Err(format!("lane {lane} gives an address outside shared memory")),
            }
        }
        for (tile, &register) in bytes.chunks_exact(TILE).zip(&tiles) {
            let element = |row: usize, column: usize| {
                let (row, column) = if is_transposed { (column, row) } else { (row, column) };
                read_word(&tile[row][2 * column..][..2])
            };
            warp.registers[register] = std::array::from_fn(|lane| {
                let (row, column) = place(lane);
                element(row, column) | element(row, column + 1) << 16
            });
        }
        Ok(())
    });
    Ok(by_whole_warp(operands, operation))
}

/// The elements of the tile in a register.
fn unpack(register: &Lanes, format: Format) -> [[f32; TILE]; TILE] {
    let mut tile = [[0.0; TILE]; TILE];
    for (lane, &bits) in register.iter().enumerate() {
        let (row, column) = place(lane);
        tile[row][column] = format.decode(bits) as f32;
        tile[row][column + 1] = format.decode(bits >> 16) as f32;
    }
    tile
}

/// `D = A B + C`, of 16 rows and 8 columns, over a depth of 8 or 16.
///
/// A's tiles go down and then along the depth. B's are transposed, and go along the depth. C and D have an f32 in each
/// of four registers: two for the upper tile, and two for the lower.
pub fn multiply(operands: &mut Operands) -> Result<Effect> {
    operands.require(&["sync", "aligned", "row", "col"])?;
    let Some(shape) = operands.one_of(&["m16n8k8", "m16n8k16"]) else { return not_simulated() };
    let format = match [operands.ty()?, operands.ty()?, operands.ty()?, operands.ty()?] {
        [Type::Float(Format::F32), Type::Float(a), Type::Float(b), Type::Float(Format::F32)]
            if a == b && a.bytes() == 2 =>
        {
            a
        }
        _ => return not_simulated(),
    };
    let (d, a, b, c) = (operands.vector()?, operands.vector()?, operands.vector()?, operands.vector()?);
    let depth = if shape == "m16n8k8" { 1 } else { 2 };
    if [d.len(), a.len(), b.len(), c.len()] != [4, 2 * depth, depth, 4] {
        return Err("the operands do not fit the shape".into());
    }
    let operation: Operation = Box::new(move |warp, block, _| {
        block.executed.matrix_products += 1;
        let mut sums = [[[0f32; TILE]; TILE]; 2];
        for (a, &b) in a.chunks_exact(2).zip(&b) {
            let columns = unpack(&warp.registers[b], format);
            let b: [[f32; TILE]; TILE] = std::array::from_fn(|k| columns.map(|column| column[k]));
            for (sums, &a) in sums.iter_mut().zip(a) {
                for (sums, row) in sums.iter_mut().zip(unpack(&warp.registers[a], format)) {
                    for (factor, b) in row.into_iter().zip(&b) {
                        sums.iter_mut().zip(b).for_each(|(sum, b)| *sum += factor * b);
                    }
                }
            }
        }
        let results: [Lanes; 4] = std::array::from_fn(|index| {
            std::array::from_fn(|lane| {
                let ((row, column), before) = (place(lane), f32::from_bits(warp.registers[c[index]][lane] as u32));
                (before + sums[index / 2][row][column + index % 2]).to_bits().into()
            })
        });
        d.iter().zip(results).for_each(|(&register, result)| warp.registers[register] = result);
        Ok(())
    });
    Ok(by_whole_warp(operands, operation))
}
