//! Runs a tape over a block of lanes. Each step is a short SIMD loop, so dispatch costs little for each lane.
//!
//! Everything is inlined into one function for each CPU level, where the fixed-size loops become vector code.

use std::array::from_fn;
use std::cell::Cell;

use keopsc_runtime::cpu::Level;

use super::frame::{Frame, LANES, MAX_GROUPS, TILE};
use super::product::{COLUMNS, Product, Walk};
use super::tape::{Address, Region, Slot, Step, Tape};
use super::{heap, shorts};
use crate::base::{Dtype, Lane, Scalar};
use crate::compiler::ir::{Index, Op, Ty};

/// The extra group keeps the registers from all starting in the same cache sets.
const REGISTER_GROUPS: usize = MAX_GROUPS + 1;
/// Loops nest as deep as a contraction has axes, and each of those has an extent of 2 or more.
const MAX_COUNTERS: usize = 64;

/// Groups that a step takes at once. That shares the cost of addressing, and hides the latency of a polynomial.
const RUN: usize = 4;

type Group<T> = [T; LANES];

/// Bytes of registers that [`run`] needs for this tape.
pub fn register_bytes(tape: &Tape, real: usize) -> usize {
    (tape.registers[0] * real + tape.registers[1] * size_of::<f64>()) * REGISTER_GROUPS * LANES
}

pub fn run<T: Scalar>(tape: &Tape, level: Level, frame: Frame<'_, T>, registers: &mut [u8]) {
    match T::PRECISION {
        _ if tape.steps.is_empty() => {}
        Dtype::F32 => run_single(tape, level, frame.cast(), registers),
        Dtype::F64 => run_double(tape, level, frame.cast(), registers),
    }
}

// These two are not generic, so that the interpreter is compiled once, here, and not again in every caller's crate.
#[inline(never)]
fn run_single(tape: &Tape, level: Level, frame: Frame<'_, f32>, registers: &mut [u8]) {
    dispatch(tape, level, frame, registers);
}

#[inline(never)]
fn run_double(tape: &Tape, level: Level, frame: Frame<'_, f64>, registers: &mut [u8]) {
    dispatch(tape, level, frame, registers);
}

fn dispatch<T: Scalar>(tape: &Tape, level: Level, frame: Frame<'_, T>, registers: &mut [u8]) {
    let (doubles, reals) = registers[..register_bytes(tape, size_of::<T>())]
        .split_at_mut(tape.registers[1] * size_of::<[Group<f64>; REGISTER_GROUPS]>());
    let groups = frame.lanes.div_ceil(LANES);
    let machine =
        Machine { tape, reals: File::new(reals, groups), doubles: File::new(doubles, groups), frame };
    #[cfg(target_arch = "x86_64")]
    {
        use pulp::x86::{V3, V4};
        if let Some(simd) = V4::try_new().filter(|_| level == Level::X86V4) {
            return pulp::Simd::vectorize(simd, machine);
        }
        if let Some(simd) = V3::try_new().filter(|_| matches!(level, Level::X86V3 | Level::X86V4)) {
            return pulp::Simd::vectorize(simd, machine);
        }
    }
    if level == Level::Aarch64 { machine.run::<true>() } else { machine.run::<false>() }
}

/// The registers of one type.
#[derive(Clone, Copy)]
struct File<'a, T> {
    registers: &'a [[Cell<Group<T>>; REGISTER_GROUPS]],
    groups: usize,
}

#[derive(Clone, Copy)]
struct Register<'a, T> {
    groups: &'a [Cell<Group<T>>; REGISTER_GROUPS],
    mask: usize,
}

impl<'a, T: Copy> Register<'a, T> {
    #[inline(always)]
    fn get(self, group: usize) -> Group<T> {
        self.groups[group & self.mask].get()
    }

    /// A uniform value fills the first run.
    #[inline(always)]
    fn run(self, number: usize) -> &'a [Cell<Group<T>>; RUN] {
        &self.groups.as_chunks().0[number & (self.mask / RUN) & (MAX_GROUPS / RUN - 1)]
    }

    #[inline(always)]
    fn set(self, group: usize, value: Group<T>) {
        self.groups[group % MAX_GROUPS].set(value);
    }
}

impl<'a, T: Scalar> File<'a, T> {
    fn new(bytes: &'a mut [u8], groups: usize) -> Self {
        let cells = Cell::from_mut(bytemuck::cast_slice_mut::<u8, Group<T>>(bytes)).as_slice_of_cells();
        Self { registers: cells.as_chunks().0, groups }
    }

