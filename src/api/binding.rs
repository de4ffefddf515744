//! Matches the arrays of a call with the variables of a reduction, and checks their shapes.

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

use smallvec::SmallVec;

use super::Float;
use super::args::{Args, Entry};
use super::instance::{Derived, Instance, Separated};
use super::recent::Recent;
use super::reduction::Reduction;
use crate::base::{Axis, Result, bad_input};
use crate::compiler::graph::{LIMBS, Stage, VarId, Varies};
use crate::compiler::language::{Pairing, Reading, Recipe, Reduce, Shape, Variable, describe_role};
use crate::compiler::lower::Numerics;
use crate::compiler::separable::Obstacle;
use crate::exec::{Bound, Data, Dims, Geometry, Kept, PairList, Strides, compact_strides, system};

/// What the compiler sees of an array: its role, its dimension and whether it holds integers. A seed has none of its own.
type Kind = Option<(Varies, usize, bool)>;

/// The names and kinds of a call's arrays.
pub struct Signature(Vec<(String, Kind)>, Pairing);

/// An instance, and for each of its variables, which array of the call binds it.
pub struct Matched {
    /// The reduction's, for these pairs.
    pub recipe: Recipe,
    pub instance: Instance,
    /// What finds the indices of `Lookup` that are out of range, if there is any.
    pub check: Option<Arc<Matched>>,
    /// For `ArgWhere`, by the most indices in a row.
    pub listings: Recent<usize, Arc<(Stage, Instance)>, 32>,
    entries: Vec<usize>,
    /// By the most terms that a top-k over each index keeps.
    pub shortened: Recent<[usize; 2], Arc<Instance>, 8>,
    separated: OnceLock<std::result::Result<Arc<Separated>, Obstacle>>,
}

pub struct Binding<'a, T> {
    pub matched: Arc<Matched>,
    pub geometry: Geometry,
    pub variables: SmallVec<[Bound<'a, T>; 8]>,
    pub ranges: Option<&'a [[usize; 4]]>,
    pub blocks: Option<&'a [[usize; 2]]>,
    /// With a list, the arrays of pairs are bound as if each pair were an i.
    pub pairs: Option<&'a PairList>,
}

/// The indices that the array of such a variable has.
fn as_bound(varies: Varies, is_listed: bool) -> Varies {
    if is_listed && varies == Varies::PAIR { Varies::I } else { varies }
}

pub fn describe_shape(shape: &[usize]) -> String {
    if let [len] = shape {
        return format!("({len},)");
    }
    format!("({})", shape.iter().map(usize::to_string).collect::<Vec<_>>().join(", "))
}

fn kind_of<T: Float>(entry: &Entry<'_, T>, recipe: &Recipe, is_listed: bool) -> Result<Kind> {
    let (name, shape) = (entry.name, &entry.operand.shape);
    if recipe.is_seed(name) {
        return Ok(None);
    }
    let declared = recipe.declarations.variables.iter().find(|variable| variable.answers_to(name));
    let role = entry.role.or(declared.map(|variable| variable.varies)).ok_or_else(|| {
        bad_input!("`{name}` is not declared, so its role is unknown")
            .advise("bind it with `i`, `j`, `ij` or `param`, or declare it")
    })?;
    let indices = as_bound(role, is_listed).indices();
    let dim = match (shape.len().checked_sub(indices), declared) {
        (None, _) => {
            let expected = ["(points, dimension)", "(pairs, dimension)", "(N, M, dimension)"]
                [role.indices() + indices - 2];
            return Err(bad_input!(
                "`{name}` has shape {}, and a `{}` needs {expected}",
                describe_shape(shape),
                describe_role(role)
            ));
        }
        (Some(0), Some(declared)) if indices == 1 && shape[0].is_multiple_of(declared.dim) => declared.dim,
        (Some(0), _) => 1,
        (Some(2..), Some(declared)) if is_matrix(shape, declared.dim) => declared.dim,
        _ => shape[shape.len() - 1],
    };
    match declared {
        Some(declared) if (declared.varies, declared.dim) != (role, dim) => Err(bad_input!(
            "`{name}` is declared as `{declared}`, but is given as a `{}` of dimension {dim}, with shape {}",
            describe_role(role),
            describe_shape(shape),
        )),
        _ => Ok(Some((role, dim, entry.operand.holds_integers()))),
    }
}

