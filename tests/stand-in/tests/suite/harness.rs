//! Compiles with NVRTC, and gives each test a driver of its own.

use std::ffi::CString;
use std::path::PathBuf;
use std::sync::Once;

use bytemuck::Pod;
use cudarc::nvrtc::{result, sys};
use keopsc_stand_in::{Config, Context, Driver, FaultKind, Geometry, Handle, Status};

pub const ARCHS: [u32; 3] = [75, 90, 120];

/// Opens a library for good, so that cudarc finds it by its soname.
pub fn preload(path: PathBuf) -> &'static libloading::Library {
    // SAFETY: these are NVRTC and the stand-in, whose initialisers are harmless.
    let library = unsafe { libloading::Library::new(&path) };
    Box::leak(Box::new(library.unwrap_or_else(|error| panic!("cannot open {}: {error}", path.display()))))
}

fn load_nvrtc() {
    let path = std::env::var_os("KEOPSC_NVRTC").expect("set KEOPSC_NVRTC to the path of libnvrtc.so.13");
    let path = PathBuf::from(path);
    let builtins = path.with_file_name("libnvrtc-builtins.so.13.0");
    if builtins.exists() {
        preload(builtins);
    }
    preload(path);
}

/// Compiles to a cubin for `-arch=sm_NN`, and to PTX text for `-arch=compute_NN`.
pub fn compile_with(source: &str, options: &[&str]) -> Vec<u8> {
    static LOAD: Once = Once::new();
    LOAD.call_once(load_nvrtc);
    let source = CString::new(format!("#define KERNEL extern \"C\" __global__ void\n{source}")).unwrap();
    let program = result::create_program(&source, None).unwrap();
    // SAFETY: the program lives until it is destroyed here, and the buffer has the size that NVRTC asks for.
    unsafe {
        if result::compile_program(program, &[options, &["--fmad=false", "--no-cache"]].concat()).is_err() {
            let log = result::get_program_log(program).unwrap();
            panic!("{}", String::from_utf8_lossy(bytemuck::cast_slice(&log)));
        }
        let mut size = 0;
        sys::nvrtcGetCUBINSize(program, &mut size).result().unwrap();
        let mut image = vec![0; size];
        if size == 0 {
            image = result::get_ptx(program).unwrap();
        } else {
            sys::nvrtcGetCUBIN(program, image.as_mut_ptr()).result().unwrap();
        }
        result::destroy_program(program).unwrap();
        bytemuck::cast_slice(&image).to_vec()
    }
}

pub fn compile(source: &str, arch: u32) -> Vec<u8> {
    compile_with(source, &[&format!("-arch=sm_{arch}"), "-lineinfo"])
}

pub fn line(blocks: u32, threads: u32) -> Geometry {
    Geometry { grid: [blocks, 1, 1], block: [threads, 1, 1], dynamic_shared_bytes: 0 }
}

/// A device with one module loaded.
pub struct Gpu {
    pub driver: Driver,
    context: Handle,
    pub module: Handle,
}

impl Gpu {
    pub fn new(source: &str, arch: u32) -> Self {
        Self::load(&compile(source, arch), arch)
    }

    pub fn load(image: &[u8], arch: u32) -> Self {
        let driver = Driver::new(Config { arch, ..Config::default() });
        let context = driver.retain(0).unwrap();
        let module = driver.enter(context).unwrap().load_module(image).unwrap();
        Self { driver, context, module }
    }

    pub fn context(&self) -> Context<'_> {
        self.driver.enter(self.context).unwrap()
    }

    pub fn upload<T: Pod>(&self, values: &[T]) -> u64 {
        let address = self.context().allocate(size_of_val(values)).unwrap();
        self.context().upload(address, bytemuck::cast_slice(values), 0).unwrap();
        self.context().synchronize().unwrap();
        address
    }

    /// Unwritten memory for `len` values.
    pub fn output<T>(&self, len: usize) -> u64 {
        self.context().allocate(len * size_of::<T>()).unwrap()
    }

    pub fn download<T: Pod>(&self, address: u64, len: usize) -> Vec<T> {
        let mut values = vec![T::zeroed(); len];
        let target: &mut [u8] = bytemuck::cast_slice_mut(&mut values);
        self.context().download(address, target.len(), 0, |bytes| target.copy_from_slice(bytes)).unwrap();
        values
    }

    /// Launches and synchronises. Each argument takes as many of `words` as it needs.
    pub fn run(&self, kernel: &str, geometry: Geometry, mut words: &[u64]) -> Result<(), Status> {
        let context = self.driver.enter(self.context)?;
        context.launch(context.function(self.module, kernel)?, geometry, 0, |_, bytes| {
            let argument = words.split_off(..bytes.len().div_ceil(8)).unwrap();
            bytes.copy_from_slice(&bytemuck::cast_slice(argument)[..bytes.len()]);
            Ok(())
        })?;
        context.synchronize()
    }
}

/// Asserts that the latest report is of the given kind and contains each of `phrases`.
#[track_caller]
pub fn assert_report(driver: &Driver, kind: FaultKind, phrases: &[&str]) {
    let report = driver.reports().pop().expect("nothing was reported");
    assert_eq!(report.kind, kind, "{report}");
    for phrase in phrases {
        assert!(report.detail.contains(phrase), "`{phrase}` is missing from: {report}");
    }
}

/// A fixed stream of well-mixed bits.
pub fn random_bits(seed: u64) -> impl Iterator<Item = u64> {
    (seed << 32..).map(|n| {
        let mix = |x: u64| (x ^ x >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        mix(mix(mix(n + 1))).rotate_left(29)
    })
}

/// A fixed stream of numbers in [0, 1).
pub fn random_units(seed: u64) -> impl Iterator<Item = f64> {
    random_bits(seed).map(|bits| (bits >> 11) as f64 / (1u64 << 53) as f64)
}
