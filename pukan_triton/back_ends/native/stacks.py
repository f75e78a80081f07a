"""Whole layers in one call of the CPU kernels, base branch and bias included, with their plans made once."""

from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...grid import GridTable, table
from ..protocol import PLAIN, JetRule, Layer, Stack
from . import library
from .library import LayerPlans, Tensors
from .plans import FORWARD, GRADIENTS, plan


def stack(layers: Sequence[Layer], row_bits: int, rule: JetRule | None) -> Stack | None:
    # The kernels' base branch has lanes along rows. With few rows, a large one is better left to torch.
    is_wasteful = row_bits < 6 and any(base is not None and base.numel() > 2**13 for _, _, base, _ in layers)
    return None if rule or is_wasteful or layers[0].weight.itemsize < 4 else _Stack(layers, row_bits)


class _Stack:
    def __init__(self, layers: Sequence[Layer], row_bits: int) -> None:
        tasks = (FORWARD, False), (GRADIENTS, False), (GRADIENTS, True)
        self.plans = [  # kept, since the copies below point into their memory
            tuple(
                plan(table.header_of(grid), weight.shape, weight.dtype, PLAIN, True, *task, row_bits) for task in tasks
            )
            for grid, weight, _, _ in layers
        ]
        self.layers = (LayerPlans * len(layers))(*[LayerPlans(*own) for own in self.plans])
        *self.hidden_widths, self.width = [len(layer.weight) for layer in layers]

    def forward(
        self, x: Tensor, grids: Sequence[GridTable], parameters: Sequence[Any], for_backward: bool
    ) -> list[Tensor]:
        rows = x.shape[0]
        hidden = [x.new_empty(rows, width) for width in self.hidden_widths] if for_backward else []
        y = x.new_empty(rows, self.width)
        places: Sequence[Any] = hidden or [None] * len(grids)
        self._run(Tensors(rows=rows, y=y.data_ptr()), x, grids, [*parameters, *places])
        return [*hidden, y]

    def gradients(
        self,
        inputs: Sequence[Tensor],
        grids: Sequence[GridTable],
        parameters: Sequence[Any],
        v: Tensor,
        needs: Sequence[bool],
    ) -> list[Tensor | None]:
        x, *hidden = inputs
        results = [torch.empty_like(given) if need else None for given, need in zip(parameters, needs[1:], strict=True)]
        dx = x.new_empty(*x.shape) if needs[0] else None
        ends = Tensors(rows=x.shape[0], v=v.data_ptr(), dx=library.address(dx))
        ends.v_row_stride, ends.v_output_stride = v.stride()
        self._run(ends, x, grids, [*parameters, *hidden, *results])
        return [dx, *results]

    def _run(self, ends: Tensors, x: Tensor, grids: Sequence[GridTable], others: list[Tensor | None]) -> None:
        """See `pukan_run_stack` in csrc/api.h for the order of the addresses."""
        ends.threads, ends.x = torch.get_num_threads(), x.data_ptr()
        ends.x_row_stride, ends.x_input_stride = x.stride()
        tables = [grid.values.data_ptr() for grid in grids]
        addresses = array("Q", tables + [0 if tensor is None else tensor.data_ptr() for tensor in others])
        library.check(library.LIBRARY.pukan_run_stack(self.layers, len(grids), ends, addresses.buffer_info()[0]))