    #[inline(always)]
    fn register(self, slot: Slot) -> Register<'a, T> {
        let mask = usize::from(slot.group_mask) % MAX_GROUPS;
        Register { groups: &self.registers[slot.number as usize], mask }
    }

    #[inline(always)]
    fn fill(self, slot: Slot, value: impl Fn(usize) -> Group<T>) {
        self.fill_from(0, self.register(slot), value);
    }

    #[inline(always)]
    fn fill_from(self, first: usize, result: Register<'a, T>, value: impl Fn(usize) -> Group<T>) {
        for group in first..if result.mask == 0 { 1 } else { self.groups } {
            result.set(group, value(group));
        }
        if result.mask == 0 {
            let value = result.get(0);
            result.run(0)[1..].iter().for_each(|group| group.set(value));
        }
    }

    #[inline(always)]
    fn map(self, result: Slot, args: [Slot; 3], f: impl Fn(T, T, T) -> T) {
        let [a, b, c] = [self.register(args[0]), self.register(args[1]), self.register(args[2])];
        let result = self.register(result);
        let runs = if result.mask == 0 { 0 } else { self.groups / RUN };
        for run in 0..runs {
            let (result, a, b, c) = (result.run(run), a.run(run), b.run(run), c.run(run));
            for k in 0..RUN {
                result[k].set(each_lane(a[k].get(), b[k].get(), c[k].get(), &f));
            }
        }
        self.fill_from(
            runs * RUN,
            result,
            #[inline(always)]
            |group| each_lane(a.get(group), b.get(group), c.get(group), &f),
        );
    }

    /// The operations that both files have.
    #[inline(always)]
    fn arithmetic(self, result: Slot, op: Op, args: [Slot; 3]) {
        match op {
            Op::Neg => self.map(result, args, |a, _, _| -a),
            Op::Abs => self.map(result, args, |a, _, _| a.lane_abs()),
            Op::Floor => self.map(result, args, |a, _, _| a.lane_floor()),
            Op::Add => self.map(result, args, |a, b, _| a + b),
            Op::Sub => self.map(result, args, |a, b, _| a - b),
            Op::Mul => self.map(result, args, |a, b, _| a * b),
            Op::Div | Op::LooseDiv => self.map(result, args, |a, b, _| a / b),
            _ => unreachable!("{op} is not arithmetic"),
        }
    }

    /// `finish` gets the polynomial's value, and x.
    #[inline(always)]
    fn polynomial<const FUSED: bool>(
        self,
        result: Slot,
        x: Slot,
        coefficients: &[f64],
        finish: impl Fn(T, T) -> T,
    ) {
        let (x, out) = (self.register(x), self.register(result));
        for first in (0..if result.group_mask == 0 { 1 } else { self.groups }).step_by(RUN) {
            let x: [Group<T>; RUN] = from_fn(|k| x.get(first + k));
            let mut sum = [[T::from_double(coefficients[0]); LANES]; RUN];
            for &coefficient in &coefficients[1..] {
                let coefficient = T::from_double(coefficient);
                for (sum, &x) in sum.as_flattened_mut().iter_mut().zip(x.as_flattened()) {
                    *sum = mul_add::<T, FUSED>(*sum, x, coefficient);
                }
            }
            for (sum, &x) in sum.as_flattened_mut().iter_mut().zip(x.as_flattened()) {
                *sum = finish(*sum, x);
            }
            for (k, sum) in sum.into_iter().enumerate() {
                out.set(first + k, sum);
            }
        }
    }
}

#[inline(always)]
fn each_lane<T: Copy>(mut a: Group<T>, b: Group<T>, c: Group<T>, f: &impl Fn(T, T, T) -> T) -> Group<T> {
    for lane in 0..LANES {
        a[lane] = f(a[lane], b[lane], c[lane]);
    }
    a
}

#[inline(always)]
fn mul_add<T: Lane, const FUSED: bool>(a: T, b: T, c: T) -> T {
    if FUSED { a.lane_fma(b, c) } else { a * b + c }
}

/// Limits an exponent to where powers of two run from 0 to infinity. NaN passes.
#[inline(always)]
fn clamp_exponent<T: Scalar>(exponent: T) -> T {
    let (low, high) = (T::from_double(-T::BIAS), T::from_double(T::BIAS + 1.0));
    let above = if low > exponent { low } else { exponent };
    if high < above { high } else { above }
}

struct Machine<'a, 'f, T> {
    tape: &'a Tape,
    reals: File<'a, T>,
    doubles: File<'a, f64>,
    frame: Frame<'f, T>,
}

