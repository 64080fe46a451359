//! Adapters of the token embedding. They are small, so candle's own operations run them.

use candle_core::{DType, Device, Result, Tensor};
use girandole_kernels::upload;
use girandole_runtime::Context;

pub(in crate::lm) enum TableAdapter {
    /// `down` has a column for each token, and `up` maps that to the table's width.
    LowRank { down: Tensor, up: Tensor, scale: f64 },
    /// The `rows` that these tokens have in place of the table's.
    Rows { rows: Tensor, tokens: Vec<u32>, table: Tensor },
}

impl TableAdapter {
    /// About how many f32 tensors as large as the embedding's output it keeps for its backward pass.
    pub const COPIES: f64 = 2.0;

    /// Adds its part to the `vectors` that the table gives `ids`. The `padding` token's lookups get no gradient.
    pub fn apply(&self, vectors: Tensor, ids: &Tensor, padding: Option<u32>, context: &Context) -> Result<Tensor> {
        let (device, wide) = (vectors.device(), if vectors.dtype() == DType::F64 { DType::F64 } else { DType::F32 });
        let ids = context.to_host(ids)?.flatten_all()?.to_dtype(DType::U32)?;
        let is_one_of = |tokens: &[u32], among: &Tensor| {
            upload(&among.unsqueeze(1)?.broadcast_eq(&Tensor::new(tokens, &Device::Cpu)?)?.to_dtype(wide)?, device)
        };
        // Of rows that belong to the tokens `among`.
        let without_padding = |rows: Tensor, among: &Tensor| match padding.filter(|_| !context.is_checked()) {
            Some(token) => &rows + (rows.detach() - &rows)?.broadcast_mul(&is_one_of(&[token], among)?)?,
            None => Ok(rows),
        };
        let change = match self {
            Self::LowRank { down, up, scale } => {
                let inner = down.to_dtype(wide)?.t()?.contiguous()?.index_select(&upload(&ids, device)?, 0)?;
                (without_padding(inner, &ids)? * *scale)?.matmul(&up.to_dtype(wide)?.t()?)?
            }
            Self::Rows { rows, tokens, table } => {
                let own = Tensor::new(&tokens[..], &Device::Cpu)?;
                let replaced = table.detach().index_select(&upload(&own, device)?, 0)?.to_dtype(wide)?;
                is_one_of(tokens, &ids)?.matmul(&without_padding((rows.to_dtype(wide)? - replaced)?, &own)?)?
            }
        };
        &vectors + change.reshape(vectors.shape())?.to_dtype(vectors.dtype())?
    }
}
