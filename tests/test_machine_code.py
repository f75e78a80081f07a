"""What Triton compiles for real GPUs. Compiling needs a process in which the interpreter is off."""

import json

import pytest
import torch

from bench.machine_code import CASES, TARGETS
from pukan_triton.back_ends.protocol import PLAIN
from pukan_triton.back_ends.triton import tiles
from pukan_triton.bases import BASES

from .primitives import KNOTTED
from .processes import run_python

FUSED = ("forward", "gradients")


def survey(*arguments):
    return [json.loads(line) for line in run_python(*arguments, "--json", TRITON_INTERPRET=None).splitlines()]


@pytest.mark.parametrize(
    ("target", "first"), [("sm_90", 0), ("sm_90", 1), ("sm_90", 2), ("sm_80", 2), ("sm_86", 1), ("gfx942", 0)]
)
def test_two_blocks_fit_on_a_processor_with_no_spills_and_no_races(target, first):
    """Compiling is slow, so each run takes a third of the cases. Only Hopper, whose products can race, gets all."""
    code = f"from bench import machine_code as m; m.CASES[:] = m.CASES[{first}::3]; m.main()"
    compiled, card = survey("-c", code, "--target", target), TARGETS[target].card
    assert len(compiled) >= 2 * len(CASES[first::3])
    assert first > 0 or {facts["kernel"] for facts in compiled} == {*FUSED, "pack", "add_parts", "expand", "contract"}
    for facts in compiled:
        is_smallest = "stepped down" in facts["case"]
        assert not facts["hazards"] and (facts["tensor_cores"] or facts["kernel"] not in FUSED), facts
        assert facts["shared"] <= (tiles.SMALLEST_SHARED_MEMORY if is_smallest else card.shared_memory), facts
        if card.is_ptx:  # tiles are sized for NVIDIA's chips
            assert facts["spilled"] == 0 and 2 * facts["shared"] + 1024 <= card.shared_memory, facts
        if card.is_ptx and facts["case"].startswith("8192") and not is_smallest:  # the weight is packed
            assert all(loop["loads_ahead"] for loop in facts["loops"][:1]), facts  # `weight_grad`'s loop loads none


def test_the_race_check_fails_on_a_kernel_that_does_not_wait_for_its_products():
    code = """
from bench import machine_code as m
m.TARGETS["sm_90"] = m.TARGETS["sm_90"]._replace(card=m.TARGETS["sm_90"].card._replace(is_ptx=False))
m.CASES[:] = [m.Case(8192, 16, 16, 64, "bfloat16", "cubic")]
m.main()"""
    assert any(facts["hazards"] for facts in survey("-c", code))


def test_a_tile_that_spills_is_given_up():
    code = """
from bench import machine_code as m
m.tiles.HOPPER_TILES["forward", "half", "long"] = (m.tiles.Tile(256, 128, 12),) * 4
m.CASES[:] = [m.Case(8192, 16, 16, 10, "bfloat16")]
m.main()"""
    assert [facts["spilled"] for facts in survey("-c", code) if facts["kernel"] == "forward"] == [0]


def test_the_compiled_cases_reach_every_kernel_in_every_precision_and_every_family():
    reached, card = set(), TARGETS["sm_90"].card
    for case in CASES:
        precision = case.precision if case.precision in ("float32", "tf32") else "half"
        is_light = case.terms == PLAIN and not case.whole_jets and case.basis in BASES
        if not tiles.is_wide(case.rows, torch.Size((case.outputs, case.inputs, case.centres)), precision, card):
            has_both = tiles.tile_for("both", case.outputs, case.centres + case.branch, precision, card, is_light, 0)
            kernels = ("forward", "both") if has_both else ("forward", "input_grad", "weight_grad")
            reached |= {(kernel, precision) for kernel in kernels}
    assert reached == {row[:2] for row in tiles.HOPPER_TILES}
    families = {BASES.get(case.basis, case.basis).family for case in CASES}
    assert families == {basis.family for basis in (*BASES.values(), *KNOTTED)}
