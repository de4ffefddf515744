"""The scikit-learn estimators, on real tables and against scikit-learn's own."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import datasets, gaussian_process
from sklearn.base import clone
from sklearn.gaussian_process import kernels
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression
from sklearn.linear_model import Ridge as LinearRidge
from sklearn.model_selection import KFold, cross_val_score, train_test_split
from sklearn.preprocessing import scale
from sklearn.utils.estimator_checks import parametrize_with_checks

from keopsc.sklearn import FalkonClassifier, FalkonRegressor, GaussianProcessRegressor
from keopsc.solve import Kernel, Model

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
FOLDS = KFold(4, shuffle=True, random_state=0)


@parametrize_with_checks(
    [FalkonRegressor(), FalkonClassifier(), FalkonClassifier(loss="logistic"), GaussianProcessRegressor()]
)
def test_estimators(estimator, check):
    check(estimator)


def test_defaults_on_standardised_diabetes():
    x, y = datasets.load_diabetes(return_X_y=True)
    assert cross_val_score(FalkonRegressor(), scale(x), y, cv=FOLDS).mean() > 0.48


@pytest.mark.slow
def test_the_digits_in_single_precision():
    x, test, y, truth = train_test_split(*datasets.load_digits(return_X_y=True), train_size=1000, random_state=0)
    classifier = FalkonClassifier(random_state=0).fit(x.astype(np.float32), y)
    assert classifier.score(test.astype(np.float32), truth) > 0.985 and classifier.validation_score_ > 0.98


def test_an_offset_in_the_targets_changes_nothing(random):
    x = random(200, 1) * 6
    y = np.sin(x[:, 0]) + 0.1 * random(200)
    for estimator in FalkonRegressor(), FalkonRegressor(sigma=1.0, penalty=1e-4), GaussianProcessRegressor():
        assert_allclose(clone(estimator).fit(x, y + 1013).predict(x) - 1013, estimator.fit(x, y).predict(x), atol=1e-6)


def test_a_width_for_each_of_nine_features_is_not_a_matrix_kernel():
    x, y = datasets.load_wine(return_X_y=True)
    x = x[:, :9]
    assert cross_val_score(FalkonClassifier("rbf", sigma=3 * x.std(0)), x, y, cv=FOLDS).mean() > 0.91


def test_stated_settings_give_scikit_learns_own_models(random):
    x, test = random(60, 3) * [1, 10, 100], random(9, 3) * [1, 10, 100]
    y, labels = np.sin(x.sum(1) / 30), (x[:, 2] // 34 + (x[:, 0] > 0.8)) % 3
    own = FalkonRegressor(sigma=20, penalty=1e-3, fit_intercept=False).fit(x, y)
    assert_allclose(own.predict(test), KernelRidge(alpha=0.06, kernel="rbf", gamma=1 / 800).fit(x, y).predict(test))
    assert (own.sigma_, own.penalty_) == (20, 1e-3)
    own = FalkonRegressor("linear", penalty=0.5).fit(x + 2000, y)
    assert_allclose(own.predict(test + 2000), LinearRidge(30).fit(x, y).predict(test), rtol=1e-6)
    own = FalkonClassifier("linear", loss="logistic", penalty=0.1, class_weight="balanced").fit(x, labels)
    peer = LogisticRegression(C=1 / 6, class_weight="balanced", solver="newton-cg", tol=1e-10).fit(x, labels)
    assert_allclose(own.predict_proba(test), peer.predict_proba(test), atol=1e-5)


def test_what_was_chosen_can_be_stated(random):
    x = random(150, 2) * [1, 1000]
    y = np.sin(4 * x[:, 0]) * np.cos(x[:, 1] / 200) + 0.1 * random(150)
    chosen = FalkonRegressor().fit(x, y)
    stated = FalkonRegressor(sigma=chosen.sigma_, penalty=chosen.penalty_).fit(x, y)
    assert_allclose(stated.predict(x), chosen.predict(x), atol=1e-6)
    assert_allclose(FalkonRegressor().fit(sparse.csc_array(x), y).predict(sparse.coo_matrix(x)), chosen.predict(x))
    rows, points = (FalkonRegressor(centers=centers).fit(x, y) for centers in (np.arange(40), x[:40]))
    assert_allclose(rows.predict(x), points.predict(x))
    assert FalkonRegressor(centers="kmeans", n_centers=40).fit(x, y).score(x, y) > 0.99


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_pickles_of_model_format_1_predict_as_they_did():
    stored = pickle.loads(Path(__file__).with_name("data").joinpath("version_1.pickle").read_bytes())
    assert stored["kernel"].params == {"sigma": [2]}
    for estimator, method, expected in stored["cases"]:
        for copy in estimator, pickle.loads(pickle.dumps(estimator)):
            assert_allclose(getattr(copy, method)(stored["x"]), expected, rtol=1e-6)
        assert isinstance(estimator, Model) or clone(estimator).get_params()["fit_intercept"] is False


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_pickles_of_model_format_2_predict_as_they_did():
    stored = pickle.loads(Path(__file__).with_name("data").joinpath("version_2.pickle").read_bytes())
    for fitted, method, arguments, expected in stored:
        assert_allclose(getattr(fitted, method)(*arguments), expected, rtol=1e-6)


PAIRS = [
    (Kernel("matern:1.5", sigma=[0.4, 0.9]), kernels.Matern([0.4, 0.9], nu=1.5), [0, 1]),
    (Kernel("matern:0.5", sigma=0.4), kernels.Matern(0.4, nu=0.5), [0]),
    (Kernel("rbf", sigma=0.4), kernels.RBF(0.4), [0]),
    (Kernel("rational_quadratic", sigma=0.4, alpha=1.3), kernels.RationalQuadratic(0.4, 1.3), [1, 0]),
]


@pytest.mark.parametrize("method", ["cholesky", "vecchia", "iterative"])
@pytest.mark.parametrize(("kernel", "theirs", "order"), PAIRS)
def test_a_process_agrees_with_scikit_learns(random, method, kernel, theirs, order):
    x, test = random(30, 2), random(7, 2)
    y = np.sin(4 * x.sum(1)) + 0.2 * random(30)
    own = GaussianProcessRegressor(kernel, method=method, variance=2, noise=0.05, fit_intercept=False).fit(x, y)
    peer = gaussian_process.GaussianProcessRegressor(2 * theirs + kernels.WhiteKernel(0.05), alpha=0, optimizer=None)
    peer.fit(x, y)
    for wanted in "return_std", "return_cov":
        for found, expected in zip(*(one.predict(test, **{wanted: True}) for one in (own, peer)), strict=True):
            assert_allclose(found, expected, atol=1e-6)
    value, gradient = own.log_marginal_likelihood(eval_gradient=True)
    expected = peer.log_marginal_likelihood(peer.kernel_.theta, eval_gradient=True)
    doubt = 4 * own.log_marginal_likelihood_error_
    assert_allclose([value, own.log_marginal_likelihood_value_], expected[0], rtol=1e-7, atol=doubt)
    assert doubt < 0.01
    if method != "iterative":
        assert_allclose(gradient, expected[1][[0, *np.add(order, 1), -1]], rtol=1e-7)


def test_a_process_learns_what_scikit_learns_does(random, tmp_path):
    x = random(120, 1) * 10
    y, noises = np.sin(x[:, 0]) + 0.5 * random(120), 0.01 + random(120) / 10
    for own, noise, alpha in ("auto", kernels.WhiteKernel(), 0), (noises, kernels.WhiteKernel(1e-12, "fixed"), noises):
        found = GaussianProcessRegressor(noise=own).fit(x, y)
        peer = gaussian_process.GaussianProcessRegressor(1.0 * kernels.Matern(nu=1.5) + noise, alpha=alpha)
        peer.fit(x, y - y.mean())
        assert_allclose(found.log_marginal_likelihood_value_, peer.log_marginal_likelihood_value_, atol=1e-3)
        assert_allclose(found.predict(x, return_std=True)[1], peer.predict(x, return_std=True)[1], rtol=1e-2)
    found.model_.save(tmp_path / "model")
    assert_array_equal(Model.load(tmp_path / "model").std(x)[:, 0], found.predict(x, return_std=True)[1])
    samples = found.sample_y(x[:3], 5000)
    assert_allclose(samples.std(1), found.predict(x[:3], return_std=True)[1], rtol=0.05)


def test_outputs_in_different_units_get_their_own_deviations(random):
    x = random(80, 1)
    y = np.sin(5 * x) + 0.3 * random(80, 1)
    _, deviations = GaussianProcessRegressor().fit(x, np.hstack([y, 1000 * y])).predict(x, return_std=True)
    assert_allclose(deviations, GaussianProcessRegressor().fit(x, y).predict(x, True)[1] * [1, 1000], rtol=1e-2)
