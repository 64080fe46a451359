//! Vectorised loops over f32 and bf16, shared among the threads of the current rayon pool.

mod activation;
mod attention;
mod attention_head;
mod convolution;
mod decode;
mod delta;
mod delta_chunk;
mod element;
mod experts;
mod gate;
mod math;
mod matrix;
#[allow(unsafe_code)]
mod memory;
mod norm;
mod optimizer;
mod packing;
#[allow(unsafe_code)]
mod prefetch;
mod product;
mod simd;
#[allow(unsafe_code)]
mod tiles;
#[allow(unsafe_code)]
mod transpose;

use std::f32::consts::LOG2_E;
use std::marker::PhantomData;
use std::ops::Range;

use candle_core::{Device, Result, Tensor};
use rayon::prelude::*;

pub use self::element::{Element, change_in_place};
use self::element::{from_vec, read, widened, write};
use self::math::{add, convert, exp2, largest, rows_per_task, sum};
pub use self::matrix::Matrix;
pub(crate) use self::memory::unset;
pub use self::product::product;
pub(crate) use self::product::scratch_elements;
use self::simd::vectorized;
pub use self::tiles::{Mode, Output};
use crate::{
    Activation, AdamWUpdate, Affine, Attended, Attention, Backend, Buffer, Cache, Columns, DeltaGradients, DeltaRule,
    Gate, Grouped, HeadNorm, Kernels, Mask, NONE, Norm, NormExtras, Recurred, Rotation, Routed, Routing, Rows, Sum,
};

/// The backend for activations and weights of type `T`. Gradient sums and the optimizer's tensors are f32.
pub(crate) struct Cpu<T>(PhantomData<T>);

impl<T> Cpu<T> {
    pub const KERNELS: Self = Self(PhantomData);
}

/// The weight as `[inputs, outputs]`.
fn weight_matrix<'a, T>(map: &Affine, values: &'a [T]) -> Matrix<'a, T> {
    let stored = Matrix::new(values, map.weight.width());
    if map.inputs_first { stored } else { stored.t() }
}

/// Calls `change` with each row's number and its elements. It must be `#[inline(always)]` to be vectorised.
fn change_rows<T: Element>(mut buffer: Buffer, change: impl Fn(usize, &mut [T]) + Sync) -> Result<Buffer> {
    let (width, task) = (buffer.width(), rows_per_task(buffer.width()));
    write::<T>(&mut buffer)?.par_chunks_mut(task * width).enumerate().for_each(|(index, rows)| {
        vectorized!(for (number, row) in (index * task..).zip(rows.chunks_exact_mut(width)) {
            change(number, row);
        });
    });
    Ok(buffer)
}

/// Calls `add` with a sum's elements. An empty sum gets no zeros: under [`Mode::Set`], `add` must write every element.
fn add_products(sum: &mut Sum, add: impl FnOnce(&mut [f32], Mode)) -> Result<()> {
    let (value, mode) = match sum.value.take() {
        Some(value) => (value, Mode::Add),
        None => (Tensor::from_vec(unset::<f32>(sum.like.elem_count()), sum.like.shape(), &Device::Cpu)?, Mode::Set),
    };
    change_in_place(sum.value.insert(value), |values| add(values, mode))
}

impl<T: Element> Kernels for Cpu<T> {
    fn add(&self, mut a: Buffer, b: &Buffer) -> Result<Buffer> {
        let (to, from, task) = (write::<T>(&mut a)?, read::<T>(b)?, rows_per_task(1));
        to.par_chunks_mut(task).zip(from.par_chunks(task)).for_each(|(to, from)| vectorized!(add(to, from)));
        Ok(a)
    }

