"""The CPU kernels against the reference. `make sanitize` repeats this file for each instruction set."""

import contextlib
import math
import os
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pukan_triton import PUKAN, PUKANLayer, ops
from pukan_triton.back_ends import native, reference
from pukan_triton.back_ends.native import fused, library, pieces, plans, stacks
from pukan_triton.back_ends.protocol import PLAIN, Wanted
from pukan_triton.bases import BASES
from pukan_triton.functional import table_of
from pukan_triton.grid import Grid, table

from .accuracy import reference_twin, value_and_gradients
from .primitives import ALL, FOURTH_ORDER, KNOTTED, TERMS, assert_primitives_right, knotted_problem, operands, results

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


@pytest.fixture(autouse=True, scope="module")
def library_under_test():
    """`make sanitize` names its own build."""
    path = os.environ.get("PUKAN_TEST_LIBRARY")
    with mock.patch.object(library, "LIBRARY", library.load(path) if path else library.LIBRARY):
        yield


ROUTES = ("dense", "edges", "band", "flat")


@contextlib.contextmanager
def taking(route, unsorted=True):
    """Make the route the cheapest, and insist that every call takes it.

    "cells" is the band route with polynomials. `unsorted` picks its way where both serve.
    """
    taken = set()

    def cheapest(*arguments):
        ways = [way for way in plans.ways(*arguments) if ("cells" if way.powers else way.route) == route]
        return min(ways, key=lambda way: way.unsorted != unsorted)

    def recorded(*arguments):
        plan = plans.plan.__wrapped__(*arguments)
        taken.add("cells" if plan.pieces.powers else library.ROUTES[plan.route])
        return plan

    with (
        mock.patch.object(plans, "cheapest_way", cheapest),
        mock.patch.object(fused, "plan", recorded),
        mock.patch.object(stacks, "plan", recorded),
        mock.patch.object(ops.stack, "_prepared", {}),
    ):
        yield
    assert taken == {route}


@st.composite
def problems(draw, route):
    """One that the route can serve."""
    torch.manual_seed(draw(st.integers(0, 99)))
    rows, inputs, outputs = (draw(st.integers(1, most)) for most in (300, 20, 80))
    basis = draw(st.sampled_from(list(BASES)))
    scale = (
        None if basis == "cubic" else draw(st.sampled_from([0.5, 1.0, None, 4.0] if route != "band" else [0.5, 1.0]))
    )
    domain = [(-1 - i, 2 + i / 3) for i in range(inputs)]
    form = draw(st.sampled_from([{}, {"guard": 1e-12}, {"normalize": False}]))
    grid = Grid.create(
        inputs, draw(st.sampled_from([2, 3, 8, 21, 70] if route != "band" else [70, 131])), basis, scale, domain, **form
    )
    terms, dtype = (
        draw(st.sampled_from([PLAIN] if route in ("dense", "flat") else TERMS)),
        draw(st.sampled_from([torch.float32, torch.float64, torch.bfloat16])),
    )
    if rows * min(inputs, outputs) < 16:  # too few values to show how large the reference's rounding error is
        dtype = torch.float64
    tensors = operands(grid, rows, inputs, outputs, terms, dtype)
    if draw(st.booleans()):
        tensors = [None if tensor is None else tensor.mT.contiguous().mT for tensor in tensors]
    return tensors, grid, terms


@pytest.mark.parametrize("route", ROUTES)
@seeded
@given(data=st.data(), wanted=st.builds(Wanted, *[st.booleans()] * 3) | st.just(ALL))
def test_every_route_matches_the_reference(route, data, wanted):
    problem = data.draw(problems(route))
    with taking(route):
        assert_primitives_right("native", *problem, wanted)


