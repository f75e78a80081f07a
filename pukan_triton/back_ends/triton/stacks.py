"""Plain layers that feed one another, with the base branch and the bias in the fused kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...grid import GridTable
from ..protocol import PLAIN, Layer, Stack, Wanted, layers_of
from . import launch, sums, tiles


def stack(layers: Sequence[Layer], row_bits: int) -> Stack | None:
    weight = layers[0].weight
    chip, rows = tiles.card(weight.device), 2 ** (row_bits - 1)
    precisions = ("float32", "tf32") if weight.dtype == torch.float32 else ("half",)  # TF32 may be switched on later
    is_wide = any(tiles.is_wide(rows, layer.weight.shape, each, chip) for layer in layers for each in precisions)
    return None if is_wide else _Stack()


class _Stack:
    def forward(
        self, x: Tensor, grids: Sequence[GridTable], parameters: Sequence[Any], for_backward: bool
    ) -> list[Tensor]:
        outputs: list[Tensor] = []
        for layer in layers_of(grids, parameters):
            x = launch.forward(x, None, layer, PLAIN)
            outputs = [*outputs, x] if for_backward else [x]
        return outputs

    def gradients(
        self,
        inputs: Sequence[Tensor],
        grids: Sequence[GridTable],
        parameters: Sequence[Any],
        v: Any,
        needs: Sequence[bool],
    ) -> list[Tensor | None]:
        results: list[Tensor | None] = [None] * len(parameters)
        split_sums: list[sums.Sum] = []
        for place in reversed(range(len(grids))):
            own = slice(3 * place, 3 * place + 3)
            need_weight, need_base, need_bias = needs[1:][own]
            wanted = Wanted(x=any(needs[: 1 + 3 * place]), weight=need_weight or need_base, s=False)
            dbias, layer = v.sum(0) if need_bias else None, Layer(grids[place], *parameters[own])
            (v, dweight, _), dbase, own_sums = launch.gradients(inputs[place], None, v, layer, PLAIN, wanted)
            split_sums += own_sums
            results[own] = dweight if need_weight else None, dbase if need_base else None, dbias
            if sums.fill_a_launch(split_sums):
                sums.add_up(split_sums)
                split_sums = []
            if v is None:
                break
        sums.add_up(split_sums)
        return [v, *results]
