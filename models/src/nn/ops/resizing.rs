//! Pooling and upsampling. Each picks its elements by index, for which candle's backward pass is right.

use candle_core::{D, Device, Result, Tensor, ToUsize2, bail};
use girandole_kernels::{NONE, check_size, upload};

use super::broadcast_mul;
use crate::nn::widened;
use crate::nn::windows::{Window, elements_of_windows, select};

/// The maximum of each window of `[rows, channels, height, width]`. Its gradient goes to the first maximum, as in
/// PyTorch. `size` is a number or a pair.
pub fn max_pool2d(input: &Tensor, size: impl ToUsize2) -> Result<Tensor> {
    let size = size.to_usize2();
    max_pool2d_with_stride(input, size, size)
}

/// [`max_pool2d`] for windows that overlap or leave gaps.
pub fn max_pool2d_with_stride<T: ToUsize2>(input: &Tensor, size: T, stride: T) -> Result<Tensor> {
    pool(input, size.to_usize2(), stride.to_usize2(), |planes, table| {
        let values = planes.detach();
        let constant = |value: Tensor, like: &Tensor| upload(&value, like.device())?.broadcast_as(like.shape());
        // A NaN counts as the maximum, so that it reaches the loss.
        let infinity = constant(Tensor::new(f32::INFINITY, &Device::Cpu)?.to_dtype(values.dtype())?, &values)?;
        let windows = windows_of(&values.ne(&values)?.where_cond(&infinity, &values)?, table)?;
        let is_maximum = windows.broadcast_eq(&windows.max_keepdim(D::Minus1)?)?;
        let nowhere = constant(Tensor::new(NONE, &Device::Cpu)?, &windows)?;
        let first = is_maximum.where_cond(&table.broadcast_as(windows.shape())?, &nowhere)?.min(D::Minus1)?;
        planes.gather(&first, 1)
    })
}

/// The mean of each window of `[rows, channels, height, width]`. `size` is a number or a pair.
pub fn avg_pool2d(input: &Tensor, size: impl ToUsize2) -> Result<Tensor> {
    let size = size.to_usize2();
    avg_pool2d_with_stride(input, size, size)
}

/// [`avg_pool2d`] for windows that overlap or leave gaps.
pub fn avg_pool2d_with_stride<T: ToUsize2>(input: &Tensor, size: T, stride: T) -> Result<Tensor> {
    pool(input, size.to_usize2(), stride.to_usize2(), |planes, table| windows_of(planes, table)?.mean(D::Minus1))
}

