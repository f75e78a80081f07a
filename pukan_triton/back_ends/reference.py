"""The layer in standard PyTorch ops: the definition, the tests' oracle and the fallback.

Positions are in grid spacings: centre g is at g, and x is at t. Each profile returns phi and its derivatives in t,
divided through by phi's value for a centre at `anchor`. With the nearest centre as the anchor that factor cancels in
the normalisation and nothing underflows, however far out t is. With t itself as the anchor the factor is 1.
"""

import math

import torch
from torch import Tensor

from ..bases import BASES, matern_polynomial
from ..grid import Grid
from .contract import Gradients, Terms, Wanted, channel_count, feature_dtype, highest_order


def features(x: Tensor, grid: Grid, order: int = 0) -> list[Tensor]:
    """psi and its derivatives in x up to `order`, each (*, I, G), in float32 or better."""
    dtype, last = feature_dtype(x.dtype), grid.num_centers - 1
    lo, width = grid.bounds(x.shape[-1], dtype, x.device).unsqueeze(-1)
    reach = grid.reach(dtype)
    t = (x.to(dtype).unsqueeze(-1) - lo) / width * last
    t = t.masked_fill(t < -reach, -reach).masked_fill(t > last + reach, last + reach)  # `clamp` hides NaN's gradient
    g = torch.arange(grid.num_centers, dtype=dtype, device=x.device)
    anchor = t.detach().round().clamp(0, last) if grid.shifted else t
    psi = _PROFILES[BASES[grid.basis].family](t, g, anchor, grid, order)
    if grid.normalize:  # Leibniz's rule on phi = psi * total
        guard: Tensor | float = 0.0
        if grid.guard:  # bring the denominator to 1, or autograd's higher derivatives overflow in powers of 1/guard
            unit = 1 / (psi[0].detach().sum(-1, keepdim=True) + grid.guard)
            psi, guard = [phi * unit for phi in psi], grid.guard * unit
        total = [phi.sum(-1, keepdim=True) for phi in psi]
        for n in range(order + 1):
            for k in range(n):
                psi[n] = psi[n] - math.comb(n, k) * psi[k] * total[n - k]
            psi[n] = psi[n] / (total[0] + guard)
    return [psi[n] * (last / width) ** n if n else psi[0] for n in range(order + 1)]


def _gaussian(t: Tensor, g: Tensor, anchor: Tensor, grid: Grid, order: int) -> list[Tensor]:
    j, rate = g - anchor, 1 / grid.scale**2
    phi = [torch.exp(j * rate * (2 * (t - anchor) - j))]
    for n in range(order):  # Hermite's recurrence; a shifted exponent is linear in t and has no second term
        slope = 2 * rate * j * phi[n]
        phi.append(slope - 2 * rate * n * phi[n - 1] if n and not grid.shifted else slope)
    return phi


def _matern(t: Tensor, g: Tensor, anchor: Tensor, grid: Grid, order: int) -> list[Tensor]:
    rate, cell = BASES[grid.basis].rate / grid.scale, _cell(t, grid)
    side = _side(cell, g)
    r = rate * side * (t - g)
    exponent = rate * (side * (g - anchor) - (side - _side(cell, anchor)) * (t - anchor)) if grid.shifted else -r
    decay = torch.exp(exponent)
    polynomials = [matern_polynomial(grid.basis, n) for n in range(order + 1)]
    return [(q0 + r * (q1 + r * q2)) * decay * (rate * side) ** n for n, (q0, q1, q2) in enumerate(polynomials)]


def _cubic(t: Tensor, g: Tensor, anchor: Tensor, grid: Grid, order: int) -> list[Tensor]:
    cell = _cell(t, grid)
    side, cells_away = _side(cell, g), (cell + 0.5 - g).abs()
    distance = side * (t - g)

    def truncated_power(radius: int, power: int) -> Tensor:
        inside = cells_away < radius
        return ((radius - distance) * inside) ** power if power else inside.to(t.dtype)

    return [
        (-side) ** n
        * (math.perm(3, n) / 6)
        * (truncated_power(2, max(3 - n, 0)) - 4 * truncated_power(1, max(3 - n, 0)))
        for n in range(order + 1)
    ]


_PROFILES = {"gaussian": _gaussian, "matern": _matern, "cubic": _cubic}


def _cell(t: Tensor, grid: Grid) -> Tensor:
    """The centre at or below t. Derivatives that jump on a centre come from the right, and from the left at hi."""
    return t.detach().floor() - (t == grid.num_centers - 1).to(t.dtype)


def _side(cell: Tensor, g: Tensor) -> Tensor:
    """+1 to the right of centre g, else -1. Autograd through `abs` would give 0 on the centre."""
    return (2 * (cell - g) + 1).clamp(-1, 1)


def forward(x: Tensor, weight: Tensor, s: Tensor | None, grid: Grid, terms: Terms) -> Tensor:
    phi = _channels(features(x, grid, highest_order(terms)), s, terms)
    size = weight.shape[1] * weight.shape[2]  # `is_grads_batched` cannot flatten, and no rows leave -1 ambiguous
    return torch.nn.functional.linear(phi.reshape(*phi.shape[:-2], size).to(weight.dtype), weight.reshape(-1, size))


def gradients(
    x: Tensor, weight: Tensor, s: Tensor | None, v: Tensor, grid: Grid, terms: Terms, wanted: Wanted
) -> Gradients:
    psi = features(x, grid, highest_order(terms, wanted.x))
    v = v.reshape(channel_count(terms), x.shape[0], weight.shape[0])
    dx = dweight = ds = None
    if wanted.x or wanted.s:
        z = torch.tensordot(v, weight, 1)  # (C, B, I, G)

        def input_grad(raised: int) -> Tensor:
            return torch.stack([(z[c] * psi[n + raised]).sum(-1) for c, n in terms])

        if wanted.x:
            dx = (input_grad(1) if s is None else s * input_grad(1)).sum(0).to(x.dtype)
        if wanted.s:
            ds = input_grad(0).to(x.dtype)
    if wanted.weight:
        phi = _channels(psi, s, terms).reshape(*v.shape[:2], *weight.shape[1:])
        dweight = torch.tensordot(v, phi.to(v.dtype), ([0, 1], [0, 1]))
    return dx, dweight, ds


def _channels(psi: list[Tensor], s: Tensor | None, terms: Terms) -> Tensor:
    """Each channel's sum of s * psi⁽ⁿ⁾ over its terms: (C, B, I, G), or (B, I, G) for the plain layer."""
    if s is None:
        return psi[0]
    channels = [torch.zeros_like(psi[0])] * channel_count(terms)
    for factor, (c, n) in zip(s.unsqueeze(-1).unbind(), terms, strict=True):
        channels[c] = channels[c] + factor * psi[n]
    return torch.stack(channels)
