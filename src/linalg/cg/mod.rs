//! Preconditioned conjugate gradients, for many right-hand sides at once.

mod resident;

use self::resident::SCALARS;
use super::dense::{Dense, is_finite};
use super::{LinearOperator, Outcome, Preconditioner, Stop, Vectors};
use crate::base::{Error, ErrorKind, Result};
use crate::exec::{Allocator, Buffer, Communicator, Memory};

/// A column whose residual ends this many times above its least has gone astray, and goes back to there.
const ASTRAY: f64 = 100.0;

/// What is solved, and by whom.
pub struct System<'a, T> {
    /// It is symmetric, and for conjugate gradients positive definite.
    pub operator: &'a mut dyn LinearOperator<T>,
    pub preconditioner: Option<&'a mut dyn Preconditioner<T>>,
    pub ranks: &'a Communicator,
    /// Gets the iterations so far, and the residual.
    pub report: &'a dyn Fn(usize, f64) -> Result<()>,
}

/// The Lanczos matrix of one right-hand side. Its eigenvalues tend to those of the preconditioned operator.
#[derive(Clone, Debug, Default)]
pub struct Tridiagonal {
    pub diagonal: Vec<f64>,
    pub off_diagonal: Vec<f64>,
    last_step: f64,
}

impl Tridiagonal {
    /// Adds the row of an iteration, from its α and β.
    fn push(&mut self, step: f64, momentum: f64) {
        let last = (!self.diagonal.is_empty()).then_some(self.last_step);
        self.off_diagonal.extend(last.map(|last| momentum.sqrt() / last));
        self.diagonal.push(step.recip() + last.map_or(0.0, |last| momentum / last));
        self.last_step = step;
    }