/// `reduce` gets `[rows * channels, elements]`, and the table of the windows.
fn pool(
    input: &Tensor,
    size: (usize, usize),
    stride: (usize, usize),
    reduce: impl FnOnce(&Tensor, &Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let (rows, channels, height, width) = input.dims4()?;
    let axes = [Window::plain(size.0, stride.0).over(height)?, Window::plain(size.1, stride.1).over(width)?];
    resize(input, [rows, channels, axes[0].windows, axes[1].windows].into(), |planes| {
        reduce(&planes, &elements_of_windows(&axes, input.device())?)
    })
}

fn windows_of(planes: &Tensor, table: &Tensor) -> Result<Tensor> {
    select(planes, table, 1)?.reshape([&planes.dims()[..1], table.dims()].concat())
}

/// Calls `compute` with `[rows * channels, elements]` in at least f32, and gives its result the shape `dims`.
fn resize(input: &Tensor, dims: Vec<usize>, compute: impl FnOnce(Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let elements = |dims: &[usize]| dims[2..].iter().copied().fold(1, usize::saturating_mul);
    if ![input.dims(), &dims].iter().all(|dims| (1..NONE as usize).contains(&elements(dims))) {
        bail!("{:?} cannot be resized to {dims:?}: a channel has from 1 to 2^32 elements", input.dims());
    }
    check_size("the resized tensor", &dims, input.device())?;
    if input.elem_count() == 0 {
        return input.reshape(dims);
    }
    widened(input, |input| compute(input.reshape((dims[0] * dims[1], ()))?)?.reshape(dims))
}

/// Resizes `[rows, channels, length]` to this length, by repeating or dropping elements.
pub fn upsample_nearest1d(input: &Tensor, length: usize) -> Result<Tensor> {
    let (rows, channels, from) = input.dims3()?;
    resize(input, vec![rows, channels, length], |planes| pick(&planes, nearest(from, length)))
}

/// Resizes `[rows, channels, height, width]` to this height and width, by repeating or dropping elements.
pub fn upsample_nearest2d(input: &Tensor, height: usize, width: usize) -> Result<Tensor> {
    let (rows, channels, from_height, from_width) = input.dims4()?;
    let line = |line| nearest(from_width, width).map(move |column| line * from_width + column);
    resize(input, vec![rows, channels, height, width], |planes| {
        pick(&planes, nearest(from_height, height).flat_map(line))
    })
}

/// The elements that candle's forward pass picks.
fn nearest(from: usize, to: usize) -> impl Iterator<Item = usize> {
    (0..to).map(move |at| ((at as f64 * (from as f64 / to as f64)) as usize).min(from - 1))
}

/// Along the second dimension.
fn pick(input: &Tensor, indices: impl Iterator<Item = usize>) -> Result<Tensor> {
    let indices = Tensor::from_iter(indices.map(|index| index as u32), &Device::Cpu)?;
    select(input, &upload(&indices, input.device())?, 1)
}

/// Resizes `[rows, channels, height, width]` to this height and width, by interpolating between neighbours.
pub fn upsample_bilinear2d(input: &Tensor, height: usize, width: usize, align_corners: bool) -> Result<Tensor> {
    let (_, _, from_height, from_width) = input.dims4()?;
    let steps = [from_height as f64 / height as f64, from_width as f64 / width as f64];
    bilinear(input, [height, width], (!align_corners).then_some(steps))
}

/// [`upsample_bilinear2d`] by a factor for each dimension, as with PyTorch's `scale_factor`.
pub fn upsample_bilinear2d_with_scale(
    input: &Tensor,
    of_height: f64,
    of_width: f64,
    align_corners: bool,
) -> Result<Tensor> {
    let (_, _, height, width) = input.dims4()?;
    let to = [(height as f64 * of_height) as usize, (width as f64 * of_width) as usize];
    if to == [height, width] {
        return Ok(input.clone());
    }
    bilinear(input, to, (!align_corners).then_some([of_height.recip(), of_width.recip()]))
}

/// `steps` are the input's elements for each of the output's. With none, the corners are aligned.
fn bilinear(input: &Tensor, [height, width]: [usize; 2], steps: Option<[f64; 2]>) -> Result<Tensor> {
    let (rows, channels, _, from_width) = input.dims4()?;
    resize(input, vec![rows, channels, height, width], |planes| {
        let lines = interpolate(&planes.reshape(((), from_width, 1))?, width, steps.map(|steps| steps[1]))?;
        interpolate(&lines.reshape((rows * channels, (), width))?, height, steps.map(|steps| steps[0]))
    })
}

/// Along the second of three dimensions.
fn interpolate(input: &Tensor, to: usize, step: Option<f64>) -> Result<Tensor> {
    let last = input.dims()[1] - 1;
    let place = |at: usize| match step {
        Some(step) => (step * (at as f64 + 0.5) - 0.5).clamp(0.0, last as f64),
        None => (at * last) as f64 / (to - 1).max(1) as f64,
    };
    let side = |index: &dyn Fn(f64) -> usize, share: &dyn Fn(f64) -> f64| {
        let shares = Tensor::from_iter((0..to).map(place).map(share), &Device::Cpu)?.to_dtype(input.dtype())?;
        let shares = upload(&shares, input.device())?.unsqueeze(1)?;
        broadcast_mul(&pick(input, (0..to).map(place).map(index))?, &shares)
    };
    side(&|at| at as usize, &|at| 1.0 - at.fract())? + side(&|at| (at as usize + 1).min(last), &f64::fract)?
}
