//! cuBLAS and cuSOLVER on one GPU, for as long as their results pass their checks.

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Once};

use keopsc_runtime::cuda::{Cublas, Cusolver, Gpu};

use super::View;
use crate::base::{Error, ErrorKind, Result};

pub struct Libraries {
    cublas: Option<Cublas>,
    cusolver: Option<Cusolver>,
    has_failed: AtomicBool,
    missed: Once,
}

impl Libraries {
    pub fn open(gpu: &Arc<Gpu>) -> Self {
        fn or_warn<L>(
            name: &str,
            opened: std::result::Result<Option<L>, keopsc_runtime::Error>,
        ) -> Option<L> {
            opened.inspect_err(|error| keopsc_cache::warn!("not using {name}: {error}")).ok().flatten()
        }
        let cublas = or_warn("cuBLAS", Cublas::open(gpu));
        // It needs cuBLAS, and the loader finds that only once it is loaded.
        let cusolver = cublas.as_ref().and_then(|_| or_warn("cuSOLVER", Cusolver::open(gpu)));
        Self { cublas, cusolver, has_failed: AtomicBool::new(false), missed: Once::new() }
    }

    pub fn has_cublas(&self) -> bool {
        self.cublas.is_some() && !self.has_failed.load(Relaxed)
    }

    pub fn cusolver(&self) -> Option<&Cusolver> {
        self.cusolver.as_ref().filter(|_| self.has_cublas())
    }

    /// Says once what is not there, for a job that it would have sped up.
    pub fn warn_if_missing(&self) {
        if self.cusolver.is_none() {
            let missing = if self.cublas.is_none() { "cuBLAS and cuSOLVER" } else { "cuSOLVER" };
            self.missed.call_once(|| {
                keopsc_cache::warn!("large factors are made on the host, for want of {missing}")
            });
        }
    }

    /// Ends their use. The error ends the [`Self::attempt`].
    pub fn fail(&self, reason: impl Display) -> Error {
        if !self.has_failed.swap(true, Relaxed) {
            keopsc_cache::warn!("not using cuBLAS and cuSOLVER any more: {reason}");
        }
        Error::new(ErrorKind::Failed, reason.to_string())
    }

    /// Gives `None` if they have failed, before the work or in it.
    pub fn attempt<R>(&self, work: impl FnOnce() -> Result<R>) -> Result<Option<R>> {
        match self.has_cublas().then(work) {
            Some(Err(error)) if !self.has_cublas() && error.kind() != ErrorKind::Cancelled => Ok(None),
            result => result.transpose(),
        }
    }

    fn cublas(&self) -> &Cublas {
        self.cublas.as_ref().expect("it is used only where it was found")
    }

    /// Replaces x with L⁻¹·x, or with L⁻ᵀ·x.
    pub fn trsm(&self, lower: View, transposes: bool, x: View) -> Result<()> {
        self.cublas().trsm(lower.matrix(), transposes, x.matrix()).map_err(|error| self.fail(error))
    }

    /// Adds sign·x·xᵀ to a lower triangle.
    pub fn syrk(&self, lower: View, sign: f32, x: View) -> Result<()> {
        self.cublas().syrk(lower.matrix(), sign, x.matrix()).map_err(|error| self.fail(error))
    }
}