    /// The first entry of the matrix's logarithm: the integral of 1/(1 + t) less the resolvent's first entry.
    pub fn first_of_logarithm(&self) -> f64 {
        // The trapezoid rule in log t is exact to rounding at this step.
        const STEP: f64 = 0.5;
        let Some((last, others)) = self.diagonal.split_last() else { return 0.0 };
        let term = |t: f64| {
            let rows = others.iter().zip(&self.off_diagonal).rev();
            let pivot = rows.fold(last + t, |pivot, (entry, beside)| entry + t - beside * beside / pivot);
            t * ((1.0 + t).recip() - pivot.recip())
        };
        (-100..=100).map(|k| STEP * term((STEP * f64::from(k)).exp())).sum()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Rule {
    pub max_iterations: usize,
    pub tolerance: f64,
}

/// What is known of one right-hand side. Each has its own steps, and stops on its own.
#[derive(Clone, Copy, Default)]
struct Column {
    /// A power of two near its size, by which it is divided so that no square overflows or underflows.
    scale: f64,
    norm: f64,
    /// The residual times the preconditioned residual.
    energy: f64,
    /// β and α of the latest iteration.
    momentum: f64,
    step: f64,
    residual: f64,
    /// The residual when it was last computed afresh.
    checked: f64,
    /// The least that it has been.
    least: f64,
    stop: Option<Stop>,
}

/// The vectors of a solve. An iteration allocates nothing.
pub struct CgState<T> {
    /// The caller fills this. Between solves, it and the solution are on the host.
    pub right: Buffer<T>,
    pub solution: Buffer<T>,
    pub(super) vectors: Vectors,
    /// If the other vectors are on a GPU, what takes the place of those two during a solve.
    mirrors: Option<[Buffer<T>; 2]>,
    /// Each column of the solution, when its residual was least.
    best: Buffer<T>,
    residual: Buffer<T>,
    direction: Buffer<T>,
    product: Buffer<T>,
    columns: Vec<Column>,
    dots: Vec<f64>,
    /// If the vectors are on a GPU, the columns' scalars there, and on the host.
    scalars: Option<[Buffer<f64>; 2]>,
    /// If the caller puts some here, for the last columns, a solve fills them up to its first restart, which ends their recurrence.
    pub lanczos: Vec<Tridiagonal>,
}

pub fn overflow() -> Error {
    Error::new(ErrorKind::Failed, "a product with the kernel is not finite")
        .advise("check the kernel's parameters, scale the data, or use f64")
}

impl<T: Dense> CgState<T> {
    pub fn memory(vectors: &Vectors, rows: usize, columns: usize) -> Memory {
        let own = vectors.memory::<T>(&[6, rows, columns]) + Memory::of::<(Column, f64)>(&[columns]);
        let scalars = vectors.memory::<f64>(&[SCALARS, columns]) + Memory::of::<f64>(&[SCALARS, columns]);
        if vectors.0.is_some() { own + scalars + Memory::of::<T>(&[2, rows, columns]) } else { own }
    }

    /// The operator and the preconditioner must take vectors where these are.
    pub fn new(allocator: &Allocator, vectors: &Vectors, rows: usize, columns: usize) -> Result<Self> {
        let new = || vectors.alloc(allocator, &[rows, columns]);
        let on_host = || Vectors::default().alloc(allocator, &[rows, columns]);
        let scalars = |place: &Vectors| place.alloc(allocator, &[SCALARS, columns]);
        Ok(Self {
            right: on_host()?,
            solution: on_host()?,
            vectors: vectors.clone(),
            mirrors: if vectors.0.is_some() { Some([new()?, new()?]) } else { None },
            best: new()?,
            residual: new()?,
            direction: new()?,
            product: new()?,
            columns: vec![Column::default(); columns],
            dots: vec![0.0; columns],
            scalars: if vectors.0.is_some() {
                Some([scalars(vectors)?, scalars(&Vectors::default())?])
            } else {
                None
            },
            lanczos: Vec::new(),
        })
    }

    /// Solves from zero.
    pub fn solve(&mut self, system: &mut System<'_, T>, rule: Rule) -> Result<Outcome> {
        self.in_place(false, |state| {
            state.start(rule, system.ranks)?;
            state.iterate(system, rule)
        })
    }

    /// Goes on from the solution that is there, in the columns where that is better than zero.
    pub fn resume(&mut self, system: &mut System<'_, T>, rule: Rule) -> Result<Outcome> {
        self.in_place(true, |state| {
            state.start(rule, system.ranks)?;
            state.measure(system)?;
            if state.go_back(|column| column.residual > 1.0)? {
                state.measure(system)?;
            }
            state.judge(rule)?;
            state.columns.iter_mut().for_each(|column| column.checked = f64::INFINITY);
            state.iterate(system, rule)
        })
    }

    /// Solves with the right sides and the solutions where the other vectors are. Unless it `resumes`, those start as zeros.
    pub(super) fn in_place(
        &mut self,
        resumes: bool,
        solve: impl FnOnce(&mut Self) -> Result<Outcome>,
    ) -> Result<Outcome> {
        if let Some([right, solution]) = &self.mirrors {
            right.device().upload(0, &self.right)?;
            solution.device().upload(0, if resumes { &self.solution[..] } else { &[] })?;
        }
        self.swap_mirrors();
        let started = if resumes { Ok(()) } else { self.vectors.zero(&mut self.solution) };
        let outcome = started.and_then(|()| solve(self));
        self.swap_mirrors();
        let outcome = outcome?;
        if let Some([_, solution]) = &self.mirrors {
            solution.device().download(0, &mut self.solution)?;
        }
        if is_finite(&self.solution) { Ok(outcome) } else { Err(overflow()) }
    }

    fn swap_mirrors(&mut self) {
        if let Some([right, solution]) = &mut self.mirrors {
            std::mem::swap(right, &mut self.right);
            std::mem::swap(solution, &mut self.solution);
        }
    }

    /// The right sides, the solutions, and vectors that are free between solves.
    pub(super) fn parts(&mut self) -> (&Buffer<T>, &mut Buffer<T>, [&mut Buffer<T>; 4]) {
        let Self { right, solution, best, residual, direction, product, .. } = self;
        (right, solution, [best, residual, direction, product])
    }

    fn iterate(&mut self, system: &mut System<'_, T>, rule: Rule) -> Result<Outcome> {
        let mut iterations = 0;
        while self.is_active() && iterations < rule.max_iterations {
            iterations = match self.vectors.0.clone() {
                Some(blas) => self.run_resident(&blas, system, rule, iterations)?,
                None => self.run(system, rule, iterations)?,
            };
            self.go_back(|column| {
                column.stop == Some(Stop::Singular) || column.residual > ASTRAY * column.least
            })?;
            // The recurrence drifts from the truth, even to an answer that is worse than zero.
            self.measure(system)?;
            if self.go_back(|column| column.residual > 1.0 && column.least < 1.0)? {
                self.measure(system)?;
            }
            self.judge(rule)?;
        }
        (system.report)(iterations, self.worst())?;
        for values in [&mut self.solution, &mut self.right] {
            self.vectors.scale(values, &self.columns, |column| column.scale)?;
        }
        let stops = self.columns.iter().map(|column| column.stop.unwrap_or(Stop::IterationLimit));
        let stop = stops.max_by_key(|&stop| stop as u8).unwrap_or(Stop::Converged);
        Ok(Outcome { iterations, residual: self.worst(), stop })
    }

    /// Iterates from a restart after this many iterations, until no column is active. Returns the iterations so far.
    fn run(&mut self, system: &mut System<'_, T>, rule: Rule, restart: usize) -> Result<usize> {
        let mut iterations = restart;
        while self.is_active() && iterations < rule.max_iterations {
            (system.report)(iterations, self.worst())?;
            self.step(system, rule, iterations == restart)?;
            if restart == 0 {
                self.extend_lanczos();
            }
            iterations += 1;
        }
        Ok(iterations)
    }

    fn extend_lanczos(&mut self) {
        let pairs = self.lanczos.iter_mut().rev().zip(self.columns.iter().rev());
        pairs
            .filter(|(_, column)| column.step > 0.0)
            .for_each(|(matrix, column)| matrix.push(column.step, column.momentum));
    }

    fn is_active(&self) -> bool {
        self.columns.iter().any(|column| column.stop.is_none())
    }

    fn worst(&self) -> f64 {
        self.columns.iter().fold(0.0, |worst, column| column.residual.max(worst))
    }

    fn start(&mut self, rule: Rule, ranks: &Communicator) -> Result<()> {
        let vectors = &self.vectors;
        vectors.scales(&self.right, &mut self.dots)?;
        for (column, &scale) in self.columns.iter_mut().zip(&self.dots) {
            *column = Column { scale, ..Column::default() };
        }
        for values in [&mut self.solution, &mut self.right] {
            vectors.scale(values, &self.columns, |column| column.scale.recip())?;
        }
        vectors.zero(&mut self.best)?;
        vectors.zero(&mut self.direction)?;
        vectors.copy(&mut self.residual, &self.right)?;
        vectors.dots([&self.right; 2], &mut self.dots, ranks)?;
        for (column, &square) in self.columns.iter_mut().zip(&self.dots) {
            (column.norm, column.residual) = if square > 0.0 { (square.sqrt(), 1.0) } else { (1.0, 0.0) };
            (column.checked, column.least) = (f64::INFINITY, column.residual);
            column.stop = (column.residual <= rule.tolerance).then_some(Stop::Converged);
        }
        Ok(())
    }

    fn step(&mut self, system: &mut System<'_, T>, rule: Rule, is_first: bool) -> Result<()> {
        let ranks = system.ranks;
        let Self { vectors, solution, best, residual, direction, product, columns, dots: sums, .. } = self;
        match &mut system.preconditioner {
            Some(preconditioner) => preconditioner.solve(residual, product)?,
            None => vectors.copy(product, residual)?,
        }
        vectors.dots([residual, product], sums, ranks)?;
        for (column, &energy) in columns.iter_mut().zip(&*sums).filter(|(column, _)| column.stop.is_none()) {
            column.momentum = if is_first { 0.0 } else { energy / column.energy };
            column.energy = energy;
        }
        vectors.axpby((direction, product), columns, |column| match column.stop {
            None => [column.momentum, 1.0],
            Some(_) => [0.0; 2],
        })?;

        system.operator.apply(direction, product)?;
        vectors.dots([direction, product], sums, ranks)?;
        for (column, &curvature) in columns.iter_mut().zip(&*sums) {
            let step = column.energy / curvature;
            // Beyond this the answer would be rounding noise, and soon not finite.
            let is_sound = step > 0.0 && step * step < T::PRECISION.max_finite();
            column.stop = column.stop.or((!is_sound).then_some(Stop::Singular));
            column.step = if column.stop.is_none() { step } else { 0.0 };
        }
        vectors.axpby((solution, direction), columns, |column| [1.0, column.step])?;
        vectors.axpby((residual, product), columns, |column| [1.0, -column.step])?;

        vectors.dots([residual, residual], sums, ranks)?;
        for (column, &square) in columns.iter_mut().zip(&*sums).filter(|(column, _)| column.stop.is_none()) {
            column.residual = square.sqrt() / column.norm;
            column.least = column.least.min(column.residual);
            column.stop = match column.residual {
                residual if residual <= rule.tolerance.max(T::ROUNDING) => Some(Stop::Converged),
                // The residual of a positive definite system grows by at most the root of its condition number.
                residual if residual * T::ROUNDING.sqrt() > column.least => Some(Stop::Singular),
                _ => None,
            };
        }
        vectors.axpby((best, solution), columns, |column| replace_if(column.residual == column.least))
    }

    /// Puts the columns that are lost back to their best. Returns whether there were any.
    fn go_back(&mut self, is_lost: impl Fn(&Column) -> bool) -> Result<bool> {
        let choose = |column: &Column| replace_if(is_lost(column));
        self.vectors.axpby((&mut self.solution, &self.best), &self.columns, choose)?;
        Ok(self.columns.iter().any(is_lost))
    }

    /// Computes the residuals afresh.
    fn measure(&mut self, system: &mut System<'_, T>) -> Result<()> {
        let Self { vectors, right, solution, residual, product, columns, .. } = self;
        vectors.axpby((product, solution), columns, |column| [0.0, column.scale])?;
        if system.operator.residual(product, residual).transpose()?.is_some() {
            vectors.scale(residual, columns, |column| column.scale.recip())?;
        } else {
            system.operator.apply(solution, residual)?;
            vectors.axpby((residual, right), columns, |_| [-1.0, 1.0])?;
        }
        vectors.dots([residual, residual], &mut self.dots, system.ranks)?;
        for (column, &square) in self.columns.iter_mut().zip(&self.dots) {
            column.residual = square.sqrt() / column.norm;
        }
        Ok(())
    }

    /// A column that only seemed to converge starts again from here.
    fn judge(&mut self, rule: Rule) -> Result<()> {
        for column in &mut self.columns {
            column.stop = match column.stop {
                _ if column.residual <= rule.tolerance => Some(Stop::Converged),
                Some(Stop::Converged) if column.residual < column.checked / 2.0 => None,
                Some(Stop::Converged) => Some(Stop::Stalled),
                stop => stop,
            };
            (column.checked, column.least) = (column.residual, column.residual);
        }
        self.vectors.copy(&mut self.best, &self.solution)
    }
}

/// The coefficients of an axpby that replaces a column, or else leaves it.
pub(super) fn replace_if(replaces: bool) -> [f64; 2] {
    if replaces { [0.0, 1.0] } else { [1.0, 0.0] }
}

/// The dot product of each column, as rank 0 has it. Ranks on different CPUs round differently, and must still stop
/// together.
pub fn dots<T: Dense>(left: &[T], right: &[T], sums: &mut [f64], ranks: &Communicator) -> Result<()> {
    sums.fill(0.0);
    if ranks.rank() == 0 {
        for (left, right) in left.chunks_exact(sums.len()).zip(right.chunks_exact(sums.len())) {
            for ((sum, left), right) in sums.iter_mut().zip(left).zip(right) {
                *sum += left.to_double() * right.to_double();
            }
        }
    }
    ranks.sum(sums)?;
    if is_finite(sums) { Ok(()) } else { Err(overflow()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Diagonal([f64; 4]);

    impl LinearOperator<f64> for Diagonal {
        fn apply(&mut self, vectors: &Buffer<f64>, out: &mut Buffer<f64>) -> Result<()> {
            (0..4).for_each(|row| out[row] = self.0[row] * vectors[row]);
            Ok(())
        }
    }

    #[test]
    fn the_lanczos_matrix_has_the_operators_eigenvalues() {
        let (operator, ranks) = (&mut Diagonal([1.0, 2.0, 5.0, 9.0]), &Communicator::default());
        let mut state = CgState::new(&Allocator::default(), &Vectors::default(), 4, 1).unwrap();
        state.right.fill(3.0);
        state.lanczos.push(Tridiagonal::default());
        let system = &mut System { operator, preconditioner: None, ranks, report: &|_, _| Ok(()) };
        assert!(state.solve(system, Rule { max_iterations: 9, tolerance: 1e-12 }).unwrap().converged());
        let Tridiagonal { diagonal, off_diagonal, .. } = &state.lanczos[0];
        assert_eq!(diagonal.len(), 4);
        assert!((state.lanczos[0].first_of_logarithm() - 90f64.ln() / 4.0).abs() < 1e-12);
        for eigenvalue in operator.0 {
            let rows = diagonal[1..].iter().zip(off_diagonal);
            let pivot = rows.fold(diagonal[0] - eigenvalue, |pivot, (a, b)| a - eigenvalue - b * b / pivot);
            assert!(pivot.abs() < 1e-9, "{eigenvalue} leaves {pivot}");
        }
    }
}
