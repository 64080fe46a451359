//! Convolutions of any number of dimensions, as matrix products of windows.
//!
//! Three products serve a convolution and its transpose. None adds to an element twice, so a GPU needs no atomics:
//!
//! | | Convolution | Transposed |
//! |---|---|---|
//! | Output | `to_windows` | `to_elements` |
//! | Input's gradient | `to_elements` | `to_windows` |
//! | Weight's gradient | `to_weight` | `to_weight` |

use candle_core::{Result, Tensor, bail};
use girandole_kernels::check_size;
use girandole_runtime::with_backward;

use super::ops::broadcast_add;
use super::windows::{Axis, Window, elements_of_windows, select, windows_of_elements};
use super::{factor, wide_dtype, widen};

/// Windows take the input's memory again for each tap, so they are made for a few rows at a time: at most this many
/// times the input, unless they are small anyway.
const MOST_COPIES: usize = 4;
const FEW_ELEMENTS: usize = 1 << 18;

#[derive(Clone, Copy)]
pub(super) struct Settings {
    pub dimensions: usize,
    pub stride: usize,
    pub padding: usize,
    pub dilation: usize,
    pub groups: usize,
    /// Only a transposed convolution has this.
    pub output_padding: Option<usize>,
}

pub(super) fn convolve(input: &Tensor, weight: &Tensor, bias: Option<&Tensor>, settings: Settings) -> Result<Tensor> {
    let Settings { stride, padding, dilation, groups, output_padding, .. } = settings;
    let (outputs, is_transposed) = (output_channels(input, weight, bias, settings)?, output_padding.is_some());
    let axis = |(&length, &size): (&usize, &usize)| {
        let window = Window { size, stride, padding, dilation };
        output_padding.map_or_else(|| window.over(length), |more| window.under(length, more))
    };
    let axes = input.dims()[2..].iter().zip(&weight.dims()[2..]).map(axis).collect::<Result<Vec<_>>>()?;
    let lengths = axes.iter().map(|axis| if is_transposed { axis.elements } else { axis.windows });
    let dims: Vec<_> = [input.dims()[0], outputs].into_iter().chain(lengths).collect();
    check_size("a convolution's output", &dims, input.device())?;

    let (input, taps) = (input.flatten_from(2)?, weight.dims()[2..].iter().product::<usize>());
    let weight = weight.reshape((groups, weight.dims()[0] / groups, weight.dims()[1], taps))?;
    let [forward, backward] = if is_transposed { [to_elements, to_windows] } else { [to_windows, to_elements] };
    let output = forward(&input.detach(), &weight.detach(), &axes)?;
    let wanted = [input.track_op(), weight.track_op()];
    let output = with_backward([&input, &weight], output, move |[input, weight], gradient| {
        let [elements, windows] = if is_transposed { [gradient, input] } else { [input, gradient] };
        Ok([
            wanted[0].then(|| backward(gradient, weight, &axes)).transpose()?,
            wanted[1].then(|| to_weight(elements, windows, weight, &axes)).transpose()?,
        ])
    })?;
    match bias {
        Some(bias) => broadcast_add(&output, &bias.reshape((outputs, 1))?)?.reshape(dims),
        None => output.reshape(dims),
    }
}

/// Also checks that the tensors fit each other.
fn output_channels(input: &Tensor, weight: &Tensor, bias: Option<&Tensor>, settings: Settings) -> Result<usize> {
    let (rank, groups, given, of_weight) = (settings.dimensions + 2, settings.groups, input.dims(), weight.dims());
    if of_weight.len() != rank || weight.elem_count() == 0 || groups == 0 || !of_weight[0].is_multiple_of(groups) {
        bail!("a {}-d convolution with {groups} groups cannot have a weight of {of_weight:?}", settings.dimensions);
    }
    let [inputs, outputs] = match settings.output_padding {
        Some(_) => [of_weight[0], of_weight[1] * groups],
        None => [of_weight[1] * groups, of_weight[0]],
    };
    if given.len() != rank || given[1] != inputs || input.dtype() != weight.dtype() {
        let (lengths, dtype) = (if rank == 3 { "length" } else { "height, width" }, weight.dtype());
        bail!("a convolution takes {dtype:?} of [rows, {inputs}, {lengths}], but got {:?} of {given:?}", input.dtype());
    }
    if let Some(odd) = bias.filter(|bias| bias.dims() != [outputs]) {
        bail!("a convolution with {outputs} output channels cannot have a bias of {:?}", odd.dims());
    }
    Ok(outputs)
}

