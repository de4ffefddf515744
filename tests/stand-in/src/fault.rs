//! The mistakes that the stand-in reports.

use std::fmt;

use crate::Status;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    OutOfBounds,
    Misaligned,
    UseAfterFree,
    Unwritten,
    Race,
    DivergentBarrier,
    Trap,
    LaunchLimit,
    Leak,
    Unsupported,
}

impl FaultKind {
    /// The sticky error that this leaves when it stops queued work.
    pub(crate) fn sticky_status(self) -> Status {
        match self {
            Self::OutOfBounds | Self::UseAfterFree => Status::IllegalAddress,
            Self::Misaligned => Status::MisalignedAddress,
            _ => Status::LaunchFailed,
        }
    }

    pub(crate) fn because(self, detail: impl Into<String>) -> Fault {
        Fault { kind: self, detail: detail.into() }
    }
}

/// One report.
#[derive(Clone, Debug)]
pub struct Fault {
    pub kind: FaultKind,
    pub detail: String,
}

impl Fault {
    /// Adds where the fault happened.
    pub(crate) fn at(self, place: impl fmt::Display) -> Self {
        self.kind.because(format!("{}; {place}", self.detail))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let title = match self.kind {
            FaultKind::OutOfBounds => "out-of-bounds access",
            FaultKind::Misaligned => "misaligned access",
            FaultKind::UseAfterFree => "use after free",
            FaultKind::Unwritten => "read of unwritten memory",
            FaultKind::Race => "shared-memory race",
            FaultKind::DivergentBarrier => "divergent barrier",
            FaultKind::Trap => "trap",
            FaultKind::LaunchLimit => "launch limit exceeded",
            FaultKind::Leak => "leak",
            FaultKind::Unsupported => "unsupported PTX",
        };
        write!(f, "{title}: {}", self.detail)
    }
}
