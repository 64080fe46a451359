//! Trainable layers, GPT-2 and Llama built from them, and text to train them on.
//!
//! This crate never knows about ranks, transports or schedules.

mod data;
mod error;
pub mod layers;
mod lm;
pub mod nn;
mod source;
mod tokenizer;

pub use data::{Cursor, DataFormat, DataOptions, Dataset, Progress, TokenBatch};
pub use error::{Error, Result};
pub use lm::{LanguageModel, Lora, Sampling};
pub use tokenizer::Tokenizer;