    fn linear(&self, input: &Buffer, maps: &[Affine]) -> Result<Buffer> {
        let (rows, outputs) = (input.rows(), maps.last().map_or(0, |map| map.columns.end));
        let mut output = unset::<T>(rows * outputs);
        let (x, mut out) = (read::<T>(input)?, Output::new(&mut output, outputs));
        for map in maps {
            let (weight, bias) = (read::<T>(&map.weight)?, map.bias.as_ref().map(read::<T>).transpose()?);
            let (out, bias) = (out.part(0..rows, map.columns.clone()), bias.as_deref().map(widened));
            let mode = bias.as_deref().map_or(Mode::Set, Mode::Biased);
            product(out, Matrix::new(&x, input.width()), weight_matrix(map, &weight), mode);
        }
        Ok(from_vec(output, rows, outputs))
    }

    fn add_product(&self, mut output: Buffer, input: &Buffer, map: &Affine) -> Result<Buffer> {
        let (x, weight, width) = (read::<T>(input)?, read::<T>(&map.weight)?, output.width());
        let mut out = Output::new(write::<T>(&mut output)?, width);
        let out = out.part(0..input.rows(), map.columns.clone());
        product(out, Matrix::new(&x, input.width()), weight_matrix(map, &weight), Mode::Add);
        Ok(output)
    }

    fn linear_backward(&self, gradient: &Buffer, maps: &[Affine]) -> Result<Buffer> {
        let (dy, inputs) = (read::<T>(gradient)?, maps[0].inputs());
        let mut dx = unset::<T>(gradient.rows() * inputs);
        for (index, map) in maps.iter().enumerate() {
            let (weight, mode) = (read::<T>(&map.weight)?, if index == 0 { Mode::Set } else { Mode::Add });
            let dy = Matrix::new(&dy, gradient.width()).columns(map.columns.clone());
            product(Output::new(&mut dx, inputs), dy, weight_matrix(map, &weight).t(), mode);
        }
        Ok(from_vec(dx, gradient.rows(), inputs))
    }

    fn add_weight_gradient(&self, input: &Buffer, gradient: &Buffer, map: &Affine, sum: &mut Sum) -> Result<()> {
        let (x, dy) = (read::<T>(input)?, read::<T>(gradient)?);
        let (x, dy) = (Matrix::new(&x, input.width()), Matrix::new(&dy, gradient.width()).columns(map.columns.clone()));
        let (left, right) = if map.inputs_first { (x, dy) } else { (dy, x) };
        add_products(sum, |sum, mode| product(Output::new(sum, map.weight.width()), left.t(), right, mode))
    }

    fn add_column_sums(&self, values: &Buffer, columns: Range<usize>, sum: &mut Sum) -> Result<()> {
        let (width, values) = (values.width(), read::<T>(values)?);
        change_in_place::<f32, _>(sum.or_zeros()?, |sum| {
            vectorized!(for row in values.chunks_exact(width) {
                add(sum, &row[columns.clone()]);
            });
        })
    }

    fn norm(&self, input: Buffer, addend: Option<&Buffer>, norm: &Norm) -> Result<(Buffer, Buffer)> {
        let input = if let Some(addend) = addend { self.add(input, addend)? } else { input };
        let output = norm::forward::<T>(&input, norm)?;
        Ok((input, output))
    }

    fn norm_backward(
        &self,
        input: &Buffer,
        gradient: Buffer,
        norm: &Norm,
        extras: NormExtras,
    ) -> Result<(Buffer, Option<Buffer>)> {
        norm::backward::<T>(input, gradient, norm, extras)
    }

    fn norm_heads(&self, values: Buffer, norm: &HeadNorm) -> Result<Buffer> {
        norm::heads_forward::<T>(values, norm)
    }

    fn norm_heads_backward(
        &self,
        input: &Buffer,
        gradient: Buffer,
        norm: &HeadNorm,
        sum: Option<&mut Sum>,
    ) -> Result<Buffer> {
        norm::heads_backward::<T>(input, gradient, norm, sum)
    }

    fn activate(&self, input: &Buffer, activation: Activation) -> Result<Buffer> {
        activation::forward::<T>(input, activation)
    }

    fn activate_backward(&self, input: Buffer, gradient: Buffer, activation: Activation) -> Result<(Buffer, Buffer)> {
        activation::backward::<T>(input, gradient, activation)
    }

