//! What to compute.

use std::fmt;
use std::sync::Arc;

use ndarray::ArrayD;

use super::binding::{Matched, Signature};
use super::instance::{Instance, Separated};
use super::recent::Recent;
use super::{Args, Engine, Float, Operand, Output};
use crate::base::{Axis, Error, Precision, Result, bad_input};
use crate::compiler::graph::{VarId, is_linear};
use crate::compiler::language::{
    Clause, Declarations, Derivation, Formula, Half, Meaning, Pairing, Recipe, Reduce, SAVED,
};
use crate::compiler::lower::{Numerics, SumScheme};
use crate::compiler::separable::Obstacle;
use crate::exec::{Pruning, Settings};

/// Formulas, and what is made of their terms. It is cheap to clone, and can be shared by threads.
///
/// Dimensions come from the arrays of each call. A reduction remembers what it has compiled, so keep it between
/// calls. The formula language is described in `docs/language.md`.
///
/// ```
/// use keopsc::ndarray::array;
/// use keopsc::{Args, Reduce, Reduction};
///
/// let (x, y) = (array![[0.0f32, 0.0]], array![[3.0, 4.0], [0.0, 1.0], [2.0, 0.0]]);
/// let nearest = Reduction::new(Reduce::ArgKMin(2), "SqDist(x,y)")?;
/// let outputs = nearest.run_all(&Args::new().i("x", &x).j("y", &y))?;
/// assert_eq!(outputs[0].clone().into_indices(), Some(array![[1, 2]].into_dyn()));
/// # Ok::<(), keopsc::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Reduction(Arc<Shared>, Settings);

/// All that decides what is compiled.
struct Shared {
    recipe: Recipe,
    numerics: Numerics,
    matches: Recent<Signature, Arc<Matched>, 32>,
    derivatives: Recent<Derivation, Reduction, 16>,
}

impl fmt::Debug for Reduction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Reduction").field(&self.recipe().summary()).finish()
    }
}

impl Reduction {
    fn of(recipe: Recipe, numerics: Numerics, settings: Settings) -> Self {
        let shared = Shared { recipe, numerics, matches: Recent::default(), derivatives: Recent::default() };
        Self(Arc::new(shared), settings)
    }

    fn parse(reduce: Reduce, formula: &str, weight: Option<&str>) -> Result<Self> {
        reduce.check(weight.is_some())?;
        let mut declarations = Declarations::default();
        let formula = Formula::parse(formula, &mut declarations)?;
        let weight = weight.map(|weight| Formula::parse(weight, &mut declarations)).transpose()?;
        let clauses = vec![Clause {
            reduce,
            over: Axis::J,
            is_over_both: false,
            excludes_self: false,
            formula,
            weight,
        }];
        Ok(Self::of(
            Recipe {
                clauses,
                declarations,
                derivations: Vec::new(),
                half: None,
                pairing: Pairing::All,
                is_check: false,
            },
            Numerics::default(),
            Settings::default(),
        ))
    }

    /// A reduction of the formula over j.
    pub fn new(reduce: Reduce, formula: &str) -> Result<Self> {
        Self::parse(reduce, formula, None)
    }

    /// The sum of the formula over j.
    pub fn sum(formula: &str) -> Result<Self> {
        Self::new(Reduce::Sum, formula)
    }

    /// An exponential reduction with a weight, which can use the formula's named intermediates.
    pub fn weighted(reduce: Reduce, formula: &str, weight: &str) -> Result<Self> {
        Self::parse(reduce, formula, Some(weight))
    }

    /// Sets the index that is reduced.
    pub fn over(self, axis: Axis) -> Self {
        self.with_clauses(|clause| (clause.over, clause.is_over_both) = (axis, false))
    }

    /// Reduces both indices, to one vector for each batch element. Sums, means, extremes and the exponential reductions can.
    ///
    /// ```
    /// # use keopsc::{Args, Reduce, Reduction};
    /// let mean = Reduction::new(Reduce::Mean, "Abs(x-y)")?.over_both()?.excluding_self();
    /// assert_eq!(mean.run(&Args::new().i("x", &[0.0, 1.0, 3.0]).j("y", &[0.0, 1.0, 3.0]))?[[0]], 2.0);
    /// # Ok::<(), keopsc::Error>(())
    /// ```
    pub fn over_both(self) -> Result<Self> {
        self.recipe().clauses.iter().try_for_each(|clause| clause.reduce.check_over_both())?;
        Ok(self.with_clauses(|clause| (clause.over, clause.is_over_both) = (Axis::J, true)))
    }

