//! Which elements each window of a convolution or a pool covers, as indices for `index_select`.

use candle_core::{Device, Result, Tensor, bail};
use girandole_kernels::{NONE, check_size, upload};

/// How windows slide along one dimension.
#[derive(Clone, Copy, Debug)]
pub(super) struct Window {
    pub size: usize,
    pub stride: usize,
    pub padding: usize,
    pub dilation: usize,
}

/// One dimension, with the windows along it.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    window: Window,
    pub elements: usize,
    pub windows: usize,
}

impl Window {
    pub fn plain(size: usize, stride: usize) -> Self {
        Self { size, stride, padding: 0, dilation: 1 }
    }

    /// From its first element to its last.
    fn span(self) -> Result<usize> {
        let Self { size, stride, padding, dilation } = self;
        if [size, stride, dilation].contains(&0) || size.max(stride).max(padding).max(dilation) >= 1 << 31 {
            bail!("a window's size, stride and dilation must be from 1 to 2^31, and its padding below that: {self:?}");
        }
        Ok(dilation * (size - 1) + 1)
    }

    /// As many windows as fit over `elements`.
    pub fn over(self, elements: usize) -> Result<Axis> {
        let span = self.span()?;
        match (elements + 2 * self.padding).checked_sub(span) {
            Some(rest) if elements > 0 => Ok(Axis { window: self, elements, windows: rest / self.stride + 1 }),
            _ => {
                bail!("a window that spans {span} does not fit {elements} elements with a padding of {}", self.padding)
            }
        }
    }

    /// The elements that `windows` cover, and `more` after them.
    pub fn under(self, windows: usize, more: usize) -> Result<Axis> {
        let span = self.span()?;
        let padded = windows.checked_sub(1).map(|steps| (steps * self.stride + span).saturating_add(more));
        match padded.and_then(|padded| padded.checked_sub(2 * self.padding)) {
            Some(elements) if elements > 0 => Ok(Axis { window: self, elements, windows }),
            _ => bail!("a transposed convolution of {windows} elements would have no output: {self:?}"),
        }
    }
}

impl Axis {
    /// The element at place `tap` of a window, unless that is padding.
    fn element(&self, window: usize, tap: usize) -> Option<usize> {
        let Window { stride, padding, dilation, .. } = self.window;
        (window * stride + tap * dilation).checked_sub(padding).filter(|&element| element < self.elements)
    }

    /// The window that has an element at its place `tap`.
    fn window(&self, element: usize, tap: usize) -> Option<usize> {
        let Window { stride, padding, dilation, .. } = self.window;
        let start = (element + padding).checked_sub(tap * dilation).filter(|start| start.is_multiple_of(stride))?;
        Some(start / stride).filter(|&window| window < self.windows)
    }
}

/// A table of `[windows, taps]`, with the index of each element in row-major order. candle selects zeros for padding.
pub(super) fn elements_of_windows(axes: &[Axis], device: &Device) -> Result<Tensor> {
    table(axes, |axis| [axis.windows, axis.elements], Axis::element, device)
}

/// The reverse: a table of `[elements, taps]`, with the index of each window.
pub(super) fn windows_of_elements(axes: &[Axis], device: &Device) -> Result<Tensor> {
    table(axes, |axis| [axis.elements, axis.windows], Axis::window, device)
}

/// `lengths` gives an axis's rows in the table, and the length of what is indexed.
fn table(
    axes: &[Axis],
    lengths: impl Fn(&Axis) -> [usize; 2],
    find: impl Fn(&Axis, usize, usize) -> Option<usize>,
    device: &Device,
) -> Result<Tensor> {
    let product = |of: &dyn Fn(&Axis) -> usize| axes.iter().map(of).fold(1, usize::saturating_mul);
    let (all_rows, all_taps) = (product(&|axis| lengths(axis)[0]), product(&|axis| axis.window.size));
    if all_rows.saturating_mul(all_taps).max(product(&|axis| lengths(axis)[1])) >= NONE as usize {
        bail!("the windows over one channel have 2^32 elements or more");
    }
    let (mut indices, mut taps) = (vec![0], 1);
    for axis in axes {
        let ([rows, length], size) = (lengths(axis), axis.window.size);
        let own: Vec<_> = (0..rows * size).map(|at| find(axis, at / size, at % size)).collect();
        let mut longer = Vec::with_capacity(indices.len() * own.len());
        for (outer, inner) in indices.chunks(taps).flat_map(|outer| own.chunks(size).map(move |inner| (outer, inner))) {
            for &outer in outer {
                let join = |inner: usize| outer * length as u32 + inner as u32;
                longer.extend(inner.iter().map(|inner| inner.filter(|_| outer != NONE).map_or(NONE, join)));
            }
        }
        (indices, taps) = (longer, taps * size);
    }
    upload(&Tensor::from_vec(indices, (all_rows, all_taps), &Device::Cpu)?, device)
}

/// Replaces a dimension of `input` by the elements that a table names, row after row.
pub(super) fn select(input: &Tensor, table: &Tensor, dim: usize) -> Result<Tensor> {
    let mut dims = input.dims().to_vec();
    dims[dim] = table.elem_count();
    check_size("the windows of a convolution or a pool", &dims, input.device())?;
    input.contiguous()?.index_select(&table.flatten_all()?, dim)
}
