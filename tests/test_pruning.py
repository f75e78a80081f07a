"""`prune`, `formula` and `plot_network`."""

import copy
import pickle

import pytest
import sympy
import torch
from matplotlib import pyplot
from torch import nn, pi

from pukan_triton import PUKAN, NoFormulaError, derivatives, fit, formula, plot_network, prune

from .processes import run_python

QUIET = {"progress": False}
x0, x1, x2 = sympy.symbols("x:3")


def trained(function, widths, noise=0.0, domain=(-1, 1), rows=400, steps=25, **keywords):
    x = torch.empty(rows, widths[0]).uniform_(*domain)
    y = function(*x.T).reshape(rows, -1)
    y = y + noise * torch.randn_like(y)
    fit(model := PUKAN(widths, **keywords), x, y, steps=steps, **QUIET)
    return model, x, y


def tutorial(a, *others):
    return torch.exp(torch.sin(pi * a) + others[-1] ** 2)


def test_spare_nodes_and_an_ignored_input_go_and_the_copy_takes_the_same_rows():
    model, x, y = trained(tutorial, [3, 4, 1])
    before = copy.deepcopy(model.state_dict())
    small = prune(model, x, y, **QUIET)
    assert isinstance(small, PUKAN) and small.widths == [2, 1, 1] and small.inputs.tolist() == [0, 2]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    unseen = torch.rand(200, 3) * 1.9 - 0.95
    for same in (small, pickle.loads(pickle.dumps(small)), small.refine(39, x), prune(small, x, y, **QUIET)):
        assert (same(unseen)[:, 0] - tutorial(*unseen.T)).square().mean().sqrt() < 2e-3
    assert torch.equal(small(unseen), small(unseen[:, [0, 2]]))
    slopes = derivatives(small, unseen).gradient[:, 0]
    assert not slopes[:, 1].any() and torch.allclose(slopes[:, 2], 2 * unseen[:, 2] * tutorial(*unseen.T), atol=0.02)


def test_what_a_small_output_needs_is_kept():
    def both(a, b, c):
        return torch.stack([1e4 * a.sin(), 1e-4 * (b.exp() + 0.01 * c)], 1)

    model, x, y = trained(both, [3, 4, 2], num_centers=10, base_activation=nn.SiLU(), bias=True, rows=200)
    small = prune(model, x, y, **QUIET)
    assert small.widths == [3, 2, 2] and ((small(x) - y).std(0) < 1e-3 * y.std(0)).all()


def test_noise_does_not_stop_pruning():
    model, x, y = trained(tutorial, [3, 4, 1], noise=0.1, num_centers=10)
    assert prune(model, x, y, **QUIET).widths == [2, 1, 1]


@pytest.mark.parametrize("noise", [0, 0.02])
def test_the_tutorials_formula_is_recovered(noise):
    found = formula(*trained(tutorial, [2, 5, 1], noise), **QUIET)
    assert found.expressions == [sympy.exp(sympy.sin(sympy.pi * x0) + x1**2)]
    assert found.error < 1e-6 + noise and "y0 = exp(" in str(found)


def test_each_output_gets_its_formula_in_the_original_columns():
    def both(a, b, c):
        return torch.stack([a / c**2, 1234.5 * b.log() + 3 * c], 1)

    quotient, total = formula(*trained(both, [3, 3, 2], domain=(1, 2), num_centers=12), **QUIET).expressions
    assert quotient == x0 / x2**2 and total.coeff(x2) == 3
    assert float(total.coeff(sympy.log(x1))) == pytest.approx(1234.5, rel=1e-5) and len(total.args) == 2


@pytest.mark.parametrize(
    ("text", "widths", "domain"), [("x0**3 - 2*x0 + 1", [1, 1], (-2, 3)), ("x0*x1 + x2", [3, 3, 1], (-1, 1))]
)
def test_a_polynomial_comes_back_in_its_shortest_form(text, widths, domain):
    expected = sympy.sympify(text)
    function = sympy.lambdify([x0, x1, x2][: widths[0]], expected)
    assert formula(*trained(function, widths, domain=domain), **QUIET).expressions == [expected]


@pytest.mark.parametrize("text", ["-exp(sin(x0))", "2*exp(-3/x0)"])
def test_a_curve_inside_an_exponential_is_recovered(text):
    problem = trained(sympy.lambdify([x0], text, [{"exp": torch.exp, "sin": torch.sin}]), [1, 1], domain=(1, 6))
    assert formula(*problem, **QUIET).expressions == [sympy.sympify(text)]


def test_of_the_formulas_that_noise_allows_the_shortest_is_returned():
    problem = trained(lambda a, b: a**0.3 * b**0.7, [2, 3, 1], noise=0.003, domain=(1, 10))
    powers = formula(*problem, **QUIET).expressions[0].as_powers_dict()
    assert [float(powers[x0]), float(powers[x1])] == pytest.approx([0.3, 0.7], abs=0.005)


def test_a_missing_function_is_reported_and_can_be_added():
    problem = trained(lambda a: torch.special.bessel_j0(5 * a), [1, 1], dtype=torch.float64)
    with pytest.raises(NoFormulaError, match="No formula fits") as failure:
        formula(*problem, **QUIET)
    assert failure.value.closest.error > 1e-6
    (found,) = formula(*problem, functions=[lambda z: sympy.besselj(0, z)], **QUIET).expressions
    assert found == sympy.besselj(0, 5 * x0)


def test_pure_noise_has_no_formula():
    with pytest.raises(NoFormulaError):
        formula(*trained(torch.zeros_like, [1, 1], noise=1, rows=100), **QUIET)


def test_bad_arguments_are_named():
    model, x, y = PUKAN([2, 2, 1]), torch.rand(50, 2), torch.rand(50)
    for tool in (prune, formula):
        with pytest.raises(TypeError, match="takes a PUKAN"):
            tool(nn.Linear(2, 1), x, y)
        with pytest.raises(ValueError, match="held-out rows"):
            tool(model, x[:5], y[:5])
        with pytest.raises(ValueError, match=r"rows \[0\]"):
            tool(model, x, y / torch.arange(50))
    with pytest.raises(TypeError, match="SymPy expression"):
        formula(model, x, y, functions=[torch.cosh])


def test_the_picture_draws_each_edges_curve_and_fades_the_weak_ones():
    model, t = PUKAN([2, 1], domain=(-1, 1)), torch.linspace(-1, 1, 20)
    model.layers[0].weight.data[0] = torch.stack([t**2, 1e-3 * t])
    curves = {line.get_label(): line for line in plot_network(model).axes[0].lines}
    assert curves["0 → 0"].get_alpha() == pytest.approx(1) and curves["1 → 0"].get_alpha() < 0.1
    assert 45 < curves["0 → 0"].get_ydata().argmin() < 55 and curves["1 → 0"].get_ydata().argmin() == 0
    wide = plot_network(PUKAN([64, 32, 3]), torch.rand(100, 64).numpy())
    assert sum("→" in line.get_label() for line in wide.axes[0].lines) == 60
    pyplot.close("all")


def test_importing_the_package_loads_no_slow_library():
    slow = "{'scipy', 'sklearn', 'matplotlib', 'pukan_triton.tools.symbolic'}"
    assert run_python("-c", f"import sys, pukan_triton; print({slow} & set(sys.modules))").strip() == "set()"
