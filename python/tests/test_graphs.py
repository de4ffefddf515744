"""Integers, look-ups and lists of pairs, against SciPy and dense torch."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import torch
from scipy.spatial import cKDTree
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from keopsc import Engine, Pairs, Reduction

NEAR = Reduction("SqDist(x,y)<=r*r", "ArgWhere", i="x", j="y")
LAYER = "MatVecMult(V,SiLU(MatVecMult(U,Concat(h,g-h))*e))"


def tensors(*shapes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, dtype=torch.float64, generator=generator, requires_grad=True) for shape in shapes]


def graph(rows, columns, width=6, seed=0):
    """A table in no order, with gaps, repeats and empty rows."""
    table = np.random.default_rng(seed).integers(-columns // 3, columns, (rows, width)).clip(-1)
    table[::7] = -1
    return torch.from_numpy(table)


def edges(table):
    targets, places = torch.nonzero(table >= 0, as_tuple=True)
    return targets, table[targets, places]


def derivatives(output, arrays, order=2):
    """The output, its gradients, and theirs."""
    found = [output]
    for seed in range(order):
        total = sum(
            (own.nan_to_num(0, 0, 0) * tensors(own.shape, seed=seed)[0].detach()).square().sum() for own in found
        )
        found += torch.autograd.grad(total, arrays, create_graph=True, materialize_grads=True)
    return found


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_integers_are_exact_in_64_bits(dtype):
    top = int(np.iinfo(dtype).max)
    values = [top, top - 1, top - 5, 2**53 + 1, 2**53, 2**24 + 1, 7, 0] + [-3, -top - 1, -top] * (dtype == np.int64)
    ids, one = np.array(values, dtype), np.ones(len(values), np.float32)
    for formula, exact in [
        ("a==b", lambda a, b: a == b),
        ("a<b", lambda a, b: a < b),
        ("a>=b+1", lambda a, b: a >= b + 1),
        ("a-b", lambda a, b: a - b),
        ("Mod(a,10,0)+Mod(a-b,7,0)", lambda a, b: a % 10 + (a - b) % 7),
        ("Maximum(a,b)==c", lambda a, b: max(a, b) == 2**53 + 1),
    ]:
        found = Reduction(f"({formula})*w", "None", i="a", j="b w")(a=ids, b=ids, c=2**53 + 1, w=one)
        assert found.dtype == np.float32
        np.testing.assert_array_equal(found[..., 0], np.float32([[exact(a, b) for b in values] for a in values]))
    with pytest.raises(ValueError, match="9007199254740993 has more digits"):
        Reduction("a==9007199254740993", i="a")(a=ids)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"])
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy, jnp.asarray])
def test_every_kind_of_integer_array_is_a_variable(dtype, convert):
    labels, b = np.array([[1, 0], [0, 0], [1, 1]], dtype), np.float32([1, 10, 100])
    same = Reduction("(Elem(k,0)==Elem(l,0))*b+Elem(l,1)", i="k", j="l b")
    found = same(k=convert(labels), l=convert(labels), b=convert(b))
    assert type(found) is type(convert(b)) and found.dtype == convert(b).dtype
    assert found[:, 0].tolist() == [102, 11, 102]
    assert Reduction("k==l", i="k", j="l")(k=convert(labels), l=convert(labels)).tolist() == [[2, 2], [1, 2], [2, 1]]


def test_jax_is_not_left_to_cut_integers_short():
    with pytest.raises(ValueError, match="32 bits"):
        Reduction("(k==1)*b", i="k", j="b")(k=np.array([2**32 + 1]), b=jnp.ones(1))


@pytest.mark.parametrize("index", ["s", "t", "s*3+t", "p"])
@pytest.mark.parametrize("dim", [1, 2, 20])
def test_look_ups_and_their_scatter_adds(index, dim):
    x, y, table = arrays = tensors((11, 1), (7, 1), (9 * dim,))
    s, t = torch.arange(11) % 3, torch.arange(7, dtype=torch.int32) % 3
    k = {"s": s[:, None], "t": t[None].long(), "s*3+t": s[:, None] * 3 + t, "p": torch.tensor([[4]])}[index]
    found = Reduction(f"Sin(Lookup(Exp(T),{index},{dim})*(x-y))", i="x s", j="y t")(x=x, y=y, s=s, t=t, p=4, T=table)
    dense = torch.sin(table.exp().view(9, dim)[k] * (x[:, None] - y)).sum(1)
    assert_close(derivatives(found, arrays), derivatives(dense, arrays))


def test_an_index_out_of_range_names_its_array_and_row():
    s, t, table = np.array([0, 1, 2, 1]), np.array([0, 2, 1]), np.arange(9.0)
    look = Reduction("Lookup(T,s*3+t,1)", i="s", j="t")
    with pytest.raises(ValueError, match="index 8 from row 2 of `s` and row 1 of `t`, which is out of range for `T`"):
        look(s=s, t=t, T=table[:8])
    assert look(s=s, t=t, T=table[:8], blocks=[[2, 2], [2, 1]])[:, 0].tolist() == [2, 8, 7, 4]
    assert look(s=s, t=t, T=table[:8], pairs=[[1], [1], [0], [-1]])[:, 0].tolist() == [2, 5, 6, 0]
    with pytest.raises(ValueError, match="index 8 from row 2 of `s` and row 1 of `t`"):
        look(s=s, t=t, T=table[:8], pairs=[[1, 0], [1, 0], [2, 1], [-1, -1]])
    for wrong, text in [(-1, "the index -1"), (0.5, "the index 0.5"), (np.nan, "an index that is not finite")]:
        with pytest.raises(ValueError, match=f"{text} from row 1 of `t` in batch element 1,"):
            Reduction("Lookup(T,t,1)", j="t")(t=np.array([[0, 1], [2, wrong]])[..., None], T=table)
    with pytest.raises(ValueError, match="one 3×3 matrix"):
        Reduction("Lookup(T,t,3)", j="t")(t=t, T=table.reshape(3, 3))


@pytest.mark.parametrize("prune", [False, True])
@pytest.mark.parametrize("device", ["interpreter", "cpu"])
def test_pairs_within_a_radius_are_scipys(random, device, prune):
    # One tight cluster has rows that are far longer than the others.
    x, y = (np.concatenate([random(count, 3), 0.5 + 0.01 * random(count // 5, 3)]) for count in (1500, 1200))
    found = Reduction("SqDist(x,y)<=r*r", "ArgWhere", i="x", j="y", prune=prune)(x=x, y=y, r=0.08, engine=device)
    lists = cKDTree(y).query_ball_point(x, 0.08, return_sorted=True)
    assert found.offsets.tolist() == [0, *np.cumsum([len(own) for own in lists])]
    assert found.indices.tolist() == [index for own in lists for index in own]


def test_lists_in_the_forms_of_other_libraries(random):
    x = random(2, 30, 2)
    near = np.linalg.norm(x[:, :, None] - x[:, None], axis=3) <= 0.2
    pairs = NEAR(x=torch.from_numpy(x).requires_grad_(), y=torch.from_numpy(x), r=0.2)
    assert pairs.offsets.shape == (2, 31) and pairs.indices.dtype == torch.int64
    whole = scipy.sparse.block_diag(list(near)).toarray()
    assert (pairs.to_scipy().toarray() == whole).all()
    assert pairs.edge_index().flip(0).tolist() == [own.tolist() for own in whole.nonzero()]
    count = Reduction("1+0*SqDist(x,y)", i="x", j="y")
    assert (count(x=x, y=x, pairs=pairs)[..., 0] == near.sum(2)).all()

    shuffled = pairs.edge_index()[:, torch.randperm(len(pairs.indices))]
    again, order = Pairs.from_edge_index(shuffled, 60)
    assert (again.edge_index() == shuffled[:, order]).all()
    flat, table = x.reshape(60, 2), Reduction("SqDist(x,y)", "ArgKMin", k=3, i="x", j="y")(x=x[0], y=x[1])
    for form in again, tuple(again), scipy.sparse.coo_array(whole), scipy.sparse.csr_matrix(whole):
        assert (count(x=flat, y=flat, pairs=form)[:, 0] == whole.sum(1)).all()
    lengths = Reduction("Norm2(x-y)", "None", i="x", j="y")(x=x[0], y=x[1], pairs=table)
    matrix = Pairs.from_table(table).to_scipy(lengths)
    assert_close(matrix[4, table[4, 2]], np.linalg.norm(x[0, 4] - x[1, table[4, 2]]))
    # A list with a wider radius is filtered.
    narrower = NEAR(x=x, y=x, r=0.1, pairs=pairs)
    assert [own.tolist() for own in narrower] == [own.tolist() for own in NEAR(x=x, y=x, r=0.1)]


def test_a_list_that_the_budget_cannot_hold_is_refused_with_its_size():
    with pytest.raises(ValueError, match="1000000 pairs meet the condition, and their list of 8008008 bytes"):
        NEAR(x=np.zeros(1000), y=np.zeros(1000), r=1.0, engine=Engine("interpreter", memory=1 << 20))


@pytest.mark.parametrize("over", ["i", "j"])
@pytest.mark.parametrize("reduce", ["Sum", "Mean", "Max", "LogSumExp", "SumSoftMaxWeight", "None"])
def test_a_layer_over_listed_pairs_has_the_derivatives_of_torchs(reduce, over):
    table = graph(20, 15)
    i, j = edges(table)
    h, g, e, U, V = arrays = tensors((20, 2), (15, 2), (len(i), 1), (12,), (6,))
    terms = torch.nn.functional.silu(torch.cat([h[i], g[j] - h[i]], 1) @ U.view(3, 4).T * e) @ V.view(2, 3).T
    mask = (torch.arange(20)[:, None] == i if over == "j" else torch.arange(15)[:, None] == j)[..., None]
    is_empty, masked = ~mask.any(1), torch.where(mask, terms, -1e3)
    dense = {
        "Sum": (mask * terms).sum(1),
        "Mean": (mask * terms).sum(1) / mask.sum(1).clamp(1),
        "Max": masked.max(1)[0].masked_fill(is_empty, -torch.inf),
        "LogSumExp": masked.logsumexp(1).masked_fill(is_empty, -torch.inf),
        "SumSoftMaxWeight": (masked.softmax(1) * h[i]).sum(1).masked_fill(is_empty, torch.nan),
        "None": terms,
    }[reduce]
    weight = "h" if reduce == "SumSoftMaxWeight" else None
    layer = Reduction(LAYER, reduce, i="h", j="g", ij="e", over=over, weight=weight)
    found = layer(h=h, g=g, e=e, U=U, V=V, pairs=table)
    assert_close(derivatives(found, arrays), derivatives(dense, arrays), equal_nan=True)


@pytest.mark.parametrize("device", ["cpu", "interpreter"])
@pytest.mark.parametrize("channels, hidden", [(9, 20), (20, 17), (20, 3)])
def test_the_gradients_of_wide_weights(device, channels, hidden):
    table, sizes = graph(70, 40), [(70, channels), (40, channels), (2 * channels * hidden,), (5 * hidden,)]
    i, j = edges(table)
    h, g, U, V = arrays = tensors(*sizes)
    inner = torch.cat([h[i], g[j] - h[i]], 1) @ U.view(hidden, -1).T
    dense = torch.zeros(70, 5, dtype=h.dtype).index_add(0, i, torch.nn.functional.silu(inner) @ V.view(5, -1).T)
    layer = Reduction(LAYER.replace("*e", ""), i="h", j="g")
    found = layer(h=h, g=g, U=U, V=V, pairs=table, engine=Engine(device))
    assert_close(derivatives(found, arrays, 1), derivatives(dense, arrays, 1))


def test_a_pair_that_is_listed_twice_wins_once():
    [y] = tensors((3, 1))
    table = torch.tensor([[2, 2, 2], [1, 0, 1]])
    values, indices = Reduction("y", "KMin_ArgKMin", k=2, j="y")(y=y - y.detach(), pairs=table)
    assert indices.tolist() == [[2, 2], [0, 1]]
    assert torch.autograd.grad(values.sum(), y)[0][:, 0].tolist() == [1, 1, 2]


def test_listed_pairs_and_integers_under_torchs_transforms():
    table, kinds = graph(20, 15), torch.arange(15) % 2
    i, j = edges(table)
    conv = Reduction("Exp(-SqDist(x,y))*Lookup(T,t,1)*e", i="x", j="y t", ij="e")

    def listed(x, y, T, e, table):
        return conv(t=kinds, x=x, y=y, T=T, e=e, pairs=table)

    def dense(x, y, T, e, table):
        terms = (-(x[i] - y[j]).square().sum(1, keepdim=True)).exp() * T[kinds[j], None] * e
        return torch.zeros(20, 1, dtype=x.dtype).index_add(0, i, terms)

    arrays = tensors((20, 2), (15, 2), (2,), (len(i), 1))
    expected = derivatives(dense(*arrays, table), arrays, 1)
    for function in (
        make_fx(listed, tracing_mode="real")(*arrays, table.flip(1)),
        torch.compile(listed, backend="aot_eager", fullgraph=True, dynamic=True),
    ):
        assert_close(derivatives(function(*arrays, table), arrays, 1), expected)
    for transform in torch.func.jacrev, torch.func.jacfwd:
        assert_close(*(transform(own, (0, 2, 3))(*arrays, table) for own in (listed, dense)))
    with pytest.raises(RuntimeError, match="would not repeat"):
        make_fx(lambda x: NEAR(x=x, y=x, r=1.0))(arrays[0])


def test_jax_finds_neighbours_and_sums_over_them_in_one_program(random):
    x, kinds, table = jnp.asarray(random(3, 25, 2), jnp.float32), jnp.arange(25) % 2, jnp.array([1.0, 3.0])
    nearest = Reduction("SqDist(x,y)", "ArgKMin", k=4, i="x", j="y", exclude_self=True)
    conv = Reduction("Exp(-SqDist(x,y))*Lookup(T,t,1)", i="x", j="y t")

    def listed(x, table):
        return jnp.square(conv(x=x, y=x, t=kinds, T=table, pairs=nearest(x=x, y=x))).sum()

    def dense(x, table):
        squares = jnp.square(x[:, None] - x).sum(2)
        j = jnp.argsort(squares, axis=1)[:, 1:5]
        return jnp.square((jnp.exp(-jnp.take_along_axis(squares, j, 1)) * table[kinds[j]]).sum(1)).sum()

    for transform in (
        lambda function: jax.grad(function, (0, 1))(x[0], table),
        lambda function: jax.jit(jax.grad(function, (0, 1)))(x[0], table),
        lambda function: jax.jit(jax.vmap(jax.grad(function, (0, 1)), (0, None)))(x, table),
        lambda function: jax.hessian(function, 1)(x[0], table),
    ):
        for found, expected in zip(transform(listed), transform(dense), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
    assert isinstance(NEAR(x=x, y=x, r=0.1).indices, jax.Array)


@pytest.mark.parametrize(
    ("pairs", "error", "text"),
    [
        ([[0], [5], [1]], ValueError, "row 1 of the pairs has the index 5, which is out of range for M = 4"),
        ([[0], [-2], [1]], ValueError, "row 1 of the pairs has the index -2"),
        ([[0], [1]], ValueError, "listed for 2 rows, and `x` has shape"),
        (([0, 2, 1, 3], [0, 1, 2]), ValueError, "offset 2 of the list is 1"),
        (([0, 1, 1, 2], [0, 1, 2]), ValueError, "end at 2, and it has 3 indices"),
        ([0, 1, 2], ValueError, r"shape \(N, K\)"),
        ([[0.0], [1.0], [2.0]], TypeError, "whole numbers"),
        ([[0], [1], [-1]], ValueError, "2 pairs are listed, and `e` has shape"),
    ],
)
def test_a_bad_list_is_refused(pairs, error, text):
    with pytest.raises(error, match=text):
        Reduction("x*y*e", i="x", j="y", ij="e")(x=np.ones(3), y=np.ones(4), e=np.ones(3), pairs=pairs)


@pytest.mark.parametrize("exclude_self", [False, True])
@pytest.mark.parametrize("reduce", ["Sum", "Mean", "Min", "Max", "LogSumExp", "SumSoftMaxWeight"])
def test_both_indices_are_reduced(reduce, exclude_self):
    x, y = arrays = tensors((2, 6, 2), (6, 2))
    kept = ~torch.eye(6, dtype=torch.bool) if exclude_self else torch.ones(6, 6, dtype=torch.bool)
    terms, weights = torch.nn.functional.gelu(x[:, :, None] * y)[:, kept], y.expand(6, 6, 2)[kept]
    dense = {
        "Sum": terms.sum(1),
        "Mean": terms.mean(1),
        "Min": terms.min(1)[0],
        "Max": terms.max(1)[0],
        "LogSumExp": terms.logsumexp(1),
        "SumSoftMaxWeight": (terms.softmax(1) * weights).sum(1),
    }[reduce]
    weight = "y" if reduce == "SumSoftMaxWeight" else None
    both = Reduction("GELU(x*y)", reduce, i="x", j="y", over="ij", weight=weight, exclude_self=exclude_self)
    both = pickle.loads(pickle.dumps(both))
    for pairs in None, torch.arange(6).expand(6, 6):
        assert_close(derivatives(both(x=x, y=y, pairs=pairs), arrays), derivatives(dense, arrays))


def test_a_search_gives_what_the_reduction_does(random):
    y = np.concatenate([random(3000, 3), np.full((1000, 3), 0.5)]).astype(np.float32)
    x = np.concatenate([random(5, 3).astype(np.float32), y[-1:]])
    for reduction, rest in [
        (Reduction("SqDist(x,y)", "KMin_ArgKMin", k=5, i="x", j="y"), {}),
        (NEAR, {"r": 0.1}),
    ]:
        changing = y.copy()
        search = reduction.search(y=changing)
        changing[:] = 0
        for queries in x, x[:1], x[:2].tolist(), torch.from_numpy(x), y:
            for found, expected in zip(search(x=queries, **rest), reduction(x=queries, y=y, **rest), strict=True):
                assert type(found) is type(expected) and found.tolist() == expected.tolist()
    with pytest.raises(ValueError, match="`y` is a variable of j"):
        NEAR.search(x=x)