impl<T: Scalar> pulp::WithSimd for Machine<'_, '_, T> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: pulp::Simd>(self, _: S) {
        self.run::<true>();
    }
}

impl<T: Scalar> Machine<'_, '_, T> {
    #[inline(always)]
    fn run<const FUSED: bool>(mut self) {
        let mut counters = [0; MAX_COUNTERS];
        let (mut next, mut column, mut tile_end) = (0, 0, 0);
        while let Some(step) = self.tape.steps.get(next) {
            next += 1;
            match *step {
                Step::Const(slot, value) if slot.double => self.doubles.fill(slot, |_| [value; LANES]),
                Step::Const(slot, value) => self.reals.fill(slot, |_| [T::from_double(value); LANES]),
                Step::Op(slot, op, args) if slot.double => self.double_operation(slot, op, args),
                Step::Op(slot, op, args) => self.operation::<FUSED>(slot, op, args),
                Step::Count(slot, ref index) => {
                    self.reals.fill(slot, |_| [T::from_double(value_of(index, &counters) as f64); LANES]);
                }
                Step::Load(slot, ref address) => {
                    self.load(slot, address, value_of(&address.index, &counters), column)
                }
                Step::Store(ref address, slot) => {
                    self.store(address, value_of(&address.index, &counters), column, slot)
                }
                Step::Gather(slot, ref address, step, at) => self.gather(
                    slot,
                    address,
                    self.locate(address, value_of(&address.index, &counters), column),
                    step,
                    at,
                ),
                Step::Scatter(ref address, at, slot) => {
                    self.scatter(address, value_of(&address.index, &counters), at, slot)
                }
                Step::Copy(slot, from) if slot.double => self.doubles.map(slot, [from; 3], |a, _, _| a),
                Step::Copy(slot, from) => self.reals.map(slot, [from; 3], |a, _, _| a),
                Step::Offer { ref heap, len, sorted, mask, value, index: [low, high] } => {
                    self.offer(heap, value_of(&heap.index, &counters), len, sorted, [mask, value, low, high]);
                }
                Step::Product(ref product) => self.product::<FUSED>(product, &counters, column),
                Step::ZeroCounter(counter) => counters[counter] = 0,
                Step::Repeat { counter, extent, back } => {
                    counters[counter] += 1;
                    if counters[counter] < extent {
                        next = back;
                    }
                }
                Step::SkipUnlessAny(mask, after) => {
                    let mask = self.reals.register(mask);
                    if !(0..self.reals.groups).any(|group| any_set(mask.get(group))) {
                        next = after;
                    }
                }
                Step::NextTile(after) if column == self.frame.columns => next = after,
                Step::NextTile(_) => tile_end = (column + TILE).min(self.frame.columns),
                Step::NeedColumns(group, after) => {
                    if column + group > tile_end {
                        next = after;
                    }
                }
                Step::Advance(group, back) => (column, next) = (column + group, back),
            }
        }
    }

