//! cuRAND's generators. The distributions are cuRAND's, and the numbers are not.

use std::ffi::c_int;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;

use super::{Out, refuse};
use crate::floats::Format;
use crate::machine::machine;

const LENGTH_NOT_MULTIPLE: c_int = 105;

struct Generator {
    stream: usize,
    /// Gives each call its seed.
    seeds: StdRng,
}

impl Generator {
    fn fill(&mut self, to: u64, count: usize, format: Format, draw: impl Fn(&mut StdRng) -> f64 + Send + 'static) {
        let mut rng = StdRng::from_rng(&mut self.seeds);
        machine().launch(self.stream, "launch", "curand", move |access| {
            access.modify(to, count * format.bytes(), |bytes| {
                bytes.chunks_exact_mut(format.bytes()).for_each(|element| format.write(element, draw(&mut rng)));
            });
        });
    }

    /// Zero is left out, and one is not.
    fn uniform(&mut self, to: u64, count: usize, format: Format) {
        self.fill(to, count, format, |rng| 1.0 - rng.random::<f64>());
    }

    fn normal(&mut self, to: u64, count: usize, format: Format, mean: f64, deviation: f64) -> c_int {
        if count % 2 == 1 {
            return refuse(LENGTH_NOT_MULTIPLE, format_args!("{count} normal numbers, which come in pairs"));
        }
        self.fill(to, count, format, move |rng| mean + deviation * rng.sample::<f64, _>(StandardNormal));
        0
    }
}

calls! {
    fn curandCreateGenerator(generator: Out<Box<Generator>>) {
        generator.write(Box::new(Generator { stream: 0, seeds: StdRng::seed_from_u64(0) }))
    }
    fn curandDestroyGenerator(generator: Box<Generator>) { drop(generator) }
    fn curandSetStream(generator: &mut Generator, stream: usize) { generator.stream = stream }
    fn curandSetPseudoRandomGeneratorSeed(generator: &mut Generator, seed: u64) {
        generator.seeds = StdRng::seed_from_u64(seed)
    }
    fn curandGenerateUniform(generator: &mut Generator, to: u64, count: usize) {
        generator.uniform(to, count, Format::F32)
    }
    fn curandGenerateUniformDouble(generator: &mut Generator, to: u64, count: usize) {
        generator.uniform(to, count, Format::F64)
    }
}

#[unsafe(no_mangle)]
extern "C" fn curandGenerateNormal(
    generator: &mut Generator,
    to: u64,
    count: usize,
    mean: f32,
    deviation: f32,
) -> c_int {
    generator.normal(to, count, Format::F32, mean.into(), deviation.into())
}

#[unsafe(no_mangle)]
extern "C" fn curandGenerateNormalDouble(
    generator: &mut Generator,
    to: u64,
    count: usize,
    mean: f64,
    deviation: f64,
) -> c_int {
    generator.normal(to, count, Format::F64, mean, deviation)
}