    /// Leaves out the pairs with i = j, as a search among the points themselves wants. Other points in the same place stay.
    pub fn excluding_self(self) -> Self {
        self.with_clauses(|clause| clause.excludes_self = true)
    }

    fn with_clauses(self, change: impl FnMut(&mut Clause)) -> Self {
        let mut recipe = self.recipe().clone();
        recipe.clauses.iter_mut().for_each(change);
        Self::of(recipe, self.0.numerics, self.1)
    }

    /// Whether it is [`Reduce::ArgWhere`], whose outputs have no shapes before a run.
    pub fn lists_pairs(&self) -> bool {
        self.recipe().is_where()
    }

    /// Sets how terms are added up.
    pub fn sum_scheme(self, scheme: SumScheme) -> Self {
        Self::of(self.recipe().clone(), Numerics { scheme, ..self.0.numerics }, self.1)
    }

    /// Sets the bits that wide products keep on tensor cores. Derivatives inherit it.
    pub fn precision(self, precision: Precision) -> Self {
        Self::of(self.recipe().clone(), Numerics { precision, ..self.0.numerics }, self.1)
    }

    /// Lets a run skip terms that add up to at most `tolerance`·Σ|F| in each sum, or that move a log-sum by at most
    /// `tolerance`. The default is 0. Derivatives inherit it, and changing it compiles nothing.
    ///
    /// ```
    /// # use keopsc::Reduction;
    /// let narrow = Reduction::sum("Exp(-SqDist(x,y)/l)*b")?.tolerance(1e-6)?;
    /// assert!(narrow.tolerance(-1.0).is_err());
    /// # Ok::<(), keopsc::Error>(())
    /// ```
    pub fn tolerance(self, tolerance: f64) -> Result<Self> {
        Ok(Self(self.0, self.1.with_tolerance(tolerance)?))
    }

    /// Lets a run interpolate far pairs and skip small ones, which takes linear time in up to four dimensions. Each sum is
    /// within `accuracy` of the exact one in relative L2, and each row within `accuracy`·Σ|F|. That is checked on a sample
    /// of rows, and not proven. The default, 0, is exact. Derivatives inherit it. See `docs/far-field.md`.
    ///
    /// ```
    /// # use keopsc::{Args, Reduction};
    /// let x: Vec<f64> = (0..100_000).map(f64::from).collect();
    /// let distances = Reduction::sum("Abs(x-y)")?.accuracy(1e-6)?.run(&Args::new().i("x", &x).j("y", &x))?;
    /// assert!((distances[[0, 0]] / 4_999_950_000.0 - 1.0).abs() < 1e-6);
    /// # Ok::<(), keopsc::Error>(())
    /// ```
    pub fn accuracy(self, accuracy: f64) -> Result<Self> {
        Ok(Self(self.0, self.1.with_accuracy(accuracy)?))
    }

    /// Sets whether pairs that cannot matter are skipped. Derivatives inherit it, and changing it compiles nothing.
    pub fn pruning(self, pruning: Pruning) -> Self {
        Self(self.0, Settings { pruning, ..self.1 })
    }

    /// Declares variables by KeOps aliases such as `x=Vi(3)`. Arrays are then checked against them.
    ///
    /// Running needs no declarations. Precompiling does, since it sees no arrays.
    pub fn declare(self, aliases: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let mut recipe = self.recipe().clone();
        aliases.into_iter().try_for_each(|alias| recipe.declarations.add_alias(alias.as_ref()))?;
        Ok(Self::of(recipe, self.0.numerics, self.1))
    }

    /// Computes another reduction of the same variables as well. Its outputs come after this one's.
    ///
    /// Reductions over the same index share one pass over the pairs, and every part that their formulas have in
    /// common.
    ///
    /// ```
    /// # use keopsc::{Args, Reduce, Reduction};
    /// let both = Reduction::sum("Exp(-SqDist(x,y))")?.and(Reduction::new(Reduce::Min, "SqDist(x,y)")?)?;
    /// let outputs = both.run_all(&Args::new().i("x", &[0.0]).j("y", &[2.0, 3.0]))?;
    /// assert_eq!(outputs[1].clone().into_values().unwrap()[[0, 0]], 4.0);
    /// # Ok::<(), keopsc::Error>(())
    /// ```
    pub fn and(self, other: Self) -> Result<Self> {
        if !self.recipe().derivations.is_empty() || !other.recipe().derivations.is_empty() {
            return Err(Error::input("a derivative cannot be joined to another reduction")
                .advise("join the reductions, then differentiate"));
        }
        if self.lists_pairs() || other.lists_pairs() {
            return Err(Error::input("`ArgWhere` cannot be joined to another reduction"));
        }
        if self.0.numerics != other.0.numerics {
            return Err(Error::input(
                "reductions that share a pass must have one sum scheme and one precision",
            )
            .advise("join them, then set those"));
        }
        if self.1 != other.1 {
            return Err(Error::input(
                "reductions that share a pass must have one tolerance, one accuracy and one way of pruning",
            )
            .advise("join them, then set those"));
        }
        let mut recipe = self.recipe().clone();
        recipe.declarations.merge(&other.recipe().declarations)?;
        recipe.clauses.extend_from_slice(&other.recipe().clauses);
        Ok(Self::of(recipe, self.0.numerics, self.1))
    }

