//! Loads the arrays that the options name.

use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;

use keopsc::{Dtype, Float, PairList};

use crate::array::{Array, shape_text};
use crate::failure::{Result, bad_input};
use crate::formula::Formula;
use crate::options::{ArrayOptions, Binding, FloatType};
use crate::precision::default_precision;
use crate::{columns, pairs, ranks, source};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    I,
    J,
    Parameter,
    Pair,
}

pub struct Variable {
    pub name: String,
    pub role: Role,
    pub array: Rc<Array>,
    /// What an alias says of its dimension.
    pub declared: Option<usize>,
    /// The role whose shape its array has. One with a row for each listed pair is like one with a row for each i.
    pub layout: Role,
}

impl Variable {
    /// The shape in which the library sees the array.
    pub fn bound_shape(&self) -> Vec<usize> {
        match (self.layout, self.array.shape.as_slice()) {
            (Role::Parameter, &[1, length] | &[length, 1]) if self.array.is_text() => vec![length],
            (Role::Pair, []) => vec![1, 1],
            (Role::Pair, &[length]) if self.array.is_text() => vec![1, length],
            (_, []) => vec![1],
            (_, shape) => shape.to_vec(),
        }
    }

    pub fn batch_axes(&self) -> usize {
        let own_axes = match self.layout {
            Role::Parameter => 1,
            Role::I | Role::J => 2,
            Role::Pair => 3,
        };
        let shape = self.bound_shape();
        let is_matrix = self.declared.is_some_and(|dim| shape.last() != Some(&dim));
        shape.len().saturating_sub(own_axes + usize::from(is_matrix))
    }

    /// The KeOps alias that declares this variable.
    pub fn alias(&self) -> String {
        let (keyword, width) = match (self.role, self.bound_shape().as_slice()) {
            (Role::I, &[.., _, width]) => ("Vi", width),
            (Role::I, _) => ("Vi", 1),
            (Role::J, &[.., _, width]) => ("Vj", width),
            (Role::J, _) => ("Vj", 1),
            (Role::Pair, &[.., _, width]) if self.layout == Role::I => ("Vij", width),
            (Role::Pair, &[.., _, _, width]) => ("Vij", width),
            (Role::Pair, _) => ("Vij", 1),
            (Role::Parameter, shape) => ("Pm", shape.last().copied().unwrap_or(1)),
        };
        match self.name.parse::<usize>() {
            Ok(position) => format!("{keyword}({position},{width})"),
            Err(_) => format!("{}={keyword}({width})", self.name),
        }
    }
}

pub struct Inputs {
    pub variables: Vec<Variable>,
    pub cotangent: Option<Rc<Array>>,
    pub tangents: Vec<(String, Rc<Array>)>,
    pub ranges: Option<Vec<[usize; 4]>>,
    pub blocks: Option<Vec<[usize; 2]>>,
    /// With the number of its batch axes.
    pub pairs: Option<(PairList, usize)>,
}

impl Inputs {
    pub fn load(options: &ArrayOptions, formula: &Formula) -> Result<Self> {
        let mut files = Files::default();
        let mut variables: Vec<Variable> = Vec::new();
        let roles = [
            (Role::I, &options.i),
            (Role::J, &options.j),
            (Role::Parameter, &options.p),
            (Role::Pair, &options.ij),
        ];
        check_distinct(roles.iter().flat_map(|(_, bindings)| *bindings), "arrays")?;
        check_distinct(&options.tangent, "tangents")?;
        for (role, bindings) in roles {
            for Binding { name, source } in bindings {
                variables.push(Variable {
                    name: name.clone(),
                    role,
                    array: files.load(source)?,
                    layout: if role == Role::Pair && !options.pairs.is_empty() { Role::I } else { role },
                    declared: formula.declared_dim(name),
                });
            }
        }
        // An order that the user chose leads.
        let mut leading: Vec<Rc<Array>> = variables.iter().map(|variable| variable.array.clone()).collect();
        leading.sort_by_key(|array| !array.is_chosen);
        for Variable { name, array, .. } in &mut variables {
            let first = leading
                .iter()
                .find(|first| columns::have_same_names(array, first))
                .expect("it is among them");
            *array = columns::ordered_like(array.clone(), first, &format!("`{name}`"));
        }
        let cotangent = options.cotangent.as_deref().map(|source| files.load(source)).transpose()?;
        let tangents =
            options.tangent.iter().map(|tangent| Ok((tangent.name.clone(), files.load(&tangent.source)?)));
        Ok(Self {
            variables,
            cotangent,
            tangents: tangents.collect::<Result<_>>()?,
            ranges: options.ranges.as_deref().map(|file| index_rows(file, "i0,i1,j0,j1")).transpose()?,
            blocks: options.blocks.as_deref().map(|file| index_rows(file, "rows,columns")).transpose()?,
            pairs: pairs::load(&options.pairs)?,
        })
    }

