//! Running state, and the ways of adding terms to it.

use std::str::FromStr;

use super::values::{Value, sweep};
use crate::base::{Dtype, Error, Ty, bad_input};
use crate::compiler::ir::{Builder, Index, Instr, Place, Reg, Space};

/// How terms are added up. It changes the rounding of `Sum` and of the exponential reductions, and nothing else.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SumScheme {
    /// Plain sums of 64 terms on a CPU and 256 on a GPU, which are then added with compensation. It is as fast as a
    /// plain sum, and its error does not grow with the number of terms.
    #[default]
    Block,
    /// Every term is added with compensation.
    Kahan,
    /// An `f64` accumulator. In double precision this is `Block`.
    F64,
}

/// Reads `block`, `kahan` or `f64`, or KeOps's name for one of them.
impl FromStr for SumScheme {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        match name.to_lowercase().as_str() {
            "block" | "block_sum" | "direct_sum" | "auto" => Ok(Self::Block),
            "kahan" | "kahan_scheme" => Ok(Self::Kahan),
            "f64" | "float64" | "dtype_acc" => Ok(Self::F64),
            _ => Err(bad_input!("unknown sum scheme `{name}`").advise("use `block`, `kahan` or `f64`")),
        }
    }
}

/// A vector in a lane's state. While the pair function holds it, it is in registers.
#[derive(Clone, Debug)]
pub struct Cells {
    space: Space,
    offset: usize,
    stride: usize,
    dim: usize,
    ty: Ty,
    held: Option<Vec<Reg>>,
}

impl Cells {
    /// Takes the next slots of the state.
    pub fn new(dim: usize, ty: Ty, dtype: Dtype, state: &mut usize) -> Self {
        let cells = Self::strided(*state, ty.slots(dtype), dim, ty);
        *state += dim * cells.stride;
        cells
    }

    pub fn strided(offset: usize, stride: usize, dim: usize, ty: Ty) -> Self {
        Self { space: Space::State, offset, stride, dim, ty, held: None }
    }

    pub fn slot(&self, index: &Index) -> Index {
        index * self.stride as isize + self.offset
    }

    pub fn load(&self, b: &Builder, space: Space, index: &Index) -> Reg {
        b.load(Place::new(space, self.slot(index)), self.ty)
    }

    /// The result may be a variable: read all that is needed before setting anything.
    pub fn get(&self, b: &Builder, index: &Index) -> Reg {
        self.held.as_ref().map_or_else(|| self.load(b, self.space, index), |held| held[index.offset as usize])
    }

    pub fn set(&self, b: &Builder, index: &Index, value: Reg) {
        match &self.held {
            Some(held) => b.assign(held[index.offset as usize], value),
            None => b.store(Place::new(self.space, self.slot(index)), value),
        }
    }

    /// Adds to the component that each lane names. With `errors`, it is Kahan's step.
    pub fn add_at(&self, b: &Builder, errors: Option<&Self>, at: Reg, term: Reg) {
        let first = |cells: &Self| Place::new(Space::State, cells.offset);
        let get = |cells| b.gather(first(cells), 1, at, Ty::Real);
        let (total, term) = (get(self), errors.map_or(term, |errors| b.add(term, get(errors))));
        let sum = b.add(total, term);
        b.push(Instr::Scatter(first(self), at, sum));
        errors.into_iter().for_each(|errors| {
            b.push(Instr::Scatter(first(errors), at, if_finite(b, b.sub(term, b.sub(sum, total)))))
        });
    }

    /// Adds the other state's sum, as [`Self::add_at`] has left it.
    pub fn merge(&self, b: &Builder, errors: Option<&Self>, index: &Index) {
        let (total, error) = (self.clone(), errors.cloned());
        Sums {
            dim: self.dim,
            unrolled: false,
            scheme: SumScheme::Kahan,
            total,
            error,
            partial: None,
            parked: None,
        }
        .merge(b, index, b.real(1.0))
    }

    /// Brings a held component up to date with the state.
    pub fn reload(&self, b: &Builder, index: &Index) {
        if self.held.is_some() {
            self.set(b, index, self.load(b, Space::State, index));
        }
    }

    pub fn as_value(&self) -> Value {
        Value::Memory { first: Place::new(Space::State, self.offset), stride: self.stride as isize }
    }

