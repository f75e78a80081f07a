"""The CPU kernels against the reference. `make sanitize` repeats this file for each instruction set."""

import ctypes
import math
import os
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pukan_triton.back_ends import native, reference
from pukan_triton.back_ends.contract import PLAIN, Wanted
from pukan_triton.back_ends.native import fused
from pukan_triton.bases import BASES
from pukan_triton.grid import Grid

from .primitives import ALL, TERMS, assert_primitives_right, operands, results

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


@pytest.fixture(autouse=True, scope="module")
def library_under_test():
    """`make sanitize` names its own build."""
    path = os.environ.get("PUKAN_TEST_LIBRARY")
    with mock.patch.object(fused, "_run", ctypes.CDLL(path).pukan_run_v1 if path else fused._run):
        yield


def preferring(route):
    return mock.patch.object(fused, "route_costs", lambda *args: {name: name != route for name in fused.ROUTES})


@st.composite
def problems(draw):
    torch.manual_seed(draw(st.integers(0, 99)))
    rows, inputs, outputs = (draw(st.integers(1, most)) for most in (300, 20, 80))
    basis = draw(st.sampled_from(list(BASES)))
    scale = None if basis == "cubic" else draw(st.sampled_from([0.5, 1.0, None, 4.0]))
    domain = [(-1 - i, 2 + i / 3) for i in range(inputs)]
    form = draw(st.sampled_from([{}, {"guard": 1e-12}, {"normalize": False}]))
    grid = Grid.create(inputs, draw(st.sampled_from([2, 3, 8, 21, 70])), basis, scale, domain, **form)
    terms, dtype = draw(st.sampled_from(TERMS)), draw(st.sampled_from([torch.float32, torch.float64, torch.bfloat16]))
    if rows * min(inputs, outputs) < 16:  # too few values to show how large the reference's rounding error is
        dtype = torch.float64
    tensors = operands(grid, rows, inputs, outputs, terms, dtype)
    if draw(st.booleans()):
        tensors = [None if tensor is None else tensor.mT.contiguous().mT for tensor in tensors]
    return tensors, grid, terms


@pytest.mark.parametrize("route", fused.ROUTES)
@seeded
@given(problem=problems(), wanted=st.builds(Wanted, *[st.booleans()] * 3) | st.just(ALL))
def test_every_route_matches_the_reference(route, problem, wanted):
    with preferring(route):
        assert_primitives_right("native", *problem, wanted)


@seeded
@given(
    problem=problems(), route=st.sampled_from(fused.ROUTES), odd=st.sampled_from([math.nan, math.inf, -math.inf, 3e38])
)
def test_nan_and_infinities_go_where_the_reference_sends_them(problem, route, odd):
    (x, *others), grid, terms = problem
    x[-1, 0] = odd
    with preferring(route):
        got = results(native, x, *others, grid, terms)
    expected = results(reference, x, *others, grid, terms)
    for name in ("y", "dx", "ds"):
        assert got[name] is None or torch.equal(got[name].isfinite(), expected[name].isfinite()), name
    assert got["dweight"].isfinite().all() == expected["dweight"].isfinite().all()


@pytest.mark.parametrize("route", fused.ROUTES)
@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(9000, 2, 3), (5, 150, 70), (40, 37, 300)],  # several chunks of rows; threads share inputs; a deep product
)
def test_any_share_among_threads(route, threads, rows, inputs, outputs, poisoned):
    grid = Grid.create(inputs, 30)
    with preferring(route), mock.patch.object(torch, "get_num_threads", lambda: threads):
        for terms in (PLAIN, TERMS[-1]):
            assert_primitives_right("native", operands(grid, rows, inputs, outputs, terms, torch.float32), grid, terms)


@settings(seeded, max_examples=50)
@given(problem=problems().filter(lambda problem: problem[2] is PLAIN), chunk=st.sampled_from([1, 2**22]))
def test_the_wide_route_matches_the_reference(problem, chunk):
    with mock.patch.multiple(native, wide_from=lambda *args: 0, CHUNK=chunk):
        assert_primitives_right("native", *problem)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_exponential_is_right_to_rounding(dtype):
    # Centre 0 of this grid gives exp(-x²), and rounding x² alone costs x² roundings.
    grid, x = Grid.create(1, 2, scale=1, normalize=False), torch.linspace(0, 9, 5000, dtype=dtype).unsqueeze(1)
    y = native.forward(x, torch.tensor([[[1.0, 0.0]]], dtype=dtype), None, grid, PLAIN)
    square = x.double().square()
    assert ((y / torch.exp(-square) - 1).abs() <= 2 * torch.finfo(dtype).eps * (1 + square)).all()


def test_the_callers_floating_point_mode_is_restored():
    native.forward(torch.rand(1, 1), torch.rand(1, 1, 2), None, Grid.create(1, 2), PLAIN)
    assert torch.tensor(1e-30) * 1e-10 > 0
