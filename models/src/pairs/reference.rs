//! The answers' log-probabilities under the weights that a run started from.

use std::collections::BTreeMap;
use std::ops::Range;

use candle_core::{Device, Tensor, bail};
use girandole_runtime::{Activations, Batch, Checkpoint, Context, Fork, Pipeline};

use crate::{Error, LanguageModel, Result, TokenBatch};

/// The checkpoint's note: the weights' fingerprint, and then each pair's hash and two numbers, all in words of 64 bits.
const NOTE: &str = "reference";

/// What stands in for a reference model: two numbers for each pair, which is known by its tokens.
#[derive(Clone)]
pub struct Reference {
    /// Of the model's starting weights.
    fingerprint: u64,
    /// Of those that the numbers are from.
    measured_with: u64,
    pairs: BTreeMap<u64, [f32; 2]>,
}

fn parse(note: &str) -> Option<(u64, BTreeMap<u64, [f32; 2]>)> {
    let words: Vec<_> = note.split(' ').map(|word| u64::from_str_radix(word, 16).ok()).collect::<Option<_>>()?;
    let (fingerprint, (pairs, [])) = (words[0], words[1..].as_chunks()) else { return None };
    let pair = |&[hash, bits]: &[u64; 2]| (hash, [32, 0].map(|shift| f32::from_bits((bits >> shift) as u32)));
    Some((fingerprint, pairs.iter().map(pair).collect()))
}

fn metric(row: usize, answer: usize) -> String {
    format!("answer {answer} of pair {row}")
}

/// Hands `[rows, 2]` log-probabilities to [`Reference::measure`]. As metrics, they are summed over slices and reach all ranks.
pub(super) fn report(found: &Tensor, context: &Context) -> candle_core::Result<()> {
    if context.is_training() {
        bail!("a batch of pairs needs its reference: train on what Reference::attach returns");
    }
    let mut answers = context.spans().iter().enumerate().flat_map(|row| [(row, 0), (row, 1)]);
    answers.try_for_each(|((index, span), answer)| {
        context.add_metric(&metric(span.row, answer), &found.get(index)?.get(answer)?, f64::from(span.start == 0))
    })
}

impl Reference {
    /// With no pairs yet.
    pub fn new(model: &LanguageModel) -> Result<Self> {
        let fingerprint = model.starting_fingerprint()?;
        Ok(Self { fingerprint, measured_with: fingerprint, pairs: BTreeMap::new() })
    }

    /// With the pairs of a checkpoint that has its [`note`](Self::note), if it has.
    pub fn resume(mut self, checkpoint: &Checkpoint) -> Result<Self> {
        let Some(note) = checkpoint.note(NOTE) else { return Ok(self) };
        let damaged = || Error::file(checkpoint.path(), "its reference's log-probabilities are damaged");
        (self.measured_with, self.pairs) = parse(note).ok_or_else(damaged)?;
        Ok(self)
    }

    /// Adds the pairs that it lacks from a [`note`](Self::note), if that is whole and of the same starting weights.
    pub fn add_note(&mut self, note: &str) {
        if let Some((_, mut pairs)) = parse(note).filter(|(fingerprint, _)| *fingerprint == self.measured_with) {
            pairs.append(&mut self.pairs);
            self.pairs = pairs;
        }
    }

    /// How many pairs it has.
    pub fn pair_count(&self) -> usize {
        self.pairs.len()
    }

    /// What to save with each checkpoint. It takes 34 bytes a pair.
    pub fn note(&self) -> (&'static str, String) {
        let pairs = self.pairs.iter().map(|(hash, [a, b])| format!(" {hash:x} {:x}{:08x}", a.to_bits(), b.to_bits()));
        (NOTE, [format!("{:x}", self.measured_with)].into_iter().chain(pairs).collect())
    }

    /// Whether it has all the pairs of a batch.
    pub fn has(&self, batch: &TokenBatch) -> bool {
        batch.pair_hashes().all(|hash| self.pairs.contains_key(&hash))
    }

    /// Refuses to add to a checkpoint's pairs with a model that starts from other weights than its run did.
    pub fn check_start(&self) -> Result<()> {
        let reason = "some pairs have no reference yet, and these are not the weights that the run started from";
        if self.fingerprint == self.measured_with { Ok(()) } else { Err(Error::Invalid(reason.into())) }
    }

    /// Adds the pairs that it lacks, by a forward pass of a [`Pairwise`](super::Pairwise) model's pipeline that has taken no
    /// step. All ranks call this together, each on a reference of its own.
    pub fn measure(&mut self, pipeline: &mut Pipeline, batch: &TokenBatch) -> Result<()> {
        if self.has(batch) {
            return Ok(());
        }
        self.check_start()?;
        if pipeline.steps() > 0 {
            return Err(Error::Invalid("the reference needs a pipeline that has taken no step".into()));
        }
        let metrics = pipeline.evaluate(batch)?.metrics;
        for (row, hash) in batch.pair_hashes().enumerate() {
            let found = [0, 1].map(|answer| metrics.get(&metric(row, answer)).map_or(f32::NAN, |value| value as f32));
            if !found.iter().all(|value| value.is_finite()) {
                return Err(Error::Invalid("the starting weights give an answer no finite log-probability".into()));
            }
            self.pairs.entry(hash).or_insert(found);
        }
        Ok(())
    }

    /// The batch with what it knows of each pair.
    pub fn attach(&self, tokens: TokenBatch) -> Result<PairBatch> {
        let length = |answer: usize| tokens.is_scored(answer).filter(|&is_scored| is_scored).count() as f32;
        let of_pair = |(row, hash): (usize, u64)| {
            self.pairs.get(&hash).map(|&[chosen, rejected]| [chosen, rejected, length(2 * row), length(2 * row + 1)])
        };
        let known: Option<Vec<_>> = tokens.pair_hashes().enumerate().map(of_pair).collect();
        let lacking = || Error::Invalid("the batch is not of pairs that Reference::measure has been given".into());
        Ok(PairBatch { known: known.filter(|known| known.len() == tokens.rows()).ok_or_else(lacking)?, tokens })
    }
}

/// Pairs with their reference. A second tensor of labels has that for every token, so each slice has it.
pub struct PairBatch {
    tokens: TokenBatch,
    known: Vec<[f32; 4]>,
}

impl Batch for PairBatch {
    fn rows(&self) -> usize {
        self.tokens.rows()
    }

    fn inputs(&self, rows: Range<usize>) -> candle_core::Result<Activations> {
        self.tokens.inputs(rows)
    }

    fn labels(&self, rows: Range<usize>) -> candle_core::Result<Activations> {
        let targets = self.tokens.labels(rows.clone())?.single()?.clone();
        let known = Tensor::from_slice(self.known[rows.clone()].as_flattened(), (rows.len(), 1, 4), &Device::Cpu)?;
        let known = known.broadcast_as((rows.len(), targets.dim(1)?, 4))?.contiguous()?;
        Ok(vec![targets, known].into())
    }

    fn row_length(&self, row: usize) -> Option<usize> {
        self.tokens.row_length(row)
    }

    fn fork(&self, row: usize) -> Option<Fork> {
        self.tokens.fork(row)
    }
}
