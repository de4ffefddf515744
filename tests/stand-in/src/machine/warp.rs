//! Runs one warp until its lanes have exited or wait for others.
//!
//! Diverged lanes form paths. The path with the lowest program counter runs first, which brings them
//! together again after a branch.

use super::LaneFault;
use super::kernel::{Access, Collective, Kernel, Op};
use super::lanes::{Integer, Lanes, Mask, Reg, WARP, broadcast, lanes_of, true_lanes};
use super::spaces::{Spaces, addresses};
use crate::FaultKind;
use crate::memory::AccessKind;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Path {
    pub pc: usize,
    pub lanes: Mask,
}

/// A copy to shared memory that is on its way.
struct PendingCopy {
    /// The op that started it.
    pc: usize,
    lanes: Mask,
    targets: Lanes,
    words: [[u8; 16]; WARP],
}

pub struct Warp {
    pub index: usize,
    pub registers: Vec<Lanes>,
    /// The lanes that hold a thread.
    pub present: Mask,
    /// The lanes that have not exited.
    live: Mask,
    runnable: Vec<Path>,
    /// Paths stopped at a barrier or a collective.
    pub waiting: Vec<Path>,
    /// Instructions executed, summed over the lanes.
    pub executed: u64,
    copies: Vec<PendingCopy>,
}

impl Warp {
    pub fn new(index: usize, block_threads: usize, register_count: usize) -> Self {
        let present = Mask::MAX >> (WARP - (block_threads - index * WARP).min(WARP));
        let registers = vec![[0; WARP]; register_count];
        Self {
            index,
            registers,
            present,
            live: 0,
            runnable: Vec::new(),
            waiting: Vec::new(),
            executed: 0,
            copies: Vec::new(),
        }
    }

    /// Sends all threads to `pc`.
    pub fn resume_at(&mut self, pc: usize) {
        self.live = self.present;
        self.waiting.clear();
        self.runnable.push(Path { pc, lanes: self.present });
    }

    /// A fault comes with the program counter at which it happened.
    pub fn run(&mut self, kernel: &Kernel, spaces: &mut Spaces) -> Result<(), (usize, LaneFault)> {
        while let Some(pc) = self.runnable.iter().map(|path| path.pc).min() {
            let mut path = Path { pc, lanes: take_lanes_at(&mut self.runnable, pc) };
            let next_path = self.runnable.iter().map(|path| path.pc).min().unwrap_or(usize::MAX);
            self.follow(&mut path, next_path, kernel, spaces).map_err(|fault| (path.pc, fault))?;
        }
        Ok(())
    }

    /// Runs a path until it splits, stops, or is no longer behind the one at `next_path`.
    fn follow(
        &mut self,
        path: &mut Path,
        next_path: usize,
        kernel: &Kernel,
        spaces: &mut Spaces,
    ) -> Result<(), LaneFault> {
        let mask = path.lanes;
        let (threads, first_lane) = (u64::from(mask.count_ones()), mask.trailing_zeros() as usize);
        while path.pc < next_path {
            self.executed += threads;
            match &kernel.ops[path.pc] {
                Op::Compute(compute) => compute(&mut self.registers, mask),
                Op::Load { access, results, element } => {
                    self.load(access, results, *element, mask, spaces)?
                }
                Op::Store { access, values } => self.store(access, values, mask, spaces)?,
                Op::Atomic { access, result, inputs: [a, b], update } => {
                    let (addresses, registers) = (addresses(access, &self.registers), &mut self.registers);
                    spaces.access(
                        access,
                        AccessKind::Atomic,
                        &addresses,
                        (self.index, mask),
                        |lanes, bytes| {
                            let (lane, old) = (lanes.trailing_zeros() as usize, read(bytes));
                            write(bytes, update(old, registers[*a][lane], registers[*b][lane]));
                            registers[*result][lane] = old;
                        },
                    )?;
                }
                Op::CopyAsync { target, source } => {
                    let (targets, mut words) = (addresses(target, &self.registers), [[0; 16]; WARP]);
                    let keep = |lanes, bytes: &mut [u8]| {
                        lanes_of(lanes).for_each(|lane| words[lane].copy_from_slice(bytes))
                    };
                    spaces.access(
                        source,
                        AccessKind::Read,
                        &addresses(source, &self.registers),
                        (self.index, mask),
                        keep,
                    )?;
                    spaces.access(target, AccessKind::Write, &targets, (self.index, mask), |_, bytes| {
                        bytes.fill(0xff)
                    })?;
                    self.copies.push(PendingCopy { pc: path.pc, lanes: mask, targets, words });
                }
                Op::WaitForCopies => self.end_copies(mask, kernel, spaces)?,
                Op::Branch { label, condition } => {
                    let taken = condition.map_or(mask, |(predicate, wanted)| {
                        let holds = true_lanes(&self.registers[predicate]);
                        mask & if wanted { holds } else { !holds }
                    });
                    if taken == mask {
                        path.pc = kernel.labels[*label];
                        continue;
                    } else if taken != 0 {
                        self.runnable.push(Path { pc: kernel.labels[*label], lanes: taken });
                        self.runnable.push(Path { pc: path.pc + 1, lanes: mask & !taken });
                        return Ok(());
                    }
                }
                Op::Barrier(_) => {
                    let lanes = mask | take_lanes_at(&mut self.waiting, path.pc);
                    self.waiting.push(Path { pc: path.pc, lanes });
                    return Ok(());
                }
                Op::Collective { members, action } => return self.arrive(*path, *members, action, spaces),
                Op::Exit => {
                    self.live &= !mask;
                    // A collective may have been waiting for these lanes.
                    self.runnable.append(&mut self.waiting);
                    return Ok(());
                }
                Op::Trap => {
                    return Err(Box::new((first_lane, FaultKind::Trap.because("the kernel aborted"))));
                }
            }
            path.pc += 1;
        }
        self.runnable.push(*path);
        Ok(())
    }

