//! Choice of the instruction set. pulp detects it, but under its own dispatch all loops have one name in a profile.

use pulp::Arch;

/// How tiles multiply.
#[derive(Clone, Copy)]
pub(super) struct Arithmetic {
    pub arch: Arch,
    /// Whether each float of the operands holds two bf16, whose dot product is taken.
    pub takes_pairs: bool,
}

impl Arithmetic {
    #[inline]
    pub fn fastest(is_bf16: bool) -> Self {
        // Only AMD's processors have SSE4a. Intel's recent ones multiply pairs at half the speed of f32.
        #[cfg(target_arch = "x86_64")]
        let has_dots = || is_x86_feature_detected!("avx512bf16") && is_x86_feature_detected!("sse4a");
        #[cfg(not(target_arch = "x86_64"))]
        let has_dots = || false;
        Self { arch: Arch::new(), takes_pairs: is_bf16 && has_dots() }
    }
}

/// Compiles `$body` for each instruction set, and runs the best one that this CPU has. What it calls must be
/// `#[inline(always)]` to share in that. A profile shows it as the function that it stands in, with `::avx2` or `::avx512`.
macro_rules! vectorized {
    ($body:expr) => {
        $crate::cpu::simd::with_simd!(pulp::Arch::new(), |_| $body)
    };
}

/// The same for a given [`pulp::Arch`], whose [`pulp::Simd`] the body gets.
macro_rules! with_simd {
    ($arch:expr, |$simd:pat_param| $body:expr) => {
        match $arch {
            #[cfg(target_arch = "x86_64")]
            pulp::Arch::V4($simd) => {
                $crate::cpu::simd::compiled_for!(avx512, "avx512f,avx512bw,avx512dq,avx512vl", $body)
            }
            #[cfg(target_arch = "x86_64")]
            pulp::Arch::V3($simd) => $crate::cpu::simd::compiled_for!(avx2, "avx2", $body),
            #[cfg(target_arch = "aarch64")]
            pulp::Arch::Neon($simd) => $body,
            _ => {
                let $simd = pulp::Scalar::new();
                $body
            }
        }
    };
}

/// Only for a CPU that is known to have the features.
#[cfg(target_arch = "x86_64")]
macro_rules! compiled_for {
    ($name:ident, $features:literal, $body:expr) => {{
        #[target_feature(enable = $features, enable = "fma,bmi1,bmi2,lzcnt")]
        fn $name<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        let body = $crate::cpu::simd::once(
            #[inline(always)]
            || $body,
        );
        #[allow(unsafe_code)]
        // SAFETY: each use has detected the features, or holds the `V3` or `V4` that pulp makes only where they are.
        unsafe {
            $name(body)
        }
    }};
}

#[cfg(target_arch = "x86_64")]
pub(super) use compiled_for;
pub(super) use {vectorized, with_simd};

/// Makes a closure `FnOnce`. Any other would be called through a shim, which may not be inlined.
#[cfg(target_arch = "x86_64")]
pub(super) fn once<T, F: FnOnce() -> T>(body: F) -> F {
    body
}
