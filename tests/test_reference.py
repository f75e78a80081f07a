"""The reference against the paper's formula in 60-digit arithmetic, which shares no code with it."""

import functools

import mpmath as mp
import pytest
import torch

from pukan_triton.back_ends import reference
from pukan_triton.bases import BASES
from pukan_triton.functional import table_of
from pukan_triton.grid import Grid

from .accuracy import CAPS, assert_as_accurate


def matern(factor, polynomial):
    return lambda s: polynomial(mp.sqrt(factor) * s) * mp.exp(-mp.sqrt(factor) * s)


PROFILES = {
    "gaussian": lambda s: mp.exp(-(s**2)),
    "matern12": matern(2, lambda r: 1),
    "matern32": matern(6, lambda r: 1 + r),
    "matern52": matern(10, lambda r: 1 + r + r**2 / 3),
    "cubic": lambda s: (4 - 6 * s**2 + 3 * s**3) / 6 if s < 1 else max(2 - s, mp.mpf(0)) ** 3 / 6,
    "sech2": lambda s: mp.sech(s) ** 2,
}


@functools.cache
@mp.workdps(60)
def oracle(x, grid, order):
    ((lo, hi),), count = grid.domain, grid.num_centers

    @functools.cache  # each centre's difference asks for the same points
    def psi(x):
        u, h = (x - lo) / (hi - lo), mp.mpf(1) / (count - 1)
        phi = [PROFILES[grid.basis](abs(u - j * h) / (grid.scale * h)) for j in range(count)]
        total = sum(phi) + grid.guard if grid.normalize else 1
        return [each / total for each in phi]

    # Just beside x, on the side that the conventions name, so that no difference straddles a centre.
    beside = mp.mpf(x) + mp.mpf("1e-25") * (-1 if x == hi else 1)
    return [float(mp.diff(lambda x, g=g: psi(x)[g], beside, order, h=mp.mpf("1e-28"))) for g in range(count)]


def test_a_wrong_reference_does_not_set_its_own_tolerance():
    exact = torch.randn(100, dtype=torch.float64)
    for dtype in CAPS:
        with pytest.raises(AssertionError, match="exceeds"):
            assert_as_accurate((1.2 * exact).to(dtype), (1.2 * exact).to(dtype), exact)


@pytest.mark.parametrize("basis", BASES)
@pytest.mark.parametrize("keywords", [{}, {"guard": 1e-12}, {"normalize": False}], ids=str)
@pytest.mark.parametrize("on_host", [True, False])  # the settings as Python values, or as tensors
def test_features_and_derivatives_match_the_oracle(basis, keywords, on_host, monkeypatch):
    monkeypatch.setattr(reference.modes, "is_on_host", lambda tensor: on_host)
    grid = Grid.create(1, 5, basis, 1.3 if BASES[basis].has_scale else None, (-1, 3), **keywords)
    points = [-1e20, -1e7, -7.5, -2.0, -1.0, 0.0, 0.37, 1.5, 3.0, 3.4, 4.0, 10.0, 1e7]
    x = torch.tensor(points, dtype=torch.float64).unsqueeze(1).requires_grad_()
    closed_form = reference.features(x, table_of(grid, 1, x), 5)
    weights = torch.randn(5, dtype=torch.float64)
    by_autograd = closed_form[0] @ weights
    for order in range(6):
        if order:
            (by_autograd,) = torch.autograd.grad((by_autograd + 0 * x).sum(), x, create_graph=True)  # a cubic runs out
        expected = torch.tensor([[oracle(point, grid, order)] for point in points], dtype=torch.float64)
        torch.testing.assert_close(closed_form[order], expected, rtol=1e-12, atol=1e-12)
        torch.testing.assert_close(by_autograd, expected @ weights, rtol=1e-11, atol=1e-11)
