//! The arrays of a *chunk*: some rows of a job, gathered where their array is so that a dense program can run on them.

use std::cell::Cell;

use keopsc_runtime::cuda;
use keopsc_runtime::strided::Strided;
use ndarray::ArrayView1;

use crate::api::Float;
use crate::base::{Axis, Result};
use crate::compiler::graph::{LIMB_BITS, Varies};
use crate::exec::cuda::Utilities;
use crate::exec::{ABSENT, Bound, Data, Geometry, Pool, Records, strided, zeroed};

/// Each array on a GPU starts at a multiple of this.
pub const ALIGNMENT: usize = 256;

/// Hands out the pieces of one allocation on a GPU.
pub struct DeviceArena<'a> {
    pub utilities: &'a Utilities,
    pub buffer: &'a cuda::Buffer,
    pub used: Cell<usize>,
}

impl DeviceArena<'_> {
    /// Returns the offset.
    pub fn take(&self, bytes: usize) -> usize {
        let offset = self.used.replace(self.used.get() + bytes.next_multiple_of(ALIGNMENT));
        assert!(self.used.get() <= self.buffer.bytes(), "the plan has counted each array");
        offset
    }

    fn address(&self, offset: usize) -> u64 {
        self.buffer.address() + offset as u64
    }
}

/// Row-major memory for an array, on the host or at an offset of the arena.
pub enum Store<'a, T> {
    Host(Vec<T>),
    Device(&'a DeviceArena<'a>, usize),
}

impl<'a, T: Float> Store<'a, T> {
    pub fn new(arena: Option<&'a DeviceArena<'a>>, len: usize) -> Result<Self> {
        Ok(match arena {
            Some(arena) => Self::Device(arena, arena.take(len * size_of::<T>())),
            None => Self::Host(zeroed(len, "gathered points")?),
        })
    }

    pub fn readable(&self, geometry: &Geometry, varies: Varies, dim: usize) -> Bound<'_, T> {
        match self {
            Self::Host(values) => {
                Bound::compact(Data::Values(Strided::of(&ArrayView1::from(values))), geometry, varies, dim)
            }
            &Self::Device(arena, offset) => Bound {
                offset: (offset / size_of::<T>()) as isize,
                ..Bound::compact(Data::Device(arena.buffer), geometry, varies, dim)
            },
        }
    }

    pub fn writable(&mut self, geometry: &Geometry, varies: Varies, dim: usize) -> Bound<'_, T> {
        match self {
            Self::Host(values) => Bound::compact(Data::Values(strided(values)), geometry, varies, dim),
            Self::Device(..) => self.readable(geometry, varies, dim),
        }
    }

    /// Copies the listed points of an array, which is where this is.
    pub fn gather(
        &mut self,
        (array, axis): (&Bound<'_, T>, Axis),
        points: &Points,
        pool: &Pool,
    ) -> Result<()> {
        match self {
            Self::Host(values) => Records { array, axis }.gather(pool, &points.list, values),
            Self::Device(..) => self.copy_on_device(Records { array, axis }, points, false)?,
        }
        Ok(())
    }

    pub fn scatter(&self, (array, axis): (&Bound<'_, T>, Axis), points: &Points, pool: &Pool) -> Result<()> {
        match self {
            Self::Host(values) => Records { array, axis }.scatter(pool, &points.list, values),
            Self::Device(..) => self.copy_on_device(Records { array, axis }, points, true)?,
        }
        Ok(())
    }

    fn copy_on_device(&self, records: Records<'_, '_, T>, points: &Points, scatters: bool) -> Result<()> {
        let (&Self::Device(arena, offset), Some(list)) = (self, points.on_device) else {
            unreachable!("both are on a GPU")
        };
        if !points.is_uploaded.replace(true) {
            arena.buffer.upload(list, &points.list)?;
        }
        records.copy_on_device(
            arena.utilities,
            [list, offset].map(|offset| arena.address(offset)),
            points.list.len(),
            scatters,
        )
    }

    /// Writes an index for each point, in two limbs. It must be on the host.
    pub fn number(&mut self, points: &Points, index_of: impl Fn(u32) -> u32) {
        let Self::Host(values) = self else { unreachable!("indices are made on the host") };
        for (limbs, &point) in
            values.as_chunks_mut().0.iter_mut().zip(&points.list).filter(|own| *own.1 != ABSENT)
        {
            let index = index_of(point);
            *limbs = [index % (1 << LIMB_BITS), index >> LIMB_BITS].map(|limb| T::from_f64(limb.into()));
        }
    }
}

/// A list of points, with room for a copy on a GPU.
pub struct Points {
    list: Vec<u32>,
    on_device: Option<usize>,
    is_uploaded: Cell<bool>,
}

impl Points {
    pub fn new(arena: Option<&DeviceArena<'_>>, capacity: usize) -> Self {
        let on_device = arena.map(|arena| arena.take(capacity * size_of::<u32>()));
        Self { list: Vec::with_capacity(capacity), on_device, is_uploaded: Cell::new(false) }
    }

    /// Empties it, to be filled again.
    pub fn restart(&mut self) -> &mut Vec<u32> {
        self.is_uploaded.set(false);
        self.list.clear();
        &mut self.list
    }
}
