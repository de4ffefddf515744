//! The ways into the engines, instantiated here for each precision.
//!
//! Generic code is compiled by the crate that calls it. Through this trait the engines are compiled once, with this
//! crate's optimisation level, and a program that uses them builds in seconds.

use super::binding::Binding;
use super::{Args, Destination, Engine, Output, Plan, Reduction, Search};
use crate::base::Result;
use crate::exec::{Budget, PairList};

pub trait Instantiated: Sized + 'static {
    fn bind<'a>(reduction: &Reduction, args: &'a Args<'_, Self>) -> Result<Binding<'a, Self>>;
    fn plan(
        engine: &Engine,
        reduction: &Reduction,
        binding: &Binding<'_, Self>,
        budget: Budget,
    ) -> Result<Plan<Self>>;
    fn forecast(plan: &mut Plan<Self>, binding: &Binding<'_, Self>) -> Result<f64>;
    fn execute(
        plan: &mut Plan<Self>,
        binding: &Binding<'_, Self>,
        destinations: &[Destination<'_, Self>],
    ) -> Result<()>;
    fn list(
        plan: &mut Plan<Self>,
        binding: &Binding<'_, Self>,
        found: Output<Self>,
    ) -> Result<Vec<Output<Self>>>;
    fn candidates(search: &Search<Self>, binding: &Binding<'_, Self>) -> Result<Option<PairList>>;
}

macro_rules! instantiate {
    ($($t:ident),*) => {$(
        impl Instantiated for $t {
            #[inline(never)]
            fn bind<'a>(reduction: &Reduction, args: &'a Args<'_, $t>) -> Result<Binding<'a, $t>> {
                Binding::new(reduction, args)
            }

            #[inline(never)]
            fn plan(
                engine: &Engine,
                reduction: &Reduction,
                binding: &Binding<'_, $t>,
                budget: Budget,
            ) -> Result<Plan<$t>> {
                Plan::new(engine, reduction, binding, budget)
            }

            #[inline(never)]
            fn forecast(plan: &mut Plan<$t>, binding: &Binding<'_, $t>) -> Result<f64> {
                plan.share_for(binding)
            }

            #[inline(never)]
            fn execute(plan: &mut Plan<$t>, binding: &Binding<'_, $t>, to: &[Destination<'_, $t>]) -> Result<()> {
                plan.execute(binding, to)
            }

            #[inline(never)]
            fn list(plan: &mut Plan<$t>, binding: &Binding<'_, $t>, found: Output<$t>) -> Result<Vec<Output<$t>>> {
                plan.list(binding, found)
            }

            #[inline(never)]
            fn candidates(search: &Search<$t>, binding: &Binding<'_, $t>) -> Result<Option<PairList>> {
                search.candidates(binding)
            }
        }
    )*};
}

instantiate!(f32, f64);
