//! This process's corrections to a folder that it could not change.

use std::collections::{HashSet, VecDeque};

use crate::Key;

#[derive(Debug, Default)]
pub(crate) struct Memory {
    /// Entries that could not be written, oldest first.
    entries: VecDeque<(Key, Vec<u8>)>,
    /// Entries that could not be removed.
    hidden: HashSet<Key>,
}

impl Memory {
    pub(crate) fn get(&self, key: Key) -> Option<Vec<u8>> {
        self.entries.iter().find(|(held, _)| *held == key).map(|(_, payload)| payload.clone())
    }

    /// Adds an entry, and drops the oldest others while the total exceeds `max_bytes`.
    pub(crate) fn insert(&mut self, key: Key, payload: &[u8], max_bytes: u64) {
        self.entries.retain(|(held, _)| *held != key);
        let mut total = payload.len() + self.entries.iter().map(|(_, held)| held.len()).sum::<usize>();
        while total as u64 > max_bytes
            && let Some((_, oldest)) = self.entries.pop_front()
        {
            total -= oldest.len();
        }
        self.entries.push_back((key, payload.to_vec()));
    }

    pub(crate) fn hide(&mut self, key: Key) {
        self.hidden.insert(key);
    }

    pub(crate) fn hides(&self, key: Key) -> bool {
        self.hidden.contains(&key)
    }

    /// Leaves the folder to answer for `key`.
    pub(crate) fn forget(&mut self, key: Key) {
        self.entries.retain(|(held, _)| *held != key);
        self.hidden.remove(&key);
    }
}
