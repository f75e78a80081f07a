"""The Jacobian of residuals in the parameters, held as factors."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .uses import Use, uses_in, visits_for

MOST_LOOSE_ENTRIES = 256  # of parameters with no factors, each of which costs a backward pass
_LARGEST_GRAM, _MOST_NUMBERS = 4096, 2**25
_BAND = 192  # rows of a Gram matrix computed at a time, so that only its lower half is


class Block(NamedTuple):
    """Row m's gradient in one parameter, viewed as (a, b), is the sum over c of left[m, c] ⊗ right[m, c]."""

    left: Tensor  # (rows, channels, a)
    right: Tensor  # (rows, channels, b)

    @property
    def columns(self) -> int:
        return self.left.shape[2] * self.right.shape[2]

    def dense(self) -> Tensor:
        left = self.left.mT
        return (left * self.right if self.left.shape[1] == 1 else left @ self.right).flatten(1)

    def transposed_times(self, vector: Tensor) -> Tensor:
        return ((self.left * vector.view(-1, 1, 1)).flatten(0, 1).T @ self.right.flatten(0, 1)).flatten()

    def squared_norms(self) -> Tensor:
        """(rows, a): each row's, for each slice of the parameter."""
        return ((self.right @ self.right.mT) @ self.left * self.left).sum(1)


def precise(tensor: Tensor) -> Tensor:
    """In float64, which squaring a Jacobian needs; on the CPU if the device has none."""
    return (tensor.cpu() if tensor.is_mps else tensor).detach().double()


def flat(residuals: Sequence[Tensor]) -> Tensor:
    """(points, k) residuals in the order of the Jacobian's rows: by condition, then column, then point."""
    return torch.cat([residual.T.flatten() for residual in residuals])


class Linearisation:
    """Gives the blocks of those parameters for which that is affordable. They are listed in `parameters`.

    Factors assume that a residual's row depends on one row of each layer's call, or on a few that follow a regular
    pattern. That is checked against autograd here. Parameters that fail are *loose*, and go column by column.
    """

    def __init__(self, residuals: Sequence[Tensor], parameters: Sequence[Tensor]) -> None:
        everything = flat(residuals)
        if not (parameters and everything.requires_grad):
            raise ValueError("the residuals depend on no parameter of the model that requires a gradient")
        probe = torch.arange(len(everything), device=everything.device).to(everything).square().sin()
        gradients = torch.autograd.grad(everything, parameters, probe, retain_graph=True, allow_unused=True)
        unchecked = {p: gradient for p, gradient in zip(parameters, gradients, strict=True) if gradient is not None}
        self.interleaved: dict[Tensor, bool] = {}  # whether a point's rows in a call are adjacent, or a batch apart
        for interleaved in (False, True):
            for parameter, block in _factored(residuals, dict.fromkeys(unchecked, interleaved)).items():
                if _agrees(block, precise(probe), precise(unchecked[parameter])):
                    self.interleaved[parameter] = interleaved
                    del unchecked[parameter]
        self.loose: list[Tensor] = []
        for parameter in sorted(unchecked, key=Tensor.numel):
            if sum(map(Tensor.numel, [parameter, *self.loose])) <= MOST_LOOSE_ENTRIES:
                self.loose.append(parameter)
        self.parameters, self.is_complete = [*self.interleaved, *self.loose], len(self.loose) == len(unchecked)

    def blocks(self, residuals: Sequence[Tensor]) -> dict[Tensor, Block]:
        return _factored(residuals, self.interleaved) | _by_columns(flat(residuals), self.loose)


def _agrees(block: Block, probe: Tensor, gradient: Tensor) -> bool:
    difference = block.transposed_times(probe) - gradient.flatten()
    return bool(difference.norm() <= 1e-3 * block.squared_norms().sum().sqrt())


def _factored(residuals: Sequence[Tensor], interleaved: dict[Tensor, bool]) -> dict[Tensor, Block]:
    columns = []  # for each column of each residual: its length, and its blocks
    for residual in residuals:
        uses = [use for use in uses_in(residual) if use.parameter in interleaved]
        columns += [(len(column), _of_column(column, uses, interleaved)) for column in residual.unbind(1)]
    blocks = {}
    for parameter in interleaved:
        if found := [own[parameter] for _, own in columns if parameter in own]:
            unused = Block(*(factor[:1, :0] for factor in found[0]))
            parts = [own.get(parameter, Block(*(f.expand(rows, -1, -1) for f in unused))) for rows, own in columns]
            blocks[parameter] = Block(*map(_stacked, zip(*parts, strict=True)))
    return blocks


