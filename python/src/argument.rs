//! The value of a variable: an array, a sparse matrix, or Python's own numbers.

use keopsc::half::f16;
use keopsc::ndarray::{ArrayView0, ArrayView1};
use keopsc::{Float, Operand};
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt, PyList, PyTuple};

use crate::array::{Array, Element, bad_type, is_numpy_scalar, not_floats};
use crate::error::{Result, bad_value};

/// The value of a variable. Python's own numbers take the precision of the arrays.
pub enum Argument {
    Number(f64),
    /// Beside an integer array, a whole number keeps all its digits.
    Whole(i64),
    Numbers(Vec<f64>),
    Array(Array),
    Sparse(Box<keopsc::SparseRows>),
}

impl Argument {
    pub fn read(name: &str, object: &Bound<'_, PyAny>) -> Result<Self> {
        match Self::read_for(name, object, None)? {
            Self::Array(array) if !array.element.is_float() => Err(not_floats(name, array.element.name())),
            argument => Ok(argument),
        }
    }

    /// As [`Array::read_for`]. It takes integers too, which are read on the host.
    pub fn read_for(name: &str, object: &Bound<'_, PyAny>, stream: Option<usize>) -> Result<Self> {
        if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
            let numbers = object
                .extract()
                .map_err(|_| bad_type(format!("`{name}` must be an array, or a flat list of numbers")))?;
            return Ok(Self::Numbers(numbers));
        }
        let is_number = object.is_instance_of::<PyFloat>()
            || object.is_instance_of::<PyInt>()
            || is_numpy_scalar(object)? && object.getattr("dtype")?.getattr("kind")?.ne("c")?;
        if is_number {
            return Ok(Self::Number(
                object.extract().map_err(|_| bad_type(format!("`{name}` must be a real number")))?,
            ));
        }
        let array = Array::read_for(name, object, stream)?;
        match array.element {
            // Read again, so that keopsc's own stream waits for it.
            element if !element.is_float() && array.gpu().is_some() => {
                Ok(Self::Array(Array::read(name, object)?.downloaded(object.py())?))
            }
            Element::F16 if array.gpu().is_some() => Err(not_floats(name, "float16")),
            _ => Ok(Self::Array(array)),
        }
    }

    /// The same for a solver, which also takes SciPy's sparse matrices.
    pub fn read_points(name: &str, object: &Bound<'_, PyAny>) -> Result<Self> {
        if !object.hasattr("tocsr")? {
            return Self::read(name, object);
        }
        let rows = object.call_method1("tocsr", (true,))?;
        rows.call_method0("sum_duplicates")?;
        let read = |part: &str, dtype: Element| {
            Array::read(name, &rows.getattr(part)?.call_method1("astype", (dtype.name(),))?)
        };
        let indices = |part| {
            read(part, Element::I64)
                .map(|own| own.view::<i64>().iter().map(|&index| index as usize).collect())
        };
        let (values, (_, width)) = (
            read("data", Element::F64)?.view::<f64>().iter().copied().collect(),
            rows.getattr("shape")?.extract::<(usize, _)>()?,
        );
        Ok(Self::Sparse(Box::new(keopsc::SparseRows::new(
            width,
            indices("indptr")?,
            indices("indices")?,
            values,
        )?)))
    }

    pub fn rows(&self) -> usize {
        match self {
            Self::Number(_) | Self::Whole(_) => 0,
            Self::Numbers(numbers) => numbers.len(),
            Self::Array(array) => array.shape.first().copied().unwrap_or(0),
            Self::Sparse(rows) => rows.shape()[0],
        }
    }

    /// If it is an array of floats.
    pub fn array(&self) -> Option<&Array> {
        if let Self::Array(array) = self
            && array.element.is_float()
        {
            Some(array)
        } else {
            None
        }
    }

    pub fn holds_integers(&self) -> bool {
        matches!(self, Self::Array(array) if !array.element.is_float())
    }

    /// Whether f32 keeps the digits of all its values.
    pub fn fits_f32(&self) -> bool {
        let holds = |&value: &f64| keopsc::Dtype::F32.holds(value);
        match self {
            Self::Number(number) => holds(number),
            Self::Numbers(numbers) => numbers.iter().all(holds),
            Self::Whole(_) | Self::Sparse(_) => false,
            Self::Array(array) => {
                array.element != Element::F64 || array.gpu().is_none() && array.view().iter().all(holds)
            }
        }
    }

    /// A list is rounded to the arrays' type, but not so far that it loses digits before the point.
    pub fn check_list_in_f32(&self, name: &str) -> Result<()> {
        let is_lost = |value: &&f64| {
            (2f64.powi(24)..2f64.powi(64)).contains(&value.abs()) && !keopsc::Dtype::F32.holds(**value)
        };
        let Self::Numbers(numbers) = self else { return Ok(()) };
        numbers.iter().find(is_lost).map_or(Ok(()), |value| {
            Err(bad_value(format!("{value} in `{name}` would lose digits in the arrays' float32: use float64 arrays, or subtract an offset")))
        })
    }

    pub fn operand<T: Float>(&self) -> Result<Operand<'_, T>> {
        Ok(match self {
            Self::Number(number) => T::from_f64(*number).into(),
            Self::Whole(whole) => Operand::integers(
                ArrayView0::from_shape((), std::slice::from_ref(whole)).expect("it is one number"),
            ),
            Self::Numbers(numbers) => Operand::converted(ArrayView1::from(numbers)),
            Self::Sparse(rows) => (&**rows).into(),
            Self::Array(Array { buffer: Some(buffer), shape, strides, element, .. }) => match element {
                _ if *element == Element::of::<T>() => Operand::on_device(buffer, shape, strides)?,
                // Only a solver's arrays may differ in their types.
                Element::F32 => Operand::<f32>::on_device(buffer, shape, strides)?.converted_on_host()?,
                _ => Operand::<f64>::on_device(buffer, shape, strides)?.converted_on_host()?,
            },
            Self::Array(array) => match array.element {
                element if element == Element::of::<T>() => array.view::<T>().into(),
                Element::F16 => Operand::converted(array.view::<f16>()),
                Element::F32 => Operand::converted(array.view::<f32>()),
                Element::F64 => Operand::converted(array.view::<f64>()),
                // Any float type holds the short ones, and is faster.
                Element::Bool | Element::U8 => Operand::converted(array.view::<u8>()),
                Element::I8 => Operand::converted(array.view::<i8>()),
                Element::U16 => Operand::converted(array.view::<u16>()),
                Element::I16 => Operand::converted(array.view::<i16>()),
                Element::U32 => Operand::integers(array.view::<u32>()),
                Element::I32 => Operand::integers(array.view::<i32>()),
                Element::U64 => Operand::integers(array.view::<u64>()),
                Element::I64 => Operand::integers(array.view::<i64>()),
            },
        })
    }
}

/// The first of the arrays, once it is checked that all have its dtype and its device.
pub fn check_alike<'a>(arrays: impl IntoIterator<Item = (&'a str, &'a Array)>) -> Result<Option<&'a Array>> {
    let mut arrays = arrays.into_iter();
    let place = |array: &Array| array.gpu().map(|gpu| gpu.ordinal());
    let Some((first_name, first)) = arrays.next() else { return Ok(None) };
    for (name, array) in arrays {
        if array.element != first.element {
            let (ours, theirs) = (array.element.name(), first.element.name());
            return Err(bad_type(format!(
                "`{name}` has dtype {ours}, and `{first_name}` has {theirs}: the arrays must have one dtype"
            )));
        }
        if place(array) != place(first) {
            let [ours, theirs] = [array, first]
                .map(|array| place(array).map_or("the host".into(), |ordinal| format!("GPU {ordinal}")));
            return Err(bad_value(format!(
                "`{name}` is on {ours}, and `{first_name}` is on {theirs}: the arrays must be on one device"
            )));
        }
    }
    Ok(Some(first))
}

/// Whether arrays like this one are computed with in `f32`.
pub fn is_single(array: Option<&Array>) -> bool {
    array.is_some_and(|array| array.element != Element::F64)
}
