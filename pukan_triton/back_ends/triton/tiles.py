"""Routes and tile sizes. They follow from the shape and the card alone, so equal calls give equal bits.

`python -m bench.gpu_check --sweep` times the alternatives on a card, and prints its table and the thresholds.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton

WARPS = 4  # as many as one of Hopper's products takes, and few enough for two blocks of 255 registers
SMALLEST_SHARED_MEMORY = 48 * 1024  # every kernel's last step fits in this
LAST_STEP = 5
INPUTS = 8  # in every tile: the fewest with which a thread can hold all the centres of its inputs
SHORT_GRID = 8
WIDTHS = (16, 32, 64, 128)  # a layer takes the first column of a table that covers its outputs, or else the last


class Card(NamedTuple):
    processors: int
    exact_float32: str  # the `input_precision` that gives float32's accuracy
    fast_float32: bool  # whether that beats the vendor's float32 GEMM
    shared_memory: int  # the most that one block may use
    is_ptx: bool = True  # whether kernels are compiled through PTX, and so can hold lines of it
    is_hopper: bool = False  # whether products are `wgmma`s, which run asynchronously and read shared memory


class Tile(NamedTuple):
    rows: int
    outputs: int
    centres: int  # the most in a span, with the base branch counted as one
    stages: int = 3  # with fewer, a load is awaited as soon as it is issued


T = Tile
Table = dict[tuple[str, str, str], tuple[Tile | None, ...]]
# By kernel, precision, and whether the grid is longer than SHORT_GRID. "both" is `weight_grad` when it gives dx too,
# which it does if its tile holds the whole layer.
HOPPER_TILES: Table = {
    ("forward", "half", "short"): (T(128, 16, 8), T(128, 32, 8), T(128, 64, 8), T(64, 128, 8)),
    ("forward", "half", "long"): (T(64, 16, 24), T(64, 32, 24), T(64, 64, 24), T(64, 128, 12)),
    ("forward", "tf32", "short"): (T(128, 16, 8), T(128, 32, 8), T(64, 64, 8), T(64, 128, 8)),
    ("forward", "tf32", "long"): (T(64, 16, 24), T(64, 32, 24), T(64, 64, 12), T(64, 128, 8)),
    ("forward", "float32", "short"): (T(128, 16, 8), T(64, 32, 8), T(64, 64, 8), T(64, 128, 4)),
    ("forward", "float32", "long"): (T(64, 16, 22), T(64, 32, 12), T(64, 64, 8), T(64, 64, 8)),
    ("input_grad", "half", "short"): (T(64, 16, 8), T(64, 32, 8), T(64, 64, 8), T(64, 128, 8)),
    ("input_grad", "half", "long"): (T(64, 16, 24), T(64, 32, 24), T(64, 64, 24), T(64, 128, 12)),
    ("input_grad", "tf32", "short"): (T(64, 16, 8), T(64, 32, 8), T(64, 64, 8), T(64, 128, 4)),
    ("input_grad", "tf32", "long"): (T(64, 16, 24), T(64, 32, 24), T(64, 64, 12), T(64, 128, 4)),
    ("input_grad", "float32", "short"): (T(64, 16, 8), T(64, 32, 8), T(64, 64, 4), T(64, 32, 8)),
    ("input_grad", "float32", "long"): (T(64, 16, 22), T(64, 32, 12), T(64, 64, 4), T(64, 32, 8)),
    ("weight_grad", "half", "short"): (T(64, 16, 8), T(64, 32, 8), T(64, 64, 8), T(64, 128, 8)),
    ("weight_grad", "half", "long"): (T(64, 16, 24), T(64, 32, 24), T(64, 64, 24), T(32, 128, 16)),
    ("weight_grad", "tf32", "short"): (T(64, 16, 8), T(64, 32, 8), T(64, 64, 8), T(32, 128, 8)),
    ("weight_grad", "tf32", "long"): (T(64, 16, 24), T(32, 32, 24), T(32, 64, 24), T(32, 128, 16)),
    ("weight_grad", "float32", "short"): (T(64, 16, 8), T(64, 32, 8), T(64, 64, 8), T(32, 128, 8)),
    ("weight_grad", "float32", "long"): (T(64, 16, 24), T(32, 32, 24), T(32, 64, 24), T(32, 64, 24)),
    ("both", "half", "short"): (T(64, 16, 8), T(64, 32, 8), T(64, 64, 8), T(64, 128, 8)),
    ("both", "half", "long"): (T(64, 16, 16), T(64, 32, 16), None, None),
    ("both", "tf32", "short"): (T(64, 16, 8), T(64, 32, 8), T(64, 64, 8), None),
    ("both", "tf32", "long"): (None, None, None, None),
    ("both", "float32", "short"): (T(64, 16, 8), T(64, 32, 8), None, None),
    ("both", "float32", "long"): (None, None, None, None),
}
# Other chips hold both operands of a product in registers.
OTHER_TILES: Table = HOPPER_TILES | {
    ("forward", "float32", "short"): (T(128, 16, 8), T(64, 32, 8), T(64, 64, 8), T(64, 64, 8)),
    ("forward", "tf32", "long"): (T(64, 16, 24), T(64, 32, 24), T(64, 64, 12), T(64, 64, 12)),
    ("input_grad", "half", "long"): (T(64, 16, 24), T(64, 32, 24), T(64, 64, 12), T(64, 128, 8)),
    ("input_grad", "tf32", "long"): (T(64, 16, 24), T(64, 32, 12), T(64, 64, 12), T(64, 128, 4)),
    ("weight_grad", "half", "short"): (T(64, 16, 8), T(64, 32, 8), T(64, 64, 8), T(32, 128, 8)),
    ("weight_grad", "half", "long"): (T(64, 16, 24), T(64, 32, 24), T(32, 64, 24), T(32, 64, 24)),
    ("weight_grad", "tf32", "long"): (T(32, 16, 24), T(32, 32, 24), T(32, 64, 24), T(32, 64, 24)),
    ("weight_grad", "float32", "short"): (T(64, 16, 8), T(32, 32, 8), T(32, 64, 8), T(32, 64, 8)),
    ("weight_grad", "float32", "long"): (T(32, 16, 24), T(32, 32, 24), T(16, 64, 24), T(16, 64, 24)),
    ("both", "half", "short"): (T(64, 16, 8), T(64, 32, 8), None, None),
    ("both", "half", "long"): (T(64, 16, 16), None, None, None),
    ("both", "tf32", "short"): (T(64, 16, 8), None, None, None),
    ("both", "float32", "short"): (None, None, None, None),
}
# The most outputs that the fused kernels take before `torch.mm` does, which evaluates the features only once. Split
# products keep the tensor cores busy where PyTorch's float32 GEMM cannot use them.
FUSED_OUTPUTS = {"half": 128, "tf32": 128, "float32": 2**24, "float32, few rows": 128, "float32, other cards": 32}
FEW_ROWS = 1024
PACK_FROM_ROWS = 2048  # below this, a launch that packs the weight costs more than strided loads do


@functools.cache
def card(device: torch.device) -> Card:
    if triton.knobs.runtime.interpret:  # a small chip, so that small tests still split their reductions
        return Card(4, "tf32x3", True, 0, is_ptx=False)
    properties: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Card(properties.multi_processor_count, "ieee", False, 0, is_ptx=False)
    return nvidia_card(
        (properties.major, properties.minor), properties.multi_processor_count, properties.shared_memory_per_block_optin
    )


def nvidia_card(capability: tuple[int, int], processors: int, shared_memory: int) -> Card:
    # Only data-centre chips run TF32 more than three times as fast as float32.
    is_data_centre = capability in ((8, 0), (9, 0)) or capability[0] == 10
    return Card(processors, "tf32x3", is_data_centre, shared_memory, is_hopper=capability[0] == 9)


def precision(dtype: torch.dtype, chip: Card) -> str:
    if dtype != torch.float32:
        return "half"
    allowed = torch.backends.cuda.matmul.fp32_precision == "tf32" and chip.exact_float32 != "ieee"
    return "tf32" if allowed else "float32"


def route_key(rows: int, precision: str, chip: Card) -> str:
    """The entry of `FUSED_OUTPUTS` that applies."""
    if precision != "float32":
        return precision
    return "float32, other cards" if not chip.fast_float32 else "float32, few rows" if rows < FEW_ROWS else "float32"


def is_wide(rows: int, weight_shape: torch.Size, precision: str, chip: Card) -> bool:
    is_indexable = weight_shape.numel() < 2**28  # with 32 bits, after padding
    return weight_shape[0] > FUSED_OUTPUTS[route_key(rows, precision, chip)] or not is_indexable


def entry(kernel: str, outputs: int, centres: int, precision: str) -> tuple[tuple[str, str, str], int]:
    """A layer's row and column in a table."""
    column = sum(outputs > width for width in WIDTHS[:-1])
    return (kernel, precision, "long" if centres > SHORT_GRID else "short"), column


