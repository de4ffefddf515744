//! XLA's threads flush subnormal numbers to zero. A thread that one of them starts would do so for ever.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use std::arch::asm;

/// Runs `work` with the arithmetic that every other call has.
pub fn with_subnormals<R>(work: impl FnOnce() -> R) -> R {
    let before = change_control(|bits| bits & !FLUSH);
    let result = work();
    change_control(|_| before);
    result
}

const FLUSH: u64 = if cfg!(target_arch = "x86_64") { 0x8040 } else { 1 << 24 };

/// Gives the floating-point control register as it was.
fn change_control(change: impl FnOnce(u64) -> u64) -> u64 {
    let mut before = 0u64;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: both instructions touch only that register, and the low half of a local.
    unsafe {
        asm!("stmxcsr [{}]", in(reg) &raw mut before, options(nostack));
        asm!("ldmxcsr [{}]", in(reg) &change(before), options(nostack));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: both instructions touch only that register.
    unsafe {
        asm!("mrs {}, fpcr", out(reg) before, options(nostack));
        asm!("msr fpcr, {}", in(reg) change(before), options(nostack));
    }
    before
}