/// Whether the last two axes hold this many components, and the last alone does not.
fn is_matrix(shape: &[usize], dim: usize) -> bool {
    matches!(*shape, [.., rows, columns] if columns != dim && rows.checked_mul(columns) == Some(dim))
}

/// Refuses an array that the formula would take in another way too.
fn check_reading(variable: &Variable, shape: &[usize], reading: Reading) -> Result<()> {
    let (name, role, dim) = (variable.label(), describe_role(variable.varies), variable.dim);
    let (readings, other_dim) = match (reading, shape) {
        (Reading::Points(dim), &[len]) if len > 0 && len.is_multiple_of(dim) => {
            let (count, plural) = (len / dim, if len == dim { "" } else { "s" });
            (format!("{count} point{plural} of dimension {dim}, or {len} of dimension 1"), dim)
        }
        (Reading::AnyRows | Reading::Rows(_), &[.., rows @ (2..), _])
            if [Reading::AnyRows, Reading::Rows(rows)].contains(&reading) =>
        {
            (format!("one {rows}×{dim} matrix, or a batch of {rows} vectors"), rows * dim)
        }
        _ => return Ok(()),
    };
    Err(bad_input!("`{name}` has shape {}, which could be {readings}", describe_shape(shape)).advise(
        format!("declare `{name}={role}({other_dim})` for the first, or `{variable}` for the second"),
    ))
}

impl Matched {
    fn new(reduction: &Reduction, &Signature(ref arrays, pairing): &Signature) -> Result<Self> {
        let mut given = reduction.recipe().declarations.variables.clone();
        let declared = given.len();
        for (name, kind) in arrays {
            if let Some((varies, dim, _)) =
                kind.filter(|_| !given.iter().any(|variable| variable.answers_to(name)))
            {
                let position = name.parse().ok();
                let name = position.is_none().then(|| name.clone());
                given.push(Variable { name, position, varies, dim, shape: None, limb: None });
            }
        }
        given[declared..].sort_by_key(Variable::label);
        given[declared..].iter().try_for_each(Variable::check_dim)?;
        let limbs = |variable: Variable| {
            let is_integer = arrays
                .iter()
                .any(|(name, kind)| variable.answers_to(name) && kind.is_some_and(|kind| kind.2));
            (0..if is_integer { LIMBS } else { 1 })
                .map(move |limb| Variable { limb: is_integer.then_some(limb), ..variable.clone() })
        };
        let given: Vec<Variable> = given.into_iter().flat_map(limbs).collect();
        Self::of(Recipe { pairing, ..reduction.recipe().clone() }, reduction.numerics(), &given, arrays)
    }

    fn of(recipe: Recipe, numerics: Numerics, given: &[Variable], arrays: &[(String, Kind)]) -> Result<Self> {
        let instance = Instance::new(&recipe, numerics, given)?;
        let check = (!instance.checks.is_empty() && !recipe.is_check).then(|| {
            let recipe = Recipe { is_check: true, derivations: Vec::new(), half: None, ..recipe.clone() };
            Self::of(recipe, Numerics::default(), given, arrays).map(Arc::new)
        });
        let entry_of = |variable: &Variable| {
            let mut found = (0..arrays.len()).filter(|&entry| variable.answers_to(&arrays[entry].0));
            match (found.next(), found.next()) {
                (Some(entry), None) => Ok(entry),
                (Some(_), Some(_)) => Err(bad_input!("`{}` is given twice", variable.label())),
                (None, _) => Err(bad_input!("missing variable `{}`", variable.label())
                    .advise(format!("give an array for `{variable}`"))),
            }
        };
        Ok(Self {
            entries: instance.variables.iter().map(entry_of).collect::<Result<_>>()?,
            recipe,
            instance,
            check: check.transpose()?,
            listings: Recent::default(),
            shortened: Recent::default(),
            separated: OnceLock::new(),
        })
    }

