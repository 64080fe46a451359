//! A mixture of experts: which tokens go to which expert, and the experts' matrices.
//!
//! Each of a token's choices has a *slot*. Slots are sorted by expert and then by token, so an expert's are neighbours.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};

use crate::{Buffer, Packed, Rows, upload};

/// A softmax over the experts, of which each token takes the likeliest. Of two that are as likely, it takes the first.
#[derive(Clone, Copy, Debug)]
pub struct Router {
    /// How many there are.
    pub experts: usize,
    /// How many a token takes.
    pub chosen: usize,
    /// Whether their weights are their probabilities over the sum of those, or the probabilities themselves.
    pub renormalises: bool,
}

/// What a router has chosen for a microbatch. It stays on the device.
#[derive(Clone, Debug)]
pub struct Routing {
    pub(crate) router: Router,
    /// Each expert's first slot, and then the number of slots.
    pub(crate) starts: Buffer,
    /// Each slot's token.
    pub(crate) tokens: Buffer,
    /// For each token, the experts of its choices.
    pub(crate) experts: Buffer,
    /// For each token, their slots.
    pub(crate) slots: Buffer,
    /// For each token in at least f32: 1 for each expert that it takes and 0 for the others, and then their probabilities.
    pub shares: Buffer,
    /// A column with each slot's weight.
    pub weights: Buffer,
}

/// What a balance loss and a report need of a [`Routing`].
pub struct Tally {
    /// For each row, the sum of its tokens' [shares](Routing::shares).
    pub rows: Buffer,
    /// The most slots that an expert has, as one f32.
    pub busiest: Buffer,
}

/// A vector for each slot.
#[derive(Clone, Copy)]
pub enum Routed<'a> {
    /// That of the slot's token.
    ByToken(&'a Buffer),
    /// Its own.
    BySlot(&'a Buffer),
}

impl<'a> Routed<'a> {
    pub(crate) fn values(self) -> &'a Buffer {
        let (Self::ByToken(values) | Self::BySlot(values)) = self;
        values
    }
}

/// A linear map for each expert, with no bias.
#[derive(Clone, Debug)]
pub struct Grouped {
    /// Their matrices, one after another.
    pub weight: Buffer,
    /// What the weight's words hold, if it is in 4 bits. A product decodes only what it is about to multiply.
    pub packed: Option<Packed>,
    /// The width of their input.
    pub inputs: usize,
    /// The width of their output.
    pub outputs: usize,
    /// Whether a matrix is `[inputs, outputs]`, or the other way round.
    pub inputs_first: bool,
}

impl Grouped {
    /// The maps from the output's gradient to the input's.
    #[must_use]
    pub fn transposed(&self) -> Self {
        Self { inputs: self.outputs, outputs: self.inputs, inputs_first: !self.inputs_first, ..self.clone() }
    }

    /// The width of a matrix as it is stored.
    pub(crate) fn width(&self) -> usize {
        if self.inputs_first { self.outputs } else { self.inputs }
    }
}

pub(crate) fn indices(buffer: &Buffer) -> Result<Vec<u32>> {
    buffer.to_tensor()?.flatten_all()?.to_vec1()
}

fn numbers(buffer: &Buffer) -> Result<Vec<f64>> {
    buffer.to_tensor()?.flatten_all()?.to_dtype(DType::F64)?.to_vec1()
}

fn matrix(values: Vec<f64>, width: usize, dtype: DType, device: &Device) -> Result<Buffer> {
    let shape = (values.len() / width, width);
    Buffer::of(&upload(&Tensor::from_vec(values, shape, &Device::Cpu)?.to_dtype(dtype)?, device)?)
}

impl Router {
    /// Fills one token's shares, and returns its choices, the likeliest first.
    fn choose(&self, logits: &[f64], shares: &mut [f64]) -> Vec<u32> {
        // A logit that is NaN counts as the least, so that the choices are still experts.
        let key = |expert: u32| logits[expert as usize].max(f64::MIN) + 0.0;
        let by_rank = |&a: &u32, &b: &u32| key(b).total_cmp(&key(a)).then(a.cmp(&b));
        let mut chosen = Vec::from_iter(0..self.experts as u32);
        chosen.select_nth_unstable_by(self.chosen - 1, by_rank);
        chosen.truncate(self.chosen);
        chosen.sort_unstable_by(by_rank);
        let (is_chosen, probabilities) = shares.split_at_mut(self.experts);
        chosen.iter().for_each(|&expert| is_chosen[expert as usize] = 1.0);
        probabilities.iter_mut().zip(logits).for_each(|(power, logit)| *power = (logit - key(chosen[0])).exp());
        let total: f64 = probabilities.iter().sum();
        probabilities.iter_mut().for_each(|power| *power /= total);
        chosen
    }