    fn derive(&self, derivation: Derivation) -> Result<Self> {
        if derivation.by.is_empty() {
            return Err(Error::input("a derivative needs at least one variable"));
        } else if self.lists_pairs() {
            return Err(
                Error::input("`ArgWhere` has no derivative").advise("reduce over the pairs that it lists")
            );
        }
        let derived = self.0.derivatives.find(|known| *known == derivation).unwrap_or_else(|| {
            let mut recipe = self.recipe().clone();
            recipe.derivations.push(derivation.clone());
            self.0.derivatives.insert(derivation, Self::of(recipe, self.0.numerics, self.1))
        });
        Ok(Self(derived.0, self.1))
    }

    /// The reduction whose outputs are the gradients by these variables, each in the shape of its variable.
    ///
    /// `cotangent` names a new variable in the shape of the values, to be bound by [`Args::with`]. All the gradients
    /// together take at most one pass over the pairs for each index, after the forward pass if they need its result.
    /// The result can be differentiated again, by the cotangent too.
    ///
    /// ```
    /// # use keopsc::{Args, Reduction};
    /// let first = Reduction::sum("Pow(x-y,3)")?.gradient(["x"], "e")?;
    /// let second = first.gradient(["x"], "u")?;
    /// let args = Args::new().i("x", &[2.0]).j("y", &[0.0, 1.0]).with("e", 1.0);
    /// assert_eq!(first.run(&args)?[[0]], 15.0);
    /// assert_eq!(second.run(&args.with("u", 1.0))?[[0]], 18.0);
    /// # Ok::<(), keopsc::Error>(())
    /// ```
    pub fn gradient(&self, by: impl IntoIterator<Item = impl AsRef<str>>, cotangent: &str) -> Result<Self> {
        self.gradient_of_all(by, [cotangent])
    }

