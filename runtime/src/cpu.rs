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

/// Which of a level's CPUs a kernel is arranged for. It runs on all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tuning {
    /// Any CPU.
    Generic,
    /// AMD's, from Zen 3 on, whose adders work beside their multipliers.
    Zen,
}

impl Tuning {
    /// Every tuning.
    pub const ALL: [Self; 2] = [Self::Generic, Self::Zen];

    /// What follows a level's name to choose it.
    pub fn suffix(self) -> &'static str {
        match self {
            Self::Generic => "-generic",
            Self::Zen => "-zen",
        }
    }

    /// A name without its suffix, and the tuning if it had one.
    pub fn split_off(name: &str) -> (&str, Option<Self>) {
        let split = |tuning: Self| Some((name.strip_suffix(tuning.suffix())?, Some(tuning)));
        Self::ALL.into_iter().find_map(split).unwrap_or((name, None))
    }
}

/// What CPU kernels are written for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cpu {
    /// The instructions that they may use.
    pub level: Level,
    /// The CPUs that they are fastest on.
    pub tuning: Tuning,
}

impl Cpu {
    /// The highest level that this CPU has in full, and its tuning, unless `KEOPSC_CPU` asks for others. They are
    /// found once.
    pub fn host() -> Result<Self, Error> {
        static HOST: OnceLock<Result<Cpu, Error>> = OnceLock::new();
        let find = || {
            let own = Self { level: detect(), tuning: detect_tuning() };
            environment::setting("KEOPSC_CPU").map_or(Ok(own), |name| own.adjusted(&name.to_string_lossy()))
        };
        HOST.get_or_init(find).clone()
    }

    /// All whose kernels run on this CPU, the best first.
    pub fn compatible(self) -> impl Iterator<Item = Self> {
        let others = Tuning::ALL.into_iter().filter(move |&tuning| tuning != self.tuning);
        let tunings = [self.tuning].into_iter().chain(others);
        let of_level = move |level| tunings.clone().map(move |tuning| Self { level, tuning });
        self.level.compatible().into_iter().flat_map(of_level)
    }

    /// A cap never raises the level, and one for x86 leaves other CPUs alone, as they may share a profile.
    fn adjusted(self, name: &str) -> Result<Self, Error> {
        let (cap, tuning) = Tuning::split_off(name);
        let level = match Level::from_name(cap) {
            Some(level) if self.level.compatible().contains(&level) => level,
            Some(level) if level.is_x86() => self.level,
            _ => {
                return Err(Error::BadSetting {
                    name: "KEOPSC_CPU",
                    value: name.to_owned(),
                    expected: "x86-64-v1, x86-64-v2, x86-64-v3 or x86-64-v4, which -generic or -zen may follow",
                });
            }
        };
        Ok(Self { level, tuning: tuning.unwrap_or(self.tuning) })
    }
}

impl Level {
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

    /// Whether it is one of the four levels of x86-64.
    pub fn is_x86(self) -> bool {
        X86_HIGHEST_FIRST.contains(&self)
    }
}

fn detect_tuning() -> Tuning {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::__cpuid;
        const ZEN_3: u32 = 0x19;
        let (vendor, signature) = (__cpuid(0), __cpuid(1).eax);
        let is_amd =
            [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes).as_flattened() == b"AuthenticAMD";
        if is_amd && (signature >> 8 & 0xf) + (signature >> 20 & 0xff) >= ZEN_3 {
            return Tuning::Zen;
        }
    }
    Tuning::Generic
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
    crate::os::online_cores()
}

#[cfg(test)]
mod tests {
    use super::Level::{self, *};
    use super::{Cpu, Tuning};

    fn zen(level: Level) -> Cpu {
        Cpu { level, tuning: Tuning::Zen }
    }

    fn generic(level: Level) -> Cpu {
        Cpu { level, tuning: Tuning::Generic }
    }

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
    fn a_higher_level_comes_before_the_right_tuning() {
        let expected = [zen(X86V2), generic(X86V2), zen(X86V1), generic(X86V1)];
        assert_eq!(zen(X86V2).compatible().collect::<Vec<_>>(), expected);
    }

    #[test]
    fn a_cap_only_lowers() {
        assert_eq!(zen(X86V4).adjusted("x86-64-v2").unwrap(), zen(X86V2));
        assert_eq!(zen(X86V2).adjusted("x86-64-v4").unwrap(), zen(X86V2));
        assert_eq!(generic(Aarch64).adjusted("x86-64-v3").unwrap(), generic(Aarch64));
        for invalid in ["avx2", "x86-64-v5", "aarch64", "-zen", "x86-64-v3-zen-zen"] {
            assert!(zen(X86V4).adjusted(invalid).unwrap_err().is_bad_setting(), "{invalid}");
        }
    }

    #[test]
    fn a_suffix_chooses_the_tuning() {
        assert_eq!(zen(X86V3).adjusted("x86-64-v4-generic").unwrap(), generic(X86V3));
        assert_eq!(generic(X86V4).adjusted("x86-64-v3-zen").unwrap(), zen(X86V3));
    }
}
