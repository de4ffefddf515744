//! Prepares a function for the interpreter: gives out registers, and resolves jumps and addresses.

use super::product::Product;
use crate::compiler::ir::{Index, Instr, IrFunction, Op, Panels, Place, Reg, Scope, Space, Ty};

/// A register of the interpreter's, in the file of its type.
#[derive(Clone, Copy, Debug, Default)]
pub struct Slot {
    pub number: u32,
    /// Applied to a group's number: all ones, or 0 for a uniform value, which fills only the first few groups.
    pub group_mask: u8,
    pub double: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Region {
    Params,
    Columns,
    Rows,
    Input,
    Output,
    State,
    Scratch,
}

#[derive(Clone, Debug)]
pub struct Address {
    pub memory: Region,
    pub index: Index,
    /// Slots for each lane and column.
    pub slots: usize,
}

/// A tag of its own is quicker to dispatch on than a niche.
#[derive(Clone, Debug)]
#[repr(u8)]
pub enum Step {
    Const(Slot, f64),
    Op(Slot, Op, [Slot; 3]),
    Count(Slot, Index),
    Load(Slot, Address),
    Store(Address, Slot),
    Gather(Slot, Address, isize, Slot),
    Scatter(Address, Slot, Slot),
    Copy(Slot, Slot),
    Offer {
        heap: Address,
        len: usize,
        sorted: bool,
        mask: Slot,
        value: Slot,
        index: [Slot; 2],
    },
    Product(Box<Product>),
    ZeroCounter(usize),
    /// Increments a counter, and jumps back unless it has reached the extent.
    Repeat {
        counter: usize,
        extent: usize,
        back: usize,
    },
    SkipUnlessAny(Slot, usize),
    /// Starts the next tile, or jumps out.
    NextTile(usize),
    /// Jumps out unless the tile has this many columns left.
    NeedColumns(usize, usize),
    /// Moves on by this many columns, and jumps back.
    Advance(usize, usize),
}

#[derive(Debug)]
pub struct Tape {
    pub steps: Vec<Step>,
    /// Registers in working precision, and in `f64`.
    pub registers: [usize; 2],
    pub scratch: usize,
    pub input_offsets: Vec<usize>,
    pub output_offsets: Vec<usize>,
}

impl Tape {
    /// `packed` is the number of slots in what a pack function writes.
    pub fn new(function: &IrFunction, panels: Panels, packed: usize) -> Self {
        let mut tape = Self {
            steps: Vec::with_capacity(function.instrs.len()),
            registers: [0; 2],
            scratch: function.scratch,
            input_offsets: function.port_offsets(&function.inputs),
            output_offsets: function.port_offsets(&function.outputs),
        };
        let last = last_uses(function);
        let slots = tape.allocate(function, &last);
        let slot = |reg: Reg| slots[reg.index()];
        let mut open = Vec::new();
        for (position, instr) in function.instrs.iter().enumerate() {
            let address = |place| tape.address(function, panels, packed, place);
            let step = match *instr {
                Instr::Const(reg, value) => Step::Const(slot(reg), value),
                Instr::Op(reg, op, ref args) => {
                    Step::Op(slot(reg), op, std::array::from_fn(|k| slot(args[k.min(args.len() - 1)])))
                }
                Instr::Count(reg, ref index) => Step::Count(slot(reg), index.clone()),
                Instr::Load(reg, ref place) => Step::Load(slot(reg), address(place)),
                Instr::Store(ref place, reg) => Step::Store(address(place), slot(reg)),
                Instr::Gather(reg, ref place, step, at) => {
                    Step::Gather(slot(reg), address(place), step, slot(at))
                }
                Instr::Scatter(ref place, at, reg) => Step::Scatter(address(place), slot(at), slot(reg)),
                Instr::Assign(reg, value) => {
                    // An operation whose result is only assigned writes straight into the variable.
                    let follows =
                        matches!(function.instrs[position - 1], Instr::Op(made, ..) if made == value);
                    if let Some(Step::Op(result, ..)) = tape.steps.last_mut()
                        && follows
                        && function.reg(value).varying
                        && last[value.index()] == position
                    {
                        *result = slot(reg);
                        continue;
                    }
                    Step::Copy(slot(reg), slot(value))
                }
                Instr::Offer { ref heap, len, sorted, mask, value, index, .. } => Step::Offer {
                    heap: Address { memory: Region::State, index: heap.clone(), slots: panels.state },
                    len,
                    sorted,
                    mask: slot(mask),
                    value: slot(value),
                    index: index.map(slot),
                },
                Instr::Multiply(_) | Instr::Accumulate(..) => unreachable!("a CPU has no tensor cores"),
                Instr::Flag(..) => unreachable!("only compiled code has loop fission"),
                Instr::Begin(scope) => {
                    open.push((scope, tape.steps.len()));
                    // `close` writes the real step, once it knows where the scope ends.
                    Step::ZeroCounter(0)
                }
                Instr::End => {
                    let (scope, start) = open.pop().expect("scopes are balanced");
                    tape.close(scope, start, &slots);
                    continue;
                }
            };
            tape.steps.push(step);
        }
        tape
    }

