//! Times kernels on the device.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::{Event, Gpu};
use crate::Error;

type Intervals = Mutex<Vec<[Event; 2]>>;

/// While it lives, each launch on its GPU lies between two events. Those cost the host a few microseconds, so time
/// whole calls without one.
#[derive(Debug)]
pub struct KernelTimer(Arc<Intervals>);

/// The GPU's side of a timer.
#[derive(Debug, Default)]
pub(super) struct Timing(Mutex<Weak<Intervals>>);

impl KernelTimer {
    /// It takes over from any other timer of this GPU.
    pub fn start(gpu: &Gpu) -> Self {
        let intervals = Arc::default();
        *crate::lock(&gpu.timing.0) = Arc::downgrade(&intervals);
        Self(intervals)
    }

    /// Waits for the kernels launched so far, and adds up their times.
    pub fn elapsed(&self) -> Result<Duration, Error> {
        crate::lock(&self.0).iter().map(|[start, end]| end.since(start)).sum()
    }
}

impl Timing {
    pub(super) fn around(
        &self,
        gpu: &Arc<Gpu>,
        launch: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let intervals = crate::lock(&self.0).upgrade();
        let Some(intervals) = intervals else { return launch() };
        let [start, end] = [Event::timed(gpu)?, Event::timed(gpu)?];
        start.record()?;
        launch()?;
        end.record()?;
        crate::lock(&intervals).push([start, end]);
        Ok(())
    }
}
