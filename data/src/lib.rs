//! Tokenizers, and data files as batches of tokens.
//!
//! This crate never knows about layers, ranks or schedules. All that it asks of a model is in [`TextModel`].

mod dataset;
mod error;
pub mod text_file;
pub mod tokenizer;

pub use dataset::{Columns, Cursor, DataFormat, DataOptions, Dataset, Progress, TokenBatch};
pub use error::{Error, Result};
pub use tokenizer::Tokenizer;

/// The label of a position that is not scored.
pub const IGNORED: i64 = -100;

/// What a [`Dataset`] must know of the model that it is for.
pub trait TextModel {
    /// What turns text into its tokens.
    fn tokenizer(&self) -> &Tokenizer;
    /// The number of different tokens.
    fn vocabulary(&self) -> usize;
    /// The most tokens in a row.
    fn context(&self) -> usize;
    /// The tokens that end a text. The first is the one that is added.
    fn end_tokens(&self) -> Vec<u32>;
    /// Whether `token_type_ids` would change its output, so that data which has them must be refused.
    fn reads_token_types(&self) -> bool;
}

impl<P: std::ops::Deref<Target: TextModel>> TextModel for P {
    fn tokenizer(&self) -> &Tokenizer {
        (**self).tokenizer()
    }

    fn vocabulary(&self) -> usize {
        (**self).vocabulary()
    }

    fn context(&self) -> usize {
        (**self).context()
    }

    fn end_tokens(&self) -> Vec<u32> {
        (**self).end_tokens()
    }

    fn reads_token_types(&self) -> bool {
        (**self).reads_token_types()
    }
}
