"""TorchDR, unchanged, against its own dense path."""

import pytest
import torch
import torchdr
from torch.testing import assert_close


@pytest.fixture
def x():
    return torch.randn(150, 5, dtype=torch.float64) + 3 * (torch.arange(150) % 3)[:, None]


@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean", "manhattan", "angular"])
def test_neighbours(x, metric):
    def nearest(backend):
        values, indices = torchdr.pairwise_distances(
            x, metric=metric, backend=backend, k=7, exclude_diag=True, return_indices=True
        )
        return values, indices.long()

    assert_close(nearest("keops"), nearest(None))


# SymmetricEntropicAffinity is left out: its two paths differ, by as much on pykeops itself.
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("NormalizedGaussianAffinity", {}),
        ("NormalizedStudentAffinity", {}),
        ("SelfTuningAffinity", {}),
        ("MAGICAffinity", {}),
        ("EntropicAffinity", {"perplexity": 10, "sparsity": False}),
        ("SinkhornAffinity", {}),
        ("DoublyStochasticQuadraticAffinity", {"max_iter": 20}),
    ],
)
def test_affinities(x, name, settings):
    def product(backend):
        matrix = getattr(torchdr, name)(backend=backend, **settings)(x)
        return (matrix[0] if isinstance(matrix, tuple) else matrix) @ x

    assert_close(product("keops"), product(None), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["SNE", "TSNE", "TSNEkhorn", "InfoTSNE", "LargeVis"])
def test_embeddings(x, name):
    def embedding(backend):
        return getattr(torchdr, name)(backend=backend, max_iter=5, random_state=0, perplexity=10).fit_transform(x)

    assert_close(embedding("keops"), embedding(None), rtol=1e-4, atol=1e-5)


def test_the_graph_of_umap(x):
    """Its embedding turns differences of 1e-14 in this graph into other pictures."""
    assert_close(*(torchdr.UMAPAffinity(backend=backend, n_neighbors=10)(x) for backend in ("keops", None)))


def test_silhouettes(x):
    labels = torch.arange(150) % 3
    assert_close(*(torchdr.silhouette_samples(x, labels, backend=backend) for backend in ("keops", None)))
