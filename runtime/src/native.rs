//! Loads and calls compiled CPU kernels.

use std::ffi::c_void;
use std::fs;
use std::path::Path;

use libloading::Library;

use crate::{Error, cc, library};

/// A loaded library with the function `pairs`, and perhaps `points`. It is unloaded on drop.
#[derive(Debug)]
pub struct Kernel {
    pairs: Function,
    points: Option<Function>,
    _library: Library,
}

type Input = *const c_void;
type Output = *mut c_void;
type Function = unsafe extern "C" fn(usize, usize, Input, Input, Input, Input, Output, Output, Output);

impl Kernel {
    /// Loads the bytes of a shared library, which the caller has compiled or verified. No file is left behind.
    pub fn load(image: &[u8]) -> Result<Self, Error> {
        #[cfg(target_os = "linux")]
        match Self::load_from_memory(image) {
            Ok(kernel) => return Ok(kernel),
            // Some systems have no /proc, or forbid running code from a memory file.
            Err(error) => tracing::debug!(%error, "loading the kernel through a temporary file"),
        }
        Self::load_from_file(image)
    }

    /// Calls `void pairs(long rows, long columns, const T*, const T*, const T*, const T*, T*, T*, T*)`.
    ///
    /// The caller must have generated the source for this `T`, and sized every slice for what that source does
    /// with `rows` and `columns`: nothing here can check it. On x86-64, subnormal results flush to zero.
    #[inline]
    pub fn call<T>(&self, rows: usize, columns: usize, inputs: [&[T]; 4], outputs: [&mut [T]; 3]) {
        let inputs = inputs.map(|slice| slice.as_ptr().cast());
        let outputs = outputs.map(|slice| slice.as_mut_ptr().cast());
        // SAFETY: `self` keeps the code loaded, and by the contract above it stays within the borrowed slices.
        unsafe { invoke(self.pairs, rows, columns, inputs, outputs) }
    }

    /// Calls `points`, which has the same signature and contract, with the number of a function in place of the columns.
    /// Subnormal results are kept.
    pub fn call_points<T>(&self, lanes: usize, function: usize, inputs: [&[T]; 4], outputs: [&mut [T]; 3]) {
        let points = self.points.expect("the source has the function `points`");
        let [a, b, c, d] = inputs.map(|slice| slice.as_ptr().cast());
        let [e, f, g] = outputs.map(|slice| slice.as_mut_ptr().cast());
        // SAFETY: as in `call`.
        unsafe { points(lanes, function, a, b, c, d, e, f, g) }
    }

    #[cfg(target_os = "linux")]
    fn load_from_memory(image: &[u8]) -> Result<Self, Error> {
        use std::io::{self, Write};
        use std::os::fd::FromRawFd;
        use std::os::unix::fs::MetadataExt;

        let failed = |cause| Error::system("write a memory file", cause);
        // SAFETY: the name is a C string.
        let descriptor = unsafe { libc::memfd_create(c"keopsc-kernel".as_ptr(), libc::MFD_CLOEXEC) };
        if descriptor < 0 {
            return Err(failed(io::Error::last_os_error()));
        }
        // SAFETY: the descriptor is new, and has no other owner.
        let mut file = unsafe { fs::File::from_raw_fd(descriptor) };
        file.write_all(image).map_err(failed)?;
        // `dlopen` returns any loaded library of the same path, and descriptor numbers are reused. Spelling the
        // inode in steps that lead nowhere makes the path unique, so a kernel need not hold its descriptor.
        let inode = file.metadata().map_err(failed)?.ino();
        let steps: String =
            (0..u64::BITS).map(|bit| if inode >> bit & 1 == 1 { "./" } else { "/" }).collect();
        Self::open(Path::new(&format!("/proc/self/fd/{steps}{descriptor}")))
    }

    fn load_from_file(image: &[u8]) -> Result<Self, Error> {
        let folder = cc::private_folder()?;
        let path = folder.path().join("kernel.so");
        fs::write(&path, image).map_err(|cause| Error::system(format!("write {}", path.display()), cause))?;
        Self::open(&path)
    }

    fn open(path: &Path) -> Result<Self, Error> {
        let rejected = |reason| Error::RejectedLibrary { reason };
        // SAFETY: the library is generated code, which has no initialisers of its own.
        let library = unsafe { library::open(path) }.map_err(rejected)?;
        let function = |name| {
            // SAFETY: the address is not null, generated code gives both functions this signature, and on Unix a
            // `long` has the size of a `usize`.
            library::address(&library, name)
                .map(|address| unsafe { std::mem::transmute::<*const c_void, Function>(address) })
        };
        let pairs = function("pairs").ok_or_else(|| rejected("it has no function `pairs`".to_owned()))?;
        Ok(Self { pairs, points: function("points"), _library: library })
    }
}

/// Calls `pairs` with flush-to-zero set, since each subnormal result would cost a microcode assist.
///
/// # Safety
/// `pairs` must be sound to call with these arguments.
#[cfg(all(target_arch = "x86_64", unix))]
#[inline]
unsafe fn invoke(pairs: Function, rows: usize, columns: usize, inputs: [Input; 4], outputs: [Output; 3]) {
    const FLUSH_TO_ZERO: u32 = 1 << 15;
    // SAFETY: this is a System V call, with six arguments in registers and three on a stack that stays aligned.
    // The block restores the stack pointer and MXCSR, so no Rust code runs under the changed mode.
    unsafe {
        std::arch::asm!(
            "sub rsp, 32",
            "mov [rsp], rax",
            "mov [rsp + 8], r10",
            "mov [rsp + 16], r11",
            "stmxcsr [rsp + 24]",
            "mov eax, [rsp + 24]",
            "or eax, {flush}",
            "mov [rsp + 28], eax",
            "ldmxcsr [rsp + 28]",
            "call r12",
            "ldmxcsr [rsp + 24]",
            "add rsp, 32",
            flush = const FLUSH_TO_ZERO,
            in("r12") pairs,
            in("rdi") rows,
            in("rsi") columns,
            in("rdx") inputs[0],
            in("rcx") inputs[1],
            in("r8") inputs[2],
            in("r9") inputs[3],
            in("rax") outputs[0],
            in("r10") outputs[1],
            in("r11") outputs[2],
            clobber_abi("C"),
        );
    }
}

/// # Safety
/// `pairs` must be sound to call with these arguments.
#[cfg(not(all(target_arch = "x86_64", unix)))]
#[inline]
unsafe fn invoke(pairs: Function, rows: usize, columns: usize, inputs: [Input; 4], outputs: [Output; 3]) {
    let ([a, b, c, d], [e, f, g]) = (inputs, outputs);
    // SAFETY: the caller vouches for the call.
    unsafe { pairs(rows, columns, a, b, c, d, e, f, g) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernels_loaded_through_files_stay_distinct() {
        let compiler = cc::CCompiler::find().unwrap();
        let kernels = [1, 2].map(|value| {
            let source = format!(
                "typedef int *p; void pairs(long n, long m, p a, p b, p c, p d, p e) {{ *e = {value}; }}"
            );
            let image = compiler.compile(&source, &["-shared".into(), "-fPIC".into()]).unwrap();
            Kernel::load_from_file(&image).unwrap()
        });
        let values = kernels.each_ref().map(|kernel| {
            let mut out = [0];
            kernel.call(0, 0, [&[]; 4], [&mut out, &mut [], &mut []]);
            out[0]
        });
        assert_eq!(values, [1, 2]);
    }
}
