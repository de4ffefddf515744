//! The memory that a running block sees, and the checks on each access to it.

use std::ops::Range;
use std::sync::Arc;

use super::history::History;
use super::kernel::{Access, Kernel, Layout, SHARED_TAG, space_of};
use super::lanes::{Lanes, Mask, WARP, lanes_of};
use super::{LaneFault, Launch};
use crate::memory::{AccessKind, AddressSpace, Allocation};
use crate::ptx::Space;
use crate::{Fault, FaultKind, lock};

/// What local memory starts as: a NaN in either precision.
const POISON: u8 = 0xff;
const SECTOR_BYTES: u64 = 32;

pub struct Spaces<'a> {
    kernel: &'a Kernel,
    global: GlobalView<'a>,
    parameters: Vec<u8>,
    /// One frame for each thread.
    local: Vec<u8>,
    shared_layout: Layout,
    shared: Vec<u8>,
    pub history: History,
    /// The sectors of global memory that each warp instruction has touched, in all.
    pub sectors: u64,
}

impl<'a> Spaces<'a> {
    pub fn new(launch: &'a Launch, memory: &'a AddressSpace) -> Self {
        let kernel = &*launch.kernel;
        let shared_layout = kernel.shared.clone().with_extra(launch.geometry.dynamic_shared_bytes as usize);
        Self {
            kernel,
            global: GlobalView { memory, device: launch.device, seen: Vec::new() },
            parameters: launch.parameters.clone(),
            local: vec![POISON; kernel.local.bytes * launch.geometry.threads() as usize],
            shared: vec![0; shared_layout.bytes],
            history: History::new(shared_layout.bytes, kernel.narrowest_shared_access),
            shared_layout,
            sectors: 0,
        }
    }

    pub fn start_block(&mut self) {
        self.local.fill(POISON);
        self.history.start_block();
    }

    /// Checks a warp's access, and gives `visit` the bytes of each lane, or of all lanes if they read the same.
    #[inline]
    pub fn access(
        &mut self,
        access: &Access,
        kind: AccessKind,
        addresses: &Lanes,
        (warp, mask): (usize, Mask),
        mut visit: impl FnMut(Mask, &mut [u8]),
    ) -> Result<(), LaneFault> {
        let len = access.bytes;
        let mut rest = mask;
        let together = kind == AccessKind::Read && same_address(addresses, mask);
        while let Some(lane) = lanes_of(rest).next() {
            let address = addresses[lane];
            let blame = |fault| Box::new((lane, fault));
            let space = checked_space(access, kind, address).map_err(blame)?;
            let mut lanes = if together && space != Space::Local { mask } else { 1 << lane };
            let locate = |layout: &Layout, name| locate(layout, name, address, len, kind).map_err(blame);
            match space {
                Space::Global => {
                    let allocation = self.global.find(address).map_err(blame)?;
                    let mut contents = lock(&allocation.contents);
                    let offset = |lane: usize| addresses[lane].wrapping_sub(allocation.base) as usize;
                    visit(lanes, contents.access(offset(lane), len, kind).map_err(blame)?);
                    let mut sector = address / SECTOR_BYTES;
                    self.sectors += 1;
                    // The following lanes most likely use the same allocation, which is locked already.
                    let follows =
                        |&next: &usize| allocation.contains(addresses[next]) && offset(next) & (len - 1) == 0;
                    for next in lanes_of(rest & !lanes).take_while(follows) {
                        let bytes = contents.access(offset(next), len, kind);
                        visit(1 << next, bytes.map_err(|fault| Box::new((next, fault)))?);
                        lanes |= 1 << next;
                        let own = addresses[next] / SECTOR_BYTES;
                        self.sectors += u64::from(std::mem::replace(&mut sector, own) != own);
                    }
                }
                Space::Shared => {
                    let range = locate(&self.shared_layout, "shared")?;
                    self.history.access(&range, kind, warp, lanes).map_err(blame)?;
                    visit(lanes, &mut self.shared[range]);
                }
                Space::Local => {
                    let frame = (warp * WARP + lane) * self.kernel.local.bytes;
                    visit(lanes, &mut self.local[frame..][locate(&self.kernel.local, "local")?]);
                }
                Space::Param => {
                    visit(lanes, &mut self.parameters[locate(&self.kernel.parameters, "parameter")?])
                }
            }
            rest &= !lanes;
        }
        Ok(())
    }
}

