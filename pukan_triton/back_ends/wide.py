"""The route for layers that are mostly a matrix product: features in bounded chunks, and `torch.mm` for the rest.

The weight is dense, with I or G adjacent in memory, and the features are laid out as it is.
Products write through `out=`, which autocast leaves alone.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..grid.table import GridTable, feature_dtype
from .protocol import Gradients, Halves, Terms, Wanted, channel_count, empty_gradients, output_shape


class WideRoute(NamedTuple):
    kernels: Halves
    chunk: int  # features at a time

    def forward(self, x: Tensor, weight: Tensor, s: Tensor | None, grid: GridTable, terms: Terms) -> Tensor:
        y = weight.new_empty(output_shape(x, weight, s, terms))
        for rows, x_chunk, s_chunk, features in self._chunks(x, weight, s, terms):
            self.kernels.expand(x_chunk, s_chunk, grid, terms, features)
            for channel, y_channel in zip(features, y.view(-1, *y.shape[-2:]), strict=True):
                torch.mm(_matrix(channel), _matrix(weight).T, out=y_channel[rows])
        return y

    def gradients(
        self, x: Tensor, weight: Tensor, s: Tensor | None, v: Tensor, grid: GridTable, terms: Terms, wanted: Wanted
    ) -> Gradients:
        (dx, dweight, ds), total = empty_gradients(x, weight, s, wanted), None
        for rows, x_chunk, s_chunk, scratch in self._chunks(x, weight, s, terms):
            v_chunk = v[..., rows, :].flatten(0, -2).to(weight.dtype)
            if wanted.x or wanted.s:
                torch.mm(v_chunk, _matrix(weight), out=_matrix(scratch))
                parts = self.kernels.contract(x_chunk, s_chunk, scratch, grid, terms, wanted)
                for whole, part in zip((dx, ds), parts, strict=True):
                    if whole is not None and part is not None:
                        whole[..., rows, :] = part
            if wanted.weight:
                self.kernels.expand(x_chunk, s_chunk, grid, terms, scratch)
                summand = torch.mm(v_chunk.T, _matrix(scratch), out=torch.empty_like(_matrix(weight)))
                total = summand if total is None else total.to(feature_dtype(total.dtype)).add_(summand)
        if dweight is not None and total is not None:
            dweight.copy_(total.as_strided(weight.shape, (total.shape[1], *weight.stride()[1:])))
        return dx, dweight, ds

    def _chunks(
        self, x: Tensor, weight: Tensor, s: Tensor | None, terms: Terms
    ) -> Iterator[tuple[slice, Tensor, Tensor | None, Tensor]]:
        """Rows in whole 16s, so that every piece stays aligned; their x and s; and room for their features."""
        channels, depth = channel_count(terms), weight.shape[1] * weight.shape[2]
        step = max(16, self.chunk // (channels * depth) // 16 * 16)
        room = weight.new_empty(channels * min(step, len(x)) * depth)
        for start in range(0, len(x), step):
            rows, count = slice(start, start + step), min(step, len(x) - start)
            shape, strides = (channels, count, *weight.shape[1:]), (count * depth, depth, *weight.stride()[1:])
            yield rows, x[rows], None if s is None else s[:, rows], room.as_strided(shape, strides)


def _matrix(tensor: Tensor) -> Tensor:
    """(..., I, G) as rows of I * G values, in the order in which they lie in memory."""
    depth = tensor.shape[-2] * tensor.shape[-1]
    return tensor.as_strided((tensor.numel() // depth, depth), (depth, 1))
