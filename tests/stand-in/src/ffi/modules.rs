//! Entry points for modules, functions and launches.

use std::ffi::{CStr, c_char, c_void};
use std::slice;

use super::{Out, current, owner};
use crate::image::{ELF_HEADER_BYTES, ELF_MAGIC, cubin_len};
use crate::{Geometry, Handle, Status};

/// Loads an image, which comes without a length.
///
/// # Safety
/// `image` must be null, or point to a whole ELF file or to text that ends in a NUL.
unsafe fn load(image: *const u8) -> Result<Handle, Status> {
    let context = current()?;
    if image.is_null() {
        return Err(Status::InvalidValue);
    }
    // SAFETY: the comparison stops at the first difference, so it reads no further than a NUL.
    let is_elf = ELF_MAGIC.iter().enumerate().all(|(i, &byte)| unsafe { image.add(i).read() } == byte);
    // SAFETY: an ELF file has a header and is as long as that says, and anything else ends in a NUL.
    let bytes = unsafe {
        if is_elf {
            let len = cubin_len(slice::from_raw_parts(image, ELF_HEADER_BYTES));
            slice::from_raw_parts(image, len.filter(|&len| len < 1 << 31).ok_or(Status::InvalidImage)?)
        } else {
            CStr::from_ptr(image.cast()).to_bytes()
        }
    };
    context.load_module(bytes)
}

entry_points! {
    fn cuModuleLoadData(module: Out<Handle>, image: *const u8) {
        // SAFETY: the caller passes a cubin or PTX text.
        module.set_with(|| unsafe { load(image) })
    }

    fn cuModuleLoadDataEx(
        module: Out<Handle>,
        image: *const u8,
        _option_count: u32,
        _options: *const c_void,
        _values: *const c_void,
    ) {
        // SAFETY: the caller passes a cubin or PTX text.
        module.set_with(|| unsafe { load(image) })
    }

    fn cuModuleUnload(module: Handle) {
        current()?.unload_module(module)
    }

    fn cuModuleGetFunction(function: Out<Handle>, module: Handle, name: *const c_char) {
        if name.is_null() {
            return Err(Status::InvalidValue);
        }
        // SAFETY: the caller's name ends in a NUL.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        function.set(owner(module)?.function(module, &name)?)
    }

    fn cuFuncGetAttribute(value: Out<u32>, attribute: u32, function: Handle) {
        value.set(owner(function)?.function_attribute(function, attribute)?)
    }

    fn cuFuncSetAttribute(function: Handle, attribute: u32, value: i32) {
        owner(function)?.set_function_attribute(function, attribute, value)
    }

    fn cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks: Out<u32>, function: Handle, threads: i32, shared: usize) {
        blocks.set(owner(function)?.occupancy(function, threads, shared)?)
    }

    fn cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
        blocks: Out<u32>,
        function: Handle,
        threads: i32,
        shared: usize,
        _flags: u32,
    ) {
        blocks.set(owner(function)?.occupancy(function, threads, shared)?)
    }

    fn cuLaunchKernel(
        function: Handle,
        grid_x: u32,
        grid_y: u32,
        grid_z: u32,
        block_x: u32,
        block_y: u32,
        block_z: u32,
        dynamic_shared_bytes: u32,
        stream: Handle,
        arguments: *const *const u8,
        extra: *const c_void,
    ) {
        let context = current()?;
        if !extra.is_null() {
            return Err(Status::NotSupported);
        }
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        context.launch(function, Geometry { grid, block, dynamic_shared_bytes }, stream, |index, bytes| {
            if arguments.is_null() {
                return Err(Status::InvalidValue);
            }
            // SAFETY: the caller passes one pointer for each parameter, to a value of that parameter's size.
            unsafe { arguments.add(index).read().copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) };
            Ok(())
        })
    }
}