    pub fn fill(&self, b: &Builder, value: f64) {
        sweep(b, self.dim, self.dim == 1, |index| self.set(b, index, b.constant(value, self.ty)));
    }

    pub fn hold(&self, b: &Builder, hold: bool) -> Self {
        Self {
            held: hold.then(|| (0..self.dim).map(|k| b.variable(self.get(b, &k.into()))).collect()),
            ..*self
        }
    }

    pub fn release(&self, b: &Builder) {
        for (k, &variable) in self.held.iter().flatten().enumerate() {
            b.store(Place::new(Space::State, self.slot(&k.into())), variable);
        }
    }
}

/// Next to an infinity the error of a sum is NaN, which must not reach the total.
fn if_finite(b: &Builder, error: Reg) -> Reg {
    b.select(b.less(b.abs(error), b.real(f64::INFINITY)), error, b.real(0.0))
}

/// A vector of running sums.
#[derive(Clone, Debug)]
pub struct Sums {
    pub dim: usize,
    /// Whether sweeps over the components are unrolled, so that they can be held in registers.
    pub unrolled: bool,
    scheme: SumScheme,
    total: Cells,
    /// What rounding has left out of the total.
    error: Option<Cells>,
    /// The plain sum of the current tile. A short one exists only while it is held.
    partial: Option<Cells>,
    /// Where a wide plain sum that is held goes at the end of a tile, so that a loop can add it to the total.
    parked: Option<Cells>,
}

impl Sums {
    pub fn new(dim: usize, unrolled: bool, scheme: SumScheme, dtype: Dtype, state: &mut usize) -> Self {
        let scheme = if scheme == SumScheme::F64 && dtype == Dtype::F64 { SumScheme::Block } else { scheme };
        let total =
            Cells::new(dim, if scheme == SumScheme::F64 { Ty::Double } else { Ty::Real }, dtype, state);
        let error = (scheme != SumScheme::F64).then(|| Cells::new(dim, Ty::Real, dtype, state));
        let partial =
            (scheme == SumScheme::Block && !unrolled).then(|| Cells::new(dim, Ty::Real, dtype, state));
        Self { dim, unrolled, scheme, total, error, partial, parked: None }
    }

    /// Whether a plain sum is in memory, which [`Self::in_registers`] would change.
    pub fn is_stored(&self) -> bool {
        self.partial.as_ref().is_some_and(|partial| partial.held.is_none())
    }

    /// The variables that have the plain sums of the current tile.
    pub fn held_partials(&self) -> Option<&[Reg]> {
        self.partial.as_ref()?.held.as_deref()
    }

    pub fn in_registers(&self) -> Self {
        Self { unrolled: true, partial: None, parked: self.partial.clone(), ..self.clone() }
    }

    /// Some components of sums that have no plain sums in the state, as a space sees them.
    pub fn part(&self, space: Space, first: usize, dim: usize) -> Self {
        let part = |cells: &Cells| Cells {
            space,
            offset: cells.offset + first * cells.stride,
            dim,
            ..cells.clone()
        };
        Self { dim, total: part(&self.total), error: self.error.as_ref().map(part), ..self.clone() }
    }

    fn cells(&self) -> impl Iterator<Item = &Cells> {
        [&self.total].into_iter().chain(&self.error).chain(&self.partial)
    }

    pub fn is_blocked(&self) -> bool {
        self.scheme == SumScheme::Block
    }

    pub fn start(&self, b: &Builder) {
        self.cells().chain(&self.parked).for_each(|cells| cells.fill(b, 0.0));
    }

    pub fn hold(&self, b: &Builder) -> Self {
        let mut held = self.clone();
        if self.scheme != SumScheme::Block {
            held.total = self.total.hold(b, self.unrolled);
            held.error = self.error.as_ref().map(|error| error.hold(b, self.unrolled));
        } else if self.unrolled {
            held.partial = Some(Cells {
                held: Some((0..self.dim).map(|_| b.variable(b.real(0.0))).collect()),
                ..self.total
            });
        }
        held
    }

    pub fn release(&self, b: &Builder) {
        [&self.total].into_iter().chain(&self.error).for_each(|cells| cells.release(b));
    }

