//! Builds the reduction that the options describe, and its derivatives.

use keopsc::{Axis, Pruning, Reduce, Reduction};
use keopsc_grammar::Alias;

use crate::failure::Result;
use crate::options::{FormulaOptions, Over, PruningOptions};
use crate::source;

pub struct Formula {
    pub reduction: Reduction,
    /// All the text in which the user may have named a variable.
    names: String,
    /// Each with its position.
    aliases: Vec<(usize, Alias)>,
}

impl Formula {
    pub fn new(options: &FormulaOptions) -> Result<Self> {
        let reduce = Reduce::from_name(&options.reduce, options.k)?;
        let formula = text_of(options.formula.as_deref().unwrap_or_default())?;
        let weight = options.weight.as_deref().map(text_of).transpose()?;
        let mut reduction = match &weight {
            Some(weight) => Reduction::weighted(reduce, &formula, weight)?,
            None => Reduction::new(reduce, &formula)?,
        };
        reduction = match options.over {
            Over::J => reduction,
            Over::I => reduction.over(Axis::I),
            Over::Ij => reduction.over_both()?,
        };
        if options.exclude_self {
            reduction = reduction.excluding_self();
        }
        if let Some(scheme) = options.sum {
            reduction = reduction.sum_scheme(scheme);
        }
        if let Some(precision) = options.precision {
            reduction = reduction.precision(precision);
        }
        if !options.var.is_empty() {
            reduction = reduction.declare(options.var.iter().map(String::as_str))?;
        }
        let aliases = options.var.iter().enumerate().filter_map(|(place, text)| {
            let alias = keopsc_grammar::parse_alias(text).ok()?;
            Some((alias.position.unwrap_or(place), alias))
        });
        let names = [formula, weight.unwrap_or_default(), options.var.concat()].concat();
        Ok(Self { reduction, names, aliases: aliases.collect() })
    }

    /// A reduction whose variables are all declared, and of which no derivative is taken.
    pub fn of(reduction: Reduction) -> Self {
        Self { reduction, names: String::new(), aliases: Vec::new() }
    }

    pub fn pruned(mut self, options: &PruningOptions) -> Result<Self> {
        if let Some(tolerance) = options.tol {
            self.reduction = self.reduction.tolerance(tolerance)?;
        }
        self.reduction = self.reduction.accuracy(options.accuracy.unwrap_or(0.0))?;
        if options.no_prune {
            self.reduction = self.reduction.pruning(Pruning::Never);
        }
        Ok(self)
    }

    /// The declared name of a variable that is given by its position, and any other name as it is.
    pub fn declared_name<'a>(&'a self, name: &'a str) -> &'a str {
        self.alias(name).and_then(|alias| alias.name.as_deref()).unwrap_or(name)
    }

    pub fn declared_dim(&self, name: &str) -> Option<usize> {
        self.alias(name).map(|alias| alias.dim)
    }

    fn alias(&self, name: &str) -> Option<&Alias> {
        let is_it = |(position, alias): &&(usize, Alias)| {
            name.parse() == Ok(*position) || alias.name.as_deref() == Some(name)
        };
        self.aliases.iter().find(is_it).map(|(_, alias)| alias)
    }

    /// Keeps the variables that derivatives add from taking this name.
    pub fn reserve(&mut self, name: &str) {
        self.names += name;
    }

    /// The gradients by these variables, and the name of their cotangent.
    pub fn gradient(&self, variables: &[String]) -> Result<(Reduction, String)> {
        let cotangent = self.unused_name("cotangent");
        let reduction = self.reduction.clone().gradient(variables.iter().map(String::as_str), &cotangent)?;
        Ok((reduction, cotangent))
    }

    /// The derivative along tangents of these variables, and the names of the tangents.
    pub fn directional(&self, variables: &[&str]) -> Result<(Reduction, Vec<String>)> {
        let stem = self.unused_name("tangent_");
        let tangents: Vec<String> = variables.iter().map(|variable| format!("{stem}{variable}")).collect();
        let pairs = variables.iter().copied().zip(tangents.iter().map(String::as_str));
        Ok((self.reduction.clone().directional(pairs)?, tangents))
    }

    fn unused_name(&self, wish: &str) -> String {
        let mut name = wish.to_owned();
        while self.names.contains(&name) {
            name.push('_');
        }
        name
    }
}

/// The argument itself, or the content of the file that `@FILE` names.
pub fn text_of(argument: &str) -> Result<String> {
    argument
        .strip_prefix('@')
        .map_or_else(|| Ok(argument.to_owned()), |path| source::text_file(path.as_ref()))
}
