"""Regression by a Gaussian process."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import RegressorMixin
from sklearn.utils.validation import check_is_fitted

from .. import _native
from .._engine import Engine, resolve
from ..solve import Kernel
from ._base import KernelEstimator, seed_of, stated


class GaussianProcessRegressor(RegressorMixin, KernelEstimator):
    """y = mean + f(x) + noise, where f has the covariance variance·k. It computes in float64.

    What is "auto", and every parameter of the kernel that is not stated, is learned by marginal likelihood. Deviations,
    covariances and samples are those of new observations, unless `noise=False` asks for those of f.

    Args:
        kernel: A name or a formula, as for `keopsc.solve.Kernel`.
        method: "cholesky", "vecchia", or "iterative", which is exact too. "auto" chooses by the number of points.
        sigma: The kernel's width, or one for each feature. "auto" gives each its own if the likelihood gains enough.
        kernel_params: Other parameters that are stated.
        start: Values from which parameters are learned. Each keeps its sign.
        noise: Its variance, or one for each training point. New observations then have none.
        fit_intercept: Whether the mean is that of y, or 0.
        n_neighbors: Those of a point in Vecchia's likelihood.
        accuracy: Lets the iterative method's products interpolate, as in `keopsc.Reduction`.
        random_state: For the order of the points and the probes. The default is a fixed seed.
        engine: A `keopsc.Engine`, or the name of a device.

    Attributes:
        model_: The fitted `keopsc.solve.Model`.
        kernel_, variance_, noise_, method_: As stated, learned or chosen.
        log_marginal_likelihood_value_: Of y in its own units.
        log_marginal_likelihood_error_: Its standard error, which is 0 but for the iterative method.
        n_iter_, costs_: The steps taken, and the memory.
    """

    def __init__(
        self,
        kernel: str | Kernel = "matern:1.5",
        *,
        method: str = "auto",
        sigma: Any = "auto",
        kernel_params: Mapping[str, Any] | None = None,
        start: Mapping[str, Any] | None = None,
        variance: float | str = "auto",
        noise: Any = "auto",
        fit_intercept: bool = True,
        n_neighbors: int = 31,
        max_iter: int = 200,
        accuracy: float | None = None,
        random_state: Any = 0,
        engine: Engine | str | None = None,
    ) -> None:
        self.kernel = kernel
        self.method = method
        self.sigma = sigma
        self.kernel_params = kernel_params
        self.start = start
        self.variance = variance
        self.noise = noise
        self.fit_intercept = fit_intercept
        self.n_neighbors = n_neighbors
        self.max_iter = max_iter
        self.accuracy = accuracy
        self.random_state = random_state
        self.engine = engine

    def fit(self, X: Any, y: Any) -> GaussianProcessRegressor:
        X, y = self._regression_data(X, y)
        noise = stated("noise", self.noise)
        settings = {
            name: getattr(self, name) for name in ("method", "fit_intercept", "n_neighbors", "max_iter", "accuracy")
        }
        settings |= {"variance": stated("variance", self.variance), "seed": seed_of(self.random_state)}
        settings["noise"] = None if noise is None else np.asarray(noise, float).ravel().tolist()
        kernel = self._kernel(stated("sigma", self.sigma), self.start)
        self.model_ = self._model(*_native.fit_process(resolve(self.engine), kernel, (X, y), settings))
        process = self.model_.process
        assert process is not None
        self.X_train_, self.y_train_, self._settings = X.copy(), y.copy(), settings | {"method": process.method}
        self.kernel_ = Kernel(
            self.kernel._source[0] if isinstance(self.kernel, Kernel) else self.kernel, **self.model_.kernel.params
        )
        self.variance_, self.noise_, self.method_ = process.variance, process.noise, process.method
        self.log_marginal_likelihood_value_ = process.log_likelihood
        self.log_marginal_likelihood_error_ = process.standard_error
        return self

    def predict(self, X: Any, return_std: bool = False, return_cov: bool = False, *, noise: bool = True) -> Any:
        """The means, and if they are asked for, the standard deviations or the covariance."""
        if return_std and return_cov:
            raise RuntimeError("At most one of return_std or return_cov can be requested.")
        X = self._points(X)
        results = [self.model_.predict(X, engine=self.engine)]
        if return_std:
            results.append(self.model_.std(X, noise=noise, engine=self.engine))
        if return_cov and (process := self.model_.process):
            results.append(
                self.model_.covariance(X, noise=noise, engine=self.engine)[..., None] * np.square(process.scales)
            )
        shaped = tuple(result[..., 0] if self._is_flat else result for result in results)
        return shaped if len(shaped) > 1 else shaped[0]

    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0, *, noise: bool = True) -> NDArray[Any]:
        """Joint samples, of shape (rows, n_samples), or (rows, outputs, n_samples)."""
        X = self._points(X)
        samples = self.model_.sample(X, n_samples, seed=seed_of(random_state), noise=noise, engine=self.engine)
        return samples[:, 0] if self._is_flat else samples

    def log_marginal_likelihood(self, theta: Any = None, eval_gradient: bool = False) -> Any:
        """The likelihood of the training data, and if it is asked for, its gradient by theta.

        theta has the logarithms of the variance, of each value in `kernel_.params`, and of the noise. With a noise
        for each point, the last is that of a factor on them. The default is the fitted one.
        """
        check_is_fitted(self)
        params, is_by_point = self.kernel_.params, len(self._settings["noise"] or ()) > 1
        values = np.concatenate([[self.variance_], *params.values(), [1.0 if is_by_point else self.noise_]])
        if theta is not None:
            if np.shape(theta) != values.shape:
                raise ValueError(f"`theta` has shape {np.shape(theta)}, and must have shape {values.shape}")
            values = np.copysign(np.exp(theta), values)
        parts = np.split(values[1:], np.cumsum([len(value) for value in params.values()], dtype=int))
        kernel = Kernel(self.kernel_._source[0], **dict(zip(params, parts, strict=False)))._native
        arrays, at = (self.X_train_, self.y_train_), (values[0], values[-1])
        value, gradient = _native.process_likelihood(resolve(self.engine), kernel, arrays, self._settings, at)
        return (value, np.array(gradient)) if eval_gradient else value

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