    pub fn separated(&self, reduction: &Reduction) -> std::result::Result<Arc<Separated>, Obstacle> {
        self.separated.get_or_init(|| reduction.separate(&self.instance).map(Arc::new)).clone()
    }
}

impl<'a, T: Float> Binding<'a, T> {
    pub fn new(reduction: &Reduction, args: &'a Args<'_, T>) -> Result<Self> {
        let (&Args { ranges, blocks, pairs, .. }, recipe) = (args, reduction.recipe());
        let counts_terms = || recipe.clauses.iter().any(|clause| clause.reduce == Reduce::Mean);
        let pairing = match (pairs, ranges.is_some() || blocks.is_some()) {
            (Some(_), true) => return Err(bad_input!("a list of pairs cannot go with ranges or blocks")),
            (Some(_), false) => Pairing::Listed,
            (None, true) if counts_terms() => Pairing::Kept,
            _ => Pairing::All,
        };
        let kinds = args
            .entries
            .iter()
            .map(|entry| kind_of(entry, recipe, pairs.is_some()))
            .collect::<Result<SmallVec<[Kind; 8]>>>()?;
        let arrays = || args.entries.iter().map(|entry| entry.name).zip(kinds.iter().copied());
        let is_same = |Signature(known, own): &Signature| {
            (known.len(), *own) == (kinds.len(), pairing)
                && known.iter().zip(arrays()).all(|(known, (name, kind))| known.0 == name && known.1 == kind)
        };
        let matched = match reduction.matches().find(is_same) {
            Some(matched) => matched,
            None => {
                let signature =
                    Signature(arrays().map(|(name, kind)| (name.to_owned(), kind)).collect(), pairing);
                let matched = Arc::new(Matched::new(reduction, &signature)?);
                reduction.matches().insert(signature, matched)
            }
        };
        let all = || {
            matched.instance.variables.iter().zip(matched.entries.iter().map(|&entry| &args.entries[entry]))
        };
        let is_declared = |id: &VarId| {
            let Variable { name, position, .. } = &matched.instance.variables[id.0];
            recipe.declarations.variables.iter().any(|own| (&own.name, &own.position) == (name, position))
        };
        for &(id, reading) in
            matched.instance.other_readings.iter().filter(|(id, _)| !args.is_settled && !is_declared(id))
        {
            let shape = &args.entries[matched.entries[id.0]].operand.shape;
            check_reading(&matched.instance.variables[id.0], shape, reading)?;
        }
        let mut variables = SmallVec::with_capacity(matched.entries.len());
        let arrays = all().filter(|(variable, _)| variable.shape.is_none());
        variables.extend(arrays.map(|(variable, entry)| given(variable, entry, pairs.is_some())));
        let geometry = geometry_of(&matched.instance.variables, &variables, pairs)?;
        let mut binding = Self { matched: Arc::clone(&matched), geometry, variables, ranges, blocks, pairs };
        for (variable, entry) in all() {
            if let Variable { shape: Some(shape), varies: extent, dim, .. } = *variable {
                let seed =
                    binding.seed(Derived { extent, shape, dim, is_indices: false, padding: 0.0 }, entry)?;
                binding.variables.push(seed);
            }
        }
        Ok(binding)
    }

    pub fn instance(&self) -> &Instance {
        &self.matched.instance
    }

    /// The same arrays and pairs, for the check of its look-ups.
    pub fn of_check(&self) -> Option<Self> {
        let matched = self.matched.check.clone()?;
        let variables = self.variables[..matched.instance.variables.len()].iter().cloned().collect();
        Some(Self { matched, variables, geometry: self.geometry.clone(), ..*self })
    }

