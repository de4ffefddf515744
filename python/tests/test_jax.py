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
            np.testing.assert_allclose(leaf, other, rtol=1e-10, atol=1e-13, strict=True)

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


def test_jit_grad_and_vmap(program):
    assert program(None, __file__) == "right\n"


if __name__ == "__main__":
    check()
    check_solve()
    sys.stdout.write("right\n")
