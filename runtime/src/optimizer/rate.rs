//! Learning-rate schedules.

/// A learning rate for each step: linear warm-up, then constant or cosine decay.
#[derive(Clone, Copy, Debug)]
pub struct LearningRate {
    peak: f64,
    warm_up: u64,
    decay: Option<(f64, u64)>,
}

impl LearningRate {
    /// The same rate at every step.
    pub fn constant(rate: f64) -> Self {
        Self { peak: rate, warm_up: 0, decay: None }
    }

    /// Rises in equal parts, reaching the rate at step `steps`.
    #[must_use]
    pub fn warm_up(self, steps: u64) -> Self {
        Self { warm_up: steps, ..self }
    }

    /// After the warm-up, falls along half a cosine to `floor` at `last_step`, and stays there.
    #[must_use]
    pub fn cosine_to(self, floor: f64, last_step: u64) -> Self {
        Self { decay: Some((floor, last_step)), ..self }
    }

    /// The rate of a step, counted from 1.
    pub fn at(&self, step: u64) -> f64 {
        match self.decay {
            _ if step <= self.warm_up => self.peak * step as f64 / self.warm_up.max(1) as f64,
            None => self.peak,
            Some((floor, last)) if step >= last => floor,
            Some((floor, last)) => {
                let done = (step - self.warm_up) as f64 / (last - self.warm_up) as f64;
                floor + (self.peak - floor) * (1.0 + (std::f64::consts::PI * done).cos()) / 2.0
            }
        }
    }

    /// The peak, and the floor if there is one.
    pub(super) fn extremes(&self) -> impl Iterator<Item = f64> {
        std::iter::once(self.peak).chain(self.decay.map(|(floor, _)| floor))
    }
}

impl From<f64> for LearningRate {
    fn from(rate: f64) -> Self {
        Self::constant(rate)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_rises_to_its_peak_then_falls_to_its_floor() {
        let rate = LearningRate::constant(8.0).warm_up(4).cosine_to(2.0, 10);
        assert_eq!([1, 2, 4, 7, 10, 11].map(|step| rate.at(step)), [2.0, 4.0, 8.0, 5.0, 2.0, 2.0]);
        assert_eq!(LearningRate::constant(3.0).at(1), 3.0);
    }
}