    /// The sizes that an array of these indices has. Listed pairs are numbered through the list's own batch axes.
    pub fn geometry_of(&self, varies: Varies) -> Cow<'_, Geometry> {
        let Some(pairs) = self.pairs.filter(|_| varies == Varies::PAIR) else {
            return Cow::Borrowed(&self.geometry);
        };
        let batch = self.geometry.batch[..self.geometry.batch.len() - pairs.batch.len()].into();
        Cow::Owned(Geometry { batch, n: pairs.len(), m: 1, first: [0; 2] })
    }

    pub fn as_bound(&self, varies: Varies) -> Varies {
        as_bound(varies, self.pairs.is_some())
    }

    /// The shape of an output or a seed, and how many of its axes are components.
    pub fn shape_of(&self, derived: Derived) -> (Dims, usize) {
        let mut shape = self.geometry_of(derived.extent).leading_shape(self.as_bound(derived.extent));
        match derived.shape {
            Shape::Vector => shape.push(derived.dim),
            Shape::Ranked(k) => shape.extend([k, derived.dim / k]),
            Shape::Like(id) => {
                return (self.variables[id.0].shape.clone(), self.variables[id.0].component_axes);
            }
        }
        (shape, if derived.shape == Shape::Vector { 1 } else { 2 })
    }

    pub fn output_shapes(&self) -> Result<Vec<Vec<usize>>> {
        self.check_has_shapes()?;
        Ok(self.instance().outputs.iter().map(|&output| self.shape_of(output).0.to_vec()).collect())
    }

    pub fn check_has_shapes(&self) -> Result<()> {
        if !self.matched.recipe.is_where() {
            return Ok(());
        }
        Err(bad_input!("`ArgWhere` gives offsets and indices, whose number is known only after a run")
            .advise("use `run_all`"))
    }

    /// Refuses, before any work, outputs that the host has no room for.
    pub fn check_room_for_outputs(&self) -> Result<()> {
        let mut bytes = 0usize;
        for &output in &self.instance().outputs {
            let len = checked_len(&self.shape_of(output).0, "an output")?;
            bytes =
                bytes.saturating_add(len * if output.is_indices { size_of::<i64>() } else { size_of::<T>() });
        }
        system::check_host_has(bytes, "the output").map_err(|error| {
            error.advise("run a plan into a mapped file, or take some of the rows at a time")
        })
    }

    fn seed(&self, derived: Derived, Entry { name, operand, .. }: &'a Entry<'_, T>) -> Result<Bound<'a, T>> {
        let (shape, component_axes) = self.shape_of(derived);
        let strides = match () {
            _ if operand.shape == shape => operand.strides.clone(),
            _ if operand.shape.is_empty() => shape.iter().map(|_| 0).collect(),
            _ if operand.is_flat && len_of(&shape) == Some(operand.shape[0]) => compact_strides(&shape),
            _ => {
                return Err(bad_input!(
                    "`{name}` has shape {}, and must have shape {}",
                    describe_shape(&operand.shape),
                    describe_shape(&shape)
                )
                .advise("a cotangent has the shape of its output, and a tangent that of its variable"));
            }
        };
        Ok(Bound {
            data: operand.data(),
            offset: 0,
            shape,
            strides,
            varies: self.as_bound(derived.extent),
            component_axes,
        })
    }

    pub fn kept(&self) -> Result<Kept> {
        let ranges = self.ranges.map_or(Ok(Kept::All), |ranges| Kept::ranges(ranges, &self.geometry))?;
        self.blocks
            .map_or(Ok(Kept::All), |blocks| Kept::diagonal(blocks, &self.geometry))
            .map(|diagonal| ranges.within(diagonal))
    }
}

pub fn len_of(shape: &[usize]) -> Option<usize> {
    // Zeros count as ones in the check, as in `ndarray`: strides must not overflow either.
    let bound = shape.iter().try_fold(1usize, |len, &extent| len.checked_mul(extent.max(1)))?;
    (bound <= isize::MAX as usize / 8).then(|| shape.iter().product())
}

pub fn checked_len(shape: &[usize], what: &str) -> Result<usize> {
    len_of(shape).ok_or_else(|| bad_input!("{what} of shape {} is too large", describe_shape(shape)))
}

fn given<'a, T: Float>(
    variable: &Variable,
    Entry { operand, .. }: &'a Entry<'_, T>,
    is_listed: bool,
) -> Bound<'a, T> {
    let (mut shape, mut strides) = (Dims::from_slice(&operand.shape), Strides::from_slice(&operand.strides));
    let varies = as_bound(variable.varies, is_listed);
    if shape.len() == varies.indices() && variable.dim > 1 {
        shape = Dims::from_slice(&[shape[0] / variable.dim, variable.dim]);
        strides.insert(0, strides[0].saturating_mul(variable.dim as isize));
    }
    let component_axes =
        (shape.len() - varies.indices()).min(1 + usize::from(is_matrix(&shape, variable.dim)));
    let data = match operand.data() {
        Data::Foreign(values) => Data::Foreign(values.limb(variable.limb)),
        data => data,
    };
    Bound { data, offset: 0, shape, strides, varies, component_axes }
}

