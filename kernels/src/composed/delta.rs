//! DeltaNet by its definition, a token at a time, with the gradients that candle finds.

use std::ops::Range;

use candle_core::{Result, Tensor, Var};

use super::{columns, narrow, sigmoid, wide};
use crate::delta::CHUNK;
use crate::{Buffer, DeltaGradients, DeltaHeads, DeltaRule, Recurred, Rows, Sum};

/// The gradients of `inputs`, given those of the outputs of `function`.
fn gradients<const N: usize, const M: usize>(
    inputs: [&Tensor; N],
    given: [&Tensor; M],
    function: impl FnOnce([&Tensor; N]) -> Result<[Tensor; M]>,
) -> Result<[Tensor; N]> {
    let inputs = inputs.iter().map(|input| Var::from_tensor(input)).collect::<Result<Vec<_>>>()?;
    let outputs = function(std::array::from_fn(|at| inputs[at].as_tensor()))?;
    let terms = outputs.iter().zip(given).map(|(output, given)| (output * given)?.sum_all());
    let store = Tensor::stack(&terms.collect::<Result<Vec<_>>>()?, 0)?.sum_all()?.backward()?;
    Ok(std::array::from_fn(|at| store.get(&inputs[at]).expect("each function uses all its inputs").detach()))
}

fn part(matrix: &Tensor, tokens: &Range<usize>) -> Result<Tensor> {
    matrix.narrow(0, tokens.start, tokens.len())
}

pub(super) fn convolve(input: &Tensor, weight: &Tensor, rows: &Rows) -> Result<Tensor> {
    let ((channels, taps), width) = (weight.dims2()?, input.dim(1)?);
    let of_row = |tokens: Range<usize>| {
        let padded = columns(&part(input, &tokens)?, 0..channels)?.pad_with_zeros(0, taps - 1, 0)?;
        let term = |tap| padded.narrow(0, tap, tokens.len())?.broadcast_mul(&weight.narrow(1, tap, 1)?.t()?);
        let sum = (1..taps).try_fold(term(0)?, |sum, tap| sum + term(tap)?)?;
        sigmoid(&sum)? * sum
    };
    let own = rows.spans().map(|(_, tokens)| tokens).filter(|tokens| !tokens.is_empty());
    let convolved = Tensor::cat(&own.map(of_row).collect::<Result<Vec<_>>>()?, 0)?;
    if channels == width { Ok(convolved) } else { Tensor::cat(&[convolved, columns(input, channels..width)?], 1) }
}

pub(super) fn convolve_backward(
    input: &Buffer,
    gradient: &Buffer,
    weight: &Buffer,
    rows: &Rows,
    sum: Option<&mut Sum>,
) -> Result<Buffer> {
    let function = |[input, weight]: [&Tensor; 2]| Ok([convolve(input, weight, rows)?]);
    let [of_input, of_weight] = gradients([&wide(input)?, &wide(weight)?], [&wide(gradient)?], function)?;
    sum.map_or(Ok(()), |sum| sum.add(&of_weight))?;
    narrow(&of_input, input)
}

/// The outputs of some tokens, and the state after them. `log_rates` has a row for each.
fn recur(rule: &DeltaRule, [input, log_rates, state]: [&Tensor; 3]) -> Result<[Tensor; 2]> {
    let (shape @ DeltaHeads { heads, key_heads, key_width, value_width }, tokens) = (rule.shape, input.dim(0)?);
    let of_heads = |start: usize| {
        let own = columns(input, start..start + shape.keys())?.reshape((tokens, key_heads, 1, key_width))?;
        Tensor::cat(&vec![own; shape.group()], 2)?.reshape((tokens, heads, 1, key_width))
    };
    let (queries, keys) = (of_heads(0)?, of_heads(shape.keys())?);
    let values = columns(input, 2 * shape.keys()..shape.vectors())?.reshape((tokens, heads, 1, value_width))?;
    let strengths = sigmoid(&columns(input, shape.vectors()..shape.vectors() + heads)?)?;
    let a = columns(input, shape.vectors() + heads..shape.inputs())?.broadcast_add(&wide(&rule.biases)?)?;
    let shift = a.detach().relu()?;
    let softplus = (((a - &shift)?.exp()? + shift.neg()?.exp()?)?.log()? + shift)?;
    let decays = (log_rates.exp()? * softplus)?.neg()?.exp()?;

    let (mut state, mut outputs) = (state.reshape((heads, key_width, value_width))?, Vec::new());
    for token in 0..tokens {
        let (key, of_token) = (keys.get(token)?, |all: &Tensor| all.get(token)?.reshape((heads, 1, 1)));
        state = state.broadcast_mul(&of_token(&decays)?)?;
        let change = (values.get(token)? - key.matmul(&state)?)?.broadcast_mul(&of_token(&strengths)?)?;
        state = (state + key.reshape((heads, key_width, 1))?.matmul(&change)?)?;
        outputs.push(queries.get(token)?.matmul(&state)?.flatten_all()?);
    }
    Ok([Tensor::stack(&outputs, 0)?, state.flatten_to(1)?])
}

