//! What differs among operating systems.

#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

#[cfg(unix)]
pub use unix::*;
#[cfg(windows)]
pub use windows::*;

/// The bytes that the machine can still give.
#[cfg(target_os = "linux")]
pub fn available_memory() -> Option<usize> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    let kilobytes: usize = text.split_once("MemAvailable:")?.1.split_whitespace().next()?.parse().ok()?;
    Some(kilobytes << 10)
}

/// The bytes that the machine can still give.
#[cfg(not(target_os = "linux"))]
pub fn available_memory() -> Option<usize> {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    system.available_memory().try_into().ok().filter(|&bytes| bytes > 0)
}
