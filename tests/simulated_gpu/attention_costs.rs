//! What bounds flash attention's speed on a card: its blocks, their shared memory, and their loads of it.

use girandole::candle_core::{DType, Result, Tensor};
use girandole_kernels::{self as kernels, Attention, Buffer, Key, Mask, Rows};

use crate::driver::{Log, is_on_counting_host, take_executed};
use crate::gpu::Gpu;

/// A launch of a flash kernel.
#[derive(Debug)]
struct Launch {
    kernel: String,
    blocks: usize,
    shared_bytes: usize,
}

fn causal(heads: usize, key_heads: usize, head_width: usize) -> Attention {
    Attention { heads, key_heads, head_width, window: None, mask: None }
}

/// Runs both passes on one row. Returns the launches forward, by queries and by keys.
fn attend(attention: &Attention, length: usize) -> Result<[Launch; 3]> {
    let Gpu { device, stream } = Gpu::open();
    kernels::prepare(&device)?;
    let (kernels, rows) = (kernels::fastest(&device, DType::BF16), Rows::new([(0, length)]));
    let input = Buffer::of(&Tensor::zeros((length, attention.inputs()), DType::BF16, &device)?)?;
    Log::take();
    let attended = kernels.attention(&input, attention, &rows, None)?;
    kernels.attention_backward(&input, &attended, &attended.output, attention, &rows, None)?;
    stream.synchronize().unwrap();
    let launch = |detail: &str| {
        let [kernel, blocks, bytes] = detail.split(' ').collect::<Vec<_>>().try_into().unwrap();
        Launch { kernel: kernel.into(), blocks: blocks.parse().unwrap(), shared_bytes: bytes.parse().unwrap() }
    };
    let log = Log::take();
    let flash = log.on(0, "blocks").filter(|call| call.detail.starts_with("flash"));
    Ok(flash.map(|call| launch(&call.detail)).collect::<Vec<_>>().try_into().expect("all passes are on tensor cores"))
}

#[test]
#[ignore = "needs the simulated driver"]
fn few_key_heads_still_fill_an_h100() -> Result<()> {
    if is_on_counting_host("90") {
        for (heads, width) in [(14, 64), (2, 64), (16, 128), (2, 128), (8, 256)] {
            let [.., by_keys] = attend(&causal(heads, 2, width), 4096)?;
            println!("{heads} heads of {width} over 2: {by_keys:?}");
            assert!(by_keys.blocks >= 2 * 132, "two blocks for each multiprocessor");
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs the simulated driver"]
fn two_blocks_fit_a_multiprocessor_of_every_card() -> Result<()> {
    for (capability, kibibytes, widest) in [("80", 164, 128), ("89", 100, 128), ("90", 228, 256)] {
        if !is_on_counting_host(capability) {
            continue;
        }
        for mask in [None, Some(Mask::new(Key::new(0), 0.1))] {
            for width in [64, 128, 256] {
                for Launch { kernel, shared_bytes, .. } in attend(&Attention { mask, ..causal(2, 1, width) }, 8)? {
                    // The driver keeps 1 KiB of its own for each block.
                    let fitting = (kibibytes << 10) / (shared_bytes + 1024);
                    assert!(fitting >= if width <= widest { 2 } else { 1 }, "{kernel} takes {shared_bytes} bytes");
                }
            }
        }
    }
    Ok(())
}

/// On an H100 a multiprocessor takes a clock for each `mma`, and for each matrix that it loads from shared memory.
#[test]
#[ignore = "needs the simulated driver"]
fn shared_memory_lets_the_forward_pass_reach_55_percent_of_the_tensor_cores_peak() -> Result<()> {
    for width in [64, 128] {
        take_executed("");
        let ceilings = attend(&causal(1, 1, width), 256)?.map(|launch| {
            let executed = take_executed(&launch.kernel);
            let ceiling = executed.matrix_products as f64 / executed.loaded_matrices as f64;
            println!("{}: {:.0}%", launch.kernel, 100.0 * ceiling);
            ceiling
        });
        assert!(ceilings[0] >= 0.55, "{ceilings:?}");
    }
    Ok(())
}
