//! Attention that keeps a row's keys and values, so that generating a token takes only that token's pass.

use std::cell::RefCell;

use candle_core::{D, DType, Result, Tensor, bail};
use candle_nn::kv_cache::KvCache;
use girandole_kernels::{Attention, Buffer};

use super::CausalAttention;
use super::operation::{Backward, Call, Hidden, Origin, Passes};

/// The cache grows by at least this many positions at a time.
const GROWTH: usize = 256;

/// Outside generation it is plain attention, and frees its cache.
pub(crate) struct CachedAttention {
    attention: CausalAttention,
    /// `[key heads, positions, head width]`, in at least f32.
    cache: RefCell<Option<KvCache>>,
}

impl CachedAttention {
    pub fn new(attention: CausalAttention) -> Self {
        Self { attention, cache: RefCell::default() }
    }

    /// The output of one token, from its queries as `[key heads, group, head width]`.
    fn attend(&self, queries: &Tensor, keys: &Tensor, values: &Tensor) -> Result<Tensor> {
        let (Attention { window, head_width, .. }, length) = (self.attention.shape, keys.dim(1)?);
        let seen = window.map_or(length, |window| window.min(length));
        let (keys, values) = (keys.narrow(1, length - seen, seen)?, values.narrow(1, length - seen, seen)?);
        let scores = (queries / (head_width as f64).sqrt())?.matmul(&keys.t()?)?;
        let powers = scores.broadcast_sub(&scores.max_keepdim(D::Minus1)?)?.exp()?;
        powers.matmul(&values)?.broadcast_div(&powers.sum_keepdim(D::Minus1)?)?.reshape((1, ()))
    }
}

impl Passes for CachedAttention {
    fn forward(&self, input: Hidden, call: &Call) -> Result<(Hidden, Backward)> {
        let earlier_cache = self.cache.take();
        let Some(earlier) = call.context.earlier_positions() else { return self.attention.forward(input, call) };
        let (Attention { heads, key_heads, head_width, .. }, input) = (self.attention.shape, input.into_values(call)?);
        let (tokens, dtype) = (input.rows(), input.dtype());
        let mut cache = match earlier_cache {
            _ if earlier == 0 && call.rows.count() == 1 => KvCache::new(1, tokens + GROWTH),
            Some(cache) if cache.current_seq_len() == earlier && tokens == 1 => cache,
            _ => bail!("generation takes one row, and after its prompt one token at a time"),
        };
        let wide = input.to_tensor()?.to_dtype(if dtype == DType::F64 { dtype } else { DType::F32 })?;
        let all = wide.reshape((tokens, (), head_width))?.transpose(0, 1)?;
        let of_keys = |first: usize| all.narrow(0, first, key_heads)?.contiguous();
        let (keys, values) = cache.append(&of_keys(heads)?, &of_keys(heads + key_heads)?)?;
        self.cache.replace(Some(cache));
        if earlier == 0 {
            return self.attention.forward(Hidden::new(input, Origin::Unsaved), call);
        }
        let queries = all.narrow(0, 0, heads)?.reshape((key_heads, (), head_width))?;
        let output = Buffer::of(&self.attend(&queries, &keys, &values)?.to_dtype(dtype)?)?;
        Ok((Hidden::new(output, Origin::Unsaved), Box::new(|_, _| bail!("generation has no backward pass"))))
    }
}
