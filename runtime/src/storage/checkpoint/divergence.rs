//! Tells a loss that has exploded from an ordinary one.

use crate::storage::Checkpoint;

/// The checkpoint's note that holds the run's first loss, so that a resumed run judges on the same scale.
const NOTE: &str = "girandole.first_loss";

pub(crate) struct Divergence {
    chance: Option<f64>,
    first: Option<f64>,
}

impl Divergence {
    pub fn new(chance: Option<f64>, checkpoint: Option<&Checkpoint>) -> Self {
        let first = checkpoint.and_then(|checkpoint| checkpoint.note(NOTE)?.parse().ok());
        Self { chance: chance.filter(|chance| chance.is_finite() && *chance > 0.0), first }
    }

    /// Takes `loss` as the run's first, unless it has one.
    pub fn start_from(&mut self, loss: f64) {
        self.first = self.first.or((loss.is_finite() && loss != 0.0).then_some(loss));
    }

    pub fn note(&self) -> Option<(String, String)> {
        self.first.map(|first| (NOTE.into(), first.to_string()))
    }

    pub fn has_exploded(&self, loss: f64) -> bool {
        let Some(chance) = self.chance else {
            return !loss.is_finite() || self.first.is_some_and(|first| loss > 10.0 * first.abs());
        };
        // The upper bound is for a run that starts from ruined weights.
        let scale = self.first.unwrap_or(f64::MAX).clamp(chance, 10.0 * chance);
        !loss.is_finite() || loss > 2.0 * scale
    }

    /// Huge weights overflow a norm, whose output is then zero. All logits are equal, and the loss is that of chance,
    /// as it may also be early in training. So such a loss needs a second sign.
    pub fn is_chance(&self, loss: f64) -> bool {
        self.chance.is_some_and(|chance| (loss / chance - 1.0).abs() < 1e-3)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loss_is_judged_by_the_first_and_by_chance() {
        let exploded = |chance, first, loss| {
            let mut divergence = Divergence::new(chance, None);
            [f64::NAN, 0.0, first, 1e9].into_iter().for_each(|loss| divergence.start_from(loss));
            divergence.has_exploded(loss)
        };
        assert_eq!([-5.0, 19.0, 21.0, f64::NAN].map(|loss| exploded(None, -2.0, loss)), [false, false, true, true]);
        assert_eq!([9.0, 11.0].map(|loss| exploded(Some(5.0), 0.01, loss)), [false, true]);
        assert_eq!([15.0, 17.0].map(|loss| exploded(Some(5.0), 8.0, loss)), [false, true]);
        assert!(exploded(Some(5.0), 1e6, 1e6));
    }
}