    /// As [`Self::gradient`], with one cotangent for each output of values. Indices have none.
    pub fn gradient_of_all(
        &self,
        by: impl IntoIterator<Item = impl AsRef<str>>,
        cotangents: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self> {
        self.derive(Derivation { reverse: true, by: owned(by), seeds: owned(cotangents) })
    }

    /// For a log-sum: itself with two further outputs, and a gradient that takes those by these names and so need not compute
    /// them again. It is for the Python package, and is not part of the stable API.
    #[doc(hidden)]
    pub fn with_saved_sums(
        &self,
        by: Vec<String>,
        cotangent: &str,
    ) -> Result<Option<([Self; 2], [&'static str; 2])>> {
        let Recipe { clauses, derivations, .. } = self.recipe();
        if !matches!(clauses[..], [Clause { reduce: Reduce::LogSumExp, is_over_both: false, .. }])
            || !derivations.is_empty()
            || self.1.accuracy > 0.0
        {
            return Ok(None);
        }
        let gradient = self.gradient(by, cotangent)?;
        let half = |half| {
            Self::of(Recipe { half: Some(half), ..gradient.recipe().clone() }, self.0.numerics, self.1)
        };
        Ok(Some(([Half::Forward, Half::Backward].map(half), SAVED)))
    }

    /// The reduction whose outputs are the derivatives of the values, as variables move along tangents.
    ///
    /// Each pair names a variable, and a new one of its shape, to be bound by [`Args::with`].
    pub fn directional(
        &self,
        tangents: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
    ) -> Result<Self> {
        let (by, seeds): (Vec<_>, Vec<_>) = tangents.into_iter().unzip();
        self.derive(Derivation { reverse: false, by: owned(by), seeds: owned(seeds) })
    }

    /// The shape of each output. It checks the arrays, and compiles nothing.
    ///
    /// Tangents and cotangents must be bound, if only to a number.
    pub fn output_shapes<T: Float>(&self, args: &Args<'_, T>) -> Result<Vec<Vec<usize>>> {
        T::bind(self, args)?.output_shapes()
    }

    /// For each output, whether it holds indices and not values. It takes what [`Self::output_shapes`] takes.
    pub fn outputs_are_indices<T: Float>(&self, args: &Args<'_, T>) -> Result<Vec<bool>> {
        let binding = T::bind(self, args)?;
        let kinds = binding.instance().outputs.iter().map(|output| output.is_indices);
        Ok(if self.lists_pairs() { vec![true; 2] } else { kinds.collect() })
    }

    /// Whether the formulas show that every output is linear in these variables together. A constant term makes it not so.
    /// It takes what [`Self::output_shapes`] takes.
    ///
    /// ```
    /// # use keopsc::{Args, Reduction};
    /// let args = Args::new().i("x", &[0.0]).j("y", &[1.0]).j("b", &[1.0]);
    /// let product = Reduction::sum("Exp(x*y)*b")?;
    /// assert!(product.is_linear_in(["b"], &args)? && !product.is_linear_in(["y"], &args)?);
    /// # Ok::<(), keopsc::Error>(())
    /// ```
    pub fn is_linear_in<T: Float>(
        &self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
        args: &Args<'_, T>,
    ) -> Result<bool> {
        let matched = T::bind(self, args)?.matched;
        let Meaning { graph, roots, variables, .. } = matched.recipe.meaning(&matched.instance.given())?;
        let place = |name: &String| {
            let place = variables.iter().position(|variable| variable.answers_to(name));
            place.map(VarId).ok_or_else(|| bad_input!("`{name}` is not a variable"))
        };
        let places = owned(names).iter().map(place).collect::<Result<Vec<_>>>()?;
        Ok(is_linear(&graph, &roots.iter().map(|root| root.node).collect::<Vec<_>>(), &places))
    }

    /// Runs on the default engine, and returns the one output of values.
    pub fn run<T: Float>(&self, args: &Args<'_, T>) -> Result<ArrayD<T>> {
        Engine::shared()?.run(self, args)
    }

    /// Runs on the default engine, and returns every output, values before indices.
    pub fn run_all<T: Float>(&self, args: &Args<'_, T>) -> Result<Vec<Output<T>>> {
        Engine::shared()?.run_all(self, args)
    }

    /// Runs [`Self::gradient`] on the default engine.
    pub fn vjp<'a, T: Float, const N: usize>(
        &self,
        by: [&str; N],
        args: &Args<'a, T>,
        cotangent: impl Into<Operand<'a, T>>,
    ) -> Result<[ArrayD<T>; N]> {
        const NAME: &str = "the cotangent";
        let outputs = self.gradient(by, NAME)?.run_all(&args.clone().with(NAME, cotangent))?;
        let mut gradients = outputs.into_iter().filter_map(Output::into_values);
        Ok(std::array::from_fn(|_| gradients.next().expect("each variable has a gradient")))
    }

    /// Runs [`Self::directional`] on the default engine. Each pair is a variable and its tangent.
    pub fn jvp<'a, T: Float>(
        &self,
        tangents: impl IntoIterator<Item = (&'a str, impl Into<Operand<'a, T>>)>,
        args: &Args<'a, T>,
    ) -> Result<ArrayD<T>> {
        let (by, tangents): (Vec<&str>, Vec<Operand<'a, T>>) =
            tangents.into_iter().map(|(name, tangent)| (name, tangent.into())).unzip();
        let names: Vec<String> = by.iter().map(|name| format!("the tangent of {name}")).collect();
        let args = names
            .iter()
            .zip(tangents)
            .fold(args.clone(), |args: Args<'_, T>, (name, tangent)| args.with(name, tangent));
        self.directional(by.iter().zip(&names))?.run(&args)
    }

    pub(crate) fn recipe(&self) -> &Recipe {
        &self.0.recipe
    }

    pub(super) fn numerics(&self) -> Numerics {
        self.0.numerics
    }

    pub(super) fn with_settings(&self, settings: Settings) -> Self {
        Self(Arc::clone(&self.0), settings)
    }

    pub(crate) fn settings(&self) -> Settings {
        self.1
    }

    pub(super) fn matches(&self) -> &Recent<Signature, Arc<Matched>, 32> {
        &self.0.matches
    }

    /// Takes an instance of it apart for the far field.
    pub(super) fn separate(&self, instance: &Instance) -> std::result::Result<Separated, Obstacle> {
        Separated::new(self.recipe(), instance)
    }

    /// The instance that the declarations alone describe.
    pub(super) fn as_declared(&self) -> Result<Instance> {
        Instance::new(self.recipe(), self.0.numerics, &self.recipe().declarations.variables)
    }
}

fn owned(names: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<String> {
    names.into_iter().map(|name| name.as_ref().to_owned()).collect()
}
