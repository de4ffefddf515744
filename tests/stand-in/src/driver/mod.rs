//! Devices, their primary contexts, and the resources that those own.

mod books;
mod graphs;
mod limits;
mod memory;
mod modules;
mod pinned;
mod queues;
mod streams;

use std::collections::BTreeMap;
use std::fs::OpenOptions;
use std::io::Write;
use std::sync::{Mutex, MutexGuard};

use self::books::Peaks;
use self::modules::{Function, Module};
use self::queues::Queues;
use self::streams::{Recording, Stream};
use crate::counters::{Counter, Counters};
use crate::memory::AddressSpace;
use crate::{Config, Fault, FaultKind, Status, lock};

/// Names a context, module, function, stream or event. Handles are never reused.
pub type Handle = usize;

/// The context of device `n` has the handle `FIRST_CONTEXT + n`.
const FIRST_CONTEXT: Handle = 0x100;
const FIRST_RESOURCE: Handle = 0x10000;

pub struct Driver {
    config: Config,
    memory: AddressSpace,
    state: Mutex<State>,
    queues: Queues,
    counters: Counters,
    reports: Mutex<Vec<Fault>>,
}

#[derive(Default)]
struct State {
    devices: Vec<Device>,
    handles_issued: usize,
    peaks: Peaks,
}

impl State {
    fn new_handle(&mut self) -> Handle {
        self.handles_issued += 1;
        FIRST_RESOURCE + self.handles_issued
    }
}

#[derive(Default)]
struct Device {
    total_bytes: usize,
    /// What another process holds.
    taken_bytes: usize,
    retained: usize,
    /// The error that poisoned the context. It lasts until the last release.
    sticky: Option<Status>,
    resources: Resources,
    peaks: Peaks,
    counters: Counters,
}

#[derive(Default)]
struct Resources {
    /// The size of the allocation at each address.
    allocations: BTreeMap<u64, usize>,
    allocated_bytes: usize,
    /// Buffers of pinned host memory, by address.
    pinned: BTreeMap<usize, pinned::Pinned>,
    modules: BTreeMap<Handle, Module>,
    functions: BTreeMap<Handle, Function>,
    streams: BTreeMap<Handle, Stream>,
    events: BTreeMap<Handle, Option<Recording>>,
    graphs: BTreeMap<Handle, graphs::Graph>,
}

impl Device {
    fn with_memory(total_bytes: usize) -> Self {
        Self { total_bytes, ..Self::default() }
    }

    fn free_bytes(&self) -> usize {
        self.total_bytes.saturating_sub(self.taken_bytes).saturating_sub(self.resources.allocated_bytes)
    }

    fn leaks(&self, ordinal: usize) -> Vec<Fault> {
        // Nothing can be freed after a sticky error.
        if self.sticky.is_some() {
            return Vec::new();
        }
        let owned = &self.resources;
        let counts = [
            (owned.allocations.len(), format!("allocations ({} bytes)", owned.allocated_bytes)),
            (owned.pinned.len(), "pinned buffers".into()),
            (owned.modules.len(), "modules".into()),
            (owned.streams.len(), "streams".into()),
            (owned.events.len(), "events".into()),
        ];
        let leak =
            |(count, what)| FaultKind::Leak.because(format!("device {ordinal} still has {count} {what}"));
        counts.into_iter().filter(|(count, _)| *count > 0).map(leak).collect()
    }
}

