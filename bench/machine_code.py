"""Compile the Triton kernels for a GPU that need not be present, and report what came out.

The real launchers run, on tensors with no memory, so each kernel is specialised exactly as a launch would be.
"""

import argparse
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from pukan_triton.back_ends import triton as backend
from pukan_triton.back_ends.protocol import PLAIN, Layer, Terms, Wanted, output_shape
from pukan_triton.back_ends.triton import launch, sums, tiles, variants
from pukan_triton.bases import BASES, Knotted
from pukan_triton.bases.knotted import SOFTMAX, WAVES, bumps, polynomials, splines
from pukan_triton.functional import table_of
from pukan_triton.grid import Grid, GridTable
from pukan_triton.pde.factors import jet_rule

from . import sass


class Target(NamedTuple):
    compiler: GPUTarget
    card: tiles.Card


TARGETS = {
    "sm_80": Target(GPUTarget("cuda", 80, 32), tiles.nvidia_card((8, 0), 108, 163 * 1024)),
    "sm_86": Target(GPUTarget("cuda", 86, 32), tiles.nvidia_card((8, 6), 82, 99 * 1024)),
    "sm_90": Target(GPUTarget("cuda", 90, 32), tiles.nvidia_card((9, 0), 132, 227 * 1024)),
    "gfx942": Target(GPUTarget("hip", "gfx942", 64), tiles.Card(304, "ieee", False, 64 * 1024, is_ptx=False)),
}
JET: Terms = ((0, 0), (1, 1), (2, 1), (2, 2))


class Case(NamedTuple):
    rows: int
    inputs: int
    outputs: int
    centres: int
    precision: str  # a dtype's name, or "tf32"
    basis: str | Knotted = "gaussian"
    terms: Terms = PLAIN
    branch: bool = False  # with the base branch and a bias
    whole_jets: bool = False  # as `derivatives` passes them from layer to layer, here for two inputs
    step_down: bool = False  # take the tile for a card that is short of shared memory

    def __str__(self) -> str:
        notes = ", derivatives" * (self.terms != PLAIN) + ", branch" * self.branch + ", stepped down" * self.step_down
        notes += ", whole jets" * self.whole_jets
        basis = getattr(self.basis, "name", self.basis)
        return f"{self.rows}, {self.inputs}→{self.outputs}, G {self.centres}, {self.precision}, {basis}{notes}"


# Between them these reach every kernel in every precision, and every family of bases; a test holds them to that.
CASES = [
    Case(1000, 12, 12, 20, "float32"),
    Case(8192, 32, 16, 4, "float32", "cubic"),
    Case(8192, 64, 64, 20, "float32"),
    Case(8192, 12, 1, 20, "float16"),
    Case(8192, 16, 16, 64, "bfloat16"),
    Case(8192, 64, 64, 8, "bfloat16"),
    Case(500, 35, 70, 11, "bfloat16", "matern32", branch=True),
    Case(8192, 64, 64, 12, "tf32"),
    Case(8192, 16, 16, 5, "tf32", branch=True),
    Case(8192, 1024, 1024, 8, "bfloat16"),
    Case(1000, 12, 12, 20, "float32", "gaussian", JET),
    Case(8192, 32, 32, 12, "bfloat16", "sech2", JET),
    Case(8192, 64, 64, 8, "float32", splines(3, False)),
    Case(100, 40, 200, 8, "float16", bumps(BASES["gaussian"], 1e-12)),
    Case(100, 8, 8, 6, "bfloat16", WAVES),
    Case(100, 8, 8, 5, "float16", polynomials(33)),
    Case(8192, 128, 128, 8, "float32", step_down=True),
    Case(100, 8, 8, 4, "float16", SOFTMAX),
    Case(8192, 12, 12, 20, "float32", whole_jets=True),
]


def every_tile() -> list[Case]:
    """Each entry of a table of tiles, on a round shape with a packed weight, and on a ragged one without."""
    entries = itertools.product(("bfloat16", "tf32", "float32"), tiles.WIDTHS, (tiles.SHORT_GRID, 20))
    return [
        case
        for precision, width, centres in entries
        for case in (Case(8192, 64, width, centres, precision), Case(1500, 35, width - 3, centres - 1, precision))
    ]


def knotted_bases() -> list[Case]:
    bases = [
        *[splines(degree, degree % 2 == 0) for degree in (1, 3, 5)],
        SOFTMAX,
        WAVES,
        polynomials(9),
        polynomials(33),
    ]
    bases += [bumps(BASES["gaussian"], None), bumps(BASES["matern52"], 1e-12), bumps(BASES["sech2"], 1e-3)]
    kinds = ("float32", PLAIN), ("bfloat16", PLAIN), ("float32", JET)
    return [Case(8192, 64, 64, 8, precision, basis, terms) for basis in bases for precision, terms in kinds]


SURVEYS = {"usual": lambda: CASES, "tiles": every_tile, "knotted": knotted_bases}


