//! Streams and events: how work is queued, and what waits for it.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::graphs::{Graph, Node};
use super::queues::{Kind, Mark};
use super::{Context, Driver, FIRST_CONTEXT, Handle};
use crate::counters::Counter;
use crate::{Fault, Status};

pub struct Stream {
    /// Whether it takes turns with the default stream.
    blocking: bool,
    pub capture: Option<Graph>,
}

/// The last recording of an event.
#[derive(Clone)]
pub struct Recording {
    mark: Mark,
    time: Arc<OnceLock<Instant>>,
}

/// The null stream, `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD`.
fn is_default(stream: Handle) -> bool {
    stream <= 2
}

impl Driver {
    /// Begins a call on a stream. Only the default streams depend on the `current` context.
    pub fn enter_stream(&self, stream: Handle, current: Handle) -> Result<Context<'_>, Status> {
        if is_default(stream) { self.enter(current) } else { self.enter_owner(stream) }
    }

    /// Runs the work that the marks wait for. A fault poisons its context, whose other work is then dropped.
    pub(super) fn reach(&self, marks: Vec<Mark>) {
        self.queues.reach(marks, |device, work| {
            let context = Context { driver: self, device };
            if context.health().is_ok()
                && let Err(fault) = work(context)
            {
                context.poison(context.refuse(fault.kind.sticky_status(), fault));
            }
        });
    }
}

impl Context<'_> {
    /// The queue behind a stream's handle, and what a job that joins it now must wait for.
    fn queue(&self, stream: Handle) -> Result<(Handle, Vec<Mark>), Status> {
        let default = FIRST_CONTEXT + self.device;
        let (own, others) = self.with_resources(|owned| {
            if is_default(stream) {
                let blocking = owned.streams.iter().filter(|(_, stream)| stream.blocking);
                return Ok((default, blocking.map(|(&handle, _)| handle).collect()));
            }
            let blocking = owned.streams.get(&stream).ok_or(Status::InvalidHandle)?.blocking;
            Ok((stream, if blocking { vec![default] } else { Vec::new() }))
        })?;
        Ok((own, others.into_iter().chain([own]).map(|queue| self.driver.queues.end(queue)).collect()))
    }

    pub fn check_stream(&self, stream: Handle) -> Result<(), Status> {
        self.queue(stream).map(drop)
    }

    /// Queues a piece of work. All copies, fills, launches and records come here.
    pub(super) fn submit(
        &self,
        stream: Handle,
        kind: Kind,
        work: impl Fn(Context<'_>) -> Result<(), Fault> + Send + Sync + 'static,
    ) -> Result<Mark, Status> {
        let (queue, after) = self.queue(stream)?;
        let (queues, work) = (&self.driver.queues, Arc::new(work) as Node);
        if self.capture(stream, kind, &work) {
            return Ok(queues.end(queue));
        }
        if kind == Kind::Transfer && queues.has_launch_beside(self.device, after.clone()) {
            self.count(Counter::OverlappedCopies, 1);
        }
        let mark = queues.push(queue, self.device, kind, after, Box::new(move |context| work(context)));
        if self.driver.config.eager {
            self.driver.reach(vec![mark]);
        }
        Ok(mark)
    }

    pub fn create_stream(&self, blocking: bool) -> Handle {
        let handle = self.state().new_handle();
        self.with_resources(|owned| owned.streams.insert(handle, Stream { blocking, capture: None }));
        handle
    }

    /// Its work stays queued.
    pub fn destroy_stream(&self, stream: Handle) -> Result<(), Status> {
        self.with_resources(|owned| owned.streams.remove(&stream)).map(drop).ok_or(Status::InvalidHandle)
    }

    pub fn synchronize_stream(&self, stream: Handle) -> Result<(), Status> {
        self.forbid_in_capture(Some(stream), "a wait")?;
        self.wait_for(self.queue(stream)?.1)
    }

    /// Waits for all of the device's work, and returns the error of any that has failed.
    pub fn synchronize(&self) -> Result<(), Status> {
        self.forbid_in_capture(None, "a wait")?;
        self.wait_for(self.driver.queues.ends(self.device))
    }

    fn wait_for(&self, marks: Vec<Mark>) -> Result<(), Status> {
        self.count(Counter::Waits, 1);
        self.driver.reach(marks);
        self.health()
    }

    pub fn create_event(&self) -> Handle {
        let handle = self.state().new_handle();
        self.with_resources(|owned| owned.events.insert(handle, None));
        handle
    }

    pub fn destroy_event(&self, event: Handle) -> Result<(), Status> {
        self.with_resources(|owned| owned.events.remove(&event)).map(drop).ok_or(Status::InvalidHandle)
    }

    fn recording(&self, event: Handle) -> Result<Option<Recording>, Status> {
        self.with_resources(|owned| owned.events.get(&event).cloned()).ok_or(Status::InvalidHandle)
    }

    pub fn record_event(&self, event: Handle, stream: Handle) -> Result<(), Status> {
        self.recording(event)?;
        self.forbid_in_capture(Some(stream), "an event")?;
        let time = Arc::new(OnceLock::new());
        let stamp = Arc::clone(&time);
        let mark = self.submit(stream, Kind::Other, move |_| {
            stamp.get_or_init(Instant::now);
            Ok(())
        })?;
        self.with_resources(|owned| owned.events.insert(event, Some(Recording { mark, time })));
        Ok(())
    }

    pub fn synchronize_event(&self, event: Handle) -> Result<(), Status> {
        self.wait_for(self.recording(event)?.iter().map(|recording| recording.mark).collect())
    }

    /// Makes a stream's later work wait for the present recording of an event, which may be another device's.
    pub fn wait_for_event(&self, stream: Handle, event: Handle) -> Result<(), Status> {
        self.forbid_in_capture(Some(stream), "an event")?;
        let (queue, mut after) = self.queue(stream)?;
        after.extend(self.driver.enter_owner(event)?.recording(event)?.map(|recording| recording.mark));
        self.driver.queues.push(queue, self.device, Kind::Other, after, Box::new(|_| Ok(())));
        Ok(())
    }

    pub fn elapsed(&self, start: Handle, end: Handle) -> Result<Duration, Status> {
        let time = |event| {
            self.recording(event)?.ok_or(Status::InvalidHandle)?.time.get().copied().ok_or(Status::NotReady)
        };
        Ok(time(end)?.saturating_duration_since(time(start)?))
    }
}
