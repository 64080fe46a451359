//! The memory that a block's threads see. Every access is checked for its bounds and its alignment.

use super::Result;
use super::kernel::{Kernel, VARIABLES_ADDRESS};
use super::shared::{SharedMemory, Thread};
use super::types::Space;
use super::warp::{LANES, Warp};

/// One allocation of device memory, lent to a kernel for as long as it runs.
pub struct Region {
    pub start: u64,
    pub bytes: Vec<u8>,
    pub was_written: bool,
}

/// What a kernel's threads have done.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Executed {
    /// Loaded from and stored to device memory. A load of one place by a whole warp counts once.
    pub moved_bytes: u64,
    /// The matrices of 8 by 8 that `ldmatrix` has loaded. Each takes a multiprocessor's shared memory a clock.
    pub loaded_matrices: u64,
    /// `mma` instructions. One of `m16n8k16` takes an H100's multiprocessor a clock.
    pub matrix_products: u64,
}

impl std::ops::Add for Executed {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            moved_bytes: self.moved_bytes + other.moved_bytes,
            loaded_matrices: self.loaded_matrices + other.loaded_matrices,
            matrix_products: self.matrix_products + other.matrix_products,
        }
    }
}

/// Lends the allocation that holds an address, if there is one.
pub type Lender<'a> = &'a mut dyn FnMut(u64) -> Option<Region>;

pub struct Block<'a> {
    pub shared: SharedMemory,
    pub regions: Vec<Region>,
    pub executed: Executed,
    /// The region of the latest access, which most likely holds the next one too.
    latest: usize,
    lend: Lender<'a>,
    arguments: &'a [u8],
    variables: &'a [u8],
}

#[cold]
fn outside(space: Space, address: u64, size: usize, lane: usize) -> String {
    if address >> 32 == VARIABLES_ADDRESS >> 32 {
        return format!("lane {lane} is past a module's variables, or writes to one, which is not simulated");
    }
    format!("lane {lane} is out of bounds, with {size} bytes at {address:#x} in {space:?} memory")
}

#[inline]
fn check_alignment(address: u64, size: usize, lane: usize) -> Result {
    match address & (size as u64 - 1) {
        0 => Ok(()),
        _ => Err(misaligned(address, size, lane)),
    }
}

#[cold]
fn misaligned(address: u64, size: usize, lane: usize) -> String {
    format!("lane {lane} is misaligned, with {size} bytes at {address:#x}")
}

fn part(bytes: &[u8], offset: u64, size: usize) -> Option<&[u8]> {
    bytes.get(offset as usize..)?.get(..size)
}

fn local(warp: &mut Warp, lane: usize, offset: u64, size: usize) -> Option<&mut [u8]> {
    let each = warp.local.len() / LANES;
    warp.local[lane * each..][..each].get_mut(offset as usize..)?.get_mut(..size)
}

impl<'a> Block<'a> {
    pub fn new(kernel: &'a Kernel, dynamic_shared_bytes: usize, arguments: &'a [u8], lend: Lender<'a>) -> Self {
        let shared = SharedMemory::new(kernel, dynamic_shared_bytes);
        let (regions, executed) = Default::default();
        Self { shared, regions, executed, latest: 0, lend, arguments, variables: &kernel.variables }
    }

    /// Copies the bytes at a place into `to`, whose length is a power of two.
    #[inline(always)]
    pub fn load(&mut self, warp: &mut Warp, lane: usize, place: (Space, u64), to: &mut [u8]) -> Result {
        check_alignment(place.1, to.len(), lane)?;
        self.load_unaligned(warp, lane, place, to)
    }

    #[inline(always)]
    pub fn load_unaligned(&mut self, warp: &mut Warp, lane: usize, place: (Space, u64), to: &mut [u8]) -> Result {
        let ((space, address), size) = (place, to.len());
        let found = match space {
            Space::Shared => self.shared.read(Thread::of(warp, lane), address, size)?,
            Space::Local => local(warp, lane, address, size).map(|bytes| &*bytes),
            Space::Parameter => part(self.arguments, address, size),
            _ if address >> 32 == VARIABLES_ADDRESS >> 32 => part(self.variables, address - VARIABLES_ADDRESS, size),
            _ => self.global(address, size, false).map(|bytes| &*bytes),
        };
        to.copy_from_slice(found.ok_or_else(|| outside(space, address, size, lane))?);
        Ok(())
    }

    #[inline(always)]
    pub fn store(&mut self, warp: &mut Warp, lane: usize, (space, address): (Space, u64), from: &[u8]) -> Result {
        check_alignment(address, from.len(), lane)?;
        let found = match space {
            Space::Shared => self.shared.write(Thread::of(warp, lane), address, from)?,
            _ => self.writable(warp, lane, (space, address), from.len()),
        };
        found.ok_or_else(|| outside(space, address, from.len(), lane))?.copy_from_slice(from);
        Ok(())
    }

    /// The bytes for an atomic operation to change.
    pub fn atomic<'b>(
        &'b mut self,
        warp: &'b mut Warp,
        lane: usize,
        place: (Space, u64),
        size: usize,
    ) -> Result<&'b mut [u8]> {
        let (space, address) = place;
        check_alignment(address, size, lane)?;
        let found = match space {
            Space::Shared => self.shared.atomic(Thread::of(warp, lane), address, size)?,
            _ => self.writable(warp, lane, place, size),
        };
        found.ok_or_else(|| outside(space, address, size, lane))
    }

    /// Claims the place in shared memory that a `cp.async` from `source` will write.
    pub fn start_copy(&mut self, warp: &Warp, lane: usize, to: u64, source: u64, size: usize) -> Result {
        check_alignment(to, size, lane).and(check_alignment(source, size, lane))?;
        let found = self.shared.start_copy(Thread::of(warp, lane), to, size)?;
        found.ok_or_else(|| outside(Space::Shared, to, size, lane))
    }

    #[inline(always)]
    fn writable<'b>(
        &'b mut self,
        warp: &'b mut Warp,
        lane: usize,
        place: (Space, u64),
        size: usize,
    ) -> Option<&'b mut [u8]> {
        match place {
            (Space::Local, address) => local(warp, lane, address, size),
            (Space::Global, address) => self.global(address, size, true),
            _ => None,
        }
    }

    #[inline(always)]
    fn global(&mut self, address: u64, size: usize, is_write: bool) -> Option<&mut [u8]> {
        if !self.regions.get(self.latest).is_some_and(|region| region.holds(address)) {
            self.latest = self.find_region(address)?;
        }
        let region = &mut self.regions[self.latest];
        region.was_written |= is_write;
        self.executed.moved_bytes += size as u64;
        region.bytes[(address - region.start) as usize..].get_mut(..size)
    }

    fn find_region(&mut self, address: u64) -> Option<usize> {
        self.regions.iter().position(|region| region.holds(address)).or_else(|| {
            self.regions.push((self.lend)(address)?);
            Some(self.regions.len() - 1)
        })
    }
}

impl Region {
    #[inline(always)]
    fn holds(&self, address: u64) -> bool {
        address.wrapping_sub(self.start) < self.bytes.len() as u64
    }
}
