"""JAX's transformations. They run in a process of their own, since JAX's threads do not survive a fork."""

import sys


def check():
    import jax
    import jax.numpy as jnp
    import numpy as np
    import pytest

    from keopsc import Reduction

    jax.config.update("jax_enable_x64", True)
    rng = np.random.default_rng(0)
    arrays = [jnp.asarray(rng.random(shape)) for shape in [(4, 2), (5, 2), (5, 1), ()]]
    conv = Reduction("Exp(-SqDist(x,y)*s)*b", i="x", j="y b")

    def lazy(x, y, b, s):
        return conv(x=x, y=y, b=b, s=s, engine="interpreter")

    def dense(x, y, b, s):
        return jnp.exp(-((x[:, None] - y) ** 2).sum(-1) * s) @ b

    def scalar(f):
        return lambda *arrays: (f(*arrays) ** 2).sum()

    for transform in [
        lambda f: f,
        jax.jit,
        lambda f: jax.grad(scalar(f), (0, 1, 2, 3)),
        lambda f: jax.jit(jax.jacrev(f, (1, 3))),
        lambda f: jax.jit(jax.hessian(scalar(f), (0, 3))),
        lambda f: lambda *own: jax.jit(jax.vmap(jax.grad(scalar(f)), (None, None, None, 0)))(*own[:3], jnp.arange(3.0)),
    ]:
        found, expected = (jax.tree.leaves(transform(f)(*arrays)) for f in (lazy, dense))
        for leaf, other in zip(found, expected, strict=True):
            np.testing.assert_allclose(leaf, other, rtol=1e-10, atol=1e-13)
            assert (leaf.shape, leaf.dtype) == (other.shape, other.dtype)

    x, y = arrays[:2]
    nearest = Reduction("SqDist(x,y)", "Min_ArgMin", i="x", j="y")
    slope, indices = jax.jit(jax.grad(lambda x: ((both := nearest(x=x, y=y))[0].sum(), both[1]), has_aux=True))(x)
    np.testing.assert_array_equal(indices[:, 0], ((x[:, None] - y) ** 2).sum(-1).argmin(1))
    np.testing.assert_allclose(slope, 2 * (x - y[indices[:, 0]]))
    with pytest.raises(ValueError, match="`b` has shape"):
        jax.jit(lazy)(x, y, x, 1.0)
    with pytest.raises(TypeError, match="`y` has dtype float32"):
        lazy(x, y.astype(jnp.float32), arrays[2], 1.0)


def check_solve():
    import jax
    import jax.numpy as jnp
    import numpy as np

    from keopsc import Reduction

    rng, product = np.random.default_rng(0), Reduction("Exp(-SqDist(x,y)/l)*a", i="x", j="y a")
    x, b = jnp.asarray(rng.random((6, 2))), jnp.asarray(rng.random((3, 6, 1)))

    def lazy(x, b, width, alpha):
        return (product.solve("a", x=x, y=x, a=b, l=width, alpha=alpha, eps=1e-13, engine="interpreter") ** 2).sum()

    def dense(x, b, width, alpha):
        return (jnp.linalg.solve(jnp.exp(-((x[:, None] - x) ** 2).sum(-1) / width) + alpha * jnp.eye(6), b) ** 2).sum()

    for transform in lambda f: jax.jit(jax.grad(f, (0, 1, 2, 3))), lambda f: jax.hessian(f, 2):
        found, expected = (jax.vmap(transform(f), (None, 0, None, None))(x, b, 0.5, 0.1) for f in (lazy, dense))
        for own, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(own, other, rtol=1e-8)