@st.composite
def smooth_problems(draw):
    """One that polynomials can serve. Its x may lie far beyond their cells, or in a few of them."""
    torch.manual_seed(draw(st.integers(0, 99)))
    rows, inputs = draw(st.integers(16, 300) | st.just(2500)), draw(st.integers(1, 20))
    outputs = draw(st.integers(1, 34) | st.integers(35, 150))
    basis = draw(st.sampled_from([name for name in BASES if name != "cubic"]))
    scale = draw(st.sampled_from([1.0, 1.5, 4.0] if basis == "gaussian" else [None]))
    form = draw(st.sampled_from([{}, {"guard": 1e-12}, {"normalize": False}]))
    grid = Grid.create(inputs, draw(st.sampled_from([2, 5, 20, 29, 70, 200])), basis, scale, (-1, 1), **form)
    x, *others = operands(grid, rows, inputs, outputs, PLAIN, torch.float32)
    spacing = 2 / (grid.num_centers - 1)
    return (x + spacing * torch.randint_like(x, draw(st.sampled_from([1, 40]))), *others), grid, PLAIN


@seeded
@given(problem=smooth_problems(), wanted=st.builds(Wanted, *[st.booleans()] * 3) | st.just(ALL), unsorted=st.booleans())
def test_polynomials_match_the_reference(problem, wanted, unsorted):
    with taking("cells", unsorted):
        assert_primitives_right("native", *problem, wanted)


@pytest.mark.parametrize("outputs", [1, 8, 40])
@pytest.mark.parametrize("form", [{}, {"guard": 1e-12}, {"normalize": False}])
@pytest.mark.parametrize("beyond", [3, 6, 12, 23, 24])
def test_polynomials_keep_the_digits_of_small_slopes_outside_the_domain(beyond, form, outputs):
    grid = Grid.create(2, 17, domain=(0, 16), **form)
    x, *others = operands(grid, 200, 2, outputs, PLAIN, torch.float32)
    x = torch.tensor([-1 - beyond, 16 + beyond]) + torch.rand_like(x)
    with taking("cells"):
        got = results(native, x, *others, grid, PLAIN)["dx"]
    exact = results(reference, *[t if t is None else t.double() for t in (x, *others)], grid, PLAIN)["dx"]
    rounded = results(reference, x, *others, grid, PLAIN)["dx"]
    assert (got - exact).norm() <= 4 * (rounded - exact).norm() + 1e-6 * exact.norm()


@pytest.mark.parametrize("centres", [2, 3, 6, 20, 64, 66])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_gaussian_walk_stays_in_range(centres, dtype):
    narrowest = (centres / 2 + 2) * math.sqrt(math.log2(math.e)) / 10  # that `GaussianWalk` serves
    for factor in (0.7, 0.85, 0.999, 1.001, 1.2):
        grid = Grid.create(3, centres, scale=factor * narrowest)
        for terms in (PLAIN, FOURTH_ORDER):
            x, *others = operands(grid, 100, 3, 4, terms, dtype)
            x[:6, 0] = torch.tensor([-1e20, -1e3, -3, 4, 1e3, 1e20])
            with taking("edges"):
                assert_primitives_right("native", (x, *others), grid, terms)


def test_a_cubic_weight_that_no_row_reaches_has_no_gradient():
    """Adam would make a full step of any rounding noise."""
    layer = PUKANLayer(2, 16, 20, basis="cubic", domain=(0, 1))
    layer(torch.randint(2, (2000, 2)).float()).backward(torch.randn(2000, 16))
    assert not layer.weight.grad[..., 2:-2].any()


def test_fitting_polynomials_evaluates_a_short_grid():
    grid = table_of(Grid.create(1, pieces.MOST_CENTRES, scale=1.41), 1, torch.ones(1))
    with mock.patch.object(reference, "features", wraps=reference.features) as spy, np.errstate(all="raise"):
        assert pieces.pieces(table.header_of(grid), pieces.MOST_CENTRES, 1).cells > pieces.MOST_CENTRES
    assert spy.call_args.args[1].num_centers < 50


def test_a_narrow_gaussian_gets_no_polynomials():
    def powers(scale):
        return pieces.pieces(table.header_of(table_of(Grid.create(1, 20, scale=scale), 1, torch.ones(1))), 20, 1).powers

    assert powers(0.3) == 0 and powers(1.5) == 8