    pub fn add(&self, b: &Builder, index: &Index, terms: impl IntoIterator<Item = Reg>) {
        let terms = terms.into_iter();
        match (&self.partial, self.scheme) {
            (Some(partial), _) => {
                partial.set(b, index, terms.fold(partial.get(b, index), |sum, term| b.accumulate(sum, term)))
            }
            (None, SumScheme::F64) => {
                self.total.set(
                    b,
                    index,
                    terms.fold(self.total.get(b, index), |sum, term| b.add(sum, b.widen(term))),
                );
            }
            (None, _) => terms.for_each(|term| self.add_exactly(b, index, term, b.real(0.0))),
        }
    }

    pub fn end_tile(&self, b: &Builder) {
        let Some(partial) = &self.partial else { return };
        sweep(b, self.dim, self.unrolled, |index| {
            match &self.parked {
                Some(parked) => parked.set(b, index, partial.get(b, index)),
                None => self.add_exactly(b, index, partial.get(b, index), b.real(0.0)),
            }
            partial.set(b, index, b.real(0.0));
        });
        if let Some(parked) = &self.parked {
            b.repeat(self.dim, |index| self.add_exactly(b, &index, parked.get(b, &index), b.real(0.0)));
        }
    }

    /// What rounding has left out so far. A tile's plain sum that starts from it can end with [`Self::add_carried`].
    pub fn carry(&self, b: &Builder, index: &Index) -> Reg {
        self.error.as_ref().map_or(b.real(0.0), |error| error.get(b, index))
    }

    /// Kahan's step. It has half the operations of the two-sum, and loses at most one more rounding of the tile's sum.
    pub fn add_carried(&self, b: &Builder, index: &Index, partial: Reg) {
        let total = self.total.get(b, index);
        let sum = b.add(total, partial);
        self.error
            .iter()
            .for_each(|error| error.set(b, index, if_finite(b, b.sub(partial, b.sub(sum, total)))));
        self.total.set(b, index, sum);
    }

    /// Adds `high + low` by Knuth's two-sum, and leaves the total as the rounded sum of all so far.
    pub fn add_exactly(&self, b: &Builder, index: &Index, high: Reg, low: Reg) {
        let total = self.total.get(b, index);
        let sum = b.add(total, high);
        let Some(error) = &self.error else { return self.total.set(b, index, sum) };
        let taken = b.sub(sum, total);
        let lost = b.add(b.sub(total, b.sub(sum, taken)), b.sub(high, taken));
        let lost = b.add(lost, b.add(error.get(b, index), low));
        let lost = if_finite(b, lost);
        let rounded = b.add(sum, lost);
        error.set(b, index, b.sub(lost, b.sub(rounded, sum)));
        self.total.set(b, index, rounded);
    }

    fn times(cells: &Cells, b: &Builder, value: Reg, factor: Reg) -> Reg {
        b.mul(value, if cells.ty == Ty::Double { b.widen(factor) } else { factor })
    }

    pub fn rescale(&self, b: &Builder, index: &Index, factor: Reg) {
        self.cells()
            .for_each(|cells| cells.set(b, index, Self::times(cells, b, cells.get(b, index), factor)));
    }

    pub fn rescale_all(&self, b: &Builder, factor: Reg) {
        if let (Some(partial), Some(_)) = (&self.partial, &self.parked) {
            sweep(b, self.dim, true, |index| partial.set(b, index, b.mul(partial.get(b, index), factor)));
            let stored = Self { partial: None, ..self.clone() };
            return b.repeat(self.dim, |index| stored.rescale(b, &index, factor));
        }
        sweep(b, self.dim, self.unrolled, |index| self.rescale(b, index, factor));
    }

    /// Adds the other state's sum, times a factor.
    pub fn merge(&self, b: &Builder, index: &Index, factor: Reg) {
        let other = |cells: &Cells| Self::times(cells, b, cells.load(b, Space::Other, index), factor);
        self.add_exactly(b, index, other(&self.total), self.error.as_ref().map_or(b.real(0.0), other));
    }

    /// The sums, in working precision.
    pub fn totals(&self, b: &Builder) -> Value {
        if self.scheme != SumScheme::F64 {
            return self.total.as_value();
        }
        let totals = Value::scratch(b, self.dim, Ty::Real);
        sweep(b, self.dim, self.dim == 1, |index| {
            b.store(totals.place(index), b.narrow(self.total.get(b, index)))
        });
        totals
    }
}
