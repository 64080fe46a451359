//! Single PTX instructions, bit for bit against what a real GPU gave for the same inputs.
//!
//! Each line of `instructions.txt` has a checksum of the results, and then code. To add one, give it any checksum and
//! run this test on a GPU, which prints the right line. To see which inputs differ, set `INSTRUCTION_RESULTS` to a file
//! on each side, and compare the files.

use std::fmt::Write;

use girandole::Key;

use crate::gpu::{Gpu, address, launch, shape};

const THREADS: usize = 4096;

/// The code reads `a`, `b` and `c` at three widths, or the predicate `p`. It writes one of the `d` registers, or `q`.
/// `cell` and `row` are addresses of 16 bytes of the thread's own, in global and shared memory, that hold `a64` and
/// `b64`.
const KERNEL: &str = "
    .version 8.0
    .target sm_80
    .address_size 64
    .entry instruction(.param .u64 inputs, .param .u64 results) {
        .reg .b16 a16, b16, c16, d16, d_f16, d_bf16;
        .reg .b32 a32, b32, c32, d32, d_f32, d_f16x2, d_bf16x2, row, x<8>;
        .reg .b64 a64, b64, c64, d64, d_f64, cell, result;
        .reg .pred p, q;
        .shared .align 16 .b8 tile[512];
        mov.u32 x0, %ctaid.x; mov.u32 x1, %tid.x; mad.lo.u32 x0, x0, 32, x1;
        ld.param.u64 cell, [inputs]; mad.wide.u32 cell, x0, 80, cell;
        ld.param.u64 result, [results]; mad.wide.u32 result, x0, 8, result;
        ld.global.v2.b64 {a64, b64}, [cell]; ld.global.b64 c64, [cell+16];
        ld.global.b32 a32, [cell+24]; ld.global.b32 b32, [cell+32]; ld.global.b32 c32, [cell+40];
        ld.global.b16 a16, [cell+48]; ld.global.b16 b16, [cell+56]; ld.global.b16 c16, [cell+64];
        ld.global.b32 x0, [cell+72]; setp.lt.s32 p, x0, 0;
        mov.u32 row, tile; mad.lo.u32 row, x1, 16, row; st.shared.v2.b64 [row], {a64, b64};
        bar.sync 0;
        CODE
        STORE
    }";

/// Each register for results: its bits, and the bits of the exponent and the fraction of the floats in it.
const RESULTS: [(&str, u32, u32, u32); 10] = [
    ("d_bf16x2", 32, 8, 7),
    ("d_f16x2", 32, 5, 10),
    ("d_bf16", 16, 8, 7),
    ("d_f16", 16, 5, 10),
    ("d_f32", 32, 8, 23),
    ("d_f64", 64, 11, 52),
    ("d16", 16, 0, 0),
    ("d32", 32, 0, 0),
    ("d64", 64, 0, 0),
    ("q", 32, 0, 0),
];

/// One of 32 values at which instructions change their behaviour, as an integer or as a float with this exponent.
fn edge(index: u64, bits: u32, exponent_bits: u32) -> u64 {
    let (unit, sign) = (1u64 << (bits - 1 - exponent_bits), 1u64 << (bits - 1));
    let (one, infinity) = (((1 << (exponent_bits - 1)) - 1) * unit, sign - unit);
    let integers = [0, 1, 5, bits.into(), sign - 1];
    let floats = [unit - 1, unit, one - unit, one - 1, one, one + 1, one + unit / 2, one + unit + unit / 4];
    let extremes = [infinity - 1, infinity, infinity + unit / 2];
    [&integers[..], &floats, &extremes].concat()[index as usize % 16] | (index / 16 % 2 * sign)
}