    fn end_copies(&mut self, mask: Mask, kernel: &Kernel, spaces: &mut Spaces) -> Result<(), LaneFault> {
        for PendingCopy { pc, lanes, targets, words } in &mut self.copies {
            let Op::CopyAsync { target, .. } = &kernel.ops[*pc] else { unreachable!("it started a copy") };
            let arrive =
                |lane: Mask, bytes: &mut [u8]| bytes.copy_from_slice(&words[lane.trailing_zeros() as usize]);
            spaces.access(target, AccessKind::Write, targets, (self.index, *lanes & mask), arrive)?;
            *lanes &= !mask;
        }
        self.copies.retain(|copy| copy.lanes != 0);
        Ok(())
    }

    /// Executes a collective if `path` completes its members, and leaves the path waiting if not.
    fn arrive(
        &mut self,
        path: Path,
        members: Reg,
        action: &Collective,
        spaces: &mut Spaces,
    ) -> Result<(), LaneFault> {
        let lanes = path.lanes | take_lanes_at(&mut self.waiting, path.pc);
        let mut needed = 0;
        for lane in lanes_of(lanes) {
            let named = self.registers[members][lane] as Mask;
            if named & 1 << lane == 0 {
                let fault =
                    FaultKind::DivergentBarrier.because(format!("the mask {named:#x} omits its own thread"));
                return Err(Box::new((lane, fault)));
            }
            needed |= named;
        }
        if !matches!(action, Collective::WholeWarp(_)) {
            needed &= self.live;
        }
        if needed & !lanes != 0 {
            self.waiting.push(Path { pc: path.pc, lanes });
            return Ok(());
        }
        match action {
            Collective::Synchronize => spaces.history.warp_sync(self.index),
            Collective::Exchange(compute) | Collective::WholeWarp(compute) => {
                compute(&mut self.registers, lanes)
            }
        }
        self.runnable.push(Path { pc: path.pc + 1, lanes });
        Ok(())
    }

    fn load(
        &mut self,
        access: &Access,
        results: &[Reg],
        element: Integer,
        mask: Mask,
        spaces: &mut Spaces,
    ) -> Result<(), LaneFault> {
        let (addresses, size) = (addresses(access, &self.registers), access.element_bytes);
        spaces.access(access, AccessKind::Read, &addresses, (self.index, mask), |lanes, bytes| {
            for (i, &result) in results.iter().enumerate() {
                broadcast(
                    &mut self.registers[result],
                    lanes,
                    element.extend(read(&bytes[i * size..][..size])),
                );
            }
        })
    }

    fn store(
        &self,
        access: &Access,
        values: &[Reg],
        mask: Mask,
        spaces: &mut Spaces,
    ) -> Result<(), LaneFault> {
        let (addresses, size) = (addresses(access, &self.registers), access.element_bytes);
        spaces.access(access, AccessKind::Write, &addresses, (self.index, mask), |lanes, bytes| {
            for (i, &value) in values.iter().enumerate() {
                write(&mut bytes[i * size..][..size], self.registers[value][lanes.trailing_zeros() as usize]);
            }
        })
    }
}

fn take_lanes_at(paths: &mut Vec<Path>, pc: usize) -> Mask {
    paths.extract_if(.., |path| path.pc == pc).fold(0, |lanes, path| lanes | path.lanes)
}

/// The common widths get arms of their own, which compile to single moves.
#[inline]
fn read(bytes: &[u8]) -> u64 {
    match *bytes {
        [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
        [a, b, c, d, e, f, g, h] => u64::from_le_bytes([a, b, c, d, e, f, g, h]),
        _ => bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)),
    }
}

#[inline]
fn write(bytes: &mut [u8], value: u64) {
    match bytes.len() {
        4 => bytes.copy_from_slice(&(value as u32).to_le_bytes()),
        8 => bytes.copy_from_slice(&value.to_le_bytes()),
        _ => bytes.iter_mut().zip(value.to_le_bytes()).for_each(|(byte, new)| *byte = new),
    }
}
