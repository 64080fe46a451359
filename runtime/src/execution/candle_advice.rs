//! What to use in place of an operation that candle refuses to train.

use candle_core::Error;

/// A part of candle's message, and the replacement in `girandole::models::nn`.
const REPLACEMENTS: [(&str, &str); 8] = [
    ("backward is not supported for conv-transpose1d", "conv_transpose1d"),
    ("backward not supported for avgpool2d", "ops::avg_pool2d_with_stride"),
    ("backward not supported for maxpool2d", "ops::max_pool2d_with_stride"),
    ("backward not supported for non integer upscaling", "ops::upsample_nearest1d or upsample_nearest2d"),
    ("backward not supported for non uniform upscaling", "ops::upsample_nearest2d"),
    ("backward not supported for upsample_bilinear2d", "ops::upsample_bilinear2d"),
    ("unsupported dtype BF16 for op matmul", "conv2d, conv_transpose2d or ops::upsample_nearest2d, which run in bf16"),
    (
        "dtype mismatch in add, lhs: BF16, rhs: F32",
        "batch_norm, if this is candle's BatchNorm, which cannot train in bf16",
    ),
];

/// Adds the replacement to an error of candle's, if there is one. Its errors tell their cause only as text.
pub(crate) fn with_advice(cause: Error) -> Error {
    let text = cause.to_string();
    match REPLACEMENTS.iter().find(|(part, _)| text.contains(part)) {
        Some((_, replacement)) => Error::Msg(format!("{text}. Use girandole::models::nn::{replacement}")),
        None => cause,
    }
}
