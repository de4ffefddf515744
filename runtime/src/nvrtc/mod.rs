//! Finds NVRTC, and compiles CUDA source with it.

mod api;
mod program;
mod search;

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use cudarc::nvrtc::result::NvrtcError;
use libloading::Library;

use crate::{Error, environment, library};
use api::Api;
use program::Program;

/// From this version on, NVRTC starts the driver for the sake of its own cache, unless given `--no-cache`.
const FIRST_WITH_CACHE: (u32, u32) = (12, 9);
/// From this version on, `--minimal` leaves textures and the device runtime undeclared, which shortens each compile.
const FIRST_WITH_MINIMAL: (u32, u32) = (12, 4);
/// The kernels of one source are optimised side by side from this version on, the first on which that was tried.
const FIRST_WITH_THREADS: (u32, u32) = (13, 0);
/// Before this version, the assembler for sm_90 overflows its stack on some kernels, which ends the process. Those
/// versions make PTX instead, for the driver to assemble.
const FIRST_SOUND_ON_HOPPER: (u32, u32) = (12, 2);
const THREADS: [&str; 2] = ["--split-compile=4", "--ptxas-options=--split-compile=4"];

/// The copy of NVRTC that this process uses.
#[derive(Debug)]
pub struct Nvrtc {
    path: PathBuf,
    version: (u32, u32),
    supported_archs: Vec<u32>,
    api: Api,
    _library: Library,
    _builtins: Option<Library>,
}

/// What NVRTC made of a source.
#[derive(Clone, Debug)]
pub struct Compiled {
    /// Machine code. There is none for `-arch=compute_NN`, nor for sm_90 before NVRTC 12.2.
    pub cubin: Option<Vec<u8>>,
    /// The PTX text.
    pub ptx: String,
    /// Warnings, and whatever the flags asked to have reported.
    pub log: String,
}

impl Nvrtc {
    /// Loads NVRTC, unless an earlier call has. Its major version is no later than the driver's, if one is given.
    ///
    /// `KEOPSC_NVRTC` names a library or a folder, and then nothing else is tried. Without it the search covers
    /// CUDA toolkits, the system's library path, and conda and Python environments, in that order.
    pub fn find(driver_version: Option<u32>) -> Result<&'static Self, Error> {
        static LOADED: Mutex<Option<&'static Nvrtc>> = Mutex::new(None);
        let mut loaded = crate::lock(&LOADED);
        let nvrtc = match *loaded {
            Some(nvrtc) => nvrtc,
            None => *loaded.insert(Box::leak(Box::new(Self::search(driver_version)?))),
        };
        check_not_too_new(&nvrtc.path, nvrtc.version.0, driver_version)?;
        Ok(nvrtc)
    }

    /// The major and minor version.
    pub fn version(&self) -> (u32, u32) {
        self.version
    }

    /// The library in use.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The architectures that it compiles for, in rising order, as 90 for `sm_90`.
    pub fn supported_archs(&self) -> &[u32] {
        &self.supported_archs
    }

    /// Compiles a source with these flags, without touching the driver.
    pub fn compile(&self, source: &str, flags: &[String]) -> Result<Compiled, Error> {
        let no_cache = (self.version >= FIRST_WITH_CACHE).then_some("--no-cache");
        let minimal = (self.version >= FIRST_WITH_MINIMAL).then_some("--minimal");
        let threads = THREADS.into_iter().filter(|_| self.version >= FIRST_WITH_THREADS);
        let program = Program::new(self, source)?;
        let flags = flags.iter().map(|flag| match flag.as_str() {
            "-arch=sm_90" if self.version < FIRST_SOUND_ON_HOPPER => "-arch=compute_90",
            flag => flag,
        });
        program.compile(flags.chain(no_cache).chain(minimal).chain(threads))?;
        Ok(Compiled { cubin: program.cubin()?, ptx: program.ptx()?, log: program.log() })
    }

    fn search(driver_version: Option<u32>) -> Result<Self, Error> {
        let setting = environment::setting("KEOPSC_NVRTC");
        let candidates: Box<dyn Iterator<Item = PathBuf>> = match &setting {
            Some(place) => Box::new(search::at(Path::new(place)).into_iter()),
            None => Box::new(search::everywhere()),
        };
        let mut first_refusal = None;
        for candidate in candidates {
            // The name often saves loading a hundred megabytes.
            let major = search::declared_major(&candidate).unwrap_or(0);
            let attempt = check_not_too_new(&candidate, major, driver_version).and_then(|()| {
                let nvrtc = Self::load(&candidate).map_err(|reason| Error::NoNvrtc {
                    reason: format!("{} cannot be used: {reason}", candidate.display()),
                    driver_version,
                    not_loaded: None,
                })?;
                check_not_too_new(&nvrtc.path, nvrtc.version.0, driver_version).map(|()| nvrtc)
            });
            match attempt {
                Ok(nvrtc) => return Ok(nvrtc),
                Err(error) if candidate.is_absolute() => {
                    tracing::debug!(%error, "passed over a copy of NVRTC");
                    first_refusal.get_or_insert(error);
                }
                // A bare name was only a guess.
                Err(_) => {}
            }
        }
        Err(first_refusal.unwrap_or_else(|| {
            let (reason, not_loaded) = match setting {
                Some(place) => {
                    (format!("KEOPSC_NVRTC is {place:?}, and there is no such library there"), None)
                }
                None => (
                    "it is in no CUDA toolkit, system folder, conda environment or Python environment"
                        .to_owned(),
                    search::in_current_folder(),
                ),
            };
            Error::NoNvrtc { reason, driver_version, not_loaded }
        }))
    }

    fn load(candidate: &Path) -> Result<Self, String> {
        // SAFETY: the library is one that the user installed or named as NVRTC.
        let _library = unsafe { library::open(candidate) }?;
        // SAFETY: as above, and both are kept together.
        let api = unsafe { Api::of(&_library) }?;
        let path = library::file_of(&_library, "nvrtcVersion").unwrap_or_else(|| candidate.to_owned());
        let (version, supported_archs) = describe(&api).map_err(|error| error.to_string())?;
        let _builtins = open_builtins(&path, version);
        Ok(Self { path, version, supported_archs, api, _library, _builtins })
    }
}

