//! Working memory on the host or a GPU, and the one place that allocates and counts it.

use std::mem::take;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard};

use bytemuck::{Pod, Zeroable};
use keopsc_runtime::cuda;

use super::{Dims, Memory, Place, zeroed};
use crate::base::{Result, lock};

/// Each workspace has one, and each solver. Its clones count together.
#[derive(Clone, Debug, Default)]
pub struct Allocator(Arc<Mutex<Count>>);

#[derive(Debug, Default)]
pub struct Count {
    pub live: Memory,
    pub peak: Memory,
}

impl Allocator {
    pub fn count(&self) -> MutexGuard<'_, Count> {
        lock(&self.0)
    }

    /// A row-major array. It holds zeros on the host, and anything on a GPU.
    pub fn alloc<T: Zeroable>(&self, place: Place<'_>, shape: &[usize], purpose: &str) -> Result<Buffer<T>> {
        let bytes = Memory::of::<T>(shape).host;
        let storage = match place {
            Some(gpu) => Storage::Device(gpu.alloc(bytes)?),
            None => Storage::Host(zeroed(bytes / size_of::<T>(), purpose)?),
        };
        let mut lease = self.lease();
        lease.set(Memory::default().with(place, bytes));
        Ok(Buffer { storage, shape: shape.into(), _lease: lease })
    }

    /// Device memory for one call, which may be from the allocator of the caller's stream.
    pub fn workspace(&self, gpu: &Arc<cuda::Gpu>, bytes: usize) -> Result<Buffer<u8>> {
        let (storage, mut lease) = (Storage::Device(gpu.alloc_workspace(bytes)?), self.lease());
        lease.set(Memory::default().with(Some(gpu), bytes));
        Ok(Buffer { storage, shape: [bytes][..].into(), _lease: lease })
    }

    pub fn zeros<T: Zeroable>(&self, shape: &[usize], purpose: &str) -> Result<Buffer<T>> {
        self.alloc(None, shape, purpose)
    }

    /// A copy on a GPU.
    pub fn upload<T: Pod>(&self, gpu: &Arc<cuda::Gpu>, values: &Buffer<T>) -> Result<Buffer<T>> {
        let copy = self.alloc(Some(gpu), &values.shape, "a copy")?;
        copy.device().upload(0, values)?;
        Ok(copy)
    }

    pub fn lease(&self) -> Lease {
        Lease { allocator: self.clone(), memory: Memory::default() }
    }
}

/// Memory that counts until this is dropped.
#[derive(Debug)]
pub struct Lease {
    allocator: Allocator,
    memory: Memory,
}

impl Lease {
    pub fn set(&mut self, memory: Memory) {
        let count = &mut *self.allocator.count();
        count.live = take(&mut count.live) - &self.memory + &memory;
        (count.peak, self.memory) = (take(&mut count.peak).max(&count.live), memory);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.set(Memory::default());
    }
}

/// One on the host dereferences to its elements. One on a GPU is freed once the queued work has ended.
#[derive(Debug)]
pub struct Buffer<T> {
    storage: Storage<T>,
    pub shape: Dims,
    _lease: Lease,
}

#[derive(Debug)]
enum Storage<T> {
    Host(Vec<T>),
    Device(cuda::Buffer),
}

impl<T> Buffer<T> {
    pub fn on_device(&self) -> Option<&cuda::Buffer> {
        if let Storage::Device(memory) = &self.storage { Some(memory) } else { None }
    }

    pub fn device(&self) -> &cuda::Buffer {
        self.on_device().expect("the buffer is on a GPU")
    }

    /// Makes it a result, which no longer counts.
    pub fn into_vec(self) -> Vec<T> {
        if let Storage::Host(values) = self.storage { values } else { unreachable!("it is on the host") }
    }
}

impl<T> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        if let Storage::Host(values) = &self.storage { values } else { unreachable!("it is on the host") }
    }
}

impl<T> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        if let Storage::Host(values) = &mut self.storage { values } else { unreachable!("it is on the host") }
    }
}