def _stacked(factors: Sequence[Tensor]) -> Tensor:
    """Along the rows, with zeros for the channels that some lack."""
    if len(factors) == 1:
        return precise(factors[0])
    channels = max(factor.shape[1] for factor in factors)
    return precise(torch.cat([F.pad(factor, (0, 0, 0, channels - factor.shape[1])) for factor in factors]))


def _of_column(column: Tensor, uses: list[Use], interleaved: dict[Tensor, bool]) -> dict[Tensor, Block]:
    if not uses:
        return {}
    visits = visits_for(column, uses)
    parts: dict[Tensor, list[Block]] = {}
    with torch.no_grad():
        for use in uses:
            if use.node not in visits or (factors := use.factors(visits[use.node])) is None:
                continue
            left, right = factors
            if len(left) % len(column) == 0 and left.shape[1] * right.shape[1] == use.parameter.numel():
                by_point = (_by_point(factor, len(column), interleaved[use.parameter]) for factor in (left, right))
                parts.setdefault(use.parameter, []).append(Block(*by_point))
        return {p: Block(*(torch.cat(factors, 1) for factors in zip(*own, strict=True))) for p, own in parts.items()}


def _by_point(factor: Tensor, points: int, interleaved: bool) -> Tensor:
    return factor.unflatten(0, (points, -1)) if interleaved else factor.unflatten(0, (-1, points)).transpose(0, 1)


def _by_columns(residuals: Tensor, parameters: Sequence[Tensor]) -> dict[Tensor, Block]:
    """Jᵀv is linear in v, and the gradient of one of its entries is a column of J."""
    blocks, v = {}, torch.zeros_like(residuals, requires_grad=True)
    for parameter in parameters:
        (gradient,) = torch.autograd.grad(residuals, parameter, v, create_graph=True)
        columns = [torch.autograd.grad(entry, v, retain_graph=True)[0] for entry in gradient.flatten()]
        right = precise(torch.stack(columns, 1)).unsqueeze(1)
        blocks[parameter] = Block(torch.ones_like(right[..., :1]), right)
    return blocks


def affordable_rows(blocks: Sequence[Block]) -> int:
    """The most rows for which a step holds at most about 1 GiB, and takes seconds at most on one core."""
    columns = sum(block.columns for block in blocks)
    factors = sum(block.left[0].numel() + block.right[0].numel() for block in blocks)
    built = sum(block.columns for block in blocks if block.left.shape[1] > 1)
    by_rows = min(_LARGEST_GRAM, _MOST_NUMBERS // (factors + built))
    by_columns = min(_LARGEST_GRAM**3 // columns**2, _MOST_NUMBERS // (factors + columns))
    return max(by_rows, by_columns if columns <= _LARGEST_GRAM else 0)


class NormalEquations:
    """Minimises |J step + r|² + damping |step|², through the smaller of JᵀJ and JJᵀ."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.blocks, rows = blocks, len(blocks[0].left)
        columns = sum(block.columns for block in blocks)
        self.by_rows = rows < columns
        self.gram = blocks[0].left.new_zeros(min(rows, columns), min(rows, columns))
        if not self.by_rows:
            self.dense = torch.cat([block.dense() for block in blocks], 1)
            self._add_gram(self.dense.T)
            return
        for block in blocks:
            if block.left.shape[1] == 1:  # (a ⊗ b)·(c ⊗ d) = (a·c)(b·d), so this block is never built
                self._add_gram(block.right[:, 0], block.left[:, 0])
            else:
                self._add_gram(block.dense())

    def _add_gram(self, vectors: Tensor, others: Tensor | None = None) -> None:
        for start in range(0, len(vectors), _BAND):
            band, before = slice(start, start + _BAND), slice(start + _BAND)
            if others is None:
                self.gram[band, before].addmm_(vectors[band], vectors[before].T)
            else:
                self.gram[band, before].addcmul_(vectors[band] @ vectors[before].T, others[band] @ others[before].T)

    def factorise(self, damping: float) -> bool:
        """Whether the damping was enough to outweigh the rounding errors."""
        self.damping, damped = damping, self.gram.clone()
        damped.diagonal().add_(damping)
        self.factor, failure = torch.linalg.cholesky_ex(damped)  # reads the lower half only
        return not failure

    def step(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The step, and the change in the residual that J predicts for it."""
        if self.by_rows:
            weights = self._solved(-residual)
            change = -residual - self.damping * weights
            return torch.cat([block.transposed_times(weights) for block in self.blocks]), change
        step = self._solved(-residual @ self.dense)
        return step, self.dense @ step

    def _solved(self, vector: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(self.factor, vector.unsqueeze(1), upper=False)
        return torch.linalg.solve_triangular(self.factor.T, half, upper=True).squeeze(1)
