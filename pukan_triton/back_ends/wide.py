"""The route for layers that are mostly a matrix product: features in bounded chunks, and `torch.mm` for the rest.

The weight is contiguous, and is used as it lies. Products write through `out=`, which autocast leaves alone.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..grid.table import GridTable, feature_dtype
from .protocol import Gradients, Halves, Terms, Wanted, channel_count, output_shape


class WideRoute(NamedTuple):
    kernels: Halves
    chunk: int  # features at a time

    def forward(self, x: Tensor, weight: Tensor, s: Tensor | None, grid: GridTable, terms: Terms) -> Tensor:
        y = weight.new_empty(output_shape(x, weight, s, terms))
        for rows, x_chunk, s_chunk, features in self._chunks(x, weight, s, terms):
            self.kernels.expand(x_chunk, s_chunk, grid, terms, features)
            for channel, y_channel in zip(features, y.view(-1, *y.shape[-2:]), strict=True):
                torch.mm(channel.flatten(1), weight.flatten(1).T, out=y_channel[rows])
        return y

    def gradients(
        self, x: Tensor, weight: Tensor, s: Tensor | None, v: Tensor, grid: GridTable, terms: Terms, wanted: Wanted
    ) -> Gradients:
        pieces, dweight = [], None
        for rows, x_chunk, s_chunk, scratch in self._chunks(x, weight, s, terms):
            v_chunk, matrix = v[..., rows, :].flatten(0, -2).to(weight.dtype), scratch.flatten(2).flatten(0, 1)
            if wanted.x or wanted.s:
                torch.mm(v_chunk, weight.flatten(1), out=matrix)
                pieces.append(self.kernels.contract(x_chunk, s_chunk, scratch, grid, terms, wanted))
            if wanted.weight:
                self.kernels.expand(x_chunk, s_chunk, grid, terms, scratch)
                summand = weight.new_empty(weight.shape)
                torch.mm(v_chunk.T, matrix, out=summand.flatten(1))
                dweight = summand if dweight is None else dweight.to(feature_dtype(weight.dtype)).add_(summand)
        dx, ds = map(_joined, zip(*pieces, strict=True)) if pieces else (None, None)
        return dx, None if dweight is None else dweight.to(weight.dtype), ds

    def _chunks(
        self, x: Tensor, weight: Tensor, s: Tensor | None, terms: Terms
    ) -> Iterator[tuple[slice, Tensor, Tensor | None, Tensor]]:
        """Rows in whole 16s, so that every piece stays aligned; their x and s; and room for their features."""
        channels, depth = channel_count(terms), weight.shape[1] * weight.shape[2]
        step = max(16, self.chunk // (channels * depth) // 16 * 16)
        room = weight.new_empty(channels * min(step, len(x)) * depth)
        for start in range(0, len(x), step):
            rows, count = slice(start, start + step), min(step, len(x) - start)
            features = room[: channels * count * depth].view(channels, count, *weight.shape[1:])
            yield rows, x[rows], None if s is None else s[:, rows], features


def _joined(chunks: tuple[Any, ...]) -> Tensor | None:
    return chunks[0] if len(chunks) == 1 or chunks[0] is None else torch.cat(chunks, -2)
