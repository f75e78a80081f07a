"""The primitives as registered ops, for the modes that record a program. `autograd.py` gives them their rules.

An op takes only flat values and returns only tensors.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import back_ends
from ..back_ends.protocol import Gradients, Wanted, empty_gradients, output_shape
from ..grid import table
from .calls import Call, run_forward, run_gradients


def flat(call: Call) -> tuple[Tensor, str, str, list[int]]:
    return call.grid.values, call.grid.basis.name, call.backend, [value for term in call.terms for value in term]


def call_from(weight: Tensor, values: Tensor, basis: str, backend: str, terms: list[int]) -> Call:
    grid = table.resolved(values, basis, weight.shape[2])
    return Call(backend, back_ends.load(backend).KERNEL_ORDERS, grid, tuple(zip(terms[::2], terms[1::2], strict=True)))


def only(wanted: Any, tensors: Any) -> Gradients:
    dx, dweight, ds = (tensor if want else None for want, tensor in zip(wanted, tensors, strict=True))
    return dx, dweight, ds


def filled(x: Tensor, results: Sequence[Tensor | None]) -> tuple[Tensor, Tensor, Tensor]:
    first, second, third = (x.new_empty(0) if result is None else result for result in results)
    return first, second, third


_FLAT_CALL = "Tensor table, str basis, str backend, int[] terms"
_FORWARD = f"(Tensor x, Tensor weight, Tensor? s, {_FLAT_CALL}) -> Tensor"
_GRADIENTS = f"(Tensor x, Tensor weight, Tensor? s, Tensor v, {_FLAT_CALL}, bool[] wanted) -> (Tensor, Tensor, Tensor)"


@torch.library.custom_op("pukan_triton::forward", mutates_args=(), schema=_FORWARD)
def forward_op(x: Tensor, weight: Tensor, s: Tensor | None, *call: Any) -> Tensor:
    return run_forward(x, weight, s, call_from(weight, *call))


@torch.library.custom_op("pukan_triton::gradients", mutates_args=(), schema=_GRADIENTS)
def gradients_op(x: Tensor, weight: Tensor, s: Tensor | None, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    *call, wanted = rest
    return filled(x, run_gradients(x, weight, s, v, call_from(weight, *call), Wanted(*wanted)))


@forward_op.register_fake
def _(x: Tensor, weight: Tensor, s: Tensor | None, *call: Any) -> Tensor:
    return weight.new_empty(output_shape(x, weight, s, call_from(weight, *call).terms))


@gradients_op.register_fake
def _(x: Tensor, weight: Tensor, s: Tensor | None, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    return filled(x, empty_gradients(x, weight, s, Wanted(*rest[-1])))