fn chunks(tokens: Range<usize>) -> impl DoubleEndedIterator<Item = Range<usize>> {
    tokens.clone().step_by(CHUNK).map(move |start| start..tokens.end.min(start + CHUNK))
}

/// Each token's own copy of the rates' logarithms, and what a row's state or its gradient starts as.
fn start(
    input: &Tensor,
    rule: &DeltaRule,
    given: Option<&Buffer>,
) -> Result<(Tensor, impl Fn(usize) -> Tensor + use<>)> {
    let DeltaHeads { heads, key_width, value_width, .. } = rule.shape;
    let zeros = Tensor::zeros((heads * key_width, value_width), input.dtype(), input.device())?;
    let given = given.map_or(Ok(zeros.clone()), wide)?;
    let log_rates = wide(&rule.log_rates)?.broadcast_as((input.dim(0)?, heads))?.contiguous()?;
    Ok((log_rates, move |row| if row == 0 { given.clone() } else { zeros.clone() }))
}

pub(super) fn forward(input: &Buffer, rule: &DeltaRule, rows: &Rows, first: Option<&Buffer>) -> Result<Recurred> {
    let (all, mut outputs, mut states, mut last) = (wide(input)?, Vec::new(), Vec::new(), None);
    let (log_rates, state_of) = start(&all, rule, first)?;
    for (row, (_, tokens)) in rows.spans().enumerate() {
        let mut state = state_of(row);
        for chunk in chunks(tokens) {
            let [output, next] = recur(rule, [&part(&all, &chunk)?, &part(&log_rates, &chunk)?, &state])?;
            outputs.push(output);
            states.push(std::mem::replace(&mut state, next));
        }
        last.get_or_insert(state);
    }
    let (output, states) = (narrow(&Tensor::cat(&outputs, 0)?, input)?, Buffer::of(&Tensor::cat(&states, 0)?)?);
    Ok(Recurred { output, states, last: Buffer::of(&last.expect("there is a row"))? })
}

pub(super) fn backward(
    input: &Buffer,
    states: &Buffer,
    gradient: &Buffer,
    rule: &DeltaRule,
    rows: &Rows,
    of_last: Option<&Buffer>,
) -> Result<DeltaGradients> {
    let (all, gradient, height) = (wide(input)?, wide(gradient)?, rule.shape.heads * rule.shape.key_width);
    let (log_rates, gradient_of) = start(&all, rule, of_last)?;
    let (mut left, mut of_state, mut found) = (states.rows(), gradient_of(0), [Vec::new(), Vec::new()]);
    for (row, (_, tokens)) in Vec::from_iter(rows.spans().enumerate()).into_iter().rev() {
        of_state = gradient_of(row);
        for chunk in chunks(tokens).rev() {
            left -= height;
            let state = states.to_tensor()?.narrow(0, left, height)?;
            let inputs = [&part(&all, &chunk)?, &part(&log_rates, &chunk)?, &state];
            let [of_input, of_rates, earlier] =
                gradients(inputs, [&part(&gradient, &chunk)?, &of_state], |inputs| recur(rule, inputs))?;
            found.iter_mut().zip([of_input, of_rates]).for_each(|(all, own)| all.insert(0, own));
            of_state = earlier;
        }
    }
    let [of_input, log_rates] = found.map(|parts| narrow(&Tensor::cat(&parts, 0)?, input));
    Ok(DeltaGradients { input: of_input?, log_rates: log_rates?, first: Buffer::of(&of_state)? })
}
