//! Which tokens of a microbatch belong to which row of the batch.

use std::ops::Range;
use std::sync::Arc;

/// The rows of a microbatch, whose tokens lie end to end. The first may be a slice that starts further on in its row.
#[derive(Clone, Debug)]
pub struct Rows(Arc<Table>);

#[derive(Debug, Default)]
struct Table {
    /// Each row's first token, and then the number of tokens.
    starts: Vec<usize>,
    /// Each row's place among all the rows of the step, which keys its dropout.
    places: Vec<usize>,
    earlier: usize,
    #[cfg(feature = "cuda")]
    on_device: std::sync::OnceLock<crate::Buffer>,
}

impl Rows {
    /// From each row's place in the step, and its length.
    pub fn new(rows: impl IntoIterator<Item = (usize, usize)>) -> Self {
        Self::after(0, rows)
    }

    /// The same, where the first row's first token is at the position `earlier`.
    pub fn after(earlier: usize, rows: impl IntoIterator<Item = (usize, usize)>) -> Self {
        let mut table = Table { starts: vec![0], earlier, ..Table::default() };
        for (place, length) in rows {
            table.starts.push(table.starts[table.places.len()] + length);
            table.places.push(place);
        }
        Self(Arc::new(table))
    }

    /// The number of rows.
    pub fn count(&self) -> usize {
        self.0.places.len()
    }

    /// The starts and then the places, which `upload` puts on the device the first time.
    #[cfg(feature = "cuda")]
    pub(crate) fn on_device(
        &self,
        upload: impl FnOnce(&[u32]) -> candle_core::Result<crate::Buffer>,
    ) -> candle_core::Result<&crate::Buffer> {
        if let Some(table) = self.0.on_device.get() {
            return Ok(table);
        }
        // Kernels count a row's positions in signed 32 bits.
        let narrow = |&number: &usize| i32::try_from(number).map(i32::cast_unsigned).map_err(candle_core::Error::wrap);
        let table = upload(&self.0.starts.iter().chain(&self.0.places).map(narrow).collect::<Result<Vec<_>, _>>()?)?;
        Ok(self.0.on_device.get_or_init(|| table))
    }

    /// The tokens of all rows.
    pub fn tokens(&self) -> usize {
        self.0.starts[self.0.places.len()]
    }

    /// The tokens of the longest row.
    pub fn longest(&self) -> usize {
        self.spans().map(|(_, tokens)| tokens.len()).max().unwrap_or(0)
    }

    /// The positions that the first row's tokens have in it.
    pub fn first_positions(&self) -> Range<usize> {
        self.0.earlier..self.0.earlier + self.0.starts.get(1).unwrap_or(&0)
    }

    /// One past the highest position of any token.
    pub fn end(&self) -> usize {
        self.longest().max(self.first_positions().end)
    }

    /// Each row's place in the step, and its tokens.
    pub fn spans(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        self.0.places.iter().zip(self.0.starts.windows(2)).map(|(&place, ends)| (place, ends[0]..ends[1]))
    }

    /// Each token's position in its row.
    pub fn positions(&self) -> impl Iterator<Item = u32> {
        let later_rows = self.spans().skip(1).flat_map(|(_, tokens)| 0..tokens.len());
        self.first_positions().chain(later_rows).map(|position| position as u32)
    }

    /// The tokens of the row that has this one.
    #[inline]
    pub(crate) fn around(&self, token: usize) -> Range<usize> {
        let row = self.0.starts.partition_point(|&start| start <= token) - 1;
        self.0.starts[row]..self.0.starts[row + 1]
    }

    /// The place of a token's row, and the token's position in it.
    #[inline]
    pub fn locate(&self, token: usize) -> (usize, usize) {
        let row = self.0.starts.partition_point(|&start| start <= token) - 1;
        (self.0.places[row], token - self.0.starts[row] + if row == 0 { self.0.earlier } else { 0 })
    }
}
