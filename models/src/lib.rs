//! Trainable layers, and language models built from them. It re-exports the data to train those on.
//!
//! This crate never knows about transports or schedules.

pub mod layers;
mod lm;
pub mod nn;
mod pairs;

pub use girandole_data::{
    Columns, Cursor, DataFormat, DataOptions, Dataset, Error, Progress, Result, TextModel, TokenBatch, Tokenizer,
};
pub use lm::{LanguageModel, Lora, Sampling};
pub use pairs::{PairBatch, Pairs, Pairwise, REWARD_ACCURACY, REWARD_MARGIN, Reference};