impl Driver {
    pub fn new(config: Config) -> Self {
        let devices = config.devices.iter().copied().map(Device::with_memory).collect();
        Self {
            config,
            memory: AddressSpace::default(),
            state: Mutex::new(State { devices, ..State::default() }),
            queues: Queues::default(),
            counters: Counters::default(),
            reports: Mutex::default(),
        }
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn device_count(&self) -> usize {
        lock(&self.state).devices.len()
    }

    /// Checks a device's ordinal.
    pub fn device(&self, ordinal: i32) -> Result<usize, Status> {
        usize::try_from(ordinal).ok().filter(|&n| n < self.device_count()).ok_or(Status::InvalidDevice)
    }

    /// The device of a context, whether or not the context is still retained.
    pub fn device_of(&self, context: Handle) -> Result<usize, Status> {
        context.checked_sub(FIRST_CONTEXT).filter(|&n| n < self.device_count()).ok_or(Status::InvalidContext)
    }

    pub fn retain(&self, ordinal: i32) -> Result<Handle, Status> {
        let device = self.device(ordinal)?;
        lock(&self.state).devices[device].retained += 1;
        Ok(FIRST_CONTEXT + device)
    }

    /// The last release finishes the context's work, then reports and destroys whatever it still owns.
    pub fn release(&self, ordinal: i32) -> Result<(), Status> {
        let ordinal = self.device(ordinal)?;
        if lock(&self.state).devices[ordinal].retained == 1 {
            self.reach(self.queues.ends(ordinal));
        }
        let device = &mut lock(&self.state).devices[ordinal];
        device.retained = device.retained.checked_sub(1).ok_or(Status::InvalidContext)?;
        if device.retained == 0 {
            device.leaks(ordinal).into_iter().for_each(|leak| self.report(leak));
            device.sticky = None;
            let owned = std::mem::take(&mut device.resources);
            let globals = owned.modules.values().flat_map(|module| &module.globals);
            owned.allocations.keys().chain(globals).for_each(|&address| self.memory.free(address));
        }
        Ok(())
    }

    /// Begins a call in a context. Every call that does work passes through here.
    pub fn enter(&self, context: Handle) -> Result<Context<'_>, Status> {
        let device = self.device_of(context)?;
        match lock(&self.state).devices[device] {
            Device { retained: 0, .. } => Err(Status::ContextIsDestroyed),
            Device { sticky: Some(status), .. } => Err(status),
            _ => Ok(Context { driver: self, device }),
        }
    }

    /// Begins a call in the context that owns a module, function, stream or event.
    pub fn enter_owner(&self, handle: Handle) -> Result<Context<'_>, Status> {
        let owner = lock(&self.state).devices.iter().position(|Device { resources: owned, .. }| {
            owned.modules.contains_key(&handle)
                || owned.functions.contains_key(&handle)
                || owned.streams.contains_key(&handle)
                || owned.events.contains_key(&handle)
        });
        self.enter(FIRST_CONTEXT + owner.ok_or(Status::InvalidHandle)?)
    }

    /// Reports everything that is alive now, and returns the number of reports.
    pub fn report_leaks(&self) -> usize {
        let leaks: Vec<_> =
            lock(&self.state).devices.iter().enumerate().flat_map(|(n, device)| device.leaks(n)).collect();
        let count = leaks.len();
        leaks.into_iter().for_each(|leak| self.report(leak));
        count
    }

    pub fn reports(&self) -> Vec<Fault> {
        lock(&self.reports).clone()
    }

    fn report(&self, fault: Fault) {
        let line = format!("stand-in: {fault}\n");
        eprint!("{line}");
        if let Some(path) = &self.config.report_file {
            let file = OpenOptions::new().create(true).append(true).open(path);
            if let Err(error) = file.and_then(|mut file| file.write_all(line.as_bytes())) {
                eprintln!("stand-in: cannot append to {}: {error}", path.display());
            }
        }
        lock(&self.reports).push(fault);
        self.counters.add(Counter::Reports, 1);
        Counters::add_to_thread(Counter::Reports, 1);
    }
}

/// A device's primary context, which was healthy when the call began.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    driver: &'a Driver,
    device: usize,
}

impl Context<'_> {
    pub fn device(&self) -> usize {
        self.device
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.driver.state)
    }

    fn with_resources<T>(&self, f: impl FnOnce(&mut Resources) -> T) -> T {
        f(&mut self.state().devices[self.device].resources)
    }

    fn count(&self, counter: Counter, amount: u64) {
        self.driver.counters.add(counter, amount);
        self.state().devices[self.device].counters.add(counter, amount);
        Counters::add_to_thread(counter, amount);
    }

    /// Makes every later call in the context fail.
    pub fn poison(&self, status: Status) {
        self.state().devices[self.device].sticky.get_or_insert(status);
    }

    fn health(&self) -> Result<(), Status> {
        self.state().devices[self.device].sticky.map_or(Ok(()), Err)
    }

    /// Reports a fault for which the call fails with `status`.
    fn refuse(&self, status: Status, fault: Fault) -> Status {
        self.driver.report(fault);
        status
    }
}