def check_transposes():
    import jax
    import jax.numpy as jnp
    import numpy as np
    import pytest
    from jax.scipy.sparse.linalg import bicgstab, gmres

    from keopsc import Reduction

    rng = np.random.default_rng(0)
    x, y, b = (jnp.asarray(rng.random(shape)) for shape in [(6, 2), (6, 2), (6, 1)])
    product = Reduction("Exp(-SqDist(x,y))*b", i="x", j="y b")

    def lazy(x, v):
        return product(x=x, y=y, b=v) + v

    def dense(x, v):
        return jnp.exp(-((x[:, None] - y) ** 2).sum(-1)) @ v + v

    for solver in gmres, bicgstab:

        def loss(x, f, solver=solver):
            return (solver(lambda v: f(x, v), b, tol=1e-13)[0] ** 2).sum()

        np.testing.assert_allclose(*(jax.jit(jax.grad(loss), static_argnums=1)(x, f) for f in (lazy, dense)), 1e-7)

    def check_linear(function, *arrays):
        cotangent = jnp.cos(function(*arrays))
        found = jax.linear_transpose(function, *arrays)(cotangent)
        for own, other in zip(found, jax.vjp(function, *arrays)[1](cotangent), strict=True):
            np.testing.assert_allclose(own, other, rtol=1e-12)

    for formula in [
        "(x|y)*b-c/Norm2(x)",
        "IfElse(Elem(x,0)<Elem(y,0),b,0)+Concat(c,-b)",
        "MatVecMult(TensorProd(x,y),Concat(b,c))",
    ]:
        sums = Reduction(formula, i="x", j="y b c")
        check_linear(lambda b, c, sums=sums: sums(x=x, y=y, b=b, c=c), b, b + 1)
    attention = Reduction("x|y", "SumSoftMaxWeight", weight="b", i="x", j="y b")
    check_linear(lambda b: attention(x=x, y=y, b=b), b)
    check_linear(lambda b: product.gradient("x", "e")(x=x, y=y, b=b, e=x[:, :1]), b)
    for formula, reduce in [("x*b+1", "Sum"), ("x*b*b", "Sum"), ("x/b", "Sum"), ("x*Abs(b)", "Sum"), ("x*b", "Max")]:
        other = Reduction(formula, reduce, i="x", j="b")
        with pytest.raises(NotImplementedError, match="not linear in `b`"):
            jax.linear_transpose(lambda b, other=other: other(x=x, b=b), b)(x)


def check_handler():
    """It runs before 64-bit types are turned on."""
    import jax
    import jax.numpy as jnp
    import numpy as np
    import pytest
    from jax import export

    from keopsc import Engine, Reduction

    x, y = (jnp.asarray(np.random.default_rng(seed).random((5 + seed, 2))) for seed in (0, 1))
    squares = ((x[:, None] - y) ** 2).sum(-1)
    nearest = jax.jit(lambda x, y: Reduction("SqDist(x,y)", "KMin_ArgKMin", k=7, i="x", j="y")(x=x, y=y))
    assert "callback" not in nearest.lower(x, y).as_text()
    values, indices = nearest(x, y)
    np.testing.assert_allclose(values[:, :6], jnp.sort(squares), 1e-6)
    assert indices.dtype == np.int32 and (indices[:, :6] == squares.argsort()).all() and (indices[:, 6] == -1).all()
    assert nearest(x[:0], y)[1].shape == (0, 7) and (nearest(x, y[:0])[1] == -1).all()

    total = Reduction("SqDist(x,y)", i="x", j="y")

    def kept(**options):
        return jax.jit(lambda x: total(x=x, y=y, **options)[:, 0])(x).block_until_ready()

    np.testing.assert_allclose(kept(ranges=[[0, 5, 1, 3]], engine=Engine("interpreter")), squares[:, 1:3].sum(1), 1e-6)
    np.testing.assert_allclose(kept(blocks=[[5, 2], [0, 4]]), squares[:, :2].sum(1), 1e-6)
    assert not kept(ranges=[]).any()
    with pytest.raises(Exception, match="range"):
        kept(ranges=[[0, 9, 0, 1]])

    # XLA's own threads flush these to 0.
    logarithm = jax.jit(lambda x: Reduction("Log(x*x)", i="x")(x=x))(jnp.full((1, 1), 1e-20))
    np.testing.assert_allclose(logarithm, np.log(1e-40), 1e-5)

    shapes = [jax.ShapeDtypeStruct((n, 2), x.dtype) for n in export.symbolic_shape("n, m")]
    allowed = [export.DisabledSafetyCheck.custom_call("keopsc_reduce")]
    slope = jax.jit(jax.grad(lambda x, y: total(x=x, y=y).sum()))
    found = export.export(slope, disabled_checks=allowed)(*shapes).call(x, y)
    np.testing.assert_allclose(found, 2 * (x[:, None] - y).sum(1), atol=1e-5)

    if hasattr(jax, "shard_map"):
        mesh, rows = jax.sharding.Mesh(jax.devices(), "rows"), jax.sharding.PartitionSpec("rows")
        whole = jax.sharding.PartitionSpec()
        shared = jax.shard_map(lambda x, y: total(x=x, y=y), mesh=mesh, in_specs=(whole, rows), out_specs=rows)
        found = jax.jit(jax.grad(lambda x, y: shared(x, y).sum(), (0, 1)))(x, y)
        np.testing.assert_allclose(found[0], 2 * (x[:, None] - y).sum(1), atol=1e-5)
        np.testing.assert_allclose(found[1], 2 * (y[:, None] - x).sum(1), atol=1e-5)


def test_jit_grad_and_vmap(program):
    assert program(None, __file__, XLA_FLAGS="--xla_force_host_platform_device_count=2") == "right\n"


if __name__ == "__main__":
    check_handler()
    check()
    check_transposes()
    check_solve()
    sys.stdout.write("right\n")
