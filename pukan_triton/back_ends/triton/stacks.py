"""Layers that feed one another, with the base branch and the bias in the fused kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...grid import GridTable
from ..protocol import PLAIN, JetRule, Layer, Stack, Wanted, layers_of, plain_memory
from . import launch, sums, tiles


def stack(layers: Sequence[Layer], row_bits: int, rule: JetRule | None) -> Stack | None:
    weight = layers[0].weight
    chip, rows = tiles.card(weight.device), 2 ** (row_bits - 1)
    precisions = ("float32", "tf32") if weight.dtype == torch.float32 else ("half",)  # TF32 may be switched on later
    is_wide = any(tiles.is_wide(rows, layer.weight.shape, each, chip) for layer in layers for each in precisions)
    return None if is_wide else _Stack(layers, rule)


class _Stack:
    def __init__(self, layers: Sequence[Layer], rule: JetRule | None) -> None:
        self.rule = rule
        self.forward_sites = [self._site(layer, None) for layer in layers]
        self.gradient_sites: dict[tuple[bool, ...], list[launch.Site | None]] = {}  # by the needs

    def _site(self, layer: Layer, wanted: Wanted | None) -> launch.Site:
        if self.rule is None:
            return launch.fused_site(layer, PLAIN, True, wanted)
        return launch.fused_site(layer, self.rule.terms, False, wanted, self.rule.factors)

    def forward(
        self, x: Tensor, grids: Sequence[GridTable], parameters: Sequence[Any], for_backward: bool
    ) -> list[Tensor]:
        outputs: list[Tensor] = []
        x, batch = plain_memory(x), launch.batch_of(x, parameters[0].dtype)
        for place, site in enumerate(self.forward_sites):
            x = site.launch(batch, x, None, grids[place].values, *parameters[3 * place : 3 * place + 3])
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
        if (sites := self.gradient_sites.get(needs := tuple(needs))) is None:
            sites = self.gradient_sites[needs] = self._sites_for(layers_of(grids, parameters), needs)
        results: list[Tensor | None] = [None] * len(needs)
        split_sums: list[sums.Sum] = []
        inputs, v = [plain_memory(inputs[0]), *inputs[1:]], plain_memory(v)
        batch = launch.batch_of(inputs[0], parameters[0].dtype)
        for place in reversed(range(len(grids))):
            weight, base_weight, bias = 3 * place + 1, 3 * place + 2, 3 * place + 3  # their places in `needs`
            if needs[bias]:
                results[bias] = v.sum(0)
            if (site := sites[place]) is None:
                break
            tensors = inputs[place], None, grids[place].values, v, *parameters[3 * place : 3 * place + 2]
            v, results[weight], _, results[base_weight], own_sums = site.launch(batch, *tensors)
            split_sums += own_sums
            if place and sums.fill_a_launch(split_sums):
                sums.add_up(split_sums)
                split_sums = []
        sums.add_up(split_sums)
        results[0] = v
        return [result if need else None for result, need in zip(results, needs, strict=True)]

    def _sites_for(self, layers: Sequence[Layer], needs: Sequence[bool]) -> list[launch.Site | None]:
        """None for a layer whose input and weights need no gradient. A bias's gradient takes no kernel."""
        sites = []
        for place, layer in enumerate(layers):
            earlier, own = needs[: 3 * place + 1], needs[3 * place + 1 : 3 * place + 3]
            wanted = Wanted(x=any(earlier), weight=any(own), s=False)
            sites.append(self._site(layer, wanted) if any(wanted) else None)
        return sites
