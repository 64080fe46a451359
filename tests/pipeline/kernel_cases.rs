//! Seeded cases for the kernels, which the tests of each backend share.

use std::ops::Range;

use girandole::candle_core::{DType, Device};
use girandole_kernels::check::{Case, compare};
use girandole_kernels::{Attention, DeltaHeads, Key, Mask, Router};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

/// Empty rows, short ones, and lengths on both sides of every backend's tiles.
fn lengths() -> impl Strategy<Value = Vec<usize>> {
    let near_a_tile = (select(&[16, 32, 48, 64, 96, 128][..]), 0..3usize).prop_map(|(tile, step)| tile + step - 1);
    let others = proptest::collection::vec(prop_oneof![Just(0), 1..20usize], 0..3);
    (near_a_tile, others).prop_map(|(one, others)| [vec![one], others].concat()).prop_shuffle()
}

/// First slices and later ones, which start and end on both sides of tiles.
fn slice() -> impl Strategy<Value = Range<usize>> {
    let size = |short| prop_oneof![short, (select(&[16, 32, 48, 64, 96][..]), 0..3usize).prop_map(|(a, b)| a + b - 1)];
    (size(0..3usize), size(1..4usize)).prop_map(|(start, length)| start..start + length)
}

fn attention() -> impl Strategy<Value = Attention> {
    let widths = select(&[2, 6, 8, 16, 22, 40, 64, 64, 70, 80, 128, 128, 136, 256][..]);
    let window = proptest::option::weighted(0.4, prop_oneof![1..10usize, 30..70usize, Just(usize::MAX)]);
    (1..3usize, 1..3usize, widths, window, any::<Option<u64>>()).prop_map(
        |(key_heads, group, head_width, window, seed)| {
            let mask = seed.map(|seed| Mask::new(Key::new(seed), 0.3));
            Attention { heads: key_heads * group, key_heads, head_width, window, mask }
        },
    )
}

fn delta_heads() -> impl Strategy<Value = DeltaHeads> {
    // From 96 on, a GPU computes in bf16.
    let widths = [&[1, 7, 8, 16, 24, 33, 40][..], &[96, 97, 104, 128]].map(|all| (select(all), select(all)));
    (1..3usize, 1..3usize, prop_oneof![3 => widths[0].clone(), 1 => widths[1].clone()]).prop_map(
        |(key_heads, group, (key_width, value_width))| DeltaHeads {
            heads: key_heads * group,
            key_heads,
            key_width,
            value_width,
        },
    )
}

/// With the width of its experts' outputs.
fn router() -> impl Strategy<Value = (Router, usize)> {
    (1..7usize, 1..4usize, any::<bool>(), select(&[1, 3, 8, 16, 65, 72][..])).prop_map(
        |(experts, chosen, renormalises, outputs)| {
            (Router { experts, chosen: chosen.min(experts), renormalises }, outputs)
        },
    )
}

/// Each kernel agrees with the composed one on `cases` random cases, and on a few large ones.
pub fn assert_kernels_agree(device: &Device, dtype: DType, cases: u32) {
    let width = prop_oneof![1..70usize, select(&[8, 64, 136, 257, 264][..])];
    let strategy = (lengths(), slice(), width, attention(), delta_heads(), router(), any::<u64>());
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&strategy, |(lengths, slice, width, attention, delta, router, seed)| {
        let (attentions, deltas, routers) = (vec![attention], vec![delta], vec![router]);
        Ok(compare(device, dtype, &Case { lengths, slice, width, attentions, deltas, routers, seed })?)
    });
    outcome.unwrap_or_else(|error| panic!("{error}"));

    assert_large_cases_agree(device, dtype);
}

/// What only size shows.
fn assert_large_cases_agree(device: &Device, dtype: DType) {
    let windowed =
        |heads, head_width, window| Attention { heads, key_heads: 1, head_width, window: Some(window), mask: None };
    let with_dropout = |attention| Attention { mask: Some(Mask::new(Key::new(3), 0.3)), ..attention };
    let many_heads = Attention { heads: 24, key_heads: 3, head_width: 16, window: None, mask: None };
    // In a window of 2 or 3, each pair of a query and a key weighs much, also those that meet across the edge of a tile.
    let at_edges = [windowed(1, 64, 2), windowed(2, 128, 3), windowed(1, 200, 2)];
    let cases = [
        (vec![131], 63..130, 8, [at_edges, at_edges.map(with_dropout)].concat()),
        // Tiles that the window hides, and some that it shows whole.
        (vec![290], 200..331, 8, vec![windowed(1, 64, 70), windowed(1, 128, 129)]),
        // Several blocks share each tile of keys, some with nothing to do. A window of 95 hides just one pair of a tile.
        (vec![1100, 5], 257..258, 8, vec![windowed(1, 8, 95), windowed(3, 16, 2)]),
        // Rows wider than a block, and a matrix in 4 bits with several groups of scales.
        (vec![9], 2..5, 2056, vec![many_heads]),
    ];
    for (lengths, slice, width, attentions) in cases {
        compare(device, dtype, &Case { attentions, seed: 1, ..Case::plain(lengths, slice, width) }).unwrap();
    }

    // The published models' states, over three chunks, and keys that are wider than a GPU's kernels take.
    let delta = |heads, key_width, value_width| DeltaHeads { heads, key_heads: 1, key_width, value_width };
    let deltas = vec![delta(4, 128, 128), delta(1, 136, 8)];
    compare(device, dtype, &Case { deltas, ..Case::plain(vec![131, 2], 0..1, 8) }).unwrap();
    // Their counts of experts, of which many get no token, and experts with several tiles in each direction.
    let router = |experts, chosen| Router { experts, chosen, renormalises: experts > 3 };
    for (lengths, width, router) in [(vec![20, 5], 16, (router(128, 8), 8)), (vec![140], 136, (router(3, 2), 144))] {
        compare(device, dtype, &Case { routers: vec![router], ..Case::plain(lengths, 0..1, width) }).unwrap();
    }
}
