"""Example inputs: splitting them, and running a model on them a batch at a time."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..fitting.least_squares import on_host

Batch = tuple[Any, ...]  # a call's positional arguments
Examples = Tensor | Batch | Sequence[Tensor | Batch]

_BATCH_ROWS = 128  # pykan holds several (rows, O, I) tensors


def batches(examples: Examples) -> list[Batch]:
    return [
        batch if isinstance(batch, tuple) else (batch,)
        for batch in (examples if isinstance(examples, list) else [examples])
    ]


def split(examples: Examples) -> tuple[list[Batch], list[Batch]]:
    """Batches to fit on, and a fifth held out."""
    if isinstance(examples, list):
        if len(given := batches(examples)) < 2:
            raise ValueError("a list of example_inputs needs at least two batches, so that one can be held out")
        return [batch for index, batch in enumerate(given) if index % 5], given[::5]
    arguments = examples if isinstance(examples, tuple) else (examples,)
    lengths = {len(argument) if argument.dim() else 0 for argument in arguments if isinstance(argument, Tensor)}
    if len(lengths) != 1 or (rows := lengths.pop()) < 2:
        raise ValueError(
            "example_inputs must be a tensor of at least two rows, a tuple of such arguments with equal rows, "
            "or a list of whole batches"
        )
    order = torch.randperm(rows, generator=torch.Generator().manual_seed(0), device="cpu")

    def batches_of(chosen: Tensor) -> list[Batch]:
        pieces = chosen.tensor_split(-(-len(chosen) // _BATCH_ROWS))
        return [tuple(a.detach()[piece] if isinstance(a, Tensor) else a for a in arguments) for piece in pieces]

    held = max(1, rows // 5)
    return batches_of(order[held:]), batches_of(order[:held])


def _output(model: nn.Module, batch: Batch, first_only: bool) -> list[Tensor]:
    result = model(*batch)
    leaves = tree_leaves(result[0] if first_only else result)
    if not (floats := [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]):
        raise ValueError("the model's output holds no floating-point tensor to compare")
    return floats


def _as_vector(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


@torch.no_grad()
def outputs(model: nn.Module, batches: list[Batch], first_only: bool) -> list[Tensor]:
    """Each floating-point output over all batches, as (values, columns); with `first_only`, only a tuple's first."""

    def joined(parts: tuple[Tensor, ...]) -> Tensor:
        widths = {part.shape[-1] if part.dim() > 1 else 1 for part in parts}
        columns = widths.pop() if len(widths) == 1 else 1  # a last axis that varies is not one of columns
        return _as_vector(parts).view(-1, max(columns, 1))

    return [joined(parts) for parts in zip(*[_output(model, batch, first_only) for batch in batches], strict=True)]


def error_by_spread(result: Tensor, expected: Tensor) -> float:
    """The worst column's RMS error over its own standard deviation, so that no offset or larger column hides it."""
    if not expected.numel():
        return 0.0
    resolution = min(1.0, 1e3 * torch.finfo(expected.dtype).eps)  # a smaller spread is partly rounding
    result, expected = on_host(result), on_host(expected)
    size, spread = expected.square().mean(0).sqrt(), expected.std(0, correction=0)
    unit = spread.maximum(resolution * size).where(spread > 0, size.where(size > 0, size.max())).clamp(min=1e-300)
    return float(((result - expected).square().mean(0).sqrt() / unit).max().nan_to_num(math.inf))


@torch.enable_grad()
def input_gradients(model: nn.Module, batches: list[Batch], first_only: bool) -> Tensor | None:
    """The gradient of a fixed random sum of the outputs, or None if no input has one."""
    generator, gradients = torch.Generator().manual_seed(0), []
    for batch in batches:
        batch = tuple(
            a.detach().clone().requires_grad_() if isinstance(a, Tensor) and a.is_floating_point() else a for a in batch
        )
        leaves = [argument for argument in batch if isinstance(argument, Tensor) and argument.requires_grad]
        if not leaves or not (y := _as_vector(_output(model, batch, first_only))).requires_grad:
            return None
        v = torch.randn(y.shape, generator=generator, device="cpu").to(y)
        gradients += [grad.flatten() for grad in torch.autograd.grad(y, leaves, v, materialize_grads=True)]
    return torch.cat(gradients)
