//! Holds an operation to PyTorch's answers in `tests/gradients/operations.jsonl`.

use std::panic::{AssertUnwindSafe, catch_unwind};

use girandole::candle_core::{DType, Device, Result, Tensor, Var};
use serde_json::Value;

/// A function of a case's inputs and settings.
pub type Operation = fn(&[Tensor], &[usize]) -> Result<Tensor>;

const LONG: usize = 4096;

pub struct Case {
    pub name: String,
    /// Of each input, and then of the output.
    pub shapes: Vec<Vec<usize>>,
    pub settings: Vec<usize>,
    /// For each input's gradient and then the output: its norm, and its products with vectors of signs.
    answers: Vec<Vec<f64>>,
}

pub fn cases() -> Vec<Case> {
    let parse = |line: &str| {
        let mut case: Value = serde_json::from_str(line)?;
        let [name, shapes, settings, answers] = ["name", "shapes", "settings", "answers"].map(|key| case[key].take());
        use serde_json::from_value as read;
        Ok(Case { name: read(name)?, shapes: read(shapes)?, settings: read(settings)?, answers: read(answers)? })
    };
    include_str!("../gradients/operations.jsonl").lines().map(parse).collect::<serde_json::Result<_>>().unwrap()
}

/// As in `tests/gradients/pattern.py`.
pub fn pattern(shape: &[usize], seed: usize) -> Result<Tensor> {
    let value = |at: usize| (2.0 * (((at + 37 * seed) % 251).pow(3) * (seed % 250 + 1) % 251) as f64 - 251.0) / 256.0;
    Tensor::from_iter((0..shape.iter().product()).map(value), &Device::Cpu)?.reshape(shape)
}

/// As in `tests/gradients/pattern.py`.
pub fn indices(shape: &[usize], count: usize, device: &Device) -> Result<Tensor> {
    let index = |at: usize| ((at * at + at / 3) % count) as u32;
    Tensor::from_iter((0..shape.iter().product()).map(index), device)?.reshape(shape)
}

fn sign(at: usize, seed: usize) -> f64 {
    let bits = (at as u64 + 1 + ((seed as u64) << 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    1.0 - 2.0 * ((bits ^ (bits >> 29)).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 63) as f64
}

/// How the inputs are given. All but `Plain` start in the middle of their storage, as a microbatch's rows do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Plain,
    /// The first input is also added to the loss, before the output or after it.
    UsedBefore,
    UsedAfter,
    /// The dimensions of the first input, or of all, are stored in reverse order.
    FirstIsView,
    AllAreViews,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Wrong(String),
    /// An input got no gradient, and there was no error.
    Cut,
    Error(String),
}

impl Case {
    pub fn fault(&self, operation: Operation, form: Form, dtype: DType, device: &Device) -> Option<Fault> {
        match catch_unwind(AssertUnwindSafe(|| self.run(operation, form, dtype, device))) {
            Ok(Ok(Some(found))) => self.compare(&found, dtype).unwrap().map(Fault::Wrong),
            Ok(Ok(None)) => Some(Fault::Cut),
            Ok(Err(error)) => Some(Fault::Error(error.to_string())),
            Err(_) => Some(Fault::Error("it panicked".into())),
        }
    }

    /// Each input's gradient, and then the output.
    fn run(&self, operation: Operation, form: Form, dtype: DType, device: &Device) -> Result<Option<Vec<Tensor>>> {
        let order = |index: usize| -> Vec<usize> {
            let (is_view, dims) =
                (form == Form::AllAreViews || (form, index) == (Form::FirstIsView, 0), self.shapes[index].len());
            if is_view { (0..dims).rev().collect() } else { (0..dims).collect() }
        };
        let store = |index: usize| {
            let value = pattern(&self.shapes[index], index)?.permute(order(index))?.contiguous()?;
            let value = if form == Form::Plain { value } else { Tensor::stack(&[value.ones_like()?, value], 0)? };
            Var::from_tensor(&value.to_dtype(dtype)?.to_device(device)?)
        };
        let view = |index: usize, stored: &Tensor| match form {
            Form::Plain => Ok(stored.clone()),
            _ => stored.get(1)?.permute(order(index)),
        };
        let on_host = |tensor: &Tensor| tensor.to_device(&Device::Cpu)?.to_dtype(DType::F64);
        let stored = (0..self.shapes.len() - 1).map(store).collect::<Result<Vec<_>>>()?;
        let inputs =
            stored.iter().enumerate().map(|(index, stored)| view(index, stored)).collect::<Result<Vec<_>>>()?;

        let output = on_host(&operation(&inputs, &self.settings)?)?;
        let incoming = pattern(output.dims(), 9)?;
        let loss = (&output * if output.elem_count() >= LONG { incoming.abs()? } else { incoming })?.sum_all()?;
        // It is as large as the operation's own gradient, so that neither is lost in the other.
        let other = (pattern(&self.shapes[0], 8)? * (self.answers[0][0] / (inputs[0].elem_count() as f64).sqrt()))?;
        let other_loss = || (on_host(&inputs[0])? * &other)?.sum_all();
        let (loss, other) = match form {
            Form::UsedBefore => ((other_loss()? + loss)?, other),
            Form::UsedAfter => ((loss + other_loss()?)?, other),
            _ => (loss, other.zeros_like()?),
        };
        let gradients = loss.backward()?;
        let mut found = Vec::new();
        for (index, stored) in stored.iter().enumerate() {
            let Some(gradient) = gradients.get(stored) else { return Ok(None) };
            found.push(view(index, &on_host(gradient)?)?);
        }
        found[0] = (&found[0] - other)?;
        Ok(Some([found, vec![output]].concat()))
    }

    /// Says which tensor is off. candle has some constants to six digits, so f64 is held to no more than f32.
    fn compare(&self, found: &[Tensor], dtype: DType) -> Result<Option<String>> {
        let tolerance = if dtype == DType::BF16 { 3e-2 } else { 2e-5 };
        for (index, (tensor, answer)) in found.iter().zip(&self.answers).enumerate() {
            let values = tensor.flatten_all()?.to_vec1::<f64>()?;
            let product = |seed| values.iter().enumerate().map(|(at, value)| value * sign(at, seed)).sum::<f64>();
            let squares = answer[1..].iter().enumerate().map(|(seed, expected)| (product(seed) - expected).powi(2));
            let error = (squares.sum::<f64>() / (answer.len() - 1) as f64).sqrt();
            if tensor.dims() != self.shapes[index] || error.is_nan() || error > tolerance * answer[0] {
                return Ok(Some(format!(
                    "tensor {index} of {:?} is off by {error:.3e} in {:.3e}",
                    tensor.dims(),
                    answer[0]
                )));
            }
        }
        Ok(None)
    }
}