    fn split(&self, values: &Buffer, columns: &Columns) -> Result<[Buffer; 2]> {
        gate::split::<T>(values, columns)
    }

    fn merge(&self, parts: [&Buffer; 2], columns: &Columns) -> Result<Buffer> {
        gate::merge::<T>(parts, columns)
    }

    fn gate(&self, values: Buffer, gates: &Buffer, gate: Gate) -> Result<Buffer> {
        gate::forward::<T>(values, gates, gate)
    }

    fn gate_backward(&self, values: Buffer, gates: Buffer, gradient: Buffer, gate: Gate) -> Result<[Buffer; 3]> {
        gate::backward::<T>(values, gates, gradient, gate)
    }

    fn rotate(&self, values: Buffer, rotation: &Rotation, rows: &Rows) -> Result<Buffer> {
        let (table, width) = (read::<f32>(&rotation.table)?, rotation.table.width());
        let (table, direction) = (Matrix::new(&table, width), if rotation.reverse { -1.0 } else { 1.0 });
        change_rows::<T>(
            values,
            #[inline(always)]
            |token, vector| {
                let (cosines, sines) = table.row(rows.locate(token).1).split_at(width / 2);
                for head in vector.chunks_exact_mut(rotation.head_width).take(rotation.heads) {
                    let (firsts, seconds) = head.split_at_mut(width / 2);
                    for (((first, second), cos), sin) in firsts.iter_mut().zip(seconds).zip(cosines).zip(sines) {
                        let (x, y, sin) = (first.widen(), second.widen(), sin * direction);
                        (*first, *second) = (T::narrow(x * cos - y * sin), T::narrow(y * cos + x * sin));
                    }
                }
            },
        )
    }

    fn dropout(&self, values: Buffer, mask: Mask, rows: &Rows) -> Result<Buffer> {
        let channels = mask.channels(values.width());
        change_rows::<T>(
            values,
            #[inline(always)]
            |token, vector| {
                let ((place, position), mask) = (rows.locate(token), mask);
                let (factor, offset) = mask.factor_and_offset(place, 0, position);
                for (value, &channel) in vector.iter_mut().zip(&channels) {
                    *value = T::narrow(value.widen() * mask.multiplier(factor, offset, channel));
                }
            },
        )
    }

    fn attention(
        &self,
        input: &Buffer,
        attention: &Attention,
        rows: &Rows,
        cache: Option<&mut Cache>,
    ) -> Result<Attended> {
        attention::forward::<T>(input, attention, rows, cache)
    }

    fn attention_backward(
        &self,
        input: &Buffer,
        attended: &Attended,
        gradient: &Buffer,
        attention: &Attention,
        rows: &Rows,
        cache: Option<&mut Cache>,
    ) -> Result<Buffer> {
        attention::backward::<T>(input, attended, gradient, attention, rows, cache)
    }

    fn add_sinks(&self, attended: Attended, sinks: &Buffer) -> Result<Attended> {
        attention::add_sinks::<T>(attended, sinks)
    }

    fn add_sinks_gradient(&self, attended: &Attended, gradient: &Buffer, sinks: &Buffer, sum: &mut Sum) -> Result<()> {
        attention::add_sinks_gradient::<T>(attended, gradient, sinks, sum)
    }

    fn convolve(&self, input: &Buffer, weight: &Buffer, rows: &Rows) -> Result<Buffer> {
        convolution::forward::<T>(input, weight, rows)
    }

    fn convolve_backward(
        &self,
        input: &Buffer,
        gradient: Buffer,
        weight: &Buffer,
        rows: &Rows,
        sum: Option<&mut Sum>,
    ) -> Result<Buffer> {
        convolution::backward::<T>(input, gradient, weight, rows, sum)
    }

    fn delta_rule(&self, input: &Buffer, rule: &DeltaRule, rows: &Rows, first: Option<&Buffer>) -> Result<Recurred> {
        delta::forward::<T>(input, rule, rows, first)
    }

