//! Attention over rows with a fork. Each run is a slice, and a row has a cache for each branch.

use candle_core::Result;
use girandole_kernels::{Attended, Attention, Buffer, Cache, Kernels};

use super::forks::{Run, joined, sharable};

/// Of a row's first branch, and of its second.
pub(super) type Caches = [Option<Cache>; 2];

pub(super) struct ForkedAttention {
    pub kernels: &'static dyn Kernels,
    pub attention: Attention,
    pub runs: Vec<Run>,
}

impl ForkedAttention {
    /// Calls `visit` with the runs of each span. Only the caches of a `sliced` row outlast that.
    fn for_each_span(
        &self,
        mut sliced: Option<&mut Caches>,
        mut visit: impl FnMut(&[Run], &mut Caches) -> Result<()>,
    ) -> Result<()> {
        let mut spans = self.runs.chunk_by(|one, next| one.span == next.span);
        spans.try_for_each(|runs| visit(runs, sliced.take().unwrap_or(&mut Caches::default())))
    }

    fn cache<'a>(&self, [first, second]: &'a mut Caches, run: &Run, input: &Buffer) -> Result<&'a mut Cache> {
        let first = match first {
            Some(first) => first,
            None => first.insert(Cache::new(run.fork.second, &self.attention, input)?),
        };
        Ok(match second {
            _ if !run.is_second() => first,
            Some(second) => second,
            None => second.insert(first.branch(run.fork.shared, run.position(run.row_length))?),
        })
    }

    pub fn forward(&self, input: &Buffer, sliced: Option<&mut Caches>) -> Result<Attended> {
        let (mut outputs, mut sums) = (Vec::new(), Vec::new());
        self.for_each_span(sliced, |runs, caches| {
            for run in runs {
                let cache = Some(self.cache(caches, run, input)?);
                let Attended { output, log_sums } =
                    self.kernels.attention(&run.of(input)?, &self.attention, &run.rows(), cache)?;
                outputs.push(output);
                sums.push(log_sums);
            }
            Ok(())
        })?;
        Ok(Attended { output: joined(outputs)?, log_sums: joined(sums)? })
    }

    pub fn backward(
        &self,
        input: &Buffer,
        attended: Attended,
        gradient: Buffer,
        sliced: Option<&mut Caches>,
    ) -> Result<Buffer> {
        let (output, log_sums, gradient) =
            (sharable(attended.output)?, sharable(attended.log_sums)?, sharable(gradient)?);
        let mut found = Vec::new();
        self.for_each_span(sliced, |runs, caches| {
            for run in runs {
                self.cache(caches, run, input)?.store(&run.of(input)?.to_tensor()?, run.position(run.indices.start))?;
            }
            let first = found.len();
            for run in runs.iter().rev() {
                let attended = Attended { output: run.of(&output)?, log_sums: run.of(&log_sums)? };
                let (own, gradient, cache) =
                    (run.of(input)?, run.of(&gradient)?, Some(self.cache(caches, run, input)?));
                found.insert(
                    first,
                    self.kernels.attention_backward(&own, &attended, &gradient, &self.attention, &run.rows(), cache)?,
                );
                if let Some(second) = caches[1].take_if(|_| run.starts_second()) {
                    caches[0].as_mut().expect("the second is its branch").merge(second, run.fork.shared)?;
                }
            }
            Ok(())
        })?;
        joined(found)
    }
}
