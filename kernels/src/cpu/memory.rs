//! Memory for results that a kernel writes whole.

use super::Element;

/// `count` elements of no particular value, which saves a pass over them. With debug assertions they are NaN, so that tests
/// find a kernel that reads one.
pub(crate) fn unset<T: Element>(count: usize) -> Vec<T> {
    if cfg!(debug_assertions) {
        return vec![T::narrow(f32::NAN); count];
    }
    let mut values = Vec::<T>::with_capacity(count);
    // SAFETY: the compiler must take the assembly to have written the memory, so it counts as initialised. Any bits are an
    // f32 or a bf16.
    unsafe {
        std::arch::asm!("/* {} */", in(reg) values.as_mut_ptr(), options(nostack, preserves_flags));
        values.set_len(count);
    }
    values
}
