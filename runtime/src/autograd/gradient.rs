//! The running sum of one parameter's gradients.

use std::sync::Arc;

use candle_core::{Result, Tensor, TensorId, bail};
use foldhash::HashMap;
use girandole_kernels::{Sum, cpu};
use parking_lot::Mutex;

/// The sums of a rank's optimized parameters, by the tensors that layers were given.
pub(crate) type GradientsById = HashMap<TensorId, Gradient>;

/// Where a layer with a hand-written backward pass adds a parameter's gradient. See [`Context::gradient`].
///
/// The sum is kept in the master weight's precision, whatever the dtype of the computation.
///
/// [`Context::gradient`]: crate::Context::gradient
#[derive(Clone, Debug)]
pub struct Gradient(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    /// It has the master's shape, dtype and device, and one element of memory.
    like: Tensor,
    /// `None` until a gradient arrives, which is how a cut graph is noticed.
    value: Mutex<Option<Tensor>>,
}

impl Gradient {
    pub(crate) fn of(master: &Tensor) -> Result<Self> {
        let like = Tensor::zeros((), master.dtype(), master.device())?.broadcast_as(master.shape())?;
        Ok(Self(Arc::new(Shared { like, value: Mutex::new(None) })))
    }

    /// Adds `gradient`, which has the parameter's shape.
    pub fn add(&self, gradient: &Tensor) -> Result<()> {
        if gradient.dims() != self.0.like.dims() {
            bail!("a gradient of {:?} does not fit a parameter of {:?}", gradient.dims(), self.0.like.dims());
        }
        self.update(|sum| sum.add(gradient))
    }

    /// Lets `add` add to the sum in place, in row-major order. For f32 parameters on the CPU only.
    pub fn add_in_place(&self, add: impl FnOnce(&mut [f32])) -> Result<()> {
        self.update(|sum| cpu::change_in_place(sum.or_zeros()?, add))
    }

    /// Lets a kernel add to the sum.
    ///
    /// It takes the sum out to change it, and adds on whatever another thread has put there meanwhile. Holding the lock
    /// instead could deadlock: a rayon thread that waits inside `change` runs other tasks.
    pub fn update<T>(&self, change: impl FnOnce(&mut Sum) -> Result<T>) -> Result<T> {
        let mut sum = self.take_sum();
        let result = change(&mut sum);
        self.put_back(sum).and(result)
    }

    /// [`update`](Self::update) for several at once.
    pub fn update_all<T>(gradients: &[&Self], change: impl FnOnce(&mut [Sum]) -> Result<T>) -> Result<T> {
        let mut sums: Vec<_> = gradients.iter().map(|own| own.take_sum()).collect();
        let result = change(&mut sums);
        gradients.iter().zip(sums).try_for_each(|(gradient, sum)| gradient.put_back(sum))?;
        result
    }

    fn take_sum(&self) -> Sum {
        Sum { like: self.0.like.clone(), value: self.take() }
    }

    fn put_back(&self, mut sum: Sum) -> Result<()> {
        loop {
            let mut value = self.0.value.lock();
            let Some(other) = value.take() else {
                *value = sum.value;
                return Ok(());
            };
            drop(value);
            sum.add(&other)?;
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.value.lock().is_none()
    }

    pub(crate) fn get(&self) -> Option<Tensor> {
        self.0.value.lock().clone()
    }

    pub(crate) fn take(&self) -> Option<Tensor> {
        self.0.value.lock().take()
    }

    pub(crate) fn take_or_zero(&self) -> Result<Tensor> {
        self.take().map_or_else(|| self.0.like.zeros_like(), Ok)
    }

    pub(crate) fn set(&self, sum: Tensor) {
        *self.0.value.lock() = Some(sum);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use candle_core::Device;

    use super::*;

    #[test]
    fn an_update_that_overlaps_another_threads_counts_too() -> Result<()> {
        let one = Tensor::new(&[1f32], &Device::Cpu)?;
        let (gradient, (done, is_done)) = (Gradient::of(&one)?, channel());
        gradient.add(&one)?;
        gradient.add_in_place(|sum| {
            let (gradient, one) = (gradient.clone(), one.clone());
            std::thread::spawn(move || done.send(gradient.add(&one)));
            is_done.recv().unwrap().unwrap();
            sum[0] += 10.0;
        })?;
        assert_eq!(gradient.take_or_zero()?.to_vec1::<f32>()?, [12.0]);
        Ok(())
    }
}