/// From `[rows, channels, elements]` to `[rows, channels, windows]`. The weight is `[groups, channels of windows,
/// channels of elements, taps]`.
fn to_windows(elements: &Tensor, weight: &Tensor, axes: &[Axis]) -> Result<Tensor> {
    product(elements, &elements_of_windows(axes, weight.device())?, &weight.permute((0, 3, 2, 1))?)
}

fn to_elements(windows: &Tensor, weight: &Tensor, axes: &[Axis]) -> Result<Tensor> {
    product(windows, &windows_of_elements(axes, weight.device())?, &weight.permute((0, 3, 1, 2))?)
}

/// `weight` is `[groups, taps, inputs, outputs]`.
fn product(input: &Tensor, table: &Tensor, weight: &Tensor) -> Result<Tensor> {
    let ((groups, taps, inputs, outputs), places) = (weight.dims4()?, table.dims()[0]);
    let matrix = factor(weight)?.reshape((groups, taps * inputs, outputs))?.contiguous()?;
    let of_rows = |(start, rows)| {
        let output = gather(&input.narrow(0, start, rows)?, table, groups)?.matmul(&matrix)?.to_dtype(input.dtype())?;
        output.reshape((groups, rows, places, outputs))?.permute((1, 0, 3, 2))?.reshape((
            rows,
            groups * outputs,
            places,
        ))
    };
    match row_runs(input, table).map(of_rows).collect::<Result<Vec<_>>>()? {
        parts if parts.is_empty() => Tensor::zeros((0, groups * outputs, places), input.dtype(), input.device()),
        parts => Tensor::cat(&parts, 0),
    }
}

/// The gradient of a weight like `weight`.
fn to_weight(elements: &Tensor, windows: &Tensor, weight: &Tensor, axes: &[Axis]) -> Result<Tensor> {
    let ((groups, outputs, inputs, taps), device) = (weight.dims4()?, weight.device());
    let table = elements_of_windows(axes, device)?;
    let mut sum = Tensor::zeros((groups, taps * inputs, outputs), wide_dtype(weight.dtype()), device)?;
    for (start, rows) in row_runs(elements, &table) {
        let windows = channels_last(&windows.narrow(0, start, rows)?, groups)?.reshape((groups, (), outputs))?;
        sum = (sum + widen(&gather(&elements.narrow(0, start, rows)?, &table, groups)?.t()?.matmul(&windows)?)?)?;
    }
    sum.to_dtype(weight.dtype())?.reshape((groups, taps, inputs, outputs))?.permute((0, 3, 2, 1))
}

/// The first row and the number of rows of each run whose windows are made together.
fn row_runs(input: &Tensor, table: &Tensor) -> impl Iterator<Item = (usize, usize)> + use<> {
    let (rows, of_row) = (input.dims()[0], input.dims()[1] * table.elem_count());
    let most = (FEW_ELEMENTS.max(MOST_COPIES * input.elem_count()).min(1 << 30) / of_row).max(1);
    (0..rows).step_by(most).map(move |start| (start, most.min(rows - start)))
}

/// From `[rows, channels, length]` to `[groups, rows, length, a group's channels]`.
fn channels_last(input: &Tensor, groups: usize) -> Result<Tensor> {
    let (rows, channels, length) = input.dims3()?;
    factor(&input.reshape((rows, groups, channels / groups, length))?.permute((1, 0, 3, 2))?.contiguous()?)
}

/// For each group, a matrix with a row for each row of `input` and of the table, and a column for each tap and channel.
fn gather(input: &Tensor, table: &Tensor, groups: usize) -> Result<Tensor> {
    select(&channels_last(input, groups)?, table, 2)?.reshape((groups, input.dims()[0] * table.dims()[0], ()))
}
