//! `keopsc._native`, the bridge from the Python package to the keopsc crate. `keopsc/_native.pyi` describes it.

mod argument;
mod array;
mod call;
mod cuda_interface;
mod device_array;
mod dlpack;
mod engine;
mod error;
mod model;
mod pairs;
mod routine;
mod search;
mod solve;
mod stream;
mod warnings;
mod xla;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    warnings::install();
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("KeopscWarning", module.py().get_type::<warnings::KeopscWarning>())?;
    module.add_class::<device_array::DeviceArray>()?;
    module.add_class::<engine::Engine>()?;
    module.add_class::<engine::KernelTimer>()?;
    module.add_class::<model::Kernel>()?;
    module.add_class::<model::Model>()?;
    module.add_class::<pairs::PairList>()?;
    module.add_class::<search::Search>()?;
    module.add_class::<routine::Plan>()?;
    module.add_class::<routine::Routine>()?;
    module.add_class::<solve::cholesky::Cholesky>()?;
    module.add_class::<solve::operator::Operator>()?;
    module.add_class::<solve::regression::Fit>()?;
    module.add_class::<solve::sinkhorn::Coupling>()?;
    module.add_function(wrap_pyfunction!(call::after_fork, module)?)?;
    module.add_function(wrap_pyfunction!(call::before_fork, module)?)?;
    module.add_function(wrap_pyfunction!(cuda_interface::gpu_holding, module)?)?;
    module.add_function(wrap_pyfunction!(engine::gpu_count, module)?)?;
    module.add_function(wrap_pyfunction!(xla::forget_xla_calls, module)?)?;
    module.add_function(wrap_pyfunction!(xla::xla_handlers, module)?)?;
    module.add_function(wrap_pyfunction!(solve::learn::estimate, module)?)?;
    module.add_function(wrap_pyfunction!(solve::learn::fit_process, module)?)?;
    module.add_function(wrap_pyfunction!(solve::learn::process_likelihood, module)?)?;
    module.add_function(wrap_pyfunction!(solve::system::solve_system, module)?)?;
    module.add_function(wrap_pyfunction!(solve::sinkhorn::sinkhorn, module)?)
}