    /// The weight of a token's choice.
    fn weight(&self, shares: &[f64], chosen: &[u32], expert: u32) -> f64 {
        let probability = |expert: &u32| shares[self.experts + *expert as usize];
        probability(&expert) / if self.renormalises { chosen.iter().map(probability).sum() } else { 1.0 }
    }

    pub(crate) fn route_on_host(&self, logits: &Buffer, rows: &Rows) -> Result<(Routing, Tally)> {
        let (width, device) = (2 * self.experts, logits.device());
        let (all, mut shares) = (numbers(logits)?, vec![0.0; logits.rows() * width]);
        let of_tokens = all.chunks_exact(self.experts).zip(shares.chunks_exact_mut(width));
        let experts: Vec<u32> = of_tokens.flat_map(|(logits, shares)| self.choose(logits, shares)).collect();

        let mut starts = vec![0u32; self.experts + 1];
        experts.iter().for_each(|&expert| starts[expert as usize + 1] += 1);
        let busiest = starts.iter().copied().max().unwrap_or(0);
        (0..self.experts).for_each(|expert| starts[expert + 1] += starts[expert]);
        let (mut next, mut slots) = (starts.clone(), Vec::with_capacity(experts.len()));
        let (mut tokens, mut weights) = (vec![0; experts.len()], vec![0.0; experts.len()]);
        for (token, (chosen, shares)) in (0..).zip(experts.chunks_exact(self.chosen).zip(shares.chunks_exact(width))) {
            for &expert in chosen {
                let slot = next[expert as usize];
                next[expert as usize] += 1;
                slots.push(slot);
                (tokens[slot as usize], weights[slot as usize]) = (token, self.weight(shares, chosen, expert));
            }
        }

        let mut sums = vec![0.0; rows.count() * width];
        for ((_, tokens), sums) in rows.spans().zip(sums.chunks_exact_mut(width)) {
            for shares in shares[tokens.start * width..tokens.end * width].chunks_exact(width) {
                sums.iter_mut().zip(shares).for_each(|(sum, share)| *sum += share);
            }
        }
        let wide = if logits.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        let list = |all: Vec<u32>, width| {
            let shape = (all.len() / width, width);
            Buffer::of(&Tensor::from_vec(all, shape, &device)?)
        };
        let routing = Routing {
            router: *self,
            starts: list(starts, 1)?,
            tokens: list(tokens, 1)?,
            experts: list(experts, self.chosen)?,
            slots: list(slots, self.chosen)?,
            shares: matrix(shares, width, wide, &device)?,
            weights: matrix(weights, 1, logits.dtype(), &device)?,
        };
        let busiest = matrix(vec![busiest.into()], 1, DType::F32, &device)?;
        Ok((routing, Tally { rows: matrix(sums, width, wide, &device)?, busiest }))
    }
}

impl Routing {
    /// The number of slots.
    pub fn count(&self) -> usize {
        self.weights.rows()
    }

    /// Each expert's slots, which are read to the host.
    pub(crate) fn groups(&self) -> Result<Vec<Range<usize>>> {
        Ok(indices(&self.starts)?.windows(2).map(|pair| pair[0] as usize..pair[1] as usize).collect())
    }

    pub(crate) fn backward_on_host(&self, of_weights: &Buffer, of_tally: &Buffer, rows: &Rows) -> Result<Buffer> {
        let Router { experts: count, chosen, renormalises } = self.router;
        let (shares, experts, slots) = (numbers(&self.shares)?, indices(&self.experts)?, indices(&self.slots)?);
        let (slopes, of_rows, mut found) = (numbers(of_weights)?, numbers(of_tally)?, Vec::new());
        for ((_, tokens), of_row) in rows.spans().zip(of_rows.chunks_exact(2 * count)) {
            for token in tokens {
                let (shares, choices) =
                    (&shares[2 * count * token..][..2 * count], chosen * token..chosen * (token + 1));
                let (experts, slots) = (&experts[choices.clone()], &slots[choices]);
                let weighed = experts.iter().zip(slots).map(|(&expert, &slot)| {
                    (expert as usize, self.router.weight(shares, experts, expert), slopes[slot as usize])
                });
                // The mean slope of the weights goes to the softmax that they come from.
                let mean: f64 = weighed.clone().map(|(_, weight, slope)| weight * slope).sum();
                let [of_chosen, of_all] = if renormalises { [mean, 0.0] } else { [0.0, mean] };
                let pairs = shares[count..].iter().zip(&of_row[count..]);
                let shift = of_all + pairs.clone().map(|(probability, slope)| probability * slope).sum::<f64>();
                found.extend(pairs.map(|(probability, slope)| probability * (slope - shift)));
                weighed
                    .for_each(|(expert, weight, slope)| found[count * token + expert] += weight * (slope - of_chosen));
            }
        }
        matrix(found, count, of_weights.dtype(), &of_weights.device())
    }
}
