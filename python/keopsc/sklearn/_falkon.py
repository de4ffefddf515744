"""Regression and classification by Falkon."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import check_array
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from .. import _native
from .._engine import Engine, resolve
from .._inputs import keeping_digits
from ..solve import Kernel, Model
from ._base import ARRAYS, KernelEstimator, seed_of, stated

# The settings that a pickle of model format 1 lacks, as that release behaved.
_FORMAT_1 = {"fit_intercept": False, "standardize": False, "centers": "random", "method": "auto", "accuracy": None}


class _Falkon(KernelEstimator):
    def __init__(
        self,
        kernel: str | Kernel = "gaussian",
        *,
        sigma: Any = "auto",
        kernel_params: Mapping[str, Any] | None = None,
        penalty: float | str = "auto",
        fit_intercept: bool = True,
        standardize: bool | str = "auto",
        n_centers: int | str = "auto",
        centers: Any = "random",
        method: str = "auto",
        max_iter: int = 100,
        tol: float | None = None,
        jitter: float | None = None,
        accuracy: float | None = None,
        random_state: Any = None,
        engine: Engine | str | None = None,
    ) -> None:
        self.kernel = kernel
        self.sigma = sigma
        self.kernel_params = kernel_params
        self.penalty = penalty
        self.fit_intercept = fit_intercept
        self.standardize = standardize
        self.n_centers = n_centers
        self.centers = centers
        self.method = method
        self.max_iter = max_iter
        self.tol = tol
        self.jitter = jitter
        self.accuracy = accuracy
        self.random_state = random_state
        self.engine = engine

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_FORMAT_1 | state)

    def _centres(self, count: int, weights: NDArray[Any] | None, seed: int) -> dict[str, Any]:
        if not isinstance(self.centers, str):
            centres = self.centers.toarray() if sparse.issparse(self.centers) else np.asarray(self.centers)
            if centres.ndim == 1 and centres.dtype.kind in "iu":
                return {"center_rows": centres.tolist()}
            centres = check_array(centres, dtype=np.float64, input_name="centers")
            return {"center_points": (centres.shape, centres.ravel().tolist())}
        if self.centers not in ("random", "kmeans"):
            raise ValueError(f"`centers` must be 'random', 'kmeans', rows or points, not {self.centers!r}")
        settings: dict[str, Any] = {"kmeans": self.centers == "kmeans"}
        if (wanted := stated("n_centers", self.n_centers)) is not None:
            if not isinstance(wanted, numbers.Integral) or wanted < 1:
                raise ValueError(f"`n_centers` must be 'auto' or a whole number of at least 1, not {wanted!r}")
            rows = np.arange(count) if weights is None else np.flatnonzero(weights)
            if len(rows) > wanted:
                rows = np.sort(np.random.default_rng(seed).choice(rows, int(wanted), replace=False))
            settings["center_rows"] = rows.tolist()
        return settings

    def _fit(self, X: Any, y: NDArray[Any], weights: NDArray[Any] | None, **settings: Any) -> dict[str, Any]:
        # With a mean of 1, a weight of k counts as k copies of its row.
        weights, seed = None if weights is None else weights / weights.mean(), seed_of(self.random_state)
        is_scale = isinstance(self.sigma, str) and self.sigma == "scale"
        kernel = self._kernel(_spread(X, weights) if is_scale else stated("sigma", self.sigma))
        settings |= {name: stated(name, getattr(self, name)) for name in ("penalty", "standardize")}
        settings |= {
            name: getattr(self, name) for name in ("fit_intercept", "method", "max_iter", "tol", "jitter", "accuracy")
        }
        settings |= self._centres(X.shape[0], weights, seed)
        native, facts = _native.estimate(resolve(self.engine), kernel, (X, y, weights), settings | {"seed": seed})
        model = self._model(native, facts)
        self.models_: list[Model] = [model]
        self.center_indices_, self.penalty_ = np.array(facts["center_rows"], np.int64), facts["penalty"]
        sigma = model.kernel.params.get("sigma")
        scale = 1.0 if model.scaling is None else model.scaling[1]
        self.sigma_ = None if sigma is None else np.squeeze(np.array(sigma) * scale)[()]
        return facts

    def _scores(self, X: Any) -> NDArray[Any]:
        X = self._points(X)
        return np.hstack([model.predict(X, engine=self.engine) for model in self.models_])


def _weights(sample_weight: Any, count: int) -> NDArray[Any] | None:
    if sample_weight is None:
        return None
    if isinstance(sample_weight, numbers.Real):
        sample_weight = np.full(count, sample_weight)
    weights = check_array(sample_weight, dtype=np.float64, ensure_2d=False, input_name="sample_weight")
    if weights.shape != (count,):
        raise ValueError(f"`sample_weight` has shape {weights.shape}, and must have shape ({count},)")
    if (weights < 0).any() or not weights.any():
        raise ValueError("`sample_weight` must have no negative weight, and at least one weight that is not zero")
    return weights


def _spread(X: Any, weights: NDArray[Any] | None) -> float:
    """The sigma of the Gaussian exp(-|x - y|² / total variance). It reads X in pieces, since X may be a mapped file."""
    weights = np.ones(X.shape[0]) if weights is None else weights
    step = max(1, (1 << 20) // X.shape[1])
    pieces = [slice(start, start + step) for start in range(0, X.shape[0], step)]

    def read(piece: slice) -> Any:
        return X[piece].toarray() if sparse.issparse(X) else X[piece]

    mean = sum(weights[piece] @ read(piece) for piece in pieces) / X.shape[0]
    variance = sum(weights[piece] @ np.square(read(piece) - mean).sum(axis=1) for piece in pieces) / X.shape[0]
    return float(np.sqrt(variance / 2)) or 1.0


class FalkonRegressor(RegressorMixin, _Falkon):
    """Kernel ridge regression on centres. It minimises the mean squared error plus penalty·|f|².

    A setting that is "auto" is chosen by leave-one-out error. One that is stated is in the data's own units. float32
    data gives float32 predictions, unless y would lose digits. X may be sparse.

    Args:
        kernel: A name or a formula, as for `keopsc.solve.Kernel`.
        sigma: The kernel's width, or one for each feature. "scale" takes the root of half the data's total variance.
        kernel_params: Its other parameters.
        standardize: Whether to standardise the features. "auto" tries that where no stated number has their units.
        n_centers: How many centres. "auto" takes 1000, and up to 4000 while that gains. Memory grows with its square.
        centers: "random", "kmeans", the numbers of rows, or points.
        method, max_iter, tol, jitter, accuracy: As in `keopsc.solve.Falkon`.
        engine: A `keopsc.Engine`, or the name of a device.

    Attributes:
        models_: The fitted `keopsc.solve.Model`, in a list.
        sigma_, penalty_: As stated or chosen, in the data's own units.
        validation_score_: The score on rows that were left out, or None where that would take a second large fit.
        center_indices_: The rows that are the centres, if they are rows.
        n_iter_, costs_: The iterations taken, and the memory.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> FalkonRegressor:
        X, y = self._regression_data(X, y)
        scores = self._fit(X, y, _weights(sample_weight, len(y)))["validation"]
        self.validation_score_ = scores and 1 - scores[2]
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        scores = self._scores(X)
        return scores[:, 0] if self._is_flat else scores

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class FalkonClassifier(ClassifierMixin, _Falkon):
    """Classifies by regression on targets of -1 and 1, one class against the rest.

    With `loss="logistic"` it fits the multinomial logistic loss instead, and has `predict_proba`. `class_weight` is a
    weight for each label, or "balanced". The other arguments and the attributes are those of `FalkonRegressor`.
    """

    def __init__(
        self,
        kernel: str | Kernel = "gaussian",
        *,
        loss: str = "squared",
        class_weight: Mapping[Any, float] | str | None = None,
        sigma: Any = "auto",
        kernel_params: Mapping[str, Any] | None = None,
        penalty: float | str = "auto",
        fit_intercept: bool = True,
        standardize: bool | str = "auto",
        n_centers: int | str = "auto",
        centers: Any = "random",
        method: str = "auto",
        max_iter: int = 100,
        tol: float | None = None,
        jitter: float | None = None,
        accuracy: float | None = None,
        random_state: Any = None,
        engine: Engine | str | None = None,
    ) -> None:
        super().__init__(
            kernel,
            sigma=sigma,
            kernel_params=kernel_params,
            penalty=penalty,
            fit_intercept=fit_intercept,
            standardize=standardize,
            n_centers=n_centers,
            centers=centers,
            method=method,
            max_iter=max_iter,
            tol=tol,
            jitter=jitter,
            accuracy=accuracy,
            random_state=random_state,
            engine=engine,
        )
        self.loss = loss
        self.class_weight = class_weight

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"class_weight": None} | state)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> FalkonClassifier:
        if self.loss not in ("squared", "logistic"):
            raise ValueError(f"`loss` must be 'squared' or 'logistic', not {self.loss!r}")
        X, y = validate_data(self, keeping_digits("X", X), y, **ARRAYS)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("`y` has only one class, and a classifier needs at least two")
        columns = np.arange(1 if len(self.classes_) == 2 else 0, len(self.classes_))
        signs = np.where(labels[:, None] == columns, np.float32(1), np.float32(-1))
        weights = self._weighted(y, labels, _weights(sample_weight, len(y)))
        scores = self._fit(X, signs, weights, classifier=True, logistic=self.loss == "logistic")["validation"]
        self.validation_score_ = scores and 1 - scores[0]
        return self

    def _weighted(self, y: NDArray[Any], labels: NDArray[Any], weights: NDArray[Any] | None) -> NDArray[Any] | None:
        if self.class_weight is None:
            return weights
        weights = np.ones(len(y)) if weights is None else weights
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            masses = np.bincount(labels, weights)
            return weights / np.where(masses > 0, masses, 1)[labels]
        return _weights(weights * compute_class_weight(self.class_weight, classes=self.classes_, y=y)[labels], len(y))

    def decision_function(self, X: Any) -> NDArray[Any]:
        scores = self._scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: Any) -> NDArray[Any]:
        scores = self.decision_function(X)
        return self.classes_[(scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(axis=1)]

    @available_if(lambda self: self.loss == "logistic")
    def predict_proba(self, X: Any) -> NDArray[Any]:
        odds = self._scores(X)
        logs = np.hstack([np.zeros_like(odds), odds]) if odds.shape[1] == 1 else odds
        # A pickle of model format 1 has a model for each class against the rest.
        logs = -np.logaddexp(0, -logs) if len(self.models_) > 1 else logs
        return np.exp(logs - np.logaddexp.reduce(logs, axis=1, keepdims=True))
