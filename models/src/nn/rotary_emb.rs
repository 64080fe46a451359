//! What replaces `candle_nn::rotary_emb`, whose fused operations cut the graph.
//!
//! `cos` and `sin` are `[positions, width / 2]`, or `[rows, positions, width / 2]`.

use candle_core::{Result, Tensor, bail};

use super::{widen, widened};

/// Rotates `[rows, heads, length, width]`, pairing the two halves of each vector.
pub fn rope(input: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rotate(input, cos, sin, false)
}

/// As [`rope`], pairing neighbours.
pub fn rope_i(input: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rotate(input, cos, sin, true)
}

/// As [`rope`], for `[rows, length, heads, width]`.
pub fn rope_thd(input: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rotate(&input.transpose(1, 2)?, cos, sin, false)?.transpose(1, 2)?.contiguous()
}

fn rotate(input: &Tensor, cos: &Tensor, sin: &Tensor, interleaved: bool) -> Result<Tensor> {
    let (rows, heads, length, width) = input.dims4()?;
    let half = width / 2;
    let table = |table: &Tensor| match *table.dims() {
        [positions, pairs] if positions >= length && 2 * pairs == width => widen(&table.narrow(0, 0, length)?),
        [own_rows, positions, pairs] if own_rows == rows && positions >= length && 2 * pairs == width => {
            widen(&table.narrow(1, 0, length)?.unsqueeze(1)?)
        }
        _ => bail!("angles of {:?} do not fit {rows} rows of {length} vectors of width {width}", table.dims()),
    };
    let (cos, sin) = (table(cos)?, table(sin)?);
    let (pairs, dim) = if interleaved { ([half, 2], 4) } else { ([2, half], 3) };
    widened(input, |input| {
        let paired = input.reshape((rows, heads, length, pairs[0], pairs[1]))?;
        let (a, b) = (paired.get_on_dim(dim, 0)?, paired.get_on_dim(dim, 1)?);
        let first = (a.broadcast_mul(&cos)? - b.broadcast_mul(&sin)?)?;
        let second = (a.broadcast_mul(&sin)? + b.broadcast_mul(&cos)?)?;
        Tensor::stack(&[first, second], dim)?.reshape(input.shape())
    })
}
