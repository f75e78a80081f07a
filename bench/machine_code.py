"""Compile the Triton kernels for a GPU that need not be present, and report what came out.

The real launchers run, on tensors with no memory, so each kernel is specialised exactly as a launch would be.
"""

import argparse
import itertools
import json
import math
import re
import subprocess
import tempfile
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from pukan_triton.back_ends import triton as backend
from pukan_triton.back_ends.protocol import PLAIN, Terms, Wanted, output_shape
from pukan_triton.back_ends.triton import launch, tiles
from pukan_triton.functional import table_of
from pukan_triton.grid import Grid

from . import sass


class Target(NamedTuple):
    compiler: GPUTarget
    card: tiles.Card
    shared_memory: int  # the most that one block may use


TARGETS = {
    "sm_80": Target(GPUTarget("cuda", 80, 32), tiles.nvidia_card((8, 0), 108), 163 * 1024),
    "sm_86": Target(GPUTarget("cuda", 86, 32), tiles.nvidia_card((8, 6), 82), 99 * 1024),
    "sm_90": Target(GPUTarget("cuda", 90, 32), tiles.nvidia_card((9, 0), 132), 227 * 1024),
    "gfx942": Target(GPUTarget("hip", "gfx942", 64), tiles.Card(304, "ieee", False, is_ptx=False), 64 * 1024),
}
JET: Terms = ((0, 0), (1, 1), (2, 1), (2, 2))


class Case(NamedTuple):
    rows: int
    inputs: int
    outputs: int
    centres: int
    precision: str  # a dtype's name, or "tf32"
    basis: str = "gaussian"
    terms: Terms = PLAIN
    step_down: bool = False  # take the tile for a card that is short of shared memory

    def __str__(self) -> str:
        notes = ", derivatives" * (self.terms != PLAIN) + ", stepped down" * self.step_down
        return f"{self.rows}, {self.inputs}→{self.outputs}, G {self.centres}, {self.precision}, {self.basis}{notes}"


# Between them these reach every route and every tile in `tiles.choices`; a test holds them to that.
CASES = [
    Case(1000, 12, 12, 20, "float32"),
    Case(8192, 32, 32, 4, "float32", "cubic"),
    Case(8192, 64, 64, 20, "float32"),
    Case(500, 35, 70, 20, "float32", "matern32"),
    Case(8192, 12, 1, 20, "float16"),
    Case(8192, 16, 16, 64, "bfloat16"),
    Case(8192, 32, 1, 12, "float16"),
    Case(8192, 32, 32, 20, "bfloat16"),
    Case(8192, 64, 64, 20, "bfloat16"),
    Case(8192, 64, 64, 12, "tf32"),
    Case(8192, 128, 128, 8, "bfloat16"),
    Case(8192, 128, 128, 12, "tf32", "cubic"),
    Case(8192, 1024, 1024, 8, "bfloat16"),
    Case(1000, 12, 12, 20, "float32", "matern52", JET),
    Case(8192, 64, 64, 8, "float32", "gaussian", JET),
    Case(8192, 32, 32, 12, "bfloat16", "sech2", JET),
    Case(100, 40, 200, 8, "float32", "matern52", JET),
    Case(8192, 128, 128, 8, "float32", step_down=True),
    Case(8192, 3, 3, 4, "float16"),
]


def compiled_kernels(case: Case, target: Target, packed: bool) -> list[Any]:
    """What a forward and a backward call would launch."""
    dtype = torch.float32 if case.precision == "tf32" else getattr(torch, case.precision)
    torch.backends.cuda.matmul.fp32_precision = "tf32" if case.precision == "tf32" else "ieee"
    kernels, run, choices = {}, triton.JITFunction.run, tiles.choices

    def compile_only(kernel: Any, *args: Any, **keywords: Any) -> None:
        compiled = run(kernel, *args, **{**keywords, "warmup": True})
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
    grid = table_of(Grid.create(case.inputs, case.centres, case.basis), case.inputs, weight)
    launch.variants.cache_clear()  # they follow from the patched card and choices
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(backend, "PACK_FROM_ROWS", 0 if packed else math.inf),
        mock.patch.object(tiles, "card", lambda device: target.card),
        mock.patch.object(tiles, "choices", lambda *args: choices(*args)[-1 if case.step_down else 0 :]),
    ):
        backend.forward(x, weight, s, grid, case.terms)
        v = empty(*output_shape(x, weight, s, case.terms))
        backend.gradients(x, weight, s, v, grid, case.terms, Wanted(True, True, s is not None))
    return list(kernels.values())


def describe(kernel: Any) -> dict[str, Any]:
    facts = {
        "kernel": kernel.name,
        "shared": kernel.metadata.shared,
    }
    if "amdgcn" in kernel.asm:
        code = kernel.asm["amdgcn"]
        registers, spilled = (int(re.findall(rf"\.vgpr_{name}:\s*(\d+)", code)[0]) for name in ("count", "spill_count"))
        return {
            **facts,
            "registers": registers,
            "spilled": spilled,
            "tensor_cores": "v_mfma" in code,
            "loop": {},
            "hazards": [],
        }
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage, listing = (
            subprocess.check_output(
                [triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True, stderr=subprocess.DEVNULL
            )
            for flag in ("-res-usage", "-sass")
        )
    registers, spilled = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0])
    return {
        **facts,
        "registers": registers,
        "spilled": spilled,
        "tensor_cores": bool(re.search(r"\bHG?MMA", listing)),
        "loop": sass.main_loop(sass.parse(listing)),
        "hazards": sass.overwritten_operands(sass.parse(listing)),
    }


def survey(targets: list[str], cases: list[Case], both_layouts: bool = False) -> Iterator[dict[str, Any]]:
    for name, case in itertools.product(targets, cases):
        usual = case.rows >= backend.PACK_FROM_ROWS
        for packed in (usual, not usual) if both_layouts else (usual,):
            for kernel in compiled_kernels(case, TARGETS[name], packed):
                yield {"target": name, "case": f"{case}{', packed' * packed}", **describe(kernel)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.machine_code", description=__doc__)
    parser.add_argument("--target", choices=list(TARGETS), action="append", help="default: sm_90")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each kernel")
    parser.add_argument("--both-layouts", action="store_true", help="with the weight packed and not, whatever the rows")
    options = parser.parse_args()
    if triton.knobs.runtime.interpret:
        parser.error("unset TRITON_INTERPRET: the interpreter compiles nothing")
    for facts in survey(options.target or ["sm_90"], CASES, options.both_layouts):
        mix = " ".join(f"{op} {count}" for op, count in list(facts["loop"].items())[:12])
        text = "{target}  {case}  {kernel}: {registers} registers, {spilled} spilled, {shared} B shared".format(**facts)
        lines = [text, f"loop of {sum(facts['loop'].values())}: {mix}", *[f"RACE: {h}" for h in facts["hazards"]]]
        print(json.dumps(facts) if options.json else "\n    ".join(lines), flush=True)


if __name__ == "__main__":
    main()
