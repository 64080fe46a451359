//! The losses of a folder's checkpoints, by which the best is known.

use std::io::Write;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::folder_name;
use super::manifest::{Identity, Manifest};
use crate::error::{Error, Result};
use crate::storage::replace_file;

const FILE: &str = ".losses.json";

#[derive(Serialize, Deserialize)]
struct Rating {
    #[serde(flatten)]
    checkpoint: Identity,
    /// Only losses of one measure are compared.
    measure: String,
    loss: f64,
}

/// In the order in which they were recorded.
pub(super) struct Ranking(Vec<Rating>);

fn identity(folder: &Path, step: u64) -> Result<Identity> {
    Manifest::read(&folder.join(folder_name(step))).map(|manifest| Identity { step, crc32: manifest.crc32 })
}

impl Ranking {
    /// Of the checkpoints that are still there.
    pub fn read(folder: &Path) -> Self {
        let bytes = std::fs::read(folder.join(FILE)).unwrap_or_default();
        let mut ratings: Vec<Rating> = serde_json::from_slice(&bytes).unwrap_or_default();
        ratings.retain(|rating| identity(folder, rating.checkpoint.step).is_ok_and(|found| found == rating.checkpoint));
        Self(ratings)
    }

    pub fn record(folder: &Path, step: u64, measure: &str, loss: f64) -> Result<()> {
        let (checkpoint, Self(mut ratings), path) = (identity(folder, step)?, Self::read(folder), folder.join(FILE));
        ratings.retain(|rating| (rating.checkpoint, rating.measure.as_str()) != (checkpoint, measure));
        ratings.extend(loss.is_finite().then(|| Rating { checkpoint, measure: measure.into(), loss }));
        let bytes = serde_json::to_vec_pretty(&ratings).map_err(candle_core::Error::wrap)?;
        replace_file(&path, |file| file.write_all(&bytes)).map_err(Error::io(&path))
    }

    pub fn loss(&self, step: u64, measure: &str) -> Option<f64> {
        self.0.iter().find(|rating| rating.checkpoint.step == step && rating.measure == measure).map(|found| found.loss)
    }

    /// The step and the loss of the best by a measure. Of equals it is the latest.
    pub fn best_by(&self, measure: &str) -> Option<(u64, f64)> {
        let ratings = self.0.iter().filter(|rating| rating.measure == measure);
        let ratings = ratings.map(|rating| (rating.checkpoint.step, rating.loss));
        ratings.min_by(|a, b| a.1.total_cmp(&b.1).then(b.0.cmp(&a.0)))
    }

    /// The step of the best by the measure that was last used.
    pub fn best(&self) -> Option<u64> {
        self.best_by(&self.0.last()?.measure).map(|(step, _)| step)
    }

    /// Whether the checkpoint of this step is the best by any measure.
    pub fn is_best(&self, step: u64) -> bool {
        self.0.iter().any(|rating| self.best_by(&rating.measure).is_some_and(|(best, _)| best == step))
    }
}
