"""What Triton compiles for real GPUs. Compiling needs a process in which the interpreter is off."""

import itertools
import json

import pytest
import torch

from bench.machine_code import CASES, TARGETS
from pukan_triton.back_ends.protocol import PLAIN
from pukan_triton.back_ends.triton import tiles

from .processes import run_python

KERNELS = ("forward", "input_grad", "weight_grad")
WIDE = ("expand", "contract")


def survey(*arguments):
    return [json.loads(line) for line in run_python(*arguments, "--json", TRITON_INTERPRET=None).splitlines()]


@pytest.mark.parametrize("target", TARGETS)
def test_kernels_fit_the_card_with_no_spills_and_no_races(target):
    layouts = ["--both-layouts"] * (target == "sm_90")  # the only one with asynchronous products
    compiled = survey("-m", "bench.machine_code", "--target", target, *layouts)
    assert {facts["kernel"] for facts in compiled} == {*KERNELS, *WIDE} and len(compiled) >= 2 * len(CASES)
    for facts in compiled:
        limit = tiles.SMALLEST_SHARED_MEMORY if "stepped down" in facts["case"] else TARGETS[target].shared_memory
        assert not facts["hazards"] and facts["shared"] <= limit, facts
        assert facts["tensor_cores"] == (facts["kernel"] in KERNELS), facts
        assert facts["spilled"] == 0 or target == "gfx942", facts  # tiles are sized for NVIDIA's register files


def test_the_race_check_fails_on_a_kernel_that_does_not_wait_for_its_products():
    code = """
from bench import machine_code as m
m.TARGETS["sm_90"] = m.TARGETS["sm_90"]._replace(card=m.TARGETS["sm_90"].card._replace(is_ptx=False))
m.CASES[:] = [m.Case(8192, 12, 1, 20, "float16")]
m.main()"""
    assert [facts["kernel"] for facts in survey("-c", code) if facts["hazards"]] == ["forward"]


def test_the_compiled_cases_reach_every_tile():
    shipped = {
        (kernel, tile)
        for kernel, shape, (itemsize, products), plain in itertools.product(
            (*KERNELS, *WIDE),
            itertools.product((1, 17, 33, 65, 999), (1, 17, 40), (3, 12, 20, 64)),
            ((4, "tf32x3"), (4, "tf32"), (2, "ieee")),
            (True, False),
        )
        for tile in tiles.choices(kernel, torch.Size(shape), itemsize, products, plain)
    }
    reached = set()
    for case in CASES:
        shape = torch.Size((case.outputs, case.inputs, case.centres))
        itemsize, products = {"float32": (4, "tf32x3"), "tf32": (4, "tf32")}.get(case.precision, (2, "ieee"))
        for kernel in WIDE if tiles.is_wide(case.rows, shape, products, TARGETS["sm_90"].card) else KERNELS:
            reached.add(
                (kernel, tiles.choices(kernel, shape, itemsize, products, case.terms == PLAIN)[-case.step_down])
            )
    assert shipped == reached
