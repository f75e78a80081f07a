"""The bases that knots place: the reference against formulas from elsewhere, and the kernels against it."""

import math

import numpy as np
import pytest
import torch
from kan.spline import B_batch
from scipy.interpolate import BSpline

from pukan_triton import back_ends
from pukan_triton.back_ends import reference
from pukan_triton.back_ends.protocol import PLAIN
from pukan_triton.bases import BASES
from pukan_triton.bases.knotted import SOFTMAX, WAVES, Bumps, Polynomials, Splines
from pukan_triton.functional import table_of
from pukan_triton.grid import Grid, GridTable

from .primitives import KNOTTED, SECOND_ORDER, assert_primitives_right, knotted_problem, knotted_table, results


def derivatives(table, x, order=3):
    return torch.stack(reference.features(x.unsqueeze(1), table._replace(values=table.values.double()), order))[:, :, 0]


@pytest.mark.parametrize("degree", range(1, 6))
@pytest.mark.parametrize("repeated", [False, True])
def test_splines_are_scipys(degree, repeated):
    table, x = knotted_table(Splines(degree, False), 1, 9), torch.linspace(-1.7, 1.7, 50, dtype=torch.float64)
    if repeated:
        table.values[0, 4] = table.values[0, 3]
    knots = table.values[0].double().numpy()
    for n, result in enumerate(derivatives(table, x, degree)):
        elements = [BSpline.basis_element(knots[g : g + degree + 2], extrapolate=False) for g in range(9)]
        expected = np.nan_to_num(np.stack([element(x.numpy(), n) for element in elements], 1))
        torch.testing.assert_close(result, torch.tensor(expected))


def test_forgiving_splines_are_pykans():
    table = knotted_table(Splines(3, True), 1, 9)
    table.values[0, 4] = table.values[0, 3]
    x = torch.tensor([math.nan, math.inf, *np.linspace(-1.7, 1.7, 50)], dtype=torch.float64)
    torch.testing.assert_close(derivatives(table, x)[0], B_batch(x[:, None], table.values.double(), 3)[:, 0])


@pytest.mark.parametrize("name", ["gaussian", "matern12", "matern52", "sech2"])
@pytest.mark.parametrize("guard", [None, 1e-3])
def test_evenly_spaced_bumps_are_the_grids(name, guard):
    x, centres = torch.rand(50, dtype=torch.float64) * 2 - 0.5, torch.linspace(0, 1, 5, dtype=torch.float64)
    table = GridTable(torch.cat([centres, torch.full_like(centres, 4 / 1.3)])[None], Bumps(BASES[name], guard), 5)
    grid = Grid.create(1, 5, name, 1.3, normalize=guard is not None, guard=guard or 0)
    torch.testing.assert_close(derivatives(table, x), derivatives(table_of(grid, 1, x), x))


def test_a_softmax_is_torchs_however_far_away(backend, device):
    (x, weight, *others), table, terms = knotted_problem(SOFTMAX, 40, 1, 2, 7, SECOND_ORDER, torch.float32, device)
    x *= torch.logspace(0, 6, 40, device=device).unsqueeze(1)
    points, (centres, rates) = x.double().requires_grad_(), table.values.double().chunk(2, 1)
    expected = [(-(((points - centres) * rates) ** 2)).softmax(-1)]
    for _ in range(2):
        slopes = [torch.autograd.grad(y.sum(), points, create_graph=True)[0] for y in expected[-1].unbind(1)]
        expected.append(torch.cat(slopes, 1))
    torch.testing.assert_close(derivatives(table, points[:, 0], 2), torch.stack(expected))
    assert_primitives_right(backend, (x, weight, *others), table, terms)


@pytest.mark.parametrize("kind", [np.polynomial.Chebyshev, np.polynomial.Polynomial])
def test_waves_and_polynomials_are_numpys(kind):
    x = np.linspace(-2, 2, 50)
    bases = WAVES, Polynomials(5, in_powers=kind is np.polynomial.Polynomial)
    waves, polynomials = (knotted_table(basis, 1, 6) for basis in bases)
    rates, phases = math.tau * waves.values.double().numpy().reshape(2, 6)
    middle, rate, *coefficients = polynomials.values[0].tolist()
    series = list(map(kind, np.reshape(coefficients, (6, 5))))
    for n in range(4):
        expected = rates**n * np.sin(rates * x[:, None] + phases + n * math.pi / 2)
        np.testing.assert_allclose(derivatives(waves, torch.tensor(x))[n], expected, atol=1e-9)
        expected = [one.deriv(n)((x - middle) * rate) * rate**n for one in series]
        np.testing.assert_allclose(derivatives(polynomials, torch.tensor(x))[n].T, expected, atol=1e-9)


@pytest.mark.parametrize("basis", KNOTTED, ids=lambda basis: basis.name)
@pytest.mark.parametrize("backend", ["native", "triton"])
class TestKernels:
    @pytest.mark.parametrize(
        ("terms", "outputs", "dtype"),
        [(PLAIN, 5, torch.float32), (SECOND_ORDER, 5, torch.float32), (PLAIN, 130, torch.float16)],
    )
    def test_they_match_the_reference(self, basis, terms, outputs, dtype, backend, device, poisoned):
        assert_primitives_right(backend, *knotted_problem(basis, 40, 3, outputs, 7, terms, dtype, device))

    def test_singular_points_go_as_on_the_reference(self, basis, backend, device):
        (x, *others), table, terms = knotted_problem(basis, 9, 3, 2, 7, PLAIN, torch.float32, device)
        table.values[1, 1] = table.values[1, 0]  # a repeated knot
        x[:4, 0] = torch.tensor([math.nan, math.inf, -math.inf, table.values[0, 1]])
        x[4, 1] = table.values[1, 1] + 0.01
        got, expected = (results(module, x, *others, table, terms) for module in (back_ends.load(backend), reference))
        assert torch.equal(got["y"].isfinite(), expected["y"].isfinite())
        for name in ("y", "dx"):
            torch.testing.assert_close(got[name][3:], expected[name][3:], rtol=1e-4, atol=1e-4)


def test_knots_out_of_order_give_nan(backend, device):
    (x, *others), table, terms = knotted_problem(Splines(3, True), 9, 3, 2, 7, PLAIN, torch.float32, device)
    table.values[1, 5] = -9
    assert results(back_ends.load(backend), x, *others, table, terms)["y"].isnan().all()
