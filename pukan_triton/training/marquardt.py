"""Levenberg-Marquardt steps."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import ops
from ..grid.module import GridModule
from . import steps
from .conditions import Condition, column_lengths, residuals_of, row_factors
from .jacobian import Block, Linearisation, NormalEquations, flat, precise
from .uses import feeding_layers, uses_in

_CORRECTIONS = 4
_LEAST_DAMPING = 1e-17  # relative to JᵀJ's trace; float64 resolves no less
_TRIES = 12
_ONLY_ROUNDING = 1e-5  # a sum that is so small beside its terms gives no direction to stretch in


class Linearised(NamedTuple):
    residual: Tensor  # flat, and like the blocks multiplied by `factors`
    blocks: dict[Tensor, Block]
    factors: Tensor
    column_lengths: list[int]


class Marquardt:
    """Trains the model's parameters in place. `weights` has one entry for each column of each residual."""

    def __init__(self, model: nn.Module, sample: Sequence[Condition]) -> None:
        self.model = model
        with ops.layer_by_layer():
            residuals = residuals_of(model, sample)
        self.linearisation = Linearisation(residuals, [p for p in model.parameters() if p.requires_grad])
        hidden = feeding_layers([use for residual in residuals for use in uses_in(residual)])
        self.outputs = set(self.linearisation.interleaved) - hidden
        self.weights = precise(residuals[0]).new_ones(len(column_lengths(residuals)))
        self.modes = {
            layer.weight: modes.to(self.weights)
            for layer in model.modules()
            if isinstance(layer, GridModule) and (modes := steps.modes_of(layer.grid)) is not None
        }
        self.damping: float | None = None  # relative to JᵀJ's trace

    def linearised(self, conditions: Sequence[Condition]) -> Linearised:
        with ops.layer_by_layer():
            residuals = residuals_of(self.model, conditions)
        factors, blocks = row_factors(residuals, self.weights), self.linearisation.blocks(residuals)
        weighted = {p: Block(block.left * factors.view(-1, 1, 1), block.right) for p, block in blocks.items()}
        return Linearised(factors * precise(flat(residuals)), weighted, factors, column_lengths(residuals))

    def in_unit_steps(self, now: Linearised) -> tuple[list[Block], dict[Tensor, Tensor]]:
        """The Jacobian in the coordinates that are damped, and each parameter's step size."""
        blocks, sizes = [], {}
        for parameter, (left, right) in now.blocks.items():
            if parameter in self.modes:
                right = (right.unflatten(2, (-1, parameter.shape[2])) @ self.modes[parameter]).flatten(2)
            if parameter in self.outputs:
                sizes[parameter] = steps.output_sizes(parameter, Block(left, right), now.residual)
            else:
                sizes[parameter] = steps.usual_size(parameter).view(1)
            blocks.append(Block(left * sizes[parameter], right))
        return blocks, sizes

    def step_sizes(self, conditions: Sequence[Condition]) -> dict[Tensor, Tensor]:
        return self.in_unit_steps(self.linearised(conditions))[1]

    def balance(self, conditions: Sequence[Condition]) -> None:
        """Weight each column of each residual so that a unit step changes them all alike, whatever their units."""
        blocks, _ = self.in_unit_steps(now := self.linearised(conditions))
        norms = torch.stack([block.squared_norms().sum(1) for block in blocks]).sum(0)
        sensitivities = torch.stack([column.sum() for column in norms.split(now.column_lengths)])
        self.weights = self.weights / sensitivities.where(sensitivities > 0, 1)

    def match_scale(self, conditions: Sequence[Condition]) -> None:
        """Shift and stretch the last layers to the size of the targets, if that alone gains much."""
        residual, blocks, factors, _ = self.linearised(conditions)
        directions, columns = [], []
        for parameter in filter(self.outputs.__contains__, blocks):
            left, right = blocks[parameter]
            weights = precise(parameter).reshape(left.shape[2], -1)
            for direction in (torch.ones_like(weights), weights):
                directions.append((parameter, direction))
                column = (left * (right @ direction.T)).sum(1)
                uncancelled = (left.abs() * (right.abs() @ direction.abs().T)).sum(1)
                columns.append(column * (column.norm(dim=0) > _ONLY_ROUNDING * uncancelled.norm(dim=0)))
        if not columns:
            return
        matrix = torch.cat(columns, 1)
        norms = matrix.norm(dim=0).clamp(min=1e-150)
        equations = NormalEquations([Block(torch.ones_like(matrix[:, :1, None]), (matrix / norms).unsqueeze(1))])
        if not equations.factorise(1e-13 * len(norms)):
            return
        amounts = (equations.step(residual)[0] / norms).split([len(direction) for _, direction in directions])
        start = {parameter: precise(parameter).clone() for parameter, _ in directions}
        moves = {parameter: value.new_zeros(()) for parameter, value in start.items()}
        for (parameter, direction), amount in zip(directions, amounts, strict=True):
            moves[parameter] = moves[parameter] + direction * amount.unsqueeze(1)
        _move(start, moves)
        if not (factors * precise(flat(residuals_of(self.model, conditions)))).norm() < residual.norm() / 3:
            _move(start, {})

    def step(self, conditions: Sequence[Condition]) -> bool:
        """Whether a step was found that lowers the loss."""
        blocks, sizes = self.in_unit_steps(now := self.linearised(conditions))
        equations, start = NormalEquations(blocks), {parameter: precise(parameter).clone() for parameter in sizes}
        loss, trace = float(now.residual @ now.residual), float(equations.gram.trace())
        if not (0 < trace < math.inf and loss > 0):
            return False

        def take(step: Tensor) -> Tensor:
            moves = {}
            for parameter, move in zip(sizes, step.split([block.columns for block in blocks]), strict=True):
                if parameter in self.modes:
                    move = move.view(-1, parameter.shape[2]) @ self.modes[parameter].T
                moves[parameter] = move.view(len(sizes[parameter]), -1) * sizes[parameter].unsqueeze(1)
            _move(start, moves)
            return now.factors * precise(flat(residuals_of(self.model, conditions)))

        damping = 0.1 * min(loss / trace, 1) if self.damping is None else self.damping
        for _ in range(_TRIES):
            damping = max(damping, _LEAST_DAMPING)
            if equations.factorise(damping * trace) and (gain := _corrected_step(equations, now.residual, take)) > 0:
                self.damping = damping * (1 / 3 if gain > 0.5 else 1 if gain > 0.25 else 1.5)
                return True
            damping *= 4
        _move(start, {})
        return False


def _corrected_step(equations: NormalEquations, residual: Tensor, take: Callable[[Tensor], Tensor]) -> float:
    """Take a step, and return the share of the promised gain that came true. `take` gives the residual after one.

    What the Jacobian misses is mostly curvature. Solving again for that part cancels it, with the same factorisation.
    """
    step, change = equations.step(residual)
    loss, promised, reached = residual @ residual, (residual + change).square().sum(), take(step)
    for _ in range(_CORRECTIONS):
        if reached @ reached < min(2 * promised, promised + 0.1 * (loss - promised)):
            break
        corrected, new_change = equations.step(reached - change)
        if not (after := take(corrected)).norm() < reached.norm():
            take(step)
            break
        step, change, reached = corrected, new_change, after
    return float((loss - reached @ reached) / (loss - promised).abs())


@torch.no_grad()
def _move(start: dict[Tensor, Tensor], moves: dict[Tensor, Tensor]) -> None:
    for parameter, value in start.items():
        parameter.copy_(value + moves[parameter].reshape(value.shape) if parameter in moves else value)
