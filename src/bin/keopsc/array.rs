//! An array as the user gave it, before the type of the computation is known.

use ndarray::ArrayD;

#[derive(Debug, PartialEq)]
pub enum Values {
    F32(ArrayD<f32>),
    F64(ArrayD<f64>),
}

/// Where an array came from. That decides how strictly its shape and its precision are meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    FloatNpy,
    IntegerNpy,
    Table,
    CommandLine,
}

#[derive(Debug, PartialEq)]
pub struct Array {
    pub values: Values,
    pub origin: Origin,
}

impl Array {
    pub fn shape(&self) -> &[usize] {
        match &self.values {
            Values::F32(values) => values.shape(),
            Values::F64(values) => values.shape(),
        }
    }

    pub fn is_text(&self) -> bool {
        matches!(self.origin, Origin::Table | Origin::CommandLine)
    }

    /// Whether this is a text file with no numbers, and so of unknown width.
    pub fn is_blank(&self) -> bool {
        self.origin == Origin::Table && self.shape().contains(&0)
    }

    pub fn to_f64(&self) -> ArrayD<f64> {
        match &self.values {
            Values::F32(values) => values.mapv(f64::from),
            Values::F64(values) => values.clone(),
        }
    }
}

/// A shape as NumPy prints it.
pub fn shape_text(shape: &[usize]) -> String {
    let lengths: Vec<String> = shape.iter().map(usize::to_string).collect();
    format!("({}{})", lengths.join(", "), if shape.len() == 1 { "," } else { "" })
}
