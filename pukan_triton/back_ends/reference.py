"""The layer in standard PyTorch ops: the definition, the tests' oracle and the fallback."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import modes
from ..bases import Knotted
from ..bases.basis import Place, binomial
from ..bases.gaussian import Gaussian
from ..grid import GridTable, table
from .protocol import (
    REACH_IN_SCALES,
    REACH_OF_A_RATIO,
    Gradients,
    JetRule,
    Layer,
    Stack,
    Terms,
    Wanted,
    channel_count,
    highest_order,
)

KERNEL_ORDERS = 0
_CHUNK = 2**21  # features at a time on the CPU, where each larger temporary is fresh memory from the system

ByOrder = list[Tensor] | dict[int, Tensor]  # psi and its derivatives


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    return None


def rows_to_lower(weight_shape: tuple[int, ...], dtype: torch.dtype) -> int | None:
    return 0


def stack(layers: Sequence[Layer], row_bits: int, rule: JetRule | None) -> Stack | None:
    return None


def features(x: Tensor, grid: GridTable, order: int = 0) -> list[Tensor]:
    """psi and its derivatives in x up to `order`, each (*, I, G), in the table's dtype."""
    if isinstance(basis := grid.basis, Knotted):
        phi = basis.derivatives(x.to(grid.values.dtype).unsqueeze(-1), grid.values, grid.num_centers, order)
        return _normalised(phi, True, basis.guard) if basis.normalize else phi
    last, (scale, guard, normalised) = grid.num_centers - 1, _settings(grid.values)
    guard = _either(normalised, guard, 1.0)  # with no total in the denominator, this makes psi = phi
    is_ratio = guard == 0

    offset, width = _offset_and_width(x, grid.values, basis.slot)
    t = (offset / width * last).unsqueeze(-1)
    reach, position = _either(is_ratio, REACH_OF_A_RATIO[t.dtype], REACH_IN_SCALES * scale), t.detach()
    limited = position.clamp(-reach, last + reach)
    t = torch.where((position - limited).abs() > 0, limited, t)  # `clamp` alone would hide NaN's gradient
    nearest, cell = limited.round().clamp(0, last), limited.floor() - (limited == last).to(t.dtype)
    place = Place(t, _either(is_ratio, nearest, t), cell, scale, _either(is_ratio, 1, 0))

    g = torch.arange(grid.num_centers, dtype=t.dtype, device=x.device)
    exponent = basis.exponent(place, g)
    if normalised is False:
        psi = basis.derivatives(place, g, exponent.exp(), order)
    elif is_ratio is True and isinstance(basis, Gaussian) and order == 0:  # one op for three, forward and backward
        psi = [exponent.softmax(-1)]
    else:
        if is_ratio is not True:
            # Scale phi and the guard alike so that the larger is 1, or autograd's higher derivatives overflow.
            log_guard = (t.new_zeros(()) + guard).log()
            shift = torch.maximum(basis.exponent(place, nearest).detach(), log_guard)
            exponent, guard = exponent - shift, torch.exp(log_guard - shift)
        psi = _normalised(basis.derivatives(place, g, exponent.exp(), order), normalised, guard)
    return [psi[n] * (last / width.unsqueeze(-1)) ** n if n else psi[0] for n in range(order + 1)]


def _normalised(phi: list[Tensor], normalised: Tensor | bool, guard: Tensor | float) -> list[Tensor]:
    """Leibniz's rule on phi = psi * total."""
    psi, total = list(phi), [_either(normalised, values.sum(-1, keepdim=True), 0.0) for values in phi]
    for n in range(len(phi)):
        for k in range(n):
            psi[n] = psi[n] - binomial(n, k) * psi[k] * total[n - k]
        psi[n] = psi[n] / (total[0] + guard)
    return psi


def _settings(values: Tensor) -> tuple[Any, Any, Any]:
    """The scale, guard and normalisation. As Python values they save work; a device or a recording needs tensors."""
    if modes.is_on_host(values) and not modes.is_exported() and modes.current() != "traced":
        header = table.header(values)
        return header.scale, header.guard, header.normalize
    scale, guard = values.detach()[table.SCALE : table.BASIS].view(2, table.PIECES).sum(1)
    return scale, guard, values[table.NORMALISED] > table.TAKEN


def _either(condition: Tensor | bool, if_true: Any, if_false: Any) -> Any:
    if isinstance(condition, Tensor):
        return torch.where(condition, if_true, if_false)
    return if_true if condition else if_false


