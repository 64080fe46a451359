//! Runs a kernel's grid: the blocks one after another, and a block's warps in turn from barrier to barrier.

use super::Result;
use super::block::{Block, Executed, Lender, Region};
use super::kernel::{Kernel, Special};
use super::warp::{LANES, Stop, Warp};

pub struct Launch {
    pub grid: [usize; 3],
    pub block: [usize; 3],
    pub dynamic_shared_bytes: usize,
    /// Laid out as [`Kernel::parameters`] says.
    pub arguments: Vec<u8>,
}

/// Returns the allocations that the kernel borrowed from `lend`, and what it did.
pub fn run(kernel: &Kernel, launch: &Launch, lend: Lender) -> Result<(Vec<Region>, Executed)> {
    let mut block = Block::new(kernel, launch.dynamic_shared_bytes, &launch.arguments, &mut *lend);
    let threads: usize = launch.block.iter().product();
    let mut runner = Runner { kernel, launch, threads, spare: Vec::new() };
    for index in 0..launch.grid.iter().product() {
        let place = coordinates(index, launch.grid);
        runner
            .run_block(&mut block, place)
            .map_err(|error| format!("kernel {}, block {place:?}, {error}", kernel.name))?;
    }
    Ok((block.regions, block.executed))
}

fn coordinates(index: usize, [width, height, _]: [usize; 3]) -> [usize; 3] {
    [index % width, index / width % height, index / width / height]
}

struct Runner<'a> {
    kernel: &'a Kernel,
    launch: &'a Launch,
    threads: usize,
    /// Warps that have ended. Using their registers again keeps them in the cache.
    spare: Vec<Warp>,
}

impl Runner<'_> {
    fn run_block(&mut self, block: &mut Block, place: [usize; 3]) -> Result {
        block.shared.start_block();
        let mut at_barrier = Vec::new();
        for first_thread in (0..self.threads).step_by(LANES) {
            let warp = self.start_warp(first_thread, place);
            self.advance(warp, block, &mut at_barrier)?;
        }
        while !at_barrier.is_empty() {
            block.shared.pass_barrier();
            for warp in std::mem::take(&mut at_barrier) {
                self.advance(warp, block, &mut at_barrier)?;
            }
        }
        Ok(())
    }

    fn advance(&mut self, mut warp: Warp, block: &mut Block, at_barrier: &mut Vec<Warp>) -> Result {
        match warp.run(self.kernel, block)? {
            Stop::Barrier => at_barrier.push(warp),
            Stop::Exited => self.spare.push(warp),
        }
        Ok(())
    }

    fn start_warp(&mut self, first_thread: usize, block: [usize; 3]) -> Warp {
        let mut warp = self.spare.pop().unwrap_or_else(|| Warp::new(self.kernel));
        warp.restart(self.kernel, first_thread, LANES.min(self.threads - first_thread));
        for &(register, special) in &self.kernel.specials {
            warp.registers[register] = match special {
                // Most blocks are one row of threads, which needs no division.
                Special::Thread(0) if self.launch.block[0] == self.threads => {
                    std::array::from_fn(|lane| (first_thread + lane) as u64)
                }
                Special::Thread(axis) => {
                    std::array::from_fn(|lane| coordinates(first_thread + lane, self.launch.block)[axis] as u64)
                }
                Special::Lane => std::array::from_fn(|lane| lane as u64),
                Special::BlockSize(axis) => [self.launch.block[axis] as u64; LANES],
                Special::Block(axis) => [block[axis] as u64; LANES],
                Special::GridSize(axis) => [self.launch.grid[axis] as u64; LANES],
            };
        }
        warp
    }
}
