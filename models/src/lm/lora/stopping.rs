//! Lets an adapter learn to write a token that its base model never has.
//!
//! The head's rows of such tokens, as of a base model's turn closer, are all but the same. An adapter of the blocks cannot
//! make one of them likelier than the others, so the token's own rows are trained too.

use candle_core::{DType, Tensor};
use girandole_runtime::Checkpoint;
use serde_json::{Value, json};

use super::whole::TOKENS_KEY;
use super::{NOTE, TOKEN_ROWS, short_name};
use crate::Result;
use crate::lm::LanguageModel;
use crate::lm::config::Config;

/// Two rows are alike if they are nearer than this share of their length.
const ALIKE: f32 = 0.15;
/// The elements of the head that are read at a time.
const AT_ONCE: usize = 1 << 22;

impl LanguageModel {
    /// The tokens whose rows of the embedding or the head its adapter trains.
    pub fn trained_tokens(&self) -> Vec<u32> {
        self.decoder.token_rows.get(self.decoder.head_table()).cloned().unwrap_or_default()
    }

    /// Trains the rows of those of these tokens that its adapter could not single out.
    pub(in crate::lm) fn reach(self, tokens: &[u32]) -> Result<Self> {
        let [embedding, head] = self.decoder.table_modules();
        let is_changed = |module: &str| {
            let is_trained = |adapter: &super::Adapter| adapter.whole.get(&format!("{module}.weight")) == Some(&true);
            self.adapter.as_ref().is_none_or(is_trained) || self.decoder.adapters.contains_key(module)
        };
        if is_changed(self.decoder.head_table()) || is_changed(head) || !self.decoder.token_rows.is_empty() {
            return Ok(self);
        }
        let unreached = self.alike_others(tokens)?;
        let lists = match self.decoder.tied {
            _ if unreached.is_empty() => return Ok(self),
            true => json!(unreached),
            false if is_changed(embedding) => json!({ head: unreached }),
            false => json!({ short_name(embedding): unreached, head: unreached }),
        };
        self.with_token_rows(lists)
    }

    /// Trains the rows that a checkpoint's run did, unless the adapter names its own.
    pub(in crate::lm) fn with_rows_of(self, checkpoint: &Checkpoint) -> Result<Self> {
        let saved = checkpoint.note(NOTE).map(|config| Config::parse(checkpoint.path(), config)).transpose()?;
        match saved.as_ref().and_then(|config| config.find(&[TOKENS_KEY])) {
            Some((_, lists)) if self.adapter.is_some() && self.decoder.token_rows.is_empty() => {
                self.with_token_rows(lists.clone())
            }
            _ => Ok(self),
        }
    }

    fn with_token_rows(mut self, lists: Value) -> Result<Self> {
        let config = &mut self.adapter_mut()?.config;
        config.entries.insert(TOKENS_KEY.into(), lists);
        let config = config.clone();
        self.decoder.token_rows = super::whole::token_rows(&config, &self.decoder)?;
        self.find_tensors(&config)
    }

    /// Those of `tokens` whose row of the head is like another token's.
    fn alike_others(&self, tokens: &[u32]) -> Result<Vec<u32>> {
        let name = format!("{}.weight", self.decoder.head_table());
        let Some((file, stored)) = self.weights.as_ref().and_then(|weights| weights.place(&name)) else {
            return Ok(Vec::new());
        };
        let rows = |range| Ok::<_, crate::Error>(file.read_rows(stored, range)?.to_dtype(DType::F32)?);
        let (size, step, mut alike) = (self.vocabulary(), AT_ONCE.div_ceil(self.decoder.width), Vec::new());
        for &token in tokens {
            let own = rows(token as usize..token as usize + 1)?;
            let (near, mut count) = (ALIKE * ALIKE * own.sqr()?.sum_all()?.to_scalar::<f32>()?, 0);
            for start in (0..size).step_by(step) {
                let distances =
                    rows(start..size.min(start + step))?.broadcast_sub(&own)?.sqr()?.sum(1)?.to_vec1::<f32>()?;
                count += distances.into_iter().filter(|&distance| distance <= near).count();
            }
            alike.extend((count > 1).then_some(token));
        }
        Ok(alike)
    }

    /// New rows start as those that they replace. `None` for any other tensor.
    pub(in crate::lm) fn first_rows(&self, name: &str) -> Result<Option<Tensor>> {
        let place = name.strip_suffix(TOKEN_ROWS).and_then(|table| {
            self.decoder.token_rows.get(table).zip(self.weights.as_ref()?.place(&format!("{table}.weight")))
        });
        let Some((tokens, (file, stored))) = place else { return Ok(None) };
        let rows = tokens.iter().map(|&token| file.read_rows(stored, token as usize..token as usize + 1));
        Ok(Some(Tensor::cat(&rows.collect::<Result<Vec<_>, _>>()?, 0)?))
    }
}
