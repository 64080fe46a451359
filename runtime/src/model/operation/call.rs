//! What an operation is told about its tensor.

use candle_core::{DType, Result, Tensor, bail};
use girandole_kernels::{COMPOSED, Kernels, Key, Rows};

use crate::model::Context;

/// What all the operations on one tensor share.
#[non_exhaustive]
pub struct Call<'a> {
    /// The layer's.
    pub context: &'a Context<'a>,
    /// For the tensor's device and dtype.
    pub kernels: &'static dyn Kernels,
    /// Which vectors belong to which row.
    pub rows: Rows,
    /// The tensor's dimensions before the width.
    dims: &'a [usize],
}

impl<'a> Call<'a> {
    /// For values of `dtype`, where `dims` are the dimensions before the width.
    pub fn new(dims: &'a [usize], dtype: DType, context: &'a Context) -> Result<Self> {
        let Some((&rows, within_row)) = dims.split_first() else {
            bail!("a layer takes rows of vectors, but got one vector or less");
        };
        let length: usize = within_row.iter().product();
        // Only the composed kernels take an empty tensor.
        let kernels = if rows * length == 0 { COMPOSED } else { context.kernels(dtype) };
        let unpadded = context.unpadded_rows().filter(|unpadded| unpadded.tokens() == rows * length).cloned();
        let padded = || Rows::after(context.spans()[0].start, (0..rows).map(|row| (context.row(row), length)));
        let rows = unpadded.unwrap_or_else(padded);
        Ok(Self { context, kernels, rows, dims })
    }

    /// For a tensor whose last dimension is the width.
    pub fn on(input: &'a Tensor, context: &'a Context) -> Result<Self> {
        match input.dims().split_last() {
            Some((&width, dims)) if width > 0 => Self::new(dims, input.dtype(), context),
            _ => bail!("a layer takes rows of vectors, but got the shape {:?}", input.dims()),
        }
    }

    /// The vectors as a dropout mask takes them. Each is known by its row and its coordinates, so that padding in any
    /// dimension moves no other vector's mask.
    pub fn mask_rows(&self) -> Rows {
        let tokens = self.context.unpadded_rows().filter(|unpadded| unpadded.tokens() == self.dims[0]);
        let [first, between @ .., length] = self.dims else { return self.rows.clone() };
        if between.is_empty() && tokens.is_none() {
            return self.rows.clone();
        }
        let lines: usize = between.iter().product();
        let place = |line: usize| {
            let index = line / lines;
            let (row, position) = tokens.map_or_else(|| (self.context.row(index), 0), |tokens| tokens.locate(index));
            let last_first =
                between.iter().rev().scan(line, |rest, size| Some(std::mem::replace(rest, *rest / size) % size));
            let moved = last_first.chain([position]).enumerate().filter(|&(_, coordinate)| coordinate > 0);
            let mix = |key: Key, (axis, coordinate)| key.with(axis as u64).with(coordinate as u64);
            let key = moved.fold(None, |key: Option<Key>, at| Some(mix(key.unwrap_or(Key::new(row as u64)), at)));
            // Kernels take places of 31 bits.
            key.map_or(row, |key| (key.bits() >> 33) as usize)
        };
        Rows::new((0..first * lines).map(|line| (place(line), *length)))
    }

    /// Where a token is, for an error message.
    pub fn describe_token(&self, token: usize) -> String {
        let (row, position) = self.rows.locate(token);
        format!("at position {position} of row {row} of the batch")
    }
}