    #[inline(always)]
    fn operation<const FUSED: bool>(&self, result: Slot, op: Op, args: [Slot; 3]) {
        let file = self.reals;
        match op {
            Op::Neg | Op::Abs | Op::Floor | Op::Add | Op::Sub | Op::Mul | Op::Div | Op::LooseDiv => {
                file.arithmetic(result, op, args);
            }
            Op::Sqrt | Op::LooseSqrt => file.map(result, args, |a, _, _| a.lane_sqrt()),
            Op::Fma => file.map(result, args, T::lane_fma),
            Op::MulAdd | Op::AddProduct => file.map(result, args, mul_add::<T, FUSED>),
            Op::Min => file.map(result, args, |a, b, _| if a < b { a } else { b }),
            Op::Max => file.map(result, args, |a, b, _| if a > b { a } else { b }),
            Op::Less => file.map(result, args, |a, b, _| T::mask(a < b)),
            Op::LessEq => file.map(result, args, |a, b, _| T::mask(a <= b)),
            Op::Equal => file.map(result, args, |a, b, _| T::mask(a == b)),
            Op::NotEqual => file.map(result, args, |a, b, _| T::mask(a != b)),
            Op::NotLess => {
                file.map(result, args, |a, b, _| T::mask(a.partial_cmp(&b).is_none_or(|order| order.is_ge())))
            }
            Op::And => file.map(result, args, |a, b, _| T::mask(a.is_set() & b.is_set())),
            Op::Or => file.map(result, args, |a, b, _| T::mask(a.is_set() | b.is_set())),
            Op::Select => file.map(result, args, |a, b, c| if a.is_set() { b } else { c }),
            Op::Word(word) => {
                let wide = self.doubles.register(args[0]);
                file.fill(result, |group| wide.get(group).map(|value| T::to_words(value)[word]));
            }
            Op::Narrow => {
                let wide = self.doubles.register(args[0]);
                file.fill(result, |group| wide.get(group).map(T::from_double));
            }
            Op::Call(function) => {
                file.map(result, args, |a, b, _| T::from_double(function.eval(a.to_double(), b.to_double())))
            }
            Op::CopySign => file.map(result, args, |a, b, _| a.lane_copysign(b)),
            Op::Poly(coefficients) => file.polynomial::<FUSED>(result, args[0], coefficients.0, |sum, _| sum),
            Op::SquaredPoly(coefficients) => {
                let (root, last) = coefficients.split_squared();
                let [c, d] = last.map(T::from_double);
                file.polynomial::<FUSED>(result, args[0], root, |q, x| {
                    mul_add::<T, FUSED>(mul_add::<T, FUSED>(q, q, c), x, d)
                })
            }
            Op::Fract => file.map(result, args, |a, _, _| clamp_exponent(a) - clamp_exponent(a).lane_floor()),
            Op::Scale => {
                file.map(result, args, |a, b, _| a * clamp_exponent(b).lane_floor().lane_power_of_two())
            }
            Op::ScaleAdd => file.map(result, args, |a, b, c| {
                mul_add::<T, FUSED>(a, clamp_exponent(b).lane_floor().lane_power_of_two(), c)
            }),
            Op::PowerOfTwo => file.map(result, args, |a, _, _| a.lane_power_of_two()),
            Op::Exponent => file.map(result, args, |a, _, _| a.lane_exponent()),
            Op::Mantissa => file.map(result, args, |a, _, _| a.lane_mantissa()),
            Op::PushShort => file.map(result, args, |a, b, _| shorts::push(a, b)),
            Op::AddShortProducts => file.map(result, args, shorts::add_products),
            Op::ShortTotal => file.map(result, args, |a, _, _| shorts::total(a)),
            Op::Widen => unreachable!("its result is a double"),
            Op::PackHalves | Op::MaxInQuad | Op::AnyInWarp => unreachable!("only a GPU has it"),
        }
    }

    #[inline(always)]
    fn double_operation(&self, result: Slot, op: Op, args: [Slot; 3]) {
        let file = self.doubles;
        match op {
            Op::Widen => {
                let narrow = self.reals.register(args[0]);
                file.fill(result, |group| narrow.get(group).map(T::to_double));
            }
            Op::Select => {
                let (mask, set, clear) =
                    (self.reals.register(args[0]), file.register(args[1]), file.register(args[2]));
                file.fill(result, |group| {
                    let (mask, set, clear) = (mask.get(group), set.get(group), clear.get(group));
                    from_fn(|lane| if mask[lane].is_set() { set[lane] } else { clear[lane] })
                });
            }
            _ => file.arithmetic(result, op, args),
        }
    }

    /// The first group's position in a panel, and the distance to the next group's.
    #[inline(always)]
    fn locate(&self, address: &Address, index: usize, column: usize) -> (usize, usize) {
        match address.memory {
            Region::Params => (index, 0),
            Region::Columns => (index + column * address.slots, 0),
            Region::Input | Region::Output => {
                (index + column * address.slots, self.frame.columns * address.slots)
            }
            Region::Rows | Region::State | Region::Scratch => (index, address.slots),
        }
    }

    #[inline(always)]
    fn memory(&self, address: &Address) -> &[T] {
        let frame = &self.frame;
        match address.memory {
            Region::Params => frame.params,
            Region::Columns => frame.column_panel,
            Region::Rows => frame.rows,
            Region::Input => frame.input,
            Region::Output => frame.output,
            Region::State => frame.state,
            Region::Scratch => frame.scratch,
        }
    }

    fn gather(
        &self,
        result: Slot,
        address: &Address,
        (first, stride): (usize, usize),
        step: isize,
        at: Slot,
    ) {
        let (memory, at) = (self.memory(address), self.reals.register(at));
        let word = |group: usize, lane: usize, at: T, word: usize| {
            let slot = first.wrapping_add_signed(at.to_double() as isize * step) + word;
            memory[if stride == 0 { slot } else { (slot + group * stride) * LANES + lane }]
        };
        if result.double {
            self.doubles.fill(result, |group| {
                let at = at.get(group);
                from_fn(|lane| T::from_words([0, 1].map(|k| word(group, lane, at[lane], k))))
            });
        } else {
            self.reals.fill(result, |group| {
                let at = at.get(group);
                from_fn(|lane| word(group, lane, at[lane], 0))
            });
        }
    }

