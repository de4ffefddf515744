//! Work that waits in streams, and the order in which it runs.
//!
//! Nothing runs until something waits for it. Of the jobs that may then run, the newest goes first, so two jobs
//! that nothing orders swap places.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Condvar, Mutex, PoisonError};

use super::{Context, Handle};
use crate::{Fault, lock};

pub type Work = Box<dyn FnOnce(Context<'_>) -> Result<(), Fault> + Send>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Launch,
    /// Between the host and a device.
    Transfer,
    Other,
}

/// A point in a stream: it is reached when the stream's jobs up to this number have run.
#[derive(Clone, Copy)]
pub struct Mark {
    stream: Handle,
    number: u64,
}

struct Job {
    number: u64,
    device: usize,
    kind: Kind,
    after: Vec<Mark>,
    /// `None` while it runs.
    work: Option<Work>,
}

#[derive(Default)]
struct Pending {
    /// Only streams with unfinished jobs are here, so one that is destroyed early still finishes.
    streams: BTreeMap<Handle, VecDeque<Job>>,
    issued: u64,
}

/// For each stream, the number of the last job that is needed.
type Frontier = BTreeMap<Handle, u64>;

impl Pending {
    fn head(&self, stream: Handle) -> Option<&Job> {
        self.streams.get(&stream)?.front()
    }

    fn reached(&self, mark: Mark) -> bool {
        self.head(mark.stream).is_none_or(|job| job.number > mark.number)
    }

    /// Everything that must run for the marks to be reached.
    fn frontier(&self, mut marks: Vec<Mark>) -> Frontier {
        let mut frontier = Frontier::new();
        while let Some(mark) = marks.pop() {
            let Some(jobs) = self.streams.get(&mark.stream) else { continue };
            let known = frontier.entry(mark.stream).or_default();
            let fresh = jobs.range(jobs.partition_point(|job| job.number <= *known)..);
            marks.extend(fresh.take_while(|job| job.number <= mark.number).flat_map(|job| &job.after));
            *known = mark.number.max(*known);
        }
        frontier
    }
}

#[derive(Default)]
pub struct Queues {
    pending: Mutex<Pending>,
    job_finished: Condvar,
}

impl Queues {
    pub fn push(&self, stream: Handle, device: usize, kind: Kind, after: Vec<Mark>, work: Work) -> Mark {
        let mut pending = lock(&self.pending);
        pending.issued += 1;
        let number = pending.issued;
        pending.streams.entry(stream).or_default().push_back(Job {
            number,
            device,
            kind,
            after,
            work: Some(work),
        });
        Mark { stream, number }
    }

    /// The present end of a stream.
    pub fn end(&self, stream: Handle) -> Mark {
        Mark { stream, number: lock(&self.pending).issued }
    }

    /// The present end of each of a device's streams.
    pub fn ends(&self, device: usize) -> Vec<Mark> {
        let pending = lock(&self.pending);
        let own = pending.streams.iter().filter(|(_, jobs)| jobs.iter().any(|job| job.device == device));
        own.map(|(&stream, _)| Mark { stream, number: pending.issued }).collect()
    }

    /// Whether the device has an unfinished launch that these marks do not wait for.
    pub fn has_launch_beside(&self, device: usize, marks: Vec<Mark>) -> bool {
        let pending = lock(&self.pending);
        let frontier = pending.frontier(marks);
        pending.streams.iter().any(|(stream, jobs)| {
            let needed = frontier.get(stream).copied().unwrap_or(0);
            let mut free = jobs.iter().rev().take_while(|job| job.number > needed);
            free.any(|job| job.kind == Kind::Launch && job.device == device)
        })
    }

    /// Returns when the marks are reached. `run` gets each job's device and work, unless another thread has it.
    pub fn reach(&self, marks: Vec<Mark>, run: impl Fn(usize, Work)) {
        let mut pending = lock(&self.pending);
        let mut frontier = pending.frontier(marks);
        loop {
            frontier.retain(|&stream, &mut number| !pending.reached(Mark { stream, number }));
            if frontier.is_empty() {
                return;
            }
            let heads = frontier.keys().filter_map(|&stream| Some((stream, pending.head(stream)?)));
            let ready = |job: &Job| job.work.is_some() && job.after.iter().all(|&mark| pending.reached(mark));
            let newest = heads.filter(|(_, job)| ready(job)).max_by_key(|(_, job)| job.number);
            let Some((stream, _)) = newest else {
                pending = self.job_finished.wait(pending).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            let job = &mut pending.streams.get_mut(&stream).expect("it has a head")[0];
            let (device, work) = (job.device, job.work.take().expect("it is ready"));
            drop(pending);
            run(device, work);
            pending = lock(&self.pending);
            let jobs = pending.streams.get_mut(&stream).expect("the job that ran is its head");
            jobs.pop_front();
            if jobs.is_empty() {
                pending.streams.remove(&stream);
            }
            self.job_finished.notify_all();
        }
    }
}
