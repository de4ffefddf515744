//! What tests read and set: counters, peaks and the memory of each device.

use super::{Device, Driver, Resources, State};
use crate::lock;

/// The most bytes that were alive at once.
#[derive(Clone, Copy, Default)]
pub struct Peaks {
    device: usize,
    pinned: usize,
}

impl Peaks {
    fn raise(&mut self, devices: &[Device]) {
        self.device = self.device.max(total(devices, |owned| owned.allocated_bytes));
        self.pinned = self.pinned.max(total(devices, Resources::pinned_bytes));
    }
}

fn total(devices: &[Device], count: impl Fn(&Resources) -> usize) -> usize {
    devices.iter().map(|device| count(&device.resources)).sum()
}

impl Resources {
    fn pinned_bytes(&self) -> usize {
        self.pinned.values().map(|pinned| pinned.size).sum()
    }
}

impl State {
    pub(super) fn raise_peaks(&mut self) {
        self.peaks.raise(&self.devices);
        for device in &mut self.devices {
            let mut peaks = device.peaks;
            peaks.raise(std::slice::from_ref(device));
            device.peaks = peaks;
        }
    }
}

impl Driver {
    /// The value of one of the counters that the README lists. `name:2` is the part of device 2.
    pub fn counter(&self, name: &str) -> Option<u64> {
        let state = lock(&self.state);
        let (name, devices, peaks, counters) = match name.split_once(':') {
            Some((name, ordinal)) => {
                let device = state.devices.get(ordinal.parse::<usize>().ok()?)?;
                (name, std::slice::from_ref(device), device.peaks, &device.counters)
            }
            None => (name, &state.devices[..], state.peaks, &self.counters),
        };
        let count = match name {
            "live_bytes" => total(devices, |owned| owned.allocated_bytes),
            "peak_bytes" => peaks.device,
            "live_pinned_bytes" => total(devices, Resources::pinned_bytes),
            "peak_pinned_bytes" => peaks.pinned,
            "live_allocations" => total(devices, |owned| owned.allocations.len()),
            "live_pinned" => total(devices, |owned| owned.pinned.len()),
            "live_modules" => total(devices, |owned| owned.modules.len()),
            "live_streams" => total(devices, |owned| owned.streams.len()),
            "live_events" => total(devices, |owned| owned.events.len()),
            "contexts" => devices.iter().filter(|device| device.retained > 0).count(),
            "poisoned" => devices.iter().filter(|device| device.sticky.is_some()).count(),
            _ => return counters.get(name),
        };
        Some(count as u64)
    }

    /// Lowers every peak to what is alive now.
    pub fn reset_peaks(&self) {
        let mut state = lock(&self.state);
        state.peaks = Peaks::default();
        state.devices.iter_mut().for_each(|device| device.peaks = Peaks::default());
        state.raise_peaks();
    }

    /// Sets the total memory of a device. Devices up to it that do not exist are added, with that size.
    pub fn set_memory(&self, ordinal: usize, bytes: usize) {
        let devices = &mut lock(&self.state).devices;
        devices.resize_with(devices.len().max(ordinal + 1), || Device::with_memory(bytes));
        devices[ordinal].total_bytes = bytes;
    }

    /// Sets how many of a device's bytes another process holds.
    pub fn take_memory(&self, ordinal: usize, bytes: usize) {
        lock(&self.state).devices[ordinal].taken_bytes = bytes;
    }

    pub fn total_memory(&self, ordinal: usize) -> usize {
        lock(&self.state).devices[ordinal].total_bytes
    }
}