fn geometry_of<T>(
    variables: &[Variable],
    arrays: &[Bound<'_, T>],
    pairs: Option<&PairList>,
) -> Result<Geometry> {
    let describe = |number: usize| {
        format!("`{}` has shape {}", variables[number].label(), describe_shape(&arrays[number].shape))
    };
    let is_listed = |number: usize| pairs.is_some() && variables[number].varies == Varies::PAIR;
    let len = |axis: Axis| {
        let of_points = arrays.iter().enumerate().filter(|&(number, _)| !is_listed(number));
        let mut lens = of_points.filter_map(|(number, array)| Some((number, array.len(axis)?)));
        let listed = pairs.map(|pairs| if axis == Axis::I { pairs.adjacency.rows } else { pairs.columns });
        let Some((first, len)) = lens.next() else { return Ok(listed.unwrap_or(1)) };
        match lens.find(|&(_, other)| other != len) {
            None if let Some(rows) = listed.filter(|&rows| axis == Axis::I && rows != len) => {
                Err(bad_input!("the pairs are listed for {rows} rows, and {}", describe(first)))
            }
            None => Ok(len),
            Some((second, other)) => {
                let name = if axis == Axis::I { "N" } else { "M" };
                Err(bad_input!(
                    "the arrays disagree on {name}, {len} against {other}: {}, and {}",
                    describe(first),
                    describe(second)
                ))
            }
        }
    };
    let of_list = pairs.map_or(&[][..], |pairs| &pairs.batch);
    let rank_of =
        |number: usize| arrays[number].batch_rank() + if is_listed(number) { of_list.len() } else { 0 };
    let rank = (0..arrays.len()).map(rank_of).fold(of_list.len(), usize::max);
    let mut geometry =
        Geometry { batch: smallvec::smallvec![1; rank], n: len(Axis::I)?, m: len(Axis::J)?, first: [0; 2] };
    for axis in 0..rank {
        let own = |number: usize| {
            let own =
                (axis + rank_of(number)).checked_sub(rank).filter(|&own| own < arrays[number].batch_rank());
            own.map_or(1, |own| arrays[number].shape[own])
        };
        let mut sized = (0..arrays.len()).filter(|&number| own(number) != 1);
        if let Some(listed) = (axis + of_list.len()).checked_sub(rank).map(|own| of_list[own]) {
            geometry.batch[axis] = listed;
            let Some(other) = sized.find(|&number| own(number) != listed) else { continue };
            return Err(bad_input!(
                "the pairs are listed for a batch of shape {}, and {}",
                describe_shape(of_list),
                describe(other)
            ));
        }
        let Some(first) = sized.next() else { continue };
        geometry.batch[axis] = own(first);
        if let Some(second) = sized.find(|&number| own(number) != geometry.batch[axis]) {
            return Err(bad_input!(
                "the batch axes do not broadcast: {}, and {}",
                describe(first),
                describe(second)
            )
            .advise("counting from the last batch axis, lengths must be equal or 1"));
        }
    }
    if [Varies::I, Varies::J].into_iter().any(|varies| len_of(&geometry.leading_shape(varies)).is_none()) {
        return Err(bad_input!(
            "the batch {} has more points than can be counted",
            describe_shape(&geometry.batch)
        ));
    }
    let Some(pairs) = pairs else { return Ok(geometry) };
    if let Some(number) = (0..arrays.len())
        .find(|&number| is_listed(number) && arrays[number].len(Axis::I) != Some(pairs.len()))
    {
        return Err(bad_input!("{} pairs are listed, and {}", pairs.len(), describe(number))
            .advise("a `Vij` has one row for each listed pair"));
    }
    pairs.check_columns(geometry.m).map(|()| geometry)
}
