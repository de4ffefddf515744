//! The C interface: the process's one driver, and each thread's stack of contexts.

/// Exports functions whose bodies may use `?` on a [`Status`], and which return it as a `CUresult`.
macro_rules! entry_points {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        /// # Safety
        /// Pointers must be as the CUDA driver API documents them for the function of this name.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            super::injection::intercept(stringify!($name), || $body).map_or_else(|status| status as u32, |()| 0)
        }
    )*};
}

mod devices;
mod injection;
mod inspection;
mod libraries;
mod memory;
mod modules;
mod streams;

use std::cell::Cell;
use std::sync::OnceLock;

use crate::{Config, Context, Driver, Handle, Status};

/// The driver, and the process that initialised it.
static DRIVER: OnceLock<Result<(Driver, u32), Status>> = OnceLock::new();

const MAX_PUSHED_CONTEXTS: usize = 32;

/// A thread's contexts. It has no destructor, so other thread-local destructors can still call the driver.
#[derive(Clone, Copy)]
struct ContextStack {
    /// The entry at zero is the null context of an empty stack.
    entries: [Handle; MAX_PUSHED_CONTEXTS + 1],
    top: usize,
}

thread_local! {
    static CONTEXTS: Cell<ContextStack> =
        const { Cell::new(ContextStack { entries: [0; MAX_PUSHED_CONTEXTS + 1], top: 0 }) };
}

fn current_handle() -> Handle {
    let stack = CONTEXTS.get();
    stack.entries[stack.top]
}

fn push_context(context: Handle) -> Result<(), Status> {
    let mut stack = CONTEXTS.get();
    stack.top += 1;
    *stack.entries.get_mut(stack.top).ok_or(Status::OutOfMemory)? = context;
    CONTEXTS.set(stack);
    Ok(())
}

fn pop_context() -> Option<Handle> {
    let stack = CONTEXTS.get();
    CONTEXTS.set(ContextStack { top: stack.top.checked_sub(1)?, ..stack });
    Some(stack.entries[stack.top])
}

fn initialize() -> Result<(), Status> {
    let outcome = DRIVER.get_or_init(|| {
        let config = Config::from_env().map_err(|message| {
            eprintln!("stand-in: {message}");
            Status::InvalidValue
        })?;
        if config.devices.is_empty() {
            return Err(Status::NoDevice);
        }
        if config.report_file.is_some() {
            atexit(report_leaks_at_exit);
        }
        Ok((Driver::new(config), std::process::id()))
    });
    outcome.as_ref().map_err(|status| *status)?;
    driver().map(drop)
}

unsafe extern "C" {
    safe fn atexit(callback: extern "C" fn()) -> std::ffi::c_int;
}

extern "C" fn report_leaks_at_exit() {
    if let Ok(driver) = driver() {
        driver.report_leaks();
    }
}

/// Fails before `cuInit`, and in a child that was forked after it.
fn driver() -> Result<&'static Driver, Status> {
    match DRIVER.get() {
        Some(Ok((driver, process))) if *process == std::process::id() => Ok(driver),
        _ => Err(Status::NotInitialized),
    }
}

fn current() -> Result<Context<'static>, Status> {
    driver()?.enter(current_handle())
}

fn owner(handle: Handle) -> Result<Context<'static>, Status> {
    driver()?.enter_owner(handle)
}

/// A pointer through which a result is returned. Only C callers make one, and they vouch for it.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    /// Computes the result only if there is somewhere to put it.
    fn set_with(self, value: impl FnOnce() -> Result<T, Status>) -> Result<(), Status> {
        if self.0.is_null() {
            return Err(Status::InvalidValue);
        }
        let value = value()?;
        // SAFETY: the caller of the entry point passed a pointer that is valid for writing a `T`.
        unsafe { self.0.write(value) };
        Ok(())
    }

    fn set(self, value: T) -> Result<(), Status> {
        self.set_with(|| Ok(value))
    }
}

/// Copies as much of `text` as fits, and a NUL, to a C caller's buffer.
///
/// # Safety
/// `buffer` must be null or valid for writing `capacity` bytes.
unsafe fn write_text(text: &str, buffer: *mut u8, capacity: usize) -> Result<(), Status> {
    if buffer.is_null() || capacity == 0 {
        return Err(Status::InvalidValue);
    }
    let len = text.len().min(capacity - 1);
    // SAFETY: `len + 1` bytes fit in the buffer.
    unsafe {
        buffer.copy_from_nonoverlapping(text.as_ptr(), len);
        buffer.add(len).write(0);
    }
    Ok(())
}
