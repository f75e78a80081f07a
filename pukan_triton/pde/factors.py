"""The chain rule through a layer, as the terms and factors of `back_ends.protocol`."""

import functools
from typing import Any

import torch
from torch import Tensor

from .. import modes
from ..back_ends.protocol import JetRule, Terms, channel_count
from .jet import Jet, Request, common_rows, plus, value_of

Blocks = dict[tuple[int, int], Any]  # factors for a run of channels, by its first channel and its rise in order


def blocks_of(x: Jet) -> Blocks:
    ones, second = x.value.new_ones(1, *x.value.shape), 1 + x.request.inputs
    blocks = {(0, 0): ones, (1, 1): x.first, (second, 2): x.request.pairs(x.first, x.first)}
    return blocks if x.second is None else {**blocks, (second, 1): x.second}


@functools.cache
def jet_rule(inputs: int, summed: bool) -> JetRule:
    """`blocks_of`, as powers of the jet's channels."""
    firsts = range(1, 1 + inputs)
    seconds = [1 + inputs if summed else first + inputs for first in firsts]
    terms_and_factors = [
        ((0, 0), (0, 0)),
        *[((channel, 1), (channel, 1)) for channel in dict.fromkeys([*firsts, *seconds])],
        *[((second, 2), (first, 2)) for first, second in zip(firsts, seconds, strict=True)],
    ]
    return JetRule(*zip(*terms_and_factors, strict=True))


def stacked(blocks: Blocks, x: Jet, terms: Terms) -> tuple[Tensor, Terms]:
    runs = tuple([(start, rise, modes.fixed(block.shape[0]) // len(terms)) for (start, rise), block in blocks.items()])
    return torch.cat([x.full(block) for block in blocks.values()]), _terms_for(terms, runs)


def times_factors(blocks: Blocks, x: Jet, s: Any) -> Blocks:
    """From the derivatives of psi(x) to those of s psi(x), by the product rule."""
    factor, second = value_of(s), 1 + x.request.inputs
    blocks = {key: block.unsqueeze(1) * factor for key, block in blocks.items()}
    if isinstance(s, Jet):
        common_rows([x.with_axes(3), s])
        blocks[second, 1] = plus(blocks.get((second, 1)), x.request.cross(x.first.unsqueeze(1), s.first))
        blocks[1, 0], blocks[second, 0] = s.first, s.second
    return {key: block.expand(-1, *factor.shape).flatten(0, 1) for key, block in blocks.items() if block is not None}


@modes.constant_when_compiled
def _terms_for(terms: Terms, runs: tuple[tuple[int, int, int], ...]) -> Terms:
    return _cached_terms(terms, runs)


@functools.lru_cache(maxsize=256)
def _cached_terms(terms: Terms, runs: tuple[tuple[int, int, int], ...]) -> Terms:
    """Each of the jet's channels gets a copy of the call's own."""
    channels = channel_count(terms)
    return tuple(
        ((start + k) * channels + channel, order + rise)
        for start, rise, count in runs
        for k in range(count)
        for channel, order in terms
    )


def parts_of(y: Tensor, request: Request) -> tuple[Tensor, Tensor, Tensor]:
    value, first, second = y.split_with_sizes([1, request.inputs, request.channels])
    return value.squeeze(0), first, second


def whole(value: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return torch.cat([value.unsqueeze(0), first, second])