    pub fn input_slots(&self) -> usize {
        self.input_offsets[self.input_offsets.len() - 1]
    }

    pub fn output_slots(&self) -> usize {
        self.output_offsets[self.output_offsets.len() - 1]
    }

    fn close(&mut self, scope: Scope, start: usize, slots: &[Slot]) {
        if let Scope::Count(counter, extent) = scope
            && let Some(product) = Product::recognise(&self.steps[start + 1..], counter, extent)
        {
            self.steps.truncate(start);
            return self.steps.push(Step::Product(Box::new(product)));
        }
        let after = self.steps.len() + 1;
        let (first, last) = match scope {
            Scope::Count(counter, extent) => {
                let counter = counter.0 as usize;
                (Step::ZeroCounter(counter), Some(Step::Repeat { counter, extent, back: start + 1 }))
            }
            Scope::Any(mask) => (Step::SkipUnlessAny(slots[mask.index()], after - 1), None),
            Scope::Tiles => (Step::NextTile(after), Some(Step::Advance(0, start))),
            Scope::Pieces | Scope::Chosen(_) | Scope::Full | Scope::Present => {
                unreachable!("only a GPU has these")
            }
            Scope::Sweep | Scope::Flagged => unreachable!("only compiled code has loop fission"),
            Scope::Columns(group) => (Step::NeedColumns(group, after), Some(Step::Advance(group, start))),
        };
        self.steps[start] = first;
        self.steps.extend(last);
    }

    fn address(&self, function: &IrFunction, panels: Panels, packed: usize, place: &Place) -> Address {
        let in_port = |offsets: &[usize], port: usize, ty: Ty| {
            &place.index * ty.slots(function.dtype) as isize + offsets[port]
        };
        let (memory, slots) = match place.space {
            Space::Params => (Region::Params, panels.params),
            Space::Columns => (Region::Columns, panels.columns),
            Space::Rows => (Region::Rows, panels.rows),
            Space::Packed => (Region::Output, packed),
            Space::State => (Region::State, panels.state),
            Space::Other => (Region::Input, panels.state),
            Space::Scratch(_) => (Region::Scratch, function.scratch),
            Space::Input(_) => (Region::Input, self.input_slots()),
            Space::Product(_) | Space::Sums(_) | Space::Quarter | Space::Thresholds(_) => {
                unreachable!("only a GPU has it")
            }
            Space::Expanded => unreachable!("only compiled code has loop fission"),
            Space::Output(_) => (Region::Output, self.output_slots()),
        };
        let index = match place.space {
            Space::Input(port) => {
                in_port(&self.input_offsets, port as usize, function.inputs[port as usize].ty)
            }
            Space::Output(port) => {
                in_port(&self.output_offsets, port as usize, function.outputs[port as usize].ty)
            }
            _ => place.index.clone(),
        };
        Address { memory, index: index + place.column * slots, slots }
    }

    /// Linear scan. A result may take the slot of an operand, since steps read a group before they write it.
    fn allocate(&mut self, function: &IrFunction, last: &[usize]) -> Vec<Slot> {
        let mut dying = vec![Vec::new(); function.instrs.len() + 1];
        let mut slots: Vec<Option<Slot>> = vec![None; function.regs.len()];
        let mut free: [Vec<u32>; 2] = Default::default();
        for (position, instr) in function.instrs.iter().enumerate() {
            for slot in std::mem::take::<Vec<Slot>>(&mut dying[position]) {
                free[usize::from(slot.double)].push(slot.number);
            }
            let Some(reg) = instr.written().filter(|reg| slots[reg.index()].is_none()) else { continue };
            let info = function.reg(reg);
            let double = info.ty == Ty::Double;
            let number = free[usize::from(double)].pop().unwrap_or_else(|| {
                self.registers[usize::from(double)] += 1;
                self.registers[usize::from(double)] as u32 - 1
            });
            let slot = Slot { number, group_mask: if info.varying { u8::MAX } else { 0 }, double };
            slots[reg.index()] = Some(slot);
            // A uniform operand is read again for every group, so it must outlast the step.
            let end = last[reg.index()] + usize::from(!info.varying);
            dying[end.max(position + 1)].push(slot);
        }
        slots.into_iter().map(Option::unwrap_or_default).collect()
    }
}

/// The last position at which each register is needed. One that a scope uses from outside lasts to its end.
fn last_uses(function: &IrFunction) -> Vec<usize> {
    let mut last = vec![0; function.regs.len()];
    let mut depth_of = vec![None; function.regs.len()];
    let mut outlive: Vec<Vec<Reg>> = Vec::new();
    for (position, instr) in function.instrs.iter().enumerate() {
        for reg in instr.read().into_iter().chain(instr.written()) {
            let depth = *depth_of[reg.index()].get_or_insert(outlive.len());
            last[reg.index()] = position;
            if let Some(scope) = outlive.get_mut(depth) {
                scope.push(reg);
            }
        }
        match instr {
            Instr::Begin(_) => outlive.push(Vec::new()),
            Instr::End => outlive.pop().into_iter().flatten().for_each(|reg| last[reg.index()] = position),
            _ => {}
        }
    }
    last
}
