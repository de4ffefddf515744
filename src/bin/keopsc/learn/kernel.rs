//! The kernel that the options describe.

use std::path::Path;

use keopsc::solve::Kernel;
use keopsc::{Reduce, Reduction};
use keopsc_grammar::Category;

use crate::array::shape_text;
use crate::failure::{Failure, Result, bad_input};
use crate::formula::text_of;
use crate::inputs::check_distinct;
use crate::options::{Binding, PreparedFitOptions};
use crate::source;

pub fn parse(text: &str, sigma: &[f64], params: &[Binding], starts: &[Binding]) -> Result<Kernel> {
    check_distinct(&[params, starts].concat(), "values")?;
    let mut kernel: Kernel = text_of(text)?.parse()?;
    if !sigma.is_empty() {
        if params.iter().chain(starts).any(|param| param.name == "sigma") {
            return Err(
                Failure::input("`sigma` is set by both --sigma and --p or --start").fix("set it once")
            );
        } else if let Some(sigma) = sigma.iter().find(|&&sigma| sigma <= 0.0) {
            return Err(bad_input!("--sigma must be above 0, not {sigma}"));
        }
        kernel = kernel.param("sigma", sigma);
    }
    for Binding { name, source } in params {
        kernel = kernel.param(name, &vector(&format!("the parameter `{name}`"), source)?);
    }
    for Binding { name, source } in starts {
        kernel = kernel.start(name, &vector(&format!("the parameter `{name}`"), source)?);
    }
    Ok(kernel)
}

pub fn vector(what: &str, source: &Path) -> Result<Vec<f64>> {
    let array = source::array(source)?;
    if array.shape.iter().filter(|&&len| len > 1).count() > 1 {
        let shape = shape_text(&array.shape);
        return Err(bad_input!("{what} has shape {shape}")
            .fix("give a number or a vector; a matrix goes row after row"));
    }
    Ok(array.values().collect())
}

/// A fit whose sizes are known, though its arrays and the values of its parameters are not.
pub struct PreparedFit {
    pub kernel: Kernel,
    pub dim: usize,
    pub outputs: usize,
}

impl PreparedFit {
    /// `None` if the options name no kernel. A parameter may be given by an alias in place of a value.
    pub fn new(options: &PreparedFitOptions, params: &[Binding], aliases: &[String]) -> Result<Option<Self>> {
        let Some((text, dim)) = options.kernel.as_ref().zip(options.dim) else { return Ok(None) };
        let mut kernel = parse(text, options.sigma.as_slice(), params, &[])?;
        for text in aliases {
            match keopsc_grammar::parse_alias(text) {
                Ok(keopsc_grammar::Alias {
                    name: Some(name),
                    category: Category::Parameter,
                    dim: len @ ..=0xff_ffff,
                    ..
                }) => {
                    kernel = kernel.param(&name, &vec![1.0; len]);
                }
                _ => {
                    return Err(bad_input!("`{text}` does not declare a parameter of the kernel")
                        .fix("declare one as in --var 'l=Pm(1)'; --dim gives the dimension of x and y"));
                }
            }
        }
        Ok(Some(Self { kernel, dim, outputs: options.outputs }))
    }

    /// The reduction that evaluates the kernel's matrix.
    pub fn entries(&self) -> Result<Reduction> {
        let params = self.kernel.params().map(|(name, value)| format!("{name}=Pm({})", value.len()));
        let points = [format!("x=Vi({})", self.dim), format!("y=Vj({})", self.dim)];
        Ok(Reduction::new(Reduce::None, self.kernel.text())?.declare(points.into_iter().chain(params))?)
    }
}