/// The generic address of each lane.
#[inline]
pub fn addresses(access: &Access, registers: &[Lanes]) -> Lanes {
    // Shared addresses are 32 bits wide. All others are generic already.
    let (keep, tag) =
        if access.space == Some(Space::Shared) { (u32::MAX.into(), SHARED_TAG) } else { (u64::MAX, 0) };
    let mut addresses = registers[access.base];
    for address in &mut addresses {
        *address = address.wrapping_add(access.offset) & keep | tag;
    }
    addresses
}

#[inline]
fn same_address(addresses: &Lanes, mask: Mask) -> bool {
    let first = addresses[mask.trailing_zeros() as usize];
    if mask == Mask::MAX {
        addresses.iter().fold(0, |differences, address| differences | (address ^ first)) == 0
    } else {
        lanes_of(mask).all(|lane| addresses[lane] == first)
    }
}

/// The space that an address lies in, if it is aligned and the instruction may reach it.
#[inline]
fn checked_space(access: &Access, kind: AccessKind, address: u64) -> Result<Space, Fault> {
    let space = space_of(address);
    // The parameters of calls are kept in local memory.
    let reachable =
        access.space.is_none_or(|named| named == space || (named, space) == (Space::Param, Space::Local));
    if !reachable || (space == Space::Param && kind != AccessKind::Read) {
        Err(bad_address(FaultKind::OutOfBounds, access, kind, address, "is in the wrong state space"))
    } else if address & (access.bytes as u64 - 1) != 0 {
        Err(bad_address(FaultKind::Misaligned, access, kind, address, "is not a multiple of that size"))
    } else {
        Ok(space)
    }
}

#[cold]
fn bad_address(fault: FaultKind, access: &Access, kind: AccessKind, address: u64, why: &str) -> Fault {
    fault.because(format!("{} at {address:#x}, which {why}", kind.describe(access.bytes)))
}

#[inline]
fn locate(
    layout: &Layout,
    space: &str,
    address: u64,
    len: usize,
    kind: AccessKind,
) -> Result<Range<usize>, Fault> {
    layout.locate(address, len).ok_or_else(|| overrun(layout, space, address, &kind.describe(len)))
}

#[cold]
fn overrun(layout: &Layout, space: &str, address: u64, access: &str) -> Fault {
    FaultKind::OutOfBounds.because(match layout.nearest(address) {
        Some((variable, offset)) => {
            format!("{access} at offset {offset} of a {space} variable of {} bytes", variable.len())
        }
        None => format!("{access} at {address:#x}, near no {space} variable"),
    })
}

/// Remembers the allocations that a launch has used, to stay off the lock of the address space.
struct GlobalView<'a> {
    memory: &'a AddressSpace,
    device: usize,
    seen: Vec<Arc<Allocation>>,
}

impl GlobalView<'_> {
    fn find(&mut self, address: u64) -> Result<&Allocation, Fault> {
        let known = self.seen.iter().position(|allocation| allocation.contains(address));
        let index = known.unwrap_or(self.seen.len());
        if known.is_none() {
            let allocation = self.memory.find(address)?;
            if allocation.device != self.device {
                let detail = format!("{address:#x} belongs to device {}", allocation.device);
                return Err(FaultKind::OutOfBounds.because(detail));
            }
            self.seen.push(allocation);
        }
        Ok(&self.seen[index])
    }
}