@seeded
@given(data=st.data(), route=st.sampled_from(ROUTES), dtype=st.sampled_from([torch.float32, torch.float64]))
def test_every_route_serves_knotted_bases(data, route, dtype):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    basis = data.draw(st.sampled_from([basis for basis in KNOTTED if basis.degree or route != "band"]))
    sizes = [data.draw(st.integers(*span)) for span in ((16, 300), (2, 20), (2, 40), (7 if route == "band" else 2, 20))]
    terms = data.draw(st.sampled_from([PLAIN] if route in ("dense", "flat") else TERMS))
    with taking(route):
        assert_primitives_right("native", *knotted_problem(basis, *sizes, terms, dtype))


@seeded
@given(
    data=st.data(),
    route=st.sampled_from([*ROUTES, "cells"]),
    odd=st.sampled_from([math.nan, math.inf, -math.inf, 3e38]),
)
def test_nan_and_infinities_go_where_the_reference_sends_them(data, route, odd):
    (x, *others), grid, terms = data.draw(smooth_problems() if route == "cells" else problems(route))
    x[-1, 0] = odd
    with taking(route):
        got = results(native, x, *others, grid, terms)
    expected = results(reference, x, *others, grid, terms)
    for name in ("y", "dx", "ds"):
        assert got[name] is None or torch.equal(got[name].isfinite(), expected[name].isfinite()), name
    assert got["dweight"].isfinite().all() == expected["dweight"].isfinite().all()


@pytest.mark.parametrize("route", [*ROUTES, "cells"])
@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(9000, 2, 3), (5, 150, 70), (40, 37, 300)],  # several chunks of rows; threads share inputs; a deep product
)
def test_any_share_among_threads(route, threads, rows, inputs, outputs, poisoned):
    grid = Grid.create(inputs, 30)
    with taking(route), mock.patch.object(torch, "get_num_threads", lambda: threads):
        for terms in [PLAIN, TERMS[-1]] if route in ("edges", "band") else [PLAIN]:
            assert_primitives_right("native", operands(grid, rows, inputs, outputs, terms, torch.float32), grid, terms)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("threads", [1, 7])
