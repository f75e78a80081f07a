"""What Triton compiles for real GPUs. Compiling needs a process in which the interpreter is off."""

import itertools
import json

import pytest
import torch

from bench.machine_code import CASES, TARGETS
from pukan_triton.back_ends.contract import PLAIN
from pukan_triton.back_ends.triton import tiles

from .processes import run_python

KERNELS = ("forward", "input_grad", "weight_grad")


@pytest.mark.parametrize("target", TARGETS)
def test_kernels_fit_the_card_without_spills(target):
    printed = run_python("-m", "bench.machine_code", "--json", "--target", target, TRITON_INTERPRET=None)
    compiled = [json.loads(line) for line in printed.splitlines()]
    assert {facts["kernel"] for facts in compiled} == set(KERNELS) and len(compiled) >= 2 * len(CASES)
    for facts in compiled:
        limit = tiles.SMALLEST_SHARED_MEMORY if "stepped down" in facts["case"] else TARGETS[target].shared_memory
        assert facts["shared"] <= limit, facts
        assert facts["tensor_cores"] == facts["fused"], facts
        assert facts["spilled"] == 0 or target == "gfx942", facts  # tiles are sized for NVIDIA's register files


def test_the_compiled_cases_reach_every_tile():
    shipped = {
        (kernel, tile)
        for kernel, shape, (itemsize, products), plain in itertools.product(
            (*KERNELS, "wide"),
            itertools.product((1, 17, 33, 65, 999), (1, 17, 999), (3, 8, 20)),
            ((4, "tf32x3"), (4, "tf32"), (2, "ieee")),
            (True, False),
        )
        for tile in tiles.choices(kernel, torch.Size(shape), itemsize, products, plain, min(shape[2], 13))
    }
    reached = set()
    for case in CASES:
        shape = torch.Size((case.outputs, case.inputs, case.centres))
        itemsize, products = {"float32": (4, "tf32x3"), "tf32": (4, "tf32")}.get(case.precision, (2, "ieee"))
        window = min(case.centres, 4 if case.basis == "cubic" else 13)
        for kernel in ["wide"] if tiles.is_wide(case.rows, shape, products, TARGETS["sm_90"].card) else KERNELS:
            reached.add(
                (kernel, tiles.choices(kernel, shape, itemsize, products, case.terms == PLAIN, window)[-case.step_down])
            )
    assert shipped == reached
