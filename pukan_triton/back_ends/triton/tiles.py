"""Routes and tile sizes. They follow from the shape and the card alone, so equal calls give equal bits."""

import functools
from typing import NamedTuple

import torch
import triton

SMALLEST_SHARED_MEMORY = 48 * 1024  # every kernel's last tile fits in this


class Card(NamedTuple):
    processors: int
    exact_float32: str  # the `input_precision` that gives float32's accuracy
    fast_float32: bool  # whether that beats the vendor's float32 GEMM
    is_ptx: bool = True  # whether kernels are compiled through PTX, and so can hold lines of it


class Tile(NamedTuple):
    rows: int
    inputs: int
    outputs: int
    warps: int
    stages: int
    centres: int = 1  # for the weight gradient: in one product
    groups: int = 1  # and the products in one program


@functools.cache
def card(device: torch.device) -> Card:
    if triton.knobs.runtime.interpret:  # a small chip, so that small tests still split their reductions
        return Card(4, "tf32x3", True, is_ptx=False)
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Card(properties.multi_processor_count, "ieee", False, is_ptx=False)
    return nvidia_card((properties.major, properties.minor), properties.multi_processor_count)


def nvidia_card(capability: tuple[int, int], processors: int) -> Card:
    # Only data-centre chips run TF32 more than three times as fast as float32.
    return Card(processors, "tf32x3", capability in ((8, 0), (9, 0)) or capability[0] == 10)


def precision(dtype: torch.dtype, chip: Card) -> str:
    if dtype == torch.bfloat16 and triton.knobs.runtime.interpret:
        return "widened"
    if dtype != torch.float32:
        return "ieee"
    allowed = torch.backends.cuda.matmul.fp32_precision == "tf32" and chip.exact_float32 != "ieee"
    return "tf32" if allowed else chip.exact_float32


def is_wide(rows: int, weight_shape: torch.Size, products: str, chip: Card) -> bool:
    """Whether to leave the products to `torch.mm`. A fused kernel evaluates the features once per tile of outputs."""
    outputs, inputs, centres = weight_shape
    if outputs * inputs * centres >= 2**31:  # fused kernels index the weight with 32 bits
        return True
    if products != "tf32x3":
        return outputs > 128
    # Split products keep the tensor cores busy where PyTorch's float32 GEMM cannot use them.
    return outputs > (32 if not chip.fast_float32 else 128 if rows < 1024 else 2**31)


def choices(kernel: str, weight_shape: torch.Size, itemsize: int, products: str, plain: bool) -> list[Tile]:
    """A kernel's tile, then a smaller one for a card that is short of shared memory.

    The sizes keep every kernel free of register spills.
    """
    outputs, inputs, centres = weight_shape
    if kernel in ("expand", "contract"):
        return [Tile(32 if plain else 16, 32, 16, 4, 1)]
    # Split products hold each operand twice, and derivatives hold a sum for each order.
    is_light = plain and products != "tf32x3"
    block_o = min(max(16, triton.next_power_of_2(outputs)), 128 if is_light else 64)
    if kernel == "weight_grad":
        # Each group of 8 centres has an accumulator. More groups to a program repeat the denominators less often.
        most, groups = min(3, (192 if is_light else 96) // block_o), triton.cdiv(centres, 8)
        groups = triton.cdiv(groups, triton.cdiv(groups, most))
        block_i = 16 if groups == 1 and block_o >= 64 else 8  # a wide tile of v is worth sharing among more warps
        return [Tile(32, block_i, block_o, block_i // 2, 2, 8, groups), Tile(32, 8, 16, 4, 1, 8)]
    block_i = 32 if plain and itemsize == 2 and inputs > 16 else 16
    first = Tile(128, block_i, block_o, 8, 2) if plain and block_o > 32 else Tile(64, block_i, block_o, 4, 2)
    return [first, Tile(64, 16, 16, 4, 1)]
