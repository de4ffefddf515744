//! The instruction sets that CPU kernels are compiled for.

use std::sync::OnceLock;

use crate::{Error, environment};

/// A set of CPU features with a fixed name, so that a cached kernel means the same on every machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Level {
    /// SSE2.
    X86V1,
    /// SSE4.2.
    X86V2,
    /// AVX2 and FMA.
    X86V3,
    /// AVX-512.
    X86V4,
    /// NEON.
    Aarch64,
    /// Whatever the C compiler targets by default.
    Generic,
}

const X86_HIGHEST_FIRST: [Level; 4] = [Level::X86V4, Level::X86V3, Level::X86V2, Level::X86V1];

impl Level {
    /// The highest level that this CPU has in full, capped by `KEOPSC_CPU`. It is found once.
    pub fn host() -> Result<Self, Error> {
        static HOST: OnceLock<Result<Level, Error>> = OnceLock::new();
        let find = || match environment::setting("KEOPSC_CPU") {
            Some(cap) => detect().capped(&cap.to_string_lossy()),
            None => Ok(detect()),
        };
        HOST.get_or_init(find).clone()
    }

    /// The name used in targets and cache keys.
    pub fn name(self) -> &'static str {
        match self {
            Self::X86V1 => "x86-64-v1",
            Self::X86V2 => "x86-64-v2",
            Self::X86V3 => "x86-64-v3",
            Self::X86V4 => "x86-64-v4",
            Self::Aarch64 => "aarch64",
            Self::Generic => "generic",
        }
    }

    /// The level with this [name](Self::name). `x86-64` is the first x86 level.
    pub fn from_name(name: &str) -> Option<Self> {
        if name == "x86-64" {
            return Some(Self::X86V1);
        }
        X86_HIGHEST_FIRST.into_iter().chain([Self::Aarch64, Self::Generic]).find(|level| level.name() == name)
    }

    /// The levels whose code runs on a CPU of this level: itself, then each lower one.
    pub fn compatible(self) -> Vec<Self> {
        match X86_HIGHEST_FIRST.iter().position(|&level| level == self) {
            Some(rank) => X86_HIGHEST_FIRST[rank..].to_vec(),
            None => vec![self],
        }
    }

    /// The flag that selects this level in gcc and clang.
    pub fn march_flag(self) -> Option<&'static str> {
        match self {
            Self::X86V1 => Some("-march=x86-64"),
            Self::X86V2 => Some("-march=x86-64-v2"),
            Self::X86V3 => Some("-march=x86-64-v3"),
            Self::X86V4 => Some("-march=x86-64-v4"),
            Self::Aarch64 => Some("-march=armv8-a"),
            Self::Generic => None,
        }
    }

    /// The size of a vector register.
    pub fn vector_bytes(self) -> usize {
        match self {
            Self::X86V4 => 64,
            Self::X86V3 => 32,
            Self::X86V1 | Self::X86V2 | Self::Aarch64 | Self::Generic => 16,
        }
    }

    /// A cap never raises the level, and one for x86 leaves other CPUs alone, as they may share a profile.
    fn capped(self, cap: &str) -> Result<Self, Error> {
        match Self::from_name(cap) {
            Some(level) if self.compatible().contains(&level) => Ok(level),
            Some(level) if X86_HIGHEST_FIRST.contains(&level) => Ok(self),
            _ => Err(Error::BadSetting {
                name: "KEOPSC_CPU",
                value: cap.to_owned(),
                expected: "x86-64-v1, x86-64-v2, x86-64-v3 or x86-64-v4",
            }),
        }
    }
}

#[cfg(target_arch = "x86_64")]
fn detect() -> Level {
    macro_rules! has {
        ($($feature:tt),+) => { $(is_x86_feature_detected!($feature))&&+ };
    }
    // The standard library has no test for LAHF and SAHF.
    let has_lahf = std::arch::x86_64::__cpuid(0x8000_0001).ecx & 1 != 0;
    if !(has_lahf && has!("cmpxchg16b", "popcnt", "sse3", "ssse3", "sse4.1", "sse4.2")) {
        Level::X86V1
    } else if !has!("avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave") {
        Level::X86V2
    } else if !has!("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl") {
        Level::X86V3
    } else {
        Level::X86V4
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn detect() -> Level {
    if cfg!(target_arch = "aarch64") { Level::Aarch64 } else { Level::Generic }
}

/// The machine's cores, including those that this process is not allowed to use.
pub fn online() -> Option<usize> {
    // SAFETY: the call takes no pointers.
    unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::Level::{self, *};

    #[test]
    fn names_read_back() {
        for level in [X86V1, X86V2, X86V3, X86V4, Aarch64, Generic] {
            assert_eq!(Level::from_name(level.name()), Some(level));
        }
        assert_eq!(Level::from_name("x86-64"), Some(X86V1));
        assert_eq!(Level::from_name("native"), None);
    }

    #[test]
    fn only_lower_levels_of_the_same_family_are_compatible() {
        assert_eq!(X86V3.compatible(), [X86V3, X86V2, X86V1]);
        assert_eq!(Aarch64.compatible(), [Aarch64]);
    }

    #[test]
    fn a_cap_only_lowers() {
        assert_eq!(X86V4.capped("x86-64-v2").unwrap(), X86V2);
        assert_eq!(X86V2.capped("x86-64-v4").unwrap(), X86V2);
        assert_eq!(Aarch64.capped("x86-64-v3").unwrap(), Aarch64);
        for invalid in ["avx2", "x86-64-v5", "aarch64"] {
            assert!(X86V4.capped(invalid).unwrap_err().is_bad_setting(), "{invalid}");
        }
    }
}
