//! Tangents and cotangents, kept as unmultiplied factors.
//!
//! The chain rule is free to order its products. Keeping factors apart by what they vary with lets the ones that
//! belong to a point be hoisted, or taken out of a sum, and lets scalars meet before any vector is scaled.

use super::matrices::sum_over;
use super::{Domain, Graph, Term, Varies};

const LEVELS: [Varies; 4] = [Varies::ONCE, Varies::I, Varies::J, Varies::PAIR];

/// A product. Where it is a scalar and its node is not, it stands for a broadcast.
#[derive(Clone, Copy)]
pub struct Flow<'g> {
    graph: &'g Graph,
    /// A factor whose zeros mean "not taken", and so absorb infinities and NaN in all the others.
    guard: Option<Term<'g>>,
    /// If the only zeros that guard are those around one slice, its start and its end.
    slice: Option<[u32; 2]>,
    /// The scalar factors, then the vector ones, each by level.
    factors: [[Option<Term<'g>>; 4]; 2],
}

fn product<'g>(factors: impl IntoIterator<Item = Option<Term<'g>>>) -> Option<Term<'g>> {
    factors.into_iter().flatten().reduce(|a, b| a * b)
}

impl<'g> Flow<'g> {
    fn one(graph: &'g Graph) -> Self {
        Self { graph, guard: None, slice: None, factors: Default::default() }
    }

    pub fn new(value: Term<'g>, guarded: bool) -> Self {
        Self::one(value.graph).times(value, guarded)
    }

    /// A vector that is 0 outside these components, and needs no guard within them.
    pub fn of_slice(value: Term<'g>, start: usize, end: usize) -> Self {
        Self { slice: Some([start as u32, end as u32]), ..Self::new(value, true) }
    }

    pub fn is_guarded(&self) -> bool {
        self.guard.is_some()
    }

    pub fn times(mut self, factor: Term<'g>, guarded: bool) -> Self {
        let factor = factor.unrepeated().real();
        self.slice = None;
        if guarded {
            let both = super::Binary::Mul(super::Guards([true; 2]));
            self.guard = Some(self.guard.map_or(factor, |guard| guard.binary(both, factor)));
        } else {
            let level = LEVELS.iter().position(|&level| level == factor.varies() | Varies::ONCE).unwrap_or(0);
            let slot = &mut self.factors[usize::from(factor.dim() > 1)][level];
            *slot = product([*slot, Some(factor)]);
        }
        self
    }

    /// Multiplies it out.
    pub fn value(&self) -> Term<'g> {
        let [scalar, vector] = self.factors.map(product);
        match self.guard {
            Some(guard) if guard.dim() == 1 => {
                [scalar, vector].into_iter().flatten().fold(guard, Term::guarding)
            }
            Some(guard) => product([scalar, vector]).map_or(guard, |rest| guard.guarding(rest)),
            None => product([scalar, vector]).unwrap_or_else(|| self.graph.constant(1.0)),
        }
    }

    /// Moves the factors that `take` picks out into a flow of their own.
    fn split(&mut self, take: impl Fn(usize, usize, Term<'g>) -> bool) -> Self {
        let mut taken = Self::one(self.graph);
        for (kind, factors) in self.factors.iter_mut().enumerate() {
            for (level, factor) in factors.iter_mut().enumerate() {
                taken.factors[kind][level] = factor.take_if(|factor| take(kind, level, *factor));
            }
        }
        taken
    }

    pub fn plus(mut self, mut other: Self) -> Self {
        if let (Some(a), Some(b)) = (self.slice, other.slice)
            && a[0].max(b[0]) <= a[1].min(b[1])
        {
            // Slices that together leave nothing out, as those of a softmax do, need no guard.
            let (sum, start, end) =
                (self.value() + other.value(), a[0].min(b[0]) as usize, a[1].max(b[1]) as usize);
            return if end - start == sum.dim().max(2) {
                Self::new(sum, false)
            } else {
                Self::of_slice(sum, start, end)
            };
        }
        // A guard protects its zeros from every factor, so a sum with one unguarded term can share none.
        let alike = self.is_guarded() == other.is_guarded();
        let mut common =
            self.split(|kind, level, factor| alike && other.factors[kind][level] == Some(factor));
        other.split(|kind, level, _| common.factors[kind][level].is_some());
        if self.guard == other.guard {
            (common.guard, other.guard) = (self.guard.take(), None);
        }
        common.times(self.value() + other.value(), self.is_guarded() || other.is_guarded())
    }

    /// The sum of its `dim` components.
    pub fn summed(mut self, dim: usize) -> Self {
        let mut scalars = self.split(|kind, _, _| kind == 0);
        scalars.guard = self.guard.take_if(|guard| guard.dim() == 1);
        scalars.times(self.value().repeat(dim).sum(), self.is_guarded())
    }

    /// The sum over a domain. An empty sum is a guard, so that a point with no pairs has no gradient.
    pub fn reduced(mut self, domain: Domain) -> Self {
        let outside = self.split(|_, level, _| !LEVELS[level].with(domain.over()));
        outside.times(sum_over(self.value(), domain), true)
    }
}
