//! Loads the arrays that the options name.

use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;

use crate::array::{Array, Origin, Values, shape_text};
use crate::failure::{Failure, Result};
use crate::options::{ArrayOptions, Binding, Precision};
use crate::read;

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
}

impl Variable {
    /// The shape in which the library sees the array.
    pub fn bound_shape(&self) -> Vec<usize> {
        match (self.role, self.array.shape()) {
            (Role::Parameter, &[1, length] | &[length, 1]) if self.array.is_text() => vec![length],
            (Role::Pair, []) => vec![1, 1],
            (Role::Pair, &[length]) if self.array.is_text() => vec![1, length],
            (_, []) => vec![1],
            (_, shape) => shape.to_vec(),
        }
    }

    pub fn batch_axes(&self) -> usize {
        let own_axes = match self.role {
            Role::Parameter => 1,
            Role::I | Role::J => 2,
            Role::Pair => 3,
        };
        self.bound_shape().len().saturating_sub(own_axes)
    }

    /// The KeOps alias that declares this variable.
    pub fn alias(&self) -> String {
        let (keyword, width) = match (self.role, self.bound_shape().as_slice()) {
            (Role::I, &[.., _, width]) => ("Vi", width),
            (Role::I, _) => ("Vi", 1),
            (Role::J, &[.., _, width]) => ("Vj", width),
            (Role::J, _) => ("Vj", 1),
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
}

impl Inputs {
    pub fn load(options: &ArrayOptions) -> Result<Self> {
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
                variables.push(Variable { name: name.clone(), role, array: files.load(source)? });
            }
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
        })
    }

    /// The widest float type among the `.npy` variables, at least f32, and f64 if there is none.
    pub fn default_precision(&self) -> Precision {
        let arrays = self.variables.iter().map(|variable| &variable.array);
        let mut floats = arrays.filter(|array| array.origin == Origin::FloatNpy).peekable();
        let narrow = floats.peek().is_some() && floats.all(|array| matches!(array.values, Values::F32(_)));
        if narrow { Precision::F32 } else { Precision::F64 }
    }
}

/// Each source is read once, so that even a pipe can serve as both `x` and `y`.
#[derive(Default)]
struct Files<'a>(HashMap<&'a Path, Rc<Array>>);

impl<'a> Files<'a> {
    fn load(&mut self, source: &'a Path) -> Result<Rc<Array>> {
        if let Some(array) = self.0.get(source) {
            return Ok(array.clone());
        }
        let array = Rc::new(read::array(source)?);
        if array.is_blank() {
            return Err(Failure::input(format!("{}: the file holds no numbers", source.display()))
                .fix("an array with no rows needs a .npy file, which records its width"));
        }
        self.0.insert(source, array.clone());
        Ok(array)
    }
}

fn check_distinct<'a>(bindings: impl IntoIterator<Item = &'a Binding>, what: &str) -> Result<()> {
    let mut sources = HashMap::new();
    for Binding { name, source } in bindings {
        if let Some(first) = sources.insert(name, source) {
            let (first, second) = (first.display(), source.display());
            return Err(Failure::input(format!("`{name}` is given two {what}, {first} and {second}"))
                .fix("bind each name once"));
        }
    }
    Ok(())
}

/// Reads rows of `N` whole numbers, whose meaning is `columns`.
fn index_rows<const N: usize>(source: &Path, columns: &str) -> Result<Vec<[usize; N]>> {
    let array = read::array(source)?;
    let file = source.display();
    if array.is_blank() {
        tracing::warn!("{file} holds no numbers, so no pair is kept");
        return Ok(Vec::new());
    }
    if !matches!(*array.shape(), [width] | [_, width] if width == N) && array.shape() != [0] {
        let shape = shape_text(array.shape());
        return Err(Failure::input(format!("{file} has shape {shape}, but must have {N} columns"))
            .fix(format!("give one row {columns} for each block")));
    }
    let index = |(place, &value): (usize, &f64)| {
        let exact = value.fract() == 0.0 && (0.0..=2_f64.powi(53)).contains(&value);
        exact.then_some(value as usize).ok_or_else(|| {
            let (row, column) = (place / N + 1, place % N + 1);
            Failure::input(format!("{file}: row {row}, column {column}: {value:?} is not an index"))
                .fix(format!("{columns} are whole numbers, from 0"))
        })
    };
    let indices: Vec<usize> = array.to_f64().iter().enumerate().map(index).collect::<Result<_>>()?;
    Ok(indices.as_chunks().0.to_vec())
}
