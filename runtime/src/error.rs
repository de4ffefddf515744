//! What can go wrong, and what to do about it.

use std::path::PathBuf;
use std::time::Duration;

use crate::cuda::Version;

/// A missing tool or device, or a failure in using one.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An environment variable holds a value that means nothing.
    #[error("{name} has the invalid value {value:?}")]
    BadSetting { name: &'static str, value: String, expected: &'static str },

    /// The operating system refused something.
    #[error("cannot {action}: {reason}")]
    System { action: String, reason: String },

    /// An argument is out of range.
    #[error("{0}")]
    InvalidArgument(String),

    /// There is no C compiler.
    #[error("no C compiler was found: {reason}")]
    NoCCompiler { reason: String },

    /// The C compiler or NVRTC gave no kernel.
    #[error("{} failed ({status}){}{log}", compiler.display(), if log.is_empty() { "" } else { ":\n" })]
    Compile { compiler: PathBuf, status: String, log: String },

    /// The C compiler hung.
    #[error("{} did not finish within {timeout:?}, and was stopped", compiler.display())]
    CompileTimeout { compiler: PathBuf, timeout: Duration },

    /// The system's loader refused a CPU kernel.
    #[error("cannot load the compiled CPU kernel: {reason}")]
    RejectedLibrary { reason: String },

    /// There is no NVRTC that can be used.
    #[error("NVRTC, the CUDA compiler library, was not found: {reason}")]
    NoNvrtc { reason: String, driver_version: Option<u32>, not_loaded: Option<PathBuf> },

    /// The only NVRTC within reach makes code that the driver cannot run.
    #[error("NVRTC {major} at {} is too new for the driver, which supports CUDA {}", path.display(), Version(*driver_version))]
    NvrtcTooNew { path: PathBuf, major: u32, driver_version: u32 },

    /// No CUDA driver is installed.
    #[error("no usable CUDA driver was found: {reason}")]
    NoDriver { reason: String },

    /// A driver is installed, and does not load or start.
    #[error("no usable CUDA driver was found: {} is present, but {reason}", crate::os::DRIVER)]
    UnusableDriver { reason: String },

    /// The driver has no GPU of this number.
    #[error("there is no CUDA device {ordinal}: the driver sees {count}")]
    NoDevice { ordinal: usize, count: usize },

    /// CUDA was started by a process of which this one is a fork.
    #[error("CUDA cannot be used in a process that was forked after CUDA had started")]
    Forked,

    #[error("this call must wait for the GPU or allocate on it, so it cannot be captured in a CUDA graph")]
    Capturing,

    /// The GPU has too little free memory for a buffer.
    #[error("CUDA device {ordinal} is out of memory: cannot allocate {bytes} bytes")]
    OutOfMemory { ordinal: usize, bytes: usize },

    /// The driver refused a cubin or PTX.
    #[error("the driver for CUDA {} rejected the kernel on sm_{arch}: {reason}", Version(*driver_version))]
    RejectedImage { driver_version: u32, arch: u32, reason: String },

    /// cuBLAS or cuSOLVER does not load, or one of their calls failed.
    #[error("{name} failed: {reason}")]
    Library { name: &'static str, reason: String },

    /// Any other failure of a driver call.
    #[error("{call} failed with CUDA error {code}: {reason}")]
    Driver { call: &'static str, code: u32, reason: String },
}

const CUDA_OUT_OF_MEMORY: u32 = 2;

impl Error {
    /// Says how to get what is missing, or what to try next.
    pub fn help(&self) -> Option<String> {
        let text = match self {
            Self::BadSetting { name, expected, .. } => {
                return Some(format!("set {name} to {expected}, or unset it"));
            }
            Self::NoNvrtc { not_loaded: Some(path), .. } => {
                let why = "libraries under the current folder are loaded only on request";
                return Some(format!("{why}: set KEOPSC_NVRTC={}", path.display()));
            }
            Self::NoNvrtc { driver_version, .. } => return Some(how_to_get_nvrtc(*driver_version)),
            Self::NvrtcTooNew { driver_version, .. } => {
                return Some(format!("update the driver, or {}", how_to_get_nvrtc(Some(*driver_version))));
            }
            Self::NoCCompiler { .. } if !crate::os::RUNS_COMPILED_KERNELS => "run keopsc under WSL",
            Self::NoCCompiler { .. } => {
                "install gcc or clang (on Debian or Ubuntu, `apt install gcc`), or set KEOPSC_CC to a C compiler"
            }
            Self::CompileTimeout { .. } => "set KEOPSC_CC to another C compiler",
            Self::NoDriver { .. } | Self::UnusableDriver { .. } => {
                "install NVIDIA's driver, version 525 or later, and check it with `nvidia-smi`; \
                 start a container with `--gpus all`"
            }
            Self::NoDevice { .. } => {
                "devices count from 0; `nvidia-smi -L` lists them, and CUDA_VISIBLE_DEVICES can hide some"
            }
            Self::Capturing => {
                "run it once before the capture, and keep its arrays and its results on the GPU"
            }
            Self::Forked => "spawn the child process instead, or fork before the first use of the GPU",
            Self::OutOfMemory { .. } | Self::Driver { code: CUDA_OUT_OF_MEMORY, .. } => {
                "free some GPU memory: `nvidia-smi` shows what holds it"
            }
            Self::RejectedImage { .. } => {
                "update the driver, or compile with an NVRTC that is no newer than the driver"
            }
            Self::Driver { code: 700 | 702 | 714..=719, .. } => {
                "after this error the GPU cannot be used again until the process restarts"
            }
            Self::System { .. }
            | Self::InvalidArgument(_)
            | Self::Compile { .. }
            | Self::RejectedLibrary { .. }
            | Self::Library { .. }
            | Self::Driver { .. } => return None,
        };
        Some(text.to_owned())
    }

    /// Whether the GPU ran out of memory, so that a retry may work once some is freed.
    pub fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::OutOfMemory { .. } | Self::Driver { code: CUDA_OUT_OF_MEMORY, .. })
    }

    /// Whether the driver or the system's loader refused a compiled kernel.
    pub fn is_rejected_image(&self) -> bool {
        matches!(self, Self::RejectedImage { .. } | Self::RejectedLibrary { .. })
    }

    /// Whether an environment variable is invalid. One that names an absent tool is a missing tool instead.
    pub fn is_bad_setting(&self) -> bool {
        matches!(self, Self::BadSetting { .. })
    }

    /// Whether a driver, a device or a compiler is missing.
    pub fn is_missing(&self) -> bool {
        use Error::*;
        matches!(self, NoCCompiler { .. } | NoNvrtc { .. } | NvrtcTooNew { .. } | UnusableDriver { .. })
            || self.has_no_gpu()
    }

    /// Whether the machine simply has no such GPU, which is nothing to warn of.
    pub fn has_no_gpu(&self) -> bool {
        matches!(self, Self::NoDriver { .. } | Self::NoDevice { .. })
    }

    pub(crate) fn system(action: impl Into<String>, cause: std::io::Error) -> Self {
        Self::System { action: action.into(), reason: cause.to_string() }
    }
}

fn how_to_get_nvrtc(driver_version: Option<u32>) -> String {
    let package = match driver_version {
        Some(..13000) => "nvidia-cuda-nvrtc-cu12",
        _ => "'nvidia-cuda-nvrtc==13.0.*'",
    };
    format!("run `pip install {package}`, or set KEOPSC_NVRTC to the path of the NVRTC library")
}
