"""The route for layers that are mostly a matrix product: features in bounded chunks, and `torch.mm` for the rest.

`matrix` is the weight as (O, I * G), in the order in which the back end lays out its features.
Products write through `out=`, which autocast leaves alone.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .contract import Gradients, Terms, Wanted, channel_count, feature_dtype, output_shape

Expand = Callable[[Tensor, Tensor | None], Tensor]  # x and s to each channel's features, (C, B, I * G)
Contract = Callable[[Tensor, Tensor | None, Tensor], tuple[Tensor | None, Tensor | None]]  # x, s and z to dx and ds


def forward(x: Tensor, matrix: Tensor, s: Tensor | None, terms: Terms, chunk: int, expand: Expand) -> Tensor:
    y = matrix.new_empty(output_shape(x, matrix, s, terms))
    for rows, x_chunk, s_chunk in _chunks(x, matrix, s, terms, chunk):
        for features, y_channel in zip(expand(x_chunk, s_chunk), y.view(-1, *y.shape[-2:]), strict=True):
            torch.mm(features, matrix.T, out=y_channel[rows])
    return y


def gradients(
    x: Tensor,
    matrix: Tensor,
    s: Tensor | None,
    v: Tensor,
    terms: Terms,
    wanted: Wanted,
    chunk: int,
    expand: Expand,
    contract: Contract,
) -> Gradients:
    """The weight's gradient comes in the matrix's layout, and in its dtype or float32."""
    dx = x.new_empty(x.shape) if wanted.x else None
    ds = s.new_empty(s.shape) if wanted.s and s is not None else None
    total = None
    for rows, x_chunk, s_chunk in _chunks(x, matrix, s, terms, chunk):
        v_chunk = v[..., rows, :].flatten(0, -2).to(matrix.dtype)
        if wanted.x or wanted.s:
            z = matrix.new_empty(len(v_chunk), matrix.shape[1])
            for whole, part in zip((dx, ds), contract(x_chunk, s_chunk, torch.mm(v_chunk, matrix, out=z)), strict=True):
                if whole is not None and part is not None:
                    whole[..., rows, :] = part
            del z
        if wanted.weight:
            summand = torch.mm(v_chunk.T, expand(x_chunk, s_chunk).flatten(0, 1), out=torch.empty_like(matrix))
            total = summand if total is None else total.to(feature_dtype(total.dtype)).add_(summand)
    return dx, total, ds


def _chunks(
    x: Tensor, matrix: Tensor, s: Tensor | None, terms: Terms, chunk: int
) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
    """Rows whose features number about `chunk`, in whole 16s so that every piece stays aligned."""
    step = max(16, chunk // (channel_count(terms) * matrix.shape[1]) // 16 * 16)
    for start in range(0, len(x), step):
        rows = slice(start, start + step)
        yield rows, x[rows], None if s is None else s[:, rows]
