"""scikit-learn estimators. What the user leaves out, they choose from the data."""

from ._falkon import FalkonClassifier, FalkonRegressor
from ._process import GaussianProcessRegressor

__all__ = ["FalkonClassifier", "FalkonRegressor", "GaussianProcessRegressor"]

# A pickle names its class's module, so that must be the public one.
for _class in FalkonClassifier, FalkonRegressor, GaussianProcessRegressor:
    _class.__module__ = __name__
