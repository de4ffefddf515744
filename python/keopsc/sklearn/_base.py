"""What the estimators share."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from .. import _native
from .._engine import Costs
from .._inputs import keeping_digits
from ..solve import Kernel, Model, Outcome
from ..solve._model import listed

ARRAYS: dict[str, Any] = {"dtype": [np.float64, np.float32], "accept_sparse": "csr"}


def stated(name: str, value: Any) -> Any:
    """None for a setting that is to be chosen."""
    if isinstance(value, str) and value != "auto":
        raise ValueError(f"`{name}` cannot be {value!r}: give a value, or 'auto'")
    return None if isinstance(value, str) else value


def seed_of(random_state: Any) -> int:
    return int(check_random_state(random_state).randint(2**31 - 1))


class KernelEstimator(BaseEstimator):
    def _kernel(self, sigma: Any, starts: Mapping[str, Any] | None = None) -> _native.Kernel:
        kernel = self.kernel if isinstance(self.kernel, Kernel) else Kernel(self.kernel)
        name, params = kernel._source[0], dict(kernel._source[1]) | dict(self.kernel_params or {})
        if sigma is not None and re.search(r"\bsigma\b", kernel.formula):
            params.setdefault("sigma", sigma)
        for both in params.keys() & (starts or {}):
            raise ValueError(f"`{both}` has a stated value, so it cannot have a start too")
        return _native.Kernel(name, listed(params), listed(starts or {}))

    def _regression_data(self, X: Any, y: Any) -> tuple[Any, Any]:
        X, y = keeping_digits("X", X), keeping_digits("y", y)
        X, y = validate_data(self, X, y, multi_output=True, y_numeric=True, **ARRAYS)
        y = check_array(y, dtype=ARRAYS["dtype"], ensure_2d=False, input_name="y")
        self._is_flat = y.ndim == 1
        return X, y

    def _points(self, X: Any) -> Any:
        check_is_fitted(self)
        return validate_data(self, keeping_digits("X", X), reset=False, **ARRAYS)

    def _model(self, native: _native.Model, facts: dict[str, Any]) -> Model:
        outcome = Outcome(*facts["outcome"])
        self.n_iter_, self.costs_ = max(1, outcome.iterations), Costs(**facts["costs"])
        if not outcome.converged:
            warnings.warn(outcome.message, ConvergenceWarning, stacklevel=4)
        names = list(getattr(self, "feature_names_in_", []))
        return Model(native.with_features(names) if names else native, outcome)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