def _offset_and_width(x: Tensor, values: Tensor, slot: int) -> tuple[Tensor, Tensor]:
    """x - lo, and hi - lo. The width is NaN if the table is not of this basis alone."""
    values, inputs = values.detach(), x.shape[-1]
    pieces = values[table.BOUNDS : table.BOUNDS + table.PIECES * 2 * inputs].view(table.PIECES, 2, inputs)
    is_open = values[table.DOMAIN_CHOSEN] == 0
    pieces = pieces / (values[table.DOMAIN_CHOSEN] + is_open)
    if values.dtype == torch.float64:
        lo, hi = pieces.sum(0)
        offset, width = x - lo, hi - lo
    else:
        (lo, hi), (lo_tail, hi_tail) = pieces[0], pieces[1]
        offset, width = x - lo - lo_tail, (hi - lo) + (hi_tail - lo_tail)
    form = values[table.UNNORMALISED : table.SCALE].amax(0)
    return offset, (width + is_open).where(torch.minimum(form, values[table.BASIS + slot]) > table.TAKEN, math.nan)


def forward(x: Tensor, weight: Tensor, s: Tensor | None, grid: GridTable, terms: Terms) -> Tensor:
    if x.is_cpu and modes.current() == "eager" and x.numel() * grid.num_centers > 4 * _CHUNK and s is None:
        chunks = x.split(max(1, _CHUNK // (x.shape[1] * grid.num_centers)))
        return torch.cat([forward_from(features(chunk, grid), weight, s, terms) for chunk in chunks])
    return forward_from(features(x, grid, highest_order(terms)), weight, s, terms)


def forward_from(psi: ByOrder, weight: Tensor, s: Tensor | None, terms: Terms) -> Tensor:
    phi = _channels(psi, s, terms)
    size = weight.shape[1] * weight.shape[2]  # `is_grads_batched` cannot flatten, and no rows leave -1 ambiguous
    return torch.nn.functional.linear(phi.reshape(*phi.shape[:-2], size).to(weight.dtype), weight.reshape(-1, size))


def gradients(
    x: Tensor, weight: Tensor, s: Tensor | None, v: Tensor, grid: GridTable, terms: Terms, wanted: Wanted
) -> Gradients:
    return gradients_from(features(x, grid, highest_order(terms, wanted.x)), x, weight, s, v, terms, wanted)


def gradients_from(
    psi: ByOrder, x: Tensor, weight: Tensor, s: Tensor | None, v: Tensor, terms: Terms, wanted: Wanted
) -> Gradients:
    v = v.reshape(channel_count(terms), x.shape[0], weight.shape[0])
    dx = dweight = ds = None
    if wanted.x or wanted.s:
        dx, ds = _input_grads(x, s, torch.tensordot(v, weight, 1), psi, terms, wanted)
    if wanted.weight:
        phi = _channels(psi, s, terms).reshape(*v.shape[:2], *weight.shape[1:])
        dweight = torch.tensordot(v, phi.to(v.dtype), ([0, 1], [0, 1]))
    return dx, dweight, ds


def expand(x: Tensor, s: Tensor | None, grid: GridTable, terms: Terms, out: Tensor) -> None:
    out.copy_(_channels(features(x, grid, highest_order(terms)), s, terms))


def contract(
    x: Tensor, s: Tensor | None, z: Tensor, grid: GridTable, terms: Terms, wanted: Wanted
) -> tuple[Tensor | None, Tensor | None]:
    return _input_grads(x, s, z, features(x, grid, highest_order(terms, wanted.x)), terms, wanted)


def _input_grads(
    x: Tensor, s: Tensor | None, z: Tensor, psi: ByOrder, terms: Terms, wanted: Wanted
) -> tuple[Tensor | None, Tensor | None]:
    def sums(raised: int) -> Tensor:
        return torch.stack([(z[channel] * psi[order + raised]).sum(-1) for channel, order in terms])

    dx = (sums(1) if s is None else s * sums(1)).sum(0).to(x.dtype) if wanted.x else None
    return dx, sums(0).to(x.dtype) if wanted.s else None


def _channels(psi: ByOrder, s: Tensor | None, terms: Terms) -> Tensor:
    """Each channel's sum of s * psi⁽ⁿ⁾ over its terms: (C, B, I, G), or (B, I, G) for the plain layer."""
    if s is None:
        return psi[0]
    channels = [torch.zeros_like(psi[terms[0][1]])] * channel_count(terms)
    for factor, (channel, order) in zip(s.unsqueeze(-1).unbind(), terms, strict=True):
        channels[channel] = channels[channel] + factor * psi[order]
    return torch.stack(channels)