def table_for(chip: Card) -> Table:
    return HOPPER_TILES if chip.is_hopper else OTHER_TILES


def tile_for(
    kernel: str, outputs: int, centres: int, precision: str, chip: Card, is_light: bool, step: int
) -> Tile | None:
    """The tile, `step` sizes down. A layer is light unless it holds more values for each input, as derivatives and
    knotted bases do."""
    if kernel in ("expand", "contract"):
        tile: Tile | None = Tile(64, 16, 24, stages=1)
    else:
        row, column = entry(kernel, outputs, centres, precision)
        tile = table_for(chip)[row][column]
    if tile is None or kernel == "both":
        return tile if tile and is_light and not step and outputs <= tile.outputs and centres <= tile.centres else None
    rows, fewest_centres = (32, 8) if kernel == "weight_grad" else (64, 4)
    limits = [
        tile,
        Tile(rows, 128, 24),
        Tile(rows, 128, 12),
        Tile(rows, 64, fewest_centres),
        Tile(rows, 32, fewest_centres),
        Tile(rows, 16, 2, stages=1),
    ]
    return Tile(*map(min, tile, limits[min(step if is_light else step + 3, LAST_STEP)]))


def span(centres: int, most: int) -> int:
    """The length that covers the centres with the least work. A span's products take centres in pairs, and to begin
    one costs about as much as two more."""
    return min(range(min(most, centres), 0, -1), key=lambda n: -(-centres // n) * (n + n % 2 + 2))


def cuts(kernel: str, length: int) -> tuple[int, ...]:
    """Where a span's products begin, and where the last one ends. Each takes 8, 4 or 2 centres."""
    ends = [0]
    while (left := length - ends[-1]) > 0:
        # The weight gradient's features are a product's rows, of which Hopper's fastest takes 64.
        ends.append(ends[-1] + (8 if left > 6 or kernel in ("weight_grad", "both") else 4 if left > 2 else 2))
    return tuple(ends)