/// Threads take all pairs of edges, then floats of similar sizes, then small integers, and then any bits.
fn input(thread: u64, operand: u64, bits: u32) -> u64 {
    let random = Key::new(thread).with(operand).with(bits.into()).bits();
    let exponent_bits = if bits == 64 {
        11
    } else if bits == 16 && thread.is_multiple_of(2) && thread >= 1024 {
        5
    } else {
        8
    };
    let near_one = edge(9, bits, exponent_bits) + (random >> 2) % (12 << (bits - 1 - exponent_bits));
    match thread / 512 {
        0 | 1 => edge([thread, thread / 32, random][operand as usize], bits, exponent_bits),
        2 => edge(random, bits, if bits == 16 { 5 } else { exponent_bits }),
        3 | 4 => (near_one - (4 << (bits - 1 - exponent_bits))) ^ (random << (bits - 1)),
        5 if operand > 0 => random % 70,
        _ => random,
    }
}

/// The bits of a NaN differ between GPUs, so every NaN counts as all ones.
fn with_plain_nans(value: u64, bits: u32, exponent_bits: u32, fraction_bits: u32) -> u64 {
    let width = 1 + exponent_bits + fraction_bits;
    let (all, infinity) = (u64::MAX >> (64 - width), ((1u64 << exponent_bits) - 1) << fraction_bits);
    let is_nan = |shift: &u32| value >> shift & all >> 1 > infinity;
    (0..bits).step_by(width as usize).filter(is_nan).fold(value, |value, shift| value | all << shift)
}

#[test]
#[ignore = "needs a GPU, real or simulated"]
fn each_instruction_gives_the_bits_that_a_real_gpu_gave() -> crate::driver::Outcome {
    let of_thread = |thread| {
        let operands = [64, 32, 16].into_iter().flat_map(move |bits| (0..3).map(move |at| input(thread, at, bits)));
        operands.chain([Key::new(thread).bits()])
    };
    let inputs: Vec<u64> = (0..THREADS as u64).flat_map(of_thread).collect();
    let (gpu, mut wrong, mut all_results) = (Gpu::open(), String::new(), String::new());
    for line in include_str!("instructions.txt").lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let (expected, code) = line.split_once(' ').unwrap();
        let (name, bits, exponent_bits, fraction_bits) = RESULTS
            .into_iter()
            .find(|(name, ..)| code.contains(&format!(" {name}")) || code.contains(&format!("{{{name}")))
            .unwrap();
        let store = match name {
            "q" => "selp.b32 d32, 1, 0, q; st.global.b32 [result], d32;".into(),
            _ => format!("st.global.b{bits} [result], {name};"),
        };
        let kernel = gpu.load(&KERNEL.replace("CODE", code).replace("STORE", &store), "instruction");
        let kernel = kernel.unwrap_or_else(|error| panic!("{code}: {error}"));
        let (cells, results) = (gpu.stream.clone_htod(&inputs)?, gpu.stream.alloc_zeros::<u64>(THREADS)?);
        launch(&gpu.stream, &kernel, shape(THREADS as u32 / 32, 32), &[address(&cells), address(&results)])?;
        let mut results = gpu.stream.clone_dtoh(&results)?;
        if exponent_bits > 0 {
            results.iter_mut().for_each(|value| *value = with_plain_nans(*value, bits, exponent_bits, fraction_bits));
        }
        let found = format!("{:08x}", results.iter().fold(Key::new(0), |sum, &value| sum.with(value)).bits() >> 32);
        if found != expected {
            writeln!(wrong, "{found} {code}")?;
        }
        writeln!(all_results, "{code}")?;
        results.iter().enumerate().try_for_each(|(thread, value)| writeln!(all_results, "{thread} {value:x}"))?;
    }
    if let Some(path) = std::env::var_os("INSTRUCTION_RESULTS") {
        let inputs: String = inputs.chunks(inputs.len() / THREADS).map(|words| format!("{words:x?}\n")).collect();
        std::fs::write(path, inputs + &all_results)?;
    }
    assert!(wrong.is_empty(), "these lines have other checksums here:\n{wrong}");
    Ok(())
}