def compiled_kernels(case: Case, target: Target) -> list[Any]:
    """What a forward and a backward call would launch."""
    dtype = torch.float32 if case.precision == "tf32" else getattr(torch, case.precision)
    torch.backends.cuda.matmul.fp32_precision = "tf32" if case.precision == "tf32" else "ieee"
    kernels, run = {}, triton.JITFunction.run

    def compile_only(kernel: Any, *args: Any, **keywords: Any) -> Any:
        compiled = run(kernel, *args, **{**keywords, "warmup": True})
        if keywords["warmup"]:  # a trial, which may be refused
            return compiled
        if compiled.metadata.shared > target.card.shared_memory:
            raise triton.OutOfResources(compiled.metadata.shared, target.card.shared_memory, "shared memory")
        kernels[compiled.hash] = compiled

    def empty(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    # Triton keeps its kernels by device, so each target poses as another device.
    driver = SimpleNamespace(
        get_current_target=lambda: target.compiler,
        get_current_device=lambda: target.compiler.arch,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    x, weight = empty(case.rows, case.inputs), empty(case.outputs, case.inputs, case.centres)
    s = None if case.terms == PLAIN else empty(len(case.terms), *x.shape)
    if isinstance(case.basis, Knotted):
        knots = empty(case.inputs, case.basis.row_length(case.centres)).float()
        grid = GridTable(knots, case.basis, case.centres)
    else:
        grid = table_of(Grid.create(case.inputs, case.centres, case.basis), case.inputs, weight)
    v, wanted = empty(*output_shape(x, weight, s, case.terms)), Wanted(True, True, s is not None)
    first_step = tiles.LAST_STEP if case.step_down else 0
    variants.variants.cache_clear()  # they follow from the patched card
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(tiles, "card", lambda device: target.card),
        mock.patch.object(launch, "variants", lambda *key: variants.variants(*key[:-1], max(key[-1], first_step))),
        mock.patch.object(launch, "_launches", {}),
    ):
        if case.branch:
            layer = Layer(grid, weight, empty(case.outputs, case.inputs), empty(case.outputs))
            launch.forward(x, s, layer, case.terms)
            sums.add_up(launch.gradients(x, s, v, layer, case.terms, wanted)[-1])
        elif case.whole_jets:
            jet, parameters = empty(5, *x.shape), [weight, None, None]
            stack: Any = backend.stack([Layer(grid, weight, None, None)], case.rows.bit_length(), jet_rule(2, False))
            (y,) = stack.forward(jet, [grid], parameters, True)
            stack.gradients([jet], [grid], parameters, y, [True, True, False, False])
        else:
            backend.forward(x, weight, s, grid, case.terms)
            backend.gradients(x, weight, s, v, grid, case.terms, wanted)
    return list(kernels.values())


def describe(kernel: Any) -> dict[str, Any]:
    facts = {"kernel": kernel.name, "shared": kernel.metadata.shared, "loops": [], "hazards": []}
    if "amdgcn" in kernel.asm:
        text = kernel.asm["amdgcn"]
        registers, spilled = (int(re.findall(rf"\.vgpr_{name}:\s*(\d+)", text)[0]) for name in ("count", "spill_count"))
        return {**facts, "registers": registers, "spilled": spilled, "tensor_cores": "v_mfma" in text}
    code = sass.parse(variants.dump(kernel, "-sass"))
    registers, spilled = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", variants.dump(kernel, "-res-usage"))[0])
    loops = [
        {"mix": dict(Counter(line.name for line in loop).most_common()), "loads_ahead": sass.loads_ahead(loop)}
        for loop in sass.product_loops(code)
    ]
    facts.update(loops=loops, hazards=sass.overwritten_operands(code), tensor_cores=bool(loops))
    return {**facts, "registers": registers, "spilled": spilled}


def survey(targets: list[str], cases: list[Case]) -> Iterator[dict[str, Any]]:
    for name, case in itertools.product(targets, cases):
        for kernel in compiled_kernels(case, TARGETS[name]):
            yield {"target": name, "case": str(case), **describe(kernel)}


def as_text(facts: dict[str, Any]) -> str:
    lines = ["{target}  {case}  {kernel}: {registers} registers, {spilled} spilled, {shared} B shared".format(**facts)]
    for loop in facts["loops"]:
        mix = " ".join(f"{name} {count}" for name, count in list(loop["mix"].items())[:10])
        lines.append(f"loop of {sum(loop['mix'].values())}{', loads ahead' * loop['loads_ahead']}: {mix}")
    return "\n    ".join([*lines, *[f"RACE: {hazard}" for hazard in facts["hazards"]]])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.machine_code", description=__doc__)
    parser.add_argument("--target", choices=list(TARGETS), action="append", help="default: sm_90")
    parser.add_argument("--cases", choices=list(SURVEYS), default="usual", help="the others take minutes")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each kernel")
    options = parser.parse_args()
    if triton.knobs.runtime.interpret:
        parser.error("unset TRITON_INTERPRET: the interpreter compiles nothing")
    for facts in survey(options.target or ["sm_90"], SURVEYS[options.cases]()):
        print(json.dumps(facts) if options.json else as_text(facts), flush=True)


if __name__ == "__main__":
    main()