    fn delta_rule_backward(
        &self,
        input: &Buffer,
        states: &Buffer,
        gradient: &Buffer,
        rule: &DeltaRule,
        rows: &Rows,
        of_last: Option<&Buffer>,
    ) -> Result<DeltaGradients> {
        delta::backward::<T>(input, states, gradient, rule, rows, of_last)
    }

    fn grouped_product(&self, onto: Option<Buffer>, input: Routed, map: &Grouped, routing: &Routing) -> Result<Buffer> {
        experts::multiply::<T>(onto, input, map, routing)
    }

    fn add_grouped_gradient(&self, left: Routed, right: Routed, routing: &Routing, sum: &mut Sum) -> Result<()> {
        experts::add_gradient::<T>(left, right, routing, sum)
    }

    fn collect(&self, values: &Buffer, routing: &Routing) -> Result<Buffer> {
        experts::collect::<T>(values, routing)
    }

    fn gather(&self, table: &Buffer, indices: &[u32]) -> Result<Buffer> {
        let (width, table) = (table.width(), read::<T>(table)?);
        let mut output = Vec::with_capacity(indices.len() * width);
        indices.iter().for_each(|&index| output.extend_from_slice(&table[index as usize * width..][..width]));
        Ok(from_vec(output, indices.len(), width))
    }

    fn scatter(&self, mut target: Buffer, indices: &[u32], values: &Buffer) -> Result<Buffer> {
        let (width, to) = (values.width(), write::<T>(&mut target)?);
        for (&index, row) in indices.iter().zip(read::<T>(values)?.chunks_exact(width)) {
            to[index as usize * width..][..width].copy_from_slice(row);
        }
        Ok(target)
    }

    fn add_to_rows(&self, values: &Buffer, indices: &[u32], sum: &mut Sum) -> Result<()> {
        let (width, values) = (values.width(), read::<T>(values)?);
        change_in_place::<f32, _>(sum.or_zeros()?, |sum| {
            vectorized!(for (&index, row) in indices.iter().zip(values.chunks_exact(width)) {
                if index != NONE {
                    add(&mut sum[index as usize * width..], row);
                }
            });
        })
    }

    fn cross_entropy(&self, mut logits: Buffer, targets: &[u32]) -> Result<(Tensor, Buffer)> {
        let (classes, task) = (logits.width(), rows_per_task(logits.width()));
        let of_task = |powers: &mut Vec<f32>, (rows, targets): (&mut [T], &[u32])| {
            let mut loss = 0.0;
            vectorized!(for (row, &target) in rows.chunks_exact_mut(classes).zip(targets) {
                if target == NONE {
                    row.fill(T::narrow(0.0));
                    continue;
                }
                convert(powers, row);
                let (shift, target) = (largest(powers), target as usize);
                for power in powers.iter_mut() {
                    *power = exp2((*power - shift) * LOG2_E);
                }
                let total = sum(powers);
                loss += f64::from(shift - row[target].widen() + total.ln());
                powers[target] -= total;
                let inverse = total.recip();
                for (slope, power) in row.iter_mut().zip(powers.iter()) {
                    *slope = T::narrow(power * inverse);
                }
            });
            loss
        };
        let tasks = write::<T>(&mut logits)?.par_chunks_mut(task * classes).zip(targets.par_chunks(task));
        let losses: Vec<f64> = tasks.map_init(|| vec![0.0; classes], of_task).collect();
        Ok((Tensor::new(losses.iter().sum::<f64>() as f32, &Device::Cpu)?, logits))
    }

    fn backend(&self) -> Backend {
        Backend::Cpu
    }

    fn adamw(&self, updates: &[AdamWUpdate]) -> Result<()> {
        updates.iter().try_for_each(optimizer::adamw)
    }

    fn sum_of_squares(&self, tensors: &[Tensor]) -> Result<Tensor> {
        optimizer::sum_of_squares(tensors)
    }
}
