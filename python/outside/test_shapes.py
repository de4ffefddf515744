"""scikit-shapes, unchanged. It has no dense path, so these are our own dense formulas."""

import pyvista
import skshapes
import torch
from skshapes.convolutions.squared_distances import squared_distances
from torch.testing import assert_close


def spheres():
    source, target = (skshapes.PolyData(pyvista.Sphere(radius=radius, center=(radius, 0, 0))) for radius in (0.5, 0.6))
    source.points = source.points + 0.002 * torch.randn_like(source.points)
    return source, target


def test_the_varifold_loss():
    def product(one, other):
        radial = (
            -torch.cdist(one.triangle_centroids.double(), other.triangle_centroids.double()).square() / 0.01
        ).exp()
        zonal = (one.triangle_normals.double() @ other.triangle_normals.double().T).square()
        return one.triangle_areas.double() @ (radial * zonal) @ other.triangle_areas.double()

    source, target = spheres()
    expected = product(source, source) + product(target, target) - 2 * product(source, target)
    assert_close(skshapes.VarifoldLoss()(source, target), expected.float())


def test_nearest_neighbours():
    source, target = spheres()
    expected = torch.cdist(source.points.double(), target.points.double()).min(1).values.mean()
    assert_close(skshapes.NearestNeighborsLoss()(source, target), expected.float())


def test_a_convolution_with_a_cutoff():
    points, signal = 20 * torch.rand(2000, 3), torch.rand(2000, 2)
    kernel = squared_distances(points=points, cutoff=30.0, kernel=lambda d: (-d / 2).exp())
    assert_close(
        kernel @ signal, ((-torch.cdist(points.double(), points.double()).square() / 2).exp() @ signal.double()).float()
    )


def test_the_curvature_of_a_sphere():
    sphere = skshapes.PolyData(pyvista.Sphere(radius=2.0, theta_resolution=60, phi_resolution=60))
    curvatures = sphere.point_mean_gauss_curvatures(scale=0.2)
    # It fits a quadric in a window, so it is only an estimate.
    assert abs(curvatures[0].abs().median() - 0.5) < 0.02


def test_a_registration_brings_the_shapes_together():
    source, target = spheres()
    loss = skshapes.NearestNeighborsLoss()
    model = skshapes.ExtrinsicDeformation(n_steps=1, kernel="gaussian", scale=0.5)
    moved = skshapes.Registration(model=model, loss=loss, n_iter=2, regularization_weight=0).fit_transform(
        source=source, target=target
    )
    assert loss(moved, target) < 0.5 * loss(source, target)