    /// The sizes of a grid among the variables.
    pub fn grid(&self) -> &[usize] {
        self.variables
            .iter()
            .map(|variable| &variable.array.grid[..])
            .find(|grid| !grid.is_empty())
            .unwrap_or_default()
    }

    pub fn default_precision(&self) -> Result<FloatType> {
        let of_floats = self.variables.iter().filter(|variable| !variable.array.has_long_integers());
        let variables = of_floats.map(|variable| (variable.name.as_str(), &*variable.array));
        let tangents = self.tangents.iter().map(|(name, array)| (name.as_str(), &**array));
        default_precision(
            variables.chain(tangents).chain(self.cotangent.as_deref().map(|array| ("--cotangent", array))),
        )
    }
}

/// Warns of a value that `T` cannot hold. Only the start of a large array is looked at, since it may not fit in memory.
pub fn warn_of_overflow<T: Float>(array: &Array, name: &str) {
    const LOOKED_AT: usize = 1 << 24;
    let narrows =
        T::DTYPE == Dtype::F32 && array.encoding.is_float() && array.encoding.size() > size_of::<T>();
    if narrows
        && ranks::is_leader()
        && let Some(value) =
            array.values().take(LOOKED_AT).find(|&x| x.is_finite() && (x as f32).is_infinite())
    {
        tracing::warn!("{value:e} in `{name}` is infinite in f32; --dtype f64 would keep it");
    }
}

/// Each source is read once, so that even a pipe can serve as both `x` and `y`.
#[derive(Default)]
pub struct Files<'a>(HashMap<&'a Path, Rc<Array>>);

impl<'a> Files<'a> {
    pub fn load(&mut self, source: &'a Path) -> Result<Rc<Array>> {
        if let Some(array) = self.0.get(source) {
            return Ok(array.clone());
        }
        let array = Rc::new(columns::without_identifiers(source::array(source)?, &source.display()));
        if array.is_blank() {
            return Err(bad_input!("{}: the file holds no numbers", source.display())
                .fix("an array with no rows needs a .npy file, which records its width"));
        }
        self.0.insert(source, array.clone());
        Ok(array)
    }
}

pub fn check_distinct<'a>(bindings: impl IntoIterator<Item = &'a Binding>, what: &str) -> Result<()> {
    let mut sources = HashMap::new();
    for Binding { name, source } in bindings {
        if let Some(first) = sources.insert(name, source) {
            let (first, second) = (first.display(), source.display());
            return Err(
                bad_input!("`{name}` is given two {what}, {first} and {second}").fix("bind each name once")
            );
        }
    }
    Ok(())
}

/// Reads rows of `N` whole numbers, whose meaning is `columns`.
fn index_rows<const N: usize>(source: &Path, columns: &str) -> Result<Vec<[usize; N]>> {
    let array = source::array(source)?;
    let file = source.display();
    if array.is_blank() {
        tracing::warn!("{file} holds no numbers, so no pair is kept");
        return Ok(Vec::new());
    }
    if !matches!(array.shape[..], [width] | [_, width] if width == N) && array.shape != [0] {
        let shape = shape_text(&array.shape);
        return Err(bad_input!("{file} has shape {shape}, but must have {N} columns")
            .fix(format!("give one row {columns} for each block")));
    }
    let indices = indices(&array, N, source)
        .map_err(|failure| failure.fix(format!("{columns} are whole numbers, from 0")))?;
    Ok(indices.as_chunks().0.to_vec())
}

/// Reads one row or one column of whole numbers.
pub fn index_list(source: &Path) -> Result<Vec<usize>> {
    let array = source::array(source)?;
    if array.shape.iter().filter(|&&len| len > 1).count() > 1 {
        let shape = shape_text(&array.shape);
        return Err(bad_input!("{} has shape {shape}, but must be a list of rows", source.display()));
    }
    indices(&array, 1, source).map_err(|failure| failure.fix("rows are whole numbers, from 0"))
}

/// The values of an array whose rows have `width` of them, row after row.
fn indices(array: &Array, width: usize, source: &Path) -> Result<Vec<usize>> {
    let index = |(place, &value): (usize, &f64)| {
        let exact = value.fract() == 0.0 && (0.0..=2_f64.powi(53)).contains(&value);
        exact.then_some(value as usize).ok_or_else(|| {
            let (file, row, column) = (source.display(), place / width + 1, place % width + 1);
            bad_input!("{file}: row {row}, column {column}: {value:?} is not an index")
        })
    };
    array.to_f64().iter().enumerate().map(index).collect()
}
