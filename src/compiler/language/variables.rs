//! Variables, and their declarations as KeOps aliases.

use std::fmt;

use keopsc_grammar::{Alias, Category, parse_alias};

use crate::base::{Error, Result, bad_input};
use crate::compiler::graph::{MAX_DIM, VarId, Varies};

/// How the shape of an array follows from those of the inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// The batch axes, the indices, and one axis of components.
    Vector,
    /// The same, with the components in K rows.
    Ranked(usize),
    /// The shape in which this variable was given.
    Like(VarId),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Variable {
    pub name: Option<String>,
    pub position: Option<usize>,
    pub varies: Varies,
    pub dim: usize,
    /// Set for a tangent or a cotangent, whose shape is not the caller's to choose.
    pub shape: Option<Shape>,
    /// An integer array is a variable for each of its limbs. They follow each other, and have one name.
    pub limb: Option<usize>,
}

impl Variable {
    /// Whether an array of this name binds it. A position is written as a number.
    pub fn answers_to(&self, name: &str) -> bool {
        self.name.as_deref() == Some(name)
            || self.position.is_some_and(|position| name.parse() == Ok(position))
    }

    /// Whether the user knows of it.
    pub fn is_visible(&self) -> bool {
        self.limb <= Some(0)
    }

    pub fn label(&self) -> String {
        self.name.clone().unwrap_or_else(|| self.position.unwrap_or_default().to_string())
    }

    pub fn check_dim(&self) -> Result<()> {
        if (1..=MAX_DIM).contains(&self.dim) {
            return Ok(());
        }
        Err(bad_input!("`{}` has dimension {}, which is not between 1 and {MAX_DIM}", self.label(), self.dim))
    }
}

/// As an alias.
impl fmt::Display for Variable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let role = describe_role(self.varies);
        match (&self.name, self.position) {
            (Some(name), _) => write!(f, "{name}={role}({})", self.dim),
            (None, position) => write!(f, "{role}({},{})", position.unwrap_or_default(), self.dim),
        }
    }
}

pub fn describe_role(varies: Varies) -> &'static str {
    match varies {
        Varies::I => "Vi",
        Varies::J => "Vj",
        Varies::PAIR => "Vij",
        _ => "Pm",
    }
}

pub fn varies_of(category: Category) -> Varies {
    match category {
        Category::I => Varies::I,
        Category::J => Varies::J,
        Category::Parameter => Varies::ONCE,
        Category::Pair => Varies::PAIR,
    }
}

/// The variables that are known before any array is seen.
#[derive(Clone, Debug, Default)]
pub struct Declarations {
    pub variables: Vec<Variable>,
    aliases: usize,
}

impl Declarations {
    pub fn add_alias(&mut self, text: &str) -> Result<()> {
        let Alias { name, position, dim, category } =
            parse_alias(text).map_err(|error| Error::syntax(error, text))?;
        let position = Some(position.unwrap_or(self.aliases));
        self.aliases += 1;
        self.add(Variable { name, position, varies: varies_of(category), dim, shape: None, limb: None })
    }

    /// Adds a variable, or finds that it is one that is there already.
    pub fn add(&mut self, new: Variable) -> Result<()> {
        new.check_dim()?;
        let same_name = |old: &Variable| new.name.is_some() && old.name == new.name;
        let found = self.variables.iter().position(same_name);
        let Some(index) =
            found.or_else(|| self.variables.iter().position(|old| old.position == new.position))
        else {
            self.variables.push(new);
            return Ok(());
        };
        let old = &mut self.variables[index];
        let names_agree = old.name.is_none() || new.name.is_none() || old.name == new.name;
        if !names_agree || (old.position, old.varies, old.dim) != (new.position, new.varies, new.dim) {
            let what = if found.is_some() {
                format!("`{}`", new.label())
            } else {
                format!("argument {}", new.position.unwrap_or_default())
            };
            return Err(bad_input!("{what} is declared twice: as `{old}`, and as `{new}`")
                .advise("give each variable one name, one position and one dimension"));
        }
        old.name = old.name.take().or(new.name);
        Ok(())
    }

    pub fn merge(&mut self, other: &Self) -> Result<()> {
        for variable in &other.variables {
            // Two lists may give one variable different places; the first list's stands.
            let mut variable = variable.clone();
            if let Some(old) =
                self.variables.iter().find(|old| old.name.is_some() && old.name == variable.name)
            {
                variable.position = old.position;
            } else if variable.name.is_some()
                && self.variables.iter().any(|old| old.position == variable.position)
            {
                variable.position =
                    self.variables.iter().filter_map(|old| old.position?.checked_add(1)).max();
            }
            self.add(variable)?;
        }
        self.aliases = self.aliases.max(self.variables.len());
        Ok(())
    }
}