@pytest.mark.parametrize(("rows", "widths"), [(4500, [2, 5, 3]), (5, [150, 40]), (70, [37, 130, 1, 20, 4])])
def test_stacks_with_base_branches(route, threads, rows, widths, poisoned):
    keywords = {"base_activation": torch.nn.SiLU(), "bias": True, "init": "fan_in"}
    model = PUKAN(widths, 30, domain=(-2, 2), hidden_domain=(-4, 4), **keywords).double()
    for layer in model.layers:
        torch.nn.init.normal_(layer.bias)
    x, v = torch.randn(widths[0], rows).double().T, torch.randn(widths[-1], rows).double().T
    with taking(route), mock.patch.object(torch, "get_num_threads", lambda: threads):
        got = value_and_gradients(model, x, v)
        with torch.no_grad():
            assert torch.equal(model(x), got[0])
    torch.testing.assert_close(got, value_and_gradients(reference_twin(model), x, v), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_base_branch_is_right_to_rounding_and_keeps_nan(dtype):
    layer = PUKANLayer(1, 1, 2, domain=(0, 1), base_activation=torch.nn.SiLU(), dtype=dtype)
    torch.nn.init.zeros_(layer.weight), torch.nn.init.ones_(layer.base_weight)
    x = torch.cat([torch.linspace(-60, 60, 2001), torch.tensor([1e30, -1e30, math.nan])]).to(dtype).unsqueeze(1)
    y, slope, *_ = value_and_gradients(layer, x, torch.ones_like(x))
    rising, falling = x.double().sigmoid(), (-x.double()).sigmoid()
    rounding = 4 * torch.finfo(dtype).eps * (1 + x.abs().clamp(max=60)) * rising  # of the exponent, too
    assert ((y - x * rising).abs() <= rounding * x.abs())[:-1].all() and y[-1].isnan()
    assert ((slope - rising * (1 + x * falling)).abs() <= rounding * (1 + (x * falling).abs()))[:-1].all()


@seeded
@given(problem=problems("stored"), chunk=st.sampled_from([1, 2**22]))
def test_the_wide_route_matches_the_reference(problem, chunk):
    """It also tests `expand` and `contract`, with every kind of term."""
    (x, weight, s, v), grid, terms = problem
    wide = native.WIDE._replace(chunk=chunk)
    with mock.patch.multiple(native, forward=wide.forward, gradients=wide.gradients), taking("stored"):
        assert_primitives_right("native", (x, weight.contiguous(), s, v), grid, terms)


def test_wide_bfloat16_layers_take_the_wide_route():
    grid = Grid.create(40, 8)
    with mock.patch.object(native, "_MULTIPLIES_BFLOAT16", True), taking("stored"):
        assert_primitives_right("native", operands(grid, 600, 40, 192, PLAIN, torch.bfloat16), grid, PLAIN)


@pytest.mark.parametrize(("inputs", "kept"), [(3, (256, 3 * 60)), (4, (256, 4))])
def test_autocast_keeps_features_only_where_they_are_smaller_than_the_output(inputs, kept):
    layer = PUKANLayer(inputs, 200, 60, domain=(0, 1), init="fan_in")
    x, v = torch.rand(256, inputs), torch.eye(256, 200).bfloat16()
    saved = []
    with (
        mock.patch.object(native, "wide_from", lambda shape, dtype: 0),
        torch.autocast("cpu", torch.bfloat16),
        torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape) or tensor, lambda t: t),
    ):
        got = value_and_gradients(layer, x, v)
    assert max(shape for shape in saved if shape[0] == 256) == kept
    assert [result.dtype for result in got] == [torch.bfloat16, torch.float32, torch.float32]
    for result, exact in zip(got, value_and_gradients(layer, x, v.float()), strict=True):
        assert (result - exact).norm() <= 2**-7 * exact.norm()


def test_a_library_with_other_structs_is_refused():
    with mock.patch.object(library, "Plan", library.Tensors), pytest.raises(ImportError, match="another version"):
        library.load(library.LIBRARY._name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_exponential_is_right_to_rounding(dtype):
    # Centre 0 of this grid gives exp(-x²), and rounding x² alone costs x² roundings.
    grid, x = Grid.create(1, 2, scale=1, normalize=False), torch.linspace(0, 9, 5000, dtype=dtype).unsqueeze(1)
    y = native.forward(x, torch.tensor([[[1.0, 0.0]]], dtype=dtype), None, table_of(grid, 1, x), PLAIN)
    square = x.double().square()
    assert ((y / torch.exp(-square) - 1).abs() <= 2 * torch.finfo(dtype).eps * (1 + square)).all()


def test_the_callers_floating_point_mode_is_restored():
    native.forward(torch.rand(1, 1), torch.rand(1, 1, 2), None, table_of(Grid.create(1, 2), 1, torch.ones(1)), PLAIN)
    assert torch.tensor(1e-30) * 1e-10 > 0


@pytest.mark.parametrize("unsorted", [False, True])
def test_the_weight_gradient_keeps_its_digits_where_many_rows_share_a_cell(unsorted):
    grid = Grid.create(1, 2, scale=2.0)
    x, weight, s, v = operands(grid, 2048, 1, 32, PLAIN, torch.float32)
    x = torch.rand_like(x)
    with taking("cells", unsorted), mock.patch.object(torch, "get_num_threads", lambda: 1):
        got = results(native, x, weight, s, v, grid, PLAIN)["dweight"]
    exact = results(reference, x.double(), weight.double(), s, v.double(), grid, PLAIN)["dweight"]
    assert (got - exact).norm() <= 4 * torch.finfo(torch.float32).eps * exact.norm()
