"""Tables, nested lists and NumPy's scalars."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import keopsc.numpy
import keopsc.torch
from keopsc import Reduction
from keopsc.solve import Kernel, Operator, Ridge, sinkhorn

CONV = Reduction("Exp(-SqDist(x,y)/l)*b", i="x", j="y b")
X = pd.DataFrame({"lon": [0.1, 0.5, 0.9], "lat": [1, 0, 2]})
Y = pd.DataFrame({"lon": [0.2, 0.4, 0.6, 0.8], "lat": pd.array([0, 1, 1, 2], "Int64")})
B = pd.Series([True, False, True, True])
KERNEL = np.exp(-2 * ((X.to_numpy(float)[:, None] - Y.to_numpy(float)) ** 2).sum(-1))
EXPECTED = KERNEL @ B.to_numpy(float)[:, None]
FORMS = [lambda table: table, lambda table: table.to_numpy(float).tolist(), lambda table: list(table.to_numpy(float))]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("width", [0.5, np.float64(0.5), np.float16(0.5), np.array(0.5), [np.float32(0.5)]])
@pytest.mark.parametrize("array", [np.float32, np.float64, lambda x: torch.tensor(x).float().requires_grad_()])
def test_they_take_the_type_of_the_arrays_beside_them(form, width, array):
    x = array(X.to_numpy(float))
    found = CONV(x=x, y=form(Y), b=form(B), l=width)
    assert type(found) is type(x) and found.dtype == x.dtype
    assert_allclose(found.tolist(), EXPECTED, 1e-6)


def test_alone_they_keep_their_digits():
    assert_allclose(CONV(x=X, y=Y, b=B, l=0.5), EXPECTED, 1e-14)
    narrow = [table.astype("float32") for table in (X, Y, B)]
    assert CONV(dict(zip("xyb", narrow, strict=True)), l=0.5).dtype == np.float32
    assert CONV(x=narrow[0], y=Y, b=B, l=0.5).dtype == np.float64


def test_the_same_columns_in_another_order_are_matched():
    assert_allclose(CONV(x=X, y=Y[["lat", "lon"]], b=B, l=0.5), EXPECTED)
    assert_allclose(Operator(Kernel("gaussian", sigma=0.5), X, Y[["lat", "lon"]]) @ B, EXPECTED[:, 0])


@pytest.mark.parametrize("library", [keopsc.numpy, keopsc.torch])
def test_in_the_interface_of_pykeops(library):
    x = X.to_numpy("float32") if library is keopsc.numpy else torch.tensor(X.to_numpy("float32"))
    genred = library.Genred("Exp(-SqDist(x,y)/l)*b", ["x=Vi(2)", "y=Vj(2)", "b=Vj(1)", "l=Pm(1)"], axis=1)
    kernel = (-library.Vi(x).sqdist(library.Vj(Y)) / np.float64(0.5) * np.int64(1)).exp()
    for found in genred(x, Y, B, np.float64(0.5)), (kernel * library.Vj(B)).sum(1), (kernel @ B)[:, None]:
        assert found.dtype == x.dtype
        assert_allclose(found.tolist(), EXPECTED, 1e-6)


def test_in_the_solvers():
    def results(x, y, b):
        model = Ridge("gaussian", y, b).fit(0.1)
        return *model.predict(x).ravel(), sinkhorn(x, y, 0.5).value

    expected = results(*(table.to_numpy(float) for table in (X, Y, B)))
    for form in FORMS:
        assert_allclose(results(*map(form, (X, Y, B))), expected, 1e-9)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (Y.assign(lat=list("1234")), "the column 'lat' of `y` has dtype .*, and must hold numbers"),
        (Y.assign(lat=pd.date_range("2020", periods=4)), "the column 'lat' of `y` has dtype datetime"),
        ([[0, 1], [2]], "the rows of `y` have different lengths"),
        ([[0, None]], "`y` has dtype object"),
        (Y.assign(lat=1_700_000_001), "1700000001.0 in `y` would lose digits"),
        (Y.assign(lat=2**60 + 1), "more digits than float64 holds"),
    ],
)
def test_bad_tables_are_named(y, message):
    with pytest.raises((TypeError, ValueError), match=message):
        CONV(x=X.to_numpy("float32"), y=y, b=B, l=0.5)
