//! Entry points for memory.

use super::{Out, current, driver};
use crate::{Handle, Status};

/// The pool of device `n` has the handle `FIRST_POOL + n`. Pools hold nothing back, so they have no state.
const FIRST_POOL: Handle = 0x1000;

fn check_pool(pool: Handle) -> Result<(), Status> {
    let devices = driver()?.device_count();
    if (FIRST_POOL..FIRST_POOL + devices).contains(&pool) { Ok(()) } else { Err(Status::InvalidValue) }
}

/// # Safety
/// `source` must be valid for reading `len` bytes.
unsafe fn upload(target: u64, source: *const u8, len: usize, stream: Handle) -> Result<(), Status> {
    let context = current()?;
    if len == 0 {
        return context.upload(target, &[], stream);
    }
    match context.pinned_range(source.addr(), len)? {
        Some(pinned) => context.upload_pinned(target, pinned, stream),
        // SAFETY: the pointer is not null, and the caller vouches for the length.
        None => context.upload(target, unsafe { std::slice::from_raw_parts(source, len) }, stream),
    }
}

/// # Safety
/// `target` must be valid for writing `len` bytes.
unsafe fn download(target: *mut u8, source: u64, len: usize, stream: Handle) -> Result<(), Status> {
    let context = current()?;
    if len != 0
        && let Some(pinned) = context.pinned_range(target.addr(), len)?
    {
        return context.download_pinned(pinned, source, stream);
    }
    // SAFETY: `bytes` has `len` bytes, and lies in the stand-in's own memory.
    context.download(source, len, stream, |bytes| unsafe {
        target.copy_from_nonoverlapping(bytes.as_ptr(), len)
    })
}

entry_points! {
    fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) {
        let (free_bytes, total_bytes) = current()?.memory_info();
        free.set(free_bytes)?;
        total.set(total_bytes)
    }

    fn cuPointerGetAttribute(ordinal: Out<i32>, attribute: u32, address: u64) {
        const DEVICE_ORDINAL: u32 = 9;
        if attribute != DEVICE_ORDINAL {
            return Err(Status::NotSupported);
        }
        ordinal.set(driver()?.device_holding(address).ok_or(Status::InvalidValue)? as i32)
    }

    fn cuMemAlloc_v2(address: Out<u64>, size: usize) {
        current()?.forbid_in_capture(None, "cuMemAlloc")?;
        address.set_with(|| current()?.allocate(size))
    }

    fn cuMemAllocAsync(address: Out<u64>, size: usize, stream: Handle) {
        let context = current()?;
        context.check_stream(stream)?;
        address.set_with(|| if size == 0 { Ok(0) } else { context.allocate(size) })
    }

    fn cuMemFree_v2(address: u64) {
        current()?.forbid_in_capture(None, "cuMemFree")?;
        current()?.free(address)
    }

    fn cuMemFreeAsync(address: u64, stream: Handle) {
        current()?.free_after(address, stream)
    }

    fn cuDeviceGetDefaultMemPool(pool: Out<Handle>, device: i32) {
        pool.set(FIRST_POOL + driver()?.device(device)?)
    }

    fn cuDeviceGetMemPool(pool: Out<Handle>, device: i32) {
        pool.set(FIRST_POOL + driver()?.device(device)?)
    }

    fn cuMemPoolSetAttribute(pool: Handle, _attribute: u32, _value: *const u8) {
        check_pool(pool)
    }

    fn cuMemPoolTrimTo(pool: Handle, _keep: usize) {
        check_pool(pool)
    }

    fn cuMemHostAlloc(address: Out<*mut u8>, size: usize, _flags: u32) {
        address.set_with(|| current()?.allocate_pinned(size))
    }

    fn cuMemAllocHost_v2(address: Out<*mut u8>, size: usize) {
        address.set_with(|| current()?.allocate_pinned(size))
    }

    fn cuMemFreeHost(address: *mut u8) {
        current()?.free_pinned(address.addr())
    }

    fn cuMemsetD8_v2(target: u64, value: u8, count: usize) {
        current()?.fill(target, [value], count, 0)
    }

    fn cuMemsetD8Async(target: u64, value: u8, count: usize, stream: Handle) {
        current()?.fill(target, [value], count, stream)
    }

    fn cuMemsetD32_v2(target: u64, value: u32, count: usize) {
        current()?.fill(target, value.to_le_bytes(), count, 0)
    }

    fn cuMemsetD32Async(target: u64, value: u32, count: usize, stream: Handle) {
        current()?.fill(target, value.to_le_bytes(), count, stream)
    }

    fn cuMemcpyHtoD_v2(target: u64, source: *const u8, len: usize) {
        // SAFETY: the caller's buffer has `len` bytes.
        unsafe { upload(target, source, len, 0) }?;
        current()?.synchronize_stream(0)
    }

    fn cuMemcpyHtoDAsync_v2(target: u64, source: *const u8, len: usize, stream: Handle) {
        // SAFETY: the caller's buffer has `len` bytes.
        unsafe { upload(target, source, len, stream) }
    }

    fn cuMemcpyDtoH_v2(target: *mut u8, source: u64, len: usize) {
        // SAFETY: the caller's buffer has `len` bytes.
        unsafe { download(target, source, len, 0) }?;
        current()?.synchronize_stream(0)
    }

    fn cuMemcpyDtoHAsync_v2(target: *mut u8, source: u64, len: usize, stream: Handle) {
        // SAFETY: the caller's buffer has `len` bytes.
        unsafe { download(target, source, len, stream) }
    }

    fn cuMemcpyDtoD_v2(target: u64, source: u64, len: usize) {
        current()?.copy(target, source, len, 0)
    }

    fn cuMemcpyDtoDAsync_v2(target: u64, source: u64, len: usize, stream: Handle) {
        current()?.copy(target, source, len, stream)
    }
}
