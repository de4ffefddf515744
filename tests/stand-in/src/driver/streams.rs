//! Streams and events. Work runs when it is submitted, so waiting has little to do.

use std::time::{Duration, Instant};

use super::{Context, Driver, Handle, Stream};
use crate::{Status, lock};

/// The null stream, `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD`.
fn is_default(stream: Handle) -> bool {
    stream <= 2
}

impl Driver {
    /// Begins a call on a stream. Only the default streams depend on the `current` context.
    pub fn enter_stream(&self, stream: Handle, current: Handle) -> Result<Context<'_>, Status> {
        if is_default(stream) { self.enter(current) } else { self.enter_owner(stream) }
    }
}

impl Context<'_> {
    /// Runs a piece of work in a stream's order. All copies, fills, frees, launches and records come here.
    pub(super) fn submit(
        &self,
        stream: Handle,
        work: impl FnOnce() -> Result<(), Status>,
    ) -> Result<(), Status> {
        let stream = {
            let device = &self.state().devices[self.device];
            let found = if is_default(stream) {
                Some(&device.default_stream)
            } else {
                device.resources.streams.get(&stream)
            };
            found.ok_or(Status::InvalidHandle)?.clone()
        };
        let _turn = lock(&stream);
        work()
    }

    pub fn create_stream(&self) -> Handle {
        let handle = self.state().new_handle();
        self.with_resources(|owned| owned.streams.insert(handle, Stream::default()));
        handle
    }

    pub fn destroy_stream(&self, stream: Handle) -> Result<(), Status> {
        self.with_resources(|owned| owned.streams.remove(&stream)).map(drop).ok_or(Status::InvalidHandle)
    }

    pub fn synchronize_stream(&self, stream: Handle) -> Result<(), Status> {
        self.submit(stream, || self.synchronize())
    }

    /// Returns the error of any kernel that has failed.
    pub fn synchronize(&self) -> Result<(), Status> {
        self.state().devices[self.device].sticky.map_or(Ok(()), Err)
    }

    pub fn create_event(&self) -> Handle {
        let handle = self.state().new_handle();
        self.with_resources(|owned| owned.events.insert(handle, None));
        handle
    }

    pub fn destroy_event(&self, event: Handle) -> Result<(), Status> {
        self.with_resources(|owned| owned.events.remove(&event)).map(drop).ok_or(Status::InvalidHandle)
    }

    pub fn record_event(&self, event: Handle, stream: Handle) -> Result<(), Status> {
        self.submit(stream, || {
            let record = |time: &mut Option<Instant>| *time = Some(Instant::now());
            self.with_resources(|owned| owned.events.get_mut(&event).map(record)).ok_or(Status::InvalidHandle)
        })
    }

    /// Waits for an event, and returns when it was recorded, if ever.
    pub fn synchronize_event(&self, event: Handle) -> Result<Option<Instant>, Status> {
        self.with_resources(|owned| owned.events.get(&event).copied()).ok_or(Status::InvalidHandle)
    }

    /// Makes a stream wait for an event, which may be another device's.
    pub fn wait_for_event(&self, stream: Handle, event: Handle) -> Result<(), Status> {
        self.submit(stream, || self.driver.enter_owner(event)?.synchronize_event(event).map(drop))
    }

    pub fn elapsed(&self, start: Handle, end: Handle) -> Result<Duration, Status> {
        let time = |event| self.synchronize_event(event)?.ok_or(Status::InvalidHandle);
        Ok(time(end)?.saturating_duration_since(time(start)?))
    }
}