    fn scatter(&mut self, address: &Address, first: usize, at: Slot, value: Slot) {
        let groups = self.frame.state.as_chunks_mut::<LANES>().0;
        for group in 0..self.reals.groups {
            let [at, values] = [at, value].map(|slot| self.reals.register(slot).get(group));
            for lane in 0..LANES {
                groups[first + group * address.slots + at[lane].to_double() as usize][lane] = values[lane];
            }
        }
    }

    #[inline(always)]
    fn load(&self, result: Slot, address: &Address, index: usize, column: usize) {
        let ((first, stride), memory) = (self.locate(address, index, column), self.memory(address));
        let groups = memory.as_chunks::<LANES>().0;
        match (stride, result.double) {
            (0, false) => self.reals.fill(result, |_| [memory[first]; LANES]),
            (0, true) => {
                self.doubles.fill(result, |_| [T::from_words([memory[first], memory[first + 1]]); LANES])
            }
            (_, false) => self.reals.fill(result, |group| groups[first + group * stride]),
            (_, true) => self.doubles.fill(result, |group| {
                let (low, high) = (groups[first + group * stride], groups[first + group * stride + 1]);
                from_fn(|lane| T::from_words([low[lane], high[lane]]))
            }),
        }
    }

    #[inline(always)]
    fn store(&mut self, address: &Address, index: usize, column: usize, value: Slot) {
        let (first, stride) = self.locate(address, index, column);
        let memory = match address.memory {
            Region::Output => &mut *self.frame.output,
            Region::State => &mut *self.frame.state,
            Region::Scratch => &mut *self.frame.scratch,
            memory => unreachable!("{memory:?} is read-only"),
        };
        let groups = memory.as_chunks_mut::<LANES>().0;
        for group in 0..self.reals.groups {
            let at = first + group * stride;
            if value.double {
                let words = self.doubles.register(value).get(group).map(T::to_words);
                groups[at] = words.map(|words| words[0]);
                groups[at + 1] = words.map(|words| words[1]);
            } else {
                groups[at] = self.reals.register(value).get(group);
            }
        }
    }

    #[inline(always)]
    fn product<const FUSED: bool>(&self, product: &Product, counters: &[usize], column: usize) {
        let locate = |walk: &Walk| self.locate(&walk.start, value_of(&walk.start.index, counters), column);
        let (rows, (first_row, stride)) = (self.frame.rows.as_chunks::<LANES>().0, locate(&product.rows));
        let registers = product.sums.map(|sum| self.reals.register(sum));
        for group in 0..self.reals.groups {
            let mut sums = registers.map(|register| register.get(group));
            let (mut row, mut columns) =
                (first_row + group * stride, product.columns.each_ref().map(|walk| locate(walk).0));
            for _ in 0..product.extent {
                let lanes = rows[row];
                for k in 0..COLUMNS {
                    let factor = self.frame.column_panel[columns[k]];
                    for lane in 0..LANES {
                        sums[k][lane] = mul_add::<T, FUSED>(lanes[lane], factor, sums[k][lane]);
                    }
                    columns[k] = columns[k].wrapping_add_signed(product.columns[k].step);
                }
                row = row.wrapping_add_signed(product.rows.step);
            }
            registers.iter().zip(sums).for_each(|(register, sum)| register.set(group, sum));
        }
    }

    #[inline(always)]
    fn offer(
        &mut self,
        heap: &Address,
        first: usize,
        len: usize,
        sorted: bool,
        [mask, value, low, high]: [Slot; 4],
    ) {
        let entry = 1 + Ty::Double.slots(T::PRECISION);
        for group in 0..self.reals.groups {
            let mask = self.reals.register(mask).get(group);
            if !any_set(mask) {
                continue;
            }
            let [values, low, high] = [value, low, high].map(|slot| self.reals.register(slot).get(group));
            let slots = &mut self.frame.state.as_chunks_mut().0[group * heap.slots + first..][..len * entry];
            for lane in (0..LANES).filter(|&lane| mask[lane].is_set()) {
                heap::offer(slots, lane, sorted, (values[lane], T::from_words([low[lane], high[lane]])));
            }
        }
    }
}

#[inline(always)]
fn any_set<T: Lane>(mask: Group<T>) -> bool {
    mask.iter().fold(false, |any, lane| any | lane.is_set())
}

#[inline(always)]
fn value_of(index: &Index, counters: &[usize]) -> usize {
    let terms = index.terms.iter().map(|&(counter, step)| counters[counter.0 as usize] as isize * step);
    (index.offset + terms.sum::<isize>()) as usize
}