/// The folders that hold a copy of NVRTC, best first. CUDA's other libraries are near it.
pub(crate) fn folders() -> impl Iterator<Item = PathBuf> {
    let named =
        environment::setting("KEOPSC_NVRTC").into_iter().flat_map(|place| search::at(Path::new(&place)));
    named
        .chain(search::everywhere())
        .filter_map(|file| file.parent().filter(|folder| folder.is_absolute()).map(Path::to_owned))
}

fn check_not_too_new(path: &Path, major: u32, driver_version: Option<u32>) -> Result<(), Error> {
    match driver_version {
        Some(driver_version) if major > driver_version / 1000 => {
            Err(Error::NvrtcTooNew { path: path.to_owned(), major, driver_version })
        }
        _ => Ok(()),
    }
}

/// The version and the architectures.
fn describe(api: &Api) -> Result<((u32, u32), Vec<u32>), NvrtcError> {
    let (mut major, mut minor, mut count) = (0, 0, 0);
    // SAFETY: each pointer is to a local integer.
    unsafe {
        api.nvrtcVersion(&mut major, &mut minor).result()?;
        api.nvrtcGetNumSupportedArchs(&mut count).result()?;
    }
    let mut archs = vec![0_u32; usize::try_from(count).unwrap_or(0)];
    // SAFETY: the list has the length that NVRTC asked for.
    unsafe { api.nvrtcGetSupportedArchs(archs.as_mut_ptr().cast()) }.result()?;
    Ok(((major.unsigned_abs(), minor.unsigned_abs()), archs))
}

/// NVRTC opens its built-in headers by a bare name, which some builds cannot find beside themselves.
fn open_builtins(nvrtc: &Path, (major, minor): (u32, u32)) -> Option<Library> {
    let name = format!("libnvrtc-builtins.so.{major}.{minor}");
    [Some(nvrtc.to_owned()), nvrtc.canonicalize().ok()].into_iter().flatten().find_map(|nvrtc| {
        // SAFETY: the library is a part of the NVRTC that is already loaded.
        unsafe { library::open(&nvrtc.with_file_name(&name)) }.ok()
    })
}
